"""What `.compile` accepts, `ptxas` assembles, and `.explain()` tells where the sums do not fit the registers."""

import random
import re

import numpy as np
import pytest
from assembler import assemble

import emmy
from emmy.ops.gemm import product


@emmy.kernel
def sums(a, b, c, *, BM, BN, COUNT=1):
    for rows, cols in emmy.grid(c.shape, tile=(BM, BN)):
        accs = [emmy.zeros((BM, BN)) for _ in range(COUNT)]
        for ks in emmy.tiles(a.shape[1], 32):
            x = a[rows, ks]
            for number, acc in enumerate(accs):
                acc += x @ b[number, ks, cols]
        c[rows, cols] = sum(accs[1:], accs[0]).to(c.dtype)


def spilled_and_noted(bm, bn, count=1, **options):
    a = np.zeros((512, 512), np.float16)
    with emmy.options(device="cpu", **options):
        compiled = sums.compile(a, np.zeros((3, 512, 512), np.float16), a.copy(), BM=bm, BN=bn, COUNT=count)
    spilled = int(re.search(r"(\d+) bytes spill stores", assemble(compiled.ptx).log)[1])
    return spilled, "registers will spill" in compiled.explain()


@pytest.mark.parametrize(
    ("bm", "bn", "warps"),
    [(192, 256, None), (192, 208, None), (192, 256, 12), (256, 144, 16), (320, 128, 20), (256, 208, 8)],
)
def test_the_producers_threads_count(bm, bn, warps):
    assert spilled_and_noted(bm, bn, target="sm_90a", warps=warps) == (0, False)


def test_a_producer_with_many_panels_and_its_own_share_does_not_spill():
    a, shares = np.zeros((512, 512), np.float16), np.zeros((4, 512, 512), np.float32)
    with emmy.options(device="cpu", target="sm_90a"):
        compiled = emmy.kernel(product).compile(a.T, a, shares, None, in_shares=True, BM=192, BN=256, BK=64)
    assert " 0 bytes spill stores" in assemble(compiled.ptx).log


@pytest.mark.parametrize("target", ["sm_90a", "sm_89"])
def test_all_live_sums_count(target):
    spilled, noted = spilled_and_noted(128, 256, 2, target=target)
    assert spilled and noted
    assert spilled_and_noted(64, 256, 2, target=target) == (0, False)  # it takes more warps


@pytest.mark.parametrize(("bm", "bn", "warps"), [(192, 256, None), (256, 144, 16)])
def test_the_largest_tiles_are_right(device, bm, bn, warps):
    a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype(np.float16) for shape in [(200, 96), (1, 96, 264)])
    with emmy.options(warps=warps):
        sums(a, b, c := np.zeros((200, 264), np.float32), BM=bm, BN=bn)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b[0])


@pytest.mark.long
@pytest.mark.parametrize("seed", range(150))
def test_any_large_tile_is_refused_or_assembles(seed):
    pick = random.Random(seed).choice
    shape = pick([64, 128, 192, 256, 320, 384, 448, 512]), pick(range(64, 328, 8)), pick([1, 1, 1, 2, 3])
    target = pick(["sm_90a"] * 4 + ["sm_120", "sm_89"])
    try:
        spilled, noted = spilled_and_noted(*shape, target=target, warps=pick([None] * 4 + [*range(4, 33, 4)]))
    except emmy.EmmyError as error:
        assert re.search("too large|shared memory", error.message)
    else:
        assert noted or spilled <= 256, shape
        assert spilled or not noted, shape


@emmy.kernel
def stores_last(a, b, c, *, SIDE):
    for number in emmy.grid(c.shape[0]):
        rows, ks = emmy.span(0, SIDE), emmy.span(0, 32)
        products = [a[number, rows, ks] @ b[each, ks, rows] for each in range(5)]
        old = c[number, 0, rows, rows]
        for each, tile in enumerate(products):
            c[number, each, rows, rows] = tile + old if each == 4 else tile


def test_products_wait_for_their_turn_where_all_would_spill(device):
    a, b, c = (
        np.random.default_rng(0).integers(-2, 3, shape) for shape in [(2, 128, 32), (5, 32, 128), (2, 5, 128, 128)]
    )
    wanted = a[:, None] @ b
    wanted[:, 4] += c[:, 0]  # which is read before it is overwritten
    stores_last(*(operands := (a.astype(np.float16), b.astype(np.float16), c.astype(np.float32))), SIDE=128)
    np.testing.assert_array_equal(operands[2], wanted)
    compiled = stores_last.compile(*operands, SIDE=128)
    assert "is reordered" in compiled.explain() and "will spill" not in compiled.explain()
