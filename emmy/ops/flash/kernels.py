"""The two kernels behind `attention`. Read `attend` first: the rest is its helpers, and the sum of its splits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import emmy
from emmy import Array, Span, Tile
from emmy.ops.flash.blocks import WORD

MOST = 1 << 29  # heads in a batch, or rows of one
LOG2_E = math.log2(math.e)
# A running maximum starts here and not at -inf, so that a row with no key yet never computes -inf - -inf.
LOWEST = -(2 - 2.0**-23) * 2.0**127


class Plan(NamedTuple):
    """All that is fixed when the kernels are compiled."""

    rows: int  # of a tile
    keys: int  # in a step
    key_width: int  # the head sizes, padded
    value_width: int
    group: int  # query heads for each key head
    packed: int  # of those, how many share a tile: 1, or all
    has_few_rows: bool  # so that one row of a mask's blocks serves them all
    one_query: bool
    causal: bool
    fused: bool  # scores need only a scale above 0 and up to 1, which joins the exponent's FMA
    score_mod: Callable[..., Tile] | None


def attend(
    q: Array, k: Array, v: Array, out: Array, lse: Array | None, sums: Array | None, mask: Array | None,
    order: Array | None, bits: Array | None, kv_lengths: Array | None, scale: Tile, softcap: Tile | None,
    window: Tile | None, section: Tile, *, plan: Plan,
) -> None:  # fmt: skip
    """Flash attention. With `sums`, the keys are split: out[s] and sums[s] take split s, for `combine` to finish.

    `order` and `bits` are the mask's summary by blocks.
    """
    emmy.static((q.shape[3], k.shape[3], v.shape[3], out.shape[-1]))
    key_dims, value_dims = emmy.span(0, plan.key_width), emmy.span(0, plan.value_width)
    splits = 1 if sums is None else _bounded(sums.shape[0])
    exponents = _Exponents(scale if plan.fused else None)
    for section_index, rank, head_index, split, member in _grid(q, k, section, splits, plan):
        batch, kv_head = divmod(_bounded(section_index * section + head_index, 0), _bounded(k.shape[1]))
        rows = _rows(q, batch, kv_head * plan.group + member, rank, plan)
        length = k.shape[2] if kv_lengths is None else emmy.clip(kv_lengths[batch], 0, k.shape[2])
        seen = _Seen(rows, q.shape[2], length, window, plan)
        listed = None if order is None else _Listed(order, bits, rows, plan)

        queries = q[*rows.at, key_dims]
        acc = emmy.zeros((plan.rows, plan.value_width))
        largest, total = emmy.full((plan.rows, 1), LOWEST, emmy.f32), emmy.zeros((plan.rows, 1))
        for step in listed.steps(seen, split, splits) if listed else seen.steps(split, splits):
            keys, is_mixed = listed.block(step, length) if listed else (step, None)
            scores = emmy.mma(queries, k[batch, kv_head, keys, key_dims].T)
            scores = emmy.var(_modified(scores, rows, keys, scale, softcap, plan))
            if listed and is_mixed is not None:
                with emmy.when(is_mixed):
                    scores[...] = _masked(scores, listed.among(keys) if mask is None else mask[*rows.at, keys])
            elif mask is not None:
                scores[...] = _masked(scores, mask[*rows.at, keys])
            with emmy.when(seen.has_edge_in(keys)):
                scores[...] = emmy.where(seen.among(keys), scores, -math.inf)
            new = emmy.maximum(largest, exponents.largest(scores))
            weights, decay = exponents.weights(scores, new), exponents.exp(largest - new)
            largest[...] = new
            total[...] = emmy.fma(total, decay, weights.sum(1, keepdims=True))
            acc *= decay
            acc += weights.to(v.dtype) @ v[batch, kv_head, keys, value_dims]

        if sums is None:
            _finish(out, lse, rows.at, value_dims, acc, exponents.natural(largest[:, 0]), total[:, 0])
        else:
            out[split, *rows.at, value_dims] = acc
            sums[split, *rows.at, 0], sums[split, *rows.at, 1] = largest[:, 0], total[:, 0]


def _grid(q: Array, k: Array, section: Tile, splits: Tile | int, plan: Plan) -> Any:
    """Long tiles come first, within sections of key heads that fit in L2. A group's members run side by side."""
    heads, section = k.shape[0] * k.shape[1], _bounded(section)
    emmy.check((heads <= MOST) & (q.shape[2] * plan.packed <= MOST), "there are more than 2**29 heads or queries")
    return emmy.grid((_bounded(heads) // section, _blocks(q, plan), section, splits, plan.group // plan.packed))


def _bounded(count: Tile, least: int = 1) -> Tile:
    """Changes no value, but proves to the compiler that 32 bits will do, which saves registers and long divisions."""
    return emmy.clip(count, least, MOST)


def _blocks(q: Array, plan: Plan) -> Tile:
    return emmy.cdiv(_bounded(q.shape[2] * plan.packed), plan.rows)


class _Rows(NamedTuple):
    """The rows of a tile: consecutive queries, each for one head or for all of a group's."""

    at: tuple[Any, ...]  # their index in [batch, heads, queries]
    head: Tile
    query: Tile  # a column
    first_query: Tile
    last_query: Tile
    first_head: Tile


def _rows(q: Array, batch: Tile, head: Tile, rank: Tile, plan: Plan) -> _Rows:
    """The rank-th block of rows from the end, where causal rows are longest."""
    rows = emmy.span(emmy.maximum(_blocks(q, plan) - 1 - rank, 0) * plan.rows, plan.rows)
    first, last = rows.start // plan.packed, emmy.minimum((rows.stop - 1) // plan.packed, q.shape[2] - 1)
    if plan.packed == 1:
        return _Rows((batch, head, rows), head, rows.index[:, None], first, last, head)
    heads, queries = head + rows.index % plan.packed, rows.index // plan.packed
    at: tuple[Any, ...] = batch, heads, queries
    if plan.one_query:  # the same rows as a span, which is copied faster than a gather
        at = batch, emmy.span(head + rows.start, plan.rows, stop=head + plan.packed), 0
    return _Rows(at, heads[:, None], queries[:, None], first, last, head)


class _Seen:
    """The keys that a tile's rows see, by the causal rule, the window and the sequence's length."""

    def __init__(self, rows: _Rows, queries: Tile, length: Tile, window: Tile | None, plan: Plan) -> None:
        self.length, self.step = length, plan.keys
        self.window = None if window is None else emmy.clip(window, 1, emmy.maximum(length, 1))
        # One past the last key that each row sees, and the least and greatest of those.
        self.end, self.first_end, self.last_end = (
            query + (length - queries + 1) if plan.causal else length
            for query in (rows.query, rows.first_query, rows.last_query)
        )
        self.start = 0 if self.window is None else emmy.maximum(self.first_end - self.window, 0)

    def steps(self, split: Tile, splits: Tile | int) -> Any:
        """Whole steps, cut short only by the length, since any other end would have to be patched after the copy."""
        start = self.start
        first, last = _share(emmy.cdiv(emmy.maximum(self.last_end - start, 0), self.step), split, splits)
        return emmy.tiles(start + first * self.step, emmy.minimum(start + last * self.step, self.length), self.step)

    def has_edge_in(self, keys: Span) -> Tile:
        too_late = keys.start + keys.size > self.first_end
        return too_late if self.window is None else too_late | (keys.start < self.last_end - self.window)

    def among(self, keys: Span) -> Tile:
        column, end = emmy.arange(keys.size)[None, :], self.end - keys.start
        return column < end if self.window is None else (column < end) & (column >= end - self.window)


class _Listed:
    """The blocks of keys that a mask leaves for a tile's rows."""

    def __init__(self, order: Array, bits: Array | None, rows: _Rows, plan: Plan) -> None:
        self.order, self.bits, self.rows, self.step = order, bits, rows, plan.keys
        self.at = rows.at[0], rows.first_head, 0 if plan.has_few_rows else rows.first_query // plan.rows

    def steps(self, seen: _Seen, split: Tile, splits: Tile | int) -> Any:
        """Places in the list, for the blocks in which the other rules leave something too."""
        ends = seen.start // self.step, emmy.cdiv(emmy.maximum(seen.last_end, seen.start), self.step)
        start, stop = (_bounded(self.order[*self.at, 1, step], 0) for step in ends)
        first, last = _share(emmy.maximum(stop - start, 0), split, splits)
        return emmy.range(start + first, start + last)

    def block(self, place: Tile, length: Tile) -> tuple[Span, Tile]:
        """Its keys, and whether the mask does anything to them."""
        entry = self.order[*self.at, 0, place]
        return emmy.span(emmy.clip(entry >> 1, 0, MOST // self.step) * self.step, self.step, length), entry & 1 == 1

    def among(self, keys: Span) -> Tile:
        assert self.bits is not None
        column, queries = emmy.arange(keys.size, dtype=emmy.i32), self.rows.at[2]
        queries = queries + self.rows.query[:, 0] * 0 if isinstance(queries, int) else queries
        word, *others = (
            self.bits[*self.at[:2], keys.start // self.step, n, queries][:, None]
            for n in range(emmy.cdiv(keys.size, WORD))
        )
        for n, other in enumerate(others, 1):
            word = emmy.where(column >= n * WORD, other, word)
        return word & (1 << (column & WORD - 1)) != 0


def _share(count: Tile, split: Tile, splits: Tile | int) -> tuple[Tile | int, Tile]:
    """One split's part of so many steps."""
    if not isinstance(splits, Tile):
        return 0, count
    first, last = (emmy.minimum(n * emmy.cdiv(count, splits), count) for n in (split, split + 1))
    return first, last


def _masked(scores: Tile, mask: Tile) -> Tile:
    return emmy.where(mask, scores, -math.inf) if mask.dtype is emmy.bool else scores + mask


def _modified(scores: Tile, rows: _Rows, keys: Span, scale: Tile, softcap: Tile | None, plan: Plan) -> Tile:
    """The scale, the cap and `score_mod`, in that order. The mask follows, so that nothing brings a masked key back."""
    if softcap is not None:
        slope = emmy.clip(scale / softcap, LOWEST, -LOWEST)  # an infinite one would make NaN of a score of 0
        scores = softcap * emmy.tanh(scores * slope)
    elif not plan.fused:
        scores = scores * scale
    if plan.score_mod is not None:
        result = emmy.elementwise(plan.score_mod, scores, rows.at[0], rows.head, rows.query, keys.index[None, :])
        if not isinstance(result, Tile) or result.shape != scores.shape or not result.dtype.is_float:
            raise emmy.EmmyError(f"`score_mod` must return floats in the shape of `scores`, not {result!r}.")
        scores = result.to(emmy.f32)
    return scores


class _Exponents:
    """Turns scores into powers of two, less their row's largest.

    Where scores need only a positive `scale`, one FMA does it all, and maxima count powers of two. Other scores come
    scaled, and their maxima stay natural, since a mask's lowest value × log2(e) would overflow.
    """

    def __init__(self, scale: Tile | None) -> None:
        self.scale = scale

    def largest(self, scores: Tile) -> Tile:
        raw = scores.max(1, keepdims=True)
        return raw if self.scale is None else raw * self._gain(raw * (self.scale * LOG2_E))

    def weights(self, scores: Tile, largest: Tile) -> Tile:
        return self.exp(scores - largest if self.scale is None else emmy.fma(scores, self._gain(largest), -largest))

    def exp(self, difference: Tile) -> Tile:
        return emmy.exp2(difference * LOG2_E if self.scale is None else difference)

    def natural(self, largest: Tile) -> Tile:
        return largest if self.scale is None else largest * (self.scale / self._gain(largest))

    def _gain(self, largest: Tile) -> Tile:
        """The FMA leaves the maximum's rounding error in the exponent, and past 2**27 that would overflow f16.

        A gain of 2 is exact. It is too steep, but there a score's last bit already changes its weight 256-fold.
        """
        assert self.scale is not None
        return emmy.where(abs(largest) < 2.0**27, self.scale * LOG2_E, 2.0)


def _finish(
    out: Array, lse: Array | None, at: tuple[Any, ...], dims: Span, acc: Tile, largest: Tile, total: Tile
) -> None:
    """Normalises. A row with no key is zero."""
    out[*at, dims] = (acc * emmy.where(total == 0, 0.0, 1 / total)[..., None]).to(out.dtype)
    if lse is not None:
        with emmy.when(dims.start == 0):
            lse[at] = largest + emmy.log(total)


@emmy.kernel
def combine(
    partials: Array, sums: Array, out: Array, lse: Array | None, fused_scale: Tile | None, *, SPLITS: int, DIMS: int
) -> None:
    """Weighs the splits of each row, of which there are at most SPLITS, and adds them in a fixed order."""
    splits, exponents = emmy.span(0, SPLITS), _Exponents(fused_scale)
    for *row, dims in emmy.grid(out.shape, tile=(None, None, None, DIMS)):
        accs = partials[splits, *row, dims]
        maxima, totals = emmy.load(sums, splits, *row, 0, fill=LOWEST), sums[splits, *row, 1]
        largest = maxima.max()
        weights = exponents.exp(maxima - largest)
        acc, total = (accs * weights[:, None]).sum(0), (totals * weights).sum()
        _finish(out, lse, tuple(row), dims, acc, exponents.natural(largest), total)
