"""Chooses the order in which blocks take the grid's tiles."""

import math

from emmy.ir.program import Program
from emmy.ir.schedule import TileOrder
from emmy.passes.context import Context


def order_tiles(program: Program, context: Context) -> None:
    """With a producer the kernel is persistent, so that the next tile's copies start during this one's epilogue."""
    schedule = program.schedule
    is_persistent = schedule.producer is not None and schedule.parts == 1  # parts meet in the rings' memory
    schedule.order = TileOrder(is_persistent, _group_rows(program, context))


def _group_rows(program: Program, context: Context) -> int:
    """Tiles that run at one time should cover a square of the last two axes: it shares the most operands in L2."""
    grid, cluster = program.grid, program.schedule.cluster
    strides = [step * size for step, size in zip(grid.steps, cluster, strict=True)] if grid else []
    if len(strides) < 2 or min(strides[-2:]) == 1 or not program.schedule.has_products:
        return 1
    at_once = context.target.sms // math.prod(cluster)
    return 1 << max(0, round(math.log2(at_once * strides[-1] / strides[-2]) / 2))
