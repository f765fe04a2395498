"""NumPy, PyTorch and CuPy: how to describe one of their arrays, make one, and find the stream that its work is on.

PyTorch and CuPy are never imported here. Whoever passes one of their arrays has imported them already.
"""

from __future__ import annotations

import functools
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emmy.ir.types import (
    ARRAY_DTYPES,
    DType,
    bf16,
    bool_,
    e4m3,
    e5m2,
    e8m0,
    f16,
    f32,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)
from emmy.runtime.arrays.views import Library, Shape, View, dense_strides, storage_dtype

_LONG_NAMES = {f16: "float16", bf16: "bfloat16", f32: "float32", i8: "int8", u8: "uint8", i32: "int32"}
_LONG_NAMES |= {i16: "int16", u16: "uint16", u32: "uint32", i64: "int64", u64: "uint64", bool_: "bool"}
_LONG_NAMES |= {e4m3: "float8_e4m3fn", e5m2: "float8_e5m2", e8m0: "float8_e8m0fnu"}
BY_LONG_NAME = {name: dtype for dtype, name in _LONG_NAMES.items()}
_dense_strides = functools.lru_cache(maxsize=1024)(dense_strides)


class Unusable(Exception):
    """Why something cannot be an argument, as the rest of a sentence that starts with its name."""


def refuse_dtype(name: str) -> Unusable:
    if re.match(r"(float|u?int)4(?!\d)", name):
        return Unusable(
            f"has dtype {name}, and no array holds 4-bit values. Pass them two to a byte, as uint8, and unpack a tile "
            "with .bitcast(emmy.e2m1), .bitcast(emmy.i4) or .bitcast(emmy.u4)."
        )
    nearest = "int32" if "int" in name else "float32"
    return Unusable(
        f"has dtype {name}, which Emmy lacks. Convert it, for example to {nearest}; "
        f"the dtypes are {', '.join(ARRAY_DTYPES)}."
    )


@functools.cache
def from_numpy_dtype(dtype: np.dtype) -> DType:
    if not dtype.isnative:
        raise Unusable("is byte-swapped. Convert it with `.astype(x.dtype.newbyteorder('='))`.")
    if dtype.name not in BY_LONG_NAME:
        raise refuse_dtype(dtype.name)
    return BY_LONG_NAME[dtype.name]


def _to_numpy_dtype(dtype: DType) -> np.dtype | None:
    if not dtype.is_carried:
        return dtype.carrier
    try:
        import ml_dtypes
    except ImportError:
        return None
    return np.dtype(getattr(ml_dtypes, _LONG_NAMES[dtype]))


