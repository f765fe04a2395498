import json
import re
import subprocess
import sys
from collections import namedtuple
from types import SimpleNamespace

import pytest

import emmy
from emmy.bench import gemm, kernels
from emmy.bench.harness import measure, tensors, workloads
from emmy.bench.harness.report import Report, Row
from emmy.bench.harness.worker import Lost
from emmy.cli import main


@pytest.fixture
def small_layers(monkeypatch):
    for layer in workloads.PROJECTIONS:
        monkeypatch.setitem(workloads.PROJECTIONS, layer, (32, 128))


def bench(tmp_path, command):
    path = tmp_path / "results.json"
    return main(["bench", *command.split(), "--json", str(path)]), json.loads(path.read_text())


def test_the_gemm_set():
    cases = workloads.gemm_set()
    assert len(set(cases)) == 50
    assert [case.m for case in cases if case.layer == "head"] == [1, 16]


def test_the_other_set():
    cases = workloads.other_set()
    assert len({(case.n, case.k) for case in cases} - set(workloads.PROJECTIONS.values())) == len(cases) == 33
    assert [case.m for case in cases[:3]] == [1727, 864, 58]  # the published figures are for this draw
    assert workloads.other_set([cases[20].layer]) == [cases[20]]
    drawn = sorted(case.m for seed in range(100) for case in workloads.other_set(seed=seed))
    assert drawn[0] == 2 and 90 < drawn[len(drawn) // 2] < 130 and 5800 < drawn[-1] <= 6000


def test_gemm_records_the_draw(pretend_gpu, tmp_path, monkeypatch):
    monkeypatch.setitem(workloads.OTHER_LAYERS, "llama2_7b.up", (32, 128))
    status, results = bench(tmp_path, "gemm --no-triton --set others --seed 1 --layers llama2_7b.up")
    assert (status, results["version"], results["cases"]) == (0, 1, ["llama2_7b.up 6x32x128"])
    assert results["settings"] == {"dtype": "f16", "set": "others", "seed": 1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed 1", "Pass that set"),
        ("--set others --seed 1 --tokens 4", "no --tokens"),
        ("--set others --layers q", "no layer 'q'"),
    ],
)
def test_gemm_refuses_a_flag_that_does_not_apply(capsys, flags, message):
    assert main(["bench", "gemm", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_the_summary_counts_only_what_was_timed():
    rows = [
        Row("a", {"peer": 8, "ours": 1}),
        Row("b", {"peer": 1, "ours": 2}),
        Row("c", {"peer": 1}, {}, {"ours": "x"}),
    ]
    report = Report("gemm", {}, {}, ["peer", "ours"], ["a", "b", "c"], rows)
    assert report.footer().strip() == "ours: geometric mean 2.000× over 2 of 3 cases, worst 0.500× (b)"


@pytest.mark.parametrize("dtype", tensors.TORCH_DTYPES)
def test_gemm_has_a_column_for_each_combination(pretend_gpu, small_layers, tmp_path, capsys, dtype):
    options = f"--dtype {dtype} --accumulate fp32 hybrid --transport cp_async tma"
    status, results = bench(tmp_path, f"gemm --no-triton --layers q --tokens 1 20 {options}")
    columns = ["cuBLAS", "Emmy fp32 cp_async", "Emmy fp32 tma", "Emmy hybrid cp_async", "Emmy hybrid tma"]
    assert (status, results["version"], results["machine"]["card"]) == (0, 1, "a pretend card")
    assert [list(row["microseconds"]) for row in results["rows"]] == [columns] * 2
    errors = results["rows"][1]["errors"]
    assert (errors["Emmy hybrid tma"] > errors["Emmy fp32 tma"]) == (dtype == "f16")
    assert re.search(r"a pretend card.*q 20x32x128.*geometric mean", capsys.readouterr().out, re.DOTALL)


def test_an_unwritten_output_is_not_timed(pretend_gpu, small_layers, tmp_path, monkeypatch):
    linear = emmy.ops.linear

    def lazy(x, weight, out):
        return out if emmy.current_options().accumulate == "hybrid" else linear(x, weight, out=out)

    monkeypatch.setattr(emmy.ops, "linear", lazy)
    status, results = bench(tmp_path, "gemm --no-triton --layers q --tokens 4 --accumulate fp32 hybrid")
    (row,) = results["rows"]
    assert status == 1
    assert list(row["microseconds"]) == ["cuBLAS", "Emmy fp32"]
    assert "wrong result" in row["failures"]["Emmy hybrid"]


@pytest.mark.parametrize(("lost", "timed"), [({1}, [0, 1, 1, 1, 1]), ({1, 3, 4}, [0, 1, 0, 0])])
def test_lost_cases_keep_the_rest(pretend_gpu, small_layers, tmp_path, monkeypatch, lost, timed):
    set_up = gemm.set_up

    def faulty(case, *others):
        if case.m in lost:
            raise Lost("an illegal address")
        return set_up(case, *others)

    monkeypatch.setattr(gemm, "set_up", faulty)
    status, results = bench(tmp_path, "gemm --no-triton --layers q --tokens 1 2 3 4 5")
    assert status == 1
    assert ["Emmy" in row["microseconds"] for row in results["rows"]] == timed


def test_a_baseline_stands_in_for_the_peers(pretend_gpu, small_layers, tmp_path, capsys):
    command, earlier = "gemm --no-triton --layers q kv --tokens 4", tmp_path / "earlier.json"
    _, results = bench(tmp_path, command)
    assert list(results) == ["version", "benchmark", "machine", "settings", "contenders", "cases", "rows", "summaries"]
    results["rows"][1]["microseconds"]["cuBLAS"] = 7.0
    earlier.write_text(json.dumps(results))
    status, results = bench(tmp_path, f"{command} --only kv --baseline {earlier}")
    (row,) = results["rows"]
    assert (status, row["microseconds"]["cuBLAS"], list(row["errors"])) == (0, 7.0, ["Emmy"])
    assert results["settings"]["baseline"] == str(earlier) and "from an earlier run" in capsys.readouterr().out
    for other, message in {f"{command} --dtype bf16": "measured with dtype f16", "kernels": "is not a result"}.items():
        assert bench(tmp_path, f"{other} --baseline {earlier}") == (1, results)  # nothing is written
        assert message in capsys.readouterr().err


@pytest.fixture
def small_kernels(pretend_gpu, monkeypatch):
    for name, value in {"SQUARE": 256, "TOKENS": 8, "HIDDEN": 72}.items():
        monkeypatch.setattr(kernels, name, value)
    monkeypatch.setattr(measure, "BURST", 1)
    monkeypatch.setattr(kernels.testing, "_capture", lambda torch, *_: torch.cuda.CUDAGraph())  # the checks are enough


def test_each_row_of_kernels_checks_out(small_kernels, tmp_path):
    status, results = bench(tmp_path, "kernels --only cuBLAS scaled copy host")
    assert [row["failures"] for row in results["rows"]] == [{}] * (len(kernels.CASES) - 1)
    assert all(list(row["microseconds"]) == ["the peer", "Emmy"] for row in results["rows"])
    assert status == 0


def test_tf32_is_on_for_both_sides_and_then_off(small_kernels, tmp_path, monkeypatch):
    torch, allowed = kernels.testing.torch_on_gpu(), []
    mm, settings = torch.mm, torch.backends.cuda.matmul
    monkeypatch.setattr(torch, "mm", lambda a, b, out: allowed.append(settings.allow_tf32) or mm(a, b, out=out))
    status, results = bench(tmp_path, "kernels --only TF32")
    assert (status, allowed, settings.allow_tf32) == (0, [True, True], False)
    assert all(1e-4 < row["errors"]["Emmy"] < 2e-3 for row in results["rows"])


def test_a_cold_compile_checks_every_tile(small_kernels, tmp_path, monkeypatch):
    tiles = []

    def linear(config, x, out, weight):
        tiles.append(config)
        return out if len(tiles) == 8 else out.copy_(x.float() @ weight.float().T)

    peer = SimpleNamespace(Config=namedtuple("Config", "bm bn bk warps stages"), linear=linear)
    monkeypatch.setitem(sys.modules, "emmy.bench.harness.triton_gemm", peer)
    status, results = bench(tmp_path, "kernels --only cold")
    assert (status, len(set(tiles)), list(results["rows"][0]["microseconds"])) == (0, 4, ["the peer", "Emmy"])
    with pytest.raises(AssertionError, match="wrong result"):
        bench(tmp_path, "kernels --only cold")


@pytest.mark.parametrize("name", ["gemm", "kernels"])
@pytest.mark.parametrize(
    ("torch", "message"),
    [
        ("raise ImportError", "needs PyTorch"),
        ("__version__ = '2'\nclass cuda: is_available = bool", "needs a GPU"),
    ],
    ids=["no PyTorch", "no GPU"],
)
def test_what_is_missing_is_named(tmp_path, monkeypatch, capsys, name, torch, message):
    (tmp_path / "torch.py").write_text(torch)
    monkeypatch.syspath_prepend(tmp_path)  # the worker process inherits the path
    assert main(["bench", name]) == 1
    assert message in capsys.readouterr().err


def test_demo(small_layers, capsys):
    with emmy.options(device="cpu"):
        assert main(["demo"]) == 0
    errors = dict(re.findall(r"^(\w+) +(\d\.\de-\d+)", capsys.readouterr().out, re.MULTILINE))
    assert float(errors["fp32"]) < 1e-6 < float(errors["hybrid"]) < float(errors["fp16"]) < 1e-3


def test_info_through_python_m(monkeypatch):
    monkeypatch.setenv("EMMY_TARGET", "sm_89")
    output = subprocess.run([sys.executable, "-m", "emmy", "info"], capture_output=True, text=True, check=True).stdout
    assert re.search(r"^target +sm_89", output, re.MULTILINE)


@pytest.mark.gpu
def test_gemm_on_a_gpu(tmp_path):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    status, results = bench(tmp_path, "gemm --no-triton --layers global_k --tokens 16")
    assert status == 0
    assert all(1 < time < 1000 for time in results["rows"][0]["microseconds"].values())
