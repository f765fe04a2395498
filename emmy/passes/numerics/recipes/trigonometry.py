"""The circular functions and their inverses. None uses an approximate instruction."""

import math
from collections.abc import Sequence

from emmy.ir.types import f32, i32, i64, u32
from emmy.passes.numerics.recipes.terms import (
    Recipes,
    Term,
    apply,
    fma,
    polynomial,
    select,
    times_sign,
)

# (sin(x) - x) / x³ and (cos(x) - 1) / x², in x², for x up to 1
_SIN = (-0.16666616, 0.008330299, -0.00019317288)
_COS = (-0.49999997, 0.041666415, -0.001388211, 2.4071975e-05)
# (tan(x) - x) / x³ and (atan(x) - x) / x³, in x², for x up to 1
_TAN = (0.3333315, 0.13339168, 0.053341415, 0.02508241, -6.560224e-05, 0.017577602, -0.010455103, 0.005203802)
_ATAN = (-0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598)
# (asin(x) - x) / x³ in x², for x up to _ASIN_REACH
_ASIN = (0.16667075, 0.07482965, 0.046915114, 0.017567229, 0.05253905)
_ASIN_REACH = 0.57

_HALF_PI_FACTORS = 1.110095, 1.4150107  # as f32, their product is π/2 to 44 bits, all of which an FMA keeps
_TWO_OVER_PI = (0x51, 0x7CC1B727, 0x220A94FE, 0x13ABE8FA, 0x9A6EE06D, 0xB14ACC9E, 0x21C820FF)  # times 2**199


def _odd_series(x: Term, square: Term, coefficients: Sequence[float]) -> Term:
    return fma(polynomial(square, coefficients) * square, x, x)


def _quarter_turns(size: Term) -> Term:
    """size·2/π modulo 4, with 62 bits after the point, for any finite size from 1 on (Payne and Hanek's reduction).

    The bits of 2/π before a window of 96 give only whole turns, and those after it fall below the last place.
    """
    bits = size.bitcast(u32)
    exponent, mantissa = (bits >> 23) - 127, ((bits & 0x7FFFFF) | 0x800000).to(i64)
    is_past, shift = [exponent > 31, exponent > 63, exponent > 95], exponent & 31

    def word(number: int) -> Term:
        a, b, c, d = _TWO_OVER_PI[number : number + 4]
        return select(is_past[1], select(is_past[2], d, c, u32), select(is_past[0], b, a, u32))

    words = [word(number) for number in range(4)]
    high, middle, low = (((words[n] << shift) | (words[n + 1] >> 1 >> (31 - shift))).to(i64) for n in range(3))
    return ((mantissa * high) << 32) + mantissa * middle + ((mantissa * low) >> 32)


def _reduced(size: Term) -> tuple[Term, Term]:
    """A size that is not negative, as a number of quarter turns and an angle from -1 to 1."""
    turns, is_small = _quarter_turns(size), size < 1.0
    quadrant = select(is_small, 0, ((turns + (1 << 61)) >> 62).to(i32))
    reduced = fma((turns << 2).to(f32), math.pi / 2 * 2.0**-64, size * 0.0)  # the addend makes NaN of an infinity
    return quadrant, select(is_small, size, reduced)


def _shifted_sine(size: Term, quarters: int) -> Term:
    """sin(size + quarters·π/2), for a size that is not negative."""
    quadrant, angle = _reduced(size)
    quadrant, square = quadrant + quarters, angle * angle
    sine, cosine = _odd_series(angle, square, _SIN), fma(polynomial(square, _COS), square, 1.0)
    return times_sign(select((quadrant & 1).equals(0), sine, cosine), (quadrant << 30).bitcast(f32))


def _sin(x: Term) -> Term:
    return times_sign(_shifted_sine(abs(x), 0), x)


def _cos(x: Term) -> Term:
    return _shifted_sine(abs(x), 1)


def _tan(x: Term) -> Term:
    quadrant, angle = _reduced(abs(x))
    tangent = _odd_series(angle, angle * angle, _TAN)
    return times_sign(select((quadrant & 1).equals(0), tangent, -1.0 / tangent), x)


def _plus_right_angles(angle: Term, count: int) -> Term:
    return fma(_HALF_PI_FACTORS[0] * count, _HALF_PI_FACTORS[1], angle)


def _first_quadrant(slope: Term, is_steep: Term) -> Term:
    """The angle whose tangent, or else whose cotangent, is a slope from 0 to 1."""
    angle = _odd_series(slope, slope * slope, _ATAN)
    return select(is_steep, _plus_right_angles(-angle, 1), angle)


def _atan(x: Term) -> Term:
    size = abs(x)
    is_steep = size > 1.0
    return times_sign(_first_quadrant(select(is_steep, 1.0 / size, size), is_steep), x)


def _atan2(y: Term, x: Term) -> Term:
    rise, run = abs(y), abs(x)
    small, large = rise.at_most(run), rise.at_least(run)
    slope = select(large.equals(0.0), 0.0, select(small.equals(large), 1.0, small / large))  # 0 / 0 and Inf / Inf
    angle = _first_quadrant(slope, rise > run)
    return times_sign(select(x.bitcast(i32) < 0, _plus_right_angles(-angle, 2), angle), y)


def _arc(size: Term) -> tuple[Term, Term]:
    """Whether the series reaches `size`; and asin(size) if so, or else acos(size) / 2."""
    is_near, half_gap = size < _ASIN_REACH, fma(size, -0.5, 0.5)
    sine, square = select(is_near, size, apply("sqrt", half_gap)), select(is_near, size * size, half_gap)
    return is_near, _odd_series(sine, square, _ASIN)


def _asin(x: Term) -> Term:
    is_near, arc = _arc(abs(x))
    return times_sign(select(is_near, arc, _plus_right_angles(arc * -2.0, 1)), x)


def _acos(x: Term) -> Term:
    is_near, arc = _arc(abs(x))
    far = select(x < 0.0, _plus_right_angles(arc * -2.0, 2), arc * 2.0)
    return select(is_near, _plus_right_angles(-times_sign(arc, x), 1), far)


RECIPES: Recipes = {"sin": _sin, "cos": _cos, "tan": _tan, "asin": _asin, "acos": _acos, "atan": _atan, "atan2": _atan2}
