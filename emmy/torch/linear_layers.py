"""Linear layers on Emmy. Each call looks at the layer as it is then, and hands back what a kernel cannot compute."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from emmy.torch import heads, sharding
from emmy.torch.autodiff import is_transformed
from emmy.torch.operators import linear_with
from emmy.torch.tensors import FLOATS, autocast_dtype, fault


def forwards() -> dict[type, Callable[..., Tensor]]:
    """The classes of linear layers, and Emmy's forward for each."""
    if "transformers" not in sys.modules:
        return {nn.Linear: _linear}
    from transformers.pytorch_utils import Conv1D

    return {nn.Linear: _linear, Conv1D: _conv1d}


def refusal(layer: Any) -> str | None:
    """Why a linear layer runs on PyTorch, whatever its input."""
    return _class_fault(layer, tuple(forwards())) or _weights_fault(*map(sharding.local, (layer.weight, layer.bias)))


def _linear(layer: Any, input: Tensor) -> Tensor:
    return _project(layer, input, nn.Linear)


def _conv1d(layer: Any, x: Tensor) -> Tensor:
    """GPT-2's linear layer, whose weight is transposed."""
    from transformers.pytorch_utils import Conv1D

    return _project(layer, x, Conv1D)


def _project(layer: Any, x: Tensor, kind: type) -> Tensor:
    mark = layer._emmy
    if not (reason := _class_fault(layer, (kind,))):
        weight, bias = layer.weight, layer.bias
        is_sharded = kind is nn.Linear and not torch.compiler.is_compiling() and sharding.is_sharded(weight)
        reason = (_shards_fault if is_sharded else _call_fault)(x, weight, bias)
    if not torch.compiler.is_compiling():  # or every layer would add a store to each compiled call
        mark.note(reason)
    if reason:
        return type(layer).forward(layer, x)
    if not is_sharded:
        return _product(layer, x, weight if kind is nn.Linear else weight.t(), bias)
    out = sharding.linear(functools.partial(_product, layer), x, weight)
    return out if bias is None else out + bias.to(out.dtype)  # apart, or each of the partial sums would have it


def _product(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (dtype := autocast_dtype(x)) is not None:
        x, weight = x.to(dtype), weight.to(dtype)
    layer._emmy.request.warn_if_idle(weight.dtype)
    if not torch.compiler.is_compiling() and (logits := heads.logits_of(layer, x, weight, bias)) is not None:
        return logits
    return linear_with(x, weight, bias, layer._emmy.request.options)


def _class_fault(layer: Any, kinds: tuple[type, ...]) -> str | None:
    is_known = type(layer) in kinds or sharding.class_of(layer) in kinds
    return None if is_known else f"its class, {type(layer).__name__}, may compute something else"


def _weights_fault(weight: Tensor, bias: Tensor | None) -> str | None:
    if reason := fault(weight, FLOATS):
        return f"its weight {reason}"
    if bias is not None and (reason := fault(bias, FLOATS)):
        return f"its bias {reason}"
    return None


def _shards_fault(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    return sharding.placement_fault(x, weight) or _call_fault(*map(sharding.local, (x, weight, bias)))


def _call_fault(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if not torch.compiler.is_compiling() and is_transformed():
        return "it is under torch.func or forward-mode AD"
    if reason := fault(x, FLOATS):
        return f"its input {reason}"
    return _weights_fault(weight, bias)
