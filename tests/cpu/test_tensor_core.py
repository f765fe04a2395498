import multiprocessing
import platform
import time
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensor_core_model as model
from llvmlite import binding
from products import multiply
from tensor_core_model import assert_same_bits

from emmy.cpu import tensor_core, tensor_core_llvm
from emmy.cpu.tensor_core_llvm import Arithmetic
from emmy.hardware.products import warp_product
from emmy.hardware.targets import TARGETS
from emmy.ir.scalar import from_bits, to_bits
from emmy.ir.types import bf16, f16, f32

DATA = Path(__file__).parents[1] / "data"
PUBLISHED = Path(__file__).parents[3] / "shared" / "data" / "published"
HOPPER = TARGETS["sm_90a"].tensor_core
MODES = [(f16, "fp32"), (f16, "hybrid"), (f16, "fp16"), (bf16, "fp32")]


def captured(prefix):
    with np.load(DATA / "tensor_core_h100.npz") as capture:
        a, b, c, d = (capture[f"{prefix}_{name}"] for name in "abcd")
    return a, b.swapaxes(1, 2), c, d


def on_bits(a, b, c, dtype, result, core):
    accumulate = "fp16" if result is f16 else "fp32"
    operands = from_bits(dtype, a), from_bits(dtype, b), from_bits(result, c)
    return to_bits(result, multiply(*operands, dtype=dtype, core=core, accumulate=accumulate))


@pytest.mark.parametrize("target", ["sm_90a", "sm_120"])
@pytest.mark.parametrize(("dtype", "result"), [(f16, f32), (f16, f16), (bf16, f32)])
def test_single_instructions_of_an_h100(target, dtype, result):
    a, b, c, d = captured(f"{dtype}_{result}")
    np.testing.assert_array_equal(on_bits(a, b, c, dtype, result, TARGETS[target].tensor_core), d)


def test_tf32_instructions_of_an_h100():
    # Emmy never uses TF32, but it has bf16's range and carrier, so its captures test the same code.
    a, b, c, d = captured("tf32_f32")
    x, y = (from_bits(f32, bits & 0xFFFFE000) for bits in (a, b))
    result = multiply(x, y, from_bits(f32, c), dtype=bf16, core=replace(HOPPER, products=8), accumulate="fp32")
    np.testing.assert_array_equal(to_bits(f32, result), d)


def test_e4m3_instructions_of_an_h100_fit_the_model():
    a, b, c, d = captured("e4m3_f32")
    with np.errstate(invalid="ignore"):
        x, y = (bits.view(ml_dtypes.float8_e4m3fn).astype(np.float64) for bits in (a, b))
    core = model.HOPPER._replace(products=32, fraction_bits=13)
    result = model.fused_block(x, y, from_bits(f32, c).astype(np.float64), core, -6, half=False, result_bits=13)
    assert_same_bits(result.astype(np.float32), from_bits(f32, d))


@pytest.mark.parametrize("accumulate", ["fp32", "hybrid"])
def test_whole_gemm_of_an_h100(accumulate):
    capture = np.load(DATA / "gemm_h100.npz")
    zeros = np.zeros((16, 16), np.float32)
    result = multiply(capture["a"], capture["b"].T, zeros, dtype=f16, core=HOPPER, accumulate=accumulate)
    assert_same_bits(result, capture[accumulate])


@pytest.mark.parametrize(
    ("name", "target", "dtype", "result"),
    [
        ("A100_fp16", "sm_80", f16, f32),
        ("A100_fp16", "sm_80", f16, f16),
        ("Ada_fp16", "sm_89", f16, f32),
        ("Ada_fp16", "sm_89", f16, f16),
        ("Ada_bf16", "sm_89", bf16, f32),
    ],
)
def test_published_blocks(name, target, dtype, result):
    if not (PUBLISHED / f"{name}.npz").exists():
        pytest.skip("Khattak and Mikaitis's captures are not part of this repository")
    capture = np.load(PUBLISHED / f"{name}.npz")
    a, b, c = capture["a"][:, None, :], capture["b"][:, :, None], capture[f"c_{result}"][:, None, None]
    np.testing.assert_array_equal(
        on_bits(a, b, c, dtype, result, TARGETS[target].tensor_core).ravel(), capture[f"d_{result}"]
    )


