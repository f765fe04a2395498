"""What each operator computes, in PyTorch's own operations. They serve the derivatives that Emmy has no kernel for."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import emmy


def matmul(a: Tensor, b: Tensor, options: str) -> Tensor:
    return torch.matmul(a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, options: str) -> Tensor:
    return functional.linear(x, weight, None if bias is None else bias.to(x.dtype))


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float, softcap: float | None,
    ignore_index: int, options: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """It holds every logit."""
    logits = linear(x, weight, bias, options).float() * scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    losses = functional.cross_entropy(logits, targets, ignore_index=ignore_index, reduction="none")
    return losses, logits.detach().logsumexp(1)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    wide = x.float()
    normalised = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normalised if weight is None else normalised * weight).to(x.dtype)


def attention(*arguments: Any) -> Tensor:
    arguments += (None, None, None, None, 0.0, None)
    return attention_and_lse(*arguments)[0]


def attention_and_lse(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kv_lengths: Tensor | None, causal: bool, window: int | None,
    scale: float | None, softcap: float | None, options: str, sinks: Tensor | None, q_ids: Tensor | None,
    k_ids: Tensor | None, page_table: Tensor | None, dropout: float, seed: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """It holds every score. PyTorch's fused kernels would not, but have no cap and no forward or second derivative."""
    if dropout:
        raise emmy.EmmyError(
            "attention with `dropout` has no forward or second derivative, and does not run under torch.func. "
            "Use `.backward()` without `create_graph`, or pass dropout=0."
        )
    if page_table is not None:
        is_page = ((page_table >= 0) & (page_table < len(k)))[:, :, None, None, None]
        pages = page_table.long().clamp(0, len(k) - 1)
        k, v = (one[pages].where(is_page, 0).transpose(1, 2).flatten(2, 3) for one in (k, v))
    k, v = (one.repeat_interleave(q.shape[1] // one.shape[1], 1) for one in (k, v))
    if kv_lengths is not None:  # the slots beyond them may hold anything
        in_use = torch.arange(k.shape[2], device=k.device)[:, None] < kv_lengths[:, None, None, None]
        k, v = k.where(in_use, 0), v.where(in_use, 0)
    scores = q.float() @ k.float().mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + _bias(q, k, mask, kv_lengths, causal, window)
    if q_ids is not None and k_ids is not None:
        scores = scores.masked_fill(q_ids[:, None, :, None] != k_ids[:, None, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], 3)
    is_blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)[..., : k.shape[2]]
    return (weights @ v.float()).to(q.dtype).transpose(1, 2).contiguous(), scores.detach().logsumexp(-1)


def _bias(
    q: Tensor, k: Tensor, mask: Tensor | None, kv_lengths: Tensor | None, causal: bool, window: int | None
) -> Tensor:
    """All the rules as one additive mask."""
    queries, keys = q.shape[2], k.shape[2]
    ends = keys if kv_lengths is None else kv_lengths.long().clamp(0, keys)[:, None, None, None]
    columns = torch.arange(keys, device=q.device)
    ages = torch.arange(-queries, 0, device=q.device)[:, None] + ends - columns
    seen = ages >= 0 if causal or window is not None else (columns < ends) & torch.ones_like(ages, dtype=torch.bool)
    if window is not None:
        seen = seen & (ages < window)
    if mask is not None and mask.dtype is not torch.bool:
        return torch.where(seen, mask.float(), -torch.inf)
    return torch.where(seen if mask is None else seen & mask, 0.0, -torch.inf)
