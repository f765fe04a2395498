"""Floats of eight and four bits on the host: the value of each code, and the code of each value.

e4m3 has no infinity and one NaN of each sign, e5m2 is the high byte of an f16, e8m0 is an unsigned power of two or NaN,
and e2m1 has only finite values. A NaN's f32 keeps its code's bits, so that a copy changes none.
"""

import functools

import numpy as np

from emmy.ir.types import DType, e2m1, e4m3, e5m2, e8m0

NAN_CODES = {e4m3: 0x7F, e5m2: 0x7F, e8m0: 0xFF, e2m1: 0x7}  # what the card makes of a NaN


@functools.cache
def _values(dtype: DType) -> np.ndarray:
    assert dtype.format is not None
    fraction_bits, lowest, largest = dtype.format
    if dtype is e8m0:
        return np.append(np.ldexp(1.0, np.arange(255) + lowest), np.nan).astype(np.float32)
    exponent, fraction = np.divmod(np.arange(1 << dtype.width - 1), 1 << fraction_bits)
    sizes = np.ldexp((exponent > 0) + fraction / 2**fraction_bits, np.maximum(exponent, 1) - 1 + lowest)
    bits = np.where(
        sizes > largest, 0xFF << 23 | fraction << 23 - fraction_bits, sizes.astype(np.float32).view(np.uint32)
    )
    return np.resize(np.append(bits, bits | 1 << 31).astype(np.uint32), 256).view(np.float32)


@functools.cache
def _codes(dtype: DType) -> np.ndarray:
    """By the high half of an f32, which tells all the values apart."""
    codes = np.full(1 << 16, NAN_CODES[dtype], np.uint8)
    codes[0] = 0  # e8m0 has no zero, and memory that is filled with zeros holds its least
    codes[_values(dtype)[: 1 << dtype.width].view(np.uint32) >> 16] = np.arange(1 << dtype.width)
    return codes


def decode(dtype: DType, codes: np.ndarray) -> np.ndarray:
    return np.asarray(_values(dtype).take(codes))


def encode(dtype: DType, values: np.ndarray) -> np.ndarray:
    """Of f32 values that `dtype` holds."""
    return np.asarray(_codes(dtype).take(values.view(np.uint32) >> 16))


def nearest_code(dtype: DType, values: np.ndarray) -> np.ndarray:
    """Of any f32. It saturates, and a tie goes to the even code. e8m0 takes the magnitude, and rounds a tie up."""
    assert dtype.format is not None
    fraction_bits, lowest, largest = dtype.format
    is_nan = np.isnan(values)
    size = np.minimum(np.abs(np.where(is_nan, 0, values)), np.float32(largest)).astype(np.float64)
    exponent = np.frexp(np.maximum(size, 2.0**lowest))[1] - 1
    steps = np.rint(np.ldexp(size, fraction_bits - exponent)).astype(np.int32)
    codes = (exponent - lowest << fraction_bits) + steps
    codes = np.maximum(codes - 1, 0) if dtype is e8m0 else codes | np.signbit(values) << dtype.width - 1
    return np.where(is_nan, NAN_CODES[dtype], codes).astype(np.uint8)
