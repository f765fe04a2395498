"""Redoes the rows that a hidden NaN or Inf has reached through its weight of zero."""

from __future__ import annotations

import math
from typing import Any

import emmy
from emmy import Array, Tile
from emmy.ops.flash.cache import Cache
from emmy.ops.flash.plan import Given, Plan, bounded, unflatten
from emmy.ops.flash.scores import amplified, dropped, modified
from emmy.ops.flash.softmax import Softmax, finish
from emmy.ops.flash.visits import KeyWalk, Rows, mask_at, masked, row_blocks, rows_at

_STEP = 8  # keys
_CHECKED = 16  # tiles that a block looks at together, so that a call with no NaN takes about one wave
_FEWEST_BLOCKS = 128  # which share the work where there are some


@emmy.kernel(warps=8)
def mend(q: Array, k: Array, v: Array, out: Array, lse: Array | None, *options: Any, plan: Plan) -> None:
    """Its tiles are `attend`'s. All the rows of one have met the same keys and values, so the first speaks for them."""
    emmy.static((q.shape[3], k.shape[3], v.shape[3], out.shape[3]))
    given, groups, blocks = unflatten(options), bounded(q.shape[1] // plan.packed), bounded(row_blocks(q, plan))
    count = q.shape[0] * groups * blocks
    stride = emmy.maximum(emmy.cdiv(count, _CHECKED), emmy.minimum(count, _FEWEST_BLOCKS))

    def place(tile: Tile) -> tuple[Tile, Tile, Tile]:
        rest, block = divmod(tile, blocks)
        batch, group = divmod(rest, groups)
        return batch, group * plan.packed, block * plan.rows

    def is_spoilt(tiles: Tile) -> Tile:
        batch, head, first = place(tiles)
        return ~emmy.isfinite(out[batch, head + first % plan.packed, first // plan.packed, :]).all()

    for start in emmy.grid(stride):
        with emmy.when(is_spoilt(start + stride * emmy.arange(_CHECKED))):
            for number in emmy.range(_CHECKED):
                with emmy.when(is_spoilt(start + stride * number)):
                    batch, head, first = place(start + stride * number)
                    rows = rows_at(q, batch, head, emmy.span(first, plan.rows), plan)
                    cache = Cache(k, v, batch, head // plan.group, q.dtype, given, plan)
                    redo(q, cache, out, lse, rows, given, plan)


def redo(q: Array, cache: Cache, out: Array, lse: Array | None, rows: Rows, given: Given, plan: Plan) -> None:
    """One row at a time, for a whole tile."""
    single = plan._replace(rows=1, keys=_STEP, packed=1, hides_nans=True)
    for place in emmy.range(rows.first, emmy.minimum(rows.first + plan.rows, q.shape[2] * plan.packed)):
        query, member = divmod(place, plan.packed)
        row = rows_at(q, rows.at[0], rows.first_head + member, emmy.span(query, 1), single)
        _redo_row(q, cache, out, lse, row, given, single)


def _redo_row(q: Array, cache: Cache, out: Array, lse: Array | None, row: Rows, given: Given, plan: Plan) -> None:
    """Without tensor cores, so that it can leave each hidden value out."""
    walk, softmax = KeyWalk(row, q.shape[2], cache.length, given, plan), Softmax(given, plan)
    query = q[*row.at, emmy.span(0, plan.key_width)].to(emmy.f32)
    start = emmy.var(walk.start)
    for _ in emmy.while_(lambda: start < walk.stop):  # a counted loop's loads would run ahead, and take every register
        keys = emmy.span(start.copy(), plan.keys, cache.length)
        start[...] = keys.start + keys.size
        scores = modified((query * cache.keys(keys)).sum(1)[None, :], row, keys, cache, given, plan)
        if given.mask is not None:
            scores = masked(scores, mask_at(row, keys, given, plan), plan)
        scores = emmy.where(walk.seen.among(keys), scores, -math.inf)
        weights = dropped(softmax.weigh(scores), q, row, keys, given)
        softmax.acc += emmy.where(-math.inf == scores.T, 0, weights.T * cache.values(keys)).sum(0)
    acc, dims = amplified(softmax.acc, given, cache.v_scale), emmy.span(0, plan.value_width)
    finish(out, lse, given.sinks, row.at, dims, acc, softmax.natural_largest(), softmax.total[:, 0])
