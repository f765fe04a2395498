"""A kernel's array arguments, each with guard elements before it, after it and in its gaps."""

import contextlib
from dataclasses import dataclass, replace

import numpy as np
from fuzz import reference
from fuzz.reference_tiles import INTEGERS, MINIFLOATS, convert, limits

import emmy
from emmy.runtime.arrays.foreign import Foreign
from emmy.runtime.arrays.libraries import NUMPY
from emmy.runtime.cuda import driver

_STORAGE = {"f16": np.float16, "bf16": np.uint16, "f32": np.float32, "bool": np.bool_, **INTEGERS}
_STORAGE |= dict.fromkeys(MINIFLOATS, np.uint8)
_GUARD_ELEMENTS, _GUARD_VALUE, _ALIGNMENT = 512, 101, 256


def itemsize(dtype):
    return np.dtype(_STORAGE[dtype]).itemsize


@dataclass(frozen=True)
class Array:
    """Random whole numbers between `values`. Its lowest address is `offset` elements past a 256-byte boundary."""

    dtype: str
    shape: tuple
    strides: tuple | None = None  # in elements; None is row-major
    offset: int = 0
    values: tuple = (-3, 3)

    def __repr__(self):
        plain = Array(self.dtype, self.shape)
        changed = [f", {name}={value}" for name, value in vars(self).items() if value != getattr(plain, name)]
        return f'Array("{self.dtype}", {self.shape}{"".join(changed)})'

    def dense(self):
        return replace(self, strides=None, offset=0)


class Buffer:
    def __init__(self, array, seed):
        self.array, self.dtype, shape = array, array.dtype, array.shape
        self.strides = array.strides or tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))
        reaches = [stride * max(length - 1, 0) for stride, length in zip(self.strides, shape, strict=True)]
        self.first = _GUARD_ELEMENTS + array.offset - sum(min(reach, 0) for reach in reaches)
        self.initial = convert(np.full(2 * _GUARD_ELEMENTS + sum(map(abs, reaches)) + 16, _GUARD_VALUE), self.dtype)
        low, high = max(array.values[0], limits(self.dtype)[0]), min(array.values[1], limits(self.dtype)[1])
        self._elements(self.initial)[...] = np.random.default_rng(seed).integers(low, high + 1, shape)
        self.expected = self.initial.copy()

    def _elements(self, flat):
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(self.array.shape, flat.dtype, flat, self.first * flat.itemsize, strides)

    def for_reference(self):
        return reference.Array(self._elements(self.expected), self.dtype)

    @contextlib.contextmanager
    def on(self, device):
        """A fresh copy as a kernel's argument. Afterwards `result` is the whole buffer, guards and all."""
        stored = self._encode(self.initial)
        room = np.empty(stored.nbytes + _ALIGNMENT, np.uint8)
        host = room[-room.ctypes.data % _ALIGNMENT :][: stored.nbytes].view(stored.dtype)
        host[...] = stored
        with _on_gpu(host) if device == "cuda" else contextlib.nullcontext((host.ctypes.data, "cpu", NUMPY)) as place:
            address, name, library = place
            address += self.first * host.itemsize
            yield emmy.View(address, self.array.shape, self.strides, getattr(emmy, self.dtype), name, host, library)
        self.result = self._decode(host)

    def _encode(self, values):
        if self.dtype in MINIFLOATS:
            return (np.searchsorted(MINIFLOATS[self.dtype], abs(values)) | (values < 0) << 7).astype(np.uint8)
        if self.dtype == "bf16":
            return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(_STORAGE[self.dtype])

    def _decode(self, stored):
        if self.dtype in MINIFLOATS:
            return MINIFLOATS[self.dtype].take(stored & 127, mode="clip") * np.where(stored >> 7, -1, 1)
        if self.dtype == "bf16":
            stored = (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(self.initial.dtype)

    def difference(self):
        """How `result` differs from what the reference left, or None."""
        wrong = (self.result != self.expected) & ((self.result == self.result) | (self.expected == self.expected))
        if not wrong.any():
            return None
        places = np.argwhere(self._elements(wrong))
        if not len(places):
            return f"{wrong.sum()} guard elements were overwritten, from offset {wrong.argmax() - self.first}"
        first, last = (tuple(place.tolist()) for place in places[[0, -1]])
        got, expected = self._elements(self.result)[first], self._elements(self.expected)[first]
        return f"{len(places)} elements are wrong, from {first} to {last}: the first is {got}, not {expected}"


@contextlib.contextmanager
def _on_gpu(host):
    """Emmy copies back only a host array's own elements, which would hide a write to the guards."""
    with driver.cards()[0].current():
        memory = driver.call("cuMemAlloc", host.nbytes)
        try:
            driver.call("cuMemcpyHtoD", memory, host.ctypes.data, host.nbytes)
            yield int(memory), "cuda:0", Foreign(0)
            driver.call("cuStreamSynchronize", driver.api().CUstream(0))
            driver.call("cuMemcpyDtoH", host.ctypes.data, memory, host.nbytes)
        finally:
            driver.api().cuMemFree(memory)
