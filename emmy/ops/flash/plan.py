"""What attention's kernels are told: a `Plan` when they are compiled, and the `Given` options when they run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import emmy
from emmy import Tile

MOST = 1 << 29  # heads in a batch, or rows of one


class Plan(NamedTuple):
    rows: int  # queries in a block of scores
    keys: int  # keys in one
    key_width: int  # the head sizes, padded
    value_width: int
    group: int  # query heads for each key head
    packed: int  # of those, how many share a tile: 1, or all
    has_few_rows: bool  # so that one row of a summary by blocks serves them all
    one_query: bool
    causal: bool
    fused: bool  # scores need only a scale above 0 and up to 1, which joins the exponent's FMA
    score_mod: Callable[..., Tile] | None
    masks_keys_only: bool = False  # every query has the same row of the mask
    hides_nans: bool = False  # the backward pass keeps hidden scores, keys and values out of its sums
    mends: bool = False  # the forward kernel itself redoes a tile whose result is not finite
    has_fixed_steps: bool = False  # every tile of a sequence cuts its keys at the same places


class Given(NamedTuple):
    """Arrays and scalars, with None for an option that is absent. They are each kernel's last arguments."""

    mask: Any
    order: Any  # the mask's summary by blocks
    bits: Any
    kv_lengths: Any
    scale: Any
    softcap: Any
    window: Any
    section: Any  # key heads whose tiles are adjacent in the grid
    q_ids: Any
    k_ids: Any
    reach: Any  # the segments' summary by blocks
    origins: Any  # with fixed steps and a mask, each sequence's first key
    page_table: Any
    sinks: Any
    dropout: Any
    seed: Any
    k_scale: Any
    v_scale: Any
    score_args: Sequence[Any]

    def flat(self) -> tuple[Any, ...]:
        return *self[:-1], *self.score_args


def unflatten(arguments: Sequence[Any]) -> Given:
    named = len(Given._fields) - 1
    return Given._make((*arguments[:named], arguments[named:]))


def bounded(count: Tile, least: int = 1) -> Tile:
    """Changes no value, but proves to the compiler that 32 bits will do, which saves registers and long divisions."""
    return emmy.clip(count, least, MOST)
