"""Reads a tile's bits as another dtype. The low bits of a wide element come first, as they do in memory."""

from emmy.ir.core import Value
from emmy.ir.types import DType, bool_, i4, u4, u8, u16, u32, u64
from emmy.lang.arithmetic import binary
from emmy.lang.movement import iota, reshape, take
from emmy.lang.tracer import MAX_RANK, current, error

_UNSIGNED = {dtype.width: dtype for dtype in (u4, u8, u16, u32, u64)}


def bitcast(x: Value, dtype: DType) -> Value:
    if x.dtype is bool_:
        raise error("a bool has no bits to read: convert it with .to(dtype)")
    if dtype is bool_:
        raise error(f"{x.dtype} cannot be bitcast to bool: write a comparison, such as `x != 0`")
    if dtype.width == x.dtype.width:
        return _retyped(x, dtype)
    if not x.shape:
        raise error(
            f"a scalar {x.dtype} cannot be bitcast to {dtype}: another width scales the last axis, and it has "
            "none. Add one with x[None], or join several scalars with emmy.stack"
        )
    if x.shape[-1] * x.dtype.width % dtype.width:
        raise error(
            f"{x.type} cannot be bitcast to {dtype}: "
            f"the length of its last axis must be a multiple of {dtype.width // x.dtype.width}"
        )
    if dtype.is_nibble and x.dtype is not u8:  # by way of bytes, whose two nibbles the lowering unpacks together
        return bitcast(bitcast(x, u8), dtype)
    resize = _split if dtype.width < x.dtype.width else _join
    result = _retyped(resize(_retyped(x, _UNSIGNED[x.dtype.width]), _UNSIGNED[dtype.width]), dtype)
    if dtype.is_nibble:
        current().packed[result] = x
    return result


def _retyped(x: Value, dtype: DType) -> Value:
    """An i4 fills its byte with its sign, so it is converted."""
    tracer = current()
    if i4 in (x.dtype, dtype):
        nibbles = tracer.cast(x, u4) if x.dtype is i4 else tracer.apply("bitcast", x, dtype=u4)
        return tracer.cast(nibbles, i4) if dtype is i4 else tracer.apply("bitcast", nibbles, dtype=dtype)
    return tracer.apply("bitcast", x, dtype=dtype)


def _split(x: Value, narrow: DType) -> Value:
    tracer, count = current(), x.dtype.width // narrow.width
    column = reshape(x, (*x.shape, 1) if len(x.shape) < MAX_RANK else (x.type.size, 1))
    shifts = tracer.cast(tracer.apply("mul", iota(count), narrow.width), x.dtype)
    return reshape(tracer.cast(binary("shr", column, shifts), narrow), (*x.shape[:-1], x.shape[-1] * count))


def _join(x: Value, wide: DType) -> Value:
    tracer, count = current(), wide.width // x.dtype.width
    *outer, last = map(range, x.shape)
    whole, *higher = (tracer.cast(take(x, [*outer, last[first::count]]), wide) for first in range(count))
    for number, part in enumerate(higher, 1):
        whole = tracer.apply("or", whole, tracer.apply("shl", part, number * x.dtype.width))
    return whole
