"""Scans, reductions with a function, and sorts."""

import ml_dtypes
import numpy as np
import pytest
from lang.checks import assert_gives, assert_like_numpy, evaluate, refused

import emmy

pytestmark = pytest.mark.sampled(3)

RANDOM = np.random.default_rng(0)


def compose(earlier, later):
    """Of x -> a x + b, which does not commute."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@np.errstate(over="ignore")
def step_by_step(a, b, axis):
    states = [(np.take(a, 0, axis), np.take(b, 0, axis))]
    for position in range(1, a.shape[axis]):
        states.append(compose(states[-1], (np.take(a, position, axis), np.take(b, position, axis))))
    return [np.stack(column, axis) for column in zip(*states, strict=True)]


@pytest.mark.parametrize(("shape", "axis"), [((1,), 0), ((37,), 0), ((3, 700), 1), ((21, 40), 0), ((2, 8, 5), -2)])
def test_a_scan_keeps_its_operands_in_order(device, shape, axis):
    a, b = RANDOM.integers(-9, 9, (2, *shape), np.int32) | 1
    forward, backward = step_by_step(a, b, axis), step_by_step(np.flip(a, axis), np.flip(b, axis), axis)

    def scans(*pair):
        return (
            *emmy.scan(compose, pair, axis),
            emmy.scan(compose, pair, axis, reverse=True)[1],
            *emmy.reduce(compose, pair, axis),
        )

    assert_gives(scans, [a, b], [*forward, np.flip(backward[1], axis), *(np.take(it, -1, axis) for it in forward)])


def test_float_scans_have_the_cpus_bits(device):
    x = RANDOM.standard_normal((5, 300)).astype(np.float32)

    def scans(x):
        return emmy.cumsum(x, 1), emmy.cumprod(1 + x / 9, 0), emmy.reduce(lambda a, b: a + b, x, 1)

    likes = [x, x, x[:, 0]]
    with emmy.options(device="cpu"):
        expected = evaluate(scans, [x], likes)
    for result, exact in zip(expected, [x.cumsum(1), (1 + x / 9).cumprod(0), x.sum(1)], strict=True):
        np.testing.assert_allclose(result, exact, atol=3e-5)
    assert_gives(scans, [x], expected)


def test_cummax_and_flip(device):
    x = RANDOM.standard_normal((6, 45)).astype(np.float16)
    x[2, 7] = np.nan
    assert_gives(
        lambda x: [emmy.cummax(x, 1), emmy.cummax(x > 1, 0)],
        [x],
        [np.maximum.accumulate(x, 1), np.maximum.accumulate(x > 1, 0)],
    )
    assert_like_numpy(lambda lib, x: [lib.flip(x), lib.flip(x, 0), lib.flip(x, (-1,))], x)


@pytest.mark.parametrize("function", [lambda x: emmy.cumsum(x, 0), emmy.argsort, emmy.flip])
def test_one_warp_needs_no_barrier(function):
    @emmy.kernel
    def rows(x, out):
        for row in emmy.grid(x.shape[0]):
            out[row, :] = function(x[row, :])

    ptx = rows.compile(*np.zeros((2, 9, 64), np.float32)).ptx
    assert "shfl" in ptx and "bar.sync" not in ptx


def with_ties(shape, dtype):
    if np.dtype(dtype).kind in "iub":
        extremes = [0, 1] if dtype is bool else [np.iinfo(dtype).min, np.iinfo(dtype).max, *range(20)]
        return RANDOM.choice(np.array(extremes, dtype), shape)
    return RANDOM.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, *RANDOM.standard_normal(90)], shape).astype(
        dtype
    )


def stable_order(x, axis, descending):
    x = x.astype(np.float32) if x.dtype.name == "bfloat16" else x
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((300,), 0, np.float32),
        ((3, 64), 1, np.float16),
        ((13, 6), 0, ml_dtypes.bfloat16),
        ((1,), 0, np.float32),
        *(((2, 21), -1, dtype) for dtype in (np.int8, np.uint16, np.uint32, np.int64, np.uint64, bool)),
    ],
)
def test_sorts_are_stable_with_nan_last(device, shape, axis, dtype):
    x = with_ties(shape, dtype)
    rising, falling = (stable_order(x, axis, descending) for descending in (False, True))

    def sorts(x):
        return emmy.argsort(x, axis), emmy.argsort(x, axis, descending=True), emmy.sort(x, axis, descending=True)

    assert_gives(sorts, [x], [rising, falling, np.take_along_axis(x, falling, axis)])


@pytest.mark.parametrize(
    ("shape", "k", "dtype"), [((2, 70), 5, np.float32), ((4099,), 50, np.float16), ((2, 2048), 3, np.int32)]
)
def test_topk_takes_the_earliest_of_equals(device, shape, k, dtype):
    x = with_ties(shape, dtype)
    x[..., : shape[-1] // 2] = x[..., -1:]
    order = stable_order(x, -1, descending=True)[..., :k]
    assert_gives(lambda x: emmy.topk(x, k), [x], [np.take_along_axis(x, order, -1), order])


def test_topk_of_a_long_row_of_the_lowest_value_stays_inside_it():
    x = np.full(1027, -np.inf, np.float32)
    x[-1] = 0
    assert_gives(lambda x: emmy.topk(x, 3), [x], [np.float32([0, -np.inf, -np.inf]), np.array([1026, 0, 1])])


@refused("a tuple of 2 tiles")
def test_a_scan_returns_what_it_takes(x, out):
    for _ in emmy.grid(1):
        out[:] = emmy.scan(lambda a, b: a[0] + b[0], (x[:], x[:]), 0)  # here


@refused("is given f16 and returns f32")
def test_a_scan_keeps_its_dtype(x, out):
    for _ in emmy.grid(1):
        out[:] = emmy.scan(lambda a, b: a + b.to(emmy.f32), x[:].to(emmy.f16), 0)  # here


@refused("k must be from 1", "40")
def test_topk_needs_enough_elements(x, out):
    for _ in emmy.grid(1):
        out[:], _ = emmy.topk(x[:], 41)  # here
