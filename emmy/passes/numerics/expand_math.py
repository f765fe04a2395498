"""Replaces exp, log, tanh and the other composed operations with their recipes, so every device runs the same one."""

from emmy.ir.builder import Builder
from emmy.ir.core import Value
from emmy.ir.ops import Elementwise
from emmy.ir.program import Program
from emmy.ir.types import f32
from emmy.passes.context import Context
from emmy.passes.numerics.recipes import RECIPES
from emmy.passes.numerics.recipes.terms import Term


def expand_math(program: Program, context: Context) -> None:
    replacements: dict[Value, Value] = {}
    for region in list(program.body.regions()):
        ops, region.ops = region.ops, []
        for op in ops:
            if not (isinstance(op, Elementwise) and op.function.is_composed):
                region.ops.append(op)
                continue
            builder = Builder(region, op.location)
            result = RECIPES[op.kind](*(Term(builder, operand).to(f32) for operand in op.operands))
            replacements[op.result] = result.to(op.result.dtype).value
    if replacements:
        program.body.substitute(replacements)
