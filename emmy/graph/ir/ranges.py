"""The least and the greatest value of an integer tensor. An index that is sure to be in range needs no check."""

from emmy.graph.ir.index import Size, bounds, divide, is_at_most
from emmy.graph.ir.nodes import Concat, Constant, Gather, Iota, Node, Pointwise, Scatter, View

Range = tuple[Size, Size]


def range_of(node: Node) -> Range | None:
    match node:
        case Constant(value=int(number)):
            return int(number), int(number)
        case Iota():
            return bounds(node.formula)
        case View() | Gather():
            return node.source.range
        case Concat():
            return _union(node.operands)
        case Scatter(adds=False):
            return _union(node.operands[:2])
        case Pointwise():
            return _of_operation(node)
    return None


def lies_in(x: Node, low: Size, high: Size) -> bool:
    return x.range is not None and is_at_most(low, x.range[0]) and is_at_most(x.range[1], high)


def _of_operation(node: Pointwise) -> Range | None:
    first, last = node.operands[0].range, node.operands[-1].range
    match node.operation:
        case "where":
            return _union(node.operands[1:])
        case "cast" if node.dtype.kind == "int" and node.dtype.bits > node.source.dtype.bits:
            return first
        case "floor_divide" if first and last and last[0] == last[1] and is_at_most(1, last[0]):
            return divide(first[0], last[0])[0], divide(first[1], last[0])[0]
        case "remainder" if last and is_at_most(1, last[0]):
            return 0, last[1] - 1
        case "maximum" | "minimum" if last:
            low, high = first or node.dtype.limits
            if node.operation == "maximum":
                return last[0], _greater(high, last[1], otherwise=node.dtype.limits[1])
            return -_greater(-low, -last[0], otherwise=-node.dtype.limits[0]), last[1]
    return None


def _greater(x: Size, y: Size, otherwise: Size) -> Size:
    return y if is_at_most(x, y) else x if is_at_most(y, x) else otherwise


def _union(nodes: tuple[Node, ...]) -> Range | None:
    ranges = [node.range for node in nodes if node.range]
    if len(ranges) < len(nodes):
        return None
    (low, high), (least, most) = ranges[0], nodes[0].dtype.limits
    for other_low, other_high in ranges[1:]:
        low, high = -_greater(-low, -other_low, otherwise=-least), _greater(high, other_high, otherwise=most)
    return low, high
