"""A kernel's body as a graph of expressions, and its text. A term gets a name if it is used twice, or is long."""

from __future__ import annotations

import keyword
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import emmy
from emmy import DType
from emmy.graph.ir.index import Variable

ATOM, POWER, UNARY, PRODUCT, SUM, SHIFT, AND, XOR, OR, COMPARISON = range(10)  # from the tightest binding
_LONGEST = 72  # characters
_TAKEN = {"emmy", "math", "torch", "functions", "abs", "min", "max", "slice", "float", "int", "range", *keyword.kwlist}


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._counts = {*_TAKEN, *taken}, Counter[str]()

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def inner(self) -> Names:
        """For a function's own."""
        return Names(self._taken)

    def new(self, hint: str) -> str:
        stem = re.sub(r"\W+", "_", hint, flags=re.ASCII).strip("_") or "x"
        name = stem = f"x{stem}" if stem[0].isdigit() else stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem] + 1}"
        self._taken.add(name)
        return name


@dataclass(eq=False)
class Axis:
    """How a kernel goes through a variable: in the grid, in a loop, or all at once."""

    variable: Variable
    name: str
    kind: str  # "grid", "loop" or "whole"
    size: int | None  # of the tile, which has no such axis where this is None
    rank: int  # tiles have their axes in this order
    constant: str = ""  # the name of the size
    extent: str = ""

    @property
    def length(self) -> str:
        return self.constant or str(self.size)

    def loop(self) -> str:
        if self.size is None:
            return f"for {self.name} in emmy.range({self.extent}):"
        return f"for {self.name} in emmy.tiles({self.extent}, {self.length}):"


@dataclass(eq=False)
class Term:
    """`text` is a format for the operands. `limits` has the loosest binding that each may have without brackets."""

    text: str
    operands: Sequence[Term]
    dtype: DType
    axes: frozenset[Axis]
    binding: int = ATOM
    limits: Sequence[int] = ()
    hint: str = "t"
    is_named: bool = False
    is_literal: bool = False

    @property
    def tile(self) -> list[Axis]:
        return tile_axes(self.axes)


@dataclass(eq=False)
class Fold(Term):
    """Goes through `loops`, and updates a variable by `text` in each step. `start` is a format for its shape."""

    start: str = ""
    loops: Sequence[Axis] = ()
    shape: Sequence[Axis] = ()

    @property
    def tile(self) -> list[Axis]:
        return list(self.shape)


class RunningSum(Term):
    """Of its operand along its last axis, which is a loop's."""


def tile_axes(axes: Iterable[Axis]) -> list[Axis]:
    return sorted((axis for axis in axes if axis.size is not None), key=lambda axis: axis.rank)


def shape_text(axes: Sequence[Axis]) -> str:
    return tuple_text([axis.length for axis in axes])


def tuple_text(items: Sequence[object]) -> str:
    return f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"


def dtype_text(dtype: DType) -> str:
    return f"emmy.{dtype.name}"


@dataclass
class _Scope:
    axis: Axis | None
    lines: list[str] = field(default_factory=list)
    names: dict[Term, str] = field(default_factory=dict)


