"""Whether a model's forward pass may be recorded, and whether anything that it could read has changed since."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, masking_utils
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from emmy.torch.lowering.rules import dtype_of
from emmy.torch.marks import mark_of
from emmy.torch.sharding import has_shards
from emmy.torch.tensors import REAL, fault

# A record repeats what Python did to tensors, and nothing else. These libraries' layers do nothing else.
_PACKAGES = {"torch", "transformers", "peft", "emmy", *sys.stdlib_module_names}
_PACKAGES |= {
    "einops",
    "huggingface_hub",
    "kernels",
    "numpy",
    "safetensors",
    "scipy",
    "torchvision",
    "typing_extensions",
}
_LAYERS = ("torch.nn.modules.", "transformers.", "peft.", "emmy.torch.")
_UNREAD = set(vars(nn.Module())) - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
}
# A wrapper around the model's own forward runs before any of this, and the engine of `generate_batch` around it.
_COME_AND_GO = "forward", "_cached_continuous_batching_manager"
_GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
_HELPERS = nn.functional, masking_utils, sdpa_attention
SHARDED = "its weights are spread over processes"
_PLAIN = (int, float, str, bool, tuple)
_END = object()  # so that a look of another length differs somewhere


def refusal(model: nn.Module) -> str | None:
    return next(_faults(model), None)


def _faults(model: nn.Module) -> Iterator[str]:
    if has_shards(model):
        yield SHARDED
    if any(_GLOBAL_HOOKS):
        yield "there is a global hook, which they would skip"
    modules = list(model.modules())
    for module in modules:
        name = type(module).__name__
        if not type(module).__module__.startswith(_LAYERS):
            yield f'it holds a {name}, whose Python may do more than they would. Use torch.compile(backend="emmy")'
        for key, value in vars(module).items():
            if _is_code(value) and not _is_trusted(value):
                yield f"a {name} has a {key} that is not its own"
        if isinstance(module, nn.Linear) and type(module) is nn.Linear and mark_of(module) is None:
            yield "a part was added or restored after accelerate. Call accelerate again"
        # transformers leaves hooks of its own behind once it has been asked for hidden states.
        if not all(
            map(_is_transformers_own, chain(module._forward_hooks.values(), module._forward_pre_hooks.values()))
        ):
            yield f"a {name} has a hook, which they would skip"
    for space in _namespaces(modules):
        yield from (
            f"`{name}` has been replaced" for name, one in space.items() if _is_code(one) and not _is_trusted(one)
        )
    for name in {getattr(getattr(module, "config", None), "_attn_implementation", "") for module in modules}:
        if name in ALL_ATTENTION_FUNCTIONS and not _is_trusted(ALL_ATTENTION_FUNCTIONS[name]):
            yield f"it uses {name!r} attention, which is not transformers' own"
    tensors = [*model.parameters(), *model.buffers()]
    for tensor in tensors:
        if reason := fault(
            tensor, (tensor.dtype,) if dtype_of(tensor.dtype) or not isinstance(tensor, nn.Parameter) else ()
        ):
            yield f"a weight {reason}"
    if len({tensor.device for tensor in model.parameters()}) != 1 or any(tensor.is_meta for tensor in tensors):
        yield "it is not all on one GPU, or the CPU"


def _is_transformers_own(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _is_code(value: Any) -> bool:
    return callable(value) and not isinstance(value, type | nn.Module)


def _is_trusted(function: Any) -> bool:
    """By where its code was written, which `functools.wraps` does not hide."""
    if isinstance(function, functools.partial):
        parts = function.func, *function.args, *function.keywords.values()
        return all(map(_is_trusted, filter(_is_code, parts)))
    function = getattr(function, "__func__", function)
    origin = function.__globals__.get("__name__", "") if inspect.isfunction(function) else type(function).__module__
    return origin.partition(".")[0] in _PACKAGES and not origin.startswith("unittest")


def _namespaces(modules: list[nn.Module]) -> list[Any]:
    """Their classes', those classes' files', and the helpers'."""
    kinds = {type(module) for module in modules}
    return [
        *map(vars, (*kinds, *_HELPERS)),
        *(vars(sys.modules[name]) for name in {kind.__module__ for kind in kinds} if name in sys.modules),
    ]


class Watch:
    """Holds every attribute of the modules and configurations, the code of their classes, and where the tensors lie."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._tables: list[Any] = [
            *_GLOBAL_HOOKS,
            ALL_ATTENTION_FUNCTIONS._global_mapping,
            ALL_ATTENTION_FUNCTIONS._local_mapping,
        ]
        self._lists: list[Any] = []
        self._settings: list[dict[str, Any]] = []
        self.tensors: list[Tensor] = []
        seen: set[int] = set()
        self._model, self._parts = weakref.ref(model), modules[1:]
        for module in modules:
            self._follow(vars(module), seen)
        self._own = self._tables.pop(next(n for n, table in enumerate(self._tables) if table is vars(model)))
        code = [(space, name) for space in _namespaces(modules) for name, value in space.items() if _is_code(value)]
        self._spaces, self._names = zip(*code, strict=True)
        self._copies = [(table, dict(table)) for table in (self._own, *self._tables)]
        self._empty = [table for table in self._tables if not table]  # most are, and `any` is the fastest look
        self._tables = [table for table in self._tables if table]
        self._values, self._places = list(self._look()), self._locate()
        self._seen_settings = list(_values_of(self._settings))
        # Reports that memory has been freed. While there are none, it is safe to launch first and look afterwards.
        self.losses: list[object] = []
        self._sentries = [
            weakref.ref(one.untyped_storage(), self.losses.append) for one in self.tensors if type(one) in REAL
        ]

    def _follow(self, value: Any, seen: set[int]) -> None:
        if not isinstance(value, dict | list | tuple | set | Tensor | PreTrainedConfig) or id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, PreTrainedConfig):
            self._settings.append(vars(value))
            self._follow(vars(value), seen)
        else:
            (self._tables if isinstance(value, dict) else self._lists).append(value)
            items = [it for key, it in value.items() if key not in _UNREAD] if isinstance(value, dict) else value
            for item in items:
                self._follow(item, seen)

    def _look(self) -> Iterator[Any]:
        code = map(lambda space, name: space.get(name), self._spaces, self._names)
        own = [type(self._model()), *[value for key, value in self._own.items() if key not in _COME_AND_GO]]
        held = _values_of(self._tables), chain.from_iterable(self._lists)
        return chain(own, map(type, self._parts), *held, code, [_END])

    def _locate(self) -> list[Any]:
        # A subclass, such as a quantised weight, may have no address, or the same one with another meaning.
        return [type(one) in REAL and (one.data_ptr(), one.dtype, one.shape, one.stride()) for one in self.tensors]

    def has_same_settings(self) -> bool:
        """A quick look, at the configurations alone. `generate` itself switches some of those to and fro."""
        return _are_same(list(_values_of(self._settings)), self._seen_settings)

    def has_same_tensors(self) -> bool:
        held = (
            table.get(key) is one
            for table, copy in self._copies
            for key, one in copy.items()
            if isinstance(one, Tensor | nn.Module)
        )
        return not self.losses and all(held) and self._locate() == self._places

    def holds(self) -> bool:
        is_same = all(map(operator.is_, self._look(), self._values)) or _are_same(list(self._look()), self._values)
        return is_same and not any(self._empty) and self._locate() == self._places

    def undo(self) -> None:
        """Puts the attributes back, where a recording has left its fake tensors among them."""
        for table, copy in self._copies:
            if not _are_same(list(table.values()), list(copy.values())):
                table.clear()
                table.update(copy)

    def takes_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)


def _values_of(tables: list[Any]) -> Iterator[Any]:
    return chain.from_iterable(map(dict.values, tables))


def _are_same(now: list[Any], before: list[Any]) -> bool:
    if len(now) != len(before):
        return False
    if all(map(operator.is_, now, before)):
        return True
    return all(x is y or _are_equal(x, y) for x, y in zip(now, before, strict=True))


def _are_equal(x: Any, y: Any) -> bool:
    if type(x) is not type(y) or type(x) not in _PLAIN:
        return False
    return _are_same(list(x), list(y)) if type(x) is tuple else x == y
