"""Bit-casts between widths, and what is particular to i16, u16 and u64."""

import numpy as np
import pytest
from assembler import assemble
from lang.checks import assert_gives, assert_like_numpy, emmy_dtype, evaluate
from samples import BF16, F16, F32

import emmy

NUMBERS = [np.dtype(it) for it in (np.int8, np.uint8, np.int16, F16, BF16, F32, np.uint32, np.int64, np.uint64)]
LARGE = np.array([0, 1, 2**32, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1], np.uint64)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("source", NUMBERS, ids=str)
def test_a_bitcast_is_numpys_view(device, source):
    raw = noise(5, 24)
    raw[0] = [0x01, 0x7C, 0x81, 0x7F] * 6  # signalling NaNs, in each float
    likes = [raw.view(dtype) for dtype in NUMBERS]
    results = evaluate(lambda x: [x.bitcast(emmy_dtype(dtype)) for dtype in NUMBERS], [raw.view(source)], likes)
    for result in results:
        np.testing.assert_array_equal(result.view(np.uint8), raw, str(result.dtype))


@pytest.mark.parametrize("shape", [(4,), (2, 1, 1, 3, 1, 1, 2, 8)])
def test_a_bitcast_at_any_rank(device, shape):
    raw = noise(*shape)
    words = raw.view(np.int32)
    assert_gives(lambda raw, words: [raw.bitcast(emmy.i32), words.bitcast(emmy.u8)], [raw, words], [words, raw])


def test_constants_for_u64_pass_the_top_of_i64(device):
    def operators(xp, x):
        arithmetic = [
            x * 0xBF58476D1CE4E5B9,
            x + (2**64 - 1),
            2**63 - x,
            x // 2**63,
            x % (2**63 + 1),
            x ^ np.uint64(2**63),
        ]
        return [*arithmetic, x < 2**63, x == 2**64 - 1, x > -1, x == -1, xp.where(x > 1, x, 2**64 - 5)]

    assert_like_numpy(operators, LARGE)
    assert_gives(lambda: [emmy.full(2, 2**64 - 1, emmy.u64)], [], [LARGE[[-1, -1]]])


@pytest.mark.parametrize("number", [-1, 1, 2**63 - 1])
def test_u64_compares_with_an_argument_by_value(device, number):
    assert_like_numpy(lambda xp, x, n: [x < n, x >= n, x == n, x != n, x <= n, x > n], LARGE, number)


def test_an_argument_that_meets_u64_cannot_be_negative(device):
    assert_like_numpy(lambda xp, x, n: [x + n], LARGE, 2**63 - 1)
    with pytest.raises(emmy.EmmyError, match="does not fit u64"):
        evaluate(lambda x, n: [x + n], [LARGE, -1], [LARGE])


def test_u64_and_a_signed_integer_meet_in_a_float(device):
    x, y = np.array([2**63, 6], np.uint64), np.array([-2, 4])
    expected = np.array([[-(2.0**62), 1.5], [-(2.0**64), 24.5]], F32)
    assert_gives(lambda x, y: [x / y, emmy.fma(x, y, 0.5)], [x, y], expected)


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.uint64])
def test_reductions(device, dtype):
    def reduce(xp, x):
        return [x.sum(0), x.sum(), x.cumsum(1), x.max(1), x.min(0), x.argmax(1), x.argmin(0)]

    x = noise(6, 40 * np.dtype(dtype).itemsize).view(dtype)
    expected = reduce(np, x)
    if dtype is np.uint16:  # which NumPy sums in uint64
        expected[:3] = [total.astype(np.int64) for total in expected[:3]]
    assert_gives(lambda x: reduce(emmy, x), [x], expected)


def test_a_u64_position_beyond_i64_is_outside_the_array(device):
    @emmy.kernel
    def read(x, positions, out):
        for i in emmy.grid(positions.shape[0]):
            at, steps = positions[i], emmy.var(0)
            for _ in emmy.range(at, 4):
                steps += 1
            from_there, up_to_there = x[emmy.span(at, 4)].sum(), x[emmy.span(0, 4, at)].sum()
            out[i, :] = emmy.stack([x[at], x[at + emmy.zeros(2, emmy.u64)].sum(), from_there, up_to_there, steps])

    read(np.array([1, 2, 4, 8]), LARGE, out := np.zeros((LARGE.size, 5), np.int64))
    assert out.tolist() == [[1, 2, 15, 0, 4], [2, 4, 14, 1, 3], *[[0, 0, 0, 15, 0]] * 5]


def test_numpy_scalars_of_these_dtypes_do_not_keep_them():
    def mix(x, *scalars):
        return [*scalars, x + np.int16(1), x + np.uint16(1), x + np.uint64(1)]

    inputs = [np.int8(1), np.int16(-2), np.uint16(3), np.uint64(4)]
    with emmy.options(device="cpu"):
        assert_gives(mix, inputs, [np.int32(-2), np.int32(3), np.int64(4), *[np.int8(2)] * 3])


def test_printing(device, capfd):
    @emmy.kernel
    def show(x):
        for _ in emmy.grid(1):
            emmy.print("%llu", x[6], x[6].to(emmy.u16), x[6].to(emmy.i16))

    show(LARGE)
    assert capfd.readouterr().out == f"%llu {2**64 - 1} 65535 -1\n"


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("name", ["int16", "uint16", "uint64"])
def test_each_library_has_them(name):
    torch = pytest.importorskip("torch")
    array, tensor, dtype = np.zeros(3, name), torch.zeros(3, dtype=getattr(torch, name)), emmy_dtype(name)
    assert [emmy.view(x).dtype for x in (array, tensor, OnlyDLPack(array))] == [dtype] * 3
    assert emmy.empty((2,), dtype, like=array).dtype == array.dtype
    assert emmy.empty((2,), dtype, like=tensor).dtype == tensor.dtype


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.uint64])
@pytest.mark.parametrize("target", ["sm_89", "sm_90a", "sm_120"])
def test_ptxas_takes_them(target, dtype):
    @emmy.kernel
    def mix(x, out):
        for rows, cols in emmy.grid(x.shape, tile=(16, 16)):
            tile = (emmy.load if target == "sm_89" else emmy.tma_load)(x, rows, cols)
            wide = tile.to(emmy.f32)
            rounded = emmy.fmax(emmy.round(wide / 3), emmy.fmin(wide, 5)).to(x.dtype)
            out[rows, cols] = (tile >> tile.T) + (tile << tile.T) + tile // tile.max(0) + rounded
            emmy.print(tile[0, 0])

    x = np.random.default_rng(0).integers(0, 9, (32, 16)).astype(dtype)
    simulated, interpreted = np.zeros((2, *x.shape), dtype)
    with emmy.options(target=target, device="cpu"):
        mix(x, interpreted)
    with emmy.options(target=target, device="sim"):
        mix(x, simulated)
        ptx = mix.compile(x, simulated).ptx
    np.testing.assert_array_equal(simulated, interpreted)
    assert assemble(ptx).cubin
    # The simulator does not run the PTX, so it would not see a shift to the wrong side.
    assert dtype is not np.uint64 or "shr.u64" in ptx
