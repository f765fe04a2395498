"""Warp specialisation: whether a producer warp issues the TMA loads, and whether clusters of blocks share them."""

import math
from dataclasses import replace

from emmy.errors import EmmyError
from emmy.hardware.copies import CP_ASYNC_BY_PRODUCER
from emmy.hardware.registers import SPARE_REGISTERS, fits_instruction, launch_registers
from emmy.ir.core import Effect, Op, Value
from emmy.ir.dead_code import needed_by
from emmy.ir.facts import minimum_terms
from emmy.ir.layout import LANES, WarpTiling
from emmy.ir.ops import (
    AsyncLoad,
    ControlFlow,
    Dim,
    Dot,
    Fill,
    Grid,
    LastPart,
    Load,
    Loop,
    Print,
    Stream,
    Write,
)
from emmy.ir.program import Program
from emmy.ir.schedule import Role, Schedule
from emmy.passes.context import Context
from emmy.passes.layout.registers import compute_registers, note_spills, peak_pressure
from emmy.passes.layout.warps import FULL_WARPS

_WARPGROUP, _MOST_WARPS = 4, 32
_PRODUCER_REGISTERS = {8: 40, 12: 32}  # by the warps that compute. With others, all keep what they had at entry.
_ROOMY_PRODUCER_REGISTERS, _SMALL_SUMS = 56, 32
_MANY_BOXES = 8  # of one copy, whose coordinates then crowd the producer
_MANY_LOADS, _MODEST_PRESSURE = 3, 176
_LARGEST_CLUSTER = 8


def choose_roles(program: Program, context: Context) -> None:
    streams = [stream for stream in program.ops(Stream) if stream.instruction.has_tensor_map]
    gathers = [stream for stream in program.ops(Stream) if stream.gathers]
    if streams and context.target.has("warp_roles"):
        needed, _ = needed_by(program.body, streams + gathers)
        obstacle = next((op for op in program.body.walk() if op in needed and not can_run_early(op, program)), None)
        if obstacle is not None:
            context.note(obstacle.location, "no producer warp, as a TMA load depends on this tile or on written memory")
        elif program.schedule.warps < _MOST_WARPS:
            alone, program.schedule = program.schedule, _with_producer(program, bool(gathers))
            if crowded := _crowded_by_producer(program):
                program.schedule = alone
                context.note(
                    crowded.location, "no producer warp, as this product needs its registers. Use a smaller tile"
                )
    for gather in gathers if program.schedule.producer else ():
        gather.instruction = CP_ASYNC_BY_PRODUCER
    note_spills(program, context)
    _choose_cluster(program, streams, context)
    if program.schedule.parts > 1:
        program.schedule.cluster = (program.schedule.parts, *program.schedule.cluster[1:])


