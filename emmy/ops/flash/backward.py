"""The kernels behind `attention_backward`. Each works the scores out again, and alone writes its results.

That takes seven products where five would do with atomics, and gives the same bits in every run. `query_gradients` goes
first, since it leaves `stats[batch, head, :, query]` for the others.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import emmy
from emmy import Array, Span, Tile
from emmy.ops.flash.cache import Cache
from emmy.ops.flash.kernels import query_grid
from emmy.ops.flash.plan import MOST, Given, Plan, bounded, unflatten
from emmy.ops.flash.scores import LOG2_E, amplified, by_score_mod, capped, dropped, modified, row_products
from emmy.ops.flash.visits import KeyWalk, QueryWalk, Rows, Seen, mask_at, masked, ranked_rows, rows_at

_ROWS_AT_ONCE = 1024


class Stats(NamedTuple):
    """Columns, with an entry for each query."""

    offset: Tile  # the negated log-sum-exp; in powers of two if the plan is fused
    delta: Tile  # the sum of out * grad
    correction: Tile | float  # what the offset lacks, in powers of two. Beside a mask of -1e9, f32 loses log(keys).

    def weights(self, scores: Tile, given: Given, plan: Plan) -> Tile:
        if plan.fused:
            return emmy.exp2(emmy.fma(scores, given.scale * LOG2_E, self.offset))
        return emmy.exp2(emmy.fma(scores + self.offset, LOG2_E, self.correction))


def query_gradients(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    stats: Array,
    dq: Array,
    *options: Any,
    plan: Plan,
) -> None:
    emmy.static([x.shape[3] for x in (grad, q, k, v, out, dq)])
    given, key_dims, value_dims = unflatten(options), emmy.span(0, plan.key_width), emmy.span(0, plan.value_width)
    for section_index, rank, head_index, _, member in query_grid(q, k, 1, given, plan):
        batch, kv_head = divmod(bounded(section_index * given.section + head_index, 0), bounded(k.shape[1]))
        rows = ranked_rows(q, batch, kv_head * plan.group + member, rank, plan)
        cache = Cache(k, v, batch, kv_head, q.dtype, given, plan)
        walk = KeyWalk(rows, q.shape[2], cache.length, given, plan)

        own = _first_stats(grad, out, lse, rows, plan)
        queries, grads = q[*rows.at, key_dims], grad[*rows.at, value_dims]
        acc, total = emmy.zeros((plan.rows, plan.key_width)), emmy.zeros((plan.rows, 1))
        for step in walk.steps():
            keys, is_mixed = walk.block(step)
            key_tile = cache.keys(keys)
            products, d_weights = row_products(queries, key_tile), row_products(grads, cache.values(keys))
            scores, slope = _with_slope(products, rows, keys, cache, given, plan)
            scores = walk.hide(scores, keys, is_mixed)
            weights = _if_shown(own.weights(scores, given, plan), scores, plan)
            d_scores = weights * (_through_dropout(d_weights, q, rows, keys, cache, given) - own.delta)
            d_products = _if_shown(_chained(d_scores, slope, weights, plan), scores, plan)
            acc += emmy.mma(d_products.to(q.dtype), _finite(key_tile, plan))
            if not plan.fused:
                total += weights.sum(1, keepdims=True)

        factor = given.scale if cache.k_scale is None else given.scale * cache.k_scale
        if not plan.fused:
            if given.sinks is not None:
                total += own.weights(given.sinks[rows.head].to(emmy.f32), given, plan)
            total[...] = emmy.where(total == 0, 1.0, total)
            own, factor = own._replace(correction=-emmy.log2(total)), factor / total
        dq[*rows.at, key_dims] = (acc * factor).to(dq.dtype)
        for number, column in enumerate(own):
            if isinstance(column, Tile):
                stats[*rows.at[:2], number, rows.at[2]] = column[:, 0]


def key_gradients(
    grad: Array, q: Array, k: Array, v: Array, stats: Array, dk: Array | None, dv: Array | None,
    *options: Any, plan: Plan, PARTS: int,
) -> None:  # fmt: skip
    """dk[p] and dv[p] take the p-th part of each group's query heads.

    The products have a row for each key, so that their results stay in registers as the next ones' operands.
    """
    results = [x for x in (dk, dv) if x is not None]
    emmy.static([x.shape[-1] for x in (grad, q, k, v, *results)])
    given, key_dims, value_dims = unflatten(options), emmy.span(0, plan.key_width), emmy.span(0, plan.value_width)
    heads, room, members = q.shape[0] * k.shape[1], results[0].shape[3], plan.group // PARTS
    emmy.check(room <= MOST, "there are more than 2**29 keys")
    section, blocks = bounded(given.section), emmy.cdiv(bounded(room), plan.keys)
    for section_index, block, head_index, part in emmy.grid((bounded(heads) // section, blocks, section, PARTS)):
        batch, kv_head = divmod(bounded(section_index * section + head_index, 0), bounded(k.shape[1]))
        cache = Cache(k, v, batch, kv_head, q.dtype, given, plan)
        keys = emmy.span(block * plan.keys, plan.keys, None if given.kv_lengths is None else cache.length)

        key_tile, values = cache.keys(keys), cache.values(keys)
        d_keys, d_values = emmy.zeros((plan.keys, plan.key_width)), emmy.zeros((plan.keys, plan.value_width))
        for member in emmy.range(members) if members > 1 else [0]:
            head = kv_head * plan.group + part * members + member
            walk = QueryWalk(keys, batch, head, bounded(q.shape[2], 0), cache.length, given, plan)
            for step in walk.steps():
                span, is_mixed = walk.block(step)
                rows = rows_at(q, batch, head, span, plan)
                queries, grads, own = q[*rows.at, key_dims], grad[*rows.at, value_dims], _stats(stats, rows, plan)
                scores, slope = _with_slope(row_products(key_tile, queries).T, rows, keys, cache, given, plan)
                scores = walk.hide(scores, rows, is_mixed)
                weights = _if_shown(own.weights(scores, given, plan), scores, plan)
                if dk is not None and given.dropout is None and given.v_scale is None:
                    shifted = emmy.var(emmy.broadcast_to(-own.delta, weights.shape).T)  # to subtract later would spill
                    shifted += row_products(values, grads)
                    surplus = shifted.T
                elif dk is not None:
                    surplus = _through_dropout(row_products(values, grads).T, q, rows, keys, cache, given) - own.delta
                if dv is not None:
                    d_values += emmy.mma(dropped(weights, q, rows, keys, given).to(q.dtype).T, grads)
                if dk is not None:
                    d_products = _if_shown(_chained(weights * surplus, slope, weights, plan), scores, plan)
                    d_keys += emmy.mma(d_products.to(q.dtype).T, _finite(queries, plan))

        at = part, batch, kv_head, emmy.span(keys.start, plan.keys)
        if dk is not None:
            dk[*at, key_dims] = (d_keys * given.scale).to(dk.dtype)
        if dv is not None:
            dv[*at, value_dims] = amplified(d_values, given).to(dv.dtype)


def mask_gradients(
    grad: Array, q: Array, k: Array, v: Array, stats: Array, d_mask: Array, *options: Any, plan: Plan,
    SUMMED: tuple[bool, ...],
) -> None:  # fmt: skip
    """A tile of `d_mask` adds up the blocks of scores that it is broadcast to, along the SUMMED axes."""
    emmy.static([x.shape[3] for x in (grad, q, k, v)])
    given, key_dims, value_dims = unflatten(options), emmy.span(0, plan.key_width), emmy.span(0, plan.value_width)
    counts = *q.shape[:2], emmy.cdiv(q.shape[2], plan.rows), emmy.cdiv(given.mask.shape[3], plan.keys)
    repeats = [bounded(count) if is_summed else 1 for count, is_summed in zip(counts, SUMMED, strict=True)]
    for tile in emmy.grid(d_mask.shape, tile=(None, None, plan.rows, plan.keys)):
        acc = emmy.zeros((plan.rows, plan.keys))
        for number in emmy.range(math.prod(repeats)):
            batch, head, row_block, key_block = (number // math.prod(repeats[n + 1 :]) % repeats[n] for n in range(4))
            batch, head = tile[0] + batch, tile[1] + head
            rows = rows_at(q, batch, head, emmy.span(tile[2].start + row_block * plan.rows, plan.rows), plan)
            cache = Cache(k, v, batch, head // plan.group, q.dtype, given, plan)
            keys = emmy.span(tile[3].start + key_block * plan.keys, plan.keys, cache.length)
            own = _stats(stats, rows, plan)
            scores = modified(row_products(q[*rows.at, key_dims], cache.keys(keys)), rows, keys, cache, given, plan)
            scores = masked(scores, mask_at(rows, keys, given, plan), plan)
            weights = own.weights(scores, given, plan)
            d_weights = row_products(grad[*rows.at, value_dims], cache.values(keys))
            d_scores = weights * (_through_dropout(d_weights, q, rows, keys, cache, given) - own.delta)
            is_seen = Seen(rows, q.shape[2], cache.length, given, plan).among(keys) & (rows.query < q.shape[2])
            acc += emmy.where(is_seen, _if_shown(d_scores, scores, plan), 0)
        axes = tuple(axis for axis in (0, 1) if SUMMED[2 + axis])
        d_mask[tile] = (acc.sum(axes, keepdims=True) if axes else acc).to(d_mask.dtype)


@emmy.kernel
def sink_gradients(stats: Array, sinks: Array, d_sinks: Array, queries: Tile, *, FUSED: bool) -> None:
    """A sink is a score whose value is zero."""
    for head in emmy.grid(sinks.shape[0]):
        sink, acc = sinks[head].to(emmy.f32), emmy.zeros(_ROWS_AT_ONCE)
        for batch in emmy.range(stats.shape[0]):
            for rows in emmy.tiles(queries, _ROWS_AT_ONCE):
                offset, delta, correction = (stats[batch, head, number, rows] for number in range(3))
                exponent = sink * LOG2_E + offset if FUSED else (sink + offset) * LOG2_E + correction
                acc -= emmy.where(rows.valid, emmy.exp2(exponent) * delta, 0)
        d_sinks[head] = acc.sum().to(d_sinks.dtype)


@emmy.kernel
def add_parts(parts: Array, out: Array, *, ROWS: int) -> None:
    for *at, rows in emmy.grid(out.shape[:3], tile=(None, None, ROWS)):
        acc = emmy.zeros((ROWS, emmy.static(parts.shape[4])))
        for part in emmy.range(parts.shape[0]):
            acc += parts[part, *at, rows, :]
        out[*at, rows, :] = acc.to(out.dtype)


@emmy.kernel
def add_pages(sequences: Array, table: Array, out: Array, *, ROWS: int) -> None:
    """Sequences may share a page, so each page looks for its entries in the table, and adds their rows in order."""
    size, width = emmy.static(out.shape[2]), bounded(table.shape[1])
    for page, head, slots in emmy.grid(out.shape[:3], tile=(None, None, ROWS)):
        acc = emmy.zeros((ROWS, emmy.static(sequences.shape[3])))
        for entries in emmy.tiles(table.size, _ROWS_AT_ONCE):
            is_left = emmy.var((table[divmod(entries.index, width)] == page) & entries.valid)
            for _ in emmy.range(is_left.sum()):
                first = is_left.argmax()
                is_left &= emmy.arange(_ROWS_AT_ONCE) != first
                batch, entry = divmod(entries.start + first, width)
                acc += sequences[batch, head, emmy.span(entry * size + slots.start, ROWS), :]
        out[page, head, slots, :] = acc.to(out.dtype)


def _first_stats(grad: Array, out: Array, lse: Array, rows: Rows, plan: Plan) -> Stats:
    """A row with no key gets an offset of -inf, and so weights of zero."""
    offset, delta = -lse[rows.at][:, None], emmy.zeros((plan.rows, 1))
    for start in range(0, plan.value_width, 64):  # in strips, which need few registers
        dims = emmy.span(start, 64)
        delta += (out[*rows.at, dims].to(emmy.f32) * grad[*rows.at, dims]).sum(1, keepdims=True)
    offset = emmy.where(offset == math.inf, -math.inf, offset * LOG2_E if plan.fused else offset)
    return Stats(offset, delta.copy(), 0.0)


def _stats(stats: Array, rows: Rows, plan: Plan) -> Stats:
    queries = emmy.span(rows.at[2].start, plan.rows)  # the array's own end is cheaper to test than the loop's
    offset, delta, correction = (stats[*rows.at[:2], number, queries][:, None] for number in range(3))
    return Stats(offset, delta, 0.0 if plan.fused else correction)


def _with_slope(products: Tile, rows: Rows, keys: Span, cache: Cache, given: Given, plan: Plan) -> tuple[Tile, Any]:
    """The modified scores, and their derivative by the scaled ones. None stands for 1."""
    scores, slope = capped(products, cache, given, plan), None
    if given.softcap is not None:
        tanh = scores * (1 / given.softcap)
        slope = emmy.fma(tanh, -tanh, 1.0)
    if plan.score_mod is not None:
        scores, own = emmy.derivative(by_score_mod, scores, rows, keys, given, plan)
        slope = own if slope is None else own * slope
    return scores, slope


def _chained(d_scores: Tile, slope: Tile | None, weights: Tile, plan: Plan) -> Tile:
    """Where a score is hidden, `score_mod` may have any slope, even NaN."""
    if slope is None:
        return d_scores
    return d_scores * slope if plan.score_mod is None else emmy.where(weights == 0, 0, d_scores * slope)


def _if_shown(tile: Tile, scores: Tile, plan: Plan) -> Tile:
    """A hidden score's weight of zero would not stop a NaN."""
    return emmy.where(scores == -math.inf, 0, tile) if plan.hides_nans else tile


def _finite(operand: Tile, plan: Plan) -> Tile:
    """Where a query or key that is not finite is shown, its score carries the NaN into the product."""
    return emmy.where(emmy.isfinite(operand), operand, 0) if plan.hides_nans else operand


def _through_dropout(d_weights: Tile, q: Array, rows: Rows, keys: Span, cache: Cache, given: Given) -> Tile:
    return dropped(amplified(d_weights, given, cache.v_scale), q, rows, keys, given)
