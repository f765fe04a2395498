"""Lowers TMA loads and stores."""

import math

from emmy.backend.global_memory import store_from_registers
from emmy.backend.shared_memory import SharedTile
from emmy.backend.state import Lowering, Rule
from emmy.ir.access import Access
from emmy.ir.core import Op, Value
from emmy.ir.launch import TensorMap
from emmy.ir.layout import WarpTiling
from emmy.ir.scheduled import SLAB_BYTES, SLAB_ROWS, SLABS_PER_WARP, box_rows
from emmy.ir.types import SHORT_AXIS, SharedType, i32, i64


class _Boxes:
    """The tensor maps of one access, and coordinates in them. Axes run: contiguous span, other span, scalars."""

    def __init__(self, b: Lowering, op: Op) -> None:
        self.b, self.op, self.access = b, op, Access.of(op)
        array, indices = self.access.array, self.access.indices
        self.axes = sorted(
            reversed(range(len(indices))),
            key=lambda axis: (axis != array.type.contiguous_axis, indices[axis].tile_axis is None),
        )
        self.origin = [self._coordinate(indices[axis].start) for axis in self.axes]
        ends = [b.scalar(index.limit) if index.limit else b.length(array, axis) for axis, index in enumerate(indices)]
        # A map cannot be empty. The host gives it a length of 1 instead, and then no box may touch it.
        filled = b.all(*(b.apply("lt", 0, end) for end in ends))
        self.origin[1] = b.apply("select", filled, self.origin[1], 2 * SHORT_AXIS)

    def _coordinate(self, start: Value) -> Value:
        b, fact, far = self.b, self.b.facts[start], 2 * SHORT_AXIS
        if -far <= fact.low and fact.high <= far:
            return b.scalar(start, i32)
        return b.cast(b.clamp(b.scalar(start, i64), -far, far), i32)

    def map(self, rows: int, width: int) -> Value:
        array = self.access.array
        box = [width // array.dtype.bytes, rows] + [1] * (len(self.axes) - 2)
        extents = [self.op.attrs["extents"][axis] for axis in self.axes]
        return self.b.parameter(
            "tensor_map", array, i64, None, TensorMap(self.axes, extents, box, width * (width > 16))
        )

    def at(self, row: Value | int, column: Value | int) -> list[Value]:
        return [self.b.add(self.origin[0], column), self.b.add(self.origin[1], row), *self.origin[2:]]


def cluster_positions(b: Lowering) -> list[tuple[Value, int]]:
    """For each axis of the grid: this block's place in its cluster, and how far apart the ranks along it are."""
    sizes = b.program.attrs["cluster"]
    rank = b.special("cluster_ctarank") if math.prod(sizes) > 1 else b.const(0, i32)
    apart = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return [(b.digit(rank, below, size), below) for below, size in zip(apart, sizes, strict=True)]


def _share(b: Lowering, op: Op, type: SharedType) -> tuple[Value, int, Value | None]:
    """The first row that this block fetches, how many, and the mask of the blocks that it sends them to."""
    part, peers, rows = b.const(0, i32), [0], type.shape[1 - type.inner_axis]
    if "multicast" not in op.attrs:
        return part, rows, None
    lowest = b.special("cluster_ctarank")
    for axis in op.attrs["multicast"]:
        (place, apart), size = cluster_positions(b)[axis], b.program.attrs["cluster"][axis]
        part = b.add(b.mul(part, size), place)
        lowest = b.apply("sub", lowest, b.mul(place, apart))
        peers = [peer + step * apart for peer in peers for step in range(size)]
    rows //= len(peers)
    return b.mul(part, rows), rows, b.apply("shl", sum(1 << peer for peer in peers), lowest)


def load_by_tma(b: Lowering, op: Op, tile: SharedTile, barrier: Value) -> None:
    boxes, type = _Boxes(b, op), tile.type
    first, rows, mask = _share(b, op, type)
    box = box_rows(rows) or rows
    tensor_map = boxes.map(box, type.width)
    # On sm_120 the .shared::cluster form silently calls into the driver. On sm_90a it is the one that old drivers know.
    space = "cluster" if b.target.has("multicast") else "cta"
    for panel in range(type.panels):
        for row in range(0, rows, box):
            offset = tile.offset + panel * type.panel_bytes + row * type.width
            address = b.add(b.add(tile.base, b.mul(first, type.width)), offset)
            coordinates = boxes.at(b.add(first, row), panel * type.panel_columns)
            operands = [address, tensor_map, barrier, *coordinates, *([mask] if mask else [])]
            b.emit("tma.load", operands, space=space, multicast=mask is not None)


def prefetch_by_tma(b: Lowering, op: Op, type: SharedType) -> None:
    boxes = _Boxes(b, op)
    first, rows, _ = _share(b, op, type)
    box = box_rows(rows) or rows
    for panel in range(type.panels):
        for row in range(0, rows, box):
            coordinates = boxes.at(b.add(first, row), panel * type.panel_columns)
            b.emit("tma.prefetch", [boxes.map(box, type.width), *coordinates])


def _store(b: Lowering, op: Op) -> None:
    if "staging" in op.attrs:
        _store_by_tma(b, op)
    else:
        store_from_registers(b, op)


def _store_by_tma(b: Lowering, op: Op) -> None:
    """Each warp sends off its own rows, slab by slab, so no warp waits for another."""
    boxes, layout = _Boxes(b, op), op.attrs["layout"]
    tiling, values, dtype = WarpTiling.of(layout), b.registers(boxes.access.value, layout), boxes.access.array.dtype
    assert tiling is not None
    buffers = b.add(b.shared, b.mul(b.warp, SLABS_PER_WARP * SLAB_BYTES))
    row, column = (b.position(layout, axis, ("warp",)).dynamic for axis in (0, 1))
    sent = 0
    for m in range(tiling.fragments_m):
        n = 0
        while n < tiling.fragments_n:
            width = next(width for width in (128, 64, 32) if width <= 8 * (tiling.fragments_n - n) * dtype.bytes)
            count = width // (8 * dtype.bytes)
            offset = op.attrs["staging"].offset + sent % SLABS_PER_WARP * SLAB_BYTES
            slab = SharedTile(SharedType(dtype, (SLAB_ROWS, 8 * count), 1, width), buffers, offset)
            if sent == 0 or sent >= SLABS_PER_WARP:
                with b.in_one_lane():
                    b.emit("tma.wait_read", pending=SLABS_PER_WARP - 1 if sent else 0)
                b.emit("bar.warp")
            _write_slab(b, slab, [values[tiling.fragment(m, n + step)] for step in range(count)])
            b.emit("fence.proxy.async")
            b.emit("bar.warp")
            with b.in_one_lane():
                coordinates = boxes.at(b.add(row, 16 * tiling.warps_m * m), b.add(column, 8 * n))
                b.emit("tma.store", [b.add(buffers, offset), boxes.map(SLAB_ROWS, width), *coordinates])
                b.emit("tma.commit")
            n, sent = n + count, sent + 1


def _write_slab(b: Lowering, slab: SharedTile, fragments: list[list[Value]]) -> None:
    origin = b.fixed(0)
    if slab.type.dtype.bytes == 2:
        row = b.moved(origin, b.apply("urem", b.lane, 16), range(16))
        column = b.moved(origin, b.apply("udiv", b.lane, 16), range(2), 8)
        for n in range(0, len(fragments), 2):
            address, offset = slab.address(b, (row, column + 8 * n), 8)
            b.emit("stmatrix", [address, *b.pack(fragments[n] + fragments[n + 1])], offset=offset, trans=False)
        return
    row = b.moved(origin, b.apply("udiv", b.lane, 4), range(8))
    column = b.moved(origin, b.apply("urem", b.lane, 4), range(4), 2)
    for n, fragment in enumerate(fragments):
        for half in range(2):
            b.store("shared", slab.address(b, (row + 8 * half, column + 8 * n), 2), fragment[2 * half : 2 * half + 2])


RULES: dict[str, Rule] = {"store": _store}
