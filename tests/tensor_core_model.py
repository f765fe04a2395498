"""A slow model of the tensor core, step by step as docs/numerics.md states it. It shares no code with Emmy's.

Values are f64, which holds every operand, product and block sum exactly.
"""

from fractions import Fraction
from typing import NamedTuple

import numpy as np


class Core(NamedTuple):
    products: int
    fraction_bits: int
    lowest_f32: int
    lowest_f16: int


HOPPER, AMPERE = Core(16, 25, -133, -21), Core(8, 24, -132, -20)
CORES = {"sm_80": AMPERE, "sm_86": AMPERE, "sm_89": AMPERE, "sm_90a": HOPPER, "sm_120": HOPPER}


def _exponents(values, smallest):
    return np.where(values == 0, -np.inf, np.maximum(np.frexp(values)[1] - 1, smallest))


def _truncate(values, exponent):
    return np.trunc(values / np.exp2(exponent)) * np.exp2(exponent)


@np.errstate(all="ignore")
def fused_block(x, y, c, core, smallest_input, half, result_bits=23):
    """c[..., M, N] + x[..., M, L] @ y[..., L, N], rounded to f16 if `half`."""
    x, y = x[..., :, None, :], np.swapaxes(y, -1, -2)[..., None, :, :]
    terms = np.concatenate([x * y, c[..., None]], -1)
    largest = (_exponents(x, smallest_input) + _exponents(y, smallest_input)).max(-1)
    largest = np.maximum(largest, _exponents(c, -14 if half else -126))
    largest = np.maximum(largest, core.lowest_f16 if half else core.lowest_f32)
    total = _truncate(terms, largest[..., None] - core.fraction_bits).sum(-1)
    if half:
        rounded = total.astype(np.float16)
    else:
        rounded = _truncate(total, np.maximum(_exponents(total, -126), -126) - result_bits).astype(np.float32)
    return np.where(np.isfinite(terms).all(-1), rounded.astype(np.float64) + 0.0, terms.sum(-1))


@np.errstate(all="ignore")
def steps(x, y, c, core, half=False):
    """Whole instructions along K, the last filled up with zeros. bf16 operands are any dtype but float16."""
    smallest_input = -14 if x.dtype == np.float16 else -126
    missing = -x.shape[-1] % 16
    x = np.concatenate([x.astype(np.float64), np.zeros((*x.shape[:-1], missing))], -1)
    y = np.concatenate([y.astype(np.float64), np.zeros((*y.shape[:-2], missing, y.shape[-1]))], -2)
    c = c.astype(np.float64)
    for k in range(0, x.shape[-1], core.products):
        c = fused_block(x[..., k : k + core.products], y[..., k : k + core.products, :], c, core, smallest_input, half)
    return c.astype(np.float16 if half else np.float32)


@np.errstate(all="ignore")
def product(x, y, core, accumulate="fp32", promote_every=64, acc=None):
    """acc + x @ y in one mode, with no rescue."""
    zeros = np.zeros((*x.shape[:-1], y.shape[-1]), np.float32)
    acc = zeros if acc is None else acc
    if accumulate != "hybrid":
        return steps(x, y, acc, core, half=accumulate == "fp16")
    for k in range(0, x.shape[-1], promote_every):
        acc = acc + steps(x[..., k : k + promote_every], y[..., k : k + promote_every, :], zeros, core, half=True)
    return acc


def fma_chain(x, y, c):
    """c + x · y for finite vectors of f32, rounding each exact step to nearest even."""
    for a, b in zip(x.tolist(), y.tolist(), strict=True):
        exact = Fraction(a) * Fraction(b) + Fraction(float(c))
        guess = np.float32(float(exact))
        near = [np.nextafter(guess, np.float32(-np.inf)), guess, np.nextafter(guess, np.float32(np.inf))]
        c = min(near, key=lambda value: (abs(Fraction(float(value)) - exact), value.view(np.uint32) & 1))
    return c


def assert_same_bits(result, expected):
    """Zeros must agree in sign. Any NaN equals any other."""
    assert result.dtype == expected.dtype and result.shape == expected.shape
    unsigned = f"u{result.itemsize}"
    differs = (result.view(unsigned) != expected.view(unsigned)) & ~(np.isnan(result) & np.isnan(expected))
    assert not differs.any(), (
        f"{differs.sum()} of {differs.size} differ: {result[differs][:4]} != {expected[differs][:4]}"
    )
