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
    element_bytes: int = 2  # of an operand
    looks_up: bool = False  # segments or pages, which need a few registers
    is_invariant: bool = False  # a row's bits may follow only from the head sizes and the dtype
    sees_all: bool = False  # every tile goes through all the keys


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int | None = None
    stages: int | None = None
    cluster: tuple[int, ...] | None = None
    splits: int = 1
    packed: bool = False  # a group's query heads share the rows of a tile
    section: int = 1  # key heads whose tiles are adjacent in the grid's order; it divides their number


class BackwardTilings(NamedTuple):
    queries: Tiling
    keys: Tiling  # its `splits` are parts of a group's query heads
    mask: Tiling
    is_joint: bool  # one launch holds the sums of both the keys' and the values' gradients


def padded(head_size: int) -> int:
    """Whole swizzled rows of 64, and as many for each of the two warpgroups that share a wide head."""
    unit = 128 if 256 < head_size <= 512 else 64
    return -(-head_size // unit) * unit


def has_few_rows(problem: Problem) -> bool:
    return problem.queries <= FEW_QUERIES or problem.queries * problem.group <= FEW_ROWS


def tiles_in(problem: Problem, rows: int, is_packed: bool = False) -> int:
    """Of that many rows each, before the keys are split."""
    packed = problem.group if is_packed else 1
    return problem.kv_heads * problem.group // packed * emmy.cdiv(problem.queries * packed, rows)


def choose(problem: Problem, target: Any, accumulate: str) -> Tiling:
    if problem.element_bytes > 2:
        tiling = _for_f32(problem)
    elif has_few_rows(problem):
        tiling = _for_few_rows(problem, target)
    elif target.has("wgmma") and accumulate == "fp32":
        tiling = _for_warpgroups(problem, target)
    else:
        tiling = _for_warps(problem, target, hybrid=accumulate != "fp32")
    if problem.is_invariant:
        return tiling._replace(keys=_fixed_step(problem), section=_section(problem, target))
    return tiling._replace(splits=_splits(problem, tiling, target), section=_section(problem, target))


def _fixed_step(problem: Problem) -> int:
    """One that fits every tile, with or without a mask."""
    width = max(problem.key_width, problem.value_width) * problem.element_bytes // 2
    return 64 if width <= 128 and problem.element_bytes == 2 else 32 if width <= 256 else 16


def _for_few_rows(problem: Problem, target: Any) -> Tiling:
    """Bound by memory. Steps are 64 keys, or fewer where shared memory would hold too little of those."""
    room = target.shared_bytes - 2 * 16 * problem.key_width - 8192
    keys = next((n for n in (64, 32) if 2 * n * (problem.key_width + problem.value_width) * 3 // 2 <= room), 16)
    return Tiling(16, keys, warps=4, packed=True)


def _for_f32(problem: Problem) -> Tiling:
    """Its operands take twice the room, and by default its products are FMAs."""
    width = max(problem.key_width, problem.value_width)
    if has_few_rows(problem):
        return Tiling(16, 32 if width <= 128 else 16, warps=4, packed=True)
    return Tiling(64 if width <= 128 else 32 if width <= 256 else 16, 32 if width <= 128 else 16, warps=8)


def _for_warpgroups(problem: Problem, target: Any) -> Tiling:
    width, keys = max(problem.key_width, problem.value_width), 32 if problem.modified else 64
    if width > 256:
        return Tiling(64, keys if width <= 512 else 32, warps=8)
    if width > 128:  # 80 keys fit, but spill
        few_tiles = 2 * tiles_in(problem, 128) <= target.sms
        return Tiling(64, keys, warps=4) if few_tiles else Tiling(128, keys * 3 // 2 if width <= 192 else keys, warps=8)
    if problem.modified or (problem.looks_up and width > 64):
        return Tiling(128, 64, warps=8)
    has_waves = tiles_in(problem, 128) > target.sms  # to repay a compile
    if width <= 64 and problem.sees_all and has_waves and not problem.looks_up:
        return min(_NARROW_STEPS, key=lambda tiling: _narrow_time(problem, tiling, target))
    # A third warpgroup hides the softmax of narrow heads, but its taller tiles waste more of a short sequence.
    return Tiling(192, 96, warps=12) if width <= 64 and problem.queries >= 2048 else Tiling(128, 128, warps=8, stages=2)


# For heads of up to 64: the time of one step, in units of a tile's start and end. They were fitted on an H200.
_NARROW_STEPS = {
    Tiling(128, 128, warps=8, stages=2): 0.86,
    Tiling(128, 208, warps=8, stages=2): 1.42,
    Tiling(192, 96, warps=12): 0.95,
    Tiling(192, 128, warps=12): 1.19,
}


def _narrow_time(problem: Problem, tiling: Tiling, target: Any) -> float:
    waves = emmy.cdiv(tiles_in(problem, tiling.rows), target.sms)
    return waves * (1 + emmy.cdiv(problem.keys, tiling.keys) * _NARROW_STEPS[tiling])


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
    if width > 64 and not (problem.modified or problem.looks_up or problem.is_invariant):
        return Tiling(128, 32, warps=8 if hybrid else 4)
    return Tiling(128, 64, warps=8)


def _splits(problem: Problem, tiling: Tiling, target: Any) -> int:
    """As many as fill the SMs once, less those that would not shorten the longest split."""
    tiles = tiles_in(problem, tiling.rows, tiling.packed)
    steps = emmy.cdiv(problem.keys, tiling.keys)
    if steps <= 4:  # the second kernel would cost more than it saves
        return 1
    most = max(1, min(target.sms // tiles, MOST_SPLITS, steps // (2 if tiling.packed else 4)))
    return emmy.cdiv(steps, emmy.cdiv(steps, most))


def _section(problem: Problem, target: Any) -> int:
    """The most key heads whose keys and values stay in L2 together."""
    head_bytes = problem.element_bytes * max(problem.keys, 1) * (problem.key_width + problem.value_width)
    fitting = min(max(1, target.l2_bytes * 2 // 3 // head_bytes), problem.kv_heads)
    return next(n for n in range(fitting, 0, -1) if problem.kv_heads % n == 0)


class _Row(NamedTuple):
    """For the tiles of queries and those of keys: how many of their own, a step along the others, and the warps."""

    widest_head: int
    queries: tuple[int, int, int]
    keys: tuple[int, int, int]
    is_joint: bool = True


# A tile holds two operands, a sum as wide as a head, and two blocks of scores. A joint tile of keys holds two sums.
_BY_WARPGROUPS = (
    _Row(64, (128, 128, 8), (192, 48, 12)),
    _Row(128, (128, 64, 8), (128, 48, 8)),
    _Row(192, (128, 64, 8), (128, 64, 8), is_joint=False),
    _Row(256, (64, 64, 4), (64, 48, 8)),
    _Row(576, (64, 16, 8), (64, 16, 8), is_joint=False),
)
_BY_WARPS = (
    _Row(64, (128, 64, 8), (128, 64, 8)),
    _Row(128, (128, 32, 8), (128, 16, 8)),
    _Row(256, (64, 16, 8), (64, 16, 8), is_joint=False),
    _Row(576, (16, 16, 4), (16, 16, 4), is_joint=False),
)
_IN_F32 = (
    _Row(64, (64, 32, 8), (64, 32, 8)),
    _Row(128, (32, 32, 8), (32, 32, 8)),
    _Row(256, (16, 16, 8), (16, 16, 8)),
    _Row(576, (8, 16, 8), (8, 16, 8), is_joint=False),
)


def choose_backward(problem: Problem, keys: int, target: Any) -> BackwardTilings:
    width = max(problem.key_width, problem.value_width)
    table = _IN_F32 if problem.element_bytes > 2 else _BY_WARPGROUPS if target.has("wgmma") else _BY_WARPS
    row = next(row for row in table if width <= row.widest_head)
    (own_queries, key_step, query_warps), (own_keys, query_step, key_warps) = row.queries, row.keys
    if problem.modified:
        key_step, query_step = (max(16, step // 32 * 16) for step in (key_step, query_step))
    section, tiles = _section(problem, target), problem.kv_heads * emmy.cdiv(keys, own_keys)
    # Causal tiles differ in length, so it takes about two for each SM to keep them all busy.
    divisors = (n for n in range(1, problem.group) if problem.group % n == 0)
    parts = next((n for n in divisors if n * tiles >= 2 * target.sms), problem.group)
    parts = 1 if problem.is_invariant else parts
    side = next((n for n in (64, 32) if n * width * problem.element_bytes <= 8192), 16)
    return BackwardTilings(
        queries=Tiling(own_queries, key_step, query_warps, section=section),
        keys=Tiling(query_step, own_keys, key_warps, splits=parts, section=section),
        mask=Tiling(side, side, warps=8 if side == 64 else 4),
        is_joint=row.is_joint,
    )


def combined_dims(splits: int, value_width: int) -> int:
    """The columns that one block of `combine` takes: few where there are many splits, so that it spreads."""
    return min(value_width, max(32, 4096 // splits))
