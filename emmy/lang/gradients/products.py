"""Finds the loops that only sum products of loaded tiles. No tile size matters to such a sum, or to its gradients."""

from typing import NamedTuple

from emmy.ir.core import Op, Value
from emmy.ir.formula import formula_of
from emmy.ir.ops import Carried, Dot, For, Load, Transpose
from emmy.ir.program import Program
from emmy.ir.types import DType, f32
from emmy.lang.gradients.ownership import DATA, Ownership


class Factor(NamedTuple):
    value: Value
    load: Load
    casts: tuple[DType, ...]
    axes: tuple[Value, ...]  # where its rows and its columns start: the loop's index, and one of the grid's


class Sums(NamedTuple):
    sides: tuple[Value, Value]  # the grid's axes along the sums' rows and columns
    terms: list[tuple[Carried, Factor, Factor]]


def sums_of(loop: For, program: Program, ownership: Ownership) -> Sums | None:
    if loop.start.constant != 0 or formula_of(program, loop.stop) is None:
        return None
    terms, seen = [], set[Op]()
    for carried in loop.carried:
        value = carried.last
        while (dot := value.made_by(Dot)) and dot not in seen and dot in loop.body.ops:
            x, y = (_factor(it, loop, ownership, seen) for it in dot.factors)
            if x is None or y is None or dot.scales or dot.k_range != (0, dot.x.shape[1]):
                return None
            terms.append((carried, x, y))
            seen.add(dot)
            value = dot.acc
        if value is not carried.argument or value.dtype is not f32:
            return None
    if not terms or any(op not in seen and (op.has_effects or op.results[0].shape) for op in loop.body.ops):
        return None
    rows, columns = terms[0][1].axes[0], terms[0][2].axes[1]
    are_alike = all((*x.axes, *y.axes) == (rows, loop.index, loop.index, columns) for _, x, y in terms)
    places = (it.start for load in loop.body.find(Load) for it in load.access.indices if it.tile_axis is None)
    are_fixed = ownership.sources(*places).isdisjoint((rows, columns, loop.index, DATA))
    return Sums((rows, columns), terms) if are_alike and are_fixed and len({rows, columns, loop.index}) == 3 else None


def _factor(value: Value, loop: For, ownership: Ownership, seen: set[Op]) -> Factor | None:
    operand, casts, order = value, list[DType](), (0, 1)
    while op := value.made_by("cast") or value.made_by(Transpose):
        casts, order = (casts, order[::-1]) if isinstance(op, Transpose) else ([value.dtype, *casts], order)
        seen.add(op)
        value = op.operands[0]
    load = value.made_by(Load)
    if load is None or load not in loop.body.ops or load.mask.constant is not True or load.value.constant != 0:
        return None
    grid, starts = ownership.grid, {}
    walks = {axis: (end, step) for axis, end, step in zip(grid.starts, grid.extents, grid.steps, strict=True)}
    walks[loop.index] = loop.stop, loop.step.constant
    for index in load.access.indices:
        if index.is_gather:
            return None
        if index.tile_axis is not None and walks.get(index.start) == (index.limit, load.shape[index.tile_axis]):
            starts[index.tile_axis] = index.start
    seen.add(load)
    return Factor(operand, load, tuple(casts), tuple(starts[axis] for axis in order)) if len(starts) == 2 else None
