"""Global memory is the caller's own arrays, at their real addresses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from emmy.cpu.sim.events import Event
from emmy.cpu.sim.shadow import GlobalShadow


class Array:
    """An array argument. Only memory that the program may write has a shadow."""

    def __init__(self, name: str, view: np.ndarray) -> None:
        self.name = name
        self.view = np.atleast_1d(view)
        self.address: int = view.__array_interface__["data"][0]
        bounds: tuple[int, int] = byte_bounds(view) if view.size else (self.address, self.address)
        self.low, self.high = bounds
        self.shadow: GlobalShadow | None = None
        self._shadow_low = self._cell_bytes = 0

    @cached_property
    def _bytes(self) -> np.ndarray:
        """Everything from the lowest element to the highest."""
        lowest = self.view[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in self.view.strides)]
        itemsize = self.view.itemsize
        return as_strided(lowest, ((self.high - self.low) // itemsize,), (itemsize,)).view(np.uint8)

    @cached_property
    def _gaps(self) -> np.ndarray | None:
        """For each element-sized place between the ends, 0 where it is no element. None where all are."""
        itemsize, reach = self.view.itemsize, 1
        axes = sorted((abs(s) // itemsize, n) for s, n in zip(self.view.strides, self.view.shape, strict=True) if s)
        for stride, length in axes:
            if stride > reach and length > 1:
                places = np.zeros((self.high - self.low) // itemsize, bool)
                as_strided(places, [length for _, length in axes], [stride for stride, _ in axes])[...] = True
                return places
            reach += stride * (length - 1)
        return None

    def holds(self, addresses: np.ndarray, size: int) -> np.ndarray:
        inside = (addresses >= self.low) & (addresses <= self.high - size)
        if self._gaps is not None and inside.all():
            return self._gaps[self._places(addresses - self.low, size, self.view.itemsize)].all(axis=-1)
        return inside

    def read(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """[address, byte]"""
        unit = math.gcd(size, self.view.itemsize)
        return self._bytes.view(f"u{unit}")[self._places(addresses - self.low, size, unit)].view(np.uint8)

    def write(self, addresses: np.ndarray, data: np.ndarray) -> None:
        size = data.shape[1]
        unit = math.gcd(size, self.view.itemsize)
        self._bytes.view(f"u{unit}")[self._places(addresses - self.low, size, unit)] = data.view(f"u{unit}")

    def cells(self, addresses: np.ndarray, size: int) -> np.ndarray:
        return self._places(addresses - self._shadow_low, size, self._cell_bytes)

    def name_address(self, address: int) -> str:
        """As `a[3, 5]`, where the strides make that plain."""
        offset, index = address - self.low, [0] * self.view.ndim
        for axis in np.argsort(np.abs(self.view.strides))[::-1]:
            if (stride := self.view.strides[axis]) and self.view.shape[axis] > 1:
                steps, offset = divmod(offset, abs(stride))
                index[axis] = steps if stride > 0 else self.view.shape[axis] - 1 - steps
        if offset >= self.view.itemsize or not self.view.size:
            return f"byte {address - self.address} from the start of {self.name}"
        return f"{self.name}[{', '.join(map(str, index))}]"

    @staticmethod
    def _places(offsets: np.ndarray, size: int, unit: int) -> np.ndarray:
        return (offsets >> unit.bit_length() - 1)[..., None] + np.arange(-(-size // unit))


def attach_shadows(arrays: Sequence[Array], written: set[Array], warps: int) -> None:
    """Arrays whose bytes interleave share one shadow."""
    groups: list[list[Array]] = []
    for array in sorted((array for array in arrays if array.view.size), key=lambda array: array.low):
        if groups and array.low < max(other.high for other in groups[-1]):
            groups[-1].append(array)
        else:
            groups.append([array])
    for group in groups:
        if not written.isdisjoint(group):
            _attach_shadow(group, next(array for array in group if array in written), warps)


def _attach_shadow(group: list[Array], namesake: Array, warps: int) -> None:
    low, high = group[0].low, max(array.high for array in group)
    cell_bytes = min(array.view.itemsize for array in group)
    shadow = GlobalShadow(
        (high - low) // cell_bytes, warps, lambda cell: namesake.name_address(low + cell * cell_bytes)
    )
    for array in group:
        array.shadow, array._shadow_low, array._cell_bytes = shadow, low, cell_bytes


def locate(event: Event, addresses: np.ndarray, size: int, alignment: int) -> Array:
    """The argument that the event's threads touch. Their addresses must lie on its elements."""
    require_previous_grid(event)
    candidates = event.block.machine.reachable[event.op]
    array = next((array for array in candidates if array.holds(addresses, size).all()), None)
    if array is None:
        array = candidates[0]
        at = int(np.argmin(array.holds(addresses, size)))
        raise event.finding(
            "out of bounds",
            f"{size} bytes at {array.name_address(int(addresses[at]))}, and its shape is {array.view.shape}",
            actor=int(event.threads.ids[at]),
        )
    if (misaligned := addresses & alignment - 1).any():
        at = int(np.argmax(misaligned))
        raise event.finding(
            "misaligned",
            f"the address of {array.name_address(int(addresses[at]))} is no multiple of {alignment}",
            actor=int(event.threads.ids[at]),
        )
    return array


def require_previous_grid(event: Event) -> None:
    if event.block.machine.launch.dependent:
        known = event.clocks.known_time(event.threads.ids, event.clocks.previous_grid)
        if not known.all():
            raise event.finding(
                "global memory touched before griddepcontrol.wait",
                "in a dependent launch the previous kernel may still be running",
                actor=int(event.threads.ids[np.argmin(known)]),
            )


def require_writable(event: Event, array: Array) -> GlobalShadow:
    if not array.view.flags.writeable:
        raise event.finding("store to a read-only array", f"{array.name} is not writeable")
    assert array.shadow is not None
    return array.shadow
