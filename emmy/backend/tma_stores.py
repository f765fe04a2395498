"""Lowers stores, which go through shared memory and TMA where `allocate` has made room."""

from collections.abc import Iterator
from contextlib import nullcontext

from emmy.backend.boxes import Boxes
from emmy.backend.cluster import owns_warp
from emmy.backend.global_memory import GlobalTile, store_from_registers
from emmy.backend.shared_memory import SharedTile
from emmy.backend.state import Lowering, Position, Rules
from emmy.ir.core import Value
from emmy.ir.layout import LANES, Layout, WarpTiling
from emmy.ir.ops import Store
from emmy.ir.ops.thread import ProxyFence, StoreMatrix, TmaCommit, TmaStore, TmaWaitRead, WarpBarrier
from emmy.ir.shared import SLAB_ROWS, SLABS_PER_WARP, Buffer
from emmy.ir.types import DType, Memory, SharedType


def _store(b: Lowering, op: Store) -> None:
    with b.when(owns_warp(b)) if op.by_owner else nullcontext():
        if op.staging and op.layout:
            _store_by_tma(b, op, op.staging, op.layout)
        else:
            store_from_registers(b, op)


def _slabs(tiling: WarpTiling, dtype: DType, widest: int, inner_axis: int) -> Iterator[tuple[int, int, SharedType]]:
    """Each slab's first fragment (m, n) and its type: as wide as a swizzle allows."""
    for m in range(tiling.fragments_m):
        n = 0
        while n < tiling.fragments_n:
            size = min(widest, 8 * (tiling.fragments_n - n) * dtype.bytes)
            size = next(width for width in (128, 64, 32) if width <= size) if inner_axis else size
            width = size if inner_axis else dtype.bytes_for(SLAB_ROWS)
            yield m, n, SharedType(dtype, (SLAB_ROWS, size // dtype.bytes), inner_axis, width)
            n += size // (8 * dtype.bytes)


def _store_by_tma(b: Lowering, op: Store, staging: Buffer, layout: Layout) -> None:
    """Each warp sends off its own rows, slab by slab, so no warp waits for another."""
    boxes = Boxes(b, op)
    tiling, values = WarpTiling.of(layout), b.registers(boxes.access.value, layout)
    assert tiling is not None
    dtype, destination = boxes.access.array.dtype, GlobalTile(b, boxes.access)
    inner = op.spans[boxes.axes[0]]
    assert inner is not None
    # TMA clips a row only to whole pieces of 16 bytes, and would overwrite what follows a row that ends inside one.
    ragged = b.apply("ne", b.apply("urem", destination.end[inner], dtype.count_in(16)), 0)
    slab_bytes = staging.bytes // (b.warps * SLABS_PER_WARP)
    buffers = b.add(b.shared, b.mul(b.warp, SLABS_PER_WARP * slab_bytes))
    row, column = (b.position(layout, axis, ("warp",)) for axis in (0, 1))
    follows_a_store = b.schedule.order.is_persistent or any(other.staging for other in _stores_before(b, op))
    slabs = list(_slabs(tiling, dtype, slab_bytes // SLAB_ROWS, inner))
    for sent, (m, n, type) in enumerate(slabs):
        slab = SharedTile(type, buffers, staging.offset + sent % SLABS_PER_WARP * slab_bytes)
        if sent >= SLABS_PER_WARP or (sent == 0 and follows_a_store):
            with b.in_one_lane():
                b.emit(TmaWaitRead(pending=SLABS_PER_WARP - 1 if sent else 0))
            b.emit(WarpBarrier())
        _write_slab(b, slab, [values[tiling.fragment(m, n + step)] for step in range(type.shape[1] // 8)])
        b.emit(ProxyFence())
        b.emit(WarpBarrier())
        corner = row + 16 * tiling.warps_m * m, column + 8 * n
        with b.when(ragged, rare=0):
            _copy_slab(b, slab, destination, corner)
        with b.in_one_lane():
            coordinates = boxes.at(b.whole(corner[1 - inner]), b.whole(corner[inner]))
            operands = [b.add(buffers, slab.offset), boxes.map(type.shape[1 - inner], type.width), *coordinates]
            b.emit(TmaStore(), operands, guard=b.apply("not", ragged))
            if len(slabs) > SLABS_PER_WARP or sent == len(slabs) - 1:
                b.emit(TmaCommit())


def _stores_before(b: Lowering, store: Store) -> list[Store]:
    stores = b.program.ops(Store)
    return stores[: stores.index(store)]


def _copy_slab(b: Lowering, slab: SharedTile, destination: GlobalTile, corner: tuple[Position, Position]) -> None:
    rows, columns = slab.type.shape

    def copy(number: Value, _: list[Value]) -> list[Value]:
        steps = (b.apply("udiv", number, columns), range(rows)), (b.apply("urem", number, columns), range(columns))
        address = slab.address(b, [b.moved(b.fixed(0), *step) for step in steps])
        positions = [b.moved(start, *step) for start, step in zip(corner, steps, strict=True)]
        element = b.load(Memory.SHARED, address, [b.const(0, slab.type.dtype)])
        b.store(Memory.GLOBAL, destination.address(positions), element, destination.takes_part(positions))
        return []

    b.loop(b.lane, rows * columns, LANES, [], copy)


def _write_slab(b: Lowering, slab: SharedTile, fragments: list[list[Value]]) -> None:
    origin = b.fixed(0)
    if slab.type.dtype.bits == 16:
        corner = [b.moved(origin, b.digit(b.lane, below, 2), range(2), 8) for below in (8, 16)]
        outer = 1 - slab.type.inner_axis
        corner[outer] = b.moved(corner[outer], b.apply("urem", b.lane, 8), range(8))
        for n in range(0, len(fragments), 2):
            address, offset = slab.address(b, (corner[0], corner[1] + 8 * n), 8)
            words = [word for fragment in fragments[n : n + 2] for word in b.pack(fragment)]
            b.emit(StoreMatrix(offset=offset, trans=bool(outer)), [address, *words])
        return
    row = b.moved(origin, b.apply("udiv", b.lane, 4), range(8))
    column = b.moved(origin, b.apply("urem", b.lane, 4), range(4), 2)
    for n, fragment in enumerate(fragments):
        for half in range(2):
            b.store(
                Memory.SHARED, slab.address(b, (row + 8 * half, column + 8 * n), 2), fragment[2 * half : 2 * half + 2]
            )


RULES: Rules = {Store: _store}
