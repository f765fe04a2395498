"""Works out only what is used. A view that takes a part of a result moves up to the operands.

So the last token's logits need the last layer's products for that token alone. And where the two halves of a product
are used apart, each becomes a product of its own, whose sums can meet in registers.
"""

from collections import defaultdict

from emmy.graph.ir import index as ix
from emmy.graph.ir.builder import Builder, replaced
from emmy.graph.ir.index import Size, axes, nominal
from emmy.graph.ir.nodes import Node, Pointwise, Product, Reduce, View, in_order

_MOST_OF_A_PART = 0.5


def narrow(roots: list[Node]) -> None:
    users: dict[Node, list[Node]] = defaultdict(list)
    order, used = in_order(roots), set(roots)
    old = set(order)

    def note_uses(node: Node) -> None:
        for operand in node.operands:
            is_new = operand not in used
            used.add(operand)
            users[operand].append(node)
            if is_new and (isinstance(operand, View) or operand not in old):
                note_uses(operand)

    for root in roots:
        if isinstance(root, View):
            note_uses(root)
    kept = set(roots)
    for node in reversed(order):
        if node in used and not isinstance(node, View):
            for part in (node not in kept and _parts(node, users[node])) or [node]:
                note_uses(part)


def _parts(node: Node, users: list[Node]) -> list[Node]:
    """The nodes that stand in for it, with its users changed to match; or none."""
    views = [user for user in dict.fromkeys(users) if isinstance(user, View)]
    if not isinstance(node, Pointwise | Reduce | Product) or not all(isinstance(user, View) for user in users):
        return []
    for axis, length in enumerate(node.shape):
        selections = {view: _selection(view.index[axis]) for view in views}
        distinct = dict.fromkeys(selection[:2] for selection in selections.values() if selection)
        if None in selections.values() or not _is_worth_it(node, axis, list(distinct), length):
            continue
        parts = {selection: _restricted(node, axis, *selection) for selection in distinct}
        for view, selection in selections.items():
            assert selection is not None
            view.operands, view.index = (parts[selection[:2]],), replaced(view.index, axis, selection[2])
        return list(parts.values())
    return []


def _selection(position: Size) -> tuple[Size, Size, Size] | None:
    """How many places it takes; which the n-th of those is, with n as the first axis; and its own n."""
    parts, first = ix.linear(position)
    if not all(isinstance(part, ix.Variable) for part in parts):
        return None
    ordered = sorted(parts, key=lambda part: -nominal(parts[part]))
    shape = tuple(part.extent for part in ordered)
    count = ix.product(shape)
    place = first + ix.offset_of(ix.unflatten(axes((count,))[0], shape), tuple(parts[part] for part in ordered))
    return count, place, ix.flatten(tuple(part.value for part in ordered), shape)


def _is_worth_it(node: Node, axis: int, selections: list[tuple[Size, Size]], length: Size) -> bool:
    is_last = axis == len(node.shape) - 1
    are_runs = all(not ix.variables_of(place - axes((count,))[0]) for count, place in selections)
    if isinstance(node, Product):
        if axis == 0 or (not are_runs if is_last else node.is_grouped):
            return False
        if any(node.operands[number].shape[axis] != length for number in node.operands_along(axis)):
            return False  # a part might cut a block of scales
    if len(selections) == 1:
        return nominal(selections[0][0]) <= _MOST_OF_A_PART * nominal(length)
    are_halves = len(selections) == 2 and all(2 * count == length for count, _ in selections)
    return is_last and are_runs and are_halves and not isinstance(node, Reduce)


def _restricted(node: Node, axis: int, count: Size, place: Size) -> Node:
    builder = Builder()

    def part_of(x: Node) -> Node:
        shape = replaced(x.shape, axis, count)
        return builder.view(x, shape, replaced(axes(shape), axis, ix.substitute(place, (axes(shape)[axis],))))

    operands = list(node.operands)
    for number in node.operands_along(axis) if isinstance(node, Product) else range(len(operands)):
        operands[number] = part_of(operands[number])
    part = type(node)(replaced(node.shape, axis, count), node.dtype, tuple(operands), *node.attributes)
    part.name, part.serial, part.range = node.name, node.serial, node.range
    for operand in operands:
        operand.serial = min(operand.serial, node.serial)
    return part
