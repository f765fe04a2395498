"""Runs a cluster's threads, as many of them in lockstep as their control flow allows.

A task is a set of threads at one step of the code. Where they disagree at a branch or a loop's end it forks, and the
parts meet again at a join. Only the lanes of one warp really wait for each other there. So when nothing can run, warps
are let go from their joins and waits to run on alone; if there are none, that is a deadlock.

Lockstep is only a schedule. It orders nothing in the clocks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from emmy.cpu.sim.events import Event
from emmy.cpu.sim.held import merge
from emmy.cpu.sim.machine import Block, Cluster
from emmy.cpu.sim.threads import Register, Threads
from emmy.errors import EmmyError

Step = Callable[["Task"], bool | None]  # true where the task stops: it has ended, or it waits


class Wait(NamedTuple):
    """What a blocking instruction yields until it can go on."""

    event: Event
    reason: str
    title: str = "deadlock"
    divisible: bool = False  # warps wait for different things, and the instruction may be started again


Waiting = Generator[Wait, None, Any]


class Join:
    """The end of a branch or loop on which threads have parted. They bring its results, which lie in `slots`."""

    def __init__(self, task: Task, position: int, slots: Sequence[int]) -> None:
        self.position = position
        self.slots = slots
        self.parent = task.join
        self.block = task.block
        self.registers = task.registers
        self.expected = task.threads
        self.missing = task.threads
        self.results: list[Register] | None = None

    def arrive(self, threads: Threads, registers: list[Register]) -> None:
        results = [registers[slot] for slot in self.slots]
        if self.results is not None:
            results = [merge(threads.mask, new, old) for new, old in zip(results, self.results, strict=True)]
        self.results = results
        self.missing = self.missing.where(~threads.mask)

    def hand_results(self, registers: list[Register]) -> None:
        for slot, result in zip(self.slots, self.results or (), strict=True):
            registers[slot] = result


class Task:
    """The parts of a fork share one list of registers: each value is defined once, so they write different slots."""

    __slots__ = ("block", "join", "position", "registers", "scheduler", "threads", "wait", "waiting")

    def __init__(
        self,
        scheduler: Scheduler,
        block: Block,
        threads: Threads,
        registers: list[Register],
        position: int,
        join: Join | None,
    ) -> None:
        self.scheduler = scheduler
        self.block = block
        self.threads = threads
        self.registers = registers
        self.position = position
        self.join = join
        self.waiting: Waiting | None = None
        self.wait: Wait | None = None

    def part(self, leaving: Threads, position: int, slots: Sequence[int]) -> Join:
        """Some threads go another way, until the join at `position`."""
        if self.join is None or self.join.position != position:
            self.join = Join(self, position, slots)
            self.scheduler.joins.append(self.join)
        self.threads = self.threads.where(~leaving.mask)
        return self.join

    def rejoin(self, position: int) -> bool:
        """Whether this task ends here. The last to arrive goes on for all."""
        join = self.join
        if join is None or join.position != position:
            return False
        join.arrive(self.threads, self.registers)
        if join.missing.count:
            return True
        self.scheduler.joins.remove(join)
        join.hand_results(self.registers)
        self.threads, self.join = join.expected, join.parent
        return False


class Scheduler:
    def __init__(self, steps: list[Step], inseparable: int, on_progress: Callable[[], None]) -> None:
        self.steps = steps
        self.inseparable = inseparable  # how many threads always stay in one task, but for a branch among them
        self.on_progress = on_progress
        self.tasks: deque[Task] = deque()
        self.joins: list[Join] = []

    def start(
        self, block: Block, threads: Threads, registers: list[Register], position: int = 0, join: Join | None = None
    ) -> None:
        self.tasks.append(Task(self, block, threads, registers, position, join))

    def run(self, cluster: Cluster, registers: list[Register]) -> None:
        for block in cluster.blocks:
            self.start(block, block.threads, registers.copy())
        steps, idle = self.steps, 0
        while self.tasks:
            if idle == len(self.tasks):
                if not (self._open_joins() or self._divide_waits()):
                    raise self._deadlock()
                idle = 0
            task = self.tasks.popleft()
            waiting = task.waiting
            while True:
                task.position += 1
                if steps[task.position - 1](task):
                    break
            idle = idle + 1 if waiting is not None and task.waiting is waiting else 0
            if task.waiting is not None:
                task.position -= 1
                self.tasks.append(task)

    def _open_joins(self) -> bool:
        for join in self.joins:
            behind = np.zeros(-(-join.block.size // self.inseparable), bool)
            behind[join.missing.index // self.inseparable] = True
            ready = join.expected.where(~behind.repeat(self.inseparable)[: join.block.size])
            if ready.count:
                registers = join.registers.copy()
                join.hand_results(registers)
                join.expected = join.expected.where(~ready.mask)
                self.start(join.block, ready, registers, join.position + 1, join.parent)
                return True
        return False

    def _divide_waits(self) -> bool:
        for task in self.tasks:
            if task.wait and task.wait.divisible and len(groups := task.threads.groups(self.inseparable)) > 1:
                self.tasks.remove(task)
                for threads in groups:
                    self.start(task.block, threads, task.registers.copy(), task.position, task.join)
                return True
        return False

    def _deadlock(self) -> EmmyError:
        waits = sorted((task.wait for task in self.tasks if task.wait), key=lambda wait: wait.title == "deadlock")
        lines = [f"\n  {wait.event.describe()}\n    {wait.reason}" for wait in waits[:8]]
        return EmmyError(f"{waits[0].title}: no thread can go on{''.join(lines)}", waits[0].event.op.location)
