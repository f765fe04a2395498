"""What can be proved of each integer: its range, and a number that divides it."""

import math
from typing import NamedTuple

from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import Const, Dim, Elementwise, For, Iota, Move, OverTiles, Parts, PerRow, While
from emmy.ir.program import Program
from emmy.ir.types import MAX_TILES, SHORT_AXIS, DType, TileType, i64


class Fact(NamedTuple):
    """Of every element. `multiple` is 0 only for the number 0, which everything divides."""

    low: int
    high: int
    multiple: int = 1

    def fits(self, dtype: DType) -> bool:
        return dtype.limits[0] <= self.low and self.high <= dtype.limits[1]


def _either(*facts: Fact) -> Fact:
    lows, highs, multiples = zip(*facts, strict=True)
    return Fact(min(lows), max(highs), math.gcd(*multiples))


def _hull(numbers: list[int], multiple: int = 1) -> Fact:
    return Fact(min(numbers), max(numbers), multiple)


class Facts:
    """`facts[value]`, for any integer value. One made after the analysis is known only by its type."""

    def __init__(self, program: Program) -> None:
        self.known: dict[Value, Fact] = {}
        self.loops: dict[Value, For] = {}  # by their index
        self._visit(program.body)

    def __getitem__(self, value: Value) -> Fact:
        return self.known.get(value) or Fact(*value.dtype.limits)

    def divides(self, divisor: int, value: Value) -> bool:
        return self[value].multiple % divisor == 0

    def is_whole_span(self, start: Value, size: int, limit: Value) -> bool:
        """Whether start + size <= limit always holds."""
        terms, constant = linear_terms((limit, 1), (start, -1))
        if not terms and constant >= size:
            return True
        if self[start].high + size <= self[limit].low:
            return True
        loop = self.loops.get(start)
        if loop is None or limit not in minimum_terms(loop.stop):
            return False
        # The index is below `limit`, and a whole number of spans away from it.
        terms, constant = linear_terms((limit, 1), (loop.start, -1))
        distance = math.gcd(constant, *(factor * self[value].multiple for value, factor in terms.items()))
        return distance % size == 0 and self.divides(size, loop.step)

    def _visit(self, region: Region) -> None:
        for op in region.ops:
            if isinstance(op, For):
                self._visit_loop(op)
            elif isinstance(op, While):
                self._record(op.index, Fact(0, 1 << 62))
                self._visit(op.body)
            elif isinstance(op, OverTiles):
                for start, extent, step in zip(op.starts, op.extents, op.steps, strict=True):
                    # A cluster may hang over the grid's edge by a few tiles.
                    self._record(start, Fact(0, min(max(self[extent].high, 0), MAX_TILES * step) + 8 * step, step))
                self._visit(op.regions[0])
            elif op.regions:
                if isinstance(op, Parts | PerRow):
                    self._record(
                        op.regions[0].arguments[0], Fact(0, (op.count if isinstance(op, Parts) else op.rows) - 1)
                    )
                    for argument, operand in zip(op.regions[0].arguments[1:], op.operands, strict=True):
                        self.known.update({argument: self[operand]} if _is_integer(operand) else {})
                for inner in op.regions:
                    self._visit(inner)
                for number, result in enumerate(op.results):
                    if _is_integer(result):
                        self._record(result, _either(*(self[inner.results[number]] for inner in op.regions)))
            elif len(op.results) == 1 and _is_integer(op.result) and (fact := self._derive(op)):
                self._record(op.result, fact)

    def _visit_loop(self, loop: For) -> None:
        body = loop.body
        start, stop, step = (self[value] for value in loop.controls)
        self.loops[body.arguments[0]] = loop
        index = Fact(start.low, max(start.low, stop.high - 1), math.gcd(start.multiple, step.multiple))
        self._record(body.arguments[0], index)
        # Assume that each counter keeps its first value's divisor, and give up divisors until that is so.
        counters = {n: self[value].multiple for n, value in enumerate(loop.initial) if _is_integer(value)}
        if any(result in self.known for result in loop.results):  # afresh, each level would double the work
            counters = {n: math.gcd(multiple, self[loop.results[n]].multiple) for n, multiple in counters.items()}
        while True:
            for n, multiple in counters.items():
                for value in (body.arguments[1 + n], loop.results[n]):
                    self.known[value] = Fact(*value.dtype.limits, multiple)
            self._visit(body)
            kept = {n: math.gcd(multiple, self[body.results[n]].multiple) for n, multiple in counters.items()}
            if kept == counters:
                return
            counters = kept

    def _record(self, value: Value, fact: Fact) -> None:
        if not fact.fits(value.dtype):
            # Wrapping keeps only powers of two as divisors.
            fact = Fact(*value.dtype.limits, math.gcd(fact.multiple, 1 << value.dtype.bits))
        self.known[value] = fact

    def _derive(self, op: Op) -> Fact | None:
        kind = op.kind
        if isinstance(op, Const):
            return Fact(op.constant, op.constant, abs(op.constant))
        if isinstance(op, Dim):
            return Fact(0, 1 << 62 if op.array.type.long_axes else SHORT_AXIS)
        if isinstance(op, Iota):
            return Fact(0, op.result.shape[0] - 1)
        if kind == "cast" and op.operands[0].dtype.is_float:
            return None
        if kind == "cast" or isinstance(op, Move):
            return _either(*(self[value] for value in op.operands))
        if kind == "select":
            return _either(*(self[value] for value in op.operands[1:]))
        if kind == "neg":
            x = self[op.operands[0]]
            return Fact(-x.high, -x.low, x.multiple)
        if isinstance(op, Elementwise) and len(op.operands) == 2 and all(map(_is_integer, op.operands)):
            return _binary(kind, self[op.operands[0]], self[op.operands[1]])
        return None


