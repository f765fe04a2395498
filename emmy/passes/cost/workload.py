"""What one block does for one tile, as numbers that no length of an array enters."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np

from emmy.hardware.products import warpgroup_product
from emmy.hardware.registers import SPARE_REGISTERS
from emmy.hardware.targets import Target
from emmy.ir.core import Op, Region, Value
from emmy.ir.dead_code import needed_by
from emmy.ir.layout import LANES, WarpTiling
from emmy.ir.machine import ProductInstruction
from emmy.ir.ops import (
    ArrayOp,
    AsyncLoad,
    Atomic,
    Bincount,
    Block,
    CombineParts,
    Dot,
    Elementwise,
    Fill,
    FoldRegisters,
    FromShared,
    Grid,
    If,
    Load,
    Loop,
    Move,
    Reduce,
    Store,
    Take,
    ThreadAccess,
    ToShared,
    Write,
    is_rare,
)
from emmy.ir.program import Program
from emmy.ir.types import f16, f32
from emmy.passes.layout.registers import compute_registers, peak_pressure, words_of
from emmy.passes.pipeline.lookahead import is_known_early
from emmy.passes.select.tma_rules import inner_span

Number = Any  # a float, or an array with one for each candidate

_SECTOR_BYTES, _FAR = 32, 17
_USUAL_DEPTH = 64  # of a step; in a deeper one ptxas loads the next operands early
_PER_ACCESS, _PER_SHUFFLE = 5, 4  # issue slots, with the address and the guard; a shuffle has a quarter of the rate
_SLOTS = {"exp2": 4, "rcp": 4, "rsqrt": 4, "sqrt": 12, "div": 12, "udiv": 20, "urem": 20, "floordiv": 30, "mod": 30}
_BESIDE_F16_SUMS, _FOR_MORE_WORK = 80, 24  # registers: operands and partial sums; any other load or loop of products


@dataclass
class Product:
    m: Number
    n: Number
    k: Number
    bits: int
    flops_per_clock: float  # of one SM
    by_warpgroups: bool  # before it is scheduled: if its shape allows
    left_in_registers: bool = False


@dataclass
class Transfer:
    bytes: Number
    array: int  # the parameter's number
    axes: tuple[bool, ...]  # along which of the grid's axes it moves
    is_write: bool
    is_streamed: bool  # through shared memory
    is_early: bool  # it runs ahead of its step
    row_bytes: Number
    bits: int  # of an element
    is_stepping: bool  # it moves with the steps of its loop


@dataclass
class Phase:
    """Straight-line code, which runs once for each step of the loops around it."""

    loops: tuple[Loop, ...]
    products: list[Product] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    instructions: list[Number] = field(default_factory=list)  # of all threads together, for each operation
    barriers: int = 0
    met_bytes: Number = 0  # that the blocks of a split hand each other
    ops: list[Op] = field(default_factory=list)

    @cached_property
    def arithmetic(self) -> Number:
        return sum(self.instructions)


@dataclass
class Workload:
    """Its program is either at the end of the tile level, or has been scheduled as far as its shared memory."""

    program: Program
    phases: list[Phase]
    steps: list[Number]  # of the grid, without the axis of a split
    sums: Number  # registers of all threads that are live across a product
    tiles: list[Number]  # the size of each
    threads: Number = None  # that compute; None until it is scheduled
    stages: Number = None
    shared_bytes: Number = 0
    registers: Number = 0  # in each thread
    spilt: Number = 0
    has_producer: bool = False
    sums_in_f16: bool = False

    @cached_property
    def is_deep(self) -> Number:
        return reduce(np.logical_or, (sum(it.k for it in phase.products) > _USUAL_DEPTH for phase in self.phases))

    @cached_property
    def largest_tile(self) -> Number:
        return reduce(np.maximum, self.tiles, 1)


def workload_of(program: Program, target: Target) -> Workload:
    grid, schedule = program.grid, program.schedule
    is_scheduled, skipped = bool(schedule.roles), int(schedule.parts > 1)
    surveyor = _Surveyor(program, target, grid.starts[skipped:] if grid else [])
    surveyor.visit(program.body, surveyor.phase(()))
    tiles = [value for op in program.body.walk() for value in op.results if value.is_register_tile]
    peak = peak_pressure(program, schedule.warps if is_scheduled else 1)
    sums = peak.registers * LANES * (schedule.warps if is_scheduled else 1) if peak else 0
    steps = list(grid.steps[skipped:]) if grid else []
    workload = Workload(program, surveyor.phases, steps, sums, [it.type.size for it in tiles])
    workload.has_producer = target.has("warp_roles") and bool(peak)
    workload.sums_in_f16 = any(dot.instruction.sums is f16 for dot in program.ops(Dot))
    if is_scheduled:
        held = peak.registers + _beside_products(workload) if peak else 2 * max(map(words_of, tiles), default=0)
        workload.threads, workload.has_producer = LANES * schedule.warps, bool(schedule.producer)
        workload.stages = max((ring.stages for ring in program.rings), default=1)
        workload.shared_bytes, workload.registers = schedule.shared_bytes, held + SPARE_REGISTERS
        workload.spilt = max(0, workload.registers - compute_registers(program))
    return workload


def _beside_products(workload: Workload) -> int:
    program = workload.program
    if not program.schedule.sums_in_f16:
        return 0
    loops = [loop for loop in program.ops(Loop) if loop.body.own(Fill)]
    has_more = len(loops) > 1 or any(not phase.loops and len(phase.transfers) > 1 for phase in workload.phases)
    has_more |= any(
        isinstance(op, Elementwise) and op.result.shape and op.kind != "cast" for op in workload.phases[0].ops
    )
    return _BESIDE_F16_SUMS + _FOR_MORE_WORK * (has_more + 2 * bool(workload.is_deep or program.schedule.parts > 1))


def flops_per_clock(row: ProductInstruction, target: Target) -> float:
    """A GeForce halves the rate of f32 sums, but for the block-scaled ones. A byte of FP4 counts as one value."""
    rate = target.f32_flops_per_clock if row.sums is f32 and not row.scales else target.f16_flops_per_clock
    return rate * 16 / row.operands.bits


def elements(value: Value) -> int:
    """With the copies that threads hold, and the positions past its edge."""
    layout = value.type.layout if value.is_register_tile else None
    return layout.registers * len(layout.thread_positions) if layout else math.prod(value.shape)


def instructions_of(op: Op) -> float:
    """Issue slots of all threads together."""
    if isinstance(op, Elementwise):
        return elements(op.result) * _SLOTS.get(op.kind, 1) * _weight(op)
    if isinstance(op, ThreadAccess):
        count = op.layout.registers * len(op.layout.thread_positions) if op.layout else math.prod(op.shape)
        if isinstance(op, Store) and (op.staging or op.layout is None):
            return count / 2
        return _PER_ACCESS * count / (op.vector_width if op.layout else op.array.dtype.count_in(16))
    if isinstance(op, Reduce):
        layout = op.source.type.layout
        lanes, warps = (layout.count(unit, op.axis) if layout else 1 for unit in ("lane", "warp"))
        return elements(op.source) + ((_PER_SHUFFLE + 1) * math.log2(lanes) + 3 * (warps - 1)) * elements(op.result)
    if isinstance(op, FoldRegisters):
        return elements(op.source)
    if isinstance(op, Move):
        return _PER_SHUFFLE * elements(op.result) * (op.shuffles + 2 * op.exchanges)
    if isinstance(op, Take | Bincount):
        return _PER_SHUFFLE * sum(map(elements, (*op.operands, op.result)))
    if isinstance(op, ToShared | FromShared):
        return 2 * elements(op.source if isinstance(op, ToShared) else op.result)
    return 0


def _weight(op: Elementwise) -> int:
    """Arithmetic on positions, but for division, is mostly folded into addresses, or shared by a row."""
    if op.result.dtype.bits == 64:
        return 3 * (op.kind in _SLOTS and op.operands[-1].constant is None)
    return op.kind != "bitcast" and not any(value.dtype.is_nibble for value in (*op.operands, op.result))


def barriers_of(op: Op) -> int:
    if isinstance(op, Reduce):
        return 2 * (op.source.type.layout is None or op.source.type.layout.count("warp", op.axis) > 1)
    return 2 * (isinstance(op, Take | Bincount | ToShared) or (isinstance(op, Move) and op.exchanges))


def bytes_moved(op: ArrayOp) -> float:
    """Memory comes in sectors, however little of each is used."""
    inner, size = inner_span(op.access), op.array.dtype.bytes
    run = size * (op.shape[inner.tile_axis] if inner and inner.tile_axis is not None else 1)
    return math.prod(op.shape) * size * max(1, _SECTOR_BYTES / run)


class _Surveyor:
    def __init__(self, program: Program, target: Target, starts: list[Value]) -> None:
        self.program, self.target, self.starts = program, target, starts
        self.phases: list[Phase] = []

    def phase(self, loops: tuple[Loop, ...]) -> Phase:
        self.phases.append(Phase(loops))
        return self.phases[-1]

    def visit(self, region: Region, phase: Phase) -> None:
        for op in region.ops:
            if isinstance(op, Loop):
                self.visit(op.body, self.phase((*phase.loops, op)))
            elif isinstance(op, If):
                self.branch(op, region, phase)
            elif isinstance(op, Grid | Fill):
                self.visit(op.regions[0], phase)
            else:
                self.add(op, phase)

    def branch(self, op: If, region: Region, phase: Phase) -> None:
        """The longer arm counts. Of several branches around loops, one is taken."""
        arms = [arm for arm in op.regions if not is_rare(op, arm)]
        rivals = [it for it in region.own(If) if it.holds(Loop) and not it.results]
        if op not in rivals[1:]:
            self.visit(max(arms, key=lambda arm: len(list(arm.walk()))), phase)

    def add(self, op: Op, phase: Phase) -> None:
        phase.ops.append(op)
        phase.barriers += barriers_of(op)
        if isinstance(op, Dot):
            phase.products.append(self.product(op))
        elif isinstance(op, CombineParts):
            phase.met_bytes += sum(value.dtype.bytes_for(elements(value)) for value in op.values)
        elif isinstance(op, ArrayOp) and not isinstance(op, Block):
            phase.transfers.append(self.transfer(op, phase))
        if (op.results or isinstance(op, Write)) and not (
            isinstance(op, ArrayOp) and phase.transfers[-1:] and phase.transfers[-1].is_streamed
        ):
            phase.instructions += [count] if (count := instructions_of(op)) > 1 else []

    def product(self, dot: Dot) -> Product:
        row, target, layout = dot.instruction, self.target, dot.result.type.layout
        rate = flops_per_clock(row, target)
        by_warpgroups = row.warps > 1 if layout else warpgroup_product(target, row) is not None
        tiling = WarpTiling.of(layout) if layout else None
        m, n = tiling.layout.extents if tiling else dot.result.shape
        k, in_registers = dot.k_range[1] - dot.k_range[0], bool(layout and dot.x.is_register_tile)
        return Product(m, n, k, row.operands.bits, rate if row.arithmetic else 0, by_warpgroups, in_registers)

    def transfer(self, op: ArrayOp, phase: Phase) -> Transfer:
        _, read = needed_by(self.program.body, _makers(op.operands))
        axes = tuple(start in read or start in op.operands for start in self.starts)
        is_streamed = isinstance(op, AsyncLoad) or (isinstance(op, Load) and op.layout is None and len(op.shape) > 1)
        is_streamed &= bool(self.program.ops(Dot)) and (isinstance(op, AsyncLoad) or bool(phase.loops))
        is_early = is_streamed or (isinstance(op, Load) and bool(phase.loops) and self.runs_ahead(op, phase.loops[-1]))
        inner = inner_span(op.access)
        row = op.array.dtype.bytes_for(op.shape[inner.tile_axis]) if inner and inner.tile_axis is not None else 0
        is_in_l1 = isinstance(op, Load) and not is_streamed and any(_is_shifted(op, it) for it in phase.ops[:-1])
        size = (not is_in_l1) * bytes_moved(op) * (2 if isinstance(op, Atomic) else 1)
        number = self.program.parameters.index(op.array)
        is_stepping = bool(phase.loops) and phase.loops[-1].index in (*read, *op.operands)
        return Transfer(
            size,
            number,
            axes,
            isinstance(op, Write),
            is_streamed,
            is_early,
            max(row, 1),
            op.array.dtype.bits,
            is_stepping,
        )

    def runs_ahead(self, load: Load, loop: Loop) -> bool:
        is_small = load.layout is None or not self.program.schedule.has_products or words_of(load.result) <= 8
        return is_small and load in loop.body.ops and is_known_early(self.program, loop, load)


def _is_shifted(load: Load, other: Op) -> bool:
    """Whether they are taken to cover much the same elements: one's span starts a little from the other's."""

    def origin(start: Value) -> Value | None:
        while (op := start.made_by("add", "sub")) and abs(op.operands[1].constant or _FAR) < _FAR:
            start = op.operands[0]
        return start if start.constant is None else None

    if not isinstance(other, Load) or (other.array, other.shape) != (load.array, load.shape):
        return False
    return all(
        origin(a.start) is origin(b.start) for a, b in zip(load.access.indices, other.access.indices, strict=True)
    )


def _makers(values: Iterable[Value]) -> list[Op]:
    return [value.op for value in values if value.op]
