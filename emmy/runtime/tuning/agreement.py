"""Whether two candidates gave the same result, up to rounding."""

from __future__ import annotations

import math

import numpy as np

from emmy.ir.scalar import from_memory
from emmy.ir.types import DType, bf16, e4m3, e5m2, e8m0, f16, f32

# A few units in the last place. An f32 result gets more, since it is often a sum of terms rounded to 16 bits.
# An 8-bit float gets one.
TOLERANCES = {f32: 1e-3, f16: 4e-3, bf16: 3e-2, e4m3: 0.125, e5m2: 0.25, e8m0: 1.0}


def disagreement(result: np.ndarray, reference: np.ndarray, dtype: DType, tolerance: float | None) -> str | None:
    """How they differ, or None. Both hold bf16 and FP8 as bits. The measures are those of `emmy.testing.compare`."""
    bits = f"u{dtype.bytes}"
    differs = result.view(bits) != reference.view(bits)
    if not differs.any():
        return None
    if not dtype.is_float:
        return f"in {differs.sum()} of {differs.size} elements"
    result, reference = _widened(result, dtype), _widened(reference, dtype)
    finite = np.isfinite(reference) & np.isfinite(result)
    if not np.array_equal(result[~finite], reference[~finite], equal_nan=True):
        return "in which elements are infinite, NaN or not written"
    reference = reference[finite]
    difference = result[finite] - reference
    error = max(_size(difference, order) / (_size(reference, order) or 1.0) for order in (2, math.inf))
    tolerance = TOLERANCES[dtype] if tolerance is None else tolerance
    return None if error <= tolerance else f"by {error:.1e}, against a tolerance of {tolerance:.1e}"


def _widened(array: np.ndarray, dtype: DType) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return from_memory(dtype, array).astype(np.float64)


def _size(vector: np.ndarray, order: float) -> float:
    return float(np.linalg.norm(vector, order)) if vector.size else 0.0
