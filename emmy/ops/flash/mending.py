"""Redoes the rows that a hidden NaN or Inf has reached through its weight of zero."""

from __future__ import annotations

import math
from typing import Any

import emmy
from emmy import Array
from emmy.ops.flash.cache import Cache
from emmy.ops.flash.plan import Given, Plan, unflatten
from emmy.ops.flash.scores import amplified, dropped, modified
from emmy.ops.flash.softmax import Softmax, finish
from emmy.ops.flash.visits import KeyWalk, Rows, mask_at, masked, row_blocks, rows_at


@emmy.kernel
def mend(q: Array, k: Array, v: Array, out: Array, lse: Array | None, *options: Any, plan: Plan) -> None:
    """Its tiles are `attend`'s. All the rows of one have met the same keys and values, so the first speaks for them."""
    emmy.static((q.shape[3], k.shape[3], v.shape[3], out.shape[3]))
    given = unflatten(options)
    for batch, heads, block in emmy.grid((q.shape[0], q.shape[1] // plan.packed, row_blocks(q, plan))):
        first, head = block * plan.rows, heads * plan.packed
        with emmy.when(~emmy.isfinite(out[batch, head + first % plan.packed, first // plan.packed, :]).all()):
            rows = rows_at(q, batch, head, emmy.span(first, plan.rows), plan)
            redo(q, Cache(k, v, batch, head // plan.group, q.dtype, given, plan), out, lse, rows, given, plan)


def redo(q: Array, cache: Cache, out: Array, lse: Array | None, rows: Rows, given: Given, plan: Plan) -> None:
    """One row at a time, for a whole tile."""
    single = plan._replace(rows=1, keys=16 if plan.key_width <= 256 else 8, packed=1, hides_nans=True)
    for place in emmy.range(rows.first, emmy.minimum(rows.first + plan.rows, q.shape[2] * plan.packed)):
        query, member = divmod(place, plan.packed)
        row = rows_at(q, rows.at[0], rows.first_head + member, emmy.span(query, 1), single)
        _redo_row(q, cache, out, lse, row, given, single)


def _redo_row(q: Array, cache: Cache, out: Array, lse: Array | None, row: Rows, given: Given, plan: Plan) -> None:
    """Without tensor cores, so that it can leave each hidden value out."""
    walk, softmax = KeyWalk(row, q.shape[2], cache.length, given, plan), Softmax(given, plan)
    query = q[*row.at, emmy.span(0, plan.key_width)].to(emmy.f32)
    for keys in walk.steps():
        scores = modified((query * cache.keys(keys)).sum(1)[None, :], row, keys, cache, given, plan)
        if given.mask is not None:
            scores = masked(scores, mask_at(row, keys, given, plan), plan)
        scores = emmy.where(walk.seen.among(keys), scores, -math.inf)
        weights = dropped(softmax.weigh(scores), q, row, keys, given)
        softmax.acc += emmy.where(-math.inf == scores.T, 0, weights.T * cache.values(keys)).sum(0)
    acc, dims = amplified(softmax.acc, given, cache.v_scale), emmy.span(0, plan.value_width)
    finish(out, lse, given.sinks, row.at, dims, acc, softmax.natural_largest(), softmax.total[:, 0])
