"""Swapped operands, and loops that a cluster shares."""

import numpy as np
import pytest
from products import modelled

import emmy
from emmy.examples import selective_scan
from emmy.ir.schedule import TileOrder

pytestmark = pytest.mark.sampled(3)

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float16):
    return RANDOM.standard_normal(shape).astype(dtype)


def on_cpu(kernel, *arguments, **constants):
    """The last argument, as the CPU writes it under the same schedule and arithmetic."""
    out, options = np.zeros_like(arguments[-1]), emmy.current_options()
    with emmy.options(device="cpu", target=options.target.name if options.device != "cuda" else None):
        kernel(*arguments[:-1], out, **constants)
    return out


def own_target():
    with emmy.options(target=None):
        return emmy.target()


def explained(kernel, *arguments, target="sm_90a", **constants):
    with emmy.options(target=target):
        return kernel.compile(*arguments, **constants).explain()


@emmy.kernel
def linear(x, weight, bias, out, *, BM, BN):
    for rows, cols in emmy.grid(out.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN))
        for ks in emmy.tiles(x.shape[1], 64):
            acc += x[rows, ks] @ weight[cols, ks].T
        out[rows, cols] = (acc + bias[cols]).to(out.dtype)


@pytest.mark.parametrize(("BM", "BN", "dtype"), [(40, 64, np.float16), (80, 128, np.float16), (24, 64, np.float32)])
@pytest.mark.parametrize("n", [136, 131])
def test_swapped_operands_keep_every_bit(device, BM, BN, dtype, n):
    x, weight, bias = normal(90, 200), normal(n, 200), normal(n, dtype=np.float32)
    out = np.zeros((90, 136), dtype)
    linear(x, weight, bias, out[:, :n], BM=BM, BN=BN)
    np.testing.assert_array_equal(out[:, :n], (modelled(x, weight.T, "fp32") + bias).astype(dtype))
    assert not out[:, n:].any()


def test_a_short_tile_gets_wgmma_by_a_swap_and_is_stored_by_tma():
    text = explained(linear, normal(90, 64), normal(128, 64), normal(128), normal(90, 128), BM=80, BN=128)
    assert "swapped" in text and "by wgmma" in text and "store to `out`: through shared memory, by TMA" in text


@emmy.kernel
def dequantised(x, levels, scales, out):
    for rows, cols in emmy.grid(out.shape, tile=(64, 64)):
        acc = emmy.zeros((64, 64))
        for ks in emmy.tiles(x.shape[1], 64):
            acc += x[rows, ks] @ (levels[cols, ks].to(emmy.f16) * scales[cols][:, None]).T
        out[rows, cols] = acc


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_computed_right_operand_stays_in_registers(device, dtype):
    x, levels, scales = normal(70, 208), RANDOM.integers(0, 256, (100, 208)).astype(dtype), normal(100)
    out = np.zeros((70, 100), np.float32)
    dequantised(x, levels, scales, out)
    np.testing.assert_array_equal(out, modelled(x, (levels * scales[:, None]).astype(np.float16).T, "fp32"))
    assert "the left operand from registers" in dequantised.compile(x, levels, scales, out).explain()


@pytest.mark.parametrize(
    "options", [dict(split=2), dict(split=3, accumulate="hybrid"), dict(split=8), dict(split=2, cluster=(2, 1))]
)
@pytest.mark.parametrize("BM", [64, 48])
def test_a_shared_product_has_the_cpus_bits(device, options, BM):
    x, weight, bias, out = normal(70, 328), normal(72, 328), normal(72), np.zeros((70, 72), np.float16)
    with emmy.options(**options):
        linear(x, weight, bias, out, BM=BM, BN=64)
        if device != "cuda" or emmy.target().name == "sm_90a":
            np.testing.assert_array_equal(out, on_cpu(linear, x, weight, bias, out, BM=BM, BN=64))
    np.testing.assert_allclose(out, x.astype(float) @ weight.T.astype(float) + bias, atol=0.1)


def test_the_parts_of_a_sum_are_added_in_order():
    x, weight, out = normal(64, 320), normal(64, 320), np.zeros((64, 64), np.float32)
    with emmy.options(device="cpu", target="sm_90a", split=3):
        linear(x, weight, np.zeros(64, np.float32), out, BM=64, BN=64)
        parts = [modelled(x[:, k : k + 128], weight[:, k : k + 128].T, "fp32") for k in (0, 128, 256)]
    np.testing.assert_array_equal(out, parts[0] + parts[1] + parts[2])


@emmy.kernel
def online_softmax(x, out):
    for row in emmy.grid(x.shape[0]):
        largest, total = emmy.var(-1e30), emmy.var(0.0)
        for cols in emmy.tiles(x.shape[1], 128):
            values = emmy.load(x, row, cols, fill=-np.inf)
            new = emmy.maximum(largest, values.max())
            total[...] = total * emmy.exp(largest - new) + emmy.exp(values - new).sum()
            largest[...] = new
        for cols in emmy.tiles(x.shape[1], 128):
            out[row, cols] = emmy.exp(x[row, cols] - largest) / total


