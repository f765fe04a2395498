"""A seeded batch of random kernels' gradients, and proof that a wrong rule is found."""

from dataclasses import replace

import pytest

pytest.importorskip("torch")

from fuzz import gradients

from emmy.ir.ops import FUNCTIONS
from emmy.runtime.jit.gradients import backward as derived


@pytest.mark.parametrize(
    "name, first, count",
    [
        ("cpu", 0, 10),
        ("sim", 100, 2),
        *(pytest.param("cuda", first, 10, marks=pytest.mark.gpu) for first in range(200, 2200, 100)),
    ],
)
def test_random_gradients(name, first, count):
    verdicts, failed = gradients.campaign(range(first, first + 10 * count), name, count)
    assert failed == {} and verdicts["passed"] == count


def test_a_wrong_rule_is_found(monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "cast", replace(FUNCTIONS["cast"], slopes=lambda m, r, x: (1.25,)))
    monkeypatch.setattr(derived, "_derived", type(derived._derived)(16))
    assert any("is off by" in error for error in gradients.campaign(range(8), "cpu")[1].values())


@pytest.mark.long
@pytest.mark.parametrize("name, first, count", [("cpu", 1000, 1000), ("sim", 5000, 300)])
def test_a_long_campaign(name, first, count):
    verdicts, failed = gradients.campaign(range(first, first + 4 * count), name, count)
    assert failed == {} and verdicts["passed"] == count