def _binary(kind: str, x: Fact, y: Fact) -> Fact | None:
    common = math.gcd(x.multiple, y.multiple)
    if kind in ("shl", "shr") and y.low == y.high and 0 <= y.low < 64:
        kind, y = "mul" if kind == "shl" else "floordiv", Fact(1 << y.low, 1 << y.low, 1 << y.low)
    if kind == "add":
        return Fact(x.low + y.low, x.high + y.high, common)
    if kind == "sub":
        return Fact(x.low - y.high, x.high - y.low, common)
    if kind == "mul":
        return _hull([a * b for a in x[:2] for b in y[:2]], x.multiple * y.multiple)
    if kind == "min":
        return Fact(min(x.low, y.low), min(x.high, y.high), common)
    if kind == "max":
        return Fact(max(x.low, y.low), max(x.high, y.high), common)
    if kind in ("floordiv", "udiv") and y.low >= 0:
        exact = y.low == y.high != 0 and x.multiple % y.low == 0
        corners = [a // max(b, 1) for a in x[:2] for b in y[:2]] + [0] * (y.low == 0)
        return _hull(corners, x.multiple // y.low if exact else 1)
    if kind in ("mod", "urem") and y.low >= 0:
        return Fact(0, max(y.high - 1, 0), common)
    if kind == "and" and (x.low >= 0 or y.low >= 0):
        return Fact(0, min(fact.high for fact in (x, y) if fact.low >= 0))
    return None


def _is_integer(value: Value) -> bool:
    return isinstance(value.type, TileType) and value.dtype.is_integer


def minimum_terms(value: Value) -> list[Value]:
    """The values that this one is the least of."""
    return _terms("min", value)


def conjuncts(condition: Value) -> list[Value]:
    """The conditions that this one is the `and` of."""
    return _terms("and", condition)


def _terms(kind: str, root: Value) -> list[Value]:
    seen: dict[Value, None] = {}  # or an operand that is shared would double the work at each level
    pending = [root]
    while pending:
        if (value := pending.pop()) not in seen:
            seen[value] = None
            pending += reversed(op.operands) if (op := value.made_by(kind)) else ()
    return [value for value in seen if not value.made_by(kind)]


def linear_terms(*weighted: tuple[Value, int]) -> tuple[dict[Value, int], int]:
    """A weighted sum of i64 values, multiplied out: each opaque value's factor, and a constant."""
    terms: dict[Value, int] = {}
    constant, pending, steps_left = 0, list(weighted), 64
    while pending:
        value, factor = pending.pop()
        op = value.made_by("add", "sub", "mul") if value.dtype is i64 and steps_left > 0 else None
        steps_left -= 1
        if value.constant is not None:
            constant += factor * value.constant
        elif op is not None and op.kind != "mul":
            pending += [(op.operands[0], factor), (op.operands[1], factor if op.kind == "add" else -factor)]
        elif op is not None and op.operands[1].constant is not None:
            pending.append((op.operands[0], factor * op.operands[1].constant))
        else:
            terms[value] = terms.get(value, 0) + factor
    return {value: factor for value, factor in terms.items() if factor}, constant
