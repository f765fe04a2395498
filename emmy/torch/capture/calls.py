"""A call of a model's forward: its tensors, which of their lengths may vary, and all the rest as a key."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from emmy.torch.lowering.rules import Unsupported
from emmy.torch.paged_steps import Step
from emmy.torch.tensors import REAL, fault

MASK = "attention_mask"
_PLAIN = (type(None), bool, int, float, str, torch.dtype)


class Call:
    """Its arguments all go by name. `lengths` has each symbol's value, and `shapes` each tensor's in symbols."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.cache_name: str | None = None
        self.tensors: list[Tensor] = []
        self.titles: list[str] = []
        self.shapes: list[tuple[int | tuple[int], ...]] = []  # a symbol is its number in a tuple
        self.extra: Any = None  # what else the key must tell apart
        self.slots: set[int] = set()  # the symbols that count a cache's slots
        self._symbols: dict[tuple[Any, int], tuple[int]] = {}
        self._structure = tuple(
            [(name, self._describe(name, value, is_outermost=True)) for name, value in arguments.items()]
        )

    @classmethod
    def of(cls, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        arguments = dict(zip(parameters_of(type(model).forward), args, strict=False)) | kwargs
        if len(arguments) != len(args) + len(kwargs):
            raise Unsupported("it had arguments that its forward does not take")
        return cls(arguments)

    @property
    def cache(self) -> Any:
        return self.arguments[self.cache_name] if self.cache_name else None

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple([length for _, length in self._symbols])

    @property
    def key(self) -> Any:
        return self._structure, tuple(self.shapes), self.extra

    def symbol(self, kind: Any, length: int) -> int | tuple[int]:
        """Lengths of a kind that are equal share one. PyTorch treats 0 and 1 as special, so they stay as they are."""
        return length if length < 2 else self._symbols.setdefault((kind, length), (len(self._symbols),))

    def _describe(self, name: str, value: Any, is_outermost: bool = False) -> Any:
        if isinstance(value, _PLAIN):
            return type(value), value
        if isinstance(value, Tensor):
            if type(value) not in REAL or (reason := fault(value, (value.dtype,))):
                raise Unsupported(f"`{name}` {reason if type(value) in REAL else 'was no plain tensor'}")
            self.add(name, value.contiguous(), tuple([self._length(value, axis, name) for axis in range(value.ndim)]))
            return value.dtype, value.device
        if isinstance(value, Cache) and is_outermost and self.cache_name is None:
            self.cache_name = name
            return Cache
        if type(value) in (tuple, list, dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return type(value), *[(key, self._describe(f"{name}.{key}", item)) for key, item in items]
        raise Unsupported(f"`{name}` was a {type(value).__name__}")

    def _length(self, tensor: Tensor, axis: int, name: str) -> int | tuple[int]:
        """A batch and a sequence may vary. A float tensor's further axes are features, but for a mask's."""
        length = tensor.shape[axis]
        if axis < 2 or not tensor.is_floating_point() or (("length", length) in self._symbols and name == MASK):
            return self.symbol("length" if axis else "batch", length)
        return length

    def add(self, title: str, tensor: Tensor, shape: tuple[int | tuple[int], ...]) -> None:
        self.titles.append(title)
        self.tensors.append(tensor)
        self.shapes.append(shape)

    def through(self, model: Any, tensors: Iterator[Tensor], cache: Any) -> Any:
        """The output of the model's own forward, with these in the place of the call's."""
        return type(model).forward(model, **self._with_stand_ins(tensors, cache))

    def _with_stand_ins(self, tensors: Iterator[Tensor], cache: Any) -> dict[str, Any]:
        def replaced(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: replaced(item) for key, item in value.items()}
            if isinstance(value, tuple | list):
                return type(value)(map(replaced, value))
            return next(tensors) if isinstance(value, Tensor) else cache if isinstance(value, Cache) else value

        return replaced(self.arguments)


class PagedCall(Call):
    """A step of continuous batching. The cache's tensors, and the tokens' places in them, follow the arguments."""

    def __init__(self, step: Step, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        self._step = step
        step.with_tensors(self._take)
        groups = [
            (page, window, *(None if it is None else it.dtype for it in places)) for places, page, window in step.groups
        ]
        self.extra = tuple(groups), tuple([(number, it.group, it.keys.dtype) for number, it in step.layers.items()])

    def _take(self, title: str, tensor: Tensor) -> Tensor:
        """All its lengths may vary, but for the heads and their size."""
        kind, varying = title.partition(".")[0], 1 if tensor.is_floating_point() else tensor.ndim
        lengths = [self.symbol((kind, axis), length) for axis, length in enumerate(tensor.shape[:varying])]
        self.add(f"pages.{title}", tensor.contiguous(), (*lengths, *tensor.shape[varying:]))
        return tensor

    def through(self, model: Any, tensors: Iterator[Tensor], cache: Any) -> Any:
        arguments = self._with_stand_ins(tensors, cache)
        return self._step.with_tensors(lambda *_: next(tensors)).through(model, arguments)


@functools.cache
def parameters_of(forward: Callable[..., Any]) -> list[str]:
    named = [it for it in inspect.signature(forward).parameters.values() if it.kind is it.POSITIONAL_OR_KEYWORD]
    return [parameter.name for parameter in named[1:]]
