"""Emmy behind transformers' attention and mask interfaces, under the name "emmy"."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D
from transformers.utils.import_utils import is_tracing

import emmy
from emmy.ops.flash.operator import LARGEST_HEAD
from emmy.torch.linear_layers import autocast_dtype, project
from emmy.torch.operators import attention_with

NAME = "emmy"
_UNSUPPORTED = {"s_aux": "attention sinks", "cache": "a paged cache", "head_mask": "a head mask"}


class EmmyConv1D(Conv1D):
    """GPT-2's linear layer, whose weight is transposed."""

    emmy_options: str

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight.t(), self.bias, self.emmy_options)


def attention_refusal(model: PreTrainedModel) -> str | None:
    if not model._can_set_attn_implementation():
        return "it does not use transformers' attention interface"
    if not model._supports_sdpa:
        return "its attention needs more than PyTorch's fused kind offers, such as sinks"
    if model.dtype not in (torch.float16, torch.bfloat16):
        return f"it is {model.dtype}, not f16 or bf16"
    if sizes := [size for size in _head_sizes(model) if size % 8 or size > LARGEST_HEAD]:
        return f"its heads have size {sizes[0]}, which is not a multiple of 8 up to {LARGEST_HEAD}"
    return None


def _head_sizes(model: nn.Module) -> list[int]:
    names = ("head_dim", "head_size", "attention_head_size")
    return [size for module in model.modules() for name in names if isinstance(size := vars(module).get(name), int)]


def _mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    **rest: Any,
) -> Tensor | None:
    """None for a causal mask, an empty tensor as wide as the window for a sliding one, and else every element.

    A tensor is the one thing that all models and torch.compile hand on to the attention call unchanged.
    """
    is_chunked = getattr(rest.get("config"), "attention_chunk_size", None) is not None
    is_aligned = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    if allow_is_causal_skip and is_aligned and not is_chunked and not _pads(attention_mask, kv_offset + kv_length):
        if local_size is None:
            return None
        return torch.empty((0, 0, 0, local_size), dtype=torch.bool, device=rest.get("device"))
    sizes = dict(q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset, local_size=local_size)
    return sdpa_mask(**sizes, attention_mask=attention_mask, allow_is_causal_skip=False, **rest)


def _pads(mask: Tensor | None, length: int) -> bool:
    return mask is not None and (is_tracing(mask) or mask.shape[-1] < length or not mask.all())


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    if dropout:
        raise emmy.EmmyError("Emmy's attention has no dropout. Call model.eval(), or emmy.torch.restore(model).")
    for name, feature in _UNSUPPORTED.items():
        if rest.get(name) is not None:
            raise emmy.EmmyError(f"Emmy's attention cannot take {feature}. Call model.set_attn_implementation('sdpa').")
    mask, causal, window = attention_mask, False, None
    if mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    elif mask.shape[:3] == (0, 0, 0):
        causal, window, mask = True, mask.shape[3], None
    if position_bias is not None:
        mask = _with_bias(mask, position_bias)
    if (dtype := autocast_dtype(query)) is not None:
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    options = getattr(module, "emmy_options", "")
    return attention_with(query, key, value, mask, None, causal, window, scaling, softcap, options), None


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype is torch.bool else mask + bias


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
