"""The gradients found so far, and the language's operations with which a rule writes their terms."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from emmy.ir.core import Region, Value
from emmy.ir.gradient import is_finite
from emmy.ir.ops import Dot, Elementwise, For
from emmy.ir.types import DType, TileType, f32, i64
from emmy.lang import movement, parts
from emmy.lang.functions import arange, broadcast_to, where
from emmy.lang.tangents import partials_of
from emmy.lang.tile import Tile
from emmy.lang.tracer import current


def zeros(shape: tuple[int, ...]) -> Tile:
    return Tile(current().splat(0, f32, shape))


def times(grad: Tile, partial: Any) -> Tile:
    """Zero wins over NaN, so that an element that was dropped later gives nothing."""
    if not isinstance(partial, Tile):
        return grad if partial == 1 else grad * partial
    return grad * partial if is_finite(partial._read()) else where(grad == 0, 0.0, grad * partial)


def product(left: Tile, right: Tile, start: Tile) -> Tile:
    dot = Dot(accumulate="fp32", k_range=(0, left.shape[1]))
    return Tile(current().value(dot, [it._read() for it in (left, right, start)], start._type))


def loop(
    bounds: Sequence[Tile | int], initial: Sequence[Tile], body: Callable[[Tile, list[Tile]], Sequence[Tile]]
) -> list[Tile]:
    """From a start to a stop, by a step."""
    tracer, starts = current(), [tile._read() for tile in initial]
    controls = [it._read() if isinstance(it, Tile) else tracer.const(it, i64) for it in bounds]
    types = [value.type for value in starts]
    with tracer.inside(Region(map(Value, [TileType(i64), *types]))) as region:
        index, *carried = map(Tile, region.arguments)
        region.results = [tile._read() for tile in body(index, carried)]
    return list(map(Tile, tracer.op(For(), [*controls, *starts], types, [region]).results))


class Gradients(dict[Value, Tile]):
    """Implements `emmy.ir.gradient.Gradients`, which says what each method does."""

    zeros, where, product = staticmethod(zeros), staticmethod(where), staticmethod(product)

    def __init__(self, active: set[Value], primals: dict[Value, Value]) -> None:
        self.active, self.primals = active, primals
        self.region = Region()
        self._factors: dict[Value, tuple[Tile, Tile]] = {}  # by the gradient that they make

    def primal(self, value: Value) -> Tile:
        return Tile(self.primals[value])

    def of(self, value: Value) -> Tile:
        return self[value] if value in self else zeros(value.shape)

    def add(self, value: Value, term: Tile) -> None:
        if value not in self.active:
            return
        axes = tuple(axis for axis in range(term.ndim) if not value.shape or value.shape[axis] < term.shape[axis])
        term = broadcast_to(term.sum(axes, keepdims=bool(value.shape)) if axes else term, value.shape)
        self[value] = self[value] + term if value in self else term

    def add_factored(self, value: Value, seed: Tile, rows: Tile) -> None:
        """Adds seed * rows. A product can take the 16-bit seed as it is, and apply the rows' factor elsewhere."""
        self.add(value, seed.to(f32) * rows)
        self._factors[self[value]._read()] = seed, rows

    def factored(self, grad: Tile) -> tuple[Tile, Tile | None]:
        return self._factors.get(grad._read(), (grad, None))

    def chained(self, op: Elementwise, grad: Tile) -> Iterator[Tile]:
        return (times(grad, partial) for partial in partials_of(op, self.primal))

    def positions(self, length: int, axis: int, rank: int, dtype: DType = i64) -> Tile:
        return arange(length, dtype=dtype).reshape([length if each == axis else 1 for each in range(rank)])

    def placed(self, part: Tile, window: tuple[slice, ...], shape: tuple[int, ...]) -> Tile:
        return Tile(parts.replaced(zeros(shape)._read(), window, part._read()))

    def flipped(self, x: Tile, axis: int, flip: int) -> Tile:
        return Tile(movement.permute(x._read(), axis, x.shape[axis], flip=flip))

    def taken(self, x: Tile, indices: Tile, axis: int) -> Tile:
        shape = (*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :])
        return Tile(parts.take(x._read(), broadcast_to(indices, shape)._read(), axis))

    def summed(self, count: int, term: Callable[[Tile], Tile], shape: tuple[int, ...]) -> Tile:
        return loop((0, count, 1), [zeros(shape)], lambda number, totals: [totals[0] + term(number)])[0]
