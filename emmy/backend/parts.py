"""Lowers the meeting of a cluster's blocks, which read each other's shared memory."""

from functools import partial, reduce

from emmy.backend.cluster import cluster_place, owns_warp, rank_stride
from emmy.backend.state import Lowering, Rules
from emmy.ir.core import Value
from emmy.ir.ops import CombineParts, fold_identity
from emmy.ir.ops.thread import ClusterBarrier, LoadRemote
from emmy.ir.types import Memory, i32

_PIECE = 16  # bytes. Threads lie side by side, and each reads only from the thread with its own number.


def _combine(b: Lowering, op: CombineParts) -> list[list[Value]]:
    assert op.buffer is not None
    address = b.add(b.shared, b.mul(b.thread, _PIECE))
    pieces = [
        (kind, b.lowered[value][first : first + value.dtype.count_in(_PIECE)])
        for kind, value in zip(op.combines, op.values, strict=True)
        for first in range(0, len(b.lowered[value]), value.dtype.count_in(_PIECE))
    ]
    offsets = [op.buffer.offset + number * b.threads * _PIECE for number in range(len(pieces))]
    if b.program.rings:  # the buffer lies over them
        b.barrier()
    for offset, (_, values) in zip(offsets, pieces, strict=True):
        b.store(Memory.SHARED, (address, offset), _filled(b, values))
    b.emit(ClusterBarrier())

    def gather() -> list[Value]:
        return [x for at, piece in zip(offsets, pieces, strict=True) for x in _fold(b, op, (address, at), *piece)]

    def own() -> list[Value]:
        return [x for _, values in pieces for x in values]

    results = iter(b.branch(owns_warp(b), gather, own) if op.is_scattered else gather())
    b.emit(ClusterBarrier())  # before any block writes there again, or ends
    return [[next(results) for _ in b.lowered[value]] for value in op.values]


def _filled(b: Lowering, values: list[Value]) -> list[Value]:
    """Whole words, a power of two of them."""
    words = b.pack(values)
    return words + words[:1] * (len(words) == 3)


def _fold(b: Lowering, op: CombineParts, address: tuple[Value, int], kind: str, values: list[Value]) -> list[Value]:
    dtype, count, stride, own = values[0].dtype, len(_filled(b, values)), rank_stride(b, 0), cluster_place(b, 0)
    first = b.apply("urem", b.special("cluster_ctarank"), stride)
    rows = []
    for part in range(b.schedule.parts):
        load = LoadRemote(offset=address[1], bytes=4 * count)
        row = b.unpack(b.emit(load, [address[0], b.add(first, part * stride)], [i32] * count), dtype, len(values))
        if op.among != "all":
            counts = b.apply("lt", *((part, own) if op.among == "before" else (own, part)))
            row = [b.apply("select", counts, x, fold_identity(kind, dtype)) for x in row]
        rows.append(row[: len(values)])
    return [reduce(partial(b.apply, kind), column) for column in zip(*rows, strict=True)]


RULES: Rules = {CombineParts: _combine}
