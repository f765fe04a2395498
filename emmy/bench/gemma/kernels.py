"""Each distinct kernel of the accelerated Gemma 4, beside the PyTorch operations that the stock model runs for it."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.gemma4_unified.modeling_gemma4_unified import apply_rotary_pos_emb

import emmy
from emmy import testing
from emmy.bench.gemma.config import EAGER, EMMY, Config
from emmy.bench.harness.weights import DEVICE
from emmy.bench.harness.measure import Reference, Setup, measure
from emmy.torch.gemma import kernels
from emmy.torch.gemma.decoder import Decoder
from emmy.torch.gemma.weights import Layer, epsilon_of, layer_of

TOLERANCE = 5e-3  # for several roundings to f16, as the stock operations make


class Case(NamedTuple):
    """Both functions take `inputs`. Each call gets another copy of the last, so that it has left the L2 cache."""

    group: str
    name: str
    inputs: tuple[Tensor, ...]
    stock: Callable[..., Any]  # on f32 inputs, also the reference
    fused: Callable[..., Any]


def measure_all(model: Any, config: Config) -> dict[str, list[dict[str, Any]]]:
    rows: dict[str, list[dict[str, Any]]] = {}
    with emmy.options(**config.options):
        for tokens, past in [(1, config.decode), *((tokens, 0) for tokens in config.prefill)]:
            for case in _cases(model, tokens, past):
                row = measure(f"{case.name}, {tokens}", _set_up(case))
                rows.setdefault(case.group, []).append(asdict(row))
    return rows


def _set_up(case: Case) -> Setup:
    *fixed, last = case.inputs
    reference = Reference(case.stock(*(tensor.float() for tensor in case.inputs)), TOLERANCE)
    contenders = {EAGER: functools.partial(case.stock, *fixed), EMMY: functools.partial(case.fused, *fixed)}
    return Setup(contenders, testing.cold_copies(last)[:64], reference, in_place=True)


def _cases(model: Any, tokens: int, past: int) -> Iterator[Case]:
    decoder, modules = Decoder(model.model, model.lm_head), model.model.layers
    positions = torch.arange(past, past + tokens, device=DEVICE)[None]
    for kind, module in {module.self_attn.layer_type: module for module in modules}.items():
        layer, label = layer_of(module), "global" if kind == "full_attention" else "sliding"
        yield _qkv(f"{label} Q, K and V", layer, tokens)
        yield Case("GEMM", f"{label} output", _operands(tokens, *layer.o.shape), linear, emmy.ops.linear)
        yield _attention(f"{label} attention", module.self_attn, layer, tokens, past)
        yield _rope_table(f"{label} RoPE table", decoder, kind, positions)
        yield _heads(f"{label} head norms and RoPE", module.self_attn, layer, decoder.rope_table(kind, positions), past)
    yield _gate_and_up(tokens, *layer.gate.shape)
    yield Case("GEMM", "down", _operands(tokens, *layer.down.shape), linear, emmy.ops.linear)
    yield from _norms(model.model.norm, tokens)
    if past:
        yield _head(decoder)


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float16, device=DEVICE)


def _operands(m: int, n: int, k: int) -> tuple[Tensor, Tensor]:
    return _normal(m, k), _normal(n, k).mul_(k**-0.5)


def _with_weight(norm: Any, weight: Tensor) -> Any:
    norm = copy.deepcopy(norm)
    norm.weight.data = weight
    return norm


def _qkv(name: str, layer: Layer, tokens: int) -> Case:
    q_rows, k_rows = layer.q_heads * layer.dim, layer.k_heads * layer.dim
    sizes = [q_rows, *[k_rows] * ((layer.qkv_rows - q_rows) // k_rows)]
    return Case(
        "GEMM",
        name,
        _operands(tokens, layer.qkv_rows, layer.q.shape[1]),
        lambda x, weights: tuple(linear(x, weight) for weight in weights.split(sizes)),
        lambda x, weights: emmy.ops.linear(x, weights).split(sizes, 1),
    )


def _gate_and_up(tokens: int, n: int, k: int) -> Case:
    return Case(
        "GEMM",
        "gate and up with GELU",
        _operands(tokens, 2 * n, k),
        lambda x, weights: gelu(linear(x, weights[:n]), approximate="tanh") * linear(x, weights[n:]),
        lambda x, weights: kernels.gate_and_up(x, weights[:n], weights[n:]),
    )


def _head(decoder: Decoder) -> Case:
    cap = decoder.cap or 30.0
    return Case(
        "GEMM",
        "head with its cap",
        _operands(1, *decoder.head.shape),
        lambda x, weight: torch.tanh(linear(x, weight) / cap) * cap,
        functools.partial(emmy.ops.linear, epilogue=kernels.soft_cap(cap)),
    )


def _attention(name: str, module: Any, layer: Layer, tokens: int, past: int) -> Case:
    count = tokens + min(past, layer.window - 1 if layer.window else past)
    mask = None
    if layer.window and count >= layer.window:  # where transformers makes one
        mask = torch.ones(1, 1, tokens, count, dtype=torch.bool, device=DEVICE)
        mask = mask.tril(count - tokens).triu(count - tokens - layer.window + 1)
    queries = _normal(1, tokens, layer.q_heads, layer.dim).mul_(layer.dim**-0.5).transpose(1, 2)

    def fused(q: Tensor, cache: Tensor) -> Tensor:
        out = torch.empty_like(q)
        return emmy.ops.attention(q, *cache, causal=True, window=layer.window, scale=1.0, out=out).transpose(1, 2)

    def stock(q: Tensor, cache: Tensor) -> Tensor:
        return sdpa_attention_forward(module, q, *cache, mask, scaling=1.0)[0]

    return Case("attention", name, (queries, _normal(2, 1, layer.k_heads, count, layer.dim)), stock, fused)


def _rope_table(name: str, decoder: Decoder, kind: str, positions: Tensor) -> Case:
    return Case(
        "other",
        name,
        (_normal(1),),
        lambda like: tuple(table.chunk(2, -1)[0] for table in decoder.rotary(like, positions, kind)),
        lambda _: decoder.rope_table(kind, positions).unbind(2),
    )


def _heads(name: str, module: Any, layer: Layer, rope: Tensor, past: int) -> Case:
    """PyTorch is spared its copy of the cache, though Emmy writes to one."""
    tokens, weight = rope.shape[1], _normal(layer.dim)
    norm, (cos, sin) = _with_weight(module.q_norm, weight), rope.half().repeat(1, 1, 1, 2).unbind(2)
    lengths = torch.ones(1, dtype=torch.int32, device=DEVICE) if past else None

    def stock(projected: Tensor) -> tuple[Tensor, ...]:
        q, k = projected[:, :, : layer.q_heads + layer.k_heads].split([layer.q_heads, layer.k_heads], 2)
        q, k = (apply_rotary_pos_emb(norm(heads), cos, sin, unsqueeze_dim=2) for heads in (q, k))
        return q, k.transpose(1, 2), module.v_norm(projected[:, :, -layer.k_heads :]).transpose(1, 2)

    def fused(projected: Tensor) -> tuple[Tensor, ...]:
        queries = projected.new_empty((1, tokens, layer.q_heads, layer.dim))
        keys, values = projected.new_empty((2, 1, layer.k_heads, tokens, layer.dim))
        kernels.place_heads(projected, rope, weight, weight, queries, keys, values, lengths, epsilon_of(norm))
        return queries, keys, values

    return Case("other", name, (_normal(1, tokens, layer.qkv_rows // layer.dim, layer.dim),), stock, fused)


def _norms(module: Any, tokens: int) -> Iterator[Case]:
    weight = _normal(len(module.weight))
    norm, x = _with_weight(module, weight), _normal(tokens, len(weight))

    def stock(update: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual = residual + norm(update)
        return residual, norm(residual)

    def fused(update: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(residual)
        kernels.add_and_normalise(residual, update, weight, None, weight, out, epsilon_of(norm))
        return residual, out

    yield Case("other", "first norm", (x,), norm, lambda x: emmy.ops.rms_norm(x, weight, epsilon_of(norm)))
    yield Case("other", "residual with norms", (x, _normal(*x.shape)), stock, fused)
