"""Writes a loop that has been cut in two stages as a prologue, a steady state and an epilogue."""

from itertools import takewhile

from emmy.ir.builder import Builder
from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import Dot, For, If, Rearrange, RingRelease
from emmy.ir.program import Program
from emmy.ir.types import Memory
from emmy.passes.context import Context
from emmy.passes.pipeline.stages import Refusal, Stages, choose_stages, has_arithmetic


def overlap_products(program: Program, context: Context) -> None:
    for region in list(program.body.regions()):
        for loop in region.own(For):
            if not (
                any(dot.instruction.is_asynchronous for dot in loop.body.own(Dot)) and has_arithmetic(loop.body.ops)
            ):
                continue
            try:
                stages = choose_stages(program, loop)
            except Refusal as reason:
                context.note(loop.location, f"the loop's last product does not overlap its arithmetic, as {reason}")
                continue
            if any(isinstance(op, Dot) for op in stages.late):
                context.note(loop.location, "the loop's last product runs under the next step's arithmetic")
            else:
                context.note(
                    loop.location, "the arithmetic on the loop's last product runs under the next step's product"
                )
            _Expansion(stages).replace_in(region)


class _Expansion(Builder):
    """Its state is the loop's carried values, and then what the early stage has handed on."""

    def __init__(self, stages: Stages) -> None:
        super().__init__(location=stages.loop.location)
        self.loop, self.owned, self.handed_on = stages.loop, stages.owned, stages.handed_on
        self.early, self.late = list(stages.early), stages.late
        # What needs a late product's result ends the step, so that the early arithmetic does not wait for it.
        self.ending = _followers(stages.late)
        products = [op for op in self.early if isinstance(op, Dot)]
        has_late_product = any(isinstance(op, Dot) for op in self.late)
        self.behind = products[0 if has_late_product else -1] if products else None
        # Modulo variable expansion: a tile that is still in use when the next step makes its own needs two sets of
        # registers, which two copies of the step take in turn. That is so for sums.
        self.copies = 2 if any(value.made_by(Dot) for value in self.handed_on) else 1
        # An operand is made last, once the old one's product has ended. Otherwise ptxas serialises the products.
        for product in self.late:
            if isinstance(product, Dot) and product.x.is_register_tile:
                self._make_last(product.x.op)

    def _make_last(self, op: Op | None) -> None:
        """With the renamings that lead to it, which cost no instruction."""
        last: list[Op] = []
        while (
            op
            and op in self.early
            and not any(set(op.results) & set(it.inputs()) for it in self.early if it not in last)
        ):
            last.insert(0, op)
            op = op.source.op if isinstance(op, Rearrange) and op.renaming is not None else None
        self.early = [*(it for it in self.early if it not in last), *last]

    def replace_in(self, region: Region) -> None:
        loop, position = self.loop, region.ops.index(self.loop)
        # Slots that were held for the whole loop go back before the epilogue, unless that reads them.
        releases = list(takewhile(lambda op: isinstance(op, RingRelease), region.ops[position + 1 :]))
        shared = (value for op in self.late for value in op.operands if value.type.memory is Memory.SHARED)
        if any(value.op not in self.late for value in shared):
            releases = []
        with self.inside(Region()) as some_steps:
            state = self.steady_state(self.step(loop.start, loop.initial))
            some_steps.ops += releases
            mapping = self.late_mapping(state)
            self.emit(self.late, mapping)
            some_steps.results = self.with_late_results(state[: len(loop.initial)], mapping)
        no_step = Region(ops=[op.clone({}) for op in releases], results=loop.initial)
        self.op(If(), [self.apply("lt", loop.start, loop.stop)], (), [some_steps, no_step]).take_results(loop)
        region.ops[position : position + 1 + len(releases)] = self.region.ops

    def steady_state(self, state: list[Value]) -> list[Value]:
        start, stop, step = self.loop.controls
        second, types = self.apply("add", start, step), [value.type for value in state]
        with self.inside(Region(Value(value.type, value.name) for value in (start, *state))) as body:
            index, *arguments = body.arguments
            body.results = self.step(index, arguments)
            if self.copies == 2:
                body.results = self.step(following := self.apply("add", index, step), body.results)
                body.arguments.append(Value(start.type))
                body.results.append(self.apply("add", following, step))
        if self.copies == 1:
            return self.op(For(), [second, stop, step, *state], types, [body]).results
        stride = self.const(2 * step.constant, step.dtype) if step.constant else self.apply("add", step, step)
        bounds = [second, self.apply("sub", self.apply("max", stop, second), step), stride]
        *state, last = self.op(For(), [*bounds, *state, second], [*types, start.type], [body]).results
        with self.inside(Region()) as odd_step:
            odd_step.results = self.step(last, state)
        return self.op(If(), [self.apply("lt", last, stop)], types, [odd_step, Region(results=state)]).results

    def step(self, index: Value, state: list[Value]) -> list[Value]:
        """One early stage, and within it the last step's late stage, if the state has one."""
        body, count = self.loop.body, len(self.loop.initial)
        early, late = dict(zip(body.arguments, (index, *state[:count]), strict=True)), self.late_mapping(state)
        is_first = index is self.loop.start
        cut = 0 if self.behind is None else self.early.index(self.behind) + 1
        self.emit(self.early[:cut], early)
        self.emit([] if is_first else [op for op in self.late if op not in self.ending], late)
        self.emit(self.early[cut:], early)
        self.emit([] if is_first else self.ending, late)
        carried = [state[n] if n in self.owned else early.get(value, value) for n, value in enumerate(body.results)]
        carried = carried if is_first else self.with_late_results(carried, late)
        return [*carried, *(early[value] for value in self.handed_on)]

    def late_mapping(self, state: list[Value]) -> dict[Value, Value]:
        owned = {self.loop.body.arguments[1 + number]: state[number] for number in self.owned}
        return owned | dict(zip(self.handed_on, state[len(self.loop.initial) :], strict=False))

    def with_late_results(self, carried: list[Value], mapping: dict[Value, Value]) -> list[Value]:
        results = self.loop.body.results
        return [mapping[results[n]] if n in self.owned else value for n, value in enumerate(carried)]

    def emit(self, ops: list[Op], mapping: dict[Value, Value]) -> None:
        self.region.ops += [op.clone(mapping) for op in ops]


def _followers(late: list[Op]) -> list[Op]:
    """The operations that need the last late product's result."""
    values, followers = {op.result for op in late if isinstance(op, Dot)}, []
    last = max((number for number, op in enumerate(late) if isinstance(op, Dot)), default=len(late))
    for op in late[last + 1 :]:
        if not values.isdisjoint(op.inputs()):
            followers.append(op)
            values.update(op.results)
    return followers
