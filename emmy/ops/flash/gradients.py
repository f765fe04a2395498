"""Launches the backward pass's kernels on checked views."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import emmy
from emmy import View
from emmy.ops.flash import backward
from emmy.ops.flash.blocks import summarise
from emmy.ops.flash.launch import Scoring, dense_shape, given_of, is_summarised, plan_of, problem_of
from emmy.ops.flash.plan import Plan
from emmy.ops.flash.tiling import BackwardTilings, Problem, Tiling, choose_backward
from emmy.ops.scheduling import scheduled

_SUMMED_AT_ONCE = 4096  # elements


def launch_backward(
    grad: View, q: View, k: View, v: View, out: View, lse: View, scoring: Scoring, results: Mapping[str, View],
    tilings: BackwardTilings | None = None,
) -> None:  # fmt: skip
    """Writes the gradients that `results` names, of which a mask's has four axes. `tilings` overrules the choice."""
    if 0 in (*q.shape, *dense_shape(q.shape, k.shape, scoring)):
        for result in results.values():
            _zero(result, TILE=_SUMMED_AT_ONCE)
        return
    problem = problem_of(q.shape, k.shape, v.shape, q.dtype, scoring)
    problem = problem._replace(modified=problem.modified or scoring.hide_nans)  # its selects need registers
    if tilings is None:
        tilings = choose_backward(problem, dense_shape(q.shape, k.shape, scoring)[2], emmy.target(like=q))
    stats = emmy.empty((*q.shape[:2], 3, emmy.cdiv(q.shape[2], 4) * 4), emmy.f32, like=q)  # rows of whole vectors
    stats = emmy.view(stats)[..., : q.shape[2]]
    dq = results["q"] if "q" in results else emmy.empty(q.shape, q.dtype, like=q)

    tiling, mask = tilings.queries, scoring.mask
    blocks = None
    if mask is not None and is_summarised(problem, mask):
        blocks = summarise(mask, tiling.rows, tiling.keys, scoring.is_mask_alone)
    plan = _plan(problem, tiling, scoring)
    options = given_of(scoring, blocks, tiling.rows, tiling.keys, tiling.section).flat()
    kernel = scheduled(backward.query_gradients, tiling.warps, tiling.stages, None)
    kernel(grad, q, k, v, out, lse, stats, dq, *options, plan=plan)

    if "k" in results or "v" in results:
        _for_keys((grad, q, k, v, stats), results.get("k"), results.get("v"), scoring, problem, tilings)
    if (d_mask := results.get("mask")) is not None:
        tiling, summed = tilings.mask, tuple(length == 1 for length in d_mask.shape)
        options = given_of(scoring, None, None, tiling.keys, 1).flat()
        kernel = scheduled(backward.mask_gradients, tiling.warps, tiling.stages, None)
        kernel(grad, q, k, v, stats, d_mask, *options, plan=_plan(problem, tiling, scoring), SUMMED=summed)
    if "sinks" in results:
        backward.sink_gradients(stats, scoring.sinks, results["sinks"], q.shape[2], FUSED=plan.fused)


def _plan(problem: Problem, tiling: Tiling, scoring: Scoring) -> Plan:
    return plan_of(problem, tiling, scoring)._replace(hides_nans=scoring.hide_nans)


def _for_keys(
    operands: tuple[View, ...], dk: View | None, dv: View | None, scoring: Scoring, problem: Problem,
    tilings: BackwardTilings,
) -> None:  # fmt: skip
    q, table, tiling = operands[1], scoring.page_table, tilings.keys
    parts = tiling.splits if table is None else 1
    is_direct = parts == 1 and table is None

    def place_for(result: View | None) -> Any:
        if result is None or is_direct:
            return result and result[None]
        return emmy.empty((parts, *dense_shape(q.shape, result.shape, scoring)), emmy.f32, like=q)

    places = place_for(dk), place_for(dv)
    options, plan = _transposed(scoring, problem, tiling)
    kernel = scheduled(backward.key_gradients, tiling.warps, tiling.stages, None)
    for pair in [places] if tilings.is_joint else [(places[0], None), (None, places[1])]:
        if any(place is not None for place in pair):
            kernel(*operands, *pair, *options, plan=plan, PARTS=parts)
    for place, result in zip(places, (dk, dv), strict=True):
        if result is not None and not is_direct:
            rows = _SUMMED_AT_ONCE >> (result.shape[3] - 1).bit_length()
            if table is None:
                backward.add_parts(place, result, ROWS=rows)
            else:
                backward.add_pages(emmy.view(place)[0], table, result, ROWS=min(rows, result.shape[2]))


def _transposed(scoring: Scoring, problem: Problem, tiling: Tiling) -> tuple[tuple[Any, ...], Any]:
    """The options and the plan for tiles of keys. The bits of a mask that is one row would take quadratic memory."""
    mask, ids, blocks = scoring.mask, scoring.segment_ids, None
    is_one_row = mask is not None and (mask.shape[2] == 1 or mask.strides[2] == 0)
    flipped = scoring._replace(mask=mask and mask.transpose(0, 1, 3, 2), segment_ids=ids and (ids[1], ids[0]))
    if flipped.mask is not None and not is_one_row and is_summarised(problem, mask):
        blocks = summarise(flipped.mask, tiling.keys, tiling.rows, is_alone=False)
    given = given_of(flipped, blocks, tiling.keys, tiling.rows, tiling.section)
    given = given._replace(mask=given.mask and mask, q_ids=given.k_ids, k_ids=given.q_ids)
    return given.flat(), _plan(problem, tiling, scoring)._replace(masks_keys_only=is_one_row)


@emmy.kernel
def _zero(x: emmy.Array, *, TILE: int) -> None:
    for at in emmy.grid(x.shape, tile=(*[None] * (x.ndim - 1), TILE)):
        x[at] = 0
