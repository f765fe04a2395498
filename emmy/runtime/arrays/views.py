"""A strided description of an array, which copies nothing."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from emmy.errors import EmmyError
from emmy.ir.types import DType
from emmy.runtime.arrays import dlpack
from emmy.runtime.cuda import driver

Shape = tuple[int, ...]
UNNAMED = "the array"


def dense_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= length or 1
    return tuple(reversed(strides))


def storage_dtype(dtype: DType) -> np.dtype:
    return np.dtype(f"u{dtype.bytes}") if dtype.is_carried else dtype.carrier


class Library:
    """What arrays from one source have in common."""

    rank = 2  # a launch goes to the stream of the lowest

    def stream(self, ordinal: int) -> int:
        return 0

    def stream_owner(self, ordinal: int) -> Any:
        """What keeps the current stream open, where a library closes its streams."""
        return None

    def empty(self, shape: Shape, dtype: DType, device: str) -> Any:
        raise NotImplementedError

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        """`empty`, for many calls with the same arguments."""
        return functools.partial(self.empty, shape, dtype, device)

    def lacks_memory(self, array: Any, address: int) -> bool:
        """Of an array that has elements."""
        return False

    def address(self, array: Any) -> int:
        """Of an array from `empty`."""
        return (array if isinstance(array, View) else self.view(array)).address  # type: ignore[attr-defined]

    def needs_gradient(self, array: Any) -> bool:
        return False

    def mark_written(self, array: Any) -> None:
        pass

    @property
    def lasting(self) -> Library:
        """An equivalent that a cache may keep: it holds no array."""
        return self


class View:
    """Part or all of an array, made by `emmy.view`. Kernels take it as they take the array.

    `strides` count elements. `device` is "cpu" or "cuda:N". `base` is the array that owns the memory. `name` is what
    errors call it, a kernel's too.
    """

    __slots__ = ("address", "base", "device", "dtype", "library", "name", "shape", "strides", "writable")

    def __init__(
        self,
        address: int,
        shape: Shape,
        strides: Shape,
        dtype: DType,
        device: str,
        base: Any,
        library: Library,
        writable: bool = True,
        name: str = UNNAMED,
    ) -> None:
        self.address = address
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.device = device
        self.base = base
        self.library = library
        self.writable = writable
        self.name = name

    def _with(self, shape: Shape, strides: Shape, offset: int = 0) -> View:
        address = self.address + offset * self.dtype.bytes
        return View(address, shape, strides, self.dtype, self.device, self.base, self.library, self.writable, self.name)

    def __repr__(self) -> str:
        return f"View({self.dtype}{list(self.shape)}, strides={self.strides}, device={self.device!r})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ordinal(self) -> int | None:
        """The number of the GPU that holds the memory."""
        return int(self.device[5:]) if self.device.startswith("cuda:") else None

    @property
    def T(self) -> View:
        return self._with(self.shape[::-1], self.strides[::-1])

    def transpose(self, *axes: Any) -> View:
        """As numpy.transpose."""
        if not axes:
            return self.T
        if isinstance(axes[0], tuple | list):
            axes = tuple(axes[0])
        shape, strides, rank = self.shape, self.strides, len(self.shape)
        if sorted([axis + rank if axis < 0 else axis for axis in axes]) != list(range(rank)):
            raise EmmyError(f"{axes} is not an order of the axes of {self}: name each axis once.")
        return self._with(tuple([shape[axis] for axis in axes]), tuple([strides[axis] for axis in axes]))

    def broadcast_to(self, shape: Sequence[int]) -> View:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        pairs = list(zip(self.shape, shape[added:], strict=False))
        if added < 0 or min(shape) < 0 or any(old not in (1, new) for old, new in pairs):
            raise EmmyError(f"the shape {self.shape} does not broadcast to {shape}.")
        kept = [stride if old == new else 0 for stride, (old, new) in zip(self.strides, pairs, strict=True)]
        return self._with(shape, (0,) * added + tuple(kept))

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> View:
        """Another view of its memory, which starts `offset` elements from this one. It may not reach outside."""
        other = self._with(tuple(shape), tuple(strides), offset)
        (low, high), (first, end), shift = self.bounds(), other.bounds(), other.address - self.address
        if first != end and not low <= shift + first <= shift + end <= high:
            raise EmmyError(f"{other}, from element {offset}, reaches outside {self}.")
        return other

    def reshape(self, *lengths: Any) -> View | None:
        """The same elements in row-major order, or None where that needs a copy. One length may be -1."""
        asked = tuple(lengths[0]) if lengths and isinstance(lengths[0], tuple | list) else lengths
        if asked == self.shape:
            return self
        layout = _reshaped(self.shape, self.strides, tuple(map(operator.index, asked)))
        return None if layout is None else self._with(*layout)

    def __getitem__(self, index: Any) -> View:
        """NumPy's basic indexing: integers, slices, None and one ellipsis."""
        items = index if isinstance(index, tuple) else (index,)
        spare = len(self.shape) - sum([item is not None and item is not ... for item in items])
        if spare < 0 or sum([item is ... for item in items]) > 1:
            raise EmmyError(f"{index!r} has too many indices for {self}.")
        shape: list[int] = []
        strides: list[int] = []
        axis = offset = 0
        for item in items:
            if item is None:
                shape.append(1)
                strides.append(0)
            elif item is ...:
                shape += self.shape[axis : axis + spare]
                strides += self.strides[axis : axis + spare]
                axis += spare
            else:
                positions = self._positions(axis, item)
                if isinstance(positions, range):
                    shape.append(len(positions))
                    strides.append(self.strides[axis] * positions.step)
                    positions = positions.start if positions else 0
                offset += positions * self.strides[axis]
                axis += 1
        return self._with((*shape, *self.shape[axis:]), (*strides, *self.strides[axis:]), offset)

    __iter__ = None  # or Python would iterate by indexing, until an IndexError that never comes

    def _positions(self, axis: int, item: Any) -> int | range:
        try:
            if isinstance(item, bool):
                raise TypeError("a bool is not a position")
            return range(self.shape[axis])[item]
        except (IndexError, TypeError, ValueError):
            raise EmmyError(
                f"{item!r} does not index axis {axis} of {self}: use a slice, or an integer inside the axis."
            ) from None

    def bounds(self) -> tuple[int, int]:
        """The first byte and one past the last, relative to `address`. An empty view has (0, 0)."""
        return _bounds(self.shape, self.strides, self.dtype.bytes)

    def overlaps(self, other: View) -> bool:
        """Whether the two share a byte. Where that is too hard to decide, they are taken to."""
        if self.device != other.device or self.device == "meta":
            return False
        (low, high), (other_low, other_high) = self.bounds(), other.bounds()
        if self.address + low >= other.address + other_high or other.address + other_low >= self.address + high:
            return False
        try:
            return bool(np.shares_memory(as_numpy(self), as_numpy(other), max_work=10_000))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _interface(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (0 if 0 in self.shape else self.address, not self.writable),
            "shape": self.shape,
            "strides": tuple([stride * self.dtype.bytes for stride in self.strides]),
            "typestr": storage_dtype(self.dtype).str,
        }

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.ordinal is None or self.dtype.is_carried:
            raise AttributeError("__cuda_array_interface__ describes GPU arrays, and has no bf16 or FP8")
        return {**self._interface(), "stream": self.library.stream(self.ordinal) or dlpack.LEGACY_STREAM}

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self.ordinal is None else (dlpack.CUDA, self.ordinal)

    def __dlpack__(self, *, stream: int | None = None, max_version: Any = None, **requests: Any) -> Any:
        device = self.__dlpack_device__()
        if self.device == "meta" or requests.get("copy") or requests.get("dl_device") not in (None, device):
            raise BufferError("a View can only be exported where it is, with no copy")
        if self.ordinal is not None and stream != -1:
            ours, theirs = self.library.stream(self.ordinal) or dlpack.LEGACY_STREAM, stream or dlpack.LEGACY_STREAM
            if ours != theirs:
                with driver.cards()[self.ordinal].event() as event:
                    driver.order(event, ours, theirs)
        return dlpack.export(as_numpy(self), self.dtype, device, max_version)


