"""The compiler's passes, in order. Each changes a program in place."""

from collections.abc import Iterator

from emmy.ir.program import Program
from emmy.passes.context import Context, Note
from emmy.passes.layout.deferring import defer_reductions
from emmy.passes.layout.ordering import order_for_registers
from emmy.passes.layout.placement import assign_layouts
from emmy.passes.layout.warps import choose_warps
from emmy.passes.layout.widening import widen_loads
from emmy.passes.numerics.chunks import split_chunks
from emmy.passes.numerics.expand_math import expand_math
from emmy.passes.numerics.fixed_sums import fix_sums
from emmy.passes.numerics.products import select_products
from emmy.passes.numerics.rescue import rescue_overflow
from emmy.passes.numerics.splitting import split_loops
from emmy.passes.pipeline.allocate import allocate_shared
from emmy.passes.pipeline.copies import pipeline
from emmy.passes.pipeline.expansion import overlap_products
from emmy.passes.pipeline.hoisting import hoist_loads
from emmy.passes.pipeline.lookahead import stream_loads
from emmy.passes.pipeline.order import order_tiles
from emmy.passes.pipeline.prefetch import prefetch_tiles
from emmy.passes.pipeline.rings import form_rings
from emmy.passes.pipeline.roles import choose_roles
from emmy.passes.select.checks import trust_checks
from emmy.passes.select.loop_ends import lower_high_loops
from emmy.passes.select.masks import skip_masks
from emmy.passes.select.narrow import narrow
from emmy.passes.select.orientation import swap_operands
from emmy.passes.select.parts import spread_parts
from emmy.passes.select.transport import select_transport
from emmy.passes.simplify import simplify
from emmy.passes.size import refuse_long_kernel
from emmy.passes.sync.barriers import place_barriers
from emmy.passes.sync.waits import place_waits
from emmy.passes.table import Pass, PassTable
from emmy.settings import Settings

# These fix a kernel's arithmetic. Every device runs their result, so all agree on it.
TILE_PASSES = PassTable(
    split_loops=split_loops,
    fix_sums=fix_sums,
    expand_math=expand_math,
    simplify=simplify,
    select_products=select_products,
    rescue_overflow=rescue_overflow,
    split_chunks=split_chunks,
    fold_chunks=simplify,
)
# These decide how a GPU does the work, and change no bit of it but for the order within a reduction.
SCHEDULE_PASSES = PassTable(
    trust_checks=trust_checks,
    spread_parts=spread_parts,
    swap_operands=swap_operands,
    select_transport=select_transport,
    skip_masks=skip_masks,
    narrow=narrow,
    lower_high_loops=lower_high_loops,
    choose_warps=choose_warps,
    order_for_registers=order_for_registers,
    assign_layouts=assign_layouts,
    defer_reductions=defer_reductions,
    widen_loads=widen_loads,
    choose_roles=choose_roles,
    order_tiles=order_tiles,
    form_rings=form_rings,
    allocate_shared=allocate_shared,
    overlap_products=overlap_products,
    pipeline=pipeline,
    hoist_loads=hoist_loads,
    prefetch_tiles=prefetch_tiles,
    stream_loads=stream_loads,
    place_waits=place_waits,
    place_barriers=place_barriers,
)


def run_passes(program: Program, context: Context, passes: dict[str, Pass], rehearses: bool = True) -> Iterator[str]:
    """Yields each pass's name once it has run. Unrehearsed, each product is taken to get the best instruction."""
    context.pipeline = TILE_PASSES | SCHEDULE_PASSES if rehearses else {}
    for name, run in passes.items():
        run(program, context)
        yield name


def fix_arithmetic(traced: Program, settings: Settings, rehearses: bool = True) -> Program:
    """The tile program that the interpreter runs."""
    program = traced.clone()
    for _ in run_passes(program, Context(settings), TILE_PASSES, rehearses):
        pass
    return program


def schedule(traced: Program, settings: Settings) -> tuple[Program, list[Note]]:
    """The scheduled program, and the reasons for its choices. Raises EmmyError if the target cannot run it."""
    refuse_long_kernel(traced, settings)
    program, context = traced.clone(), Context(settings)
    for _ in run_passes(program, context, TILE_PASSES | SCHEDULE_PASSES):
        pass
    return program, context.notes
