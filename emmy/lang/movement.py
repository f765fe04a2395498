"""Changes of shape: broadcasting, reshaping, transposing, slicing and joining."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from emmy.ir.core import Value
from emmy.ir.ops import Broadcast, Concat, Iota, Permute, Reshape, Slice, Transpose
from emmy.ir.types import TileType, i64
from emmy.lang.tracer import current, error

Shape = tuple[int, ...]


def constant_int(number: Any, what: str) -> int:
    """A traced scalar refuses by itself, in `__index__`."""
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        fix = ": divide with //, or convert it with int()" if isinstance(number, float) else ""
        raise error(f"{what} must be a constant int, not {number!r}{fix}")
    return operator.index(number)


def constant_size(number: Any, what: str) -> int:
    size = constant_int(number, what)
    if size < 1:
        raise error(f"{what} must be at least 1, not {size}")
    return size


def as_tuple(items: Any) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, tuple | list) else (items,)


def as_shape(shape: Any) -> Shape:
    return tuple(constant_size(length, "a tile's length") for length in as_tuple(shape))


def as_axis(axis: Any, rank: int) -> int:
    number = constant_int(axis, "an axis")
    if not -rank <= number < rank:
        raise error(f"there is no axis {number} in a tile with {rank} axes: they count from 0, and -1 is the last")
    return number % rank


def common_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    columns = list(zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
    if any(len(set(lengths) - {1}) > 1 for lengths in columns):
        raise error(
            f"shapes {' and '.join(str(shape) for shape in shapes if shape)} do not broadcast. They line up from the "
            "last axis, as in NumPy: add an axis with [:, None] or keepdims=True, or make the tile sizes agree"
        )
    return tuple(map(max, columns))


def iota(length: int) -> Value:
    return current().value(Iota(), (), TileType(i64, (length,)))


def reshape(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else current().value(Reshape(), [x], TileType(x.dtype, shape))


def resolve_shape(x: Value, lengths: Sequence[Any]) -> Shape:
    """The shape that `.reshape` was asked for, with any -1 worked out."""
    asked = tuple(constant_int(length, "a tile's length") for length in lengths)
    known = math.prod(length for length in asked if length > 0)
    shape = tuple(x.type.size // known if length == -1 else length for length in asked)
    if asked.count(-1) > 1 or math.prod(shape) != x.type.size or any(length < 1 for length in shape):
        raise error(
            f"a tile of shape {x.shape} has {x.type.size} elements, and cannot be reshaped to {asked}: "
            "give lengths whose product is that, or -1 for one of them"
        )
    return shape


def broadcast(x: Value, shape: Shape) -> Value:
    extra = max(len(x.shape) - len(shape), 0)
    source = (1,) * (len(shape) - len(x.shape)) + x.shape[extra:]
    if math.prod(x.shape[:extra]) > 1 or any(have not in (1, want) for have, want in zip(source, shape, strict=True)):
        raise error(
            f"a tile of shape {x.shape} does not broadcast to {shape}: "
            "make the tile sizes agree, or add an axis with [:, None] or keepdims=True"
        )
    x = reshape(x, source) if x.shape else x
    return x if x.shape == shape else current().value(Broadcast(), [x], TileType(x.dtype, shape))


def spread(x: Value, shape: Shape) -> Value:
    """`x` as an operand of an operation of this shape: a scalar stays a scalar."""
    return broadcast(x, shape) if x.shape else x


def transpose(x: Value, order: Sequence[Any]) -> Value:
    rank = len(x.shape)
    axes = tuple(as_axis(axis, rank) for axis in order)
    if sorted(axes) != list(range(rank)):
        raise error(f"a transpose names each of the tile's {rank} axes once, and {tuple(order)} does not")
    if axes == tuple(range(rank)):
        return x
    return current().value(Transpose(axes=axes), [x], TileType(x.dtype, tuple(x.shape[axis] for axis in axes)))


def take(x: Value, ranges: Sequence[range]) -> Value:
    if all(positions == range(length) for positions, length in zip(ranges, x.shape, strict=True)):
        return x
    starts, steps = tuple(each.start for each in ranges), tuple(each.step for each in ranges)
    return current().value(Slice(starts=starts, steps=steps), [x], TileType(x.dtype, tuple(map(len, ranges))))


def permute(x: Value, axis: int, length: int, **how: Any) -> Value:
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return current().value(Permute(axis=axis, **how), [x], TileType(x.dtype, shape))


def positions_along(x: Value, axis: int) -> Value:
    """It broadcasts to the tile's shape."""
    return reshape(iota(x.shape[axis]), tuple(length if other == axis else 1 for other, length in enumerate(x.shape)))


def constant_position(x: Value, axis: int, item: Any) -> int:
    position = constant_int(item, "an index into a tile")
    if not -x.shape[axis] <= position < x.shape[axis]:
        raise error(f"index {position} is outside axis {axis} of a tile of shape {x.shape}")
    return position % x.shape[axis]


def expand_ellipsis(index: tuple[Any, ...], rank: int, what: str) -> tuple[Any, ...]:
    """`index` with `...` written out, so that it has one item for each axis, besides any None."""
    dots = [position for position, item in enumerate(index) if item is ...]
    given = sum(item is not None and item is not ... for item in index)
    if len(dots) > 1:
        raise error("an index can hold only one `...`")
    if given > rank or (given < rank and not dots):
        raise error(f"{what} has {rank} axes, but the index has {given}: give one for each axis (`:` takes all of it)")
    return index[: dots[0]] + (slice(None),) * (rank - given) + index[dots[0] + 1 :] if dots else index


def subscript(x: Value, index: tuple[Any, ...]) -> Value:
    """NumPy's basic indexing."""
    if not any(item is ... for item in index):
        index = (*index, ...)
    ranges: list[range] = []
    shape = []
    for item in expand_ellipsis(index, len(x.shape), "the tile"):
        if item is None:
            shape.append(1)
            continue
        positions = range(x.shape[len(ranges)])
        if isinstance(item, slice):
            ranges.append(positions[item])
            shape.append(len(ranges[-1]))
            continue
        position = constant_position(x, len(ranges), item)
        ranges.append(range(position, position + 1))
    return reshape(take(x, ranges), tuple(shape))


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    if len({(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise error(f"tiles of shapes {[x.shape for x in parts]} cannot be joined: they may differ only in axis {axis}")
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    return current().value(Concat(axis=axis), parts, TileType(parts[0].dtype, tuple(shape)))
