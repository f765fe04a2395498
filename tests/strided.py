"""Arrays as people make them: sliced, stepped, reversed, transposed, broadcast and offset, with NaN all around."""

import math
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st

import emmy

MARGIN = 64  # elements before and after
# 0xFF is NaN in every float type. Outputs lie in another byte, or a stray copy of that NaN would not show.
AROUND_INPUTS, AROUND_OUTPUTS = 0xFF, 0x7F


class Layout(NamedTuple):
    """How an array is cut from a larger one."""

    order: list  # of its axes in memory, outermost first
    steps: list  # along each axis, with 0 for a broadcast
    margins: list  # at both ends of each axis
    pitch: int  # the innermost axis is padded to a multiple of this

    def extents(self, shape):
        extents = [max(shape[axis] * abs(self.steps[axis]), 1) + 2 * self.margins[axis] for axis in self.order]
        return [*extents[:-1], *(emmy.cdiv(last, self.pitch) * self.pitch for last in extents[-1:])]

    def cut(self, flat, shape):
        """The view before it is broadcast."""
        extents = self.extents(shape)
        view = flat[: math.prod(extents)].reshape(extents).transpose(np.argsort(self.order).tolist())
        view = view[..., *(slice(margin, -margin or None) for margin in self.margins)]
        view = view[..., *(slice(None, None, step or 1) for step in self.steps)]
        return view[..., *(slice(length if step else 1) for length, step in zip(shape, self.steps, strict=True))]


@st.composite
def layouts(draw, rank, written):
    """Half are tidy, with dense rows that start on 16 bytes, since only those can take the fast transports."""
    is_tidy = draw(st.booleans())
    steps = st.sampled_from([1, 1, 1, -1, 2, -3] + ([] if written else [0]))
    order = draw(st.just(list(range(rank))) | st.permutations(range(rank)))
    return Layout(
        order=order,
        steps=[1 if is_tidy and axis == order[-1] else draw(steps) for axis in range(rank)],
        margins=[draw(st.integers(0, 1)) * (8 if is_tidy and axis == order[-1] else 1) for axis in range(rank)],
        pitch=8 if is_tidy else 1,
    )


class Placed:
    """`array` is the view to pass, and `values` a contiguous copy of it.

    For "cuda" it lies in the GPU's memory, since a NumPy array would be staged, and never take the warm launch path.
    """

    def __init__(self, values, layout, shift, around, device):
        self._around = around
        elements = math.prod(layout.extents(values.shape)) + shift + 2 * MARGIN
        self._bytes = np.full(elements * values.itemsize, around, np.uint8)
        self._view = layout.cut(self._bytes.view(values.dtype)[MARGIN + shift :], values.shape)
        if values.size:
            self._view[...] = values[..., *map(slice, self._view.shape)]
        self.array = np.broadcast_to(self._view, values.shape) if 0 in layout.steps else self._view
        self.values = self.array.copy()
        self._tensor = None
        if device == "cuda":
            self._tensor, self.array = _on_gpu(self._bytes, self.array)

    def result(self):
        """What the view holds now, given that every byte around it is as it was."""
        if self._tensor is not None:
            self._bytes[:] = self._tensor.cpu().numpy()
        result = self._view.copy()
        self._view[...] = np.full(result.itemsize, self._around, np.uint8).view(result.dtype)[0]
        assert (self._bytes == self._around).all(), "bytes outside the view were written"
        return result


def _on_gpu(memory, array):
    """A copy of the bytes, and the same view of it: a tensor, or an `emmy.View` where PyTorch could not say it."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    flips = (..., *(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides))
    forward, copy = emmy.view(array)[flips], torch.from_numpy(memory).cuda()
    offset = (forward.address - memory.ctypes.data) // array.itemsize if array.size else 0
    tensor = copy.view(getattr(torch, array.dtype.name)).as_strided(forward.shape, forward.strides, offset)
    return copy, emmy.view(tensor)[flips] if min(array.strides, default=0) < 0 else tensor


def on_host(result):
    """An operator's own f32 result, which is of its first argument's kind."""
    return result if isinstance(result, np.ndarray) else result.cpu().numpy()


def views(data, device, inputs, outputs):
    """Yields the arrays, placed anew each time. Layouts come back in a random order, and at other alignments."""
    arrays = [(np.asarray(x), AROUND_INPUTS) for x in inputs] + [(np.asarray(x), AROUND_OUTPUTS) for x in outputs]
    arrangement = st.tuples(*(layouts(array.ndim, around == AROUND_OUTPUTS) for array, around in arrays))
    first, second = data.draw(arrangement), data.draw(arrangement)
    unshifted = [0] * len(arrays)
    shifted = [data.draw(st.sampled_from([1, 0, 0, 2, 4, 8])) for _ in arrays]
    calls = [(first, unshifted), (first, shifted), (second, unshifted)]
    for chosen, shifts in data.draw(st.permutations(calls * (2 if device == "cuda" else 1))):
        yield [
            Placed(array, layout, shift, around, device)
            for (array, around), layout, shift in zip(arrays, chosen, shifts, strict=True)
        ]
