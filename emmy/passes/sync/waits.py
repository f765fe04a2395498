"""Waits for each asynchronous product only where something depends on it, which may be in the loop's next step."""

from collections.abc import Sequence
from itertools import pairwise

from emmy.ir.builder import Builder
from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import (
    Dot,
    DotWait,
    Elementwise,
    Fill,
    For,
    If,
    Loop,
    Print,
    Rearrange,
    RingRelease,
    RingWait,
    ToShared,
    memories_read,
    reuses_a_ring,
)
from emmy.ir.program import Program
from emmy.ir.shared import Buffer, Ring
from emmy.passes.context import Context

_SMALL_SUMS = 16  # registers of each thread, which it can well hold twice
Users = dict[Value, list[Op]]


def place_waits(program: Program, context: Context) -> None:
    if _asynchronous(program.ops(Dot)):
        _visit(program, program.body, context)


def _asynchronous(ops: Sequence[Op]) -> list[Dot]:
    return [op for op in ops if isinstance(op, Dot) and op.instruction.is_asynchronous]


def _rings(dots: Sequence[Dot]) -> list[Ring]:
    return [memory for memory in _memories(dots) if isinstance(memory, Ring)]


def _memories(dots: Sequence[Dot]) -> tuple[Ring | Buffer, ...]:
    return tuple(memory for dot in dots for memory in memories_read(dot))


def _visit(program: Program, region: Region, context: Context) -> None:
    for op in list(region.ops):
        if isinstance(op, For) and _may_cross_steps(program, op):
            context.note(op.location, "the loop's products stay in flight from one step to the next")
            _keep_in_flight(region, op)
        else:
            for inner in op.regions:
                _visit(program, inner, context)
    if _asynchronous(region.ops):
        _sink_uses(region)
        _InFlight(region, program.users()).run()


def _depends_on(op: Op, dot: Dot, sums: Value, users: Users) -> bool:
    """Whether `op` must wait for a product in flight, whose result it knows as `sums`. Its ring is another matter."""
    if isinstance(op, Dot) and op.instruction.is_asynchronous:
        # A product sums in place, so it takes over another's result only if nothing else reads that.
        return sums in op.factors or (sums is op.acc and len(users[sums]) > 1)
    if isinstance(op, ToShared):
        return sums is op.source or any(isinstance(memory, Buffer) for memory in memories_read(dot))
    # ptxas gives up on overlap where a product is in flight across an inner loop, or across a call such as printf.
    return op.holds(Dot, Loop, Print, ToShared) or sums in op.inputs()


def _sink_uses(region: Region) -> None:
    """Moves the arithmetic on a product behind the start of the next, where the registers surely allow it."""
    for dot, following in pairwise(_asynchronous(region.ops)):
        first, last = region.ops.index(dot) + 1, region.ops.index(following) + 1
        values, uses, rest = {dot.result}, [], []
        for op in region.ops[first:last]:
            if values.intersection(op.inputs()):
                values.update(op.results)
                uses.append(op)
            else:
                rest.append(op)
        if dot.result.type.layout.registers <= _SMALL_SUMS and all(isinstance(op, Elementwise) for op in uses):
            region.ops[first:last] = rest + uses


def _before_renamings(value: Value) -> Value:
    while (move := value.made_by(Rearrange)) and move.renaming is not None:
        value = move.source
    return value


