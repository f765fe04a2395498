"""Movement between layouts, seen as writes to and reads from one line of elements.

Every move maps positions to places on that line by an offset and strides. If each thread reads only places
that it wrote, the move renames registers and costs nothing. If each warp does, shuffles may serve. Otherwise the
line is laid out in shared memory.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from emmy.ir.core import Value
from emmy.ir.layout import LANES, Layout, uniform_layout
from emmy.ir.ops import Broadcast, Concat, Move, Permute, Reshape, Slice, Transpose

_MOST_ROUTES = 2  # for one register; with more, shared memory is cheaper


@dataclass(frozen=True)
class Placement:
    layout: Layout
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    remap: Permute | None = None  # it changes the positions along one axis first

    @classmethod
    def in_order(cls, tile: Value) -> "Placement":
        return cls(tile.type.layout, tile.shape, tuple(_strides(tile.shape, len(tile.shape) - 1, 0)[0]))

    @cached_property
    def places(self) -> np.ndarray:
        """[register, thread], with -1 where the position is dead."""
        layout = self.layout
        places, is_dead = np.full((layout.registers, len(layout.thread_positions)), self.offset), False
        for axis, length in enumerate(self.shape):
            positions = layout.register_positions[:, axis, None] + layout.thread_positions[None, :, axis]
            is_dead = is_dead | (positions >= length) if layout.extents[axis] > length else is_dead
            places += self.strides[axis] * (
                self.remap.positions(positions) if self.remap and self.remap.axis == axis else positions
            )
        return np.where(is_dead, -1, places)


class Route(NamedTuple):
    """Where some lanes of every warp find one register's value."""

    register: int
    lanes: tuple[int, ...] | None  # that each lane reads from; None for its own
    takers: tuple[int, ...]  # 1 for those lanes


@dataclass(frozen=True)
class Exchange:
    sources: tuple[Placement, ...]
    result: Placement
    length: int  # of the line

    @classmethod
    def of(cls, op: Move, warps: int) -> "Exchange":
        def place(value: Value, strides: list[int], offset: int = 0) -> Placement:
            return Placement(value.type.layout or uniform_layout(warps), value.shape, tuple(strides), offset)

        source, result = op.source, op.result
        if isinstance(op, Reshape):
            ends = [place(value, _strides(value.shape, len(value.shape) - 1, 0)[0]) for value in (source, result)]
            return cls((ends[0],), ends[1], source.type.size)
        inner = _vector_axis(source)
        # Rows are padded against bank conflicts: by a vector if both sides run along them, else by a word.
        same_direction = not isinstance(op, Transpose) and _vector_axis(result) == inner
        padding = max(1, source.dtype.count_in(16 if same_direction else 4))
        strides, length = _strides((result if isinstance(op, Concat) else source).shape, inner, padding)
        if isinstance(op, Concat):
            axis = op.axis
            starts = np.cumsum([0, *(value.shape[axis] for value in op.operands)]).tolist()
            sources = (place(value, strides, starts[n] * strides[axis]) for n, value in enumerate(op.operands))
            return cls(tuple(sources), place(result, strides), length)
        offset, read = 0, strides
        if isinstance(op, Transpose):
            read = [strides[axis] for axis in op.axes]
        elif isinstance(op, Broadcast):
            read = [stride * (size > 1) for stride, size in zip(strides, source.shape, strict=True)]
        elif isinstance(op, Slice):
            offset = sum(start * stride for start, stride in zip(op.starts, strides, strict=True))
            read = [step * stride for step, stride in zip(op.steps, strides, strict=True)]
        remap = op if isinstance(op, Permute) else None
        return cls((place(source, strides),), replace(place(result, read, offset), remap=remap), length)

    def renaming(self) -> tuple[int, ...] | None:
        """For each register of the result, its number among all the sources' registers."""
        held = np.concatenate([source.places for source in self.sources])
        chosen = []
        for wanted in self.result.places:
            live = wanted >= 0
            thread = int(live.argmax())
            candidates = np.flatnonzero(held[:, thread] == wanted[thread]) if live[thread] else [0]
            match = next((int(number) for number in candidates if ((held[number] == wanted) | ~live).all()), None)
            if match is None:
                return None
            chosen.append(match)
        return tuple(chosen)

    def routes(self) -> list[list[Route]] | None:
        """For each register of the result, if all warps find it within themselves, in one way."""
        held, wanted = np.concatenate([source.places for source in self.sources]), self.result.places
        threads, is_dead = np.arange(held.shape[1]), wanted < 0

        def search(groups: np.ndarray) -> np.ndarray:
            """The flat index in `held` of each wanted place within its thread's group, or -1."""
            keys, asked = ((places + 1 + groups * (self.length + 1)) for places in (held, wanted))
            order = keys.argsort(axis=None, kind="stable")
            found = order[np.minimum(np.searchsorted(keys.ravel()[order], asked), len(order) - 1)]
            return np.where(keys.ravel()[found] == asked, found, -1)

        own, near = search(threads), search(threads // LANES)
        found = np.where(((own >= 0) | is_dead).all(1, keepdims=True), own, near)
        if ((found < 0) & ~is_dead).any():
            return None
        codes = np.where(is_dead, -1, found // len(threads) * LANES + found % LANES).reshape(len(wanted), -1, LANES)
        common = codes.max(1)
        if ((codes != common[:, None]) & (codes >= 0)).any():
            return None
        routes = [_routes(row) for row in common.tolist()]
        return routes if max(map(len, routes)) <= _MOST_ROUTES else None


def _routes(codes: list[int]) -> list[Route]:
    routes = []
    for register in dict.fromkeys(code // LANES for code in codes if code >= 0):
        takers = tuple(int(code // LANES == register) for code in codes)
        moves = {lane ^ code % LANES for lane, code in enumerate(codes) if takers[lane]}
        usual = min(moves)  # for the lanes that do not care
        lanes = tuple(code % LANES if takers[lane] else lane ^ usual for lane, code in enumerate(codes))
        routes.append(Route(register, None if moves == {0} else lanes, takers))
    return routes or [Route(0, None, ())]


def _vector_axis(value: Value) -> int:
    layout = value.type.layout
    first = [digit.axis for digit in layout.digits if digit.stride == 1 and digit.axis is not None] if layout else []
    return first[0] if first else len(value.shape) - 1


def _strides(shape: tuple[int, ...], inner_axis: int, padding: int) -> tuple[list[int], int]:
    strides, length = [0] * len(shape), 1
    for axis in sorted(reversed(range(len(shape))), key=lambda axis: axis != inner_axis):
        strides[axis] = length
        length *= shape[axis]
        if axis == inner_axis and length >= 16:
            length += padding
    return strides, length
