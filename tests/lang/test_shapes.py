"""Movement within tiles, and reductions."""

import numpy as np
import pytest
from lang.checks import assert_gives, assert_like_numpy
from samples import BF16, F16, F32, integers, normal

import emmy


@pytest.mark.parametrize("dtype", [F16, F32, np.int8, np.int64, np.bool_])
def test_transposes_and_reshapes(device, dtype):
    def move(xp, x):
        flat = x.reshape(-1)
        transposes = [x.T, x.transpose(1, 0, 2), x.transpose((0, -1, 1)), x.reshape(15, 8).T]
        return [*transposes, flat, x.reshape((4, -1)), x.T.reshape(10, 12), x[1, 2, 3].reshape(1, 1)]

    assert_like_numpy(move, (normal(3, 5, 8) * 9).astype(dtype))


@pytest.mark.parametrize("shape", [(6, 10), (32, 64)])
def test_constant_indices(device, shape):
    def index(xp, x):
        halves = [x[:, : shape[1] // 2], x[:, shape[1] // 2 :], x[:, ::2], x[:, 1::2], x[1:4, 3:9], x[-3:]]
        flipped = [x[::-1], x[4:0:-3, ::-1]]
        return [*halves, *flipped, x[2], x[:, -1], x[-1, 3], x[None], x[..., None], x[:, None, 1], x[...], *x[:2]]

    assert_like_numpy(index, normal(*shape, dtype=F32))


def test_joining(device):
    def join(xp, x, y):
        rotated = xp.concatenate([-x[:, 6:], x[:, :6]], axis=-1)
        interleaved = xp.stack([x, -x], axis=-1).reshape(5, 24)
        return [xp.concatenate([x, y, x]), rotated, interleaved, xp.stack([x, x * x]), xp.stack([x[0, 0], y[1, 1]])]

    assert_like_numpy(join, normal(5, 12), normal(3, 12))


def test_arange_and_broadcast_to(device):
    def make(xp, x):
        ranges = [xp.arange(7), xp.arange(3, 300), xp.arange(10, -5, -4), xp.arange(5)[:, None] * 9 + xp.arange(9)]
        return [*ranges, xp.broadcast_to(x, (3, 4)), xp.broadcast_to(x[:, None], (2, 4, 5))]

    assert_like_numpy(make, normal(4))


@pytest.mark.parametrize("shape", [(1, 1), (7, 13), (3, 200), (130, 3), (32, 64)])
def test_reductions_along_each_axis(device, shape):
    def reduce(xp, x):
        plain = [method(axis) for method in (x.sum, x.max, x.min, x.argmax) for axis in (0, -1, None)]
        return [*plain, x - x.max(1, keepdims=True), x.sum(keepdims=True), x.argmin(0, keepdims=True)]

    assert_like_numpy(reduce, np.round(normal(*shape, dtype=F32) * 4))


def test_reductions_of_several_axes(device):
    def reduce(xp, x):
        return [
            x.sum(1),
            x.sum((0, 2)),
            x.max((-1, 1), keepdims=True),
            x.min(0),
            x.argmax(1),
            x.mean(1),
            x[0, 0, 0].sum(),
        ]

    assert_like_numpy(reduce, integers(3, 4, 10, dtype=F32))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.bool_])
def test_reductions_of_integers_and_bools(device, dtype):
    x = (normal(5, 33, dtype=F32) * 3e9).astype(np.int64).astype(dtype)
    x[1], x[2, ::2] = 0, 0
    expected = [x.astype(np.int64).sum(1), x.max(1), x.min(1), x.argmax(1), x.any(1), x.all(1)]
    assert_gives(lambda x: [x.sum(1), x.max(1), x.min(1), x.argmax(1), x.any(1), x.all(1)], [x], expected)


@pytest.mark.parametrize(("dtype", "count"), [(F16, 4096), (BF16, 300)])
def test_sums_accumulate_in_f32(device, dtype, count):
    assert_gives(lambda x: [x.sum(), x.max()], [np.ones(count, dtype)], [F32.type(count), dtype.type(1)])


@pytest.mark.parametrize("dtype", [F16, F32])
def test_nans_and_ties_are_as_in_numpy(device, dtype):
    x = np.array([[1, 5, 5, 1], [1, np.nan, 9, np.nan], [-np.inf] * 4, [np.inf, 0, np.inf, np.nan]], dtype)
    assert_like_numpy(lambda xp, x: [x.max(1), x.min(0), x.argmax(1), x.argmin(1), x.argmax(0), x.argmax()], x)


def test_where_leaves_elements_out(device):
    def reduce(x, keep):
        methods = x.sum, x.max, x.min, x.argmax, x.mean, x.to(emmy.i32).max
        return [*(method(1, where=keep) for method in methods), x.sum(1, where=keep[0])]

    x = np.array([[-3, np.nan, -1, -1], [4, 9, 2, 0], [1, 2, 3, 4]], F32)
    keep = np.array([[1, 0, 0, 1], [0, 0, 1, 1], [0, 0, 0, 0]], bool)
    sums, highs, lows = np.array([[-4, 2, 0], [-1, 2, -np.inf], [-3, 0, np.inf]], F32)
    means, whole = np.array([-2, 1, np.nan], F32), np.array([-1, 2, -(2**31)], np.int32)
    assert_gives(reduce, [x, keep], [sums, highs, lows, [3, 2, 0], means, whole, np.array([-4, 4, 5], F32)])


def test_padding_takes_part_unless_filled_or_left_out(device):
    @emmy.kernel
    def maxima(x, out):
        for row in emmy.grid(x.shape[0]):
            cols = emmy.span(0, 16, stop=x.shape[1])
            filled = emmy.load(x, row, cols, fill=-np.inf)
            out[row, :] = emmy.stack([x[row, cols].max(), filled.max(), x[row, cols].max(where=cols.valid)])

    x, out = -1 - np.abs(normal(3, 11, dtype=F32)), np.ones((3, 3), F32)
    maxima(x, out)
    np.testing.assert_array_equal(out.T, [np.zeros(3), x.max(1), x.max(1)])


def test_cumsum(device):
    def scan(xp, x, n):
        return [xp.cumsum(x, 1), x.cumsum(0), xp.cumsum(x[:2]), x[:1].cumsum(0), xp.cumsum(n), xp.cumsum(n > 0, -1)]

    assert_like_numpy(scan, integers(5, 19, dtype=F32), integers(70, dtype=np.int8) * 60)
