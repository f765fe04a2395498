"""Where an f16 partial sum begins and ends, bit for bit against the slow model."""

import numpy as np
import pytest
from products import TILE, modelled, plain, run
from samples import BF16, normal
from tensor_core_model import assert_same_bits

import emmy

K = 336
A, B = normal(24, K), normal(K, 24)


@pytest.fixture(autouse=True)
def hybrid():
    with emmy.options(accumulate="hybrid"):
        yield


def in_pieces(pieces, promote_every=64, accumulate="hybrid", between=lambda acc: acc):
    """The sum when a chunk also ends with each piece, a list of positions along K."""
    acc = np.zeros((24, 24), np.float32)
    for ks in pieces:
        if accumulate == "fp16":
            acc = between(acc) + modelled(A[:, ks], B[ks], "fp16")
        else:
            acc = modelled(A[:, ks], B[ks], accumulate, promote_every, between(acc))
    return acc


def cut(size, start=0, stop=K):
    return [np.arange(k, min(k + size, stop)) for k in range(start, stop, size)]


@pytest.mark.parametrize("target", ["sm_120", "sm_89"])
@pytest.mark.parametrize("BK", [16, 32, 48, 64, 128])
def test_a_chunk_is_promote_every_products_whatever_the_tile(target, BK):
    for promote_every in range(16, 257, 16):
        with emmy.options(device="cpu", target=target, promote_every=promote_every):
            assert_same_bits(plain(A, B, BK), modelled(A, B, "hybrid", promote_every))


@pytest.mark.parametrize(("BK", "promote_every"), [(16, 64), (32, 48), (48, 64), (64, 16), (64, 256), (128, 96)])
def test_chunks_cross_steps_on_every_device(device, BK, promote_every):
    with emmy.options(promote_every=promote_every):
        assert_same_bits(plain(A, B, BK), modelled(A, B, "hybrid", promote_every))


@pytest.mark.parametrize("BK", [8, 40])
def test_the_zeros_that_fill_up_a_tile_count_toward_a_chunk(device, BK):
    filled = np.concatenate([np.pad(ks, (0, -BK % 16), constant_values=K) for ks in cut(BK)])
    a, b = np.pad(A, ((0, 0), (0, 1)))[:, filled], np.pad(B, ((0, 1), (0, 0)))[filled]
    assert_same_bits(plain(A, B, BK), modelled(a, b, "hybrid"))


@pytest.mark.parametrize("BK", [16, 48, 128])
def test_fp16_never_promotes(device, BK):
    with emmy.options(accumulate="fp16", promote_every=16):
        assert_same_bits(plain(A, B, BK), modelled(A, B, "fp16").astype(np.float32))


@pytest.mark.parametrize("accumulate", ["hybrid", "fp16"])
def test_bf16_stays_fp32(device, accumulate):
    a, b = A.astype(BF16), B.astype(BF16)
    with emmy.options(accumulate=accumulate):
        assert_same_bits(plain(a, b), modelled(a, b, "fp32"))


@pytest.mark.parametrize("accumulate", ["hybrid", "fp16"])
def test_scaling_the_accumulator_ends_a_chunk(device, accumulate):
    @emmy.kernel
    def decaying(a, b, c):
        for rows, cols in emmy.grid(c.shape, tile=TILE):
            acc = emmy.zeros(TILE, emmy.f32)
            for ks in emmy.tiles(a.shape[1], 48):
                acc *= 0.5
                acc += a[rows, ks] @ b[ks, cols]
            c[rows, cols] = acc

    with emmy.options(accumulate=accumulate):
        result = run(decaying, A, B)
    assert_same_bits(result, in_pieces(cut(48), accumulate=accumulate, between=lambda acc: acc / 2))


