"""The functions that generated kernels call, against FP64. PyTorch's own samples cover their special values."""

import math

import numpy as np
import pytest

import emmy
from emmy.graph.library import functions

_SIZES = np.geomspace(1e-6, 80, 2048)
EVERYWHERE, WITHIN_ONE = np.concatenate([_SIZES, -_SIZES]), np.linspace(-0.9999, 0.9999, 4096)
_erfc = np.vectorize(math.erfc)


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


@emmy.kernel
def applied(x, out, *, function):
    for span in emmy.grid(x.shape[0], tile=512):
        out[span] = function(x[span])


def results(name, points):
    x = points.astype(np.float32)
    applied(x, out := np.empty_like(x), function=getattr(functions, name))
    return x.astype(np.float64), out


@pytest.mark.nosim
@pytest.mark.parametrize(
    ("name", "exact", "points"),
    [
        ("sinh", np.sinh, EVERYWHERE), ("cosh", np.cosh, EVERYWHERE),
        ("asinh", np.arcsinh, EVERYWHERE), ("acosh", np.arccosh, 1 + _SIZES), ("atanh", np.arctanh, WITHIN_ONE),
    ],
)  # fmt: skip
def test_within_a_few_last_places(device, name, exact, points):
    x, out = results(name, points)
    np.testing.assert_allclose(out, exact(x), rtol=4 * np.finfo(np.float32).eps)


@pytest.mark.nosim
@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("sigmoid16", logistic),
        ("silu16", lambda x: x * logistic(x)),
        ("gelu16", lambda x: x * _erfc(-x / math.sqrt(2)) / 2),
        ("gelu_tanh16", lambda x: x * logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    ],
)
def test_the_quick_ones_are_far_better_than_f16(device, name, exact):
    x, out = results(name, EVERYWHERE)
    np.testing.assert_allclose(out, exact(x), rtol=2e-5, atol=1e-12)
