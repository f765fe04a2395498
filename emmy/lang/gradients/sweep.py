"""Writes one step of the grid: the forward operations again, and then their gradients in reverse order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from emmy.errors import Location
from emmy.ir.access import Access, Index
from emmy.ir.core import AnyOp, Op, Region, Value
from emmy.ir.gradient import Differentiable
from emmy.ir.ops import ArrayOp, Carried, Dot, For, If, Load, Loop, Print, Store, Write
from emmy.ir.program import Program
from emmy.ir.types import TileType, Type, bf16, bool_, f16, f32, i64
from emmy.lang.functions import broadcast_to, cdiv, maximum, where
from emmy.lang.gradients import memory
from emmy.lang.gradients.activity import gains_of, is_active
from emmy.lang.gradients.memory import Need, tape_of
from emmy.lang.gradients.plan import Plan
from emmy.lang.gradients.terms import Gradients, loop, times, zeros
from emmy.lang.movement import common_shape
from emmy.lang.tile import Tile
from emmy.lang.tracer import Tracer, current


class Writer(Tracer):
    """Each operation gets the line of the forward one that it is for."""

    line: Location | None = None

    def op(self, op: AnyOp, operands=(), types=(), regions=()) -> AnyOp:  # type: ignore[no-untyped-def]
        super().op(op, operands, types, regions).location = self.line
        return op


def branch(condition: Tile, *arms: Callable[[], Sequence[Tile]]) -> list[Tile]:
    tracer, regions = current(), [Region(), Region()]
    for region, arm in zip(regions, arms, strict=True):
        with tracer.inside(region):
            region.results = [tile._read() for tile in arm()]
    types: list[Type] = [value.type for value in regions[0].results]
    return list(map(Tile, tracer.op(If(), [condition._read()], types, regions).results))


class Sweep:
    """A subclass writes the kernel's grid, and says in `deliver` where a load's gradient goes."""

    def __init__(self, plan: Plan, name: str, cotangents: dict[Value, Need]) -> None:
        self.plan, self.cotangents = plan, cotangents
        self.steps = dict(plan.ownership.steps)
        self.program = Program(name, Region())
        self.writer = Writer(self.program, plan.grid.location or Location("<kernel>", 0), [])
        self.needs: dict[Need, Value] = {}
        self.primals = {it: self.need(Need("argument", it), Value(it.type, it.name)) for it in plan.program.parameters}
        self.recalled: dict[Value, Value] = {}  # results that come from a tape, so that their operations may go
        self.slot: Tile  # the number of the forward grid's step

    def deliver(self, load: Load, found: Gradients) -> None:
        raise NotImplementedError

    def need(self, need: Need, parameter: Value) -> Value:
        return self.needs.setdefault(need, parameter)

    def scalar(self, need: Need) -> Tile:
        return Tile(self.need(need, memory.parameter(need.kind, i64, None)))

    def primal(self, value: Value) -> Tile:
        return Tile(self.primals[value])

    def gradients(self, known: dict[Value, Tile] | None = None) -> Gradients:
        found = Gradients(self.plan.active, self.primals)
        found.update(known or {})
        return found

    def access(self, op: ArrayOp) -> Access:
        return op.unbound().bind([self.primals[value] for value in op.operands]).access

    def steps_along(self, axis: Value) -> Tile:
        return cdiv(self.extent(axis), self.steps[axis])

    def extent(self, axis: Value) -> Tile:
        return self.primal(self.plan.grid.extents[self.plan.grid.starts.index(axis)])

    def go_to(self, axes: Sequence[Value], number: Tile) -> None:
        """Sets these axes of the forward grid to their step of that number, the last axis fastest."""
        for axis in reversed(axes):
            number, own = (number, number) if axis is axes[0] else divmod(number, self.steps_along(axis))
            self.primals[axis] = (own * self.steps[axis])._read()
        numbers = [(self.steps_along(it), self.primal(it) // step) for it, step in self.steps.items()]
        self.slot = reduce(lambda slot, it: slot * it[0] + it[1], numbers[1:], numbers[0][1])

    def _taped(self, tape: Need, step: Tile | None) -> Access:
        if tape.sides:
            return self.untiled(tape, tape.sides)
        array = self.need(tape, memory.parameter("workspace", tape.dtype, 2 + len(tape.shape)))
        return memory.whole_tile(
            array, (self.slot, Tile(self.writer.const(0, i64)) if step is None else step), tape.shape
        )

    def untiled(self, tape: Need, axes: Sequence[Value]) -> Access:
        """The tile of a tape with `sides` that has its rows and its columns along these."""
        others = [Index((self.primal(it) // step)._read()) for it, step in self.steps.items() if it not in axes]
        spans = [Index(self.primals[it], self.extent(it)._read(), axes.index(it)) for it in tape.sides]
        array = self.need(tape, memory.parameter("workspace", tape.dtype, len(self.steps)))
        always = self.writer.const(True, bool_)
        return Access(array, always, always, (*others, *spans), tuple(self.steps[it] for it in axes))

    def keep(self, tape: Need, value: Tile, step: Tile | None = None) -> None:
        """It is dropped again if nothing reads it."""
        memory.write(self._taped(tape, step), value)

    def kept(self, tape: Need, step: Tile | None = None) -> Tile:
        return memory.read(self._taped(tape, step))

    def repeat(self, op: Op) -> Op | None:
        """A forward operation, without its effects."""
        if isinstance(op, Write | Print):
            return None
        copy = op.clone(self.primals)
        for region in (inner for own in copy.regions for inner in own.regions()):
            region.ops = [it for it in region.ops if not isinstance(it, Write | Print)]
        self.writer.region.ops.append(copy)
        self.primals.update({value: self.recalled[value] for value in op.results if value in self.recalled})
        return copy

    def retrace(self, op: Op) -> None:
        """Repeats it, and keeps what a loop's gradient or another kernel may need."""
        self.writer.line, copy = op.location, self.repeat(op)
        if isinstance(op, For) and isinstance(copy, For) and is_active(op, self.plan.active):
            self._keep_variables(op, copy)
        if op.holds(Loop) and op in self.plan.grid.body.ops:
            for result in op.results:
                self.keep(tape_of("result", result), self.primal(result))

    def recall(self, op: Op) -> None:
        """In the place of `retrace`, where an earlier kernel has done that."""
        self.writer.line = op.location
        self.primals.update({it: self.kept(tape_of("result", it)).to(it.dtype)._read() for it in op.results})

    def sweep(self, region: Region, found: Gradients) -> None:
        found.region = region
        for op in region.ops:
            self.retrace(op)
        for op in reversed(region.ops):
            self.writer.line = op.location
            if isinstance(op, Write):
                self._undo_write(op, found)
            elif isinstance(op, For | If):
                if is_active(op, self.plan.active) or self.plan.overwrites(Region(ops=[op])):
                    self._undo_loop(op, found) if isinstance(op, For) else self._undo_branch(op, found)
            elif isinstance(op, Load) and op.result in found:
                self._undo_load(op, found)
            elif op.results and op.results[0] in found:
                assert isinstance(op, Differentiable), op
                op.gradient(found[op.result], found)

    def _keep_variables(self, op: For, copy: For) -> None:
        with self.writer.inside(Region()) as head:
            step = (Tile(copy.index) - Tile(copy.start)) // Tile(copy.step)
            for carried, argument in zip(op.carried, copy.body.arguments[1:], strict=True):
                self.keep(tape_of("variable", carried.argument, op), Tile(argument), step)
        copy.body.ops[:0] = head.ops
        for value in self.plan.worth_keeping(op):
            with self.writer.inside(Region()) as store:
                self.keep(tape_of("value", value, op), self.primal(value), step)
            maker = self.primals[value].op
            assert maker is not None
            copy.body.replace(maker, [maker, *store.ops])

    def _undo_load(self, load: Load, found: Gradients) -> None:
        if load.value in self.plan.active:  # the fill shows wherever another fill would
            fills = [self.writer.const(number, load.array.dtype) for number in (1, 2)]
            loads = [memory.emit(load.unbound(), replace(self.access(load), value=fill)) for fill in fills]
            found.add(load.value, where(Tile(loads[0].result) < Tile(loads[1].result), found[load.result], 0.0))
        if load in self.plan.routes:
            self.deliver(load, found)

    def _undo_write(self, op: Write, found: Gradients) -> None:
        if (need := self.cotangents.get(op.array)) is None:
            return
        array = self.need(need, memory.parameter(f"d_{op.array.name}", need.dtype, len(op.array.shape)))
        mask = self.primal(op.mask)
        for axis in self.plan.ownership.repeated_along(op) if isinstance(op, Store) else ():
            mask = mask & (self.primal(axis) == 0)  # one of them counts, as only one stays
        access = replace(self.access(op), array=array, mask=mask._read())
        found.add(op.value, memory.read(access).to(f32))
        if isinstance(op, Store) and op.array in self.plan.overwritten:  # what was there before gets none
            memory.write(access, zeros(()))

    def _from_outside(self, op: Op) -> list[Value]:
        read = (value for region in op.regions for value in region.inputs())
        return [value for value in dict.fromkeys(read) if value in self.plan.active]

    def _undo_branch(self, op: If, found: Gradients) -> None:
        outer = self._from_outside(op)

        def arm(region: Region) -> list[Tile]:
            inner = self.gradients({value: found[value] for value in outer if value in found})
            for value, result in zip(region.results, op.results, strict=True):
                if result in found:
                    inner.add(value, found[result])
            self.sweep(region, inner)
            return [inner.of(value) for value in outer]

        totals = branch(self.primal(op.condition), lambda: arm(op.regions[0]), lambda: arm(op.regions[1]))
        found.update(zip(outer, totals, strict=True))

    def variables(self, op: For) -> dict[Carried, list[Value] | None]:
        """The active ones, with their gains."""
        plan = self.plan
        return {it: gains_of(op, it, plan.users, plan.active) for it in op.carried if it.argument in plan.active}

    def enter_step(self, op: For, step: Tile) -> None:
        for argument in op.body.arguments[1:]:
            self.primals[argument] = self.kept(tape_of("variable", argument, op), step).to(argument.dtype)._read()
        for value in self.plan.worth_keeping(op):
            self.recalled[value] = self.kept(tape_of("value", value, op), step)._read()

    def _undo_loop(self, op: For, found: Gradients) -> None:
        """Where the loops are exchanged, it also keeps what gives each step's gradients of the variables."""
        variables, outer = self.variables(op), self._from_outside(op)
        start, stop, stride = map(self.primal, op.controls)
        is_exchanged = any(exchange.loop is op for exchange in self.plan.exchanges)
        seeds = {it: found.of(it.result) for it in variables}
        factored = [it for it, gains in variables.items() if gains and seed_tape(it, gains).dtype is not f32]
        whole = [it for it in variables if it not in factored]
        scaled = {it: gains for it, gains in variables.items() if gains and (is_exchanged or it in factored)}
        is_in_order = all(gains == [] for gains in variables.values()) and not self.plan.overwrites(op.body)
        count = cdiv(maximum(stop, start) - start, stride)
        for carried, gains in variables.items() if is_exchanged else ():
            sides = self.plan.sums[op].sides if op in self.plan.sums else ()
            self.keep(replace(seed_tape(carried, gains), sides=sides), seeds[carried])
        halves = {it: seeds[it].to(seed_tape(it, scaled[it]).dtype) for it in factored}

        def body(index: Tile, state: list[Tile]) -> list[Tile]:
            step = (index - start) // stride if is_in_order else count - 1 - index
            self.primals[op.index] = (index if is_in_order else start + step * stride)._read()
            self.enter_step(op, step)
            inner = self.gradients(dict(zip(outer, state, strict=False)))
            products = dict(zip(scaled, state[len(state) - len(scaled) :], strict=True))
            for carried, grad in zip(whole, state[len(outer) :], strict=False):
                inner.add(carried.last, grad)
                if is_exchanged:
                    self.keep(step_tape(op, carried), grad, step)
            for carried in factored:
                inner.add_factored(carried.last, halves[carried], products[carried])
            for carried, product in products.items() if is_exchanged else ():
                self.keep(gain_tape(op, carried, scaled[carried]), product, step)
            self.sweep(op.body, inner)
            later = [reduce(times, map(self.primal, scaled[it]), own) for it, own in products.items()]
            return [*map(inner.of, outer), *(inner.of(it.argument) for it in whole), *later]

        def first_product(carried: Carried) -> Tile:
            """A row with no gradient starts at zero, and so stays clear of its NaNs."""
            shape = gain_tape(op, carried, scaled[carried]).shape
            is_live = (seeds[carried] != 0).any(1, keepdims=True) if carried in factored else 1.0
            return broadcast_to(is_live, shape).to(f32)

        initial = [*map(found.of, outer), *(seeds[it] for it in whole), *map(first_product, scaled)]
        totals = loop((start, stop, stride) if is_in_order else (0, count, 1), initial, body)
        found.update(zip(outer, totals, strict=False))
        for carried, total in zip(whole, totals[len(outer) :], strict=False):
            found.add(carried.initial, total)
        for carried, product in zip(scaled, totals[len(totals) - len(scaled) :], strict=True):
            if carried in factored:
                found.add(carried.initial, times(seeds[carried], product))


