"""Turns a load of scattered rows into one that `cp.async` can make: scalar code says where each row lies."""

from collections.abc import Sequence

from emmy.ir.access import Access, Index
from emmy.ir.builder import Builder
from emmy.ir.core import Region, Value
from emmy.ir.ops import Broadcast, Const, Elementwise, Iota, Load, PerRow, Reshape, Slice, Transpose
from emmy.ir.types import TileType, i64
from emmy.passes.select.tma_rules import inner_span

Coordinates = tuple[Value | None, ...]  # None along the row
_DEEPEST = 100  # operations


class NoRows(Exception):
    """Why a load's rows cannot be found one at a time."""


def by_rows(access: Access, shape: tuple[int, ...], written: set[int], build: Builder) -> tuple[Access, PerRow]:
    """The access as a matrix of that shape, with scalars that are each row's own, and the operation that makes them."""
    inner = inner_span(access)
    assert inner is not None and inner.tile_axis is not None
    along = int(inner.tile_axis == len(access.shape) - 1)
    row = Value(TileType(i64), "row")
    element = _Element(Region([row]), build, written)
    outer = iter(element.unravel(row, [n for axis, n in enumerate(access.shape) if axis != inner.tile_axis]))
    at = tuple(None if axis == inner.tile_axis else next(outer) for axis in range(len(access.shape)))
    varying = [index for index in access.indices if index is not inner and (index.is_gather or index.limit)]
    positions, mask = element.positions(varying, access.mask, at, 0)
    element.region.results = [mask, *positions]
    types = [value.type for value in element.region.results]
    op = PerRow(rows=shape[1 - along]).bind((), types, [element.region], build.location)
    own = {id(index): Index(result) for index, result in zip(varying, op.results[1:], strict=True)}
    own[id(inner)] = Index(inner.start, inner.limit, along)
    indices = tuple(own.get(id(index), index) for index in access.indices)
    return Access(access.array, access.value, op.results[0], indices, shape), op


class _Element(Builder):
    """Works out single elements of tiles that come from indices and loads."""

    def __init__(self, region: Region, outer: Builder, written: set[int]) -> None:
        super().__init__(region, outer.location)
        self.written = written
        self.known: dict[tuple[Value, Coordinates], Value] = {}

    def unravel(self, number: Value, lengths: Sequence[int]) -> list[Value]:
        coordinates = []
        for length in reversed(lengths[1:]):
            coordinates.append(self.apply("mod", number, length))
            number = self.apply("floordiv", number, length)
        return [number, *reversed(coordinates)]

    def positions(
        self, indices: Sequence[Index], mask: Value, at: Coordinates, depth: int
    ) -> tuple[list[Value], Value]:
        positions, mask = [], self.of(mask, at, depth)
        for index in indices:
            position = self.of(index.start, at, depth)
            if index.limit is not None and index.tile_axis is not None:
                # Far from the array, where the sum could wrap, any position outside it will do.
                position = self.apply("add", self.apply("min", position, 1 << 62), _known(at[index.tile_axis]))
                mask = self.apply("and", mask, self.apply("lt", position, index.limit))
            positions.append(position)
        return positions, mask

    def of(self, tile: Value, at: Coordinates, depth: int) -> Value:
        if not tile.shape:
            return tile
        if (tile, at) not in self.known:
            self.known[tile, at] = self._work_out(tile, at, depth + 1)
        return self.known[tile, at]

    def _work_out(self, tile: Value, at: Coordinates, depth: int) -> Value:
        op = tile.op if depth < _DEEPEST else None
        match op:
            case Iota():
                return _known(at[0])
            case Elementwise():
                return self.elementwise(op.kind, [self.of(value, at, depth) for value in op.operands], tile.dtype)
            case Broadcast():
                inside = (
                    x if length > 1 else self.const(0, i64) for x, length in zip(at, op.source.shape, strict=False)
                )
                return self.of(op.source, tuple(inside), depth)
            case Transpose():
                return self.of(op.source, tuple(at[op.axes.index(axis)] for axis in range(len(at))), depth)
            case Slice():
                moved = zip(at, op.steps, op.starts, strict=True)
                inside = (x and self.apply("add", self.apply("mul", x, step), start) for x, step, start in moved)
                return self.of(op.source, tuple(inside), depth)
            case Reshape():
                number = self.const(0, i64)
                for x, length in zip(at, tile.shape, strict=True):
                    number = self.apply("add", self.apply("mul", number, length), _known(x)) if length > 1 else number
                return self.of(op.source, tuple(self.unravel(number, op.source.shape)), depth)
            case Load() if op.alias_group not in self.written:
                positions, mask = self.positions(op.access.indices, op.mask, at, depth)
                operands = [op.array, self.of(op.value, at, depth), mask, *positions]
                return self.value(Load(spans=(None,) * len(positions), shape=()), operands, TileType(tile.dtype))
        raise NoRows("its index or mask comes from a variable, a reduction or written memory")


def _known(coordinate: Value | None) -> Value:
    if coordinate is None:
        raise NoRows("its index or mask varies along the array's contiguous axis")
    return coordinate


def hoist(op: PerRow, regions: Sequence[Region]) -> None:
    """Appends it to the innermost of these nested regions that it needs, and what needs less to the outer ones."""
    (body,) = op.regions
    depths = {value: depth for depth, it in enumerate(regions) for value in it.arguments}
    depths |= {value: depth for depth, it in enumerate(regions) for inner in it.ops for value in inner.results}
    for inner in body.ops:
        depths[inner.result] = max((depths.get(value, 0) for value in inner.operands), default=0)
    deepest = max(depths.get(value, 0) for value in body.results)
    handed: dict[Value, Value] = {}  # what stands for a value of the body, outside the region that now makes it
    for depth, region in enumerate(regions[: deepest + 1]):
        mapping = {old: Value(old.type) for old in (*body.arguments, *handed)}
        own = [it for it in body.ops if depths[it.result] == depth or isinstance(it, Const)]
        part = Region(list(mapping.values()), [it.clone(mapping) for it in own])
        if depth == deepest:
            part.results = [mapping.get(value, value) for value in body.results]
            op.operands, op.regions = list(handed.values()), [part]
            region.ops.append(op)
        elif made := [it.result for it in own if not isinstance(it, Const)]:
            part.results = [mapping[value] for value in made]
            needed = {value for it in body.ops if depths[it.result] > depth for value in it.operands}.union(
                body.results
            )
            early = PerRow(rows=op.rows).bind(handed.values(), [value.type for value in made], [part], op.location)
            region.ops.append(early)
            handed |= {value: result for value, result in zip(made, early.results, strict=True) if value in needed}
