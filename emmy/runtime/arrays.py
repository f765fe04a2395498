"""The arrays of other libraries: how to describe one, make one, and find the stream that its work is on.

PyTorch and CuPy are never imported here. Whoever passes one of their arrays has imported them already.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emmy.errors import EmmyError
from emmy.ir.types import DTYPES, DType, bf16, bool_, f16, f32, i8, i32, i64, u8, u32
from emmy.runtime import dlpack, driver
from emmy.runtime.tracebacks import for_user
from emmy.runtime.views import Shape, View, dense_strides, storage_dtype

_LONG_NAMES = {f16: "float16", bf16: "bfloat16", f32: "float32", i8: "int8", u8: "uint8", i32: "int32"}
_LONG_NAMES |= {u32: "uint32", i64: "int64", bool_: "bool"}
_BY_LONG_NAME = {name: dtype for dtype, name in _LONG_NAMES.items()}


class Unusable(Exception):
    """Why something cannot be an argument, as the rest of a sentence that starts with its name."""


def _refuse_dtype(name: str) -> Unusable:
    nearest = "int32" if "int" in name else "float32"
    return Unusable(
        f"has dtype {name}, which Emmy lacks. Convert it, for example to {nearest}; the dtypes are {', '.join(DTYPES)}."
    )


@functools.cache
def _from_numpy_dtype(dtype: np.dtype) -> DType:
    if not dtype.isnative:
        raise Unusable("is byte-swapped. Convert it with `.astype(x.dtype.newbyteorder('='))`.")
    if dtype.name not in _BY_LONG_NAME:
        raise _refuse_dtype(dtype.name)
    return _BY_LONG_NAME[dtype.name]


def _to_numpy_dtype(dtype: DType) -> np.dtype | None:
    if dtype is not bf16:
        return dtype.carrier
    try:
        import ml_dtypes
    except ImportError:
        return None
    return np.dtype(ml_dtypes.bfloat16)


def _in_elements(address: int, shape: Shape, byte_strides: Sequence[int], dtype: DType) -> Shape:
    size = dtype.bytes
    used = [stride for length, stride in zip(shape, byte_strides, strict=True) if length > 1]
    if math.gcd(address, size, *used) != size and 0 not in shape:
        raise Unusable(f"has elements that are not aligned to their size, {size} bytes. Pass a copy of it.")
    return tuple([stride // size for stride in byte_strides])


class Library:
    """What arrays from one source have in common."""

    rank = 2  # a launch goes to the stream of the lowest

    def stream(self, ordinal: int) -> int:
        return 0

    def empty(self, shape: Shape, dtype: DType, device: str) -> Any:
        raise NotImplementedError

    def needs_gradient(self, array: Any) -> bool:
        return False

    def mark_written(self, array: Any) -> None:
        pass

    @property
    def lasting(self) -> Library:
        """An equivalent that a cache may keep: it holds no array."""
        return self


class NumPy(Library):
    def view(self, array: np.ndarray) -> View:
        if type(array).__name__ == "MaskedArray":
            raise Unusable("is a masked array, and a kernel would not see its mask. Pass `.filled(value)`.")
        dtype = _from_numpy_dtype(array.dtype)
        address, read_only = array.__array_interface__["data"]
        strides = _in_elements(address, array.shape, array.strides, dtype)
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
        self.torch = torch
        self.native = {dtype: getattr(torch, name) for dtype, name in _LONG_NAMES.items() if hasattr(torch, name)}
        self.dtypes = {native: dtype for dtype, native in self.native.items()}
        self.device_name, self.named_device = functools.cache(str), functools.cache(torch.device)
        # So that autograd notices where a kernel overwrites a tensor that it has saved.
        self.mark_written = torch.autograd.graph.increment_version  # type: ignore[method-assign]
        # Builds without CUDA lack it. torch.cuda.current_stream would take as long as the launch.
        if raw_stream := getattr(torch._C, "_cuda_getCurrentRawStream", None):
            self.stream = raw_stream  # type: ignore[method-assign]

    def view(self, tensor: Any) -> View:
        try:
            address, shape, strides = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
        except RuntimeError:
            raise Unusable(
                "is a tensor with no plain strided memory. Pass a dense one, as from `.to_dense()`."
            ) from None
        dtype, device = self.dtypes.get(tensor.dtype), self.device_name(tensor.device)
        if dtype is None:
            raise _refuse_dtype(str(tensor.dtype).removeprefix("torch."))
        if not device.startswith(("cuda:", "cpu", "meta")):
            raise Unusable(f"is on the device {device}. Move it with `.cuda()` or `.cpu()`.")
        if tensor.is_neg():
            raise Unusable("is a lazily negated tensor, whose memory has the opposite sign. Pass `.resolve_neg()`.")
        if not address and device != "meta" and 0 not in shape:
            raise Unusable(f"is a {type(tensor).__name__} with no memory of its own. Pass a plain tensor.")
        if address % dtype.bytes:
            raise Unusable(f"has elements that are not aligned to their size, {dtype.bytes} bytes. Pass `.clone()`.")
        return View(address, shape, strides, dtype, device, tensor, self)

    def empty(self, shape: Shape, dtype: DType, device: str) -> Any:
        return self.torch.empty(shape, dtype=self.native[dtype], device=self.named_device(device))

    def needs_gradient(self, array: Any) -> bool:
        return array.requires_grad and self.torch.is_grad_enabled()


class CuPy(Library):
    rank = 1

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy

    def view(self, array: Any) -> View:
        dtype, address = _from_numpy_dtype(array.dtype), array.data.ptr
        strides = _in_elements(address, array.shape, array.strides, dtype)
        return View(address, array.shape, strides, dtype, f"cuda:{array.device.id}", array, self)

    def stream(self, ordinal: int) -> int:
        return self.cupy.cuda.get_current_stream(ordinal).ptr

    def empty(self, shape: Shape, dtype: DType, device: str) -> Any:
        native = _to_numpy_dtype(dtype)
        with self.cupy.cuda.Device(int(device[5:])):
            array = self.cupy.empty(shape, storage_dtype(dtype) if native is None else native)
        return (
            View(array.data.ptr, shape, dense_strides(shape), dtype, device, array, self) if native is None else array
        )


class Foreign(Library):
    """One array that came through a protocol, with the stream that orders work on it and the loan that keeps it."""

    def __init__(self, stream: int, loan: Any = None) -> None:
        self.own_stream = stream
        self.loan = loan

    def stream(self, ordinal: int) -> int:
        return self.own_stream

    @property
    def lasting(self) -> Library:
        return _on_stream(self.own_stream)

    def empty(self, shape: Shape, dtype: DType, device: str) -> Any:
        """A View, since no protocol says how to make another array of a kind. It speaks both protocols."""
        if device == "cpu":
            return NUMPY.empty(shape, dtype, device)
        if library := _ambient_library():
            return view(library.empty(shape, dtype, device))
        card = driver.cards()[int(device[5:])]
        memory = Allocation(card, math.prod(shape) * dtype.bytes, self.own_stream)
        return View(memory.address, shape, dense_strides(shape), dtype, device, memory, Foreign(0))


class Allocation:
    """Memory from the driver's pool. It comes and goes in the order of the default stream, which never closes."""

    def __init__(self, card: driver.Card, size: int, users_stream: int) -> None:
        api = driver.api()
        with card.current():
            if card.is_capturing(users_stream):
                raise EmmyError(
                    "emmy.empty cannot allocate for this kind of array while a CUDA graph is captured. "
                    "Allocate before the capture, or use PyTorch or CuPy arrays."
                )
            self.address = int(driver.call("cuMemAllocAsync", max(size, 1), api.CUstream(0)))
        free = card.in_context(api.cuMemFreeAsync)
        weakref.finalize(self, free, api.CUdeviceptr(self.address), api.CUstream(0)).atexit = False


