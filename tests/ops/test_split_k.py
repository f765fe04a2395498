"""Split-K, with the number of splits forced so that small inputs reach it."""

import numpy as np
import pytest
from samples import F16, F32, integers, normal, wide

import emmy
from emmy.ops.gemm import Epilogue, Tiling, multiply

BK = 64


def split_product(a, b, splits, bias=None, epilogue=None, dtype=F32):
    out = np.full(np.matmul(wide(a), wide(b)).shape, np.nan, dtype)
    views = [None if array is None else emmy.view(array) for array in (a, b, out, bias)]
    multiply(*views, epilogue, tiling=Tiling(16, 64, BK, splits, None, None, None))
    return out


@pytest.mark.parametrize("k", [8, 3 * BK, 4 * BK, 7 * BK + 8], ids=["empty", "one step", "last empty", "ragged"])
def test_shares_of_any_length(device, k):
    a, b = integers(5, k), integers(72, k).T
    np.testing.assert_array_equal(split_product(a, b, 3), wide(a) @ wide(b))


def test_batches(device):
    a, b = integers(2, 1, 5, 136), integers(3, 136, 8)
    np.testing.assert_array_equal(split_product(a, b, 2), wide(a) @ wide(b))


@pytest.mark.parametrize("splits", [1, 2])
def test_bias_and_epilogue_are_applied_once_to_the_whole_sum(device, splits):
    def epilogue(acc, rows, cols):
        acc *= 2
        return emmy.maximum(acc, 0.0) + rows.index[:, None] - cols.index[None, :]

    a, b, bias = integers(20, 136), integers(136, 136), integers(136)
    expected = np.maximum(2 * (wide(a) @ wide(b) + bias), 0) + np.arange(20)[:, None] - np.arange(136)
    np.testing.assert_array_equal(split_product(a, b, splits, bias, Epilogue(epilogue, True), F16), expected)


@pytest.mark.parametrize("accumulate", ["fp32", "hybrid"])
def test_the_bits_are_those_of_the_shares_added_in_order(device, accumulate):
    a, b = normal(5, 6 * BK), normal(24, 6 * BK).T
    a[:, : 2 * BK] /= 4096  # so that adding the shares rounds, and their order shows
    with emmy.options(accumulate=accumulate):
        first, second, third = (split_product(a[:, k : k + 2 * BK], b[k : k + 2 * BK], 1) for k in (0, 2 * BK, 4 * BK))
        for _ in range(2):
            np.testing.assert_array_equal(split_product(a, b, 3), (first + second) + third)
    assert not np.array_equal((first + second) + third, first + (second + third))


@pytest.mark.parametrize(("splits", "expected"), [(1, []), (3, [((3, 2, 5, 24), emmy.f32)])])
def test_the_workspace_holds_the_partial_sums_and_no_more(monkeypatch, splits, expected):
    requests, empty = [], emmy.empty

    def spy(shape, dtype, like):
        requests.append((shape, dtype))
        return empty(shape, dtype, like=like)

    monkeypatch.setattr(emmy, "empty", spy)
    split_product(integers(2, 5, 200), integers(2, 200, 24), splits)
    assert requests == expected


@pytest.mark.parametrize("options", [{"transport": "cp_async"}, {"warps": 8}, {"stages": 2}], ids=str)
def test_the_users_options_suit_both_kernels(device, options):
    a, b = integers(20, 200), integers(72, 200).T
    with emmy.options(**options):
        np.testing.assert_array_equal(split_product(a, b, 2), wide(a) @ wide(b))
