"""Writes the backward kernels: one that retraces the forward grid, and one for each exchange of loops."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from emmy.ir.access import Access, Index
from emmy.ir.core import Op, Region, Value
from emmy.ir.dead_code import keep_only, needed_by
from emmy.ir.facts import minimum_terms
from emmy.ir.ops import AtomicAdd, Check, Grid, Load, Loop, Write
from emmy.ir.program import Program
from emmy.ir.types import TileType, bool_, f32, i64
from emmy.lang.functions import arange, cdiv, maximum, minimum, where
from emmy.lang.gradients import memory
from emmy.lang.gradients.memory import Need, tape_of
from emmy.lang.gradients.ownership import DATA, rises_with
from emmy.lang.gradients.plan import Exchange, Plan, Route
from emmy.lang.gradients.rules import Gradients, loop, times, zeros
from emmy.lang.gradients.sweep import Sweep, branch, gain_tape, seed_tape, step_tape
from emmy.lang.tile import Tile


class Part(NamedTuple):
    """A backward kernel. `needs` says what each of its parameters is."""

    program: Program
    needs: list[Need]
    remarks: list[str]


def backward_kernels(plan: Plan, cotangents: dict[Value, Need]) -> list[Part]:
    """In the order of their launches."""
    name = f"{plan.program.name}_backward"
    writers: list[_Kernel] = [_Retraced(plan, name, cotangents)]
    for exchange, loads in plan.exchanges.items():
        arrays = "_".join(dict.fromkeys(str(load.array.name).partition("[")[0] for load in loads))
        writers.append(_Exchanged(plan, f"{name}_{arrays}", cotangents, exchange))
    for writer in writers:
        with writer.writer.running(sys._getframe()):
            writer.write()
    _drop_unread_tapes(writers)
    parts = []
    for writer in (it for it in writers if it.program.ops(Write)):
        read = writer.program.body.inputs()
        needs = {need: value for need, value in writer.needs.items() if value in read}
        writer.program.body.arguments = list(needs.values())
        parts.append(Part(writer.program, list(needs), list(writer.remarks)))
    return parts


def _drop_unread_tapes(writers: Sequence["_Kernel"]) -> None:
    tapes = {value: need for writer in writers for need, value in writer.needs.items() if need.kind == "tape"}
    read: set[Need] = set()

    def roots(writer: _Kernel) -> list[Op]:
        writes = [op for op in writer.program.ops(Write) if op.array not in tapes or tapes[op.array] in read]
        return [*writes, *writer.program.ops(Check)]

    while True:
        ops = [op for writer in writers for op in needed_by(writer.program.body, roots(writer))[0]]
        if not (more := {tapes[op.array] for op in ops if isinstance(op, Load) and op.array in tapes} - read):
            break
        read |= more
    for writer in writers:
        keep_only(writer.program.body, roots(writer))


class _Kernel(Sweep):
    def __init__(self, plan: Plan, name: str, cotangents: dict[Value, Need]) -> None:
        super().__init__(plan, name, cotangents)
        self.remarks: dict[str, None] = {}

    def write(self) -> None:
        raise NotImplementedError

    def begin(self) -> None:
        ops = self.plan.program.body.ops
        for op in ops:
            if op is not self.plan.grid:
                self.repeat(op)
        self.writer.line = self.plan.grid.location

    @contextlib.contextmanager
    def grid(self, without: Sequence[Value], more: Tile | None) -> Iterator[Tile]:
        """The forward grid without those axes, and with one more of that length. It gives that one's index."""
        forward, writer = self.plan.grid, self.writer
        kept = [it for it in zip(forward.starts, forward.extents, forward.steps, strict=True) if it[0] not in without]
        self.primals.update(dict.fromkeys(without, writer.const(0, i64)))
        extents, steps = [self.primals[it[1]] for it in kept], [it[2] for it in kept]
        if more is not None:
            extents, steps = [*extents, more._read()], [*steps, 1]
        with writer.inside(Region(Value(TileType(i64)) for _ in steps)) as body:
            self.primals.update(zip((it[0] for it in kept), body.arguments, strict=False))
            self.go_to((), index := Tile(body.arguments[-1]))
            yield index
        writer.line = forward.location
        writer.op(Grid(steps=tuple(steps)), extents, (), [body])

    def count(self, axes: Sequence[Value]) -> Tile:
        return math.prod(map(self.steps_along, axes[1:]), start=self.steps_along(axes[0]))

    def destination(self, load: Load, share: Tile | None = None) -> Access:
        """In the result itself, or in the load's own layer of f32 sums."""
        array, access, is_direct = load.array, self.access(load), self.plan.is_direct(load.array)
        made = memory.parameter(
            f"d_{array.name}", array.dtype if is_direct else f32, len(array.shape) + (not is_direct)
        )
        access = replace(access, array=self.need(Need("gradient", array), made))
        line = f" at line {load.location.line}" if load.location else ""
        self.remarks[f"`{array.name}`{line}: {self.plan.routes[load].value}."] = None
        if is_direct:
            return access
        layer = self.scalar(Need("layer", load))
        return replace(access, indices=(Index((layer if share is None else layer + share)._read()), *access.indices))


