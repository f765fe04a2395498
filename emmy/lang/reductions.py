"""Reductions and scans."""

import math
from typing import Any, Literal

from emmy.ir.core import Value
from emmy.ir.ops import Reduce, fold_identity
from emmy.ir.types import DType, TileType, bool_, f32, i32, i64, u64
from emmy.lang import networks
from emmy.lang.arithmetic import as_condition, binary, select
from emmy.lang.movement import as_axis, as_tuple, broadcast, iota, reshape, spread
from emmy.lang.promotion import Operand, as_value, widened
from emmy.lang.tracer import current, error

Combine = Literal["add", "max", "min"]


def as_axes(axis: Any, rank: int) -> list[int]:
    axes = list(range(rank)) if axis is None else sorted(as_axis(each, rank) for each in as_tuple(axis))
    if len(set(axes)) < len(axes):
        raise error(f"axis={axis} names an axis twice")
    return axes


def sum_dtype(dtype: DType) -> DType:
    return f32 if dtype.is_float else u64 if dtype is u64 else i64


def _mask(where: Operand, x: Value) -> Value:
    return spread(as_condition(where, "where="), x.shape)


def reduce(combine: Combine, x: Value, axis: Any, keepdims: bool, where: Operand = True) -> Value:
    tracer, shape, dtype = current(), x.shape, widened(x.dtype)
    axes = as_axes(axis, len(shape))
    if combine == "add":
        dtype = sum_dtype(dtype)
    x = tracer.cast(as_value(x), i32 if dtype is bool_ else dtype)
    if where is not True:
        x = select(_mask(where, x), x, 0 if combine == "add" else fold_identity(combine, dtype))
    for each in reversed(axes):
        rest = TileType(x.dtype, x.shape[:each] + x.shape[each + 1 :])
        x = tracer.value(Reduce(axis=each, combine=combine), [x], rest)
    x = tracer.cast(x, dtype)
    return reshape(x, tuple(1 if each in axes else n for each, n in enumerate(shape))) if keepdims else x


def mean(x: Value, axis: Any, keepdims: bool, where: Operand) -> Value:
    total = reduce("add", current().cast(x, f32), axis, keepdims, where)
    if where is True:
        return binary("div", total, x.type.size // total.type.size)
    return binary("div", total, reduce("add", broadcast(_mask(where, x), x.shape), axis, keepdims))


def position_of(extreme: Combine, x: Value, axis: Any, keepdims: bool, where: Operand) -> Value:
    """The first NaN, else the first of the best values; 0 where nothing takes part."""
    tracer = current()
    axes = as_axes(None if axis is None else as_axis(axis, len(x.shape)), len(x.shape))
    is_best = binary("eq", x, reduce(extreme, x, axes, True, where))
    if x.dtype.is_float:
        is_best = binary("or", is_best, binary("ne", x, x))
    if where is not True:
        is_best = binary("and", is_best, where)
    shape = tuple(n if each in axes else 1 for each, n in enumerate(x.shape))
    count = math.prod(shape)
    positions = reshape(tracer.cast(iota(count), i32), shape)
    first = reduce("min", select(is_best, positions, count), axes, keepdims)
    return tracer.cast(first if where is True else select(binary("eq", first, count), 0, first), i64)


def cumulative(combine: str, x: Value, axis: Any) -> Value:
    if axis is None:
        x, axis = reshape(x, (x.type.size,)), 0
    x = current().cast(x, widened(x.dtype) if combine == "max" else sum_dtype(x.dtype))
    axes = [as_axis(axis, len(x.shape))]
    return networks.scan(lambda earlier, later: [binary(combine, earlier[0], later[0])], [x], axes)[0]
