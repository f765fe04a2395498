"""`accelerate` and its undoing. They only mark modules: what runs on Emmy is decided in each call."""

import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

import emmy
from emmy.torch import linear_layers
from emmy.torch.marks import Mark, mark_of, replace_forward, unmark
from emmy.torch.options import Request, encode
from emmy.torch.quantized import QuantizedLinear
from emmy.torch.tensors import realign

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, **options: Any) -> Model:
    """Makes the model's linear layers and attention run on Emmy, in place, and returns the model.

    The options are those of `emmy.options`, and hold for this model's kernels. A second call replaces the first's.
    """
    require_module(model, "accelerate")
    request, forwards = Request(encode(options)), linear_layers.forwards()
    restore(model)
    realign(model)
    model._emmy = Mark(request)
    for module in model.modules():
        if type(module) in forwards:
            module._emmy = Mark(request)
            replace_forward(module, forwards[type(module)])
            request.warn_if_idle(module.weight.dtype)
        elif isinstance(module, QuantizedLinear):
            module._emmy = Mark(request)
    if "transformers" in sys.modules:
        from emmy.torch import hugging_face

        for module in model.modules():
            if hugging_face.is_attention(module):
                module._emmy = hugging_face.AttentionMark(request)
    for _, module, fusion in fusable(model):
        fusion.fuse(module, request)
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, on the model and on any part of it, and returns the model."""
    require_module(model, "restore")
    for _, module, fusion in fusable(model):
        if mark_of(module):
            fusion.unfuse(module)
    for module in model.modules():
        unmark(module)
    return model


def fusable(model: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """The modules whose whole forward pass can be compiled, each with its name and the module that does so."""
    if "transformers" in sys.modules:
        from transformers import PreTrainedModel

        from emmy.torch.capture import forward

        yield from ((name, one, forward) for name, one in model.named_modules() if isinstance(one, PreTrainedModel))


def require_module(model: Any, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise emmy.EmmyError(f"{function} takes a torch.nn.Module, not a {type(model).__name__}.")
