"""PyTorch's `scaled_dot_product_attention` as one operator, before PyTorch picks a kernel for it, or takes it apart."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as stock

from emmy.ops.flash.checks import HEAD_UNIT, LARGEST_HEAD
from emmy.torch import operators
from emmy.torch.tensors import FLOATS, autocast_dtype

_BY_TOKENS = (0, 2, 1, 3)


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False, *, order: Sequence[int] = _BY_TOKENS,
    takes_f32: bool = False,
) -> Tensor:  # fmt: skip
    """`order` is that of the result's axes in memory. In f32 PyTorch's kernel has tensor cores, and Emmy's has none."""
    q, k, v, mask = query, key, value, attn_mask
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v, mask = (x.to(dtype) if x is not None and x.dtype in FLOATS else x for x in (q, k, v, mask))
    is_left = torch._C._are_functorch_transforms_active() or (q.dtype is torch.float32 and not takes_f32)
    # Dropout stays PyTorch's, so that a compiled model draws the numbers that the eager one would.
    if dropout_p or is_left or not _are_supported(q, k, v, enable_gqa) or (mask is not None and is_causal):
        return stock(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    scale = int(q.shape[-1]) ** -0.5 if scale is None else scale
    run = _with_gradients if operators.needs_gradients(q, k, v, mask) else _attention
    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = _with_four_axes(q, k, v)
    out = run(q, k, v, mask, bool(is_causal), scale, list(order) if rank == 4 else [0, 1, 2, 3])
    return out if rank == 4 else out.view(out.shape[4 - rank :])


def _with_four_axes(*operands: Tensor) -> list[Tensor]:
    """And with one batch."""
    lifted = [x if x.ndim == 4 else x[(None,) * (4 - x.ndim)] for x in operands]
    batch = next((x.shape[0] for x in lifted if x.shape[0] != 1), 1)
    return [x if x.shape[0] == batch else x.expand(batch, -1, -1, -1) for x in lifted]


def _with_gradients(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, order: Sequence[int]
) -> Tensor:
    """By Emmy's own operator, which keeps the log-sum-exp for its backward pass."""
    if causal and q.shape[2] != k.shape[2]:  # PyTorch lines the first query up with the first key
        queries, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        mask, causal = keys <= queries[:, None], False
    width = v.shape[3]
    q, k, v = (pad(x, (0, spare)) if (spare := -int(x.shape[3]) % HEAD_UNIT) else x for x in (q, k, v))
    out = operators.attention(q, k, v, causal=causal, scale=scale, mask=mask)[..., :width]
    return out.permute(*order).contiguous().permute(*map(order.index, range(4)))


def _are_supported(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    if not (2 <= q.ndim <= 4 and 2 <= k.ndim == v.ndim <= 4 and q.dtype == k.dtype == v.dtype and q.dtype in FLOATS):
        return False
    if any(x.is_nested or not 0 < int(x.shape[-1]) <= LARGEST_HEAD for x in (q, k, v)) or k.shape[:-1] != v.shape[:-1]:
        return False
    heads, own = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k))
    batch, own_batch = (x.shape[0] if x.ndim == 4 else 1 for x in (q, k))
    return bool(batch == own_batch or batch == 1 or own_batch == 1) and bool(
        heads == own or (own != 0 and (own == 1 or enable_gqa))
    )


def _result(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: float, order: Sequence[int]) -> Tensor:
    return torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype, device=q.device)


@torch.library.custom_op("emmy::scaled_dot_product_attention", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, order: Sequence[int]
) -> Tensor:
    """It runs only where it could not be lowered."""
    out = stock(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    return _result(q, k, v, mask, causal, scale, order).copy_(out)


_attention.register_fake(_result)
