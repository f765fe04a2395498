"""`emmy bench models` from end to end, on tiny models and a pretend GPU."""

import json

import pytest

from emmy.bench.harness import runner, turns
from emmy.bench.models import catalogue
from emmy.cli import main

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from emmy.bench.harness import weights  # noqa: E402
from emmy.bench.models import runs  # noqa: E402

TINY = dict(hidden_size=32, intermediate_size=64, num_attention_heads=2, vocab_size=100)


@pytest.fixture
def bench(pretend_gpu, monkeypatch):
    monkeypatch.setitem(catalogue.MODELS, "Llama-8B", catalogue.Model("LlamaForCausalLM", TINY, 2))
    monkeypatch.setitem(catalogue.MODELS, "BERT", catalogue.Model("BertModel", TINY, 1, False, inputs=(2, 9)))
    for name, count in {"LAYERS": 1, "CONTEXT": 6, "GENERATED": 8, "_COPY_BYTES": 64}.items():
        monkeypatch.setattr(runs, name, count)
    for kind in (runs.Measurement, runs.Generate):
        monkeypatch.setattr(kind, "rounds", 1)
    monkeypatch.setattr(weights, "DEVICE", "cpu")
    pretend_gpu.reset_peak_memory_stats = pretend_gpu.memory_allocated = pretend_gpu.max_memory_allocated = lambda: 0
    monkeypatch.setattr(turns, "Worker", runner.Worker)
    monkeypatch.setattr(runs, "machine", lambda: {"card": "a pretend card"})
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    return lambda *flags: main(["bench", "models", *flags])


@pytest.mark.long
def test_each_kind_of_case_then_a_saved_baseline(bench, tmp_path, capsys):
    saved = tmp_path / "saved.json"
    assert bench("--only", "BERT", "Llama-8B generate 16", "Llama-8B bandwidth", "--json", str(saved)) == 0
    results = json.loads(saved.read_text())["results"]
    assert set(results["BERT encoder"]["ms"]) == {*catalogue.PEERS, catalogue.EMMY, catalogue.BACKEND}
    assert 0 < results["Llama-8B generate 16"]["errors"][catalogue.EMMY] < 0.02
    printed = capsys.readouterr().out
    assert "A token through generate, accelerate: geometric mean" in printed and "of a copy's rate" in printed

    assert bench("--baseline", str(saved), "--only", "BERT") == 0
    assert f"CUDA graphs {results['BERT encoder']['ms'][catalogue.GRAPHS]:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize("window", [64, 4])
def test_a_static_window_is_held_still(window):
    config = runs.transformers.MistralConfig(**TINY, num_hidden_layers=1, sliding_window=window)
    (layer,) = (cache := runs.transformers.StaticCache(config, max_cache_len=16)).layers
    layer.cumulative_length_int = 9
    runs.hold_sliding_counts(cache, 6)
    assert layer.cumulative_length_int == 6


def test_a_wrong_answer_gets_no_time(bench, monkeypatch, capsys):
    monkeypatch.setattr("emmy.graph.library.functions.gelu16", lambda x: 30 * x)
    assert bench("--only", "BERT", "--no-compile") == 1
    assert "failed. accelerate is" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "billions"), [("Llama-8B", 8.0), ("Qwen3-1.7B", 1.7), ("Qwen3-30B-A3B", 30.5)])
def test_the_sizes_are_the_published_ones(name, billions):
    model = catalogue.MODELS[name]
    kind = getattr(runs.transformers, model.kind)
    with torch.device("meta"):
        built = kind(kind.config_class(**model.settings, num_hidden_layers=model.layers))
    assert round(built.num_parameters() / 1e9, 1) == billions
