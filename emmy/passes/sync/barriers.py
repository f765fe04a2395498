"""Puts a barrier between two accesses to the same memory, wherever different threads may make them and one writes."""

from typing import NamedTuple

from emmy.ir.core import Op, Region
from emmy.ir.ops import (
    AllFinite,
    Barrier,
    Block,
    Dot,
    DotWait,
    Fill,
    FromShared,
    Grid,
    If,
    Load,
    Loop,
    RingWait,
    Roles,
    ToShared,
    Write,
    memories_read,
)
from emmy.ir.program import Program
from emmy.ir.shared import Buffer, Ring
from emmy.passes.context import Context
from emmy.passes.pipeline.allocate import scratch_bytes

_Place = int | Buffer | Ring  # an int is a group of arrays that may overlap


class _Touch(NamedTuple):
    memory: _Place
    writes: bool

    def conflicts_with(self, other: "_Touch") -> bool:
        if isinstance(self.memory, Buffer) and isinstance(other.memory, Buffer):
            return (self.writes or other.writes) and self.memory.overlaps(other.memory)
        return (self.writes or other.writes) and self.memory == other.memory


Unordered = frozenset[_Touch]  # what has been touched since the last barrier


def place_barriers(program: Program, context: Context) -> None:
    roles = program.ops(Roles)
    _Placer(program).visit(roles[0].consumer if roles else program.body, frozenset())


class _Placer:
    def __init__(self, program: Program) -> None:
        self.program = program

    def visit(self, region: Region, unordered: Unordered) -> Unordered:
        ops, region.ops = region.ops, []
        for op in ops:
            touches = self.touches(op)
            if any(touch.conflicts_with(earlier) for touch in touches for earlier in unordered):
                region.ops.append(Barrier().bind(location=op.location))
                unordered = frozenset()
            region.ops.append(op)
            unordered = self.after(op, touches, unordered)
        return unordered

    def touches(self, op: Op) -> list[_Touch]:
        if isinstance(op, Load | Write):
            return [_Touch(op.alias_group, isinstance(op, Write))]
        if isinstance(op, ToShared):
            return [_Touch(op.buffer, True)]
        if isinstance(op, Dot | FromShared):
            blocks = [block for value in op.operands if (block := value.made_by(Block))]  # read only now
            groups = [block.alias_group for block in blocks]
            return [_Touch(memory, False) for memory in (*memories_read(op), *groups)]
        if isinstance(op, DotWait):  # a product in flight reads until here
            return [_Touch(memory, False) for memory in op.reads]
        if isinstance(op, Fill) and not op.ring.instruction.has_mbarrier:
            return [_Touch(op.ring, True)]
        if scratch_bytes(op, self.program.schedule.warps):
            return [_Touch(self.program.schedule.scratch, True)]
        return []

    def after(self, op: Op, touches: list[_Touch], unordered: Unordered) -> Unordered:
        if isinstance(op, If):
            return frozenset().union(*(self.visit(region, unordered) for region in op.regions))
        if isinstance(op, Loop) or (isinstance(op, Grid) and self.program.schedule.order.is_persistent):
            return self.loop(op, unordered)
        if isinstance(op, Grid):
            return self.visit(op.regions[0], unordered)
        if isinstance(op, Barrier | AllFinite) or (isinstance(op, RingWait) and not op.ring.instruction.has_mbarrier):
            return frozenset()
        if isinstance(op, Fill):  # its wait orders the write
            return unordered
        if touches and touches[0].memory is self.program.schedule.scratch:  # it writes, has a barrier, and reads
            return frozenset({touches[0]._replace(writes=False)})
        return unordered.union(touches)

    def loop(self, loop: Op, unordered: Unordered) -> Unordered:
        while True:
            left = self.visit(loop.regions[0], unordered)
            if isinstance(loop, Grid):  # its tiles run in any order, so they owe each other nothing in global memory
                left = frozenset(touch for touch in left if not isinstance(touch.memory, int))
            if left <= unordered:
                return unordered
            unordered |= left
