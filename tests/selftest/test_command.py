"""`emmy selftest`: its report, and that each kind of fault fails it."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import planted_faults
import pytest

import emmy
from emmy.cli import main
from emmy.hardware.targets import TARGETS
from emmy.runtime.cuda import driver
from emmy.selftest import command, products
from emmy.selftest.arrays import Arrays, read
from emmy.selftest.checks import CHECKS, Check
from emmy.selftest.verdicts import same_bits

pytestmark = pytest.mark.sampled(3)

ROOT = Path(__file__).parents[2]


def rows(report):
    return {name: (verdict, remark) for verdict, name, remark in re.findall(r"^(ok|FAIL) +(.*?)  +(.*)", report, re.M)}


@pytest.mark.parametrize("target", ["sm_90a", "sm_120", "sm_89"])
def test_every_check_passes_on_the_simulator_with_numpy_alone(target, tmp_path):
    for name in ("torch", "cupy", "ml_dtypes"):  # the children too must do without
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from emmy.cli import main; sys.exit(main())"
    arguments = [sys.executable, "-c", script, "selftest", "--device", "sim", "--target", target]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=600)
    complaints = [line for line in done.stderr.splitlines() if not line.startswith("emmy: simulating ")]
    assert (done.returncode, complaints) == (0, []), done.stdout
    assert list(rows(done.stdout)) == [check.name for check in CHECKS if check.suits(TARGETS[target])]
    assert f"numpy {np.__version__}" in done.stdout and "simulator's results" in done.stdout


def test_planted_faults_fail_their_own_rows_alone(monkeypatch, capsys):
    planted = {
        "last bit": (partial(planted_faults.one_bit, position=(70, 3)), r"^1 of [\d,]+ elements differ.*\[70, 3\] is"),
        "past the edge": (partial(planted_faults.one_bit, position=(-1, -1)), r"is 77\.0000\d+, and the CPU's 77\.0$"),
        "four ulps": (partial(planted_faults.beyond_the_bound, change=2.0**-21), r"^[34]\.\d\d ulps"),
        "NaN": (partial(planted_faults.beyond_the_bound, change=np.nan), "^nan ulps"),
        "silence": (planted_faults.silence, r"printed \[\], and the CPU \['item 0 is 2\.5'\]"),
        "crash": (planted_faults.crash, "ended with code 9"),
        "refusal": (planted_faults.refusal, "axes|axis|ind"),
        "path": (planted_faults.missing_file, "No such file or directory: 'kernel.py'"),
    }
    monkeypatch.setattr(command, "CHECKS", [*(Check(name, run) for name, (run, _) in planted.items()), CHECKS[0]])
    assert main(["selftest", "--device", "sim"]) == 1
    report = capsys.readouterr().out
    found = rows(report)
    assert found.pop(CHECKS[0].name) == ("ok", "the CPU's bits")
    for name, (_, pattern) in planted.items():
        assert found[name][0] == "FAIL" and re.search(pattern, found[name][1]), found[name]
    assert "1 passed, 8 failed" in report and "/" not in report


def test_a_hang_costs_only_its_row(monkeypatch, capsys):
    monkeypatch.setattr(command, "CHECKS", [Check("hang", planted_faults.hang), Check("crash", planted_faults.crash)])
    assert main(["selftest", "--device", "sim", "--timeout", "1"]) == 1
    found = rows(capsys.readouterr().out)
    assert found["hang"] == ("FAIL", "no result after 1 s") and "crash" in found


def test_bits_tell_zeros_apart_but_not_nans():
    nans = np.array([0x7FFF, 0xFE00], np.uint16).view(np.float16)
    assert same_bits([nans], [nans[::-1]]).passed
    assert not same_bits([np.float32([0.0])], [np.float32([-0.0])]).passed
    assert not same_bits([nans], [np.zeros(2, np.float16)]).passed


def test_the_overflow_check_does_overflow():
    with emmy.options(device="cpu", accumulate="fp16"):
        is_finite = np.isfinite(read(products.overflow(Arrays(is_large=False))[0]))
    assert not is_finite[:64].all() and is_finite[64:].all()


@pytest.mark.parametrize(
    "arguments, advice",
    [
        ([], "needs an NVIDIA GPU, but .*--device sim"),
        (["--device", "sim", "--only", "nothing"], "matches none"),
        (["--device", "sim", "--timeout", "0"], "positive number"),
    ],
)
def test_what_it_refuses(arguments, advice, monkeypatch, capsys):
    monkeypatch.setattr(driver, "cards", tuple)
    assert main(["selftest", *arguments]) == 1
    printed = capsys.readouterr()
    assert not printed.out and re.search(advice, printed.err)


@pytest.mark.gpu
def test_the_card_passes(capsys):
    assert main(["selftest"]) == 0
    assert "TFLOP/s" in capsys.readouterr().out
