"""Chooses the nodes that are worked out once, and may be stored. Every other is inlined wherever it is used."""

from collections import Counter, defaultdict
from typing import Any

from emmy.graph.ir import index as ix
from emmy.graph.ir.access import domain_of, layouts_of, operand_address, reads
from emmy.graph.ir.builder import Builder
from emmy.graph.ir.index import axes, nominal
from emmy.graph.ir.nodes import (
    Call,
    Copy,
    Graph,
    Inlined,
    Node,
    Pointwise,
    Product,
    Reduce,
    Result,
    Scatter,
    View,
    Write,
    beneath,
    home,
    in_order,
    is_float,
)

_MOST_INLINED = 32  # operations
_SLIGHT = 12  # so few operations are done again, for users that are as many times larger
_DEAR = frozenset({"cos", "erf", "exp", "log", "pow", "sin", "softplus", "tan", "tanh"})


def update_in_place(graph: Graph) -> list[Node]:
    """The effects. A scatter goes straight into the input that it ends up in, if nothing needs the old values."""
    order = in_order([*graph.effects, *graph.outputs])
    uses = Counter(operand for node in order for operand in node.operands) + Counter(graph.outputs)
    effects = []
    for effect in graph.effects:
        if isinstance(effect, Write) and isinstance(scatter := effect.operands[1], Scatter):
            target, copy = effect.source, scatter.source
            if isinstance(copy, Copy) and copy.source is target and uses[target] == 2 and not copy.is_claimed:
                scatter.operands, effect = (target, *scatter.operands[1:]), scatter
        effects.append(effect)
    return effects


def choose_statements(roots: list[Node]) -> dict[Node, None]:
    """In the order of the program, with the inputs."""
    order = in_order(roots)
    needed = set(roots)
    for node in order:
        if isinstance(node, Product | Call):
            node.operands = tuple(_in_memory(node, number, needed) for number in range(len(node.operands)))
    order = in_order(roots)
    chosen = _worth_keeping(order, needed)
    _isolate_writes([node for node in roots if isinstance(node, Write)], chosen)
    return dict.fromkeys(node for node in in_order(roots) if node in chosen)


def _in_memory(user: Node, number: int, needed: set[Node]) -> Node:
    """The operand, or a copy of it if no strides describe it."""
    operand = user.operands[number]
    is_matrix = isinstance(user, Product) and number < 2
    owner = home(beneath(operand))
    for strides in [owner.strides] if owner.strides is not None else [*layouts_of(owner), None]:
        owner.strides = strides  # its first reader chooses how it lies
        if stored := _strided_source(operand, is_matrix, may_vary=is_matrix and len(user.operands) == 2):
            break
    if stored is None:
        stored = operand = Builder().copy(operand)
        operand.serial = user.serial
    needed.add(stored)
    return operand


def _strided_source(operand: Node, is_matrix: bool, may_vary: bool) -> Node | None:
    """With `may_vary`, the first axis may pick its matrices in any way, as a token picks its experts' weights."""
    if not (isinstance(operand, View) or is_matrix):
        return operand
    index = axes(operand.shape)
    free = ix.variables_of(index[0]) if may_vary else frozenset()
    for stored in ((), (operand,)):
        node, place = operand_address(operand, index, stored)
        parts: dict[Any, ix.Size] = ix.linear(place)[0]
        is_strided = all(isinstance(part, ix.Variable) or (may_vary and part.variables <= free) for part in parts)
        steps = [parts.get(atom, 0) for atom in map(ix.atom_of, index[1:]) if atom]
        suits_tiles = not is_matrix or (0 not in steps and (1 in steps or len(steps) < 2))
        is_a_small_part = isinstance(node, Inlined) and 4 * nominal(operand.size) < nominal(node.size)
        if is_strided and suits_tiles and not is_a_small_part:
            return node
    return None


def _worth_keeping(order: list[Node], needed: set[Node]) -> set[Node]:
    uses: dict[Node, set[tuple[Node, Node | None]]] = defaultdict(set)  # each user, with the way by which it comes
    repeated: set[Node] = set()
    for node in reversed(order):
        for operand in node.operands:
            is_transparent = _is_free(node) and node not in needed
            way = operand if isinstance(operand, View) else None
            uses[operand] |= {(user, old or way) for user, old in uses[node]} if is_transparent else {(node, way)}
            if (is_transparent and node in repeated) or (
                isinstance(node, View) and nominal(node.size) > nominal(operand.size)
            ):
                repeated.add(operand)
    chosen, reaches = set[Node](), _reaches(order, needed)
    work: dict[Node, int] = {}
    reads_memory: set[Node] = set()
    dear: set[Node] = set()
    for node in order:
        inlined = [operand for operand in node.operands if operand not in chosen]
        work[node] = (not _is_free(node)) + sum(work[operand] for operand in inlined)
        if len(inlined) < len(node.operands) or not reads_memory.isdisjoint(inlined):
            reads_memory.add(node)
        if not dear.isdisjoint(inlined) or (isinstance(node, Pointwise) and node.operation in _DEAR):
            dear.add(node)
        is_slight = work[node] <= _SLIGHT and _SLIGHT * nominal(node.size) <= reaches.get(node, 0)
        is_shared = len(uses[node]) > 1 and ((node in reads_memory and not is_slight) or node in dear)
        is_costly = is_shared or work[node] > _MOST_INLINED or (node in dear and node in repeated)
        is_bias = isinstance(node, Pointwise) and node.follows_source
        if node in needed or not isinstance(node, Inlined) or is_bias or (is_costly and not _is_free(node)):
            chosen.add(node)
    return chosen


def _reaches(order: list[Node], needed: set[Node]) -> dict[Node, int]:
    """For each node, the fewest elements of a kernel that would work it out again."""
    reaches: dict[Node, int] = {}
    for node in reversed(order):
        own = nominal(ix.product(node.source.shape if isinstance(node, Reduce) else domain_of(node)))
        is_inlined = isinstance(node, Pointwise | View) and node not in needed
        reach = reaches.get(node, own) if is_inlined else own
        for operand in node.operands:
            reaches[operand] = min(reach, reaches.get(operand, reach))
    return reaches


def _is_free(node: Node) -> bool:
    """A view, or a cast that only widens."""
    if isinstance(node, Pointwise) and node.operation == "cast":
        return node.dtype.bits > node.source.dtype.bits and is_float(node.dtype) == is_float(node.source.dtype)
    return isinstance(node, View)


def _isolate_writes(writes: list[Write], chosen: set[Node]) -> None:
    """A write may read the element that it overwrites. Any other that is to be overwritten is read beforehand."""
    targets = {write.source for write in writes}
    for write in writes:
        index = axes(write.shape)
        elements = [element for element in reads(write, index, chosen) if element != (write.source, index)]
        # A foreign result may be a view of an input.
        if any(node in targets or (isinstance(node, Result) and not node.is_handed) for node, _ in elements):
            copy = Builder().copy(write.operands[1])
            copy.serial = min(other.serial for other in writes) - 1
            write.operands = write.source, copy
            chosen.add(copy)
