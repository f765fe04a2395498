"""Parts of a tile: reading one at a run-time index, and replacing one."""

from typing import Any

from emmy.ir.core import Value
from emmy.ir.ops import Reduce, Take
from emmy.ir.types import TileType, f32, i32, i64, u8
from emmy.lang.arithmetic import binary, select
from emmy.lang.movement import (
    broadcast,
    concatenate,
    constant_position,
    expand_ellipsis,
    positions_along,
    reshape,
    subscript,
)
from emmy.lang.promotion import Operand
from emmy.lang.tracer import current, error


def take(x: Value, indices: Value, axis: int) -> Value:
    """`indices` has the result's shape."""
    return current().value(Take(axis=axis), [x, indices], TileType(x.dtype, indices.shape))


def _written_out(x: Value, index: tuple[Any, ...]) -> list[Any]:
    """An item for each axis, and any None. A run-time one is a `Value`."""
    for item in index:
        if isinstance(item, Value) and not item.dtype.is_integer:
            raise error(f"an index into a tile must be an integer, not {item.dtype}: for a mask, use emmy.where")
    return list(
        expand_ellipsis(index if any(item is ... for item in index) else (*index, ...), len(x.shape), "the tile")
    )


def read(x: Value, index: tuple[Any, ...]) -> Value:
    items = _written_out(x, index)
    integers = [place for place, item in enumerate(items) if not (item is None or isinstance(item, slice))]
    tiles = [item for item in items if isinstance(item, Value) and item.shape]
    if len(tiles) > 1 or (tiles and integers[-1] - integers[0] >= len(integers)):
        raise error("a tile takes one tile as an index, next to any scalars: index twice, or use emmy.take_along_axis")
    x = subscript(x, tuple(slice(None) if isinstance(item, Value) else item for item in items))
    kept = [item for item in items if item is None or isinstance(item, slice | Value)]
    for axis, item in reversed(list(enumerate(kept))):
        if isinstance(item, Value):
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            if not item.shape:
                x = _pick(x, axis, item)
                continue
            indices = reshape(item, (*[1] * len(before), item.type.size, *[1] * len(after)))
            x = take(x, broadcast(indices, (*before, item.type.size, *after)), axis)
            x = reshape(x, (*before, *item.shape, *after))
    return x


def _pick(x: Value, axis: int, index: Value) -> Value:
    """The sum of its bits and zeros, which stays within a warp if the axis does."""
    tracer, dtype = current(), x.dtype
    if dtype.format:
        return tracer.apply("bitcast", _pick(tracer.apply("bitcast", x, dtype=u8), axis, index), dtype=dtype)
    bits = tracer.apply("bitcast", tracer.cast(x, f32), dtype=i32) if dtype.is_float else x
    bits = select(_is_at(x, axis, index), tracer.cast(bits, i64 if dtype.bits == 64 else i32), 0)
    picked = tracer.value(
        Reduce(axis=axis, combine="add"), [bits], TileType(bits.dtype, x.shape[:axis] + x.shape[axis + 1 :])
    )
    return tracer.cast(tracer.apply("bitcast", picked, dtype=f32) if dtype.is_float else picked, dtype)


def _is_at(x: Value, axis: int, index: Operand) -> Value:
    return binary("eq", positions_along(x, axis), current().cast(index, i64) if isinstance(index, Value) else index)


def replaced(x: Value, index: tuple[Any, ...], new: Value) -> Value:
    items = _written_out(x, index)
    if any(item is None or (isinstance(item, Value) and item.shape) for item in items):
        raise error("a variable is written at scalars and slices: for other parts, write `v[...] = emmy.where(...)`")
    ranges = {axis: range(x.shape[axis])[item] for axis, item in enumerate(items) if isinstance(item, slice)}
    new = broadcast(new, tuple(map(len, ranges.values())))
    new = reshape(new, tuple(len(ranges[axis]) if axis in ranges else 1 for axis in range(len(items))))
    inside: Operand = True
    for axis, item in enumerate(items):
        if axis not in ranges:
            position = item if isinstance(item, Value) else constant_position(x, axis, item)
            inside = binary("and", inside, _is_at(x, axis, position))
        elif ranges[axis] != range(x.shape[axis]):
            new, here = _in_place(new, axis, ranges[axis], x)
            inside = binary("and", inside, here)
    return broadcast(new if inside is True else select(inside, new, x), x.shape)


def _in_place(part: Value, axis: int, places: range, whole: Value) -> tuple[Value, Value]:
    """The part, moved to those places along an axis as long as the whole's, and a mask of them."""

    def with_length(length: int) -> tuple[int, ...]:
        return (*part.shape[:axis], length, *part.shape[axis + 1 :])

    offsets, length = binary("sub", positions_along(whole, axis), places.start), whole.shape[axis]
    numbers = binary("floordiv", offsets, places.step)
    is_between = binary("and", binary("le", 0, numbers), binary("lt", numbers, len(places)))
    mask = binary("and", is_between, binary("eq", binary("mod", offsets, places.step), 0))
    if places.step != 1:
        return take(part, broadcast(numbers, with_length(length)), axis), mask
    before, after = (
        [current().splat(0, part.dtype, with_length(n))] if n else [] for n in (places.start, length - places.stop)
    )
    return concatenate([*before, part, *after], axis), mask
