"""`emmy bench gemma` from end to end, on a small checkpoint and a pretend GPU."""

import json
from pathlib import Path

import pytest

import emmy
from emmy.bench.gemma import command as gemma
from emmy.bench.harness import runner, turns
from emmy.cli import main
from emmy.errors import EmmyError

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from small_models import build  # noqa: E402

from emmy.bench.gemma import kernels as gemma_kernels  # noqa: E402
from emmy.bench.gemma import model as gemma_model  # noqa: E402
from emmy.bench.gemma import runs as gemma_runs  # noqa: E402
from emmy.bench.harness import weights  # noqa: E402

COMPILE = torch.compile


@pytest.fixture
def bench(pretend_gpu, monkeypatch, tmp_path):
    build("gemma").save_pretrained(tmp_path)
    for module in (weights, gemma_kernels):
        monkeypatch.setattr(module, "DEVICE", "cpu")
    for name, count in {"ROUNDS": 1, "STEPS": 2, "GENERATED": 2}.items():
        monkeypatch.setattr(gemma_runs, name, count)
    pretend_gpu.reset_peak_memory_stats = pretend_gpu.memory_allocated = pretend_gpu.max_memory_allocated = lambda: 0
    monkeypatch.setattr(gemma, "START_TOKENS", 4)
    monkeypatch.setattr(turns, "Worker", runner.Worker)
    monkeypatch.setattr(gemma_runs, "machine", lambda: {"card": "a pretend card"})
    monkeypatch.setattr(gemma_kernels.testing, "cold_copies", lambda tensor: [tensor])
    monkeypatch.setattr(gemma_kernels.testing, "race", lambda contenders, *_, **__: dict.fromkeys(contenders, 1.0))
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    return lambda *flags: main(
        ["bench", "gemma", "--checkpoint", str(tmp_path), "--prefill", "10", "--decode", "9", *flags]
    )


@pytest.mark.long
def test_every_part_then_a_saved_baseline(bench, tmp_path, capsys):
    saved = tmp_path / "saved.json"
    assert bench("--json", str(saved)) == 0
    results = json.loads(saved.read_text())["results"]
    assert set(results["prefill 10"]["ms"]) == set(results["decode 9"]["ms"]) == {"eager", "torch.compile", "Emmy"}
    assert {group: len(rows) for group, rows in results["kernels"].items()} == {"GEMM": 13, "attention": 4, "other": 12}
    assert 0 < results["accuracy"]["decode"]["Emmy"] < 3e-3
    assert "against torch.compile: geometric mean" in capsys.readouterr().out

    assert bench("--baseline", str(saved), "--only", "prefill") == 0
    printed = capsys.readouterr().out
    assert "from an earlier run" in printed
    assert f"torch.compile {results['prefill 10']['ms']['torch.compile']:.2f}" in printed


def test_a_baseline_that_the_release_wrote(bench, tmp_path, monkeypatch, capsys):
    stored = Path(__file__).parents[1] / "data" / "bench_gemma_v1.json"  # from the pretend GPU. Never remake it.
    monkeypatch.chdir(tmp_path)  # a baseline names its checkpoint
    assert bench("--checkpoint", ".", "--baseline", str(stored), "--only", "prefill") == 0
    printed = capsys.readouterr().out
    assert "eager 25.64" in printed and "torch.compile 25.78" in printed


def test_a_wrong_kernel_gets_no_time(bench, monkeypatch, capsys):
    monkeypatch.setattr(emmy.ops, "attention", lambda q, *_, **__: q)
    assert bench("--only", "kernels") == 1
    assert "Emmy failed. AssertionError" in capsys.readouterr().out


@pytest.mark.long
def test_the_kernels_compile(bench, monkeypatch):
    monkeypatch.setattr(torch, "compile", COMPILE)
    assert bench("--only", "kernels") == 0


def test_the_full_size_and_fewer_layers():
    with torch.device("meta"):
        models = [
            gemma_model.transformers.Gemma4UnifiedForCausalLM(gemma_model.configuration(None, n)) for n in (None, 12)
        ]
    assert round(models[0].num_parameters() / 1e9, 1) == 11.9
    assert [layer.self_attn.head_dim for layer in models[1].model.layers] == ([256] * 5 + [512]) * 2
    with pytest.raises(EmmyError, match="must end on a global layer"):
        gemma_model.configuration(None, 7)
