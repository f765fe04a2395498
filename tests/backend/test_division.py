"""A tile that is divided by one number takes a short way, which must round as division does."""

import numpy as np
import pytest

import emmy

WIDTH = 512


@emmy.kernel(warps=1)
def divide(x, y, out):
    for row in emmy.grid(x.shape[0]):
        out[row, :] = x[row, :] / y[row]


def assert_numpys_bits(x, y):
    out = np.empty_like(x)
    divide(x, y, out)
    with np.errstate(all="ignore"):
        exact = x / y[:, None]
    np.testing.assert_array_equal(*(np.where(np.isnan(it), np.nan, it).view(np.uint32) for it in (out, exact)))


def test_the_divisor_is_inverted_once():
    x = np.ones((1, WIDTH), np.float32)
    with emmy.options(target="sm_89"):
        assert divide.compile(x, x[0], x.copy()).ptx.count("fma.rn.f32") == 2 * WIDTH // 32


def test_quotients_that_lie_near_a_tie(device):
    rng = np.random.default_rng(0)
    y = np.concatenate([2 - np.arange(1, 9) * 2.0**-23, rng.uniform(1, 2, 40)]).astype(np.float32)
    ties = (2 * rng.integers(1 << 23, 1 << 24, (len(y), WIDTH)) + 1) * 2.0**-24
    assert_numpys_bits((ties * y[:, None] * rng.choice([-1, 1], ties.shape)).astype(np.float32), y)


@pytest.mark.parametrize("divisor", [-149, -127, -124, -60, -24, 0, 25, 123, 127])
def test_every_range_of_exponents(device, divisor):
    rng, exponents = np.random.default_rng(0), np.r_[-149:-90:3, -30:30:5, 95:128:4]
    x = (rng.uniform(1, 1.99, (len(exponents), WIDTH)) * 2.0 ** exponents[:, None]).astype(np.float32)
    x[:, :2] = 0.0, -0.0
    assert_numpys_bits(x, (rng.uniform(1, 1.99, len(x)) * 2.0**divisor).astype(np.float32))


def test_special_values(device):
    specials = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -3.0, 3.0]
    x = np.ones((len(specials) ** 2, WIDTH), np.float32)
    x[:, 5] = np.repeat(specials, len(specials))
    assert_numpys_bits(x, np.tile(np.float32(specials), len(specials)))
