"""Emmy's attention in transformers' models, in the place of the function that they know as "sdpa".

No configuration changes. So a model takes the branches and builds the masks that it would have, and only that one
function has to be matched. A module with no mark, and any call that Emmy does not wholly understand, goes to it.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from emmy.ops.flash.checks import LARGEST_HEAD
from emmy.torch.autodiff import is_traced, is_transformed
from emmy.torch.capture import masks
from emmy.torch.marks import Mark, is_recorded, mark_of
from emmy.torch.operators import attention_with
from emmy.torch.tensors import FLOATS, HALVES, autocast_dtype, fault

# Models pass these on to every attention function. They are for other parts of the model, or are in the mask already.
_BYSTANDERS = frozenset({
    "cache_position", "deterministic", "labels", "logits_to_keep", "num_items_in_batch", "output_hidden_states",
    "output_router_logits", "position_ids", "return_dict", "sliding_window", "use_cache",
    # Those of continuous batching. The model has already read its pages with them, unless it passes `cache` on too.
    "cu_seq_lens_k", "cu_seq_lens_q", "logits_indices", "logits_processor_args", "max_length_k", "max_length_q",
    "read_index", "write_index",
})  # fmt: skip
# From this many scores in a head, the keys that a window skips outweigh the wait for a look at the mask.
_WORTH_A_LOOK = 1 << 20
# The attention of continuous batching. For a name with "flash" in it, the engine builds no mask. transformers 5.17
# also asks for the prefix.
PAGED = "paged|emmy_flash" if "paged|sdpa" in ALL_ATTENTION_FUNCTIONS else "emmy_flash"
_NAMES = "sdpa", PAGED


class AttentionMark(Mark):
    """Unpickling one imports this module, which registers the function."""

    dtype: torch.dtype | None = None  # of its last eager call, which autocast or FSDP's mixed precision may narrow


def models_in(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """A model and its head share one configuration, and the outermost speaks for it."""
    seen = set()
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and id(module.config) not in seen:
            seen.add(id(module.config))
            yield name, module


def is_attention(module: nn.Module) -> bool:
    """Whether the module calls a function of transformers' attention interface."""
    return _names_the_interface(module.__class__)


