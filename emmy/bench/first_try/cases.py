"""For each kernel its inputs, its peer, and its result in FP64."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import emmy
from emmy import testing
from emmy.bench.first_try import kernels
from emmy.bench.harness.examples import Case, Example, beside, each, fusable, normals
from emmy.bench.harness.measure import host_microseconds
from emmy.bench.harness.tensors import TOLERANCES, exact_product
from emmy.bench.harness.workloads import other_set
from emmy.examples import convolution, sampling, selective_scan


def _writing(kernel: emmy.Kernel, *shape: int) -> Callable[..., Any]:
    """The kernel, as a function that makes its result."""

    def call(*inputs: Any, **tile: int) -> Any:
        out = inputs[0].new_empty(shape)
        kernel(*inputs, out, **tile)
        return out

    return call


def _integers(like: Any, stop: int, *shape: int) -> Any:
    return beside(like, np.random.default_rng(0).integers(stop, size=shape))


def matmul(size: int) -> Example:
    inputs = normals((size, size), (size, size), dtype="f16")
    return fusable(inputs, _writing(kernels.matmul, size, size), lambda a, b: a @ b)._replace(compilable=False)


def two_sums(size: int) -> Example:
    ours = _writing(kernels.two_sums, size, size)
    example = fusable(normals(*[(size, size)] * 4), ours, lambda x, y, z, w: (x @ y).addmm_(z, w, alpha=-1))
    return example._replace(compilable=False)


def gathered_rows(size: int) -> Example:
    a, b = normals((2 * size, size), (size, size))
    inputs = a, _integers(a, 2 * size, size), b
    return fusable(inputs, _writing(kernels.gathered_rows, size, size), lambda a, ids, b: a.index_select(0, ids) @ b)


def conv2d(by_gather: bool, *shape: int) -> Example:
    """The peer is cuDNN's best algorithm, with channels last. FP64 covers the last picture."""
    torch = testing.torch_on_gpu()
    x, filters = normals(shape, (shape[3], 3, 3, shape[3]))
    weight = filters.permute(1, 2, 3, 0)

    def peer(x: Any, weight: Any) -> Any:
        with torch.backends.cudnn.flags(enabled=True, benchmark=x.dtype != torch.float64):
            return torch.conv2d(x.permute(0, 3, 1, 2), weight.permute(3, 2, 0, 1), padding=1).permute(0, 2, 3, 1)

    ours = _writing(kernels.gathered_windows, *shape) if by_gather else convolution.conv2d
    return Example([(x, weight)], ours, peer, peer(x[-1:].double(), weight.double()), checked=np.s_[-1:])


def int8_weights(size: int) -> Example:
    a, scale = normals((size, size), (size,), dtype="f16")
    inputs = a, (_integers(a, 256, size, size) - 128).char(), scale / 128
    return fusable(inputs, _writing(kernels.int8_weights, size, size), lambda a, w, scale: a @ (w * scale[:, None]).T)


def column_sums(*shape: int) -> Example:
    return fusable(normals(shape), _writing(kernels.column_sums, shape[1]), lambda x: x.sum(0))._replace(
        compilable=False
    )


def conv1d(time_axis: int, *shape: int) -> Example:
    """The peer is a copy of the same bytes."""
    x, weight = normals(shape, (shape[3 - time_axis], 4))
    padded = testing.torch_on_gpu().nn.functional.pad(x[-1:].double().movedim(time_axis, 2), (3, 0))
    exact = (padded.unfold(2, 4, 1) * weight.double()[:, None]).sum(3).movedim(2, time_axis)
    ours = _writing(kernels.conv1d_time_last if time_axis == 2 else kernels.conv1d_channels_last, *shape)
    return Example([(x, weight)], ours, lambda x, _: x.clone(), exact, checked=np.s_[-1:], peer_gives=x[-1:])


def embedding_backward(tokens: int, width: int, vocabulary: int) -> Example:
    torch, (grad,) = testing.torch_on_gpu(), normals((tokens, width))

    def ours(grad: Any, ids: Any) -> Any:
        table = grad.new_empty((vocabulary, width), dtype=torch.float32)
        kernels.clear(table.view(-1))
        kernels.embedding_backward(grad, ids, table)
        return table

    def peer(grad: Any, ids: Any) -> Any:
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        return wide.new_zeros((vocabulary, width)).index_add_(0, ids, wide)

    return fusable((grad, _integers(grad, vocabulary, tokens)), ours, peer)._replace(tolerance=TOLERANCES["f32"])


def histogram(count: int) -> Example:
    torch, x = testing.torch_on_gpu(), normals((count,), dtype="f32")[0].sigmoid().clamp(max=0.999)

    def ours(x: Any) -> Any:
        counts = x.new_empty(256, dtype=torch.int32)
        kernels.clear(counts)
        kernels.histogram(x, counts)
        return counts

    return Example([(x,)], ours, lambda x: x.histc(256, 0, 1), (x * 256).long().bincount(minlength=256), 0)


