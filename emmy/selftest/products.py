"""The checks' work for the tensor cores. Every axis ends inside a tile."""

import math

import numpy as np

import emmy
from emmy import Array, DType, View, f16, f32
from emmy.ops.gemm import Tiling, multiply
from emmy.selftest.arrays import Arrays, read
from emmy.selftest.verdicts import Bounded

Tile = tuple[int, int, int]
_MARGIN = 8  # elements around a matrix, which keep its alignment


@emmy.kernel
def matmul(a: Array, b: Array, c: Array, *, tile: Tile = (64, 64, 64)) -> None:
    for rows, cols in emmy.grid(c.shape, tile=tile[:2]):
        acc = emmy.zeros(tile[:2], f32)
        for ks in emmy.tiles(a.shape[1], tile[2]):
            acc += a[rows, ks] @ b[ks, cols]
        c[rows, cols] = acc.to(c.dtype)


@emmy.kernel
def two_products(q: Array, k: Array, v: Array, out: Array) -> None:
    """Attention's pipeline, with nothing approximate in it."""
    for rows in emmy.grid(q.shape[0], tile=64):
        queries, acc = q[rows, :], emmy.zeros((64, 64), f32)
        for keys in emmy.tiles(k.shape[0], 64):
            acc += emmy.maximum(queries @ k[keys, :].T, 0).to(v.dtype) @ v[keys, :]
        out[rows, :] = acc.to(out.dtype)


@emmy.kernel
def matmul_to_a_loaded_end(a: Array, b: Array, ends: Array, c: Array) -> None:
    for part, rows, cols in emmy.grid(c.shape, tile=(None, 64, 64)):
        acc = emmy.zeros((64, 64), f32)
        for ks in emmy.tiles(ends[part], 64):
            acc += a[rows, ks] @ b[ks, cols]
        c[part, rows, cols] = acc


@emmy.kernel
def matmul_of_gathered_rows(a: Array, ids: Array, b: Array, c: Array) -> None:
    for rows, cols in emmy.grid(c.shape, tile=(64, 64)):
        acc = emmy.zeros((64, 64), f32)
        for ks in emmy.tiles(a.shape[1], 64):
            acc += a[ids[rows], ks] @ b[ks, cols]
        c[rows, cols] = acc


