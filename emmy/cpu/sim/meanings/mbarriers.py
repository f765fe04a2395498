"""mbarriers, and what must be over before a block exits.

A wait is judged by what the waiting thread *knows*: it passes at the earliest phase that its parity allows, whatever
this run's timing. Each arrival must likewise be tied to one phase by happens-before.
"""

from bisect import bisect_right

import numpy as np

from emmy.cpu.sim.clocks import UNFINISHED, stamp, time_of
from emmy.cpu.sim.machine import MAX_MBARRIERS, Block, Issue
from emmy.cpu.sim.meanings.table import meaning
from emmy.cpu.sim.shared_memory import BASE
from emmy.cpu.sim.tasks import Wait, Waiting
from emmy.cpu.sim.threads import WARP, Register
from emmy.errors import EmmyError
from emmy.ir.ops.thread import (
    MbarrierArrive,
    MbarrierArriveRemote,
    MbarrierExpect,
    MbarrierInit,
    MbarrierInitFence,
    MbarrierWait,
)

_LIMIT = 1 << 20  # of arrivals, and of bytes in flight


class MBarrier:
    def __init__(self, init: Issue, address: int) -> None:
        clocks = init.clocks
        self.name = f"the mbarrier at byte {address - BASE} of block {init.block.number}"
        self.block = init.block
        self.engine = clocks.engine((init.block.rank, address))
        self.init = init
        self.publisher = clocks.engine(("inits", int(init.threads.ids[0])))  # advanced by fence.mbarrier_init
        self.count = self.pending = init.op.count
        self.expected_bytes = self.landed_bytes = 0  # in this phase
        self.completions: list[int] = []  # the time at which each phase ended
        self.gathering = np.zeros(clocks.width, np.int32)  # the clock of all arrivals so far
        self.released = self.gathering  # that clock, when the last phase ended
        self.waits = np.zeros(clocks.threads // WARP, np.int32)  # when each warp last passed a wait
        self.last = init

    def require_visible(self, event: Issue, *, from_afar: bool) -> None:
        thread, ids = self.init.threads.ids[0], event.threads.ids
        known = event.clocks.known_time(ids, self.publisher) > self.init.time
        if known.all() or (not from_afar and (known := event.clocks.knows(ids, stamp(thread, self.init.time))).all()):
            return
        raise event.finding(
            "mbarrier used before its init is visible",
            f"for {self.name}, this needs fence.mbarrier_init in the thread that made it, and then a barrier",
            actor=int(ids[np.argmin(known)]),
            other=self.init.describe(int(thread)),
        )

    def known_phases(self, event: Issue) -> int:
        return bisect_right(self.completions, event.clocks.known_time(event.threads.ids, self.engine).min())

    def signal(self, event: Issue, *, arrivals: int = 0, expected_bytes: int = 0, landed_bytes: int = 0) -> None:
        remote = event.block is not self.block
        self.require_visible(event, from_afar=remote or landed_bytes > 0)
        if self.known_phases(event) < len(self.completions) or arrivals > self.pending:
            if landed_bytes:
                title, reason = (
                    "wrong byte count",
                    "this copy's bytes are more than its phase expects, or come too soon",
                )
            else:
                title, reason = "mbarrier phase overrun", "this arrival may count towards either of two phases"
            raise event.finding(title, f"on {self.name}, {reason}", other=self.last.describe())
        self.pending -= arrivals
        self.expected_bytes += expected_bytes
        self.landed_bytes += landed_bytes
        owed = self.expected_bytes - self.landed_bytes
        if abs(owed) >= _LIMIT or (owed < 0 and not self.pending):
            raise event.finding("wrong byte count", self.describe_bytes(), other=self.last.describe())
        self.gathering = np.maximum(self.gathering, event.clocks.release(event.threads, event.time))
        self.last = event
        if landed_bytes:
            self.block.must_outlive[self.engine] = event.time
        elif remote:
            self.block.must_outlive.update(dict.fromkeys(event.threads.ids.tolist(), event.time))
        if not self.pending and not owed:
            self._complete(event)

    def _complete(self, event: Issue) -> None:
        # The lanes of a warp wait together, so a later arrival by any of them shows that the wait is over.
        late = self.gathering[: event.clocks.threads].reshape(-1, WARP).max(axis=1) < self.waits
        if late.any():
            warp = int(np.argmax(late))
            raise event.finding(
                "mbarrier phase overrun",
                f"this can end a phase of {self.name} before the other has seen the phase before it",
                other=event.describe_other(int(self.waits[warp]), event.clocks.threads + warp),
            )
        self.completions.append(event.timeline.now)
        self.gathering[self.engine] = event.timeline.now
        self.released = self.gathering
        self.pending, self.expected_bytes, self.landed_bytes = self.count, 0, 0

    def describe_bytes(self) -> str:
        return f"{self.name} expects {self.expected_bytes} bytes in this phase, and copies bring {self.landed_bytes}"


class _MBarriers(dict[int, MBarrier]):
    def __init__(self, block: Block) -> None:
        super().__init__()


def find(event: Issue, address: int, rank: int | None = None) -> MBarrier:
    blocks = event.block.cluster.blocks
    if rank is not None and not 0 <= rank < len(blocks):
        raise event.finding("out of bounds", f"a cluster of {len(blocks)} has no block of rank {rank}")
    block = event.block if rank is None else blocks[rank]
    if barrier := block.unit(_MBarriers).get(address):
        return barrier
    raise event.finding(
        "mbarrier used before its init is visible",
        f"nothing that happens before this makes an mbarrier at byte {address - BASE} of block {block.number}",
    )


@meaning(MbarrierInit)
def _init(event: Issue[MbarrierInit], addresses: Register) -> None:
    barriers, shared = event.block.unit(_MBarriers), event.block.shared
    for threads, (address,) in event.threads.by_value(addresses):
        init, place = event.narrowed(threads), np.array([address])
        shared.space.check(init, place, 8, 8, threads.ids[:1])
        if address in barriers or threads.count > 1:
            other = barriers[address].init if address in barriers else init
            raise init.finding("mbarrier initialised twice", f"at byte {address - BASE}", other=other.describe())
        if not 0 < event.op.count < _LIMIT or len(barriers) == MAX_MBARRIERS:
            raise init.finding("illegal mbarrier", f"a block has up to {MAX_MBARRIERS}, with counts of 1 to 2**20 - 1")
        cells = shared.space.cells(place, 8)
        last_writer = event.timeline.op(time_of(shared.shadow.writes[cells[0, 0]]))
        if not isinstance(last_writer, MbarrierInit):  # a cell may hold two
            shared.shadow.write(init, cells, threads.ids, stamp(threads.ids, init.time) | UNFINISHED)
        barriers[address] = MBarrier(init, address)


@meaning(MbarrierInitFence)
def _publish_inits(event: Issue[MbarrierInitFence]) -> None:
    makers = {barrier.publisher: barrier.init.threads for barrier in event.block.unit(_MBarriers).values()}
    for publisher, thread in makers.items():
        if event.threads.mask[thread.first]:
            event.clocks.learn(thread, publisher, event.time)


def publishers(block: Block) -> list[int]:
    return [barrier.publisher for barrier in block.unit(_MBarriers).values()]


@meaning(MbarrierArrive, MbarrierExpect, MbarrierArriveRemote)
def _arrive(event: Issue, *operands: Register) -> None:
    for threads, place in event.threads.by_value(*operands):
        arrival, each = event.narrowed(threads), 0
        if isinstance(event.op, MbarrierExpect):
            place, each = place[:1], event.op.bytes - sum(place[1:])
        find(arrival, *place).signal(arrival, arrivals=threads.count, expected_bytes=each * threads.count)


@meaning(MbarrierWait)
def _wait(event: Issue[MbarrierWait], addresses: Register, parities: Register) -> Waiting:
    for threads, (address, parity) in event.threads.by_value(addresses, parities):
        wait = event.narrowed(threads)
        barrier = find(wait, address)
        barrier.require_visible(wait, from_afar=False)
        if parity not in (0, 1):
            raise wait.finding("illegal mbarrier", f"a parity is 0 or 1, not {parity}")
        phases = barrier.known_phases(wait)
        phases += phases % 2 == parity
        while len(barrier.completions) < phases:
            if barrier.pending:
                title, reason = "deadlock", f"{barrier.name} lacks {barrier.pending} of {barrier.count} arrivals"
            else:
                title, reason = "wrong byte count", f"{barrier.describe_bytes()}\n    after {barrier.last.describe()}"
            yield Wait(wait, f"waits for phase {phases - 1}: {reason}", title, threads is not event.threads)
        if len(barrier.completions) > phases:
            raise wait.finding(
                "mbarrier phase overrun",
                f"parity {parity} lets this pass once {phases} phases of {barrier.name} have ended, but nothing holds "
                "back the next, so it may pass too soon or never",
                other=wait.describe_other(barrier.completions[phases]),
            )
        if phases:
            wait.clocks.acquire(threads, barrier.released)
        barrier.waits[threads.warps] = wait.time


def check_exit(block: Block) -> None:
    timeline = block.machine.timeline
    if block.must_outlive:
        clock = block.cluster.clocks.release(block.threads, timeline.now)
        for agent, time in block.must_outlive.items():
            if clock[agent] < time:
                raise EmmyError(
                    f"early exit: block {block.number} can exit while this may still touch its shared memory. "
                    "Only a wait in that block shows otherwise; a relaxed cluster.sync does not\n"
                    f"  here:  {timeline.describe(time)}",
                    timeline.op(time).location,
                )
    for barrier in block.unit(_MBarriers).values():
        if barrier.expected_bytes != barrier.landed_bytes:
            raise barrier.last.finding("wrong byte count", barrier.describe_bytes())
