"""Scheduled IR -> thread IR: the kernel's start and end, the warps' roles, and one rule for each kind of operation."""

import math
import re
from contextlib import nullcontext

from emmy.backend import (
    atomics,
    control,
    cp_async,
    exchanges,
    global_memory,
    parts,
    rings,
    shared_memory,
    tiles,
    tma_stores,
)
from emmy.backend.order import order_depth_first
from emmy.backend.products import WarpProduct
from emmy.backend.state import Lowering, Rules
from emmy.backend.wgmma import start_product, wait_for_products
from emmy.errors import EmmyError
from emmy.ir.core import Level, Region, Value
from emmy.ir.dead_code import remove_dead_code
from emmy.ir.formula import formula_of
from emmy.ir.launch import MAP_ALIGNMENT, MAP_BYTES, MAX_PARAMETER_BYTES, Launch
from emmy.ir.ops import Barrier, Boxed, Check, CombineParts, Dot, DotWait, Fill, PerRow, RingOp, Roles, Store
from emmy.ir.ops.thread import (
    BarrierSync,
    ClusterSync,
    LaunchDependents,
    MbarrierInitFence,
    PrefetchTensorMap,
    SetMaxRegisters,
    TmaWaitRead,
    WaitForPreviousGrid,
)
from emmy.ir.program import Program
from emmy.ir.types import TileType
from emmy.settings import Settings


def lower(program: Program, settings: Settings) -> tuple[Program, Launch]:
    b = Lowering(program, settings.target, RULES)
    schedule = program.schedule
    threads, blocks = schedule.threads, math.prod(schedule.cluster)
    for value in program.parameters:
        if isinstance(value.type, TileType):
            b.lowered[value] = [b.parameter("scalar", value, value.dtype)]
    b.cursors = {(type(op), op.ring): rings.first_cursor(b, op) for op in program.ops(RingOp)}

    setup = _set_up_barriers(b, threads, blocks)
    if b.target.has("dependent_launch"):
        # All above overlaps the end of the kernel before. Nothing below may: any argument could be its output.
        b.emit(WaitForPreviousGrid())
        b.emit(LaunchDependents())
    b.run(program.body)
    if not program.schedule.producer:
        _finish_stores(b)
    if setup is not None:
        with b.inside(setup):
            for parameter, value in b.parameters.values():
                if parameter.kind == "tensor_map":
                    b.emit(PrefetchTensorMap(), [value])

    body = b.region
    remove_dead_code(body)
    order_depth_first(body)
    body.arguments = [value for _, value in b.parameters.values()]
    grid = program.grid
    axes = list(zip(grid.extents, grid.steps, schedule.cluster, strict=True)) if grid else []
    launch = Launch(
        entry="emmy_" + re.sub(r"\W", "_", program.name, flags=re.ASCII),
        parameters=[parameter for parameter, _ in b.parameters.values()],
        threads=threads,
        shared_bytes=schedule.shared_bytes,
        extents=[formula_of(program, extent) or [] for extent, _, _ in axes],
        steps=[step * size for _, step, size in axes],
        cluster=blocks,
        persistent=schedule.order.is_persistent,
        dependent=b.target.has("dependent_launch"),
        registers=schedule.entry_registers,
        wave=schedule.order.wave,
    )
    if launch.parameter_bytes > MAX_PARAMETER_BYTES:
        raise EmmyError(
            f"the kernel's arguments pass the limit of {MAX_PARAMETER_BYTES:,} bytes: their addresses, lengths, "
            f"strides, values and tensor maps need {launch.parameter_bytes:,}. Stack arrays along a new axis, or put "
            "scalars in an array."
        )
    return Program(program.name, body, Level.THREAD, schedule), launch


def may_pass_parameter_limit(program: Program) -> bool:
    """Whether only lowering can tell that a scheduled program's parameters fit. A box takes at most three maps."""
    plain = sum(8 + 16 * len(value.shape) for value in program.parameters)
    boxes = sum(op.extents is not None for op in program.ops(Boxed))
    return plain + 3 * boxes * (MAP_BYTES + MAP_ALIGNMENT) > MAX_PARAMETER_BYTES


def _set_up_barriers(b: Lowering, threads: int, blocks: int) -> Region | None:
    """Returns the region of the one thread that does it."""
    fills = [op for op in b.program.ops(Fill) if op.ring.instruction.has_mbarrier]
    if not (users := [*fills, *b.program.ops(CombineParts)]):
        return None
    b.location = users[0].location
    with b.when(b.apply("eq", b.warp, 0)), b.in_one_lane() as setup:
        for ring in dict.fromkeys(op.ring for op in fills):
            rings.initialise_barriers(b, ring)
        for combine in b.program.ops(CombineParts):
            parts.initialise_barriers(b, combine)
        b.emit(MbarrierInitFence())
    if blocks > 1:
        b.emit(ClusterSync())
    else:
        b.emit(BarrierSync(id=0, threads=threads))
    return setup


def _finish_stores(b: Lowering) -> None:
    if any(op.staging for op in b.program.ops(Store)):
        with b.in_one_lane():
            b.emit(TmaWaitRead(pending=0))  # shared memory is gone once the block ends


def _roles(b: Lowering, op: Roles) -> None:
    consumer, producer = b.schedule.roles

    def produce() -> list[Value]:
        if producer.registers:
            b.emit(SetMaxRegisters(change="dec", count=producer.registers))
        b.in_producer = True
        is_lone = not op.producer.find(PerRow)
        with rings.in_one_thread(b) if is_lone else nullcontext():
            b.is_lone_thread = is_lone
            b.run(op.producer)
            for ring in b.program.rings:
                if ring.multicast:
                    rings.await_peers(b, ring)
        b.in_producer = b.is_lone_thread = False
        return []

    def consume() -> list[Value]:
        if consumer.registers:
            b.emit(SetMaxRegisters(change="inc", count=consumer.registers))
        b.run(op.consumer)
        _finish_stores(b)
        return []

    b.branch(b.apply("le", b.warps, b.warp), produce, consume)


def _dot(b: Lowering, op: Dot) -> list[list[Value]]:
    return [start_product(b, op) if op.instruction.is_asynchronous else WarpProduct(b, op).run()]


RULES: Rules = {
    **atomics.RULES,
    **control.RULES,
    **exchanges.RULES,
    **cp_async.RULES,
    **global_memory.RULES,
    **parts.RULES,
    **rings.RULES,
    **shared_memory.RULES,
    **tiles.RULES,
    **tma_stores.RULES,
    Roles: _roles,
    Dot: _dot,
    DotWait: wait_for_products,
    Barrier: lambda b, op: b.barrier(),
    Check: lambda b, op: None,  # the host's business
}
