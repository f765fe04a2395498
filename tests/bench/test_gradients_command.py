"""`emmy bench gradients`, on a pretend GPU and with small cases."""

import json

import pytest

from emmy import cli
from emmy.bench.gradients import cases, command

SIZES = {
    "rope": (2, 40, 16),
    "matmul_gelu": (72,),
    "attention": (2, 136, 16),
    "linear_attention": (2, 128, 16),
    "gated_delta_rule": (2, 1, 128, 16),
}


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_a_case_is_checked_and_timed(pretend_gpu, monkeypatch, tmp_path, case):
    monkeypatch.setattr(command, "CASES", [case._replace(sizes=SIZES.get(case.build.__name__, (5, 72)))])
    status = cli.main(["bench", "gradients", "--no-compile", "--json", str(tmp_path / "out.json")])
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert (status, row["failures"]) == (0, {})
    assert row["microseconds"].keys() == {"Peer", "Emmy", "vjp alone"}
