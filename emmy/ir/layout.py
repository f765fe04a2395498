"""Layouts: which register of which thread holds each element of a tile.

A layout is a list of mixed-radix digits. A register's number, a lane's number and a warp's number are each split
into their digits, least significant first, and every digit moves along one axis of the tile by its stride. The
accumulator of one `mma.m16n8k16` is

    register 2 -> axis 1 by 1,  register 2 -> axis 0 by 8,  lane 4 -> axis 1 by 2,  lane 8 -> axis 0 by 1

so register 3 (digits 1, 1) of lane 6 (digits 2, 1) holds row 8 + 1, column 1 + 4. A 128 × 80 tile adds a digit of
8 warps along the rows and one of 10 registers along the columns: no size needs to be a power of two.

A lane or warp digit with no axis replicates: threads that differ only in it hold the same elements. A layout may
cover more than its tile. Positions past the tile's shape are *dead*: they hold garbage, and whatever reads across
threads or touches memory must leave them out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

LANES = 32
UNITS = ("register", "lane", "warp")


class Digit(NamedTuple):
    unit: str
    size: int
    axis: int | None
    stride: int


@dataclass(frozen=True)
class Layout:
    rank: int
    digits: tuple[Digit, ...]

    @classmethod
    def of(cls, rank: int, digits: Iterable[Digit]) -> Layout:
        return cls(rank, tuple(sorted((d for d in digits if d.size > 1), key=lambda d: UNITS.index(d.unit))))

    def __str__(self) -> str:
        def spell(digit: Digit) -> str:
            return f"{digit.size} copies" if digit.axis is None else f"{digit.size} @{digit.axis} by {digit.stride}"

        return "; ".join(f"{unit}s {', '.join(map(spell, self.unit(unit))) or 1}" for unit in UNITS)

    def unit(self, *units: str) -> list[Digit]:
        return [digit for digit in self.digits if digit.unit in units]

    def count(self, unit: str, axis: int | None) -> int:
        return math.prod(digit.size for digit in self.unit(unit) if digit.axis == axis)

    @cached_property
    def registers(self) -> int:
        return math.prod(digit.size for digit in self.unit("register"))

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """The shape that is covered, dead positions included."""
        return tuple(math.prod(d.size for d in self.digits if d.axis == axis) for axis in range(self.rank))

    @cached_property
    def register_positions(self) -> np.ndarray:
        """[register, axis]. An element's position is its register's plus its thread's."""
        return self._positions(self.unit("register"))

    @cached_property
    def thread_positions(self) -> np.ndarray:
        """[thread, axis]."""
        return self._positions(self.unit("lane", "warp"))

    def _positions(self, digits: list[Digit]) -> np.ndarray:
        numbers = np.arange(math.prod(digit.size for digit in digits))
        positions = np.zeros((len(numbers), self.rank), np.int64)
        for digit in digits:
            numbers, values = np.divmod(numbers, digit.size)
            if digit.axis is not None:
                positions[:, digit.axis] += values * digit.stride
        return positions

    @property
    def is_replicated(self) -> bool:
        return any(digit.axis is None for digit in self.digits)

    def run(self, axis: int, *units: str) -> int:
        """How many neighbours along `axis` are reached through digits of these units alone."""
        sizes = {digit.stride: digit.size for digit in self.unit(*units) if digit.axis == axis}
        length = 1
        while length in sizes:
            length *= sizes[length]
        return length

    def vector(self, axis: int) -> int:
        """How many consecutive registers hold neighbours along `axis`."""
        lowest = self.digits[0]
        return lowest.size if (lowest.unit, lowest.axis, lowest.stride) == ("register", axis, 1) else 1

    def with_axes(self, rank: int, new_axis: Callable[[int], int | None]) -> Layout:
        """Renames the axes. Where one goes away, its registers do, and the threads along it become copies."""
        digits = []
        for digit in self.digits:
            axis = None if digit.axis is None else new_axis(digit.axis)
            if axis is not None:
                digits.append(digit._replace(axis=axis))
            elif digit.unit != "register":
                digits.append(digit._replace(axis=None, stride=0))
        return Layout.of(rank, digits)

    def without_axis(self, gone: int) -> Layout:
        return self.with_axes(self.rank - 1, lambda axis: None if axis == gone else axis - (axis > gone))

    def coarsened(self, axis: int, factor: int) -> Layout | None:
        """With one position for each `factor` neighbours. Threads that shared those now hold copies."""
        digits = []
        for digit in self.digits:
            if digit.axis != axis:
                digits.append(digit)
                continue
            merged = min(digit.size, max(1, factor // digit.stride))
            if digit.size % merged or (digit.stride * merged % factor and merged < digit.size):
                return None
            digits += [Digit(digit.unit, merged, None, 0)] if digit.unit != "register" else []
            digits.append(Digit(digit.unit, digit.size // merged, axis, digit.stride * merged // factor))
        return Layout.of(self.rank, digits)

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> Layout | None:
        """The same elements in the same registers, unless a digit would straddle two axes unevenly."""
        if self.extents != tuple(old):
            return None
        digits: list[Digit] = []
        for unit, size, axis, stride in self.digits:
            if axis is None:
                digits.append(Digit(unit, size, axis, stride))
                continue
            step = stride * math.prod(old[axis + 1 :])
            while size > 1:
                axis = next(axis for axis in range(len(new)) if math.prod(new[axis + 1 :]) <= step)
                stride, rest = divmod(step, math.prod(new[axis + 1 :]))
                part = min(size, new[axis] // stride)
                if rest or new[axis] % (stride * part) or size % part:
                    return None
                last = digits[-1] if digits else None
                if last and (last.unit, last.axis, last.size * last.stride) == (unit, axis, stride):
                    digits[-1] = last._replace(size=last.size * part)
                else:
                    digits.append(Digit(unit, part, axis, stride))
                size, step = size // part, step * part
        return Layout.of(len(new), digits)

    def resized(self, shape: Sequence[int]) -> Layout | None:
        """The same threads over another shape, if only the number of registers has to change."""
        digits = [digit for digit in self.digits if digit.axis is None]
        for axis, length in enumerate(shape):
            along = [digit for digit in self.digits if digit.axis == axis]
            top = max(along, key=lambda digit: digit.stride, default=None)
            if top is not None and top.unit == "register":
                along.remove(top)
            inner = math.prod(digit.size for digit in along)
            if length < inner and length != self.extents[axis]:
                return None
            digits += [*along, Digit("register", -(-length // inner), axis, inner)]
        # Threads keep their digits' order. So do the registers that stay, which keeps vectors whole.
        place = {digit: number for number, digit in enumerate(self.digits)}
        return Layout.of(self.rank, sorted(digits, key=lambda digit: place.get(digit, len(place))))


def power_of_two_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def uniform_layout(warps: int) -> Layout:
    """That of a scalar: every thread has it."""
    return Layout.of(0, [Digit("lane", LANES, None, 0), Digit("warp", warps, None, 0)])


def coalesced_layout(
    shape: Sequence[int], inner_axis: int, vector: int, warps: int, reduced: Collection[int] = ()
) -> Layout:
    """Each thread holds runs of `vector` neighbours along `inner_axis`, and the lanes of a warp lie side by side.

    Warps share the `reduced` axes only if no other is left, since they can meet only through shared memory.
    """
    outer_axes = [axis for axis in reversed(range(len(shape))) if axis != inner_axis]
    outer_axes.sort(key=lambda axis: axis in reduced)
    covered = [1] * len(shape)
    digits: list[Digit] = []

    def left(axis: int) -> int:
        return -(-shape[axis] // covered[axis])

    def add(unit: str, size: int, axis: int) -> int:
        digits.append(Digit(unit, size, axis, covered[axis]))
        covered[axis] *= size
        return size

    add("register", vector, inner_axis)
    lanes = LANES
    for axis in (inner_axis, *outer_axes):
        lanes //= add("lane", min(lanes, power_of_two_above(left(axis))), axis)
    for axis in sorted(
        (*outer_axes, *[inner_axis] * (bool(reduced) and inner_axis not in reduced)), key=reduced.__contains__
    ):
        warps //= add("warp", math.gcd(warps, left(axis)), axis)
    for axis in sorted(range(len(shape)), key=left, reverse=True):
        enough = [size for size in range(left(axis), warps + 1) if warps % size == 0]
        warps //= add("warp", min(enough, default=warps), axis)
    for axis in (inner_axis, *outer_axes):
        add("register", left(axis), axis)
    return Layout.of(len(shape), [*digits, Digit("lane", lanes, None, 0), Digit("warp", warps, None, 0)])


@dataclass(frozen=True)
class WarpTiling:
    """How warps share an accumulator, in the 16 × 8 fragments of `mma.sync`, which `wgmma` has too.

    Warps take turns along the rows, 16 at a time, so four in a row form a warpgroup's 64. Along the columns each
    has one unbroken range.
    """

    warps_m: int
    warps_n: int
    fragments_m: int  # for each warp
    fragments_n: int

    @classmethod
    def covering(cls, shape: Sequence[int], warps_m: int, warps_n: int) -> WarpTiling:
        return cls(warps_m, warps_n, -(-shape[0] // (16 * warps_m)), -(-shape[1] // (8 * warps_n)))

    @classmethod
    def of(cls, layout: Layout) -> WarpTiling | None:
        if layout.rank != 2:
            return None
        tiling = cls.covering(layout.extents, layout.count("warp", 0), layout.count("warp", 1))
        return tiling if tiling.layout == layout else None

    @property
    def columns(self) -> int:
        """Of one warp."""
        return 8 * self.fragments_n

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(
            2,
            [
                Digit("register", 2, 1, 1),
                Digit("register", 2, 0, 8),
                Digit("register", self.fragments_n, 1, 8),
                Digit("register", self.fragments_m, 0, 16 * self.warps_m),
                Digit("lane", 4, 1, 2),
                Digit("lane", 8, 0, 1),
                Digit("warp", self.warps_m, 0, 16),
                Digit("warp", self.warps_n, 1, 8 * self.fragments_n),
            ],
        )

    def scale_layouts(self, shapes: Sequence[tuple[int, ...]]) -> list[Layout]:
        """For the block scales of the left and the right operand, if there are any.

        Lanes 4g and 4g + 1 hold those of rows g and g + 8, and lane 4g that of column g, a fragment after another.
        """
        if not shapes:
            return []
        groups = shapes[0][1]
        left = [Digit("register", groups, 1, 1), Digit("register", self.fragments_m, 0, 16 * self.warps_m)]
        left += [Digit("lane", 2, 0, 8), Digit("lane", 2, None, 0), Digit("lane", 8, 0, 1)]
        left += [Digit("warp", self.warps_m, 0, 16), Digit("warp", self.warps_n, None, 0)]
        right = [Digit("register", groups, 0, 1), Digit("register", self.fragments_n, 1, 8)]
        right += [Digit("lane", 4, None, 0), Digit("lane", 8, 1, 1)]
        right += [Digit("warp", self.warps_m, None, 0), Digit("warp", self.warps_n, 1, self.columns)]
        return [Layout.of(2, left), Layout.of(2, right)]

    def fragment(self, m: int, n: int) -> slice:
        """The four registers of a fragment: two neighbours in one row, then the two eight rows below."""
        first = 4 * (m * self.fragments_n + n)
        return slice(first, first + 4)
