"""Finds out, before the arithmetic is fixed, which products will get the warpgroup's instruction.

An H100 has FP8 only in `wgmma`, whose bits no warp can give. So a product that will not get it must be widened on every
device, the CPU included.
"""

from emmy.errors import EmmyError, Location
from emmy.ir.ops import Dot
from emmy.ir.program import Program
from emmy.passes.context import Context


def left_to_warps(selected: Program, context: Context) -> set[Location | None]:
    """The lines of the products that keep a stand-in. It uses up `selected`."""
    passes, own = context.pipeline, Context(context.settings)
    names = list(passes)
    try:
        for name in names[names.index("select_products") + 1 : names.index("assign_layouts") + 1]:
            passes[name](selected, own)
    except EmmyError:  # which the real run will raise
        return set()
    return {dot.location for dot in selected.ops(Dot) if dot.instruction.stands_in}