@pytest.mark.parametrize("length", [100, 1500])
def test_a_sum_under_a_running_maximum_is_shared(device, length):
    x = normal(2, length, dtype=np.float32) * 3 + np.linspace(0, 9, length, dtype=np.float32)
    out, weights = np.zeros_like(x), np.exp(x.astype(float))
    with emmy.options(split=4):
        online_softmax(x, out)
        assert explained(online_softmax, x, out).count("shared by 4 blocks") == 2
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True), rtol=1e-5)


def test_integer_sums_and_extremes_are_shared_from_any_start(device):
    @emmy.kernel(split=5)
    def summary(x, out, counts):
        for cols in emmy.grid(x.shape[1], tile=24):
            total, least = emmy.full(24, 7), emmy.full(24, -90, emmy.i8)
            for rows in emmy.tiles(3, x.shape[0], 8):
                total -= x[rows, cols].sum(0)
                least[...] = emmy.minimum(least, x[rows, cols].min(0))
            out[:, cols] = emmy.stack([total, least])
            emmy.atomic_add(counts, 0, value=1)

    x, out, counts = RANDOM.integers(-100, 100, (77, 30), np.int8), np.zeros((2, 30), np.int64), np.zeros(1, np.int32)
    summary(x, out, counts)
    np.testing.assert_array_equal(out, [7 - x[3:].sum(0), np.minimum(x[3:].min(0), -90)])
    assert counts == 2
    assert "shared by 5 blocks" in explained(summary, x, out, counts)


def test_a_second_shared_loop_has_the_first_ones_sums_in_every_warp(device):
    @emmy.kernel(split=2)
    def centre(x, out):
        for rows in emmy.grid(x.shape[0], tile=32):
            total = emmy.zeros(32)
            for cols in emmy.tiles(x.shape[1], 64):
                total += x[rows, cols].sum(1)
            for cols in emmy.tiles(x.shape[1], 64):
                out[rows, cols] = x[rows, cols] - total[:, None]

    x, out = RANDOM.integers(-9, 9, (32, 256)).astype(np.float32), np.zeros((32, 256), np.float32)
    centre(x, out)
    np.testing.assert_array_equal(out, x - x.sum(1, keepdims=True))
    assert explained(centre, x, out).count("shared by 2 blocks") == 2


def growing(x, out):
    for row in emmy.grid(x.shape[0]):
        total = emmy.var(0.0)
        for cols in emmy.tiles(x.shape[1], 32):
            total[...] = total * emmy.exp(x[row, 0]) + x[row, cols].sum()
        out[row, 0] = total


def prefixes(x, out):
    for row in emmy.grid(x.shape[0]):
        total = emmy.var(0.0)
        for col in emmy.range(x.shape[1]):
            total += x[row, col]
            out[row, col] = total


def last_wins(x, out):
    for row in emmy.grid(x.shape[0]):
        for col in emmy.range(x.shape[1]):
            out[row, 0] = x[row, col]


def in_place(x, out):
    for row in emmy.grid(x.shape[0]):
        for cols in emmy.tiles(x.shape[1], 32):
            out[row, cols] += x[row, cols]


def last_exchange_wins(x, out):
    for row in emmy.grid(x.shape[0]):
        for col in emmy.range(x.shape[1]):
            emmy.atomic_exchange(out, row, 0, value=x[row, col])


def later_steps_read(x, out):
    for row in emmy.grid(x.shape[0]):
        total = emmy.var(0.0)
        for col in emmy.range(x.shape[1]):
            loaded = emmy.var(0.0)
            with emmy.when(col < 32):
                out[row, col] = 1
            with emmy.otherwise():
                loaded[...] = out[row, col - 32]
            total += loaded
        x[row, 0] = total


@pytest.mark.parametrize("function", [growing, prefixes, last_wins, in_place, last_exchange_wins, later_steps_read])
def test_a_loop_whose_steps_depend_on_each_other_stays_whole(function):
    x = normal(2, 64, dtype=np.float32)
    assert "no split, as" in explained(emmy.kernel(function, split=2), x, x.copy())


@pytest.mark.parametrize("rows", [1, 4, 8])
@pytest.mark.parametrize("counts", [(1, 1), (3, 5), (2, 9, 4), (17, 3)])
def test_the_order_of_tiles_numbers_each_once(counts, rows):
    numbers = [TileOrder(True, rows).number_of(indices, counts) for indices in np.ndindex(counts)]
    assert sorted(numbers) == list(range(np.prod(counts)))


