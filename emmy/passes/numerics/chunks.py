"""Lets a partial sum run on from one product into the next, and from one step of a loop into the next.

It is in f16, or in the 13 bits that some cards keep of a sum of FP8. Such a `dot` promotes everything before it ends,
which is right when it ends on a chunk's edge. Otherwise the accumulator becomes three values: the f32 sum, the partial
sum, and the count of products in it. Where the count is a constant, `simplify` folds the branches on it away.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from emmy.ir.builder import Builder
from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import Accumulation, AllFinite, Broadcast, Dot, For, If
from emmy.ir.program import Program
from emmy.ir.types import DType, TileType, bool_, f16, f32, i32
from emmy.passes.context import Context
from emmy.passes.numerics.products import set_accumulation


class _Sum(NamedTuple):
    total: Value
    partial: Value
    summed: Value  # how many products are in `partial`


def split_chunks(program: Program, context: Context) -> None:
    if _in_chunks(program.ops(Dot)):
        _Chunker(program, context).visit(program.body, {})


def _in_chunks(ops: Iterable[Op | None]) -> list[Dot]:
    return [op for op in ops if isinstance(op, Dot) and (op.accumulate != "fp32" or op.promote_every)]


def _length(dot: Dot) -> int:
    return -((dot.k_range[0] - dot.k_range[1]) // dot.instruction.k) * dot.instruction.k


def _ends_on_edge(dot: Dot) -> bool:
    return dot.promote_every is not None and _length(dot) % dot.promote_every == 0


def _alike(first: Dot, second: Dot) -> bool:
    return (first.accumulate, first.promote_every) == (second.accumulate, second.promote_every)


class _Chunker(Builder):
    def __init__(self, program: Program, context: Context) -> None:
        super().__init__(program.body)
        self.users, self.target = program.users(), context.target
        self.replaced: dict[Value, Value] = {}

    def successor(self, value: Value, ops: list[Op]) -> Dot | None:
        """The product among `ops` that accumulates into `value`, if nothing else reads it."""
        users = self.users[value]
        return next((dot for dot in _in_chunks(users) if len(users) == 1 and dot.acc is value and dot in ops), None)

    def chain(self, dot: Dot, ops: list[Op]) -> list[Dot]:
        chain = [dot]
        while (following := self.successor(chain[-1].result, ops)) and _alike(dot, following):
            chain.append(following)
        return chain

    def visit(self, region: Region, unfinished: dict[Value, _Sum], hands_on: frozenset[Value] = frozenset()) -> None:
        """`unfinished` has the sums that are still open. Those in `hands_on` stay so at the region's end."""
        ops, region.ops = region.ops, []
        with self.inside(region):
            for op in ops:
                self.location = op.location
                if isinstance(op, Dot) and _in_chunks([op]):
                    self.product(op, ops, unfinished, hands_on)
                    continue
                op.operands = self.current(op.operands)
                if isinstance(op, For):
                    self.loop(op)
                    continue
                for inner in op.regions:
                    self.visit(inner, {})
                region.ops.append(op)
        region.results = self.current(region.results)

    def current(self, values: list[Value]) -> list[Value]:
        return [self.replaced.get(value, value) for value in values]

    def loop(self, loop: For) -> None:
        body = loop.body
        crossing, sums = [], {}
        for number, (_, argument, last, _) in enumerate(loop.carried):
            head, tail = self.successor(argument, body.ops), last.made_by(Dot)
            if head is None or tail is None or tail not in _in_chunks(body.ops) or len(self.users[last]) > 1:
                continue
            into_tail = next(chain for dot in _in_chunks(body.ops) if tail in (chain := self.chain(dot, body.ops)))
            if _alike(head, tail) and not all(map(_ends_on_edge, into_tail)):
                crossing.append((number, argument, last))
                sums[argument] = head.instruction.sums

        unfinished = {}
        for _, argument, _ in crossing:
            start = self.fresh(argument, sums[argument])[1:]
            loop.operands += start
            body.arguments += [Value(value.type) for value in start]
            unfinished[argument] = _Sum(argument, *body.arguments[-2:])
        self.visit(body, unfinished, frozenset(last for _, _, last in crossing))
        self.region.ops.append(loop)
        for number, _, last in crossing:
            body.results[number] = unfinished[last].total
            body.results += unfinished[last][1:]
            ended = _Sum(loop.results[number], *(loop.add_result(value.type) for value in unfinished[last][1:]))
            self.replaced[ended.total] = self.finish(ended)

    def product(self, dot: Dot, ops: list[Op], unfinished: dict[Value, _Sum], hands_on: frozenset[Value]) -> None:
        state = unfinished.pop(dot.acc, None)
        dot.operands = self.current(dot.operands)
        chain = self.chain(dot, ops)
        runs_on = len(chain) > 1 or dot.result in hands_on
        # A warpgroup's product is asynchronous, so the pipeliner must see its promotion as an operation.
        plain = dot.promote_every and not (dot.is_tested or dot.instruction.stands_in)
        if state is None and plain and (_ends_on_edge(dot) or not runs_on) and dot.result not in hands_on:
            self.region.ops.append(dot)
            return
        state = state or self.fresh(dot.acc, dot.instruction.sums)
        period, (first, end) = dot.promote_every, dot.k_range
        step = end
        if period is not None:  # every chunk's edge falls on a multiple of this
            alike = [op for op in _in_chunks(ops) if op.result.type == dot.result.type and _alike(op, dot)]
            step = math.gcd(period, *map(_length, alike))
        for begin in range(first, end, step):
            state = self.piece(dot, state, (begin, min(begin + step, end)))
            if period is None:  # never promoted, so the count only has to say that something is pending
                state = state._replace(summed=self.const(1, i32))
            else:
                state = self.promote_when_full(state._replace(summed=self.apply("add", state.summed, step)), period)
        if runs_on:
            unfinished[dot.result] = state
        else:
            self.replaced[dot.result] = self.finish(state)

    def piece(self, dot: Dot, state: _Sum, k_range: tuple[int, int]) -> _Sum:
        def multiply(acc: Value, mode: Accumulation, promote_every: int | None = None) -> Value:
            part = Dot(accumulate=mode, promote_every=promote_every, k_range=k_range)
            set_accumulation(part, mode, dot.instruction.format, self.target)
            return self.value(part, [*dot.factors, acc], acc.type)

        partial = multiply(state.partial, "fp16" if state.partial.dtype is f16 else "fp32")
        if not dot.is_tested:
            return state._replace(partial=partial)
        finite = self.value(AllFinite(), [partial], TileType(bool_))
        with self.inside(Region()) as redo:
            redo.results = [
                multiply(self.promoted(state), "fp32", dot.promote_every),
                self.fresh(state.total, f16).partial,
            ]
        kept = Region(results=[state.total, partial])
        total, partial = self.op(If(rare=1), [finite], [state.total.type, partial.type], [kept, redo]).results
        return _Sum(total, partial, state.summed)

    def fresh(self, total: Value, dtype: DType) -> _Sum:
        return _Sum(total, self.splat(0, dtype, total.shape), self.const(0, i32))

    def promoted(self, state: _Sum) -> Value:
        start = state.total.made_by(Broadcast)
        if state.partial.dtype is f32 and start and start.source.constant == 0:  # a tensor core's sum is never -0
            return state.partial
        return self.apply("add", state.total, self.cast(state.partial, f32))

    def promote_when_full(self, state: _Sum, period: int) -> _Sum:
        full = self.apply("eq", state.summed, period)
        with self.inside(Region()) as promote:
            promote.results = list(self.fresh(self.promoted(state), state.partial.dtype))
        return _Sum(*self.op(If(), [full], [value.type for value in state], [promote, Region(results=state)]).results)

    def finish(self, state: _Sum) -> Value:
        pending = self.apply("ne", state.summed, 0)
        with self.inside(Region()) as promote:
            promote.results = [self.promoted(state)]
        return self.op(If(), [pending], [state.total.type], [promote, Region(results=[state.total])]).result
