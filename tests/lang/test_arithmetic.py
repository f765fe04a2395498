"""Operators, conversions and type promotion."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from lang.checks import DTYPE_NAMES, assert_gives, assert_like_numpy, evaluate
from samples import BF16, F16, F32, normal, wide

import emmy

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [F16, BF16, F32]


def edges(dtype):
    if dtype is np.bool_:
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        numbers = limits.min, -7, -2, -1, 0, 1, 2, 7, limits.bits - 1, limits.bits, 100, 65520, 2**32 + 3, 2**63
        return np.array([n for n in (*numbers, limits.max) if limits.min <= n <= limits.max], dtype)
    limits = ml_dtypes.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, 0.1, 1, 2.75, 128, 256, 65519, 1e5, 2.0**31, 2.0**32, 2.0**63, limits.max]
    with np.errstate(over="ignore"):
        return np.array([*wide(sizes), *-wide(sizes), np.inf, -np.inf, np.nan]).astype(dtype)


def edge_pairs(first, second):
    x, y = edges(first), edges(second)
    return x.repeat(y.size), np.tile(y, x.size)


def assert_same_numbers(results, expected):
    """Unlike `==`, it tells -0.0 from 0.0."""
    for result, wanted in zip(results, expected, strict=True):
        assert list(map(repr, result.tolist())) == list(map(repr, wanted.tolist()))


def comparisons(x, y):
    return [x < y, x <= y, x > y, x >= y, x == y, x != y]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_floor(device, dtype):
    def operators(xp, x, y):
        arithmetic = [x + y, x - y, x * y, x // y, x % y, -x, abs(x), x**3, 100 - x, x // 4, x % 4, x // 7, x % 7]
        bitwise = [x & y, x | y, x ^ y, ~x, x << y, x >> y, x >> 3, 1 << (y & 3)]
        return [*arithmetic, *bitwise, *comparisons(x, y), xp.minimum(x, y), xp.maximum(x, y)]

    assert_like_numpy(operators, *edge_pairs(dtype, dtype))


@pytest.mark.parametrize("dtypes", ["i1 u1", "i2 u2", "i4 u4", "u4 i8", "u8 i8", "i1 u8"])
def test_signed_and_unsigned_compare_by_value(device, dtypes):
    assert_like_numpy(
        lambda xp, x, y: comparisons(x, y), *edge_pairs(*(np.dtype(name).type for name in dtypes.split()))
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_signed_zeros_and_subnormals(device, dtype):
    def operators(xp, x, y):
        with_constants = [x + 0.0, x - 0.0, 0.0 - x, x * 0.0, x * -1.0, x / 4, x / 3]
        return [x + y, x - y, x * y, x / y, -x, abs(x), xp.sqrt(x), xp.floor(x), xp.ceil(x), *with_constants]

    inputs = edge_pairs(dtype, dtype)
    with np.errstate(all="ignore"):
        expected = [result.astype(dtype) for result in operators(np, *inputs)]
    assert_same_numbers(evaluate(lambda x, y: operators(emmy, x, y), inputs, expected), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.uint32, np.int64, np.uint64, F16])
def test_constants_fold_to_what_the_device_computes(device, dtype):
    def operators(x, y):
        return [x - y, x * y, x / y, x < y, emmy.minimum(x, y), *([] if dtype is F16 else [x // y, x % y, x >> y])]

    def on_constants(x, y):
        folded = [operators(*(emmy.var(number.item(), x.dtype) for number in pair)) for pair in pairs.T]
        return [emmy.stack(column) for column in zip(*folded, strict=True)]

    pairs = np.array(list(itertools.product(edges(dtype)[[0, 3, 4, -1]], repeat=2)), dtype).T.copy()
    likes = [np.zeros(16, like) for like in (dtype, dtype, dtype if dtype is F16 else F32, bool, *[dtype] * 4)]
    likes = likes[:5] if dtype is F16 else likes
    assert_same_numbers(evaluate(on_constants, pairs, likes), evaluate(operators, pairs, likes))


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_round_each_operation_once(device, dtype):
    def operators(xp, x, y):
        arithmetic = [x + y, x - y, x * y, x / y, x * y + x, -x, abs(x), xp.sqrt(x), xp.floor(x), xp.ceil(x)]
        tests = [xp.isnan(x), xp.isinf(x), xp.isfinite(x), *comparisons(x, y)]
        return [*arithmetic, *tests, xp.minimum(x, y), xp.maximum(x, y), xp.where(x < y, x, y)]

    numbers = [0.0, 1.0, -1.5, 0.1, 3.3, -700.0, 6e4, 1e-7, np.inf, -np.inf, np.nan]
    assert_like_numpy(operators, *np.array(list(itertools.product(numbers, numbers))).T.astype(dtype, order="C"))


@pytest.mark.parametrize("dtype", [*FLOATS, np.int8, np.uint16, np.uint64])
def test_round_and_sign(device, dtype):
    x = edges(dtype)
    if dtype in FLOATS:
        x = np.append(x, np.array([*np.arange(-12, 13) / 4, 0.49999997, 2**23 - 0.5, 2**23 + 1], F32))
        with np.errstate(over="ignore"):
            x = x.astype(dtype)
    exact = wide(x) if dtype in FLOATS else x
    expected = [result.astype(dtype) for result in (np.round(exact), np.round(exact), np.sign(exact))]
    assert_same_numbers(evaluate(lambda x: [emmy.round(x), round(x), emmy.sign(x)], [x], expected), expected)


@pytest.mark.parametrize("dtype", [*FLOATS, np.int16, np.bool_])
def test_a_nan_loses_in_fmax_and_fmin(device, dtype):
    def extremes(xp, x, y):
        return [xp.fmax(x, y), xp.fmin(x, y), xp.fmax(x, True), xp.fmin(False, y)]

    assert_like_numpy(extremes, *edge_pairs(dtype, dtype))


def test_fmax_and_fmin_order_zeros_and_ignore_signalling_nans(device):
    x, y = np.array([[0.0, -0.0, 0, 3], [-0.0, 0.0, 3, 0]], F32)
    x.view(np.uint32)[2] = y.view(np.uint32)[3] = 0x7F800001
    expected = np.array([[0.0, 0.0, 3, 3], [-0.0, -0.0, 3, 3]], F32)
    assert_same_numbers(evaluate(lambda x, y: [emmy.fmax(x, y), emmy.fmin(x, y)], [x, y], expected), expected)


def test_bools(device):
    def operators(xp, x, y):
        logic = [x & y, x | y, x ^ y, ~x, x + y, x * y, xp.maximum(x, y), xp.minimum(x, y), xp.where(x, y, ~y)]
        return [*logic, *comparisons(x, y), x + 1, x & True, abs(x)]

    assert_like_numpy(operators, np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool))


def test_broadcasting(device):
    def operators(xp, cube, column, row, scalar):
        return [cube + row, column * row, cube - column, scalar * cube, xp.where(column > 0, row, scalar), 2 / column]

    shapes = [(2, 5, 12), (5, 1), (12,), ()]
    assert_like_numpy(operators, *(np.asarray(normal(*shape, dtype=F32)) for shape in shapes))


def test_division_floors_on_tiles_scalars_and_constants(device):
    def divide(tile, two, scalar):
        pairs = [(tile, 2), (tile, two), (scalar, 2), (scalar, two), (-7, two), (tile.to(emmy.i64), 2)]
        results = [result for x, y in pairs for result in (x // y, x % y, emmy.cdiv(x, y))]
        return [emmy.stack([result.sum() for result in results])]

    assert_gives(divide, [np.array([-7], np.int32), 2, -7], [np.array([-4, 1, -3] * 6)])
    assert (emmy.cdiv(-7, 2), emmy.cdiv(7, 2), emmy.cdiv(7, -2), emmy.cdiv(8, 2)) == (-3, 4, -3, 4)


def test_cdiv_does_not_wrap_in_a_narrow_type(device):
    x = np.array([0, 1, 250, 255], np.uint8)
    assert_gives(lambda x: [emmy.cdiv(x, 16)], [x], [np.array([0, 1, 16, 16], np.uint8)])


def test_integer_powers(device):
    x, y = np.array([2, 3, -2, 0, 7, -1], np.int32), np.array([10, 4, 3, 0, 13, 5], np.int32)
    assert_like_numpy(lambda xp, x, y: [x**y, 2**y, x**0, x**1, x**11], x, y)


def converted(x, dtype):
    """As NumPy, but that a float saturates an integer, and NaN gives 0."""
    if x.dtype in FLOATS and dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return np.array([int(min(max(n, limits.min), limits.max)) for n in np.nan_to_num(wide(x)).tolist()], dtype)
    with np.errstate(all="ignore"):
        return x.astype(dtype)


@pytest.mark.parametrize("source", [*INTEGERS, *FLOATS, np.bool_])
def test_every_conversion_at_the_edges(device, source):
    x, dtypes = edges(source), [getattr(emmy, name) for name in DTYPE_NAMES.values()]
    expected = [converted(x, np.dtype(name)) for name in DTYPE_NAMES]
    assert_same_numbers(evaluate(lambda x: [x.to(dtype) for dtype in dtypes], [x], expected), expected)


def test_bitcast(device):
    def cast(x, half, byte):
        return [
            x.bitcast(emmy.u32),
            (x.bitcast(emmy.i32) + 1).bitcast(emmy.f32),
            half.bitcast(emmy.bf16),
            byte.bitcast(emmy.u8),
        ]

    x, half, byte = normal(9, dtype=F32), normal(9), np.array([-1, 5], np.int8)
    expected = [x.view(np.uint32), (x.view(np.int32) + 1).view(F32), half.view(BF16), byte.view(np.uint8)]
    assert_gives(cast, [x, half, byte], expected)


def test_fma_rounds_once(device):
    x = np.array([1 + 2.0**-12], F32)
    assert_gives(lambda x: [emmy.fma(x, x, -(x * x)), x * x - x * x], [x], [np.array([2.0**-24], F32), 0 * x])


def test_clip(device):
    assert_like_numpy(lambda xp, x: [xp.clip(x, -0.5, 1)], normal(20, dtype=F32))


PROMOTIONS = """
    f16 f16 f16    f16 bf16 f32   f16 f32 f32   bf16 f32 f32   i64 f16 f16   i32 bf16 bf16   u8 f32 f32
    i8 u8 i32      i8 i32 i32     u8 i32 i32    u8 u32 u32     i8 u32 i64    i32 u32 i64     u32 i64 i64
    u8 i16 i16     i8 i16 i16     i8 u16 i32    i16 u16 i32    u16 u32 u32   u32 u64 u64     u64 f16 f16
    bool i8 i8     bool f16 f16   bool bool bool
