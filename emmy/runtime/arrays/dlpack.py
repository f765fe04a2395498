"""Reads and writes DLPack capsules."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from emmy.ir.types import ARRAY_DTYPES, DType, bf16

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
LEGACY_STREAM = 1  # the protocol's name for stream 0, which the driver understands too
_READ_ONLY, _IS_COPY = 1, 2
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool", 10: "e4m3", 12: "e5m2", 14: "e8m0"}
_CODES = {kind: code for code, kind in _KINDS.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _code(dtype: DType) -> int:
    return _CODES["bfloat" if dtype is bf16 else dtype.name if dtype.format else dtype.kind]


_DTYPES = {(_code(dtype), dtype.bits, 1): dtype for dtype in ARRAY_DTYPES.values()}


class Borrowed(NamedTuple):
    """Valid while `capsule` lives. It is never marked as consumed, so its own destructor ends the loan."""

    capsule: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None for row-major
    dtype: DType | str  # its name, where Emmy has no such type
    writable: bool
    stream: int  # the one that waits for the producer's work


def _open(capsule: Any) -> tuple[_Tensor | None, int]:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), 0
    versioned = _Versioned.from_address(address)
    if name != b"dltensor_versioned" or versioned.major != 1:
        return None, 0
    return versioned.tensor, versioned.flags


def _ask(array: Any, **keywords: Any) -> Any:
    try:
        return array.__dlpack__(max_version=(1, 0), **keywords)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(**keywords)


def borrow(array: Any, stream: int | None) -> Borrowed:
    """The array's library makes `stream` wait for the work that it has pending. Host arrays take None."""
    if stream is None:
        capsule = _ask(array)
    else:
        try:
            capsule = _ask(array, stream=stream or LEGACY_STREAM)
        except Exception:  # a producer need only support None, which stands for the default stream
            capsule, stream = _ask(array, stream=None), 0
    tensor, flags = _open(capsule)
    if tensor is None:
        del capsule  # or the loan would last as long as the traceback, which on Python 3.12 is in a cycle
        raise BufferError("its capsule is used up, or newer than DLPack 1")
    name = f"{_KINDS.get(tensor.code, 'unknown')}{tensor.bits}" + (f"x{tensor.lanes}" if tensor.lanes != 1 else "")
    return Borrowed(
        capsule,
        tensor.data + tensor.byte_offset,
        tuple(tensor.shape[: tensor.ndim]),
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        _DTYPES.get((tensor.code, tensor.bits, tensor.lanes), name),
        not flags & (_READ_ONLY | _IS_COPY),
        stream or 0,
    )


def export(array: np.ndarray, dtype: DType, device: tuple[int, int], max_version: Any) -> Any:
    """NumPy builds the capsule, for its deleter is safe from any thread and at exit. Then the labels are put right."""
    # A consumer that names a version must take the older, unversioned capsule too.
    capsule = array.__dlpack__(max_version=max_version) if _NUMPY_HAS_VERSIONS else array.__dlpack__()
    tensor, _ = _open(capsule)
    assert tensor is not None
    tensor.device_type, tensor.device_id = device
    tensor.code = _code(dtype)
    if not array.size and device[0] != CPU:  # NumPy's address for it is the host's
        tensor.data = 0
    return capsule
