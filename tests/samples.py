"""Random arrays, and a check of a result against FP64 that allows its dtype's rounding and no more."""

import ml_dtypes
import numpy as np

F16, BF16, F32 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)


def normal(*shape, dtype=F16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(*shape, dtype=F16, seed=0):
    """Small enough that every product and sum is exact in every mode, so a test can ask for equality."""
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_rounded(result, exact, slack):
    """Each element is within half a unit in its last place of `exact`, plus `slack` for the f32 arithmetic."""
    assert result.shape == exact.shape
    limits = ml_dtypes.finfo(result.dtype)
    allowed = float(limits.eps) / 2 * np.abs(exact) + float(limits.smallest_subnormal) + slack
    excess = np.abs(wide(result) - exact) - allowed
    assert np.all(excess <= 0), f"{np.sum(~(excess <= 0))} wrong elements, the worst by {np.max(excess)}"
