"""What each instruction computes. Expected values are spelled out element by element, from the PTX specification."""

import itertools

import numpy as np
import pytest
from sim.thread_programs import Kernel, aligned, numbered

from emmy.cpu.sim.meanings import ARITHMETIC, MEANINGS
from emmy.cpu.sim.meanings.arithmetic import elementwise
from emmy.ir.core import DEFINITIONS
from emmy.ir.ops import FUNCTIONS, Elementwise, evaluate
from emmy.ir.ops.thread import Instruction
from emmy.ir.scalar import from_bits, round_to, to_bits
from emmy.ir.types import DTYPES, bf16, bool_, f16, f32, i32

LANES = np.arange(32)


def test_every_instruction_has_a_meaning():
    assert {it for it in DEFINITIONS.values() if issubclass(it, Instruction | Elementwise)} == {*ARITHMETIC, *MEANINGS}


def awkward_values(dtype, rng):
    if dtype is bool_:
        return rng.random(400) < 0.5
    noise = from_bits(dtype, rng.integers(0, 256, 200 * dtype.bytes, np.uint8).view(f"u{dtype.bytes}"))
    floats = [0.0, -0.0, 1.0, -1.5, np.inf, -np.inf, np.nan, 1e-40, 3e38]
    special = floats if dtype.is_float else [0, 1, -1, 7, 31, 32, 64, *dtype.limits]
    return rng.permutation(np.concatenate([noise, rng.choice(round_to(dtype, special), 200)]))


def legal_forms(source):
    for dtype in DTYPES.values():
        yield "cast", dtype, 1
        if dtype.bytes == source.bytes and bool_ not in (dtype, source):
            yield "bitcast", dtype, 1
    if source.is_narrow:
        return
    kinds = {"eq", "ne"} | ({"and", "or", "xor", "not"} if not source.is_float else {"div", "sqrt", "floor", "round"})
    kinds |= {"neg", "abs", "add", "sub", "mul", "min", "max", "lt", "le"} if source is not bool_ else set()
    kinds |= {"floordiv", "mod", "shl", "shr"} if source.is_integer else set()
    for kind in sorted(kinds):
        yield kind, bool_ if FUNCTIONS[kind].is_comparison else source, FUNCTIONS[kind].arity
    if source is f32:
        yield "fma", f32, 3


@pytest.mark.parametrize("source", DTYPES.values(), ids=str)
def test_short_cuts_agree_with_evaluate(source):
    rng = np.random.default_rng(0)
    for kind, dtype, arity in legal_forms(source):
        operands = [awkward_values(source, rng) for _ in range(arity)]
        function, expected = elementwise(kind, dtype, source), evaluate(kind, dtype, source, operands)
        with np.errstate(all="ignore"):
            uniform = np.array([function(*(x[n] for x in operands)) for n in range(40)])
            for actual, wanted in ((function(*operands), expected), (uniform, expected[:40])):
                assert actual.dtype == dtype.carrier, (kind, dtype)
                same = (to_bits(dtype, actual) == to_bits(dtype, wanted)) | (actual != actual) & (wanted != wanted)
                assert same.all(), (kind, dtype)


