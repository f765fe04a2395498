"""The kernels whose grid has a forward loop, and which loop over axes of the forward grid."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from emmy.ir.access import Access
from emmy.ir.core import Region, Value
from emmy.ir.dead_code import slice_of
from emmy.ir.facts import minimum_terms
from emmy.ir.gradient import gradient_dtype
from emmy.ir.ops import Broadcast, Dot, Load, Loop, Reshape, Transpose
from emmy.ir.types import bool_, f32, i64
from emmy.lang.functions import arange, cdiv, maximum, minimum, where
from emmy.lang.gradients import memory
from emmy.lang.gradients.memory import Need
from emmy.lang.gradients.ownership import DATA, rises_with
from emmy.lang.gradients.plan import Exchange, Plan
from emmy.lang.gradients.products import Factor
from emmy.lang.gradients.retracing import KernelWriter
from emmy.lang.gradients.sweep import branch, gain_tape, seed_tape, step_tape
from emmy.lang.gradients.terms import Gradients, loop, product, times, zeros
from emmy.lang.tile import Tile


class Exchanged(KernelWriter):
    def __init__(self, plan: Plan, name: str, cotangents: dict[Value, Need], exchange: Exchange) -> None:
        super().__init__(plan, name, cotangents)
        (self.loop, self.loose), self.loads = exchange, plan.exchanges[exchange]
        self.invariant, self.inner = self._split()
        # The loop sums the gradients of its own loads, and of what it takes from the invariant work.
        read = {*self.loop.body.results, *(value for op in self.inner.ops for value in op.inputs())}
        taken = [it.result for it in self.invariant.ops if it not in self.inner.ops and it.result in read]
        own = [load.result for load in self.loads if load in self.inner.ops]
        self.summed = [*own, *filter(plan.active.__contains__, taken)]

    def _split(self) -> tuple[Region, Region]:
        """The work that all the summed steps share, and the rest. The sweep goes through the first once, after them."""
        body, sources = self.loop.body, self.plan.ownership.sources
        varying, invariant = set(body.arguments[1:]), []
        for op in body.ops:
            is_plain = len(op.results) == 1 and not (op.regions or op.has_effects)
            if is_plain and varying.isdisjoint(op.operands) and sources(op.result).isdisjoint(self.loose):
                invariant.append(op)
            else:
                varying.update(op.results)
        if not (any(isinstance(op, Dot) for op in invariant) and sources(self.loop.stop).isdisjoint(self.loose)):
            return Region(), body
        inner, read = [], set(body.results)
        for op in reversed(body.ops):  # a view is in both, so that its source has a single sum
            is_view = op.kind == "cast" or isinstance(op, Broadcast | Reshape | Transpose)
            if op not in invariant or (is_view and op.result in read):
                inner.append(op)
                read.update(op.inputs())
        return Region(ops=invariant), Region(ops=inner[::-1])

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
            for shared in self.invariant.ops:
                self.repeat(shared)
            totals = loop((first, count, 1), [zeros(value.shape) for value in self.summed], step)
            runs = self._arrive(Tile(self.writer.const(0, i64)))
            self.enter_step(op, self.step)
            self.sweep(self.invariant, found := self.gradients(dict(zip(self.summed, totals, strict=True))))
            for inner in op.body.ops:  # for the loads' positions
                self.repeat(inner)
            for load in self.loads:
                if load in self.invariant.ops:  # so its mask and its ends are the same in every step
                    memory.write(self.destination(load), where(runs, found.of(load.result), 0.0))
                else:
                    memory.write(self._steady(load), found.of(load.result))

    def _arrive(self, number: Tile) -> Tile:
        """Goes to the loop's step in that step of the loose axes, and says whether the loop gets so far."""
        self.go_to(self.loose, number)
        ops = self.plan.grid.body.ops
        for op in ops[: ops.index(self.loop)]:
            self.writer.line = op.location
            self.recall(op) if op.holds(Loop) else self.repeat(op)
        self.writer.line = self.loop.location
        start, stop, stride = map(self.primal, self.loop.controls)
        step, sources = self.step, self.plan.ownership.sources
        for end in minimum_terms(self.loop.stop):  # no step gets further, so this only shows that 32 bits will do
            step = step if sources(end) else minimum(step, cdiv(maximum(self.primal(end), start) - start, stride))
        self.primals[self.loop.index] = (start + step * stride)._read()
        return self.primal(self.loop.index) < stop

    def _add(self, totals: list[Tile]) -> list[Tile]:
        op, sums = self.loop, dict(zip(self.summed, totals, strict=True))
        changing = {load.result: load for load in self.loads if load in self.inner.ops and self._changing(load)}
        self.enter_step(op, self.step)
        found = self.gradients({value: total for value, total in sums.items() if value not in changing})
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
        self.sweep(self.inner, found)
        for value, load in changing.items():
            found[value] = sums[value] + where(self._takes_part(load), found.of(value), 0.0)
        return [found[value] for value in self.summed]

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


