"""Gives a product the warpgroup's instruction, where its layout and its operands allow that."""

import math
from dataclasses import replace

from emmy.hardware.products import warpgroup_product
from emmy.hardware.registers import fits_instruction
from emmy.hardware.targets import Target
from emmy.ir.core import Op, Value
from emmy.ir.layout import WarpTiling
from emmy.ir.machine import ProductInstruction
from emmy.ir.ops import Dot, Stream, ToShared, shared_source
from emmy.ir.schedule import Schedule
from emmy.ir.types import Memory
from emmy.passes.layout.warps import reads_operands, suits


def choose_instruction(
    views: list[Value], schedule: Schedule, dot: Dot, target: Target, read_as_is: set[Op | None]
) -> str:
    """Returns its name, and why not a faster one. Threads read the tiles of `read_as_is` too.

    `views` has every tile in shared memory.
    """
    own = dot.instruction
    if own.arithmetic is None:
        return "f32 FMAs, as its operands are f32 or wide integers, and f32_products is not 'tf32'"
    if schedule.sums_in_f16 and target.has("wgmma"):
        return f"{own.name}; no wgmma, as the kernel accumulates in f16"
    if (row := warpgroup_product(target, own)) is None:
        return own.name
    if reason := _operands_refusal(dot, row, read_as_is) or _refusal(schedule, dot, row):
        return f"{own.name}; no {row.name}, as {reason}"
    dot.chosen = row
    if dot.y.type.inner_axis == 1:
        _narrow_panels(views, dot)
    for source in map(shared_source, dot.factors):
        if isinstance(source, ToShared):
            source.for_async_proxy, source.to_tf32 = True, row.rounding
        elif isinstance(source, Stream):
            source.to_tf32 = row.rounding is not None
    return row.name


def _narrow_panels(views: list[Value], dot: Dot) -> None:
    """So that no warpgroup's columns end inside a swizzled row."""
    tiling, source = WarpTiling.of(dot.acc.type.layout), shared_source(dot.y)
    assert tiling is not None
    width = math.gcd(dot.y.type.width, dot.y.dtype.bytes_for(tiling.columns))
    for view in {dot.y, *views}:
        if shared_source(view) is source:
            view.type = replace(view.type, width=width)


def _refusal(schedule: Schedule, dot: Dot, row: ProductInstruction) -> str | None:
    x, y, tiling = dot.x.type, dot.y.type, WarpTiling.of(dot.acc.type.layout)
    assert tiling is not None
    if not suits(row, tiling, dot.acc.shape) or x.memory not in row.left or y.memory not in row.right:
        columns = f"{row.n[0]} to {row.n[-1]} columns"
        return f"the tile does not split into {row.m} rows for every {row.warps} warps, by {columns}"
    if not fits_instruction(tiling.columns, x.memory is Memory.REGISTERS, schedule.warps):
        return "so many warps leave each thread too few registers for it"
    return None


def _operands_refusal(dot: Dot, row: ProductInstruction, read_as_is: set[Op | None]) -> str | None:
    if not reads_operands(row, dot):
        return f"in {row.format} it needs K to be the contiguous axis of both operands"
    streams = [source for source in map(shared_source, dot.factors) if isinstance(source, Stream) and row.rounding]
    if any(stream.instruction.rounding != row.rounding or stream in read_as_is for stream in streams):
        return "only TMA can round a tile on its way to shared memory, and only one that nothing else reads"
    return None
