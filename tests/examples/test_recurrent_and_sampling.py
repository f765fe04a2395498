"""Convolution, the gated delta rule, Mamba's scan and sampling, against their definitions in FP64."""

import numpy as np
import pytest

from emmy.examples import convolution, delta_rule, sampling, selective_scan
from emmy.testing import assert_close

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float16):
    return RANDOM.standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("window", [(3, 3), (1, 5)])
def test_convolution(device, window):
    x, weight = normal(1, 6, 11, 24), normal(*window, 24, 16)
    padded = np.pad(x.astype(float), [(0, 0), *((n // 2, n // 2) for n in window), (0, 0)])
    exact = sum(padded[:, r : r + 6, s : s + 11] @ weight[r, s] for r, s in np.ndindex(window))
    assert_close(convolution.conv2d(x, weight), exact, 2e-3)


def test_gated_delta_rule(device):
    q, k, v = normal(1, 1, 100, 64), normal(1, 1, 100, 64) + normal(64), normal(1, 1, 100, 64)  # the keys are alike
    k /= np.linalg.norm(k.astype(float), axis=3, keepdims=True).astype(np.float16)
    g, beta = -RANDOM.random((1, 1, 100), np.float32) / 8, RANDOM.random((1, 1, 100), np.float32)
    state, exact = np.zeros((64, 64)), np.zeros(v.shape)
    for t in range(100):
        state *= np.exp(g[0, 0, t])
        state += np.outer(k[0, 0, t], beta[0, 0, t] * (v[0, 0, t] - k[0, 0, t] @ state))
        exact[0, 0, t] = q[0, 0, t] @ state
    assert_close(delta_rule.gated_delta_rule(q, k, v, g, beta), exact, 2e-3)


@pytest.mark.parametrize("kernel", [selective_scan.by_steps, selective_scan.by_scans])
def test_selective_scan(device, kernel):
    u, delta, b, c = normal(2, 13, 40), np.abs(normal(2, 13, 40)), normal(2, 13, 16), normal(2, 13, 16)
    a, d = -np.abs(normal(40, 16, dtype=np.float32)), normal(40, dtype=np.float32)
    h, exact = np.zeros((2, 40, 16)), u * d.astype(float)
    for t in range(13):
        step = delta[:, t, :, None].astype(float)
        h = np.exp(step * a) * h + step * u[:, t, :, None] * b[:, t, None]
        exact[:, t] += (h * c[:, t, None]).sum(2)
    assert_close(selective_scan.selective_scan(u, delta, a, b, c, d, kernel=kernel), exact, 2e-3)


def test_sampling(device):
    logits, uniforms = normal(4, 2500) * 3, np.float32([0, 0.3, 0.8, 1])
    expected = []
    for row, uniform in zip(logits.astype(float), uniforms, strict=True):
        ids = np.argsort(-row, kind="stable")[:10]
        sums = np.exp(row[ids]).cumsum()
        sums = sums[: np.searchsorted(sums, 0.7 * sums[-1]) + 1]
        expected.append(ids[np.searchsorted(sums, uniform * sums[-1])])
    np.testing.assert_array_equal(sampling.sample(logits, uniforms, k=10, p=0.7, WIDTH=2048), expected)
