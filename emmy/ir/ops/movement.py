"""Operations that rearrange a tile's elements, and the layouts from which and to which each is free."""

from collections.abc import Sequence

import numpy as np

from emmy.ir.core import Effect, Level, Op, Operand, Operands, Value
from emmy.ir.gradient import Differentiable, Gradients, Tile
from emmy.ir.layout import Layout
from emmy.ir.types import i32


class Move(Op):
    """Once it has layouts, it renames each thread's registers, shuffles them, or exchanges through shared memory."""

    effect, result_count = Effect.PURE, 1
    source = Operand()
    renaming: tuple[int, ...] | None = None  # for each register of the result, its number among the operands'
    shuffles: bool = False
    exchanges: bool = False

    def source_layout(self, result: Layout) -> Layout | None:
        """One from which this is free, if there plainly is one."""
        return None

    def result_layout(self, source: Layout) -> Layout | None:
        return None

    @property
    def keeps_axes(self) -> bool:
        """Whether each axis of the source stays one of the result, so that any layout of the result has a source's."""
        return False

    def fits(self) -> bool:
        raise NotImplementedError

    def verify(self) -> None:
        self.require(all(value.dtype is self.result.dtype for value in self.operands), "dtypes differ")
        self.require(self.fits() and all(self.result.shape), "wrong shape")


class Rearrange(Move, Differentiable):
    """A move that shows every element of its one source, and nothing else."""

    @property
    def spreads_infinity(self) -> Sequence[Value]:
        return self.operands

    @property
    def keeps_axes(self) -> bool:
        return True


class Broadcast(Rearrange):
    """From a scalar, or from a tile of the same rank with some lengths 1."""

    kind = "broadcast"

    def source_layout(self, result: Layout) -> Layout:
        shape = self.source.shape
        return result.with_axes(len(shape), lambda axis: axis if shape[axis] > 1 else None)

    def fits(self) -> bool:
        source, result = self.source.shape, self.result.shape
        return not source or (len(source) == len(result) and all(source[i] in (1, n) for i, n in enumerate(result)))

    def gradient(self, grad: Tile, found: Gradients) -> None:
        found.add(self.source, grad)


class Reshape(Rearrange):
    """Row-major. A tile of one element may become a scalar, and back."""

    kind = "reshape"

    def source_layout(self, result: Layout) -> Layout | None:
        shapes = self.result.shape, self.source.shape
        return _across_unit_axes(result, *shapes) or result.reshaped(*shapes)

    def result_layout(self, source: Layout) -> Layout | None:
        shapes = self.source.shape, self.result.shape
        return _across_unit_axes(source, *shapes) or source.reshaped(*shapes)

    @property
    def keeps_axes(self) -> bool:
        return _across_unit_axes(Layout(0, ()), self.source.shape, self.result.shape) is not None

    def fits(self) -> bool:
        return bool(self.source.type.size == self.result.type.size)

    def gradient(self, grad: Tile, found: Gradients) -> None:
        found.add(self.source, grad.reshape(self.source.shape))


class Transpose(Rearrange):
    """As `numpy.transpose`. Of a shared tile, it is the same bytes with the axes swapped."""

    kind = "transpose"
    axes: tuple[int, ...]

    def source_layout(self, result: Layout) -> Layout:
        return result.with_axes(result.rank, self.axes.__getitem__)

    def result_layout(self, source: Layout) -> Layout:
        return source.with_axes(source.rank, self.axes.index)

    def fits(self) -> bool:
        return self.result.shape == tuple(self.source.shape[axis] for axis in self.axes)

    def gradient(self, grad: Tile, found: Gradients) -> None:
        found.add(self.source, grad.transpose(np.argsort(self.axes).tolist()))


class Slice(Move, Differentiable):
    """result[i] = source[starts + i * steps], of the same rank. A step may be negative."""

    kind = "slice"
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def result_layout(self, source: Layout) -> Layout | None:
        layout: Layout | None = source
        for axis, step in enumerate(self.steps):
            layout = layout and (layout.coarsened(axis, abs(step)) or layout)
        return layout and layout.resized(self.result.shape)

    def fits(self) -> bool:
        ends = zip(self.starts, self.steps, self.result.shape, self.source.shape, strict=True)
        return all(0 <= start < size and 0 <= start + step * (count - 1) < size for start, step, count, size in ends)

    def gradient(self, grad: Tile, found: Gradients) -> None:
        runs = zip(self.starts, self.steps, grad.shape, strict=True)
        ends = ((start, start + step * count, step) for start, step, count in runs)
        window = tuple(slice(start, None if stop < 0 else stop, step) for start, stop, step in ends)
        found.add(self.source, found.placed(grad, window, self.source.shape))


