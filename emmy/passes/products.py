"""Decides how each product accumulates."""

from emmy.ir.core import Program
from emmy.passes.context import Context


def select_products(program: Program, context: Context) -> None:
    for op in program.ops("dot"):
        op.attrs["accumulate"] = op.attrs["accumulate"] or "fp32"
        op.attrs["promote_every"] = op.attrs["promote_every"] or context.settings.promote_every
