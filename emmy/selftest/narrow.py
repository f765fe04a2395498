"""The checks' work for the dtypes of eight and four bits."""

import numpy as np

import emmy
from emmy import Array, DType, View, bf16, e2m1, e4m3, e5m2, e8m0, f16, f32, i4, i32, u4, u8
from emmy.selftest.arrays import Arrays

_TILE = 64, 64, 128
_NARROW = e4m3, e5m2, e8m0, e2m1, i4, u4


@emmy.kernel
def linear(a: Array, b: Array, c: Array, *, tile: tuple[int, int, int] = _TILE) -> None:
    for rows, cols in emmy.grid(c.shape, tile=tile[:2]):
        acc = emmy.zeros(tile[:2], c.dtype)
        for ks in emmy.tiles(a.shape[1], tile[2]):
            acc += a[rows, ks] @ b[cols, ks].T
        c[rows, cols] = acc


@emmy.kernel
def scaled_linear(a: Array, b: Array, a_scales: Array, b_scales: Array, c: Array, *, groups: int) -> None:
    for rows, cols in emmy.grid(c.shape, tile=_TILE[:2]):
        acc = emmy.zeros(_TILE[:2])
        for ks in emmy.tiles(a.shape[1], _TILE[2]):
            own = emmy.span(ks.start // ks.size * groups, groups)
            x, y = (it.bitcast(e2m1) if it.dtype is u8 else it for it in (a[rows, ks], b[cols, ks]))
            acc += emmy.mma(x, y.T, x_scale=a_scales[rows, own], y_scale=b_scales[cols, own].T)
        c[rows, cols] = acc


@emmy.kernel
def linear_by_nibbles(a: Array, codes: Array, scales: Array, c: Array) -> None:
    for rows, cols in emmy.grid(c.shape, tile=(16, 64)):
        acc = emmy.zeros((16, 64))
        for pairs in emmy.tiles(codes.shape[1], 64):
            weights = (codes[cols, pairs].bitcast(u4) - 8).to(a.dtype) * scales[cols][:, None]
            acc += a[rows, emmy.span(2 * pairs.start, 128)] @ weights.T
        c[rows, cols] = acc


@emmy.kernel
def recode(codes: Array, x: Array, widened: Array, rounded: Array) -> None:
    for row in emmy.grid(x.shape[0]):
        for number, dtype in enumerate(_NARROW):
            widened[number, row, :] = codes[row, :].bitcast(dtype)[: codes[row, :].size].to(widened.dtype)
            rounded[number, row, :] = x[row, :].to(dtype).to(f32)


def _factor(arrays: Arrays, shape: tuple[int, int], dtype: DType) -> View:
    if dtype.is_integer:
        return arrays.whole(shape, dtype, 0, 256)
    return arrays.of(np.ldexp(arrays.random.standard_normal(shape), arrays.random.integers(-8, 4, shape)), dtype)


def _operands(arrays: Arrays, left: DType, right: DType) -> tuple[View, View, View]:
    m, n, k = arrays.length(70, 1030), arrays.length(72, 1032), arrays.length(256, 640)
    sums = f32 if left.is_float else i32
    return _factor(arrays, (m, k), left), _factor(arrays, (n, k), right), arrays.output((m, n), sums)


def product(arrays: Arrays, left: DType, right: DType, tile: tuple[int, int, int] = _TILE) -> list[View]:
    a, b, c = _operands(arrays, left, right)
    linear(a, b, c, tile=tile)
    return [c]


def scaled_product(arrays: Arrays, values: DType, scales: DType, group: int) -> list[View]:
    """Bytes hold two e2m1."""
    (a, b, _), per_byte = _operands(arrays, values, values), 2 if values is u8 else 1
    groups, c = a.shape[1] * per_byte // group, arrays.output((a.shape[0], b.shape[0]), f32)
    factors = [arrays.of(np.exp2(arrays.random.uniform(-6, 6, (it.shape[0], groups))), scales) for it in (a, b)]
    scaled_linear(a, b, *factors, c, groups=_TILE[2] * per_byte // group)
    return [c]


def unpacked_product(arrays: Arrays, dtype: DType) -> list[View]:
    n = arrays.length(72, 4104)
    c = arrays.output((5, n), f32)
    linear_by_nibbles(arrays.normal((5, 512), dtype), _factor(arrays, (n, 256), u8), arrays.normal((n,), dtype), c)
    return [c]


def conversions(arrays: Arrays) -> list[View]:
    """Every code, and numbers that lie on ties and beyond the ends."""
    shape, outputs = (arrays.length(2, 200), 256), []
    x = np.ldexp(arrays.random.integers(-64, 65, shape), arrays.random.integers(-24, 14, shape))
    x[0, :4] = np.nan, np.inf, -np.inf, 2.0**-127
    for dtype in (f16, bf16):
        outputs += [arrays.output((len(_NARROW), *shape), it) for it in (dtype, f32)]
        recode(arrays.of(np.broadcast_to(np.arange(256), shape), u8), arrays.of(x, f32), *outputs[-2:])
    return outputs
