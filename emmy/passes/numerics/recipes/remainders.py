"""`//` and `%` on floats, with NumPy's bits."""

import math

from emmy.passes.numerics.recipes.terms import (
    Recipes,
    Term,
    apply,
    fma,
    power_of_two,
    scale,
    select,
    split,
    times_sign,
)


def _truncated_remainder(x: Term, y: Term) -> Term:
    """C's fmod, exactly: long division, 20 bits a round, across the widest gap that two exponents can have."""
    (remainder, x_exponent), (divisor, y_exponent) = split(abs(x)), split(abs(y))
    gap, inverse = (x_exponent - y_exponent).at_least(0), apply("rcp", divisor)
    for _ in range(14):
        bits = gap.at_most(20)
        gap, remainder = gap - bits, remainder * power_of_two(bits)
        remainder = fma(-apply("floor", fma(remainder, inverse, 0.5)), divisor, remainder)
    remainder = scale(select(remainder < 0.0, remainder + divisor, remainder), y_exponent)
    is_defined = (abs(x) < math.inf) & (abs(y) > 0.0)
    return select(is_defined, select(abs(x) < abs(y), x, times_sign(remainder, x)), math.nan)


def _has_wrong_sign(remainder: Term, y: Term) -> Term:
    return remainder.differs(0.0) & ((remainder < 0.0) ^ (y < 0.0))


def _floored_remainder(x: Term, y: Term) -> Term:
    remainder = _truncated_remainder(x, y)
    return select(_has_wrong_sign(remainder, y), remainder + y, times_sign(abs(remainder), y))


def _floored_quotient(x: Term, y: Term) -> Term:
    """As in NumPy it goes by the exact remainder, so `1 // 0.1` is 9."""
    remainder, plain = _truncated_remainder(x, y), x / y
    quotient = (x - remainder) / y
    quotient = select(_has_wrong_sign(remainder, y), quotient - 1.0, quotient)
    below = apply("floor", quotient)
    nearest = select(quotient - below > 0.5, below + 1.0, below)
    return select(y.equals(0.0), plain, times_sign(abs(nearest), plain))


RECIPES: Recipes = {"ffloordiv": _floored_quotient, "fmod": _floored_remainder}
