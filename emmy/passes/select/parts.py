"""Gives each part of a shared loop to one block of a cluster, as a new first axis of the grid."""

from emmy.ir.builder import Builder
from emmy.ir.core import Value
from emmy.ir.ops import CombineParts, LastPart, Parts, Write
from emmy.ir.program import Program
from emmy.ir.types import TileType, i64
from emmy.passes.context import Context


def spread_parts(program: Program, context: Context) -> None:
    parts, grid = program.ops(Parts), program.grid
    if not parts or grid is None:
        return
    program.schedule.parts = count = parts[0].count
    own, build = Value(TileType(i64), "part"), Builder(location=grid.location)
    grid.extents, grid.steps = [build.const(count, i64), *grid.extents], (1, *grid.steps)
    grid.starts.insert(0, own)
    program.body.ops[:0] = build.region.ops
    for last in program.ops(LastPart):
        last.place = [own]
    for write in set(program.ops(Write)).difference(*(op.walk() for op in parts)):
        write.by_owner = True
    for region in list(grid.body.regions()):
        for op in region.own(Parts):
            region.replace(op, op.body.ops)
            grid.body.substitute({op.body.arguments[0]: own, **dict(zip(op.results, op.body.results, strict=True))})
    for region in grid.body.regions():
        for combine in region.own(CombineParts):
            if combine.among == "own":
                region.ops.remove(combine)
                grid.body.substitute(dict(zip(combine.results, combine.values, strict=True)))
