"""`emmy.auto`, the choices that follow from it, and the coach."""

import gc
import re
import weakref

import numpy as np
import pytest
from assembler import assemble
from products import modelled

import emmy
from emmy.bench.first_try import kernels
from emmy.examples import delta_rule
from emmy.passes.cost import timing
from emmy.runtime.jit import programs


def blank(*shape, dtype=np.float16):
    return np.empty(shape, dtype)


def operands(m, n, k):
    return blank(m, k), blank(k, n), blank(m, n)


@pytest.fixture
def h100():
    with emmy.options(device="cpu", target="sm_90a"):
        yield


def test_the_result_is_right(device):
    a, b = (np.random.default_rng(0).standard_normal(shape).astype(np.float16) for shape in ((50, 72), (72, 88)))
    c = np.zeros((50, 88), np.float32)
    kernels.matmul(a, b, c)
    np.testing.assert_array_equal(c, modelled(a, b, "fp32"))


@pytest.mark.parametrize("target", ["sm_90a", "sm_120", "sm_89"])
@pytest.mark.parametrize("accumulate", ["fp32", "hybrid"])
def test_a_large_product_gets_a_large_tile_that_does_not_spill(target, accumulate):
    with emmy.options(target=target, accumulate=accumulate):
        sizes = kernels.matmul.choose(*operands(4096, 4096, 4096)).constants
        assert sizes["BM"] * sizes["BN"] >= 128 * 128 and sizes["BK"] >= 32
        assert assemble(kernels.matmul.compile(*operands(4096, 4096, 4096)).ptx).faults() == {}


def test_few_long_tiles_fill_the_card(h100):
    assert kernels.matmul.choose(*operands(768, 768, 32768)).blocks > 100
    assert kernels.softmax.choose(blank(4, 262144), blank(4, 262144)).options["split"] == 8
    assert "shared by" not in kernels.softmax.compile(blank(396, 262144), blank(396, 262144)).explain()


def test_a_product_with_its_own_tiles_keeps_its_order(h100):
    assert "shared by" not in kernels.matmul.compile(*operands(64, 64, 1 << 16), BM=64, BN=64, BK=64).explain()


def test_what_the_caller_sets_is_kept(h100):
    with emmy.options(split=1, cluster=1, warps=4):
        choice = kernels.matmul.choose(*operands(768, 768, 32768), BN=32)
    assert (set(choice.constants), choice.options.keys() - {"stages"}) == ({"BM", "BK"}, set())


def test_a_call_may_leave_a_constant_open(h100):
    choice = kernels.column_sums.choose(blank(4096, 4096), blank(4096), BN=emmy.auto)
    assert list(choice.constants) == ["BN"] and choice.blocks >= 32


def test_the_bits_do_not_depend_on_earlier_calls(h100):
    def arithmetic(kernel, m):
        choice = kernel.choose(*operands(m, 1024, 8192))
        return (split := choice.options.get("split", 1)), split != 1 and choice.constants["BK"]

    lengths, used = [40, 700, 8, 130, 64, 200], emmy.kernel(kernels.matmul)
    assert [arithmetic(used, m) for m in lengths] == [arithmetic(emmy.kernel(kernels.matmul), m) for m in lengths]


def test_a_search_schedules_few_candidates_and_lowers_one(h100, monkeypatch):
    seen, after = [], programs.Variant.after
    monkeypatch.setattr(programs.Variant, "after", lambda variant, stage: seen.append(variant) or after(variant, stage))

    @emmy.kernel
    def fresh(a, b, c, *, BM=emmy.auto, BN=emmy.auto, BK=emmy.auto):
        kernels.matmul.function(a, b, c, BM=BM, BN=BN, BK=BK)

    fresh.compile(*operands(1111, 3000, 2048))
    assert 0 < len(seen) <= 30 and sum("lowered" in vars(variant) for variant in seen) <= 1


def test_a_kernel_that_takes_only_some_sizes():
    @emmy.kernel
    def transpose(x, out, *, BM=emmy.auto, BN=emmy.auto):
        for rows, cols in emmy.grid(x.shape, tile=(BM, BN)):
            out[cols, rows] = x[rows, cols].T + emmy.zeros((BM, BN))  # so they must be equal

    x, out = np.arange(7000, dtype=np.float32).reshape(70, 100), np.zeros((100, 70), np.float32)
    transpose(x, out)
    np.testing.assert_array_equal(out, x.T)


def test_a_mistake_is_not_hidden_by_the_search():
    @emmy.kernel
    def wrong(x, *, BLOCK=emmy.auto):
        for span in emmy.grid(x.shape[0], tile=BLOCK):
            x[span] = x[span] + emmy.arange(3)

    with pytest.raises(emmy.EmmyError, match="do not broadcast"):
        wrong(np.zeros(9, np.float32))
    with pytest.raises(emmy.EmmyError, match="after a `\\*`"):
        wrong(emmy.auto)


def test_every_product_of_the_delta_rule_takes_wgmma(h100):
    arrays = *[blank(1, 4, 512, 128)] * 3, *[blank(1, 4, 512, dtype=np.float32)] * 2
    (kernel,) = emmy.compile(delta_rule.gated_delta_rule, *arrays, COLUMNS=128)
    assert "mma.sync" not in kernel.ptx


def test_explain_opens_with_the_time_the_roofline_and_what_binds(h100):
    for kernel, arrays, bound in (
        (kernels.matmul, operands(4096, 4096, 4096), "tensor cores"),
        (kernels.matmul, operands(8, 4096, 16384), "DRAM"),
        (kernels.clear, [blank(10)], "the launch"),
    ):
        line = kernel.compile(*arrays).explain().splitlines()[0]
        time, roofline = map(float, re.findall(r"([\d.]+) µs", line))
        assert line.endswith(f"bound by {bound}") and time > roofline


