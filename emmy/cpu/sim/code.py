"""Turns a thread program into a flat list of closures over a list of registers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from inspect import isgeneratorfunction

import numpy as np

from emmy.cpu.sim.events import Event
from emmy.cpu.sim.held import Held
from emmy.cpu.sim.meanings import ARITHMETIC, MEANINGS, mma, wgmma
from emmy.cpu.sim.tasks import Step, Task, Waiting
from emmy.cpu.sim.threads import Register, Threads
from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import Const, For, If, Loop
from emmy.ir.ops.thread import HoldsRegisters, Instruction, Mma, ScaledMma
from emmy.ir.program import Program

Registers = list[Register]


class Code:
    """`registers` is what each block starts with: the parameters in its first slots, and all constants."""

    def __init__(self, program: Program, parameters: Sequence[Register], held: set[Value]) -> None:
        self.steps: list[Step] = []
        self.registers: Registers = list(parameters)
        self._slots = {value: slot for slot, value in enumerate(program.parameters)}
        self._held = held
        self._arithmetic: list[Callable[[Registers], None]] = []  # the open run, which becomes one step
        self._region(program.body)
        self._emit(_exit)

    def _new_slot(self, content: Register = None) -> int:
        self.registers.append(content)
        return len(self.registers) - 1

    def _define(self, values: Sequence[Value]) -> list[int]:
        slots = [self._new_slot() for _ in values]
        self._slots.update(zip(values, slots, strict=True))
        return slots

    def _use(self, values: Sequence[Value]) -> list[int]:
        return [self._slots[value] for value in values]

    def _operands(self, op: Op, values: Sequence[Value]) -> list[int]:
        """Slots that hold plain registers, taken out of the wgmma pipeline where need be."""
        slots = self._use(values)
        if self._held and not isinstance(op, HoldsRegisters):
            for number, value in enumerate(values):
                if value in self._held:
                    source, slots[number] = slots[number], self._new_slot()
                    self._emit(_take_out(op, source, slots[number]))
        return slots

    def _here(self) -> int:
        if run := self._arithmetic:
            self._arithmetic = []
            self.steps.append(_run_all(run))
        return len(self.steps)

    def _emit(self, step: Step) -> int:
        position = self._here()
        self.steps.append(step)
        return position

    def _region(self, region: Region) -> None:
        # An `mma` is cheap only in a batch. So they, and the arithmetic on their results, are put off until needed.
        postponed: list[Op] = []
        depths: dict[Value, int] = {}
        for op in region.ops:
            depth = max((depths.get(value, 0) for value in op.operands), default=0) if depths else 0
            if isinstance(op, Mma | ScaledMma) or (depth and type(op) in ARITHMETIC):
                postponed.append(op)
                depths.update(dict.fromkeys(op.results, depth + (isinstance(op, Mma | ScaledMma))))
                continue
            if postponed and (depth or op.regions):
                self._catch_up(postponed, depths)
                postponed, depths = [], {}
            self._op(op)
        self._catch_up(postponed, depths)

    def _catch_up(self, ops: list[Op], depths: dict[Value, int]) -> None:
        batches: dict[tuple[object, ...], list[Op]] = defaultdict(list)
        for op in ops:
            depth = depths[op.results[0]]
            batches[
                (depth, 0, repr(op.attributes), len(op.results)) if isinstance(op, Mma | ScaledMma) else (depth, 1)
            ].append(op)
        for _, batch in sorted(batches.items()):
            if products := [op for op in batch if isinstance(op, Mma | ScaledMma)]:
                operands = [slot for op in batch for slot in self._operands(op, op.operands)]
                results = self._define([value for op in batch for value in op.results])
                self._emit(_instruction(batch[0], mma.batched(products), operands, results))
            else:
                for op in batch:
                    self._op(op)

    def _op(self, op: Op) -> None:
        if isinstance(op, Const):
            self._slots[op.result] = self._new_slot(op.result.dtype.carrier.type(op.constant))
        elif type(op) in ARITHMETIC:
            operands = self._operands(op, op.operands)
            self._arithmetic.append(_apply(ARITHMETIC[type(op)](op), operands, self._define(op.results)))
        elif isinstance(op, If):
            self._if(op)
        elif isinstance(op, Loop):
            self._loop(op)
        else:
            meaning = MEANINGS[type(op)]
            make = _blocking if isgeneratorfunction(meaning) else _instruction
            self._emit(make(op, meaning, self._operands(op, op.operands), self._define(op.results)))

    def _move(self, sources: list[int], targets: list[int]) -> None:
        def move(registers: Registers) -> None:
            for target, register in zip(targets, [registers[source] for source in sources], strict=True):
                registers[target] = register

        if targets:
            self._arithmetic.append(move)

    def _if(self, op: Op) -> None:
        (condition,), results = self._use(op.operands), self._define(op.results)

        def branch(task: Task) -> None:
            taken = task.threads.where(task.registers[condition])
            if not taken.count:
                task.position = otherwise
            elif taken.count < task.threads.count:
                others = task.threads.where(~taken.mask)
                join = task.part(others, end, results)
                if otherwise == end:
                    join.arrive(others, task.registers)
                else:
                    task.scheduler.start(task.block, others, task.registers, otherwise, join)

        def skip(task: Task) -> None:
            task.position = end

        self._emit(branch)
        self._region(op.regions[0])
        self._move(self._use(op.regions[0].results), results)
        otherwise = self._emit(skip) + 1
        self._region(op.regions[1])
        self._move(self._use(op.regions[1].results), results)
        end = self._emit(lambda task: task.rejoin(end))

    def _loop(self, op: Loop) -> None:
        body, is_counted = op.body, isinstance(op, For)
        bounds = [] if is_counted else [self._new_slot(np.int64(number)) for number in (0, 0, 1)]
        start, stop, stride, *initial = bounds + self._use(op.operands)
        index, *carried = self._define(body.arguments)
        self._slots.update(zip(op.results, carried, strict=True))

        def test(task: Task) -> None:
            registers, threads = task.registers, task.threads
            staying = threads.where(registers[index] < registers[stop] if is_counted else registers[carried[0]])
            if not staying.count:
                task.position = end
                return
            if staying.count < threads.count:
                leaving = threads.where(~staying.mask)
                task.part(leaving, end, carried).arrive(leaving, registers)
            if staying.where(registers[index] + registers[stride] <= registers[index]).count:
                raise Event(op, task.block, staying).finding("endless loop", "its index does not grow")

        def repeat(task: Task) -> None:
            task.registers[index] = task.registers[index] + task.registers[stride]
            task.position = top
            task.scheduler.on_progress()

        self._move([start, *initial], [index, *carried])
        top = self._emit(test)
        self._region(body)
        self._move(self._use(body.results), carried)
        self._emit(repeat)
        end = self._emit(lambda task: task.rejoin(end))


def _exit(task: Task) -> bool:
    task.block.cluster.running_threads -= task.threads.count
    return True


def _run_all(run: list[Callable[[Registers], None]]) -> Step:
    def step(task: Task) -> None:
        registers = task.registers
        for compute in run:
            compute(registers)

    return step


def _apply(function: Callable[..., Register], operands: list[int], results: list[int]) -> Callable[[Registers], None]:
    result, x, y = results[0], operands[0], operands[-1]

    def binary(registers: Registers) -> None:
        registers[result] = function(registers[x], registers[y])

    def single(registers: Registers) -> None:
        registers[result] = function(*[registers[slot] for slot in operands])

    def several(registers: Registers) -> None:
        for slot, register in zip(results, function(*[registers[slot] for slot in operands]), strict=True):
            registers[slot] = register

    return several if len(results) > 1 else binary if len(operands) == 2 else single


def _take_out(op: Op, source: int, target: int) -> Step:
    def step(task: Task) -> None:
        register = task.registers[source]
        if isinstance(register, Held):
            register = wgmma.take_out(register, op, task.block, task.threads)
        task.registers[target] = register

    return step


class _Guard:
    """Splits an instruction's operands from its guard, and from what the threads that fail the guard get."""

    def __init__(self, op: Op, operands: list[int], results: list[int]) -> None:
        self.results = results
        self.operands = operands
        self.guard = None
        if isinstance(op, Instruction) and op.guarded:
            own = len(operands) - len(results) - 1
            self.operands, self.fallbacks, self.guard = operands[:own], operands[own:-1], operands[-1]

    def threads(self, task: Task) -> Threads:
        return task.threads if self.guard is None else task.threads.where(task.registers[self.guard])

    def deliver(self, task: Task, threads: Threads, values: Sequence[Register] | None) -> None:
        registers = task.registers
        if self.results and threads.count < task.threads.count:
            others = [registers[slot] for slot in self.fallbacks]
            values = [np.where(threads.mask, *pair) for pair in zip(values, others, strict=True)] if values else others
        for slot, register in zip(self.results, values or (), strict=True):
            registers[slot] = register


def _instruction(op: Op, meaning: Callable[..., Registers | None], operands: list[int], results: list[int]) -> Step:
    guard = _Guard(op, operands, results)

    def step(task: Task) -> None:
        threads, values = guard.threads(task), None
        if threads.count:
            values = meaning(Event(op, task.block, threads), *[task.registers[slot] for slot in guard.operands])
        guard.deliver(task, threads, values)

    return step


def _blocking(op: Op, meaning: Callable[..., Waiting], operands: list[int], results: list[int]) -> Step:
    guard = _Guard(op, operands, results)

    def run(task: Task) -> Waiting:
        threads, values = guard.threads(task), None
        if threads.count:
            event = Event(op, task.block, threads)
            values = yield from meaning(event, *[task.registers[slot] for slot in guard.operands])
        guard.deliver(task, threads, values)

    def step(task: Task) -> bool:
        waiting = task.waiting or run(task)
        task.wait = next(waiting, None)
        task.waiting = waiting if task.wait else None
        return task.wait is not None

    return step
