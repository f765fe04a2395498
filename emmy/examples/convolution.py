"""A 2-D convolution as a product: each step multiplies a box of the picture, shifted by one tap of the filter."""

from typing import Any

import emmy
from emmy import Array


@emmy.kernel
def convolve_boxes(
    x: Array,
    weight: Array,
    out: Array,
    *,
    TH: int = emmy.auto,
    TW: int = emmy.auto,
    BN: int = emmy.auto,
    BK: int = emmy.auto,
) -> None:
    emmy.check(x.shape[3] == weight.shape[2], "the filter must have the picture's channels")
    taps_down, taps_across = emmy.static(weight.shape[:2])
    for n, ys, xs, filters in emmy.grid(out.shape, tile=(None, TH, TW, BN)):
        acc = emmy.zeros((TH * TW, BN))
        for r in emmy.range(taps_down):
            for s in emmy.range(taps_across):
                down, across = (
                    emmy.span(ys.start + r - taps_down // 2, TH),
                    emmy.span(xs.start + s - taps_across // 2, TW),
                )
                for cs in emmy.tiles(x.shape[3], BK):  # outside the picture a load gives zero, which is the padding
                    acc += x[n, down, across, cs].reshape(TH * TW, BK) @ weight[r, s, cs, filters]
        out[n, ys, xs, filters] = acc.reshape(TH, TW, BN).to(out.dtype)


def conv2d(x: Any, weight: Any, **tile: int) -> Any:
    """x is [batch, height, width, channels], and weight [rows, columns, channels, filters]. The size stays the same."""
    out = emmy.empty((*x.shape[:3], weight.shape[3]), emmy.view(x).dtype, like=x)
    convolve_boxes(x, weight, out, **tile)
    return out
