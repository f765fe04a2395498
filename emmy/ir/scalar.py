"""What each element-wise operation means, on NumPy arrays.

Constant folding, launch formulas, the interpreter and the simulator all call `evaluate`. Values travel in their
dtype's carrier. Every float operation rounds once, to nearest even, and nothing is contracted into an FMA.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emmy.ir.types import DType, bf16, bool_, f16, f32

# These three stand for the GPU's approximate instructions, and agree with them only to about two ulps.
APPROXIMATE = frozenset({"exp2", "rsqrt", "rcp"})
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
_SMALLEST_NORMAL = np.float32(2.0**-126)


def round_to(dtype: DType, values: Any) -> np.ndarray:
    """Numbers of any NumPy type, rounded or wrapped to `dtype`, in its carrier."""
    with np.errstate(all="ignore"):
        values = np.asarray(values).astype(dtype.carrier, copy=False)
        if dtype is not bf16:
            return values
        bits = values.view(np.uint32)
        rounded = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) & np.uint32(0xFFFF0000)
        return np.where(np.isnan(values), np.float32("nan"), np.asarray(rounded).view(np.float32))


def to_bits(dtype: DType, values: Any) -> np.ndarray:
    """Carrier values as the unsigned integers that memory holds."""
    values = np.asarray(values, dtype.carrier)
    if dtype is bf16:
        return np.asarray(values.view(np.uint32) >> 16).astype(np.uint16)
    return values.view(f"u{dtype.bytes}")


def from_bits(dtype: DType, bits: Any) -> np.ndarray:
    bits = np.asarray(bits).astype(f"u{dtype.bytes}", copy=False)
    if dtype is bf16:
        return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)
    return np.asarray(bits != 0) if dtype is bool_ else bits.view(dtype.carrier)


def _cast(source: DType, dtype: DType, x: np.ndarray) -> np.ndarray:
    if source.is_float and dtype.is_integer:  # truncates and saturates; NaN gives 0
        low, high = dtype.limits
        wide = np.nan_to_num(x.astype(np.float64), nan=0.0)
        inside = np.where((wide > low) & (wide < high), wide, 0).astype(dtype.carrier)
        return np.where(wide >= high, dtype.carrier.type(high), np.where(wide <= low, dtype.carrier.type(low), inside))
    return round_to(dtype, x.astype(np.float32) if dtype in (f16, bf16) else x)


def _fma(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    product, addend = x.astype(np.float64) * y, z.astype(np.float64)
    total = np.asarray(product + addend)
    # Round the f64 sum to odd, so that the second rounding, to f32, gives what a single one would.
    virtual = total - product
    error = (product - (total - virtual)) + (addend - virtual)
    inexact_and_even = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, error)), total)


def _extreme(pick: np.ufunc, zero_sign: np.ufunc) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def extreme(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f":
            return pick(x, y)
        zero = np.where(zero_sign(np.signbit(x), np.signbit(y)), np.float32(-0.0), np.float32(0.0))
        return np.where((x == 0) & (y == 0), zero, pick(x, y))  # -0 is below +0, as on the GPU

    return extreme


def _flush(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < _SMALLEST_NORMAL, np.copysign(np.float32(0), x), x)


MEANINGS: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "floor": np.floor,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x.astype(np.float64)),
    "exp2": lambda x: _flush(np.exp2(x.astype(np.float64))),
    "rcp": lambda x: _flush(1 / _flush(x)),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,  # x // 0 and x % 0 are 0
    "mod": np.mod,
    "udiv": np.floor_divide,  # for x >= 0 and y > 0 only
    "urem": np.mod,
    "min": _extreme(np.minimum, np.logical_or),  # a NaN wins
    "max": _extreme(np.maximum, np.logical_and),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,  # a count outside the type's width shifts every bit out
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "select": np.where,
    "fma": _fma,
}
ELEMENTWISE = frozenset(MEANINGS) | {"cast", "bitcast"}


def evaluate(kind: str, dtype: DType, source: DType, operands: Sequence[Any]) -> np.ndarray:
    """`dtype` is the result's type, and `source` that of the first operand."""
    arrays = [np.asarray(operand) for operand in operands]
    with np.errstate(all="ignore"):
        if kind == "cast":
            return _cast(source, dtype, arrays[0])
        if kind == "bitcast":
            return from_bits(dtype, to_bits(source, arrays[0]))
        if kind == "select":
            return np.where(*arrays)
        if source is f16:
            arrays = [array.astype(f32.carrier) for array in arrays]
        return round_to(dtype, MEANINGS[kind](*arrays))
