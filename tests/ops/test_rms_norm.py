import numpy as np
import pytest
from samples import BF16, F16, F32, assert_rounded, normal, wide

from emmy.ops import rms_norm, rms_norm_backward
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


def exact_gradients(grad, x, weight, eps):
    grad, x, weight = wide(grad), wide(x), 1 if weight is None else wide(weight)
    scale = (np.mean(x * x, -1, keepdims=True) + eps) ** -0.5
    dx = scale * (grad * weight - x * scale**2 * np.mean(grad * weight * x, -1, keepdims=True))
    return dx, (grad * x * scale).reshape(-1, x.shape[-1]).sum(0)


@pytest.mark.nosim
@pytest.mark.parametrize(("shape", "dtype"), [((3, 200, 1001), F16), ((40,), F32), ((300, 8200), BF16)], ids=str)
def test_gradients(device, shape, dtype):
    """The middle axis of three is sliced, so that they cannot be folded. The weight's sums have several steps."""
    grad, x = (normal(*shape, dtype=dtype, seed=seed) for seed in (1, 2))
    grad, x = (one[:, :-1] if len(shape) == 3 else one for one in (grad, x))
    weight = normal(shape[-1], dtype=F32)
    found = rms_norm_backward(grad, x, weight, 0.01)
    for result, exact, slack in zip(found, exact_gradients(grad, x, weight, 0.01), (2e-5, 2e-4), strict=True):
        assert_rounded(result, exact, slack)


def test_gradients_of_rows_whose_squares_leave_f32(device):
    sizes = F32.type([[2.0**100], [1], [2.0**-100]])
    grad, x = normal(3, 64, dtype=F32, seed=1), normal(3, 64, dtype=F32) * sizes
    dx, d_weight = rms_norm_backward(grad, x, eps=0)
    assert d_weight is None
    assert_rounded(dx * sizes, exact_gradients(grad, x, None, 0)[0] * sizes, 2e-6)


def test_no_rows_give_the_weight_no_gradient():
    x, d_weight = np.empty((0, 8), F16), np.ones(8, F16)
    rms_norm_backward(x, x, np.ones(8, F16), into=(x.copy(), d_weight))
    assert not d_weight.any()