@emmy.kernel
def convolve(x: Array, weight: Array, out: Array) -> None:
    for ys, xs in emmy.grid(out.shape[:2], tile=(4, 16)):
        acc = emmy.zeros((64, 64), f32)
        for tap in emmy.range(weight.shape[0]):
            box = x[emmy.span(ys.start + tap // 2 - 1, 4), emmy.span(xs.start + tap % 2 - 1, 16), :]
            acc += box.reshape(64, 32) @ weight[tap, :, :]
        out[ys, xs, :] = acc.reshape(4, 16, 64).to(out.dtype)


@emmy.kernel
def matmul_by_bytes(a: Array, levels: Array, scales: Array, c: Array) -> None:
    for rows, cols in emmy.grid(c.shape, tile=(64, 64)):
        acc = emmy.zeros((64, 64), f32)
        for ks in emmy.tiles(a.shape[1], 64):
            acc += a[rows, ks] @ (levels[cols, ks].to(a.dtype) * scales[cols][:, None]).T
        c[rows, cols] = acc


def _matrix(arrays: Arrays, rows: int, cols: int, dtype: DType, is_transposed: bool, offset: int) -> View:
    """Part of a larger one, so that a load past its edge finds no zeros."""
    if is_transposed:
        return _matrix(arrays, cols, rows, dtype, False, offset).T
    pitch = emmy.cdiv(cols, _MARGIN) * _MARGIN + _MARGIN
    return arrays.normal((rows + 1, pitch), dtype)[:rows, offset : offset + cols]


def product(
    arrays: Arrays,
    dtype: DType = f16,
    out_dtype: DType = f32,
    transposed: str = "",
    offset: int = 0,
    tile: Tile = (64, 64, 64),
    short: int = 0,
) -> list[View]:
    """On a card there are more tiles than SMs, so a producer's ring goes on from one to the next.

    Rows begin `offset` elements past a multiple of 16 bytes, and those of the result end `short` before one.
    """
    rows, cols = (arrays.length(side, min(40 * side, 2560)) for side in tile[:2])
    m, n, k = rows + 19, cols + 8 - short, arrays.length(200, 392)
    a, b = (
        _matrix(arrays, *shape, dtype, name in transposed, offset) for name, shape in [("a", (m, k)), ("b", (k, n))]
    )
    c = arrays.output((m + 1, n + short + _MARGIN), out_dtype)
    matmul(a, b, c[:m, :n], tile=tile)
    return [c]


def overflow(arrays: Arrays) -> list[View]:
    """The f16 sums overflow in the first row of tiles, and not in the second."""
    scales = np.repeat([4096, 1], 64)[:, None]
    a, b = arrays.of(scales * arrays.random.standard_normal((128, 200)), f16), arrays.normal((200, 64), f16, 8)
    c = arrays.output((128, 64), f32)
    matmul(a, b, c)
    return [c]


def special_values(arrays: Arrays, dtype: DType = f16) -> list[View]:
    """Each row and column has its own magnitude, down to the subnormal numbers. A few hold Inf or NaN."""
    low, high = (-24, 4) if dtype is f16 else (-72, 56)
    a, b = (arrays.random.standard_normal((64, 128)) * 2.0 ** np.linspace(low, high, 64)[:, None] for _ in range(2))
    a[5, 3], a[20, 70], a[20, 71], a[33, 0], a[40] = np.inf, np.inf, -np.inf, np.nan, -0.0
    c = arrays.output((64, 64), f32)
    matmul(arrays.of(a, dtype), arrays.of(b, dtype).T, c)
    return [c]


def from_registers(arrays: Arrays) -> list[View]:
    queries, keys = arrays.length(70, 30_000), arrays.length(150, 600)
    q, k, v = (arrays.normal((length, 64), f16) for length in (queries, keys, keys))
    out = arrays.output(q.shape, f16)
    two_products(q, k, v, out)
    return [out]


def loaded_end(arrays: Arrays) -> list[View]:
    a, b, c = arrays.normal((64, 256), f16), arrays.normal((256, 64), f16), arrays.output((3, 64, 64), f32)
    matmul_to_a_loaded_end(a, b, arrays.of([0, 37, 201], emmy.i32), c)
    return [c]


def gathered_rows(arrays: Arrays) -> list[View]:
    """Some of them lie outside the matrix."""
    m, k = arrays.length(70, 20_000), arrays.length(200, 392)
    a, b, c = _matrix(arrays, 50, k, f16, False, 0), arrays.normal((k, 64), f16), arrays.output((m, 64), f32)
    matmul_of_gathered_rows(a, arrays.whole((m,), emmy.i32, -2, 52), b, c)
    return [c]


def boxes(arrays: Arrays) -> list[View]:
    image = arrays.length(5, 130), arrays.length(18, 150)
    out = arrays.output((*image, 64), f16)
    convolve(arrays.normal((*image, 32), f16), arrays.normal((4, 32, 64), f16), out)
    return [out]


def dequantised(arrays: Arrays) -> list[View]:
    m, n, k = arrays.length(60, 900), arrays.length(70, 900), 208
    levels, c = arrays.whole((n, k), emmy.i8, -128, 128), arrays.output((m, n), f32)
    matmul_by_bytes(arrays.normal((m, k), f16), levels, arrays.normal((n,), f16), c)
    return [c]


def split_k(arrays: Arrays) -> list[View]:
    """The library's two kernels. The tiling is given, or it would follow the target, and the bits with it."""
    n, k = arrays.length(72, 4104), arrays.length(456, 4104)
    x, weight, out = arrays.normal((5, k), f16), arrays.normal((n, k), f16), arrays.output((5, n), f16)
    multiply(x, weight.T, out, arrays.normal((n,), f16), tiling=Tiling(16, 64, 64, splits=4))
    return [out]


def chain(arrays: Arrays) -> list[View]:
    """Each launch reads what the one before it writes, and writes what that reads. Nothing waits between them."""
    size = arrays.length(64, 2048)
    x, y = arrays.normal((64, size), f16), arrays.output((64, size), f16)
    weight = arrays.normal((size, size), f16, size**-0.5)
    for _ in range(arrays.length(1, 8)):
        matmul(x, weight, y)
        matmul(y, weight, x)
    return [x, y]


def attention(arrays: Arrays, dtype: DType = f16, is_decode: bool = False) -> Bounded:
    """The unit is one rounding of the sum of a row's |weight × value|."""
    keys = arrays.length(600, 4100) if is_decode else arrays.length(140, 1100)
    queries, heads, dim = 1 if is_decode else keys, 4 if is_decode else arrays.length(1, 4), arrays.length(64, 128)
    q, k, v = (arrays.normal((1, *shape, dim), dtype) for shape in [(heads, queries), (1, keys), (1, keys)])
    out = arrays.output(q.shape, dtype)
    emmy.ops.attention(q, k, v, causal=True, out=out)

    exact_q, exact_k, exact_v = (read(array).astype(np.float64) for array in (q, k, v))
    weights = np.tril(np.exp(exact_q @ exact_k.mT / math.sqrt(dim)), keys - queries)
    weights /= weights.sum(-1, keepdims=True)
    # One for the weights, one for the result, and one for all that is f32. A hybrid chunk rounds up to eight times.
    limit = 3 + 8 * (emmy.current_options().accumulate == "hybrid")
    rounding = 2.0**-11 if dtype is f16 else 2.0**-8
    return Bounded(out, weights @ exact_v, rounding * weights @ np.abs(exact_v), limit, "roundings")
