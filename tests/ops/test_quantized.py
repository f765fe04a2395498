"""Quantised weights and products, against each format's definition in NumPy."""

import dataclasses

import numpy as np
import pytest

import emmy
from emmy.ops import QuantizedWeight, linear, quantize, scaled_matmul
from emmy.testing import assert_close, compare

pytestmark = pytest.mark.sampled(3)

ml_dtypes = pytest.importorskip("ml_dtypes")
E4M3, E5M2, E8M0, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu, ml_dtypes.bfloat16
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
FORMATS = ("int4", "int8", "fp8", "mxfp4", "nvfp4")


def normal(*shape, dtype=np.float16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def spread(entries, block, shape):
    return np.repeat(np.repeat(entries.astype(np.float32), block[0], 0), block[1], 1)[: shape[0], : shape[1]]


def by_definition(w):
    codes = w.codes
    if w.kind in ("int4", "fp4"):
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(w.shape)
    levels = E2M1[codes] if w.kind == "fp4" else codes.astype(np.float32)
    zeros = 8 * (w.kind == "int4") if w.zeros is None else w.zeros
    levels = levels - (zeros if isinstance(zeros, int) else spread(zeros, w.block, w.shape))

    def both_levels(inner, outer, combine=np.multiply):
        inner = spread(inner, w.block, w.shape)
        return inner if outer is None else combine(inner, spread(outer, np.array(w.shape) // outer.shape, w.shape))

    values = levels * both_levels(w.scales, w.outer_scales, np.divide if w.outer_divides else np.multiply)
    if w.minimums is not None:
        values = values - both_levels(w.minimums, w.outer_minimums)
    return values if w.order is None else values[:, np.argsort(w.order)]


def stored(name, n=40, k=512):
    """Random codes in the layout of a checkpoint format."""
    random = np.random.default_rng(1)

    def integers(low, high, count, dtype=np.uint8):
        return random.integers(low, high, (n, count)).astype(dtype)

    def scales(count, dtype=np.float16, rows=n, size=0.01):
        return (size * random.uniform(0.5, 2, (rows, count))).astype(dtype)

    nibbles, bytes_, fp8 = integers(0, 256, k // 2), integers(-128, 128, k, np.int8), (50 * normal(n, k)).astype(E4M3)
    order, outer = random.permutation(k).astype(np.int32), -(-k // 256)
    groups = {size: -(-k // size) for size in (16, 32, 48, 128)}
    kind, codes, first, block, others = {
        "symmetric": ("int4", nibbles, scales(groups[32]), (1, 32), {}),
        "odd group": ("int4", nibbles, scales(groups[48]), (1, 48), {}),
        "row zeros": ("int4", nibbles, scales(1), (1, k), dict(zeros=integers(0, 16, 1))),
        "gptq": ("int4", nibbles, scales(groups[128]), (1, 128), dict(zeros=integers(1, 17, groups[128]), order=order)),
        "q8_0": ("int8", bytes_, scales(groups[32], size=1e-3), (1, 32), {}),
        "q4_k": ("int4", nibbles, integers(0, 64, groups[32]), (1, 32), dict(
            zeros=0, minimums=integers(0, 64, groups[32]), outer_scales=scales(outer, size=1e-3),
            outer_minimums=scales(outer, size=8e-3),
        )),
        "q6_k": ("int8", bytes_ >> 2, integers(-128, 128, groups[16], np.int8), (1, 16), dict(
            outer_scales=scales(outer, size=1e-4)
        )),
        "fp8 tensor": ("fp8", fp8, scales(1, np.float32, 1), (n, k), {}),
        "fp8 blocks": ("fp8", fp8, scales(groups[128], np.float32, -(-n // 24), 1e-5), (24, 128), {}),
        "nvfp4": ("fp4", nibbles, scales(groups[16], E4M3, size=200), (1, 16), dict(
            outer_scales=scales(1, np.float32, 1, 7000), outer_divides=True
        )),
        "mxfp4": ("fp4", nibbles, integers(118, 124, groups[32]).view(E8M0), (1, 32), {}),
    }[name]  # fmt: skip
    return QuantizedWeight(kind, codes, first, block, **others)


LAYOUTS = "symmetric,odd group,row zeros,gptq,q8_0,q4_k,q6_k,fp8 tensor,fp8 blocks,nvfp4,mxfp4".split(",")  # noqa: SIM905


def rounded_input(x, weight):
    """As a product that quantises its input sees it."""
    x = x.astype(np.float32)
    if not weight.quantize_inputs:
        return x
    parts = []
    for part in np.split(x, range(weight.block[1], x.shape[-1], weight.block[1]), -1):
        scale = np.maximum(abs(part).max(-1, keepdims=True) / np.float32(448 if weight.kind == "fp8" else 127), 1e-37)
        parts.append(scale * ((part / scale).astype(E4M3) if weight.kind == "fp8" else np.round(part / scale)))
    return np.concatenate(parts, -1)


def product(x, weight):
    return rounded_input(x, weight).astype(np.float64) @ by_definition(weight).astype(np.float64).T


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_dequantises_exactly_and_multiplies(name):
    weight, x = stored(name), normal(5, 512)
    assert np.array_equal(weight.dequantize(), by_definition(weight))
    assert_close(linear(x, weight, out_dtype=emmy.f32), product(x, weight), 1e-3)


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (BF16, 8e-3), (np.float32, 2e-6)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_on_each_device(device, name, dtype, tolerance):
    weight, x = stored(name, 72, 256), normal(9, 256, dtype=dtype)
    assert np.array_equal(weight.dequantize(dtype), by_definition(weight).astype(dtype))
    assert_close(linear(x, weight, out_dtype=emmy.f32), product(x, weight), tolerance)


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_ragged_shapes(device, format):
    weight, x = quantize(normal(21, 176, seed=1), format), normal(3, 176)
    assert_close(linear(x, weight, out_dtype=emmy.f32), product(x, weight), 1e-3)


@pytest.mark.parametrize(
    ("format", "group", "bits", "error"),
    [("int4", None, 4.5, 0.09), ("int4", 128, 4.125, 0.11), ("int8", None, 8.125, 0.008), ("int8", 32, 8.5, 0.006),
     ("fp8", None, 8.125, 0.03), ("fp8", 128, 8.25, 0.03), ("mxfp4", None, 4.25, 0.12), ("nvfp4", None, 4.504, 0.1)],
)  # fmt: skip
def test_quantize_takes_the_nearest_code(format, group, bits, error):
    original = normal(32, 256)
    weight = quantize(original, format, group=group)
    values = by_definition(weight)
    assert 8 * weight.nbytes / original.size == pytest.approx(bits, abs=1e-3)
    assert compare(values, original).relative < error
    fp8 = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)
    levels = {"int4": np.arange(-8, 8), "int8": np.arange(-128, 128), "fp8": fp8[~np.isnan(fp8)], "fp4": E2M1}
    step = spread(weight.scales, weight.block, weight.shape) * (1 if format != "nvfp4" else weight.outer_scales[0, 0])
    nearest = abs(step[..., None] * levels[weight.kind] - original[..., None].astype(np.float64)).min(-1)
    assert (abs(values - original) <= nearest + 1e-6).all()
    x = normal(4, 256, seed=2)
    assert_close(linear(x, weight, out_dtype=emmy.f32), product(x, weight), 1e-3)


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS)
def test_quantize_gives_the_same_bits_everywhere(device, format):
    original = normal(10, 144)
    with emmy.options(device="cpu"):
        expected = by_definition(quantize(original, format))
    assert np.array_equal(by_definition(quantize(original, format)), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zeros_and_nan_stays_nan(format):
    original = np.zeros((32, 256), np.float16)
    assert not quantize(original, format).dequantize().any()
    original[3, 7] = np.nan
    assert np.isnan(quantize(original, format).dequantize()[3, 7])


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_a_group_too_long_for_registers(format):
    original = normal(2, 16384 + 4096 + 32)
    weight = quantize(original, format, group=1 << 20)
    step = abs(original).max(1, keepdims=True).astype(np.float32) / (8 if format == "int4" else 127)
    assert np.array_equal(abs(weight.scales), step)
    assert np.quantile(abs(by_definition(weight) - original) / step, 0.999) <= 0.5


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_bias_epilogue_batches_and_overlap(format):
    weight, x, bias = quantize(normal(64, 64, seed=1), format), normal(2, 3, 64), normal(64, seed=2)
    expected = product(x, weight) + bias

    def lower(acc, rows, cols):
        return emmy.where(rows.index[:, None] >= cols.index, acc, 0.0)

    assert_close(linear(x, weight, bias, epilogue=lower), np.tril(expected), 2e-3)
    assert_close(linear(x[0, 0], weight, bias), expected[0, 0], 2e-3)
    assert_close(linear(x.swapaxes(0, 1), weight, bias), expected.swapaxes(0, 1), 2e-3)
    assert linear(x[:0], weight).shape == (0, 3, 64)
    assert linear(x, weight, bias, out=x) is x
    assert_close(x, expected, 2e-3)


@pytest.mark.parametrize("group", [None, 128])
def test_int8_inputs(group):
    weight = dataclasses.replace(quantize(normal(24, 320, seed=1), "int8", group=group), quantize_inputs=True)
    x = normal(5, 320)
    assert_close(linear(x, weight, out_dtype=emmy.f32), product(x, weight), 1e-6)


@pytest.mark.long
def test_a_long_sum_is_shared_out():
    weight, x = stored("symmetric", 16, 8192), normal(1, 8192)
    with emmy.options(target="sm_89"):
        assert [kernel.name for kernel in emmy.compile(linear, x, weight)] == ["quantized_product", "sum_splits"]
        assert_close(linear(x, weight), product(x, weight), 2e-3)


def operands(dtype, m=20, n=136, k=320):
    if np.issubdtype(dtype, np.integer):
        limits, random = np.iinfo(dtype), np.random.default_rng(0)
        a, b = (random.integers(limits.min, limits.max + 1, (rows, k)).astype(dtype) for rows in (m, n))
        return a, b.T
    return normal(m, k).astype(dtype), normal(n, k, seed=1).astype(dtype).T


SCALINGS = {
    "tensor": ((20, 320), (320, 136)),
    "rows": ((1, 320), (320, 1)),
    "blocks": ((1, 128), (128, 128)),
    "unlike groups": ((4, 64), (128, 1)),
    "one side": ((20, 320), (32, 1)),
}


def check_scaling(dtype, scaling):
    (a, b), blocks = operands(dtype), SCALINGS[scaling]
    scales = [
        0.5 + abs(normal(*-(-np.array(it.shape) // block), dtype=np.float32))
        for it, block in zip((a, b), blocks, strict=True)
    ]
    left, right = (
        it.astype(np.float64) * spread(*rest, it.shape) for it, *rest in zip((a, b), scales, blocks, strict=True)
    )
    assert_close(scaled_matmul(a, b, *scales), left @ right, 1e-6 if dtype is np.int8 else 1e-3)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_scaled_matmul(scaling):
    check_scaling(E4M3, scaling)


@pytest.mark.long
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dtype", [E4M3, E5M2, np.int8])
def test_scaled_matmul_on_each_device(device, dtype, scaling):
    check_scaling(dtype, scaling)


def test_scalars_bias_and_epilogue():
    (a, b), bias = operands(E4M3), normal(136)
    result = scaled_matmul(a, b.copy(), 0.5, np.array(3, np.float32), bias=bias, out_dtype=np.float16, epilogue=abs)
    assert result.dtype == np.float16
    assert_close(result, abs(1.5 * a.astype(np.float64) @ b.astype(np.float64) + bias), 2e-3)
    assert np.array_equal(scaled_matmul(a[:, :0], b[:0], 1.0, 1.0, bias=bias), np.broadcast_to(bias, (20, 136)))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integers_are_exact(dtype):
    a, b = operands(dtype, 3, 16, 2048)
    a[0], b[:, 0] = 127, 127
    b[0, 0] = 126  # so that f32 cannot hold the sum
    assert np.array_equal(scaled_matmul(a, b, None, None, out_dtype=emmy.i32), a.astype(np.int64) @ b)


W, CODES, SCALES = normal(8, 64), np.zeros((8, 32), np.uint8), np.ones((8, 2), np.float16)
WEIGHT, A = QuantizedWeight("int4", CODES, SCALES, (1, 32)), np.zeros((8, 64), np.int8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(W, "int3"), "Use one of 'int4'"),
        (lambda: quantize(W, "int4", group=20), "multiple of 16"),
        (lambda: quantize(W, "nvfp4", group=32), "has groups of 16"),
        (lambda: quantize(W[0], "int4"), r"not \(outputs, inputs\)"),
        (lambda: quantize(W[:, :7], "int4"), "in pairs"),
        (lambda: quantize(A, "int4"), "has dtype i8"),
        (lambda: QuantizedWeight("int4", A, SCALES, (1, 32)), "`codes` has dtype i8"),
        (lambda: QuantizedWeight("int4", CODES, SCALES, (1, 16)), r"calls for \(8, 4\)"),
        (lambda: QuantizedWeight("fp4", CODES, SCALES, (1, 32), zeros=3), "take no `zeros`"),
        (lambda: QuantizedWeight("int4", CODES, SCALES, (1, 32), outer_scales=W[:, :3]), "`outer_scales` has shape"),
        (lambda: QuantizedWeight("int4", CODES, SCALES, (1, 32), quantize_inputs=True), "is for fp8 or int8"),
        (lambda: linear(W[:, :32], WEIGHT), "takes rows of 64"),
        (lambda: linear(W.astype(E4M3), WEIGHT), "has dtype e4m3"),
        (lambda: linear(W[:2], WEIGHT, out=SCALES.reshape(2, 8)), "overlaps `out`"),
        (lambda: scaled_matmul(W, W.T, 1, 1), "use matmul"),
        (lambda: scaled_matmul(A, A, 1, 1), "Is one transposed"),
        (lambda: scaled_matmul(A, W.astype(E4M3).T, 1, 1), "Both must be FP8"),
        (lambda: scaled_matmul(A, A.T, SCALES[:, 0], 1), r"such as \(8, 1\)"),
        (lambda: scaled_matmul(A, A.T, W[:3, :1], 1), "does not cut `a`"),
        (lambda: scaled_matmul(A, A.T, 2, None, out_dtype=emmy.i32), "an i32 result needs"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(emmy.EmmyError, match=message):
        call()
