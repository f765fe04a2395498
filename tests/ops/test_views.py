"""Any view gives its contiguous copy's result, whichever view came before, and the bytes around an output stay."""

import numpy as np
from attention_reference import assert_matches, exact, operands
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from runtime_kernels import make_matmul
from samples import BF16, F16, F32, assert_rounded, integers, normal, wide
from strided import on_host, views

import emmy

lengths = st.sampled_from([0, 1, 1, 3, 8, 24, 37, 64, 72, 130])
floats = st.sampled_from([F16, BF16, F32])


def examples(**counts):
    """Each view may compile, so a device gets the examples that it can afford, and each schedule gets others."""

    def decorate(test):
        def run(device):
            @seed(f"{test.__name__} {device} {emmy.target().name}")
            @settings(
                max_examples=counts[device] + 1,  # the first is always the simplest
                phases=[Phase.generate],
                database=None,
                deadline=None,
                suppress_health_check=list(HealthCheck),
            )
            @given(st.data())
            def example(data):
                test(device, data)

            example()

        return run

    return decorate


def blank(shape, dtype):
    return np.full(shape, 99, dtype)


def assert_exact(out, expected):
    np.testing.assert_array_equal(wide(out.result()), wide(np.asarray(expected).astype(out.values.dtype)), strict=True)


@emmy.kernel
def copy(x, out):
    for index in emmy.grid(out.shape, tile=(None, 16, 64)[3 - out.ndim :]):
        out[index] = x[index]


@emmy.kernel
def row_extremes(x, out):
    for rows in emmy.grid(x.shape[0], tile=32):
        total, largest = emmy.zeros(32), emmy.full(32, -np.inf)
        for cols in emmy.tiles(x.shape[1], 64):
            total += x[rows, cols].sum(1)
            largest[...] = emmy.maximum(largest, emmy.load(x, rows, cols, fill=-np.inf).max(1))
        out[rows, 0], out[rows, 1] = total, largest


@emmy.kernel
def gather_rows(table, index, out):
    for rows, cols in emmy.grid(out.shape, tile=(16, 64)):
        out[rows, cols] = emmy.load(table, index[rows], cols, fill=7)


product = make_matmul()


@examples(cpu=6, sim=2, cuda=12)
def test_a_copy(device, data):
    shape = data.draw(st.tuples(st.integers(0, 2), lengths, lengths))[data.draw(st.integers(0, 3)) :]
    dtype = data.draw(floats | st.sampled_from([np.int8, np.int64]))
    for x, out in views(data, device, [integers(*shape, dtype=dtype)], [blank(shape, dtype)]):
        copy(x.array, out.array)
        assert_exact(out, x.values)


@examples(cpu=3, sim=1, cuda=8)
def test_a_product(device, data):
    (m, n, k), dtype = data.draw(st.tuples(lengths, lengths, lengths)), data.draw(floats)
    inputs = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype, seed=1)
    for a, b, out in views(data, device, inputs, [blank((m, n), dtype)]):
        product(a.array, b.array, out.array, BM=64, BN=64, BK=32)
        assert_exact(out, wide(a.values) @ wide(b.values))


@examples(cpu=3, sim=1, cuda=8)
def test_a_reduction(device, data):
    (m, n), dtype = data.draw(st.tuples(lengths, lengths)), data.draw(floats)
    for x, out in views(data, device, [(integers(m, n) - 3).astype(dtype)], [blank((m, 2), F32)]):
        row_extremes(x.array, out.array)
        assert_exact(out, np.stack([wide(x.values).sum(1), wide(x.values).max(1, initial=-np.inf)], 1))


@examples(cpu=3, sim=1, cuda=8)
def test_a_gather(device, data):
    (size, m, n), dtype = data.draw(st.tuples(lengths, lengths, lengths)), data.draw(floats)
    positions = np.random.default_rng(0).integers(-2, size + 2, m, data.draw(st.sampled_from([np.int32, np.int64])))
    for table, index, out in views(data, device, [normal(size, n, dtype=dtype), positions], [blank((m, n), dtype)]):
        gather_rows(table.array, index.array, out.array)
        rows = [wide(table.values[i]) if 0 <= i < size else [7] * n for i in index.values]
        assert_exact(out, np.reshape(rows, (m, n)))


