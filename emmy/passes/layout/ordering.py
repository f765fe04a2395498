"""Reorders straight-line code that would spill: a tile is made when it is needed, and used up as soon as it can be."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection

from emmy.hardware.registers import launch_registers
from emmy.ir.core import Effect, Op, Region, Value
from emmy.ir.ops import Broadcast, Dot, FromShared, Load, Reshape, Store, Stream, Transpose
from emmy.ir.program import Program
from emmy.passes.context import Context
from emmy.passes.layout.registers import peak_pressure, spare_registers


def order_for_registers(program: Program, context: Context) -> None:
    for region in [it for it in program.body.regions() if it.own(Dot)]:
        _order(region, program, context)


def _order(region: Region, program: Program, context: Context) -> None:
    warps = program.schedule.warps
    before = peak_pressure(program, warps, region)
    if before is None or before.registers + spare_registers(region) <= launch_registers(warps):
        return
    written, region.ops = region.ops, _reordered(region)
    after = peak_pressure(program, warps, region)
    if after and after.registers < before.registers:
        saved = before.registers - after.registers
        context.note(before.dot.location, f"the work around this product is reordered, which frees {saved} registers")
    else:
        region.ops = written


def _reordered(region: Region) -> list[Op]:
    runs = [(is_movable, list(run)) for is_movable, run in itertools.groupby(region.ops, _is_movable)]
    ordered: list[Op] = []
    for is_movable, run in runs:
        later = region.ops[len(ordered) + len(run) :]
        needed = {*region.results, *(value for op in later for value in op.inputs())}
        ordered += _Scheduler(run, needed, region).order() if is_movable else run
    return ordered


def _is_movable(op: Op) -> bool:
    return not op.regions and (op.effect is Effect.PURE or isinstance(op, Load | Store | Stream | FromShared))


def _holder(value: Value) -> Value:
    """The tile whose registers it shares."""
    while view := value.made_by(Broadcast, Reshape, Transpose):
        value = view.source
    return value


def _bits(value: Value) -> int:
    return int(value.type.size * value.dtype.bits) if value.is_register_tile and _holder(value) is value else 0


class _Scheduler:
    """It works towards one store or result at a time. Whatever frees as much as it takes goes first."""

    def __init__(self, ops: list[Op], needed_later: Collection[Value], region: Region) -> None:
        self.ops, self.own = ops, {*region.arguments, *(value for op in region.ops for value in op.results)}
        self.reads = {op: dict.fromkeys(map(_holder, op.operands)) for op in ops}
        self.readers: dict[Value, list[Op]] = defaultdict(list)
        self.needs: dict[Op, list[Op]] = {}
        self.followers: dict[Op, list[Op]] = defaultdict(list)
        for op in ops:
            makers = (value.op for value in op.operands if value.op in self.needs)
            self.needs[op] = list(dict.fromkeys([*filter(None, makers), *self._in_the_way(op)]))
            for earlier in self.needs[op]:
                self.followers[earlier].append(op)
            for value in self.reads[op]:
                self.readers[value].append(op)
        self.uses = Counter(value for op in ops for value in self.reads[op]) + Counter(map(_holder, needed_later))
        self.done: dict[Op, None] = {}

    def _in_the_way(self, op: Op) -> list[Op]:
        """Earlier accesses to the same memory, where either writes."""
        if not isinstance(op, Load | Store):
            return []
        same = (it for it in self.needs if isinstance(it, Load | Store) and it.alias_group == op.alias_group)
        return [it for it in same if Store in (type(op), type(it))]

    def order(self) -> list[Op]:
        depths: dict[Op, int] = {}
        for op in self.ops:
            depths[op] = 1 + max(map(depths.__getitem__, self.needs[op]), default=0)
        for op in self.ops:  # these take no registers, and their loads should start early
            if not any(map(_bits, op.results)):
                self._take_if_free(op)
        pending = [op for op in reversed(self.ops) if not self.followers[op]]
        while pending:
            if missing := [it for it in self.needs[pending[-1]] if it not in self.done]:
                pending.append(max(missing, key=depths.__getitem__))
            elif (op := pending.pop()) not in self.done:
                self._take(op)
        return list(self.done)

    def _take_if_free(self, op: Op) -> None:
        if self._is_free(op):
            self._take(op)

    def _is_free(self, op: Op) -> bool:
        if op in self.done or not all(it in self.done for it in self.needs[op]):
            return False
        freed = sum(_bits(value) for value in self.reads[op] if self.uses[value] == 1 and value in self.own)
        return sum(map(_bits, op.results)) <= freed

    def _take(self, first: Op) -> None:
        pending = [first]
        while pending:
            op = pending.pop()
            if op not in self.done and (op is first or self._is_free(op)):
                self.done[op] = None
                self.uses.subtract(iter(self.reads[op]))
                last = (it for value in self.reads[op] if self.uses[value] == 1 for it in self.readers[value])
                pending += [*last, *reversed(self.followers[op])]
