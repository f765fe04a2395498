"""Lowers TMA loads.

An H100 fetches a row about four times as fast as it fills one that lies outside the map. So where a tile hangs over
its array's edge in every step, the rest comes as a box of just that height, followed by a plain copy of zeros. Those
stay in a slot for the rest of the loop.
"""

from __future__ import annotations

import copy
from typing import Literal

from emmy.backend.boxes import Boxes
from emmy.backend.cluster import cluster_place, peer_mask
from emmy.backend.shared_memory import SharedTile
from emmy.backend.state import Lowering
from emmy.hardware.copies import FEWEST_TRIMMED_ROWS, MOST_FILLED_ROWS
from emmy.ir.core import Value
from emmy.ir.ops import Copy, Fill, For
from emmy.ir.ops.thread import BulkLoad, MbarrierExpect, TmaLoad, Zeros
from emmy.ir.types import SharedType, bool_, i32, i64

_MOST_PANELS = 4  # that may lie outside, as each takes some of the producer's few registers


def load_by_tma(b: Lowering, fill: Fill, tiles: list[SharedTile], barrier: Value) -> None:
    loads = [
        _Load(b, op, tile, barrier, _has_its_zeros(b, fill, op)) for op, tile in zip(fill.copies, tiles, strict=True)
    ]
    # A box counts in full even where it hangs over the array, and so do the parts that other blocks send.
    expected = sum(type.dtype.bytes_for(type.shape[0] * type.shape[1]) for type in fill.ring.tiles)
    # A guard on each panel would slow the producer's one thread in every tile, and few tiles need them.
    b.branch(
        b.all(*(load.begins_inside(load.panels[-1]) for load in loads)),
        lambda: _fill(b, [load.with_every_panel() for load in loads], barrier, expected),
        lambda: _fill(b, [load.pinned() for load in loads], barrier, expected),
        rare=1,
    )


def _fill(b: Lowering, loads: list[_Load], barrier: Value, expected: int) -> list[Value]:
    spared = b.add(b.const(0, i32), *(load.spared(panel) for load in loads for panel in load.panels))
    b.emit(MbarrierExpect(bytes=expected), [barrier, *[spared] * (spared.constant != 0)])
    for load in loads:
        for panel in load.panels:
            load.fetch(panel)

    def copy_zeros() -> list[Value]:
        for load in map(_Load.pinned, loads):
            for panel in load.panels:
                load.copy_zeros(panel)
        return []

    is_done = b.all(*(b.apply("not", load.needs_zeros(load.panels[-1])) for load in loads))
    return b.branch(is_done, list, copy_zeros, rare=1)


def _has_its_zeros(b: Lowering, fill: Fill, copy: Copy) -> Value:
    """Whether the same loop filled this slot last, and cut the tile off in the same place."""
    loop = next((it for it in b.program.ops(For) if fill in it.body.ops), None)
    if loop is None or copy.multicast or [it for it in loop.body.find(Fill) if it.ring is fill.ring] != [fill]:
        return b.const(False, bool_)
    if loop.step.constant is None or (round_trip := loop.step.constant * fill.ring.stages) >= 1 << 31:
        return b.const(False, bool_)
    changing = {*loop.body.arguments, *(value for op in loop.body.walk() for value in op.results)}
    indices = copy.access.indices
    if not changing.isdisjoint([*(it.limit for it in indices), *(indices[axis].start for axis in copy.steady)]):
        return b.const(False, bool_)
    # In 32 bits, to spare registers. A difference that has wrapped only has the zeros copied again.
    taken = b.apply("sub", b.scalar(loop.index, i32), b.scalar(loop.start, i32))
    return b.apply("le", round_trip, taken)


def _share(b: Lowering, op: Copy, type: SharedType) -> tuple[Value, int]:
    """The first row that this block fetches, and how many."""
    part, rows = b.const(0, i32), type.shape[1 - type.inner_axis]
    for axis in op.multicast:
        size = b.schedule.cluster[axis]
        part, rows = b.add(b.mul(part, size), cluster_place(b, axis)), rows // size
    return b.mul(part, rows), rows