@st.composite
def factors(draw):
    """Operands of any shapes that NumPy multiplies: vectors, matrices, and batches that broadcast."""
    batches = draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=2, min_side=0, max_side=3)).input_shapes
    m, n, k, dtype = draw(lengths), draw(lengths), draw(lengths | st.just(1100)), draw(floats)
    a, b = (*batches[0], m, k), (*batches[1], k, n)
    a, b = draw(st.sampled_from([(a, b), (a, b), (a, b), ((k,), b), (a, (k,)), ((k,), (k,))]))
    return integers(*a, dtype=dtype), integers(*b, dtype=dtype, seed=1)


def tilt(acc):
    return 2 * acc + 1


@examples(cpu=8, sim=1, cuda=8)
def test_matmul(device, data):
    inputs, epilogue = data.draw(factors()), data.draw(st.sampled_from([None, tilt]))
    like = blank(np.matmul(*map(wide, inputs)).shape, data.draw(floats))
    for a, b, out in views(data, device, inputs, [like]):
        emmy.ops.matmul(a.array, b.array, out=out.array, epilogue=epilogue)
        assert_exact(out, (epilogue or wide)(wide(a.values) @ wide(b.values)))


@examples(cpu=3, sim=1, cuda=6)
def test_linear(device, data):
    rows = data.draw(st.tuples(st.integers(1, 3), lengths))[data.draw(st.integers(0, 2)) :]
    (n, k), dtype = data.draw(st.tuples(lengths, lengths | st.just(1100))), data.draw(floats)
    inputs = integers(*rows, k, dtype=dtype), integers(n, k, dtype=dtype, seed=1), integers(n, dtype=data.draw(floats))
    for x, weight, bias, out in views(data, device, inputs, [blank((*rows, n), dtype)]):
        emmy.ops.linear(x.array, weight.array, bias.array, out=out.array)
        assert_exact(out, wide(x.values) @ wide(weight.values).T + wide(bias.values))


@examples(cpu=3, sim=1, cuda=8)
def test_rms_norm(device, data):
    rows = data.draw(st.tuples(st.integers(1, 3), lengths))[data.draw(st.integers(0, 2)) :]
    shape, dtype = data.draw(st.tuples(*map(st.just, rows), lengths) | st.just((2, 16_400))), data.draw(floats)
    inputs = normal(*shape, dtype=dtype), normal(shape[-1], dtype=data.draw(floats), seed=1)
    for x, weight, out in views(data, device, inputs, [blank(shape, data.draw(floats))]):
        emmy.ops.rms_norm(x.array, weight.array, out=out.array)
        mean_square = (wide(x.values) ** 2).sum(-1, keepdims=True) / max(shape[-1], 1)
        expected = wide(x.values) / np.sqrt(mean_square + 1e-6) * wide(weight.values)
        assert_rounded(out.result(), expected, slack=2e-6 * np.abs(expected))


@examples(cpu=2, sim=1, cuda=4)
def test_attention(device, data):
    batch, kv_heads, group = data.draw(st.tuples(*[st.integers(1, 2)] * 3))
    queries, keys = data.draw(st.sampled_from([0, 1, 3, 70])), data.draw(st.sampled_from([0, 1, 37, 130, 330]))
    dim, value_dim = data.draw(st.tuples(*[st.sampled_from([64, 8, 72])] * 2))
    dtype, causal = data.draw(st.sampled_from([F16, BF16])), data.draw(st.booleans())
    inputs = operands(batch, kv_heads * group, kv_heads, queries, keys, dim, value_dim, dtype)
    bias = normal(batch, 1, queries, keys)
    inputs += [data.draw(st.sampled_from([bias > -0.5, bias])), np.array([keys * 3 // 4, keys][:batch], np.int32)]
    for *placed, out in views(data, device, inputs, [blank((*inputs[0].shape[:3], value_dim), dtype)]):
        q, k, v, mask, kv_lengths = (x.array for x in placed)
        options = dict(causal=causal, mask=mask, kv_lengths=kv_lengths)
        _, lse = emmy.ops.attention(q, k, v, **options, return_lse=True, out=out.array)
        q, k, v, options["mask"], options["kv_lengths"] = (x.values for x in placed)
        assert_matches(out.result(), on_host(lse), *exact(q, k, v, **options), dtype)


@examples(cpu=10, sim=1, cuda=10)
def test_error_bound(device, data):
    for a, b in views(data, device, data.draw(factors()), []):
        bound = on_host(emmy.numerics.error_bound(a.array, b.array))
        np.testing.assert_array_equal(bound, emmy.numerics.error_bound(a.values, b.values), strict=True)
