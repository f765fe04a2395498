"""Linear layers on Emmy. A module changes its class and nothing else, so its parameters and hooks stay as they are."""

import torch
from torch import Tensor, nn

from emmy.torch.operators import linear_with

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class EmmyLinear(nn.Linear):
    emmy_options: str

    def forward(self, input: Tensor) -> Tensor:
        return project(input, self.weight, self.bias, self.emmy_options)


def project(x: Tensor, weight: Tensor, bias: Tensor | None, options: str) -> Tensor:
    if (dtype := autocast_dtype(x)) is not None:
        x, weight = x.to(dtype), weight.to(dtype)
    return linear_with(x, weight, bias, options)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def refusal(module: nn.Module) -> str | None:
    """Why a linear layer of a known class must stay as it is."""
    if "forward" in vars(module):
        return "another library has replaced its forward, as device_map does"
    if type(module.weight) not in (nn.Parameter, Tensor) or module.weight.layout != torch.strided:
        return f"its weight is a {type(module.weight).__name__} with no plain strided memory"
    if module.weight.dtype not in FLOATS:
        return f"its weight is {module.weight.dtype}, not f16, bf16 or f32"
    return None
