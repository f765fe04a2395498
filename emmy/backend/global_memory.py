"""Lowers loads and stores between global memory and registers."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from emmy.backend.state import Lowering, Position, Rules
from emmy.ir.access import Access, Index
from emmy.ir.core import Value
from emmy.ir.layout import Digit, Layout, uniform_layout
from emmy.ir.ops import Block, Broadcast, Load, Prefetch, Store, ThreadAccess
from emmy.ir.ops.thread import PrefetchL2
from emmy.ir.types import Memory, bool_, i32, i64

_FAR = 1 << 62  # past any array, and short of overflowing


class GlobalTile:
    """Addresses and bounds for one access."""

    def __init__(self, b: Lowering, access: Access) -> None:
        self.b, self.access = b, access
        self.origin = b.parameter("pointer", access.array, i64)
        self.strides: dict[int, Value] = {}  # in bytes, by the tile's axis
        # Along each axis of the tile, the positions that take part are first <= position < end.
        self.first: dict[int, Value] = {}
        self.end: list[Value] = [b.const(length, i32) for length in access.shape]
        self.room: dict[int, Value] = {}  # `end` before it is clipped to the tile
        self.present = b.const(True, bool_) if access.mask.shape else b.scalar(access.mask)
        for axis, index in enumerate(access.indices):
            if index.is_gather:
                continue
            stride = b.stride_bytes(access.array, axis)
            self.origin = b.add(self.origin, b.mul(b.scalar(index.start, i64), stride))
            if index.tile_axis is None:
                self.present = b.all(self.present, self._within(index.start, b.scalar(index.start), axis))
            else:
                self.strides[index.tile_axis] = stride
                self._bound(index, index.tile_axis, b.length(access.array, axis))

    def _within(self, index: Value, position: Value, axis: int) -> Value:
        b, length = self.b, self.b.length(self.access.array, axis)
        dtype = i32 if length.dtype is i32 and b.facts[index].fits(i32) else i64
        position = b.cast(position, dtype)
        inside = b.apply("lt", position, b.cast(length, dtype))
        return inside if b.facts[index].low >= 0 else b.all(inside, b.apply("le", 0, position))

    def _bound(self, index: Index, tile_axis: int, length: Value) -> None:
        b, size = self.b, self.access.shape[tile_axis]
        assert index.limit is not None
        short = length.dtype is i32 and b.facts[index.start].fits(i32) and b.facts[index.limit].fits(i32)
        dtype = i32 if short else i64
        start = b.scalar(index.start, dtype)
        if b.facts[index.start].low < 0:
            start = b.clamp(start, -size, min(dtype.limits[1], _FAR))
            self.first[tile_axis] = b.cast(b.apply("max", b.apply("neg", start), 0), i32)
        end = b.clamp(b.scalar(index.limit, dtype), 0, b.cast(length, dtype))
        self.room[tile_axis] = b.apply("sub", end, start)
        self.end[tile_axis] = b.cast(b.clamp(self.room[tile_axis], 0, size), i32)

    def address(self, positions: Sequence[Position], register: int = 0) -> tuple[Value, int]:
        """An address, and a constant for the instruction to add."""
        b, address, offset = self.b, self.origin, 0
        for axis, stride in self.strides.items():
            address = b.add(address, b.mul(b.cast(positions[axis].dynamic, i64), stride))
        for axis, index in enumerate(self.access.indices):
            if index.is_gather:
                position = b.cast(b.lowered[index.start][register], i64)
                address = b.add(address, b.mul(position, b.stride_bytes(self.access.array, axis)))
        for axis, stride in self.strides.items():
            if stride.constant is None:
                address = b.add(address, b.mul(stride, positions[axis].constant))
            else:
                offset += stride.constant * positions[axis].constant
        return address, offset

    def takes_part(self, positions: Sequence[Position], register: int = 0) -> Value:
        b, conditions = self.b, [self.present]
        for axis, position in enumerate(positions):
            conditions.append(b.below(position, self.end[axis]))
            if axis in self.first:
                conditions.append(b.apply("not", b.below(position, self.first[axis])))
        for axis, index in enumerate(self.access.indices):
            if index.is_gather:
                conditions.append(self._within(index.start, b.lowered[index.start][register], axis))
        if self.access.mask.shape:
            conditions.append(b.lowered[self.access.mask][register])
        return b.all(*conditions)

    def is_whole(self) -> Value:
        """Whether every position of a plain block takes part."""
        b = self.b
        ends = [b.apply("le", self.access.shape[axis], room) for axis, room in self.room.items()]
        return b.all(self.present, *ends, *(b.apply("eq", first, 0) for first in self.first.values()))

    def in_vectors(self, layout: Layout, body: Callable[[int], list[Value]], widest: int = 16) -> list[Value]:
        """Runs `body` with the widest vector that fits, or with single elements where a span cuts one in two."""
        b, access, index = self.b, self.access, self.access.contiguous_index
        if index is None or index.tile_axis is None:
            return body(1)
        width = math.gcd(access.vector_width(layout), widest)
        varying = [value for value in (access.mask, *(index.start for index in access.indices)) if value.shape]
        while any(
            x is not b.lowered[value][n - n % width] for value in varying for n, x in enumerate(b.lowered[value])
        ):
            width //= 2
        edges = self.end[index.tile_axis]
        if not b.facts.divides(width, index.start):
            edges = b.apply("or", edges, b.scalar(index.start, i32))
        whole = b.apply("eq", b.apply("and", edges, width - 1), 0)
        return b.branch(whole, lambda: body(width), lambda: body(1), rare=1)


def prepare(b: Lowering, op: ThreadAccess) -> tuple[GlobalTile, Layout, list[Value], list[list[Position]]]:
    access, layout = op.access, op.layout or uniform_layout(b.warps)
    return GlobalTile(b, access), layout, b.registers(access.value, layout), b.positions(layout)


def _load(b: Lowering, op: Load) -> list[list[Value]]:
    tile, layout, fills, positions = prepare(b, op)

    def load(width: int) -> list[Value]:
        loaded = []
        for n in range(0, layout.registers, width):
            address, guard = tile.address(positions[n], n), tile.takes_part(positions[n], n)
            loaded += b.load(Memory.GLOBAL, address, fills[n : n + width], guard)
        return b.pack(loaded)  # still as words: taking them apart here would wait for the loads

    return [b.unpack(tile.in_vectors(layout, load), op.result.dtype, layout.registers)]


def _prefetch(b: Lowering, op: Prefetch) -> None:
    tile, layout, _, positions = prepare(b, op)
    index = tile.access.contiguous_index
    assert index is not None and index.tile_axis is not None
    for n in range(0, layout.registers, layout.vector(index.tile_axis)):
        address, offset = tile.address(positions[n])
        b.emit(PrefetchL2(offset=offset), [address], guard=tile.takes_part(positions[n]))


def store_from_registers(b: Lowering, op: Store) -> None:
    tile, layout, values, positions = prepare(b, op)
    held = {value: b.lowered[value] for value in op.positions}
    if (traded := _traded_layout(tile.access, layout)) and _move_indices(b, tile.access, layout, traded):
        layout, values = traded, _trade_within_quads(b, layout, traded, values)
        positions = b.positions(layout)
    writer = b.is_first_copy(layout)

    def store(width: int) -> list[Value]:
        for n in range(0, layout.registers, width):
            guard = b.all(writer, tile.takes_part(positions[n], n))
            b.store(Memory.GLOBAL, tile.address(positions[n], n), values[n : n + width], guard)
        return []

    tile.in_vectors(layout, store)
    b.lowered.update(held)


def _traded_layout(access: Access, layout: Layout) -> Layout | None:
    """Where four lanes hold neighbouring words, as in a product's result: one with 16 bytes in each lane instead."""
    index, array = access.contiguous_index, access.array
    if index is None or index.tile_axis is None or array.type.alignment != 16 or array.dtype.bits != 16:
        return None
    pair, quad = Digit("register", 2, index.tile_axis, 1), Digit("lane", 4, index.tile_axis, 2)
    words = next((it for it in layout.unit("register") if it[2:] == (index.tile_axis, 8) and it.size % 4 == 0), None)
    if words is None or layout.digits[0] != pair or layout.unit("lane")[0] != quad or access.mask.shape:
        return None
    new = {
        pair: pair._replace(size=8),
        quad: quad._replace(stride=8),
        words: words._replace(size=words.size // 4, stride=32),
    }
    return Layout.of(layout.rank, [new.get(digit, digit) for digit in layout.digits])


def _move_indices(b: Lowering, access: Access, layout: Layout, new: Layout) -> bool:
    """Brings a scatter's indices into the new layout, if they are the same along each row."""
    axis = new.digits[0].axis
    assert axis is not None
    scattered = {index.start for index in access.indices if index.is_gather}
    if not all(
        (op := value.made_by(Broadcast)) and op.source.shape[axis : axis + 1] in ((), (1,)) for value in scattered
    ):
        return False
    rows = [list(map(tuple, np.delete(it.register_positions, axis, 1).tolist())) for it in (layout, new)]
    for value in scattered:
        by_row = dict(zip(rows[0], b.lowered[value], strict=True))
        b.lowered[value] = [by_row[row] for row in rows[1]]
    return True


def _trade_within_quads(b: Lowering, layout: Layout, new: Layout, values: list[Value]) -> list[Value]:
    """Four lanes hold a word each of four fragments' rows. Transposed, each stores 16 bytes, and sectors are whole."""
    numbers = {tuple(position): number for number, position in enumerate(layout.register_positions.tolist())}
    traded, along = [], new.register_positions[1]
    for first in new.register_positions[::8]:
        words = [b.pack(values[(n := numbers[tuple(first + 8 * step * along)]) : n + 2])[0] for step in range(4)]
        for bit, low in ((1, 0), (1, 2), (2, 0), (2, 1)):
            upper = b.apply("ne", b.apply("and", b.lane, bit), 0)
            pair = words[low], words[low + bit]
            received = b.shuffle(b.apply("select", upper, *pair), "bfly", bit)
            words[low] = b.apply("select", upper, received, pair[0])
            words[low + bit] = b.apply("select", upper, pair[1], received)
        traded += b.unpack(words, values[0].dtype, 8)
    return traded


RULES: Rules = {Load: _load, Prefetch: _prefetch, Block: lambda b, op: [GlobalTile(b, op.access)]}
