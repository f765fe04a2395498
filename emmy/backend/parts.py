"""Lowers the meeting of a cluster's blocks, which write their results into each other's shared memory."""

import itertools
import math
from functools import partial, reduce

from emmy.backend.cluster import cluster_place, owns_warp, rank_stride
from emmy.backend.state import Lowering, Rules
from emmy.ir.core import Value
from emmy.ir.layout import LANES
from emmy.ir.ops import CombineParts, LastPart, fold_identity
from emmy.ir.ops.thread import (
    MbarrierArriveRemote,
    MbarrierExpect,
    MbarrierInit,
    MbarrierWait,
    ProxyFence,
    StoreRemote,
    WarpBarrier,
)
from emmy.ir.shared import BARRIER_BYTES
from emmy.ir.types import Memory, i32, i64


def initialise_barriers(b: Lowering, op: CombineParts) -> None:
    b.emit(MbarrierInit(count=b.warps * b.schedule.parts), [_barrier(b, op, 0)])
    for group in range(op.groups(b.warps, b.schedule.parts)):
        b.emit(MbarrierInit(count=1), [_barrier(b, op, 1 + group)])


def _barrier(b: Lowering, op: CombineParts, number: Value | int) -> Value:
    """The first says that the blocks' rings are idle, and each other that a group's results are there."""
    return b.add(b.shared, op.barriers, b.apply("mul", number, BARRIER_BYTES, dtype=i32))


def _rank_of(b: Lowering, part: Value | int) -> Value:
    stride = rank_stride(b, 0)
    return b.add(b.apply("urem", b.special("cluster_ctarank"), stride), b.apply("mul", part, stride, dtype=i32))


class _Piece:
    """Up to 16 bytes of a value in each thread. Threads lie side by side, and the parts one after the other."""

    def __init__(self, b: Lowering, op: CombineParts, number: int, first: int, offset: int) -> None:
        value, parts = op.values[number], b.schedule.parts
        self.b, self.offset, self.combine = b, offset, op.combines[number]
        self.elements = b.lowered[value][first : first + value.dtype.count_in(16)]
        self.words = b.pack(self.elements)
        self.words += self.words[:1] * (len(self.words) == 3)
        digits = [(digit.size, at) for digit, at in b.thread_digits(b.layout(value)) if digit.axis is not None]
        self.sends = b.is_first_copy(b.layout(value))
        if op.is_scattered:
            digits, self.sends = [(LANES, b.lane), (op.groups(b.warps, parts), b.apply("udiv", b.warp, parts))], b.all()
        place = reduce(lambda high, digit: b.add(b.mul(high, digit[0]), digit[1]), reversed(digits), b.const(0, i32))
        self.address = b.add(b.shared, b.mul(place, 4 * len(self.words)))
        self.part_bytes = 4 * len(self.words) * math.prod(size for size, _ in digits)
        self.own_address = b.add(self.address, b.mul(cluster_place(b, 0), self.part_bytes))

    def send(self, receiver: Value, barrier: Value) -> None:
        b, store = self.b, StoreRemote(offset=self.offset, bytes=4 * len(self.words))
        b.emit(store, [self.own_address, barrier, _rank_of(b, receiver), *self.words], guard=self.sends)

    def keep(self) -> None:
        """For this thread alone to read back, which is much cheaper than to send it."""
        self.b.store(Memory.SHARED, (self.own_address, self.offset), self.words)

    def fold(self, among: str) -> list[Value]:
        b, dtype, own, rows = self.b, self.elements[0].dtype, cluster_place(self.b, 0), []
        for part in range(b.schedule.parts):
            address = self.address, self.offset + part * self.part_bytes
            row = b.unpack(b.load(Memory.SHARED, address, self.words), dtype, len(self.elements))[: len(self.elements)]
            if among in ("before", "after"):
                counts = b.apply("lt", *((part, own) if among == "before" else (own, part)))
                row = [b.apply("select", counts, x, fold_identity(self.combine, dtype)) for x in row]
            rows.append(row)
        return [reduce(partial(b.apply, self.combine), column) for column in zip(*rows, strict=True)]


def _combine(b: Lowering, op: CombineParts) -> list[list[Value]]:
    own = [x for value in op.values for x in b.lowered[value]]
    meet = partial(_meet, b, op, own)
    results = iter(meet() if b.is_shared is None else b.branch(b.is_shared, meet, lambda: own))
    return [[next(results) for _ in b.lowered[value]] for value in op.values]


def _meet(b: Lowering, op: CombineParts, own: list[Value]) -> list[Value]:
    assert op.buffer is not None
    parts, pieces, end = b.schedule.parts, [], op.buffer.offset
    for number, value in enumerate(op.values):
        for first in range(0, len(b.lowered[value]), value.dtype.count_in(16)):
            pieces.append(_Piece(b, op, number, first, end))
            end += -(-parts * pieces[-1].part_bytes // 16) * 16
    if b.program.rings:  # the buffer lies over them
        b.emit(ProxyFence())
        b.emit(WarpBarrier())
        b.emit(MbarrierArriveRemote(), [_barrier(b, op, 0), _rank_of(b, b.lane)], guard=b.apply("lt", b.lane, parts))
        b.emit(MbarrierWait(), [_barrier(b, op, 0), 0])
    full = _barrier(b, op, b.add(b.apply("udiv", b.warp, parts), 1) if op.is_scattered else 1)

    def send(*receivers: Value) -> list[Value]:
        for receiver, piece in itertools.product(receivers, pieces):
            piece.send(receiver, full)
        return own

    def receive(senders: int, first_thread: Value) -> list[Value]:
        expected = senders * sum(piece.part_bytes for piece in pieces) // op.groups(b.warps, parts)
        b.emit(MbarrierExpect(bytes=expected), [full], guard=b.apply("eq", first_thread, 0))
        b.emit(MbarrierWait(), [full, 0])
        return [x for piece in pieces for x in piece.fold(op.among)]

    def gather() -> list[Value]:
        for piece in pieces:
            piece.keep()
        return receive(parts - 1, b.lane)

    if op.is_scattered:
        return b.branch(owns_warp(b), gather, lambda: send(b.apply("urem", b.warp, parts)))
    send(*(b.const(part, i32) for part in range(parts)))
    return receive(parts, b.thread)


def _last_part(b: Lowering, op: LastPart) -> list[list[Value]]:
    assert b.is_shared is not None
    return [[b.cast(b.is_shared, i64)]]


RULES: Rules = {CombineParts: _combine, LastPart: _last_part}
