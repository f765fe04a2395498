"""Remembers GPU launches, so that a call like an earlier one skips the signature and the checks.

An argument's description starts with its address or value. The rest is all else that a cold call looks at.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emmy.errors import EmmyError
from emmy.ir.types import DType
from emmy.runtime.arrays import dispatch
from emmy.runtime.arrays.libraries import CuPy, Torch
from emmy.runtime.arrays.overlap import alias_groups
from emmy.runtime.arrays.views import View
from emmy.runtime.cuda.launching import Plan, Ready
from emmy.runtime.jit.arguments import Scalar
from emmy.runtime.jit.signature import MAX_ALIGNMENT
from emmy.runtime.memo import Memo

Description = tuple[Any, ...]
SCALAR_FACTS = 3  # an array's description is longer
Key = tuple[Any, ...]  # the options, the constants, and then a description for each argument


def _describe_view(view: View) -> Description:
    library = view.library
    needs_gradient = library.needs_gradient(view.base)
    return (
        view.address,
        view.shape,
        view.strides,
        view.dtype,
        view.device,
        view.writable,
        library.lasting,
        needs_gradient,
    )


def _describe_cupy(array: Any) -> Description:
    memory = array.data
    return memory.ptr, array.shape, array.strides, array.dtype, memory.device_id


def _tensor_describer(library: Torch) -> Callable[[Any], Description]:
    is_grad_enabled, forward_ad = library.torch.is_grad_enabled, library.forward_ad

    def describe(tensor: Any) -> Description:
        is_refused = (tensor.requires_grad and is_grad_enabled()) or tensor.is_neg()
        if forward_ad._current_level >= 0:
            is_refused = is_refused or library.needs_gradient(tensor)
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, is_refused

    return describe


def _describe_float(number: Any) -> Description:
    return float(number), type(number), not number and math.copysign(1, number)  # since 0.0 == -0.0


def _describe_integer(number: Any) -> Description:
    return int(number), type(number), True


def _describe_int(number: int) -> Description:
    return number, int, -(1 << 63) <= number < 1 << 63  # the only kind that may not fit


DESCRIBERS: dict[type, Callable[[Any], Description]] = {
    View: _describe_view,
    type(None): lambda _: (None,),
    **dict.fromkeys((float, np.float16, np.float32, np.float64), _describe_float),
    int: _describe_int,
    **dict.fromkeys((bool, np.bool_, np.int8, np.uint8, np.int32, np.uint32, np.int64), _describe_integer),
}

_CONSTANTS: set[type] = {type(None), bool, int, str, type, DType}  # equal only where they mean the same
_TENSORS: dict[type, Torch] = {}


def learn(kind: type, view: View) -> None:
    """Adds a library's array class, on meeting one. A subclass could mean anything, so it goes by its view."""
    if isinstance(view.library, Torch) and kind in (view.library.torch.Tensor, view.library.torch.nn.Parameter):
        DESCRIBERS[kind], _TENSORS[kind] = _tensor_describer(view.library), view.library
    elif isinstance(view.library, CuPy) and kind is view.library.cupy.ndarray:
        DESCRIBERS[kind] = _describe_cupy


def describe_call(values: Sequence[Any], facts: list[Any]) -> list[int] | None:
    """The arrays' addresses. It adds all else about a host function's arguments to `facts`, the numbers' values too.

    None where one has no quick description.
    """
    addresses = []
    try:
        for value in values:
            kind = type(value)
            if library := _TENSORS.get(kind):  # as its describer, without the call and the slice
                if value.requires_grad and library.torch.is_grad_enabled():
                    return None
                if library.forward_ad._current_level >= 0 and library.needs_gradient(value):
                    return None
                addresses.append(value.data_ptr())
                facts += value.shape, value.stride(), value.dtype, value.device, value.is_neg()
            elif kind in _CONSTANTS:
                facts += kind, value
            elif describe := DESCRIBERS.get(kind):
                if len(description := describe(value)) > SCALAR_FACTS:
                    addresses.append(description[0])
                    description = description[1:]
                facts.append(description)
            else:
                _meet(value)
                return None
    except (RuntimeError, ValueError):  # a tensor with no plain memory
        return None
    return addresses


def _meet(value: Any) -> None:
    """Operators hand their kernels only views, so no kernel may have met a library's classes."""
    kind = type(value)
    name = kind.__module__.partition(".")[0], kind.__name__
    if name == ("torch", "dtype") or isinstance(value, np.dtype):
        _CONSTANTS.add(kind)
    elif name in (("torch", "Tensor"), ("torch", "Parameter"), ("cupy", "ndarray")):
        with contextlib.suppress(EmmyError):
            learn(kind, dispatch.view(value))


def is_array(value: Any) -> bool:
    """Of a value that `describe_call` takes."""
    return type(value) in DESCRIBERS and len(DESCRIBERS[type(value)](value)) > SCALAR_FACTS


class Hit(NamedTuple):
    ready: Ready
    outputs: list[tuple[int, Callable[[Any], None]]]  # positions, and how to tell each one's library of the write


class _Layout(NamedTuple):
    """Calls that differ in addresses and scalars alone."""

    positions: list[int]  # of the arguments that are not None
    bounds: list[tuple[int, int, int]]  # for each array: its first byte and end from its address, and its index
    written: list[int]
    outputs: list[tuple[int, Callable[[Any], None]]]
    plans: Memo[Hashable, Plan]

    def placement(self, values: Sequence[Any]) -> Hashable:
        """What the signature takes from the addresses."""
        spans = [(values[index] + low, values[index] + high, index) for low, high, index in self.bounds]
        alignments = [values[index] and math.gcd(values[index], MAX_ALIGNMENT) for _, _, index in self.bounds]
        return tuple(alignments), alias_groups(spans, self.written)


class WarmCache:
    def __init__(self) -> None:
        self.hits: Memo[Key, Hit] = Memo(4096)
        self._layouts: Memo[Key, _Layout] = Memo(1024)

    def at_new_addresses(self, key: Key) -> Hit | None:
        layout = self._layouts.get(_without_values(key))
        if layout is None:
            return None
        values = [key[2 + position][0] for position in layout.positions]
        plan = layout.plans.get(layout.placement(values))
        return None if plan is None else self.hits.remember(key, Hit(plan.prepare(values), layout.outputs))

    def add(self, key: Key, given: Sequence[Any], arguments: Sequence[View | Scalar], plan: Plan) -> None:
        positions = [position for position, value in enumerate(given) if value is not None]
        layout = self._layouts.get(_without_values(key))
        if layout is None:
            views = {index: view for index, view in enumerate(arguments) if isinstance(view, View)}
            outputs: list[tuple[int, Callable[[Any], None]]] = []
            for index in plan.conditions.written:
                if isinstance(views[index].library, Torch):
                    outputs.append((positions[index], marker_of(given[positions[index]], views[index])))
            bounds = [(*view.bounds(), index) for index, view in views.items()]
            layout = _Layout(positions, bounds, plan.conditions.written, outputs, Memo(64))
            self._layouts.remember(_without_values(key), layout)
        layout.plans.remember(layout.placement([key[2 + position][0] for position in positions]), plan)


def marker_of(given: Any, view: View) -> Callable[[Any], None]:
    """What tells the library of a write to an argument like the one given."""
    mark = view.library.lasting.mark_written
    return functools.partial(_mark_base, mark) if isinstance(given, View) else mark


def _mark_base(mark: Callable[[Any], None], view: View) -> None:
    mark(view.base)


def _without_values(key: Key) -> Key:
    return key[0], key[1], *[description[1:] for description in key[2:]]
