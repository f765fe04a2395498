"""Picks each row's token from its k likeliest, and among those from the fewest whose probability reaches p."""

import math
from typing import Any

import emmy
from emmy import Array, Tile


@emmy.kernel
def sample_rows(logits: Array, uniforms: Array, tokens: Array, p: Tile, *, K: int, WIDTH: int = 32768) -> None:
    emmy.check(uniforms.shape == tokens.shape, "there must be one random number for each row")
    emmy.check(logits.shape[1] >= K, "k is larger than the vocabulary")
    for row in emmy.grid(logits.shape[0]):
        best, ids = emmy.full(K, -math.inf, logits.dtype), emmy.zeros(K, emmy.i64)
        for cols in emmy.tiles(logits.shape[1], WIDTH):
            values, places = emmy.topk(emmy.load(logits, row, cols, fill=-math.inf), K)
            best[...], winners = emmy.topk(emmy.concatenate([best, values]), K)
            ids[...] = emmy.concatenate([ids, cols.start + places])[winners]
        weights = emmy.exp(best.to(emmy.f32) - best[0])
        sums = emmy.cumsum(weights, 0)
        kept = sums.max(where=sums - weights < p * sums[-1])
        tokens[row] = ids[(sums < uniforms[row] * kept).sum()]


def sample(logits: Any, uniforms: Any, k: int = 50, p: float = 0.9, **tile: int) -> Any:
    """`uniforms` has a number from 0 to 1 for each row of `logits`."""
    if not 0 < p <= 1:
        raise emmy.EmmyError(f"`p` is {p}, and must be above 0 and at most 1.")
    tokens = emmy.empty(logits.shape[:1], emmy.i64, like=logits)
    sample_rows(logits, uniforms, tokens, p, K=k, **tile)
    return tokens
