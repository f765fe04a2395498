"""Each in its most natural spelling, with a plausible tile or `emmy.auto`, and no option. Do not tune them."""

import math

import emmy
from emmy import Array, auto


@emmy.kernel
def matmul(a: Array, b: Array, c: Array, *, BM: int = auto, BN: int = auto, BK: int = auto) -> None:
    for rows, cols in emmy.grid(c.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN), emmy.f32)
        for ks in emmy.tiles(a.shape[1], BK):
            acc += a[rows, ks] @ b[ks, cols]
        c[rows, cols] = acc.to(c.dtype)


@emmy.kernel
def two_sums(
    x: Array, y: Array, z: Array, w: Array, out: Array, *, BM: int = auto, BN: int = auto, BK: int = auto
) -> None:
    for rows, cols in emmy.grid(out.shape, tile=(BM, BN)):
        first, second = emmy.zeros((BM, BN)), emmy.zeros((BM, BN))
        for ks in emmy.tiles(x.shape[1], BK):
            first += x[rows, ks] @ y[ks, cols]
            second += z[rows, ks] @ w[ks, cols]
        out[rows, cols] = (first - second).to(out.dtype)


@emmy.kernel
def gathered_rows(a: Array, ids: Array, b: Array, c: Array, *, BM: int = auto, BN: int = auto, BK: int = auto) -> None:
    for rows, cols in emmy.grid(c.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN))
        for ks in emmy.tiles(a.shape[1], BK):
            acc += a[ids[rows], ks] @ b[ks, cols]
        c[rows, cols] = acc.to(c.dtype)


@emmy.kernel
def gathered_windows(x: Array, weight: Array, out: Array, *, BM: int = auto, BN: int = auto, BK: int = auto) -> None:
    count, height, width, channels = x.shape
    for pixels, filters in emmy.grid((count * height * width, out.shape[3]), tile=(BM, BN)):
        n, row, column = pixels.index // (height * width), pixels.index // width % height, pixels.index % width
        acc = emmy.zeros((BM, BN))
        for r in emmy.range(3):
            for s in emmy.range(3):
                for cs in emmy.tiles(channels, BK):
                    acc += x[n, row + r - 1, column + s - 1, cs] @ weight[r, s, cs, filters]
        out[n, row, column, filters] = acc.to(out.dtype)


@emmy.kernel
def int8_weights(a: Array, w: Array, scale: Array, c: Array, *, BM: int = auto, BN: int = auto, BK: int = auto) -> None:
    for rows, cols in emmy.grid(c.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN))
        for ks in emmy.tiles(a.shape[1], BK):
            acc += a[rows, ks] @ (w[cols, ks].to(emmy.f16) * scale[cols][:, None]).T
        c[rows, cols] = acc.to(c.dtype)


@emmy.kernel
def column_sums(x: Array, out: Array, *, BM: int = 64, BN: int = 128) -> None:
    for cols in emmy.grid(x.shape[1], tile=BN):
        acc = emmy.zeros(BN)
        for rows in emmy.tiles(x.shape[0], BM):
            acc += x[rows, cols].sum(0)
        out[cols] = acc.to(out.dtype)


@emmy.kernel
def conv1d_time_last(x: Array, weight: Array, out: Array, *, BT: int = 2048) -> None:
    for batch, channel, ts in emmy.grid(x.shape, tile=(None, None, BT)):
        acc = emmy.zeros(BT)
        for tap in range(4):
            acc += x[batch, channel, emmy.span(ts.start + tap - 3, BT)].to(emmy.f32) * weight[channel, tap]
        out[batch, channel, ts] = acc.to(out.dtype)


@emmy.kernel
def conv1d_channels_last(x: Array, weight: Array, out: Array, *, BT: int = 32, BC: int = 128) -> None:
    for batch, ts, cs in emmy.grid(x.shape, tile=(None, BT, BC)):
        acc = emmy.zeros((BT, BC))
        for tap in range(4):
            acc += x[batch, emmy.span(ts.start + tap - 3, BT), cs].to(emmy.f32) * weight[cs, tap]
        out[batch, ts, cs] = acc.to(out.dtype)


@emmy.kernel
def clear(x: Array) -> None:
    for index in emmy.grid(x.shape[0], tile=4096):
        x[index] = 0


@emmy.kernel
def embedding_backward(grad: Array, ids: Array, table: Array, *, BT: int = 16, BD: int = 256) -> None:
    for tokens, ds in emmy.grid(grad.shape, tile=(BT, BD)):
        emmy.atomic_add(table, ids[tokens], ds, value=grad[tokens, ds].to(emmy.f32), where=tokens.valid[:, None])


@emmy.kernel
def histogram(x: Array, counts: Array, *, BLOCK: int = 8192) -> None:
    for span in emmy.grid(x.shape[0], tile=BLOCK):
        bins = emmy.where(span.valid, (x[span] * 256).to(emmy.i32), -1)
        emmy.atomic_add(counts, emmy.span(0, 256), value=emmy.bincount(bins, 256))


@emmy.kernel
def softmax(x: Array, out: Array, *, BLOCK: int = 4096) -> None:
    for row in emmy.grid(x.shape[0]):
        largest, total = emmy.var(-math.inf), emmy.var(0.0)
        for cols in emmy.tiles(x.shape[1], BLOCK):
            values = emmy.load(x, row, cols, fill=-math.inf).to(emmy.f32)
            new = emmy.maximum(largest, values.max())
            total[...] = total * emmy.exp(largest - new) + emmy.exp(values - new).sum()
            largest[...] = new
        for cols in emmy.tiles(x.shape[1], BLOCK):
            out[row, cols] = (emmy.exp(x[row, cols].to(emmy.f32) - largest) / total).to(out.dtype)
