"""Summarises segments by blocks, so that attention visits only the stretch in which a tile's own segments lie."""

from __future__ import annotations

from typing import Any

import emmy
from emmy import Array, Span, Tile
from emmy.ops.flash.plan import MOST, bounded

_IDS_AT_ONCE = 2048


def reach_of(own: emmy.View, other: emmy.View, rows: int) -> Any:
    """[batch, tile, 3], for tiles of this many of the `own` ids. `Reach` reads it."""
    reach = emmy.empty((own.shape[0], emmy.cdiv(own.shape[1], rows), 3), emmy.i32, like=own)
    find_reach(own, other, reach, ROWS=rows)
    return reach


@emmy.kernel
def find_reach(own: Array, other: Array, reach: Array, *, ROWS: int) -> None:
    for batch, rows in emmy.grid(own.shape, tile=(None, ROWS)):
        ids = own[batch, rows]
        least, greatest = ids.min(where=rows.valid), ids.max(where=rows.valid)
        start, stop, count = emmy.var(MOST, emmy.i32), emmy.var(0, emmy.i32), emmy.var(0)
        for span in emmy.tiles(other.shape[1], _IDS_AT_ONCE):
            others, places = other[batch, span], span.index.to(emmy.i32)
            may_match = (others >= least) & (others <= greatest) & span.valid
            start[...] = emmy.minimum(start, places.min(where=may_match))
            stop[...] = emmy.maximum(stop, (places + 1).max(where=may_match))
            count += may_match.sum()
        is_one_segment = (least == greatest) & (count == stop - start)
        for number, bound in enumerate((emmy.minimum(start, stop), stop, emmy.where(is_one_segment, stop, 0))):
            reach[batch, rows.start // ROWS, number] = bound


class Reach:
    """No id outside `start` to `stop` is one of the tile's. From `start` to `clear`, all match all its rows."""

    def __init__(self, reach: Array, batch: Tile, tile: Tile | int) -> None:
        self.start, self.stop, self.clear = (bounded(reach[batch, tile, n].to(emmy.i64), 0) for n in range(3))

    def has_edge_in(self, step: Span) -> Tile:
        return (step.start < self.start) | (step.start + step.size > self.clear)
