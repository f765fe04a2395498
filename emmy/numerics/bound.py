"""A proven bound on the error of each element of a product. `docs/numerics.md` has the proof, and these symbols."""

import math
from typing import Any, NamedTuple

import numpy as np

from emmy.errors import entry_point
from emmy.hardware.products import CHUNK_MULTIPLE, find_product, format_of, warp_product
from emmy.ir.machine import TensorCore
from emmy.ir.types import DType, f16, f32, i32
from emmy.numerics.operands import as_kind_of, factors, in_fp64
from emmy.runtime.jit.devices import current_options
from emmy.settings import Settings

_ROUNDS_TO_INF_IN_TF32 = 2.0**128 - 2.0**116
_SLAB = 64  # the running sum is looked at after each this many products
_LARGEST_F16, _LARGEST_F32 = 65504.0, float(np.finfo(np.float32).max)


class _Products(NamedTuple):
    """What the bound needs to know of each element's products."""

    nonzero: np.ndarray  # N: how many are not zero
    magnitude: np.ndarray  # S: the sum of their magnitudes
    aligned_magnitude: np.ndarray  # Ŝ: the same, with a subnormal operand counted as the smallest normal number
    reach: np.ndarray  # H: no exact partial sum has a greater magnitude


class _Step(NamedTuple):
    """A step that adds n products to c is off by at most (u + n·τ)·M + λ·Ŝ + n·ν, where M bounds c and the sum."""

    rounding: float  # u
    truncation: float  # τ
    alignment: float  # λ
    underflow: float  # ν


_FMA = _Step(2.0**-24, 0.0, 0.0, 2.0**-150)


@entry_point
def error_bound(a: Any, b: Any, *, any_order: bool = False) -> Any:
    """A bound on |computed − exact| for each element of a @ b, accumulated under the current options into f32.

    It holds for `emmy.ops.matmul(a, b, out_dtype=emmy.f32)`, and for any kernel that goes along K in order, whatever
    its tiles and splits. With `any_order` it is larger, and holds however a kernel groups and orders the products.
    Shapes are those of `numpy.matmul`. The result is an f32 array of `a`'s kind. It is inf where an operand is not
    finite, or an overflow that nothing rescues cannot be ruled out.
    """
    a, b = factors(a, b)
    x, y = np.atleast_2d(in_fp64(a)), in_fp64(b if b.ndim > 1 else b[:, None])
    settings = current_options(like=a)
    in_tf32 = a.dtype is f32 and settings.f32_products == "tf32"
    finite_x, finite_y = (np.abs(it) < (_ROUNDS_TO_INF_IN_TF32 if in_tf32 else np.inf) for it in (x, y))
    products = _survey(np.where(finite_x, x, 0), np.where(finite_y, y, 0), (a.dtype, b.dtype), any_order)
    with np.errstate(over="ignore", invalid="ignore"):
        format = format_of(a.dtype, b.dtype)
        bound = _bound_in_tf32(products, settings) if in_tf32 else _bound(products, format, settings)
        bound = _round_up(np.where(finite_x.all(-1)[..., None] & finite_y.all(-2)[..., None, :], bound, np.inf))
    vector_axes = tuple(axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1)
    return as_kind_of(a, bound.squeeze(vector_axes))


def _survey(x: np.ndarray, y: np.ndarray, dtypes: tuple[DType, DType], any_order: bool) -> _Products:
    nonzero = np.abs(np.sign(x)) @ np.abs(np.sign(y))
    magnitude, running, highest, lowest = (np.zeros_like(nonzero) for _ in range(4))
    for k in range(0, x.shape[-1], _SLAB):
        left, right = x[..., k : k + _SLAB], y[..., k : k + _SLAB, :]
        total, size = left @ right, np.abs(left) @ np.abs(right)
        # Within the slab, the running sum can rise by its positive products at most, and fall by its negative ones.
        np.maximum(highest, running + (total + size) / 2, out=highest)
        np.minimum(lowest, running + (total - size) / 2, out=lowest)
        running += total
        magnitude += size
    reach = (magnitude + np.abs(running)) / 2
    if not any_order:
        reach = np.minimum(reach, highest - lowest)

    least = [2.0**dtype.lowest_exponent if dtype.is_float else 1 for dtype in dtypes]
    x, y = (np.where(it == 0, 0, np.maximum(np.abs(it), low)) for it, low in zip((x, y), least, strict=True))
    return _Products(nonzero, magnitude, x @ y, reach + _fp64_slack(nonzero, magnitude))


