"""The cases of `emmy bench examples`: for each example its inputs, its peer, and its result in FP64."""

import functools
from typing import Any

import numpy as np

import emmy
from emmy import testing
from emmy.bench.harness.examples import Case, Example, beside, each, fusable, normals
from emmy.bench.harness.tensors import TOLERANCES, normal
from emmy.examples import grouped_gemm, int4_gemm, linear_attention, paged_attention, rows


def softmax(count: int, length: int) -> Example:
    return fusable(normals((count, length)), rows.softmax, lambda x: x.softmax(1))


def layer_norm(count: int, length: int) -> Example:
    peer = testing.torch_on_gpu().nn.functional.layer_norm
    inputs = normals((count, length), (length,), (length,))
    return fusable(inputs, rows.layer_norm, lambda x, weight, bias: peer(x, (length,), weight, bias))


def cross_entropy(count: int, length: int) -> Example:
    peer, logits = testing.torch_on_gpu().nn.functional.cross_entropy, normal(count, length, dtype="bf16")
    labels = beside(logits, np.random.default_rng(0).integers(length, size=count))
    return fusable((logits, labels), rows.cross_entropy, lambda x, labels: peer(x, labels, reduction="none"))


def experts(count: int, tokens: int, k: int, n: int) -> Example:
    """The experts' shares of the tokens are uneven, by about a half."""
    torch, random = testing.torch_on_gpu(), np.random.default_rng(0)
    sizes = random.multinomial(tokens, random.dirichlet([4] * count))
    x, weights = normals((tokens, k), (count, n, k))
    exact = torch.cat([part.double() @ w.double().T for part, w in zip(x.split(sizes.tolist()), weights, strict=True)])
    inputs = x, weights.mT, beside(x, sizes.cumsum().astype(np.int32))
    return Example([inputs], grouped_gemm.grouped_gemm, lambda x, w, ends: torch._grouped_mm(x, w, offs=ends), exact)


def int4(n: int, k: int) -> Example:
    """The peer is cuBLAS, on the same weights in f16."""
    x, scales = normals((16, k), (k // int4_gemm.GROUP, n), dtype="f16")
    levels = np.random.default_rng(0).integers(-8, 8, (n, k), np.int8)
    weights = beside(x, levels) * scales.double().T.repeat_interleave(int4_gemm.GROUP, 1)
    copies = testing.cold_copies(beside(x, int4_gemm.pack(levels)))
    return Example(
        [(packed, scales.clone(), weights.half()) for packed in copies],
        lambda packed, scales, _, **tile: int4_gemm.int4_linear(x, packed, scales, **tile),
        lambda packed, scales, dense: x @ dense.T,
        x.double() @ weights.T,
        TOLERANCES["f16"],
    )


def paged(batch: int, length: int, page_size: int) -> Example:
    """32 query heads and 8 key heads of 128, in shuffled pages. The peer is Emmy's attention on contiguous keys."""
    q, k, v = normals((batch, 32, 128), *[(batch, 8, length, 128)] * 2)
    order = np.random.default_rng(0).permutation(batch * length // page_size)
    table = beside(q, order.argsort().astype(np.int32).reshape(batch, -1))
    lengths = beside(q, np.full(batch, length, np.int32))

    def in_pages(x: Any) -> Any:
        return x.unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1)[beside(q, order)].contiguous()

    scores = q.double().unflatten(1, (8, 4)) @ k.double().mT * 128**-0.5
    return Example(
        [(keys, v.clone(), in_pages(k), in_pages(v)) for keys in testing.cold_copies(k)],
        lambda k, v, *pages, **tile: paged_attention.paged_attention(q, pages[0], pages[1], table, lengths, **tile),
        lambda k, v, *_: emmy.ops.attention(q[:, :, None], k, v, kv_lengths=lengths)[:, :, 0],
        (scores.softmax(-1) @ v.double()).flatten(1, 2),
    )


def linear(dtype: str, *shape: int) -> Example:
    """The peer takes all chunks at once, in batched products and a cumulative sum."""

    def peer(*inputs: Any) -> tuple[Any, Any]:
        q, k, v = (x.unflatten(2, (-1, min(256, shape[2]))) for x in inputs)
        updates = k.mT @ v
        states = updates.cumsum(2, dtype=torch.float64 if q.dtype == torch.float64 else torch.float32)
        return (q @ (states - updates).to(q.dtype) + (q @ k.mT).tril() @ v).flatten(2, 3), states[:, :, -1]

    torch = testing.torch_on_gpu()
    return fusable(normals(shape, shape, shape, dtype=dtype), linear_attention.linear_attention, peer)


def backward(dtype: str, causal: bool, *shape: int) -> Example:
    """The backward pass alone, beside that of PyTorch's FlashAttention-2. FP64 covers the last batch's last head."""
    from emmy.examples.attention_backward import gradients  # which imports PyTorch

    torch, last = testing.torch_on_gpu(), np.s_[-1:, -1:]
    q, k, v, d_out = normals(shape, shape, shape, shape, dtype=dtype)
    wide = [x[last].double().requires_grad_() for x in (q, k, v)]
    exact = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=causal)
    out, lse = emmy.ops.attention(q, k, v, causal=causal, return_lse=True)

    @functools.cache
    def saved() -> tuple[Any, ...]:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal)

    def peer() -> tuple[Any, ...]:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_backward
        return tuple(flash(d_out, q, k, v, *saved()[:6], 0.0, causal, *saved()[6:8]))

    example = functools.partial(gradients, q, k, v, out, lse, d_out, causal)
    return Example([()], example, peer, torch.autograd.grad(exact, wide, d_out[last].double()), checked=last)


_ROW_SWEEPS = {4096: each(warps=[4]), 32768: each(width=[16384]), 262144: each(width=[4096, 16384])}
CASES = [
    *(
        Case(f"{build.__name__} {length}", build, (2**27 // length, length), sweep)
        for build in (softmax, layer_norm, cross_entropy)
        for length, sweep in _ROW_SWEEPS.items()
    ),
    Case("experts 8 of 4096x14336", experts, (8, 8192, 4096, 14336), each(cluster=[2])),
    Case("experts 64 of 2048x1536", experts, (64, 32768, 2048, 1536), each(cluster=[2])),
    Case("int4 8192x8192", int4, (8192, 8192), each(columns=[64], splits=[1])),
    Case("int4 28672x4096", int4, (28672, 4096), each(columns=[64])),
    Case("paged 64 batch 16", paged, (16, 4096, 64), each(stages=[3])),
    Case("paged 64 batch 1", paged, (1, 32768, 64)),
    Case("paged 16 batch 16", paged, (16, 4096, 16), each(splits=[2, 8])),
    Case("linear d128", linear, ("bf16", 4, 16, 8192, 128), each(chunk=[128], columns=[64, 128], warps=[8])),
    Case("linear d64", linear, ("bf16", 8, 16, 4096, 64), each(chunk=[128], warps=[8])),
    Case("linear d128 f16", linear, ("f16", 4, 16, 8192, 128)),
    Case("backward causal d128", backward, ("bf16", True, 4, 16, 4096, 128), each(key_tile=[(128, 32)])),
    Case("backward full d128", backward, ("bf16", False, 4, 16, 4096, 128)),
    Case("backward causal d64", backward, ("bf16", True, 4, 32, 4096, 64), each(query_tile=[(128, 128)])),
    Case("backward causal d128 f16", backward, ("f16", True, 4, 16, 4096, 128)),
]
