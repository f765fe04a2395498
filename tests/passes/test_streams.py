"""Gathers, boxes and plain loads in loops all run ahead of their steps."""

import numpy as np
import pytest
from products import modelled

import emmy

RANDOM = np.random.default_rng(1)


def normal(*shape, dtype=np.float16):
    return RANDOM.standard_normal(shape).astype(dtype)


@emmy.kernel
def gathered(a, ids, b, c, *, BM, BK):
    for rows, cols in emmy.grid(c.shape, tile=(BM, 64)):
        acc = emmy.zeros((BM, 64))
        for ks in emmy.tiles(a.shape[1], BK):
            acc += a[ids[rows], ks] @ b[ks, cols]
        c[rows, cols] = acc


@pytest.mark.parametrize(("BM", "BK", "k"), [(64, 64, 200), (256, 32, 72), (40, 16, 52), (16, 512, 600)])
def test_gathered_rows_stream(device, BM, BK, k):
    a, ids, b = normal(50, k), RANDOM.integers(-3, 53, 150).astype(np.int32), normal(k, 72)
    c, rows = np.zeros((150, 72), np.float32), np.where(((ids >= 0) & (ids < 50))[:, None], a[ids % 50], 0)
    gathered(a, ids, b, c, BM=BM, BK=BK)
    np.testing.assert_array_equal(c, modelled(rows, b, "fp32"))
    assert "load of `a` " in (text := gathered.compile(a, ids, b, c, BM=BM, BK=BK).explain())
    assert "through registers" not in text