def sample(*shape: int) -> Example:
    """The likeliest logits all differ, since PyTorch breaks ties in no fixed way."""
    torch, (logits,), random = testing.torch_on_gpu(), normals(shape), np.random.default_rng(0)
    likeliest = beside(logits, np.stack([random.choice(shape[1], 64, replace=False) for _ in range(shape[0])]))
    logits.scatter_(1, likeliest, (7 + beside(logits, np.arange(64)) / 16).to(logits.dtype).expand_as(likeliest))

    def peer(logits: Any, uniforms: Any) -> Any:
        best, ids = logits.topk(50)
        weights = best.to(uniforms.dtype).softmax(1)
        sums = weights.cumsum(1)
        kept = torch.where(sums - weights < 0.9, sums, 0).amax(1, keepdim=True)
        return ids.gather(1, (sums < uniforms[:, None] * kept).sum(1, keepdim=True))[:, 0]

    uniforms = beside(logits, random.random(shape[0], np.float32))
    return fusable((logits, uniforms), sampling.sample, peer)._replace(tolerance=0)


def mamba(kernel: emmy.Kernel, batch: int, length: int, channels: int, states: int) -> Example:
    """PyTorch has no such operator, so the peer is a copy of the result's bytes."""
    u, delta, b, c = normals(*[(batch, length, channels)] * 2, *[(batch, length, states)] * 2)
    a, d = normals((channels, states), (channels,), dtype="f32")
    inputs = u, delta.sigmoid() / 4, -a.exp(), b, c, d
    x, step, rates, b, c, d = (it.double() for it in inputs)
    h, exact = 0, x * d
    for t in range(length):
        h = (step[:, t, :, None] * rates).exp() * h + (step[:, t] * x[:, t])[..., None] * b[:, t, None]
        exact[:, t] += (h * c[:, t, None]).sum(2)
    ours = functools.partial(selective_scan.selective_scan, kernel=kernel)
    return Example([inputs], ours, lambda u, *_: u.clone(), exact, peer_gives=u)


def softmax(*shape: int) -> Example:
    return fusable(normals(shape), _writing(kernels.softmax, *shape), lambda x: x.softmax(1))._replace(compilable=False)


def library(dtype: str, layout: str, m: int, n: int, k: int) -> Example:
    """An operand with a T in the layout is the transpose of a row-major one."""
    a, b = normals((k, m) if layout[0] == "T" else (m, k), (n, k) if layout[1] == "T" else (k, n), dtype=dtype)
    inputs = [(a.T if layout[0] == "T" else a, it.T if layout[1] == "T" else it) for it in testing.cold_copies(b)]
    return Example(inputs, emmy.ops.matmul, lambda a, b: a @ b, exact_product(*inputs[0]), TOLERANCES[dtype])


def host(name: str) -> Example:
    functional = testing.torch_on_gpu().nn.functional
    inputs = normals(*[(128, 128)] * 2) if name == "linear" else normals(*[(1, 2, 128, 64)] * 3)
    peer = functional.linear if name == "linear" else functional.scaled_dot_product_attention
    return fusable(inputs, getattr(emmy.ops, name), peer)._replace(compilable=False, timer=host_microseconds)


CASES = [
    Case("matmul", matmul, (4096,)),
    Case("two sums", two_sums, (4096,)),
    Case("gathered rows", gathered_rows, (4096,)),
    Case("conv2d by gather", conv2d, (True, 32, 64, 64, 256)),
    Case("conv2d by box", conv2d, (False, 32, 64, 64, 256)),
    Case("int8 weights", int8_weights, (4096,)),
    Case("column sums", column_sums, (16384, 8192), each(BM=[32, 128], BN=[64, 256])),
    Case("conv1d time last", conv1d, (2, 8, 2048, 4096), each(BT=[1024, 4096])),
    Case("conv1d channels last", conv1d, (1, 8, 4096, 2048), each(BT=[16, 64], BC=[64, 256])),
    Case("embedding backward", embedding_backward, (32768, 1024, 32000)),
    Case("histogram", histogram, (1 << 22,)),
    Case("sampling", sample, (64, 128256), each(WIDTH=[4096, 16384])),
    Case("mamba by steps", mamba, (selective_scan.by_steps, 4, 1024, 4096, 16), each(BD=[32, 64])),
    Case("mamba by scans", mamba, (selective_scan.by_scans, 4, 1024, 4096, 16), each(BD=[16, 32], BT=[4, 32])),
    Case("softmax", softmax, (4, 262144), each(BLOCK=[1024, 16384])),
    Case("weight gradient", library, ("bf16", "TN", 768, 768, 32768)),
    Case("K of 1001", library, ("f16", "NT", 4096, 4096, 1001)),
    Case("f32", library, ("f32", "NT", 4096, 4096, 4096)),
    Case("host ops.linear", host, ("linear",)),
    Case("host ops.attention", host, ("attention",)),
]


def layers(seed: int) -> list[Case]:
    return [Case(f"layer {it}", library, ("f16", "NT", *it[1:])) for it in other_set(seed=seed)]
