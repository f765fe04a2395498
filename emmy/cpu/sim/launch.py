"""One launch: bind the arguments, then run the clusters one after the other."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from emmy.cpu.sim.code import Code
from emmy.cpu.sim.dataflow import Dataflow
from emmy.cpu.sim.global_memory import Array, attach_shadows
from emmy.cpu.sim.machine import Cluster, Machine
from emmy.cpu.sim.meanings.mbarriers import check_exit
from emmy.cpu.sim.report import Report
from emmy.cpu.sim.shared_memory import SharedSpace
from emmy.cpu.sim.tasks import Scheduler
from emmy.cpu.sim.tensor_maps import BoundMap
from emmy.cpu.sim.threads import WARP, WARPGROUP, Register
from emmy.errors import EmmyError
from emmy.hardware.targets import Target
from emmy.ir.core import Op
from emmy.ir.launch import Launch, Parameter
from emmy.ir.ops.thread import GlobalAccess, Instruction, Wgmma
from emmy.ir.program import Program
from emmy.ir.scalar import round_to
from emmy.ir.types import DTYPES
from emmy.settings import Settings

RESIDENT_CLUSTERS = 2  # few, so that the blocks of a persistent grid loop over several tiles
PROGRESS_SECONDS = 5.0
_FIRST_MAP_ADDRESS = 1 << 56  # no host memory lies here


def simulate(
    thread: Program, launch: Launch, arguments: Sequence[Any], settings: Settings, names: Sequence[str]
) -> Report:
    """Runs a lowered program on NumPy arrays and Python numbers. Raises an EmmyError at the first finding."""
    shapes = [argument.shape if isinstance(argument, np.ndarray) else argument for argument in arguments]
    grid = launch.blocks(shapes, RESIDENT_CLUSTERS * launch.cluster)
    if not grid[0]:
        return Report()
    flow = Dataflow(thread)
    _check_limits(launch, grid, flow.ops, settings.target)

    arrays = {n: Array(names[n], view) for n, view in enumerate(arguments) if isinstance(view, np.ndarray)}
    reachable = _reachable_arrays(thread, launch, flow, arrays)
    written = {
        array
        for op, candidates in reachable.items()
        if isinstance(op, GlobalAccess) and op.writes
        for array in candidates
    }
    attach_shadows(list(arrays.values()), written, launch.cluster * launch.threads // WARP)
    parameters = [_parameter(n, parameter, arguments, arrays) for n, parameter in enumerate(launch.parameters)]
    maps = {
        int(address): BoundMap(parameter.tensor_map, arrays[parameter.argument], shapes)
        for parameter, address in zip(launch.parameters, parameters, strict=True)
        if parameter.tensor_map
    }
    space = SharedSpace(launch.shared_bytes, flow.smallest_shared_access())
    machine = Machine(launch, settings.target, grid, space, reachable, maps)

    with np.errstate(all="ignore"):
        typed = [value.dtype.carrier.type(x) for value, x in zip(thread.parameters, parameters, strict=True)]
        code = Code(thread, typed, flow.held_registers())
        progress = _Progress(thread.name, machine)
        scheduler = Scheduler(code.steps, WARPGROUP if thread.ops(Wgmma) else WARP, progress.show)
        for progress.cluster in range(grid[0] * grid[1] // launch.cluster):
            cluster = Cluster(machine, progress.cluster)
            scheduler.run(cluster, code.registers)
            for block in cluster.blocks:
                check_exit(block)
            cluster.dissolve()
            progress.show()
    return Report(dict(machine.report.lines))


def _check_limits(launch: Launch, grid: tuple[int, int], ops: list[Op], target: Target) -> None:
    for holds, rule in (
        (0 < launch.threads <= 1024 and launch.threads % WARP == 0, "a block must be 1 to 32 whole warps"),
        (launch.shared_bytes <= target.shared_bytes, f"a block has at most {target.shared_bytes} shared bytes"),
        (launch.threads * (launch.registers or 0) <= 1 << 16, "a block has at most 65,536 registers"),
        (launch.cluster <= (8 if target.has("clusters") else 1), "the cluster is too large"),
        (grid[0] % launch.cluster == 0, "the grid must be whole clusters"),
        (not launch.dependent or target.has("dependent_launch"), "there are no dependent launches"),
    ):
        if not holds:
            raise EmmyError(f"illegal launch: on {target.name}, {rule}")
    for op in ops:
        if isinstance(op, Instruction) and (needs := op.needs) and not target.has(needs):
            raise EmmyError(f"illegal instruction: {op.kind} needs {needs}, which {target.name} lacks", op.location)


def _reachable_arrays(
    thread: Program, launch: Launch, flow: Dataflow, arrays: dict[int, Array]
) -> dict[Op, list[Array]]:
    """An address must stay within the argument that it was derived from, even where another lies next to it."""
    derived = [
        (arrays[parameter.argument], flow.addresses_from(value))
        for parameter, value in zip(launch.parameters, thread.parameters, strict=True)
        if parameter.kind in ("pointer", "tensor_map")
    ]
    return {
        op: [array for array, values in derived if op.operands[op.address_operand] in values] or [*arrays.values()]
        for op in thread.ops(GlobalAccess)
    }


def _parameter(number: int, parameter: Parameter, arguments: Sequence[Any], arrays: dict[int, Array]) -> Register:
    if parameter.kind == "pointer":
        return arrays[parameter.argument].address
    if parameter.kind == "tensor_map":
        return _FIRST_MAP_ADDRESS + 128 * number
    argument, dtype = arguments[parameter.argument], DTYPES[parameter.dtype]
    if parameter.kind == "scalar":
        return round_to(dtype, argument)
    length = argument.shape[parameter.axis]
    if parameter.kind == "length":
        return round_to(dtype, length)
    return round_to(dtype, argument.strides[parameter.axis] // argument.itemsize if length > 1 else 0)


class _Progress:
    def __init__(self, name: str, machine: Machine) -> None:
        self.name = name
        self.machine = machine
        self.cluster = 0
        self.started = self.shown = time.monotonic()

    def show(self) -> None:
        if (now := time.monotonic()) - self.shown >= PROGRESS_SECONDS:
            self.shown, machine = now, self.machine
            block, blocks = self.cluster * machine.launch.cluster + 1, machine.grid[0] * machine.grid[1]
            print(
                f"emmy: simulating {self.name}: block {block} of {blocks}, "
                f"{machine.timeline.now:,} instructions, {now - self.started:.0f} s",
                file=sys.stderr,
            )
