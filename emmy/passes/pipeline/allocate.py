"""Lays out shared memory, and gives the rings as many stages as the rest leaves room for."""

import math

from emmy.errors import EmmyError
from emmy.ir.core import Op
from emmy.ir.exchange import Exchange
from emmy.ir.layout import LANES, WarpTiling, uniform_layout
from emmy.ir.ops import (
    Bincount,
    CombineParts,
    Dot,
    Fill,
    Move,
    Reduce,
    Repeating,
    RingWait,
    Store,
    Take,
    ToShared,
    shared_source,
)
from emmy.ir.program import Program
from emmy.ir.shared import BARRIER_BYTES, SLAB_ROWS, SLABS_PER_WARP, Buffer, Ring, aligned
from emmy.passes.context import Context
from emmy.passes.select.tma_rules import inner_span

_ALIGNMENT = 1024  # that of the widest swizzle
# Larger exchanges go in rounds. Beside products, the rings have better use for the room.
_SCRATCH_BYTES, _SCRATCH_BYTES_BESIDE_PRODUCTS, _LEAST_SCRATCH_BYTES = 40 << 10, 18 << 10, 1 << 10
_STAGES_WITH_PRODUCER, _STAGES = 8, 4
_STAGES_WORTH_KEEPING = 3  # in a loop, beside a second slot for what a tile loads only once
_SLOTS_WORTH_KEEPING = 4  # in all rings together; a TMA store's buffers may cost them any more


def scratch_bytes(op: Op, warps: int) -> int:
    """What an operation would use of the scratch area, if it had no limit."""
    if isinstance(op, Move) and op.exchanges:
        return aligned(op.result.dtype.bytes_for(Exchange.of(op, warps).length), 16)
    if isinstance(op, Take | Bincount):
        return aligned((op.source if isinstance(op, Take) else op.result).type.bytes, 16)
    if isinstance(op, Reduce) and op.source.type.layout.count("warp", op.axis) > 1:
        layout = op.source.type.layout.without_axis(op.axis)
        lanes = math.prod(digit.size for digit in layout.unit("lane") if digit.axis is not None)
        return layout.registers * warps * lanes * op.result.dtype.bytes
    return 0


