"""Decides how each product accumulates."""

from emmy.ir.core import Program
from emmy.ir.types import f16
from emmy.passes.context import Context


def select_products(program: Program, context: Context) -> None:
    settings = context.settings
    for op in program.ops("dot"):
        dtype = op.operands[0].dtype
        mode = op.attrs["accumulate"] or settings.accumulate
        if mode != "fp32" and dtype is not f16:
            context.note(op.location, f"product: stays FP32, as {mode} accumulation is for f16 and this is {dtype}")
            mode = "fp32"
        op.attrs["accumulate"] = mode
        op.attrs["promote_every"] = (op.attrs["promote_every"] or settings.promote_every) if mode == "hybrid" else None
        if mode == "hybrid":
            context.note(op.location, f"product: hybrid, promoted to FP32 every {op.attrs['promote_every']} products")
        elif mode == "fp16":
            context.note(op.location, "product: FP16 accumulation, never promoted; an overflow is not rescued")
