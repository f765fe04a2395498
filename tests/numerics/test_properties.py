"""Four properties of hybrid accumulation, and for each the proof that it can fail."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from products import library, plain
from samples import BF16, F16, F32, wide

import emmy
from emmy.cpu import tensor_core
from emmy.numerics import error_bound, measured_error

seeds = st.integers(0, 2**32)
targets = st.sampled_from(["sm_120", "sm_89"])
lengths = st.sampled_from([1, 7, 33])


def quick(examples):
    # No shrinking: half of the runs below are meant to fail.
    seeded = settings(max_examples=examples, derandomize=True, database=None, deadline=None)
    return settings(seeded, phases=[Phase.generate], report_multiple_bugs=False)


def multiply(a, b, BK):
    return library(a, b) if BK is None else plain(a, b, BK)


def without_promotion(a, b, BK):
    with emmy.options(accumulate="fp16"):
        return multiply(a, b, BK)


@st.composite
def operands(draw, dtype):
    """Over shapes, scales from subnormal to overflowing, signs, sparsity and cancellation."""
    random = np.random.default_rng(draw(seeds))
    m, n, k = draw(lengths), draw(lengths), draw(st.sampled_from([1, 5, 16, 100, 700, 2500]))
    scales = st.sampled_from([0, -3, -8, -13, -16, -22, 4, 8] if dtype == F16 else [0, -20, -66, -72, -130, 20, 50])
    spread, negative = draw(st.sampled_from([0, 0.01, 1, 6])), draw(st.sampled_from([0, 0.05, 0.5]))

    def matrix(shape):
        magnitudes = np.exp2(draw(scales) + random.uniform(-spread, spread, shape)) * random.uniform(1, 2)
        signs = np.where(random.random(shape) < negative, -1, 1)
        return (magnitudes * signs * (random.random(shape) < draw(st.sampled_from([1, 1, 0.1])))).astype(dtype)

    a, b = matrix((m, k)), matrix((k, n))
    if draw(st.booleans()):  # the second half undoes the first
        a[:, k - k // 2 :], b[k - k // 2 :] = -a[:, : k // 2], b[: k // 2]
    return a, b


def the_bound_holds(product, dtype=F16, accumulate="hybrid"):
    @quick(60)
    @given(operands(dtype), targets, st.sampled_from([None, 3, 16, 40, 128]), st.sampled_from([16, 64, 256]))
    def check(pair, target, BK, promote_every):
        a, b = pair
        with emmy.options(device="cpu", target=target, accumulate=accumulate, promote_every=promote_every):
            result, bound = product(a, b, BK), error_bound(a, b)
        assert (np.isinf(bound) | (np.abs(result - wide(a) @ wide(b)) <= bound)).all()
        assert accumulate == "fp16" or np.isfinite(bound).all()

    check()


def the_error_is_flat_in_k(product):
    @quick(5)
    @given(seeds, targets, st.integers(128, 384), st.sampled_from([32, 64]))
    def check(seed, target, k, BK):
        random = np.random.default_rng(seed)
        a, b = random.standard_normal((32, 32 * k)).astype(F16), random.standard_normal((32 * k, 32)).astype(F16)
        growth = {}
        for accumulate in ("fp16", "hybrid"):
            with emmy.options(device="cpu", target=target, accumulate=accumulate):
                pairs = (a[:, :k], b[:k]), (a, b)
                short, long = (measured_error(x, y, product(x, y, BK)).relative for x, y in pairs)
            growth[accumulate] = long / short
        assert 0.8 < growth["hybrid"] < 1.25 and growth["fp16"] > 4
        assert long < 5e-4

    check()


def small_integers_are_exact(product):
    @quick(25)
    @given(seeds, targets, lengths, st.integers(1, 3000), st.sampled_from([-5, 0]), st.sampled_from([None, 16, 48]))
    def check(seed, target, m, k, lowest, BK):
        random = np.random.default_rng(seed)
        # 64 products of 25 at most stay below 2048, up to which f16 holds every integer.
        a, b = random.integers(lowest, 6, (m, k)), random.integers(lowest, 6, (k, 9))
        with emmy.options(device="cpu", target=target, accumulate="hybrid"):
            np.testing.assert_array_equal(product(a.astype(F16), b.astype(F16), BK), a @ b)

    check()


def overflow_is_rescued(product):
    @quick(25)
    @given(operands(F16), targets, st.sampled_from([16, 48, 64]), st.integers(260, 65504), st.data())
    def check(pair, target, BK, outlier, data):
        a, b = pair
        i, j, k = (data.draw(st.integers(0, length - 1)) for length in (len(a), b.shape[1], len(b)))
        a[i, k], b[k, j] = outlier * data.draw(st.sampled_from([-1, 1])), 60_000
        with emmy.options(device="cpu", target=target, accumulate="hybrid"):
            result = product(a, b, BK)
            with emmy.options(accumulate="fp32"):
                fp32_bound = error_bound(a, b)
        assert np.isfinite(result).all()
        assert abs(result[i, j] - wide(a[i]) @ wide(b[:, j])) <= fp32_bound[i, j]

    check()


PROPERTIES = [the_bound_holds, the_error_is_flat_in_k, small_integers_are_exact, overflow_is_rescued]


@pytest.mark.parametrize("claim", PROPERTIES)
def test_it_holds(claim):
    claim(multiply)


@pytest.mark.parametrize(("dtype", "accumulate"), [(F16, "fp32"), (F16, "fp16"), (BF16, "hybrid"), (F32, "fp32")])
def test_the_bound_holds_in_the_other_modes(dtype, accumulate):
    the_bound_holds(multiply, dtype, accumulate)


@pytest.mark.parametrize("claim", PROPERTIES)
def test_it_fails_without_promotion(claim):
    with pytest.raises(AssertionError):
        claim(without_promotion)


@pytest.mark.parametrize("claim", PROPERTIES)
def test_it_fails_on_a_tensor_core_that_keeps_fewer_bits(monkeypatch, claim):
    true_multiply = tensor_core.multiply

    def coarse(x, y, acc, row, *more):
        return true_multiply(x, y, acc, replace(row, arithmetic=replace(row.arithmetic, fraction_bits=8)), *more)

    monkeypatch.setattr(tensor_core, "multiply", coarse)
    with pytest.raises(AssertionError):
        claim(multiply)
