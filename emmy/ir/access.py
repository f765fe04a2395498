"""Which elements of an array a load, a store or an atomic reaches."""

from __future__ import annotations

import math
from dataclasses import dataclass

from emmy.ir.core import Value
from emmy.ir.layout import Layout


@dataclass(frozen=True)
class Index:
    """The positions along one axis of an array.

    A span has `limit` and `tile_axis`: its positions are start, start + 1, ... along that axis of the tile, and those
    at or past `limit` are left out. `limit` may lie far beyond the tile; a span with no end of its own has the array's
    length there. Otherwise `start` is a scalar, or an integer tile of the access's whole shape.
    """

    start: Value
    limit: Value | None = None
    tile_axis: int | None = None

    @property
    def is_gather(self) -> bool:
        return bool(self.start.shape)


@dataclass(frozen=True)
class Access:
    """An element takes part where `mask` holds and each position is inside both its span and the array."""

    array: Value
    value: Value  # the fill of a load, else what is stored or added: the array's dtype, a scalar or of `shape`
    mask: Value  # bool, a scalar or of `shape`
    indices: tuple[Index, ...]  # one for each axis of the array, in any integer type
    shape: tuple[int, ...]

    def operands(self) -> list[Value]:
        positions = [value for index in self.indices for value in (index.start, index.limit) if value is not None]
        return [self.array, self.value, self.mask, *positions]

    @property
    def spans(self) -> tuple[int | None, ...]:
        return tuple(index.tile_axis for index in self.indices)

    @property
    def contiguous_index(self) -> Index | None:
        axis = self.array.type.contiguous_axis
        return None if axis is None else self.indices[axis]

    def vector_width(self, layout: Layout | None) -> int:
        """How many elements a thread can move at once, where the span starts and ends on a multiple of that."""
        index = self.contiguous_index
        if layout is None or index is None or index.tile_axis is None:
            return 1
        aligned = max(1, self.array.type.alignment // self.array.dtype.bytes)
        return math.gcd(layout.vector(index.tile_axis), self.shape[index.tile_axis], aligned)
