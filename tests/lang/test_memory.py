"""Spans, gathers, masks, stores and atomics."""

import ml_dtypes
import numpy as np
import pytest
from samples import BF16, F16, F32, integers, normal

import emmy


@emmy.kernel
def copy(x, out, *, tile):
    for index in emmy.grid(out.shape, tile=tile):
        out[index] = x[index]


@pytest.mark.parametrize(
    ("shape", "tile"),
    [
        ((), ()),
        ((1,), (64,)),
        ((1000,), (384,)),
        ((37, 50), (16, 24)),
        ((5, 3), (None, None)),
        ((3, 9, 20), (None, 4, 16)),
        ((2, 3, 4, 5), (2, None, 3, 5)),
        ((0, 8), (4, 4)),
    ],
)
def test_a_grid_covers_its_shape(device, shape, tile):
    x, out = np.asarray(normal(*shape, dtype=F32)), np.zeros(shape, F32)
    copy(x, out, tile=tile)
    np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize("dtype", [F16, BF16, np.int8, np.int16, np.uint32, np.int64, np.uint64, np.bool_])
def test_nothing_outside_a_view_is_written(device, dtype):
    x, whole = integers(20, 40, dtype=dtype), np.ones((32, 64), dtype)
    expected = whole.copy()
    expected[4:24, 16:56] = x
    copy(x, whole[4:24, 16:56], tile=(16, 32))
    np.testing.assert_array_equal(whole, expected)