def test_reading_the_accumulator_ends_a_chunk(device):
    @emmy.kernel
    def with_history(a, b, c, history):
        for rows, cols in emmy.grid(c.shape, tile=TILE):
            acc = emmy.zeros(TILE, emmy.f32)
            for step in emmy.range(history.shape[0]):
                ks = emmy.span(step * 48, 48)
                acc += a[rows, ks] @ b[ks, cols]
                history[step, rows, cols] = acc
            c[rows, cols] = acc

    history = np.zeros((K // 48, 24, 24), np.float32)
    assert_same_bits(run(with_history, A, B, history), in_pieces(cut(48)))
    assert_same_bits(history, np.stack([in_pieces(cut(48)[: step + 1]) for step in range(len(history))]))


def test_the_end_of_a_loop_ends_a_chunk(device):
    @emmy.kernel
    def in_two_loops(a, b, c, middle):
        for rows, cols in emmy.grid(c.shape, tile=TILE):
            acc = emmy.zeros(TILE, emmy.f32)
            for start, stop in ((0, middle), (middle, a.shape[1])):
                for ks in emmy.tiles(start, stop, 32):
                    acc += a[rows, ks] @ b[ks, cols]
            c[rows, cols] = acc

    for middle in (0, 32, 96):
        assert_same_bits(run(in_two_loops, A, B, middle), in_pieces([np.arange(middle), np.arange(middle, K)]))


def test_the_end_of_an_inner_loop_ends_a_chunk(device):
    @emmy.kernel
    def nested(a, b, c):
        for rows, cols in emmy.grid(c.shape, tile=TILE):
            acc = emmy.zeros(TILE, emmy.f32)
            for outer in emmy.tiles(a.shape[1], 96):
                for ks in emmy.tiles(outer.start, outer.stop, 32):
                    acc += a[rows, ks] @ b[ks, cols]
            c[rows, cols] = acc

    assert_same_bits(run(nested, A, B), in_pieces(cut(96)))


@pytest.mark.parametrize(("first", "second"), [(16, 32), (64, 48), (48, 64)])
def test_two_products_share_their_accumulators_chunks(device, first, second):
    @emmy.kernel
    def two_each_step(a, b, c, *, first, second):
        for rows, cols in emmy.grid(c.shape, tile=TILE):
            acc = emmy.zeros(TILE, emmy.f32)
            for k in emmy.range(0, a.shape[1], first + second):
                for ks in (emmy.span(k, first), emmy.span(k + first, second)):
                    acc += a[rows, ks] @ b[ks, cols]
            c[rows, cols] = acc

    assert_same_bits(run(two_each_step, A, B, first=first, second=second), modelled(A, B, "hybrid"))


def test_two_accumulators_have_chunks_of_their_own(device):
    @emmy.kernel
    def side_by_side(a, b, c, d):
        for rows, cols in emmy.grid(c.shape, tile=TILE):
            short, long = emmy.zeros(TILE, emmy.f32), emmy.zeros(TILE, emmy.f32)
            for ks in emmy.tiles(a.shape[1], 32):
                x, y = a[rows, ks], b[ks, cols]
                short += emmy.mma_hybrid(x, y, promote_every=48)
                long += emmy.mma_hybrid(x, y, promote_every=128)
            c[rows, cols], d[rows, cols] = short, long

    d = np.zeros((24, 24), np.float32)
    with emmy.options(accumulate="fp32"):
        assert_same_bits(run(side_by_side, A, B, d), modelled(A, B, "hybrid", 48))
    assert_same_bits(d, modelled(A, B, "hybrid", 128))


def test_an_fp32_product_ends_a_chunk(device):
    @emmy.kernel
    def alternating(a, b, c):
        for rows, cols in emmy.grid(c.shape, tile=TILE):
            acc = emmy.zeros(TILE, emmy.f32)
            for k in emmy.range(0, a.shape[1], 48):
                first, second = emmy.span(k, 32), emmy.span(k + 32, 16)
                acc += a[rows, first] @ b[first, cols]
                acc += emmy.mma(a[rows, second], b[second, cols])
            c[rows, cols] = acc

    expected = None
    for ks in cut(48):
        expected = modelled(A[:, ks[:32]], B[ks[:32]], "hybrid", acc=expected)
        expected = modelled(A[:, ks[32:]], B[ks[32:]], "fp32", acc=expected)
    assert_same_bits(run(alternating, A, B), expected)


def test_a_bare_product_outside_any_loop(device):
    @emmy.kernel
    def at_once(a, b, c):
        for rows, cols in emmy.grid(c.shape, tile=TILE):
            c[rows, cols] = a[rows, :] @ b[:, cols]

    assert_same_bits(run(at_once, A[:, :104], B[:104]), in_pieces([np.arange(104)]))


def test_the_model_tells_these_cases_apart():
    outcomes = [in_pieces(cut(size), every) for size, every in ((K, 64), (K, 48), (96, 64), (K, 256), (32, 64))]
    assert len({outcome.tobytes() for outcome in outcomes}) == len(outcomes)
