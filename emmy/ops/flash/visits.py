"""Which blocks of scores a tile visits, and which scores in them are hidden."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import emmy
from emmy import Array, Span, Tile
from emmy.ops.flash.blocks import WORD
from emmy.ops.flash.plan import MOST, Given, Plan, bounded
from emmy.ops.flash.segments import Reach


class Rows(NamedTuple):
    """The rows of a block: consecutive queries, each for one head or for all of a group's."""

    at: tuple[Any, ...]  # their index in [batch, heads, queries]
    head: Tile
    query: Tile  # a column
    first_query: Tile
    last_query: Tile
    first_head: Tile
    first: Tile  # its place among the rows that these heads have


def row_blocks(q: Array, plan: Plan) -> Tile:
    return emmy.cdiv(bounded(q.shape[2] * plan.packed), plan.rows)


def ranked_rows(q: Array, batch: Tile, head: Tile, rank: Tile, plan: Plan) -> Rows:
    """The rank-th block of rows from the end, where causal rows are longest."""
    rows = emmy.span(emmy.maximum(row_blocks(q, plan) - 1 - rank, 0) * plan.rows, plan.rows)
    return rows_at(q, batch, head, rows, plan)


def rows_at(q: Array, batch: Tile, head: Tile, rows: Span, plan: Plan) -> Rows:
    first, last = rows.start // plan.packed, emmy.minimum((rows.stop - 1) // plan.packed, q.shape[2] - 1)
    if plan.packed == 1:
        return Rows((batch, head, rows), head, rows.index[:, None], first, last, head, rows.start)
    heads, queries = head + rows.index % plan.packed, rows.index // plan.packed
    at: tuple[Any, ...] = batch, heads, queries
    if plan.one_query:  # the same rows as a span, which is copied faster than a gather
        at = batch, emmy.span(head + rows.start, plan.rows, stop=head + plan.packed), 0
    return Rows(at, heads[:, None], queries[:, None], first, last, head, rows.start)


class Seen:
    """The keys that some rows see, by the causal rule, the window, the segments and the sequence's length."""

    def __init__(self, rows: Rows, queries: Tile, length: Tile, given: Given, plan: Plan) -> None:
        self.rows, self.length, self.given = rows, length, given
        self.window = None if given.window is None else emmy.clip(given.window, 1, emmy.maximum(length, 1))
        # One past the last key that each row sees, and the least and greatest of those.
        self.end, self.first_end, self.last_end = (
            query + (length - queries + 1) if plan.causal else length
            for query in (rows.query, rows.first_query, rows.last_query)
        )
        self.start = 0 if self.window is None else emmy.maximum(self.first_end - self.window, 0)

    def has_edge_in(self, keys: Span) -> Tile:
        """Leaving the segments aside, whose edges a `Reach` knows."""
        too_late = keys.start + keys.size > self.first_end
        return too_late if self.window is None else too_late | (keys.start < self.last_end - self.window)

    def among(self, keys: Span) -> Tile:
        column, end = emmy.arange(keys.size)[None, :], self.end - keys.start
        seen = column < end if self.window is None else (column < end) & (column >= end - self.window)
        return in_segment(seen, self.rows, keys, self.given)


