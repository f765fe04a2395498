"""The statements that one kernel works out, and whether another can join them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from emmy.graph.ir import index as ix
from emmy.graph.ir.access import Element, address, domain_of, operand_address, reads
from emmy.graph.ir.index import Index, Shape, Size, axes, nominal
from emmy.graph.ir.nodes import Call, Node, Product, QuantizedProduct, Reduce, Scan, Scatter, Write

_ENOUGH_ROWS, _MOST_IN_A_ROW = 128, 32768
_MOST_MEMBERS, _MOST_SIDE_BY_SIDE, _MOST_SUMS, _MOST_TILES_READ = 16, 4, 2, 2
Statements = dict[Node, None]


class Placement(NamedTuple):
    """With its axes in this order, each run of `width` elements of a statement belongs to one row of the kernel."""

    order: tuple[int, ...]
    width: Size

    def row_of(self, node: Node, index: Index) -> Size:
        shape = domain_of(node)
        flat = ix.flatten(tuple(index[axis] for axis in self.order), tuple(shape[axis] for axis in self.order))
        return ix.divide(flat, self.width)[0]

    def cut(self, node: Node) -> tuple[Shape, Shape] | None:
        """Each axis as its length across the rows, and within one. None if a row would cut an axis unevenly."""
        shape, left = domain_of(node), self.width
        across, within = list(shape), list[Size]([1] * len(shape))
        for axis in reversed(self.order):
            inside = left if ix.exact_div(left, shape[axis]) is None else shape[axis]
            if (outside := ix.exact_div(shape[axis], inside)) is None:
                return None
            across[axis], within[axis], left = outside, inside, ix.exact_div(left, inside) or 1
        return tuple(across), tuple(within)


@dataclass(eq=False)
class Rows:
    """Element-wise work and reductions, in rows that do not depend on each other."""

    count: Size
    placements: dict[Node, Placement]

    @property
    def members(self) -> list[Node]:
        return list(self.placements)

    @classmethod
    def starting_with(cls, node: Node, elements: list[Element]) -> Rows:
        shape = domain_of(node)
        order = tuple(range(len(shape))) if isinstance(node, Scan) else _memory_order(shape, elements)
        # Where it reads one buffer at several places of a row, as a rotation does, whole rows keep that simple.
        is_mixing = len({source for source, _ in elements}) < len(elements) and nominal(ix.product(shape[-1:])) <= 1024
        width = shape[-1] if shape and (isinstance(node, Scan) or is_mixing) else 1
        return cls(ix.product(shape[: -1 if width != 1 else None]), {node: Placement(order, width)})

    def take(self, node: Node, elements: list[Element]) -> bool:
        """Adds a statement if each of its rows reads one row of those here."""
        inside = [(source, index) for source, index in elements if source in self.placements]
        is_closed = any(isinstance(member, Scan) or getattr(member, "is_partial", False) for member in self.placements)
        if is_closed or isinstance(node, Scan | Write) or len(self.placements) >= _MOST_MEMBERS:
            return False
        shape = domain_of(node)
        counts = [ix.common_factor(self.count, ix.product(lengths)) for lengths in (shape, shape[:-1])]
        for count in dict.fromkeys(counts):
            if any(isinstance(source, Scatter) for source, _ in inside) or not (wider := self._in(count)):
                continue
            if not isinstance(node, Reduce) and not isinstance(ix.exact_div(self.count, count), int):
                continue  # one block would get a whole sequence
            rows = {wider[source].row_of(source, index) for source, index in inside}
            placement = _placement(node, rows.pop(), count) if len(rows) == 1 else None
            if placement and self._stays_parallel(count, wider | {node: placement}):
                self.count, self.placements = count, wider | {node: placement}
                return True
        return False

    def merge(self, other: Rows) -> bool:
        """Takes in a kernel that does not depend on this one, to save a launch."""
        members = self.members + other.members
        kinds = {isinstance(member, Write) for member in members}
        if len(kinds) > 1 or len(members) > 2 * _MOST_MEMBERS or any(isinstance(member, Scan) for member in members):
            return False
        is_alike = self.count == other.count
        count = self.count if is_alike else ix.common_factor(self._whole_rows(), other._whole_rows())
        if not all(isinstance(ix.exact_div(group.count, count), int) for group in (self, other)):
            return False  # one block might get a whole sequence
        if not ((mine := self._in(count)) and (theirs := other._in(count))):
            return False
        if not (is_alike or max(map(_work, (mine | theirs).items())) <= _MOST_IN_A_ROW // 4):
            return False
        self.count, self.placements = count, mine | theirs
        return True

    def _whole_rows(self) -> Size:
        """The most rows that leave no last axis cut."""
        if any(isinstance(member, Reduce) for member in self.placements):
            return self.count
        return functools.reduce(ix.common_factor, [ix.product(domain_of(it)[:-1]) for it in self.members], self.count)

    def _in(self, count: Size) -> dict[Node, Placement] | None:
        """The placements with fewer and wider rows."""
        if (factor := ix.exact_div(self.count, count)) is None:
            return None
        wider = {node: Placement(order, width * factor) for node, (order, width) in self.placements.items()}
        return wider if all(placement.cut(node) for node, placement in wider.items()) else None

    def _stays_parallel(self, count: Size, placements: dict[Node, Placement]) -> bool:
        most, before = (max(map(_work, each.items())) for each in (placements, self.placements))
        has_reductions = any(isinstance(node, Reduce) for node in placements)
        return nominal(count) >= _ENOUGH_ROWS or most <= max(_MOST_IN_A_ROW // (1 if has_reductions else 16), before)


def _work(member: tuple[Node, Placement]) -> int:
    node, placement = member
    return nominal(placement.width * (node.source.shape[-1] if isinstance(node, Reduce) else 1))


def _memory_order(shape: Shape, elements: list[Element]) -> tuple[int, ...]:
    """The order in which the first full operand lies in memory, with the last axis last."""
    for source, index in elements:
        steps = ix.steps_along(address(source, index), axes(shape)[:-1])
        if shape and all(step != 0 or length == 1 for step, length in zip(steps, shape, strict=False)):
            return *sorted(range(len(steps)), key=lambda axis: -nominal(steps[axis])), len(steps)
    return tuple(range(len(shape)))


def _placement(node: Node, row: Size, count: Size) -> Placement | None:
    """The one under which each element lies in that row."""
    shape, index = domain_of(node), axes(domain_of(node))
    if (width := ix.exact_div(ix.product(shape), count)) is None:
        return None
    weights = {variable.value: nominal(step) for part, step in ix.linear(row)[0].items() for variable in part.variables}
    placement = Placement(tuple(sorted(range(len(shape)), key=lambda axis: -weights.get(index[axis], 0))), width)
    if not (cut := placement.cut(node)) or placement.row_of(node, index) != row:
        return None
    last = max((axis for axis, length in enumerate(shape) if length != 1), default=0)
    return placement if width == 1 or cut[1][last] != 1 else None  # or a row would be scattered in memory


@dataclass(eq=False)
class Panel:
    """Products of one shape, and their epilogue."""

    products: list[Node]
    epilogue: list[Node] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return self.products[0].shape

    def index_of(self, node: Node, index: Index) -> Index:
        """A member's element that goes with this element of the products."""
        return index if node.shape == self.shape else ix.unflatten(ix.flatten(index, self.shape), node.shape)


