"""For each forward kernel its inputs, and the same function in PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import emmy
from emmy import testing
from emmy.bench.gradients import kernels
from emmy.bench.gradients.kernels import EPSILON
from emmy.bench.harness.examples import beside, normals
from emmy.examples import delta_rule

CHUNK = 64


class Layer(NamedTuple):
    kernel: emmy.Kernel
    inputs: dict[str, Any]  # by the kernel's parameters, which end with `out`
    function: Callable[..., Any]  # in the inputs' precision, so that it is the reference too
    fixed: tuple[str, ...] = ()  # the inputs that get no gradient
    is_batched: bool = False  # all arrays have a first axis of independent items, so FP64 need cover only the last
    peer: Callable[..., Any] | None = None  # by default `function` under torch.compile


class Case(NamedTuple):
    name: str
    build: Callable[..., Layer]
    sizes: tuple[int, ...]


def _functional() -> Any:
    return testing.torch_on_gpu().nn.functional


def _named(names: str, *shapes: tuple[int, ...]) -> dict[str, Any]:
    return dict(zip(names.split(), normals(*shapes), strict=True))


def _wide(x: Any) -> Any:
    return x if x.element_size() == 8 else x.float()


def rms_norm(rows: int, width: int) -> Layer:
    inputs = _named("x weight", (rows, width), (width,))
    return Layer(kernels.rms_norm, inputs, lambda x, weight: _functional().rms_norm(x, (width,), weight, EPSILON))


def layer_norm(rows: int, width: int) -> Layer:
    inputs, norm = _named("x weight bias", (rows, width), (width,), (width,)), _functional().layer_norm
    return Layer(kernels.layer_norm, inputs, lambda x, weight, bias: norm(x, (width,), weight, bias, EPSILON))


def softmax(*shape: int) -> Layer:
    return Layer(kernels.softmax, _named("x", shape), lambda x: x.softmax(1))


def swiglu(*shape: int) -> Layer:
    silu = _functional().silu
    return Layer(kernels.swiglu, _named("gate up", shape, shape), lambda gate, up: silu(gate) * up)


def rope(heads: int, length: int, dim: int) -> Layer:
    cat, inputs = testing.torch_on_gpu().cat, _named("x", (heads, length, dim))
    angles = beside(inputs["x"], np.outer(np.arange(length), 1e4 ** -np.linspace(0, 1, dim // 2))).float()

    def function(x: Any, cos: Any, sin: Any) -> Any:
        first, second = x.chunk(2, -1)
        return cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    return Layer(kernels.rope, inputs | dict(cos=angles.cos(), sin=angles.sin()), function, ("cos", "sin"))


def cross_entropy(rows: int, words: int) -> Layer:
    loss, (logits,) = _functional().cross_entropy, normals((rows, words))
    inputs = dict(logits=logits, labels=beside(logits, np.random.default_rng(0).integers(words, size=rows)))
    return Layer(kernels.cross_entropy, inputs, lambda x, ids: loss(_wide(x), ids, reduction="none"), ("labels",))


def matmul_gelu(size: int) -> Layer:
    gelu, (a, b) = _functional().gelu, normals((size, size), (size, size))
    return Layer(kernels.matmul_gelu, dict(a=a, b=b * size**-0.5), lambda a, b: gelu(a @ b))


def attention(*shape: int) -> Layer:
    """The peer is FlashAttention-2."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def function(q: Any, k: Any, v: Any) -> Any:
        return _functional().scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]

    def flash(*inputs: Any) -> Any:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return function(*inputs)

    return Layer(kernels.attention, _named("q k v", *[shape] * 3), function, is_batched=True, peer=flash)


def linear_attention(*shape: int) -> Layer:
    def function(*inputs: Any) -> Any:
        q, k, v = (x.unflatten(1, (-1, CHUNK)) for x in inputs)
        each = _wide(k.mT @ v)
        return ((q @ k.mT).tril() @ v + q @ (each.cumsum(1) - each).to(q.dtype)).flatten(1, 2)

    return Layer(kernels.linear_attention, _named("q k v", *[shape] * 3), function, is_batched=True)


def gated_delta_rule(*shape: int) -> Layer:
    """The peer works out all that it can for every chunk at once, and loops only for the state."""
    torch, inputs = testing.torch_on_gpu(), _named("q k v g beta", *[shape] * 3, *[shape[:3]] * 2)
    inputs |= {name: _functional().normalize(inputs[name], dim=-1) for name in "qk"}
    inputs |= dict(g=-inputs["g"].float().sigmoid() / 8, beta=inputs["beta"].sigmoid())
    eye = beside(inputs["q"], np.eye(CHUNK, dtype=np.float32))

    def function(*arrays: Any) -> Any:
        q, k, v, g, beta = (x.unflatten(2, (-1, CHUNK)) for x in arrays)
        logs, rates, dtype = g.cumsum(3)[..., None], beta[..., None], q.dtype
        decays = (logs - logs.mT).tril().exp().tril()
        lower = (rates * (k @ k.mT) * decays).tril(-1)
        inverse = torch.linalg.solve_triangular(eye + lower, eye.to(lower.dtype), upper=False).to(dtype)
        values, keys = inverse @ (rates * v), inverse @ (rates * logs.exp() * k).to(dtype)
        late, ends = (k * (logs[..., -1:, :] - logs).exp()).to(dtype), logs[..., -1:, :].exp()
        state, states, updates = logs.new_zeros((*q.shape[:2], k.shape[-1], v.shape[-1])), [], []
        for value, key, later, end in zip(*(x.unbind(2) for x in (values, keys, late, ends)), strict=True):
            states.append(state.to(dtype))
            updates.append(value - key @ states[-1])
            state = state * end + later.mT @ updates[-1]
        earlier = (q * logs.exp()).to(dtype) @ torch.stack(states, 2)
        return (earlier + ((q @ k.mT) * decays).to(dtype) @ torch.stack(updates, 2)).flatten(2, 3)

    return Layer(delta_rule.apply_chunks, inputs, function, is_batched=True)


ROW_CASES = [
    Case("rms norm", rms_norm, (16384, 4096)),
    Case("layer norm", layer_norm, (16384, 4096)),
    Case("softmax", softmax, (16384, 4096)),
    Case("swiglu", swiglu, (4096, 14336)),
    Case("rope", rope, (128, 4096, 128)),
    Case("cross-entropy", cross_entropy, (2048, 128256)),
]
CASES = [
    *ROW_CASES,
    Case("matmul with gelu", matmul_gelu, (4096,)),
    Case("flash attention", attention, (32, 4096, 128)),
    Case("linear attention", linear_attention, (128, 2048, 128)),
    Case("gated delta rule", gated_delta_rule, (4, 16, 2048, 128)),
]
