"""How `load`, `store` and `atomic_add` keep their index in a flat list of operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from emmy.ir.core import Op, Value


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

    @classmethod
    def of(cls, op: Op) -> Access:
        array, value, mask, *rest = op.operands
        positions = iter(rest)
        indices = tuple(
            Index(next(positions)) if axis is None else Index(next(positions), next(positions), axis)
            for axis in op.attrs["spans"]
        )
        return cls(array, value, mask, indices, op.attrs["shape"])

    def operands(self) -> list[Value]:
        positions = [value for index in self.indices for value in (index.start, index.limit) if value is not None]
        return [self.array, self.value, self.mask, *positions]

    def attrs(self) -> dict[str, Any]:
        return {"spans": tuple(index.tile_axis for index in self.indices), "shape": self.shape}

    @property
    def contiguous_index(self) -> Index | None:
        axis = self.array.type.contiguous_axis
        return None if axis is None else self.indices[axis]
