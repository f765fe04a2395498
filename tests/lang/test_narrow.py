"""The dtypes of eight and four bits. `ml_dtypes` is the oracle."""

import numpy as np
import pytest

import emmy
from emmy import bf16, e2m1, e4m3, e5m2, e8m0, f16, f32, i4, u4, u8

ml = pytest.importorskip("ml_dtypes")
ORACLES = {e4m3: ml.float8_e4m3fn, e5m2: ml.float8_e5m2, e8m0: ml.float8_e8m0fnu, e2m1: ml.float4_e2m1fn}
ORACLES |= {i4: ml.int4, u4: ml.uint4, f16: np.float16, bf16: ml.bfloat16, f32: np.float32}
FLOATS = [e4m3, e5m2, e8m0, e2m1]
BYTES = np.arange(256, dtype=np.uint8)


@emmy.kernel
def apply(x, out, *, function):
    for row in emmy.grid(x.shape[0]):
        out[row, :] = function(x[row, :])


def run(function, x, dtype, length=None):
    out = np.zeros((1, length or x.size), dtype)
    apply(x.reshape(1, -1), out, function=function)
    return out[0]


def values_of(codes, dtype):
    codes = np.stack([codes & 15, codes >> 4], -1).ravel() if dtype.is_nibble else codes
    with np.errstate(invalid="ignore"):
        return codes.view(ORACLES[dtype]).astype(np.float32)


def assert_same(actual, expected):
    with np.errstate(invalid="ignore"):
        actual, expected = (it.astype(np.float32) for it in (actual, expected))
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("dtype", [*FLOATS, i4, u4], ids=str)
def test_every_code_widens_exactly(device, dtype):
    expected = values_of(BYTES, dtype)
    for wide in (f32, bf16, f16):
        found = run(lambda x, wide=wide: x.bitcast(dtype).to(wide), BYTES, ORACLES[wide], len(expected))
        with np.errstate(over="ignore"):
            assert_same(found, expected.astype(ORACLES[wide]))