# These two are cached because every call of a library operator needs them.
@functools.lru_cache(maxsize=1024)
def _reshaped(old_shape: Shape, old_strides: Shape, asked: Shape) -> tuple[Shape, Shape] | None:
    shape, size = asked, math.prod(old_shape)
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        shape = tuple([size // known if length == -1 else length for length in shape])
    if math.prod(shape) != size or min(shape, default=0) < 0:
        raise EmmyError(f"the shape {old_shape} cannot be reshaped to {asked}: the sizes differ.")
    if size == 0:
        return shape, dense_strides(shape)
    old = [axis for axis in zip(old_shape, old_strides, strict=True) if axis[0] > 1]
    strides, left, step = [], 1, 1  # `left` elements, `step` apart, are not yet given to a new axis
    for length in reversed(shape):
        while left % length:
            old_length, old_stride = old.pop()
            if left == 1:
                step = old_stride
            elif old_stride != left * step:
                return None
            left *= old_length
        strides.append(step)
        left, step = left // length, step * length
    return shape, tuple(reversed(strides))


@functools.lru_cache(maxsize=1024)
def _bounds(shape: Shape, strides: Shape, item_bytes: int) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    reaches = [(length - 1) * stride * item_bytes for length, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + item_bytes


def as_numpy(view: View) -> np.ndarray:
    """An array at the view's address, with bf16 and FP8 as their bits. Only host memory may be read through it."""
    interface = view._interface()
    if view.size == 0:
        return np.empty(view.shape, interface["typestr"])
    return np.asarray(SimpleNamespace(__array_interface__=interface, keeps_alive=view))
