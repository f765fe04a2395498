"""Shares a tile's loops among the blocks of a cluster, for grids whose tiles are few and long.

Each block takes an unbroken run of the steps, and their results are combined in order. That is the same on every
device and in every run. The blocks all do what stands outside those loops, and share its stores.
"""

from collections.abc import Callable

from emmy.errors import Location
from emmy.ir.builder import Builder
from emmy.ir.core import Op, Region, Value
from emmy.ir.dead_code import remove_dead_code
from emmy.ir.facts import Facts
from emmy.ir.ops import (
    ArrayOp,
    Atomic,
    Broadcast,
    CombineParts,
    Dot,
    For,
    If,
    LastPart,
    Load,
    Loop,
    Parts,
    Print,
    Write,
    fold_identity,
)
from emmy.ir.ops.parts import Among
from emmy.ir.program import Program
from emmy.ir.schedule import TileOrder, band_rows
from emmy.ir.types import TileType, f32, i64
from emmy.passes.context import Context
from emmy.passes.numerics.recurrences import Recurrence, has_free_order, recurrences
from emmy.settings import STREAM_K

_FARTHEST = 1 << 40  # a loop's bounds, so that no share of it wraps


class Unsplittable(Exception):
    """Why a kernel's loops stay whole."""

    def __init__(self, reason: str, location: Location | None) -> None:
        super().__init__(reason)
        self.location = location


def split_loops(program: Program, context: Context) -> None:
    wanted = context.settings.split or 1
    if wanted == 1:
        return
    try:
        if not context.target.has("clusters"):
            raise Unsplittable(f"{context.target.name} has no clusters", None)
        plan = SplitPlan(program)
        if wanted == STREAM_K and not plan.has_plain_sums:
            raise Unsplittable("stream-K takes no loop that reads its running values", plan.loops[0][1].location)
    except Unsplittable as refusal:
        context.note(refusal.location, f"no split, as {refusal}")
        return
    count, last = (wanted, None) if isinstance(wanted, int) else (2, _last_part(program, context))
    for region, loop, carried in plan.loops:
        build = _Splitter(loop, count, last)
        results = build.split(carried)
        region.replace(loop, build.region.ops)
        region.substitute(dict(zip(loop.results, results, strict=True)))
        where = ", in a last wave that fills at most half of the SMs (stream-K)" if last else ""
        context.note(loop.location, f"the loop's steps are shared by {count} blocks of a cluster{where}")
    remove_dead_code(program.body)


def _last_part(program: Program, context: Context) -> Value:
    grid, wave = program.grid, context.target.sms // 2 * 2
    assert grid is not None
    order = TileOrder(True, band_rows(grid.steps, wave) if program.ops(Dot) else 1, wave)
    build = Builder(location=grid.location)
    op = build.op(LastPart(steps=tuple(grid.steps), order=order), [*grid.starts, *grid.extents], [TileType(i64)])
    grid.body.ops.insert(0, op)
    return op.result


class SplitPlan:
    """The loops to share. `keeps_bits` says that no sum whose order the language fixes is among them."""

    def __init__(self, program: Program) -> None:
        self.loops: list[tuple[Region, For, list[Recurrence]]] = []
        self.keeps_bits = self.has_plain_sums = True
        if (grid := program.grid) is None or not grid.holds(Loop):
            raise Unsplittable("the grid holds no loop", grid.location if grid else None)
        self._users, self._facts = program.users(), Facts(program)
        for op in grid.walk():
            if isinstance(op, Print) or (isinstance(op, Atomic) and self._users[op.result]):
                raise Unsplittable("every block would do this again", op.location)
            if isinstance(op, Write) and not _excludes_others(grid.body, op):
                raise Unsplittable(f"the kernel touches `{op.array.name}` elsewhere too", op.location)
        self._visit(grid.body, is_combined=False)

    def _visit(self, region: Region, is_combined: bool) -> bool:
        """Returns whether the blocks may have met by the region's end."""
        for op in region.ops:
            if isinstance(op, If):
                is_combined = any([self._visit(inner, is_combined) for inner in op.regions])
            elif is_combined and any(map(_needs_a_ring, op.walk())):  # whose memory the blocks meet in
                raise Unsplittable("this product follows a loop that is to be shared", op.location)
            elif isinstance(op, Loop):
                is_combined |= self._add(region, op)
        return is_combined

    def _add(self, region: Region, loop: Loop) -> bool:
        if not isinstance(loop, For) or (carried := recurrences(loop, self._users)) is None:
            raise Unsplittable("each step of this loop needs the one before", loop.location)
        if any(max(map(abs, self._facts[bound][:2])) > _FARTHEST for bound in loop.controls):
            raise Unsplittable("the loop's bounds may be any 64-bit number", loop.location)
        is_run_twice = any(it.is_read for it in carried)
        if is_run_twice and (loop.has_effects or any(map(_needs_a_ring, loop.walk()))):
            raise Unsplittable("a store or a product in this loop needs its running maximum", loop.location)
        for write in loop.body.find(Write):
            commutes = isinstance(write, Atomic) and write.combine not in ("exch", "cas")
            if not commutes and not _is_steps_own(loop, write):
                raise Unsplittable("two steps of the loop may store to one element", write.location)
            self.keeps_bits &= not (commutes and write.array.dtype.is_float)
        self.has_plain_sums &= not any(it.is_read or it.decay for it in carried)
        self.loops.append((region, loop, carried))
        self.keeps_bits &= all(map(has_free_order, carried, loop.results, [self._users] * len(carried)))
        return bool(carried)


