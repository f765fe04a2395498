"""The running softmax of a tile's rows, and their results."""

from __future__ import annotations

from typing import Any

import emmy
from emmy import Array, Span, Tile
from emmy.ops.flash.plan import Given, Plan
from emmy.ops.flash.scores import LOWEST, Exponents


class Softmax:
    """For each row, the largest score so far, the sum of the weights beside it, and that of the weighted values."""

    def __init__(self, given: Given, plan: Plan) -> None:
        self.exponents = Exponents(given.scale if plan.fused else None)
        self.acc = emmy.zeros((plan.rows, plan.value_width))
        self.largest, self.total = emmy.full((plan.rows, 1), LOWEST, emmy.f32), emmy.zeros((plan.rows, 1))

    def weigh(self, scores: Tile) -> Tile:
        """Takes in a block of scores, and gives the weights whose values the caller must add to `acc`."""
        new = emmy.maximum(self.largest, self.exponents.largest(scores))
        weights, decay = self.exponents.weights(scores, new), self.exponents.exp(self.largest - new)
        self.largest[...] = new
        self.total[...] = emmy.fma(self.total, decay, weights.sum(1, keepdims=True))
        self.acc *= decay
        return weights

    def natural_largest(self) -> Tile:
        return self.exponents.natural(self.largest[:, 0])


def finish(
    out: Array, lse: Array | None, sinks: Array | None, at: tuple[Any, ...], dims: Span, acc: Tile, largest: Tile,
    total: Tile,
) -> None:  # fmt: skip
    """Normalises. A row with no key is zero."""
    if sinks is not None:  # one more score, with no value
        sink = sinks[at[1]].to(emmy.f32)
        new = emmy.maximum(largest, sink)
        decay = emmy.exp(largest - new)
        acc, largest, total = acc * decay[..., None], new, total * decay + emmy.exp(sink - new)
    out[*at, dims] = (acc * emmy.where(total == 0, 0.0, 1 / total)[..., None]).to(out.dtype)
    if lse is not None:
        with emmy.when(dims.start == 0):
            lse[at] = largest + emmy.log(total)
