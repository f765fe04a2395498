"""Loads, stores, `ldmatrix`, `stmatrix` and `cp.async`."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from emmy.cpu.sim.clocks import UNFINISHED, stamp
from emmy.cpu.sim.events import Event
from emmy.cpu.sim.global_memory import require_writable
from emmy.cpu.sim.machine import Block, Issue
from emmy.cpu.sim.meanings import mbarriers
from emmy.cpu.sim.meanings.addresses import locate
from emmy.cpu.sim.meanings.table import meaning
from emmy.cpu.sim.shared_memory import BASE, CHUNK, Pattern
from emmy.cpu.sim.threads import WARP, Register, Threads
from emmy.ir.ops.thread import (
    CpAsync,
    CpAsyncArrive,
    CpAsyncCommit,
    CpAsyncWait,
    LoadGlobal,
    LoadMatrix,
    LoadShared,
    PrefetchL2,
    StoreGlobal,
    StoreMatrix,
    StoreRemote,
    StoreShared,
)


def _to_words(threads: Threads, data: np.ndarray) -> list[Register]:
    """From [thread, byte]."""
    size = data.shape[1]
    return threads.spread((data.view(np.int32) if size >= 4 else data.view(f"u{size}").astype(np.int32)).T)


def _to_bytes(threads: Threads, words: Sequence[Register], size: int) -> np.ndarray:
    return np.ascontiguousarray(threads.stack(words, np.int32).T, f"u{min(size, 4)}").view(np.uint8)


def _read_global(event: Issue, addresses: np.ndarray, size: int, alignment: int) -> np.ndarray:
    array = locate(event, addresses, size, alignment)
    if array.shadow:
        array.shadow.read(event, array.cells(addresses, size), event.threads.ids[:, None])
    event.counts.global_read += size * len(addresses)
    return array.read(addresses, size)


@meaning(LoadGlobal)
def _load_global(event: Issue[LoadGlobal], address: Register) -> list[Register]:
    threads, size = event.threads, event.op.bytes
    return _to_words(threads, _read_global(event, threads.pick(address) + event.op.offset, size, size))


@meaning(PrefetchL2)
def _prefetch(event: Issue[PrefetchL2], address: Register) -> None:
    locate(event, event.threads.pick(address) + event.op.offset, 1, 1)


@meaning(StoreGlobal)
def _store_global(event: Issue[StoreGlobal], address: Register, *words: Register) -> None:
    threads, size = event.threads, event.op.bytes
    addresses, actors = threads.pick(address) + event.op.offset, threads.ids[:, None]
    array = locate(event, addresses, size, size)
    require_writable(event, array).write(event, array.cells(addresses, size), actors, stamp(actors, event.time))
    array.write(addresses, _to_bytes(threads, words, size))
    event.counts.global_written += size * threads.count


def _pattern(event: Issue, threads: Threads, address: Register, size: int) -> Pattern:
    pattern = event.block.shared.space.pattern(event, threads, threads.pick(address) + event.op.offset, size)
    event.counts.bank_conflicts += pattern.conflicts
    return pattern


def _read_shared(event: Issue, pattern: Pattern, actors: np.ndarray, size: int) -> np.ndarray:
    shared = event.block.shared
    shared.shadow.read(event, pattern.cells, actors[:, None])
    event.counts.shared_read += size * len(actors)
    return shared.units(size).take(pattern.units, axis=0)


def _write_shared(event: Issue, pattern: Pattern, threads: Threads, data: np.ndarray, flags: int = 0) -> None:
    shared, actors, size = event.block.shared, threads.ids[:, None], data.shape[1]
    shared.shadow.write(event, pattern.cells, actors, stamp(actors, event.time) | flags)
    memory = shared.units(size)
    memory[pattern.units] = data
    event.counts.shared_written += data.size
    if pattern.repeats and (lost := (memory[pattern.units] != data).any(axis=1)).any():
        loser = int(np.argmax(lost))
        winner = np.flatnonzero(pattern.units == pattern.units[loser])[-1]
        raise event.finding(
            "data race",
            f"two threads store different values at byte {pattern.units[loser] * size - BASE} of shared memory",
            actor=int(threads.ids[loser]),
            other=event.describe(int(threads.ids[winner])),
        )


@meaning(LoadShared)
def _load_shared(event: Issue[LoadShared], address: Register) -> list[Register]:
    threads, size = event.threads, event.op.bytes
    return _to_words(threads, _read_shared(event, _pattern(event, threads, address, size), threads.ids, size))


@meaning(StoreRemote)
def _store_remote(event: Issue[StoreRemote], address: Register, *operands: Register) -> None:
    size = event.op.bytes
    for threads, (barrier_address, rank) in event.threads.by_value(*operands[:2]):
        store = event.narrowed(threads)
        barrier = mbarriers.find(store, barrier_address, rank)
        pattern, shared = _pattern(store, threads, address, size), barrier.block.shared
        shared.shadow.write(store, pattern.cells, threads.ids[:, None], stamp(barrier.engine, store.time))
        shared.units(size)[pattern.units] = _to_bytes(threads, operands[2:], size)
        barrier.signal(store, landed_bytes=size * threads.count)
    event.counts.shared_written += size * event.threads.count


@meaning(StoreShared)
def _store_shared(event: Issue[StoreShared], address: Register, *words: Register) -> None:
    threads, size = event.threads, event.op.bytes
    _write_shared(event, _pattern(event, threads, address, size), threads, _to_bytes(threads, words, size))


def _row_givers(event: Issue, matrices: int) -> Threads:
    """Lanes 8j to 8j + 7 give the addresses of the rows of matrix j."""
    event.require_whole_warps()
    return event.threads if matrices == 4 else event.threads.where(np.arange(event.block.size) % WARP < 8 * matrices)


@meaning(LoadMatrix)
def _load_matrices(event: Issue[LoadMatrix], address: Register) -> list[Register]:
    count = len(event.op.results)
    givers = _row_givers(event, count)
    warps = event.clocks.threads + givers.ids // WARP
    rows = _read_shared(event, _pattern(event, givers, address, CHUNK), warps, CHUNK)
    matrices = rows.view(np.uint16).reshape(-1, count, 8, 8).swapaxes(0, 1)
    if event.op.trans:
        matrices = matrices.swapaxes(2, 3)
    return event.threads.spread(np.ascontiguousarray(matrices).view(np.int32).reshape(count, -1))


@meaning(StoreMatrix)
def _store_matrices(event: Issue[StoreMatrix], address: Register, *words: Register) -> None:
    givers = _row_givers(event, len(words))
    halves = np.ascontiguousarray(event.threads.stack(words, np.int32)).view(np.uint16)
    matrices = halves.reshape(len(words), -1, 8, 8).swapaxes(0, 1)
    if event.op.trans:
        matrices = matrices.swapaxes(2, 3)
    rows = np.ascontiguousarray(matrices).reshape(-1, 8).view(np.uint8)
    _write_shared(event, _pattern(event, givers, address, CHUNK), givers, rows)


@dataclass
class _Copy:
    event: Issue
    cells: np.ndarray  # [thread, cell]
    groups: np.ndarray  # [thread]: how many groups it had committed before
    in_flight: np.ndarray  # [thread]


class _Copies:
    """Groups belong to each thread. A copy's bytes are written at once, but stamped as unfinished until a wait."""

    def __init__(self, block: Block) -> None:
        self.committed = np.zeros(block.size, np.int64)
        self.in_flight: deque[_Copy] = deque()


