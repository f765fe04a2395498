"""`emmy bench first-try`, on a pretend GPU and with small cases."""

import json

import pytest

from emmy import cli
from emmy.bench.first_try import cases, command

SIZES = {
    "conv2d": lambda by_gather, *_: (by_gather, 2, 5, 9, 16),
    "column_sums": lambda *_: (100, 136),
    "conv1d": lambda axis, *_: (axis, 2, 24, 40),
    "embedding_backward": lambda *_: (50, 24, 7),
    "histogram": lambda _: (9000,),
    "sample": lambda *_: (3, 2000),
    "mamba": lambda kernel, *_: (kernel, 1, 11, 40, 16),
    "softmax": lambda *_: (2, 5000),
    "library": lambda dtype, layout, *_: (dtype, layout, 24, 40, 33),
    "host": lambda name: (name,),
}


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_a_case_is_checked_and_timed(pretend_gpu, monkeypatch, tmp_path, case):
    small = case._replace(sizes=SIZES.get(case.build.__name__, lambda _: (72,))(*case.sizes))
    monkeypatch.setattr(command, "CASES", [small])
    monkeypatch.setattr(command, "layers", lambda seed: [])
    monkeypatch.setattr("emmy.bench.harness.measure.BURST", 1)
    status = cli.main(["bench", "first-try", "--no-compile", "--json", str(tmp_path / "out.json")])
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert (status, row["failures"]) == (0, {})
    assert row["microseconds"].keys() == {"Best", "Peer", "Emmy"}
