"""What TMA loads and stores share: an access's tensor maps, and the coordinates of boxes in them."""

from emmy.backend.state import Lowering
from emmy.ir.core import Value
from emmy.ir.launch import TensorMap
from emmy.ir.ops import AsyncLoad, Boxed
from emmy.ir.types import SHORT_AXIS, i32, i64


class Boxes:
    """Axes run: contiguous span, other spans from the tile's last axis back, scalars."""

    def __init__(self, b: Lowering, op: Boxed) -> None:
        self.b, self.op, self.access = b, op, op.access
        array, indices = self.access.array, self.access.indices
        spans = sorted((index.tile_axis, axis) for axis, index in enumerate(indices) if index.tile_axis is not None)
        order = [array.type.contiguous_axis, *(axis for _, axis in reversed(spans)), *reversed(range(len(indices)))]
        self.axes: list[int] = list(dict.fromkeys(order))
        self.origin = [self._coordinate(indices[axis].start) for axis in self.axes]
        ends = [b.scalar(index.limit) if index.limit else b.length(array, axis) for axis, index in enumerate(indices)]
        self.ends = [ends[axis] for axis in self.axes]
        # A map cannot be empty. The host gives it a length of 1 instead, and then no box may touch it.
        filled = b.all(*(b.apply("lt", 0, end) for end in ends))
        outer = min(1, len(indices) - 1)
        self.origin[outer] = b.apply("select", filled, self.origin[outer], 2 * SHORT_AXIS)

    def _coordinate(self, start: Value) -> Value:
        b, fact, far = self.b, self.b.facts[start], 2 * SHORT_AXIS
        if -far <= fact.low and fact.high <= far:
            return b.scalar(start, i32)
        return b.cast(b.clamp(b.scalar(start, i64), -far, far), i32)

    def map(self, rows: int, width: int, is_trimmed: bool = False) -> Value:
        array = self.access.array
        outer = [1 if (axis := self.op.spans[it]) is None else self.op.shape[axis] for it in self.axes[1:]]
        box = [array.dtype.count_in(width), *([rows, *outer[1:]] if len(self.op.shape) == 2 else outer)]
        assert self.op.extents is not None
        extents = [self.op.extents[axis] for axis in self.axes]
        to_tf32 = isinstance(self.op, AsyncLoad) and self.op.to_tf32
        described = TensorMap(self.axes, extents, box, width * (width > 16), to_tf32, is_trimmed)
        return self.b.parameter("tensor_map", array, i64, None, described)

    def at(self, row: Value | int, column: Value | int) -> list[Value]:
        return [*map(self.b.add, self.origin, (column, row)), *self.origin[2:]]

    def room(self, axis: int) -> Value:
        """How far the map reaches past the origin."""
        return self.b.apply("sub", self.end(axis), self.origin[axis])

    def end(self, axis: int) -> Value:
        return self.b.cast(self.b.apply("max", self.ends[axis], 0), i32)