"""


def dtypes_of(function, *scalars):
    found = []
    emmy.kernel(lambda *values: found.extend(tile.dtype for tile in function(*values)), device="cpu")(*scalars)
    return [dtype.name for dtype in found]


def tile_of(name):
    return emmy.zeros(2, getattr(emmy, name))


@pytest.mark.parametrize(("a", "b", "result"), np.reshape(PROMOTIONS.split(), (-1, 3)).tolist())
def test_promotion(a, b, result):
    def mix():
        x, y = tile_of(a), tile_of(b)
        return [x + y, y * x, emmy.maximum(x, y), emmy.where(True, x, y), emmy.concatenate([x, y])]

    assert dtypes_of(mix) == [result] * 5


@pytest.mark.parametrize("name", ["f16", "bf16", "f32", "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64"])
def test_python_scalars_are_weak(name):
    def mix(count, scale):
        x = tile_of(name)
        return [
            x + 1,
            x + count,
            x * (count + 1),
            x + True,
            x * 0.5,
            x * scale,
            x * (scale / count),
            x / x,
            emmy.exp(x),
        ]

    assert dtypes_of(mix, 3, 0.5) == [name] * 4 + [name if "f" in name else "f32"] * 5


def test_numpy_scalars_variables_shapes_and_indices_are_strong():
    def mix(a, count, scale):
        half, byte = tile_of("f16"), tile_of("i8")
        wide = [byte + emmy.var(count), byte + count.to(emmy.i64), byte + a.shape[0], byte + emmy.arange(2)]
        return [half * scale, np.float32(2) * half, *wide]

    assert dtypes_of(mix, np.zeros(3, F32), 3, np.float32(0.5)) == ["f32"] * 2 + ["i64"] * 4


def test_comparisons_with_python_ints_are_exact(device):
    x = np.array([0, 44, 255], np.uint8)
    assert_like_numpy(lambda xp, x, n: [x < 300, x == 300, x > -1, x == n, x < n], x, 300)


def test_a_python_int_argument_must_fit_the_tile_that_it_meets(device):
    @emmy.kernel
    def add(x, amount):
        for s in emmy.grid(x.shape[0], tile=4):
            x[s] += amount

    x = np.arange(3, dtype=np.int32)
    add(x, 5)
    with pytest.raises(emmy.EmmyError, match="`amount` does not fit i32"):
        add(x, 2**40)
    assert x.tolist() == [5, 6, 7]


def test_one_kernel_takes_scalars_of_each_kind(device):
    @emmy.kernel
    def scale(x, factor, out):
        for s in emmy.grid(x.shape[0], tile=4):
            out[s] = x[s] * factor

    x, out = np.arange(6), np.zeros(6, F32)
    for factor in (1, 16, 17, 2**40, True, 1.5):
        scale(x, factor, out)
        np.testing.assert_array_equal(out, x * factor)


def test_scalars_of_mixed_widths_keep_their_values(device):
    scalars = [np.int8(-3), 2**40 + 1, np.float16(1.5), True, np.uint32(2**32 - 1), 0.25, np.uint8(200), np.int32(-9)]
    expected = [F32.type(x) if type(x) is float else x for x in scalars]
    assert_gives(lambda *values: values, scalars, expected)


def test_random_is_uniform_and_depends_on_seed_and_index_alone(device):
    @emmy.kernel
    def draw(out, seed, *, size):
        for s in emmy.grid(out.shape[0], tile=size):
            out[s] = emmy.random(seed, s.index)

    first, retiled, reseeded = np.zeros((3, 4000), F32)
    draw(first, 7, size=1024), draw(retiled, 7, size=600), draw(reseeded, 8, size=1024)
    np.testing.assert_array_equal(first, retiled)
    assert 0 <= first.min() < first.max() < 1
    assert np.abs(np.histogram(first, 10, (0, 1))[0] - 400).max() < 70
    assert np.abs(np.corrcoef([first[1:], first[:-1], reseeded[1:], reseeded[:-1]]) - np.eye(4)).max() < 0.06


def test_random_is_splitmix64(device):
    def scramble(z):
        z %= 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    index, step = np.array([0, 1, -1, 2**40]), 0x9E3779B97F4A7C15
    (drawn,) = evaluate(lambda index: [emmy.random(-5, index)], [index], [np.zeros(4, F32)])
    assert drawn.tolist() == [(scramble(i * step + scramble(step - 5)) >> 40) / 2**24 for i in index.tolist()]


@pytest.mark.parametrize("number", [70_000, -1e6, 1e-7, 2049, 0.1])
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_number_beyond_f16_keeps_its_value(device, number, is_constant):
    def results(x, n):
        return [x + n, n - x, x * n, x / n, n / x, x // n, x % n]

    x = np.array([0.001, 0.25, 1000, -60000], np.float16)
    with np.errstate(all="ignore"):
        wide = np.float32(np.float16(number) if number in (2049, 0.1) else number)  # one in range is rounded first
        expected = [each.astype(np.float16) for each in results(x.astype(np.float32), wide)]
    assert_gives(lambda x, n: results(x, number if is_constant else n), [x, number], expected)


def test_a_length_beyond_f16_and_a_number_beyond_bf16(device):
    @emmy.kernel
    def scale(x, out):
        for s in emmy.grid(4, tile=4):
            out[0, s], out[1, s] = x[s] / x.shape[0], x[s] / emmy.var(70_000, emmy.i32)
            out[2, s] = x[s].to(emmy.bf16) * 0 * float(np.finfo(np.float32).min)

    scale(np.full(70_000, 1000, np.float16), out := np.ones((3, 4), np.float32))
    assert out[:, 0].tolist() == [np.float16(1 / 70), np.float16(1 / 70), 0]
