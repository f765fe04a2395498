"""The gated delta rule in chunks. For each token: S = exp(g) S; S += outer(k, beta (v - k S)); out = q S."""

from typing import Any

import emmy
from emmy import Array, Tile


def _inverse_of_one_plus(lower: Tile) -> Tile:
    """For a strictly lower triangle. The inverses of blocks along the diagonal double in size in each round."""
    size = lower.shape[0]
    apart = emmy.arange(size)[:, None] ^ emmy.arange(size)
    inverse = (emmy.eye(size) - emmy.where(apart == 1, lower, 0)).to(emmy.f16)
    for level in range(1, (size - 1).bit_length()):
        corners = emmy.where(apart >> level == 1, lower, 0).to(emmy.f16)
        inverse = (inverse - emmy.mma(emmy.mma(inverse, corners).to(emmy.f16), inverse)).to(emmy.f16)
    return inverse


@emmy.kernel
def apply_chunks(
    q: Array, k: Array, v: Array, g: Array, beta: Array, out: Array, *, CHUNK: int = 64, COLUMNS: int = 64
) -> None:
    emmy.check((q.shape == k.shape) & (q.shape[:3] == v.shape[:3]), "q, k and v must match, but for v's last axis")
    emmy.check((g.shape == q.shape[:3]) & (beta.shape == g.shape), "g and beta need one number for each token")
    for batch, head, cols in emmy.grid((*v.shape[:2], v.shape[3]), tile=(None, None, COLUMNS)):
        state = emmy.zeros((emmy.static(k.shape[3]), COLUMNS))
        for ts in emmy.tiles(q.shape[2], CHUNK):
            queries, keys, old = q[batch, head, ts, :], k[batch, head, ts, :], state.to(q.dtype)
            logs, rates = emmy.cumsum(g[batch, head, ts], 0)[:, None], beta[batch, head, ts].to(emmy.f32)[:, None]
            decays = emmy.tril(emmy.exp(logs - logs.T))
            inverse = _inverse_of_one_plus(emmy.tril(rates * emmy.mma(keys, keys.T) * decays, -1))
            errors = rates * (v[batch, head, ts, cols] - emmy.exp(logs) * emmy.mma(keys, old))
            updates = emmy.mma(inverse.to(q.dtype), errors.to(q.dtype))
            scores = (emmy.mma(queries, keys.T) * decays).to(q.dtype)
            result = emmy.exp(logs) * emmy.mma(queries, old) + emmy.mma(scores, updates.to(q.dtype))
            out[batch, head, ts, cols] = result.to(out.dtype)
            state *= emmy.exp(logs[-1])
            state += emmy.mma(keys.T, (updates * emmy.exp(logs[-1] - logs)).to(q.dtype))


def gated_delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any, **tile: int) -> Any:
    """q, k and v are [batch, heads, length, dim], and keys have unit length. g ≤ 0 and beta have no last axis."""
    out = emmy.empty(v.shape, emmy.view(v).dtype, like=v)
    apply_chunks(q, k, v, g, beta, out, **tile)
    return out
