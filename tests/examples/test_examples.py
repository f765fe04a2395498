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


@pytest.mark.parametrize(("causal", "shape"), [(True, (1, 1, 150, 128)), (False, (2, 2, 40, 64))])
def test_attention_gradients(device, causal, shape):
    torch = pytest.importorskip("torch")
    from emmy.examples.attention_backward import Attention

    *inputs, d_out = normals(*[shape] * 4)
    tensors = [torch.from_numpy(x).requires_grad_() for x in inputs]
    Attention.apply(*tensors, causal).backward(torch.from_numpy(d_out))

    q, k, v, d_out = wide(*inputs, d_out)
    seen, scale = np.tri(shape[2], dtype=bool) | (not causal), shape[3] ** -0.5
    weights = softmax(np.where(seen, q @ k.swapaxes(2, 3) * scale, -np.inf))
    d_weights = d_out @ v.swapaxes(2, 3)
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) * scale
    exact = d_scores @ k, d_scores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ d_out
    for tensor, gradient in zip(tensors, exact, strict=True):
        assert_close(tensor.grad.numpy(), gradient, TOLERANCES[F16])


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
