"""Lowers rings: mbarriers around TMA, and groups and barriers around `cp.async`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, reduce

from emmy.backend.cluster import first_blocks_peers, peer_mask
from emmy.backend.cp_async import copy_asynchronously
from emmy.backend.shared_memory import SharedTile
from emmy.backend.state import Lowering, Rules
from emmy.backend.tma_loads import load_by_tma
from emmy.ir.core import Op, Value
from emmy.ir.ops import CommitCopies, Dot, Fill, RingOp, RingRelease, RingWait
from emmy.ir.ops.thread import (
    CpAsyncArrive,
    CpAsyncCommit,
    CpAsyncWait,
    MbarrierArrive,
    MbarrierArriveRemote,
    MbarrierInit,
    MbarrierWait,
    ProxyFence,
    WarpBarrier,
)
from emmy.ir.shared import BARRIER_BYTES, Ring
from emmy.ir.types import i32


def first_cursor(b: Lowering, op: RingOp) -> list[Value]:
    # A wait for parity 1 passes at once on a fresh mbarrier, which is how every slot starts out free.
    return [b.const(0, i32), b.const(isinstance(op, Fill), i32)]


def _advance(b: Lowering, op: RingOp) -> tuple[Value, Value]:
    """The slot and phase for this operation. The next one of its kind gets those that follow."""
    key = type(op), op.ring
    slot, phase = b.cursors[key]
    b.cursors[key] = _following(b, key[1], slot, phase)
    return slot, phase


def _following(b: Lowering, ring: Ring, slot: Value, phase: Value) -> list[Value]:
    wraps = b.apply("eq", slot, ring.stages - 1)
    return [b.apply("select", wraps, 0, b.add(slot, 1)), b.apply("xor", phase, b.cast(wraps, i32))]


def _tiles(b: Lowering, ring: Ring, slot: Value) -> list[SharedTile]:
    base = b.add(b.shared, b.mul(slot, ring.slot_bytes))
    return [SharedTile(type, base, ring.offset + ring.tile_offset(number)) for number, type in enumerate(ring.tiles)]


def _full(b: Lowering, ring: Ring, slot: Value) -> Value:
    return b.add(b.add(b.shared, b.mul(slot, BARRIER_BYTES)), ring.barriers)


def _empty(b: Lowering, ring: Ring, slot: Value) -> Value:
    return b.add(_full(b, ring, slot), ring.stages * BARRIER_BYTES)


def initialise_barriers(b: Lowering, ring: Ring) -> None:
    blocks = len({0}.union(*(first_blocks_peers(b, axes) for axes in ring.multicast)))
    for stage in range(ring.stages):
        slot = b.const(stage, i32)
        b.emit(
            MbarrierInit(count=1 if ring.instruction.has_tensor_map else b.schedule.threads - b.threads),
            [_full(b, ring, slot)],
        )
        b.emit(MbarrierInit(count=b.warps * blocks), [_empty(b, ring, slot)])


@contextmanager
def in_one_thread(b: Lowering) -> Iterator[None]:
    if b.is_lone_thread:
        yield
    else:
        with b.when(b.apply("eq", b.copying_warps[0], 0)), b.in_one_lane():
            yield


def _fill(b: Lowering, op: Fill) -> None:
    ring, copies = op.ring, op.copies
    slot, phase = _advance(b, op)
    with in_one_thread(b) if ring.instruction.has_tensor_map else nullcontext():
        if ring.instruction.has_mbarrier and not op.first_use:
            b.emit(MbarrierWait(), [_empty(b, ring, slot), phase])
        if ring.instruction.has_tensor_map:
            load_by_tma(b, op, _tiles(b, ring, slot), _full(b, ring, slot))
        else:
            copy_asynchronously(b, copies, _tiles(b, ring, slot))
            if ring.instruction.has_mbarrier:
                b.emit(CpAsyncArrive(), [_full(b, ring, slot)])


def await_peers(b: Lowering, ring: Ring) -> None:
    """A block's shared memory must outlive its peers' arrivals, so its producer waits for every slot once more."""

    def wait(_: Value, cursor: list[Value]) -> list[Value]:
        b.emit(MbarrierWait(), [_empty(b, ring, cursor[0]), cursor[1]])
        return _following(b, ring, *cursor)

    with in_one_thread(b):
        b.loop(0, ring.stages, 1, b.cursors[Fill, ring], wait)


def _wait(b: Lowering, op: RingWait) -> list[SharedTile]:
    ring = op.ring
    slot, phase = _advance(b, op)
    if ring.instruction.has_mbarrier:
        b.last_waits[ring] = [_full(b, ring, slot), phase]
        b.emit(MbarrierWait(), b.last_waits[ring])
    else:
        b.emit(CpAsyncWait(pending=max(ring.stages - 2, 0)))
    if not ring.instruction.has_tensor_map and any(dot.instruction.is_asynchronous for dot in b.program.ops(Dot)):
        b.emit(ProxyFence())
    if not ring.instruction.has_mbarrier:
        b.barrier()
    return _tiles(b, ring, slot)


def _release(b: Lowering, op: RingRelease) -> None:
    ring = op.ring
    slot, _ = _advance(b, op)
    if op.read_by_threads:
        b.emit(ProxyFence())  # or TMA's next write could overtake an ordinary read
        b.emit(WarpBarrier())
    if not ring.multicast:
        b.emit(MbarrierArrive(), [_empty(b, ring, slot)], guard=b.apply("eq", b.lane, 0))
        return
    # Lane r tells block r, if that block writes here. Telling any other could run a phase ahead of it.
    senders = reduce(partial(b.apply, "or"), (peer_mask(b, axes) for axes in ring.multicast))
    tells = b.apply("ne", b.apply("and", b.apply("shr", senders, b.lane), 1), 0)
    b.emit(MbarrierArriveRemote(), [_empty(b, ring, slot), b.lane], guard=tells)


def _commit(b: Lowering, op: Op) -> None:
    b.emit(CpAsyncCommit())


RULES: Rules = {Fill: _fill, CommitCopies: _commit, RingWait: _wait, RingRelease: _release}
