"""Puts a barrier between two accesses to the same memory, wherever different threads may make them and one writes."""

from typing import NamedTuple

from emmy.ir.core import Op, Program, Region
from emmy.ir.scheduled import Buffer, Ring, memories_read
from emmy.passes.allocate import scratch_bytes
from emmy.passes.context import Context

Memory = int | Buffer | Ring  # an int is a group of arrays that may overlap


class _Touch(NamedTuple):
    memory: Memory
    writes: bool

    def conflicts_with(self, other: "_Touch") -> bool:
        if isinstance(self.memory, Buffer) and isinstance(other.memory, Buffer):
            return (self.writes or other.writes) and self.memory.overlaps(other.memory)
        return (self.writes or other.writes) and self.memory == other.memory


Unordered = frozenset[_Touch]  # what has been touched since the last barrier


def place_barriers(program: Program, context: Context) -> None:
    roles = program.ops("roles")
    _Placer(program).visit(roles[0].regions[1] if roles else program.body, frozenset())


class _Placer:
    def __init__(self, program: Program) -> None:
        self.program = program

    def visit(self, region: Region, unordered: Unordered) -> Unordered:
        ops, region.ops = region.ops, []
        for op in ops:
            touches = self.touches(op)
            if any(touch.conflicts_with(earlier) for touch in touches for earlier in unordered):
                region.ops.append(Op("barrier", location=op.location))
                unordered = frozenset()
            region.ops.append(op)
            unordered = self.after(op, touches, unordered)
        return unordered

    def touches(self, op: Op) -> list[_Touch]:
        if op.kind in ("load", "store", "atomic_add"):
            return [_Touch(op.operands[0].type.alias_group, op.kind in ("store", "atomic_add"))]
        if op.kind == "to_shared":
            return [_Touch(op.attrs["buffer"], True)]
        if op.kind in ("dot", "from_shared"):
            blocks = [block for value in op.operands if (block := value.made_by("block"))]  # read only now
            groups = [block.operands[0].type.alias_group for block in blocks]
            return [_Touch(memory, False) for memory in (*memories_read(op), *groups)]
        if op.kind == "dot_wait":  # a product in flight reads until here
            return [_Touch(memory, False) for memory in op.attrs["reads"]]
        if op.kind == "fill" and op.attrs["ring"].transport == "cp_async":
            return [_Touch(op.attrs["ring"], True)]
        if scratch_bytes(op, self.program.attrs["warps"]):
            return [_Touch(self.program.attrs["scratch"], True)]
        return []

    def after(self, op: Op, touches: list[_Touch], unordered: Unordered) -> Unordered:
        if op.kind == "if":
            return frozenset().union(*(self.visit(region, unordered) for region in op.regions))
        if op.kind == "for" or (op.kind == "grid" and self.program.attrs["producer"]):
            return self.loop(op, unordered)
        if op.kind == "grid":
            return self.visit(op.regions[0], unordered)
        if op.kind in ("barrier", "all_finite") or (op.kind == "ring_wait" and op.attrs["ring"].transport != "tma"):
            return frozenset()
        if op.kind == "fill":  # its wait orders the write
            return unordered
        if touches and touches[0].memory is self.program.attrs["scratch"]:  # it writes, has a barrier, and reads
            return frozenset({touches[0]._replace(writes=False)})
        return unordered.union(touches)

    def loop(self, loop: Op, unordered: Unordered) -> Unordered:
        while True:
            left = self.visit(loop.regions[0], unordered)
            if loop.kind == "grid":  # its tiles run in any order, so they owe each other nothing in global memory
                left = frozenset(touch for touch in left if not isinstance(touch.memory, int))
            if left <= unordered:
                return unordered
            unordered |= left
