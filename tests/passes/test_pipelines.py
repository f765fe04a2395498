"""Schedules that the library's kernels do not reach, run for their results."""

import numpy as np
import pytest
from runtime_kernels import make_matmul

import emmy

matmul = make_matmul()


def small_integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float16)


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize("cluster", [2, (1, 2), (2, 2), (1, 4)])
def test_clusters_that_hang_over_the_grid(device, cluster):
    a, b, c = small_integers(130, 328), small_integers(328, 200, seed=1), np.full((130, 200), np.nan, np.float32)
    with emmy.options(cluster=cluster, stages=2):
        matmul(a, b, c, BM=64, BN=64, BK=32)
    np.testing.assert_array_equal(c, exact(a, b))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_row_that_ends_within_16_bytes_leaves_its_neighbours_alone(device, dtype):
    a, b, whole = small_integers(101, 64), small_integers(64, 128, seed=1), np.full((128, 128), 7, dtype)
    matmul(a, b[:, :101], whole[:101, :101], BM=64, BN=64)
    expected = np.full((128, 128), 7, dtype)
    expected[:101, :101] = exact(a, b[:, :101])
    np.testing.assert_array_equal(whole, expected)


def test_spans_that_end_inside_the_array_and_differ_between_tiles(device):
    @emmy.kernel
    def prefixes(a, b, lengths, c):
        for n in emmy.grid(lengths.shape[0]):
            acc = emmy.zeros((64, 64))
            for ks in emmy.tiles(lengths[n], 32):
                acc += a[:, ks] @ b[ks, :]
            c[n, :, :] = acc

    a, b, lengths = small_integers(64, 208), small_integers(208, 64, seed=1), np.array([0, 1, 32, 45, 200], np.int32)
    a[:, 200:] = b[200:] = np.nan
    c = np.empty((5, 64, 64), np.float32)
    prefixes(a, b, lengths, c)
    np.testing.assert_array_equal(c, [exact(a[:, :n], b[:n]) for n in lengths])


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
def test_a_product_that_is_put_off_to_the_next_step(device, steps):
    @emmy.kernel
    def chained(q, k, v, out, length):
        for rows in emmy.grid(out.shape[0], tile=64):
            queries, acc = q[rows, :], emmy.full((64, 32), 1.0)
            for keys in emmy.tiles(length, 32):
                scores = emmy.where(keys.index[None, :] <= rows.index[:, None], queries @ k[keys, :].T, 0.0)
                acc *= 2
                acc += scores.to(emmy.f16) @ v[keys, :]
            out[rows, :] = acc

    q, k, v = (small_integers(192, 32, seed=seed) for seed in range(3))
    out, expected, scores = np.empty((192, 32), np.float32), np.ones((192, 32)), np.tril(exact(q, k.T))
    chained(q, k, v, out, 32 * steps)
    for start in range(0, 32 * steps, 32):
        expected = 2 * expected + exact(scores[:, start : start + 32], v[start : start + 32])
    np.testing.assert_array_equal(out, expected)


def test_division_and_roots_beside_a_product_round_as_numpy_does(device):
    """With a producer warp they go through f64, as they may call nothing."""

    @emmy.kernel
    def beside(zeros, x, y, quotients, roots):
        for rows in emmy.grid(x.shape[0], tile=128):
            nothing = zeros[:, :] @ zeros[:, :].T
            numbers = emmy.where(nothing == 0, x[rows, :], 0.0)
            quotients[rows, :], roots[rows, :] = numbers / y[rows, :], emmy.sqrt(numbers)

    rows = 8192 if device == "cuda" else 128
    x, y = np.random.default_rng(0).integers(0, 1 << 32, (2, rows, 128), np.uint32).view(np.float32)
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1, 6, 3 * 2.0**-149, 2.0**-126, 3.4e38], np.float32)
    x[:10, :10], y[:10, :10] = special[:, None], special[None, :]
    results = np.empty_like(x), np.empty_like(x)
    beside(np.zeros((128, 16), np.float16), x, y, *results)
    with np.errstate(all="ignore"):
        for result, expected in zip(results, (x / y, np.sqrt(x)), strict=True):
            np.testing.assert_array_equal(result, expected)
            np.testing.assert_array_equal(np.signbit(result[result == 0]), np.signbit(expected[result == 0]))


def test_loops_that_follow_each_other_share_one_ring(device):
    @emmy.kernel(stages=3)
    def in_parts(a, b, c):  # with a ring for each loop, this would not fit an RTX card
        for rows, cols in emmy.grid(c.shape, tile=(128, 128)):
            acc = emmy.zeros((128, 128))
            for start, stop in ((0, 128), (128, 128), (128, 192), (192, a.shape[1])):
                for ks in emmy.tiles(start, stop, 64):
                    acc += a[rows, ks] @ b[ks, cols]
            c[rows, cols] = acc

    a, b, c = small_integers(300, 456), small_integers(456, 72, seed=1), np.empty((300, 72), np.float32)
    in_parts(a, b, c)
    np.testing.assert_array_equal(c, exact(a, b))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("m", "n"), [(136, 8), (48, 200), (113, 88)])
