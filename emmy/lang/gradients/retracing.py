"""The kernels that go through the forward grid: to save what its loops make, and to go back through each step."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from emmy.ir.access import Access, Index
from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import AtomicAdd, For, Grid, Load
from emmy.ir.program import Program
from emmy.ir.types import TileType, f32, i64
from emmy.lang.gradients import memory
from emmy.lang.gradients.memory import Need
from emmy.lang.gradients.plan import Plan, Route
from emmy.lang.gradients.sweep import Sweep
from emmy.lang.gradients.terms import Gradients, loop, zeros
from emmy.lang.tile import Tile


class KernelWriter(Sweep):
    def __init__(self, plan: Plan, name: str, cotangents: dict[Value, Need]) -> None:
        super().__init__(plan, name, cotangents)
        self.remarks: dict[str, None] = {}

    def write(self) -> None:
        raise NotImplementedError

    def written(self) -> Program:
        with self.writer.running(sys._getframe()):
            self.write()
        return self.program

    def begin(self) -> None:
        ops = self.plan.program.body.ops
        for op in ops:
            if op is not self.plan.grid:
                self.repeat(op)
        self.writer.line = self.plan.grid.location

    @contextlib.contextmanager
    def grid(self, without: Sequence[Value], more: Tile | None, step: int = 1) -> Iterator[Tile]:
        """The forward grid without those axes, and with one more of that length. It gives that one's index."""
        forward, writer = self.plan.grid, self.writer
        kept = [axis for axis in forward.starts if axis not in without]
        self.primals.update(dict.fromkeys(without, writer.const(0, i64)))
        extents, steps = [self.extent(it)._read() for it in kept], [self.steps[it] for it in kept]
        if more is not None:
            extents, steps = [*extents, more._read()], [*steps, step]
        with writer.inside(Region(Value(TileType(i64)) for _ in steps)) as body:
            self.primals.update(zip(kept, body.arguments, strict=False))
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


class Saving(KernelWriter):
    """The forward kernel itself, which also keeps what the backward ones would need its loops for."""

    def repeat(self, op: Op) -> Op:
        self.writer.region.ops.append(copy := op.clone(self.primals))
        return copy

    def write(self) -> None:
        self.begin()
        with self.grid((), None):
            for op in self.plan.grid.body.ops:
                self.retrace(op) if isinstance(op, For) else self.repeat(op)


class Retraced(KernelWriter):
    """With `resumes`, `Saving` has been through its loops already."""

    def __init__(self, plan: Plan, name: str, cotangents: dict[Value, Need], resumes: bool) -> None:
        super().__init__(plan, name, cotangents)
        self.recalls = plan.grid.body.own(For) if resumes else []

    def retrace(self, op: Op) -> None:
        self.recall(op) if op in self.recalls else super().retrace(op)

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
