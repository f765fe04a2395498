"""What recipes are written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from emmy.ir.builder import Builder, constant_value
from emmy.ir.core import Value
from emmy.ir.types import DType, f32, i32

_SQRT_HALF_BITS = 0x3F3504F3
_SIGN_BIT = -(1 << 31)


def _operator(kind: str, *, swap: bool = False) -> Callable[[Term, Term | float], Term]:
    return lambda x, y: apply(kind, y, x) if swap else apply(kind, x, y)


@dataclass(eq=False)
class Term:
    """A value with Python's operators, so that a recipe reads as its formula. Each operator is one primitive."""

    builder: Builder
    value: Value

    __add__, __sub__, __rsub__ = _operator("add"), _operator("sub"), _operator("sub", swap=True)
    __mul__, __truediv__, __rtruediv__ = _operator("mul"), _operator("div"), _operator("div", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    equals, differs, at_most, at_least = _operator("eq"), _operator("ne"), _operator("min"), _operator("max")

    def __neg__(self) -> Term:
        return apply("neg", self)

    def __abs__(self) -> Term:
        return apply("abs", self)

    def to(self, dtype: DType) -> Term:
        return Term(self.builder, self.builder.cast(self.value, dtype))

    def bitcast(self, dtype: DType) -> Term:
        return apply("bitcast", self, dtype=dtype)


Recipes = dict[str, Callable[..., Term]]


def apply(kind: str, *operands: Term | float, dtype: DType | None = None) -> Term:
    builder = next(x.builder for x in operands if isinstance(x, Term))
    return Term(builder, builder.apply(kind, *(x.value if isinstance(x, Term) else x for x in operands), dtype=dtype))


def fma(x: Term | float, y: Term | float, z: Term | float) -> Term:
    return apply("fma", x, y, z)


def select(condition: Term, x: Term | float, y: Term | float, dtype: DType | None = None) -> Term:
    return apply("select", condition, x, y, dtype=dtype)


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def head_and_tail(number: float) -> tuple[float, float]:
    head = constant_value(number, f32)
    return head, number - head


def times_sign(x: Term, sign: Term) -> Term:
    return (x.bitcast(i32) ^ (sign.bitcast(i32) & _SIGN_BIT)).bitcast(f32)


def power_of_two(n: Term) -> Term:
    return ((n + 127) << 23).bitcast(f32)


def scale(x: Term, n: Term) -> Term:
    """x·2ⁿ, in two steps because 2ⁿ itself may be out of range."""
    half = n >> 1
    return x * power_of_two(half) * power_of_two(n - half)


def nearest_exponent(x: Term) -> Term:
    """The integer e for which a positive normal x lies from √½·2ᵉ to √2·2ᵉ."""
    return (x.bitcast(i32) - _SQRT_HALF_BITS) >> 23


def split(x: Term) -> tuple[Term, Term]:
    """m from √½ to √2 and the integer e, such that a positive finite x is m·2ᵉ."""
    is_subnormal = x < 2.0**-126
    normal = select(is_subnormal, x * 2.0**23, x)
    exponent = nearest_exponent(normal)
    return (normal.bitcast(i32) - (exponent << 23)).bitcast(f32), select(is_subnormal, exponent - 23, exponent)