def _bound_in_tf32(products: _Products, settings: Settings) -> np.ndarray:
    """Rounding the operands moves every sum by at most R. The rest is the bound on the rounded operands' product."""
    moved = (2.0**-10 + 2.0**-22) * products.aligned_magnitude  # R
    return moved + _bound(_Products(products.nonzero, *(it + moved for it in products[1:])), "tf32", settings)


def _bound(products: _Products, format: str, settings: Settings) -> np.ndarray:
    """A narrow product may be widened to f16, so its f32 steps are taken as no better than those."""
    target, row = settings.target, find_product(settings.target, format, f32)
    in_f16 = find_product(target, format, f16) if settings.accumulate != "fp32" else None
    accumulate = settings.accumulate if in_f16 else "fp32"
    core = (row if row and not row.loses_bits else warp_product(target, "f16", f32)).arithmetic
    nonzero, magnitude, aligned_magnitude, reach = products
    step = _FMA if core is None or find_product(target, format, i32) else _fused_block(core, f32)
    local = step.rounding * magnitude + step.alignment * aligned_magnitude + nonzero * step.underflow
    for short in (row, in_f16):  # a hybrid sum that overflows is done again by the first
        if short and short.arithmetic and short.loses_bits:
            period = math.inf if accumulate == "fp16" else settings.promote_every * short.k // CHUNK_MULTIPLE
            local += _error_in_chunks(products, short.arithmetic, short.sums, period)
    bound = _grown(nonzero * (step.rounding + step.truncation), reach, local) + _fp64_slack(nonzero, magnitude)
    return np.where(reach + bound < (_LARGEST_F16 if accumulate == "fp16" else _LARGEST_F32), bound, np.inf)


def _fused_block(core: TensorCore, result: DType) -> _Step:
    # f16 rounds to nearest, and f32 toward zero.
    rounding, smallest_normal = (2.0**-11, 2.0**-14) if result is f16 else (2.0**-core.kept_bits, 2.0**-126)
    truncation = (1 + rounding) * 2.0**-core.fraction_bits
    return _Step(rounding, truncation, core.products * truncation, (truncation + rounding) * smallest_normal)


def _error_in_chunks(products: _Products, core: TensorCore, sums: DType, promote_every: float) -> np.ndarray:
    """The errors of all chunks together: the least of three bounds."""
    nonzero, magnitude, aligned_magnitude, reach = products
    step = _fused_block(core, sums)
    local = step.alignment * aligned_magnitude + nonzero * step.underflow
    blocks, terms = np.minimum(nonzero, promote_every / core.products), np.minimum(nonzero, promote_every)
    by_chunk = _grown(blocks * step.rounding + terms * step.truncation, magnitude, local)
    by_reach = _grown(nonzero * (step.rounding + step.truncation), reach, local)
    by_losing_all = magnitude + local
    return np.fmin(np.fmin(by_chunk, by_reach), by_losing_all)


def _grown(rate: np.ndarray, reach: np.ndarray, local: np.ndarray) -> np.ndarray:
    """The growth lemma: (e^Θ − 1)·H + e^Θ·W."""
    return np.expm1(rate) * reach + np.exp(rate) * local


def _fp64_slack(nonzero: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
    """More than the error of a sum of the products in FP64, be it ours or that of the caller's reference."""
    return 2.0**-50 * nonzero * magnitude


def _round_up(bound: np.ndarray) -> np.ndarray:
    bound = bound * (1 + 2.0**-20)  # for the rounding of the bound's own arithmetic
    nearest = bound.astype(np.float32)
    return np.where(nearest < bound, np.nextafter(nearest, np.float32("inf")), nearest)