@pytest.mark.parametrize(("first", "cluster"), [(0, None), (8, None), (0, (2, 2))])
def test_the_part_of_a_tile_outside_its_array_is_zero(device, transposed, m, n, first, cluster):
    """The results are stored whole, so this sees rows that a matmul would drop. Each slot has held data before."""

    @emmy.kernel(stages=2, cluster=cluster)
    def padded(a, b, c):
        for rows, cols in emmy.grid(c.shape, tile=(128, 128)):
            acc = emmy.zeros((128, 128))
            for ks in emmy.tiles(a.shape[1], 64):
                acc += a[emmy.span(rows.start + first, 128), ks] @ b[ks, cols]
            c[rows, cols] = acc

    a, b, c = small_integers(m, 216), small_integers(216, n, seed=1), np.full((256, 256), np.nan, np.float32)
    padded(*((np.asfortranarray(x) if transposed else x) for x in (a, b)), c)
    np.testing.assert_array_equal(c, np.pad(exact(a[first:], b), [(0, 256 - m + first), (0, 256 - n)]))


@pytest.mark.parametrize("outer", [range, emmy.range])
def test_the_steps_of_an_unrolled_loop_take_turns_in_one_ring(device, outer):
    @emmy.kernel
    def convolve(x, taps, out):  # eight slots of its own for each step would fit no card
        for rows in emmy.grid(out.shape[0], tile=128):
            acc = emmy.zeros((128, 128))
            for half in outer(2):
                channels = emmy.span(64 * half, 64)
                for tap in range(8):
                    acc += x[emmy.span(rows.start + tap, 128), channels] @ taps[tap, channels, :]
            out[rows, :] = acc

    x, taps, out = small_integers(147, 128), small_integers(8, 128, 128, seed=1), np.empty((140, 128), np.float32)
    convolve(x, taps, out)
    np.testing.assert_array_equal(out, sum(exact(x[tap : tap + 140], taps[tap]) for tap in range(8)))


def test_a_store_beside_an_address_does_not_run_ahead_with_it(device):
    @emmy.kernel
    def noting(a, b, c, latest, seen):
        for _ in emmy.grid(1):
            acc = emmy.zeros((64, 64))
            for step in emmy.range(4):
                source = emmy.var(step)
                with emmy.when(step > 1):
                    source[...], latest[()] = step - 1, step
                ks = emmy.span(source * 16, 16)
                acc += a[:, ks] @ b[ks, :]
                seen[step] = latest[()]
            c[:, :] = acc

    a, b, c = small_integers(64, 64), small_integers(64, 64, seed=1), np.empty((64, 64), np.float32)
    seen = np.empty(4, np.int64)
    noting(a, b, c, np.zeros((), np.int64), seen)
    assert seen.tolist() == [0, 0, 2, 3]
    np.testing.assert_array_equal(c, exact(a[:, :48], b[:48]) + exact(a[:, 16:32], b[16:32]))


def test_a_product_that_is_redone_reads_its_operand_before_that_is_overwritten(device):
    @emmy.kernel(accumulate="hybrid")
    def in_place(w, x):
        for cols in emmy.grid(x.shape[1], tile=64):
            acc = emmy.zeros((64, 64))
            for ks in emmy.tiles(w.shape[1], 32):
                acc += (w[:, ks] * 2) @ x[ks, cols]
            x[:, cols] = acc / 1024

    w, x = small_integers(64, 64) + 55, small_integers(64, 64, seed=1) + 55  # which overflow f16
    expected = (exact(2 * w, x) / 1024).astype(np.float16)
    in_place(w, x)
    np.testing.assert_array_equal(x, expected)


def test_what_a_tile_loads_once_comes_a_tile_ahead(device):
    @emmy.kernel
    def scores(q, k, out):
        for head, rows in emmy.grid(q.shape[:2], tile=(None, 64)):
            queries, total = q[head, rows, :], emmy.zeros((64, 16))
            for keys in emmy.tiles(k.shape[0], 16):
                total += queries @ k[keys, :].T
            out[head, rows, :] = total

    q, k, out = small_integers(100, 200, 16), small_integers(32, 16, seed=1), np.zeros((100, 200, 16), np.float32)
    scores(q, k, out)
    np.testing.assert_array_equal(out, exact(q, k[:16].T) + exact(q, k[16:].T))
    if emmy.target().has("warp_roles"):
        assert "ring for `q`: 2 stages" in scores.compile(q, k, out).explain()