NUMPY = NumPy()
_on_stream = functools.lru_cache(maxsize=256)(Foreign)


@functools.cache
def torch_library() -> Torch:
    return Torch(sys.modules["torch"])


@functools.cache
def cupy_library() -> CuPy:
    return CuPy(sys.modules["cupy"])


def _ambient_library() -> Library | None:
    """The library whose current stream stands for the caller's, where an array names none."""
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        return torch_library()
    return cupy_library() if "cupy" in sys.modules else None


def _ambient_stream(ordinal: int) -> int:
    library = _ambient_library()
    return library.stream(ordinal) if library else 0


def _require_card() -> None:
    if not driver.cards():
        raise Unusable(f"is a GPU array, but {driver.why_no_card()}. Pass a NumPy array.")


def _view_dlpack(array: Any) -> View:
    kind, ordinal = map(int, array.__dlpack_device__())
    on_gpu = kind in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    if not on_gpu and kind not in (dlpack.CPU, dlpack.CUDA_HOST):
        raise Unusable(f"is on DLPack device type {kind}. Move it to the host or to an NVIDIA GPU.")
    stream = _ambient_stream(ordinal) if on_gpu else None
    try:
        loan = dlpack.borrow(array, stream)
    except (BufferError, RuntimeError, ValueError) as error:
        raise Unusable(f"could not be exported through DLPack: {error}") from None
    if isinstance(loan.dtype, str):
        raise _refuse_dtype(loan.dtype)
    byte_strides = [stride * loan.dtype.bytes for stride in loan.strides or dense_strides(loan.shape)]
    strides = _in_elements(loan.address, loan.shape, byte_strides, loan.dtype)
    device = f"cuda:{ordinal}" if on_gpu else "cpu"
    return View(loan.address, loan.shape, strides, loan.dtype, device, array, Foreign(stream or 0, loan), loan.writable)


