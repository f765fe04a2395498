"""Turns nodes into a kernel's terms: their values at a position, and the arrays that they load and store."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import emmy
from emmy import DType
from emmy.graph.fusion.schedule import Schedule
from emmy.graph.ir import access
from emmy.graph.ir import index as ix
from emmy.graph.ir.index import Index, Position, Size, Variable, nominal
from emmy.graph.ir.nodes import Concat, Constant, Gather, Iota, Node, Pointwise, Scatter, Write, home
from emmy.graph.writing import operations, terms
from emmy.graph.writing.terms import PRODUCT, SUM, Axis, Names, Term
from emmy.ops.weights import ARRAYS

_ROLES = ("weight", "bias", *ARRAYS)


class Array(NamedTuple):
    """A strided view of a node's buffer, which a kernel takes as an argument."""

    buffer: Node
    shape: ix.Shape
    strides: ix.Shape
    offset: Size


@dataclass
class Parameters:
    names: Names
    arrays: dict[Array, str] = field(default_factory=dict)
    scalars: dict[str, str] = field(default_factory=dict)  # by their text on the host
    sliced: dict[str, None] = field(default_factory=dict)  # the arrays with a last axis of which it takes a part
    lengths: dict[Size | Position, str] = field(default_factory=dict)  # where the kernel finds each

    def array(self, array: Array, positions: Sequence[Position]) -> str:
        """`positions` index its axes."""
        if array not in self.arrays:
            self.arrays[array] = self.names.new(short_name(array.buffer))
        for axis, (position, length) in enumerate(zip(positions, array.shape, strict=True)):
            for key in (position, length) if length == position.extent else ():
                self.lengths.setdefault(key, f"{self.arrays[array]}.shape[{axis}]")
        return self.arrays[array]

    def scalar(self, text: str) -> str:
        if text not in self.scalars:
            self.scalars[text] = self.names.new(text if text.isidentifier() else "n")
        return self.scalars[text]

    def length(self, size: Size) -> str:
        return str(size) if isinstance(size, int) else self.lengths.get(size) or self.scalar(str(size))

    def extent(self, variable: Variable) -> str:
        """From an array where it can be, so that other lengths compile nothing."""
        return self.lengths.get(variable) or self.length(variable.extent)


def short_name(node: Node) -> str:
    """The end of its dotted name, with no layer's number."""
    words = [word for word in node.name.split(".") if not word.isdigit()]
    return "_".join(words[-2:] if words and words[-1] in _ROLES else words[-1:]) or "x"


