"""A block's shared memory: its bytes, their shadow, and what an access pattern costs."""

from typing import NamedTuple

import numpy as np

from emmy.cpu.sim.events import Event
from emmy.cpu.sim.shadow import Shadow
from emmy.cpu.sim.threads import WARP, Threads

BASE = 1024  # the hardware keeps the first kilobyte, so code that forgets `shared_base` fails here too
CHUNK = 16
_BANKS, _BANK_BYTES = 32, 4


def swizzle(addresses: np.ndarray, width: int) -> np.ndarray:
    """Where a byte really lies under the 32, 64 or 128-byte swizzle. A width of 0 or 16 has none."""
    return addresses ^ (addresses >> 7 & max(width // CHUNK - 1, 0)) << 4


def bank_conflicts(threads: np.ndarray, addresses: np.ndarray, size: int) -> int:
    """A warp is served in phases of 128 bytes. Each takes a pass for every distinct word in its busiest bank."""
    size = max(size, _BANK_BYTES)
    lanes = _BANKS * _BANK_BYTES // size
    distinct = np.unique(threads // lanes << 32 | addresses // size)
    phases = distinct >> 32
    passes = np.bincount(phases * lanes + distinct % lanes, minlength=(phases[-1] + 1) * lanes)
    return int(np.maximum(passes.reshape(-1, lanes).max(axis=1) - 1, 0).sum())


class Pattern(NamedTuple):
    """Each of some threads touches `size` bytes."""

    units: np.ndarray  # [thread]: the address over the size
    cells: np.ndarray  # [thread, cell]
    conflicts: int
    repeats: bool  # whether two threads name one address


class SharedSpace:
    """What all blocks of a launch have in common. A cell is as large as the program's smallest access."""

    def __init__(self, size: int, cell_bytes: int) -> None:
        self.end = BASE + size
        self.cell_bytes = cell_bytes
        self._patterns: dict[tuple[Threads, int, bytes], Pattern] = {}

    def pattern(self, event: Event, threads: Threads, addresses: np.ndarray, size: int) -> Pattern:
        key = threads, size, addresses.tobytes()
        if key not in self._patterns:
            if len(self._patterns) > 4096:
                self._patterns.clear()
            addresses = addresses.astype(np.int64)
            self.check(event, addresses, size, size, threads.ids)
            units = addresses // size
            conflicts = bank_conflicts(threads.index, addresses, size)
            repeats = len(np.unique(units)) < len(units)
            self._patterns[key] = Pattern(units, self.cells(addresses, size), conflicts, repeats)
        return self._patterns[key]

    def cells(self, addresses: np.ndarray, size: int) -> np.ndarray:
        return (addresses // self.cell_bytes)[..., None] + np.arange(max(size // self.cell_bytes, 1))

    def check(self, event: Event, addresses: np.ndarray, size: int, alignment: int, actors: np.ndarray) -> None:
        outside = (addresses < BASE) | (addresses + size > self.end)
        for title, wrong, rule in (
            ("out of bounds", outside, f"the block has {self.end - BASE}"),
            ("misaligned", addresses % alignment != 0, f"it must be a multiple of {alignment}"),
        ):
            if wrong.any():
                at = int(np.argmax(wrong))
                raise event.finding(
                    title,
                    f"{size} bytes at offset {addresses.flat[at] - BASE} of shared memory, where {rule}",
                    actor=int(np.broadcast_to(actors, wrong.shape).flat[at]),
                )


class SharedMemory:
    def __init__(self, space: SharedSpace, threads: int) -> None:
        self.space = space
        self._bytes = np.zeros(-(-space.end // CHUNK) * CHUNK, np.uint8)
        self.shadow = Shadow(
            len(self._bytes) // space.cell_bytes,
            threads // WARP,
            lambda cell: f"byte {cell * space.cell_bytes - BASE} of shared memory",
        )

    def units(self, size: int) -> np.ndarray:
        """The memory as rows of `size` bytes."""
        return self._bytes.reshape(-1, size)
