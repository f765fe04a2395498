"""Lowers TMA loads and stores."""

from collections.abc import Iterator

from emmy.backend.cluster import cluster_place, peer_mask
from emmy.backend.global_memory import GlobalTile, store_from_registers
from emmy.backend.shared_memory import SharedTile
from emmy.backend.state import Lowering, Position, Rule
from emmy.ir.access import Access
from emmy.ir.core import Op, Value
from emmy.ir.launch import TensorMap
from emmy.ir.layout import LANES, WarpTiling
from emmy.ir.scheduled import SLAB_ROWS, SLABS_PER_WARP, box_rows
from emmy.ir.types import SHORT_AXIS, DType, SharedType, i32, i64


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


def _share(b: Lowering, op: Op, type: SharedType) -> tuple[Value, int]:
    """The first row that this block fetches, and how many."""
    part, rows = b.const(0, i32), type.shape[1 - type.inner_axis]
    for axis in op.attrs.get("multicast", ()):
        size = b.program.attrs["cluster"][axis]
        part, rows = b.add(b.mul(part, size), cluster_place(b, axis)), rows // size
    return b.mul(part, rows), rows


def load_by_tma(b: Lowering, op: Op, tile: SharedTile, barrier: Value) -> None:
    boxes, type = _Boxes(b, op), tile.type
    first, rows = _share(b, op, type)
    mask = peer_mask(b, op.attrs["multicast"]) if "multicast" in op.attrs else None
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


def _store(b: Lowering, op: Op) -> None:
    if "staging" in op.attrs:
        _store_by_tma(b, op)
    else:
        store_from_registers(b, op)


def _slabs(tiling: WarpTiling, dtype: DType, widest: int) -> Iterator[tuple[int, int, SharedType]]:
    """Each slab's first fragment (m, n) and its type: as wide as a swizzle allows."""
    for m in range(tiling.fragments_m):
        n = 0
        while n < tiling.fragments_n:
            left = 8 * (tiling.fragments_n - n) * dtype.bytes
            width = next(width for width in (128, 64, 32) if width <= min(widest, left))
            yield m, n, SharedType(dtype, (SLAB_ROWS, width // dtype.bytes), 1, width)
            n += width // (8 * dtype.bytes)


def _store_by_tma(b: Lowering, op: Op) -> None:
    """Each warp sends off its own rows, slab by slab, so no warp waits for another."""
    boxes, layout = _Boxes(b, op), op.attrs["layout"]
    tiling, values = WarpTiling.of(layout), b.registers(boxes.access.value, layout)
    assert tiling is not None
    dtype, destination = boxes.access.array.dtype, GlobalTile(b, boxes.access)
    # TMA clips a row only to whole pieces of 16 bytes, and would overwrite what follows a row that ends inside one.
    ragged = b.apply("ne", b.apply("urem", destination.end[1], 16 // dtype.bytes), 0)
    slab_bytes = op.attrs["staging"].bytes // (b.warps * SLABS_PER_WARP)
    buffers = b.add(b.shared, b.mul(b.warp, SLABS_PER_WARP * slab_bytes))
    row, column = (b.position(layout, axis, ("warp",)) for axis in (0, 1))
    follows_a_store = b.program.attrs["producer"] or any("staging" in other.attrs for other in _stores_before(b, op))
    slabs = list(_slabs(tiling, dtype, slab_bytes // SLAB_ROWS))
    for sent, (m, n, type) in enumerate(slabs):
        slab = SharedTile(type, buffers, op.attrs["staging"].offset + sent % SLABS_PER_WARP * slab_bytes)
        if sent >= SLABS_PER_WARP or (sent == 0 and follows_a_store):
            with b.in_one_lane():
                b.emit("tma.wait_read", pending=SLABS_PER_WARP - 1 if sent else 0)
            b.emit("bar.warp")
        _write_slab(b, slab, [values[tiling.fragment(m, n + step)] for step in range(type.shape[1] // 8)])
        b.emit("fence.proxy.async")
        b.emit("bar.warp")
        corner = row + 16 * tiling.warps_m * m, column + 8 * n
        with b.when(ragged, rare=0):
            _copy_slab(b, slab, destination, corner)
        with b.in_one_lane():
            operands = [b.add(buffers, slab.offset), boxes.map(SLAB_ROWS, type.width), *boxes.at(*map(b.whole, corner))]
            b.emit("tma.store", operands, guard=b.apply("not", ragged))
            if len(slabs) > SLABS_PER_WARP or sent == len(slabs) - 1:
                b.emit("tma.commit")


def _stores_before(b: Lowering, store: Op) -> list[Op]:
    stores = b.program.ops("store")
    return stores[: stores.index(store)]


def _copy_slab(b: Lowering, slab: SharedTile, destination: GlobalTile, corner: tuple[Position, Position]) -> None:
    rows, columns = slab.type.shape

    def copy(number: Value, _: list[Value]) -> list[Value]:
        steps = (b.apply("udiv", number, columns), range(rows)), (b.apply("urem", number, columns), range(columns))
        address = slab.address(b, [b.moved(b.fixed(0), *step) for step in steps])
        positions = [b.moved(start, *step) for start, step in zip(corner, steps, strict=True)]
        element = b.load("shared", address, [b.const(0, slab.type.dtype)])
        b.store("global", destination.address(positions), element, destination.takes_part(positions))
        return []

    b.loop(b.lane, rows * columns, LANES, [], copy)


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
