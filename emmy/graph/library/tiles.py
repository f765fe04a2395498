"""Launches a kernel of products with the tile that the library's cost model likes for these lengths."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import emmy
from emmy import Array
from emmy.ops.gemm import TUNED_TILINGS, typical_rows
from emmy.ops.tiling import Problem, Tiling, estimate, ranked

# A tile that a kernel already has is kept if it loses no more than this, or takes no longer than a launch does.
_TOLERATED_LOSS, _LAUNCH_CLOCKS = 1.03, 6000
_FULL_OF_F16_SUMS = 256 * 128  # a tile whose two sums leave registers for one bare product, and nothing more
_SPREAD_OF_GROUPS = 1.25  # a tile should hold a group that is this much above the average


def side_by_side(BN: int, *widths: int) -> list[int]:
    """Where each product starts among the grid's columns, and where the last ends. No tile straddles two."""
    return [0, *itertools.accumulate(emmy.cdiv(width, BN) * BN for width in widths)]


class Work(NamedTuple):
    """What a kernel multiplies. Its first argument is the left operand."""

    m: int
    k: int
    n: tuple[int, ...]  # the width of each product that lies side by side
    layout: str  # with a T for an operand that is transposed
    batch: int = 1
    sums: int = 1  # that share a tile of the result
    epilogue: bool = False


def tiled(kernel: emmy.Kernel, **facts: Any) -> Callable[..., None]:
    """The kernel with `BM`, `BN`, `BK` and its cluster set. The facts are those of `Work`."""
    return lambda *arguments: _launcher(kernel, arguments[0], Work(**facts), is_grouped=False)(*arguments)


def tiled_by_groups(kernel: emmy.Kernel, **facts: Any) -> Callable[..., None]:
    """As `tiled`, where runs of rows meet matrices of their own. It takes the runs' ends, and passes on their plan."""
    work, m = Work(**facts), facts["m"]

    def launch(ends: Any, *arguments: Any) -> None:
        groups = min(ends.shape[0], max(m, 1))
        typical = work._replace(batch=groups, m=int(_SPREAD_OF_GROUPS * m / groups))
        planned = _launcher(kernel, arguments[0], typical, is_grouped=True)
        height = planned.keywords["BM"]
        plan = emmy.empty((min(m, m // height + groups + 1), 3), emmy.i32, like=ends)
        _plan_groups(ends, plan, m, BM=height)
        planned(plan, *arguments)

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


class _Choices:
    def __init__(self) -> None:
        self.launchers: dict[Any, functools.partial[None]] = {}
        self.compiled: dict[Any, dict[Tiling, emmy.Kernel]] = {}


_choices: weakref.WeakKeyDictionary[emmy.Kernel, _Choices] = weakref.WeakKeyDictionary()


def _launcher(kernel: emmy.Kernel, left: Any, work: Work, is_grouped: bool) -> functools.partial[None]:
    choices, options = _choices.setdefault(kernel, _Choices()), emmy.current_options(like=left)
    dtype, sums, widths = emmy.view(left).dtype, work.sums, work.n
    rows = typical_rows(work.m) if work.layout[0] == "N" else work.m
    sizes = max(rows, 1), sums * sum(widths) or 1, max(work.k, 1), work.batch
    is_tf32 = options.f32_products == "tf32" and dtype is emmy.f32
    problem = Problem(*sizes, dtype, dtype, work.layout[0] == "N", work.layout[1] == "T", is_tf32)
    if (key := (problem, widths, options)) in choices.launchers:
        return choices.launchers[key]
    is_f16 = options.accumulate != "fp32" and dtype is emmy.f16

    def clocks(tiling: Tiling) -> float:
        padded = dataclasses.replace(problem, n=sums * side_by_side(tiling.bn // sums, *widths)[-1] or 1)
        return estimate(padded, tiling, options.target, is_f16)

    every = ranked(problem, options.target, options.accumulate)
    tilings = sorted((_clustered(it, work, is_grouped) for it in every if _suits(it, work, is_f16)), key=clocks)
    if options.tune and not is_grouped:
        configurations = [_constants(it, sums) | {"cluster": it.cluster} for it in tilings[:TUNED_TILINGS]]
        launcher = functools.partial(emmy.autotune(configurations, key=lambda *_: problem)(emmy.kernel(kernel)))
    else:
        compiled = choices.compiled.setdefault((options, dtype, problem.is_aligned), {})
        best = min(compiled, key=clocks, default=tilings[0])
        best = best if clocks(best) <= max(_TOLERATED_LOSS * clocks(tilings[0]), _LAUNCH_CLOCKS) else tilings[0]
        if best not in compiled:
            compiled[best] = emmy.kernel(kernel, cluster=best.cluster)
        launcher = functools.partial(compiled[best], **_constants(best, sums))
    return choices.launchers.setdefault(key, launcher)


def _suits(tiling: Tiling, work: Work, is_f16: bool) -> bool:
    """None splits K, so they all give the same bits."""
    if is_f16 and tiling.bm * tiling.bn >= _FULL_OF_F16_SUMS and (work.epilogue or len(work.n) > 1):
        return False
    # Each of two sums reads the left operand from shared memory again, so a wide pair must be the widest.
    return tiling.splits == 1 and (work.sums == 1 or tiling.bn <= 128 or tiling.bn == 256)


def _clustered(tiling: Tiling, work: Work, is_grouped: bool) -> Tiling:
    """Blocks cannot share a load if they may belong to different groups or products."""
    is_apart = is_grouped or (len(work.n) > 1 and tiling.cluster == (1, 2))
    return dataclasses.replace(tiling, cluster=None) if is_apart else tiling


def _constants(tiling: Tiling, sums: int) -> dict[str, Any]:
    return dict(BM=tiling.bm, BN=tiling.bn // sums, BK=tiling.bk)
