"""`matmul`, `linear` and `scaled_matmul`: their arguments, reduced to what `gemm` and `quantized_gemm` take."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

import emmy
from emmy.ops.arguments import as_matrices, floats, output, real
from emmy.ops.codes import Codes, sums_in_integers
from emmy.ops.gemm import Epilogue, fit_for_tma, multiply
from emmy.ops.quantized_gemm import multiply_codes, multiply_weight
from emmy.ops.weights import QuantizedWeight, flatten, unflatten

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
    """x @ weight.T + bias, as `torch.nn.functional.linear`. The bias is added in f32, before the epilogue.

    `weight` may be a `QuantizedWeight`, which is never expanded in memory.
    """
    if isinstance(weight, QuantizedWeight):
        return quantized_linear(x, bias, out, out_dtype, epilogue, *flatten(weight))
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


@emmy.replayed
def quantized_linear(x: Any, bias: Any, out: Any, out_dtype: Any, epilogue: Any, settings: str, *arrays: Any) -> Any:
    """`linear`, on a flattened weight."""
    x, weight = floats("x", x), unflatten(settings, *arrays)
    if x.shape[-1:] != weight.shape[1:]:
        raise emmy.EmmyError(
            f"`x` has shape {x.shape}, but `weight` has shape {weight.shape}, and takes rows of {weight.shape[1]}."
        )
    result, view = output(out, (*x.shape[:-1], weight.shape[0]), out_dtype, like=x)
    for array in weight.arrays().values():
        _beside("weight", array, view)
    bias = None if bias is None else _bias(bias, weight.shape[0], view)
    multiply_weight(x, weight, view, bias, _epilogue(epilogue))
    return result


@emmy.replayed
def scaled_matmul(
    a: Any,
    b: Any,
    a_scale: Any,
    b_scale: Any,
    *,
    bias: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Callable[..., Any] | None = None,
) -> Any:
    """(a * a_scale) @ (b * b_scale) + bias, for FP8 or 8-bit integer matrices, [M, K] and [K, N]. By default in f32.

    A scale is None, a scalar, or 2-D with an entry for each block of its operand: [M, 1] and [1, N] give row scales.
    Integers with no scale, bias or epilogue may have an i32 result, which is exact.
    """
    a, b = _eight_bits("a", a), _eight_bits("b", b)
    if a.dtype.is_float != b.dtype.is_float:
        raise emmy.EmmyError(f"`a` is {a.dtype}, but `b` is {b.dtype}. Both must be FP8, or both integers.")
    _check_lengths("a", a, "b", b, b_axis=0)
    shape, out_dtype = (a.shape[0], b.shape[1]), emmy.f32 if out is None and out_dtype is None else out_dtype
    result, view = output(out, shape, out_dtype, like=a, dtypes=(emmy.f16, emmy.bf16, emmy.f32, emmy.i32))
    left, right = _scaled("a", a, a_scale, view), _scaled("b", b, b_scale, view)
    is_plain = all(one is None for one in (a_scale, b_scale, bias, epilogue))
    if view.dtype is emmy.i32 and not (is_plain and sums_in_integers(left, right, a.shape[1])):
        raise emmy.EmmyError(
            "an i32 result needs integer operands, no scale, bias or epilogue, and a K so short that it cannot "
            "overflow. Ask for a float result."
        )
    bias, checked = None if bias is None else _bias(bias, shape[1], view, "`b`"), _epilogue(epilogue)
    if 0 not in (*a.shape, *b.shape):
        left = left._replace(codes=fit_for_tma(left.codes, shape[1], wants_k_major=True))
        right = right._replace(codes=fit_for_tma(right.codes, shape[0], wants_k_major=True))
    multiply_codes(left, right, view, bias, checked)
    return result


def _eight_bits(name: str, array: Any) -> emmy.View:
    view = emmy.view(array, f"`{name}`")
    if view.dtype not in (emmy.e4m3, emmy.e5m2, emmy.i8, emmy.u8):
        raise emmy.EmmyError(
            f"`{name}` has dtype {view.dtype}, not e4m3, e5m2, i8 or u8. For wider floats, use matmul."
        )
    if view.ndim != 2:
        raise emmy.EmmyError(f"`{name}` has shape {view.shape}. It must be a matrix.")
    return view


def _beside(name: str, array: Any, out: emmy.View) -> emmy.View:
    view = emmy.view(array, f"`{name}`")
    if view.device != out.device:
        raise emmy.EmmyError(
            f"`{name}` is on {view.device}, but the first argument is on {out.device}. Move them to one device."
        )
    if view.overlaps(out):
        raise emmy.EmmyError(f"`{name}` overlaps `out`. Leave `out` out, or pass another array.")
    return view


def _scaled(name: str, operand: emmy.View, scale: Any, out: emmy.View) -> Codes:
    """With K as the last axis."""
    operand, order = _beside(name, operand, out), (0, 1) if name == "a" else (1, 0)
    whole = Codes("fp8" if operand.dtype.is_float else "int8", operand.transpose(order), None, (None, None))
    if scale is None or isinstance(scale, numbers.Real):
        return whole._replace(scales=None if scale is None else real(scale))
    scales = _beside(f"{name}_scale", scale, out)
    if not scales.dtype.is_float:
        raise emmy.EmmyError(f"`{name}_scale` has dtype {scales.dtype}. Convert it to f32.")
    if scales.size == 1 and scales.ndim <= 2:
        return whole._replace(scales=scales.reshape(1, 1))
    sizes = [*map(_block_size, operand.shape, scales.shape)]
    if scales.ndim != 2 or 0 in sizes:
        rows = (operand.shape[0], 1) if name == "a" else (1, operand.shape[1])
        raise emmy.EmmyError(
            f"`{name}_scale` has shape {scales.shape}, which does not cut `{name}`, of shape {operand.shape}, into "
            f"blocks. It must be a scalar or 2-D, such as {rows}."
        )
    return whole._replace(scales=scales.transpose(order), block=(sizes[order[0]], sizes[order[1]]))


def _block_size(length: int, count: int) -> int | None:
    """A power of two where one gives that count, with a shorter last block; or else an equal share; or else 0."""
    if count == 1 or count == length == 0:
        return None
    if not 0 < count <= length:
        return 0
    power = 1 << (emmy.cdiv(length, count) - 1).bit_length()
    return power if emmy.cdiv(length, power) == count else 0 if length % count else length // count


def _check_operands(a_name: str, a: emmy.View, b_name: str, b: emmy.View, b_axis: int) -> None:
    if a.ndim == 0 or b.ndim == 0:
        raise emmy.EmmyError(f"`{b_name if a.ndim else a_name}` has no axes. A product needs vectors or matrices.")
    if a.dtype is not b.dtype:
        raise emmy.EmmyError(f"`{a_name}` is {a.dtype}, but `{b_name}` is {b.dtype}. Convert them to one dtype.")
    _check_lengths(a_name, a, b_name, b, b_axis)


def _check_lengths(a_name: str, a: emmy.View, b_name: str, b: emmy.View, b_axis: int) -> None:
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


def _bias(array: Any, outputs: int, out: emmy.View, source: str = "`weight`") -> emmy.View:
    bias = floats("bias", array, beside=out)
    if bias.overlaps(out):
        raise emmy.EmmyError("`bias` overlaps `out`. Pass a copy of it.")
    if bias.shape == (outputs,):
        return bias
    if bias.shape in ((), (1,)):
        return bias.broadcast_to((outputs,))
    raise emmy.EmmyError(f"`bias` has shape {bias.shape}, but {source} calls for shape {(outputs,)}.")


def _product(a: emmy.View, b: emmy.View, out: emmy.View, bias: emmy.View | None, function: Any, is_new: bool) -> None:
    epilogue = _epilogue(function)
    if b.ndim == 1:
        b, out = b[:, None], out[..., None]
    if a.ndim == 1:
        a, out = a[None], out[..., None, :]
    # One tall matrix fills tiles better than many short ones. But an epilogue with spans would see the new rows.
    if a.ndim > 2 and b.ndim == 2 and not (epilogue and epilogue.takes_spans):
        a, out = as_matrices(a, out)
    multiply(a, b, out, bias, epilogue, overlapping=not is_new and (out.overlaps(a) or out.overlaps(b)))


def _epilogue(function: Any) -> Epilogue | None:
    return None if function is None else Epilogue(function, _takes_spans(function))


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
