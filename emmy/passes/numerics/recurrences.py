"""What a loop does with each value that it carries, where that lets its steps be taken in separate runs."""

import math
from typing import NamedTuple

from emmy.ir.core import Op, Value
from emmy.ir.dead_code import slice_of
from emmy.ir.ops import Carried, Dot, For, Rearrange, Reduce
from emmy.ir.types import f32

Users = dict[Value, list[Op]]


class Recurrence(NamedTuple):
    """Each step combines the value with something that does not depend on it."""

    combine: str
    is_read: bool = False  # a running maximum or minimum that the others depend on
    decay: Value | None = None  # the step first multiplies it by this, which is at most 1
    terms: tuple[Op | None, ...] = ()  # what makes each thing that it is combined with


def recurrences(loop: For, users: Users) -> list[Recurrence] | None:
    found = [_fold(it, users) or _running(loop, it) or _decaying(loop, it, users) for it in loop.carried]
    return None if None in found else list(filter(None, found))


def has_free_order(recurrence: Recurrence, result: Value, users: Users) -> bool:
    """Whether the language leaves its order open: it is exact, or is part of a reduction's sum."""
    if recurrence.combine != "add" or not result.dtype.is_float:
        return True
    return any(all(isinstance(op, Reduce) for op in ops) for ops in (recurrence.terms, users[result]))


def _bare(value: Value) -> Value:
    while op := value.made_by(Rearrange):
        value = op.source
    return value


def _fold(carried: Carried, users: Users) -> Recurrence | None:
    value, combines, terms = carried.argument, set(), []
    while value is not carried.last and len(users[value]) == 1:
        (op,) = users[value]
        if isinstance(op, For) and value in op.initial:
            inner = op.carried[op.initial.index(value)]
            if (nested := _fold(inner, users)) is None:
                return None
            value, combine, made = inner.result, nested.combine, list(nested.terms)
        elif (isinstance(op, Dot) and value is op.acc) or (op.kind == "fma" and value is op.operands[2]):
            value, combine, made = op.result, "add", [op]
        elif op.kind in ("add", "max", "min") or (op.kind == "sub" and value is op.operands[0]):
            made = [_bare(other).op for other in op.operands if other is not value]
            value, combine = op.result, op.kind.replace("sub", "add")
        else:
            return None
        combines.add(combine)
        terms += made
    is_wide = value.dtype is f32 or not value.dtype.is_float or "add" not in combines
    if value is carried.last and len(users[value]) == len(combines) == 1 and is_wide:
        return Recurrence(combines.pop(), terms=tuple(terms))
    return None


def _running(loop: For, carried: Carried) -> Recurrence | None:
    op = carried.last.made_by("max", "min")
    if op is None or op.operands.count(carried.argument) != 1:
        return None
    others = [value for value in op.operands if value is not carried.argument]
    read = set(others).union(*(source.inputs() for source in slice_of(loop.body, others)))
    return Recurrence(op.kind, is_read=True) if read.isdisjoint(loop.body.arguments[1:]) else None


def _decaying(loop: For, carried: Carried, users: Users) -> Recurrence | None:
    last, scalings = carried.last.made_by("add"), users[carried.argument]
    if last is None or [op.kind for op in scalings] != ["mul"] or carried.last.dtype is not f32:
        return None
    (scaling,) = scalings
    if users[scaling.result] != [last] or len(users[carried.last]) > 1:
        return None
    (decay,) = (value for value in scaling.operands if value is not carried.argument)
    terms = tuple(_bare(value).op for value in last.operands if value is not scaling.result)
    return Recurrence("add", decay=decay, terms=terms) if _is_at_most_one(loop, decay) else None


def _is_at_most_one(loop: For, factor: Value) -> bool:
    """exp(old - new) for a running maximum. A product of larger factors could overflow where the loop does not."""
    op = _bare(factor).made_by("exp", "exp2")
    exponent = op and op.operands[0]
    if exponent and (op := exponent.made_by("mul")) and 0 < (op.operands[1].constant or 0) < math.inf:
        exponent = op.operands[0]
    if not exponent or not (op := exponent.made_by("sub")):
        return False
    old, new = op.operands
    if (guard := new.made_by("select")) and (test := guard.operands[0].made_by("eq")):  # where(new == -inf, 0, new)
        is_guard = test.operands[0] is guard.operands[2] and test.operands[1].constant == -math.inf
        new = guard.operands[2] if is_guard else new
    maximum = new.made_by("max")
    return maximum is not None and old in maximum.operands and (old, new) in [it[1:3] for it in loop.carried]
