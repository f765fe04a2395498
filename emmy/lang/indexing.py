"""Functions that take a tile of indices into another tile."""

from emmy.errors import entry_point
from emmy.ir.core import Value
from emmy.ir.ops import Bincount
from emmy.ir.types import TileType, i32, i64
from emmy.lang import movement, parts
from emmy.lang.promotion import as_value
from emmy.lang.reductions import sum_dtype
from emmy.lang.tile import Tile, TileLike, operand
from emmy.lang.tracer import current, error


def _integers(x: TileLike, what: str) -> Value:
    value = as_value(operand(x))
    if not value.dtype.is_integer:
        raise error(f"{what} must be integers, not {value.dtype}: convert them with .to(emmy.i32)")
    return value


@entry_point
def take_along_axis(x: Tile, indices: Tile, axis: int) -> Tile:
    """As NumPy's, but an index outside the axis, a negative one too, gives zero."""
    source, chosen = as_value(operand(x)), _integers(indices, "the indices")
    if len(source.shape) != len(chosen.shape):
        raise error(
            f"a tile of shape {source.shape} needs indices with as many axes, not of shape {chosen.shape}: "
            "add an axis with [:, None] or keepdims=True"
        )
    axis = movement.as_axis(axis, len(source.shape))
    shape = movement.common_shape((*source.shape[:axis], 1, *source.shape[axis + 1 :]), chosen.shape)
    return Tile(parts.take(source, movement.broadcast(chosen, shape), axis))


@entry_point
def bincount(ids: Tile, length: int, weights: TileLike | None = None) -> Tile:
    """How often each of 0 to length - 1 is among the ids, or the sum of its weights. Other ids are left out."""
    tracer, value = current(), _integers(ids, "the ids")
    value, shape = movement.reshape(value, value.shape or (1,)), (movement.constant_size(length, "the length"),)
    each = as_value(operand(True if weights is None else weights))
    dtype = sum_dtype(each.dtype)
    each = tracer.cast(each, i32 if dtype is i64 and each.dtype.bits == 8 else dtype)  # a tile of those cannot wrap
    sums = tracer.value(Bincount(), [value, movement.spread(each, value.shape)], TileType(each.dtype, shape))
    return Tile(tracer.cast(sums, dtype))
