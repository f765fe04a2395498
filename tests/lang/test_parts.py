"""Run-time indices into tiles, partial writes, counts, while loops, the other atomics and batches of products."""

import ml_dtypes
import numpy as np
import pytest
from lang.checks import assert_gives, assert_like_numpy, refused
from products import modelled

import emmy

pytestmark = pytest.mark.sampled(3)

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [np.float16, np.int64, np.uint8, bool])
def test_run_time_indices(device, dtype):
    x, ids = (RANDOM.standard_normal((6, 5, 40)) * 9).astype(np.int8).astype(dtype), RANDOM.integers(0, 5, (2, 3))
    assert_like_numpy(
        lambda _, x, i, ids: [x[i], x[:, i], x[..., i], x[i, 1:3, i + 2], x[ids], x[i, ids, ::3]], x, 3, ids
    )
    assert_gives(lambda x, i: [x[i], x[i + 7]], [x, -1], [np.zeros_like(x[0])] * 2)


def test_a_picked_element_keeps_its_sign_and_ignores_its_neighbours(device):
    x = np.float32([np.nan, -0.0, np.inf])
    assert_gives(lambda x, i: [x[i].bitcast(emmy.i32)], [x, 1], [x[1].view(np.int32)])


@pytest.mark.parametrize(("shape", "axis"), [((7, 50), 1), ((33, 4), 0), ((1, 30000), 1)])
def test_take_along_axis_gives_zero_outside(device, shape, axis):
    x = RANDOM.standard_normal(shape).astype(np.float32)
    indices = RANDOM.integers(-2, shape[axis] + 2, (7, 4)) + (RANDOM.random((7, 4)) < 0.1) * 2**32
    inside = (indices >= 0) & (indices < shape[axis])
    expected = np.where(inside, np.take_along_axis(x, indices * inside, axis), 0)
    assert_gives(lambda x, indices: [emmy.take_along_axis(x, indices, axis)], [x, indices], [expected])


def test_partial_writes(device):
    def writes(lib, x, i):
        v = emmy.var(x) if lib is emmy else x.copy()
        v[i] = x[0]
        v[2:6, 3:] = x[:4, :-3]
        v[-1, ::-2] = x[1, :10]
        v[:, i + 1] += 100
        v[1, 1] = 7
        return [v]

    assert_like_numpy(writes, RANDOM.standard_normal((9, 20)).astype(np.float32), 7)


def test_a_write_outside_a_variable_is_dropped(device):
    def write(x, i):
        v = emmy.var(x)
        v[i] = v[i + 9] = 5
        return [v]

    assert_gives(write, [np.arange(8), -1], [np.arange(8)])


@pytest.mark.parametrize(("shape", "length"), [((900,), 256), ((3, 5), 4), ((500,), 12000)])
def test_bincount(device, shape, length):
    ids, weights = RANDOM.integers(-2, length + 2, shape), RANDOM.integers(-50, 50, shape)
    inside = (ids >= 0) & (ids < length)
    counts, sums = (np.bincount(ids[inside], it, length).astype(np.int64) for it in (None, weights[inside]))

    def count(ids, weights):
        return [emmy.bincount(ids, length, it) for it in (None, weights, weights.to(emmy.f16))]

    assert_gives(count, [ids, weights], [counts, sums, sums.astype(np.float32)])


