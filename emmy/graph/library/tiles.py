"""How the grid of a kernel of products is laid out, where it is more than one matrix."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import emmy
from emmy import Array

_HEIGHTS = (8, 16, 32, 64, 128)
_SPREAD_OF_GROUPS = 1.25  # a tile should hold a group that is this much above the average


def side_by_side(BN: int, *widths: int) -> list[int]:
    """Where each product starts among the grid's columns, and where the last ends. No tile straddles two."""
    return [0, *itertools.accumulate(emmy.cdiv(width, BN) * BN for width in widths)]


def by_groups(kernel: emmy.Kernel, rows: int) -> Callable[..., None]:
    """Where runs of rows meet matrices of their own. It takes the runs' ends, and passes on their plan."""

    def launch(ends: Any, *arguments: Any) -> None:
        groups = min(ends.shape[0], max(rows, 1))
        height = next((it for it in _HEIGHTS if it >= _SPREAD_OF_GROUPS * rows / groups), _HEIGHTS[-1])
        plan = emmy.empty((min(rows, rows // height + groups + 1), 3), emmy.i32, like=ends)
        _plan_groups(ends, plan, rows, BM=height)
        kernel(plan, *arguments, BM=height)

    return launch


@emmy.kernel
def _plan_groups(ends: Array, plan: Array, rows: emmy.Tile, *, BM: int) -> None:
    """plan[t] is tile t's group, first row and end. Rows past the last group get one that is not there: zeros."""
    groups = emmy.arange(emmy.static(ends.shape[0]) + 1)
    begins, stops = (
        emmy.clip(emmy.load(ends, at, fill=fill), 0, rows) for at, fill in ((groups - 1, 0), (groups, rows))
    )
    tiles = emmy.cdiv(emmy.maximum(stops - begins, 0), BM).to(emmy.i32)
    later = emmy.cumsum(tiles, 0).to(emmy.i32)
    for slots in emmy.grid(plan.shape[0], tile=8):
        left = later - slots.index.to(emmy.i32)[:, None]
        is_its = (left > 0) & (left <= tiles)
        for field, values in enumerate((groups, begins + (tiles - left) * BM, stops)):
            plan[slots, field] = emmy.where(is_its, values.to(emmy.i32), 0).max(1)
