"""Where a loop only adds up its steps' reductions, each thread keeps its own sums, and they meet once, after it."""

from dataclasses import replace

from emmy.ir.builder import Builder
from emmy.ir.core import Op, Region, Value
from emmy.ir.layout import Layout
from emmy.ir.ops import Broadcast, Carried, FoldRegisters, Loop, Move, Reduce, fold_identity
from emmy.ir.program import Program
from emmy.passes.context import Context


def defer_reductions(program: Program, context: Context) -> None:
    if not program.ops(Reduce):
        return
    for region in reversed(list(program.body.regions())):
        for loop in region.own(Loop):
            for number in range(len(loop.results)):
                if chain := _chain(loop, loop.carried[number], program.users()):
                    _defer(region, loop, number, chain)
                    context.note(chain[0].location, "the threads' shares of the reduction meet once, after the loop")


def _chain(loop: Loop, carried: Carried, users: dict[Value, list[Op]]) -> list[Op] | None:
    """From a reduction across threads to the step's last operation, where nothing else needs any of them."""
    last = carried.last.made_by("add", "max", "min")
    if last is None or users[carried.argument] != [last] or len(users[carried.last]) > 1:
        return None
    (value,), chain = (it for it in last.operands if it is not carried.argument), [last]
    while value.op in loop.body.ops and len(users[value]) == 1 and (op := value.made_by(Move, Reduce)):
        if len(op.operands) > 1 or (isinstance(op, Reduce) and op.combine != last.kind):
            break
        value, chain = op.operands[0], [op, *chain]
    while chain and not (isinstance(first := chain[0], Reduce) and _threads_along(first) > 1):
        chain = chain[1:]
    return chain or None


def _threads_along(op: Reduce) -> int:
    return int(op.source.type.layout.count("lane", op.axis) * op.source.type.layout.count("warp", op.axis))


def _defer(outer: Region, loop: Loop, number: int, chain: list[Op]) -> None:
    reduce, (initial, argument, _, result) = chain[0], loop.carried[number]
    assert isinstance(reduce, Reduce)
    axis, source, digits, stride = reduce.axis, reduce.source, [], 1
    for digit in source.type.layout.digits:
        if digit.axis != axis:
            digits.append(digit)
        elif digit.unit != "register":
            digits.append(digit._replace(stride=stride))
            stride *= digit.size
    shape = (*source.shape[:axis], stride, *source.shape[axis + 1 :])
    type = replace(source.type, shape=shape, layout=Layout.of(len(shape), digits))

    before, inside, after = (Builder(location=reduce.location) for _ in range(3))
    nothing = before.const(fold_identity(reduce.combine, source.dtype), source.dtype)
    loop.operands[loop.first_initial + number] = before.value(Broadcast(), [nothing], type)
    loop.body.arguments[1 + number], loop.results[number] = shares, _ = Value(type), Value(type, None, loop)
    own = inside.value(FoldRegisters(axis=axis, combine=reduce.combine), [source], type)
    loop.body.results[number] = inside.value(chain[-1].unbound(), [shares, own], type)
    loop.body.replace(reduce, inside.region.ops)
    loop.body.ops = [op for op in loop.body.ops if op not in chain]
    mapping = {source: loop.results[number], argument: initial}
    after.region.ops = [op.clone(mapping) for op in chain]
    after.region.ops[-1].results = [result]
    result.op = after.region.ops[-1]
    outer.replace(loop, [*before.region.ops, loop, *after.region.ops])
