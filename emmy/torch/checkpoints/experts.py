"""A mixture's experts on quantised weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from emmy.errors import EmmyError
from emmy.ops import QuantizedWeight
from emmy.torch.quantized import QuantizedLinear

# For each expert, the weights whose outputs lie side by side. A gate has scales of its own, so it cannot be joined.
Stack = Sequence[Sequence[QuantizedWeight]]


def matrices_of(module: nn.Module) -> tuple[str, ...]:
    """The two parameters that stack its experts' weights, if it uses transformers' experts interface."""
    if not hasattr(module, "is_transposed") or getattr(module, "has_post_expert_norm", False):
        return ()
    names = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"
    return names if all(name in module._parameters for name in names) else ()


def shape_of(module: Any, name: str) -> tuple[int, int, int]:
    """Experts, outputs and inputs."""
    experts, rows, columns = getattr(module, name).shape
    return (experts, columns, rows) if module.is_transposed else (experts, rows, columns)


class QuantizedExperts(nn.Module):
    """Runs each expert that has tokens as linear layers. The module that it replaces still gives the activation."""

    def __init__(self, original: Any, stacks: dict[str, Stack], dtype: torch.dtype) -> None:
        super().__init__()
        if set(stacks) != set(names := matrices_of(original)):
            raise EmmyError(f"only its {', '.join(stacks)} is quantised, and Emmy needs both {' and '.join(names)}.")
        self.up, self.down = (_layers(original, name, stacks[name], dtype) for name in names)
        self.original = original

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        activation = self.original._apply_gate if self.original.has_gate else self.original.act_fn
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            tokens, slots = torch.where(top_k_index == expert)
            output = self.down[expert](activation(self.up[expert](hidden_states[tokens])))
            total.index_add_(0, tokens, output.float() * top_k_weights[tokens, slots, None])
        return total.to(hidden_states.dtype)


class _SideBySide(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self], -1)


def _layers(original: Any, name: str, stack: Stack, dtype: torch.dtype) -> nn.ModuleList:
    """Takes the parameter and its bias out of the module."""
    count, n, k = shape_of(original, name)
    if len(stack) != count:
        raise EmmyError(f"its {name} is for {len(stack)} experts, and the configuration calls for {count}.")
    biases = original._parameters.pop(f"{name}_bias", None)
    del original._parameters[name]
    layers = nn.ModuleList()
    for expert, weights in enumerate(stack):
        rows, columns = zip(*(weight.shape for weight in weights), strict=True)
        if sum(rows) != n or set(columns) != {k}:
            raise EmmyError(f"its {name} is {[sum(rows), columns[0]]}, and the configuration calls for {[n, k]}.")
        parts = [None] * len(rows) if biases is None else biases[expert].detach().split(rows)
        layers.append(_SideBySide(QuantizedLinear(*pair, dtype=dtype) for pair in zip(weights, parts, strict=True)))
    return layers
