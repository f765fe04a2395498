"""`emmy.view` and `emmy.empty`, for every kind of array."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from emmy.errors import EmmyError
from emmy.ir.types import ARRAY_DTYPES, DType
from emmy.runtime.arrays.foreign import view_cuda_interface, view_dlpack
from emmy.runtime.arrays.libraries import BY_LONG_NAME, NUMPY, Unusable, cupy_library, torch_library
from emmy.runtime.arrays.views import UNNAMED, Library, Shape, View
from emmy.runtime.memo import Memo


class Made(NamedTuple):
    array: Any
    library: Library
    shape: Shape
    dtype: DType
    device: str


# While a host function is recorded, `empty` lists its arrays here.
allocations: ContextVar[list[Made] | None] = ContextVar("emmy.allocations", default=None)
_viewers: Memo[type, Callable[[Any], View]] = Memo(256)


def _viewer(array: Any) -> Callable[[Any], View]:
    kind = type(array)
    if isinstance(array, np.ndarray):
        return _viewers.remember(kind, NUMPY.view)
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        return _viewers.remember(kind, torch_library().view)
    if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        return _viewers.remember(kind, cupy_library().view)
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return view_dlpack
    if hasattr(kind, "__cuda_array_interface__") or hasattr(array, "__cuda_array_interface__"):  # a property may raise
        return view_cuda_interface
    fix = "Convert it with `numpy.asarray(x, dtype)`." if isinstance(array, Sequence) else "Pass one of those."
    raise Unusable(f"is a {kind.__name__}, not a NumPy, PyTorch, CuPy or DLPack array. {fix}")


def view(array: Any, name: str = UNNAMED) -> View:
    """Describes any array that a kernel accepts, with no copy. Errors call it `name`, in kernels too."""
    if isinstance(array, View):
        if name is UNNAMED:
            return array
        array = array._with(array.shape, array.strides)
        array.name = name
        return array
    try:  # not an entry_point, which would slow every call of an operator
        try:
            described = (_viewers.get(type(array)) or _viewer(array))(array)
        except Unusable as reason:
            raise EmmyError(f"{name} {reason}") from None
    except EmmyError as error:
        error.for_user()
        raise
    described.name = name
    return described


def as_dtype(dtype: Any) -> DType:
    """Emmy's type for one of its own, NumPy's or PyTorch's."""
    if isinstance(dtype, DType):
        if dtype.is_nibble:
            raise EmmyError(
                f"no array holds {dtype}: use emmy.u8, and pack two values to a byte with .bitcast(emmy.u8)."
            )
        return dtype
    try:
        name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else np.dtype(dtype).name
        return BY_LONG_NAME[name]
    except (TypeError, KeyError):
        raise EmmyError(f"{dtype!r} is not a dtype of Emmy's: use emmy.{', '.join(ARRAY_DTYPES)}.") from None


def empty(shape: int | Sequence[int], dtype: Any = None, *, like: Any = None) -> Any:
    """An uninitialised row-major array of `like`'s kind and device, and by default its dtype. Without `like`, NumPy's.

    It comes from that library's own allocator, so it is as safe on streams and in CUDA graphs as the library's are.
    """
    try:
        lengths = _lengths(shape)
        if like is not None:
            like = like if isinstance(like, View) else view(like, "`like`")
            dtype = like.dtype if dtype is None else as_dtype(dtype)
            array = like.library.empty(lengths, dtype, like.device)
            if (made := allocations.get()) is not None:
                made.append(Made(array, like.library.lasting, lengths, dtype, like.device))
            return array
        if dtype is None:
            raise EmmyError("emmy.empty needs a dtype, such as emmy.f32, or an array to take it from, as `like=`.")
        return NUMPY.empty(lengths, as_dtype(dtype), "cpu")
    except EmmyError as error:
        error.for_user()
        raise


def _lengths(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else [shape]))
    except TypeError:
        lengths = (-1,)
    if lengths and min(lengths) < 0:
        raise EmmyError(f"{shape!r} is not a shape: use a tuple of integers, none negative.")
    return lengths
