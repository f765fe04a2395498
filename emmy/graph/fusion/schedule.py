"""Gathers statements into kernels. Each tries to join the last kernel that it reads from, and else starts its own."""

from typing import NamedTuple

from emmy.graph.fusion.groups import Group, Panel, Products, Rows, Statements
from emmy.graph.fusion.narrowing import narrow
from emmy.graph.fusion.statements import choose_statements, update_in_place
from emmy.graph.ir.access import domain_of, reads
from emmy.graph.ir.index import axes
from emmy.graph.ir.nodes import (
    Call,
    Concat,
    Copy,
    Gather,
    Graph,
    Input,
    Node,
    Pointwise,
    Product,
    Reduce,
    Result,
    Scatter,
    View,
    Write,
    beneath,
)

_LOOKBACK = 8  # kernels. A product that moved further up would hold its memory for long.


class Schedule(NamedTuple):
    groups: list[Group]
    statements: Statements
    stored: set[Node]  # the statements that something outside their own kernel needs
    rounded: set[Node]  # to their dtypes, for every reader
    sources: dict[Node, list[Node]]  # the statements that each one reads


def schedule(graph: Graph) -> Schedule:
    roots = [*update_in_place(graph), *graph.outputs]
    narrow(roots)
    statements = choose_statements(roots)
    groups: list[Group] = []
    places: dict[Node, int] = {}
    work = [it for it in statements if isinstance(it, Result) or not (isinstance(it, Input) or 0 in it.shape)]
    sources = {node: _sources(node, statements) for node in work}
    reduced = {source for node in work if isinstance(node, Reduce) for source in sources[node]}
    for node in work:
        last = max((places.get(source, -1) for source in sources[node]), default=-1)
        if isinstance(node, Result):
            places[node] = last
        elif (place := _joined(node, groups, last, places, statements, node in reduced)) is not None:
            places[node] = place
        else:
            places[node] = len(groups)
            groups.append(_started(node, statements))
    groups = _side_by_side(groups, sources)
    owners = {member: group for group in groups for member in members_of(group)}
    stored = {source for node in sources for source in sources[node] if owners.get(source) is not owners.get(node)}
    stored |= set(roots)
    return Schedule(groups, statements, stored, stored | _compared(work), sources)


def _compared(work: list[Node]) -> set[Node]:
    """What a maximum or a minimum picks from. That may be stored, and must still equal one of them.

    A softmax's operand is among these. It too needs its rounding, by which an added mask swallows a score.
    """
    found, pending = set(), [node.source for node in work if isinstance(node, Reduce) and node.combine != "sum"]
    while pending:
        if (node := pending.pop()) not in found and node.dtype.is_float:
            found.add(node)
            is_cast = isinstance(node, Pointwise) and node.operation == "cast"
            pending += node.operands * (is_cast or isinstance(node, View | Concat | Gather | Copy))
    return {node for node in found if node.dtype.bits == 16}


def members_of(group: Group) -> list[Node]:
    return [group] if isinstance(group, Call) else group.members


def _sources(node: Node, statements: Statements) -> list[Node]:
    if isinstance(node, Call | Result):
        return [beneath(operand) for operand in node.operands]
    if isinstance(node, Product):
        elements = [
            element
            for operand in node.operands
            for element in (
                [(operand, ())] if operand in statements else reads(operand, axes(operand.shape), statements)
            )
        ]
    else:
        elements = reads(node, axes(domain_of(node)), statements)
    return [source for source, _ in elements] + [*node.operands[: isinstance(node, Scatter | Write)]]


def _joined(
    node: Node, groups: list[Group], last: int, places: dict[Node, int], statements: Statements, is_reduced: bool
) -> int | None:
    if isinstance(node, Product):
        for place in range(max(last + 1, len(groups) - _LOOKBACK), len(groups)):
            if isinstance(group := groups[place], Products) and group.take_product(node, statements):
                return place
        return None
    if last < 0 or isinstance(node, Call) or (isinstance(node, Scatter) and places.get(node.source) == last):
        return None
    group = groups[last]
    if isinstance(group, Products):
        return last if group.take(node, statements, is_reduced) else None
    return (
        last if isinstance(group, Rows) and group.take(node, reads(node, axes(domain_of(node)), statements)) else None
    )


def _started(node: Node, statements: Statements) -> Group:
    if isinstance(node, Call):
        return node
    if isinstance(node, Product):
        return Products([Panel([node])])
    return Rows.starting_with(node, reads(node, axes(domain_of(node)), statements))


def _side_by_side(groups: list[Group], sources: dict[Node, list[Node]]) -> list[Group]:
    """Merges each kernel of rows with an earlier one, unless it needs that or a kernel between them."""
    merged: list[Group] = []
    for group in groups:
        if not (isinstance(group, Rows) and _merges(group, merged[-_LOOKBACK:], sources)):
            merged.append(group)
    return merged


def _merges(group: Rows, before: list[Group], sources: dict[Node, list[Node]]) -> bool:
    needs = {source for member in group.members for source in sources[member]}
    for earlier in reversed(before):
        if not isinstance(earlier, Rows) or not needs.isdisjoint(earlier.placements):
            return False
        if earlier.merge(group):
            return True
        if any(isinstance(member, Write) for member in group.members):  # it must follow all that read its input
            return False
    return False
