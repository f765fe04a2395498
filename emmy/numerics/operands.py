"""Brings the arrays that kernels accept to the host in FP64, and takes a result back."""

from typing import Any

import numpy as np

from emmy.errors import EmmyError
from emmy.ir.scalar import from_memory
from emmy.ir.types import FP8, bf16, f16, f32, i8, u8
from emmy.runtime.arrays.dispatch import empty, view
from emmy.runtime.arrays.views import View, as_numpy, storage_dtype
from emmy.runtime.cuda import driver


def factors(a: Any, b: Any) -> tuple[View, View]:
    """The operands of a @ b, checked."""
    a, b = view(a, "`a`"), view(b, "`b`")
    dtypes = {a.dtype, b.dtype}
    if not (dtypes in ({f16}, {bf16}, {f32}) or dtypes <= {*FP8} or dtypes <= {i8, u8}):
        raise EmmyError(f"`a` is {a.dtype} and `b` is {b.dtype}. Convert both to one of f16, bf16, f32, FP8 and i8.")
    if a.device != b.device:
        raise EmmyError(f"`a` is on {a.device}, but `b` is on {b.device}. Move them to one device.")
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise EmmyError(
            f"`a` has shape {a.shape} and `b` has shape {b.shape}. A product needs shapes [..., M, K] and [..., K, N]."
        )
    try:
        np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise EmmyError(
            f"the batch axes of `a`, {a.shape[:-2]}, and of `b`, {b.shape[:-2]}, do not broadcast."
        ) from None
    return a, b


def in_fp64(array: View) -> np.ndarray:
    if array.device == "meta":
        raise EmmyError("a tensor on the device 'meta' has no values, and the error depends on them. Pass real data.")
    stored = as_numpy(array) if array.ordinal is None or not array.size else _download(array, array.ordinal)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return from_memory(array.dtype, stored).astype(np.float64)


def as_kind_of(like: View, values: np.ndarray) -> Any:
    """f32 `values` as an array of `like`'s kind and device."""
    result = empty(values.shape, f32, like=like)
    destination = view(result)
    if destination.ordinal is None:
        as_numpy(destination)[...] = values
    elif values.size:
        _upload(np.ascontiguousarray(values, np.float32), destination, destination.ordinal)
    return result


def _download(array: View, ordinal: int) -> np.ndarray:
    api, (low, high) = driver.api(), array.bounds()
    buffer = np.empty(high - low, np.uint8)
    with driver.cards()[ordinal].current():
        driver.call("cuStreamSynchronize", api.CUstream(array.library.stream(ordinal)))
        driver.call("cuMemcpyDtoH", buffer.ctypes.data, api.CUdeviceptr(array.address + low), high - low)
    strides = [stride * array.dtype.bytes for stride in array.strides]
    return np.ndarray(array.shape, storage_dtype(array.dtype), buffer, -low, strides)


def _upload(values: np.ndarray, array: View, ordinal: int) -> None:
    api = driver.api()
    with driver.cards()[ordinal].current():
        driver.call("cuStreamSynchronize", api.CUstream(array.library.stream(ordinal)))  # the memory's last user
        driver.call("cuMemcpyHtoD", api.CUdeviceptr(array.address), values.ctypes.data, values.nbytes)
        driver.call("cuStreamSynchronize", api.CUstream(0))  # the copy may return before it has landed
