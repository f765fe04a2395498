"""Where a node's elements come from: the nodes that it reads, and the places in their buffers."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator

from emmy.graph.ir import index as ix
from emmy.graph.ir.builder import replaced
from emmy.graph.ir.index import Index, Shape, Size
from emmy.graph.ir.nodes import Concat, Gather, Indexing, Node, Reduce, Scatter, View, Write, home

Element = tuple[Node, Index]
_ALIGNMENT = 16  # bytes


def layouts_of(node: Node) -> Iterator[Shape]:
    """Strides that it could have, the plainest first. The last axis is always contiguous.

    Rows of a run-time length start on whole vectors, or each remainder of that length would compile anew.
    """
    padded, last = node.shape, len(node.shape) - 1
    if last > 0 and not isinstance(padded[last], int):
        unit = node.dtype.count_in(_ALIGNMENT)
        padded = (*padded[:last], unit * ix.ceil_div(padded[last], unit))
    yield ix.dense_strides(padded)
    for order in list(itertools.permutations(range(last)))[1:] if 1 < last < 4 else ():
        strides = ix.dense_strides((*(padded[axis] for axis in order), padded[last]))
        yield (*(strides[order.index(axis)] for axis in range(last)), 1)


def strides_of(node: Node) -> Shape:
    node = home(node)
    if node.strides is None:
        node.strides = next(layouts_of(node))
    return node.strides


def extent_of(node: Node) -> Size:
    """The elements that its buffer spans."""
    return 0 if 0 in node.shape else 1 + sum((n - 1) * s for n, s in zip(node.shape, strides_of(node), strict=True))


def address(node: Node, index: Index) -> Size:
    return ix.offset_of(index, strides_of(node))


def through_view(node: Node, index: Index) -> Element:
    return (node.source, ix.compose(node.index, index)) if isinstance(node, View) else (node, index)


def subscript_at(node: Indexing, index: Index) -> Index:
    """The position in its first operand."""
    positions, subscript = iter(node.positions), []
    for item, extent in zip(node.index, node.source.shape, strict=True):
        if item is None:
            subscript.append(ix.Loaded(*through_view(next(positions), index), extent).value)
        else:
            subscript.append(ix.substitute(item, index))
    return tuple(subscript)


def operand_address(operand: Node, index: Index, stored: Container[Node]) -> tuple[Node, Size]:
    """The buffer and the place, for an operand that only picks elements."""
    if isinstance(operand, Gather) and operand not in stored:
        node, index = through_view(operand.source, subscript_at(operand, index))
    else:
        node, index = through_view(operand, index)
    return node, address(node, index)


def parts_at(node: Concat, index: Index) -> Iterator[tuple[Node, Index, Size]]:
    """Each part that may hold this element, with the position in it, and where it ends."""
    position = index[node.axis]
    start: Size = 0
    low, high = ix.bounds(position)
    for part in node.operands:
        length = part.shape[node.axis]
        end = start + length
        if not (ix.is_at_most(end, low) or ix.is_at_most(high + 1, start)):
            yield part, replaced(index, node.axis, ix.guarded(position - start, length)), end
        start = end


def domain_of(node: Node) -> Shape:
    """What its work ranges over."""
    return node.operands[1].shape if isinstance(node, Scatter) else node.shape


def operands_at(node: Node, index: Index) -> list[Element]:
    """What one element of its domain is made from."""
    match node:
        case View():
            return [through_view(node, index)]
        case Concat():
            return [(part, position) for part, position, _ in parts_at(node, index)]
        case Scatter() | Write():
            return [(operand, index) for operand in node.operands[1:]]
        case Indexing():
            return [(node.source, subscript_at(node, index)), *((operand, index) for operand in node.positions)]
        case Reduce():
            return [(node.source, (*index, *ix.axes(node.source.shape[-1:], "k")))]
    return [(operand, index) for operand in node.operands]


def reads(node: Node, index: Index, statements: Container[Node]) -> list[Element]:
    """The elements of inputs and statements that one of its own needs, through all that is inlined."""
    found, seen, pending = [], set(), operands_at(node, index)[::-1]
    while pending:
        if (element := pending.pop()) not in seen:
            seen.add(element)
            if element[0] in statements:
                found.append(element)
            else:
                pending += operands_at(*element)[::-1]
    return found
