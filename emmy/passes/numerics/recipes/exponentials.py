"""Exponentials, logarithms, and the functions that are made of them."""

import math

from emmy.ir.types import f32, i32
from emmy.passes.numerics.recipes.terms import (
    Recipes,
    Term,
    apply,
    fma,
    head_and_tail,
    nearest_exponent,
    polynomial,
    power_of_two,
    scale,
    select,
    split,
    times_sign,
)

# (log(1 + f) - f) / f², for 1 + f from √½ to √2
_LOG = (-0.4999999, 0.33333948, -0.25001785, 0.19962157, -0.1657003, 0.14916763, -0.14309868, 0.087405376)
# (atanh(s) - s) / s³ in s², for s up to 0.172
_ATANH = (0.3333333, 0.20000486, 0.14249384, 0.12139939)
# (tanh(x) - x) / x³ in x², for x up to 0.6
_TANH = (-0.33332622, 0.13313527, -0.052231405, 0.015640892)
# (erf(x) - x) / x in x², for x up to 1
_ERF = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-05)
# log2(1 - erf(x)) in x - 1, for x from 1 to 4
_ERFC = (-2.6684167, -3.8072214, -1.2164017, -0.059698768, 0.0139460135, -0.0023766863, 0.0001954663)
# (log(1 + f) - f) / f², for f from 0 to 1
_LOG_UP_TO_TWO = (
    -0.4999993, 0.33330464, -0.24958019, 0.19692102, -0.1534488, 0.10661128, -0.05745723, 0.020086242, -0.0032904686,
)  # fmt: skip
# (exp(x) - 1 - x) / x², for |x| up to log(2) / 2
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.008366277, 0.0013870725)

_LN2 = math.log(2)
_TINY = 2.0**-25  # below this, x² is lost beside x


def _exp(x: Term) -> Term:
    return _exp_below_overflow(x.at_most(89.0))


def _exp_below_overflow(x: Term) -> Term:
    """exp(x) is (2ᵗ)²·exp(rest). Squaring reaches the subnormals, which exp2 flushes; `rest` undoes t's rounding."""
    x = x.at_least(-105.0)
    head, tail = head_and_tail(2 * _LN2)
    t = x * (0.5 / _LN2)
    rest = fma(t, -tail, fma(t, -head, x))
    root = apply("exp2", t)
    return fma(root, rest, root) * root


def _expm1(x: Term) -> Term:
    """2ⁿ·expm1(rest) + 2ⁿ - 1, worked at half its size because 2ⁿ may be out of range."""
    bounded, (head, tail) = x.at_least(-20.0).at_most(89.0), head_and_tail(_LN2)
    shifter = 1.5 * 2.0**23 + 126  # adding it rounds to a whole number, and leaves 2ⁿ⁻¹'s exponent in the low bits
    shifted = fma(bounded, 1 / _LN2, shifter)
    n, half_power = shifted - shifter, (shifted.bitcast(i32) << 23).bitcast(f32)
    rest = fma(n, -tail, fma(n, -head, bounded))
    half = fma(fma(polynomial(rest, _EXPM1) * rest, rest, rest), half_power, half_power - 0.5)
    return select(abs(x) < _TINY, x, half + half)


def _sigmoid(x: Term) -> Term:
    """From exp(-|x|), which cannot overflow, so that the smallest results survive."""
    small = _exp_below_overflow(-abs(x))
    upper = apply("rcp", small + 1.0)
    return select(x < 0.0, small * upper, upper)


def _softplus(x: Term) -> Term:
    small = _exp_below_overflow(-abs(x))
    return fma(polynomial(small, _LOG_UP_TO_TWO) * small, small, small) + x.at_least(0.0)


def _log_near_one(f: Term) -> Term:
    """log(1 + f)."""
    return fma(polynomial(f, _LOG) * f, f, f)


def _log_parts(x: Term) -> tuple[Term, Term]:
    """log(m) and e, where x is m·2ᵉ."""
    m, exponent = split(x)
    return _log_near_one(m - 1.0), exponent.to(f32)


def _with_log_specials(x: Term, logarithm: Term) -> Term:
    special = select(x.equals(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), logarithm, special)


def _log(x: Term) -> Term:
    logarithm, exponent = _log_parts(x)
    return _with_log_specials(x, fma(exponent, _LN2, logarithm))


def _log2(x: Term) -> Term:
    logarithm, exponent = _log_parts(x)
    return _with_log_specials(x, fma(logarithm, 1 / _LN2, exponent))


def _log1p(x: Term) -> Term:
    """The rounded 1 + x gives only the exponent e. Then (1 + x) / 2ᵉ - 1 comes from x itself, with one rounding."""
    total = x + 1.0
    exponent = nearest_exponent(total)
    quadruple = power_of_two(2 - exponent)  # 2⁻ᵉ itself may be subnormal
    f = fma(x * 0.25, quadruple, fma(quadruple, 0.25, -1.0))
    logarithm = _with_log_specials(total, fma(exponent.to(f32), _LN2, _log_near_one(f)))
    return select(abs(x) < _TINY, x, logarithm)


def _tanh(x: Term) -> Term:
    size, square = abs(x), x * x
    near = fma(polynomial(square, _TANH) * square, size, size)
    far = fma(apply("rcp", apply("exp2", size * (2 / _LN2)) + 1.0), -2.0, 1.0)
    return times_sign(select(size < 0.6, near, far), x)


def _erf(x: Term) -> Term:
    size = abs(x)
    near = fma(polynomial(x * x, _ERF), size, size)
    far = 1.0 - apply("exp2", polynomial(size.at_most(4.0) - 1.0, _ERFC))
    return times_sign(select(size < 1.0, near, far), x)


def _precise_log2(x: Term) -> tuple[Term, Term]:
    """log2(x) as the sum of two floats, from log(m) = 2·atanh(s), where s = (m - 1) / (m + 1)."""
    m, exponent = split(x)
    f, e, inverse = m - 1.0, exponent.to(f32), apply("rcp", m + 1.0)
    s = f * inverse
    s_error = fma(-s, f, fma(s, -2.0, f)) * inverse
    square = s * s
    series = fma(square, fma(polynomial(square, _ATANH), s, s_error), s_error)
    head, tail = head_and_tail(2 / _LN2)
    large = fma(s, head, e)
    small = fma(series, head, fma(s, tail, fma(s, head, e - large)))
    total = large + small
    return total, small - (total - large)


def _pow(x: Term, y: Term) -> Term:
    size = abs(x)
    high, low = _precise_log2(size)
    high = _with_log_specials(size, high)
    t = y * high
    error = select(abs(t) < 200.0, fma(y, low, fma(y, high, -t)), 0.0)
    t = t.at_least(-200.0).at_most(200.0)
    whole = apply("floor", t + 0.5)
    power = scale(apply("exp2", t - whole + error), whole.to(i32))
    power = select(size.equals(1.0) & y.equals(y), 1.0, power)
    power = select(y.equals(1.0), size, power)  # or exp2's last bit could turn the largest f32 into Inf

    y_floor = apply("floor", y)
    is_odd = (y - apply("floor", y_floor * 0.5) * 2.0).equals(1.0) & y.equals(y_floor)
    power = select(is_odd, times_sign(power, x), power)
    is_complex = (x < 0.0) & (size < math.inf) & y.differs(y_floor)
    return select(x.equals(1.0) | y.equals(0.0), 1.0, select(is_complex, math.nan, power))


RECIPES: Recipes = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log2": _log2,
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "tanh": _tanh,
    "erf": _erf,
    "pow": _pow,
}
