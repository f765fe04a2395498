"""What the simulator works out about a program before it runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from emmy.ir.core import Op, Program, Value
from emmy.ir.scalar import ELEMENTWISE
from emmy.ir.types import i64

# Which operand of an instruction says where in global memory it goes.
GLOBAL_OPERAND = {
    **dict.fromkeys(("ld.global", "st.global", "atom.add", "prefetch"), 0),
    **dict.fromkeys(("cp.async", "tma.load", "tma.store"), 1),
}
WRITES_GLOBAL = frozenset({"st.global", "atom.add", "tma.store"})
HOLDS_REGISTERS = frozenset({"wgmma", "wgmma.fence", "wgmma.wait"})


class Dataflow:
    def __init__(self, program: Program) -> None:
        self.ops = list(program.body.walk())
        self._copies: dict[Value, list[Value]] = defaultdict(list)  # through loops and branches
        self._offsets: dict[Value, list[Value]] = defaultdict(list)  # through 64-bit arithmetic
        for op in self.ops:
            if op.kind == "for":
                (body,) = op.regions
                self._copy(op.operands[3:], body.arguments[1:])
                self._copy(body.results, body.arguments[1:])
                self._copy(body.arguments[1:], op.results)
            elif op.kind == "if":
                for region in op.regions:
                    self._copy(region.results, op.results)
            elif op.kind in ELEMENTWISE and op.results[0].dtype is i64:
                for operand in op.operands:
                    self._offsets[operand].append(op.results[0])

    def addresses_from(self, pointer: Value) -> set[Value]:
        return _reach([pointer], lambda value: (*self._copies.get(value, ()), *self._offsets.get(value, ())))

    def held_registers(self) -> set[Value]:
        """The values that may belong to the `wgmma` pipeline."""
        sources = [result for op in self.ops if op.kind in HOLDS_REGISTERS for result in op.results]
        return _reach(sources, lambda value: self._copies.get(value, ()))

    def smallest_shared_access(self) -> int:
        return min((op.attrs["bytes"] for op in self.of_kind("ld.shared", "st.shared", "cp.async")), default=16)

    def of_kind(self, *kinds: str) -> list[Op]:
        return [op for op in self.ops if op.kind in kinds]

    def _copy(self, sources: list[Value], targets: list[Value]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._copies[source].append(target)


def _reach(sources: list[Value], successors: Callable[[Value], Iterable[Value]]) -> set[Value]:
    reached, pending = set(sources), list(sources)
    while pending:
        for value in successors(pending.pop()):
            if value not in reached:
                reached.add(value)
                pending.append(value)
    return reached