def _with_producer(program: Program, gathers: bool) -> Schedule:
    """setmaxnreg works on whole warpgroups. What they hold must fit what they had at entry, or it waits for ever."""
    schedule, warps = program.schedule, program.schedule.warps
    if (kept := _PRODUCER_REGISTERS.get(warps)) is None:
        return replace(schedule, roles=[*schedule.roles, Role("producer", _WARPGROUP if gathers else 1)])
    has_small_sums = all(dot.result.type.layout.registers < _SMALL_SUMS for dot in program.ops(Dot))
    has_narrow_boxes = any(
        it.type.width == 16 and it.type.shape[it.type.inner_axis] > _MANY_BOXES * it.dtype.count_in(16)
        for op in program.ops(AsyncLoad)
        for it in op.results
    )
    if warps == FULL_WARPS and (gathers or has_small_sums or has_narrow_boxes or _has_many_loads(program)):
        kept = _ROOMY_PRODUCER_REGISTERS
    entry = launch_registers(warps + _WARPGROUP)
    consumer = Role("consumer", warps, (entry * (warps + _WARPGROUP) - kept * _WARPGROUP) // warps // 8 * 8)
    return replace(schedule, roles=[consumer, Role("producer", _WARPGROUP, kept)], entry_registers=entry)


def _has_many_loads(program: Program) -> bool:
    """In one step, beside products that can spare the producer some registers."""
    peak = peak_pressure(program, program.schedule.warps)
    has_room = not program.schedule.sums_in_f16 and (peak is None or peak.registers <= _MODEST_PRESSURE)
    return has_room and any(len(loop.body.own(Stream)) >= _MANY_LOADS for loop in program.ops(Loop))


def _crowded_by_producer(program: Program) -> Dot | None:
    """A product that would not assemble beside a producer, or that would spill only because of it."""
    warps = program.schedule.warps
    for dot in program.ops(Dot):
        tiling = WarpTiling.of(dot.result.type.layout) if dot.instruction.warps > 1 else None
        if tiling and not fits_instruction(tiling.columns, dot.x.is_register_tile, program.schedule.threads // LANES):
            return dot
    peak = peak_pressure(program, warps)
    if peak and compute_registers(program) < peak.registers + SPARE_REGISTERS <= launch_registers(warps):
        return peak.dot
    return None


def can_run_early(op: Op, program: Program) -> bool:
    """Whether one thread can do this alone, and ahead of the others."""
    if isinstance(op, ControlFlow | Grid | AsyncLoad | Fill | Dim):
        return True
    if isinstance(op, Load):
        return not op.result.shape and op.alias_group not in program.written_groups()
    return op.effect is Effect.PURE and all(not value.shape for value in (*op.operands, *op.results))


def _choose_cluster(program: Program, streams: list[Stream], context: Context) -> None:
    grid = program.grid
    starts = grid.starts if grid else []
    program.schedule.cluster = (1,) * len(starts)
    wanted = context.settings.cluster
    blocks = math.prod(wanted) if isinstance(wanted, tuple) else wanted or 1
    if blocks == 1 or grid is None:
        return
    if program.ops(LastPart):
        context.note(grid.location, "no cluster, as stream-K takes none")
        return
    parts = program.schedule.parts
    own_axes = len(starts) - (parts > 1)
    if blocks * parts > _LARGEST_CLUSTER or (isinstance(wanted, tuple) and len(wanted) > own_axes):
        raise EmmyError(
            f"cluster={wanted} does not fit: a cluster has at most {_LARGEST_CLUSTER} blocks, "
            + f"split={parts} among them, " * (parts > 1)
            + f"and this grid has {own_axes} axes.",
            grid.location,
        )
    if not (context.target.has("multicast") and program.schedule.producer):
        context.note(grid.location, "no cluster, as that takes a target with multicast, and TMA loads from a producer")
        return

    inside = set(grid.walk())
    reads = {op: needed_by(program.body, [op])[1] for op in streams if op in inside}
    sizes = (1,) * (len(starts) - len(wanted)) + wanted if isinstance(wanted, tuple) else (blocks,) * len(starts)
    shared_bytes = [
        sum(op.result.type.bytes for op in reads if start not in reads[op]) * _may_cluster(grid, start, size)
        for start, size in zip(starts, sizes, strict=True)
    ]
    shared_bytes[0] *= parts == 1
    if not isinstance(wanted, tuple):
        best = shared_bytes.index(max(shared_bytes))
        sizes = tuple(blocks if axis == best else 1 for axis in range(len(starts)))
    if any(size > 1 and not shared_bytes[axis] for axis, size in enumerate(sizes)):
        context.note(
            grid.location, "no cluster, as neighbouring tiles share no load, or do not store by their own span"
        )
        return

    program.schedule.cluster = sizes
    for op, values in reads.items():
        axes = tuple(axis for axis, size in enumerate(sizes) if size > 1 and starts[axis] not in values)
        peers, type = math.prod(sizes[axis] for axis in axes), op.result.type
        rows = type.shape[1 - type.inner_axis]
        if (
            axes
            and len(op.shape) == 2
            and rows % (8 * peers) == 0
            and op.instruction.box_rows(rows // peers)
            and _in_step(program, op, sizes, starts)
        ):
            op.multicast = axes
            context.note(op.location, f"load of `{op.array.name}`: {peers} blocks each fetch a part for all")


def _may_cluster(grid: Grid, start: Value, blocks: int) -> bool:
    """A cluster can reach past the grid's edge. That is harmless if every store is cut off by the tile's own span."""
    axis = grid.starts.index(start)
    extent = grid.extents[axis]
    if extent.constant is not None and extent.constant % (grid.steps[axis] * blocks) == 0:
        return True
    effects = [op for op in grid.walk() if isinstance(op, Write | Print)]
    return all(
        isinstance(op, Write)
        and any(index.start is start and index.limit and _at_most(index.limit, extent) for index in op.access.indices)
        for op in effects
    )


def _at_most(limit: Value, extent: Value) -> bool:
    def bare(value: Value) -> Value:
        return op.operands[0] if (op := value.made_by("cast")) else value

    same_constant = limit.constant is not None and limit.constant == extent.constant
    return same_constant or bare(extent) in map(bare, minimum_terms(bare(limit)))


def _in_step(program: Program, stream: Op, sizes: tuple[int, ...], starts: list[Value]) -> bool:
    """Whether every block of a cluster comes to this load equally often."""
    around = [op for op in program.ops(ControlFlow) if stream in op.walk()]
    _, control = needed_by(program.body, around)
    return not any(size > 1 and start in control for size, start in zip(sizes, starts, strict=True))
