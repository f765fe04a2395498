"""Launches attention's kernels on checked views."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import emmy
from emmy import View
from emmy.ops.flash import kernels
from emmy.ops.flash.blocks import Blocks, summarise
from emmy.ops.flash.mending import mend
from emmy.ops.flash.origins import origins_of
from emmy.ops.flash.plan import Given, Plan
from emmy.ops.flash.segments import reach_of
from emmy.ops.flash.tiling import FEW_ROWS, Problem, Tiling, choose, combined_dims, has_few_rows, padded, tiles_in
from emmy.ops.scheduling import scheduled

Shape = tuple[int, ...]


class Scoring(NamedTuple):
    """`attention`'s options, checked. The mask has all four axes, and a window comes with `causal`."""

    scale: float
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    mask: View | None = None
    kv_lengths: View | None = None
    score_mod: Callable[..., Any] | None = None
    blocks: Blocks | None = None  # from `blocks_for`
    segment_ids: tuple[View, View] | None = None
    page_table: View | None = None
    sinks: View | None = None
    dropout: float | None = None
    seed: int | View | None = None
    k_scale: float | View | None = None
    v_scale: float | View | None = None
    score_args: tuple[View, ...] = ()
    hide_nans: bool = False  # in the backward pass
    mends: bool = False  # the forward pass keeps hidden NaNs out
    is_invariant: bool = False  # the option `batch_invariant`

    @property
    def is_mask_alone(self) -> bool:
        """Whether nothing else changes or hides a score."""
        return not self.causal and self.kv_lengths is None and self.score_mod is None and self.segment_ids is None


def launch(
    q: View, k: View, v: View, out: View, lse: View | None, scoring: Scoring, tiling: Tiling | None = None
) -> None:
    """Writes `out` and `lse`. `tiling` overrules the choice, for sweeps."""
    if 0 in out.shape:
        return
    problem, blocks = problem_of(q.shape, k.shape, v.shape, q.dtype, scoring), scoring.blocks
    if tiling is None:
        tiling = tiling_for(problem, q, q.dtype)
    if blocks is None and is_summarised(problem, scoring.mask) and (has_few_rows(problem) or not tiling.packed):
        blocks = _summary(scoring, tiling)
    plan = plan_of(problem, tiling, scoring)
    # The check makes a tile's warps meet. In one wave that costs less than another kernel, and in more it costs more.
    tiles = tiles_in(problem, tiling.rows, tiling.packed)
    has_no_summary = scoring.mask is None and scoring.segment_ids is None
    mends_itself = scoring.mends and has_no_summary and tiling.splits == 1 and tiles <= emmy.target(like=q).sms
    attend = scheduled(kernels.attend, tiling.warps, tiling.stages, tiling.cluster)
    given = given_of(scoring, blocks, _rows_in_a_block(tiling), tiling.keys, tiling.section)
    if scoring.is_invariant and scoring.mask is not None and scoring.page_table is None and k.shape[2]:
        given = given._replace(origins=origins_of(scoring.mask))
    options = given.flat()
    if tiling.splits == 1:
        attend(q, k, v, out, lse, None, *options, plan=plan._replace(mends=mends_itself))
    else:
        partials = emmy.empty((tiling.splits, *out.shape), emmy.f32, like=out)
        sums = emmy.empty((tiling.splits, *out.shape[:3], 2), emmy.f32, like=out)
        attend(q, k, v, partials, None, sums, *options, plan=plan)
        splits = 1 << (tiling.splits - 1).bit_length()  # so that a growing cache seldom compiles anew
        dims, fused_scale = combined_dims(splits, problem.value_width), scoring.scale if plan.fused else None
        kernels.combine(partials, sums, out, lse, fused_scale, scoring.sinks, SPLITS=splits, DIMS=dims)
    if scoring.mends and not mends_itself:
        mend(q, k, v, out, lse, *given_of(scoring, None, None, plan.keys, 1).flat(), plan=plan)


def dense_shape(q: Shape, k: Shape, scoring: Scoring) -> Shape:
    """That which keys or values would have without pages."""
    return k if scoring.page_table is None else (q[0], k[1], scoring.page_table.shape[1] * k[2], k[3])


def problem_of(q: Shape, k: Shape, v: Shape, dtype: emmy.DType, scoring: Scoring) -> Problem:
    """Shapes alone, and never the values in `kv_lengths`, which a CUDA graph may change between replays."""
    (batch, kv_heads, keys, key_size), mask = dense_shape(q, k, scoring), scoring.mask
    modified = not (scoring.softcap is None and scoring.score_mod is None and scoring.dropout is None)
    looks_up = scoring.segment_ids is not None or scoring.page_table is not None
    sizes = q[2], min(keys, scoring.window or keys), padded(key_size), padded(v[3])
    problem = Problem(
        batch * kv_heads, q[1] // kv_heads, *sizes, modified, dtype.bits // 8, looks_up, scoring.is_invariant
    )
    problem = problem._replace(sees_all=scoring.is_mask_alone and mask is None and not scoring.is_invariant)
    is_in_bits = mask is None or (mask.dtype is emmy.bool and is_summarised(problem, mask))
    return problem if is_in_bits else problem._replace(modified=True)


