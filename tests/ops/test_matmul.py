"""Results of `matmul` and `linear`, on every device."""

import numpy as np
import pytest
from samples import BF16, F16, F32, assert_rounded, integers, normal, wide

import emmy
from emmy.ops import linear, matmul

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.sampled(3)]


def slack(a, b):
    """A tensor core truncates, so each step of eight or more products loses up to two units of an f32 sum."""
    return 2.0**-22 * (a.shape[-1] / 8 + 1) * (np.abs(wide(a)) @ np.abs(wide(b)))


def assert_exact(result, expected):
    np.testing.assert_array_equal(wide(result), expected, strict=True)


def check(a, b):
    result = matmul(a, b)
    assert type(result) is np.ndarray and result.dtype == a.dtype
    assert_rounded(result, np.asarray(wide(a) @ wide(b)), slack(a, b))


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1, 1), (1, 136, 200), (16, 72, 8), (17, 1, 64), (70, 40, 1), (64, 64, 64), (130, 136, 72), (5, 24, 1001)],
)
def test_ragged_sizes(m, n, k):
    check(normal(m, k), normal(n, k, seed=1).T)


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
def test_dtypes_and_transposes(dtype, layout):
    a, b = normal(40, 88, dtype=dtype), normal(88, 56, dtype=dtype)
    check(*(np.asfortranarray(x) if letter == "T" else x for x, letter in zip((a, b), layout, strict=True)))


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x[:24, ::2], id="step"),
        pytest.param(lambda x: x[23::-1, :40], id="reversed rows"),
        pytest.param(lambda x: x[:24, :39:-1], id="reversed columns"),
        pytest.param(lambda x: x[1:25, 1:41], id="misaligned"),
        pytest.param(lambda x: np.broadcast_to(x[0, :40], (24, 40)), id="stride 0"),
    ],
)
def test_any_strides(view):
    check(view(normal(48, 80)), view(normal(48, 80, seed=1)).T)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((24,), (24,)),
        ((24,), (24, 8)),
        ((5, 24), (24,)),
        ((24,), (3, 24, 8)),
        ((2, 3, 5, 24), (24,)),
        ((2, 3, 5, 24), (24, 8)),
        ((5, 24), (3, 24, 8)),
        ((3, 5, 24), (3, 24, 8)),
        ((2, 1, 5, 24), (3, 24, 8)),
        ((1, 5, 24), (1, 1, 24, 8)),
    ],
    ids=str,
)
def test_shapes_follow_numpy(a, b):
    check(normal(*a), normal(*b, seed=1))


def test_batches_that_cannot_be_folded():
    check(normal(3, 9, 24)[:, :5], normal(24, 8))


def test_an_expanded_batch():
    check(normal(3, 5, 24), np.broadcast_to(normal(24, 8), (3, 24, 8)))


@pytest.mark.parametrize(("a", "b"), [((0, 8), (8, 4)), ((4, 8), (8, 0)), ((0, 4, 8), (8, 4)), ((4, 0), (0, 8))])
def test_zero_sizes(a, b):
    a, b = normal(*a), normal(*b)
    out = np.full((a @ b).shape, np.nan, F16)
    assert_exact(matmul(a, b, out=out), wide(a) @ wide(b))


def test_an_empty_sum_still_gets_bias_and_epilogue():
    bias = integers(8)
    result = linear(normal(3, 0), normal(8, 0), bias, epilogue=lambda acc: acc * 2 + 1)
    assert_exact(result, np.tile(2 * wide(bias) + 1, (3, 1)))


@pytest.mark.parametrize("start", [8, 3], ids=["aligned", "misaligned"])
def test_nothing_outside_a_view_is_read_or_written(start):
    a, b, out = (np.full((120, 120), np.nan, F16) for _ in range(3))
    inside = np.s_[start : start + 100, start : start + 100]
    a[inside], b[inside] = integers(100, 100), integers(100, 100, seed=1)
    expected = wide(out)
    expected[inside] = wide(a[inside]) @ wide(b[inside])
    matmul(a[inside], b[inside], out=out[inside])
    assert_exact(out, expected)


def test_out_is_returned_and_may_be_transposed():
    a, b, out = integers(24, 40), integers(40, 16), np.empty((16, 24), F32).T
    assert matmul(a, b, out=out) is out
    assert_exact(out, wide(a) @ wide(b))


@pytest.mark.parametrize("which", ["a", "b", "a.T", "shifted"])
def test_out_may_overlap_an_operand(which):
    memory, b = integers(137, 136), integers(136, 136, seed=1)
    a = memory[:-1]
    expected = wide(a) @ wide(b)
    out = {"a": a, "b": b, "a.T": a.T, "shifted": memory[1:]}[which]
    assert_exact(matmul(a, b, out=out), expected)


@pytest.mark.parametrize(("asked", "dtype"), [(emmy.f32, F32), (np.float32, F32), (emmy.bf16, BF16)])
def test_out_dtype(asked, dtype):
    a, b = normal(8, 72), normal(72, 16)
    result = matmul(a, b, out_dtype=asked)
    assert result.dtype == dtype
    assert_rounded(result, wide(a) @ wide(b), slack(a, b))


@pytest.mark.parametrize("x", [(40,), (5, 40), (2, 3, 40)], ids=str)
@pytest.mark.parametrize("bias", [None, (24,), ()], ids=str)
def test_linear(x, bias):
    x, weight = integers(*x), integers(24, 40)
    bias = None if bias is None else np.asarray(integers(*bias) + F16.type(3))
    assert_exact(linear(x, weight, bias), wide(x) @ wide(weight).T + (0 if bias is None else wide(bias)))


def test_bias_and_epilogue_come_before_the_rounding():
    x, weight, bias = np.full((1, 16), 128, F16), np.full((8, 16), 64, F16), np.full(8, -32768, F16)
    assert_exact(linear(x, weight, bias, epilogue=lambda acc: acc / 2), np.full((1, 8), 49152.0))


def test_an_epilogue_sees_the_rows_of_its_own_matrix():
    def lower_triangle(acc, rows, cols):
        return emmy.where(rows.index[:, None] >= cols.index[None, :], acc, 0.0)

    a, b = integers(3, 10, 24), integers(24, 16)
    assert_exact(matmul(a, b, epilogue=lower_triangle), np.tril(wide(a) @ wide(b)))


def test_a_changed_epilogue_is_not_stale():
    a, b = integers(8, 16), integers(16, 8)
    for factor in (2.0, 3.0):
        result = matmul(a, b, epilogue=lambda acc: acc * factor)  # noqa: B023
        assert_exact(result, factor * (wide(a) @ wide(b)))


@pytest.mark.parametrize("accumulate", ["hybrid", "fp16"])
def test_other_accumulations(accumulate):
    a, b = integers(70, 200), integers(72, 200).T
    with emmy.options(accumulate=accumulate):
        assert_exact(matmul(a, b), wide(a) @ wide(b))


def test_hybrid_overflow_is_rescued():
    a = np.full((16, 64), 64, F16)
    with emmy.options(accumulate="hybrid"):
        assert_exact(matmul(a, a.T, out_dtype=emmy.f32), np.full((16, 16), 64.0**3))


def test_torch_tensors_come_back_as_torch_tensors():
    torch = pytest.importorskip("torch")
    x, weight, bias = (
        torch.from_numpy(integers(*shape, dtype=F32)).bfloat16() for shape in ((2, 3, 24), (8, 24), (8,))
    )
    result = linear(x, weight, bias)
    assert result.dtype == torch.bfloat16
    assert torch.equal(result, torch.nn.functional.linear(x, weight, bias))
