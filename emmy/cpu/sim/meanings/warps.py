"""Where a thread is, what the lanes of a warp tell each other, and instructions that touch no memory."""

import sys

import numpy as np

from emmy.cpu.sim.events import Event
from emmy.cpu.sim.machine import Block
from emmy.cpu.sim.meanings.table import meaning
from emmy.cpu.sim.shared_memory import BASE
from emmy.cpu.sim.tasks import Wait, Waiting
from emmy.cpu.sim.threads import WARP, Register

ELECTED_LANE = 5  # PTX does not say which, so code that takes it for lane 0 should fail


@meaning("special")
def _special(event: Event) -> list[Register]:
    block, name = event.block, event.attrs["name"]
    if name == "tid.x":
        return [np.arange(block.size, dtype=np.int32)]
    width = block.machine.grid[0]
    y, x = divmod(block.number, width)
    return [np.int32({"ctaid.x": x, "ctaid.y": y, "nctaid.x": width, "cluster_ctarank": block.rank}[name])]


@meaning("shared_base")
def _shared_base(event: Event) -> list[Register]:
    return [np.int32(BASE)]


@meaning("pin")
def _pin(event: Event, word: Register) -> list[Register]:
    return [word]


@meaning("tile")
def _tile(event: Event, number: Register) -> None:
    event.block.tiles[event.threads.index] = event.threads.pick(number)


@meaning("printf")
def _printf(event: Event, *values: Register) -> None:
    template, columns = event.attrs["format"].replace("%lld", "%d"), [event.threads.pick(value) for value in values]
    for thread in range(event.threads.count):
        sys.stdout.write(template % tuple(column[thread].item() for column in columns))


@meaning("shfl")
def _shuffle(event: Event, word: Register) -> list[Register]:
    event.require_whole_warps()
    if not word.ndim:
        return [word]
    threads, lane = np.arange(len(word)), event.attrs["lane"] % WARP
    return [word[{"bfly": threads ^ lane, "idx": threads & -WARP | lane}[event.attrs["mode"]]]]


@meaning("elect")
def _elect(event: Event) -> list[Register]:
    event.require_whole_warps()
    return [np.arange(event.block.size) % WARP == ELECTED_LANE]


@meaning("griddepcontrol.wait")
def _wait_for_previous_grid(event: Event) -> None:
    event.clocks.learn(event.threads, event.clocks.previous_grid, event.time)


@meaning("griddepcontrol.launch_dependents")
def _launch_dependents(event: Event) -> None:
    """The next grid must do its own waiting, so this changes nothing here."""


class _RegisterPool:
    def __init__(self, block: Block) -> None:
        self.owned = np.full(block.size, block.machine.launch.registers or 0)
        self.free = 0


@meaning("setmaxnreg")
def _set_register_count(event: Event) -> Waiting:
    event.require_whole_warpgroups()
    pool, count, index = event.block.unit(_RegisterPool), event.attrs["count"], event.threads.index
    change, growing = count - pool.owned[index], event.attrs["change"] == "inc"
    for holds, rule in (
        (event.block.machine.launch.registers, "the launch must fix the number of registers at entry"),
        (count % 8 == 0 and 24 <= count <= 256, f"{count} is no multiple of 8 from 24 to 256"),
        ((change >= 0 if growing else change <= 0).all(), f"it cannot go from {pool.owned[index[0]]} to {count}"),
    ):
        if not holds:
            raise event.finding(f"illegal setmaxnreg.{event.attrs['change']}", rule)
    while (needed := int(change.sum())) > pool.free:
        yield Wait(event, f"needs {needed} more registers, and {pool.free} are free", "register overdraft")
    pool.free -= needed
    pool.owned[index] = count
