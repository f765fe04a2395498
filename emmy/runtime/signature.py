"""The part of a call that decides the generated code: types, layouts, alignment and overlap, but no length."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from emmy.ir.types import SHORT_AXIS, ArrayType
from emmy.runtime.views import View

MAX_ALIGNMENT = 16


def array_type(view: View, alias_group: int) -> ArrayType:
    shape, size, contiguous = view.shape, view.dtype.bytes, _contiguous_axis(view)
    lengths = (None,) * len(shape)
    long_axes = max(shape, default=0) > SHORT_AXIS
    if 0 in shape:  # no element is ever reached, so any layout will do
        return ArrayType(view.dtype, lengths, contiguous, MAX_ALIGNMENT, alias_group, long_axes=long_axes)
    strides = {axis: stride for axis, stride in enumerate(view.strides) if shape[axis] > 1}
    pitches = [stride * size for axis, stride in strides.items() if axis != contiguous]
    return ArrayType(
        view.dtype,
        lengths,
        contiguous,
        alignment=math.gcd(MAX_ALIGNMENT, view.address, *pitches),
        alias_group=alias_group,
        forward_strides=all(0 < stride * size < 1 << 40 for stride in strides.values()),
        wide_offsets=sum(abs(stride) * (shape[axis] - 1) for axis, stride in strides.items()) >= 1 << 31,
        long_axes=long_axes,
    )


def _contiguous_axis(view: View) -> int | None:
    """An axis of length 1 can always serve. Its stride tells which axis a longer array of this layout would have."""
    is_empty = 0 in view.shape
    ranked = [
        (stride == 1, stride == 1 and length > 1, axis)
        for axis, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True))
        if stride == 1 or length == 1 or is_empty
    ]
    return max(ranked)[-1] if ranked else None


def overlaps_itself(view: View) -> bool:
    """False for whatever slicing, transposing and reshaping can make of a dense array."""
    if 0 in view.shape:
        return False
    reach = 0
    for stride, length in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if length > 1 and stride <= reach:
            return True
        reach += stride * (length - 1)
    return False


def overlapping_runs(spans: Sequence[tuple[int, int, int]]) -> list[list[int]]:
    """Sorts (first byte, end, name) triples into groups of names whose memory may overlap."""
    runs: list[list[int]] = []
    reach = 0
    for low, high, name in sorted(spans):
        if low == high:
            continue
        if not runs or low >= reach:
            runs.append([])
        runs[-1].append(name)
        reach = max(reach, high)
    return runs


def alias_groups(spans: Sequence[tuple[int, int, int]], written: Collection[int]) -> tuple[tuple[int, ...], ...]:
    """The groups that matter: those of several arrays, one of which is written."""
    shared = [run for run in overlapping_runs(spans) if len(run) > 1 and any(name in written for name in run)]
    return tuple(sorted(tuple(sorted(run)) for run in shared)) if shared else ()


def span_of(view: View, name: int) -> tuple[int, int, int]:
    low, high = (0, 0) if view.device == "meta" else view.bounds()
    return view.address + low, view.address + high, name