def _view_cuda_interface(array: Any) -> View:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise Unusable("is a masked array, and a kernel would not see its mask. Fill the masked elements first.")
    _require_card()
    dtype, shape = _from_numpy_dtype(np.dtype(interface["typestr"])), tuple(map(int, interface["shape"]))
    address, read_only = interface["data"]
    byte_strides = interface.get("strides") or [stride * dtype.bytes for stride in dense_strides(shape)]
    strides = _in_elements(address, shape, byte_strides, dtype)
    ordinal = driver.current_ordinal() if 0 in shape else driver.ordinal_of(address)
    if ordinal is None:
        raise Unusable(f"claims the address {address:#x}, which no GPU knows. Pass an array that is still alive.")
    library = Foreign(interface.get("stream") or _ambient_stream(ordinal))
    return View(address, shape, strides, dtype, f"cuda:{ordinal}", array, library, not read_only)


_VIEWERS: dict[type, Callable[[Any], View]] = {View: lambda view: view, np.ndarray: NUMPY.view}


def _viewer(array: Any) -> Callable[[Any], View]:
    if isinstance(array, np.ndarray):
        return NUMPY.view
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        return _VIEWERS.setdefault(type(array), torch_library().view)
    if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        return _VIEWERS.setdefault(type(array), cupy_library().view)
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return _view_dlpack
    if hasattr(array, "__cuda_array_interface__"):
        return _view_cuda_interface
    fix = "Convert it with `numpy.asarray(x, dtype)`." if isinstance(array, list | tuple) else "Pass one of those."
    raise Unusable(f"is a {type(array).__name__}, not a NumPy, PyTorch, CuPy or DLPack array. {fix}")


def view(array: Any, name: str = "the array") -> View:
    """Describes any array that a kernel accepts, with no copy. Errors call it `name`."""
    try:
        return (_VIEWERS.get(type(array)) or _viewer(array))(array)
    except Unusable as reason:
        raise for_user(EmmyError(f"{name} {reason}")) from None


def as_dtype(dtype: Any) -> DType:
    """Emmy's type for one of its own, NumPy's or PyTorch's."""
    if isinstance(dtype, DType):
        return dtype
    try:
        name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else np.dtype(dtype).name
        return _BY_LONG_NAME[name]
    except (TypeError, KeyError):
        raise for_user(EmmyError(f"{dtype!r} is not a dtype of Emmy's: use emmy.{', '.join(DTYPES)}.")) from None


def empty(shape: int | Sequence[int], dtype: Any = None, *, like: Any = None) -> Any:
    """An uninitialised row-major array of `like`'s kind and device, and by default its dtype. Without `like`, NumPy's.

    It comes from that library's own allocator, so it is as safe on streams and in CUDA graphs as the library's are.
    """
    try:
        asked: Any = shape if isinstance(shape, tuple | list) else [shape]
        lengths = tuple(map(operator.index, asked))
    except TypeError:
        lengths = (-1,)
    if lengths and min(lengths) < 0:
        raise for_user(EmmyError(f"{shape!r} is not a shape: use a tuple of integers, none negative."))
    if like is None:
        return NUMPY.empty(lengths, as_dtype(dtype), "cpu")
    like = view(like, "`like`")
    return like.library.empty(lengths, like.dtype if dtype is None else as_dtype(dtype), like.device)
