"""Each example against NumPy in FP64."""

import numpy as np
import pytest
from samples import BF16, F16, F32

import emmy
from emmy.examples import int4_gemm, rows
from emmy.examples.grouped_gemm import grouped_gemm
from emmy.examples.linear_attention import linear_attention
from emmy.examples.paged_attention import paged_attention
from emmy.testing import assert_close

TOLERANCES = {F16: 2e-3, BF16: 1.6e-2, F32: 1e-5}


def normals(*shapes, dtype=F16):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


ROWS = pytest.mark.parametrize(
    ("shape", "width", "dtype"),
    [((7, 1000), 1024, F16), ((3, 1301), 512, F32), ((2, 262144), 16384, BF16)],
)


def masked_logits(shape, width, dtype):
    """Far below zero, which is what padding holds, and with a first piece that is all masked."""
    x = normals(shape, dtype=F32)[0] * 3 - 200
    x[1, : min(width, shape[1] - 10)] = -np.inf
    return x.astype(dtype)


@ROWS
def test_softmax(device, shape, width, dtype):
    x = masked_logits(shape, width, dtype)
    assert_close(rows.softmax(x, width=width), softmax(*wide(x)), TOLERANCES[dtype])


@ROWS
def test_cross_entropy(device, shape, width, dtype):
    x, labels = masked_logits(shape, width, dtype), shape[1] - 1 - np.arange(shape[0])
    exact = -np.log(softmax(*wide(x))[np.arange(shape[0]), labels])
    assert_close(rows.cross_entropy(x, labels, width=width), exact, TOLERANCES[F32])


def test_a_label_that_is_no_column_gives_nan():
    losses = rows.cross_entropy(np.zeros((3, 8), F32), np.array([-1, 7, 8]))
    np.testing.assert_allclose(losses, [np.nan, np.log(8), np.nan], rtol=1e-6)


@ROWS
def test_layer_norm(device, shape, width, dtype):
    x, weight, bias = normals(shape, shape[1:], shape[1:], dtype=dtype)
    x += np.linspace(30, 33, shape[1]).astype(dtype)  # a large mean, and another in each piece
    (exact,) = wide(x)
    exact = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    exact = exact * wide(weight)[0] + wide(bias)[0]
    assert_close(rows.layer_norm(x, weight, bias, width=width), exact, TOLERANCES[dtype])


def test_grouped_gemm(device):
    sizes = [0, 70, 1, 0, 64, 9, 0]
    x, weights = normals((sum(sizes), 72), (len(sizes), 72, 80))
    exact = np.einsum("tk,tkn->tn", *wide(x, weights[np.repeat(range(len(sizes)), sizes)]))
    result = grouped_gemm(x, weights, np.cumsum(sizes, dtype=np.int32), tile=(64, 64, 64))
    assert_close(result, exact, TOLERANCES[F16])


