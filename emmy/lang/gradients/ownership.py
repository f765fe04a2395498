"""Which steps of the grid and of the loops can reach the same element of an array."""

from collections.abc import Iterator
from typing import NamedTuple

from emmy.ir.access import Index
from emmy.ir.core import Op, Region, Value
from emmy.ir.facts import linear_terms, minimum_terms
from emmy.ir.ops import ArrayOp, For, Grid, If, Load, Loop
from emmy.ir.types import TileType, i64

DATA = Value(TileType(i64), "data")  # among a value's sources: memory, or a loop's variable


class _Digit(NamedTuple):
    stride: int
    axis: Value
    steps: int | None  # where their number is a constant


class Ownership:
    """An *axis* is the index of a loop, or one of the grid's. An access *owns* it if no two of its steps meet."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.steps = dict(zip(grid.starts, grid.steps, strict=True))
        self.loops = {loop.index: loop for loop in grid.body.find(For)}
        self.paths: dict[Op, tuple[Op, ...]] = {}  # the loops and branches around it, from the outermost
        self._sources = {axis: frozenset({axis}) for axis in grid.starts}
        self._visit(grid.body, ())

    def sources(self, *values: Value | None) -> frozenset[Value]:
        """The axes that they follow from, and `DATA`."""
        return frozenset().union(*(self._sources.get(value, self._from_outside(value)) for value in values if value))

    def _from_outside(self, value: Value) -> frozenset[Value]:
        if value not in self._sources:
            op = value.op
            self._sources[value] = (
                frozenset({DATA}) if op and op.holds(Load) else self.sources(*op.inputs()) if op else frozenset()
            )
        return self._sources[value]

    def _visit(self, region: Region, path: tuple[Op, ...]) -> None:
        for op in region.ops:
            self.paths[op], read = path, self.sources(*op.inputs())
            if isinstance(op, Loop):
                self._sources.update(dict.fromkeys(op.body.arguments, read | {op.index, DATA}))
            if isinstance(op, For):
                self._sources[op.index] = self.sources(op.start) | {op.index}
            for inner in op.regions:
                self._visit(inner, (*path, op))
            self._sources.update(dict.fromkeys(op.results, read | {DATA} if op.holds(Load, Loop) else read))

    def placed_by(self, op: ArrayOp) -> frozenset[Value]:
        return self.sources(*(index.start for index in op.access.indices))

    def repeated_along(self, op: ArrayOp) -> list[Value]:
        """The grid's axes along which every step makes the very same access."""
        controls = [
            value
            for outer in self.paths[op]
            for value in (outer.operands if isinstance(outer, If) else outer.operands[:2])
        ]
        sources = self.sources(*op.operands[2:], *controls)
        return [axis for axis in self.grid.starts if axis not in sources]

    def owned(self, op: ArrayOp) -> set[Value]:
        found: set[Value] = set()
        for index in op.access.indices:
            reach, digits = _size(op, index), list(self._digits(index.start))
            if index.is_gather or None in digits:
                continue
            clear: list[Value] = []  # the axes whose steps are further apart than all the lesser ones reach
            for digit in sorted(filter(None, digits), key=lambda digit: digit.stride):
                clear = [*clear, digit.axis] if 0 < reach <= digit.stride else []
                reach = reach + digit.stride * (digit.steps - 1) if reach and digit.steps else 0
            found.update(clear)
        return found

    def _digits(self, start: Value, factor: int = 1) -> Iterator[_Digit | None]:
        """A start as a sum of axes, apart from what is the same for the whole launch. None for any other term."""
        for term, weight in linear_terms((start, factor))[0].items():
            if not self.sources(term):
                continue
            divided = term.made_by("floordiv")
            axis, divisor = (divided.operands[0], divided.operands[1].constant) if divided else (term, 1)
            loop = self.loops.get(axis)
            step = loop.step.constant if loop else self.steps.get(axis)
            if not step or not divisor or step % divisor:
                yield None
                continue
            steps = _constant_steps(loop) if loop else None
            yield _Digit(abs(weight * step // divisor), axis, steps)
            if loop and self.sources(loop.start):
                yield from self._digits(loop.start, weight) if divisor == 1 else [None]


def _size(op: ArrayOp, index: Index) -> int:
    return 1 if index.tile_axis is None else op.shape[index.tile_axis]


def _constant_steps(loop: For) -> int | None:
    """The most that it takes."""
    lengths = (linear_terms((term, 1), (loop.start, -1)) for term in minimum_terms(loop.stop))
    known = [length for terms, length in lengths if not terms]
    return max(1, -(-min(known) // loop.step.constant)) if known else None


def are_disjoint(first: ArrayOp, second: ArrayOp) -> bool:
    """Whether constant positions keep them apart along some axis."""
    for x, y in zip(first.access.indices, second.access.indices, strict=True):
        a, b = x.start.constant, y.start.constant
        if a is not None and b is not None and (a + _size(first, x) <= b or b + _size(second, y) <= a):
            return True
    return False


def rises_with(value: Value, axis: Value, ownership: Ownership) -> bool:
    """Whether it never falls from one step of `axis` to the next."""
    if value is axis or axis not in ownership.sources(value):
        return True
    op = value.made_by("add", "min", "max", "sub", "mul", "floordiv") if value.dtype is i64 else None
    if op is None:
        return False
    x, y = op.operands
    if op.kind in ("mul", "floordiv"):
        return (y.constant or 0) > 0 and rises_with(x, axis, ownership)
    return rises_with(x, axis, ownership) and (
        axis not in ownership.sources(y) if op.kind == "sub" else rises_with(y, axis, ownership)
    )
