"""Kernels for the runtime's tests. Each call makes a new one, with empty caches."""

import emmy


def make_matmul(**defaults):
    @emmy.kernel(**defaults)
    def matmul(a, b, c, *, BM=128, BN=128, BK=64):
        for rows, cols in emmy.grid(c.shape, tile=(BM, BN)):
            acc = emmy.zeros((BM, BN), emmy.f32)
            for ks in emmy.tiles(a.shape[1], BK):
                acc += a[rows, ks] @ b[ks, cols]
            c[rows, cols] = acc.to(c.dtype)

    return matmul


def make_scale(**defaults):
    @emmy.kernel(**defaults)
    def scale(x, out, factor=2):
        emmy.check(x.shape[0] == out.shape[0], "x and out must be equally long")
        for span in emmy.grid(x.shape[0], tile=128):
            out[span] = (x[span] * factor).to(out.dtype)

    return scale
