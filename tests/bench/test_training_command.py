"""`emmy bench training` from end to end, on a tiny model and a pretend GPU."""

import json

import pytest

from emmy.bench.harness import runner, turns
from emmy.bench.training import catalogue
from emmy.cli import main

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from emmy.bench.harness import weights  # noqa: E402
from emmy.bench.training import runs  # noqa: E402
from emmy.ops import losses  # noqa: E402

TINY = dict(hidden_size=32, intermediate_size=64, num_attention_heads=2, num_key_value_heads=1, vocab_size=100)
pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def bench(pretend_gpu, monkeypatch):
    for name, value in {"LLAMA": catalogue.LLAMA | TINY, "ROUNDS": 1, "WARMUP": 0}.items():
        monkeypatch.setattr(runs, name, value)
    monkeypatch.setattr(weights, "DEVICE", "cpu")
    pretend_gpu.reset_peak_memory_stats = pretend_gpu.memory_allocated = pretend_gpu.max_memory_allocated = lambda: 0
    monkeypatch.setattr(turns, "Worker", runner.Worker)
    monkeypatch.setattr(runs, "machine", lambda: {"card": "a pretend card"})
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda it, **how: real(it, **how) if how["backend"] == "emmy" else it)
    return lambda *flags: main(["bench", "training", "--depth", "1", "--batch", "2", "--length", "12", *flags])


def test_every_contender(bench, tmp_path, capsys):
    assert bench("--json", str(tmp_path / "saved.json")) == 0
    result = json.loads((tmp_path / "saved.json").read_text())["result"]
    assert set(result["ms"]) == set(result["bytes"]) == set(catalogue.CONTENDERS.values())
    assert 0 < result["errors"][catalogue.BACKEND]["gradients"] < 0.02
    assert capsys.readouterr().out.count("the speed of torch.compile") == 3


def test_a_wrong_gradient_gets_no_time(bench, monkeypatch, capsys):
    real = losses._by_chunks
    monkeypatch.setattr(losses, "_by_chunks", lambda head, *rest: real(head._replace(scale=1.2), *rest))
    assert bench("--only", "accelerate") == 1
    assert "failed. AssertionError" in capsys.readouterr().out


def test_the_size_is_the_published_one():
    with torch.device("meta"):
        config = transformers.LlamaConfig(**catalogue.LLAMA, num_hidden_layers=catalogue.DEPTH)
        assert round(transformers.LlamaForCausalLM(config).num_parameters() / 1e9, 2) == 1.24