@pytest.mark.parametrize(("m", "k", "splits", "dtype"), [(16, 512, 1, F16), (5, 1536, 2, BF16)])
def test_int4_linear(device, m, k, splits, dtype):
    x, scales = normals((m, k), (k // 128, 72), dtype=dtype)
    levels = np.random.default_rng(1).integers(-8, 8, (72, k))
    exact = wide(x)[0] @ (levels * wide(scales)[0].T.repeat(128, 1)).T
    result = int4_gemm.int4_linear(x, int4_gemm.pack(levels), scales, splits=splits)
    assert_close(result, exact, TOLERANCES[dtype])


@pytest.mark.parametrize(("page_size", "splits"), [(16, 1), (128, 3)])
def test_paged_attention(device, page_size, splits):
    lengths = np.array([2 * page_size + 5, 0, page_size], np.int32)
    table = np.random.default_rng(1).permutation(9).astype(np.int32).reshape(3, 3)
    q, k, v = normals((3, 6, 64), *[(3, 2, 3 * page_size, 64)] * 2)
    pages, exact = np.full((2, 9, 2, page_size, 64), np.nan, F16), np.zeros(q.shape)
    for sequence, length in enumerate(lengths):
        for key in range(length):
            pages[:, table[sequence, key // page_size], :, key % page_size] = k[sequence, :, key], v[sequence, :, key]
        if length:
            queries, keys, values = wide(
                q[sequence].reshape(2, 3, 64), k[sequence, :, :length], v[sequence, :, :length]
            )
            exact[sequence] = (softmax(queries @ keys.swapaxes(1, 2) / 8) @ values).reshape(6, 64)
    assert_close(paged_attention(q, *pages, table, lengths, splits=splits), exact, TOLERANCES[F16])


def test_linear_attention_goes_on_from_its_state(device):
    inputs = normals((1, 2, 170, 64), (1, 2, 170, 64), (1, 2, 170, 80))
    q, k, v = wide(*inputs)
    start, state = linear_attention(*(x[:, :, :140] for x in inputs))
    end, state = linear_attention(*(x[:, :, 140:] for x in inputs), state)
    assert_close(np.concatenate([start, end], 2), np.tril(q @ k.swapaxes(2, 3)) @ v, TOLERANCES[F16])
    assert_close(state, k.swapaxes(2, 3) @ v, TOLERANCES[F32])


@pytest.mark.nosim
def test_linear_attention_with_a_state_beyond_f16(device):
    q, k = np.full((1, 1, 1025, 64), 2.0**-14, F16), np.full((1, 1, 1025, 64), 8, F16)
    out, _ = linear_attention(q, k, k)
    assert (out[0, 0] == np.arange(1, 1026)[:, None] / 4).all()


def scaled(exponents, shape):
    """Normal f16 arrays, each times 2 to the power of its exponents."""
    arrays = normals(*[shape] * len(exponents), dtype=F32)
    return [(x * 2.0**exponent).astype(F16) for x, exponent in zip(arrays, exponents, strict=True)]


@pytest.mark.parametrize(
    ("exponents", "axis"),
    [
        ((-13, 8, 8), None),
        ((12, -13, -13), None),
        ((9, 9, -13), None),
        ((-13, -13, 13), None),
        ((-6, -4, 11 * (-1) ** np.arange(32)), 2),
        ((11 * (-1) ** np.arange(160)[:, None], 4, -10), 3),
    ],
    ids=["large state", "small state", "large scores", "small scores", "unlike columns", "unlike queries"],
)
def test_linear_attention_across_the_range_of_f16(device, exponents, axis):
    inputs = scaled(exponents, (1, 1, 160, 32))
    q, k, v = wide(*inputs)
    start, state = linear_attention(*(x[:, :, :90] for x in inputs))
    end, _ = linear_attention(*(x[:, :, 90:] for x in inputs), state)
    exact = np.tril(q @ k.swapaxes(2, 3)) @ v
    size = abs(exact).max(axis, keepdims=True)
    assert_close(np.concatenate([start, end], 2) / size, exact / size, TOLERANCES[F16])


def gradients_and_exact(arrays, causal):
    torch = pytest.importorskip("torch")
    from emmy.examples.attention_backward import Attention

    tensors = [torch.from_numpy(x).requires_grad_() for x in arrays[:3]]
    Attention.apply(*tensors, causal).backward(torch.from_numpy(arrays[3]))

    q, k, v, d_out = wide(*arrays)
    seen, scale = np.tri(q.shape[2], dtype=bool) | (not causal), q.shape[3] ** -0.5
    weights = softmax(np.where(seen, q @ k.swapaxes(2, 3) * scale, -np.inf))
    d_weights = d_out @ v.swapaxes(2, 3)
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) * scale
    exact = d_scores @ k, d_scores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ d_out
    return [(tensor.grad.numpy(), gradient) for tensor, gradient in zip(tensors, exact, strict=True)]


@pytest.mark.parametrize(("causal", "shape"), [(True, (1, 1, 150, 128)), (False, (2, 2, 40, 64))])
def test_attention_gradients(device, causal, shape):
    for gradient, exact in gradients_and_exact(normals(*[shape] * 4), causal):
        assert_close(gradient, exact, TOLERANCES[F16])


@pytest.mark.parametrize(
    ("exponents", "in_range"),
    [((-8, -8, 10, 10), "qkv"), ((-12, 12, -9, -9), "qv"), ((12, -12, -9, -9), "kv")],
    ids=["large", "small, for q", "small, for k"],
)
def test_attention_gradients_of_scores_beyond_f16(device, exponents, in_range):
    pairs = dict(zip("qkv", gradients_and_exact(scaled(exponents, (1, 1, 150, 64)), True), strict=True))
    for name in in_range:
        assert_close(*pairs[name], TOLERANCES[F16])


def with_a_sink(keys):
    """q and k of 64, where the first key has 2**26 times the weight of each other."""
    q, k = np.zeros((2, keys, 64), F16)
    q[:, 0], k[0, 0] = 12, 12
    return q, k


def test_attention_gradients_of_weights_below_f16(device):
    v, d_out = scaled((-8, 7), (1, 1, 80, 64))
    q, k = (x[None, None] for x in with_a_sink(80))
    gradient, exact = gradients_and_exact([q, k, v, abs(d_out)], False)[2]
    assert_close(gradient[:, :, 1:], exact[:, :, 1:], TOLERANCES[F16])


@pytest.mark.parametrize("splits", [1, 2])
def test_paged_attention_with_weights_below_f16(device, splits):
    (q, k), v = with_a_sink(128), abs(scaled([13], (128, 64))[0])
    v[0] = 0
    exact = softmax(wide(q[:2])[0] @ wide(k)[0].T / 8) @ wide(v)[0]
    pages, table = [x.reshape(2, 1, 64, 64) for x in (k, v)], np.array([[0, 1]], np.int32)
    result = paged_attention(q[None, :2], *pages, table, np.array([128], np.int32), splits=splits)
    assert_close(result[0], exact, TOLERANCES[F16])


@pytest.mark.parametrize("exponent", [12, -12])
def test_int4_sums_beyond_f16_meet_their_scales(device, exponent):
    x, scales = scaled([exponent], (4, 1024))[0], scaled([-exponent], (8, 16))[0]
    levels = np.random.default_rng(1).integers(-8, 8, (16, 1024))
    exact = wide(x)[0] @ (levels * wide(scales)[0].T.repeat(128, 1)).T
    assert_close(int4_gemm.int4_linear(x, int4_gemm.pack(levels), scales), exact, TOLERANCES[F16])


@pytest.mark.parametrize("accumulate", ["fp32", "hybrid"])
def test_grouped_sums_that_pass_beyond_f16(accumulate):
    x, weights = np.full((3, 256), 256, F16), np.full((1, 256, 8), 256, F16)
    weights[:, 128:], weights[:, 0] = -256, 257
    with emmy.options(device="cpu", accumulate=accumulate):
        assert (grouped_gemm(x, weights, np.array([3], np.int32)) == 256).all()


@pytest.mark.nosim
@pytest.mark.long
def test_rows_whose_sums_are_beyond_f16(device):
    x, ones = np.resize(np.array([60000, -60000], F16), (1, 140_000)), np.ones(140_000, F16)
    assert_close(rows.layer_norm(x, ones, ones), 1 + np.sign(x), TOLERANCES[F16])
    assert (rows.softmax(x) == (x > 0) * np.float16(1 / 70_000)).all()
    assert rows.cross_entropy(x, np.array([1]))[0] == pytest.approx(120_000 + np.log(70_000), rel=1e-6)


def blank(*shape, dtype=F16):
    return np.zeros(shape, dtype)


MISTAKES = {
    "one label for each row": lambda: rows.cross_entropy(blank(4, 8), blank(3, dtype=int)),
    "as long as a row": lambda: rows.layer_norm(blank(4, 8), blank(8), blank(7)),
    "there are 2 experts": lambda: grouped_gemm(blank(4, 8), blank(2, 8, 8), blank(3, dtype=int)),
    "each expert's rows": lambda: grouped_gemm(blank(4, 8), blank(2, 16, 8), blank(2, dtype=int)),
    "from -8 to 7": lambda: int4_gemm.pack(np.full((1, 512), 8)),
    "that were packed": lambda: int4_gemm.int4_linear(blank(1, 512), blank(8, 128, dtype=np.int32), blank(4, 8)),
    "scales must": lambda: int4_gemm.int4_linear(blank(1, 512), blank(8, 64, dtype=np.int32), blank(8, 4)),
    "the state must": lambda: linear_attention(*[blank(1, 1, 8, 16)] * 3, blank(1, 1, 16, 8, dtype=F32)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(emmy.EmmyError, match=message):
        MISTAKES[message]()
