"""Gives every tile a layout.

Tiles that element-wise operations, loops and branches tie together form a group with one layout. Products anchor
their groups; layouts spread from there through movement and reductions; the largest group that is left gets a
layout that suits its memory accesses, and spreads in turn. Tiles made from indices and scalars alone belong to no
group: `placement.py` computes them again in whatever layout they are wanted.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence

from emmy.ir.access import Access
from emmy.ir.core import Op, Value
from emmy.ir.layout import LANES, Layout, WarpTiling, coalesced_layout, power_of_two_above
from emmy.ir.ops import (
    Bincount,
    CombineParts,
    Dot,
    Elementwise,
    FromShared,
    If,
    Iota,
    Loop,
    Move,
    Permute,
    Rearrange,
    Reduce,
    Take,
    ThreadAccess,
    Write,
)
from emmy.ir.program import Program
from emmy.passes.layout.warps import LARGEST_TILE, left_comes_from_shared, tile_accumulator
from emmy.passes.select.tma_rules import inner_span

Node = Value | ThreadAccess  # an access is a node itself, as it may have no tile but recomputed ones


def layout_for_access(access: Access, warps: int, widest_bytes: int = 0, reduced: Collection[int] = ()) -> Layout:
    index = inner_span(access)
    if index is None or index.tile_axis is None:
        return plain_layout(access.shape, warps, len(access.shape) - 1, 1)
    size = access.array.dtype.bytes
    vector = access.array.type.alignment // max(size, widest_bytes)
    if reduced and index.tile_axis not in reduced:
        kept = math.prod(length for axis, length in enumerate(access.shape) if axis not in reduced)
        vector //= 2 if vector * size == 16 and 2 * kept == vector * LANES * warps else 1  # so no two warps share a sum
    return plain_layout(access.shape, warps, index.tile_axis, vector, reduced)


def plain_layout(
    shape: tuple[int, ...], warps: int, inner_axis: int = -1, vector: int = 4, reduced: Collection[int] = ()
) -> Layout:
    inner_axis %= len(shape)
    share = power_of_two_above(math.prod(shape) // (LANES * warps))  # no wider than keeps every thread busy
    return coalesced_layout(shape, inner_axis, math.gcd(max(vector, 1), share, shape[inner_axis]), warps, reduced)


class Layouts:
    """`layouts[node]`, for every tile that is not in `recomputed`, and every access."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.recomputed: set[Value] = set()
        self.parents: dict[Node, Node] = {}
        self.chosen: dict[Node, Layout] = {}
        self.links: dict[Node, list[tuple[Node, Callable[[Layout], Layout | None]]]] = defaultdict(list)
        ops = list(program.body.walk())
        self.depths = Counter(op for loop in program.ops(Loop) for op in loop.body.walk())
        self.folds: dict[Node, list[Reduce | Permute]] = defaultdict(list)  # that work along one of a tile's axes
        for op in ops:
            self._tie(op)
            if isinstance(op, Reduce | Permute):
                self.folds[op.source].append(op)
        for op in ops:
            self._link(op)
        self._spread(
            [(op.result, tile_accumulator(program.schedule, op.result.shape).layout) for op in program.ops(Dot)]
        )
        for dot in program.ops(Dot):
            self._keep_in_registers(dot)
            wanted = tile_accumulator(program.schedule, dot.result.shape).scale_layouts([it.shape for it in dot.scales])
            self._spread(
                [(scale, layout) for scale, layout in zip(dot.scales, wanted, strict=True) if self._held(scale)]
            )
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
        return isinstance(node, ThreadAccess) or (node.is_register_tile and node not in self.recomputed)

    def _tie(self, op: Op) -> None:
        if self._can_recompute(op):
            self.recomputed.add(op.result)
            return
        for nodes in self._ties(op):
            roots = [self._root(node) for node in nodes if self._held(node)]
            self.parents.update(dict.fromkeys(roots, roots[0]) if roots else {})

    def _can_recompute(self, op: Op) -> bool:
        from_nothing = isinstance(op, Iota) or (isinstance(op, Rearrange) and not op.source.shape)
        simple = from_nothing or isinstance(op, Elementwise) or (isinstance(op, Move) and op.keeps_axes)
        free = all(not value.shape or value in self.recomputed for value in op.operands)
        return simple and free and op.result.is_register_tile

    def _ties(self, op: Op) -> Iterator[Sequence[Node]]:
        if isinstance(op, Elementwise):
            yield [*op.operands, op.result]
        elif isinstance(op, ThreadAccess) and op.shape:
            yield [op, *op.operands[1:], *op.results]
        elif isinstance(op, Dot):
            yield [op.acc, op.result]
        elif isinstance(op, Loop):
            yield from op.carried
        elif isinstance(op, Take):
            yield [op.indices, op.result]
        elif isinstance(op, Bincount):
            yield from (op.operands, op.results)
        elif isinstance(op, CombineParts):
            yield from zip(op.values, op.results, strict=True)
        elif isinstance(op, If):
            for number, result in enumerate(op.results):
                yield [result, *(region.results[number] for region in op.regions)]
        else:
            yield from ([result] for result in op.results)

    def _link(self, op: Op) -> None:
        if not isinstance(op, Move | Reduce):
            return
        for source in op.operands:
            if self._held(source) and self._held(op.result):
                one = op.unbound().bind([source], [op.result.type])
                self.links[self._root(source)].append((op.result, one.result_layout))
                self.links[self._root(op.result)].append((source, one.source_layout))

    def _spread(self, seeds: list[tuple[Node, Layout]]) -> None:
        pending: deque[tuple[Node, Layout | None]] = deque(seeds)
        while pending:
            node, layout = pending.popleft()
            root = self._root(node)
            if layout is not None and root not in self.chosen:
                self.chosen[root] = layout
                pending.extend((other, derive(layout)) for other, derive in self.links[root])

    def _keep_in_registers(self, dot: Dot) -> None:
        """A left operand that is worked out from shared memory can be read in the fragments that the product takes."""
        x, tiling = dot.x, tile_accumulator(self.program.schedule, dot.result.shape)
        if self._held(x) and tiling.warps_n == 1 and left_comes_from_shared(dot):
            self._spread([(x, WarpTiling.covering(x.shape, tiling.warps_m, 1).layout)])

    def _groups_by_size(self) -> list[list[Node]]:
        groups = defaultdict(list)
        for node in list(self.parents):
            groups[self._root(node)].append(node)
        return sorted(groups.values(), key=lambda members: -math.prod(members[0].shape))

    def _default(self, members: list[Node]) -> Layout:
        warps = self.program.schedule.warps
        folds = [op for node in members for op in self.folds[node]]
        reduced, depth = {op.axis for op in folds}, max((self.depths[op] for op in folds), default=0)
        # What is done once, outside the loop that reduces the tile, counts for little.
        accesses = [
            it for it in members if isinstance(it, ThreadAccess) and inner_span(it.access) and self.depths[it] >= depth
        ]
        if accesses:
            # A badly coalesced store costs more than such a load. Mixed widths take the widest type's vector.
            leader = max(accesses, key=lambda op: (isinstance(op, Write), op.array.type.alignment)).access
            return layout_for_access(leader, warps, max(op.array.dtype.bytes for op in accesses), reduced)
        for node in members:
            if isinstance(node, Value) and (op := node.made_by(FromShared)):
                return plain_layout(node.shape, warps, op.source.type.inner_axis, node.dtype.count_in(16))
        gathers = any(isinstance(node, ThreadAccess) and self.depths[node] >= depth for node in members)
        free = [axis for axis, length in enumerate(members[0].shape) if axis not in reduced and length > 1]
        if reduced and not gathers and (count := math.prod(members[0].shape[axis] for axis in free)) >= LANES:
            if count >= LANES * warps:
                return plain_layout(members[0].shape, warps, free[-1], 1, reduced)
            scanned = {op.axis for op in folds if isinstance(op, Permute)}
            summed = reduced - scanned
            share = count * math.prod(members[0].shape[axis] for axis in summed) // (LANES * warps)
            if scanned and summed and share:  # a scan across threads costs far more than a sum
                return plain_layout(members[0].shape, warps, max(summed), share, scanned)
            return plain_layout(members[0].shape, warps, max(reduced), LARGEST_TILE, reduced)  # lanes share the axis
        return plain_layout(members[0].shape, warps, vector=1 if gathers else 4)
