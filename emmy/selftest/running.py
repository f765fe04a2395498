"""Runs one check, in a child process."""

import functools
import os
import sys
import tempfile
import warnings
from dataclasses import replace
from typing import IO

import emmy
from emmy.hardware.targets import TARGETS
from emmy.selftest.arrays import Arrays, read
from emmy.selftest.checks import Check
from emmy.selftest.verdicts import Bounded, Verdict, same_bits, within


def judge(check: Check, device: str, target: str | None) -> Verdict:
    _printed()  # from before the driver is loaded
    is_large = device == "cuda"
    with emmy.options(device=device, target=target, **check.options), warnings.catch_warnings(record=True) as caught:
        outcome = check.run(Arrays(is_large))
    if trials := [str(it.message) for it in caught if "Emmy's trial" in str(it.message)]:  # widening would hide it
        return Verdict(False, trials[0].partition(". Emmy widens")[0])
    if isinstance(outcome, Bounded):
        return within(outcome)
    results, printed = list(map(read, outcome)), _printed()
    if is_large and target is not None:  # for this child alone: the schedule's roundings, on the card's tensor cores
        TARGETS[target] = replace(TARGETS[target], tensor_core=emmy.target().tensor_core)
    with emmy.options(device="cpu", target=target, **check.options):
        references = check.run(Arrays(is_large))
    assert not isinstance(references, Bounded)
    if printed != (expected := _printed()):
        return Verdict(False, f"it printed {printed[:2]}, and the CPU {expected[:2]}")
    return same_bits(results, list(map(read, references)))


def _printed() -> list[str]:
    """The lines since the last call."""
    sys.stdout.flush()
    file = _standard_output()
    file.seek(0)
    lines = file.read().decode().splitlines()
    file.seek(0)
    file.truncate()
    return lines


@functools.cache
def _standard_output() -> IO[bytes]:
    """It takes the descriptor itself, since the driver prints from C."""
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    os.dup2(file.fileno(), sys.stdout.fileno())
    return file
