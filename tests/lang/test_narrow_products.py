"""Products of FP8, FP4 and 8-bit integers."""

import math
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import emmy
from emmy import e2m1, i32
from emmy.hardware.targets import TARGETS
from emmy.numerics import error_bound
from emmy.runtime.jit.devices import forget_resolved

pytestmark = pytest.mark.sampled(3)

ml = pytest.importorskip("ml_dtypes")
E4M3, E5M2, E8M0 = ml.float8_e4m3fn, ml.float8_e5m2, ml.float8_e8m0fnu


@emmy.kernel
def matmul(a, b, c, *, BM=64, BN=32, BK=128):
    for rows, cols in emmy.grid(c.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN), c.dtype)
        for ks in emmy.tiles(a.shape[1], BK):
            acc += a[rows, ks] @ b[ks, cols]
        c[rows, cols] = acc


@emmy.kernel
def scaled(a, b, a_scales, b_scales, c, *, group, BM=64, BN=32, BK=128):
    """`b` is [N, K]. Bytes hold two e2m1."""
    packing = 2 if a.dtype is emmy.u8 else 1
    for rows, cols in emmy.grid(c.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN))
        for step in emmy.range(emmy.cdiv(a.shape[1] * packing, BK)):
            ks, groups = (emmy.span(step * (BK // each), BK // each) for each in (packing, group))
            x, y = (it.bitcast(e2m1) if packing == 2 else it for it in (a[rows, ks], b[cols, ks]))
            acc += emmy.mma(x, y.T, x_scale=a_scales[rows, groups], y_scale=b_scales[cols, groups].T)
        c[rows, cols] = acc


def operands(left, right, m=70, n=40, k=304, scale=4, seed=0):
    """K is contiguous in both."""
    rng = np.random.default_rng(seed)

    def draw(rows, dtype):
        if np.dtype(dtype).kind in "iu":
            return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (rows, k), dtype, endpoint=True)
        return (rng.standard_normal((rows, k)) * scale * rng.choice([1, 1 / 64], (rows, k))).astype(dtype)

    return draw(m, left), draw(n, right).T


def product(a, b, dtype=np.float32, **constants):
    c = np.zeros((len(a), b.shape[1]), dtype)
    matmul(a, b, c, **constants)
    return c


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def as_on_the_cpu(run):
    found, options = run(), emmy.current_options()
    if options.card and options.card.target.tensor_core != options.target.tensor_core:
        return found  # another card's schedule widens, and so has this card's 16-bit arithmetic
    # On a card that lacks the target's instructions, its schedule widens, and so must the CPU.
    with mock.patch.dict(TARGETS, {options.target.name: options.target}), emmy.options(device="cpu"):
        forget_resolved()
        expected = run()
    forget_resolved()
    np.testing.assert_array_equal(found, expected)
    return found


@pytest.mark.parametrize("left, right", [(np.int8, np.int8), (np.uint8, np.int8), (np.uint8, np.uint8)])
def test_integers_are_exact(device, left, right):
    a, b = operands(left, right, k=1200)
    a[0], b[:, 0] = np.iinfo(left).max, np.iinfo(right).max  # beyond what f32 holds
    np.testing.assert_array_equal(product(a, b, np.int32), exact(a, b))


@pytest.mark.parametrize("constants", [dict(BM=16, BN=64), dict(BM=24, BN=40, BK=48)], ids=str)
def test_integers_in_any_tile_and_order(device, constants):
    a, b = operands(np.int8, np.uint8)
    for x, y in ((a, b), (a.T.copy().T, b.copy())):
        np.testing.assert_array_equal(product(x, y, **constants), exact(a, b))


@pytest.mark.parametrize(
    "left, right, constants, options",
    [
        (E4M3, E4M3, {}, {}),
        (E4M3, E5M2, dict(BM=16, BN=64), {}),
        (E5M2, E4M3, dict(BK=64), {}),
        (E5M2, E5M2, dict(BK=256), {}),
        (E4M3, E4M3, dict(BM=24, BN=24, BK=48), {}),
        (E4M3, E4M3, {}, dict(warps=2)),
        (E4M3, E4M3, {}, dict(accumulate="hybrid")),
        (E4M3, E5M2, dict(BK=32), dict(accumulate="hybrid", promote_every=32)),
        (E4M3, E4M3, {}, dict(accumulate="fp16")),
    ],
)
def test_fp8_has_the_cpus_bits_within_the_bound(device, left, right, constants, options):
    a, b = operands(left, right)
    with emmy.options(**options):
        found = as_on_the_cpu(lambda: product(a, b, **constants))
        assert (np.abs(found - exact(a, b)) <= error_bound(a, b)).all()
    assert np.abs(found - exact(a, b)).max() < 0.01 * np.abs(found).max()


@pytest.mark.parametrize("pair", ["e4m3_e4m3", "e4m3_e5m2", "e5m2_e4m3", "e5m2_e5m2", "i8_i8", "u8_i8"])
@pytest.mark.parametrize("name", ["cpu", "sim"])
def test_the_bits_that_an_h100s_wgmma_gave(name, pair):
    """Half of the rows have any finite codes, and half are normal. It is `matmul` with K = 256."""
    dtypes = dict(e4m3=E4M3, e5m2=E5M2, i8=np.int8, u8=np.uint8)
    with np.load(Path(__file__).parents[1] / "data" / "narrow_h100.npz") as capture:
        a, b = (capture[f"{pair}_{side}"].view(dtypes[it]) for side, it in zip("ab", pair.split("_"), strict=True))
        expected = capture[f"{pair}_d"]
    with emmy.options(device=name, target="sm_90a"):
        assert product(a, b.T, expected.dtype, BN=16).tobytes() == expected.tobytes()


def test_fp8_across_k(device):
    a, b = operands(E4M3, E4M3, n=48)
    found = as_on_the_cpu(lambda: product(a, b.copy()))
    assert (np.abs(found - exact(a, b)) <= error_bound(a, b)).all()


def test_a_hybrid_overflow_is_rescued(device):
    a, b = operands(E4M3, E4M3)
    a[3], b[:, 5] = 448, 448
    with emmy.options(accumulate="hybrid"):
        found = as_on_the_cpu(lambda: product(a, b))
        assert (np.abs(found - exact(a, b)) <= error_bound(a, b)).all() and np.isfinite(error_bound(a, b)).all()


def test_nan_and_infinity_come_through(device):
    a, b = operands(E4M3, E5M2)
    a[1, 7], b[9, 2] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = exact(a, b)
    found, is_special = product(a, b), ~np.isfinite(expected)
    np.testing.assert_array_equal(found[is_special], expected[is_special])
    assert np.isfinite(found[~is_special]).all()


def exponent(x, lowest):
    return max(math.frexp(x)[1] - 1, lowest)


def fused(c, terms, fraction_bits, kept_bits):
    """In rationals. Each term comes with its exponent."""
    terms = [*terms, (c, exponent(c, -126))] if c else terms
    unit = Fraction(2) ** (max((it for _, it in terms), default=0) - fraction_bits)
    total = sum(int(Fraction(value) / unit) for value, _ in terms) * unit
    last = Fraction(2) ** (exponent(total, -126) - kept_bits)
    return float(int(total / last) * last)


@pytest.mark.parametrize(
    "target, block, bits, kept", [("sm_89", 16, 13, 13), ("sm_90a", 32, 13, 13), ("sm_120", 32, 25, 23)]
)
def test_fp8_follows_the_published_model(target, block, bits, kept):
    a, b = operands(E4M3, E5M2, m=64, n=32, k=384)
    with emmy.options(device="cpu", target=target):
        found, other_tiles = product(a, b), product(a, b, BM=128, BK=64)
    np.testing.assert_array_equal(found, other_tiles)
    period = 128 if kept == 13 else 384
    for m, n in zip(range(0, 64, 2), range(32), strict=True):
        pairs = zip(a[m].astype(float), b[:, n].astype(float), strict=True)
        terms, total = [(x * y, exponent(x, -6) + exponent(y, -14)) for x, y in pairs], np.float32(0)
        for start in range(0, 384, period):
            partial = 0.0
            for k in range(start, start + period, block):
                partial = fused(partial, [term for term in terms[k : k + block] if term[0]], bits, kept)
            total += np.float32(partial)
        assert found[m, n] == total


def test_promotion_mends_a_long_sum():
    a, b = (np.abs(it) for it in operands(E4M3, E4M3, m=64, n=32, k=16384))
    errors = []
    for period in (64, 8192):
        with emmy.options(device="cpu", target="sm_90a", promote_every=period):
            errors.append(np.abs(product(a, b) / exact(a, b) - 1).max())
    assert errors[0] < 2**-9 and errors[1] > 20 * errors[0]  # four instructions lose 2^-13 and a little each


def block_operands(values, scales, group, k=256):
    rng, (a, b) = np.random.default_rng(2), operands(values, values, k=k // (2 if values is np.uint8 else 1))
    factors = [np.exp2(rng.uniform(-5, 5, (rows, k // group))).astype(scales) for rows in (len(a), b.shape[1])]
    return a, b.T, *factors


def dequantised(codes, scales):
    if codes.dtype == np.uint8:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1).view(ml.float4_e2m1fn)
    return codes.astype(np.float64) * np.repeat(scales.astype(np.float64), codes.shape[1] // scales.shape[1], 1)


def scaled_product(a, b, a_scales, b_scales, **constants):
    c = np.zeros((len(a), len(b)), np.float32)
    scaled(a, b, a_scales, b_scales, c, **constants)
    return c


BLOCK_FORMATS = {"MXFP8": (E4M3, E8M0, 32), "MXFP4": (np.uint8, E8M0, 32), "NVFP4": (np.uint8, E4M3, 16)}
OTHER_FORMATS = {"FP8": (E4M3, np.float32, 128), "halves": (E4M3, np.float32, 64), "int8": (np.int8, np.float16, 32)}
OTHER_FORMATS |= {
    "short groups": (E5M2, np.float32, 16),
    "FP4": (np.uint8, E4M3, 64),
    "f16": (np.float16, np.float32, 64),
}


@pytest.mark.parametrize("name", [*BLOCK_FORMATS, *OTHER_FORMATS])
def test_scales(device, name):
    values, scales, group = (BLOCK_FORMATS | OTHER_FORMATS)[name]
    a, b, a_scales, b_scales = arrays = block_operands(values, scales, group)
    found = as_on_the_cpu(lambda: scaled_product(*arrays, group=group))
    x, y = dequantised(a, a_scales), dequantised(b, b_scales).T
    keeps_13_bits = name in OTHER_FORMATS and values in (E4M3, E5M2)
    assert (np.abs(found - x @ y) <= (2.0**-10 if keeps_13_bits else 2.0**-19) * np.abs(x) @ np.abs(y)).all()


def test_e4m3_scales_of_fp4_have_no_sign(device):
    for group in (16, 64):
        a, b, a_scales, b_scales = block_operands(np.uint8, E4M3, group, k=128)
        results = [scaled_product(a, b, it, b_scales, group=group) for it in (a_scales, -a_scales)]
        np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_block_scales_follow_the_published_model(name):
    values, scales, group = BLOCK_FORMATS[name]
    a, b, a_scales, b_scales = arrays = block_operands(values, scales, group, k=128)
    with emmy.options(device="cpu", target="sm_120"):
        found = scaled_product(*arrays, group=group)
    run, bits, block = (16, 35, 4) if values is np.uint8 else (1, 25, 32)
    for m in range(40):
        terms = []
        products = dequantised(a, a_scales)[m] * dequantised(b, b_scales)[m]
        for k in range(0, 128, run):
            power = sum(exponent(float(it[m, k // group]), -6 if scales is E4M3 else -127) for it in arrays[2:])
            power += sum(exponent(float(it[m, k]), -6) for it in (a, b)) if run == 1 else 0
            terms.append((products[k : k + run].sum(), power))
        total = 0.0
        for first in range(0, len(terms), block):
            total = fused(total, [it for it in terms[first : first + block] if it[0] or run > 1], bits, 23)
        assert found[m, m] == total


@emmy.kernel
def once(a, b, c, *, function):
    for _ in emmy.grid(1):
        c[...] = function(a[...], b[...])


def test_nibbles_batches_and_plain_scales(device):
    a, b = (it.reshape(2, 16, 32) for it in (operands(np.uint8, np.uint8, m=32, k=32, seed=n)[0] for n in (0, 1)))

    def check(function, left, right, factor=1):
        c = np.zeros((2, 16, 16), np.float32)
        once(a, b, c, function=lambda x, y: function(x.bitcast(left[0]), y.bitcast(right[0]).transpose(0, 2, 1)))
        x, y = (np.stack([it & 15, it >> 4], -1).reshape(2, 16, 64) for it in (a, b))
        np.testing.assert_array_equal(c, exact(x.view(left[1]), y.view(right[1]).mT) * factor)

    fp4, i4, u4 = (e2m1, ml.float4_e2m1fn), (emmy.i4, ml.int4), (emmy.u4, ml.uint4)
    check(lambda x, y: emmy.mma(x, y, out_dtype=i32), i4, u4)
    check(lambda x, y: x @ y, fp4, fp4)
    check(lambda x, y: emmy.mma(x, y.to(emmy.e4m3), x_scale=0.5, y_scale=emmy.full((1, 16), 3.0)), fp4, fp4, 1.5)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x, y: emmy.mma(x, y, out_dtype=i32), "out_dtype must be"),
        (lambda x, y: emmy.mma(x, y, out_dtype=emmy.f16), "out_dtype must be"),
        (lambda x, y: emmy.mma(x, y, x_scale=emmy.full((32, 3), 1.0)), r"x_scale has shape \(32, 3\).*\[32, 32 / G\]"),
        (lambda x, y: emmy.mma(x, y, y_scale=emmy.full((32,), 1.0)), r"y_scale has shape.*\[32 / G, 32\]"),
        (lambda x, y: emmy.mma(x, y, x_scale=x.bitcast(emmy.u8)), "bitcast\\(emmy.e8m0\\)"),
        (lambda x, y: x @ y.to(emmy.f16), "one dtype"),
        (lambda x, y: x.to(emmy.e8m0) @ y.to(emmy.e8m0), "e8m0 is for scales"),
        (lambda x, y: emmy.mma_hybrid(x, y, 48), "multiple of 32"),
    ],
)
def test_mistakes(function, message):
    a = np.zeros((32, 32), E4M3)
    with pytest.raises(emmy.EmmyError, match=message):
        once(a, a, np.zeros((32, 32), np.float32), function=function)


def test_a_card_without_the_instruction_widens_exactly():
    a, b = operands(E4M3, E5M2)
    with emmy.options(device="sim", target="sm_86"):
        np.testing.assert_array_equal(product(a, b), product(a.astype(np.float16), b.astype(np.float16)))
        assert "widened exactly to f16" in matmul.compile(a, b, np.zeros((70, 40), np.float32)).explain()
