"""Finds races. For each cell of a memory it keeps the last write, and the reads since.

`cells` and `actors` broadcast together: actors[i] touches cells[i]. An access is `asynchronous` where TMA or `wgmma`
makes it on those actors' behalf.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from emmy.cpu.sim.clocks import UNFINISHED, agent_of, stamp, time_of
from emmy.cpu.sim.events import Event
from emmy.errors import EmmyError
from emmy.ir.ops.thread import AddShared, Atom, Red, StoreGlobal, TmaLoad, TmaStore

_LOADS = ("cp.async", "tma.load", "bulk.load", "st.async")


class Shadow:
    def __init__(self, cells: int, warps: int, name_cell: Callable[[int], str]) -> None:
        self.writes = np.zeros(cells, np.int64)
        self._warps = warps
        self._name_cell = name_cell
        self._by_warp: dict[str, np.ndarray] = {}  # "read" and "atomic": [cell, warp]
        self._by_engine: dict[int, np.ndarray] = {}

    def read(self, event: Event, cells: np.ndarray, actors: Any) -> None:
        self._follow_writes(event, cells, actors, asynchronous=False)
        self._share(event, "read", cells, actors)

    def update_atomically(self, event: Event, cells: np.ndarray, actors: np.ndarray) -> None:
        self._follow(event, self.writes, cells, actors)
        self._follow(event, self._by_warp.get("read"), cells, actors)
        for table in self._by_engine.values():
            self._follow(event, table, cells, actors)
        self._share(event, "atomic", cells, actors)

    def _follow(self, event: Event, table: np.ndarray | None, cells: np.ndarray, actors: Any) -> None:
        if table is not None and (earlier := table[cells]).any():
            if table.ndim == 2:
                cells, actors = cells[..., None], np.asarray(actors)[..., None]
            self._require_order(
                event, cells, actors, earlier, False, writing=isinstance(event.op, Atom | Red | AddShared)
            )

    def read_asynchronously(self, event: Event, cells: np.ndarray, actors: Any, engine: int) -> None:
        self._follow_writes(event, cells, actors, asynchronous=True)
        if engine not in self._by_engine:
            self._by_engine[engine] = np.zeros(len(self.writes), np.int64)
        reads = self._by_engine[engine]
        reads[cells] = self._replace(event, reads[cells], stamp(engine, event.time))

    def write(self, event: Event, cells: np.ndarray, actors: Any, stamps: Any, *, asynchronous: bool = False) -> None:
        if (earlier := self.writes[cells]).any():
            self._require_order(event, cells, actors, earlier, asynchronous, writing=True)
        for table in self._by_warp.values():
            if (earlier := table.take(cells, axis=0)).any():
                each_warp = np.asarray(actors)[..., None]
                self._require_order(event, cells[..., None], each_warp, earlier, asynchronous, writing=True)
                table[cells] = 0
        for table in self._by_engine.values():
            if (earlier := table[cells]).any():
                self._require_order(event, cells, actors, earlier, asynchronous, writing=True)
                table[cells] = 0
        self.writes[cells] = stamps

    def _follow_writes(self, event: Event, cells: np.ndarray, actors: Any, *, asynchronous: bool) -> None:
        earlier = self.writes[cells]
        self._follow(event, self._by_warp.get("atomic"), cells, actors)
        self._require_order(event, cells, actors, earlier, asynchronous, writing=False)
        if not earlier.all():
            unwritten = np.broadcast_arrays(earlier == 0, cells, actors)
            at = int(np.argmax(unwritten[0]))
            raise event.finding(
                "read of uninitialised shared memory",
                f"nothing that happens before this has written {self._name_cell(unwritten[1].flat[at])}",
                actor=int(unwritten[2].flat[at]),
            )

    def _share(self, event: Event, kind: str, cells: np.ndarray, actors: np.ndarray) -> None:
        """Records an access that others of its kind may overlap. Unordered lanes of one warp count as the warp."""
        clocks = event.clocks
        if kind not in self._by_warp:
            self._by_warp[kind] = np.zeros((len(self.writes), self._warps), np.int64)
        table, warps = self._by_warp[kind].reshape(-1), clocks.warp_of[actors]
        places = cells * self._warps + warps % self._warps
        earlier, stamps = table[places], stamp(actors, event.time)
        table[places] = stamps
        if actors.flat[0] < clocks.threads:
            crowded = table[places] != stamps
            if earlier.any():
                crowded |= ~clocks.knows(actors, earlier)
            if crowded.any():
                whole = np.broadcast_to(stamp(clocks.threads + warps, event.time), places.shape)
                table[places[crowded]] = whole[crowded]
        if earlier.any():
            table[places] = self._replace(event, earlier, table[places])

    def _replace(self, event: Event, earlier: np.ndarray, later: Any) -> Any:
        """Of two reads in one place of a table, the one that a write must still be checked against."""
        return later

    def _ordered(self, event: Event, actors: Any, earlier: np.ndarray, asynchronous: bool) -> np.ndarray:
        return event.clocks.knows(actors, earlier, across_proxies=asynchronous)

    def _require_order(
        self, event: Event, cells: np.ndarray, actors: Any, earlier: np.ndarray, asynchronous: bool, *, writing: bool
    ) -> None:
        ordered = self._ordered(event, actors, earlier, asynchronous)
        if not ordered.all():
            at = int(np.argmin(ordered))
            cell, actor, other = (int(np.broadcast_to(x, ordered.shape).flat[at]) for x in (cells, actors, earlier))
            raise self._race(event, cell, actor, other, writing)

    def _race(self, event: Event, cell: int, actor: int, other: int, writing: bool) -> EmmyError:
        title, reason = self._diagnose(event, actor, other, writing, other_writes=other == self.writes[cell])
        return event.finding(
            title,
            f"both touch {self._name_cell(cell)}, and {reason}",
            actor=actor,
            other=event.describe_other(time_of(other), agent_of(other)),
        )

    def _diagnose(self, event: Event, actor: int, other: int, writing: bool, other_writes: bool) -> tuple[str, str]:
        kind = event.timeline.op(time_of(other)).kind
        if kind == "mbarrier.init":
            return "mbarrier overwritten" if writing else "mbarrier read as data", "an mbarrier lives there"
        if event.clocks.knows(np.array(actor), np.array(other)):
            return "missing proxy fence", "no fence.proxy.async stands between the ordinary access and this one"
        if not other_writes:
            return "overwritten while it is being read", "nothing makes this wait for the read to end"
        if kind in _LOADS:
            waited = kind == "cp.async" and not other & UNFINISHED
            reason = "no barrier follows the other thread's wait" if waited else "no wait for the copy comes first"
            return f"{'write' if writing else 'read'} before an asynchronous copy has landed", reason
        return "data race", "no barrier orders them"


class GlobalShadow(Shadow):
    """Global memory starts out written, outlives a block, and is shared by tiles that run in any order."""

    def reserve(self, cells: int) -> None:
        def grown(table: np.ndarray) -> np.ndarray:
            larger = np.zeros((2 * cells, *table.shape[1:]), np.int64)
            larger[: len(table)] = table
            return larger

        if cells > len(self.writes):
            self.writes = grown(self.writes)
            self._by_warp = {kind: grown(table) for kind, table in self._by_warp.items()}
            self._by_engine = {engine: grown(table) for engine, table in self._by_engine.items()}

    def _follow_writes(self, event: Event, cells: np.ndarray, actors: Any, *, asynchronous: bool) -> None:
        self._follow(event, self.writes, cells, actors)
        self._follow(event, self._by_warp.get("atomic"), cells, actors)

    def _replace(self, event: Event, earlier: np.ndarray, later: Any) -> Any:
        return np.where(event.timeline.in_other_tile(time_of(earlier), event.time), earlier, later)

    def _ordered(self, event: Event, actors: Any, earlier: np.ndarray, asynchronous: bool) -> np.ndarray:
        times = time_of(earlier)
        ordered = event.clocks.knows(actors, earlier)
        if isinstance(event.op, StoreGlobal) and not ordered.all():
            ordered = ordered | self._times_where(times, lambda time: self._same_scatter(event, time))
        elif isinstance(event.op, TmaLoad | TmaStore):  # Emmy's proxy fence covers shared memory only
            ordinary = StoreGlobal | Atom | Red
            ordered = ordered & ~self._times_where(times, lambda time: isinstance(event.timeline.op(time), ordinary))
        return ordered & ~event.timeline.in_other_tile(times, event.time)

    @staticmethod
    def _times_where(times: np.ndarray, test: Callable[[int], bool]) -> np.ndarray:
        return np.isin(times, [time for time in np.unique(times) if test(time)])

    @staticmethod
    def _same_scatter(event: Event, time: int) -> bool:
        """The language lets one scatter name a position twice, and any of its values win."""
        op = event.timeline.op(time)
        return isinstance(op, StoreGlobal) and op.location is not None and op.location == event.op.location

    def _diagnose(self, event: Event, actor: int, other: int, writing: bool, other_writes: bool) -> tuple[str, str]:
        if event.timeline.in_other_tile(np.array(time_of(other)), event.time):
            reason = "a grid's tiles run in any order. Give each element to one tile, or use emmy.atomic_add"
            if writing and other_writes:
                return "two tiles of a grid store to one element", reason
            return "one tile of a grid uses an element that another changes", reason
        if other & UNFINISHED:
            return "data race", "nothing waits for a TMA store to reach global memory"
        if event.clocks.knows(np.array(actor), np.array(other)):
            return "missing proxy fence", "TMA is not ordered after an ordinary store to global memory"
        return "data race", "no barrier orders them"
