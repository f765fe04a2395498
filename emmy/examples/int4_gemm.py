"""A linear layer with 4-bit weights, for the few rows of a decode step."""

from typing import Any

import numpy as np

import emmy
from emmy import Array, Tile

GROUP = 128  # weights along K that share a scale
WORDS = 64  # in one step, which has 8 weights for each
STEP = 8 * WORDS


def pack(levels: np.ndarray) -> np.ndarray:
    """Packs [N, K] integers from -8 to 7 into [N, K / 8] words.

    Nibble i of a step's words holds its i-th run of 64 weights, so that unpacking is element-wise.
    """
    if levels.shape[1] % STEP or levels.min() < -8 or levels.max() > 7:
        raise emmy.EmmyError(f"`levels` must lie from -8 to 7, in rows that are a multiple of {STEP} long.")
    runs = (levels + 8).astype(np.uint8).reshape(len(levels), -1, 8, WORDS)
    words = sum(runs[:, :, nibble].astype(np.uint32) << 4 * nibble for nibble in range(8))
    return np.reshape(words, (len(levels), -1)).view(np.int32)


def _unpack(words: Tile, nibble: int) -> Tile:
    """Converting an integer is slow. So the nibble stays in place, under the exponent that makes its last bit 1."""
    half, bit = divmod(4 * nibble, 16)
    exponent = 23 - bit
    under_ones = (words >> 16 * half) | -1 << 16  # shared by four nibbles, each of which then needs a single AND
    biased = under_ones & (127 + exponent << 23 | 15 << bit)
    return biased.bitcast(emmy.f32) - (2.0**exponent + 8)


@emmy.kernel
def multiply(x: Array, packed: Array, scales: Array, out: Array, *, BN: int) -> None:
    """out[s] is the product over the s-th share of K. The weights are the left operand, where tiles are tall."""
    K = x.shape[1]
    emmy.check((K % STEP == 0) & (8 * packed.shape[1] == K), "x's rows must be as long as those that were packed")
    emmy.check(scales.shape == (K // GROUP, packed.shape[0]), "scales must have the shape [K / 128, N]")
    share = emmy.cdiv(K // STEP, out.shape[0])
    for split, rows, cols in emmy.grid(out.shape, tile=(None, 16, BN)):
        acc = emmy.zeros((BN, 16))
        for step in emmy.range(split * share, emmy.minimum((split + 1) * share, K // STEP)):
            words = packed[cols, emmy.span(step * WORDS, WORDS)]  # first, as its fence awaits earlier loads
            gains = [scales[step * (STEP // GROUP) + group, cols] for group in range(STEP // GROUP)]
            for group, gain in enumerate(gains):
                levels = emmy.concatenate([_unpack(words, 2 * group + run).to(x.dtype) for run in range(2)], 1)
                product = emmy.mma(levels, x[rows, emmy.span(step * STEP + group * GROUP, GROUP)].T)
                acc[...] = emmy.fma(product, gain[:, None], acc)
        out[split, rows, cols] = acc.T


@emmy.kernel
def add_shares(shares: Array, out: Array) -> None:
    for rows, cols in emmy.grid(out.shape, tile=(4, 256)):
        out[rows, cols] = sum(shares[split, rows, cols] for split in range(emmy.static(shares.shape[0])))


def int4_linear(x: Any, packed: Any, scales: Any, *, columns: int = 128, splits: int | None = None) -> Any:
    """x @ w.T, where w[n, k] = levels[n, k] * scales[k // 128, n] and `packed` is pack(levels)."""
    shape = x.shape[0], packed.shape[0]
    splits = splits or max(1, min(emmy.target(like=x).sms // emmy.cdiv(shape[1], columns), x.shape[1] // STEP))
    out = emmy.empty(shape, emmy.view(x).dtype, like=x)
    shares = emmy.view(out)[None] if splits == 1 else emmy.empty((splits, *shape), emmy.f32, like=x)
    multiply(x, packed, scales, shares, BN=columns)
    if splits > 1:
        add_shares(shares, out)
    return out