@meaning(CpAsync)
def _copy(event: Issue[CpAsync], target: Register, source: Register, sizes: Register) -> None:
    threads, size = event.threads, event.op.bytes
    if size not in (4, 8, 16):
        raise event.finding("illegal cp.async", f"it copies 4, 8 or 16 bytes, not {size}")
    data = np.zeros((event.block.size, size), np.uint8)
    for readers, (length,) in threads.by_value(sizes):
        if not 0 <= length <= size:
            raise event.narrowed(readers).finding("illegal cp.async", f"it cannot read {length} of {size} bytes")
        if length:
            data[readers.index, :length] = _read_global(event.narrowed(readers), readers.pick(source), length, size)
    pattern, copies = _pattern(event, threads, target, size), event.block.unit(_Copies)
    _write_shared(event, pattern, threads, data[threads.index], UNFINISHED)
    copies.in_flight.append(_Copy(event, pattern.cells, copies.committed[threads.index], np.ones(threads.count, bool)))


@meaning(CpAsyncCommit)
def _commit_copies(event: Issue[CpAsyncCommit]) -> None:
    event.block.unit(_Copies).committed[event.threads.index] += 1


@meaning(CpAsyncWait)
def _wait_for_copies(event: Issue[CpAsyncWait]) -> None:
    """A copy that has landed counts as a store that its thread made at this wait."""
    _land(event, event.op.pending)


@meaning(CpAsyncArrive)
def _arrive_when_landed(event: Issue[CpAsyncArrive], addresses: Register) -> None:
    _land(event, -1)  # those in no group yet too
    for threads, (address,) in event.threads.by_value(addresses):
        arrival = Event(event.op, event.block, threads)
        mbarriers.find(arrival, address).signal(arrival, arrivals=threads.count)


def _land(event: Issue, pending: int) -> None:
    copies = event.block.unit(_Copies)
    complete = np.where(event.threads.mask, copies.committed - pending, 0)
    for _ in range(len(copies.in_flight)):
        copy = copies.in_flight.popleft()
        threads = copy.event.threads
        if (landed := copy.in_flight & (copy.groups < complete[threads.index])).any():
            time = Event(copy.event.op, event.block, threads).time
            event.block.shared.shadow.writes[copy.cells[landed]] = stamp(threads.ids[landed, None], time)
            copy.in_flight &= ~landed
        if copy.in_flight.any():
            copies.in_flight.append(copy)