def hostile(random, dtype, shape, scale):
    """Each matrix has its own spread of exponents around 2^scale, and its own share of zeros, ties and specials."""
    each = (shape[0], 1, 1)
    exponents = scale + np.rint(random.standard_normal(shape) * random.choice([0, 1, 4, 12], each))
    significands = np.select(
        [random.random(each) < 0.2, random.random(each) < 0.3],
        [np.full(shape, 2 - 2.0 ** (-7 if dtype is bf16 else -10)), random.integers(4, 8, shape) / 4],
        1 + random.random(shape),
    )
    values = (
        significands * np.exp2(exponents) * np.where(random.random(shape) < random.choice([0, 0.5, 1], each), -1, 1)
    )
    values = np.where(random.random(shape) < random.choice([0, 0.3, 0.97], each), values * 0, values)
    specials = random.choice([np.inf, -np.inf, np.nan], shape)
    values = np.where(random.random(shape) < random.choice([0, 0, 0, 0.02], each), specials, values)
    with np.errstate(over="ignore"):
        return values.astype(ml_dtypes.bfloat16 if dtype is bf16 else dtype.carrier).astype(dtype.carrier)


def hostile_problem(seed, dtype, accumulate, batch=400, m=5, n=19, k=40):
    random = np.random.default_rng(seed)
    low, high = (-26, 14) if dtype is f16 else (-135, 126)
    left, right = random.integers(low, high, (2, batch, 1, 1))
    if dtype is bf16:  # or few products would land near the ends of f32's range
        right = np.clip(random.choice([-150, -140, -130, 0, 120, 126], right.shape) - left, low, high)
    x, y = hostile(random, dtype, (batch, m, k), left), hostile(random, dtype, (batch, k, n), right)
    x[::4, :, 1::2], y[::4, 1::2] = -x[::4, :, ::2], y[::4, ::2]  # exact cancellation
    scale = left + right + random.choice([0, 0, 3, -12, 12, 26, -26, -100, 100], left.shape)
    return x, y, hostile(random, f16 if accumulate == "fp16" else f32, (batch, m, n), scale)


@pytest.mark.parametrize("target", ["sm_89", "sm_120"])
@pytest.mark.parametrize(("dtype", "accumulate"), MODES)
@pytest.mark.parametrize("k", [8, 16, 40])
def test_hostile_inputs_agree_with_the_slow_model(target, dtype, accumulate, k):
    x, y, acc = hostile_problem(k, dtype, accumulate, k=k)
    result = multiply(x, y, acc, dtype=dtype, core=TARGETS[target].tensor_core, accumulate=accumulate, promote_every=32)
    assert_same_bits(result, model.product(x, y, model.CORES[target], accumulate, 32, acc))
    assert 0.3 < np.isfinite(result).mean() < 1
    assert set(result[np.isnan(result)].view(f"u{result.itemsize}")) == {0x7FFF if accumulate == "fp16" else 0x7FFFFFFF}


def test_every_f16_passes_through_an_accumulator():
    acc = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    zeros = np.zeros((256, 16), np.float16)
    result = multiply(zeros, zeros.T, acc, dtype=f16, core=HOPPER, accumulate="fp16")
    assert_same_bits(result, np.where(acc == 0, np.float16(0), acc))


def test_the_largest_block_sum_does_not_wrap():
    x, acc = np.full((1, 16), 2 - 2.0**-10, np.float16), np.full((1, 1), 2 - 2.0**-10, np.float32)
    result = multiply(x, x.T, acc, dtype=f16, core=HOPPER, accumulate="fp32")
    assert result.item() == 16 * (2 - 2.0**-10) ** 2 + acc.item()