def test_udiv_and_urem_are_unsigned():
    x, y = np.array([7, -7], np.int32), np.int32(4)
    assert elementwise("udiv", i32, i32)(x, y).tolist() == [1, (2**32 - 7) // 4]
    assert elementwise("urem", i32, i32)(x, y).tolist() == [3, 1]


def test_fma_rounds_once():
    x, y, z = np.float32(1 + 2**-12), np.float32(1 + 2**-12), np.float32(2**-80)
    assert elementwise("fma", f32, f32)(x, y, z) == np.float32(1 + 2**-11 + 2**-23)


def test_special_registers():
    k = Kernel(64, blocks=4, cluster=2)
    out = k.output(*map(k.special, ["tid.x", "ctaid.x", "ctaid.y", "nctaid.x", "cluster_ctarank"]))
    k.run()
    assert out.tolist() == [[thread, block, 0, 4, block % 2] for block in range(4) for thread in range(64)]


def test_loops_and_branches_diverge_and_rejoin():
    k = Kernel(64)

    def step(i, total, odd):
        is_odd = k.calc("eq", k.calc("and", k.calc("add", i, k.tid), 1), 1)
        return k.calc("add", total, i), *k.branch(is_odd, lambda: [k.calc("add", odd, 1)], lambda: [odd])

    total, odd = k.loop(k.calc("urem", k.tid, 7), step, 0, 0)
    out = k.output(total, odd, k.get("shfl", total, 1, mode="bfly"))
    k.run()
    totals = [sum(range(t % 7)) for t in range(64)]
    assert out.tolist() == [[totals[t], sum((i + t) % 2 for i in range(t % 7)), totals[t ^ 1]] for t in range(64)]


def test_a_warp_does_not_wait_at_a_join_for_another():
    k = Kernel(64)
    with k.when(k.calc("eq", k.warp, 1)):
        k.sync()
    (got,) = k.branch(k.calc("eq", k.warp, 1), lambda: [k.load(k.base)], lambda: [k.tid])
    with k.when(k.calc("eq", k.warp, 0)):
        k.store(k.base, 77, guard=k.only(0))
        k.sync()
    out = k.output(got)
    k.run()
    assert out[:, 0].tolist() == [*range(32)] + [77] * 32


def test_warps_in_lockstep_may_wait_for_each_other():
    k = Kernel(64)
    k.mbarriers(1, 1)
    own, other = (k.at(k.smem(k.shared - 16), warp, 8) for warp in (k.warp, k.calc("xor", k.warp, 1)))
    k.do("mbarrier.wait", own, k.calc("xor", k.warp, 1))  # warp 0 passes at once, and then lets warp 1 through
    k.do("mbarrier.arrive", other, guard=k.elect())
    out = k.output(k.warp)
    k.run()
    assert out[:, 0].tolist() == [0] * 32 + [1] * 32


@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
def test_pairs(dtype):
    k = Kernel(target="sm_120")
    values = np.random.default_rng(0).normal(size=(32, 2)).astype(np.float32)
    x, y = k.given(values, f32)
    word = k.get("cvt.pack", x, y, dtype=dtype.name)
    low, high = k.do("unpack", word, results=[dtype, dtype])
    out = k.output(word, k.get("pack", high, low), k.get("add.mixed", k.calc("cast", x, dtype=f16), y, result=f32))
    k.run()
    halves = to_bits(dtype, round_to(dtype, values))
    assert np.array_equal(out.view(np.uint16)[:, :4], halves[:, [0, 1, 1, 0]])
    assert np.array_equal(out.view(np.float32)[:, 2], values[:, 0].astype(np.float16) + values[:, 1])


def test_shuffles_votes_and_elections():
    k = Kernel(64)
    votes = [k.get("bar.all", k.calc("lt", k.tid, n), result=bool_, id=1, threads=64) for n in (63, 64)]
    shuffled = k.get("shfl", k.tid, 5, mode="bfly"), k.get("shfl", k.tid, 3, mode="idx")
    out = k.output(*shuffled, *votes, k.elect())
    k.run()
    assert out[:, :4].tolist() == [[t ^ 5, t // 32 * 32 + 3, 0, 1] for t in range(64)]
    assert out[:, 4].reshape(2, 32).sum(axis=1).tolist() == [1, 1]


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16])
def test_loads_and_stores_of_each_width(size):
    k = Kernel()
    source = aligned(np.random.default_rng(0).integers(128, 256, (33, size), np.uint8))
    target = aligned(np.zeros((32, size), np.uint8))
    words = np.atleast_1d(k.load(k.at(k.pointer(source), k.tid, size), size, offset=size))
    k.store(k.at(k.base, k.tid, size), *words, size=size, offset=32)
    k.do("bar.warp")
    back = np.atleast_1d(k.load(k.at(k.base, k.calc("sub", 31, k.tid), size), size, offset=32))
    k.store(k.at(k.pointer(target), k.tid, size), *back, size=size)
    first_word = k.output(words[0])
    k.run()
    assert np.array_equal(target, source[:0:-1])
    assert np.array_equal(first_word.view(np.uint8), np.pad(source[1:, :4], [(0, 0), (0, max(4 - size, 0))]))


def test_a_guard_skips_threads_and_gives_them_the_fallback():
    k = Kernel()
    address, inside = k.at(k.pointer(numbered(10)[::-1]), k.tid, -4), k.calc("lt", k.tid, 10)
    never = k.const(False, bool_)
    out = k.output(*(k.get("ld.global", address, -1, bytes=4, offset=0, guard=guard) for guard in (inside, never)))
    k.run()
    assert out.tolist() == [[10 - t if t < 10 else -1, -1] for t in range(32)]


@pytest.mark.parametrize("name", ["i32", "i64", "f32", "f16", "bf16"])
def test_atomic_add_serves_every_thread(name):
    k, dtype = Kernel(64, blocks=2), DTYPES[name]
    totals = to_bits(dtype, np.zeros(2, dtype.carrier))
    address = k.at(k.pointer(totals), k.calc("and", k.tid, 1), dtype.bytes)
    old = k.get("atom", address, k.const(1, dtype), result=dtype, dtype=name, combine="add", native=True)
    out = k.output(k.calc("cast", old, dtype=i32))
    k.run()
    assert from_bits(dtype, totals).tolist() == [64, 64]
    assert sorted(out[::2, 0]) == sorted(out[1::2, 0]) == list(range(64))


def test_atomic_add_on_bytes_wraps_and_leaves_the_neighbours():
    k, totals = Kernel(), np.array([5, 100, 7], np.int8)
    out = k.output(k.get("atom", k.at(k.pointer(totals), 1, 1), 3, dtype="i8", combine="add", native=False))
    k.run()
    assert totals.tolist() == [5, 196 - 256, 7] and sorted(out[:, 0]) == list(range(100, 196, 3))


@pytest.mark.parametrize(("count", "trans"), list(itertools.product([1, 2, 4], [False, True])))
def test_ldmatrix_and_stmatrix(count, trans):
    k, rows = Kernel(64), numbered(64, 8, dtype=np.uint16)
    row = k.at(k.base, k.tid, 16)
    k.store(row, *k.given(rows.view(np.int32)))
    k.do("bar.warp")
    words = k.do("ldmatrix", row, results=[i32] * count, offset=0, trans=trans)
    k.do("stmatrix", row, *words, offset=1024, trans=trans)
    k.do("bar.warp")
    stored = k.calc("lt", k.lane, 8 * count)
    back = k.output(*k.do("ld.shared", row, 0, 0, 0, 0, results=[i32] * 4, bytes=16, offset=1024, guard=stored))
    out = k.output(*words)
    k.run()
    for warp, lane, j, half in np.ndindex(2, 32, count, 2):
        r, c = (2 * (lane % 4) + half, lane // 4) if trans else (lane // 4, 2 * (lane % 4) + half)
        assert out.view(np.uint16)[32 * warp + lane, 2 * j + half] == rows[32 * warp + 8 * j + r, c]
    assert np.array_equal(back.view(np.uint16), rows * (np.arange(64) % 32 < 8 * count)[:, None])


def test_cp_async_fills_the_rest_with_zeros():
    k, source = Kernel(target="sm_89"), numbered(32, 8, dtype=np.uint16)
    slot, length = k.at(k.base, k.tid, 16), k.calc("mul", k.calc("urem", k.tid, 9), 2)
    k.do("cp.async", slot, k.at(k.pointer(source), k.tid, 16), length, offset=512, bytes=16)
    k.do("cp.async.commit")
    k.do("cp.async.wait", pending=0)
    out = k.output(*k.load(slot, 16, offset=512))
    k.run()
    assert np.array_equal(out.view(np.uint16), source * (np.arange(8) < LANES[:, None] % 9))


@pytest.mark.parametrize("width", [0, 32, 64, 128])
def test_tma_swizzles_fills_and_clips(width):
    k, columns = Kernel(), (width or 16) // 4
    source, target = numbered(10, 40), aligned(np.zeros((12, 48), np.int32))
    (full,), one = k.mbarriers(1), k.elect()
    tensor_map = k.tensor_map(source, [columns, 16], width, extents=[38, 10])
    k.do("tensormap.prefetch", tensor_map)
    k.do("mbarrier.arrive.expect_tx", full, bytes=64 * columns, guard=one)
    k.tma_load(k.base, tensor_map, full, 40 - columns, -2, guard=one)
    k.do("mbarrier.wait", full, 0)
    out = k.output(*(k.load(k.at(k.base, k.tid), offset=128 * n) for n in range(columns // 2)))
    k.do("tma.store", k.base, k.tensor_map(target[:9, :32], [columns, 16], width), 4, 1, guard=one)
    k.do("tma.commit", guard=one)
    k.do("tma.wait_read", pending=0, guard=one)
    k.run()
    box = np.zeros((16, columns), np.int32)
    box[2:12, :-2] = source[:, 40 - columns : 38]
    physical = out.T.reshape(16, -1, 4)
    for row, chunk in np.ndindex(physical.shape[:2]):
        twist = {0: 0, 32: row // 4 % 2, 64: row // 2 % 4, 128: row % 8}[width]
        assert np.array_equal(physical[row, chunk ^ twist], box[row, 4 * chunk : 4 * chunk + 4])
    expected = np.zeros_like(target)
    expected[1:9, 4 : min(4 + columns, 32)] = box[:8, :28]
    assert np.array_equal(target, expected)


def test_multicast_fills_every_block():
    k, source = Kernel(blocks=2, cluster=2), numbered(2, 32)
    (full,), one, rank = k.mbarriers(1), k.elect(), k.special("cluster_ctarank")
    k.do("mbarrier.arrive.expect_tx", full, bytes=256, guard=one)
    k.tma_load(k.at(k.base, rank, 128), k.tensor_map(source, [32, 1]), full, 0, rank, mask=3, guard=one)
    k.do("mbarrier.wait", full, 0)
    out = k.output(*(k.load(k.at(k.base, k.tid), offset=offset) for offset in (0, 128)))
    k.run()
    assert np.array_equal(out, np.concatenate([source.T, source.T]))


def test_printf(capsys):
    k = Kernel()
    with k.when(k.calc("lt", k.tid, 2)):
        k.do("printf", k.calc("cast", k.tid, dtype=DTYPES["i64"]), k.const(1.5, f32), format="%lld: %g%%\n")
    k.run()
    assert capsys.readouterr().out == "0: 1.5%\n1: 1.5%\n"