@emmy.kernel
def convolve_boxes(x, w, out):
    for n, ys, xs in emmy.grid(out.shape[:3], tile=(None, 4, 16)):
        acc = emmy.zeros((64, 64))
        for tap in emmy.range(9):
            for cs in emmy.tiles(x.shape[3], 32):
                box = x[n, emmy.span(ys.start + tap // 3 - 1, 4), emmy.span(xs.start + tap % 3 - 1, 16), cs]
                acc += box.reshape(64, 32) @ w[tap, cs, :]
        out[n, ys, xs, :] = acc.reshape(4, 16, 64).to(out.dtype)


@emmy.kernel
def convolve_gathers(x, w, out):
    count, height, width, _ = x.shape
    for pixels in emmy.grid(count * height * width, tile=64):
        n, y, column = pixels.index // (height * width), pixels.index // width % height, pixels.index % width
        acc = emmy.zeros((64, 64))
        for tap in emmy.range(9):
            for cs in emmy.tiles(x.shape[3], 32):
                acc += x[n, y + tap // 3 - 1, column + tap % 3 - 1, cs] @ w[tap, cs, :]
        out[n, y, column, :] = acc.to(out.dtype)


@pytest.mark.parametrize("kernel", [convolve_boxes, convolve_gathers])
def test_a_convolution_streams_its_windows(device, kernel):
    x, w, out = normal(2, 5, 18, 32), normal(9, 32, 64), np.zeros((2, 5, 18, 64), np.float16)
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.concatenate([padded[:, r : r + 5, s : s + 18] for r in range(3) for s in range(3)], 3)
    kernel(x, w, out)
    expected = modelled(windows.reshape(-1, 288), w.reshape(288, 64), "fp32").astype(np.float16)
    np.testing.assert_array_equal(out.reshape(-1, 64), expected)
    text = kernel.compile(x, w, out).explain()
    assert "through registers" not in text and "changes threads" not in text


@pytest.mark.parametrize("shape", [(72,), (3, 5, 24), (2, 3, 2, 8), (2, 2, 3, 2, 16)])
def test_tma_loads_boxes_of_one_to_five_spans(device, shape):
    if not emmy.target().has("tma"):
        pytest.skip("no TMA")

    @emmy.kernel
    def shift(x, out):
        for _ in emmy.grid(1):
            out[...] = emmy.tma_load(x, *(emmy.span(-1, n) for n in shape[:-1]), emmy.span(8, shape[-1]))

    x, out = normal(*shape), np.ones(shape, np.float16)
    shift(x, out)
    padded = np.pad(x, [*[(1, 0)] * (len(shape) - 1), (0, 8)])
    np.testing.assert_array_equal(out, padded[(*map(slice, shape[:-1]), slice(8, None))])


@emmy.kernel
def recurrence(x, ids, table, gains, out):
    for cols in emmy.grid(x.shape[1], tile=32):
        state = emmy.zeros(32)
        for step in emmy.range(1, x.shape[0]):
            state[...] = state * gains[cols] + x[step, cols] * table[ids[step], cols]
            out[step, cols] = state


@pytest.mark.parametrize("steps", [0, 2, 9, 17, 23])
def test_plain_loads_run_ahead_of_a_recurrence(device, steps):
    x, table, gains = (normal(*shape, dtype=np.float32) for shape in ((steps, 40), (5, 40), (40,)))
    ids, out, expected = RANDOM.integers(0, 5, steps), np.zeros_like(x), np.zeros_like(x)
    for step in range(1, steps):
        expected[step] = expected[step - 1] * gains + x[step] * table[ids[step]]
    recurrence(x, ids, table, gains, out)
    np.testing.assert_array_equal(out, expected)
    assert recurrence.compile(x, ids, table, gains, out).explain().count("runs 8 steps ahead") == 3


def test_groups_of_steps_do_not_wrap_at_the_lowest_integer(device):
    @emmy.kernel
    def count(x, ends, out):
        for _ in emmy.grid(1):
            total = emmy.zeros(32)
            for step in emmy.range(ends[0], emmy.minimum(ends[1], 9)):
                total += x[step, :] + 1
            out[:] = total

    x, ends, out = np.zeros((4, 32), np.float32), np.array([0, 3]) + -(2**63), np.zeros(32, np.float32)
    count(x, ends, out)
    np.testing.assert_array_equal(out, 3)
    assert "runs 8 steps ahead" in count.compile(x, ends, out).explain()


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("length", [1024, 1003])
def test_shifted_spans_load_wide(device, dtype, length):
    @emmy.kernel(warps=1)
    def shift(x, out, by):
        for s in emmy.grid(x.shape[0], tile=512):
            for number, offset in enumerate([-1, 19, by, -by - 2]):
                out[number, s] = emmy.load(x, emmy.span(s.start + offset, 512, stop=s.stop + 5), fill=7)

    x, out, positions = RANDOM.integers(-99, 99, length).astype(dtype), np.zeros((4, 1024), dtype), np.arange(length)
    for by in (0, 3, 13):
        shift(x, out, by)
        at = positions + np.array([-1, 19, by, -by - 2])[:, None]
        inside = (at >= 0) & (at < np.minimum(positions // 512 * 512 + 517, length))
        np.testing.assert_array_equal(out[:, :length], np.where(inside, x[at % length], 7))
    assert "a shifted span, from aligned vectors" in shift.compile(x, out, 1).explain()


def test_a_few_scales_share_the_slot_of_their_codes(device):
    @emmy.kernel
    def scaled(a, codes, scales, c):
        for rows, cols in emmy.grid(c.shape, tile=(64, 64)):
            acc = emmy.zeros((64, 64))
            for ks in emmy.tiles(a.shape[1], 64):
                acc += a[rows, ks] @ (codes[ks, cols].to(emmy.f16) * scales[emmy.span(ks.start // 64, 1), cols])
            c[rows, cols] = acc

    a, codes, scales = normal(70, 200), RANDOM.integers(-8, 8, (200, 80)).astype(np.int8), normal(4, 80)
    scaled(a, codes, scales, c := np.zeros((70, 80), np.float32))
    np.testing.assert_array_equal(c, modelled(a, codes.astype(np.float16) * scales.repeat(64, 0)[:200], "fp32"))
    if emmy.target().has("tma"):
        assert "ring for `codes` and `scales`" in scaled.compile(a, codes, scales, c).explain()
