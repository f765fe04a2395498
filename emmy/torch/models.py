"""`load`, `accelerate` and its undoing. The last two mark modules: what runs on Emmy is decided in each call."""

import os
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

import emmy
from emmy.errors import entry_point
from emmy.torch import heads, linear_layers, sharding
from emmy.torch.marks import Mark, mark_of, replace_forward, unmark
from emmy.torch.options import Request, encode
from emmy.torch.quantized import QuantizedLinear
from emmy.torch.tensors import realign

Model = TypeVar("Model", bound=nn.Module)


@entry_point
def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
    group: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Any:
    """A causal language model's checkpoint, quantised or not, as an accelerated transformers model.

    It is a folder, a GGUF file or a name on Hugging Face. Quantised layers stay so. `dtype` is for the other weights
    and the activations, and is the checkpoint's by default. `quantize` and `group` quantise each layer as it is read.
    The options are those of `accelerate`, and their device gets the weights.
    """
    from emmy.torch.checkpoints.loading import read_model

    with emmy.options(**options):
        return accelerate(read_model(name_or_folder, dtype, quantize, group, progress), **options)


def accelerate(model: Model, **options: Any) -> Model:
    """Makes the model's linear layers and attention run on Emmy, in place, and returns the model.

    The options are those of `emmy.options`, and hold for this model's kernels. A second call replaces the first's.
    """
    require_module(model, "accelerate")
    request, forwards = Request(encode(options)), linear_layers.forwards()
    restore(model)
    realign(model)
    for part in [part for part in model.modules() if "hf_quantizer" in vars(part)]:
        from emmy.torch.checkpoints.adoption import adopt

        with emmy.options(**options):
            adopt(part)
    model._emmy = Mark(request)
    for module in model.modules():
        if (kind := sharding.class_of(module)) in forwards:
            module._emmy = Mark(request)
            replace_forward(module, forwards[kind])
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
        heads.watch_for_labels(module)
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