class Products(KernelWriter):
    """For a load in a loop that only sums products. `sizes` are its own product's rows, columns and depth."""

    def __init__(self, plan: Plan, name: str, exchange: Exchange, load: Load, sizes: Sequence[int]) -> None:
        super().__init__(plan, name, {})
        (self.loop, loose), self.load, self.sums = exchange, load, plan.sums[exchange.loop]
        self.axes = [index.start for index in load.access.indices if index.tile_axis is not None]
        (depth,) = (axis for axis in self.sums.sides if axis not in self.axes)
        self.loose = [*(axis for axis in loose if axis is not depth), depth]
        self.sizes = dict(zip([*self.axes, depth], sizes, strict=True))
        self.steps |= {axis: self.sizes[axis] for axis in self.sums.sides}

    def write(self) -> None:
        self.begin()
        op = self.loop
        with self.grid(self.loose, self.primal(op.stop), self.sizes[op.index]) as start:
            self.writer.line, self.primals[op.index] = op.location, start._read()
            total = self._summed(self.loose, zeros(tuple(self.sizes[axis] for axis in self.axes)))
            self.primals.update(dict.fromkeys(self.loose, self.writer.const(0, i64)))
            self._place(self.load)
            memory.write(self._along(self.axes, self.load, self.destination(self.load)), total)

    def _summed(self, loose: Sequence[Value], total: Tile) -> Tile:
        def step(start: Tile, totals: list[Tile]) -> list[Tile]:
            self.primals[loose[0]] = start._read()
            return [self._summed(loose[1:], totals[0])]

        return loop((0, self.extent(loose[0]), self.steps[loose[0]]), [total], step)[0] if loose else self._add(total)

    def _add(self, total: Tile) -> Tile:
        """One step's products: of a sum's gradient and the other factor, wherever the load has a gradient."""
        active, depth = self.plan.active, self.loose[-1]
        for carried, *pair in self.sums.terms:
            for own, other in (pair, pair[::-1]):
                if own.load is self.load and own.value in active and carried.argument in active:
                    seed = replace(seed_tape(carried, []), sides=self.sums.sides)
                    left, right = (
                        self._factor(other, axes) if self.loop.index in axes else memory.read(self.untiled(seed, axes))
                        for axes in ([self.axes[0], depth], [depth, self.axes[1]])
                    )
                    dtype = gradient_dtype(own.value.dtype)
                    total = product(left.to(dtype), right.to(dtype), total)
        return total

    def _factor(self, factor: Factor, axes: Sequence[Value]) -> Tile:
        self._place(factor.load)
        tile = memory.read(self._along(axes, factor.load, self.access(factor.load)))
        return functools.reduce(Tile.to, factor.casts, tile)

    def _place(self, load: Load) -> None:
        """Works out its position."""
        for op in slice_of(Region(ops=[*self.plan.grid.body.ops, *self.loop.body.ops]), load.operands):
            self.repeat(op)

    def _along(self, axes: Sequence[Value], load: Load, access: Access) -> Access:
        """The access that goes with a load, for a tile whose rows and columns lie along these."""
        numbers = (axes.index(it.start) for it in load.access.indices if it.tile_axis is not None)
        indices = (it if it.tile_axis is None else replace(it, tile_axis=next(numbers)) for it in access.indices)
        return replace(access, indices=tuple(indices), shape=tuple(self.sizes[axis] for axis in axes))