def test_every_code_without_the_cards_conversions():
    with emmy.options(device="sim", target="sm_86"):
        for dtype in (e4m3, e5m2):
            assert_same(run(lambda x, to=dtype: x.bitcast(to).to(f32), BYTES, np.float32), values_of(BYTES, dtype))
            test_a_cast_rounds_to_nearest_and_saturates("sim", dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_cast_rounds_to_nearest_and_saturates(device, dtype):
    grid = np.unique(np.abs(values_of(BYTES, dtype)))
    grid = grid[np.isfinite(grid)]
    ties = grid[:-1] / 2 + grid[1:] / 2
    x = np.concatenate([grid, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [0, 1e-45, 3e38, np.inf]])
    x = np.resize(np.concatenate([x, -x]).astype(np.float32), 2048)
    found = run(lambda x: x.to(dtype).to(f32), x, np.float32)
    if dtype is e8m0:  # the oracle rounds up every f32 that is subnormal, and has no zero
        size = np.abs(x)
        expected = np.where(size < 1.5 * 2.0**-127, grid[0], np.clip(size, grid[1], grid[-1]).astype(ORACLES[dtype]))
    else:
        expected = np.clip(x, -grid[-1], grid[-1]).astype(ORACLES[dtype])
    assert_same(found, expected)
    nan = run(lambda x: x.to(dtype).to(f32), np.full(4, np.nan, np.float32), np.float32)
    assert_same(nan, np.full(4, 6.0 if dtype is e2m1 else np.nan))


@pytest.mark.parametrize("dtype", [e4m3, e5m2, e8m0], ids=str)
def test_moving_keeps_every_bit(device, dtype):
    def shuffled(x):
        x = x.reshape(16, 16).T
        return emmy.concatenate([emmy.where(emmy.arange(16) >= 0, x, x)[1:], x[emmy.arange(1)]], 0).reshape(-1)

    found = run(shuffled, BYTES.view(ORACLES[dtype]), ORACLES[dtype])
    np.testing.assert_array_equal(found.view(np.uint8), np.roll(BYTES.reshape(16, 16).T, -1, 0).ravel())


@pytest.mark.parametrize("dtype", [e2m1, i4, u4], ids=str)
def test_nibbles_pack_and_unpack_lowest_first(device, dtype):
    words = np.random.default_rng(0).integers(-(2**31), 2**31, 64, np.int32)
    values = run(lambda x: x.bitcast(dtype).to(f32), words, np.float32, 512)
    assert_same(values, values_of(words.view(np.uint8), dtype))
    np.testing.assert_array_equal(run(lambda x: x.to(dtype).bitcast(emmy.i32), values, np.int32, 64), words)


def test_integers_wrap_into_nibbles_and_floats_saturate(device):
    x = np.arange(-32, 32, dtype=np.int32)
    for dtype, low in ((i4, -8), (u4, 0)):
        np.testing.assert_array_equal(run(lambda x, to=dtype: x.to(to), x, np.int32), (x - low) % 16 + low)
        found = run(lambda x, to=dtype: (x * 0.75).to(to), x, np.int32)
        np.testing.assert_array_equal(found, np.clip(np.trunc(x * 0.75), low, low + 15))


FIELDS = {
    "a constant zero point": lambda q, z: (q & 15) - 8,
    "the high nibble": lambda q, z: q.to(u8) >> 4,
    "six bits": lambda q, z: (q >> 2 & 63) - 32,
    "sign extension": lambda q, z: ((q & 15) ^ 8) - 8,
    "a field as zero point": lambda q, z: (q >> 4 & 15) - ((z & 15) + 1),
    "a byte as zero point": lambda q, z: (q & 127) - z.to(u8),
    "a sum that wraps": lambda q, z: (q & 127).to(emmy.i8) + 100,
    "a difference that wraps": lambda q, z: (q & 15).to(u8) - (z & 15).to(u8),
}


class Integers(np.ndarray):
    def to(self, dtype):
        return self.astype(dtype.carrier)


@pytest.mark.parametrize("dtype", [f16, bf16, f32], ids=str)
def test_bit_fields_become_floats(device, dtype):
    words = np.random.default_rng(1).integers(-(2**31), 2**31, (2, 1024), np.int32)

    def all_of(x):
        return emmy.concatenate([field(x[:1024], x[1024:]).to(dtype) for field in FIELDS.values()], 0)

    expected = np.concatenate([field(*words.view(Integers)) for field in FIELDS.values()])
    assert_same(run(all_of, words, ORACLES[dtype], expected.size), expected)


def test_arithmetic_widens():
    seen = []

    def dtypes(x):
        q, n, h = x.bitcast(e4m3), x.bitcast(u4), x.to(f16)
        results = q * q, q * 2.0, -q, q.max(), emmy.sort(q), q * h, x.bitcast(e8m0) * h, n - 8, n - n
        seen[:] = (it.dtype for it in (*results, emmy.where(x > 0, q, 0), emmy.where(x > 0, q, 1000.0)))
        return (n - 8)[::2]

    with emmy.options(device="cpu"):
        np.testing.assert_array_equal(run(dtypes, BYTES, np.int32), (BYTES & 15).astype(int) - 8)
    assert seen == [f32] * 5 + [f16, f32, emmy.i32, emmy.i32, e4m3, f32]


def test_an_infinity_stays_until_a_cast(device):
    x = np.array([np.inf, -np.inf, 1, 2], ml.float8_e5m2)
    assert_same(
        run(lambda x: emmy.stack([x[x[2].to(emmy.i32)], x.max()]), x, np.float32, 2), np.array([-np.inf, np.inf])
    )
    assert_same(run(lambda x: x.to(f32).to(e5m2), x, x.dtype), np.array([57344, -57344, 1, 2]))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_tensors_and_dlpack(name):
    torch = pytest.importorskip("torch")

    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    Foreign.__dlpack__ = None
    x = torch.arange(1, 65, dtype=torch.uint8).view(getattr(torch, name))[None]
    for array in (x, Foreign(x)):
        out = torch.empty(1, 64)
        with emmy.options(device="cpu"):
            apply(array, out, function=lambda x: x)
        assert torch.equal(out, x.float())
    assert torch.from_dlpack(emmy.view(x)).dtype is x.dtype is emmy.empty(3, like=x).dtype


def test_mistakes():
    with pytest.raises(emmy.EmmyError, match="no array holds u4"):
        emmy.empty(4, u4)
    with pytest.raises(emmy.EmmyError, match="two to a byte"):
        emmy.view(np.zeros(4, ml.int4))
    with pytest.raises(emmy.EmmyError, match="multiple of 2"):
        run(lambda x: x.to(u4)[:3].bitcast(u8), BYTES, np.uint8)

    @emmy.kernel
    def add(x):
        for row in emmy.grid(x.shape[0]):
            emmy.atomic_add(x, row, value=1.0)

    with pytest.raises(emmy.EmmyError, match="holds e4m3"):
        add(np.zeros(4, ml.float8_e4m3fn))
