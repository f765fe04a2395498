"""Under `batch_invariant`, writes each sum of floats as a tree that follows from its length alone.

A reduction's order is otherwise that of its tile's layout, which changes with the tile's other axes and with the warps.
Each level adds the upper half to the lower, since a thread mostly holds both.
"""

from emmy.ir.builder import Builder
from emmy.ir.core import Value
from emmy.ir.ops import Reduce, Reshape, Slice
from emmy.ir.program import Program
from emmy.ir.types import TileType
from emmy.passes.context import Context


def fix_sums(program: Program, context: Context) -> None:
    if not context.settings.batch_invariant:
        return
    for region in list(program.body.regions()):
        for op in region.own(Reduce):
            if op.combine == "add" and op.result.dtype.is_float:
                build = Builder(location=op.location)
                last = build.op(Reshape(), [_folded(build, op.source, op.axis)], [op.result.type])
                last.results, op.result.op = [op.result], last
                region.replace(op, build.region.ops)


def _folded(build: Builder, x: Value, axis: int) -> Value:
    """Down to one element along the axis. The last of an odd number is added at the end."""
    if (length := x.shape[axis]) == 1:
        return x

    def part(start: int, count: int) -> Value:
        starts, shape = [0] * len(x.shape), list(x.shape)
        starts[axis], shape[axis] = start, count
        return build.value(Slice(starts=tuple(starts), steps=(1,) * len(shape)), [x], TileType(x.dtype, tuple(shape)))

    half = length // 2
    total = _folded(build, build.apply("add", part(0, half), part(half, half)), axis)
    return build.apply("add", total, part(length - 1, 1)) if length % 2 else total
