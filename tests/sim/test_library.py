"""The library's kernels raise no alarm, and agree with the tile interpreter."""

import time
import tracemalloc

import numpy as np
import pytest
from runtime_kernels import make_matmul

import emmy
from emmy.hardware.targets import TARGETS

pytestmark = pytest.mark.sampled(4)


def random(*shape, dtype=np.float16):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def on_both(function, *arguments, **options):
    results = []
    for device in ("sim", "cpu"):
        with emmy.options(device=device, **options):
            results.append(function(*arguments))
    return results


def assert_same_bits(function, *arguments, **options):
    simulated, interpreted = on_both(function, *arguments, **options)
    assert np.isfinite(interpreted).all() and simulated.tobytes() == interpreted.tobytes()


def matmul_f32(a, b):
    return emmy.ops.matmul(a, b, out_dtype=emmy.f32)


gemm = make_matmul()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("accumulate", ["fp32", "hybrid", "fp16"])
def test_products_have_the_interpreters_bits(target, accumulate):
    assert_same_bits(matmul_f32, random(150, 328), random(328, 136), target=target, accumulate=accumulate)


@pytest.mark.parametrize("target", ["sm_89", "sm_90a", "sm_120"])
@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        pytest.param(random(200, 72).T, random(40, 200).T, {}, id="transposed"),
        pytest.param(random(33, 101), random(101, 35), {}, id="odd pitch"),
        pytest.param(random(3, 24, 40), random(3, 40, 16), {}, id="batch"),
        pytest.param(random(1, 4096), random(64, 4096).T, {}, id="decode"),
        pytest.param(random(20, 50, dtype=np.float32), random(50, 12, dtype=np.float32), {}, id="f32"),
        pytest.param(100 * random(40, 128), 100 * random(128, 24), {"accumulate": "hybrid"}, id="rescued"),
    ],
)
def test_other_shapes_and_strides(target, a, b, options):
    assert_same_bits(matmul_f32, a, b, target=target, **options)


@pytest.mark.parametrize("target", ["sm_90a", "sm_120"])
def test_a_view_whose_rows_end_within_16_bytes(target):
    def into_view(a, b):
        whole = np.zeros((128, 128), np.float16)
        emmy.ops.matmul(a, b, out=whole[:100, :100])
        return whole

    assert_same_bits(into_view, random(100, 64), random(100, 64).T, target=target)


@pytest.mark.parametrize("target", ["sm_89", "sm_90a", "sm_120"])
@pytest.mark.parametrize("shape", [(70, 96), (3, 4096), (2, 20_000)], ids=str)
def test_rms_norm_differs_only_by_the_order_of_its_sum(target, shape):
    x, weight = random(*shape, dtype=np.float32), random(shape[1], dtype=np.float32)
    np.testing.assert_allclose(*on_both(emmy.ops.rms_norm, x, weight, target=target), rtol=1e-6)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("accumulate", ["fp32", "hybrid"])
@pytest.mark.parametrize("b", [random(128, 128), random(128, 128).T], ids=["nn", "nt"])
def test_the_main_loop_has_no_bank_conflict(target, accumulate, b):
    with emmy.options(device="sim", target=target, accumulate=accumulate):
        report = gemm(random(128, 128), b, np.zeros((128, 128), np.float16))
    (loop,) = (counts for line, counts in report.lines.items() if line and "@" in line.source)
    assert loop.bank_conflicts == 0 and loop.shared_read > 0 and loop.tensor_core_instructions > 0
    assert loop.global_read == 2 * b.nbytes and report.total.global_written == b.nbytes


@pytest.mark.parametrize("target", ["sm_89", "sm_90a", "sm_120"])
def test_a_gemm_is_checked_quickly_and_in_little_memory(target):
    arguments = random(256, 512), random(512, 256), np.zeros((256, 256), np.float16)
    with emmy.options(device="sim", target=target):
        tracemalloc.start()
        try:
            gemm(*arguments)
            assert tracemalloc.get_traced_memory()[1] < 1 << 30
        finally:
            tracemalloc.stop()
        started = time.process_time()
        gemm(*arguments)
        assert time.process_time() - started < 10