def products_of_bytes(a, b, c):
    for _ in emmy.grid(1):
        x, y = a[0:64, 0:64].to(emmy.i8), b[0:64, 0:64].to(emmy.i8)
        c[0:64, 0:64] = x.to(emmy.f32) @ y.to(emmy.f32)  # here


def down_the_columns(a, b, c):
    for rows, column in emmy.grid(a.shape, tile=(1024, None)):
        c[rows, column] = a[rows, column]  # here


def filled_with_ones(a, b, c):
    for rows in emmy.grid(a.shape[0], tile=64):
        c[rows, 0:64] = emmy.load(a, rows, emmy.span(0, 64), fill=1) @ b[0:64, 0:64]  # here


def chasing(a, b, c):
    for row in emmy.grid(a.shape[0]):
        at = emmy.var(0)
        for _ in emmy.range(a.shape[1]):
            at[...] = a[row, at].to(emmy.i64)  # here
        c[row, 0] = at


def counting(a, b, c):
    for row, cols in emmy.grid(a.shape, tile=(None, 1024)):
        emmy.atomic_add(c, 0, a[row, cols].to(emmy.i32), value=1)  # here


def two_large_sums(a, b, c):
    for rows in emmy.grid(a.shape[0], tile=128):
        first, second = emmy.zeros((128, 256)), emmy.zeros((128, 256))
        for ks in emmy.tiles(a.shape[1], 32):
            first += a[rows, ks] @ b[ks, 0:256]  # here
            second += a[rows, ks] @ b[ks, 256:512]  # here
        c[rows, 0:256] = first * second


def one_block(a, b, c):
    for _ in emmy.grid(1):  # here
        for row in emmy.range(a.shape[0]):
            c[0, :] = a[row, :]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (products_of_bytes, "leave out the conversion"),
        (down_the_columns, "contiguous axis"),
        (filled_with_ones, "a fill of zero"),
        (chasing, "each step waits for `a`"),
        (counting, "emmy.bincount"),
        (two_large_sums, "registers spill"),
        (one_block, "SMs are idle"),
    ],
)
def test_a_slow_path_gets_its_line_its_cost_and_its_fix(h100, function, words):
    text = emmy.kernel(function).compile(*operands(4096, 4096, 4096)).explain()
    assert re.search(rf"# here\n(  .*\n)*  slow: (?=.*for about [\d.,]+ µs).*{re.escape(words)}", text), text


def test_small_tiles_are_a_slow_path(h100):
    text = kernels.matmul.compile(*operands(4096, 4096, 4096), BM=32, BN=32, BK=32).explain()
    assert "slow: the products wait for their operands" in text


@pytest.mark.parametrize("length", [50, 300, 3000])
def test_a_size_is_found_that_passes_the_kernels_check(h100, length):
    @emmy.kernel
    def row_sums(x, out, *, WIDTH=emmy.auto):
        emmy.check(x.shape[1] <= WIDTH, "a row must fit one tile")
        for row in emmy.grid(x.shape[0]):
            out[row] = x[row, emmy.span(0, WIDTH)].sum()

    assert row_sums.choose(np.empty((100, length), np.float32), np.empty(100, np.float32)).constants["WIDTH"] >= length


@pytest.mark.parametrize("target", ["sm_89", "sm_90a", "sm_120"])
def test_an_element_wise_kernel_gets_tiles_that_fill_a_block(target):
    @emmy.kernel
    def add(x, y, out, *, TILE=emmy.auto):
        for span in emmy.grid(out.shape[0], tile=TILE):
            out[span] = x[span] + y[span]

    with emmy.options(target=target):
        assert 512 <= add.choose(*np.empty((3, 1 << 24), np.float32)).constants["TILE"] <= 16384


def test_a_fast_kernel_gets_no_advice(h100):
    assert "slow" not in kernels.matmul.compile(*operands(4096, 4096, 4096)).explain()


def test_an_array_of_no_axes_is_rated(h100):
    @emmy.kernel
    def scaled_sums(x, scale, out):
        for row in emmy.grid(x.shape[0]):
            total = emmy.var(0.0)
            for cols in emmy.tiles(x.shape[1], 1024):
                total += x[row, cols].sum()
            out[row] = total * scale[()]

    out = np.zeros(2, np.float32)
    scaled_sums(np.ones((2, 100_000), np.float32), np.full((), 2, np.float32), out)
    assert out.tolist() == [200_000] * 2


def test_the_estimate_does_not_follow_from_earlier_calls(h100):
    fresh, used = (emmy.kernel(kernels.matmul.function) for _ in range(2))
    for m in (8, 40, 130, 200, 320):
        used.choose(*operands(m, 4096, 4096))
    assert len({kernel.choose(*operands(300, 4096, 4096)).microseconds for kernel in (fresh, used)}) == 1


def test_a_search_that_met_a_refusal_keeps_no_array_alive():
    @emmy.kernel
    def fill(x, *, BLOCK=emmy.auto):
        emmy.check(x.shape[0] <= BLOCK, "a tile holds it all")
        for span in emmy.grid(x.shape[0], tile=BLOCK):
            x[span] = 1.0

    alive = weakref.ref(x := blank(1000))
    gc.disable()
    try:
        assert fill.choose(x).constants["BLOCK"] >= 1000
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_a_run_of_eight_lengths_is_rated_once(h100, monkeypatch):
    first = kernels.matmul.choose(*operands(1000, 512, 512))
    monkeypatch.setattr(timing, "_counts", None)
    assert kernels.matmul.choose(*operands(993, 512, 512)) == first
    with pytest.raises(TypeError):
        kernels.matmul.choose(*operands(992, 512, 512))
