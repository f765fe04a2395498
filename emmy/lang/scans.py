"""Scans and reductions with one's own function. Their order is a fixed tree, so every device gives the same bits."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from emmy.errors import entry_point
from emmy.lang import networks
from emmy.lang.movement import as_axis, broadcast, reshape
from emmy.lang.promotion import as_value, assign, dtype_of, is_weak
from emmy.lang.reductions import as_axes, cumulative
from emmy.lang.tile import Axis, Tile, operand
from emmy.lang.tracer import error

Tiles = TypeVar("Tiles", Tile, tuple[Tile, ...])


def _prepare(
    name: str, combine: Callable[..., Any], x: Any, axis: int
) -> tuple[networks.Combine, networks.Values, list[int]]:
    if not callable(combine):
        raise error(f"emmy.{name} takes its function first, as in emmy.{name}(emmy.maximum, x, axis)")
    is_several = isinstance(x, tuple | list)
    values = [as_value(operand(tile)) for tile in (x if is_several else [x])]
    axes = [as_axis(axis, len(value.shape)) for value in values]
    if len({value.shape[axis] for value, axis in zip(values, axes, strict=True)}) != 1:
        raise error(f"emmy.{name} needs tiles of one length along axis {axis}, not {[it.shape for it in values]}")

    def on_values(earlier: networks.Values, later: networks.Values) -> networks.Values:
        made = combine(_packed(earlier, is_several), _packed(later, is_several))
        if isinstance(made, tuple | list) != is_several or (is_several and len(made) != len(later)):
            wanted = f"a tuple of {len(later)} tiles" if is_several else "one tile"
            raise error(f"the function of emmy.{name} must return {wanted}, as it is given, and not {made!r}")
        results = [operand(tile) for tile in (made if is_several else [made])]
        for result, like in zip(results, later, strict=True):
            if dtype_of(result) is not like.dtype and not is_weak(result):
                raise error(
                    f"the function of emmy.{name} is given {like.dtype} and returns {dtype_of(result)}: "
                    "convert the tile beforehand, or the result, with .to(dtype)"
                )
        pairs = zip(results, later, strict=True)
        return [broadcast(assign(result, like.dtype, lambda: "the tile"), like.shape) for result, like in pairs]

    return on_values, values, axes


def _packed(values: Sequence[Any], is_several: bool) -> Any:
    return tuple(map(Tile, values)) if is_several else Tile(values[0])


@entry_point
def scan(combine: Callable[[Tiles, Tiles], Tiles], x: Tiles, axis: int, *, reverse: bool = False) -> Tiles:
    """Each element combined with all before it, by an associative `combine(earlier, later)` on tiles or tuples."""
    function, values, axes = _prepare("scan", combine, x, axis)

    def in_order(tiles: networks.Values) -> networks.Values:
        return [_flipped(Tile(it), [axis])._read() for it, axis in zip(tiles, axes, strict=True)] if reverse else tiles

    return _packed(in_order(networks.scan(function, in_order(values), axes)), isinstance(x, tuple | list))


@entry_point
def reduce(combine: Callable[[Tiles, Tiles], Tiles], x: Tiles, axis: int) -> Tiles:
    """Drops an axis, by an associative `combine(earlier, later)` on tiles or on tuples of them."""
    function, values, axes = _prepare("reduce", combine, x, axis)
    totals = zip(networks.reduce(function, values, axes), axes, strict=True)
    return _packed([reshape(it, it.shape[:n] + it.shape[n + 1 :]) for it, n in totals], isinstance(x, tuple | list))


@entry_point
def cumprod(x: Tile, axis: int | None = None) -> Tile:
    """Running products, in f32 for floats and in i64 for integers and bools."""
    return Tile(cumulative("mul", as_value(operand(x)), axis))


@entry_point
def cummax(x: Tile, axis: int | None = None) -> Tile:
    """Running maxima. A NaN wins."""
    return Tile(cumulative("max", as_value(operand(x)), axis))


@entry_point
def flip(x: Tile, axis: Axis = None) -> Tile:
    """Reverses those axes, or all of them."""
    tile = Tile(as_value(operand(x)))
    return _flipped(tile, as_axes(axis, tile.ndim))


def _flipped(x: Tile, axes: Sequence[int]) -> Tile:
    return x[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(x.ndim))] if axes else x
