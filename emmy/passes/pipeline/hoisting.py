"""Starts a tile's loads together, so that a block waits for memory once and not after each reduction or store."""

from emmy.hardware.registers import launch_registers
from emmy.ir.core import Op
from emmy.ir.dead_code import slice_of
from emmy.ir.ops import Dot, Fill, Load, Write
from emmy.ir.program import Program
from emmy.passes.context import Context
from emmy.passes.layout.registers import is_within_warps, words_of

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
            if words_of(op.result) <= room and all(map(is_within_warps, needed)):
                room -= words_of(op.result)
                early |= dict.fromkeys([*needed, op])
    body.ops = [*early, *(op for op in body.ops if op not in early)]
