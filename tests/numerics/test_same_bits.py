"""The simulator and the GPU give the bits that device="cpu" does."""

import numpy as np
import pytest
from products import computing_target, library, modelled, plain
from samples import BF16, F16, F32, normal
from tensor_core_model import assert_same_bits

import emmy

MODES = [(F16, "fp32"), (F16, "hybrid"), (F16, "fp16"), (BF16, "fp32"), (F32, "fp32")]


@pytest.fixture
def not_cpu(device):
    if device == "cpu":
        pytest.skip("the reference itself")


def on_cpu():
    return emmy.options(device="cpu", target=computing_target())


def wide_ranging(rows, columns, dtype, exponents):
    """Each row has a scale of its own, and its elements spread over a few binades around that."""
    random = np.random.default_rng([rows, columns])
    scales = np.linspace(*exponents, rows)[:, None] + random.uniform(-3, 0, (rows, columns))
    return (random.standard_normal((rows, columns)) * np.exp2(scales)).astype(dtype)


@pytest.mark.parametrize(("dtype", "accumulate"), MODES)
@pytest.mark.parametrize("tile", [(32, 32), (64, 64)])  # the second is large enough for wgmma
def test_a_plain_kernel_from_underflow_to_overflow(device, not_cpu, dtype, accumulate, tile):
    exponents = (-22, 9) if dtype == F16 else (-80, 66)
    a, b = wide_ranging(40, 200, dtype, exponents), wide_ranging(48, 200, dtype, exponents).T
    with emmy.options(accumulate=accumulate):
        result = plain(a, b, 32, tile)
        with on_cpu():
            assert_same_bits(result, plain(a, b, 32, tile))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_fp32_accumulation_is_the_models(device, dtype):
    a, b = normal(24, 200, dtype=dtype), normal(200, 24, dtype=dtype)
    assert_same_bits(plain(a, b, 48), modelled(a, b, "fp32"))


@pytest.mark.parametrize(
    ("dtype", "accumulate", "is_split"), [(*mode, False) for mode in MODES] + [(*mode, True) for mode in MODES[:3]]
)
def test_the_library(device, not_cpu, dtype, accumulate, is_split):
    m, n, k = (24, 32, 3840) if is_split else (72, 80, 136)
    if computing_target() != emmy.target().name and "sm_89" in (computing_target(), emmy.target().name):
        pytest.skip("this card's tensor cores are not the target's")
    a, b = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype).T
    with emmy.options(accumulate=accumulate):
        result = library(a, b)
        if is_split:
            first, *second = emmy.compile(library, a, b)
            assert second or "shared by" in first.explain(), "choose a shape that the library splits"
        with emmy.options(device="cpu"):
            assert_same_bits(result, library(a, b))
