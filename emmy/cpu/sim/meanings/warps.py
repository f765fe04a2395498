"""Where a thread is, what the lanes of a warp tell each other, and instructions that touch no memory."""

import re
import sys

import numpy as np

from emmy.cpu.sim.machine import Block, Issue
from emmy.cpu.sim.meanings.table import meaning
from emmy.cpu.sim.shared_memory import BASE
from emmy.cpu.sim.tasks import Wait, Waiting
from emmy.cpu.sim.threads import WARP, Register
from emmy.ir.ops.thread import (
    BeginTile,
    Elect,
    LaunchDependents,
    Pin,
    Printf,
    SetMaxRegisters,
    SharedBase,
    Shuffle,
    Special,
    WaitForPreviousGrid,
)

ELECTED_LANE = 5  # PTX does not say which, so code that takes it for lane 0 should fail


@meaning(Special)
def _special(event: Issue[Special]) -> list[Register]:
    block, name = event.block, event.op.name
    if name == "tid.x":
        return [np.arange(block.size, dtype=np.int32)]
    width = block.machine.grid[0]
    y, x = divmod(block.number, width)
    return [np.int32({"ctaid.x": x, "ctaid.y": y, "nctaid.x": width, "cluster_ctarank": block.rank}[name])]


@meaning(SharedBase)
def _shared_base(event: Issue[SharedBase]) -> list[Register]:
    return [np.int32(BASE)]


@meaning(Pin)
def _pin(event: Issue[Pin], word: Register) -> list[Register]:
    return [word]


@meaning(BeginTile)
def _tile(event: Issue[BeginTile], number: Register) -> None:
    event.block.tiles[event.threads.index] = event.threads.pick(number)


@meaning(Printf)
def _printf(event: Issue[Printf], *values: Register) -> None:
    template = re.sub("%%|%ll[du]", lambda field: "%%" if field[0] == "%%" else "%d", event.op.format)
    columns = [event.threads.pick(value) for value in values]
    for thread in range(event.threads.count):
        sys.stdout.write(template % tuple(column[thread].item() for column in columns))


@meaning(Shuffle)
def _shuffle(event: Issue[Shuffle], word: Register, lane: Register) -> list[Register]:
    event.require_whole_warps()
    if not word.ndim:
        return [word]
    threads, lane = np.arange(len(word)), lane % WARP
    return [word[{"bfly": threads ^ lane, "idx": threads & -WARP | lane}[event.op.mode]]]


@meaning(Elect)
def _elect(event: Issue[Elect]) -> list[Register]:
    event.require_whole_warps()
    return [np.arange(event.block.size) % WARP == ELECTED_LANE]


@meaning(WaitForPreviousGrid)
def _wait_for_previous_grid(event: Issue[WaitForPreviousGrid]) -> None:
    event.clocks.learn(event.threads, event.clocks.previous_grid, event.time)


@meaning(LaunchDependents)
def _launch_dependents(event: Issue[LaunchDependents]) -> None:
    """The next grid must do its own waiting, so this changes nothing here."""


class _RegisterPool:
    def __init__(self, block: Block) -> None:
        self.owned = np.full(block.size, block.machine.launch.registers or 0)
        self.free = 0


@meaning(SetMaxRegisters)
def _set_register_count(event: Issue[SetMaxRegisters]) -> Waiting:
    event.require_whole_warpgroups()
    pool, count, index = event.block.unit(_RegisterPool), event.op.count, event.threads.index
    change, growing = count - pool.owned[index], event.op.change == "inc"
    for holds, rule in (
        (event.block.machine.launch.registers, "the launch must fix the number of registers at entry"),
        (count % 8 == 0 and 24 <= count <= 256, f"{count} is no multiple of 8 from 24 to 256"),
        ((change >= 0 if growing else change <= 0).all(), f"it cannot go from {pool.owned[index[0]]} to {count}"),
    ):
        if not holds:
            raise event.finding(f"illegal setmaxnreg.{event.op.change}", rule)
    while (needed := int(change.sum())) > pool.free:
        yield Wait(event, f"needs {needed} more registers, and {pool.free} are free", "register overdraft")
    pool.free -= needed
    pool.owned[index] = count
