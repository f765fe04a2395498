"""The kernel behind every product with a quantised operand, and how it is launched."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import emmy
from emmy import Array, Tile
from emmy.ops import gemm
from emmy.ops.codes import Codes, Sum, fixed_step, sums_in_integers
from emmy.ops.gemm import Epilogue
from emmy.ops.quantizing import quantize_input
from emmy.ops.scheduling import scheduled
from emmy.ops.weights import QuantizedWeight, as_codes, flatten

_FULL = 0.85  # of the SMs


def quantized_product(
    out: Array,
    bias: Array | None,
    x: Array,
    x_scales: Array | Tile | None,
    codes: Array,
    scales: Array | Tile | None,
    zeros: Array | None,
    minimums: Array | None,
    outer_scales: Array | None,
    outer_minimums: Array | None,
    *,
    x_form: Codes | None,
    form: Codes,
    in_integers: bool,
    BM: int = emmy.auto,
    BN: int = emmy.auto,
    BK: int = emmy.auto,
    epilogue: Epilogue | None = None,
) -> None:
    """out = x @ weight.T. Where `out` has three axes, out[s] is the product over the s-th share of K."""
    left = x if x_form is None else x_form.holding(x, x_scales)
    weight = form.holding(codes, scales, zeros, minimums, outer_scales, outer_minimums)
    for *share, rows, cols in gemm.tiles_of(out, BM, BN):
        start, stop = gemm.share_of(x.shape[1], BK, share[0], out.shape[0]) if share else (0, x.shape[1])
        acc = Sum(left, weight, rows, cols, in_integers=in_integers)
        for ks in emmy.tiles(start, stop, BK):
            acc.add(ks)
        total = acc.total() if out.dtype is emmy.i32 else acc.total().to(emmy.f32)
        out[*share, rows, cols] = gemm.finish(total, rows, cols, bias, epilogue).to(out.dtype)


@emmy.kernel
def reorder(x: Array, order: Array, out: Array) -> None:
    for *outer, rows, ks in gemm.tiles_of(out, 4, 256):
        out[*outer, rows, ks] = emmy.stack([x[*outer, rows.start + row, order[ks]] for row in range(rows.size)])


def multiply_weight(
    x: emmy.View, weight: QuantizedWeight, out: emmy.View, bias: emmy.View | None, epilogue: Epilogue | None
) -> None:
    """out = epilogue(x @ weight.T + bias), for checked views. `out` may overlap `x`."""
    if 0 in out.shape:
        return
    x, out = (x[None], out[None]) if x.ndim == 1 else (x, out)
    right = as_codes(flatten(weight)[0], {name: emmy.view(it, "`weight`") for name, it in weight.arrays().items()})
    rows = _as_rows(x, weight, is_overwritten=out.overlaps(x))
    left = quantize_input(rows, weight.kind, right.block[1]) if weight.quantize_inputs else rows
    tall = out.reshape(rows.shape[0], out.shape[-1])
    if tall is not None and (out.ndim == 2 or not (epilogue and epilogue.takes_spans)):
        multiply_codes(left, right, tall, bias, epilogue)
        return
    for number, index in enumerate(np.ndindex(out.shape[:-2])):
        own = slice(number * out.shape[-2], (number + 1) * out.shape[-2])
        part = left.holding(left.codes[own], left.scales[own]) if isinstance(left, Codes) else left[own]
        multiply_codes(part, right, out[index], bias, epilogue)


def _as_rows(x: emmy.View, weight: QuantizedWeight, is_overwritten: bool) -> emmy.View:
    """One matrix, with k in the weight's order."""
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    rows = x.reshape(shape)
    if rows is not None and weight.order is None and not is_overwritten:
        return rows if weight.quantize_inputs else gemm.fit_for_tma(rows, weight.shape[0], wants_k_major=False)
    rows = gemm.with_aligned_rows(shape, x.dtype, like=x)
    if weight.order is None:
        gemm.copy(x, rows.reshape(x.shape))
    else:
        reorder(x, weight.order, rows.reshape(x.shape))
    return rows


def multiply_codes(
    x: emmy.View | Codes, weight: Codes, out: emmy.View, bias: emmy.View | None, epilogue: Epilogue | None
) -> None:
    """out = epilogue(x @ weight.T + bias), for checked matrices that do not overlap `out`."""
    if 0 in out.shape:
        return
    left = x if isinstance(x, Codes) else None
    arrays = *((left.codes, left.scales) if left else (x, None)), *weight.arrays
    k = arrays[0].shape[1]
    if k == 0:
        gemm.sum_splits(None, out, bias, splits=0, epilogue=epilogue)
        return
    constants: dict[str, Any] = dict(x_form=left and left.holding(), form=weight.holding())
    constants |= dict(in_integers=sums_in_integers(left, weight, k), BK=fixed_step(left, weight) or emmy.auto)
    whole, for_shares = (scheduled(quantized_product, None, None, cluster) for cluster in (None, (1,)))

    def microseconds(partials: emmy.View | None) -> float:
        kernel, result = (whole, out) if partials is None else (for_shares, partials)
        return kernel.choose(result, None, *arrays, **constants).microseconds

    # Rating shares takes seconds, so it is spared where a cluster's own split already fills the card.
    target = emmy.target(like=out)
    is_full = target.has("clusters") and whole.choose(out, None, *arrays, **constants).blocks >= _FULL * target.sms
    splits = 1 if is_full or out.dtype is emmy.i32 else gemm.best_splits(microseconds, out, k, target)
    if splits > 1:
        partials = emmy.empty((splits, *out.shape), emmy.f32, like=out)
        for_shares(partials, None, *arrays, **constants)
        gemm.sum_splits(partials, out, bias, splits=splits, epilogue=epilogue)
    else:
        whole(out, bias, *arrays, epilogue=epilogue, **constants)
