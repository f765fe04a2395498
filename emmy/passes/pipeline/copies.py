"""Starts copies ahead of the steps that need them: in a producer warp, or in the same warps some steps early."""

from emmy.ir.builder import Builder
from emmy.ir.core import Op, Region, Value
from emmy.ir.dead_code import keep_only, remove_dead_code
from emmy.ir.ops import CommitCopies, Fill, For, If, Loop, RingWait, Roles
from emmy.ir.program import Program
from emmy.passes.context import Context
from emmy.passes.pipeline.rings import address_slice


def pipeline(program: Program, context: Context) -> None:
    for region in list(program.body.regions()):
        for loop in region.own(For):
            for fill in loop.body.own(Fill):
                if fill.ring.stages > 1 and not _is_producers(program, fill):
                    _run_ahead(program, region, loop, fill)
    if program.schedule.producer:
        _split_roles(program)
    remove_dead_code(program.body)


def _is_producers(program: Program, op: Op) -> bool:
    return isinstance(op, Fill) and op.ring.instruction.has_mbarrier and bool(program.schedule.producer)


def _split_roles(program: Program) -> None:
    """The producer is the whole kernel again, cut down to what its copies need."""
    consumer = Region(ops=program.body.ops)
    producer = consumer.clone({})
    keep_only(producer, [copy for op in producer.walk() if _is_producers(program, op) for copy in op.regions[0].ops])
    for region in list(consumer.regions()):
        region.ops = [op for op in region.ops if not _is_producers(program, op)]
    program.body.ops = [Roles().bind(regions=[producer, consumer])]


def _run_ahead(program: Program, outer: Region, loop: For, fill: Fill) -> None:
    """Step i fills the slot of step i + stages - 1, and a short loop in front fills the first ones."""
    body, ring = loop.body, fill.ring
    start, stop, step = loop.controls
    addresses = address_slice(program, body, fill.inputs())
    assert addresses is not None

    def fill_step(build: Builder, index: Value) -> None:
        mapping = {body.arguments[0]: index}
        ops = [op.clone(mapping) for op in (*addresses, fill)]
        build.op(If(), [build.apply("lt", index, stop)], (), [Region(ops=ops), Region()])
        if not ring.instruction.has_mbarrier:  # an empty group too, so that the wait can count them
            build.op(CommitCopies())

    before = Builder(location=fill.location)
    distance = before.apply("mul", step, ring.stages - 1)
    bounds = [start, before.apply("add", start, distance), step]
    with before.inside(Region([Value(start.type, "early")])) as prologue:
        fill_step(before, prologue.arguments[0])
    before.op(For(), bounds, (), [prologue])
    has_other_users = sum(op.ring is ring for op in program.ops(RingWait)) > 1
    is_nested = program.schedule.order.is_persistent or any(loop in op.body.walk() for op in program.ops(Loop))
    for op in prologue.walk():
        if isinstance(op, Fill) and not (program.schedule.producer or has_other_users or is_nested):
            op.first_use = True  # so the slots are free
    outer.replace(loop, [*before.region.ops, loop])

    within = Builder(location=fill.location)
    fill_step(within, within.apply("add", body.arguments[0], distance))
    position = body.ops.index(fill)
    del body.ops[position : position + (2 if not ring.instruction.has_mbarrier else 1)]
    if not ring.instruction.has_mbarrier:  # the barrier in the wait is what frees the last step's slot
        position = 1 + next(n for n, op in enumerate(body.ops) if isinstance(op, RingWait) and op.ring is ring)
    body.ops[position:position] = within.region.ops
