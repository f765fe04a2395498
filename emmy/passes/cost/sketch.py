"""Rates thousands of tile sizes from a few traces.

A kernel is traced once, and once more with each constant doubled. Every number in its workload is taken to be a
product of powers of the constants, which is exact for the sizes of tiles. The best few are then scheduled and rated.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from emmy.hardware.targets import Target
from emmy.passes.cost.sizes import sizes_of
from emmy.passes.cost.timing import Arrangement, stages_of, time_of
from emmy.passes.cost.workload import Workload
from emmy.settings import STREAM_K

PROBE = 16
_POWERS = [1 << power for power in range(16)]
_DEPTHS = [16, 32, 64, 128, 256]
_SIDES, _SIDES_FOR_WARPGROUPS = [8, *_DEPTHS], list(range(8, 257, 8))
_MOST_SUMS, _MOST_BESIDE_F16 = 192 * 256, 128 * 256  # registers
_LARGEST_TILE = 1 << 15
_SPLITS = (2, 3, 4, 6, 8)
Split = int | str
_FIXED = ("program", "loops", "ops", "array", "bits", "barriers")


class Unlike(Exception):
    """The traces differ in more than their numbers."""


class Sketch:
    """Each row of `constants`, with that of `splits` and of `clusters`, is one candidate."""

    def __init__(
        self, probes: Sequence[Workload], target: Target, splits: Sequence[Split] | None, may_cluster: bool
    ) -> None:
        self.probes, self.target, base = probes, target, probes[0]
        sizes = np.array(list(itertools.product(*(self._values(probe) for probe in probes[1:]))), float)
        whole = _scaled(probes, sizes / PROBE)
        sizes = sizes[
            (whole.sums <= (_MOST_BESIDE_F16 / (1 + whole.is_deep) if base.sums_in_f16 else _MOST_SUMS))
            & (whole.largest_tile <= _LARGEST_TILE)
            & (stages_of(whole, target) >= 2)
            & _suits_tensor_cores(whole)
            & np.ones(len(sizes), bool)
        ]
        rank = len(base.steps)
        clusters = [(1,) * rank]
        if may_cluster and base.has_producer and target.has("multicast") and rank > 1:
            clusters += [tuple(1 + (axis == paired) for axis in range(rank)) for paired in (rank - 2, rank - 1)]
        splits = splits or (1, *_SPLITS, *[STREAM_K] * base.has_producer)
        self.may_stay_whole = 1 in splits
        pairs = [(split, it) for split in splits for it in clusters if split in (1, 2) or it is clusters[0]]
        self.constants = np.tile(sizes, (len(pairs), 1))
        self.splits = np.repeat(np.array([split for split, _ in pairs], object), len(sizes))
        self.clusters = np.repeat([cluster for _, cluster in pairs], len(sizes), 0)
        # The sizes lie along a row and the pairs down a column, so what depends on one alone is worked out once.
        column = np.array([[split] for split, _ in pairs], object)
        is_stream_k, sides = column == STREAM_K, np.array([cluster for _, cluster in pairs]).T[..., None]
        self.arrangement = Arrangement(np.where(is_stream_k, 1, column).astype(int), list(sides), is_stream_k)
        self.ratios = sizes / PROBE
        self.workload = _scaled(probes, self.ratios)

    def _values(self, probe: Workload) -> list[int]:
        """For the constant that this probe doubles."""
        products = [[it for phase in each.phases for it in phase.products] for each in (self.probes[0], probe)]
        pairs = list(zip(*products, strict=False))
        sides = {old for a, b in pairs for old, new in ((a.m, b.m), (a.n, b.n)) if old != new}
        if sides == {PROBE}:
            return _SIDES_FOR_WARPGROUPS if any(it.by_warpgroups for it in products[0]) else _SIDES
        return _DEPTHS if {a.k for a, b in pairs if a.k != b.k} == {PROBE} and not sides else _POWERS

    def clocks(self, facts: Sequence[Any]) -> np.ndarray:
        sizes = _scaled([sizes_of(probe, facts) for probe in self.probes], self.ratios)
        timing, splits = time_of(self.workload, sizes, self.arrangement, self.target), self.arrangement.split
        clocks = timing.clocks
        if self.may_stay_whole and any(phase.products for phase in self.workload.phases):
            is_full = timing.blocks >= splits * self.target.sms  # then only its last wave is worth sharing
            clocks = np.where(np.where(is_full, splits > 1, self.arrangement.is_stream_k), np.inf, clocks)
        return np.broadcast_to(clocks, (len(splits), len(self.ratios))).ravel()


def _suits_tensor_cores(workload: Workload) -> Any:
    """Warpgroups take rows by 64, and warps share out powers of two best."""
    products = [it for phase in workload.phases for it in phase.products if it.by_warpgroups]
    suits = [(it.m % 64 == 0) | (it.n % 64 == 0) | (np.log2(it.m * it.n) % 1 == 0) for it in products]
    return reduce(np.logical_and, suits, True)


def _scaled(probes: Sequence[Any], ratios: np.ndarray) -> Any:
    """The first probe, with an array for each number that the others change."""
    base = probes[0]
    if dataclasses.is_dataclass(base) and not isinstance(base, type):
        names = [it.name for it in dataclasses.fields(base) if it.name not in _FIXED]
        return dataclasses.replace(
            base, **{name: _scaled([getattr(it, name) for it in probes], ratios) for name in names}
        )
    if isinstance(base, list):
        if len(set(map(len, probes))) > 1:
            raise Unlike
        return [_scaled(column, ratios) for column in zip(*probes, strict=True)]
    if isinstance(base, bool) or not isinstance(base, int | float) or len(set(probes)) == 1 or min(probes) <= 0:
        return base
    return np.round(base * np.prod(ratios ** np.log2(np.array(probes[1:]) / base), axis=1), 6)
