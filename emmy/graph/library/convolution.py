"""A convolution as a product whose left operand is gathered: one row of channels for each place and tap."""

import math
from typing import Any

import emmy
from emmy import Array

Steps = tuple[int, ...]


def convolve(x: Any, weight: Any, out: Any, bias: Any = None, **steps: Steps) -> None:
    """All have their channels last. `steps` has the stride, padding and dilation."""
    _windows(_with_dense_channels(emmy.view(x)), _with_dense_channels(emmy.view(weight)), out, bias, **steps)


def _with_dense_channels(x: emmy.View) -> emmy.View:
    if x.strides[-1] == 1:
        return x
    copy = emmy.view(emmy.empty(x.shape, x.dtype, like=x))
    merged = [it.reshape(x.shape[0], -1, x.shape[-1]) for it in (x, copy)]
    _copy(*((x, copy) if merged[0] is None else merged))
    return copy


@emmy.kernel
def _copy(source: Array, destination: Array) -> None:
    for index in emmy.grid(source.shape, tile=(*[None] * (source.ndim - 2), 64, 64)):
        destination[index] = source[index]


def _unravel(number: Any, lengths: tuple[Any, ...]) -> list[Any]:
    return [*_unravel(number // lengths[-1], lengths[:-1]), number % lengths[-1]] if lengths else [number]


@emmy.kernel
def _windows(
    x: Array,
    weight: Array,
    out: Array,
    bias: Array | None,
    *,
    stride: Steps,
    padding: Steps,
    dilation: Steps,
    BM: int = emmy.auto,
    BN: int = emmy.auto,
    BK: int = emmy.auto,
) -> None:
    window = emmy.static(weight.shape[1:-1])
    for rows, filters in emmy.grid((math.prod(out.shape[:-1]), out.shape[-1]), tile=(BM, BN)):
        item, *places = _unravel(rows.index, out.shape[1:-1])
        acc = emmy.zeros((BM, BN))
        for tap in emmy.range(math.prod(window)):
            within = _unravel(tap, window[1:])
            parts = zip(places, stride, padding, within, dilation, strict=True)
            at = [place * step - pad + offset * gap for place, step, pad, offset, gap in parts]
            for channels in emmy.tiles(x.shape[-1], BK):
                acc += x[item, *at, channels] @ weight[filters, *within, channels].T
        out[item, *places, filters] = (acc if bias is None else acc + bias[filters]).to(out.dtype)
