"""Writes a kernel of rows.

It starts with one flat axis for the rows. Where an address divides a variable, the variable is split, and the body is
worked out again. The axes along which memory is contiguous then become the tile's.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import emmy
from emmy.graph.fusion.groups import Placement, Rows
from emmy.graph.fusion.schedule import Schedule
from emmy.graph.ir import index as ix
from emmy.graph.ir.builder import replaced
from emmy.graph.ir.index import Index, Position, Size, Variable, nominal
from emmy.graph.ir.nodes import Concat, Node, Reduce, Scan
from emmy.graph.writing import operations, terms
from emmy.graph.writing.body import Body, Parameters, identity_of
from emmy.graph.writing.kernel import Kernel, title_of
from emmy.graph.writing.terms import ATOM, Axis, Fold, Names, RunningSum, Term

_TILE, _LARGEST_TILE, _SIDE = 2048, 16384, 64  # elements
_MOST_AXES = 6
_MOST_PIECES = 4
_BLOCKS_TO_FILL = 64


@dataclass
class _Choices:
    splits: dict[Position, Size] = field(default_factory=dict)  # the extent of each one's low digit
    cuts: dict[tuple[Node, int], set[int]] = field(default_factory=dict)  # a store is made in pieces between these
    halved: set[Size] = field(default_factory=set)  # the lengths that are cut in the middle
    sizes: dict[Variable, int] = field(default_factory=dict)  # of the grid's tiles
    ranks: dict[Variable, int] = field(default_factory=dict)


def write_rows(group: Rows, schedule: Schedule) -> Kernel:
    choices = _Choices()
    while (body := _RowsBody(group, schedule, choices)).refine():
        pass
    if sizes := body.contiguous_tiles():
        choices.sizes |= sizes
        body = _RowsBody(group, schedule, choices)
    if sizes := body.filling_tiles():
        choices.sizes |= sizes
        body = _RowsBody(group, schedule, choices)
    choices.ranks = body.memory_order()
    return _RowsBody(group, schedule, choices).kernel()


class _RowsBody(Body):
    def __init__(self, group: Rows, schedule: Schedule, choices: _Choices) -> None:
        super().__init__(Parameters(Names()), group.placements, schedule)
        self.group, self.choices, self.has_new_cuts = group, choices, False
        self.grid: list[Axis] = []
        self.largest = 1  # elements in a tile
        self._depth = 0  # of reductions
        self.scanned: set[Variable] = set()
        self._cuttable: dict[Size, tuple[Node, int]] = {}
        row = self._grid_axes("r", group.count)
        self.stores = []
        for node, placement in group.placements.items():
            for index in self._pieces(node, placement, row) if node in self.stored else ():
                self.stores.append(self.store(node, index))

    def _grid_axes(self, name: str, extent: Size) -> Size:
        if extent == 1:
            return 0
        variable = Variable(name, extent)
        if (low := self.choices.splits.get(variable)) is not None:
            return self._grid_axes(f"{name}h", _quotient(extent, low)) * low + self._grid_axes(f"{name}l", low)
        self.axes[variable] = Axis(variable, "", "grid", self.choices.sizes.get(variable), self._rank(variable))
        self.grid.append(axis := self.axes[variable])
        stem = "rows" if axis.size else "row"
        axis.name = self.parameters.names.new(stem if len(self.grid) == 1 else f"{stem}_{len(self.grid)}")
        axis.constant = self.parameters.names.new(axis.name.upper()) if axis.size else ""
        return variable.value

    def _rank(self, variable: Variable) -> int:
        return self.choices.ranks.get(variable, len(self.axes))

    def _inner(self, extent: Size, beside: frozenset[Variable], may_split: bool = True) -> Size:
        """A position along `extent`. Statements share their variables, and so their loads, where they can."""
        if extent == 1:
            return 0
        held = math.prod(self.axes[variable].size or 1 for variable in beside)
        tiled = sum(self.axes[variable].size is not None for variable in beside)
        is_whole = isinstance(extent, int) and extent * held <= _LARGEST_TILE and tiled < _MOST_AXES
        room = max(_TILE * 2 // held, 1) if tiled < _MOST_AXES else 1
        size = nominal(extent) if is_whole else min(_floor_power(room), _ceil_power(2 * nominal(extent)))
        size = size if may_split else max(size, 2)
        kind = "s" if not may_split else "i" if is_whole else f"loop{self._depth}_"  # nested loops need their own names
        variables = (Variable(f"{kind}{n}_{size}", extent) for n in range(len(beside) + 1))
        variable = next(variable for variable in variables if variable not in beside)
        if may_split and (low := self.choices.splits.get(variable)) is not None:
            fine = self._inner(low, beside)
            return self._inner(_quotient(extent, low), beside | ix.variables_of(fine)) * low + fine
        if variable not in self.axes:
            way = "whole" if is_whole else "loop"
            axis = Axis(variable, "", way, size if size != 1 else None, self._rank(variable))
            axis.name = "" if is_whole else self.parameters.names.new("cols" if axis.size else "col")
            self.axes[variable] = axis
        if not may_split:
            self.scanned.add(variable)
        self.largest = max(self.largest, held * (self.axes[variable].size or 1))
        return variable.value

    def _pieces(self, node: Node, placement: Placement, row: Size) -> Iterator[Index]:
        cut = placement.cut(node)
        assert cut is not None
        across, within = cut
        outer = ix.unflatten(row, tuple(across[axis] for axis in placement.order))
        index = tuple(outer[placement.order.index(axis)] * within[axis] for axis in range(len(across)))

        def extended(index: Index, axes: tuple[int, ...]) -> Iterator[Index]:
            if not axes:
                yield index
                return
            axis, is_scanned = axes[-1], isinstance(node, Scan) and axes[-1] == len(index) - 1
            edges = [0, *sorted(self.choices.cuts.get((node, axis), ())), within[axis]]
            for start, stop in itertools.pairwise(edges):
                position = self._inner(stop - start, ix.variables_of(row, *index), may_split=not is_scanned)
                if isinstance(ix.atom_of(position), Variable) and len(edges) == 2 and not is_scanned:
                    self._cuttable[position] = node, axis
                yield from extended(replaced(index, axis, index[axis] + start + position), axes[:-1])
                self._cuttable.pop(position, None)

        return extended(index, placement.order)

    def work_out(self, node: Node, index: Index) -> Term:
        if isinstance(node, Reduce):
            return self._reduction(node, index)
        if isinstance(node, Scan):
            axis = self.axes[next(iter(ix.variables_of(index[-1])))]
            wide = emmy.f32 if node.dtype.is_float else emmy.i64
            values = terms.filling(terms.converted(self.value(node.source, index), wide), [axis])
            if axis.kind == "loop":
                return RunningSum("", [values], wide, values.axes)
            return Term("emmy.cumsum({}, -1)", [values], wide, values.axes)
        if isinstance(node, Concat):
            self._note_cuts(node, index[node.axis])
        return super().work_out(node, index)

    def _note_cuts(self, node: Concat, position: Size) -> None:
        """A store that is made part by part needs no choice between the parts."""
        lengths = [length for part in node.operands if isinstance(length := part.shape[node.axis], int)]
        if position in self._cuttable and len(node.operands) == len(lengths) <= _MOST_PIECES:
            extent = ix.bounds(position)[1] + 1
            if cuts := {edge for edge in itertools.accumulate(lengths[:-1]) if ix.is_at_most(edge + 1, extent)}:
                self.choices.cuts.setdefault(self._cuttable[position], cuts)
                if len(cuts) == 1 and 2 * min(cuts) == extent:
                    self.choices.halved.add(extent)
                self.has_new_cuts = True

    def _reduction(self, node: Reduce, index: Index) -> Term:
        self._depth += 1
        length = node.source.shape[-1]
        half = length // 2 if length in self.choices.halved else 0  # the halves are loaded anyway
        position = self._inner(length - half, ix.variables_of(*index))
        axes = sorted((self.axes[variable] for variable in ix.variables_of(position)), key=lambda axis: axis.rank)
        cuttable, self._cuttable = self._cuttable, {}
        values = self.value(node.source, (*index, position))
        if half:
            both = [values, self.value(node.source, (*index, position + half))]
            both = [terms.converted(one, node.dtype) for one in both] if node.combine == "sum" else both
            values = operations.apply("add" if node.combine == "sum" else f"{node.combine}imum", both, node.dtype)
        self._cuttable, self._depth = cuttable, self._depth - 1
        dtype = node.dtype if node.combine == "sum" else values.dtype
        values = terms.filling(
            terms.converted(values, dtype) if any(it.kind == "loop" for it in axes) else values, axes
        )
        kept, tile = values.axes - set(axes), values.tile
        if loops := [axis for axis in axes if axis.kind == "loop"]:
            values = self._folded(node.combine, values, loops)
        if not (reduced := [tile.index(axis) - len(tile) for axis in axes if axis.size]):
            return Term("{}", [values], dtype, kept, ATOM, [ATOM], node.combine)
        over = "" if len(reduced) == len(tile) else reduced[0] if len(reduced) == 1 else tuple(reduced)
        return Term(f"{{}}.{node.combine}({over})", [values], dtype, kept, ATOM, [ATOM], f"row_{node.combine}", True)

    def _folded(self, combine: str, values: Term, loops: list[Axis]) -> Term:
        """Each element of the tile gathers its own share, and they meet only after the loop."""
        identity = terms.literal(identity_of(combine, values.dtype), values.dtype)
        dtype, tile = values.dtype, values.tile
        if ragged := [it for it in loops if it.size and ix.exact_div(it.variable.extent, it.size) is None]:
            values = operations.apply("where", [self.valid(ragged), values, identity], dtype)
        update = "{target} += {}" if combine == "sum" else f"{{target}}[...] = emmy.{combine}imum({{target}}, {{}})"
        start = f"emmy.full({{}}, {identity.text}, {terms.dtype_text(dtype)})"
        return Fold(
            update, [values], dtype, values.axes - set(loops), hint=f"{combine}s", start=start, loops=loops, shape=tile
        )

    def refine(self) -> bool:
        """Splits a variable that is divided. False if there is no more to do."""
        pending = list(self.places)
        while pending:
            for position in ix.linear(pending.pop(0))[0]:
                if isinstance(position, ix.Quotient | ix.Remainder):
                    for variable, step in ix.linear(position.x)[0].items():
                        low = ix.exact_div(position.by, step)
                        is_free = isinstance(variable, Variable) and variable not in self.scanned
                        if is_free and low is not None and _splits(variable, low):
                            self.choices.splits[variable] = low
                            return True
                    pending.append(position.x)
                elif isinstance(position, ix.Guarded):
                    pending.append(position.x)
        return self.has_new_cuts

    def contiguous_tiles(self) -> dict[Variable, int]:
        """For the grid's axes along which the largest accesses are contiguous."""
        sizes = [*map(_elements, self.places)]
        found: dict[Variable, None] = {}
        for place, size in reversed(list(zip(self.places, sizes, strict=True))):
            if 2 * size >= max(sizes):
                found |= dict.fromkeys(axis.variable for axis in self.grid if _is_contiguous(place, axis.variable))
        chosen = list(found)[:2]
        room = max(_SIDE, _TILE // self.largest) if len(chosen) == 1 else _SIDE
        return {variable: _fitting(variable.extent, room) for variable in chosen}

    def filling_tiles(self) -> dict[Variable, int]:
        """For the others, from the last, until a block has enough to do, or there would be too few."""
        room = _TILE // max(self.largest, math.prod(self.choices.sizes.values()))
        blocks = nominal(self.group.count) // math.prod(self.choices.sizes.values())
        room = min(room, blocks // _BLOCKS_TO_FILL)
        sizes: dict[Variable, int] = {}
        tiled = max((len(store.tile) for store in self.stores), default=0)
        for axis in reversed(self.grid):
            if axis.size is None and room > 1 and tiled + len(sizes) < _MOST_AXES // 2:
                sizes[axis.variable] = _fitting(axis.variable.extent, room)
                room //= sizes[axis.variable]
        return sizes

    def memory_order(self) -> dict[Variable, int]:
        """Tiles have their axes as the largest access to each does. A running sum's is the last."""
        steps: dict[Variable, int] = {}
        for place in sorted(self.places, key=_elements, reverse=True):
            parts = sorted(ix.linear(place)[0].items(), key=lambda part: isinstance(part[0], Variable))
            steps = {variable: abs(nominal(step)) for part, step in parts for variable in part.variables} | steps
        order = sorted(self.axes, key=lambda variable: (variable in self.scanned, -steps.get(variable, math.inf)))
        return {variable: rank for rank, variable in enumerate(order)}

    def kernel(self) -> Kernel:
        for axis in self.axes.values():
            axis.extent = "" if axis.kind == "whole" else self.parameters.extent(axis.variable)
        lines = terms.Printer(self.parameters.names, self.stores).lines
        extents, sizes = [axis.extent for axis in self.grid], [axis.constant or None for axis in self.grid]
        shape, tile = (terms.tuple_text(items) if len(items) > 1 else [*items, 1][0] for items in (extents, sizes))
        names = ", ".join(axis.name for axis in self.grid) or "_"
        head = f"for {names} in emmy.grid({shape}{f', tile={tile}' * any(sizes)}):"
        constants = [f"{axis.constant}={axis.size}" for axis in self.grid if axis.size]
        sliced = ", ".join(f"{name}.shape[-1]" for name in self.parameters.sliced)
        pinned = [f"emmy.static([{sliced}])  # so no slice needs a bounds check"] * bool(sliced)
        title = title_of([node for node in self.group.placements if node in self.stored])
        return Kernel.of(title, self.parameters, constants, [*pinned, head, *terms.indented(lines)])


def _elements(place: Size) -> int:
    return nominal(ix.product(variable.extent for variable in ix.variables_of(place)))


def _is_contiguous(place: Size, variable: Variable) -> bool:
    units = (position for position, step in ix.linear(place)[0].items() if step in (1, -1))
    return any(it is variable or (hasattr(it, "x") and _is_contiguous(it.x, variable)) for it in units)


def _splits(variable: Position, low: Size) -> bool:
    return low != 1 and ix.is_at_most(1, low) and ix.exact_div(variable.extent, low) not in (None, 1)


def _quotient(x: Size, by: Size) -> Size:
    return ix.divide(x, by)[0]


def _fitting(extent: Size, room: int) -> int:
    """A power of two that leaves little of the last tile empty."""
    size = min(_floor_power(room), _ceil_power(extent) if isinstance(extent, int) else room)
    while isinstance(extent, int) and size > _SIDE and -extent % size > extent // 8:
        size //= 2
    return size


def _floor_power(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def _ceil_power(n: int) -> int:
    return 1 << (n - 1).bit_length()
