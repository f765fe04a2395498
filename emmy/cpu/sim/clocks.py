"""Happens-before, as vector clocks for one cluster.

An *agent* is anything that touches memory. A *stamp* packs an agent and a time. A *clock* holds, for each agent, the
time up to which its work is known to be over. The agents are, in order:

- the *actors*: each thread, then each warp as a whole (for `ldmatrix`, and for a word that several lanes read);
- each actor again, counting only work that a proxy fence has since ordered before TMA and `wgmma`;
- the grid that ran before this one;
- *engines*, made on demand: the loads that signal one mbarrier, a thread's TMA stores, a thread's fenced
  `mbarrier.init`s, a warpgroup's `wgmma`s.

The lanes of a warp nearly always know the same about others, so they share the warp's clock. A lane that learns
something alone gets a clock of its own, until the next barrier that its warp passes.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from emmy.cpu.sim.threads import WARP, Threads

_AGENT_BITS = 16
_AGENT_MASK = (1 << _AGENT_BITS) - 1
_TIME_MASK = (1 << 31) - 1
UNFINISHED = 1 << 62  # in a stamp: later than anything that a clock can hold


def stamp(agent: Any, time: Any) -> Any:
    return agent + (time << _AGENT_BITS)


def agent_of(stamps: Any) -> Any:
    return stamps & _AGENT_MASK


def time_of(stamps: Any) -> Any:
    return stamps >> _AGENT_BITS & _TIME_MASK


class Clocks:
    def __init__(self, threads: int, engines: int) -> None:
        self.threads = threads
        self.actors = threads + threads // WARP
        self.previous_grid = 2 * self.actors
        self.width = self.previous_grid + 1 + engines
        self._engines: dict[Hashable, int] = {}
        self._table = np.zeros((self.actors, self.width), np.int32)
        self.warp_of = np.concatenate([np.arange(threads) // WARP, np.arange(threads // WARP)])  # for each actor
        self._row = threads + self.warp_of
        self._fenced_at = np.zeros(self.actors, np.int32)  # each thread's last proxy fence

    def engine(self, key: Hashable) -> int:
        return self._engines.setdefault(key, self.previous_grid + 1 + len(self._engines))

    def warp_actors(self, threads: Threads) -> np.ndarray:
        return self.threads + threads.warps

    def known_time(self, observers: np.ndarray, agent: int) -> np.ndarray:
        return self._table[self._row[observers], agent]

    def knows(self, observers: Any, stamps: Any, *, across_proxies: bool = False) -> np.ndarray:
        """Whether each stamped access happens before what the observing actor does next. The two broadcast."""
        agents, times = stamps & _AGENT_MASK, stamps >> _AGENT_BITS
        columns = agents + self.actors * (agents < self.actors) if across_proxies else agents
        known = self._table.take(self._row[observers] * self.width + columns) >= times
        if known.all():
            return known
        return known | (agents == observers) & (times <= (self._fenced_at[observers] if across_proxies else _TIME_MASK))

    def release(self, threads: Threads, time: int) -> np.ndarray:
        """A clock of all that these threads have done or know of."""
        ids, warps = threads.ids, self.threads + threads.whole_warps
        clock = self._table[np.concatenate([self.warp_actors(threads), self._loners(threads)])].max(axis=0)
        clock[ids] = clock[warps] = time
        fenced = clock[self.actors :]
        fenced[ids] = np.maximum(fenced[ids], self._fenced_at[ids])
        fenced[warps] = np.maximum(fenced[warps], self._whole_warp_fences(threads))
        return clock

    def acquire(self, threads: Threads, clock: np.ndarray) -> None:
        rows = self._rows_to_update(threads)
        self._table[rows] = np.maximum(self._table[rows], clock)

    def learn(self, threads: Threads, agent: int, time: int) -> None:
        rows = self._rows_to_update(threads)
        self._table[rows, agent] = np.maximum(self._table[rows, agent], time)

    def pass_barrier(self, threads: Threads, clock: np.ndarray) -> None:
        """`clock` includes these threads' own release, so no lane knows more than its warp."""
        self._row[threads.ids] = self.threads + self.warp_of[threads.ids]
        self.acquire(threads, clock)

    def synchronize_warps(self, threads: Threads, time: int) -> None:
        table, ids, warps = self._table, threads.ids, self.warp_actors(threads)
        for loner in self._loners(threads):
            row = table[self.threads + loner // WARP]
            np.maximum(row, table[loner], out=row)
        rows = self._row[ids] = self.threads + self.warp_of[ids]
        table[rows, ids] = table[warps, warps] = time
        table[rows, self.actors + ids] = np.maximum(table[rows, self.actors + ids], self._fenced_at[ids])
        fenced = self.actors + warps
        table[warps, fenced] = np.maximum(table[warps, fenced], self._whole_warp_fences(threads))

    def fence_proxies(self, threads: Threads, time: int) -> None:
        """The fence may stand anywhere on the path from an access to its asynchronous successor."""
        rows, fenced = self._rows_to_update(threads), slice(self.actors, 2 * self.actors)
        self._table[rows, fenced] = np.maximum(self._table[rows, fenced], self._table[rows, : self.actors])
        self._fenced_at[threads.ids] = time

    def _whole_warp_fences(self, threads: Threads) -> np.ndarray:
        return self._fenced_at[: self.threads].reshape(-1, WARP)[threads.whole_warps].min(axis=1)

    def _loners(self, threads: Threads) -> np.ndarray:
        return threads.ids[self._row[threads.ids] == threads.ids]

    def _rows_to_update(self, threads: Threads) -> np.ndarray:
        if len(strays := threads.stray_ids):
            self._table[strays] = self._table[self._row[strays]]
            self._row[strays] = strays
        return np.concatenate([self.threads + threads.whole_warps, self._loners(threads)])
