"""Reads keys and values, whether they lie in rows or in pages, and whatever their dtype."""

from __future__ import annotations

from typing import Any

import emmy
from emmy import Array, Span, Tile
from emmy.ops.flash.plan import Given, Plan, bounded


class Cache:
    """Those of one sequence and key head."""

    def __init__(
        self, k: Array, v: Array, batch: Tile, head: Tile, dtype: emmy.DType, given: Given, plan: Plan
    ) -> None:
        self.k, self.v, self.table, self.batch, self.head = k, v, given.page_table, batch, head
        self.dtype, self.plan = dtype, plan
        room = k.shape[2] if self.table is None else self.table.shape[1] * emmy.static(k.shape[2])
        self.length = room if given.kv_lengths is None else emmy.clip(given.kv_lengths[batch], 0, room)
        self.k_scale, self.v_scale = (_of_head(scale, head) for scale in (given.k_scale, given.v_scale))

    def keys(self, keys: Span) -> Tile:
        return self._read(self.k, keys, emmy.span(0, self.plan.key_width))

    def values(self, keys: Span) -> Tile:
        return self._read(self.v, keys, emmy.span(0, self.plan.value_width))

    def _read(self, array: Array, keys: Span, dims: Span) -> Tile:
        """In the queries' dtype, which holds every FP8 number. The scales are left to the products' results."""
        tile = array[self.batch, self.head, keys, dims] if self.table is None else self._from_pages(array, keys, dims)
        return tile.to(self.dtype)

    def _from_pages(self, array: Array, keys: Span, dims: Span) -> Tile:
        """A step that lies in one page is a box, which TMA can copy. Any other is gathered row by row."""
        size: Any = emmy.static(array.shape[2])
        if size % keys.size == 0:
            entry, slot = divmod(bounded(keys.start, 0), size)
            slots = emmy.span(slot, keys.size, stop=slot + keys.stop - keys.start)
            return array[self.table[self.batch, entry], self.head, slots, dims]
        entries, places = divmod(bounded(keys.start, 0) + emmy.arange(keys.size), size)
        return emmy.load(array, self.table[self.batch, entries], self.head, places, dims, where=keys.valid[:, None])


def _of_head(scale: Array | Tile | None, head: Tile) -> Tile | None:
    return scale[head].to(emmy.f32) if isinstance(scale, Array) else scale
