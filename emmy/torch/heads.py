"""In an accelerated model's training call with labels, has the head put its logits off, so that the loss can fuse."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from emmy.torch.autodiff import is_traced
from emmy.torch.logits import Head, deferred
from emmy.torch.marks import Forward
from emmy.torch.operators import needs_gradients
from emmy.torch.sharding import has_shards


class _Call(NamedTuple):
    head: nn.Module  # which may be an adapter's wrapper around the layer
    heads: list[Head]


_call: ContextVar[_Call | None] = ContextVar("emmy.call_with_labels", default=None)


def watch_for_labels(model: Any) -> None:
    if isinstance(forward := vars(model).get("forward"), Forward):
        forward.function = functools.partial(_forward, forward.function)


def _forward(inner: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("labels") is None or not torch.is_grad_enabled() or is_traced():
        return inner(model, *args, **kwargs)
    if has_shards(model):  # FSDP may free the head's weight as soon as the layer returns
        model._emmy.loss = "the model is sharded"
        return inner(model, *args, **kwargs)
    if (layer := model.get_output_embeddings()) is None:
        return inner(model, *args, **kwargs)
    if _has_hooks(layer):  # the fused loss would pass them by
        model._emmy.loss = "its head has a hook"
        return inner(model, *args, **kwargs)
    token = _call.set(call := _Call(layer, []))
    try:
        return inner(model, *args, **kwargs)
    finally:
        _call.reset(token)
        for head in call.heads:
            head.is_open = False
        faults = [head.fault for head in call.heads] or ["its head was no plain linear layer with a gradient"]
        model._emmy.loss = next(filter(None, faults), "")


def logits_of(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """None unless the layer is the head of such a call."""
    if (call := _call.get()) is None or not _is_head(layer, call.head) or not needs_gradients(x, weight, bias):
        return None
    if is_traced() or x.is_meta or not (x.numel() and weight.numel()):
        return None
    if x.dtype is not weight.dtype or x.shape[-1:] != weight.shape[1:]:  # the product says what is wrong
        return None
    call.heads.append(head := Head(x, weight, bias, layer._emmy.request.options))
    head.is_open = True
    return deferred(head, x.shape)


def _has_hooks(head: nn.Module) -> bool:
    kinds = "_forward_hooks", "_backward_hooks", "_backward_pre_hooks"
    own = (getattr(module, kind) for module in head.modules() for kind in kinds)
    return any(own) or any(getattr(nn.modules.module, f"_global{kind}") for kind in kinds)


def _is_head(layer: Any, head: Any) -> bool:
    return layer is head or (layer in head.modules() and layer.weight is getattr(head, "weight", None))