def seed_tape(carried: Carried, gains: list[Value] | None) -> Need:
    """For a variable's gradient after its loop. One that goes only into products is kept as they take it.

    Each step may first scale the variable's rows, but not in f16, whose range the seed or a scaled operand could leave.
    """
    value, dtypes = carried.last, set()
    while (dot := value.made_by(Dot)) and dot.k_range == (0, dot.x.shape[1]):
        value = dot.acc
        dtypes.add(dot.x.dtype)
    if (
        dtypes == {bf16}
        and gains
        and [gain.shape for gain in gains] == [(value.shape[0], 1)]
        and (op := value.made_by("mul"))
    ):
        value, gains = carried.argument if carried.argument in op.operands else value, []
    is_half = gains == [] and value is carried.argument and dtypes in ({f16}, {bf16})
    return tape_of("seed", carried.argument, like=TileType(dtypes.pop() if is_half else f32, value.shape))


def gain_tape(op: For, carried: Carried, gains: list[Value]) -> Need:
    """For the product of all later steps' gains, which turns the seed into this step's gradient."""
    return tape_of("gain", carried.argument, op, TileType(f32, common_shape(*(gain.shape for gain in gains))))


def step_tape(op: For, carried: Carried) -> Need:
    return tape_of("gradient", carried.argument, op, TileType(f32, carried.argument.shape))
