"""Splits each streaming load into the filling of a ring's slot, a wait for it, and its release."""

from collections import defaultdict

from emmy.ir.core import Op, Region, Value
from emmy.ir.dead_code import slice_of
from emmy.ir.machine import CopyInstruction
from emmy.ir.ops import (
    CommitCopies,
    Copy,
    Dot,
    Fill,
    For,
    FromShared,
    Loop,
    Patch,
    RingRelease,
    RingWait,
    Stream,
    Transpose,
    shared_source,
)
from emmy.ir.program import Program
from emmy.ir.shared import Ring
from emmy.passes.context import Context
from emmy.passes.pipeline.roles import can_run_early


def form_rings(program: Program, context: Context) -> None:
    loops = {op.body: op for op in program.ops(For)}
    served: dict[Ring, list[Op]] = {}  # the loops whose steps each ring serves
    for region in list(program.body.regions()):
        loop, is_crowded = loops.get(region), _is_crowded(region, context.target.shared_bytes)
        last_readers: dict[Ring, Op] = {}
        together = []
        if loop and not is_crowded:
            together = [_gather_early_copies(program, region), *_gather_for_threads(program, region)]
        for streams in _groups(region, together):
            ring = _new_ring(program, region, loop is not None, is_crowded, streams, f"ring{len(served)}")
            free = [old for old in served if loop is not None and _is_idle_in(loop, served[old])]
            if is_crowded:
                filled = region.ops.index(streams[-1])
                free += [old for old, reader in last_readers.items() if region.ops.index(reader) < filled]
            ring = next((old for old in free if old.is_like(ring)), ring)
            served.setdefault(ring, []).extend([loop] if loop else [])
            last_readers[ring] = _split_streams(program, region, streams, ring)


def _is_crowded(region: Region, room: int) -> bool:
    """Whether its loads must take turns in one ring, as the steps of a loop that Python unrolled may have to."""
    groups = _groups(region, [])
    stages = 2 if len(groups) > 2 else 1
    return stages * sum(stream.result.type.bytes for streams in groups for stream in streams) > room


def _is_idle_in(loop: Op, served: list[Op]) -> bool:
    """A loop leaves its rings empty, so one that comes after it can use them, and needs no memory of its own."""
    return bool(served) and not any(loop in other.walk() or other in loop.walk() for other in served)


def _readers(region: Region, shared: Value) -> list[Op]:
    """The region's own operations that touch a shared tile, or hold one that does."""
    views, readers = {shared}, []
    for op in region.ops:
        for inner in op.walk():
            if views.intersection(inner.operands):
                readers.append(op)
                if isinstance(inner, Transpose):
                    views.add(inner.result)
    return readers


def _gather_early_copies(program: Program, body: Region) -> list[Stream]:
    """Moves the `cp.async` loads that can run ahead to the top of a loop. Groups end in order, so one ring."""
    streams = [op for op in body.own(Stream) if not op.instruction.has_mbarrier]
    streams = [op for op in streams if address_slice(program, body, op.operands) is not None]
    addresses = address_slice(program, body, [value for op in streams for value in op.operands]) or []
    body.ops = list(dict.fromkeys([*addresses, *streams, *body.ops]))
    return streams


def _gather_for_threads(program: Program, body: Region) -> list[list[Stream]]:
    """Brings together the TMA loads that only threads read, between two products. Each slot's release costs a fence."""
    groups: list[list[Stream]] = [[]]
    for op in list(body.ops):
        if op.holds(Dot, Loop) or op.has_effects:
            groups.append([])
        if not (isinstance(op, Stream) and op.instruction.has_tensor_map):
            continue
        addresses = address_slice(program, body, op.operands)
        if addresses is not None and all(isinstance(it, FromShared) for it in _readers(body, op.result)):
            if groups[-1]:
                place = body.ops.index(groups[-1][-1]) + 1
                body.ops = list(dict.fromkeys([*body.ops[:place], *addresses, op, *body.ops[place:]]))
            groups[-1].append(op)
    return [group for group in groups if len(group) > 1]


