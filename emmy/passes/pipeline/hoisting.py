"""Starts a tile's loads together, so that a block waits for memory once and not after each reduction or store."""

from emmy.hardware.registers import launch_registers
from emmy.ir.core import Effect, Op
from emmy.ir.dead_code import slice_of
from emmy.ir.ops import Dot, Fill, Load, Move, Reduce, Write
from emmy.ir.program import Program
from emmy.passes.context import Context

_SHARE_OF_REGISTERS = 1 / 3  # for the loaded words. Working on them in f32 takes twice as many.


def hoist_loads(program: Program, context: Context) -> None:
    if (grid := program.grid) is None or program.ops(Dot, Fill):
        return
    body, room = grid.body, launch_registers(program.schedule.warps) * _SHARE_OF_REGISTERS
    early: dict[Op, None] = {}
    written: set[int] = set()
    for op in body.ops:
        if op.regions:  # nothing is held across a loop or a branch
            break
        if isinstance(op, Write):
            written.add(op.alias_group)
        elif isinstance(op, Load) and op.alias_group not in written:
            needed = [other for other in slice_of(body, op.operands) if other not in early]
            if _registers(op) <= room and all(map(_is_arithmetic, needed)):
                room -= _registers(op)
                early |= dict.fromkeys([*needed, op])
    body.ops = [*early, *(op for op in body.ops if op not in early)]


def _registers(load: Load) -> int:
    return -(-(load.layout.registers if load.layout else 1) * load.result.dtype.bits // 32)


def _is_arithmetic(op: Op) -> bool:
    """Within each thread."""
    return op.effect is Effect.PURE and not isinstance(op, Reduce) and not (isinstance(op, Move) and op.exchanges)
