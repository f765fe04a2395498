"""Which arrays share memory, judged by the spans of their addresses."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from emmy.runtime.arrays.views import View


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
    reach = 0
    for low, high, _ in sorted(spans):
        if low < reach:
            break
        reach = high
    else:  # the usual case, on the launch path
        return ()
    shared = [run for run in overlapping_runs(spans) if len(run) > 1 and any(name in written for name in run)]
    return tuple(sorted(tuple(sorted(run)) for run in shared)) if shared else ()


def span_of(view: View, name: int) -> tuple[int, int, int]:
    low, high = (0, 0) if view.device == "meta" else view.bounds()
    return view.address + low, view.address + high, name