def allocate_shared(program: Program, context: Context) -> None:
    warps, available = program.schedule.warps, context.target.shared_bytes
    rings = program.rings
    staged, meeting = _pack_staged_tiles(program), _meeting_buffer(program)
    meeting_barriers = sum(_meeting_barriers(program, op) for op in program.ops(CombineParts))

    def size(stages: int, extra: int) -> int:
        slots = {ring: stages if ring.runs_ahead else ring.stages for ring in rings}
        tiles = sum(aligned(count * ring.slot_bytes, _ALIGNMENT) for ring, count in slots.items())
        barriers = sum(2 * count * BARRIER_BYTES for ring, count in slots.items() if ring.instruction.has_mbarrier)
        return staged + extra + max(tiles, meeting.bytes) + barriers + meeting_barriers

    wanted = context.settings.stages
    most = wanted or (_STAGES_WITH_PRODUCER if program.schedule.producer else _STAGES)
    scratch = _scratch_size(program, available - size(wanted or 2, 0))

    def deepest(extra: int) -> int:
        return max((stages for stages in range(1, most + 1) if size(stages, scratch + extra) <= available), default=0)

    stages = deepest(0)
    if meeting.bytes > available:
        raise EmmyError(
            f"split={context.settings.split!r} needs {meeting.bytes:,} bytes of shared memory to join its parts' "
            f"results, and {context.target.name} has {available:,}. Use smaller tiles, or a smaller split.",
            program.ops(CombineParts)[-1].location,
        )
    if stages < (wanted or 1):
        culprit = max(
            program.ops(RingWait, ToShared, CombineParts), key=lambda op: sum(v.type.bytes for v in op.results)
        )
        raise EmmyError(
            f"these tiles need {size(wanted or 1, scratch):,} bytes of shared memory"
            + (f" with stages={wanted}" if wanted else "")
            + f", and {context.target.name} has {available:,}. Use smaller tiles{' or fewer stages' * bool(wanted)}.",
            culprit.location,
        )
    stores = [op for op in program.ops(Store) if _suits_tma(op)]
    kept = wanted or min(stages, max(2, _SLOTS_WORTH_KEEPING // max(1, sum(ring.runs_ahead for ring in rings))))
    sizes = [warps * SLABS_PER_WARP * SLAB_ROWS * width for width in (128, 64) if stores]
    staging = Buffer(next((size for size in sizes if deepest(size) >= kept), 0))
    stages = deepest(staging.bytes)
    for ring in _filled_once_a_tile(program):  # with one slot, each tile starts with a wait for memory
        ring.stages = 2
        if deepest(staging.bytes) < (wanted or min(stages, _STAGES_WORTH_KEEPING)):
            ring.stages = 1
    stages = deepest(staging.bytes)

    for op in stores if staging.bytes else ():
        op.staging = staging
        context.note(op.location, f"store to `{op.array.name}`: through shared memory, by TMA")
    staging.offset = staged
    meeting.offset = staged + staging.bytes
    _place_rings(program, stages, scratch, meeting)
    _explain_rings(program, context)


def _filled_once_a_tile(program: Program) -> list[Ring]:
    """The rings outside loops that a producer could fill for a block's next tile."""
    schedule = program.schedule
    if not (schedule.producer and schedule.order.is_persistent and program.grid) or program.ops(CombineParts):
        return []
    return [
        it.ring for it in program.grid.body.find(Fill) if it.ring.instruction.has_mbarrier and not it.ring.runs_ahead
    ]


def _meeting_buffer(program: Program) -> Buffer:
    """Where the parts of shared loops send their results. The rings are idle by then, so it lies over them."""
    warps, parts, end = program.schedule.warps, program.schedule.parts, 0
    for op in program.ops(CombineParts):
        op.buffer = Buffer(0, 0 if program.rings else end)  # with rings, the blocks first wait for each other
        for value in op.values:
            layout = value.type.layout or uniform_layout(warps)
            holders = math.prod(digit.size for digit in layout.unit("lane", "warp") if digit.axis is not None)
            holders = LANES * op.groups(warps, parts) if op.is_scattered else holders
            op.buffer.bytes += parts * holders * aligned(value.dtype.bytes_for(layout.registers), 16)
        end = max(end, op.buffer.offset + op.buffer.bytes)
    return Buffer(end)


def _meeting_barriers(program: Program, op: CombineParts) -> int:
    return BARRIER_BYTES * (1 + op.groups(program.schedule.warps, program.schedule.parts))


def _place_rings(program: Program, stages: int, scratch: int, meeting: Buffer) -> None:
    """Behind them come the scratch area and the mbarriers, which need less alignment."""
    rings, end = program.rings, meeting.offset
    for ring in rings:
        ring.stages, ring.offset = stages if ring.runs_ahead else ring.stages, end
        end += aligned(ring.stages * ring.slot_bytes, _ALIGNMENT)
    end = max(end, meeting.offset + meeting.bytes)
    program.schedule.scratch = Buffer(scratch, end)
    end += scratch
    for ring in rings:
        if ring.instruction.has_mbarrier:
            ring.barriers, end = end, end + 2 * ring.stages * BARRIER_BYTES
    for op in program.ops(CombineParts):
        assert op.buffer is not None
        op.buffer.offset += meeting.offset
        op.barriers, end = end, end + _meeting_barriers(program, op)
    program.schedule.shared_bytes = end


def _explain_rings(program: Program, context: Context) -> None:
    for fill in program.ops(Fill):
        ring = fill.ring
        names = " and ".join(f"`{copy.array.name}`" for copy in fill.copies)
        by_producer = ring.instruction.has_mbarrier and program.schedule.producer
        issuer = "a producer warp" if by_producer else "the warps that compute"
        depth = f"{ring.stages} stages" if ring.stages > 1 else "one stage"
        context.note(fill.location, f"ring for {names}: {depth} of {ring.slot_bytes:,} bytes, filled by {issuer}")


def _scratch_size(program: Program, room: int) -> int:
    warps = program.schedule.warps
    limit = _SCRATCH_BYTES_BESIDE_PRODUCTS if program.ops(Dot) else _SCRATCH_BYTES
    least = max(_LEAST_SCRATCH_BYTES, warps * 32 * 8)  # one register of every thread
    wanted = max((scratch_bytes(op, warps) for op in program.body.walk()), default=0)
    return aligned(min(wanted, max(least, min(limit, room - 16))), 16)


def _suits_tma(store: Store) -> bool:
    """An accumulator's fragments make poor global stores, 4 or 8 bytes to a thread."""
    if store.extents is None or store.layout is None:
        return False
    access, layout = store.access, store.layout
    tiling, inner, size = WarpTiling.of(layout), inner_span(access), access.array.dtype.bytes
    if tiling is None or inner is None or layout.extents != access.shape or layout.registers < 16:
        return False
    return size in (2, 4) and tiling.columns * size % 32 == 0 if inner.tile_axis == 1 else size == 2


def _pack_staged_tiles(program: Program) -> int:
    """Tiles written by `to_shared` share bytes where their lives do not meet. Returns the bytes that they take."""
    ops = list(program.body.walk())
    position = {op: number for number, op in enumerate(ops)}
    loops = [(position[loop], position[list(loop.walk())[-1]]) for loop in program.ops(Repeating)]
    lives = {op: position[op] for op in program.ops(ToShared)}  # the end of each
    for dot in program.ops(Dot):
        for source in map(shared_source, dot.factors):
            if isinstance(source, ToShared):
                entered = [last for first, last in loops if position[source] < first <= position[dot] <= last]
                lives[source] = max(lives[source], position[dot], *entered)
    placed: list[ToShared] = []
    for op in lives:
        buffer = op.buffer
        alive = [other.buffer for other in placed if lives[other] >= position[op]]
        for other in sorted(alive, key=lambda other: other.offset):
            if buffer.overlaps(other):
                buffer.offset = aligned(other.offset + other.bytes, _ALIGNMENT)
        placed.append(op)
    return aligned(max((op.buffer.offset + op.buffer.bytes for op in placed), default=0), _ALIGNMENT)