class _Retraced(_Kernel):
    def write(self) -> None:
        self.begin()
        plan, shared = self.plan, self.plan.shared
        self.summed = [load for load, route in plan.routes.items() if route is Route.SHARES and self._stays(load)]
        if not shared:
            with self.grid((), None):
                self.sweep(plan.grid.body, self.gradients())
            return

        def step(number: Tile, totals: list[Tile]) -> list[Tile]:
            self.go_to(shared, number)
            found = self.gradients({load.result: total for load, total in zip(self.summed, totals, strict=True)})
            self.sweep(plan.grid.body, found)
            return [found[load.result] for load in self.summed]

        shares, count = self.scalar(Need("shares")), self.count(shared)
        with self.grid(shared, shares) as self.share:
            bounds = count * self.share // shares, count * (self.share + 1) // shares, 1
            totals = loop(bounds, [zeros(load.shape) for load in self.summed], step)
            self.go_to(shared, bounds[0])
            for op in plan.grid.body.ops:  # for the loads' positions
                self.repeat(op)
            for load, total in zip(self.summed, totals, strict=True):
                memory.write(self.destination(load, self.share), total)

    def _stays(self, load: Load) -> bool:
        """Whether it is the same in all of a share's steps, so that its gradient can be a sum in registers."""
        ownership = self.plan.ownership
        is_plain = not ownership.paths[load] and load.value not in self.plan.active
        return is_plain and ownership.sources(*load.operands[2:]).isdisjoint(self.plan.shared)

    def deliver(self, load: Load, found: Gradients) -> None:
        route, grad = self.plan.routes[load], found[load.result]
        if route is Route.EXCHANGE or load in self.summed:
            return
        access = self.destination(load, self.share if route is Route.SHARES else None)
        if route is Route.ATOMIC:
            memory.write(access, grad, AtomicAdd)
        else:
            memory.write(access, grad if route is Route.STORE else memory.read(access) + grad)


