"""Matrix products. Small integers make every mode exact, so most of these ask for equality."""

import numpy as np
import pytest
from samples import BF16, F16, F32, integers, normal, wide

import emmy

pytestmark = pytest.mark.sampled(3)


@emmy.kernel
def matmul(a, b, c, *, BM=64, BN=32, BK=32, multiply=lambda x, y: x @ y):
    for rows, cols in emmy.grid(c.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN), emmy.f32)
        for ks in emmy.tiles(a.shape[1], BK):
            acc += multiply(a[rows, ks], b[ks, cols])
        c[rows, cols] = acc.to(c.dtype)


def run(kernel, a, b, **constants):
    c = np.full((a.shape[0], b.shape[1]), np.nan, F32)
    kernel(a, b, c, **constants)
    return c


@pytest.mark.parametrize("dtype", [F16, BF16, F32, np.int8])
def test_matmul_of_ragged_sizes(device, dtype):
    a, b = integers(70, 72, dtype=dtype), integers(72, 40, dtype=dtype)
    np.testing.assert_array_equal(run(matmul, a, b), wide(a) @ wide(b))


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (8, 0, 8), (8, 32, 8), (9, 33, 7), (8, 200, 8)])
def test_any_number_of_steps(device, m, k, n):
    a, b = integers(m, k), integers(k, n)
    np.testing.assert_array_equal(run(matmul, a, b), wide(a) @ wide(b))


@pytest.mark.parametrize(("BM", "BN", "BK"), [(1, 8, 16), (5, 3, 7), (48, 40, 24), (16, 80, 48)])
def test_tiles_of_any_size(device, BM, BN, BK):
    a, b = integers(2 * BM - 1, 56), integers(56, BN + 2)
    np.testing.assert_array_equal(run(matmul, a, b, BM=BM, BN=BN, BK=BK), wide(a) @ wide(b))


def test_nan_beside_a_view_does_not_reach_the_result(device):
    a, b = np.full((2, 48, 48), np.nan, F16)
    a[:16, :40], b[:40, :16] = integers(16, 40), integers(40, 16)
    np.testing.assert_array_equal(run(matmul, a[:16, :40], b[:40, :16]), wide(a[:16, :40]) @ wide(b[:40, :16]))


def test_f32_operands_keep_f32_accuracy(device):
    a, b = normal(16, 64, dtype=F32), normal(64, 16, dtype=F32)
    np.testing.assert_allclose(run(matmul, a, b, BM=16, BN=16), wide(a) @ wide(b), rtol=0, atol=1e-5)


def test_mma_is_fp32_and_mma_hybrid_is_hybrid_whatever_the_options(device):
    a, b = normal(32, 128), normal(128, 32)
    results = {}
    for accumulate in ("fp32", "hybrid"):
        with emmy.options(accumulate=accumulate):
            results[accumulate] = run(matmul, a, b)
    with emmy.options(accumulate="hybrid"):
        np.testing.assert_array_equal(run(matmul, a, b, multiply=emmy.mma), results["fp32"])
    np.testing.assert_array_equal(run(matmul, a, b, multiply=emmy.mma_hybrid), results["hybrid"])
    errors = {name: np.abs(result - wide(a) @ wide(b)).max() for name, result in results.items()}
    assert errors["fp32"] < 1e-4 < errors["hybrid"] < 0.05


@pytest.mark.parametrize("case", ["large", "outlier", "cancelling"])
def test_hybrid_does_not_overflow(device, case):
    a, b = np.full((16, 64), 64, F16), np.full((64, 16), 64, F16)
    if case == "outlier":
        a[:], b[:], a[3, 5] = 0, 4, 30000
    elif case == "cancelling":
        a[:, 32:] = -64
    result = run(matmul, a, b, multiply=lambda x, y: emmy.mma_hybrid(x, y, promote_every=64))
    np.testing.assert_array_equal(result, wide(a) @ wide(b))