def in_elements(address: int, shape: Shape, byte_strides: Sequence[int], dtype: DType) -> Shape:
    size = dtype.bytes
    used = [stride for length, stride in zip(shape, byte_strides, strict=True) if length > 1]
    if math.gcd(address, size, *used) != size and 0 not in shape:
        raise Unusable(f"has elements that are not aligned to their size, {size} bytes. Pass a copy of it.")
    return tuple([stride // size for stride in byte_strides])


class NumPy(Library):
    def view(self, array: np.ndarray) -> View:
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise Unusable("is a masked array, and a kernel would not see its mask. Pass `.filled(value)`.")
        dtype = from_numpy_dtype(array.dtype)
        address, read_only = array.__array_interface__["data"]
        strides = in_elements(address, array.shape, array.strides, dtype)
        return View(address, array.shape, strides, dtype, "cpu", array, self, not read_only)

    def empty(self, shape: Shape, dtype: DType, device: str) -> Any:
        native = _to_numpy_dtype(dtype)
        if native is not None:
            return np.empty(shape, native)
        bits = np.empty(shape, storage_dtype(dtype))
        return View(bits.ctypes.data, shape, dense_strides(shape), dtype, "cpu", bits, self)


class Torch(Library):
    rank = 0

    def __init__(self, torch: Any) -> None:
        self.torch, self.forward_ad = torch, torch.autograd.forward_ad
        self.native = {dtype: getattr(torch, name) for dtype, name in _LONG_NAMES.items() if hasattr(torch, name)}
        self.dtypes = {native: dtype for dtype, native in self.native.items()}
        self.device_name, self.named_device = functools.cache(str), functools.cache(torch.device)
        self.address = torch.Tensor.data_ptr  # type: ignore[method-assign]
        self._increment_versions = torch._C._increment_version
        # Inductor's way to allocate, on the current card. It skips the dispatcher, which takes longer than the rest.
        self.quick_empty = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        self.current_ordinal = getattr(torch._C, "_cuda_getDevice", None)
        # Builds without CUDA lack it. torch.cuda.current_stream would take as long as the launch.
        if raw_stream := getattr(torch._C, "_cuda_getCurrentRawStream", None):
            self.stream = raw_stream  # type: ignore[method-assign]

    def view(self, tensor: Any) -> View:
        try:
            address, shape, strides = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
        except (RuntimeError, ValueError):
            if self.torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                raise Unusable(
                    "is inside a torch.func transform, which a kernel cannot follow. Use the operators of "
                    "`emmy.torch`, or wrap the call in a `torch.autograd.Function` with a rule for that transform."
                ) from None
            raise Unusable(
                "is a tensor with no plain strided memory. Pass a dense one, as from `.to_dense()`."
            ) from None
        dtype, device = self.dtypes.get(tensor.dtype), self.device_name(tensor.device)
        if dtype is None:
            raise refuse_dtype(str(tensor.dtype).removeprefix("torch."))
        if not device.startswith(("cuda:", "cpu", "meta")):
            raise Unusable(f"is on the device {device}. Move it with `.cuda()` or `.cpu()`.")
        if tensor.is_neg():
            raise Unusable("is a lazily negated tensor, whose memory has the opposite sign. Pass `.resolve_neg()`.")
        if self.lacks_memory(tensor, address) and device != "meta" and 0 not in shape:
            raise Unusable(f"is a {type(tensor).__name__} with no memory of its own. Pass a plain tensor.")
        if address % dtype.bytes:
            raise Unusable(f"has elements that are not aligned to their size, {dtype.bytes} bytes. Pass `.clone()`.")
        return View(address, shape, strides, dtype, device, tensor, self)

    def empty(self, shape: Shape, dtype: DType, device: str) -> Any:
        native, place = self.native[dtype], self.named_device(device)
        return self.torch.empty_strided(shape, _dense_strides(shape), dtype=native, device=place)  # quicker than empty

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        usual = super().allocator(shape, dtype, device)
        quick_empty, current_ordinal = self.quick_empty, self.current_ordinal
        if quick_empty is None or current_ordinal is None:
            return usual
        strides, native, ordinal = dense_strides(shape), self.native[dtype], int(device[5:])
        count_modes = self.torch._C._len_torch_dispatch_stack

        def allocate() -> Any:
            return usual() if current_ordinal() != ordinal or count_modes() else quick_empty(shape, strides, native)

        return allocate

    def lacks_memory(self, array: Any, address: int) -> bool:
        return not address or address == array.storage_offset() * array.itemsize

    def mark_written(self, array: Any) -> None:
        """So that autograd notices where a kernel overwrites a tensor that it has saved."""
        self._increment_versions((array,))

    def needs_gradient(self, array: Any) -> bool:
        if array.requires_grad and self.torch.is_grad_enabled():
            return True
        return self.forward_ad._current_level >= 0 and self.forward_ad.unpack_dual(array).tangent is not None


class CuPy(Library):
    rank = 1

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        # CuPy has no pool for graphs. It would hand this memory out again, and a replay would write over the new owner.
        self._in_graphs: list[Any] = []

    def view(self, array: Any) -> View:
        dtype, address = from_numpy_dtype(array.dtype), array.data.ptr
        strides = in_elements(address, array.shape, array.strides, dtype)
        return View(address, array.shape, strides, dtype, f"cuda:{array.device.id}", array, self)

    def stream(self, ordinal: int) -> int:
        return self.cupy.cuda.get_current_stream(ordinal).ptr

    def stream_owner(self, ordinal: int) -> Any:
        return self.cupy.cuda.get_current_stream(ordinal)

    def empty(self, shape: Shape, dtype: DType, device: str) -> Any:
        native = _to_numpy_dtype(dtype)
        with self.cupy.cuda.Device(int(device[5:])):
            array = self.cupy.empty(shape, storage_dtype(dtype) if native is None else native)
            if (stream := self.cupy.cuda.get_current_stream()).ptr and stream.is_capturing():
                self._in_graphs.append(array.data)
        return (
            View(array.data.ptr, shape, dense_strides(shape), dtype, device, array, self) if native is None else array
        )


NUMPY = NumPy()


@functools.cache
def torch_library() -> Torch:
    return Torch(sys.modules["torch"])


@functools.cache
def cupy_library() -> CuPy:
    return CuPy(sys.modules["cupy"])
