"""The arithmetic of the block-scaled instructions. Their terms can pass f32's range, so this works in f64.

FP8 is a fused block of 32 products, with the scales' exponents added to each. FP4 first sums 16 products exactly, and
four such sums are the terms of a block, each at the exponent of its two scales.
"""

import numpy as np

from emmy.ir.machine import ProductInstruction
from emmy.ir.scalar import from_bits
from emmy.ir.types import DType, e2m1, f32

_EXACT_RUN = 16
_NO_EXPONENT = -1000


def multiply_scaled(
    x: np.ndarray, y: np.ndarray, acc: np.ndarray, row: ProductInstruction, x_scales: np.ndarray, y_scales: np.ndarray
) -> np.ndarray:
    assert row.scales is not None and row.arithmetic is not None
    core, run = row.arithmetic, _EXACT_RUN if row.is_packed else 1
    left, right = (
        _Side(values, np.abs(scales), dtype, row.scales.dtype, run)
        for values, scales, dtype in zip((x, y.mT), (x_scales, y_scales.mT), row.factors, strict=True)
    )
    count, total = core.products // run, acc
    with np.errstate(all="ignore"):
        for first in range(0, left.values.shape[-2], count):
            own = slice(first, first + count)
            terms = np.einsum("...mtr,...ntr->...mnt", left.values[..., own, :], right.values[..., own, :])
            exponents = left.exponents[..., :, None, own] + right.exponents[..., None, :, own]
            largest = np.maximum(np.maximum(exponents.max(-1), _exponent(total, f32)), core.lowest_exponent_f32)
            unit = np.ldexp(1.0, largest - core.fraction_bits)
            total = _toward_zero((np.trunc(terms / unit[..., None]).sum(-1) + np.trunc(total / unit)) * unit)
    return total


class _Side:
    """Scaled values as [..., row, term, k within it], and each term's exponent."""

    def __init__(self, values: np.ndarray, scales: np.ndarray, dtype: DType, scale_dtype: DType, run: int) -> None:
        if run > 1:
            values = from_bits(e2m1, np.stack([values & 15, values >> 4], -1))
        values = values.reshape(*scales.shape[:-1], -1, run).astype(np.float64)
        scales = np.repeat(scales, values.shape[-2] // scales.shape[-1], -1).astype(np.float64)
        self.values = values * scales[..., None]
        self.exponents = _exponent(scales, scale_dtype) + (0 if run > 1 else _exponent(values[..., 0], dtype))


def _exponent(x: np.ndarray, dtype: DType) -> np.ndarray:
    return np.where(x == 0, _NO_EXPONENT, np.maximum(np.frexp(x)[1] - 1, dtype.lowest_exponent))


def _toward_zero(exact: np.ndarray) -> np.ndarray:
    """As f32. An overflow is Inf, and -0 becomes +0."""
    nearest = exact.astype(np.float32)
    steps_back = (np.abs(nearest) > np.abs(exact)) & (np.abs(exact) < 2.0**128)
    return np.where(steps_back, np.nextafter(nearest, np.float32(0)), nearest) + np.float32(0)
