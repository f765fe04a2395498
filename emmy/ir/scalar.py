"""Numbers on the host: each dtype's rounding, and its bits in memory. Values travel in their dtype's carrier."""

from typing import Any

import numpy as np

from emmy.ir import minifloats
from emmy.ir.machine import Rounding
from emmy.ir.types import DType, bf16, bool_


def round_to(dtype: DType, values: Any) -> np.ndarray:
    """Numbers of any NumPy type, rounded or wrapped to `dtype`, in its carrier."""
    with np.errstate(all="ignore"):
        values = np.asarray(values).astype(dtype.carrier, copy=False)
        if dtype.format:
            return minifloats.decode(dtype, minifloats.nearest_code(dtype, values))
        if dtype.is_nibble:
            return np.asarray(values << 4 >> 4, dtype.carrier)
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
    return minifloats.encode(dtype, values) if dtype.format else values.view(f"u{dtype.bytes}")


def from_bits(dtype: DType, bits: Any) -> np.ndarray:
    bits = np.asarray(bits).astype(f"u{dtype.bytes}", copy=False)
    if dtype is bf16:
        return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)
    if dtype.format:
        return minifloats.decode(dtype, bits)
    return np.asarray(bits != 0) if dtype is bool_ else bits.view(dtype.carrier)


def from_memory(dtype: DType, stored: np.ndarray) -> np.ndarray:
    """The values of a host array, which shows a dtype that NumPy lacks as its bits."""
    return from_bits(dtype, stored) if dtype.is_carried else stored


def to_tf32(values: Any, rounding: Rounding | None) -> np.ndarray:
    """f32 with ten bits of fraction. With no rounding the others are cut off, as a tensor core does."""
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32)
    half = np.uint32(0xFFF) + (bits >> 13 & 1) if rounding == "rn" else np.uint32(0x1000 if rounding else 0)
    with np.errstate(over="ignore"):
        kept = np.asarray((bits + half) & np.uint32(0xFFFFE000)).view(np.float32)
    if rounding == "rna":  # which cuts a NaN's bits off too, so one that has only the lowest becomes Inf
        return np.where(np.isnan(values), to_tf32(values, None), kept)
    return np.where(np.isnan(values), np.float32("nan"), kept) if rounding else kept
