"""Under `batch_invariant`, finds each sequence's first key, from which its steps count.

Padding in front then moves the steps along with the keys, and each sum has the terms that it would have without it.
"""

from __future__ import annotations

from typing import Any

import emmy
from emmy import Array
from emmy.ops.flash.blocks import FAINT_BELOW
from emmy.ops.flash.plan import MOST

_ROWS, _KEYS = 32, 128


def origins_of(mask: emmy.View) -> Any:
    """For each sequence, the first key that the mask shows to any query, or 0 if it shows none."""
    once = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.strides[:3])]
    origins = emmy.empty(once.shape[:1], emmy.i32, like=mask)
    find_origins(once, origins)
    return emmy.view(origins).broadcast_to(mask.shape[:1])


@emmy.kernel
def find_origins(mask: Array, origins: Array) -> None:
    for batch in emmy.grid(mask.shape[0]):
        first, start = emmy.var(MOST, emmy.i32), emmy.var(0)
        for _ in emmy.while_(lambda: (first == MOST) & (start < mask.shape[3])):  # noqa: B023
            keys = emmy.span(start, _KEYS, stop=mask.shape[3])
            places = emmy.full((_ROWS, _KEYS), MOST, emmy.i32)
            for head in emmy.range(mask.shape[1]):
                for rows in emmy.tiles(mask.shape[2], _ROWS):
                    values = mask[batch, head, rows, keys]
                    is_shown = values if mask.dtype is emmy.bool else ~(values.to(emmy.f32) < FAINT_BELOW)
                    places[...] = emmy.where(
                        is_shown & rows.valid[:, None] & keys.valid, keys.index.to(emmy.i32), places
                    )
            first[...] = places.min()
            start += _KEYS
        origins[batch] = emmy.where(first == MOST, 0, first)
