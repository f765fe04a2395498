"""Integer powers. A negative exponent has no integer result, so one that the kernel itself may make is refused."""

from emmy.ir.core import Value
from emmy.ir.kinds import MOVEMENT
from emmy.ir.scalar import ELEMENTWISE
from emmy.ir.types import bool_
from emmy.lang.tracer import current, error

NO_NEGATIVE_POWERS = "an integer has no negative powers: make the base a float, as in `2.0 ** n` or with .to(emmy.f32)"


def refuse_negative_exponent(exponent: Value) -> None:
    """At launch where the host knows it, and otherwise now. One that is loaded and used as it is cannot be tested."""
    tracer = current()
    if tracer.bounds[exponent].low >= 0:
        return
    is_unconditional = all(scope.kind != "branch" for scope in tracer.open_scopes())
    if is_unconditional and tracer.check_at_launch(tracer.apply("le", 0, exponent), NO_NEGATIVE_POWERS):
        return
    if _is_lowered(exponent):
        raise error(f"this exponent may be negative, and {NO_NEGATIVE_POWERS}. If it never is, use emmy.maximum(n, 0)")


def _is_lowered(exponent: Value) -> bool:
    """Whether a negation, a subtraction or a negative constant goes into it."""
    seen, pending = {exponent}, [exponent]
    while pending:
        value = pending.pop()
        op = value.op
        if (
            op is None
            or value.dtype is bool_
            or op.kind == "abs"
            or (value.dtype.is_integer and current().bounds[value].low >= 0)
        ):
            continue
        if op.kind in ("neg", "sub", "not") or (value.constant or 0) < 0:
            return True
        if op.kind in ELEMENTWISE | MOVEMENT:
            pending += [operand for operand in op.operands if operand not in seen]
            seen.update(op.operands)
    return False
