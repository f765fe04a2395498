"""`emmy.ops` as custom operators, `torch.ops.emmy.*`, which autograd, `torch.func` and `torch.compile` all take."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import emmy
from emmy.torch import references
from emmy.torch.autodiff import differentiate_as, is_unobserved, transform_as
from emmy.torch.options import block, decode, encode

# Attention's operators start with the arguments of `emmy::attention`, and the others go on with these.
_MORE = "Tensor? sinks, Tensor? q_ids, Tensor? k_ids, Tensor? page_table, float dropout, Tensor? seed"
_NO_MORE = None, None, None, None, 0.0, None
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? kv_lengths, bool causal, SymInt? window, float? scale, "
    f"float? softcap, str options, {_MORE}"
)
_NAMES = [argument.split()[1] for argument in _ARGUMENTS.split(", ")]
DIFFERENTIABLE = "q", "k", "v", "mask", "sinks"


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`emmy.ops.matmul`."""
    return _matmul(a, b, "")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`emmy.ops.linear`."""
    return linear_with(x, weight, bias, "")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    page_table: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    hide_nans: bool = False,
) -> Tensor:
    """`emmy.ops.attention`. The result lies in memory as [batch, length, heads, dim], ready for the next projection.

    Dropout with no `seed` draws one from PyTorch's generator. `hide_nans` extends the hiding of NaNs to added masks
    and to the gradients.
    """
    arguments = q, k, v, mask, kv_lengths, causal, window, scale, softcap, '{"hide_nans": true}' if hide_nans else ""
    if segment_ids is None and page_table is None and sinks is None and not dropout:
        return attention_with(*arguments).transpose(1, 2)
    ids = segment_ids if isinstance(segment_ids, tuple | list) else (segment_ids, segment_ids)
    if len(ids) != 2:
        raise emmy.EmmyError(f"`segment_ids` has {len(ids)} items. Pass one tensor, or the pair (q_ids, k_ids).")
    seed = _seed_on(q.device, seed) if dropout else None
    return _attention_and_lse(*arguments, sinks, *ids, page_table, dropout, seed)[0].transpose(1, 2)


def _seed_on(device: torch.device, seed: int | Tensor | None) -> Tensor:
    if seed is None:
        return torch.randint(1 << 62, (1,), device=device)
    return seed if isinstance(seed, Tensor) else torch.full((1,), (seed + 2**63) % 2**64 - 2**63, device=device)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`emmy.ops.rms_norm`."""
    return _rms_norm(x, weight, eps)


def linear_with(x: Tensor, weight: Tensor, bias: Tensor | None, options: str) -> Tensor:
    return (_run_linear if is_unobserved(x) else _linear)(x, weight, bias, options)


def attention_with(q: Tensor, *arguments: Any) -> Tensor:
    if needs_gradients(q, *arguments[:3]):
        return _attention_and_lse(q, *arguments, *_NO_MORE)[0]
    return (_run_attention if is_unobserved(q) else _attention)(q, *arguments)


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _run_matmul(a: Tensor, b: Tensor, options: str) -> Tensor:
    with block(options):
        return emmy.ops.matmul(a, b)


def _run_linear(x: Tensor, weight: Tensor, bias: Tensor | None, options: str) -> Tensor:
    with block(options):
        return emmy.ops.linear(x, weight, bias)


def _run_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    kv_lengths: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    options: str,
) -> Tensor:
    out = _attention_result(q, k, v)
    rules: Any = dict(causal=causal, window=window, scale=scale, softcap=softcap, mask=mask, kv_lengths=kv_lengths)
    with block(options):
        emmy.ops.attention(q, k, v, **rules, out=out.transpose(1, 2))
    return out


def attention_options(arguments: Sequence[Any]) -> tuple[list[Any], str, dict[str, Any]]:
    """An operator's arguments as q, k and v, Emmy's options, and those of `emmy.ops.attention`."""
    named = dict(zip(_NAMES, arguments, strict=True))
    operands, options, ids = [*map(named.pop, "qkv")], named.pop("options"), (named.pop("q_ids"), named.pop("k_ids"))
    return operands, options, named | dict(segment_ids=None if ids[0] is None and ids[1] is None else ids)


def _run_attention_and_lse(*arguments: Any) -> tuple[Tensor, Tensor]:
    (out, lse), (operands, options, rules) = _results_with_lse(*arguments), attention_options(arguments)
    with block(options):
        emmy.ops.attention(*operands, **rules, out=out.transpose(1, 2), lse=lse)
    return out, lse


