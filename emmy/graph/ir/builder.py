"""Makes nodes. Views are composed, arithmetic on positions stays a formula, and equal nodes are made once."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import emmy
from emmy import DType
from emmy.graph.ir import index as ix
from emmy.graph.ir.index import Index, Shape, Size, axes, nominal
from emmy.graph.ir.nodes import (
    Call,
    Concat,
    Constant,
    Copy,
    Gather,
    Input,
    Iota,
    Node,
    Pointwise,
    Product,
    Reduce,
    Result,
    Scan,
    Scatter,
    View,
    beneath,
    home,
)
from emmy.graph.ir.ranges import range_of
from emmy.ir.scalar import round_to

Kind = TypeVar("Kind", bound=Node)
Subscript = Sequence[Size | Node]
_ON_FORMULAS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_NEUTRAL = {"and": True, "or": False, "add": 0, "sub": 0}
_BLOCKS_TO_FILL, _LONGEST_FOR_A_BLOCK = 256, 32768
_COLUMNS_IN_A_BLOCK = 64
_SAFE_FROM_WRAPPING = 1 << 31
_SHORTEST_PRODUCT, _FEWEST_COLUMNS = 4, 8


class Builder:
    is_batch_invariant = False  # then no sum is cut by the number of its rows

    def __init__(self) -> None:
        self.name = ""  # for the nodes that are made next
        self._known: dict[tuple[Any, ...], Any] = {}

    def fresh(self, node: Kind) -> Kind:
        node.name = self.name
        return node

    def add(self, node: Kind) -> Kind:
        key = type(node), node.shape, node.dtype, node.operands, node.attributes
        if (known := self._known.get(key)) is not None:
            return known
        if node.dtype is not None and not node.dtype.is_float:
            node.range = range_of(node)
        self._known[key] = node
        return self.fresh(node)

    def constant(self, value: Any, dtype: DType, shape: Shape = ()) -> Node:
        return self.add(Constant(shape, dtype, (), value))

    def iota(self, formula: Size, shape: Shape = ()) -> Node:
        if isinstance(formula, int):
            return self.constant(formula, emmy.i64, shape)
        return self.add(Iota(shape, emmy.i64, (), formula))

    def view(self, x: Node, shape: Shape, index: Index) -> Node:
        if 0 in shape:
            return self.constant(0, x.dtype, shape)
        if isinstance(x, Constant):
            return self.constant(x.value, x.dtype, shape)
        if isinstance(x, Iota):
            return self.iota(ix.substitute(x.formula, index), shape)
        if isinstance(x, Gather) and nominal(ix.product(shape)) <= nominal(x.size):
            positions = (self.view(position, shape, index) for position in x.positions)
            items = [next(positions) if item is None else ix.substitute(item, index) for item in x.index]
            return self.gather(x.source, shape, items)
        if isinstance(x, View):
            index, x = ix.compose(x.index, index), x.source
        return x if (shape, index) == (x.shape, axes(shape)) else self.add(View(shape, x.dtype, (x,), index))

    def reshape(self, x: Node, shape: Shape) -> Node:
        if 0 in shape or shape == x.shape:
            return self.view(x, shape, axes(shape))
        return self.view(x, shape, ix.unflatten(ix.flatten(axes(shape), shape), x.shape))

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        shape = tuple(x.shape[axis] for axis in order)
        return self.view(x, shape, tuple(axes(shape)[order.index(axis)] for axis in range(len(order))))

    def transpose(self, x: Node) -> Node:
        rank = len(x.shape)
        return self.permute(x, [*range(rank - 2), rank - 1, rank - 2])

    def broadcast(self, x: Node, shape: Shape) -> Node:
        if x.shape == shape:
            return x
        pairs = zip(x.shape, axes(shape)[len(shape) - len(x.shape) :], strict=True)
        return self.view(x, shape, tuple(0 if length == 1 else position for length, position in pairs))

    def slice(self, x: Node, axis: int, start: Size, length: Size, step: Size = 1) -> Node:
        shape = replaced(x.shape, axis, length)
        return self.view(x, shape, replaced(axes(shape), axis, start + step * axes(shape)[axis]))

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        if 0 in shape:
            return self.constant(0, parts[0].dtype, shape)
        kept = tuple(part for part in parts if part.shape[axis] != 0)
        if (formula := _common_formula(kept, axis, shape)) is not None:
            return self.iota(formula, shape)
        return kept[0] if len(kept) == 1 else self.add(Concat(shape, kept[0].dtype, kept, axis))

    def pad(self, x: Node, axis: int, before: Size, after: Size, value: Any) -> Node:
        first, last = (self.constant(value, x.dtype, replaced(x.shape, axis, length)) for length in (before, after))
        return self.concat([first, x, last], axis)

    def apply(self, operation: str, dtype: DType, *operands: Node, follows_source: bool = False) -> Node:
        shape = ix.broadcast_shapes([x.shape for x in operands])
        if 0 in shape:
            return self.constant(0, dtype, shape)
        operands = tuple(self.broadcast(x, shape) for x in operands)
        if not dtype.is_float and operation in _NEUTRAL:
            kept = [x for x in operands if not (isinstance(x, Constant) and x.value is _NEUTRAL[operation])]
            if len(kept) == 1 and (operation != "sub" or kept[0] is operands[0]):
                return kept[0]
        if formulas := _formulas_of(operands):
            is_linear = operation != "mul" or not all(map(ix.variables_of, formulas))
            if dtype is emmy.i64 and operation in _ON_FORMULAS and is_linear:
                formula = _ON_FORMULAS[operation](*formulas)
                if all(abs(coefficient) < _SAFE_FROM_WRAPPING for _, coefficient in ix.terms_of(formula)):
                    return self.iota(formula, shape)
            if operation in _COMPARISONS and isinstance(difference := formulas[0] - formulas[1], int):
                return self.constant(getattr(operator, operation)(difference, 0), dtype, shape)
        return self.add(Pointwise(shape, dtype, operands, operation, follows_source))

    def cast(self, x: Node, dtype: DType) -> Node:
        if x.dtype is dtype:
            return x
        if isinstance(x, Constant) and not isinstance(x.value, str):
            return self.constant(round_to(dtype, x.value).item(), dtype, x.shape)
        if isinstance(x, View) and nominal(x.size) > nominal(x.source.size):  # before it is repeated, not after
            return self.view(self.cast(x.source, dtype), x.shape, x.index)
        return self.apply("cast", dtype, x)

    def gather(self, x: Node, shape: Shape, subscript: Subscript) -> Node:
        """x[subscript], whose items are formulas of the result's axes, or tensors that broadcast to it."""
        if 0 in shape or 0 in x.shape or isinstance(x, Constant):
            return self.view(x, shape, ()) if isinstance(x, Constant) else self.constant(0, x.dtype, shape)
        index, positions = self._subscript(x, shape, subscript)
        if not positions:
            return self.view(x, shape, index)
        return self.add(Gather(shape, x.dtype, (x, *positions), index))

    def scatter(self, x: Node, subscript: Subscript, values: Node, adds: bool = False) -> Node:
        if 0 in values.shape or 0 in x.shape:
            return x
        index, positions = self._subscript(x, values.shape, subscript)
        return self.add(Scatter(x.shape, x.dtype, (self.copy(x), values, *positions), index, adds))

    def _subscript(self, x: Node, shape: Shape, subscript: Subscript) -> tuple[Any, list[Node]]:
        index, positions = list[Size | None](), list[Node]()
        for item, length in zip(subscript, x.shape, strict=True):
            if not isinstance(item, Node):
                index.append(item)
            elif (formula := formula_of(node := self.broadcast(item, shape))) is not None and ix.is_within(
                formula, length
            ):
                index.append(formula)
            else:
                index.append(None)
                positions.append(node)
        return tuple(index), positions

    def reduce(self, combine: str, x: Node, over: Sequence[int], identity: Any) -> Node:
        """Sums are f32 or i64. `identity` is the result for no elements."""
        kept = [axis for axis in range(len(x.shape)) if axis not in over]
        shape, length = tuple(x.shape[axis] for axis in kept), ix.product(x.shape[axis] for axis in over)
        dtype = x.dtype if combine != "sum" else emmy.f32 if x.dtype.is_float else emmy.i64
        if 0 in x.shape:
            return self.constant(identity, dtype, shape)
        rows = self.reshape(self.permute(x, [*kept, *sorted(over)]), (*shape, length))
        if length == 1:
            return self.cast(self.reshape(rows, shape), dtype)
        is_across_rows = any(x.shape[axis] != 1 for axis in range(max(over) + 1, len(x.shape)))
        width = min(_COLUMNS_IN_A_BLOCK, nominal(shape[-1])) if is_across_rows else 1
        blocks = max(1, nominal(ix.product(shape)) // width)
        shares = min(_BLOCKS_TO_FILL // blocks, 4 * nominal(length) * width // _LONGEST_FOR_A_BLOCK)
        if not self.is_batch_invariant and shares >= 4 and nominal(length) * width >= _LONGEST_FOR_A_BLOCK:
            rows = self._partial(combine, rows, shares, is_across_rows, identity, dtype)
        return self.add(Reduce(shape, dtype, (rows,), combine))

    def _partial(self, combine: str, rows: Node, shares: int, is_across: bool, identity: Any, dtype: DType) -> Node:
        """A few long reductions would leave most of the card idle, so each is cut into shares."""
        *shape, length = rows.shape
        last, share = len(shape), 64 * ix.ceil_div(length, 64 * shares)
        count = ix.ceil_div(length, share) if isinstance(length, int) else shares
        cut = self.reshape(self.pad(rows, last, 0, count * share - length, identity), (*shape, count, share))
        order = [last, *range(last)] if is_across else [*range(last + 1)]  # neighbours in memory stay neighbours
        cut = self.permute(cut, [*order, last + 1])
        partial = self.add(Reduce(cut.shape[:-1], dtype, (cut,), combine, is_partial=True))
        return self.permute(partial, [order.index(axis) for axis in range(last + 1)])

    def scan(self, x: Node, axis: int) -> Node:
        order = [n for n in range(len(x.shape)) if n != axis]
        if 0 in x.shape or not x.shape or x.shape[axis] == 1:
            return x
        if isinstance(step := formula_of(x), int):
            return self.iota(step * (axes(x.shape)[axis] + 1), x.shape)
        rows = self.permute(x, [*order, axis])
        sums = self.add(Scan(rows.shape, x.dtype, (rows,)))
        return self.permute(sums, [[*order, axis].index(n) for n in range(len(x.shape))])

    def product(self, a: Node, b: Node) -> Node:
        """Of two batches of matrices."""
        (batch, m, k), n = a.shape, b.shape[2]
        if not a.dtype.is_float or nominal(k) <= _SHORTEST_PRODUCT or 0 in (batch, m, n):
            wide = emmy.f32 if a.dtype.is_float else emmy.i64
            left, right = self.reshape(a, (batch, m, 1, k)), self.reshape(self.transpose(b), (batch, 1, n, k))
            terms = self.apply("mul", wide, self.cast(left, wide), self.cast(right, wide))
            return self.cast(self.reduce("sum", terms, [3], 0), a.dtype)
        if nominal(n) < _FEWEST_COLUMNS <= nominal(m):  # tiles may be short, but not narrow
            return self.transpose(self.product(self.transpose(b), self.transpose(a)))
        return self.add(Product((batch, m, n), a.dtype, (a, b)))

    def grouped_product(self, a: Node, b: Node, ends: Node) -> Node:
        shape = 1, a.shape[0], b.shape[2]
        if 0 in (*a.shape, *b.shape):
            return self.constant(0, a.dtype, shape[1:])
        return self.reshape(self.add(Product(shape, a.dtype, (self.reshape(a, (1, *a.shape)), b, ends))), shape[1:])

    def call(self, text: str, operands: Sequence[Node], *results: tuple[Shape, DType] | None) -> list[Node]:
        """Of the library. It writes results of these shapes and dtypes, or returns those that are None."""
        call = self.add(Call((), None, tuple(operands), text))
        if not call.results:
            for shape, dtype in (kind or ((), None) for kind in results):
                call.results.append(self.fresh(Result(shape, dtype, (call,), is_handed=dtype is not None)))
        return list(call.results)

    def copy(self, x: Node) -> Node:
        copy = self.fresh(Copy(x.shape, x.dtype, (x,)))
        copy.range = x.range
        if not isinstance(x, Constant):  # which all layers share
            copy.name = beneath(x).name or self.name
        if x.operands:  # soon after its source, which can then be freed
            copy.serial = x.serial
        return copy

    def claim(self, x: Node, strides: Shape) -> Node:
        """A node whose buffer is x with these strides, and which nobody else has been given."""
        owner = home(beneath(x))
        is_free = not (owner.is_claimed or isinstance(owner, Input))
        if is_free and owner.strides is None and not isinstance(x, View):
            owner.strides = strides
        elif is_free and isinstance(x, View) and x.size == owner.size and 0 not in x.shape:
            owner.strides = owner.strides or _strides_for(x, strides)
        if is_free and owner.strides is not None and x.size == owner.size:
            index = x.index if isinstance(x, View) else axes(x.shape)
            if ix.offset_of(index, owner.strides) == ix.offset_of(axes(x.shape), strides):
                owner.is_claimed = True
                return beneath(x)
        return self.claim(self.copy(x), strides)


def _strides_for(view: View, wanted: Shape) -> Shape:
    """The source's, so that a permutation of it has the wanted ones. Otherwise it stays dense."""
    by_position = dict(zip(axes(view.shape), wanted, strict=True)) | {0: 1}
    if all(position in by_position for position in view.index):
        return tuple(by_position[position] for position in view.index)
    return ix.dense_strides(view.source.shape)


def _common_formula(parts: Sequence[Node], axis: int, shape: Shape) -> Size | None:
    """Of their concatenation, if the longest part's goes on through the others."""
    if not (formulas := _formulas_of(parts)):
        return None
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts[:-1])]
    longest = max(range(len(parts)), key=lambda number: nominal(parts[number].shape[axis]))

    def shifted(formula: Size, shape: Shape, by: Size) -> Size:
        return ix.substitute(formula, replaced(axes(shape), axis, axes(shape)[axis] + by))

    if not all(isinstance(part, ix.Variable) for part in ix.linear(formulas[longest])[0]):
        return None
    whole = shifted(formulas[longest], shape, -starts[longest])
    pieces = [shifted(whole, part.shape, start) for part, start in zip(parts, starts, strict=True)]
    return whole if pieces == formulas else None


def formula_of(x: Node) -> Size | None:
    if isinstance(x, Constant) and x.dtype is emmy.i64 and isinstance(x.value, int):
        return int(x.value)
    return x.formula if isinstance(x, Iota) else None


def _formulas_of(nodes: Sequence[Node]) -> list[Size]:
    """Empty unless each has one."""
    formulas = [formula for node in nodes if (formula := formula_of(node)) is not None]
    return formulas if len(formulas) == len(nodes) else []


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return *items[:axis], item, *items[axis + 1 :]
