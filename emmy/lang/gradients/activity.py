"""Which values lie between the inputs and the cotangents, and how a loop's variables hand a gradient on."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from emmy.errors import EmmyError
from emmy.ir.core import Op, Value
from emmy.ir.ops import (
    Atomic,
    AtomicAdd,
    Bincount,
    Broadcast,
    Carried,
    ControlFlow,
    Dot,
    Elementwise,
    For,
    Load,
    Take,
    While,
    Write,
)
from emmy.ir.program import Program
from emmy.ir.types import f32


def active_values(program: Program, inputs: Collection[Value], outputs: Collection[Value]) -> set[Value]:
    """Those that an input varies and that vary an output. A float's bits count, or their gradient would vanish."""
    later: dict[Value, list[Value]] = defaultdict(list)
    earlier: dict[Value, list[Value]] = defaultdict(list)
    for op in program.body.walk():
        for source, target in _flows(op):
            later[source].append(target)
            earlier[target].append(source)
    loaded = [op.result for op in program.ops(Load) if op.array in inputs]
    stored = [op.value for op in program.ops(Write) if op.array in outputs]
    return _reached(loaded, later) & _reached(stored, earlier)


def _flows(op: Op) -> Iterator[tuple[Value, Value]]:
    if isinstance(op, ControlFlow):
        yield from op.flows()
    elif isinstance(op, Elementwise):
        is_rounded = op.kind == "cast" and op.result.dtype.is_float != op.operands[0].dtype.is_float
        if not (op.function.is_comparison or op.function.is_flat or is_rounded):
            yield from ((value, op.result) for value in op.operands[op.kind == "select" :])
    elif isinstance(op, Load | Take | Bincount):
        yield op.value if isinstance(op, Load) else op.source if isinstance(op, Take) else op.weights, op.result
    elif len(op.results) == 1 and not isinstance(op, Write):
        yield from ((value, op.result) for value in op.operands)


def _reached(starts: list[Value], edges: Mapping[Value, list[Value]]) -> set[Value]:
    seen, pending = set(starts), list(starts)
    while pending:
        for value in edges.get(pending.pop(), ()):
            if value not in seen:
                seen.add(value)
                pending.append(value)
    return seen


def is_active(op: Op, active: set[Value]) -> bool:
    return any(not active.isdisjoint((*inner.operands, *inner.results)) for inner in op.walk())


def refuse_what_cannot_be_undone(program: Program, active: set[Value], outputs: Collection[Value]) -> None:
    written, users = program.written_groups(), program.users()
    for op in program.body.walk():
        if isinstance(op, Load) and op.alias_group in written:
            raise EmmyError(
                f"`{op.array.name}` is read here and its memory is overwritten in place, so a backward pass cannot "
                "find what was read. Store the result in an array of its own, and keep running values in variables",
                op.location,
            )
        if isinstance(op, Atomic) and users[op.result]:
            raise EmmyError(
                f"the old values of this atomic on `{op.array.name}` depend on the order of the grid, so a backward "
                "pass cannot find them again. Work them out in an earlier kernel, and pass them in",
                op.location,
            )
        if isinstance(op, Atomic) and not isinstance(op, AtomicAdd) and op.array in outputs:
            raise EmmyError(
                f"emmy.{op.kind} has no gradient. Store each step's candidate, and reduce those in a second kernel",
                op.location,
            )
        if isinstance(op, While) and is_active(op, active):
            raise EmmyError(
                "emmy.while_ has no bound, so there is no room for what its steps must keep for the gradient. Write "
                "`for _ in emmy.range(most):`, with the body under `with emmy.when(condition):`",
                op.location,
            )


def gains_of(loop: For, carried: Carried, users: Mapping[Value, list[Op]], active: set[Value]) -> list[Value] | None:
    """The constants, unbroadcast, that a step multiplies a variable by. None if it does more than that and add."""
    value, gains = carried.argument, []
    while value is not carried.last and len(users[value]) == 1 and (op := users[value][0]) in loop.body.ops:
        position = op.operands.index(value) if value in op.operands else None
        if op.kind in ("mul", "fma") and position in (0, 1) and (gain := op.operands[1 - position]) not in active:
            gains.append(spread.source if (spread := gain.made_by(Broadcast)) else gain)
        elif not (op.kind == "add" or (op.kind, position) in (("sub", 0), ("fma", 2), (Dot.kind, 2))):
            return None
        if (value := op.result).type != carried.argument.type:
            return None
    return gains if value is carried.last and len(users[value]) == 1 and value.dtype is f32 else None