@functools.cache
def _names_the_interface(kind: type) -> bool:
    members = [member for base in kind.__mro__ for member in vars(base).values() if inspect.isfunction(member)]
    codes = [getattr(inspect.unwrap(member), "__code__", member.__code__) for member in members]
    return not issubclass(kind, PreTrainedModel) and any("ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)


def refusal(model: Any) -> str | None:
    """Why some of a model's attention runs on PyTorch."""
    modules = [module for module in model.modules() if is_attention(module)]
    if not modules:
        return "it does not use transformers' attention interface"
    for module in modules:
        if (name := getattr(getattr(module, "config", model.config), "_attn_implementation", None)) not in _NAMES:
            fix = ". Call model.set_attn_implementation('sdpa')" if model._supports_sdpa else ", which it lacks"
            return f"it uses {name!r} attention, and Emmy stands in only for 'sdpa'{fix}"
        if not isinstance(mark_of(module), AttentionMark):
            return "it was added or restored after accelerate. Call accelerate again"
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is not _attention:
        return "another library has replaced transformers' 'sdpa' attention"
    if model.dtype not in HALVES and any(mark_of(module).dtype not in HALVES for module in modules):
        return f"it is {model.dtype}, not f16 or bf16"
    names = ("head_dim", "head_size", "attention_head_size")
    sizes = [size for module in modules for name in names if isinstance(size := vars(module).get(name), int)]
    calls = [f"in the last call {reason}" for module in modules if (reason := mark_of(module).handed_back)]
    return next(filter(None, [*map(_size_fault, sizes), *calls]), None)


def _attention(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    if is_recorded():
        masks.require_agreement(module, *args, **kwargs)
        return sdpa_attention_forward(module, *args, **kwargs)
    mark = mark_of(module)
    if isinstance(mark, AttentionMark) and (result := _on_emmy(mark, module, *args, **kwargs)) is not None:
        return result, None
    return sdpa_attention_forward(module, *args, **kwargs)


def _on_emmy(
    mark: AttentionMark,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    *more: Any,
    **rest: Any,
) -> Tensor | None:
    """None where transformers' function must give the result."""
    mask, window = attention_mask, None
    if (dtype := autocast_dtype(query)) is not None:
        query, key, value = (one.to(dtype) if one.dtype in FLOATS else one for one in (query, key, value))
    if not torch.compiler.is_compiling():
        mark.dtype = query.dtype
    causal = bool(mask is None and masks.is_causal_without_a_mask(module, is_causal) and query.shape[-2] > 1)
    reason = arguments_fault(dropout, scaling, more, rest) or tensors_fault(query, key, value, mask, position_bias)
    if not reason and causal and key.shape[2] < query.shape[2]:
        reason = "it had causal attention with fewer keys than queries"
    is_derived = not torch.compiler.is_compiling() and is_transformed()  # the operator then runs PyTorch's operations
    mark.note(reason or ("it was under torch.func or forward-mode AD" if is_derived else None))
    if reason:
        return None
    if causal:  # transformers lines the first query up with the first key, and Emmy the last with the last
        key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]
    if position_bias is not None:
        mask = _with_bias(mask, position_bias[..., : key.shape[2]] if causal else position_bias)
    elif mask is not None and _is_band(mask, query.shape[2], key.shape[2], rest.get("sliding_window")):
        mask, causal, window = None, True, rest.get("sliding_window")
    return attention_with(query, key, value, mask, None, causal, window, scaling, None, mark.request.options)


def arguments_fault(dropout: float, scaling: Any, more: tuple[Any, ...], rest: dict[str, Any]) -> str | None:
    if dropout:
        return "it had dropout"
    if more or not (scaling is None or isinstance(scaling, int | float)):
        return "it had an argument that Emmy's attention does not know"
    for name, value in rest.items():
        if not (value is None or name in _BYSTANDERS or (name == "output_attentions" and not value)):
            return f"it had `{name}`, which Emmy's attention does not know"
    return None


def tensors_fault(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None) -> str | None:
    for tensor in (query, key, value):
        if reason := fault(tensor, HALVES):
            return f"a query, key or value {reason}"
    for tensor in (mask, bias):
        if tensor is not None and (reason := fault(tensor, (torch.bool, *FLOATS))):
            return f"its mask {reason}"
    if not query.ndim == key.ndim == value.ndim == 4 or not (query.numel() and key.numel()):
        return "its queries or keys were empty, or did not have four axes"
    if key.shape[:3] != value.shape[:3] or query.shape[0] != key.shape[0] or query.shape[1] % key.shape[1]:
        return "its queries, keys and values were broadcast"
    return _size_fault(query.shape[3]) or _size_fault(value.shape[3])


def _size_fault(size: int) -> str | None:
    if size % 8 or size > LARGEST_HEAD:
        return f"its heads have size {size}, which is not a multiple of 8 up to {LARGEST_HEAD}"
    return None


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, torch.finfo(bias.dtype).min) if mask.dtype is torch.bool else mask + bias


def _is_band(mask: Tensor, queries: int, keys: int, window: Any) -> bool:
    """Whether the mask says no more than `causal` and `window` do. Its elements decide, since a model may edit them."""
    if is_traced() or mask.is_meta or mask.dtype is not torch.bool or queries * keys < _WORTH_A_LOOK:
        return False
    if mask.shape[-2:] != (queries, keys) or not (window is None or (type(window) is int and window > 0)):
        return False
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    band = mask.new_ones(queries, keys).tril_(keys - queries)
    return torch.equal(mask, (band if window is None else band.triu_(keys - queries - window + 1)).expand_as(mask))


if ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward:
    AttentionInterface.register("sdpa", _attention)
