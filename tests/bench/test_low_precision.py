"""`emmy bench low-precision`, on a pretend GPU and with small cases."""

import json

import pytest

import emmy
from emmy.bench.harness import runner, turns, workloads
from emmy.bench.low_precision import command, products
from emmy.cli import main

torch = pytest.importorskip("torch")


@pytest.fixture
def bench(pretend_gpu, monkeypatch, tmp_path):
    def scaled_mm(a, b, a_scale, b_scale, out_dtype):
        """PyTorch has scales in blocks only on a GPU."""
        left, right = (it.double() * products._expanded(scale, it.shape) for it, scale in ((a, a_scale), (b, b_scale)))
        return (left @ right).to(out_dtype)

    monkeypatch.setitem(workloads.PROJECTIONS, "down", (128, 512))
    monkeypatch.setattr(emmy.testing.torch_on_gpu(), "_scaled_mm", scaled_mm)
    monkeypatch.setattr(emmy.testing, "race", lambda contenders, *_: dict.fromkeys(contenders, 1.0))

    def run(only):
        flags = ["--layers", "down", "--tokens", "24", "--json", str(tmp_path / "out.json"), "--only", only]
        return main(["bench", "low-precision", *flags]), json.loads((tmp_path / "out.json").read_text())

    return run


@pytest.mark.parametrize("family", [name for name in products.FAMILIES if name != "int4 prefill"])
def test_a_product_is_checked_and_timed(bench, family, capsys):
    status, record = bench(f"{family} down")
    (row,) = record["rows"]
    assert (status, row["failures"], row["microseconds"].keys()) == (0, {}, {"Peer", "Emmy"})
    assert f"{family} against {products.FAMILIES[family].peer}" in capsys.readouterr().out


def test_an_inexact_integer_gets_no_time(bench, monkeypatch):
    monkeypatch.setattr(emmy.ops, "scaled_matmul", lambda a, b, *_, **__: torch._int_mm(a, b) | 1)
    status, record = bench("int8")
    assert status == 1 and "Emmy" not in record["rows"][0]["microseconds"]


@pytest.fixture
def model(bench, pretend_gpu, monkeypatch):
    pytest.importorskip("transformers")
    from small_models import gemma_config

    from emmy.bench.harness import weights
    from emmy.bench.low_precision import runs

    monkeypatch.setattr(weights, "DEVICE", "cpu")
    monkeypatch.setattr(turns, "Worker", runner.Worker)
    monkeypatch.setattr(command, "MODEL_TOKENS", dict.fromkeys(command.MODEL_TOKENS, 10))
    changes = dict(ROUNDS=1, STEPS=2, CHECKED_TOKENS=11, machine=lambda: {"card": "a pretend card"})
    for name, value in (changes | {"configuration": lambda depth: gemma_config()}).items():
        monkeypatch.setattr(runs, name, value)
    pretend_gpu.reset_peak_memory_stats = pretend_gpu.max_memory_allocated = pretend_gpu.max_memory_reserved = lambda: 0
    return runs


@pytest.mark.long
def test_the_model_is_checked_and_measured(bench, model):
    status, record = bench("model")
    assert status == 0, record
    assert record["model"]["model int4 decode"]["ms"].keys() == {"quantised", "f16"}
    assert 0 < record["model"]["model int4 decode"]["errors"]["decode"]["Emmy"] < 3e-3
    assert record["model"].keys() == command.MODEL_TOKENS.keys()


@pytest.mark.long
def test_a_wrong_model_gets_no_time(bench, model, monkeypatch):
    monkeypatch.setattr(emmy.torch.QuantizedLinear, "weight", property(lambda it: -it.quantized_weight.dequantize()))
    status, record = bench("model int4 decode")
    assert status == 1 and "wrong result" in record["model"]["model int4 decode"]["failure"]
