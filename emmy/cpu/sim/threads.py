"""Sets of threads that run in lockstep, and the registers that they hold.

A register is a NumPy array with one entry for each thread of the block, or a NumPy scalar where all agree. Entries of
threads outside the running set hold garbage.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

WARP = 32
WARPGROUP = 128

Register = Any


class Threads:
    """Some threads of one block. `index` numbers them within the block, and `ids` within the cluster."""

    def __init__(self, mask: np.ndarray, rank: int, known: dict[bytes, Threads]) -> None:
        self.mask = mask
        self.rank = rank
        self.index = np.flatnonzero(mask)
        self.count = len(self.index)
        self.ids = self.index + rank * len(mask)
        self.first = int(self.index[0]) if self.count else 0
        consecutive = self.count and self.index[-1] - self.first == self.count - 1
        self._selector = slice(self.first, self.first + self.count) if consecutive else self.index
        self._known = known

    @classmethod
    def of_block(cls, size: int, rank: int) -> Threads:
        return cls(np.ones(size, bool), rank, {}).where(np.ones(size, bool))

    def other(self, mask: np.ndarray) -> Threads:
        """Another set in the same block. The same few sets come up again and again, so they are kept."""
        key = mask.tobytes()
        if key not in self._known:
            if len(self._known) > 4096:
                self._known.clear()
            self._known[key] = Threads(mask, self.rank, self._known)
        return self._known[key]

    def where(self, condition: Register) -> Threads:
        return self if not condition.ndim and condition else self.other(self.mask & condition)

    @cached_property
    def warps(self) -> np.ndarray:
        """The cluster's numbers of the warps with a thread here."""
        return np.unique(self.ids // WARP)

    @cached_property
    def whole_warps(self) -> np.ndarray:
        return np.flatnonzero(self.mask.reshape(-1, WARP).all(axis=1)) + self.rank * len(self.mask) // WARP

    @cached_property
    def stray_ids(self) -> np.ndarray:
        """The threads that are here without the rest of their warp."""
        return self.ids[~np.isin(self.ids // WARP, self.whole_warps)]

    @cached_property
    def fills_warpgroups(self) -> bool:
        return self.count == WARPGROUP * len(np.unique(self.index // WARPGROUP))

    def groups(self, size: int) -> list[Threads]:
        """This set, cut into warps or warpgroups."""
        numbers = np.arange(len(self.mask)) // size
        return [self.where(numbers == number) for number in np.unique(self.index // size)]

    def pick(self, register: Register) -> np.ndarray:
        return register[self._selector] if register.ndim else np.full(self.count, register)

    def stack(self, registers: Sequence[Register], dtype: Any) -> np.ndarray:
        """[register, thread]"""
        table = np.empty((len(registers), len(self.mask)), dtype)
        for number, register in enumerate(registers):
            table[number] = register
        return table[:, self._selector]

    def spread(self, table: np.ndarray) -> list[Register]:
        """The inverse of `stack`."""
        if self.count == len(self.mask):
            return list(np.ascontiguousarray(table))
        wide = np.zeros((len(table), len(self.mask)), table.dtype)
        wide[:, self._selector] = table
        return list(wide)

    def by_value(self, *registers: Register) -> Iterator[tuple[Threads, list[int]]]:
        """The subsets that agree on all these registers, each with its values."""
        rest = self
        while rest.count:
            values = [int(register[rest.first] if register.ndim else register) for register in registers]
            same = rest
            for register, value in zip(registers, values, strict=True):
                if register.ndim and same.count > 1:
                    same = same.where(register == value)
            yield same, values
            if same.count == rest.count:
                return
            rest = rest.where(~same.mask)
