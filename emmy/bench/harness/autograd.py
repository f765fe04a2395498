"""PyTorch's backward pass by itself, as a contender."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from emmy import testing
from emmy.bench.harness.measure import Contender


def backward_of(function: Callable[..., Any], inputs: Sequence[Any], grad: Any, fixed: Sequence[int] = ()) -> Contender:
    """It runs on its forward pass's stream, so each stream has one of its own. `fixed` inputs get no gradient."""
    from torch._functorch import config

    torch = testing.torch_on_gpu()

    @functools.cache
    def forward(stream: object) -> tuple[Any, list[Any]]:
        leaves = [x.detach().requires_grad_(number not in fixed) for number, x in enumerate(inputs)]
        with torch.enable_grad():
            return function(*leaves), [x for x in leaves if x.requires_grad]

    @config.patch(donated_buffer=False)  # or a compiled backward pass could run only once
    def backward(_: object) -> Any:
        return torch.autograd.grad(*forward(torch.cuda.current_stream()), grad, retain_graph=True)

    return backward