class _Walk:
    """A tile's steps along the other axis of the scores, from `start` to `stop`, less what the summaries hide."""

    def __init__(
        self, start: Any, stop: Tile, length: Tile, step: int, at: tuple[Any, ...], given: Given, origin: Any
    ) -> None:
        """`at` is the tile's batch, head and number. With an `origin`, it starts a whole number of steps from there."""
        self.length, self.step, self.at, self.given = length, step, at, given
        self.reach = None if given.reach is None else Reach(given.reach, at[0], at[2])
        if self.reach is not None:
            start, stop = emmy.maximum(start, self.reach.start), emmy.minimum(stop, self.reach.stop)
        if isinstance(origin, Tile):
            start = origin + emmy.maximum(start - origin, 0) // step * step
        elif origin is not None:
            start = start // step * step
        self.start, self.stop = start, stop

    def steps(self, split: Tile | int = 0, splits: Tile | int = 1) -> Any:
        """Spans, or under a mask's summary places in its list. `block` takes either."""
        start, stop, step = self.start, self.stop, self.step
        if self.given.order is None:
            # Whole steps, cut short only by the length, since any other end would have to be patched after the copy.
            first, last = _share(emmy.cdiv(emmy.maximum(stop - start, 0), step), split, splits)
            return emmy.tiles(start + first * step, emmy.minimum(start + last * step, self.length), step)
        ends = start // step, emmy.cdiv(emmy.maximum(stop, start), step)
        start, stop = (bounded(self.given.order[*self.at, 1, end], 0) for end in ends)
        first, last = _share(emmy.maximum(stop - start, 0), split, splits)
        return emmy.range(start + first, start + last)

    def block(self, place: Any) -> tuple[Span, Tile | None]:
        """Its span, and whether the mask does anything there. With no summary, that is not known."""
        if self.given.order is None:
            return place, None
        entry = self.given.order[*self.at, 0, place]
        start = emmy.clip(entry >> 1, 0, MOST // self.step) * self.step
        return emmy.span(start, self.step, self.length), entry & 1 == 1

    def _bits(self, step: Span, own: Span | Tile) -> Tile:
        """The boolean mask, with a row for each of the tile's own positions."""
        column = emmy.arange(step.size, dtype=emmy.i32)
        word, *others = (
            self.given.bits[*self.at[:2], step.start // self.step, n, own][:, None]
            for n in range(emmy.cdiv(step.size, WORD))
        )
        for n, other in enumerate(others, 1):
            word = emmy.where(column >= n * WORD, other, word)
        return word & (1 << (column & WORD - 1)) != 0

    def _has_edge_in(self, step: Span, by_position: Tile) -> Tile:
        return by_position if self.reach is None else by_position | self.reach.has_edge_in(step)


class KeyWalk(_Walk):
    """A tile of queries goes along the keys."""

    def __init__(self, rows: Rows, queries: Tile, length: Tile, given: Given, plan: Plan) -> None:
        self.rows, self.plan, self.seen = rows, plan, Seen(rows, queries, length, given, plan)
        at = rows.at[0], rows.first_head, 0 if plan.has_few_rows else rows.first_query // plan.rows
        origin: Tile | int | None = 0 if given.page_table is not None or plan.has_fixed_steps else None
        if plan.has_fixed_steps and given.page_table is None:  # the first key that any query sees
            origin = 0 if given.origins is None else bounded(given.origins[at[0]].to(emmy.i64), 0)
            if self.seen.window is not None:
                origin = emmy.maximum(origin, length - queries + 1 - self.seen.window)
        super().__init__(self.seen.start, self.seen.last_end, length, plan.keys, at, given, origin)

    def hide(self, scores: Tile, keys: Span, is_mixed: Tile | None) -> Tile:
        """Only blocks on an edge pay for it."""
        scores = emmy.var(scores)
        if is_mixed is not None:
            with emmy.when(is_mixed):
                scores[...] = masked(scores, self._mask(keys), self.plan)
        elif self.given.mask is not None:
            scores[...] = masked(scores, self._mask(keys), self.plan)
        with emmy.when(self._has_edge_in(keys, self.seen.has_edge_in(keys))):
            scores[...] = emmy.where(self.seen.among(keys), scores, -math.inf)
        return scores

    def _mask(self, keys: Span) -> Tile:
        if self.given.mask is not None:
            return mask_at(self.rows, keys, self.given, self.plan)
        queries = self.rows.at[2]
        return self._bits(keys, queries + self.rows.query[:, 0] * 0 if isinstance(queries, int) else queries)


class QueryWalk(_Walk):
    """A tile of keys goes along one head's queries. Its summaries are those of the transposed scores."""

    def __init__(self, keys: Span, batch: Tile, head: Tile, queries: Tile, length: Tile, given: Given, plan: Plan):
        self.keys, self.plan, self.count = keys, plan, emmy.clip(length - keys.start, 0, keys.size)
        # The queries that see the tile's n-th key start at level + n.
        self.level = emmy.clip(keys.start + queries - length, -MOST, MOST)
        self.window = None if given.window is None else bounded(given.window)
        start = emmy.clip(self.level, 0, queries) if plan.causal else 0
        stop = queries if self.window is None else emmy.clip(self.level + keys.size - 1 + self.window, 0, queries)
        at = batch, head, keys.start // plan.keys
        super().__init__(start, emmy.where(self.count > 0, stop, 0), queries, plan.rows, at, given, origin=0)

    def hide(self, scores: Tile, rows: Rows, is_mixed: Tile | None) -> Tile:
        scores, queries = emmy.var(scores), rows.at[2]
        if is_mixed is not None:
            with emmy.when(is_mixed):
                scores[...] = masked(scores, self._mask(rows), self.plan)
        elif self.given.mask is not None:
            scores[...] = masked(scores, self._mask(rows), self.plan)
        with emmy.when(self._has_edge_in(queries, self._has_edge_by_position(queries))):
            scores[...] = emmy.where(in_segment(self._among(queries), rows, self.keys, self.given), scores, -math.inf)
        return scores

    def _has_edge_by_position(self, queries: Span) -> Tile:
        end = queries.start + queries.size
        has_edge = (self.count < self.keys.size) | (end > self.length)
        if self.plan.causal:
            has_edge |= queries.start < self.level + self.keys.size - 1
        return has_edge if self.window is None else has_edge | (end > self.level + self.window)

    def _among(self, queries: Span) -> Tile:
        """Each key's bounds meet constant positions, which takes the fewest registers."""
        place, key = emmy.arange(queries.size)[:, None], emmy.arange(self.keys.size)[None, :]
        first, end = key + (self.level - queries.start), emmy.where(key < self.count, self.length - queries.start, 0)
        seen = place < (end if self.window is None else emmy.minimum(end, first + self.window))
        return seen & (place >= first) if self.plan.causal else seen

    def _mask(self, rows: Rows) -> Tile:
        if self.given.mask is not None:
            return mask_at(rows, self.keys, self.given, self.plan)
        return self._bits(rows.at[2], self.keys).T


def in_segment(seen: Tile, rows: Rows, keys: Span, given: Given) -> Tile:
    if given.q_ids is None:
        return seen
    batch, _, queries = rows.at
    own = given.q_ids[batch, queries]
    return seen & ((own[:, None] if own.ndim else own) == given.k_ids[batch, keys][None, :])


def mask_at(rows: Rows, keys: Span, given: Given, plan: Plan) -> Tile:
    return given.mask[*rows.at[:2], 0, keys][None, :] if plan.masks_keys_only else given.mask[*rows.at, keys]


def masked(scores: Tile, mask: Tile, plan: Plan) -> Tile:
    if mask.dtype is emmy.bool:
        return emmy.where(mask, scores, -math.inf)
    return emmy.where(mask == -math.inf, -math.inf, scores + mask) if plan.hides_nans else scores + mask


def _share(count: Tile, split: Tile | int, splits: Tile | int) -> tuple[Tile | int, Tile]:
    """One split's part of so many steps."""
    if not isinstance(splits, Tile):
        return 0, count
    first, last = (emmy.minimum(n * emmy.cdiv(count, splits), count) for n in (split, split + 1))
    return first, last