class Body:
    """`members` are worked out here, and other `statements` are loaded."""

    def __init__(self, parameters: Parameters, members: Iterable[Node], schedule: Schedule) -> None:
        self.parameters, self.members = parameters, set(members)
        self.statements, self.stored, self.rounded = schedule.statements, schedule.stored, schedule.rounded
        self.axes: dict[Variable, Axis] = {}
        self.values: dict[access.Element, Term] = {}
        self.places: list[Size] = []  # every address and formula, for those who choose the axes
        self._made: dict[tuple[object, ...], Term] = {}

    def value(self, node: Node, index: Index) -> Term:
        if (term := self.values.get((node, index))) is None:
            if node in self.statements and node not in self.members:
                term = self._load(node, access.address(node, index))
            else:
                term = self.work_out(node, index)
            term = self.define(node, index, term)
        return term

    def define(self, node: Node, index: Index, term: Term) -> Term:
        if node in self.rounded and not term.is_literal:
            term = terms.converted(term, node.dtype)
        if node in self.members and not term.is_literal:
            term.hint = short_name(node) if term.hint == "t" else term.hint
        self.values[node, index] = term
        return term

    def work_out(self, node: Node, index: Index) -> Term:
        match node:
            case Constant(value=str(text)):
                scalar = Term(f"emmy.full((), {self.parameters.scalar(text)}, emmy.f32)", (), emmy.f32, frozenset())
                return terms.converted(scalar, node.dtype)
            case Constant(value=int(number) | float(number)):
                return terms.literal(number, node.dtype)
            case Iota():
                return self.formula(ix.substitute(node.formula, index))
            case Pointwise():
                return self._pointwise(node, index)
            case Concat():
                return self._choice(node, index)
            case Gather():
                return self.value(node.source, access.subscript_at(node, index))
        return self.value(*access.operands_at(node, index)[0])

    def _pointwise(self, node: Pointwise, index: Index) -> Term:
        operands = [self.value(operand, index) for operand in node.operands]
        is_float_cast = node.operation == "cast" and node.dtype.is_float
        if node.operation in operations.JUMPS and not is_float_cast:
            pairs = zip(operands, node.operands, strict=True)
            operands = [term if term.is_literal else terms.converted(term, x.dtype) for term, x in pairs]
        if node.operation != "cast":
            return self._once(operations.apply(node.operation, operands, node.dtype))
        if node.dtype is emmy.f32 and node.source.dtype.is_float:
            return operands[0] if operands[0].is_literal else self._once(terms.converted(operands[0], emmy.f32))
        return self._once(terms.converted(operands[0], node.dtype))

    def _once(self, term: Term) -> Term:
        """Equal terms are one, so that they get one name."""
        term.operands = [self._once(x) if x.operands and not self._is_made(x) else x for x in term.operands]
        return self._made.setdefault(_key(term), term)

    def _is_made(self, term: Term) -> bool:
        return self._made.get(_key(term)) is term or type(term) is not Term

    def _choice(self, node: Concat, index: Index) -> Term:
        *others, (last, position, _) = list(access.parts_at(node, index))
        term = self.value(last, position)
        for part, position, end in reversed(others):
            is_here = operations.apply("lt", [self.formula(index[node.axis]), self.formula(end)], emmy.bool)
            term = operations.apply("where", [self._once(is_here), self.value(part, position), term], node.dtype)
        return term

    def formula(self, x: Size) -> Term:
        """An i64."""
        self.places.append(x)
        parts, rest = ix.linear(x)
        total = None
        for position, coefficient in parts.items():
            term = self._position(position)
            if coefficient != 1:
                term = terms.combined("{} * {}", [term, self.formula(coefficient)], emmy.i64, PRODUCT, "index")
            total = term if total is None else terms.combined("{} + {}", [total, term], emmy.i64, SUM, "index")
        if total is not None and rest == 0:
            return self._once(total)
        if isinstance(rest, int):
            start = terms.literal(abs(rest) if total else rest, emmy.i64)
        else:  # an array's length may turn out to be a Python int
            start = Term(self.parameters.length(rest), (), emmy.i64, frozenset(), is_literal=True)
        sign = "-" if isinstance(rest, int) and rest < 0 else "+"
        return (
            start if total is None else self._once(terms.combined(f"{{}} {sign} {{}}", [total, start], emmy.i64, SUM))
        )

    def _position(self, position: Position) -> Term:
        match position:
            case Variable():
                axis = self.axes[position]
                text = f"emmy.arange({axis.size})" if axis.kind == "whole" else f"{axis.name}.index"
                return self._once(Term(text if axis.size else axis.name, (), emmy.i64, frozenset([axis]), hint="index"))
            case ix.Quotient() | ix.Remainder():
                text = "{} // {}" if isinstance(position, ix.Quotient) else "{} % {}"
                operands = [self.formula(position.x), self.formula(position.by)]
                return self._once(terms.combined(text, operands, emmy.i64, PRODUCT, "index"))
            case ix.Guarded():
                return self.formula(position.x)
        assert isinstance(position, ix.Loaded)
        return terms.converted(terms.typed(self.value(position.node, position.index)), emmy.i64)

    def _load(self, node: Node, place: Size) -> Term:
        name, subscript, operands, axes = self.subscript(node, place, ())
        return self._once(Term(f"{name}[{subscript}]", operands, node.dtype, axes, hint=f"{name}_tile"))

    def store(self, node: Node, index: Index) -> Term:
        """One element of a member's domain."""
        domain = [self.axes[variable] for variable in ix.variables_of(*index)]
        value = self.value(node.operands[1] if isinstance(node, Scatter | Write) else node, index)
        place = access.address(node, access.subscript_at(node, index) if isinstance(node, Scatter) else index)
        name, subscript, operands, axes = self.subscript(node, place, [*domain, *value.axes], is_store=True)
        tile = terms.tile_axes(axes)
        value = terms.spread(terms.typed(value) if value.is_literal and node.dtype is emmy.bool else value, tile)
        # An index that is worked out from a tile's padding could name any element.
        ragged = [axis for axis in terms.tile_axes(_axes_of(operands)) if axis.kind != "whole"]
        is_sum = isinstance(node, Scatter) and node.adds
        if not (ragged or is_sum):
            return Term(f"{name}[{subscript}] = {{}}", [*operands, value], node.dtype, axes)
        mask = [terms.spread(self.valid(ragged), tile)] if ragged else []
        subscript = re.sub(r"(\d+):(\d+)", r"slice(\1, \2)", subscript).replace(":", "slice(None)")
        text = f"emmy.{'atomic_add' if is_sum else 'store'}({name}, {subscript}, value={{}}{', where={}' * len(mask)})"
        return Term(text, [*operands, value, *mask], node.dtype, axes)

    def valid(self, axes: Sequence[Axis]) -> Term:
        masks = [Term(f"{axis.name}.valid", (), emmy.bool, frozenset([axis])) for axis in axes]
        while len(masks) > 1:
            masks[:2] = [operations.apply("and", masks[:2], emmy.bool)]
        return masks[0]

    def subscript(
        self, node: Node, place: Size, required: Sequence[Axis], is_store: bool = False
    ) -> tuple[str, str, list[Term], frozenset[Axis]]:
        """The array's name, a format for its index, that format's operands, and the axes, with those `required`."""
        self.places.append(place)
        steps, offset = ix.linear(place)
        items = [_Item(position, position.extent, step) for position, step in steps.items()]
        for item in items:
            item.axis = self._span_of(item.position, is_store)
            item.term = None if item.axis else self._position(item.position)
        axes = _axes_of(item.term for item in items if item.term) | {item.axis for item in items if item.axis}
        for axis in terms.tile_axes(set(required) - axes):
            is_single = axis.variable.extent == 1
            zeros = None if is_single else terms.filling(terms.literal(0, emmy.i64), [axis])
            items.append(_Item(axis.variable, 1, 1, axis if is_single else None, zeros))
        axes |= frozenset(required)
        operands = self._arrange(items, terms.tile_axes(axes))
        axes |= _axes_of(operands)
        offset = _whole_rows(items, offset, access.extent_of(node))
        shape, strides = tuple(item.extent for item in items), tuple(item.step for item in items)
        name = self.parameters.array(Array(home(node), shape, strides, offset), [item.position for item in items])
        texts = [self._item_text(item) for item in items]
        if texts and re.fullmatch(r"\d+:\d+", texts[-1]) and isinstance(shape[-1], int):
            self.parameters.sliced[name] = None
        return name, ", ".join(texts) or "()", operands, axes

    def _span_of(self, position: Position, is_store: bool) -> Axis | None:
        """The axis of a variable, also where scalars shift it."""
        if isinstance(position, ix.Guarded) and not is_store:
            tiled = [self.axes[variable] for variable in position.variables if self.axes[variable].size]
            steps = ix.linear(position.x)[0]
            if len(tiled) == 1 and steps.get(tiled[0].variable) == 1 and all(isinstance(it, Variable) for it in steps):
                return tiled[0]
        return self.axes[position] if isinstance(position, Variable) else None

    def _arrange(self, items: list[_Item], tile: list[Axis]) -> list[Term]:
        """Orders the array's axes so that the tile's come out in their order. Gathered ones must be adjacent."""
        spans = [item.axis for item in items if item.axis and item.axis.size]
        gathered = [
            axis for axis in tile if spans.count(axis) != 1 or any(it.term and axis in it.term.axes for it in items)
        ]
        gathered = tile[tile.index(gathered[0]) : tile.index(gathered[-1]) + 1] if gathered else []
        for item in items:
            if item.axis in gathered:
                item.axis, item.term = None, self._position(item.position)

        def key(item: _Item) -> tuple[int, int]:
            is_span = item.axis is not None and item.axis.size is not None
            rank = item.axis.rank if item.axis and is_span else gathered[0].rank if gathered else -1
            return rank, -abs(nominal(item.step))

        items.sort(key=key)
        for item in items:
            if item.axis and isinstance(item.position, ix.Guarded):
                item.term = self.formula(item.position.x - item.axis.variable.value)
        return [terms.spread(item.term, gathered) for item in items if item.term]

    def _item_text(self, item: _Item) -> str:
        axis = item.axis
        if axis is None:
            return "{}"
        if isinstance(item.position, ix.Guarded):
            return f"emmy.span({'' if axis.kind == 'whole' else f'{axis.name}.start + '}{{}}, {axis.length})"
        if axis.kind != "whole":
            return axis.name
        return ":" if item.extent == axis.size else f"{item.start}:{item.start + (axis.size or 0)}"


