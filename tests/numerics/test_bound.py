import numpy as np
import pytest
from products import TILE, library, plain, run
from samples import BF16, F16, F32, normal, wide

import emmy
from emmy.numerics import error_bound


@pytest.fixture(autouse=True)
def on_the_cpu():
    with emmy.options(device="cpu", target="sm_120"):
        yield


def share_used(result, a, b, **how):
    """The largest error, as a share of its element's bound."""
    return (np.abs(result - wide(a) @ wide(b)) / error_bound(a, b, **how)).max()


def row_times_column(left, right, dtype=F16):
    return np.array([left], dtype), np.array([right], dtype).T


@pytest.mark.parametrize(("target", "products"), [("sm_120", 16), ("sm_89", 8)])
def test_hybrid_nearly_reaches_it_when_every_block_rounds_a_tie_down(target, products):
    left = np.zeros(64)
    left[1::products], left[0] = 2.0**-11, 1
    a, b = row_times_column(left, np.ones(64))
    with emmy.options(target=target, accumulate="hybrid"):
        assert 0.98 < share_used(plain(a, b), a, b) <= 1


def test_fp32_nearly_reaches_it_when_every_block_drops_a_last_place():
    a, b = row_times_column([1] + [2.0**-12 * 0.999] * 999, [1] + [2.0**-11] * 999)
    assert 0.75 < share_used(plain(a, b, BK=1), a, b) <= 1


def test_f32_operands_nearly_reach_it_when_every_fma_rounds_a_tie_down():
    a, b = row_times_column([1] + [2.0**-24] * 999, np.ones(1000), F32)
    assert 0.99 < share_used(plain(a, b), a, b) <= 1


def test_underflow_nearly_reaches_it_when_every_block_is_lost():
    a, b = row_times_column([2.0**-13] * 100, [2.0**-12] * 100)
    with emmy.options(accumulate="hybrid"):
        assert 0.99 < share_used(plain(a, b, BK=1), a, b) <= 1


def test_a_subnormal_operand_costs_its_neighbours_their_bits():
    # The first product is 2^-9, but aligns the others as if it were 2.
    a, b = row_times_column([2.0**-24] + [2.0**-12 * 0.999] * 15, [2.0**15] + [2.0**-12] * 15)
    assert 0.8 < share_used(plain(a, b), a, b) <= 1


@pytest.mark.parametrize(("accumulate", "least"), [("fp32", 5e-3), ("hybrid", 1e-2)])
def test_it_is_of_use_on_normal_data(accumulate, least):
    a, b = normal(48, 3840), normal(3840, 48)
    with emmy.options(accumulate=accumulate):
        assert least < share_used(plain(a, b), a, b) <= 1
        assert least / 10 < share_used(library(a, b), a, b) <= 1
        assert share_used(plain(a[:, 64:], b[64:]), a, b) > 1  # a kernel that skips one tile is caught


def test_any_order_covers_a_kernel_that_sums_even_and_odd_steps_apart():
    @emmy.kernel
    def interleaved(a, b, c):
        for rows, cols in emmy.grid(c.shape, tile=TILE):
            even, odd = emmy.zeros(TILE, emmy.f32), emmy.zeros(TILE, emmy.f32)
            for k in emmy.range(0, a.shape[1], 2):
                even += a[rows, emmy.span(k, 1)] @ b[emmy.span(k, 1), cols]
                odd += a[rows, emmy.span(k + 1, 1)] @ b[emmy.span(k + 1, 1), cols]
            c[rows, cols] = even + odd

    a, b = row_times_column([1 + 2.0**-15 * 0.99, -1] * 2000, np.ones(4000), F32)
    result = run(interleaved, a, b)
    assert share_used(result, a, b, any_order=True) <= 1 < share_used(result, a, b)


def test_it_follows_the_options():
    a, b = normal(4, 512), normal(512, 4)

    def bound(a=a, b=b, **options):
        with emmy.options(**options):
            return error_bound(a, b)

    rising = [bound(), *(bound(accumulate="hybrid", promote_every=every) for every in (16, 64, 256))]
    assert (np.diff([*rising, bound(accumulate="fp16")], axis=0) > 0).all()
    assert (bound(accumulate="hybrid", target="sm_89") > bound(accumulate="hybrid")).all()
    np.testing.assert_array_equal(bound(accumulate="auto"), bound(accumulate="hybrid"))
    a, b = a.astype(BF16), b.astype(BF16)
    np.testing.assert_array_equal(bound(a, b, accumulate="hybrid"), bound(a, b))


def test_it_is_inf_only_where_nothing_can_be_promised():
    a, b = normal(4, 32), normal(32, 4)
    a[0], a[1, 3], a[2], b[5, 3] = 0, np.nan, 60_000, np.inf
    expected = np.zeros((4, 4), bool)
    expected[1] = expected[:, 3] = True
    with emmy.options(accumulate="hybrid"):
        bound = error_bound(a, b)
    np.testing.assert_array_equal(np.isinf(bound), expected)
    assert (bound[0, :3] == 0).all()
    with emmy.options(accumulate="fp16"):
        assert np.isinf(error_bound(a, b)[2]).all()
    huge = np.full((1, 1), 2.0**64, BF16)
    assert np.isinf(error_bound(huge, huge))


@pytest.mark.parametrize(
    "shapes", [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((2, 1, 4, 5), (3, 5, 6)), ((4, 0), (0, 3))]
)
def test_shapes_are_numpys(shapes):
    a, b = (normal(*shape) for shape in shapes)
    bound = error_bound(a, b)
    assert bound.shape == (wide(a) @ wide(b)).shape and bound.dtype == F32
    assert (np.abs(library(a, b) - wide(a) @ wide(b)) <= bound).all()


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_give_a_tensor(place):
    torch = pytest.importorskip("torch")
    a, b = normal(6, 80, dtype=BF16), normal(5, 40, dtype=BF16)
    x, y = (torch.from_numpy(array.astype(F32)).to(place, torch.bfloat16) for array in (a, b))
    bound = error_bound(x[1:, ::2], y.T)
    assert bound.device == x.device
    np.testing.assert_array_equal(bound.cpu().numpy(), error_bound(a[1:, ::2], b.T))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (normal(2, 3), normal(4, 2), r"shape \(2, 3\)"),
        (normal(2, 2, 3), normal(3, 3, 2), "do not broadcast"),
        (normal(2, 3), normal(3, 2, dtype=F32), "`b` is f32"),
        (np.ones((2, 2), np.int32), np.ones((2, 2), np.int32), "f16, bf16, f32, FP8 and i8"),
        (np.ones((2, 2)), normal(2, 2), "`a` has dtype float64"),
        (normal(2, 2), [[1.0]], "`b` is a list"),
    ],
)
def test_bad_operands_are_named(a, b, message):
    with pytest.raises(emmy.EmmyError, match=message):
        error_bound(a, b)
