"""`matmul` and `linear`: NumPy's and PyTorch's rules for shapes, reduced to what `gemm.multiply` takes."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import emmy
from emmy.ops.arguments import as_matrices, floats, output
from emmy.ops.gemm import Epilogue, multiply

Shape = tuple[int, ...]


@emmy.replayed
def matmul(
    a: Any, b: Any, *, out: Any = None, out_dtype: Any = None, epilogue: Callable[..., Any] | None = None
) -> Any:
    """a @ b, with the shapes of `numpy.matmul`, summed as the `accumulate` option says.

    `epilogue(acc)` or `epilogue(acc, rows, cols)` is an element-wise function that is applied to each f32 tile of the
    result before it is rounded. `rows` and `cols` are the tile's spans within its own matrix.
    """
    a = floats("a", a)
    b = floats("b", b, beside=a)
    _check_operands("a", a, "b", b, b_axis=-2 if b.ndim > 1 else -1)
    result, view = output(out, _result_shape(a.shape, b.shape), out_dtype, like=a)
    _product(a, b, view, None, epilogue, is_new=out is None)
    return result


@emmy.replayed
def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Callable[..., Any] | None = None,
) -> Any:
    """x @ weight.T + bias, as `torch.nn.functional.linear`. The bias is added in f32, before the epilogue."""
    x = floats("x", x)
    weight = floats("weight", weight, beside=x)
    if weight.ndim > 2:
        raise emmy.EmmyError(f"`weight` has shape {weight.shape}, not (outputs, inputs). For batches, use matmul.")
    _check_operands("x", x, "weight", weight, b_axis=-1)
    result, view = output(out, x.shape[:-1] + weight.shape[:-1], out_dtype, like=x)
    if bias is not None:
        bias = _bias(bias, math.prod(weight.shape[:-1]), view)
    _product(x, weight.T, view, bias, epilogue, is_new=out is None)
    return result


def _check_operands(a_name: str, a: emmy.View, b_name: str, b: emmy.View, b_axis: int) -> None:
    if a.ndim == 0 or b.ndim == 0:
        raise emmy.EmmyError(f"`{b_name if a.ndim else a_name}` has no axes. A product needs vectors or matrices.")
    if a.dtype is not b.dtype:
        raise emmy.EmmyError(f"`{a_name}` is {a.dtype}, but `{b_name}` is {b.dtype}. Convert them to one dtype.")
    if a.shape[-1] != b.shape[b_axis]:
        raise emmy.EmmyError(
            f"`{a_name}` has shape {a.shape} and `{b_name}` has shape {b.shape}, "
            f"but the lengths to sum over, {a.shape[-1]} and {b.shape[b_axis]}, must be equal. Is one transposed?"
        )


@functools.lru_cache(maxsize=1024)
def _result_shape(a: Shape, b: Shape) -> Shape:
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise emmy.EmmyError(
            f"the batch axes of `a`, {a[:-2]}, and of `b`, {b[:-2]}, do not broadcast: each pair must be equal, or 1."
        ) from None
    return batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def _bias(array: Any, outputs: int, out: emmy.View) -> emmy.View:
    bias = floats("bias", array, beside=out)
    if bias.overlaps(out):
        raise emmy.EmmyError("`bias` overlaps `out`. Pass a copy of it.")
    if bias.shape == (outputs,):
        return bias
    if bias.shape in ((), (1,)):
        return bias.broadcast_to((outputs,))
    raise emmy.EmmyError(f"`bias` has shape {bias.shape}, but `weight` calls for shape {(outputs,)}.")


def _product(a: emmy.View, b: emmy.View, out: emmy.View, bias: emmy.View | None, function: Any, is_new: bool) -> None:
    epilogue = None if function is None else Epilogue(function, _takes_spans(function))
    if b.ndim == 1:
        b, out = b[:, None], out[..., None]
    if a.ndim == 1:
        a, out = a[None], out[..., None, :]
    # One tall matrix fills tiles better than many short ones. But an epilogue with spans would see the new rows.
    if a.ndim > 2 and b.ndim == 2 and not (epilogue and epilogue.takes_spans):
        a, out = as_matrices(a, out)
    multiply(a, b, out, bias, epilogue, overlapping=not is_new and (out.overlaps(a) or out.overlaps(b)))


def _takes_spans(epilogue: Any) -> bool:
    try:
        signature = inspect.signature(epilogue)
    except (TypeError, ValueError):  # not callable, or compiled code such as torch.relu
        raise emmy.EmmyError(
            f"`epilogue` must be a function in the kernel language, such as `lambda acc: emmy.maximum(acc, 0)`, "
            f"not {epilogue!r}."
        ) from None
    for count in (1, 3):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return count == 3
    raise emmy.EmmyError(f"`epilogue` takes {signature}. It must take (acc) or (acc, rows, cols).")
