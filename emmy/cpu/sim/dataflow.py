"""What the simulator works out about a program before it runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from emmy.ir.core import Value
from emmy.ir.ops import ControlFlow, Elementwise
from emmy.ir.ops.thread import AddShared, CpAsync, HoldsRegisters, LoadShared, StoreShared
from emmy.ir.program import Program
from emmy.ir.types import i64


class Dataflow:
    def __init__(self, program: Program) -> None:
        self.ops = list(program.body.walk())
        self._copies: dict[Value, list[Value]] = defaultdict(list)  # through loops and branches
        self._offsets: dict[Value, list[Value]] = defaultdict(list)  # through 64-bit arithmetic
        for op in self.ops:
            if isinstance(op, ControlFlow):
                for source, target in op.flows():
                    self._copies[source].append(target)
            elif isinstance(op, Elementwise) and op.results[0].dtype is i64:
                for operand in op.operands:
                    self._offsets[operand].append(op.results[0])

    def addresses_from(self, pointer: Value) -> set[Value]:
        return _reach([pointer], lambda value: (*self._copies.get(value, ()), *self._offsets.get(value, ())))

    def held_registers(self) -> set[Value]:
        """The values that may belong to the `wgmma` pipeline."""
        sources = [result for op in self.ops if isinstance(op, HoldsRegisters) for result in op.results]
        return _reach(sources, lambda value: self._copies.get(value, ()))

    def smallest_shared_access(self) -> int:
        return min(
            (op.bytes for op in self.ops if isinstance(op, LoadShared | StoreShared | AddShared | CpAsync)), default=16
        )


def _reach(sources: list[Value], successors: Callable[[Value], Iterable[Value]]) -> set[Value]:
    reached, pending = set(sources), list(sources)
    while pending:
        for value in successors(pending.pop()):
            if value not in reached:
                reached.add(value)
                pending.append(value)
    return reached
