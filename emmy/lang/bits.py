"""Reads a tile's bits as another dtype. The low bits of a wide element come first, as they do in memory."""

from emmy.ir.core import Value
from emmy.ir.types import DType, bool_, u8, u16, u32, u64
from emmy.lang.arithmetic import binary
from emmy.lang.movement import iota, reshape, take
from emmy.lang.tracer import MAX_RANK, current, error

_UNSIGNED = {dtype.bits: dtype for dtype in (u8, u16, u32, u64)}


def bitcast(x: Value, dtype: DType) -> Value:
    if x.dtype is bool_:
        raise error("a bool has no bits to read: convert it with .to(dtype)")
    if dtype is bool_:
        raise error(f"{x.dtype} cannot be bitcast to bool: write a comparison, such as `x != 0`")
    tracer = current()
    if dtype.bits != x.dtype.bits:
        if not x.shape:
            raise error(
                f"a scalar {x.dtype} cannot be bitcast to {dtype}: another width scales the last axis, and it has "
                "none. Add one with x[None], or join several scalars with emmy.stack"
            )
        if x.shape[-1] * x.dtype.bits % dtype.bits:
            raise error(
                f"{x.type} cannot be bitcast to {dtype}: "
                f"the length of its last axis must be a multiple of {dtype.bits // x.dtype.bits}"
            )
        resize = _split if dtype.bits < x.dtype.bits else _join
        x = resize(tracer.apply("bitcast", x, dtype=_UNSIGNED[x.dtype.bits]), _UNSIGNED[dtype.bits])
    return tracer.apply("bitcast", x, dtype=dtype)


def _split(x: Value, narrow: DType) -> Value:
    tracer, count = current(), x.dtype.bits // narrow.bits
    column = reshape(x, (*x.shape, 1) if len(x.shape) < MAX_RANK else (x.type.size, 1))
    shifts = tracer.cast(tracer.apply("mul", iota(count), narrow.bits), x.dtype)
    return reshape(tracer.cast(binary("shr", column, shifts), narrow), (*x.shape[:-1], x.shape[-1] * count))


def _join(x: Value, wide: DType) -> Value:
    tracer, count = current(), wide.bits // x.dtype.bits
    *outer, last = map(range, x.shape)
    whole, *higher = (tracer.cast(take(x, [*outer, last[first::count]]), wide) for first in range(count))
    for number, part in enumerate(higher, 1):
        whole = tracer.apply("or", whole, tracer.apply("shl", part, number * x.dtype.bits))
    return whole
