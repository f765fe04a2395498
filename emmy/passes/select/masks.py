"""Skips a mask of positions in the steps where it hides nothing.

`where(keys <= rows, x, fill)` costs two instructions for each element, though in most steps of a loop it holds
everywhere. The least and greatest position are scalars, so one comparison of those can tell.
"""

from functools import cache

from emmy.errors import Location
from emmy.ir.core import Region, Value
from emmy.ir.facts import Facts
from emmy.ir.fold import FoldingBuilder
from emmy.ir.ops import Dot, If, Iota, Loop, Rearrange
from emmy.ir.program import Program
from emmy.ir.types import i64
from emmy.passes.context import Context

_SMALLEST_SKIPPED = 2048  # elements; a smaller mask costs less than a branch
_DEEPEST = 12  # operations between a mask and its positions


def skip_masks(program: Program, context: Context) -> None:
    facts = Facts(program)
    for loop in program.ops(Loop):
        body = loop.body
        if not body.own(Dot):  # elsewhere memory sets the pace, not arithmetic
            continue
        for select in [op for op in body.ops if op.kind == "select" and op.result.type.size >= _SMALLEST_SKIPPED]:
            build = _Bounds(facts, select.location)
            mask, kept, _ = select.operands
            if not (mask.shape and kept.shape) or (everywhere := build.holds_everywhere(mask, _DEEPEST)) is None:
                continue
            if everywhere.constant is False:
                continue
            masked = select.clone({})
            branches = [Region(results=[kept]), Region(ops=[masked], results=masked.results)]
            build.op(If(), [everywhere], (), branches).take_results(select)
            body.replace(select, build.region.ops)
            context.note(select.location, "the mask is skipped in steps where it holds everywhere")


class _Bounds(FoldingBuilder):
    def __init__(self, facts: Facts, location: Location | None) -> None:
        super().__init__(location=location)
        self.facts = facts
        # Operands may be shared, and would double the work at each level.
        self.holds_everywhere, self.range = cache(self._holds_everywhere), cache(self._range)

    def _holds_everywhere(self, mask: Value, depth: int) -> Value | None:
        """A scalar that is true only if the whole mask is."""
        if not mask.shape:
            return mask
        op = mask.op
        if op is None or depth == 0:
            return None
        if isinstance(op, Rearrange):
            return self.holds_everywhere(op.operands[0], depth - 1)
        if op.kind == "and":
            x, y = (self.holds_everywhere(operand, depth - 1) for operand in op.operands)
            return x and y and self.apply("and", x, y)
        if op.kind in ("lt", "le") and op.operands[0].dtype is i64:
            left, right = (self.range(operand, depth - 1) for operand in op.operands)
            return left and right and self.apply(op.kind, left[1], right[0])
        return None

    def _range(self, value: Value, depth: int) -> tuple[Value, Value] | None:
        """The least and the greatest element, or bounds beyond them."""
        if not value.shape:
            return value, value
        op = value.op
        if op is None or depth == 0 or self.facts[value][:2] == i64.limits:  # which may have wrapped
            return None
        if isinstance(op, Iota):
            return self.const(0, i64), self.const(value.shape[0] - 1, i64)
        if isinstance(op, Rearrange):
            return self.range(op.operands[0], depth - 1)
        if op.kind not in ("add", "sub"):
            return None
        x, y = (self.range(operand, depth - 1) for operand in op.operands)
        if x is None or y is None:
            return None
        low, high = y if op.kind == "add" else y[::-1]
        return self.apply(op.kind, x[0], low), self.apply(op.kind, x[1], high)