def test_while_tests_before_each_step(device):
    @emmy.kernel
    def collatz(starts, out):
        for row in emmy.grid(starts.shape[0]):
            n, steps = emmy.var(starts[row, :]), emmy.zeros(40, emmy.i64)
            for step in emmy.while_(lambda: (n > 1).any()):  # noqa: B023
                steps[...] = emmy.where(n > 1, step + 1, steps)
                n[...] = emmy.where(n == 1, 1, emmy.where(n % 2 == 0, n // 2, 3 * n + 1))
            out[row, :] = steps

    def count(n):
        return 0 if n == 1 else 1 + count(3 * n + 1 if n % 2 else n // 2)

    starts = np.stack([np.ones(40, np.int64), RANDOM.integers(1, 25, 40)])
    out = np.full_like(starts, -1)
    collatz(starts, out)
    np.testing.assert_array_equal(out, np.vectorize(count)(starts))


def test_a_while_loop_streams_its_operands(device):
    @emmy.kernel
    def chain(following, a, b, c):
        for _ in emmy.grid(1):
            at, acc = emmy.var(following[0]), emmy.zeros((64, 64))
            for _ in emmy.while_(lambda: at > 0):  # noqa: B023
                acc += a[:, emmy.span(at * 32, 32)] @ b[emmy.span(at * 32, 32), :]
                at[...] = following[at]
            c[:, :] = acc

    a, b = RANDOM.standard_normal((64, 128)).astype(np.float16), RANDOM.standard_normal((128, 64)).astype(np.float16)
    c, ks = np.zeros((64, 64), np.float32), np.r_[96:128, 32:96]
    chain(np.array([3, 2, 0, 1]), a, b, c)
    np.testing.assert_array_equal(c, modelled(a[:, ks], b[ks], "fp32"))


@refused("a constant is needed")
def test_a_variables_slice_has_constant_bounds(x, out):
    part, start = emmy.zeros(4), x[0].to(emmy.i32)
    part[start : start + 2] = 1  # here


@refused("pass a function")
def test_while_takes_a_function(x, out):
    for _ in emmy.while_(x[0] > 0):  # here
        pass


def test_a_name_that_the_condition_reads_cannot_be_rebound():
    @emmy.kernel
    def halve(x):
        for _ in emmy.grid(1):
            n = x[0]
            for _ in emmy.while_(lambda: n > 1):  # noqa: B023
                n = n / 2

    with pytest.raises(emmy.EmmyError, match="`n`"):
        halve(np.zeros(2, np.float32))


ATOMICS = {
    emmy.atomic_min: np.minimum,
    emmy.atomic_add: np.add,
    emmy.atomic_and: np.bitwise_and,
    emmy.atomic_or: np.bitwise_or,
    emmy.atomic_xor: np.bitwise_xor,
    emmy.atomic_exchange: lambda old, new: new,
}


@pytest.mark.parametrize(
    "dtype", [np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64, np.float16, ml_dtypes.bfloat16, np.float32]
)
def test_every_atomic_with_and_without_its_old_values(device, dtype):
    is_float = np.dtype(dtype).kind not in "iu"
    atomics = [*[*ATOMICS][: 2 if is_float else 5], emmy.atomic_exchange]

    @emmy.kernel(warps=1)
    def apply(values, expected, old, *arrays):
        for _ in emmy.grid(1):
            for number, atomic in enumerate(atomics):
                old[number, :] = atomic(arrays[0], number, slice(None), value=values[:])
                atomic(arrays[1], number, slice(None), value=values[:])
            old[len(atomics), :] = emmy.atomic_cas(arrays[2], slice(None), expected=expected[:], value=values[:])

    start, values = RANDOM.integers(-100, 100, (2, 64)).astype(dtype)
    expected, old = np.where(np.arange(64) % 2, start, values), np.zeros((len(atomics) + 1, 64), dtype)
    arrays = [np.tile(start, (len(atomics), 1)), np.tile(start, (len(atomics), 1)), start.copy()]
    apply(values, expected, old, *arrays)
    assert (old == start).all()
    assert all((array == [ATOMICS[atomic](start, values) for atomic in atomics]).all() for array in arrays[:2])
    assert (arrays[2] == np.where(expected == start, values, start)).all()


def test_one_contender_wins_a_compare_and_swap(device):
    @emmy.kernel
    def claim(owner, seen):
        for ids in emmy.grid(seen.shape[0], tile=50):
            seen[ids] = emmy.atomic_cas(owner, ids.index * 0, expected=-1, value=ids.index)

    owner, seen = np.full(1, -1), np.zeros(200, np.int64)
    claim(owner, seen)
    np.testing.assert_array_equal(seen, np.where(np.arange(200) == owner, -1, owner))


@pytest.mark.parametrize(
    ("target", "instruction"), [("sm_90a", "red.global.add.v4.f32"), ("sm_89", "red.global.add.f32")]
)
def test_an_unused_atomic_fetches_nothing_and_goes_in_vectors(target, instruction):
    @emmy.kernel(target=target)
    def scatter_rows(ids, rows, table):
        for tokens in emmy.grid(ids.shape[0], tile=8):
            emmy.atomic_add(table, ids[tokens], slice(None), value=rows[tokens, :])

    ptx = scatter_rows.compile(np.zeros(8, np.int64), *np.zeros((2, 8, 256), np.float32)).ptx
    assert instruction in ptx and "atom." not in ptx


@pytest.mark.parametrize("rows", [64, 5])
def test_a_batch_of_products(device, rows):
    @emmy.kernel
    def batched(a, b, c, shared):
        for batch in emmy.grid(a.shape[0], tile=2):
            acc = emmy.zeros((2, rows, 24))
            for ks in emmy.tiles(a.shape[2], 32):
                acc += a[batch, :, ks] @ b[batch, :, ks].transpose(0, 2, 1)
            c[batch, :, :] = acc
            shared[batch, :, :] = a[batch, :, 0:32] @ b[0, :, 0:32].T

    a, b = (RANDOM.standard_normal((3, n, 80)).astype(np.float16) for n in (rows, 24))
    c, shared = np.zeros((2, 3, rows, 24), np.float32)
    batched(a, b, c, shared)
    np.testing.assert_array_equal(c, [modelled(x, y.T, "fp32") for x, y in zip(a, b, strict=True)])
    np.testing.assert_array_equal(shared, [modelled(x[:, :32], b[0, :, :32].T, "fp32") for x in a])
    assert "no product" not in batched.compile(a, b, c, shared).explain()
