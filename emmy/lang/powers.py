"""Integer powers. A negative exponent has no integer result, so one that is plain to see is refused."""

from emmy.ir.core import Value
from emmy.lang.tracer import current, error

NO_NEGATIVE_POWERS = "an integer has no negative powers: make the base a float, as in `2.0 ** n` or with .to(emmy.f32)"


def refuse_negative_exponent(exponent: Value) -> None:
    """At launch where the host knows it, and otherwise now. One such as `n - 1 - i` may well never be negative."""
    tracer = current()
    low, high, _ = tracer.bounds[exponent]
    if low >= 0:
        return
    is_unconditional = all(scope.kind != "branch" for scope in tracer.open_scopes())
    if is_unconditional and tracer.check_at_launch(tracer.apply("le", 0, exponent), NO_NEGATIVE_POWERS):
        return
    if exponent.made_by("neg") or (is_unconditional and high <= 0):
        raise error(f"this exponent may be negative, and {NO_NEGATIVE_POWERS}. If it never is, use emmy.maximum(n, 0)")
