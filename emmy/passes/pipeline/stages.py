"""Software pipelining: lets a loop's arithmetic run while its asynchronous products are in flight.

A step is cut in two stages by its dependences. The late stage has whatever follows from the step's last product, and
the recurrences that this feeds. Nothing in the early stage waits for those, so they can run one step behind:

    early(0)    [ early(i), with late(i - 1) behind its first product ]...    late(n - 1)

If the early stage has arithmetic and another product, the last product is late too, and runs under that arithmetic.
Otherwise the arithmetic on its result runs under the next one. Every sum keeps its order, and so every bit.
`expansion.py` writes the new loop, and `sync/waits.py` then waits for each product only where it is needed.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import (
    ArrayOp,
    Broadcast,
    Dot,
    Elementwise,
    Fill,
    FoldRegisters,
    For,
    If,
    Load,
    Loop,
    Patch,
    Rearrange,
    Reduce,
    RingRelease,
    RingWait,
    ToShared,
    Transpose,
    reuses_a_ring,
    shared_source,
)
from emmy.ir.program import Program
from emmy.ir.types import Memory
from emmy.passes.layout.registers import compute_registers

_SPARE_REGISTERS = 36  # for addresses, counters and the arithmetic's own values


class Refusal(Exception):
    """Why a loop is left as it is."""


@dataclass
class Stages:
    loop: For
    early: list[Op]
    late: list[Op]
    owned: list[int]  # the numbers of the carried values that the late stage makes

    @property
    def handed_on(self) -> list[Value]:
        """What the late stage needs from its own step's early one."""
        body = self.loop.body
        made = {value for op in self.early for value in op.results}.union(body.arguments)
        made -= {body.arguments[1 + number] for number in self.owned}
        needed = [value for op in self.late for value in op.inputs()] + [body.results[number] for number in self.owned]
        return [value for value in dict.fromkeys(needed) if value in made]


def has_arithmetic(ops: Iterable[Op]) -> bool:
    computing = (op for op in ops if isinstance(op, Elementwise | Reduce | FoldRegisters | If))
    return any(value.is_register_tile for op in computing for value in (*op.operands, *op.results))


def choose_stages(program: Program, loop: For) -> Stages:
    body, dots = loop.body, loop.body.own(Dot)
    if not all(dot in dots and dot.instruction.is_asynchronous for dot in body.find(Dot)):
        raise Refusal("one of its products is synchronous, or stands in a branch or an inner loop")
    if not program.schedule.producer or not all(wait.ring.instruction.has_mbarrier for wait in body.own(RingWait)):
        raise Refusal("a producer warp does not issue all of its loads")
    if reuses_a_ring(body):
        raise Refusal("several of its loads share one ring of shared memory")
    late, owned = _dependants(loop, dots[-1].result)
    if any(op.has_effects or op.holds(ArrayOp, Loop) for op in late):
        raise Refusal("a store, a load or a loop in the same step needs the last product's result")
    others = [op for op in body.ops if op not in late and op is not dots[-1]]
    if dots[-1] in late and not has_arithmetic(others):
        raise Refusal("each step's products and arithmetic need one another's results")
    if has_arithmetic(others) and (not has_arithmetic(late) or any(isinstance(op, Dot) for op in others)):
        late.add(dots[-1])
    elif not has_arithmetic(late):
        raise Refusal("its arithmetic needs the products before the last")
    late = _with_own_operands(body, late if dots[-1] in late else _with_side_arithmetic(body, late))
    # The waits go first: each ends a basic block, and so keeps ptxas from mixing the rest into the product before.
    in_order = sorted((op for op in body.ops if op in late), key=lambda op: not isinstance(op, Fill | RingWait))
    stages = Stages(loop, [op for op in body.ops if op not in late], in_order, owned)
    _check_resources(program, stages)
    return stages


def _dependants(loop: Loop, root: Value) -> tuple[set[Op], list[int]]:
    """The operations that follow from a value, in its step or a later one, and the carried values that they make."""
    values, ops = {root}, set()
    while True:
        for op in loop.body.ops:
            if not values.isdisjoint(op.inputs()):
                ops.add(op)
                values.update(op.results)
        owned = {number: it.argument for number, it in enumerate(loop.carried) if it.last in values}
        if values.issuperset(owned.values()):
            return ops, list(owned)
        values.update(owned.values())


def _with_own_operands(body: Region, ops: Collection[Op]) -> set[Op]:
    """Adds the loads and free moves that serve only these. The producer then asks for tiles as they are needed."""
    found = set(ops)
    for op in reversed(body.ops):
        fetches = isinstance(op, RingWait | ToShared) or (isinstance(op, Transpose) and _is_shared(op.result))
        if not (fetches or (isinstance(op, Broadcast) and not op.exchanges)) or set(op.results) & set(body.results):
            continue
        readers = {other for other in body.ops if set(op.results).intersection(other.inputs())}
        patches = {reader for reader in readers if isinstance(reader, Patch)}
        if readers and readers - patches <= found:
            found.update({op, *patches})
    rings = [op.ring for op in found if isinstance(op, RingWait)]
    return found.union(op for op in body.ops if isinstance(op, Fill | RingRelease) and op.ring in rings)


def _with_side_arithmetic(body: Region, late: set[Op]) -> set[Op]:
    """Adds the arithmetic between loads and these, so that a load has a whole step in which to arrive."""
    found, loaded = set(late), {op.result for op in body.own(Load)}
    movable = []
    for op in body.ops:
        is_free = isinstance(op, Elementwise) or (isinstance(op, Rearrange) and op.renaming is not None)
        if is_free and not loaded.isdisjoint(op.operands):
            loaded.add(op.result)
            movable.append(op)
    for op in reversed(movable):
        if op.result not in body.results and all(it in found for it in body.ops if op.result in it.inputs()):
            found.add(op)
    return found


def _is_shared(value: Value) -> bool:
    return value.type.memory is Memory.SHARED


def _check_resources(program: Program, stages: Stages) -> None:
    body, handed_on = stages.loop.body, stages.handed_on
    if any(map(_is_shared, handed_on)):
        raise Refusal("the last product shares an operand with other work")
    # The late stage starts behind the first product, where the operands of later ones are still needed.
    later = [op for op in stages.early if isinstance(op, Dot)][1:]
    sources = [shared_source(value) for dot in later for value in dot.factors]
    in_use = [source.buffer for source in sources if isinstance(source, ToShared)]
    if any(op.buffer.overlaps(buffer) for op in stages.late if isinstance(op, ToShared) for buffer in in_use):
        raise Refusal("the last product's operand takes the place of another in shared memory")
    sums = [dot.result for dot in body.own(Dot)]
    apart = [body.results[number] for number in stages.owned if body.results[number] not in sums]
    operands = [op.x for op in stages.early if isinstance(op, Dot) and op.x not in handed_on]  # held while in flight
    tiles = [value for value in (*handed_on, *sums, *apart, *dict.fromkeys(operands)) if value.is_register_tile]
    needed = _SPARE_REGISTERS + sum(value.type.layout.registers * value.dtype.bits // 32 for value in tiles)
    if needed > (available := compute_registers(program)):
        raise Refusal(
            f"two steps at once would need {needed} registers in each thread, of {available}. Use a smaller tile"
        )
