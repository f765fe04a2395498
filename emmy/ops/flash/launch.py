"""Launches attention's kernels on checked views."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import emmy
from emmy.ops.flash import kernels
from emmy.ops.flash.tiling import Problem, Tiling, choose, combined_dims, padded
from emmy.ops.scheduling import scheduled


class Scoring(NamedTuple):
    """`attention`'s options, checked. The mask has all four axes, and a window comes with `causal`."""

    scale: float
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    mask: emmy.View | None = None
    kv_lengths: emmy.View | None = None
    score_mod: Callable[..., Any] | None = None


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
    scale, causal, window, softcap, mask, kv_lengths, score_mod = scoring
    problem = problem_of(q, k, v, scoring)
    if tiling is None:
        tiling = tiling_for(problem, q)
    only_scaled = softcap is None and score_mod is None and (mask is None or mask.dtype is emmy.bool)
    plan = kernels.Plan(
        rows=tiling.rows,
        keys=tiling.keys,
        key_width=problem.key_width,
        value_width=problem.value_width,
        group=problem.group,
        packed=problem.group if tiling.packed else 1,
        one_query=problem.queries == 1,
        causal=causal,
        fused=only_scaled and 2.0**-100 < scale <= 1,
        score_mod=score_mod,
    )
    attend = scheduled(kernels.attend, tiling.warps, tiling.stages, tiling.cluster)
    options = mask, kv_lengths, scale, softcap, window, tiling.section
    if tiling.splits == 1:
        attend(q, k, v, out, lse, None, *options, plan=plan)
        return
    partials = emmy.empty((tiling.splits, *out.shape), emmy.f32, like=out)
    sums = emmy.empty((tiling.splits, *out.shape[:3], 2), emmy.f32, like=out)
    attend(q, k, v, partials, None, sums, *options, plan=plan)
    splits = 1 << (tiling.splits - 1).bit_length()  # so that a growing cache seldom compiles anew
    dims = combined_dims(splits, problem.value_width)
    kernels.combine(partials, sums, out, lse, scale if plan.fused else None, SPLITS=splits, DIMS=dims)


def problem_of(q: emmy.View, k: emmy.View, v: emmy.View, scoring: Scoring) -> Problem:
    """Shapes alone, and never the values in `kv_lengths`, which a CUDA graph may change between replays."""
    batch, kv_heads, keys, key_size = k.shape
    modified = not (scoring.mask is None and scoring.softcap is None and scoring.score_mod is None)
    seen = min(keys, scoring.window or keys)
    group = q.shape[1] // kv_heads
    return Problem(batch * kv_heads, group, q.shape[2], seen, padded(key_size), padded(v.shape[3]), modified)


def tiling_for(problem: Problem, q: emmy.View) -> Tiling:
    """The choice under the current options."""
    options = emmy.current_options(like=q)
    return _choose(problem, options.target, options.accumulate if q.dtype is emmy.f16 else "fp32")


_choose = functools.lru_cache(maxsize=4096)(choose)
