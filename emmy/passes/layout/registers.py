"""Register pressure: what a thread must hold across each product."""

from collections.abc import Iterator
from typing import NamedTuple

from emmy.hardware.registers import MANY_PRODUCTS, SPARE_REGISTERS, launch_registers
from emmy.ir.core import Effect, Op, Region, Value
from emmy.ir.layout import LANES
from emmy.ir.ops import AllFinite, Bincount, Broadcast, Dot, Loop, Move, Reduce, Take, is_rare
from emmy.ir.program import Program
from emmy.ir.types import TileType
from emmy.passes.context import Context


class Pressure(NamedTuple):
    dot: Dot
    registers: int  # in each thread


def compute_registers(program: Program) -> int:
    """For each thread that computes."""
    schedule = program.schedule
    return schedule.roles[0].registers or launch_registers(schedule.threads // LANES)


def spare_registers(region: Region) -> int:
    """What its addresses, counters and operands take beside the tiles."""
    return SPARE_REGISTERS * (4 if len(region.own(Dot)) >= MANY_PRODUCTS else 1)


def words_of(value: Value) -> int:
    """The registers that it takes in each thread, once it has a layout."""
    return -(-(value.type.layout.registers if value.shape else 1) * value.dtype.bits // 32)


def is_within_warps(op: Op) -> bool:
    """Whether it is arithmetic that needs no barrier."""
    is_collective = isinstance(op, Reduce | Dot | Take | Bincount | AllFinite) or (
        isinstance(op, Move) and op.exchanges
    )
    return op.effect is Effect.PURE and not is_collective


def peak_pressure(program: Program, warps: int, among: Region | None = None) -> Pressure | None:
    """At the product across which the most floats and sums are live. One with no layout yet is spread evenly."""

    def registers(value: Value) -> int:
        layout = value.type.layout
        return (layout.registers if layout else value.type.size // (LANES * warps)) * value.dtype.bits // 32

    sums = {dot.result.type for dot in program.ops(Dot)}
    lives = (it for it in _live_tiles(program.body, set(), sums) if among is None or it[0] in among.ops)
    pressures = (Pressure(dot, sum(map(registers, live))) for dot, live in lives)
    return max(pressures, key=lambda pressure: pressure.registers, default=None)


def _live_tiles(region: Region, after: set[Value], sums: set[TileType]) -> Iterator[tuple[Dot, set[Value]]]:
    live = after | _held(region.results, sums)
    for op in reversed(region.ops):
        if isinstance(op, Dot):
            yield op, live | {op.result}
        live = live.difference(op.results)
        for inner in op.regions:
            if not is_rare(op, inner):  # which may spill
                # What a loop's body reads from outside stays for its next step.
                held = _held(inner.inputs(), sums) if isinstance(op, Loop) else set()
                yield from _live_tiles(inner, live | held, sums)
        live |= _held(op.inputs(), sums)


def _held(values: list[Value], sums: set[TileType]) -> set[Value]:
    tiles = (value for value in values if value.is_register_tile and (value.dtype.is_float or value.type in sums))
    return {tile for tile in tiles if not tile.made_by(Broadcast)}


def note_spills(program: Program, context: Context) -> None:
    peak, available = peak_pressure(program, program.schedule.warps), compute_registers(program)
    if peak is not None and peak.registers + SPARE_REGISTERS > available:
        context.note(
            peak.dot.location,
            f"registers will spill to local memory, which is slow: the tiles that are live across this product take "
            f"{peak.registers} of each thread's {available}, and addresses need {SPARE_REGISTERS} more. Use smaller "
            "tiles, or fewer sums at a time",
        )