class Printer:
    """Puts each term in the outermost loop that it can stand in."""

    def __init__(self, names: Names, statements: Sequence[Term]) -> None:
        self._names, self._scopes, self._uses = names, [_Scope(None)], Counter[Term]()
        pending = list(statements)
        while pending:
            for operand in pending.pop().operands:
                self._uses[operand] += 1
                pending += [operand] * (self._uses[operand] == 1)
        for loops, run in _runs(statements):
            self._within(loops, run)
        self.lines = self._scopes[0].lines

    def _within(self, loops: Sequence[Axis], statements: Sequence[Term], target: str = "") -> None:
        self._scopes += [_Scope(axis) for axis in loops]
        for statement in statements:
            text = self._filled(statement, len(self._scopes) - 1, target)
            self._scopes[-1].lines.append(text)
        for axis in reversed(loops):
            body = self._scopes.pop().lines
            self._scopes[-1].lines += [axis.loop(), *indented(body)]

    def _filled(self, term: Term, depth: int, target: str = "") -> str:
        texts = []
        for operand, limit in zip(term.operands, term.limits or [COMPARISON] * len(term.operands), strict=True):
            text, binding = self._text(operand, depth)
            texts.append(text if binding <= limit else f"({text})")
        return term.text.format(*texts, target=target)

    def _text(self, term: Term, user_depth: int) -> tuple[str, int]:
        depth = max((n for n, scope in enumerate(self._scopes) if scope.axis in term.axes), default=0)
        scope = self._scopes[depth]
        if term in scope.names:
            return scope.names[term], ATOM
        if isinstance(term, Fold | RunningSum):
            inner, self._scopes = self._scopes[depth + 1 :], self._scopes[: depth + 1]
            scope.names[term] = self._fold(term) if isinstance(term, Fold) else self._running_sum(term, depth)
            self._scopes += inner
            return scope.names[term], ATOM
        text = self._filled(term, depth)
        is_trivial = term.is_literal or re.fullmatch(r"[\w.]+(\[[:, None]+\])?", text)
        if is_trivial or not (term.is_named or self._uses[term] > 1 or len(text) > _LONGEST or depth < user_depth):
            return text, term.binding
        scope.names[term] = self._names.new(term.hint)
        scope.lines.append(f"{scope.names[term]} = {text}")
        return scope.names[term], ATOM

    def _fold(self, term: Fold) -> str:
        name = self._names.new(term.hint)
        self._scopes[-1].lines.append(f"{name} = {term.start.format(shape_text(term.shape))}")
        self._within(term.loops, [term], name)
        return name

    def _running_sum(self, term: Term, depth: int) -> str:
        carried, sums = self._names.new("carried"), self._names.new("sums")
        shape = tuple_text([*(axis.length for axis in term.tile[:-1]), 1])
        self._scopes[depth - 1].lines.append(f"{carried} = emmy.zeros({shape}, {dtype_text(term.dtype)})")
        values = self._text(term.operands[0], depth)[0]
        self._scopes[depth].lines += [
            f"{sums} = {carried} + emmy.cumsum({values}, -1)",
            f"{carried}[...] = {sums}[..., -1:]",
        ]
        return sums


def _runs(statements: Sequence[Term]) -> Iterator[tuple[list[Axis], list[Term]]]:
    """Statements with the same loops share them."""
    runs: dict[tuple[Axis, ...], list[Term]] = {}
    for statement in statements:
        loops = sorted((axis for axis in statement.axes if axis.kind == "loop"), key=lambda axis: axis.rank)
        runs.setdefault(tuple(loops), []).append(statement)
    return ((list(loops), run) for loops, run in runs.items())


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def literal(value: bool | int | float, dtype: DType) -> Term:
    number = float(value) if dtype.is_float else bool(value) if dtype is emmy.bool else int(value)
    text = re.sub(r"\b(inf|nan)\b", r"math.\1", repr(number))
    kind = emmy.f32 if dtype.is_float else dtype
    return Term(text, (), kind, frozenset(), UNARY if text[0] == "-" else ATOM, is_literal=True)


def typed(term: Term) -> Term:
    """A tile, where it was a Python number."""
    if not term.is_literal:
        return term
    return Term(f"emmy.full((), {{}}, {dtype_text(term.dtype)})", [term], term.dtype, frozenset())


def spread(term: Term, tile: Sequence[Axis]) -> Term:
    """So that it broadcasts against a tile with these axes."""
    own = term.tile
    items = [":" if axis in own else "None" for axis in tile[tile.index(own[0]) :]] if own else []
    if "None" not in items:
        return term
    return Term(f"{{}}[{', '.join(items)}]", [term], term.dtype, term.axes, ATOM, [ATOM], term.hint)


def combined(text: str, operands: Sequence[Term], dtype: DType, binding: int = ATOM, hint: str = "t") -> Term:
    """An element-wise operation: a call, or an operator that binds so tightly."""
    axes = frozenset[Axis]().union(*(operand.axes for operand in operands))
    is_chained = binding in (PRODUCT, SUM, AND, XOR, OR)
    limits = [COMPARISON if binding == ATOM else binding - 1] * len(operands)
    limits[0] += is_chained
    return Term(text, [spread(operand, tile_axes(axes)) for operand in operands], dtype, axes, binding, limits, hint)


def converted(term: Term, dtype: DType) -> Term:
    if term.dtype is dtype:
        return term
    return Term(f"{{}}.to({dtype_text(dtype)})", [typed(term)], dtype, term.axes, ATOM, [ATOM], term.hint)


def filling(term: Term, axes: Iterable[Axis]) -> Term:
    """With these axes too, along which it repeats."""
    tile = tile_axes(every := term.axes | frozenset(axes))
    if len(tile) == len(term.tile):
        return (
            Term("{}", [typed(term)], term.dtype, every, ATOM, [ATOM], term.hint) if every != term.axes else typed(term)
        )
    return Term(f"emmy.broadcast_to({{}}, {shape_text(tile)})", [spread(typed(term), tile)], term.dtype, every)
