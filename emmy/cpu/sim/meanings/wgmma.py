"""Warpgroup products, their descriptors, and the rules for their registers.

A product is worked out when it is issued. Its results stay `Held`, and its reads of shared memory stay open, until a
`wgmma.wait` covers its group. A register counts as fenced or waited for only if it is an operand of that instruction,
since LLVM may move any other across it.
"""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np

from emmy.cpu.sim.events import Event
from emmy.cpu.sim.held import Held
from emmy.cpu.sim.machine import Block, Issue
from emmy.cpu.sim.meanings.mma import a_matrices, elements, product_for, sums_of
from emmy.cpu.sim.meanings.table import meaning
from emmy.cpu.sim.shared_memory import CHUNK, swizzle
from emmy.cpu.sim.threads import WARPGROUP, Register, Threads
from emmy.cpu.tensor_core import multiply
from emmy.errors import EmmyError
from emmy.ir.core import Op
from emmy.ir.ops.thread import Wgmma, WgmmaCommit, WgmmaFence, WgmmaWait
from emmy.ir.types import i32

_SWIZZLE_BYTES = (CHUNK, 128, 64, 32)  # by the descriptor's top two bits


class _Pipeline:
    def __init__(self, block: Block) -> None:
        self.commits: dict[int, list[int]] = defaultdict(list)  # by warpgroup: the times of its open groups
        self.finished = np.zeros(block.size, np.int64)  # by thread: every wgmma up to this time is over
        self.fenced = np.zeros(block.size, bool)  # by thread: whether a fence has run since the last wait


@lru_cache(maxsize=1024)
def operand_chunks(descriptor: int, rows: int, transposed: bool) -> np.ndarray:
    """The address of each 16 bytes: [row, half of k], or [k, row / 8] where 16-bit elements are M- or N-major."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = _SWIZZLE_BYTES[descriptor >> 62 & 3]
    if transposed:
        k, i = np.ogrid[:16, :rows:8]
        if width == CHUNK:
            offsets = i // 8 * stride + k // 8 * leading + k % 8 * width
        else:
            offsets = 2 * i // width * leading + 2 * i % width + k // 8 * stride + k % 8 * width
    else:
        i, k = np.ogrid[:rows, :16:8]
        offsets = i // 8 * stride + i % 8 * width + (k // 8 * leading if width == CHUNK else 2 * k)
    return swizzle(start + offsets, width)


def _engine(event: Issue, group: Threads) -> int:
    return event.clocks.engine(("wgmma", int(group.ids[0])))


def _read_operand(
    event: Issue, group: Threads, descriptors: Register, rows: int, transposed: bool | None, side: int
) -> np.ndarray:
    """[row, k]"""
    (_, (descriptor,)), *others = group.by_value(descriptors)
    if others:
        raise event.finding("divergence", "the threads of a warpgroup give wgmma different descriptors")
    if descriptor & 0x3FFF_C000_C000_C000:
        raise event.finding("illegal descriptor", f"{descriptor % 2**64:#x} has a base offset or a reserved bit set")
    shared, warps = event.block.shared, event.clocks.warp_actors(group)
    chunks = operand_chunks(descriptor, rows, bool(transposed))
    shared.space.check(event, chunks, CHUNK, CHUNK, warps[0])
    cells = shared.space.cells(chunks, CHUNK).reshape(-1)
    shared.shadow.read_asynchronously(event, cells, warps[:, None], _engine(event, group))
    event.counts.shared_read += CHUNK * chunks.size
    values = elements(shared.units(CHUNK).take(chunks // CHUNK, axis=0).reshape(len(chunks), -1), event.op.dtype, side)
    return values.T if transposed else values


def _any(threads: Threads, flags: Any) -> bool:
    return bool(threads.pick(flags).any() if isinstance(flags, np.ndarray) else flags)


def _in_flight(event: Issue, register: Held) -> EmmyError:
    issued = int(event.threads.pick(np.asarray(register.issued)).max())
    return event.finding(
        "accumulator touched while wgmma is in flight",
        "this register has not come through a wgmma.wait that covers its group",
        other=event.describe_other(issued),
    )


def take_out(register: Held, op: Op, block: Block, threads: Threads) -> Register:
    """The value, for an ordinary instruction."""
    if _any(threads, register.issued):
        raise _in_flight(Event(op, block, threads), register)
    register.touched = threads.mask if register.touched is False else register.touched | threads.mask
    return register.value


def _take_in(event: Issue, register: Register, width: int, *, ignored: bool = False) -> Register:
    """Only an accumulator of the same width may come straight from another wgmma. A's registers have width 0."""
    threads = event.threads
    if isinstance(register, Held):
        if _any(threads, (register.issued != 0) & (register.width != width)):
            raise _in_flight(event, register)
        if not _any(threads, register.touched):
            return register.value
    if ignored and threads.pick(event.block.unit(_Pipeline).fenced).all():
        return register.value if isinstance(register, Held) else register
    raise event.finding(
        "missing wgmma.fence",
        f"{'an accumulator' if width else 'a register of A'} has not come through a fence since its last ordinary use",
    )


