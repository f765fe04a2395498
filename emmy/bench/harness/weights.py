"""Builds a model first with dummy weights, which is enough to compile it, and then with random ones."""

import copy
import functools
from typing import Any

import torch
from torch import nn

DEVICE = "cuda"


def with_dummy_weights(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """Its matrices of one shape share their memory, so that several processes can compile it on one card."""
    with torch.device("meta"):
        model = kind(config).eval()
    shared: dict[Any, torch.Tensor] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            key = weight.shape if weight.ndim > 1 else (id(module), name)
            if key not in shared:
                shared[key] = torch.zeros(weight.shape, dtype=dtype, device=DEVICE)
            setattr(module, name, nn.Parameter(shared[key], requires_grad=False))
        for name, buffer in module.named_buffers(recurse=False):  # as a checkpoint loads: RoPE's frequencies stay f32
            is_stored = buffer.is_floating_point() and name not in module._non_persistent_buffers_set
            setattr(module, name, torch.ones_like(buffer, dtype=dtype if is_stored else None, device=DEVICE))
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()
    model.tie_weights()
    return model


def drop_matrices(model: Any) -> None:
    """While the process waits for its turn."""
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data = weight.new_zeros(()).expand(weight.shape)


def fill_at_random(model: Any) -> None:
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data = weight.new_empty(weight.shape).normal_(std=0.02)
        elif "q_norm" in name and getattr(model.get_submodule(name.rsplit(".", 2)[0]), "scaling", None) == 1:
            weight.fill_(len(weight) ** -0.5)  # with larger scores attention is chaotic, and no two precisions agree


def widen_for_one_pass(model: Any) -> None:
    """To f32. Each layer is widened as its turn comes, and then dropped, since all at once might not fit."""
    layers = [layer for stack in model.modules() if isinstance(stack, nn.ModuleList) for layer in stack]
    later = {weight for layer in layers for weight in layer.parameters()}
    for weight in set(model.parameters()) - later:
        weight.data = weight.float()

    def convert(to: Any, layer: nn.Module, *_: Any) -> None:
        layer.to(to)

    for layer in layers:
        layer.register_forward_pre_hook(functools.partial(convert, torch.float32))
        layer.register_forward_hook(functools.partial(convert, "meta"))


def shallow_copy(model: Any) -> Any:
    """Other modules around the same parameters."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def prompt(model: Any, tokens: int, batch: int = 1) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, model.config.vocab_size, (batch, tokens), generator=generator).to(DEVICE)