VIEWS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[:, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "offset": lambda x: x[1:, 1:],
    "broadcast": lambda x: np.broadcast_to(x[3], (9, 24)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_load(device, view):
    x = VIEWS[view](normal(16, 24))
    out = np.zeros(x.shape, F32)
    copy(x, out, tile=(8, 16))
    np.testing.assert_array_equal(out, x)


def test_loads_outside_the_array_give_the_fill(device):
    @emmy.kernel
    def neighbours(x, out, fill):
        for s in emmy.grid(x.shape[0], tile=8):
            out[0, s] = x[emmy.span(s.start - 1, s.size)]
            out[1, s] = emmy.load(x, emmy.span(s.start + 3, s.size), fill=fill)
            out[2, s] = emmy.load(x, emmy.span(s.start, 8, stop=s.start + 2), fill=-s.index)

    whole, out = np.full(30, np.nan, F32), np.zeros((3, 20), F32)
    x, index = whole[4:24], np.arange(20)
    x[:] = index + 1
    neighbours(x, out, -9.0)
    np.testing.assert_array_equal(out, [[0, *x[:-1]], [*x[3:], -9, -9, -9], np.where(index % 8 < 2, x, -index)])


def test_a_span_ends_with_its_loop(device):
    @emmy.kernel
    def describe(x, out, facts, start, stop):
        for _ in emmy.grid(1):
            for s in emmy.tiles(start, stop, 6):
                out[s] = x[s]
                row = emmy.stack([s.start, s.stop, s.valid.sum(), s.index.max(), x[s].sum()])
                facts[(s.start - start) // s.size, :] = row

    x, out, facts = np.ones(20, np.int32), np.zeros(20, np.int32), np.zeros((3, 5), np.int64)
    describe(x, out, facts, 3, 11)
    assert out.tolist() == [0] * 3 + [1] * 8 + [0] * 9
    assert facts.tolist() == [[3, 9, 6, 8, 6], [9, 11, 2, 14, 2], [0] * 5]


def test_a_whole_axis_makes_its_length_static(device):
    @emmy.kernel
    def centre(x, out):
        for rows in emmy.grid(x.shape[0], tile=4):
            tile = x[rows, :]
            assert (x.shape[1], x.ndim, x.dtype) == (tile.shape[1], 2, emmy.f32)
            out[rows, ...] = tile - tile.max(1, keepdims=True) + emmy.arange(emmy.static(out.shape[1]))

    for width in (5, 48, 5):
        x, out = integers(6, width, dtype=F32), np.zeros((6, width), F32)
        centre(x, out)
        np.testing.assert_array_equal(out, x - x.max(1, keepdims=True) + np.arange(width))


def test_static_takes_shapes_and_arithmetic_on_them(device):
    @emmy.kernel
    def swap_halves(x, out):
        half, (rows, _) = emmy.static(x.shape[1] // 2), emmy.static(out.shape)
        for row in emmy.grid(rows):
            out[row, :half], out[row, half:] = x[row, half:], x[row, :half]

    x, out = normal(3, 12), np.zeros((3, 12), F16)
    swap_halves(x, out)
    np.testing.assert_array_equal(out, np.roll(x, 6, 1))


INDICES = {
    "rows": lambda i, j: (i, 1, slice(None)),
    "last": lambda i, j: (slice(None), slice(1, 4), j),
    "pairs": lambda i, j: (i[:, None], j[None, :], slice(None)),
    "middle": lambda i, j: (slice(None), i[:, None] % 2 + j, ...),
    "apart": lambda i, j: (i[:, None], slice(None), j),
    "scalar apart": lambda i, j: (2, slice(None), j),
    "new axes": lambda i, j: (None, i, slice(None), None, slice(None)),
    "all": lambda i, j: (i, i, i[:1]),
}


@pytest.mark.parametrize("name", INDICES)
def test_integer_tiles_index_as_in_numpy(device, name):
    @emmy.kernel
    def gather(x, i, j, out, *, index):
        for _ in emmy.grid(1):
            out[...] = x[index(i[:], j[:])]

    x, i, j = normal(5, 6, 8), np.array([4, 0, 0, 2], np.int32), np.array([3, 1, 4], np.uint8)
    expected = x[INDICES[name](i, j)]
    out = np.zeros(expected.shape, F16)
    gather(x, i, j, out, index=INDICES[name])
    np.testing.assert_array_equal(out, expected)


def test_gathers_and_scatters_outside_the_array_take_no_part(device):
    @emmy.kernel
    def move(x, index, gathered, scattered):
        for s in emmy.grid(index.shape[0], tile=4):
            gathered[s, :] = emmy.load(x, index[s], slice(None), fill=-1)
            emmy.store(scattered, index[s], value=s.index, where=s.valid)

    x, index = integers(5, 8, dtype=F32), np.array([3, -1, 5, 0, 2**32 + 1, -(2**40), 4])
    gathered, whole = np.zeros((7, 8), F32), np.full(9, 9, np.int32)
    move(x, index, gathered, whole[2:7])
    np.testing.assert_array_equal(gathered, [x[i] if 0 <= i < 5 else [-1] * 8 for i in index])
    assert whole.tolist() == [9, 9, 3, 9, 9, 0, 6, 9, 9]


def test_a_loaded_scalar_indexes(device):
    @emmy.kernel
    def embed(table, tokens, out):
        for i, cols in emmy.grid(out.shape, tile=(None, 16)):
            out[i, cols] = table[tokens[i], cols]

    table, out = normal(7, 24), np.ones((4, 24), F16)
    embed(table, np.array([6, -1, 0, 7], np.int32), out)
    np.testing.assert_array_equal(out, [table[6], [0] * 24, table[0], [0] * 24])


def test_masks(device):
    @emmy.kernel
    def triangles(x, lower, upper, flag):
        for rows, cols in emmy.grid(x.shape, tile=(8, 8)):
            below = rows.index[:, None] >= cols.index
            lower[rows, cols] = emmy.load(x, rows, cols, where=below) + emmy.load(x, rows, cols, where=flag)
            emmy.store(upper, rows, cols, value=x[rows, cols], where=~below)
            emmy.store(upper, rows, cols, value=5, where=flag)

    x, lower, upper = normal(11, 13), np.ones((11, 13), F16), np.zeros((11, 13), F16)
    triangles(x, lower, upper, False)
    np.testing.assert_array_equal([lower, upper], [np.tril(x), np.triu(x, 1)])


def test_stores_convert_and_broadcast(device):
    @emmy.kernel
    def fill(out, counts):
        for rows, cols in emmy.grid(counts.shape, tile=(4, 8)):
            out[0, rows, cols] = 0.1
            out[1, rows, cols] = cols.index
            out[2, rows, cols] = rows.index[:, None] > 2
            out[3, rows, cols] = (cols.index / 3)[None, None, :]
            counts[rows, cols] = rows.index[:, None] + 254

    out, counts = np.zeros((4, 6, 9), F16), np.zeros((6, 9), np.uint8)
    fill(out, counts)
    rows, cols = np.indices((6, 9))
    np.testing.assert_array_equal(out, np.array([0.1 + 0 * rows, cols, rows > 2, cols / 3], F16))
    np.testing.assert_array_equal(counts, (rows + 254) % 256)


def test_a_load_sees_an_earlier_store(device):
    @emmy.kernel
    def update(x, alias, out):
        for rows, cols in emmy.grid(x.shape, tile=(16, 16)):
            before = x[rows, cols]
            x[rows, cols] += 1
            alias[rows, cols] *= 2
            out[cols, rows] = (x[rows.index[::-1, None], cols.index][::-1] - before).T

    x, out = integers(32, 16, dtype=F32), np.zeros((16, 32), F32)
    original = x.copy()
    update(x, x, out)
    np.testing.assert_array_equal([x, out.T], [2 * original + 2, original + 2])


def test_a_loop_reads_what_its_last_step_stored(device):
    @emmy.kernel
    def running_sum(x):
        for cols in emmy.grid(x.shape[1], tile=64):
            for row in emmy.range(1, x.shape[0]):
                x[row, cols] += x[row - 1, cols]

    x = integers(6, 80, dtype=F32)
    expected = x.cumsum(0)
    running_sum(x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, np.int8, np.uint8, np.int32, np.uint32, np.int64])
def test_atomic_histogram(device, dtype):
    @emmy.kernel
    def histogram(x, counts):
        for s in emmy.grid(x.shape[0], tile=32):
            emmy.atomic_add(counts, x[s], value=1, where=s.valid)

    x, counts = np.random.default_rng(0).integers(-1, 8, 100), np.zeros(7, dtype)
    histogram(x, counts)
    assert counts.tolist() == [np.sum(x == n) for n in range(7)]


def test_atomic_add_returns_the_old_values(device):
    @emmy.kernel
    def take_tickets(counter, tickets, totals, old):
        for i in emmy.grid(tickets.shape[0]):
            tickets[i] = emmy.atomic_add(counter, 0, value=1)
            old[i, :] = emmy.atomic_add(totals, i, emmy.span(0, 4), value=emmy.arange(4), where=emmy.arange(4) != 1)

    counter, tickets = np.zeros(1, np.int32), np.zeros(5, np.int32)
    totals, old = np.full((5, 3), 7, F32), np.ones((5, 4), F32)
    take_tickets(counter, tickets, totals, old)
    assert (counter.tolist(), sorted(tickets)) == ([5], [0, 1, 2, 3, 4])
    assert (totals.tolist(), old.tolist()) == ([[7, 7, 9]] * 5, [[7, 0, 7, 0]] * 5)


@emmy.kernel
def raise_to(highest, bins, values, old):
    for s in emmy.grid(bins.shape[0], tile=64):
        old[s] = emmy.atomic_max(highest, bins[s], value=values[s], where=s.valid)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, np.int8, np.uint8, np.int32, np.uint32, np.int64])
def test_atomic_max(device, dtype):
    rng = np.random.default_rng(0)
    bins, values = rng.integers(-1, 40, 150), rng.integers(-120, 120, 150).astype(dtype)
    start = rng.integers(-120, 120, 39).astype(dtype)
    highest, old, inside = start.copy(), np.ones_like(values), (bins >= 0) & (bins < 39)
    raise_to(highest, bins, values, old)
    expected = start.copy()
    np.maximum.at(expected, bins[inside], values[inside])
    np.testing.assert_array_equal(highest, expected)
    assert (old[~inside] == 0).all()
    assert all(old[bins == n].min() == start[n] and old[bins == n].max() <= expected[n] for n in set(bins[inside]))


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_in_atomic_max_a_nan_wins_and_zero_has_a_sign(device, dtype):
    tiny = ml_dtypes.finfo(dtype).smallest_subnormal
    highest = np.array([1, -np.nan, -0.0, 0.0, 0.0, -np.inf], dtype)
    raise_to(highest, np.arange(6), np.array([np.nan, np.inf, 0.0, -0.0, tiny, -3], dtype), np.zeros(6, dtype))
    np.testing.assert_array_equal(highest.astype(F32), np.array([np.nan, np.nan, 0, 0, tiny, -3], F32))
    assert not np.signbit(highest[2:4]).any()


def test_an_f32_atomic_takes_subnormals_for_zero(device):
    @emmy.kernel
    def add(totals, addends):
        for s in emmy.grid(totals.shape[0], tile=4):
            emmy.atomic_add(totals, s, value=addends[s])

    least = 2.0**-126
    totals = np.array([least / 2, least, 1.5 * least, least], F32)
    add(totals, np.array([least, least / 2, -least, least], F32))
    assert totals.tolist() == [least, least, 0, 2 * least]


def test_none_arguments_and_function_constants(device):
    @emmy.kernel
    def affine(x, bias, out, *, then=lambda x: x):
        for s in emmy.grid(x.shape[0], tile=16):
            out[s] = then(x[s] if bias is None else x[s] + bias[s])

    x, out = normal(20), np.zeros((2, 20), F16)
    affine(x, None, out[0])
    affine(x, x, out[1], then=emmy.abs)
    np.testing.assert_array_equal(out, [x, abs(x + x)])


def test_check_is_tested_before_every_launch(device):
    @emmy.kernel
    def head(x, out, count):
        emmy.check(x.shape == out.shape, "the shapes differ")
        for s in emmy.grid(count, tile=8):
            emmy.check((count >= 0) & (count * 2 <= x.size), "count is out of range")
            out[s] = x[s]

    x, out = np.ones(10, F32), np.zeros(10, F32)
    head(x, out, 3)
    with pytest.raises(emmy.EmmyError, match="count is out of range"):
        head(x, out, 6)
    with pytest.raises(emmy.EmmyError, match="the shapes differ"):
        head(x, out[:9], 4)
    assert out.sum() == 3


def test_print(capfd):
    @emmy.kernel(device="cpu")
    def show(x):
        for i in emmy.grid(2):
            emmy.print("step", i, "has", x[i], x.dtype)

    show(np.array([1.5, -2], F32))
    assert capfd.readouterr().out.splitlines() == ["step 0 has 1.5 f32", "step 1 has -2 f32"]


def test_a_print_outside_the_grid_comes_once(device, capfd):
    @emmy.kernel
    def fill(x):
        emmy.print("before", x.shape[0])
        for s in emmy.grid(x.shape[0], tile=4):
            x[s] = 1.0
        for step in emmy.range(2):
            emmy.print("after", step)

    fill(np.zeros(16, np.float32))
    assert capfd.readouterr().out.splitlines() == ["before 16", "after 0", "after 1"]