class Permute(Move, Differentiable):
    """Along one axis, result[i] = source[(i // repeats * step + start) ^ flip], or the last if that lies beyond."""

    kind = "permute"
    axis: int
    repeats: int = 1
    step: int = 1
    start: int = 0
    flip: int = 0

    def positions(self, own: np.ndarray) -> np.ndarray:
        return np.minimum(self._unclamped(own), self.source.shape[self.axis] - 1)

    def _unclamped(self, own: Tile) -> Tile:
        return (own // self.repeats * self.step + self.start) ^ self.flip

    def source_layout(self, result: Layout) -> Layout | None:
        return result.coarsened(self.axis, self.repeats) if self._divides(self.result, self.source) else None

    def result_layout(self, source: Layout) -> Layout | None:
        return source.coarsened(self.axis, self.step) if self._divides(self.source, self.result) else None

    def _divides(self, longer: Value, shorter: Value) -> bool:
        return shorter.shape[self.axis] == -(-longer.shape[self.axis] // (self.repeats * self.step))

    def fits(self) -> bool:
        shapes = self.source.shape, self.result.shape
        return len({shape[: self.axis] + shape[self.axis + 1 :] for shape in shapes}) == 1

    def gradient(self, grad: Tile, found: Gradients) -> None:
        """Each position collects the few that read it. The last also has all that would have read beyond it."""
        axis, length, count = self.axis, self.source.shape[self.axis], grad.shape[self.axis]
        only_flips = (self.repeats, self.step, self.start, count) == (1, 1, 0, length)
        if only_flips and length % (1 << self.flip.bit_length()) == 0:
            return found.add(self.source, found.flipped(grad, axis, self.flip))
        places = found.positions(length, axis, grad.ndim, i32)
        run, rest = divmod((places ^ self.flip) - self.start, self.step)
        for repeat in range(min(self.repeats, count)):
            readers = found.where((rest == 0) & (run >= 0), run * self.repeats + repeat, -1)
            found.add(self.source, found.taken(grad, readers, axis))
        if self._unclamped(np.arange(count)).max() >= length:
            is_beyond = self._unclamped(found.positions(count, axis, grad.ndim, i32)) >= length
            beyond = grad.sum(axis, keepdims=True, where=is_beyond)
            found.add(self.source, found.where(places == length - 1, beyond, 0.0))


class Concat(Move, Differentiable):
    kind = "concat"
    others = Operands()
    axis: int

    def source_layout(self, result: Layout) -> Layout | None:
        return result.resized(self.source.shape)

    def result_layout(self, source: Layout) -> Layout | None:
        return source.resized(self.result.shape)

    def fits(self) -> bool:
        axis, shapes = self.axis, [value.shape for value in (*self.operands, self.result)]
        across = {shape[:axis] + shape[axis + 1 :] for shape in shapes}
        return len(across) == 1 and shapes[-1][axis] == sum(shape[axis] for shape in shapes[:-1])

    def gradient(self, grad: Tile, found: Gradients) -> None:
        before, start = (slice(None),) * self.axis, 0
        for part in self.operands:
            found.add(part, grad[*before, start : (start := start + part.shape[self.axis])])


class Convert(Move):
    """The same tile in another layout."""

    kind, level, effect = "convert", Level.SCHEDULED, Effect.ORDERED
    from_first_copy: bool = False  # of the threads that hold copies of an element, only the first has its value

    def fits(self) -> bool:
        return self.source.shape == self.result.shape


def _across_unit_axes(layout: Layout, old: tuple[int, ...], new: tuple[int, ...]) -> Layout | None:
    before, after = ([axis for axis, length in enumerate(shape) if length > 1] for shape in (old, new))
    if [old[axis] for axis in before] != [new[axis] for axis in after]:
        return None
    return layout.with_axes(len(new), dict(zip(before, after, strict=True)).get)
