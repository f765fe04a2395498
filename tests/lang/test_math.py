"""The composed functions against FP64, over every binade and at the special values."""

import math

import ml_dtypes
import numpy as np
import pytest
from samples import BF16, F16, F32, wide

import emmy

LARGEST = float(np.finfo(F32).max)
NEAREST_TO_A_QUARTER_TURN = 16367173 * 2.0**72
SPECIALS = [0.0, 1.0, 2.0, 3.0, 0.5, 0.1, 100.0, 1e-45, 2.0**-126, 2.0**24 - 1, LARGEST, np.inf]
SPECIALS = np.array([*SPECIALS, *np.negative(SPECIALS), np.nan], F32)
# Where a recipe changes its method, and the numbers on both sides.
SEAMS = np.array([2.0**-25, 2.0**-24, math.log(2) / 2, 2**0.5 - 1, 0.57, 1, math.pi / 2, 17.33, 20], F32)
SEAMS = np.concatenate([SEAMS, np.nextafter(SEAMS, F32.type(0)), np.nextafter(SEAMS, F32.type(99))])


def samples(device, seed=0):
    rng, count = np.random.default_rng(seed), 250 if device == "sim" else 20_000
    any_bits = rng.integers(0, 2**32, count, dtype=np.uint32).view(F32)
    spread = [rng.uniform(low, high, count).astype(F32) for low, high in ((-110, 110), (-4.5, 4.5), (0.5, 1.5))]
    return np.concatenate([any_bits[np.isfinite(any_bits)].repeat(2)[:count], *spread])


def pairs(device):
    y = np.random.default_rng(2).permutation(samples(device, 1))
    return np.append(samples(device), SPECIALS.repeat(SPECIALS.size)), np.append(y, np.tile(SPECIALS, SPECIALS.size))


@emmy.kernel
def apply(out, *inputs, function, size):
    for s in emmy.grid(out.shape[0], tile=size):
        out[s] = function(*[x[s] for x in inputs])


def run(function, *inputs):
    out = np.zeros_like(inputs[0])
    apply(out, *inputs, function=function, size=2048 if out.size > 2048 else 256)
    return out


def assert_within(ulps, result, exact):
    rounded = exact.astype(result.dtype)
    finite, limits = np.isfinite(wide(rounded)), ml_dtypes.finfo(result.dtype)
    np.testing.assert_array_equal(wide(result)[~finite], wide(rounded)[~finite])
    result, exact = wide(result)[finite], exact[finite]
    ulp = np.maximum(2.0 ** np.floor(np.log2(np.abs(exact))) * float(limits.eps), float(limits.smallest_subnormal))
    assert np.max(np.abs(result - exact) / ulp) <= ulps
    np.testing.assert_array_equal(np.signbit(result), np.signbit(exact))


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


# The GPU's exp2, rsqrt and rcp may be two ulps off, and `exp` squares its exp2.
FUNCTIONS = {
    "exp": (np.exp, 3, 7),
    "log": (np.log, 1.5, 1.5),
    "log2": (np.log2, 2.5, 2.5),
    "tanh": (np.tanh, 2.5, 4),
    "erf": (np.vectorize(math.erf), 1.5, 2),
    "sin": (np.sin, 3.5, 3.5),
    "cos": (np.cos, 3.5, 3.5),
    "tan": (np.tan, 4, 4),
    "asin": (np.arcsin, 2, 2),
    "acos": (np.arccos, 2, 2),
    "atan": (np.arctan, 2, 2),
    "expm1": (np.expm1, 2, 2),
    "log1p": (np.log1p, 2, 2),
    "sigmoid": (lambda x: np.exp(-np.logaddexp(0, -x)), 5.5, 13),
    "softplus": (lambda x: np.logaddexp(0, x), 4.5, 11),
    "sqrt": (np.sqrt, 0.5, 0.5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 0.5, 2.5),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_f32_is_within_a_few_ulps(device, name):
    reference, on_host, on_gpu = FUNCTIONS[name]
    hard = np.array([88.72283, 88.72284, -103.9, 131071, NEAREST_TO_A_QUARTER_TURN], F32)
    x = np.concatenate([SPECIALS, hard, SEAMS, -SEAMS, samples(device)])
    assert_within(on_gpu if device == "cuda" else on_host, run(getattr(emmy, name), x), reference(wide(x)))


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "rsqrt", "sigmoid", "expm1"])
def test_half_types_round_the_f32_result(device, name, dtype):
    x = np.append(SPECIALS, np.linspace(-9, 9, 200)).astype(dtype)
    assert_within(0.501, run(getattr(emmy, name), x), FUNCTIONS[name][0](wide(x)))


def test_exp2_flushes_subnormal_results(device):
    x = np.append(SPECIALS, np.linspace(-140, 130, 200, dtype=F32))
    assert_within(2.5, run(emmy.exp2, x), np.where(x < -126, 0, np.exp2(wide(x))))


def test_atan2(device):
    y, x = pairs(device)
    assert_within(2, run(emmy.atan2, y, x), np.arctan2(wide(y), wide(x)))


def test_atan2_of_a_number_beyond_f16(device):
    y = np.array([60_000, -3], F16)
    assert_within(0.501, run(lambda y: emmy.atan2(y, 70_000), y), np.arctan2(wide(y), 70_000))


def test_pow(device):
    x, y = pairs(device)
    y[: y.size // 4] = np.round(y[: y.size // 4])
    assert_within(5 if device == "cuda" else 3, run(lambda x, y: x**y, x, y), wide(x) ** wide(y))


@pytest.mark.parametrize("exponent", [-2, 0, 1, 2, 3.0, 0.5, 8, 9, -1.5])
def test_constant_powers(device, exponent):
    x = np.linspace(-3, 3, 101, dtype=F32)
    assert_within(5, run(lambda x: x**exponent, x), wide(x) ** exponent)


def test_powers_of_two_are_exact(device):
    n = np.arange(-149, 128, dtype=F32)
    powers = run(lambda n: 2.0**n, n)
    np.testing.assert_array_equal(powers, np.exp2(wide(n)))
    np.testing.assert_array_equal(run(emmy.log2, powers), n)


def test_float_floor_division_and_remainder_are_numpys(device):
    x, y = pairs(device)
    assert_within(0, run(lambda x, y: x % y, x, y), wide(x % y))
    assert_within(0, run(lambda x, y: x // y, x, y), wide(x // y))


def test_gelu_far_from_zero(device):
    def gelu(x):
        return 0.5 * x * (1 + emmy.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    assert run(gelu, np.array([100, -100], F32)).tolist() == [100, 0]


def test_functions_of_scalars_and_integers(device):
    @emmy.kernel
    def rope(out, position):
        for i in emmy.grid(1):
            out[i, :] = emmy.stack([emmy.sin(position), emmy.cos(position), emmy.exp(i + 1), emmy.log(2.0)])

    out = np.zeros((1, 4), F32)
    rope(out, 131071)
    np.testing.assert_allclose(out[0], [math.sin(131071), math.cos(131071), math.e, math.log(2)], 0, 1e-6)