def test_tma_load_is_a_demand(device):
    @emmy.kernel
    def explicit(a, b, c):
        for rows, cols in emmy.grid(c.shape, tile=(64, 32)):
            acc = emmy.zeros((64, 32))
            for ks in emmy.tiles(a.shape[1], 32):
                acc += emmy.mma_hybrid(emmy.tma_load(a, rows, ks), emmy.tma_load(b, ks, cols), promote_every=32)
            c[rows, cols] = acc

    a, b = integers(40, 72), integers(72, 24)
    if emmy.target().name == "sm_89":
        with pytest.raises(emmy.EmmyError, match="TMA"):
            run(explicit, a, b)
    else:
        np.testing.assert_array_equal(run(explicit, a, b), wide(a) @ wide(b))


def test_products_of_computed_tiles(device):
    @emmy.kernel
    def chain(a, b, c):
        for rows in emmy.grid(c.shape[0], tile=32):
            x, y = a[rows, :], b[:, :]
            first = x @ y
            total = (first % 3).to(emmy.f16) @ y.T @ y.to(emmy.f32)
            total += (x + 1) @ -y
            c[rows, :] = total + first.max(1, keepdims=True) - first.sum(0)

    a, b = integers(32, 24), integers(24, 16)
    x, y = wide(a), wide(b)
    expected = (x @ y % 3) @ y.T @ y + (x + 1) @ -y + (x @ y).max(1, keepdims=True) - (x @ y).sum(0)
    np.testing.assert_array_equal(run(chain, a, b), expected)


def test_a_product_accumulates_into_an_array(device):
    @emmy.kernel
    def update(a, b, c):
        for rows, cols in emmy.grid(c.shape, tile=(16, 16)):
            for ks in emmy.tiles(a.shape[1], 16):
                c[rows, cols] += a[rows, ks] @ b[ks, cols]

    a, b, c = integers(20, 40), integers(40, 16), np.ones((20, 16), F32)
    update(a, b, c)
    np.testing.assert_array_equal(c, 1 + wide(a) @ wide(b))


def test_loads_and_products_under_a_branch_with_a_loaded_trip_count(device):
    @emmy.kernel
    def sparse(a, b, c, lengths):
        for rows in emmy.grid(c.shape[0], tile=16):
            acc = emmy.zeros((16, 16))
            for ks in emmy.tiles(lengths[rows.start // 16], 16):
                with emmy.when(ks.start != 16):
                    acc += a[rows, ks] @ b[ks, :]
            c[rows, :] = acc

    a, b, c, lengths = integers(48, 64), integers(64, 16), np.ones((48, 16), F32), np.array([53, 0, 9], np.int32)
    sparse(a, b, c, lengths)
    k = np.arange(64)
    np.testing.assert_array_equal(c, (wide(a) * ((k < lengths.repeat(16)[:, None]) & (k // 16 != 1))) @ wide(b))


@pytest.mark.parametrize("accumulate", ["fp32", "hybrid"])
def test_textbook_flash_attention(device, accumulate):
    @emmy.kernel(accumulate=accumulate)
    def attention(q, k, v, out, scale, *, BM=64, BN=32):
        for head, rows in emmy.grid(q.shape[:2], tile=(None, BM)):
            queries = q[head, rows, :]
            m, total = emmy.full((BM, 1), -np.inf), emmy.zeros((BM, 1))
            acc = emmy.zeros((BM, emmy.static(v.shape[2])))
            for keys in emmy.tiles(rows.stop, BN):
                scores = emmy.mma(queries, k[head, keys, :].T) * scale
                scores = emmy.where(keys.index <= rows.index[:, None], scores, -np.inf)
                m_new = emmy.maximum(m, scores.max(1, keepdims=True))
                p, decay = emmy.exp(scores - m_new), emmy.exp(m - m_new)
                total[...] = total * decay + p.sum(1, keepdims=True)
                acc *= decay
                acc += p.to(v.dtype) @ v[head, keys, :]
                m[...] = m_new
            out[head, rows, :] = acc / total

    q, k, v = (normal(2, 70, 32, seed=seed) for seed in range(3))
    out = np.zeros(q.shape, F32)
    attention(q, k, v, out, 0.2)
    weights = np.tril(np.exp(wide(q) @ wide(k).transpose(0, 2, 1) * 0.2))
    np.testing.assert_allclose(out, weights / weights.sum(2, keepdims=True) @ wide(v), rtol=0, atol=3e-3)