def _needs_a_ring(op: Op) -> bool:
    return isinstance(op, Dot) or (isinstance(op, Load) and op.demands_tma)


def _excludes_others(region: Region, write: Write) -> bool:
    """Whether every other access to its memory lies in the other arm of a branch. A loop's steps may take both."""
    for op in region.ops:
        arms = [arm for arm in op.regions if isinstance(op, If) and write in arm.walk()]
        if arms and not _excludes_others(arms[0], write):
            return False
        others = [] if arms else [it for it in op.walk() if isinstance(it, ArrayOp) and it is not write]
        if any(other.alias_group == write.alias_group for other in others):
            return False
    return True


def _is_steps_own(loop: For, write: Write) -> bool:
    return any(
        index.start is loop.index
        and (1 if index.tile_axis is None else write.shape[index.tile_axis]) <= loop.step.constant
        for index in write.access.indices
    )


class _Splitter(Builder):
    def __init__(self, loop: For, count: int, last: Value | None) -> None:
        """With `last`, the parts after that one are empty."""
        super().__init__(location=loop.location)
        self.loop, self.count, self.last = loop, count, last
        self.share = self.share_of(count)
        if last is not None:
            self.share = self.apply("select", self.apply("eq", last, 0), self.share_of(1), self.share)

    def share_of(self, count: int) -> Value:
        loop = self.loop
        stride = self.apply("mul", loop.step, count)
        length = self.apply("max", self.apply("sub", loop.stop, loop.start), 0)
        steps = self.apply("floordiv", self.apply("add", length, self.apply("sub", stride, 1)), stride)
        return self.apply("mul", steps, loop.step)

    def split(self, carried: list[Recurrence]) -> list[Value]:
        initial, combines = self.loop.initial, [it.combine for it in carried]
        fresh = [self.identity(kind, value) for kind, value in zip(combines, initial, strict=True)]
        read = [number for number, it in enumerate(carried) if it.is_read]
        decays = {number: it.decay for number, it in enumerate(carried) if it.decay}
        # A first pass gives each block the running values that the whole loop would have at its first step.
        own = (
            self.parts(lambda part: [it for n, it in enumerate(self.run(part, fresh, [])) if n in read]) if read else []
        )

        def main(part: Value) -> list[Value]:
            starts, before = list(fresh), self.combine(own, [combines[n] for n in read], "before", part)
            for number, value in zip(read, before, strict=True):
                starts[number] = self.apply(combines[number], initial[number], value)
            return self.run(part, starts, list(decays.values()))

        results = self.parts(main)
        results, factors = results[: len(carried)], results[len(carried) :]
        if decays:
            weighed = self.parts(lambda part: self.decayed([results[n] for n in decays], factors, part))
            results = [dict(zip(decays, weighed, strict=True)).get(n, value) for n, value in enumerate(results)]
        among: Among = "through" if self.last else "all"
        combined = [*combines, *["mul"] * len(factors)]
        totals = self.combine([*results, *factors], combined, among, self.last or self.const(0, i64))
        for number, factor in zip(decays, totals[len(carried) :], strict=True):
            initial[number] = (
                initial[number] if _is_zero(initial[number]) else self.apply("mul", initial[number], factor)
            )
        return [
            total if kind == "add" and _is_zero(start) else self.apply(kind, start, total)
            for kind, start, total in zip(combines, initial, totals, strict=False)
        ]

    def identity(self, combine: str, like: Value) -> Value:
        if combine == "add" and _is_zero(like):
            return like
        return self.splat(fold_identity(combine, like.dtype), like.dtype, like.shape)

    def parts(self, body: Callable[[Value], list[Value]]) -> list[Value]:
        with self.inside(Region([Value(TileType(i64), "part")])) as region:
            region.results = body(region.arguments[0])
        return self.op(Parts(count=self.count), (), [value.type for value in region.results], [region]).results

    def run(self, part: Value, initial: list[Value], factors: list[Value]) -> list[Value]:
        """The part's steps. The product of each of `factors` over them follows the loop's own results."""
        mapping: dict[Value, Value] = {}
        loop = self.loop.clone(mapping)
        loop.start = self.apply("add", loop.start, self.apply("mul", part, self.share))
        loop.stop = self.apply("min", self.apply("add", loop.start, self.share), loop.stop)
        loop.initial = [*initial, *(self.splat(1, f32, factor.shape) for factor in factors)]
        for factor in factors:
            loop.body.arguments.append(Value(factor.type))
            loop.body.results.append(
                Builder(loop.body, self.location).apply("mul", loop.body.arguments[-1], mapping[factor])
            )
            loop.add_result(factor.type)
        self.region.ops.append(loop)
        return loop.results

    def decayed(self, sums: list[Value], factors: list[Value], part: Value) -> list[Value]:
        later = self.combine(factors, ["mul"] * len(factors), "after", part)
        own = self.combine(sums, ["add"] * len(sums), "own", part)
        return [self.apply("mul", total, factor) for total, factor in zip(own, later, strict=True)]

    def combine(self, values: list[Value], combines: list[str], among: Among, part: Value) -> list[Value]:
        if not values:
            return []
        op = CombineParts(combines=tuple(combines), among=among)
        return self.op(op, [part, *values], [value.type for value in values]).results


def _is_zero(value: Value) -> bool:
    return (op.source if (op := value.made_by(Broadcast)) else value).constant == 0