@dataclass(eq=False)
class Products:
    """Products with one left operand. Their panels lie side by side in the grid."""

    panels: list[Panel]

    @property
    def members(self) -> list[Node]:
        return [node for panel in self.panels for node in (*panel.products, *panel.epilogue)]

    def take_product(self, node: Product, statements: Statements) -> bool:
        first = self.panels[0].products[0]
        if len(self.panels) >= _MOST_SIDE_BY_SIDE or not all(isinstance(it.shape[2], int) for it in (first, node)):
            return False
        if _sharing_key(first, statements) != _sharing_key(node, statements):
            return False
        self.panels.append(Panel([node]))
        return True

    def take(self, node: Node, statements: Statements, is_reduced: bool) -> bool:
        """Adds a statement to an epilogue, if each of its elements reads only the same element of the sums.

        The tensor cores rest while an epilogue loads. So whole tiles are left to a reduction's kernel, if one follows.
        """
        sources = {source for source, _ in reads(node, axes(domain_of(node)), statements)}
        panels = [panel for panel in self.panels if not sources.isdisjoint((*panel.products, *panel.epilogue))]
        if isinstance(node, Reduce | Scan | Scatter | Write) or len({panel.shape for panel in panels}) != 1:
            return False
        joint = Panel([one for it in panels for one in it.products], [one for it in panels for one in it.epilogue])
        if node.size != ix.product(joint.shape) or len(joint.products) > _MOST_SUMS:
            return False
        if len(joint.epilogue) >= _MOST_MEMBERS or not _suits_epilogue(joint, node, statements, is_reduced):
            return False
        joint.epilogue.append(node)
        self.panels = [joint if panel is panels[0] else panel for panel in self.panels if panel not in panels[1:]]
        return True


def _sharing_key(product: Node, statements: Statements) -> tuple[object, ...]:
    """Products that agree in this load their tiles alike, and so can share a ring."""
    a, b, *ends = product.operands
    if isinstance(product, QuantizedProduct):
        left = [product.operands[number] for number in product.operands_along(1)]
        places = [operand_address(it, axes(it.shape), statements) for it in (a, *left)]
        return a.shape, *places, *product.attributes, *(operand.dtype for operand in product.operands)
    is_k_major = ix.steps_along(operand_address(b, axes(b.shape), statements)[1], axes(b.shape))[1] == 1
    return a.shape, operand_address(a, axes(a.shape), statements), is_k_major, *ends


def _suits_epilogue(panel: Panel, node: Node, statements: Statements, is_reduced: bool) -> bool:
    index, members = axes(panel.shape), (*panel.products, *panel.epilogue)
    rows, columns = ix.variables_of(index[1]), ix.variables_of(index[2])
    own, tiles = panel.index_of(node, index), 0
    for source, position in reads(node, own, statements):
        if source in members:
            if ix.flatten(position, source.shape) != ix.flatten(index, panel.shape):
                return False
            continue
        place = address(source, position)
        tiles += bool(rows and columns) and rows | columns <= ix.variables_of(place)
        if any(part.variables & columns and not isinstance(part, ix.Variable) for part in ix.linear(place)[0]):
            return False
    steps = ix.linear(address(node, own))[0]
    is_plain = all(isinstance(part, ix.Variable) or not part.variables & (rows | columns) for part in steps)
    return is_plain and all(steps[column] == 1 for column in columns) and tiles <= _MOST_TILES_READ * (not is_reduced)


Group = Rows | Products | Call
