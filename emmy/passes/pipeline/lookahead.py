"""Starts a loop's loads into registers some steps before they are needed.

Steps go in groups that last about as long as memory takes to answer, and each group starts the next one's loads.
A load that is the same in every step moves in front of the loop.
"""

from emmy.hardware.registers import SPARE_REGISTERS
from emmy.ir.builder import Builder
from emmy.ir.core import Region, Value
from emmy.ir.dead_code import remove_dead_code, slice_of
from emmy.ir.ops import Atomic, Dot, Fill, For, Load, Loop, Roles, Write
from emmy.ir.program import Program
from emmy.passes.context import Context
from emmy.passes.layout.registers import compute_registers, is_within_warps, peak_pressure, words_of

_LATENCY = 700  # in one thread's instructions
_MOST_STEPS = 8
_SHARE_OF_REGISTERS = 1 / 2  # for the loads of two groups
_ALWAYS, _BESIDE_PRODUCTS = 2, 8  # registers


def stream_loads(program: Program, context: Context) -> None:
    roles = program.ops(Roles)
    body, room = roles[0].consumer if roles else program.body, _room(program)
    loops = [(region, loop) for region in body.regions() for loop in region.own(For)]
    for region, loop in loops:
        if loop.body.find(Loop) or loop.step.constant is None:
            continue
        loads, left = [], room
        for load in loop.body.own(Load):
            is_worth_it = load.shape or not program.schedule.has_products
            if is_worth_it and words_of(load.result) <= left and is_known_early(program, loop, load):
                loads.append(load)
                left -= words_of(load.result)
        if loads:
            _run_ahead(region, loop, loads, room, context)
    if loops:
        remove_dead_code(program.body)


def _room(program: Program) -> int:
    """Registers for one group's loads."""
    available = compute_registers(program)
    if (peak := peak_pressure(program, program.schedule.warps)) is None:
        return int(available * _SHARE_OF_REGISTERS / 2)
    return max(_ALWAYS, min(_BESIDE_PRODUCTS, available - peak.registers - 2 * SPARE_REGISTERS))


def is_known_early(program: Program, loop: Loop, load: Load) -> bool:
    written = {op.alias_group for op in (*loop.body.find(Write), *program.ops(Atomic))}  # any block's atomics may land
    ops = slice_of(loop.body, [load.result])
    if not set(loop.body.arguments[1:]).isdisjoint(value for op in ops for value in op.operands):
        return False
    return all(op.alias_group not in written if isinstance(op, Load) else is_within_warps(op) for op in ops)


def _run_ahead(outer: Region, loop: For, loads: list[Load], room: int, context: Context) -> None:
    body, before = loop.body, Builder(location=loop.location)
    for load in list(loads):
        ops = slice_of(body, [load.result])
        if not any(loop.index in op.operands for op in ops):
            before.region.ops += ops
            body.ops = [op for op in body.ops if op not in ops]
            loads.remove(load)
    if not loads:
        outer.replace(loop, [*before.region.ops, loop])
        return
    work = sum(max(map(_registers, (*op.operands, *op.results)), default=0) for op in body.walk() if not op.constant)
    steps = min(_MOST_STEPS, -(-_LATENCY // work), room // sum(words_of(load.result) for load in loads))
    steps = 1 if loop.holds(Dot, Fill) else 1 << steps.bit_length() - 1
    for load in loads:
        context.note(load.location, f"load of `{load.array.name}`: runs {steps} step{'s' * (steps > 1)} ahead")
    _Groups(loop, loads, steps, before).emit()
    outer.replace(loop, before.region.ops)


def _registers(value: Value) -> int:
    return int(value.type.layout.registers) if value.is_register_tile else 1


class _Groups:
    def __init__(self, loop: For, loads: list[Load], steps: int, build: Builder) -> None:
        self.loop, self.loads, self.steps, self.build = loop, loads, steps, build
        self.stride, self.stop = loop.step.constant, loop.stop
        self.addresses = slice_of(loop.body, [load.result for load in loads])
        if steps > 1:  # whole groups only
            rest = (steps - 1) * self.stride
            self.stop = build.apply("sub", build.apply("max", loop.stop, loop.stop.dtype.limits[0] + rest), rest)

    def emit(self) -> None:
        loop, build, count = self.loop, self.build, len(self.loop.initial)
        initial = [*loop.initial, loop.start, *self.start_loads(loop.start)]
        with build.inside(Region(Value(value.type) for value in (loop.start, *initial))) as body:
            index, *state = body.arguments
            following = build.apply("add", index, self.steps * self.stride)
            loaded, state, ahead = iter(state[count + 1 :]), state[:count], self.start_loads(following)
            for mapping in self.indices(index):
                mapping |= dict(zip(loop.body.arguments[1:], state, strict=True))
                mapping |= {load.result: next(loaded) for load in self.loads}
                body.ops += [op.clone(mapping) for op in loop.body.ops if op not in self.loads]
                state = [mapping.get(value, value) for value in loop.body.results]
            body.results = [*state, following, *ahead]
        bounds = [loop.start, self.stop, build.const(self.steps * self.stride, loop.start.dtype)]
        main = build.op(For(), [*bounds, *initial], [value.type for value in initial], [body])
        if self.steps > 1:
            loop.start, loop.initial = main.results[count], main.results[:count]
            build.region.ops.append(loop)
            return
        main.results[:count] = loop.results
        for result in loop.results:
            result.op = main

    def indices(self, first: Value) -> list[dict[Value, Value]]:
        later = (self.build.apply("add", first, step * self.stride) for step in range(1, self.steps))
        return [{self.loop.index: index} for index in (first, *later)]

    def start_loads(self, first: Value) -> list[Value]:
        """Operation by operation, so that loads which wait for others all wait at once."""
        build, mappings = self.build, self.indices(first)
        exists = build.apply("lt", first, self.stop)
        for op in self.addresses:
            for mapping in mappings:
                twin = op.clone(mapping)
                if isinstance(twin, Load) and not twin.mask.shape:
                    twin.mask = build.apply("and", twin.mask, exists)
                build.region.ops.append(twin)
        return [mapping[load.result] for mapping in mappings for load in self.loads]
