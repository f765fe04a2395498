"""PyTorch's `scaled_dot_product_attention` as one operator, before PyTorch picks a kernel for it, or takes it apart."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as stock

from emmy.ops.flash.operator import LARGEST_HEAD
from emmy.torch.tensors import FLOATS, HALVES, autocast_dtype

_BY_TOKENS = (0, 2, 1, 3)


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False, *, order: Sequence[int] = _BY_TOKENS,
) -> Tensor:  # fmt: skip
    """`order` is that of the result's axes in memory."""
    q, k, v, mask = query, key, value, attn_mask
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v, mask = (x.to(dtype) if x is not None and x.dtype in FLOATS else x for x in (q, k, v, mask))
    is_transformed = torch._C._are_functorch_transforms_active()
    if (
        dropout_p
        or is_transformed
        or not _are_supported(q, k, v, enable_gqa)
        or (mask is not None and (is_causal or _is_learnt(mask)))
    ):
        return stock(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    scale = int(q.shape[-1]) ** -0.5 if scale is None else scale
    if q.ndim == 4:
        return _attention(q, k, v, mask, bool(is_causal), scale, list(order))
    shape = *q.shape[:-1], v.shape[-1]
    q, k, v = (x[(None,) * (4 - x.ndim)] for x in (q, k, v))
    return _attention(q, k, v, mask, bool(is_causal), scale, [0, 1, 2, 3]).view(shape)


def _are_supported(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    if not (2 <= q.ndim == k.ndim == v.ndim <= 4 and q.dtype == k.dtype == v.dtype and q.dtype in HALVES):
        return False
    if any(x.is_nested or not 0 < int(x.shape[-1]) <= LARGEST_HEAD for x in (q, k, v)) or k.shape[:-1] != v.shape[:-1]:
        return False
    heads, own = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k))
    return q.shape[:-3] == k.shape[:-3] and bool(heads == own or (own != 0 and (own == 1 or enable_gqa)))


def _is_learnt(mask: Tensor) -> bool:
    return mask.requires_grad and torch.is_grad_enabled()


def _by_pytorch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    return stock(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


def _result(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: float, order: Sequence[int]) -> Tensor:
    return torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype, device=q.device)


@torch.library.custom_op("emmy::scaled_dot_product_attention", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, order: Sequence[int]
) -> Tensor:
    """It runs only where it could not be lowered."""
    return _result(q, k, v, mask, causal, scale, order).copy_(_by_pytorch(q, k, v, mask, causal, scale))


@torch.library.custom_op("emmy::scaled_dot_product_attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's fused kernels repeat the forward pass, and differentiate that."""
    keys = torch._C.DispatchKey
    with torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False), torch.enable_grad():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        with torch._C._DisableAutocast():
            found = torch.autograd.grad(_by_pytorch(q, k, v, mask, causal, scale), (q, k, v), gradient)
    return found[0], found[1], found[2]


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.rules = inputs[4:6]


_attention.register_fake(_result)
_attention.register_autograd(
    lambda ctx, gradient: (*_gradients(gradient, *ctx.saved_tensors, *ctx.rules), *[None] * 4), setup_context=_save
)
_gradients.register_fake(lambda gradient, q, k, v, *_: tuple(map(torch.empty_like, (q, k, v))))
