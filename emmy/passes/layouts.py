"""Gives every tile a layout.

Tiles that element-wise operations, loops and branches tie together form a group with one layout. Products anchor
their groups; layouts spread from there through movement and reductions; the largest group that is left gets a
layout that suits its memory accesses, and spreads in turn. Tiles made from indices and scalars alone belong to no
group: `place_tiles` computes them again in whatever layout they are wanted.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from emmy.ir.access import Access
from emmy.ir.core import Op, Program, Value
from emmy.ir.dead_code import carried
from emmy.ir.kinds import MOVEMENT
from emmy.ir.layout import LANES, Layout, WarpTiling, coalesced_layout, power_of_two_above
from emmy.ir.scalar import ELEMENTWISE
from emmy.ir.types import TileType
from emmy.passes.tma_rules import inner_span
from emmy.passes.warps import is_computed_from_shared, tile_accumulator

ACCESSES = ("load", "store", "atomic_add")
Node = Value | Op  # an access is a node itself, as it may have no tile but recomputed ones


def is_tile(value: Value) -> bool:
    return isinstance(value.type, TileType) and bool(value.shape) and not value.made_by("block")


def source_layout(op: Op, result: Layout) -> Layout | None:
    """A layout of the first operand from which this movement is free, if there plainly is one."""
    source = op.operands[0].shape
    if op.kind == "broadcast":
        return result.with_axes(len(source), lambda axis: axis if source[axis] > 1 else None)
    if op.kind == "transpose":
        return result.with_axes(len(source), op.attrs["axes"].__getitem__)
    if op.kind == "reshape":
        return _across_unit_axes(result, op.result.shape, source)
    return result.resized(source) if op.kind == "concat" else None


def result_layout(op: Op, source: Layout) -> Layout | None:
    shape = op.result.shape
    if op.kind == "reduce":
        return source.without_axis(op.attrs["axis"])
    if op.kind == "transpose":
        return source.with_axes(len(shape), op.attrs["axes"].index)
    if op.kind == "reshape":
        return _across_unit_axes(source, op.operands[0].shape, shape)
    return source.resized(shape) if op.kind in ("slice", "concat") else None


def _across_unit_axes(layout: Layout, old: tuple[int, ...], new: tuple[int, ...]) -> Layout | None:
    before, after = ([axis for axis, length in enumerate(shape) if length > 1] for shape in (old, new))
    if [old[axis] for axis in before] != [new[axis] for axis in after]:
        return None
    return layout.with_axes(len(new), dict(zip(before, after, strict=True)).get)


def layout_for_access(access: Access, warps: int, widest_bytes: int = 0) -> Layout:
    index = inner_span(access)
    if index is None or index.tile_axis is None:
        return plain_layout(access.shape, warps, len(access.shape) - 1, 1)
    size = access.array.dtype.bytes
    return plain_layout(access.shape, warps, index.tile_axis, access.array.type.alignment // max(size, widest_bytes))


def plain_layout(shape: tuple[int, ...], warps: int, inner_axis: int = -1, vector: int = 4) -> Layout:
    inner_axis %= len(shape)
    share = power_of_two_above(math.prod(shape) // (LANES * warps))  # no wider than keeps every thread busy
    return coalesced_layout(shape, inner_axis, math.gcd(max(vector, 1), share, shape[inner_axis]), warps)


class Layouts:
    """`layouts[node]`, for every tile that is not in `recomputed`, and every access."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.recomputed: set[Value] = set()
        self.parents: dict[Node, Node] = {}
        self.chosen: dict[Node, Layout] = {}
        self.links: dict[Node, list[tuple[Node, Callable[[Layout], Layout | None]]]] = defaultdict(list)
        ops = list(program.body.walk())
        for op in ops:
            self._tie(op)
        for op in ops:
            self._link(op)
        self._spread([(op.result, tile_accumulator(program, op.result.shape).layout) for op in program.ops("dot")])
        for dot in program.ops("dot"):
            self._keep_in_registers(dot)
        for members in self._groups_by_size():
            if self._root(members[0]) not in self.chosen:
                self._spread([(members[0], self._default(members))])

    def __getitem__(self, node: Node) -> Layout:
        return self.chosen[self._root(node)]

    def _root(self, node: Node) -> Node:
        while (parent := self.parents.setdefault(node, node)) is not node:
            self.parents[node] = node = self.parents[parent]
        return node

    def _held(self, node: Node) -> bool:
        return isinstance(node, Op) or (is_tile(node) and node not in self.recomputed)

    def _tie(self, op: Op) -> None:
        if self._can_recompute(op):
            self.recomputed.add(op.result)
            return
        for nodes in self._ties(op):
            roots = [self._root(node) for node in nodes if self._held(node)]
            self.parents.update(dict.fromkeys(roots, roots[0]) if roots else {})

    def _can_recompute(self, op: Op) -> bool:
        if op.kind == "reshape" and op.operands[0].shape and op.result.shape:
            simple = _across_unit_axes(Layout(0, ()), op.result.shape, op.operands[0].shape) is not None
        else:
            simple = op.kind in ELEMENTWISE or op.kind in ("iota", "broadcast", "transpose", "reshape")
        free = all(not value.shape or value in self.recomputed for value in op.operands)
        return simple and free and is_tile(op.result)

    def _ties(self, op: Op) -> Iterator[Sequence[Node]]:
        if op.kind in ELEMENTWISE:
            yield [*op.operands, op.result]
        elif op.kind in ACCESSES and op.attrs["shape"]:
            yield [op, *op.operands[1:], *op.results]
        elif op.kind == "dot":
            yield [op.operands[2], op.result]
        elif op.kind == "for":
            yield from carried(op)
        elif op.kind == "if":
            for number, result in enumerate(op.results):
                yield [result, *(region.results[number] for region in op.regions)]
        else:
            yield from ([result] for result in op.results)

    def _link(self, op: Op) -> None:
        if op.kind not in MOVEMENT and op.kind != "reduce":
            return
        for source in op.operands:
            if self._held(source) and self._held(op.result):
                one = Op(op.kind, [source], op.attrs, [op.result.type])
                self.links[self._root(source)].append((op.result, partial(result_layout, one)))
                self.links[self._root(op.result)].append((source, partial(source_layout, one)))

    def _spread(self, seeds: list[tuple[Node, Layout]]) -> None:
        pending: deque[tuple[Node, Layout | None]] = deque(seeds)
        while pending:
            node, layout = pending.popleft()
            root = self._root(node)
            if layout is not None and root not in self.chosen:
                self.chosen[root] = layout
                pending.extend((other, derive(layout)) for other, derive in self.links[root])

    def _keep_in_registers(self, dot: Op) -> None:
        """A left operand that is worked out from shared memory can be read in the fragments that the product takes."""
        x, tiling = dot.operands[0], tile_accumulator(self.program, dot.result.shape)
        if self._held(x) and tiling.warps_n == 1 and is_computed_from_shared(x):
            self._spread([(x, WarpTiling.covering(x.shape, tiling.warps_m, 1).layout)])

    def _groups_by_size(self) -> list[list[Node]]:
        groups = defaultdict(list)
        for node in list(self.parents):
            groups[self._root(node)].append(node)
        return sorted(groups.values(), key=lambda members: -math.prod(_shape(members[0])))

    def _default(self, members: list[Node]) -> Layout:
        warps = self.program.attrs["warps"]
        accesses = [node for node in members if isinstance(node, Op) and inner_span(Access.of(node))]
        if accesses:
            # A badly coalesced store costs more than such a load. Mixed widths take the widest type's vector.
            leader = Access.of(max(accesses, key=lambda op: (op.kind != "load", op.operands[0].type.alignment)))
            return layout_for_access(leader, warps, max(op.operands[0].dtype.bytes for op in accesses))
        for node in members:
            if isinstance(node, Value) and (op := node.made_by("from_shared")):
                return plain_layout(node.shape, warps, op.operands[0].type.inner_axis, 16 // node.dtype.bytes)
        gathers = any(isinstance(node, Op) for node in members)
        return plain_layout(_shape(members[0]), warps, vector=1 if gathers else 4)


def _shape(node: Node) -> tuple[int, ...]:
    return node.attrs["shape"] if isinstance(node, Op) else node.shape