def _groups(region: Region, together: list[list[Stream]]) -> list[list[Stream]]:
    """Loads that one operation is the first to need share a slot, and so one wait."""
    groups: dict[tuple[CopyInstruction, Op | None], list[Stream]] = defaultdict(list)
    for op in region.ops:
        if isinstance(op, Stream) and not any(op in group for group in together):
            readers = (reader for reader in _readers(region, op.result) if not isinstance(reader, Transpose | Patch))
            groups[op.instruction, next(readers, None)].append(op)
    return [streams for streams in (*together, *groups.values()) if streams]


def address_slice(program: Program, body: Region, needed: list[Value]) -> list[Op] | None:
    """The operations of a loop's body that `needed` comes from, if they can be run for a later step."""
    ops = slice_of(body, needed)
    if any(not can_run_early(inner, program) or isinstance(inner, Stream) for op in ops for inner in op.walk()):
        return None
    read = set(needed).union(*(op.inputs() for op in ops))
    return ops if read.isdisjoint(body.arguments[1:]) else None


def _new_ring(
    program: Program, region: Region, in_loop: bool, is_crowded: bool, streams: list[Stream], name: str
) -> Ring:
    instruction = streams[0].instruction
    if instruction.has_mbarrier and program.schedule.producer:
        runs_ahead = is_crowded or any(streams[0] in loop.walk() for loop in program.ops(Loop))
    else:
        needed = [value for stream in streams for value in stream.operands]
        runs_ahead = in_loop and not is_crowded and address_slice(program, region, needed) is not None
    multicast = tuple(stream.multicast for stream in streams if stream.multicast)
    return Ring(name, instruction, [stream.result.type for stream in streams], runs_ahead, multicast)


def _steady_axes(stream: Stream, region: Region) -> tuple[int, ...]:
    """Those along which a load stays in place from one run of its region to the next. Their scalars were hoisted."""
    starts = [index.start for index in stream.access.indices]
    return tuple(
        axis for axis, start in enumerate(starts) if start not in region.arguments and start.op not in region.ops
    )


def _split_streams(program: Program, region: Region, streams: list[Stream], ring: Ring) -> Op:
    """Returns the last operation that reads the slot."""
    tiles, location = [stream.result for stream in streams], streams[0].location
    # The fill stands where the last load did. Views and patches of the earlier ones move down behind the wait.
    filled = region.ops.index(streams[-1])
    readers = {reader for tile in tiles for reader in _readers(region, tile)}
    first = min(n for n, op in enumerate(region.ops) if op in readers and not isinstance(op, Transpose | Patch))
    last = max(n for n, op in enumerate(region.ops) if op in readers)
    early = [op for op in region.ops[:first] if op in readers]

    by_threads = any(
        not (isinstance(op, Dot) and op.instruction.is_asynchronous)
        for op in program.ops(Dot, FromShared)
        if any(shared_source(value) in streams for value in op.operands)
    )

    wait = RingWait(ring=ring).bind(location=location)
    wait.results = tiles
    for tile in tiles:
        tile.op = wait
    copies = [
        Copy(**it.attributes, steady=_steady_axes(it, region)).bind(it.operands, (), (), it.location) for it in streams
    ]
    fill: list[Op] = [Fill(ring=ring).bind((), (), [Region(ops=copies)], location)]
    release = [RingRelease(ring=ring, read_by_threads=by_threads).bind(location=location)]
    if not ring.instruction.has_mbarrier:  # its slots are freed by the barrier in the next wait
        fill, release = [*fill, CommitCopies().bind(location=location)], []
    ops = region.ops
    before = [op for op in (*ops[:filled], *fill, *ops[filled:first]) if op not in early and op not in streams]
    region.ops = [*before, wait, *early, *ops[first : last + 1], *release, *ops[last + 1 :]]
    return ops[last]
