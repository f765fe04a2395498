import numpy as np
import pytest
from samples import BF16, F16, F32, assert_rounded, normal, wide

from emmy.ops import rms_norm
from emmy.ops.norms import LONGEST_IN_REGISTERS

pytestmark = pytest.mark.usefixtures("device")


def check(x, weight=None, eps=1e-6, out=None):
    exact = wide(x) / np.sqrt(np.mean(wide(x) ** 2, axis=-1, keepdims=True) + eps)
    exact *= 1 if weight is None else wide(weight)
    result = rms_norm(x, weight, eps, out=out)
    assert result.dtype == (x if out is None else out).dtype
    assert_rounded(result, exact, slack=2e-6 * np.abs(exact))


@pytest.mark.parametrize("shape", [(5, 1), (19, 256), (7, 1001), (3, 3840), (2, LONGEST_IN_REGISTERS + 8)], ids=str)
def test_row_lengths(shape):
    check(normal(*shape), normal(shape[-1], seed=1))


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_dtypes_with_no_weight(dtype):
    check(normal(9, 72, dtype=dtype))


def test_leading_axes_that_cannot_be_folded():
    check(normal(3, 5, 48).transpose(1, 0, 2))


@pytest.mark.parametrize(("dtype", "length"), [(BF16, 72), (F32, 3840), (F32, LONGEST_IN_REGISTERS + 8)], ids=str)
def test_rows_whose_squares_leave_f32s_range(dtype, length):
    sizes = np.array([[3e38], [1], [1e19], [1e-17], [1e-22], [1e-39]])
    x = (np.tanh(normal(6, length, dtype=np.float64)) * sizes).astype(dtype)
    for eps in (0.0, 2.0**-140, 1e-6):
        check(x, normal(length), eps)


def test_statistics_are_f32():
    check(normal(4, 64) * F16.type(10_000))  # the squares overflow f16
    check(normal(4, 64) * F16.type(1e-4), eps=0.0)  # and these vanish in it


def test_eps_is_inside_the_root():
    check(normal(4, 64), eps=3)
    assert not rms_norm(np.zeros((4, 64), F16)).any()


def test_out_may_be_a_view_of_another_dtype():
    memory = np.full((2, 6, 80), np.nan, F32)
    check(normal(2, 5, 72), out=memory[:, :5, :72])
    assert np.isnan(memory).sum() == memory.size - 2 * 5 * 72


@pytest.mark.parametrize("shape", [(0, 8), (4, 0)])
def test_zero_sizes(shape):
    assert rms_norm(normal(*shape)).shape == shape
