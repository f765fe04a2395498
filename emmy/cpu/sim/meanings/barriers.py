"""Barriers of a warp, a block and a cluster, and the proxy fence."""

import numpy as np

from emmy.cpu.sim.clocks import stamp
from emmy.cpu.sim.machine import Block, Cluster, Issue
from emmy.cpu.sim.meanings import mbarriers
from emmy.cpu.sim.meanings.table import meaning
from emmy.cpu.sim.tasks import Wait, Waiting
from emmy.cpu.sim.threads import WARP, Register
from emmy.ir.ops.thread import (
    BarrierAll,
    BarrierSync,
    ClusterSync,
    NamedBarrier,
    ProxyFence,
    WarpBarrier,
)


class _Meeting:
    """One use of a barrier."""

    def __init__(self, first: Issue) -> None:
        self.first = first
        self.arrived = 0
        self.clock = np.zeros(first.clocks.width, np.int32)
        self.votes = True
        self.over = False

    def arrive(self, event: Issue) -> None:
        self.arrived += event.threads.count
        np.maximum(self.clock, event.clocks.release(event.threads, event.time), out=self.clock)


class _NamedBarriers:
    def __init__(self, block: Block) -> None:
        self.latest: dict[int, _Meeting] = {}
        self.previous: dict[int, _Meeting] = {}


class _ClusterBarrier:
    def __init__(self, cluster: Cluster) -> None:
        self.latest: _Meeting | None = None


@meaning(WarpBarrier)
def _warp_barrier(event: Issue[WarpBarrier]) -> None:
    event.require_whole_warps()
    event.clocks.synchronize_warps(event.threads, event.time)


@meaning(BarrierSync, BarrierAll)
def _named_barrier(event: Issue[NamedBarrier], vote: Register = None) -> Waiting:
    number, count = event.op.id, event.op.threads
    meeting = _arrive(event, number, count)
    if vote is not None:
        meeting.votes &= bool(event.threads.pick(vote).all())
    while not meeting.over:
        yield Wait(event, f"waits at barrier {number}, where {meeting.arrived} of {count} threads have arrived")
    event.clocks.pass_barrier(event.threads, meeting.clock)
    return None if vote is None else [np.bool_(meeting.votes)]


def _arrive(event: Issue, number: int, count: int) -> _Meeting:
    event.require_whole_warps()
    if not 0 <= number < 16 or count % WARP or not 0 < count <= event.block.size:
        raise event.finding("wrong barrier count", f"a block of {event.block.size} has no barrier {number} of {count}")
    barriers = event.block.unit(_NamedBarriers)
    meeting = barriers.latest.get(number)
    if meeting is None or meeting.over:
        if meeting is not None:
            barriers.previous[number] = meeting
        meeting = barriers.latest[number] = _Meeting(event)
    if (first := meeting.first).op.threads != count or first.op.kind != event.op.kind:
        explanation = f"barrier {number} is in use for {first.op.kind} of {first.op.threads}, not {count}, threads"
        raise event.finding("wrong barrier count", explanation, other=first.describe())
    meeting.arrive(event)
    # A warp that could have come in time for the previous meeting might have taken another's place in it.
    rival = barriers.previous[number].first if number in barriers.previous else None
    if meeting.arrived > count or (rival and not _follows(event, rival)):
        explanation = f"barrier {number} counts {count} threads, and more can reach it at once"
        raise event.finding("wrong barrier count", explanation, other=(rival or first).describe())
    meeting.over = meeting.arrived == count
    return meeting


def _follows(event: Issue, earlier: Issue) -> bool:
    clocks = event.clocks
    return bool(clocks.knows(clocks.warp_actors(event.threads), stamp(earlier.threads.ids[0], earlier.time)).all())


@meaning(ClusterSync)
def _cluster_barrier(event: Issue[ClusterSync]) -> Waiting:
    """Its arrive is relaxed: it orders no access but the inits that fence.mbarrier_init has released."""
    cluster = event.block.cluster
    barrier = cluster.unit(_ClusterBarrier)
    if barrier.latest is None or barrier.latest.over:
        barrier.latest = _Meeting(event)
    meeting = barrier.latest
    meeting.arrive(event)
    while not meeting.over and meeting.arrived < cluster.running_threads:
        yield Wait(event, f"waits for the cluster: {meeting.arrived} of {cluster.running_threads} threads have arrived")
    meeting.over = True
    for agent in {event.clocks.previous_grid}.union(*map(mbarriers.publishers, cluster.blocks)):
        event.clocks.learn(event.threads, agent, meeting.clock[agent])


@meaning(ProxyFence)
def _proxy_fence(event: Issue[ProxyFence]) -> None:
    event.clocks.fence_proxies(event.threads, event.time)
