"""Tensor maps, held to the rules of cuTensorMapEncodeTiled."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from emmy.cpu.sim.events import Event
from emmy.cpu.sim.global_memory import Array
from emmy.errors import EmmyError
from emmy.ir.formula import evaluate_formula
from emmy.ir.launch import TensorMap


class Overlap(NamedTuple):
    """The part of a box that lies inside the map. Axes run outermost first."""

    in_box: tuple[slice, ...]
    elements: np.ndarray  # a view of the array

    def addresses(self) -> np.ndarray:
        steps = np.ix_(*(np.arange(n) * s for n, s in zip(self.elements.shape, self.elements.strides, strict=True)))
        return sum(steps, np.array(self.elements.__array_interface__["data"][0]))


class BoundMap:
    """A tensor map with this launch's array and extents. Lists run innermost first."""

    def __init__(self, description: TensorMap, array: Array, formula_arguments: Sequence[Any]) -> None:
        self.array = array
        self._extents = [evaluate_formula(extent, formula_arguments) for extent in description.extents]
        self.box = description.box_for(self._extents)
        self.swizzle, self.to_tf32 = description.swizzle, description.to_tf32
        self.itemsize = array.view.itemsize
        self.box_bytes = math.prod(self.box) * self.itemsize
        unmapped = [axis for axis in range(array.view.ndim) if axis not in description.axes]
        self._view = array.view.view(f"u{self.itemsize}").transpose(unmapped + description.axes[::-1])
        self._unmapped = (0,) * len(unmapped)
        if broken := next((rule for holds, rule in self._rules() if not holds), None):
            raise EmmyError(
                f"illegal tensor map: {broken}. It describes {array.name} with extents {self._extents}, byte strides "
                f"{list(self._view.strides[::-1])}, box {self.box} and swizzle {self.swizzle}, innermost first"
            )

    def _rules(self) -> list[tuple[bool, str]]:
        rank, row = len(self.box), self.box[0] * self.itemsize
        used = self.array.view.size > 0  # the host replaces what is never used
        axes = list(zip(self._view.shape[::-1], self._view.strides[::-1], strict=True))[:rank]
        inner, *outer = [stride if used and length > 1 else None for length, stride in axes]
        return [
            (1 <= rank <= 5 and rank == len(self._extents) == len(axes), "its rank must be 1 to 5"),
            (not used or self.array.address % 16 == 0, "its address must be a multiple of 16"),
            (inner in (None, self.itemsize), "its innermost axis must be contiguous"),
            (
                all(stride is None or (0 <= stride < 1 << 40 and stride % 16 == 0) for stride in outer),
                "each stride must be a multiple of 16 bytes, from 0 to 2**40",
            ),
            (max(self._extents) <= 1 << 32, "no extent may exceed 2**32"),
            (all(1 <= length <= 256 for length in self.box), "each side of the box must be 1 to 256"),
            (row % 16 == 0, "a row of the box must be a multiple of 16 bytes"),
            (self.swizzle in (0, 32, 64, 128), "the swizzle must be 0, 32, 64 or 128"),
            (self.swizzle in (0, row), "a row of the box must be as wide as the swizzle"),
        ]

    def overlap(self, event: Event, coordinates: Sequence[int]) -> Overlap | None:
        if len(coordinates) != len(self.box):
            raise event.finding("illegal TMA copy", f"{len(coordinates)} coordinates for a map of rank {len(self.box)}")
        if coordinates[0] * self.itemsize % 16:
            raise event.finding(
                "misaligned", f"a box must start a multiple of 16 bytes into its row, not at element {coordinates[0]}"
            )
        in_box, in_array = [], []
        for start, length, extent in zip(coordinates, self.box, self._extents, strict=True):
            low, high = max(start, 0), min(start + length, max(extent, 1))
            if low >= high:
                return None
            in_box.append(slice(low - start, high - start))
            in_array.append(slice(low, high))
        limits = zip(in_array, self._extents, self._view.shape[::-1], strict=False)
        if not self._view.size or any(part.stop > min(extent, length) for part, extent, length in limits):
            raise event.finding(
                "out of bounds",
                f"the box at {list(coordinates)} of a map with extents {self._extents} reaches outside "
                f"{self.array.name}, whose shape is {self.array.view.shape}",
            )
        return Overlap(tuple(in_box[::-1]), self._view[self._unmapped][tuple(in_array[::-1])])
