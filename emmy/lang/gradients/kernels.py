"""Writes the backward kernels: one that retraces the forward grid, and those of each exchange of loops."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from emmy.ir.core import Op, Value
from emmy.ir.dead_code import keep_only, needed_by, remove_dead_code
from emmy.ir.ops import Check, Load, Print, Write
from emmy.ir.program import Program
from emmy.lang.gradients.exchanging import Exchanged, Products
from emmy.lang.gradients.memory import Need
from emmy.lang.gradients.plan import Plan
from emmy.lang.gradients.retracing import KernelWriter, Retraced, Saving

_ANY_SIZES = 64, 64, 64


class Part(NamedTuple):
    """A derived kernel. `needs` says what each of its parameters is."""

    program: Program
    needs: list[Need]
    remarks: list[str]
    resized: Callable[[Sequence[int]], Program] | None = None  # where any sizes of its product will do


def backward_kernels(plan: Plan, cotangents: dict[Value, Need], saves: bool) -> list[Part]:
    """In the order of their launches. With `saves`, the first runs in the forward kernel's place."""
    name = f"{plan.program.name}_backward"
    writers: list[KernelWriter] = [Saving(plan, plan.program.name, {})] if saves else []
    writers.append(Retraced(plan, name, cotangents, resumes=saves))
    resizers: dict[KernelWriter, Callable[[Sequence[int]], KernelWriter]] = {}
    for exchange, loads in plan.exchanges.items():
        for group in [[load] for load in loads] if exchange.loop in plan.sums else [loads]:
            own_name = "_".join([name, *dict.fromkeys(str(load.array.name).partition("[")[0] for load in group)])
            if exchange.loop in plan.sums:
                resize = functools.partial(Products, plan, own_name, exchange, group[0])
                writers.append(resize(_ANY_SIZES))
                resizers[writers[-1]] = resize
            else:
                writers.append(Exchanged(plan, own_name, cotangents, exchange))
    for writer in writers:
        writer.written()
    _drop_unread_tapes(writers)
    return [_part(writer, resizers.get(writer)) for writer in writers if writer.program.ops(Write)]


def _part(writer: KernelWriter, resize: Callable[[Sequence[int]], KernelWriter] | None) -> Part:
    read = writer.program.body.inputs()
    needs = [need for need, value in writer.needs.items() if value in read]

    def finished(own: KernelWriter) -> Program:
        own.program.body.arguments = [own.needs[need] for need in needs]
        return own.program

    def resized(sizes: Sequence[int]) -> Program:
        assert resize is not None
        remove_dead_code((own := resize(sizes)).written().body)
        return finished(own)

    return Part(finished(writer), needs, list(writer.remarks), resized if resize else None)


def _drop_unread_tapes(writers: Sequence[KernelWriter]) -> None:
    tapes = {value: need for writer in writers for need, value in writer.needs.items() if need.kind == "tape"}
    read: set[Need] = set()

    def roots(writer: KernelWriter) -> list[Op]:
        writes = [op for op in writer.program.ops(Write) if op.array not in tapes or tapes[op.array] in read]
        return [*writes, *writer.program.ops(Check, Print)]

    while True:
        ops = [op for writer in writers for op in needed_by(writer.program.body, roots(writer))[0]]
        if not (more := {tapes[op.array] for op in ops if isinstance(op, Load) and op.array in tapes} - read):
            break
        read |= more
    for writer in writers:
        keep_only(writer.program.body, roots(writer))
