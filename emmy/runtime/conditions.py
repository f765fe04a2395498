"""What the host works out before a launch: the kernel's checks, and whether its grid has any tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from emmy.errors import EmmyError, Location
from emmy.ir.formula import Formula, evaluate_formula


class Check(NamedTuple):
    formula: Formula
    message: str
    location: Location | None = None


class Conditions:
    """An index counts the arguments that are not None. `facts` have a shape for an array, and a number for a scalar."""

    def __init__(self, names: list[str], written: list[int], checks: list[Check], extents: list[Formula]) -> None:
        self.names, self.written, self.checks, self.extents = names, written, checks, extents
        self.formulas = [check.formula for check in checks] + extents

    def check(self, facts: Sequence[Any]) -> None:
        for formula, message, location in self.checks:
            if not evaluate_formula(formula, facts):
                given = ", ".join(
                    f"{name}.shape = {fact}" if isinstance(fact, tuple) else f"{name} = {fact}"
                    for name, fact in zip(self.names, facts, strict=True)
                )
                raise EmmyError(f"{message} (here {given})", location)

    def has_work(self, facts: Sequence[Any]) -> bool:
        return all(evaluate_formula(extent, facts) > 0 for extent in self.extents)
