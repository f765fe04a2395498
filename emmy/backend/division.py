"""Correctly rounded division of many elements by one divisor, with one reciprocal and one branch for them all.

With z the rounded 1/y and q the rounded x·z, q + (x − q·y)·z rounds to x/y, unless a step leaves the normal range.
"""

from functools import reduce

from emmy.backend.thread import ThreadBuilder
from emmy.ir.core import Value
from emmy.ir.types import f32, u32

FEWEST_SHARERS = 8
_FAR = 2.0**124  # from one, for a divisor or a quotient
_LEAST_DIVIDEND = 2.0**-100  # whose remainder is exact


def divide_by_few(b: ThreadBuilder, dividends: list[Value], divisors: list[Value]) -> list[Value]:
    pairs = list(zip(dividends, divisors, strict=True))

    def by_reciprocals() -> list[Value]:
        quotients = []
        for x, y in pairs:
            inverse = b.apply("div", 1.0, y)
            rough = b.mul(x, inverse)
            excess = b.apply("fma", rough, y, b.apply("neg", x))  # this way round, a zero keeps its sign
            quotients.append(b.apply("fma", b.apply("neg", excess), inverse, rough))
        return quotients

    is_safe = b.all(*(_is_in_range(b, [x for x, own in pairs if own is y], y) for y in dict.fromkeys(divisors)))
    return b.branch(is_safe, by_reciprocals, lambda: [b.apply("div", x, y) for x, y in pairs], rare=1)


def _is_in_range(b: ThreadBuilder, dividends: list[Value], y: Value) -> Value:
    def order(x: Value) -> Value:
        """By magnitude, with zero last."""
        return b.apply("sub", b.apply("shl", b.apply("bitcast", x, dtype=u32), 1), 1)

    least = reduce(lambda a, c: b.apply("min", a, c), map(order, dividends))
    most = reduce(lambda a, c: b.apply("max", a, c), (b.apply("abs", x) for x in dividends))
    far, near = b.const(_FAR, f32), b.const(1 / _FAR, f32)
    return b.all(
        b.apply("lt", near, y),
        b.apply("lt", y, far),
        b.apply("le", order(b.apply("max", b.mul(y, near), _LEAST_DIVIDEND)), least),
        b.apply("lt", most, b.apply("min", b.mul(y, far), far)),
    )
