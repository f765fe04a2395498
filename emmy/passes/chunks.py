"""Lets an f16 partial sum run on from one product into the next, and from one step of a loop into the next.

A hybrid `dot` promotes everything before it ends, which is right when it ends on a chunk's edge. Otherwise the
accumulator becomes three values: the f32 sum, the f16 partial sum, and the count of products in it. Where the count
is a constant, `simplify` folds the branches on it away.
"""

import math
from typing import NamedTuple

from emmy.ir.builder import Builder
from emmy.ir.core import Op, Program, Region, Value
from emmy.ir.dead_code import carried
from emmy.ir.types import TileType, bool_, f16, f32, i32
from emmy.passes.context import Context


class _Sum(NamedTuple):
    total: Value
    partial: Value
    summed: Value  # how many products are in `partial`


def split_chunks(program: Program, context: Context) -> None:
    if any(map(_sums_in_f16, program.ops("dot"))):
        _Chunker(program).visit(program.body, {})


def _sums_in_f16(op: Op | None) -> bool:
    return op is not None and op.kind == "dot" and op.attrs["accumulate"] != "fp32"


def _length(dot: Op) -> int:
    return -(-dot.attrs["k_range"][1] // 16) * 16


def _ends_on_edge(dot: Op) -> bool:
    return dot.attrs["accumulate"] == "hybrid" and _length(dot) % dot.attrs["promote_every"] == 0


def _alike(first: Op, second: Op) -> bool:
    return all(first.attrs[key] == second.attrs[key] for key in ("accumulate", "promote_every"))


class _Chunker(Builder):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self.users = program.users()
        self.replaced: dict[Value, Value] = {}

    def successor(self, value: Value, ops: list[Op]) -> Op | None:
        """The product among `ops` that accumulates into `value`, if nothing else reads it."""
        users = self.users[value]
        alone = len(users) == 1 and _sums_in_f16(users[0]) and users[0].operands[2] is value and users[0] in ops
        return users[0] if alone else None

    def chain(self, dot: Op, ops: list[Op]) -> list[Op]:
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
                if _sums_in_f16(op):
                    self.product(op, ops, unfinished, hands_on)
                    continue
                op.operands = self.current(op.operands)
                if op.kind == "for":
                    self.loop(op)
                    continue
                for inner in op.regions:
                    self.visit(inner, {})
                region.ops.append(op)
        region.results = self.current(region.results)

    def current(self, values: list[Value]) -> list[Value]:
        return [self.replaced.get(value, value) for value in values]

    def loop(self, loop: Op) -> None:
        (body,) = loop.regions
        crossing = []
        for number, (_, argument, last, _) in enumerate(carried(loop)):
            head, tail = self.successor(argument, body.ops), last.op
            if head is None or tail not in body.ops or not _sums_in_f16(tail) or len(self.users[last]) > 1:
                continue
            assert tail is not None
            into_tail = next(
                chain for op in body.ops if _sums_in_f16(op) and tail in (chain := self.chain(op, body.ops))
            )
            if _alike(head, tail) and not all(map(_ends_on_edge, into_tail)):
                crossing.append((number, argument, last))

        unfinished = {}
        for _, argument, _ in crossing:
            start = self.fresh(argument)[1:]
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

    def product(self, dot: Op, ops: list[Op], unfinished: dict[Value, _Sum], hands_on: frozenset[Value]) -> None:
        state = unfinished.pop(dot.operands[2], None)
        dot.operands = self.current(dot.operands)
        chain = self.chain(dot, ops)
        runs_on = len(chain) > 1 or dot.result in hands_on
        plain = dot.attrs["accumulate"] == "hybrid" and not dot.attrs.get("tested")
        if state is None and plain and (_ends_on_edge(dot) or not runs_on) and dot.result not in hands_on:
            self.region.ops.append(dot)
            return
        state = state or self.fresh(dot.operands[2])
        period, end = dot.attrs["promote_every"], dot.attrs["k_range"][1]
        step = end
        if period is not None:  # every chunk's edge falls on a multiple of this
            alike = [op for op in ops if _sums_in_f16(op) and op.result.type == dot.result.type and _alike(op, dot)]
            step = math.gcd(period, *map(_length, alike))
        for begin in range(0, end, step):
            state = self.piece(dot, state, (begin, min(begin + step, end)))
            if period is None:  # never promoted, so the count only has to say that something is pending
                state = state._replace(summed=self.const(1, i32))
            else:
                state = self.promote_when_full(state._replace(summed=self.apply("add", state.summed, step)), period)
        if runs_on:
            unfinished[dot.result] = state
        else:
            self.replaced[dot.result] = self.finish(state)

    def piece(self, dot: Op, state: _Sum, k_range: tuple[int, int]) -> _Sum:
        def multiply(acc: Value, mode: str) -> Value:
            operands = [*dot.operands[:2], acc]
            return self.value("dot", operands, acc.type, accumulate=mode, promote_every=None, k_range=k_range)

        partial = multiply(state.partial, "fp16")
        if not dot.attrs.get("tested"):
            return state._replace(partial=partial)
        finite = self.value("all_finite", [partial], TileType(bool_))
        with self.inside(Region()) as redo:
            redo.results = [multiply(self.promoted(state), "fp32"), self.fresh(state.total).partial]
        kept = Region(results=[state.total, partial])
        total, partial = self.op("if", [finite], [state.total.type, partial.type], [kept, redo], rare=1).results
        return _Sum(total, partial, state.summed)

    def fresh(self, total: Value) -> _Sum:
        return _Sum(total, self.splat(0, f16, total.shape), self.const(0, i32))

    def promoted(self, state: _Sum) -> Value:
        return self.apply("add", state.total, self.cast(state.partial, f32))

    def promote_when_full(self, state: _Sum, period: int) -> _Sum:
        full = self.apply("eq", state.summed, period)
        with self.inside(Region()) as promote:
            promote.results = list(self.fresh(self.promoted(state)))
        return _Sum(*self.op("if", [full], [value.type for value in state], [promote, Region(results=state)]).results)

    def finish(self, state: _Sum) -> Value:
        pending = self.apply("ne", state.summed, 0)
        with self.inside(Region()) as promote:
            promote.results = [self.promoted(state)]
        return self.op("if", [pending], [state.total.type], [promote, Region(results=[state.total])]).result
