"""Functions of f32 tiles that PyTorch has and the language lacks.

Those named for 16 bits are quicker, and good to about 10⁻⁵: far less than the rounding of a 16-bit result.
"""

import functools
import math

import emmy
from emmy import Tile

_LOG2_E = math.log2(math.e)
# log2 of the normal distribution's tail, fitted from 0 to 7. Beyond that it keeps falling.
_LOG2_TAIL = (
    -1.7561441e-06, 6.0024835e-05, -0.00091811741, 0.0084588062, -0.053857844, -0.45857129, -1.1512034, -1.000001,
)  # fmt: skip


def _polynomial(x: Tile, coefficients: tuple[float, ...]) -> Tile:
    return functools.reduce(lambda total, next_one: emmy.fma(total, x, next_one), coefficients)  # type: ignore[return-value, arg-type]


def copysign(size: Tile, x: Tile) -> Tile:
    return emmy.where(emmy.var(x, emmy.f32).bitcast(emmy.i32) < 0, -emmy.abs(size), emmy.abs(size))


def silu(x: Tile) -> Tile:
    return x / (1 + emmy.exp(-x))


def gelu(x: Tile) -> Tile:
    return 0.5 * x * (1 + emmy.erf(x * math.sqrt(0.5)))


def gelu_tanh(x: Tile) -> Tile:
    return x * emmy.sigmoid(x * emmy.fma(x * x, 0.044715, 1.0) * (2 * math.sqrt(2 / math.pi)))


def _logistic16(exponent: Tile) -> Tile:
    """1 / (1 + 2**exponent). Squaring an rsqrt takes two instructions, where a division takes ten."""
    root = emmy.rsqrt(1 + emmy.exp2(exponent))
    return root * root


def sigmoid16(x: Tile) -> Tile:
    return _logistic16(x * -_LOG2_E)


def silu16(x: Tile) -> Tile:
    return x * sigmoid16(x)


def gelu16(x: Tile) -> Tile:
    size = emmy.minimum(abs(x), 16.0)
    return emmy.fma(-size, emmy.exp2(_polynomial(size, _LOG2_TAIL)), emmy.maximum(x, 0.0))


def gelu_tanh16(x: Tile) -> Tile:
    gain = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    return x * _logistic16(x * emmy.fma(x * x, 0.044715 * gain, gain))


def log10(x: Tile) -> Tile:
    return emmy.log2(x) * math.log10(2)


def sinh(x: Tile) -> Tile:
    grown = emmy.expm1(abs(x))
    return copysign(emmy.where(abs(x) < 20, 0.5 * (grown + grown / (grown + 1)), cosh(x)), x)


def cosh(x: Tile) -> Tile:
    far = emmy.exp(abs(x) - 1) * (math.e / 2)  # exp(x) itself would overflow a little too soon
    return emmy.where(abs(x) < 20, 0.5 * (emmy.exp(x) + emmy.exp(-x)), far)


def asinh(x: Tile) -> Tile:
    size = abs(x)
    near = emmy.log1p(size + size * size / (1 + emmy.sqrt(1 + size * size)))
    return copysign(emmy.where(size < 2.0**20, near, emmy.log(size) + math.log(2)), x)


def acosh(x: Tile) -> Tile:
    near = emmy.log1p(x - 1 + emmy.sqrt(x - 1) * emmy.sqrt(x + 1))
    return emmy.where(x < 2.0**20, near, emmy.log(x) + math.log(2))


def atanh(x: Tile) -> Tile:
    return copysign(0.5 * emmy.log1p(2 * abs(x) / (1 - abs(x))), x)


def trunc(x: Tile) -> Tile:
    return copysign(emmy.floor(abs(x)), x)


def fmod(x: Tile, y: Tile) -> Tile:
    """With the sign of `x`. Integers too."""
    if (rest := x % y).dtype.is_float:
        return copysign(emmy.abs(x) % emmy.abs(y), x)
    return emmy.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)
