"""What the host works out before a launch: the kernel's checks, and whether its grid has any tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from emmy.errors import EmmyError, Location
from emmy.ir.formula import Formula, evaluate_formula
from emmy.ir.launch import count_tiles
from emmy.ir.types import MAX_TILES


class Check(NamedTuple):
    formula: Formula
    message: str
    location: Location | None = None


class Grid(NamedTuple):
    extents: Sequence[Formula] = ()
    steps: Sequence[int] = ()
    location: Location | None = None


class Conditions:
    """An index counts the arguments that are not None. `facts` have a shape for an array, and a number for a scalar."""

    def __init__(self, names: list[str], written: list[int], checks: list[Check], grid: Grid) -> None:
        self.names, self.written, self.checks, self.grid = names, written, checks, grid
        self.formulas = [*(check.formula for check in checks), *grid.extents]

    def check(self, facts: Sequence[Any]) -> bool:
        """Whether the grid has any tiles."""
        for formula, message, location in self.checks:
            if not evaluate_formula(formula, facts):
                given = ", ".join(
                    f"{name}.shape = {fact}" if isinstance(fact, tuple) else f"{name} = {fact}"
                    for name, fact in zip(self.names, facts, strict=True)
                )
                raise EmmyError(f"{message} (here {given})", location)
        tiles = count_tiles(self.grid.extents, self.grid.steps, facts)
        if tiles > MAX_TILES:
            message = f"the grid passes the limit of 2**45 tiles: it has {tiles:,}. Use larger tiles, or a loop."
            raise EmmyError(message, self.grid.location)
        return tiles > 0
