"""Lowers loops, branches and the grid. Each carries the cursors of the rings that move inside it."""

import math
from collections.abc import Iterator
from functools import partial, reduce

from emmy.backend.cluster import cluster_place
from emmy.backend.rings import CURSOR_KINDS
from emmy.backend.state import Lowering, Rule
from emmy.ir.core import Op, Region, Value
from emmy.ir.types import i32, i64


class _Carried:
    """Flattens tiles and cursors into the scalars that cross a region's edge. 16-bit elements cross in pairs."""

    def __init__(self, b: Lowering, op: Op) -> None:
        self.b = b
        moved = (inner for inner in op.walk() if inner.kind in CURSOR_KINDS)
        self.cursors = list(dict.fromkeys((inner.kind, inner.attrs["ring"]) for inner in moved))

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
    return value.dtype.bytes == 2 and bool(value.shape)


def _for(b: Lowering, op: Op) -> list[list[Value]]:
    (body,), carried = op.regions, _Carried(b, op)

    def step(index: Value, state: list[Value]) -> list[Value]:
        b.lowered.update(zip(body.arguments, [[index], *carried.arriving(body.arguments[1:], state)], strict=True))
        b.run(body)
        b.location = op.location
        return carried.leaving(body.results)

    start, stop, stride = map(b.scalar, op.operands[:3])
    return carried.arriving(op.results, b.loop(start, stop, stride, carried.leaving(op.operands[3:]), step))


def _if(b: Lowering, op: Op) -> list[list[Value]]:
    carried = _Carried(b, op)
    before = carried.leaving([])

    def branch(region: Region) -> list[Value]:
        carried.arriving([], before)
        b.run(region)
        b.location = op.location
        return carried.leaving(region.results)

    then, otherwise = (partial(branch, region) for region in op.regions)
    return carried.arriving(op.results, b.branch(b.scalar(op.operands[0]), then, otherwise, **op.attrs))


class _Tiles:
    """Numbers a grid's tiles, or its clusters of tiles."""

    def __init__(self, b: Lowering, op: Op) -> None:
        self.b, self.op, self.cluster = b, op, b.program.attrs["cluster"]
        self.strides = [step * size for step, size in zip(op.attrs["steps"], self.cluster, strict=True)]
        # A producer has few registers, and `Launch.blocks` limits its tiles.
        self.dtype = i32 if b.program.attrs["producer"] else i64
        # The host launches nothing if an extent is not positive.
        self.counts = [
            b.cast(b.add(b.apply("udiv", b.add(b.scalar(extent, i64), -1), stride), 1), self.dtype)
            for extent, stride in zip(op.operands, self.strides, strict=True)
        ]
        self.total = reduce(b.mul, self.counts, b.const(1, self.dtype))

    def indices(self, number: Value) -> list[Value]:
        return _tile_indices(self.b, number, self.counts, _group_height(self.b, self.strides))

    def set_starts(self, indices: list[Value]) -> None:
        b = self.b
        for axis, start in enumerate(self.op.regions[0].arguments):
            first = b.mul(b.cast(indices[axis], start.dtype), self.cluster[axis])
            index = b.add(first, b.cast(cluster_place(b, axis), start.dtype))
            b.lowered[start] = [b.mul(index, self.op.attrs["steps"][axis])]


def _block_number(b: Lowering) -> Value:
    """In a grid with a block for each tile."""
    x, y, width = (b.cast(b.special(name), i64) for name in ("ctaid.x", "ctaid.y", "nctaid.x"))
    return b.add(b.mul(y, width), x)


def _ahead(b: Lowering, op: Op) -> None:
    tiles, number = _Tiles(b, op), b.add(_block_number(b), op.attrs["distance"])
    with b.when(b.apply("lt", number, tiles.total)):
        tiles.set_starts(tiles.indices(number))
        b.run(op.regions[0])


def _grid(b: Lowering, op: Op) -> None:
    (body,), carried, tiles = op.regions, _Carried(b, op), _Tiles(b, op)
    total, dtype, blocks = tiles.total, tiles.dtype, math.prod(tiles.cluster)

    def tile(number: Value, state: list[Value]) -> list[Value]:
        carried.arriving([], state)
        indices = tiles.indices(number)
        if not b.in_producer:
            b.emit("tile", [b.add(b.mul(number, blocks), b.cast(b.apply("urem", b.special("ctaid.x"), blocks), dtype))])
        tiles.set_starts(indices)
        b.tile_starts = body.arguments
        b.run(body)
        b.location, b.tile_starts = op.location, []
        return carried.leaving([])

    before = carried.leaving([])
    x, width = (b.cast(b.apply("udiv", b.special(name), blocks), dtype) for name in ("ctaid.x", "nctaid.x"))

    def one_round(first: Value, state: list[Value]) -> list[Value]:
        # Dealt to and fro, tiles that get shorter along the grid give every block about the same work.
        backwards = b.apply("ne", b.apply("and", state[0], 1), 0)
        number = b.add(first, b.apply("select", backwards, b.apply("sub", b.add(width, -1), x), x))
        cursors = b.branch(b.apply("lt", number, total), lambda: tile(number, state[1:]), lambda: state[1:])
        return [b.add(state[0], 1), *cursors]

    if b.program.attrs["producer"]:  # the producer fills the next tile's slots during this one's end
        carried.arriving([], b.loop(0, total, width, [b.const(0, i32), *before], one_round)[1:])
    else:
        number = _block_number(b)
        carried.arriving([], b.branch(b.apply("lt", number, total), lambda: tile(number, before), lambda: before))


def _group_height(b: Lowering, strides: list[int]) -> int:
    """Tiles that run at one time should cover a square of the last two axes: it shares the most operands in L2."""
    if len(strides) < 2 or min(strides[-2:]) == 1 or not b.program.ops("dot"):
        return 1
    at_once = b.target.sms // math.prod(b.program.attrs["cluster"])
    return 1 << max(0, round(math.log2(at_once * strides[-1] / strides[-2]) / 2))


def _tile_indices(b: Lowering, number: Value, counts: list[Value], height: int) -> list[Value]:
    """Row-major, but for the last two axes, which go in bands of `height` rows, column by column and to and fro."""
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


RULES: dict[str, Rule] = {"for": _for, "if": _if, "grid": _grid, "ahead": _ahead}