class _InFlight(Builder):
    """Walks one region with the queue of products that have been started. They end in that order."""

    def __init__(self, region: Region, users: Users) -> None:
        super().__init__(region)
        self.users = users
        self.queue: list[Dot] = []
        self.releases: list[RingRelease] = []  # held back while a product in flight reads their ring
        self.landed: dict[Value, Value] = {}
        # What each value is in a loop's next step.
        self.successors = dict(zip(region.arguments[1:], map(_before_renamings, region.results), strict=False))

    def run(self) -> None:
        ops, self.region.ops = self.region.ops, []
        for op in ops:
            if isinstance(op, RingRelease):
                self.releases.append(op)
            else:
                self.wait_for([dot for dot in self.queue if self.conflicts(op, dot)])
                Region(ops=[op]).substitute(self.landed)
                self.region.ops.append(op)
                self.queue += _asynchronous([op])
            self.release()
        self.wait_for(self.queue)
        self.region.results = [self.landed.get(value, value) for value in self.region.results]

    def conflicts(self, op: Op, dot: Dot) -> bool:
        needs_its_slot = isinstance(op, Fill | RingWait) and op.ring in _rings([dot])
        takes_its_registers = not isinstance(op, Dot | ToShared) and self.successors.get(dot.x) in op.results
        return needs_its_slot or takes_its_registers or _depends_on(op, dot, dot.result, self.users)

    def wait_for(self, dots: list[Dot]) -> None:
        if not dots:
            return
        count = self.queue.index(dots[-1]) + 1
        ended, self.queue = self.queue[:count], self.queue[count:]
        taken_on = {dot.acc for dot in ended + self.queue}
        values = [dot.result for dot in ended if dot.result not in taken_on]
        self.location = ended[-1].location
        since = self.region.ops[self.region.ops.index(ended[-1]) :]
        after_work = any(isinstance(op, Elementwise) and op.result.shape for op in since)
        wait = DotWait(pending=len(self.queue), reads=_memories(ended), after_work=after_work)
        self.landed.update(zip(values, self.op(wait, values, [value.type for value in values]).results, strict=True))
        self.release()

    def release(self) -> None:
        busy = _rings(self.queue)
        self.region.ops += [op for op in self.releases if op.ring not in busy]
        self.releases = [op for op in self.releases if op.ring in busy]


def _may_cross_steps(program: Program, loop: For) -> bool:
    """Whether nothing in this step or the next depends on the loop's products, but products that sum on in place."""
    body, dots = loop.body, _asynchronous(loop.body.ops)
    if not program.schedule.producer or not dots or reuses_a_ring(body):
        return False
    waited = [wait.ring for wait in body.own(RingWait)]
    # The next step must find a slot of its own, and must not rewrite registers that a product still reads.
    if any(dot.x.is_register_tile for dot in dots) or any(
        ring in waited and (ring.stages < 2 or not ring.instruction.has_mbarrier) for ring in _rings(dots)
    ):
        return False
    users, next_names = program.users(), {it.last: it.argument for it in loop.carried}
    for dot in dots:
        names = [dot.result, *filter(None, [next_names.get(dot.result)])]
        takers = [other for other in dots if other.acc in names]
        if len(takers) != 1 or any(len(users[name]) != 1 for name in names):  # or its registers would be copied
            return False
        if any(_depends_on(op, dot, name, users) or isinstance(op, ToShared) for op in body.ops for name in names):
            return False
    return True


def _keep_in_flight(outer: Region, loop: For) -> None:
    """Each product starts, and only then is the one before it waited for, and its slots freed."""
    body, dots = loop.body, loop.body.own(Dot)
    last_readers = {ring: dot for dot in dots for ring in _rings([dot])}
    held = [op for op in body.own(RingRelease) if op.ring in last_readers]
    # A slot that threads read too is free only where its release stands.
    freed = {op: dots[-1] if op.read_by_threads else last_readers[op.ring] for op in held}
    releases = [op for op in held if freed[op] is dots[-1]]
    body.ops = [op for op in body.ops if op not in held]

    def release_if(build: Builder, condition: Value) -> None:
        build.op(If(), [condition], (), [Region(ops=[op.clone({}) for op in releases]), Region()])

    for earlier, dot in zip([None, *dots], dots, strict=False):
        within = Builder(location=dot.location)
        within.op(DotWait(pending=1))
        if earlier is None:
            release_if(within, within.apply("ne", loop.index, loop.start))
        else:
            within.region.ops += [op for op in held if freed[op] is earlier]
        position = body.ops.index(dot) + 1 if len(dots) > 1 else len(body.ops)
        body.ops[position:position] = within.region.ops

    after = Builder(location=dots[-1].location)
    sums = [it.result for it in loop.carried if it.last.op in dots]
    wait = after.op(DotWait(pending=0, reads=_memories(dots)), sums, [value.type for value in sums])
    release_if(after, after.apply("lt", loop.start, loop.stop))
    outer.substitute(dict(zip(sums, wait.results, strict=True)))
    outer.replace(loop, [loop, *after.region.ops])
