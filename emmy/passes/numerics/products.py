"""Decides how each product accumulates, and chooses the instruction that fixes its arithmetic."""

from typing import cast

from emmy.errors import Location
from emmy.hardware.products import CHUNK_MULTIPLE, FP4_FORMAT, find_product, format_of, warp_product
from emmy.hardware.targets import Target
from emmy.ir.ops import Accumulation, Dot
from emmy.ir.program import Program
from emmy.ir.types import FP8, f16, f32, u8
from emmy.passes.context import Context
from emmy.passes.numerics.emulation import widen_product
from emmy.passes.numerics.rehearsal import left_to_warps

_NO_WARPGROUP = (
    "only wgmma takes FP8 here, and it needs K contiguous in both operands, 64 rows for every 4 warps, and no f16 sums"
)


def select_products(program: Program, context: Context) -> None:
    rows = (find_product(context.target, _format(dot), dot.acc.dtype) for dot in program.ops(Dot))
    widened: set[Location | None] = set()
    if context.pipeline and any(row and row.stands_in for row in rows):
        while more := left_to_warps(_selected(program.clone(), Context(context.settings), widened), context) - widened:
            widened |= more
    _selected(program, context, widened)


def _format(dot: Dot) -> str:
    return FP4_FORMAT if dot.scales and dot.x.dtype is u8 else format_of(dot.x.dtype, dot.y.dtype)


def _selected(program: Program, context: Context, widened: set[Location | None]) -> Program:
    for region in list(program.body.regions()):
        for dot in region.own(Dot):
            format = _format(dot)
            row = find_product(context.target, format, dot.acc.dtype, dot.scales[0].dtype if dot.scales else None)
            if row is None or (row.stands_in and dot.location in widened):
                reason = _NO_WARPGROUP if row else f"{context.target.card} has no such instruction"
                dtype, scaled = widen_product(region, dot, context.target), " with block scales" * bool(dot.scales)
                context.note(dot.location, f"product: {format}{scaled} is widened exactly to {dtype}, as {reason}")
            elif dot.scales or not dot.acc.dtype.is_float:
                dot.accumulate, dot.chosen = "fp32", row
                context.note(
                    dot.location,
                    f"product: {format} on tensor cores, " + ("with block scales" if dot.scales else "exactly"),
                )
            else:
                _select(dot, context)
    return program


def _select(dot: Dot, context: Context) -> None:
    settings, target, dtype = context.settings, context.target, dot.x.dtype
    in_tf32 = dtype is f32 and settings.f32_products == "tf32"
    format, mode = "tf32" if in_tf32 else _format(dot), dot.accumulate or cast(Accumulation, settings.accumulate)
    if mode != "fp32" and not find_product(target, format, f16):
        why = "is no faster for FP8 on this card" if dtype in FP8 else f"is for f16 and this is {dtype}"
        context.note(dot.location, f"product: stays FP32, as {mode} accumulation {why}")
        mode = "fp32"
    # The option counts 16-bit products, and FP8 has twice as many in each instruction.
    step = warp_product(target, format, f32).k
    dot.promote_every = dot.promote_every or settings.promote_every * max(1, step // CHUNK_MULTIPLE)
    set_accumulation(dot, mode, format, target)
    if in_tf32:
        context.note(dot.location, "product: TF32, so each operand is rounded to 10 bits of fraction")
    if mode == "hybrid":
        context.note(dot.location, f"product: hybrid, promoted to FP32 every {dot.promote_every} products")
    elif mode == "fp16":
        context.note(dot.location, "product: FP16 accumulation, never promoted; an overflow is not rescued")
    elif dot.promote_every:
        kept = f"which keep 13 bits of a sum, promoted to FP32 every {dot.promote_every} products"
        context.note(dot.location, f"product: {format} on tensor cores, {kept}")
    elif dot.instruction.scales:
        context.note(
            dot.location, f"product: {format} on tensor cores, by the block-scaled instruction with unit scales"
        )


def set_accumulation(dot: Dot, mode: Accumulation, format: str, target: Target) -> None:
    dot.accumulate, dot.chosen = mode, warp_product(target, format, f32 if mode == "fp32" else f16)
    dot.is_tested &= mode == "hybrid"
    if mode == "fp16" or not dot.chosen.loses_bits:
        dot.promote_every = None
