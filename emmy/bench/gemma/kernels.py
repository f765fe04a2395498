"""Each distinct step of a Gemma 4 layer: as the graph compiler fuses it, beside the stock model's operations."""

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
from emmy.bench.harness.measure import Reference, Setup, measure
from emmy.bench.harness.weights import DEVICE

TOLERANCE = 5e-3  # for several roundings to f16, as the stock operations make


class Case(NamedTuple):
    """Each call gets another copy of the last input, so that it has left the L2 cache."""

    group: str
    name: str
    inputs: tuple[Tensor, ...]
    stock: Callable[..., Any]  # on f32 inputs, also the reference
    library: Callable[..., Any] | None = None  # what a whole model's graph calls, where `stock` alone does not show it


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
    torch._dynamo.reset()
    fused = case.library or torch.compile(case.stock, backend="emmy", dynamic=False, fullgraph=True)
    contenders = {EAGER: functools.partial(case.stock, *fixed), EMMY: functools.partial(fused, *fixed)}
    return Setup(contenders, testing.cold_copies(last)[:64], reference, in_place=True)


def _cases(model: Any, tokens: int, past: int) -> Iterator[Case]:
    positions = torch.arange(past, past + tokens, device=DEVICE)[None]
    for kind, attention in {layer.self_attn.layer_type: layer.self_attn for layer in model.model.layers}.items():
        label = "global" if kind == "full_attention" else "sliding"
        sizes = [one.out_features for one in (attention.q_proj, attention.k_proj, attention.v_proj) if one is not None]
        rope = functools.partial(model.model.rotary_emb, position_ids=positions, layer_type=kind)
        yield _qkv(f"{label} Q, K and V", tokens, sizes, attention.q_proj.in_features)
        yield _linear(f"{label} output", tokens, attention.o_proj)
        yield _attention(f"{label} attention", attention, tokens, past)
        yield Case("other", f"{label} RoPE table", (_normal(1),), lambda like, rope=rope: rope(like))
        yield _heads(f"{label} head norms and RoPE", attention, sizes, *rope(_normal(1)))
    mlp = model.model.layers[0].mlp
    yield _gate_and_up(tokens, *mlp.gate_proj.weight.shape)
    yield _linear("down", tokens, mlp.down_proj)
    yield from _norms(model.model.norm, tokens)
    if past:
        cap, operands = model.config.final_logit_softcapping or 30.0, _operands(1, *model.lm_head.weight.shape)
        yield Case("GEMM", "head with its cap", operands, lambda x, weight: torch.tanh(linear(x, weight) / cap) * cap)


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float16, device=DEVICE)


def _operands(m: int, n: int, k: int) -> tuple[Tensor, Tensor]:
    return _normal(m, k), _normal(n, k).mul_(k**-0.5)


def _at_random(norm: Any) -> Any:
    norm = copy.deepcopy(norm)
    norm.weight.data = _normal(*norm.weight.shape)
    return norm


def _linear(name: str, tokens: int, layer: Any) -> Case:
    return Case("GEMM", name, _operands(tokens, *layer.weight.shape), lambda x, weight: linear(x, weight))


def _qkv(name: str, tokens: int, sizes: list[int], hidden: int) -> Case:
    operands = _operands(tokens, sum(sizes), hidden)
    return Case("GEMM", name, operands, lambda x, weights: tuple(linear(x, weight) for weight in weights.split(sizes)))


def _gate_and_up(tokens: int, n: int, k: int) -> Case:
    def stock(x: Tensor, weights: Tensor) -> Tensor:
        return gelu(linear(x, weights[:n]), approximate="tanh") * linear(x, weights[n:])

    return Case("GEMM", "gate and up with GELU", _operands(tokens, 2 * n, k), stock)


def _attention(name: str, module: Any, tokens: int, past: int) -> Case:
    window, dim = module.sliding_window, module.head_dim
    count = tokens + min(past, window - 1 if window else past)
    mask = None
    if window and count >= window:  # where transformers makes one
        mask = torch.ones(1, 1, tokens, count, dtype=torch.bool, device=DEVICE)
        mask = mask.tril(count - tokens).triu(count - tokens - window + 1)
    queries = _normal(1, tokens, module.q_proj.out_features // dim, dim).mul_(dim**-0.5).transpose(1, 2)

    def library(q: Tensor, cache: Tensor) -> Tensor:
        out = torch.empty_like(q)
        return emmy.ops.attention(q, *cache, causal=True, window=window, scale=1.0, out=out).transpose(1, 2)

    def stock(q: Tensor, cache: Tensor) -> Tensor:
        return sdpa_attention_forward(module, q, *cache, mask, scaling=1.0)[0]

    return Case(
        "attention", name, (queries, _normal(2, 1, module.k_proj.out_features // dim, count, dim)), stock, library
    )


def _heads(name: str, module: Any, sizes: list[int], cos: Tensor, sin: Tensor) -> Case:
    norm, heads = _at_random(module.q_norm), [size // module.head_dim for size in sizes]

    def stock(projected: Tensor) -> tuple[Tensor, ...]:
        parts = projected.split(heads, 2)
        q, k = (apply_rotary_pos_emb(norm(part), cos, sin, unsqueeze_dim=2) for part in parts[:2])
        return q, k, module.v_norm(parts[-1])

    return Case("other", name, (_normal(1, cos.shape[1], sum(heads), module.head_dim),), stock)


def _norms(module: Any, tokens: int) -> Iterator[Case]:
    norm, x = _at_random(module), _normal(tokens, len(module.weight))

    def stock(update: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual = residual + norm(update)
        return residual, norm(residual)

    yield Case("other", "first norm", (x,), lambda x: norm(x))
    yield Case("other", "residual with norms", (x, _normal(*x.shape)), stock)
