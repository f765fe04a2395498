"""Starts copies ahead of the steps that need them: in a producer warp, or in the same warps some steps early."""

from emmy.ir.builder import Builder
from emmy.ir.core import Op, Program, Region, Value
from emmy.ir.dead_code import keep_only, remove_dead_code
from emmy.ir.scheduled import Ring
from emmy.passes.context import Context
from emmy.passes.rings import address_slice


def pipeline(program: Program, context: Context) -> None:
    for region in list(program.body.regions()):
        for loop in [op for op in region.ops if op.kind == "for"]:
            for fill in [op for op in loop.regions[0].ops if op.kind == "fill"]:
                if fill.attrs["ring"].stages > 1 and not _is_producers(program, fill):
                    _run_ahead(program, region, loop, fill)
    if program.attrs["producer"]:
        _split_roles(program)
    remove_dead_code(program.body)


def _is_producers(program: Program, op: Op) -> bool:
    return op.kind == "fill" and op.attrs["ring"].transport == "tma" and program.attrs["producer"]


def _split_roles(program: Program) -> None:
    """The producer is the whole kernel again, cut down to what its copies need."""
    consumer = Region(ops=program.body.ops)
    producer = consumer.clone({})
    keep_only(producer, [copy for op in producer.walk() if _is_producers(program, op) for copy in op.regions[0].ops])
    for region in list(consumer.regions()):
        region.ops = [op for op in region.ops if not _is_producers(program, op)]
    program.body.ops = [Op("roles", regions=[producer, consumer])]


def _run_ahead(program: Program, outer: Region, loop: Op, fill: Op) -> None:
    """Step i fills the slot of step i + stages - 1, and a short loop in front fills the first ones."""
    (body,) = loop.regions
    ring: Ring = fill.attrs["ring"]
    start, stop, step = loop.operands[:3]
    addresses = address_slice(program, body, fill.inputs())
    assert addresses is not None

    def fill_step(build: Builder, index: Value) -> None:
        mapping = {body.arguments[0]: index}
        ops = [op.clone(mapping) for op in (*addresses, fill)]
        build.op("if", [build.apply("lt", index, stop)], (), [Region(ops=ops), Region()])
        if ring.transport == "cp_async":  # an empty group too, so that the wait can count them
            build.op("commit_copies")

    before = Builder(location=fill.location)
    distance = before.apply("mul", step, ring.stages - 1)
    bounds = [start, before.apply("add", start, distance), step]
    with before.inside(Region([Value(start.type, "early")])) as prologue:
        fill_step(before, prologue.arguments[0])
    before.op("for", bounds, (), [prologue])
    has_other_users = sum(op.attrs["ring"] is ring for op in program.ops("ring_wait")) > 1
    is_nested = any(loop in op.regions[0].walk() for op in program.ops("for"))
    for op in prologue.walk():
        if op.kind == "fill" and not (program.attrs["producer"] or has_other_users or is_nested):
            op.attrs["first_use"] = True  # so the slots are free
    outer.ops[outer.ops.index(loop) : outer.ops.index(loop)] = before.region.ops

    within = Builder(location=fill.location)
    fill_step(within, within.apply("add", body.arguments[0], distance))
    position = body.ops.index(fill)
    del body.ops[position : position + (2 if ring.transport == "cp_async" else 1)]
    if ring.transport == "cp_async":  # the barrier in the wait is what frees the last step's slot
        position = 1 + next(n for n, op in enumerate(body.ops) if op.kind == "ring_wait" and op.attrs["ring"] is ring)
    body.ops[position:position] = within.region.ops
