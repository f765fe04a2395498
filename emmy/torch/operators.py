"""`emmy.ops` as custom operators, `torch.ops.emmy.*`, which autograd, `torch.func` and `torch.compile` all take."""

import math
from typing import Any

import torch
from torch import Tensor

import emmy
from emmy.torch import references
from emmy.torch.autodiff import differentiate_as, is_transformed, transform_as
from emmy.torch.options import block, decode, encode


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
) -> Tensor:
    """`emmy.ops.attention`. The result lies in memory as [batch, length, heads, dim], ready for the next projection."""
    return attention_with(q, k, v, mask, kv_lengths, causal, window, scale, softcap, "").transpose(1, 2)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`emmy.ops.rms_norm`."""
    return _rms_norm(x, weight, eps)


def linear_with(x: Tensor, weight: Tensor, bias: Tensor | None, options: str) -> Tensor:
    return (_run_linear if is_unobserved(x) else _linear)(x, weight, bias, options)


def attention_with(q: Tensor, *arguments: Any) -> Tensor:
    return (_run_attention if is_unobserved(q) else _attention)(q, *arguments)


def is_unobserved(tensor: Tensor) -> bool:
    """Whether nothing records the call, so that it may skip the dispatcher, which costs more than the launch."""
    return not (is_traced() or torch.is_grad_enabled() or tensor.is_meta) and type(tensor) is Tensor


def is_traced() -> bool:
    """By torch.compile, torch.jit, a dispatch mode or a transform. They see operators, and would miss a bare launch."""
    if torch.compiler.is_compiling():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing() or is_transformed()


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


def _product_gradients(ctx: Any, a: Tensor, b: Tensor, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    options = encode(decode(ctx.options) | {"accumulate": "fp32"})  # gradients are often too small for f16 sums
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    gradient = gradient.unsqueeze(-1) if b.ndim == 1 else gradient
    gradient = gradient.unsqueeze(-2) if a.ndim == 1 else gradient
    if right.ndim == 2:  # one tall product, rather than a weight-sized one for each of the batch
        left, gradient = (one.reshape(math.prod(one.shape[:-1]), one.shape[-1]) for one in (left, gradient))
    for_a = for_b = None
    if ctx.needs_input_grad[0]:
        for_a = _matmul(gradient, right.mT, options).sum_to_size(left.shape).reshape(a.shape)
    if ctx.needs_input_grad[1]:
        for_b = _matmul(left.mT, gradient, options).sum_to_size(right.shape).reshape(b.shape)
    return for_a, for_b


def _matmul_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    return *_product_gradients(ctx, a, b, gradient), None


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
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
_linear.register_autograd(_linear_backward, setup_context=_save_operands)
transform_as(_linear, references.linear)

_attention = torch.library.custom_op("emmy::attention", _run_attention, mutates_args=())
_attention.register_fake(_attention_result)
differentiate_as(_attention, references.attention)
transform_as(_attention, references.attention)

_rms_norm = torch.library.custom_op("emmy::rms_norm", _run_rms_norm, mutates_args=())
_rms_norm.register_fake(lambda x, weight, eps: x.new_empty(x.shape))
differentiate_as(_rms_norm, references.rms_norm)
transform_as(_rms_norm, references.rms_norm)
