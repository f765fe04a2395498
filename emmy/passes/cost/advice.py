"""The coach in `.explain()`: the estimated time, and for each slow path its cost and the change that would mend it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from emmy.errors import Location
from emmy.hardware.products import warpgroup_product
from emmy.hardware.targets import Target
from emmy.ir.core import Op
from emmy.ir.facts import Facts
from emmy.ir.ops import Atomic, Dot, Load, Move, Store, ThreadAccess, ToShared, Transpose, shared_source
from emmy.ir.types import f32
from emmy.passes.context import Note
from emmy.passes.cost import timing
from emmy.passes.cost.sizes import sizes_of
from emmy.passes.cost.workload import (
    Phase,
    Workload,
    barriers_of,
    bytes_moved,
    elements,
    flops_per_clock,
    instructions_of,
)
from emmy.passes.layout.registers import compute_registers, peak_pressure
from emmy.passes.layout.warps import reads_operands
from emmy.passes.numerics.splitting import SplitPlan
from emmy.passes.pipeline.lookahead import is_known_early
from emmy.passes.select.tma_rules import inner_span

_WORTH_A_LINE = 0.02  # of the time beyond the launch
_FOR_OPERANDS = ("L2", "each SM's path to memory", "shared memory", "issuing copies", "latency")
_SMALLEST_TILE = 256  # elements, whose accesses are worth widening


class _SlowPath(NamedTuple):
    what: str
    clocks: float  # each time that it runs
    fix: str


def advise(workload: Workload, facts: Sequence[Any], target: Target, split: SplitPlan | str) -> tuple[str, list[Note]]:
    sizes = sizes_of(workload, facts)
    estimate = timing.time_of(workload, sizes, timing.arrangement_of(workload), target)
    total, binding = float(estimate.clocks), max(estimate.limits, key=lambda name: float(estimate.limits[name]))
    binding = binding if estimate.limits[binding] > timing.LAUNCH else "the launch"

    def spelt(clocks: float) -> str:
        microseconds = 1e6 * float(clocks) / target.clock_hz
        return f"{microseconds:,.{(microseconds < 100) + (microseconds < 1)}f} µs"

    notes = []

    def add(location: Location | None, path: _SlowPath, runs: float) -> None:
        if (cost := min(path.clocks * float(runs), total - timing.LAUNCH)) >= _WORTH_A_LINE * (total - timing.LAUNCH):
            notes.append(Note(location, f"slow: {path.what}, for about {spelt(cost)}. {path.fix}"))

    coach = _Coach(workload, target)
    for phase, runs in zip(workload.phases, estimate.runs, strict=True):
        for op in phase.ops:
            for path in coach.slow_paths(op, phase):
                add(op.location, path, runs)
    if grid := workload.program.grid:
        if workload.spilt:
            peak = peak_pressure(workload.program, workload.program.schedule.warps)
            add(peak.dot.location if peak else grid.location, _spills(workload), max(estimate.runs))
        if 2 * estimate.blocks <= target.sms and total > 3 * timing.LAUNCH:
            add(grid.location, _idle_sms(workload, estimate, target, split), 1)
        elif workload.program.schedule.has_products and binding in _FOR_OPERANDS and total > 2 * estimate.roofline:
            what, fix = "the products wait for their operands", "Larger tiles use each more often: try emmy.auto"
            add(grid.location, _SlowPath(what, total - timing.LAUNCH - estimate.roofline, fix), 1)
    roofline = f"against a roofline of {spelt(estimate.roofline)}"
    return f"about {spelt(total)} on the {target.card}, {roofline}; bound by {binding}", notes


def _spills(workload: Workload) -> _SlowPath:
    held = compute_registers(workload.program)
    what = f"about {workload.spilt} registers spill, as each thread needs {workload.registers} and has {held}"
    clocks = timing.SPILL * workload.spilt * workload.threads / timing.ISSUE_SLOTS
    return _SlowPath(what, clocks, "Use smaller tiles, or a loop")


def _idle_sms(workload: Workload, estimate: timing.Timing, target: Target, split: SplitPlan | str) -> _SlowPath:
    fix = "Use smaller tiles, or put a long axis into the grid"
    if target.has("clusters") and workload.program.schedule.parts == 1:
        fix += f". No cluster can share a tile, as {split}" if isinstance(split, str) else ", or try split=8"
    working = float(estimate.clocks) - timing.LAUNCH
    clocks = min(working * (1 - estimate.blocks / target.sms), working - estimate.limits["DRAM"])
    return _SlowPath(f"{target.sms - int(estimate.blocks)} of the {target.sms} SMs are idle", clocks, fix)


class _Coach:
    def __init__(self, workload: Workload, target: Target) -> None:
        self.program, self.target = workload.program, target
        self.facts, self.users = Facts(self.program), self.program.users()

    def slow_paths(self, op: Op, phase: Phase) -> Iterator[_SlowPath]:
        own = instructions_of(op) / timing.ISSUE_SLOTS + timing.BARRIER * barriers_of(op)
        if isinstance(op, Dot):
            yield from self.product(op)
        elif isinstance(op, Move) and op.exchanges:
            fix, load = "Load it in the shape and order in which it is used", op.source.made_by(Load)
            if load and inner_span(load.access) is None:
                fix = f"Keep `{load.array.name}` so that this axis is contiguous"
            yield _SlowPath(f"a {list(op.result.shape)} tile goes through shared memory", own, fix)
        elif isinstance(op, ToShared) and not self.is_loaded(op):
            fix = "Only a left operand with whole rows in each warp can stay in registers: transpose the product"
            yield _SlowPath(f"a computed {list(op.result.shape)} operand goes through shared memory", own, fix)
        elif isinstance(op, Load) and any(isinstance(it, ToShared) for it in self.users[op.result]):
            fix = (
                "It needs rows of a multiple of 16 bytes, a fill of zero, and no mask or index that varies along a row"
            )
            yield _SlowPath(
                f"`{op.array.name}` comes through registers, and nothing hides the wait", own + timing.LATENCY, fix
            )
        elif isinstance(op, Load | Store | Atomic):
            yield from self.access(op, phase, own)

    def is_loaded(self, staging: ToShared) -> bool:
        return bool(staging.source.made_by(Load))

    def product(self, dot: Dot) -> Iterator[_SlowPath]:
        row, flops = dot.instruction, 2 * elements(dot.result) * (dot.k_range[1] - dot.k_range[0])
        at_peak = flops / flops_per_clock(row, self.target)
        if row.arithmetic is None:
            fix = "Convert both operands to f16 or bf16, or allow f32_products='tf32'"
            if all(map(_comes_from_bytes, dot.factors)):
                fix = "Tensor cores take 8-bit values as they are: leave out the conversion to f32"
            yield _SlowPath("the product takes f32 FMAs, and no tensor cores", flops / timing.FMA_FLOPS - at_peak, fix)
        elif row.per_word > 2 and not reads_operands(row, dot):
            what = f"the product reads {row.format} one element at a time, as K is not contiguous"
            yield _SlowPath(what, at_peak * row.per_word, "Keep the left operand as [M, K] and the right as [N, K]")
        elif row.warps == 1 and self.target.has("wgmma") and dot.result.type.size >= 64 * 64:
            fix = "Make one side a multiple of 64 and the other of 8, or try warps=4"
            fix = fix if warpgroup_product(self.target, row) else "Use accumulate='fp32', which this card does as fast"
            yield _SlowPath(f"the product takes {row.name}", at_peak * (1 / timing.MMA_SYNC_SHARE - 1), fix)

    def access(self, op: ThreadAccess, phase: Phase, own: float) -> Iterator[_SlowPath]:
        name, size, inner = f"`{op.array.name}`", op.array.dtype.bytes, inner_span(op.access)
        loop, written = phase.loops[-1] if phase.loops else None, self.program.written_groups()
        if isinstance(op, Load) and loop and op in loop.body.ops and not is_known_early(self.program, loop, op):
            fix = "Read an array that the loop does not write, at places that no variable decides"
            yield _SlowPath(f"each step waits for {name}", timing.LATENCY, fix)
        if math.prod(op.shape) < _SMALLEST_TILE or (isinstance(op, Store) and op.staging):
            return
        if isinstance(op, Atomic) and inner is None and op.combine == "add":
            fix = "Sum within the tile first, as emmy.bincount does, and add that by a span"
            yield _SlowPath(f"each element is an atomic of its own on {name}", math.prod(op.shape), fix)
        elif (waste := bytes_moved(op) - math.prod(op.shape) * size) > 0:
            fix = "Index its contiguous axis with a span of at least 32 bytes"
            yield _SlowPath(f"most of each sector of {name} goes unused", own + waste / timing.SM_BYTES, fix)
        elif inner and op.array.type.alignment < 16:
            fix = "Give it an address and rows that are multiples of 16 bytes"
            yield _SlowPath(f"{name} moves {op.array.type.alignment} bytes at a time", own, fix)
        elif inner and self.facts[inner.start].multiple % op.vector_width and op.alias_group in written:
            fix = "Keep the tiles aligned to the array that is written, and shift the others"
            yield _SlowPath(
                f"{name} moves one element at a time where its span is not aligned", own * op.vector_width, fix
            )


def _comes_from_bytes(operand: Any) -> bool:
    source = shared_source(operand)
    value = source.source if isinstance(source, ToShared) else operand
    while op := value.made_by(Transpose):
        value = op.source
    cast = value.made_by("cast")
    return bool(cast and value.dtype is f32 and cast.operands[0].dtype.bits == 8)