def test_f32_operands_are_a_chain_of_fmas():
    random = np.random.default_rng(0)
    x, y, acc = (random.standard_normal(shape).astype(np.float32) for shape in ((3, 21), (21, 18), (3, 18)))
    x[0] *= np.float32(2.0**-130)
    acc[0] = 0
    expected = np.array([[model.fma_chain(x[i], y[:, j], acc[i, j]) for j in range(18)] for i in range(3)])
    assert_same_bits(multiply(x, y, acc, dtype=f32, core=HOPPER, accumulate="fp32"), expected)


@pytest.mark.parametrize(
    "shape", [((), 1, 1, 1), ((), 33, 17, 130), ((2, 3), 16, 8, 16), ((0,), 4, 4, 4), ((), 2, 2, 0)]
)
def test_any_shape_and_strides(shape):
    batch, m, n, k = shape
    random = np.random.default_rng(0)
    x = random.standard_normal((*batch, m, 2 * k)).astype(np.float16)[..., ::-2]
    y = random.standard_normal((*batch, n, k)).astype(np.float16).swapaxes(-1, -2)
    acc = np.broadcast_to(np.float32(3), (*batch, m, n))
    result = multiply(x, y, acc, dtype=f16, core=HOPPER, accumulate="hybrid", promote_every=48)
    assert_same_bits(result, model.product(x, y, model.HOPPER, "hybrid", 48, acc))


def large_product(batch=(), m=300, n=270):
    random = np.random.default_rng(0)
    x, y = (random.standard_normal((*batch, *shape)).astype(np.float16) for shape in ((m, 500), (500, n)))
    return multiply(x, y, np.ones((*batch, m, n), np.float32), dtype=f16, core=HOPPER, accumulate="hybrid")


@pytest.mark.parametrize("shape", [((), 300, 270), ((40, 9), 16, 8)])
def test_threads_change_no_bit(monkeypatch, shape):
    shared = large_product(*shape)
    monkeypatch.setattr(tensor_core, "_WORTH_THREADS", 1 << 60)
    assert_same_bits(shared, large_product(*shape))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_multiply():
    expected = large_product()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same_bits(pool.apply_async(large_product).get(timeout=60), expected)


def machine(triple, cpu):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(cpu=cpu, jit=True)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="runs x86-64 code")
@pytest.mark.parametrize(("dtype", "accumulate"), [*MODES, (f32, "fp32")])
def test_the_oldest_x86_64_gives_the_same_bits(monkeypatch, dtype, accumulate):
    problem = hostile_problem(1, dtype, accumulate)
    expected = multiply(*problem, dtype=dtype, core=HOPPER, accumulate=accumulate)
    oldest = machine(binding.get_process_triple(), "x86-64")
    monkeypatch.setattr(tensor_core, "compiled", lambda arithmetic: tensor_core_llvm.load(arithmetic, oldest))
    assert_same_bits(multiply(*problem, dtype=dtype, core=HOPPER, accumulate=accumulate), expected)


@pytest.mark.parametrize(("dtype", "accumulate"), [(f16, "fp16"), (bf16, "fp32"), (f32, "fp32")])
def test_arm64_code_is_vectorised_and_needs_no_helper_routine(dtype, accumulate):
    row = warp_product(TARGETS["sm_90a"], dtype.name, f16 if accumulate == "fp16" else f32)
    module = binding.parse_assembly(
        tensor_core_llvm.generate(Arithmetic(row.factors, row.sums, row.arithmetic, row.k, False))
    )
    assembly = machine("aarch64-unknown-linux-gnu", "generic").emit_assembly(module)
    assert ".4s" in assembly and "\tbl\t" not in assembly


def test_a_core_does_a_billion_multiply_adds_a_second():
    x, acc = np.ones((128, 256), np.float16), np.zeros((128, 128), np.float32)
    seconds = []
    for _ in range(30):
        start = time.perf_counter()
        multiply(x, x.T, acc, dtype=f16, core=HOPPER, accumulate="hybrid")
        seconds.append(time.perf_counter() - start)
    assert acc.size * 256 / min(seconds) > 1e9
