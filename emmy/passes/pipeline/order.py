"""Chooses the order in which blocks take the grid's tiles."""

import math

from emmy.ir.ops import LastPart
from emmy.ir.program import Program
from emmy.ir.schedule import TileOrder, band_rows
from emmy.passes.context import Context


def order_tiles(program: Program, context: Context) -> None:
    """With a producer the kernel is persistent, so that the next tile's copies start during this one's epilogue."""
    schedule, grid = program.schedule, program.grid
    if stream_k := program.ops(LastPart):  # its order decides which sums are split, so it is fixed already
        schedule.order = stream_k[0].order
        return
    is_persistent = schedule.producer is not None and schedule.parts == 1  # parts meet in the rings' memory
    strides = [step * size for step, size in zip(grid.steps, schedule.cluster, strict=True)] if grid else []
    rows = band_rows(strides, context.target.sms // math.prod(schedule.cluster)) if schedule.has_products else 1
    schedule.order = TileOrder(is_persistent, rows)
