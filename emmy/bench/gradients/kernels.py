"""Plain forward kernels, written with no thought of their backward passes. Do not tune them."""

import math

import emmy
from emmy import Array, auto, f32

EPSILON = 1e-6


@emmy.kernel
def rms_norm(x: Array, weight: Array, out: Array) -> None:
    for row in emmy.grid(x.shape[0]):
        values = x[row, :].to(f32)
        out[row, :] = (values * emmy.rsqrt((values * values).mean() + EPSILON) * weight[:]).to(out.dtype)


@emmy.kernel
def layer_norm(x: Array, weight: Array, bias: Array, out: Array) -> None:
    for row in emmy.grid(x.shape[0]):
        values = x[row, :].to(f32)
        centred = values - values.mean()
        out[row, :] = (centred * emmy.rsqrt((centred * centred).mean() + EPSILON) * weight[:] + bias[:]).to(out.dtype)


@emmy.kernel
def softmax(x: Array, out: Array) -> None:
    for row in emmy.grid(x.shape[0]):
        values = x[row, :].to(f32)
        weights = emmy.exp(values - values.max())
        out[row, :] = (weights / weights.sum()).to(out.dtype)


@emmy.kernel
def swiglu(gate: Array, up: Array, out: Array, *, BLOCK: int = 2048) -> None:
    for row, cols in emmy.grid(out.shape, tile=(None, BLOCK)):
        z = gate[row, cols].to(f32)
        out[row, cols] = (z * emmy.sigmoid(z) * up[row, cols]).to(out.dtype)


@emmy.kernel
def rope(x: Array, cos: Array, sin: Array, out: Array, *, BT: int = 32) -> None:
    half = emmy.static(cos.shape[1])
    for head, ts in emmy.grid(x.shape[:2], tile=(None, BT)):
        first, second, c, s = x[head, ts, :half], x[head, ts, half : 2 * half], cos[ts, :], sin[ts, :]
        out[head, ts, :half] = (first * c - second * s).to(out.dtype)
        out[head, ts, half : 2 * half] = (second * c + first * s).to(out.dtype)


@emmy.kernel
def cross_entropy(logits: Array, labels: Array, out: Array, *, BLOCK: int = 4096) -> None:
    for row in emmy.grid(logits.shape[0]):
        largest, total, chosen = emmy.var(-math.inf), emmy.var(0.0), emmy.var(0.0)
        for cols in emmy.tiles(logits.shape[1], BLOCK):
            values = emmy.load(logits, row, cols, fill=-math.inf).to(f32)
            new = emmy.stop_gradient(emmy.maximum(largest, values.max()))
            total[...] = total * emmy.exp(largest - new) + emmy.exp(values - new).sum()
            chosen += emmy.where(cols.index == labels[row], values, 0).sum()
            largest[...] = new
        out[row] = largest + emmy.log(total) - chosen


@emmy.kernel
def matmul_gelu(a: Array, b: Array, out: Array, *, BM: int = auto, BN: int = auto, BK: int = auto) -> None:
    for rows, cols in emmy.grid(out.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN), f32)
        for ks in emmy.tiles(a.shape[1], BK):
            acc += a[rows, ks] @ b[ks, cols]
        out[rows, cols] = (0.5 * acc * (1 + emmy.erf(acc * 0.5**0.5))).to(out.dtype)


@emmy.kernel
def attention(q: Array, k: Array, v: Array, out: Array, *, BM: int = 128, BN: int = 64) -> None:
    for head, rows in emmy.grid(q.shape[:2], tile=(None, BM)):
        queries = q[head, rows, :]
        acc, largest, total = emmy.zeros(queries.shape), emmy.full((BM, 1), -math.inf), emmy.zeros((BM, 1))
        for keys in emmy.tiles(rows.stop, BN):
            scores = queries @ k[head, keys, :].T * queries.shape[1] ** -0.5
            scores = emmy.where(keys.index <= rows.index[:, None], scores, -math.inf)
            new = emmy.stop_gradient(emmy.maximum(largest, scores.max(1, keepdims=True)))
            weights, decay = emmy.exp(scores - new), emmy.exp(largest - new)
            total[...] = total * decay + weights.sum(1, keepdims=True)
            largest[...] = new
            acc *= decay
            acc += weights.to(v.dtype) @ v[head, keys, :]
        out[head, rows, :] = (acc / total).to(out.dtype)


@emmy.kernel
def linear_attention(q: Array, k: Array, v: Array, out: Array, *, CHUNK: int = 64) -> None:
    for head in emmy.grid(q.shape[0]):
        state = emmy.zeros((emmy.static(k.shape[2]), emmy.static(v.shape[2])))
        for ts in emmy.tiles(q.shape[1], CHUNK):
            queries, keys, values = q[head, ts, :], k[head, ts, :], v[head, ts, :]
            scores = emmy.tril(queries @ keys.T).to(v.dtype)
            out[head, ts, :] = (scores @ values + queries @ state.to(q.dtype)).to(out.dtype)
            state += keys.T @ values
