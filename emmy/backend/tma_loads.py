"""Lowers TMA loads.

An H100 fetches a row about four times as fast as it fills one that lies outside the map. So where a tile hangs over
its array's edge in every step, the rest comes as a box of just that height, followed by a plain copy of zeros.
"""

from typing import Literal

from emmy.backend.boxes import Boxes
from emmy.backend.cluster import cluster_place, peer_mask
from emmy.backend.shared_memory import SharedTile
from emmy.backend.state import Lowering
from emmy.hardware.copies import FEWEST_TRIMMED_ROWS, MOST_FILLED_ROWS
from emmy.ir.core import Value
from emmy.ir.ops import Copy
from emmy.ir.ops.thread import BulkLoad, TmaLoad, Zeros
from emmy.ir.types import SharedType, bool_, i32, i64


def load_by_tma(b: Lowering, copies: list[Copy], tiles: list[SharedTile], barrier: Value) -> None:
    loads = [_Load(b, copy, tile, barrier) for copy, tile in zip(copies, tiles, strict=True)]

    def fetch(at_edge: bool) -> list[Value]:
        for load in loads:
            b.location = load.location
            for panel in range(load.tile.type.panels):
                (load.at_edge if at_edge else load.whole)(panel)
        return []

    inside = b.all(*(load.is_mostly_inside(load.tile.type.panels - 1) for load in loads))
    b.branch(inside, lambda: fetch(False), lambda: fetch(True), rare=1)


def _share(b: Lowering, op: Copy, type: SharedType) -> tuple[Value, int]:
    """The first row that this block fetches, and how many."""
    part, rows = b.const(0, i32), type.shape[1 - type.inner_axis]
    for axis in op.multicast:
        size = b.schedule.cluster[axis]
        part, rows = b.add(b.mul(part, size), cluster_place(b, axis)), rows // size
    return b.mul(part, rows), rows


class _Load:
    """One block's share of a tile, a panel at a time. Rows count from the share's first."""

    def __init__(self, b: Lowering, op: Copy, tile: SharedTile, barrier: Value) -> None:
        self.b, self.boxes, self.tile, self.barrier, self.location = b, Boxes(b, op), tile, barrier, op.location
        self.first, self.rows = _share(b, op, tile.type)
        is_matrix = len(op.shape) == 2
        self.height = (is_matrix and op.instruction.box_rows(self.rows)) or self.rows
        # Warps that also compute have no registers for a second path, and their slower products hide the delay.
        steady = op.steady if b.in_producer and is_matrix and self.rows == self.height >= FEWEST_TRIMMED_ROWS else ()
        self.steady_columns, self.steady_rows = (bool(steady) and self.boxes.axes[n] in steady for n in range(2))
        self.receivers = [peer_mask(b, op.multicast)] if op.multicast else []
        # On sm_120 .shared::cluster silently calls into the driver. On sm_90a it is the form that old drivers know.
        self.space: Literal["cta", "cluster"] = "cluster" if b.target.has("multicast") else "cta"

    def whole(self, panel: int) -> list[Value]:
        for row in range(0, self.rows, self.height):
            self._box(panel, row, self.height)
        return []

    def at_edge(self, panel: int) -> list[Value]:
        return self.b.branch(self.is_mostly_inside(panel), lambda: self.whole(panel), lambda: self._trimmed(panel))

    def is_mostly_inside(self, panel: int) -> Value:
        """Or its rows are not those that the trimmed box has, as it starts at no multiple of its height."""
        b, columns = self.b, self._begins_inside(panel)
        if not self.steady_rows:
            return columns
        room, left_over = self._room(), b.apply("urem", self.boxes.end(1), self.rows)
        is_nearly_whole = b.apply("le", self.rows - MOST_FILLED_ROWS, room)
        return b.all(columns, b.apply("lt", 0, room), b.apply("or", is_nearly_whole, b.apply("ne", room, left_over)))

    def _begins_inside(self, panel: int) -> Value:
        if not self.steady_columns:
            return self.b.const(True, bool_)
        return self.b.apply("lt", panel * self.tile.type.panel_columns, self.boxes.room(0))

    def _room(self) -> Value:
        return self.b.apply("sub", self.boxes.room(1), self.first)

    def _trimmed(self, panel: int) -> list[Value]:
        b, width, end = self.b, self.tile.type.width, self.b.const(0, i32)
        if self.steady_rows:
            end = b.apply("select", self._begins_inside(panel), b.apply("max", self._room(), 0), 0)
            with b.when(b.apply("lt", 0, end)):
                self._box(panel, 0, self.rows, is_trimmed=True)
        zeros = b.emit(Zeros(bytes=self.rows * width), (), [i64])[0]
        size = b.mul(b.apply("sub", self.rows, end), width)
        b.emit(
            BulkLoad(space=self.space, multicast=bool(self.receivers)),
            [self._address(panel, end), zeros, self.barrier, size, *self.receivers],
        )
        return []

    def _address(self, panel: int, row: Value | int) -> Value:
        b, type = self.b, self.tile.type
        start = b.add(self.tile.base, b.mul(b.add(self.first, row), type.width))
        return b.add(start, self.tile.offset + panel * type.panel_bytes)

    def _box(self, panel: int, row: int, height: int, is_trimmed: bool = False) -> list[Value]:
        b, type = self.b, self.tile.type
        coordinates = self.boxes.at(b.add(self.first, row), panel * type.panel_columns)
        tensor_map = self.boxes.map(height, type.width, is_trimmed)
        operands = [self._address(panel, row), tensor_map, self.barrier, *coordinates]
        return b.emit(TmaLoad(space=self.space, multicast=bool(self.receivers)), [*operands, *self.receivers])
