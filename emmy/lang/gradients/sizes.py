"""What one call's lengths make of a plan: how long its loops can be, and whether its stores fill an array."""

import math
from collections.abc import Sequence
from typing import Any

from emmy.errors import EmmyError
from emmy.ir.core import Op, Value
from emmy.ir.facts import Fact, Facts, linear_terms, minimum_terms
from emmy.ir.formula import evaluate_formula, formula_of
from emmy.ir.ops import Dim, For, Load
from emmy.lang.gradients.memory import Need
from emmy.lang.gradients.plan import Plan

_MOST_STEPS = 1 << 24  # any more is the range of a loaded integer, and no length


class Sizes(Facts):
    """`given` has a shape for each array, and a number for each scalar."""

    def __init__(self, plan: Plan, given: Sequence[Any]) -> None:
        self.plan, self.given = plan, dict(zip(plan.program.parameters, given, strict=True))
        self.loops, self.known = {}, {it: _exactly(n) for it, n in self.given.items() if type(n) is int}
        self._visit(plan.program.body)

    def _derive(self, op: Op) -> Fact | None:
        return _exactly(self.given[op.array][op.axis]) if isinstance(op, Dim) else super()._derive(op)

    def _record(self, value: Value, fact: Fact) -> None:
        if step := self.plan.ownership.steps.get(value):
            fact = Fact(0, max(self.steps_along(value) - 1, 0) * step, step)
        super()._record(value, fact)

    def steps_along(self, axis: Value) -> int:
        grid = self.plan.grid
        return max(0, -(-self._extent(axis) // grid.steps[grid.starts.index(axis)]))

    def _extent(self, axis: Value) -> int:
        program, grid = self.plan.program, self.plan.grid
        formula = formula_of(program, grid.extents[grid.starts.index(axis)])
        assert formula is not None
        return int(evaluate_formula(formula, list(self.given.values())))

    def shape_of(self, tape: Need) -> tuple[int, ...]:
        axes = self.plan.grid.starts
        if tape.sides:
            return *(self.steps_along(it) for it in axes if it not in tape.sides), *map(self._extent, tape.sides)
        return math.prod(map(self.steps_along, axes)), self.most_steps(tape.loop) if tape.loop else 1, *tape.shape

    def most_steps(self, loop: For) -> int:
        lengths = [self[loop.stop].high - self[loop.start].low]
        for term in minimum_terms(loop.stop):
            terms, constant = linear_terms((term, 1), (loop.start, -1))
            lengths.append(constant + sum(n * self[it][n > 0] for it, n in terms.items()))
        if (steps := max(0, -(-min(lengths) // loop.step.constant))) > _MOST_STEPS:
            raise EmmyError(
                "the gradient must keep values for each step of this loop, and only the data bound its length. Hold "
                "its ends within a length that the host knows, as in emmy.minimum(stop, x.shape[0]) and "
                "emmy.maximum(start, 0)",
                loop.location,
            )
        return steps

    def is_filled(self, array: Value) -> bool:
        """For an array whose gradient is stored directly: whether every element is."""
        return sum(map(self._surely_read, self.plan.loads_of(array))) == math.prod(self.given[array])

    def _surely_read(self, load: Load) -> int:
        ownership, loops = self.plan.ownership, self.plan.loops_around(load)
        if load.mask.constant is not True or len(ownership.paths[load]) > len(loops):
            return 0
        counts, used = [], set()
        for index, length in zip(load.access.indices, self.given[load.array], strict=True):
            axis, size = index.start, 1 if index.tile_axis is None else load.shape[index.tile_axis]
            loop = ownership.loops.get(axis)
            if axis.constant is not None:
                first, end = axis.constant, axis.constant + size
            elif axis not in used and ownership.steps.get(axis) == size:
                first, end = 0, self._extent(axis)
            elif axis not in used and loop and (loop.start.constant, loop.step.constant) == (0, size):
                first, end = 0, self[loop.stop].low
            else:
                return 0
            used.add(axis)
            counts.append(max(0, min(end, length, self[index.limit].low if index.limit else length) - max(first, 0)))
        return math.prod(counts)


def _exactly(number: int) -> Fact:
    return Fact(number, number, abs(number))