@pytest.mark.parametrize(
    ("m", "n", "options"),
    [(100, 40, {}), (620, 216, {}), (100, 1080, dict(transport="cp_async")), (60, 1090, {})],
)
def test_stream_k_gives_the_cpus_bits(device, m, n, options):
    x, weight, bias = normal(m, 120), normal(n, 120), normal(n, dtype=np.float32)
    out = np.zeros((m, n), np.float32)
    with emmy.options(split="stream_k", **options):
        linear(x, weight, bias, out, BM=64, BN=16)
        if device != "cuda" or emmy.target() == own_target():  # another card's schedule has no model here
            np.testing.assert_array_equal(out, on_cpu(linear, x, weight, bias, out, BM=64, BN=16))
    np.testing.assert_allclose(out, x.astype(np.float32) @ weight.T.astype(np.float32) + bias, atol=1e-3)


@pytest.mark.parametrize(("tiles", "shared"), [(66, 66), (67, 0), (132, 0), (140, 8), (199, 0)])
def test_stream_k_shares_a_last_wave_that_is_at_most_half_full(tiles, shared):
    x, weight, bias = normal(16 * tiles, 512), normal(16, 512), np.zeros(16, np.float32)
    results = {split: np.zeros((16 * tiles, 16), np.float32) for split in (1, 2, "stream_k")}
    for split, out in results.items():
        with emmy.options(device="cpu", target="sm_90a", split=split):
            linear(x, weight, bias, out, BM=16, BN=16)
    whole = 16 * (tiles - shared)
    assert (results[1] != results[2]).mean() > 0.5
    np.testing.assert_array_equal(results["stream_k"], np.concatenate([results[1][:whole], results[2][whole:]]))


@pytest.mark.parametrize("rows", [0, 50, 300])
def test_a_loops_reductions_meet_once(device, rows):
    @emmy.kernel(split=1)
    def columns(x, totals, largest):
        for cols in emmy.grid(x.shape[1], tile=32):
            total, most = emmy.full(32, 5, emmy.i32), emmy.full(32, -1, emmy.i32)
            for span in emmy.tiles(x.shape[0], 64):
                total += x[span, cols].sum(0)
                most[...] = emmy.maximum(most, x[span, cols].max(0))
            totals[cols], largest[cols] = total, most

    x, results = RANDOM.integers(0, 1000, (rows, 40), np.int32), np.zeros((2, 40), np.int32)
    columns(x, *results)
    np.testing.assert_array_equal(results, [x.sum(0) + 5, x.max(0, initial=-1)])
    assert not rows or "meet once, after the loop" in explained(columns, x, *results)


def test_a_scanned_axis_stays_within_threads_before_a_summed_one():
    u, b = normal(2, 64, 64), normal(2, 64, 16)
    arguments = u, u, normal(64, 16, dtype=np.float32), b, b, normal(64, dtype=np.float32), u.copy()
    assert "changes threads" not in explained(selective_scan.by_scans, *arguments)


def test_stream_k_takes_no_cluster(device):
    x, weight, bias = normal(640, 128), normal(112, 128), normal(112, dtype=np.float32)
    out = np.zeros((640, 112), np.float32)
    with emmy.options(split="stream_k", cluster=(2, 1)):
        linear(x, weight, bias, out, BM=64, BN=16)
    np.testing.assert_allclose(out, x.astype(np.float32) @ weight.T.astype(np.float32) + bias, atol=1e-3)


def test_stream_k_without_a_producer_waits_for_its_slots(device):
    @emmy.kernel(split="stream_k")
    def bounded(x, weight, lengths, out):
        for rows, cols in emmy.grid(out.shape, tile=(64, 16)):
            acc = emmy.zeros((64, 16))
            for ks in emmy.tiles(lengths[emmy.span(0, 32)].max(), 64):
                acc += x[rows, ks] @ weight[cols, ks].T
            out[rows, cols] = acc

    x, weight, out = normal(640, 256), normal(224, 256), np.zeros((640, 224), np.float32)
    bounded(x, weight, np.full(32, 256, np.int32), out)
    np.testing.assert_allclose(out, x.astype(np.float32) @ weight.T.astype(np.float32), atol=1e-3)


@pytest.mark.parametrize("split", [2, "stream_k"])
def test_a_saved_kernel_keeps_its_split(device, split, tmp_path):
    x, weight, bias = normal(640, 128), normal(224, 128), normal(224, dtype=np.float32)
    out, expected = np.zeros((2, 640, 224), np.float32)
    with emmy.options(split=split):
        linear.compile(x, weight, bias, out, BM=64, BN=16).save(tmp_path / "linear.emmy")
        if device != "cuda":
            with pytest.raises(emmy.EmmyError, match="GPU"):
                emmy.load_kernel(tmp_path / "linear.emmy")(x, weight, bias, out)
            return
        linear(x, weight, bias, expected, BM=64, BN=16)
    emmy.load_kernel(tmp_path / "linear.emmy")(x, weight, bias, out)
    np.testing.assert_array_equal(out, expected)