@dataclass
class _Item:
    """An axis of an array, which a span or a scalar of the kernel's `axis` indexes, or else `term`."""

    position: Position
    extent: Size
    step: Size
    axis: Axis | None = None
    term: Term | None = None
    start: int = 0


def _whole_rows(items: list[_Item], offset: Size, end: Size) -> Size:
    """Makes a part of a row a slice of the whole, so that its other parts share the array. Returns the offset."""
    last = next((item for item in items if item.step == 1 and item.axis and item.axis.kind == "whole"), None)
    if last is None or not isinstance(last.position, Variable) or not isinstance(offset, int):
        return offset
    others = [item for item in items if item is not last]
    pitch = min((item.step for item in others), key=nominal, default=end)
    if not isinstance(pitch, int) or pitch < 1 or any(ix.exact_div(item.step, pitch) is None for item in others):
        return offset
    start, reach = offset % pitch, sum((item.extent - 1) * item.step for item in others)
    is_forward = all(ix.is_at_most(0, item.step) for item in others)
    is_a_part = start + nominal(last.extent) <= pitch <= 4 * nominal(last.extent)
    if not (is_forward and is_a_part and ix.is_at_most(offset - start + reach + pitch, end)):
        return offset
    last.extent, last.start = pitch, start
    return offset - start


def _axes_of(operands: Iterable[Term]) -> frozenset[Axis]:
    return frozenset[Axis]().union(*(term.axes for term in operands))


def _key(term: Term) -> tuple[object, ...]:
    return term.text, term.dtype, term.axes, *(x if x.operands else (x.text, x.axes) for x in term.operands)


def identity_of(combine: str, dtype: DType) -> bool | int | float:
    if combine == "sum":
        return 0
    low, high = (-math.inf, math.inf) if dtype.is_float else (False, True) if dtype is emmy.bool else dtype.limits
    return low if combine == "max" else high