class _Load:
    """One block's share of a tile, a panel at a time. Rows count from the share's first."""

    def __init__(self, b: Lowering, op: Copy, tile: SharedTile, barrier: Value, has_zeros: Value) -> None:
        self.has_zeros, self.panels = has_zeros, range(tile.type.panels)
        self.b, self.boxes, self.tile, self.barrier, self.location = b, Boxes(b, op), tile, barrier, op.location
        self.first, self.rows = _share(b, op, tile.type)
        is_matrix = len(op.shape) == 2
        self.height = (is_matrix and op.instruction.box_rows(self.rows)) or self.rows
        # Warps that also compute have no registers for a second path, and their slower products hide the delay.
        steady = op.steady if b.in_producer and is_matrix and self.rows == self.height >= FEWEST_TRIMMED_ROWS else ()
        steady_columns, steady_rows = (bool(steady) and self.boxes.axes[n] in steady for n in range(2))
        # What is left of the array from the share's start on, along an axis where that is the same in every step.
        self.columns_left = self.boxes.room(0) if steady_columns and len(self.panels) <= _MOST_PANELS else None
        self.rows_left = b.apply("sub", self.boxes.room(1), self.first) if steady_rows else None
        self.receivers = [peer_mask(b, op.multicast)] if op.multicast else []
        # On sm_120 .shared::cluster silently calls into the driver. On sm_90a it is the form that old drivers know.
        self.space: Literal["cta", "cluster"] = "cluster" if b.target.has("multicast") else "cta"

    def with_every_panel(self) -> _Load:
        other = copy.copy(self)
        other.columns_left = None
        return other

    def pinned(self) -> _Load:
        """For a rare branch, whose arithmetic would else be hoisted out of the loop, and spill."""
        other = copy.copy(self)
        other.columns_left, other.rows_left = (it and self.b.pin(it) for it in (self.columns_left, self.rows_left))
        return other

    def fetch(self, panel: int) -> None:
        """With no branch, each of which would cost the producer's one thread about as much as a box."""
        b, type = self.b, self.tile.type
        b.location, tensor_map = self.location, self.boxes.map(self.height, type.width)
        if self.rows_left:
            trimmed = self.boxes.map(self.height, type.width, is_trimmed=True)
            tensor_map = b.apply("select", self._is_cut(self.rows_left), trimmed, tensor_map)
        for row in range(0, self.rows, self.height):
            coordinates = self.boxes.at(b.add(self.first, row), panel * type.panel_columns)
            operands = [self._address(panel, row), tensor_map, self.barrier, *coordinates, *self.receivers]
            has_rows = b.apply("lt", 0, self._fetched_rows(panel))
            b.emit(TmaLoad(space=self.space, multicast=bool(self.receivers)), operands, guard=has_rows)

    def begins_inside(self, panel: int) -> Value:
        if not self.columns_left:
            return self.b.const(True, bool_)
        return self.b.apply("lt", panel * self.tile.type.panel_columns, self.columns_left)

    def needs_zeros(self, panel: int) -> Value:
        return self.b.all(self.b.apply("lt", 0, self._zero_bytes(panel)), self.b.apply("not", self.has_zeros))

    def spared(self, panel: int) -> Value:
        """The bytes of zeros that are there already."""
        return self.b.apply("select", self.has_zeros, self._zero_bytes(panel), 0)

    def copy_zeros(self, panel: int) -> None:
        b, needed = self.b, self.needs_zeros(panel)
        if needed.constant is not False:
            zeros = b.emit(Zeros(bytes=self.rows * self.tile.type.width), (), [i64])[0]
            operands = [self._address(panel, self._fetched_rows(panel)), zeros, self.barrier, self._zero_bytes(panel)]
            b.location, copy = self.location, BulkLoad(space=self.space, multicast=bool(self.receivers))
            b.emit(copy, [*operands, *self.receivers], guard=needed)

    def _is_cut(self, room: Value) -> Value:
        """Whether it has no rows, or just those of the trimmed box: it starts at a multiple of its own height."""
        b = self.b
        # Zeros that are copied in every step cost nearly as much as rows that TMA fills.
        most = MOST_FILLED_ROWS if self.has_zeros.constant is None else self.rows // 4
        fits = b.apply("eq", room, b.apply("urem", self.boxes.end(1), self.rows))
        return b.apply("or", b.apply("le", room, 0), b.all(fits, b.apply("lt", room, self.rows - most)))

    def _fetched_rows(self, panel: int) -> Value:
        b, rows = self.b, self.b.const(self.rows, i32)
        if self.rows_left:
            rows = b.apply("select", self._is_cut(self.rows_left), b.apply("max", self.rows_left, 0), rows)
        return b.apply("select", self.begins_inside(panel), rows, 0)

    def _zero_bytes(self, panel: int) -> Value:
        return self.b.mul(self.b.apply("sub", self.rows, self._fetched_rows(panel)), self.tile.type.width)

    def _address(self, panel: int, row: Value | int) -> Value:
        b, type = self.b, self.tile.type
        start = b.add(self.tile.base, b.mul(b.add(self.first, row), type.width))
        return b.add(start, self.tile.offset + panel * type.panel_bytes)
