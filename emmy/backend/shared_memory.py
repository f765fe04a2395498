"""Lowers reads and writes of swizzled tiles in shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from emmy.backend.state import Lowering, Position, Rules
from emmy.ir.core import Value
from emmy.ir.layout import Layout
from emmy.ir.ops import FromShared, Patch, ToShared
from emmy.ir.ops.thread import ProxyFence
from emmy.ir.types import Memory, SharedType, i32, i64


@dataclass(frozen=True)
class SharedTile:
    type: SharedType
    base: Value
    offset: int = 0

    def transposed(self) -> SharedTile:
        return replace(self, type=replace(self.type, shape=self.type.shape[::-1], inner_axis=1 - self.type.inner_axis))

    def address(self, b: Lowering, positions: Sequence[Position], run: int = 1) -> tuple[Value, int]:
        """Of `run` neighbours in a row, with as much as possible in the constant. A dead position gets a live one's."""
        type = self.type
        row = _clamped(b, positions[1 - type.inner_axis], type.shape[1 - type.inner_axis] - 1)
        column = _clamped(b, positions[type.inner_axis], type.shape[type.inner_axis] - run)
        panel, within = divmod(column.constant, type.panel_columns)
        if any(value & within for value in column.possible):  # the sum would carry, so it is no XOR
            column, within = replace(column, dynamic=b.add(column.dynamic, within)), 0
        rows = b.add(row.dynamic, row.constant % 8)
        row_start = b.mul(rows, type.width)
        swizzle = b.mul(b.digit(row_start, 128, type.width // 16), 16)
        in_row = b.apply("xor", b.mul(b.apply("urem", column.dynamic, type.panel_columns), type.dtype.bytes), swizzle)
        address = b.add(row_start, in_row)
        if max(column.possible) + column.constant % type.panel_columns >= type.panel_columns:
            address = b.add(address, b.mul(b.apply("udiv", column.dynamic, type.panel_columns), type.panel_bytes))
        constant = self.offset + panel * type.panel_bytes + row.constant // 8 * 8 * type.width
        return b.add(self.base, b.apply("xor", address, within * type.dtype.bytes)), constant

    def vector(self, layout: Layout) -> int:
        axis = self.type.inner_axis
        return math.gcd(layout.vector(axis), self.type.shape[axis], self.type.dtype.count_in(16))


def _clamped(b: Lowering, position: Position, highest: int) -> Position:
    if position.highest <= highest:
        return position
    possible = frozenset(min(value + position.constant, highest) for value in position.possible)
    return Position(b.apply("min", b.whole(position), highest), possible)


def _to_shared(b: Lowering, op: ToShared) -> list[SharedTile]:
    source = op.source
    tile, layout = SharedTile(op.result.type, b.shared, op.buffer.offset), source.type.layout
    width, positions, writer = tile.vector(layout), b.positions(layout), b.is_first_copy(layout)
    values = [b.to_tf32(x, op.to_tf32) if op.to_tf32 else x for x in b.lowered[source]]
    for n in range(0, layout.registers, width):
        guard = b.all(writer, b.is_live(positions[n], source.shape))
        b.store(Memory.SHARED, tile.address(b, positions[n], width), values[n : n + width], guard)
    if op.for_async_proxy:
        b.emit(ProxyFence())
    return [tile]


def _from_shared(b: Lowering, op: FromShared) -> list[list[Value]]:
    tile, layout = b.lowered[op.source], op.result.type.layout
    axis, positions = tile.type.inner_axis, layout.register_positions
    width = math.gcd(layout.run(axis, "register"), tile.type.shape[axis], tile.type.dtype.count_in(16))
    zeros, runs, registers = [b.const(0, op.result.dtype)] * width, {}, []
    for at, within in zip(b.positions(layout), (positions[:, axis] % width).tolist(), strict=True):
        first = tuple(it + -within if n == axis else it for n, it in enumerate(at))
        if first not in runs:  # its neighbours need not be in the next registers
            runs[first] = b.load(Memory.SHARED, tile.address(b, first, width), zeros)
        registers.append(runs[first][within])
    return [registers]


def _patch(b: Lowering, op: Patch) -> None:
    tile, axis = b.lowered[op.tile], op.axis
    type: SharedType = tile.type
    size = type.shape[axis]
    count = b.cast(b.clamp(b.scalar(op.count, i64), 0, size), i32)
    run = 1 if axis == type.inner_axis else type.dtype.count_in(16)
    across = type.shape[1 - axis] // run

    def zero(number: Value, _: list[Value]) -> list[Value]:
        along = b.moved(b.fixed(0), b.apply("udiv", number, across), range(size))
        other = b.moved(b.fixed(0), b.apply("urem", number, across), range(across), run)
        address = tile.address(b, (other, along) if axis else (along, other), run)
        b.store(Memory.SHARED, address, [b.const(0, type.dtype)] * run)
        return []

    with b.when(b.apply("lt", count, size), rare=0):
        b.loop(b.add(b.mul(count, across), b.thread), size * across, b.threads, [], zero)
        b.emit(ProxyFence())  # before wgmma reads these bytes, or TMA writes them again
        b.barrier()


RULES: Rules = {ToShared: _to_shared, FromShared: _from_shared, Patch: _patch}
