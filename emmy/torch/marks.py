"""What `accelerate` leaves on a module. It lies on the module alone, so it follows a copy, a move or a wrapping."""

import inspect
import types
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import emmy
from emmy.torch.options import Request
from emmy.torch.sharding import inner_forward

# While a whole forward pass is recorded, every module runs its own Python.
recording: ContextVar[bool] = ContextVar("emmy.recording", default=False)


@dataclass
class Mark:
    request: Request
    handed_back: str | None = None  # why the last call ran on PyTorch
    loss: str | None = None  # after a training call with labels: "" if the head and the loss fused, or else why not

    def note(self, reason: str | None) -> None:
        # A compiled pass with gradients may be checkpointed, which allows no side effect.
        if not (torch.compiler.is_compiling() and torch.is_grad_enabled()):
            self.handed_back = reason


def is_recorded() -> bool:
    return not torch.compiler.is_compiling() and recording.get()


def mark_of(module: nn.Module) -> Any:
    return getattr(module, "_emmy", None)


class Forward:
    """Stands in for a module's forward. The class stays, since quantisers and other tools go by the exact class.

    It holds the module weakly: a cycle would keep a deleted model's weights on the card until the next collection.
    """

    __slots__ = ("__weakref__", "function", "module")  # or a wrapper would copy them, and could not be pickled
    __name__ = "forward"

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.function, self.module = function, weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (module := self.module()) is None:
            raise emmy.EmmyError("this forward has outlived its module. Keep the module, and call that.")
        # With no mark it has been restored, while another library's wrapper still holds this.
        if mark_of(module) is None or is_recorded():
            return type(module).forward(module, *args, **kwargs)
        return self.function(module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.function, self.module())

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`, which `generate` goes by."""
        module: Any = self.module()
        return _own_forward(module)

    @property
    def __code__(self) -> types.CodeType:
        """For `torch.export`."""
        return self.__wrapped__.__code__


def replace_forward(module: nn.Module, function: Callable[..., Any]) -> None:
    if "forward" not in vars(module):
        module.forward = Forward(function, module)
    elif (cell := inner_forward(module)) is not None and cell.cell_contents == _own_forward(module):
        cell.cell_contents = Forward(function, module)


def _own_forward(module: nn.Module) -> Any:
    return types.MethodType(type(module).forward, module)


def reaches_emmy(module: nn.Module) -> bool:
    """Whether the module's forward is Emmy's, or a wrapper around it."""
    outer = vars(module).get("forward", len) if (cell := inner_forward(module)) is None else cell.cell_contents
    forward = inspect.unwrap(outer, stop=lambda one: isinstance(one, Forward))
    return isinstance(forward, Forward) and mark_of(module) is not None


def unmark(module: nn.Module) -> None:
    vars(module).pop("_emmy", None)
    if isinstance(vars(module).get("forward"), Forward):
        del module.forward
    elif (cell := inner_forward(module)) is not None and isinstance(cell.cell_contents, Forward):
        cell.cell_contents = _own_forward(module)
