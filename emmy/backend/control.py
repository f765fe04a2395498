"""Lowers loops, branches and the grid. Each carries the cursors of the rings that move inside it."""

import math
from collections.abc import Iterator
from functools import partial, reduce

from emmy.backend.cluster import cluster_place
from emmy.backend.state import Lowering, Rules
from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import Ahead, For, Grid, If, OverTiles, RingOp, While
from emmy.ir.ops.thread import BeginTile
from emmy.ir.types import i32, i64


class _Carried:
    """Flattens tiles and cursors into the scalars that cross a region's edge. 16-bit elements cross in pairs."""

    def __init__(self, b: Lowering, op: Op) -> None:
        self.b = b
        self.cursors = list(dict.fromkeys((type(it), it.ring) for it in op.walk() if isinstance(it, RingOp)))

    def leaving(self, values: list[Value]) -> list[Value]:
        b = self.b
        flat = [x for value in values for x in (b.pack(b.lowered[value]) if _in_pairs(value) else b.lowered[value])]
        return flat + [x for key in self.cursors for x in b.cursors[key]]

    def arriving(self, values: list[Value], flat: list[Value]) -> list[list[Value]]:
        b, scalars = self.b, iter(flat)
        tiles = [self._tile(value, scalars) for value in values]
        b.cursors.update((key, [next(scalars), next(scalars)]) for key in self.cursors)
        return tiles

    def _tile(self, value: Value, scalars: Iterator[Value]) -> list[Value]:
        count = self.b.layout(value).registers
        if _in_pairs(value):
            return self.b.unpack([next(scalars) for _ in range(-(-count // 2))], value.dtype, count)
        return [next(scalars) for _ in range(count)]


def _in_pairs(value: Value) -> bool:
    return value.dtype.bits == 16 and bool(value.shape)


def _loop(b: Lowering, op: For | While) -> list[list[Value]]:
    body, carried = op.body, _Carried(b, op)

    def step(index: Value, state: list[Value]) -> list[Value]:
        b.lowered.update(zip(body.arguments, [[index], *carried.arriving(body.arguments[1:], state)], strict=True))
        b.run(body)
        b.location = op.location
        return carried.leaving(body.results)

    if isinstance(op, While):
        return carried.arriving(op.results, b.repeat(While(), [], i64, carried.leaving(op.initial), step))
    start, stop, stride = map(b.scalar, op.controls)
    return carried.arriving(op.results, b.loop(start, stop, stride, carried.leaving(op.initial), step))


def _if(b: Lowering, op: If) -> list[list[Value]]:
    carried = _Carried(b, op)
    before = carried.leaving([])

    def branch(region: Region) -> list[Value]:
        carried.arriving([], before)
        with b.set_apart(region):
            b.run(region)
        b.location = op.location
        return carried.leaving(region.results)

    then, otherwise = (partial(branch, region) for region in op.regions)
    return carried.arriving(op.results, b.branch(b.scalar(op.condition), then, otherwise, op.rare))


class _Tiles:
    """Numbers a grid's tiles, or its clusters of tiles."""

    def __init__(self, b: Lowering, op: OverTiles) -> None:
        self.b, self.op, self.cluster = b, op, b.schedule.cluster
        strides = [step * size for step, size in zip(op.steps, self.cluster, strict=True)]
        # A producer has few registers, and `Launch.blocks` limits its tiles.
        self.dtype = i32 if b.schedule.order.is_persistent else i64
        # The host launches nothing if an extent is not positive.
        self.counts = [
            b.cast(b.add(b.apply("udiv", b.add(b.scalar(extent, i64), -1), stride), 1), self.dtype)
            for extent, stride in zip(op.extents, strides, strict=True)
        ]
        self.total = reduce(b.mul, self.counts, b.const(1, self.dtype))

    def indices(self, number: Value) -> list[Value]:
        return _tile_indices(self.b, number, self.counts, self.b.schedule.order.group_rows)

    def set_starts(self, indices: list[Value]) -> None:
        b = self.b
        for axis, start in enumerate(self.op.starts):
            first = b.mul(b.cast(indices[axis], start.dtype), self.cluster[axis])
            index = b.add(first, b.cast(cluster_place(b, axis), start.dtype))
            b.lowered[start] = [b.mul(index, self.op.steps[axis])]


def _block_number(b: Lowering) -> Value:
    """Or its cluster's, in a grid with a block for each tile."""
    x, y, width = (b.cast(it, i64) for it in (b.special("ctaid.x"), b.special("ctaid.y"), b.special("nctaid.x")))
    return b.apply("udiv", b.add(b.mul(y, width), x), math.prod(b.schedule.cluster))


def _ahead(b: Lowering, op: Ahead) -> None:
    tiles, number = _Tiles(b, op), b.add(_block_number(b), op.distance)
    with b.when(b.apply("lt", number, tiles.total)):
        tiles.set_starts(tiles.indices(number))
        b.run(op.regions[0])


def _grid(b: Lowering, op: Grid) -> None:
    (body,), carried, tiles = op.regions, _Carried(b, op), _Tiles(b, op)
    total, dtype, blocks = tiles.total, tiles.dtype, math.prod(tiles.cluster)

    def tile(number: Value, state: list[Value]) -> list[Value]:
        carried.arriving([], state)
        indices = tiles.indices(number)
        if not b.in_producer:
            b.emit(
                BeginTile(),
                [b.add(b.mul(number, blocks), b.cast(b.apply("urem", b.special("ctaid.x"), blocks), dtype))],
            )
        tiles.set_starts(indices)
        if b.is_shared is not None:
            b.lowered[op.starts[0]] = [b.apply("select", b.is_shared, b.lowered[op.starts[0]][0], 0)]
        b.tile_starts = body.arguments
        b.run(body)
        b.location, b.tile_starts = op.location, []
        return carried.leaving([])

    before = carried.leaving([])
    x, width = (b.cast(b.apply("udiv", it, blocks), dtype) for it in (b.special("ctaid.x"), b.special("nctaid.x")))

    def one_round(first: Value, state: list[Value]) -> list[Value]:
        # In serpentine order, tiles that get shorter along the grid give every block about the same work.
        backwards = b.apply("ne", b.apply("and", state[0], 1), 0)
        number = b.add(first, b.apply("select", backwards, b.apply("sub", b.add(width, -1), x), x))
        cursors = b.branch(b.apply("lt", number, total), lambda: tile(number, state[1:]), lambda: state[1:])
        return [b.add(state[0], 1), *cursors]

    def one_wave(first: Value, cursors: list[Value]) -> list[Value]:
        """A shared tile is its blocks' last, so their rings are free for them to meet in."""
        b.is_shared = b.apply("le", b.apply("sub", total, first), (wave or 0) // 2)
        number = b.add(first, b.apply("select", b.is_shared, x, b.special("ctaid.x")))
        cursors = b.branch(b.apply("lt", number, total), lambda: tile(number, cursors), lambda: cursors)
        b.is_shared = None
        return cursors

    if wave := b.schedule.order.wave:
        carried.arriving([], b.loop(0, total, wave, before, one_wave))
    elif b.schedule.order.is_persistent:
        carried.arriving([], b.loop(0, total, width, [b.const(0, i32), *before], one_round)[1:])
    else:
        number = _block_number(b)
        carried.arriving([], b.branch(b.apply("lt", number, total), lambda: tile(number, before), lambda: before))


def _tile_indices(b: Lowering, number: Value, counts: list[Value], height: int) -> list[Value]:
    """Row-major, but the last two axes go in bands of `height` rows, column by column in serpentine order."""
    if height > 1:
        *outer, within = _tile_indices(b, number, [*counts[:-2], b.mul(*counts[-2:])], 1)
        rows, columns = counts[-2:]
        band, within = b.divmod(within, b.mul(columns, height))
        top = b.mul(band, height)
        column, row = b.divmod(within, b.apply("min", b.apply("sub", rows, top), height))
        backwards = b.apply("ne", b.apply("and", band, 1), 0)
        return [
            *outer,
            b.add(top, row),
            b.apply("select", backwards, b.apply("sub", b.add(columns, -1), column), column),
        ]
    indices = []
    for count in reversed(counts[1:]):
        number, index = b.divmod(number, count)
        indices.append(index)
    return [number, *reversed(indices)]


RULES: Rules = {For: _loop, While: _loop, If: _if, Grid: _grid, Ahead: _ahead}