def _run_attention_backward(
    gradient: Tensor, out: Tensor, lse: Tensor, wanted: Sequence[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    results = _gradient_results(gradient, out, lse, wanted, *arguments)
    (q, k, v), options, rules = attention_options(arguments)
    out = out.transpose(1, 2)
    gradient = gradient if gradient.stride(3) == 1 else gradient.contiguous()  # a sum's is one number, broadcast
    wrt, into = (tuple(itertools.compress(items, wanted)) for items in (DIFFERENTIABLE, results))
    with block(options):
        emmy.ops.attention_backward(gradient.transpose(1, 2), q, k, v, out, lse, **rules, wrt=wrt, into=into)
    return results


def _results_with_lse(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _attention_result(q, *arguments), q.new_empty(q.shape[:3], dtype=torch.float32)


def _gradient_results(gradient: Tensor, out: Tensor, lse: Tensor, wanted: Sequence[bool], *arguments: Any) -> Any:
    """One that is not wanted is empty."""
    sources = (arguments[_NAMES.index(name)] for name in DIFFERENTIABLE)
    return tuple(
        torch.empty_like(x) if is_wanted else out.new_empty(0) for x, is_wanted in zip(sources, wanted, strict=True)
    )


def _attention_gradients(
    gradient: Tensor, results: Sequence[Tensor], wanted: Sequence[bool], *inputs: Any
) -> list[Any]:
    if not results:  # `emmy::attention` was called by its name, and has kept no log-sum-exp
        inputs, wanted = (*inputs, *_NO_MORE), (*wanted, *[False] * len(_NO_MORE))
        results = _attention_and_lse(*inputs)
    found = _attention_backward(gradient, *results, [wanted[_NAMES.index(name)] for name in DIFFERENTIABLE], *inputs)
    return [dict(zip(DIFFERENTIABLE, found, strict=True)).get(name) for name in _NAMES]


def _run_rms_norm_backward(gradient: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    dx, d_weight = emmy.ops.rms_norm_backward(gradient, x, weight, eps)
    return dx, x.new_empty(0) if d_weight is None else d_weight


def _rms_norm_gradient_results(gradient: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(0) if weight is None else weight.new_empty(weight.shape)


def _run_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return emmy.ops.rms_norm(x, weight, eps)


def _matmul_result(a: Tensor, b: Tensor, options: str) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())))


def _attention_result(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    if not q.ndim == k.ndim == v.ndim == 4:
        raise emmy.EmmyError("`q`, `k` and `v` must each have four axes: [batch, heads, length, dim].")
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3]))


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.options = inputs
    ctx.save_for_backward(*tensors)


@functools.cache
def _summing_in_f32(options: str) -> str:
    """Gradients are often too small for f16 sums."""
    return encode(decode(options) | {"accumulate": "fp32"})


def _product_gradients(ctx: Any, a: Tensor, b: Tensor, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    is_plain = all(map(is_unobserved, (a, b, gradient)))
    options, matmul = _summing_in_f32(ctx.options), _run_matmul if is_plain else _matmul
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    gradient = gradient.unsqueeze(-1) if b.ndim == 1 else gradient
    gradient = gradient.unsqueeze(-2) if a.ndim == 1 else gradient
    if right.ndim == 2:  # one tall product, rather than a weight-sized one for each of the batch
        left, gradient = (one.reshape(math.prod(one.shape[:-1]), one.shape[-1]) for one in (left, gradient))
    for_a = for_b = None
    if ctx.needs_input_grad[0]:
        for_a = matmul(gradient, right.mT, options).sum_to_size(left.shape).reshape(a.shape)
    if ctx.needs_input_grad[1]:
        is_turned = right.stride(-2) == 1  # as a layer's weight is. Autograd would copy a gradient that lay otherwise.
        for_b = matmul(gradient.mT, left, options).mT if is_turned else matmul(left.mT, gradient, options)
        for_b = for_b.sum_to_size(right.shape).reshape(b.shape)
    return for_a, for_b


def _matmul_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    return *_product_gradients(ctx, a, b, gradient), None


def linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias = ctx.saved_tensors
    for_x, for_weight = _product_gradients(ctx, x, weight.t(), gradient)
    for_bias = gradient.sum_to_size(bias.shape) if ctx.needs_input_grad[2] else None
    return for_x, None if for_weight is None else for_weight.t(), for_bias, None


_matmul = torch.library.custom_op("emmy::matmul", _run_matmul, mutates_args=())
_matmul.register_fake(_matmul_result)
_matmul.register_autograd(_matmul_backward, setup_context=_save_operands)
transform_as(_matmul, references.matmul)

_linear = torch.library.custom_op("emmy::linear", _run_linear, mutates_args=())
_linear.register_fake(lambda x, weight, bias, options: x.new_empty((*x.shape[:-1], *weight.shape[:-1])))
_linear.register_autograd(linear_backward, setup_context=_save_operands)
transform_as(_linear, references.linear)

_attention = torch.library.custom_op("emmy::attention", _run_attention, mutates_args=())
_attention.register_fake(_attention_result)
differentiate_as(_attention, _attention_gradients, references.attention)
transform_as(_attention, references.attention)

_attention_and_lse = torch.library.custom_op(
    "emmy::attention_and_lse", _run_attention_and_lse, mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)"
)
_attention_and_lse.register_fake(_results_with_lse)
differentiate_as(_attention_and_lse, _attention_gradients, references.attention_and_lse)
transform_as(_attention_and_lse, references.attention_and_lse)

_attention_backward = torch.library.custom_op(
    "emmy::attention_backward",
    _run_attention_backward,
    mutates_args=(),
    schema=f"(Tensor gradient, Tensor out, Tensor lse, bool[] wanted, {_ARGUMENTS}) -> ({', '.join(['Tensor'] * 5)})",
)
_attention_backward.register_fake(_gradient_results)

_rms_norm_backward = torch.library.custom_op("emmy::rms_norm_backward", _run_rms_norm_backward, mutates_args=())
_rms_norm_backward.register_fake(_rms_norm_gradient_results)

_rms_norm = torch.library.custom_op("emmy::rms_norm", _run_rms_norm, mutates_args=())
_rms_norm.register_fake(lambda x, weight, eps: x.new_empty(x.shape))
differentiate_as(
    _rms_norm, lambda gradient, _, wanted, *inputs: _rms_norm_backward(gradient, *inputs), references.rms_norm
)
transform_as(_rms_norm, references.rms_norm)
