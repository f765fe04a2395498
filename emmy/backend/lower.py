"""Scheduled IR -> thread IR: the kernel's start and end, the warps' roles, and one rule for each kind of operation."""

import math
import re

from emmy.backend import control, global_memory, rings, shared_memory, tiles, tma_stores
from emmy.backend.instructions import INSTRUCTIONS
from emmy.backend.order import order_depth_first
from emmy.backend.products import WarpProduct
from emmy.backend.state import Lowering, Rule
from emmy.backend.wgmma import start_product, wait_for_products
from emmy.errors import EmmyError
from emmy.ir.core import Op, Program, Region, Value
from emmy.ir.dead_code import keep_only
from emmy.ir.formula import formula_of
from emmy.ir.launch import MAX_PARAMETER_BYTES, Launch
from emmy.ir.layout import LANES
from emmy.ir.scheduled import register_split, rings_of
from emmy.ir.types import TileType
from emmy.settings import Settings


def lower(program: Program, settings: Settings) -> tuple[Program, Launch]:
    b = Lowering(program, settings.target, _RULES)
    split = register_split(program)
    threads = b.threads + LANES * (4 if split else program.attrs["producer"])  # setmaxnreg takes a whole warpgroup
    blocks = math.prod(program.attrs["cluster"])
    for value in program.parameters:
        if isinstance(value.type, TileType):
            b.lowered[value] = [b.parameter("scalar", value, value.dtype)]
    b.cursors = {(op.kind, op.attrs["ring"]): rings.first_cursor(b, op.kind) for op in program.ops(*rings.CURSOR_KINDS)}

    setup = _set_up_barriers(b, threads, blocks)
    if b.target.has("dependent_launch"):
        # All above overlaps the end of the kernel before. Nothing below may: any argument could be its output.
        b.emit("griddepcontrol.wait")
        b.emit("griddepcontrol.launch_dependents")
    b.run(program.body)
    if not program.attrs["producer"]:
        _finish_stores(b)
    if setup is not None:
        with b.inside(setup):
            for parameter, value in b.parameters.values():
                if parameter.kind == "tensor_map":
                    b.emit("tensormap.prefetch", [value])

    body = b.region
    keep_only(body, [op for op in body.walk() if op.kind in INSTRUCTIONS and INSTRUCTIONS[op.kind].effect == "memory"])
    order_depth_first(body)
    body.arguments = [value for _, value in b.parameters.values()]
    grid = program.grid
    axes = list(zip(grid.operands, grid.attrs["steps"], program.attrs["cluster"], strict=True)) if grid else []
    launch = Launch(
        entry="emmy_" + re.sub(r"\W", "_", program.name, flags=re.ASCII),
        parameters=[parameter for parameter, _ in b.parameters.values()],
        threads=threads,
        shared_bytes=program.attrs["shared_bytes"],
        extents=[formula_of(program, extent) or [] for extent, _, _ in axes],
        steps=[step * size for _, step, size in axes],
        cluster=blocks,
        persistent=program.attrs["producer"],
        dependent=b.target.has("dependent_launch"),
        registers=split.entry if split else None,
    )
    if launch.parameter_bytes > MAX_PARAMETER_BYTES:
        raise EmmyError(
            f"this kernel's addresses, shapes and tensor maps take {launch.parameter_bytes:,} bytes, and a launch can "
            f"pass {MAX_PARAMETER_BYTES:,}. Stack arrays into one, or split the kernel."
        )
    return Program(program.name, body, {"has_products": bool(program.ops("dot"))}), launch


def _set_up_barriers(b: Lowering, threads: int, blocks: int) -> Region | None:
    """Returns the region of the one thread that does it."""
    fills = [op for op in b.program.ops("fill") if op.attrs["ring"].transport == "tma"]
    if not fills:
        return None
    b.location = fills[0].location
    with b.when(b.apply("eq", b.warp, 0)), b.in_one_lane() as setup:
        for ring in dict.fromkeys(op.attrs["ring"] for op in fills):
            rings.initialise_barriers(b, ring)
        b.emit("fence.mbarrier_init")
    if blocks > 1:
        b.emit("cluster.sync")
    else:
        b.emit("bar.sync", id=0, threads=threads)
    return setup


def _finish_stores(b: Lowering) -> None:
    if any("staging" in op.attrs for op in b.program.ops("store")):
        with b.in_one_lane():
            b.emit("tma.wait_read", pending=0)  # shared memory is gone once the block ends


def _roles(b: Lowering, op: Op) -> None:
    split = register_split(b.program)

    def producer() -> list[Value]:
        if split:
            b.emit("setmaxnreg", change="dec", count=split.producer)
        b.in_producer = True
        with b.when(b.apply("eq", b.warp, b.warps)), b.in_one_lane():
            b.run(op.regions[0])
            for ring in rings_of(b.program):
                if ring.multicast:
                    rings.await_peers(b, ring)
        b.in_producer = False
        return []

    def consumers() -> list[Value]:
        if split:
            b.emit("setmaxnreg", change="inc", count=split.compute)
        b.run(op.regions[1])
        _finish_stores(b)
        return []

    b.branch(b.apply("le", b.warps, b.warp), producer, consumers)


def _dot(b: Lowering, op: Op) -> list[list[Value]]:
    return [start_product(b, op) if op.attrs["engine"] == "wgmma" else WarpProduct(b, op).run()]


_RULES: dict[str, Rule] = {
    **control.RULES,
    **global_memory.RULES,
    **rings.RULES,
    **shared_memory.RULES,
    **tiles.RULES,
    **tma_stores.RULES,
    "roles": _roles,
    "dot": _dot,
    "dot_wait": wait_for_products,
    "barrier": lambda b, op: b.barrier(),
    "check": lambda b, op: None,  # the host's business
}