class _Exchanged(_Kernel):
    def __init__(self, plan: Plan, name: str, cotangents: dict[Value, Need], exchange: Exchange) -> None:
        super().__init__(plan, name, cotangents)
        (self.loop, self.loose), self.loads = exchange, plan.exchanges[exchange]

    def deliver(self, load: Load, found: Gradients) -> None:
        """`write` takes them from the sweep's results."""

    def write(self) -> None:
        self.begin()
        op, sources = self.loop, self.plan.ownership.sources
        varies = not sources(op.stop).isdisjoint(self.loose)
        rises = len(self.loose) == 1 and rises_with(op.stop, self.loose[0], self.plan.ownership)

        def count_idle(number: Tile, idle: list[Tile]) -> list[Tile]:
            return [idle[0] + (~self._arrive(number)).to(i64)]

        def step(number: Tile, totals: list[Tile]) -> list[Tile]:
            runs = self._arrive(number)
            return (
                branch(runs, lambda: self._add(totals), lambda: totals) if varies and not rises else self._add(totals)
            )

        with self.grid(self.loose, self.scalar(Need("steps", op))) as self.step:
            count, first = self.count(self.loose), Tile(self.writer.const(0, i64))
            if not varies:
                first = where(self._arrive(first), first, count)
            elif rises:  # as under a causal mask
                first = maximum(loop((0, count, 1), [first], count_idle)[0], 0)  # which proves it fit for 32 bits
            totals = loop((first, count, 1), [zeros(load.shape) for load in self.loads], step)
            self._arrive(Tile(self.writer.const(0, i64)))
            self.enter_step(op, self.step)
            for inner in op.body.ops:  # for the loads' positions
                self.repeat(inner)
            for load, total in zip(self.loads, totals, strict=True):
                memory.write(self._steady(load), total)

    def _arrive(self, number: Tile) -> Tile:
        """Goes to the loop's step in that step of the loose axes, and says whether the loop gets so far."""
        self.go_to(self.loose, number)
        ops = self.plan.grid.body.ops
        for op in ops[: ops.index(self.loop)]:
            self.writer.line = op.location
            if op.holds(Loop):
                self.primals.update({it: self.kept(tape_of("result", it)).to(it.dtype)._read() for it in op.results})
            else:
                self.repeat(op)
        self.writer.line = self.loop.location
        start, stop, stride = map(self.primal, self.loop.controls)
        step, sources = self.step, self.plan.ownership.sources
        for end in minimum_terms(self.loop.stop):  # no step gets further, so this only shows that 32 bits will do
            step = step if sources(end) else minimum(step, cdiv(maximum(self.primal(end), start) - start, stride))
        self.primals[self.loop.index] = (start + step * stride)._read()
        return self.primal(self.loop.index) < stop

    def _add(self, totals: list[Tile]) -> list[Tile]:
        op, sums = self.loop, dict(zip(self.loads, totals, strict=True))
        self.enter_step(op, self.step)
        found = self.gradients({load.result: total for load, total in sums.items() if not self._changing(load)})
        for carried, gains in self.variables(op).items():
            if gains is None:
                found.add(carried.last, self.kept(step_tape(op, carried), self.step))
                continue
            seed = self.kept(seed_tape(carried, gains))
            if not gains:
                found.add(carried.last, seed.to(f32))
            elif seed.dtype is f32:
                found.add(carried.last, times(seed, self.kept(gain_tape(op, carried, gains), self.step)))
            else:
                found.add_factored(carried.last, seed, self.kept(gain_tape(op, carried, gains), self.step))
        self.sweep(op.body, found)
        for load in filter(self._changing, self.loads):
            found[load.result] = sums[load] + where(self._takes_part(load), found.of(load.result), 0.0)
        return [found[load.result] for load in self.loads]

    def _changing(self, load: Load) -> list[Value]:
        """Its mask and its spans' ends, where they differ among the steps that are summed."""
        ends = (load.mask, *filter(None, (index.limit for index in load.access.indices)))
        return [end for end in ends if not self.plan.ownership.sources(end).isdisjoint((*self.loose, DATA))]

    def _takes_part(self, load: Load) -> Tile:
        mask = self.primal(load.mask)
        for index in load.access.indices:
            if index.limit and index.tile_axis is not None and index.limit in self._changing(load):
                shape = [length if axis == index.tile_axis else 1 for axis, length in enumerate(load.shape)]
                places = self.primal(index.start) + arange(load.shape[index.tile_axis])
                mask = mask & (places < self.primal(index.limit)).reshape(shape)
        return mask

    def _steady(self, load: Load) -> Access:
        """Where the sum goes, with none of the ends that change."""
        access, changing = self.destination(load), [self.primals[value] for value in self._changing(load)]
        indices = tuple(
            replace(index, limit=memory.length_of(access.array, axis)) if index.limit in changing else index
            for axis, index in enumerate(access.indices)
        )
        return replace(access, indices=indices, mask=self.writer.const(True, bool_) if changing else access.mask)
