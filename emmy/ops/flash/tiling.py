"""Chooses attention's tiles and splits from the target's description."""

from typing import Any, NamedTuple

import emmy

FEW_QUERIES, FEW_ROWS = 16, 64  # up to this many queries, or queries times grouped heads, go in small tiles
MOST_SPLITS = 256


class Problem(NamedTuple):
    kv_heads: int  # in the whole batch
    group: int  # query heads for each of them
    queries: int
    keys: int  # the most that one query sees
    key_width: int  # the head sizes, padded
    value_width: int
    modified: bool  # scores meet a cap, a `score_mod` or a tile of a mask, which need registers


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int | None = None
    stages: int | None = None
    cluster: tuple[int, ...] | None = None
    splits: int = 1
    packed: bool = False  # a group's query heads share the rows of a tile
    section: int = 1  # key heads whose tiles are adjacent in the grid's order; it divides their number


def padded(head_size: int) -> int:
    """Whole swizzled rows of 64, and as many for each of the two warpgroups that share a wide head."""
    unit = 64 if head_size <= 256 else 128
    return -(-head_size // unit) * unit


def has_few_rows(problem: Problem) -> bool:
    return problem.queries <= FEW_QUERIES or problem.queries * problem.group <= FEW_ROWS


def choose(problem: Problem, target: Any, accumulate: str) -> Tiling:
    if has_few_rows(problem):
        tiling = _for_few_rows(problem, target)
    elif target.has("wgmma") and accumulate == "fp32":
        tiling = _for_warpgroups(problem, target)
    else:
        tiling = _for_warps(problem, target, hybrid=accumulate != "fp32")
    return tiling._replace(splits=_splits(problem, tiling, target), section=_section(problem, target))


def _for_few_rows(problem: Problem, target: Any) -> Tiling:
    """Bound by memory. Steps are 64 keys, or fewer where shared memory would hold too little of those."""
    room = target.shared_bytes - 2 * 16 * problem.key_width - 8192
    keys = next((n for n in (64, 32) if 2 * n * (problem.key_width + problem.value_width) * 3 // 2 <= room), 16)
    return Tiling(16, keys, warps=4, packed=True)


def _for_warpgroups(problem: Problem, target: Any) -> Tiling:
    width, keys = max(problem.key_width, problem.value_width), 32 if problem.modified else 64
    if width > 256:
        return Tiling(64, keys, warps=8)
    if width > 128:  # 80 keys fit, but spill
        few_tiles = 2 * problem.kv_heads * problem.group * emmy.cdiv(problem.queries, 128) <= target.sms
        return Tiling(64, keys, warps=4) if few_tiles else Tiling(128, keys * 3 // 2 if width <= 192 else keys, warps=8)
    if problem.modified:
        return Tiling(128, 64, warps=8)
    # A third warpgroup hides the softmax of narrow heads, but its taller tiles waste more of a short sequence.
    return Tiling(192, 96, warps=12) if width <= 64 and problem.queries >= 2048 else Tiling(128, 128, warps=8, stages=2)


def _for_warps(problem: Problem, target: Any, hybrid: bool) -> Tiling:
    """These fit 99 KB of shared memory. Hybrid sums and modified scores each need registers of their own."""
    width = max(problem.key_width, problem.value_width)
    if width > 256:
        return Tiling(32, 16, warps=8)
    if width > 128 and hybrid:
        return Tiling(32, 16 if problem.modified else 32, warps=4)
    if width > 128:
        return Tiling(64, 32 if problem.modified else 64, warps=4)
    # The larger tiles leave hybrid no register to spare, so they are kept for the cards that gain by it.
    if hybrid and (problem.modified or target.f16_flops_per_clock == target.f32_flops_per_clock):
        return Tiling(64, 64, warps=8)
    if width > 64 and not problem.modified:
        return Tiling(128, 32, warps=8 if hybrid else 4)
    return Tiling(128, 64, warps=8)


def _splits(problem: Problem, tiling: Tiling, target: Any) -> int:
    """As many as fill the SMs once, less those that would not shorten the longest split."""
    packed = problem.group if tiling.packed else 1
    tiles = problem.kv_heads * problem.group // packed * emmy.cdiv(problem.queries * packed, tiling.rows)
    steps = emmy.cdiv(problem.keys, tiling.keys)
    if steps <= 4:  # the second kernel would cost more than it saves
        return 1
    most = max(1, min(target.sms // tiles, MOST_SPLITS, steps // (2 if tiling.packed else 4)))
    return emmy.cdiv(steps, emmy.cdiv(steps, most))


def _section(problem: Problem, target: Any) -> int:
    """The most key heads whose keys and values stay in L2 together."""
    head_bytes = 2 * max(problem.keys, 1) * (problem.key_width + problem.value_width)
    fitting = min(max(1, target.l2_bytes * 2 // 3 // head_bytes), problem.kv_heads)
    return next(n for n in range(fitting, 0, -1) if problem.kv_heads % n == 0)


def combined_dims(splits: int, value_width: int) -> int:
    """The columns that one block of `combine` takes: few where there are many splits, so that it spreads."""
    return min(value_width, max(32, 4096 // splits))
