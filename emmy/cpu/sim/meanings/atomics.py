"""Atomics, on arrays and on shared memory."""

import numpy as np

from emmy.cpu.interpreter_memory import combine_atomically
from emmy.cpu.sim.global_memory import require_writable
from emmy.cpu.sim.machine import Issue
from emmy.cpu.sim.meanings.addresses import locate
from emmy.cpu.sim.meanings.table import meaning
from emmy.cpu.sim.threads import Register
from emmy.ir.ops.thread import AddShared, Atom, Red
from emmy.ir.scalar import from_bits, to_bits
from emmy.ir.types import DTYPES


def _update(event: Issue, addresses: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    """Returns the old values."""
    threads, dtype = event.threads, DTYPES[event.op.dtype]
    size = dtype.bytes
    array = locate(event, addresses, size, size)
    require_writable(event, array).update_atomically(event, array.cells(addresses, size), threads.ids[:, None])
    old, waiting = np.empty_like(operands[0]), np.arange(threads.count)
    while len(waiting):  # each round serves the first thread at every address
        _, firsts = np.unique(addresses[waiting], return_index=True)
        served, waiting = waiting[firsts], np.delete(waiting, firsts)
        old[served] = from_bits(dtype, array.read(addresses[served], size).view(f"u{size}")[:, 0])
        total = combine_atomically(event.op.combine, dtype, old[served], *(it[served] for it in operands))
        array.write(addresses[served], to_bits(dtype, total)[:, None].view(np.uint8))
    event.counts.global_read += size * threads.count
    event.counts.global_written += size * threads.count
    return old


@meaning(Atom)
def _atom(event: Issue[Atom], address: Register, *operands: Register) -> list[Register]:
    threads, dtype = event.threads, DTYPES[event.op.dtype]
    old = _update(event, threads.pick(address), *(threads.pick(it).astype(dtype.carrier) for it in operands))[None]
    return threads.spread(old if dtype.bytes > 1 else old.view(np.uint8).astype(np.int32))  # a byte comes in a word


@meaning(Red)
def _red(event: Issue[Red], address: Register, *values: Register) -> None:
    threads, dtype, size = event.threads, DTYPES[event.op.dtype], event.op.bytes
    addresses, elements = threads.pick(address) + event.op.offset, [threads.pick(values[0])]
    locate(event, addresses, size, size)
    if size > dtype.bytes:
        words = np.ascontiguousarray(threads.stack(values, np.int32).T)
        elements = list(from_bits(dtype, words.view(f"u{dtype.bytes}")).T)
    for number, element in enumerate(elements):
        _update(event, addresses + number * dtype.bytes, element)


@meaning(AddShared)
def _add_shared(event: Issue[AddShared], address: Register, value: Register) -> None:
    threads, shared, dtype = event.threads, event.block.shared, DTYPES[event.op.dtype]
    pattern = shared.space.pattern(event, threads, threads.pick(address) + event.op.offset, dtype.bytes)
    shared.shadow.update_atomically(event, pattern.cells, threads.ids[:, None])
    np.add.at(shared.units(dtype.bytes).view(dtype.carrier)[:, 0], pattern.units, threads.pick(value))
    event.counts.shared_written += dtype.bytes * threads.count
