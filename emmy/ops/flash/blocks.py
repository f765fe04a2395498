"""Summarises a mask by blocks, so that attention skips those that it hides, and reads only the mixed ones."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import emmy
from emmy import Array

HIDDEN, SHOWN, MIXED, FAINT = range(4)
WORD = 32  # bits
# A model hides a key by adding its dtype's lowest number. Beside a key that gets little or nothing, its weight is zero.
FAINT_BELOW, _CLEAR_ABOVE = -60_000.0, -1_000.0
_STEPS_AT_ONCE = 64


class Blocks(NamedTuple):
    """Both arrays start with the axes [batch, heads], of length 1 where the mask repeats.

    `order[..., tile, 0, n]` is twice the step of the n-th block that a tile of queries must visit, plus 1 if that block
    is mixed. `order[..., tile, 1, step]` counts those before a step. `bits[..., step, word, query]` is a boolean mask.
    """

    order: Any
    bits: Any


def summarise(mask: emmy.View, rows: int, keys: int, is_alone: bool) -> Blocks:
    """For blocks of this many rows and keys. `is_alone` says that nothing else changes or hides a score."""
    mask = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.strides[:3])]
    batch, heads, queries, length = mask.shape
    tiles, steps = emmy.cdiv(queries, rows), emmy.cdiv(length, keys)
    is_boolean = mask.dtype is emmy.bool
    kinds = emmy.empty((batch, heads, tiles, _padded(steps)), emmy.i32, like=mask)
    order = emmy.empty((batch, heads, tiles, 2, _padded(steps + 1)), emmy.i32, like=mask)
    # It has words to spare, so that its shape tells the size of a step.
    bits = emmy.empty((batch, heads, steps, keys // 16, _padded(queries)), emmy.i32, like=mask)
    height = 1 if queries == 1 else rows
    classify(mask, kinds, bits, ROWS=height, KEYS=keys)
    list_blocks(kinds, bits if is_alone and not is_boolean else None, order, queries, steps, ROWS=height)
    return Blocks(order, bits)


def _padded(length: int) -> int:
    """To whole vectors, so that every length has one signature."""
    return emmy.cdiv(length, 4) * 4


@emmy.kernel
def classify(mask: Array, kinds: Array, bits: Array, *, ROWS: int, KEYS: int) -> None:
    """Of an additive mask, `bits` gets whether each query has a clear key in the block."""
    for batch, head, rows, keys in emmy.grid(mask.shape, tile=(None, None, ROWS, KEYS)):
        step, values = keys.start // KEYS, mask[batch, head, rows, keys]
        inside = rows.valid[:, None] & keys.valid
        if mask.dtype is emmy.bool:
            for word, start in enumerate(range(0, KEYS, WORD)):
                part = mask[batch, head, rows, emmy.span(keys.start + start, min(WORD, KEYS - start))]
                places = emmy.arange(part.shape[1], dtype=emmy.i32)
                bits[batch, head, step, word, rows] = (part.to(emmy.i32) << places).sum(1)
            kind = emmy.where(values.any(), emmy.where(values.all(where=inside), SHOWN, MIXED), HIDDEN)
        else:
            values = values.to(emmy.f32)
            bits[batch, head, step, 0, rows] = (values > _CLEAR_ABOVE).any(1, where=inside)
            largest, is_shown = values.max(where=inside), (values == 0).all(where=inside)
            kind = emmy.where(largest < FAINT_BELOW, FAINT, emmy.where(is_shown, SHOWN, MIXED))
            kind = emmy.where(largest == -math.inf, HIDDEN, kind)
        kinds[batch, head, rows.start // ROWS, step] = kind


@emmy.kernel
def list_blocks(
    kinds: Array, clear: Array | None, order: Array, queries: emmy.Tile, count: emmy.Tile, *, ROWS: int
) -> None:
    """A faint block is skipped only if each query of the tile has a clear key somewhere."""
    for batch, head, tile in emmy.grid(kinds.shape[:3]):
        rows = emmy.span(tile * ROWS, ROWS, stop=queries)
        has_clear_key = emmy.zeros(ROWS, emmy.i32)
        if clear is not None:
            for steps in emmy.tiles(count, _STEPS_AT_ONCE):
                has_clear_key[...] = emmy.maximum(has_clear_key, clear[batch, head, steps, 0, rows].max(0))
        skips_faint = clear is not None and (has_clear_key != 0).all(where=rows.valid)
        listed = emmy.var(0, emmy.i32)
        for steps in emmy.tiles(count + 1, _STEPS_AT_ONCE):
            kind = emmy.load(kinds, batch, head, tile, steps, fill=HIDDEN, where=steps.index < count)
            is_visited = (kind != HIDDEN) & ~((kind == FAINT) & skips_faint)
            before = listed + emmy.cumsum(is_visited, 0).to(emmy.i32) - is_visited
            emmy.store(order, batch, head, tile, 0, before, value=2 * steps.index + (kind != SHOWN), where=is_visited)
            order[batch, head, tile, 1, steps] = before
            listed += is_visited.sum().to(emmy.i32)
