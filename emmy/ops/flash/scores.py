"""What happens to a block of scores, element by element, on its way from a product to weights."""

from __future__ import annotations

import math

import emmy
from emmy import Array, Span, Tile
from emmy.ops.flash.cache import Cache
from emmy.ops.flash.plan import Given, Plan
from emmy.ops.flash.visits import Rows

LOG2_E = math.log2(math.e)
# A running maximum starts here and not at -inf, so that a row with no key yet never computes -inf - -inf.
LOWEST = -(2 - 2.0**-23) * 2.0**127
_LONGEST_CHAIN = 128


def row_products(x: Tile, y: Tile) -> Tile:
    """x @ y.T, over a head. In f32 it goes in pieces, since the error of a chain of FMAs grows with its length."""
    width = x.shape[1]
    if x.dtype is not emmy.f32 or width <= _LONGEST_CHAIN:
        return emmy.mma(x, y.T)
    pieces = (slice(start, start + _LONGEST_CHAIN) for start in range(0, width, _LONGEST_CHAIN))
    # Through a stack, since a plain sum of products would become one chain again.
    return emmy.stack([emmy.mma(x[:, dims], y[:, dims].T) for dims in pieces]).sum(0)


def modified(products: Tile, rows: Rows, keys: Span, cache: Cache, given: Given, plan: Plan) -> Tile:
    """The scale, the cap and `score_mod`, in that order. The mask follows, so that nothing brings a masked key back."""
    scores = capped(products, cache, given, plan)
    return scores if plan.score_mod is None else by_score_mod(scores, rows, keys, given, plan)


def capped(products: Tile, cache: Cache, given: Given, plan: Plan) -> Tile:
    scale = given.scale if cache.k_scale is None else given.scale * cache.k_scale
    if given.softcap is None:
        return products if plan.fused else products * scale
    slope = emmy.clip(scale / given.softcap, LOWEST, -LOWEST)  # an infinite one would make NaN of a score of 0
    return given.softcap * emmy.tanh(products * slope)


def by_score_mod(scores: Tile, rows: Rows, keys: Span, given: Given, plan: Plan) -> Tile:
    assert plan.score_mod is not None
    indices = rows.at[0], rows.head, rows.query, keys.index[None, :]
    result = emmy.elementwise(plan.score_mod, scores, *indices, *given.score_args)
    if not isinstance(result, Tile) or result.shape != scores.shape or not result.dtype.is_float:
        raise emmy.EmmyError(f"`score_mod` must return floats in the shape of `scores`, not {result!r}.")
    return result.to(emmy.f32)


def dropped(tile: Tile, q: Array, rows: Rows, keys: Span, given: Given) -> Tile:
    """Zeros what dropout takes. The draw depends on the query's row and the key's position, and so on no tiling."""
    if given.dropout is None:
        return tile
    row = (rows.at[0] * q.shape[1] + rows.head) * q.shape[2] + rows.query
    seed = given.seed[0] if isinstance(given.seed, Array) else given.seed
    return emmy.where(emmy.random(seed, (row << 32) + keys.index[None, :]) >= given.dropout, tile, 0)


def amplified(tile: Tile, given: Given, scale: Tile | None = None) -> Tile:
    """Makes up for what dropout takes, and for the values' scale. Both can wait until the sum is done."""
    if given.dropout is not None:
        scale = (1.0 if scale is None else scale) / (1 - given.dropout)
    return tile if scale is None else tile * scale


class Exponents:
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