@meaning(Wgmma)
def _wgmma(event: Issue[Wgmma], *operands: Register) -> list[Register]:
    event.require_whole_warpgroups()
    threads, op, count = event.threads, event.op, len(event.op.results)
    *a_operands, b_descriptor = operands[count:]
    width, instruction = 2 * count, product_for(event, op, sums_of(op.dtype))
    if (op.trans_b is None) == instruction.transposes:
        raise event.finding("illegal instruction", "wgmma has flags to transpose 16-bit operands, and no others")
    if width % 8 or not 8 <= width <= 256:
        raise event.finding("illegal instruction", f"wgmma's N is a multiple of 8 up to 256, not {width}")
    if instruction.sums is i32 and width > 32 and width % 16:
        raise event.finding("illegal instruction", f"above 32, an integer wgmma's N is a multiple of 16, not {width}")
    groups, carrier = threads.groups(WARPGROUP), instruction.sums.carrier
    accumulators = [_take_in(event, register, width, ignored=not op.scale_d) for register in operands[:count]]
    if op.scale_d:
        c = threads.stack(accumulators, carrier).reshape(-1, 2, 2, len(groups), 4, 8, 4)
        c = c.transpose(3, 4, 1, 5, 0, 6, 2).reshape(-1, 64, width)  # group; warp, row / 8, g; column / 8, t, pair
    else:
        c = np.zeros((len(groups), 64, width), carrier)
    if len(a_operands) == 1:
        a = np.stack([_read_operand(event, group, a_operands[0], 64, op.trans_a, 0) for group in groups])
    else:
        words = threads.stack([_take_in(event, register, 0) for register in a_operands], np.int32)
        a = a_matrices(words[None], op.dtype).reshape(-1, 64, op.k)
    b = np.stack([_read_operand(event, group, b_descriptor, width, op.trans_b, 1).T for group in groups])
    d = multiply(a, b, c, instruction)
    d = d.reshape(len(groups), 4, 2, 8, -1, 4, 2).transpose(4, 2, 6, 0, 1, 3, 5).reshape(count, -1)
    event.counts.tensor_core_instructions += len(groups)
    return [Held(value, event.time, width) for value in threads.spread(d)]


@meaning(WgmmaFence)
def _fence(event: Issue[WgmmaFence], *registers: Register) -> list[Register]:
    event.require_whole_warpgroups()
    event.block.unit(_Pipeline).fenced[event.threads.index] = True
    return [Held(x.value, x.issued, x.width) if isinstance(x, Held) else Held(x) for x in registers]


@meaning(WgmmaCommit)
def _commit(event: Issue[WgmmaCommit]) -> None:
    event.require_whole_warpgroups()
    for group in event.threads.groups(WARPGROUP):
        event.block.unit(_Pipeline).commits[group.first].append(event.time)


@meaning(WgmmaWait)
def _wait(event: Issue[WgmmaWait], *registers: Register) -> list[Register]:
    event.require_whole_warpgroups()
    pipeline, pending, threads = event.block.unit(_Pipeline), event.op.pending, event.threads
    for group in threads.groups(WARPGROUP):
        if len(commits := pipeline.commits[group.first]) > pending:
            pipeline.finished[group.index] = commits[-1 - pending]
            event.clocks.learn(group, _engine(event, group), commits[-1 - pending])
            del commits[: len(commits) - pending]
    if not pending:
        pipeline.fenced[threads.index] = False
    finished = threads.pick(pipeline.finished)
    earliest, latest = int(finished.min()), int(finished.max())

    def hand_on(register: Register) -> Register:
        if not isinstance(register, Held):
            return register
        issued = register.issued
        if isinstance(issued, np.ndarray) or earliest < issued <= latest:
            issued = np.where(issued <= pipeline.finished, 0, issued)
        elif issued <= earliest:
            issued = 0
        return Held(register.value, issued, register.width, register.touched)

    return [hand_on(register) for register in registers]
