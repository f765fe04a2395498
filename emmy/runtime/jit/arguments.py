"""Matches a call to a kernel's parameters, and refuses the arguments that could not give a right result."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emmy.errors import EmmyError
from emmy.ir.types import DType, bf16, bool_, f16, f32, i8, i32, i64, u8, u32
from emmy.lang import Array, Tile
from emmy.runtime.arrays.dispatch import view
from emmy.runtime.arrays.overlap import overlaps_itself
from emmy.runtime.arrays.views import UNNAMED, View
from emmy.runtime.jit.choice import Auto
from emmy.runtime.jit.options import NAMES

_PYTHON_SCALARS = {bool: bool_, int: i64, float: f32}
_NUMPY_SCALARS = {"bool": bool_, "float16": f16, "bfloat16": bf16, "float32": f32, "float64": f32, "int8": i8}
_NUMPY_SCALARS |= {"uint8": u8, "int16": i32, "uint16": i32, "int32": i32, "uint32": u32, "int64": i64, "uint64": i64}
_TRITON_OPTIONS = {"num_warps": "warps", "num_stages": "stages", "num_ctas": "cluster"}


class Scalar(NamedTuple):
    value: bool | int | float
    dtype: DType
    weak: bool


Argument = View | Scalar | None


class Parameters:
    """A kernel's own parameters: positional ones are run-time, keyword-only ones are constants."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.kernel_name = function, name
        entries = inspect.signature(function).parameters.values()
        self.names = [entry.name for entry in entries if entry.kind <= entry.POSITIONAL_OR_KEYWORD]
        self.rest = next((entry.name for entry in entries if entry.kind is entry.VAR_POSITIONAL), None)
        self.positional = frozenset(self.names)
        self.constants = [entry.name for entry in entries if entry.kind is entry.KEYWORD_ONLY]
        self.takes_any = any(entry.kind is entry.VAR_KEYWORD for entry in entries)

    def name(self, position: int) -> str:
        return self.names[position] if position < len(self.names) else f"{self.rest}[{position - len(self.names)}]"

    def bind(self, values: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Every positional argument, with defaults filled in, and the constants that the caller gave."""
        defaults = getattr(self.function, "__defaults__", None) or ()
        known = dict(zip(reversed(self.names), reversed(defaults), strict=False)) | keywords
        missing = self.names[len(values) :]
        if all(map(known.__contains__, missing)) and keywords.keys().isdisjoint(self.names[: len(values)]):
            values += tuple([known[name] for name in missing])
        else:
            values = self.match(values, keywords).args
        return values, {name: value for name, value in keywords.items() if name not in self.positional}

    def match(self, values: Sequence[Any], keywords: dict[str, Any]) -> inspect.BoundArguments:
        signature = inspect.signature(self.function)  # not kept, since defaults can be assigned
        try:
            bound = signature.bind(*values, **keywords)
        except TypeError as mismatch:
            fix = _fix_for_call(signature, len(values), keywords)
            raise EmmyError(f"{self.kernel_name}{_plain(signature)} cannot take this call: {mismatch}. {fix}") from None
        bound.apply_defaults()
        return bound


def _plain(signature: inspect.Signature) -> inspect.Signature:
    entries = [entry.replace(annotation=entry.empty) for entry in signature.parameters.values()]
    return inspect.Signature(entries)


def _fix_for_call(signature: inspect.Signature, positional: int, keywords: Iterable[str]) -> str:
    """For a call with this many positional arguments and these keywords, which the signature does not take."""
    parameters = signature.parameters.values()
    constants = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    if unknown := [name for name in keywords if name not in signature.parameters]:
        return _fix_for_keyword(_TRITON_OPTIONS.get(unknown[0], unknown[0]))
    if next(iter(signature.parameters), None) == "self":
        return "A kernel is no method: make it a @staticmethod, and pass it what it needs of `self`."
    if constants and positional >= len(parameters) - len(constants):
        return f"Constants go by keyword, as in {constants[0]}=..."
    return "Pass one array, number or None for each parameter. Outputs are arguments too, and the caller makes them."


def _fix_for_keyword(name: str) -> str:
    if name in NAMES:
        return f"It is an option: write `with emmy.options({name}=...):` around the call, or @emmy.kernel({name}=...)."
    if name == "grid":
        return "The grid is a loop over emmy.grid(shape, tile=...) in the kernel's body."
    return f"To make it a constant, add it after a `*` in the kernel's parameters: `def f(x, *, {name})`."


def describe(value: Any, name: str) -> Argument:
    if value is None:
        return None
    if isinstance(value, np.generic) and value.dtype.name in _NUMPY_SCALARS:
        scalar = Scalar(value.item(), _NUMPY_SCALARS[value.dtype.name], weak=False)
    elif isinstance(value, int | float):
        kind = next(kind for kind in _PYTHON_SCALARS if isinstance(value, kind))
        scalar = Scalar(kind(value), _PYTHON_SCALARS[kind], weak=True)
    elif isinstance(value, Array | Tile):
        raise EmmyError("a kernel cannot launch another. To use one's code here, call its `.function`.")
    elif callable(value) or isinstance(value, str | DType | Auto):
        raise EmmyError(
            f"argument {name!r} is a {type(value).__name__}, but positional arguments are arrays, numbers or None. "
            "To make it a constant, put it after a `*` in the kernel's parameters."
        )
    elif isinstance(value, View) and value.name is not UNNAMED:
        return value
    else:
        return view(value, f"argument {name!r}")
    if scalar.dtype is i64 and not -(1 << 63) <= scalar.value < 1 << 63:
        raise EmmyError(f"argument {name!r} is {value}, which does not fit 64 signed bits. Pass a smaller integer.")
    return scalar


def facts_of(arguments: Sequence[Argument]) -> list[Any]:
    """A shape for each array, and a number for each scalar."""
    return [it.shape if isinstance(it, View) else it.value for it in arguments if it is not None]


def common_device(arrays: Sequence[View]) -> int | None:
    """The number of the GPU that holds them, once it is known that they all are on one device."""
    for array in arrays:
        if array.device != arrays[0].device:
            raise EmmyError(
                f"{arrays[0].name} is on {arrays[0].device}, and {array.name} on {array.device}. "
                "Move them to one device."
            )
    return arrays[0].ordinal if arrays else None


def check_runnable(arrays: Sequence[View], device: str) -> None:
    for array in arrays:
        if array.device == "meta":
            raise EmmyError(f"{array.name} is a meta tensor, with no memory. Only `.compile` takes those.")
        if device != "cuda" and array.device != "cpu":
            raise EmmyError(
                f"{array.name} is on {array.device}, but the device option is {device!r}. "
                "Copy the arrays to the host, or use device='cuda'."
            )
        if array.library.needs_gradient(array.base):
            raise EmmyError(
                f"{array.name} requires a gradient or has a tangent, and a kernel computes neither. Pass "
                "`.detach()`, or wrap the call in a `torch.autograd.Function`. `torch.no_grad()` waives a gradient."
            )


def check_outputs(arguments: Sequence[Any], written: Collection[int]) -> None:
    for index in written:
        array = arguments[index]
        if overlaps_itself(array):
            raise EmmyError(
                f"the kernel writes {array.name}, whose elements share memory, as in a broadcast (its strides "
                f"are {array.strides}). Pass an array of its own, such as a copy."
            )
        if not array.writable:
            raise EmmyError(f"the kernel writes {array.name}, which is read-only. Pass a writable array.")
