"""What all operators do with their arguments. The errors use the caller's names for them."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import emmy

_FLOATS = (emmy.f16, emmy.bf16, emmy.f32)


def floats(name: str, array: Any, beside: emmy.View | None = None) -> emmy.View:
    """A view of an array of floats, which must be on the same device as `beside`."""
    return _checked(name, array, beside, _FLOATS)


def _checked(name: str, array: Any, beside: emmy.View | None, dtypes: tuple[emmy.DType, ...]) -> emmy.View:
    view = emmy.view(array, f"`{name}`")
    if view.dtype not in dtypes:
        raise emmy.EmmyError(f"`{name}` has dtype {view.dtype}. Convert it to f16, bf16 or f32.")
    if beside is not None and view.device != beside.device:
        raise emmy.EmmyError(
            f"`{name}` is on {view.device}, but the first argument is on {beside.device}. Move them to one device."
        )
    return view


def output(
    out: Any, shape: tuple[int, ...], dtype: Any, like: emmy.View, dtypes: tuple[emmy.DType, ...] = _FLOATS
) -> tuple[Any, emmy.View]:
    """The array to return, and a view of it. It is `out`, or else a new one of `dtype` or of `like`'s."""
    if out is None:
        out = emmy.empty(shape, like.dtype if dtype is None else _result_dtype(dtype, dtypes), like=like)
        return out, emmy.view(out)
    view = _checked("out", out, like, dtypes)
    if view.shape != shape:
        raise emmy.EmmyError(f"`out` has shape {view.shape}, but must have the result's, {shape}.")
    if not view.writable:
        raise emmy.EmmyError("`out` is read-only. Pass an array that can be written.")
    if dtype is not None and _result_dtype(dtype, dtypes) is not view.dtype:
        raise emmy.EmmyError(f"`out` has dtype {view.dtype}, but `out_dtype` is {dtype}. Leave `out_dtype` out.")
    return out, view


def shaped(name: str, array: Any, shape: tuple[int, ...], beside: emmy.View, dtype: Any = None) -> emmy.View:
    """A view of an array of floats whose shape follows from the other arguments."""
    view = floats(name, array, beside)
    if view.shape != shape:
        raise emmy.EmmyError(f"`{name}` has shape {view.shape}, but the other arguments call for {shape}.")
    if dtype is not None and view.dtype is not dtype:
        raise emmy.EmmyError(f"`{name}` has dtype {view.dtype}. Convert it to {dtype}.")
    return view


def extra_output(
    name: str, array: Any, shape: tuple[int, ...], dtype: emmy.DType, like: emmy.View,
    others: Iterable[tuple[str, emmy.View]],
) -> tuple[Any, emmy.View]:  # fmt: skip
    """As `output`, for an argument of another name, which may not overlap the `others`."""
    if array is None:
        return output(None, shape, dtype, like)
    view = shaped(name, array, shape, like)
    if not view.writable:
        raise emmy.EmmyError(f"`{name}` is read-only. Pass an array that can be written.")
    refuse_overlap(name, view, others)
    return array, view


def refuse_overlap(name: str, view: emmy.View, others: Iterable[tuple[str, emmy.View]]) -> None:
    for other_name, other in others:
        if view.overlaps(other):
            argument = name.partition("[")[0]
            raise emmy.EmmyError(f"`{name}` overlaps `{other_name}`. Leave `{argument}` out, or pass another array.")


def as_matrices(x: emmy.View, out: emmy.View) -> tuple[emmy.View, emmy.View]:
    """Folds the leading axes, which the two share, into one. Where that would need a copy, it changes neither."""
    rows = math.prod(x.shape[:-1])
    tall_x, tall_out = x.reshape((rows, x.shape[-1])), out.reshape((rows, out.shape[-1]))
    return (x, out) if tall_x is None or tall_out is None else (tall_x, tall_out)


def real(number: Any) -> float:
    """The number as a float. Anything else gives NaN, which is in no range."""
    try:
        return float(number) if isinstance(number, (float, numbers.Real)) else math.nan
    except OverflowError:
        return math.nan


def _result_dtype(dtype: Any, dtypes: tuple[emmy.DType, ...]) -> emmy.DType:
    """`out_dtype`, which may be NumPy's or PyTorch's, as Emmy's."""
    with contextlib.suppress(emmy.EmmyError, TypeError):
        if (known := _as_emmys(dtype)) in dtypes:
            return known
    raise emmy.EmmyError(f"`out_dtype` is {dtype}. Use emmy.f16, bf16 or f32, or NumPy's or PyTorch's equivalent.")


@functools.cache
def _as_emmys(dtype: Any) -> emmy.DType:
    return emmy.view(emmy.empty(0, dtype)).dtype


def wanted_gradients(
    wrt: Any, into: Any, sources: Mapping[str, emmy.View | None], hint: str = ""
) -> list[tuple[str, emmy.View]]:
    """The arrays that `wrt` names, in its order. `hint` ends the error for any other name."""
    known = {name: source for name, source in sources.items() if source is not None}
    is_named = isinstance(wrt, tuple | list) and all(isinstance(name, str) and name in known for name in wrt)
    if not is_named or len(set(wrt)) != len(wrt):
        raise emmy.EmmyError(f"`wrt` is {wrt!r}, but must be a tuple of different names from {tuple(known)}.{hint}")
    if into is not None and not (isinstance(into, tuple | list) and len(into) == len(wrt)):
        raise emmy.EmmyError(f"`into` must be a tuple with an array for each of {tuple(wrt)}.")
    return [(name, known[name]) for name in wrt]
