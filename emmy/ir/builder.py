"""Appends operations to regions."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from emmy.errors import Location
from emmy.ir.core import AnyOp, Op, Region, Value
from emmy.ir.ops import FUNCTIONS, Broadcast, Const, Elementwise
from emmy.ir.scalar import round_to
from emmy.ir.types import DType, TileType, Type, bool_, e5m2


def constant_value(number: Any, dtype: DType) -> Any:
    """The Python number that `dtype` holds in place of `number`."""
    if dtype.is_integer:
        low, high = dtype.limits
        return (int(number) - low) % (high - low + 1) + low
    if dtype is e5m2 and math.isinf(number):  # only a cast saturates
        return float(number)
    return bool(number) if dtype is bool_ else round_to(dtype, float(number)).item()


class Builder:
    def __init__(self, region: Region | None = None, location: Location | None = None) -> None:
        self.region = region if region is not None else Region()
        self.location = location

    def op(
        self, op: AnyOp, operands: Iterable[Value] = (), types: Iterable[Type] = (), regions: Sequence[Region] = ()
    ) -> AnyOp:
        self.region.ops.append(op.bind(operands, types, regions, self.location))
        return op

    def value(self, op: Op, operands: Iterable[Value], type: Type) -> Value:
        return self.op(op, operands, [type]).result

    def const(self, number: Any, dtype: DType) -> Value:
        return self.value(Const(constant=constant_value(number, dtype)), (), TileType(dtype))

    def apply(self, kind: str, *operands: Value | int | float, dtype: DType | None = None) -> Value:
        """An element-wise operation. Python numbers take the other operands' type; `dtype` is for casts."""
        typed = [operand for operand in operands[kind == "select" :] if isinstance(operand, Value)]
        common = typed[0].dtype if typed else dtype
        assert common is not None
        values = [operand if isinstance(operand, Value) else self.const(operand, common) for operand in operands]
        result = bool_ if FUNCTIONS[kind].is_comparison else dtype or common
        return self.elementwise(kind, values, result)

    def elementwise(self, kind: str, operands: list[Value], dtype: DType) -> Value:
        shape = max((operand.shape for operand in operands), key=len)
        return self.value(Elementwise(kind), operands, TileType(dtype, shape))

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.apply("cast", value, dtype=dtype)

    def splat(self, number: Any, dtype: DType, shape: tuple[int, ...]) -> Value:
        scalar = self.const(number, dtype)
        return self.value(Broadcast(), [scalar], TileType(dtype, shape)) if shape else scalar

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        outer, self.region = self.region, region
        try:
            yield region
        finally:
            self.region = outer
