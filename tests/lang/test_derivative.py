"""`emmy.derivative`, against PyTorch's autograd in FP64."""

import numpy as np
import pytest
from samples import F32

import emmy
from emmy.ir import ops

UNARY = "abs sqrt rsqrt exp exp2 expm1 log log2 log1p sigmoid tanh erf sin cos tan asin acos atan floor round"
FUNCTIONS = {name: lambda xp, x, y, name=name: getattr(xp, name)(0.9 * x) * x for name in UNARY.split()}
FUNCTIONS |= {name: lambda xp, x, y, name=name: getattr(xp, name)(x, x * y) for name in ("fmin", "fmax", "atan2")}
FUNCTIONS |= {
    "cast": lambda xp, x, y: x.to(emmy.f16).to(emmy.f32) + (x * 4).to(emmy.i32) if xp is emmy else x * 1,
    "neg": lambda xp, x, y: -x,
    "add": lambda xp, x, y: y + x + x,
    "sub": lambda xp, x, y: y - x - x * y,
    "mul": lambda xp, x, y: (x[None] * 3)[0] * y * x,
    "div": lambda xp, x, y: x / (x + y),
    "fma": lambda xp, x, y: emmy.fma(x, x * y, x) if xp is emmy else x * x * y + x,
    "fmod": lambda xp, x, y: (7.3 * y + x) % x + (7.3 * y // x if xp is emmy else 0),
    "pow": lambda xp, x, y: x ** (x * y) + x**3,
    "min": lambda xp, x, y: xp.minimum(x, x * y),
    "max": lambda xp, x, y: xp.maximum(x * y, x),
    "softplus": lambda xp, x, y: emmy.softplus(x) if xp is emmy else xp.nn.functional.softplus(x),
    "select": lambda xp, x, y: xp.where(x > 0.5, x * y, y),
}
X, Y = np.linspace(0.13, 0.97, 12, dtype=F32), np.tile(F32.type([0.5, 1, 2]), 4)


def slopes_of(*functions):
    @emmy.kernel
    def differentiate(x, y, out):
        for _ in emmy.grid(1):
            for row, function in enumerate(functions):
                out[row, :] = emmy.derivative(function, x[:], y[:])[1]

    out = np.empty((len(functions), 12), F32)
    differentiate(X, Y, out)
    return out


@pytest.mark.nosim
def test_every_kind(device):
    torch = pytest.importorskip("torch")
    assert {kind for kind, function in ops.FUNCTIONS.items() if function.slopes} <= FUNCTIONS.keys()
    found = slopes_of(*(lambda x, y, f=f: f(emmy, x, y) for f in FUNCTIONS.values()))
    for (name, function), slopes in zip(FUNCTIONS.items(), found, strict=True):
        x = torch.tensor(X).double().requires_grad_()
        function(torch, x, torch.tensor(Y).double()).sum().backward()
        np.testing.assert_allclose(slopes, x.grad, rtol=2e-5, atol=2e-6, err_msg=name)


def test_only_the_first_argument_varies_and_a_nan_stays_in_its_arm(device):
    def twice(x, y):
        return emmy.derivative(lambda a, b: a * b, y, y)[1] * x

    found = slopes_of(twice, lambda x, y: y, lambda x, y: emmy.where(x > 0, x, emmy.sqrt(-x)))
    assert (found == [Y, 0 * Y, 1 + 0 * Y]).all()


def branched(x, y):
    result = emmy.var(y)
    with emmy.when(emmy.var(1) > 0):
        result[...] = x
    return result


@pytest.mark.parametrize("function", [branched, lambda x, y: x.bitcast(emmy.i32).bitcast(emmy.f32)])
def test_what_it_cannot_follow_is_refused(function):
    with pytest.raises(emmy.EmmyError, match=r"cannot follow a value through `(if|bitcast)`"):
        slopes_of(function)
