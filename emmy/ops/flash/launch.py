"""Launches attention's kernels on checked views."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import emmy
from emmy.ops.flash import kernels
from emmy.ops.flash.blocks import Blocks, summarise
from emmy.ops.flash.tiling import FEW_ROWS, Problem, Tiling, choose, combined_dims, has_few_rows, padded
from emmy.ops.scheduling import scheduled

Shape = tuple[int, ...]


class Scoring(NamedTuple):
    """`attention`'s options, checked. The mask has all four axes, and a window comes with `causal`."""

    scale: float
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    mask: emmy.View | None = None
    kv_lengths: emmy.View | None = None
    score_mod: Callable[..., Any] | None = None
    blocks: Blocks | None = None  # from `blocks_for`


def launch(
    q: emmy.View,
    k: emmy.View,
    v: emmy.View,
    out: emmy.View,
    lse: emmy.View | None,
    scoring: Scoring,
    tiling: Tiling | None = None,
) -> None:
    """Writes `out` and `lse`. `tiling` overrules the choice, for sweeps."""
    if 0 in out.shape:
        return
    scale, causal, window, softcap, mask, kv_lengths, score_mod, blocks = scoring
    problem = problem_of(q.shape, k.shape, v.shape, scoring)
    if tiling is None:
        tiling = tiling_for(problem, q, q.dtype)
    if blocks is None and _is_summarised(problem, mask) and (has_few_rows(problem) or not tiling.packed):
        blocks = _summary(scoring, tiling)
    only_scaled = softcap is None and score_mod is None and (mask is None or mask.dtype is emmy.bool)
    plan = kernels.Plan(
        rows=tiling.rows,
        keys=tiling.keys,
        key_width=problem.key_width,
        value_width=problem.value_width,
        group=problem.group,
        packed=problem.group if tiling.packed else 1,
        has_few_rows=tiling.packed,
        one_query=problem.queries == 1,
        causal=causal,
        fused=only_scaled and 2.0**-100 < scale <= 1,
        score_mod=score_mod,
    )
    attend = scheduled(kernels.attend, tiling.warps, tiling.stages, tiling.cluster)
    options = *_mask_arrays(mask, blocks, tiling), kv_lengths, scale, softcap, window, tiling.section
    if tiling.splits == 1:
        attend(q, k, v, out, lse, None, *options, plan=plan)
        return
    partials = emmy.empty((tiling.splits, *out.shape), emmy.f32, like=out)
    sums = emmy.empty((tiling.splits, *out.shape[:3], 2), emmy.f32, like=out)
    attend(q, k, v, partials, None, sums, *options, plan=plan)
    splits = 1 << (tiling.splits - 1).bit_length()  # so that a growing cache seldom compiles anew
    dims = combined_dims(splits, problem.value_width)
    kernels.combine(partials, sums, out, lse, scale if plan.fused else None, SPLITS=splits, DIMS=dims)


def problem_of(q: Shape, k: Shape, v: Shape, scoring: Scoring) -> Problem:
    """Shapes alone, and never the values in `kv_lengths`, which a CUDA graph may change between replays."""
    (batch, kv_heads, keys, key_size), mask = k, scoring.mask
    seen, modified = min(keys, scoring.window or keys), not (scoring.softcap is None and scoring.score_mod is None)
    problem = Problem(batch * kv_heads, q[1] // kv_heads, q[2], seen, padded(key_size), padded(v[3]), modified)
    is_in_bits = mask is None or (mask.dtype is emmy.bool and _is_summarised(problem, mask))
    return problem if is_in_bits else problem._replace(modified=True)


def tiling_for(problem: Problem, like: emmy.View, dtype: emmy.DType) -> Tiling:
    """The choice under the current options."""
    options = emmy.current_options(like=like)
    return _choose(problem, options.target, options.accumulate if dtype is emmy.f16 else "fp32")


def blocks_for(q: Shape, k: Shape, v: Shape, dtype: emmy.DType, scoring: Scoring) -> Blocks | None:
    """The summary that `launch` would make for itself."""
    problem, mask = problem_of(q, k, v, scoring), scoring.mask
    if mask is None or 0 in q or not _is_summarised(problem, mask):
        return None
    return _summary(scoring, tiling_for(problem, mask, dtype))


def _is_summarised(problem: Problem, mask: emmy.View | None) -> bool:
    """A bias for each head seldom hides anything. And heads that share a tile must share their blocks."""
    if mask is None or mask.shape[3] == 0:
        return False
    is_shared = mask.shape[1] == 1 or mask.strides[1] == 0
    return is_shared or (mask.dtype is emmy.bool and not (problem.group > 1 and has_few_rows(problem)))


def _summary(scoring: Scoring, tiling: Tiling) -> Blocks:
    assert scoring.mask is not None
    is_alone = not scoring.causal and scoring.kv_lengths is None and scoring.score_mod is None
    return summarise(scoring.mask, _rows_in_a_block(tiling), tiling.keys, is_alone)


def _rows_in_a_block(tiling: Tiling) -> int:
    return FEW_ROWS if tiling.packed else tiling.rows


def _mask_arrays(mask: emmy.View | None, blocks: Blocks | None, tiling: Tiling) -> tuple[emmy.View | None, ...]:
    """The kernel's `mask`, `order` and `bits`, with the axes along which the mask repeats at their full lengths."""
    if mask is None or blocks is None:
        return mask, None, None
    (batch, heads, queries, keys), order, bits = mask.shape, emmy.view(blocks.order), emmy.view(blocks.bits)
    tiles, repeats = emmy.cdiv(queries, _rows_in_a_block(tiling)), mask.strides[2] == 0
    if (order.shape[2], *bits.shape[2:4]) != (1 if repeats else tiles, emmy.cdiv(keys, tiling.keys), tiling.keys // 16):
        raise emmy.EmmyError("`blocks` was made for another call. Give `mask_blocks` this one's shapes and options.")
    order = order.broadcast_to((batch, heads, tiles, *order.shape[3:]))
    if mask.dtype is not emmy.bool:
        return mask, order, None
    return None, order, bits[..., : 1 if repeats else queries].broadcast_to((batch, heads, *bits.shape[2:4], queries))


_choose = functools.lru_cache(maxsize=4096)(choose)
