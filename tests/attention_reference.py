"""Attention written out in FP64, and the comparison with it."""

import numpy as np
from samples import F16

import emmy
from emmy import testing

# Two roundings, of the weights and of the result, each by at most half a unit in the last place.
TOLERANCES = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


def operands(batch=1, heads=2, kv_heads=1, queries=70, keys=150, dim=64, value_dim=None, dtype=F16, seed=0):
    random = np.random.default_rng(seed)
    shapes = (heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim or dim)
    return [random.standard_normal((batch, *shape), np.float32).astype(dtype) for shape in shapes]


def exact(q, k, v, *, causal=False, window=None, scale=None, softcap=None, mask=None, kv_lengths=None, score_mod=None):
    """The result and the log-sum-exp. Each row is computed from the list of keys that it sees."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    batch, heads, queries, dim = q.shape
    out, lse = np.zeros((batch, heads, queries, v.shape[3])), np.full((batch, heads, queries), -np.inf)
    if mask is not None:
        mask = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)
        mask = np.broadcast_to(mask, (batch, heads, queries, k.shape[2]))
    for b, h, i in np.ndindex(batch, heads, queries):
        length = k.shape[2] if kv_lengths is None else int(kv_lengths[b])
        stop = max(length - (queries - 1 - i), 0) if causal or window else length
        keys, kv_head = slice(max(stop - window, 0) if window else 0, stop), h // (heads // k.shape[1])
        scores = k[b, kv_head, keys] @ q[b, h, i] * (dim**-0.5 if scale is None else scale)
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        if score_mod:
            scores = score_mod(scores, b, h, i, np.arange(keys.start, keys.stop))
        if mask is not None:
            scores = scores + mask[b, h, i, keys]
        if (largest := scores.max(initial=-np.inf)) > -np.inf:
            weights = np.exp(scores - largest)
            out[b, h, i] = weights @ v[b, kv_head, keys] / weights.sum()
            lse[b, h, i] = largest + np.log(weights.sum())
    return out, lse


def check(q, k, v, **options):
    """Runs `attention`, holds both results to FP64, and returns them."""
    out, lse = emmy.ops.attention(q, k, v, return_lse=True, **options)
    options.pop("out", None)
    assert_matches(out, lse, *exact(q, k, v, **options), q.dtype)
    return out, lse


def assert_matches(out, lse, exact_out, exact_lse, dtype):
    promoted = emmy.current_options().accumulate == "hybrid" and dtype == F16
    testing.assert_close(out, exact_out, TOLERANCES[dtype.name] * (2 if promoted else 1))
    assert not out[np.isneginf(exact_lse)].any()
    assert lse.dtype == np.float32
    np.testing.assert_allclose(lse, exact_lse, rtol=1e-5, atol=1e-5)