def tiling_for(problem: Problem, like: View, dtype: emmy.DType) -> Tiling:
    """The choice under the current options."""
    options = emmy.current_options(like=like)
    return _choose(problem, options.target, options.accumulate if dtype is emmy.f16 else "fp32")


def plan_of(problem: Problem, tiling: Tiling, scoring: Scoring) -> Plan:
    is_added = scoring.mask is not None and scoring.mask.dtype is not emmy.bool
    only_scaled = scoring.softcap is None and scoring.score_mod is None and scoring.k_scale is None and not is_added
    only_scaled &= not scoring.is_invariant  # a batch may have an added mask where one sequence has none
    return Plan(
        rows=tiling.rows,
        keys=tiling.keys,
        key_width=problem.key_width,
        value_width=problem.value_width,
        group=problem.group,
        packed=problem.group if tiling.packed else 1,
        has_few_rows=tiling.packed,
        one_query=problem.queries == 1,
        causal=scoring.causal,
        # In f32, the gradients would show the rounding of the log-sum-exp in powers of two.
        fused=only_scaled and 2.0**-100 < scoring.scale <= 1 and problem.element_bytes == 2,
        score_mod=scoring.score_mod,
        has_fixed_steps=scoring.is_invariant,
    )


def given_of(scoring: Scoring, blocks: Blocks | None, rows: int | None, keys: int, section: int) -> Given:
    """For blocks of this many rows and keys. With no number of rows, the segments are not summarised."""
    q_ids, k_ids = scoring.segment_ids or (None, None)
    reach = None if scoring.segment_ids is None or rows is None else reach_of(*scoring.segment_ids, rows)
    mask, order, bits = _mask_arrays(scoring.mask, blocks, rows, keys)
    made = dict(mask=mask, order=order, bits=bits, q_ids=q_ids, k_ids=k_ids, reach=reach, origins=None, section=section)
    return Given._make(made[name] if name in made else getattr(scoring, name) for name in Given._fields)


def blocks_for(q: Shape, k: Shape, v: Shape, dtype: emmy.DType, scoring: Scoring) -> Blocks | None:
    """The summary that `launch` would make for itself."""
    problem, mask = problem_of(q, k, v, dtype, scoring), scoring.mask
    if mask is None or 0 in q or not is_summarised(problem, mask):
        return None
    return _summary(scoring, tiling_for(problem, mask, dtype))


def is_summarised(problem: Problem, mask: View | None) -> bool:
    """A bias for each head seldom hides anything. And heads that share a tile must share their blocks."""
    if mask is None or mask.shape[3] == 0 or problem.is_invariant:  # fixed steps need not lie on the blocks
        return False
    is_shared = mask.shape[1] == 1 or mask.strides[1] == 0
    return is_shared or (mask.dtype is emmy.bool and not (problem.group > 1 and has_few_rows(problem)))


def _summary(scoring: Scoring, tiling: Tiling) -> Blocks:
    assert scoring.mask is not None
    return summarise(scoring.mask, _rows_in_a_block(tiling), tiling.keys, scoring.is_mask_alone)


def _rows_in_a_block(tiling: Tiling) -> int:
    return FEW_ROWS if tiling.packed else tiling.rows


def _mask_arrays(mask: View | None, blocks: Blocks | None, rows: int | None, step: int) -> tuple[View | None, ...]:
    """The kernel's `mask`, `order` and `bits`, with the axes along which the mask repeats at their full lengths."""
    if mask is None or blocks is None or rows is None:
        return mask, None, None
    (batch, heads, queries, keys), order, bits = mask.shape, emmy.view(blocks.order), emmy.view(blocks.bits)
    tiles, repeats = emmy.cdiv(queries, rows), mask.strides[2] == 0
    if (order.shape[2], *bits.shape[2:4]) != (1 if repeats else tiles, emmy.cdiv(keys, step), step // 16):
        raise emmy.EmmyError("`blocks` was made for another call. Give `mask_blocks` this one's shapes and options.")
    order = order.broadcast_to((batch, heads, tiles, *order.shape[3:]))
    if mask.dtype is not emmy.bool:
        return mask, order, None
    return None, order, bits[..., : 1 if repeats else queries].broadcast_to((batch, heads, *bits.shape[2:4], queries))


_choose = functools.lru_cache(maxsize=4096)(choose)
