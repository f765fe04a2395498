"""The two kernels behind `attention`. Read `attend` first: it calls a small function for each option."""

from __future__ import annotations

from typing import Any

import emmy
from emmy import Array, Tile
from emmy.ops.flash.cache import Cache
from emmy.ops.flash.mending import redo
from emmy.ops.flash.plan import MOST, Given, Plan, bounded, unflatten
from emmy.ops.flash.scores import LOWEST, Exponents, amplified, dropped, modified, row_products
from emmy.ops.flash.softmax import Softmax, finish
from emmy.ops.flash.visits import KeyWalk, ranked_rows, row_blocks


def attend(
    q: Array, k: Array, v: Array, out: Array, lse: Array | None, sums: Array | None, *options: Any, plan: Plan
) -> None:
    """Flash attention. With `sums`, the keys are split: out[s] and sums[s] take split s, for `combine` to finish."""
    emmy.static((q.shape[3], k.shape[3], v.shape[3], out.shape[-1]))
    given, key_dims, value_dims = unflatten(options), emmy.span(0, plan.key_width), emmy.span(0, plan.value_width)
    splits = 1 if sums is None else bounded(sums.shape[0])
    for section_index, rank, head_index, split, member in query_grid(q, k, splits, given, plan):
        batch, kv_head = divmod(bounded(section_index * given.section + head_index, 0), bounded(k.shape[1]))
        rows = ranked_rows(q, batch, kv_head * plan.group + member, rank, plan)
        cache = Cache(k, v, batch, kv_head, q.dtype, given, plan)
        walk = KeyWalk(rows, q.shape[2], cache.length, given, plan)

        queries = q[*rows.at, key_dims]
        softmax = Softmax(given, plan)
        for step in walk.steps(split, splits):
            keys, is_mixed = walk.block(step)
            scores = modified(row_products(queries, cache.keys(keys)), rows, keys, cache, given, plan)
            weights = softmax.weigh(walk.hide(scores, keys, is_mixed))
            softmax.acc += dropped(weights, q, rows, keys, given).to(q.dtype) @ cache.values(keys)

        acc = amplified(softmax.acc, given, cache.v_scale)
        if sums is not None:
            out[split, *rows.at, value_dims] = acc
            sums[split, *rows.at, 0], sums[split, *rows.at, 1] = softmax.largest[:, 0], softmax.total[:, 0]
        else:
            with emmy.when(emmy.isfinite(acc.sum()) if plan.mends else True):
                finish(out, lse, given.sinks, rows.at, value_dims, acc, softmax.natural_largest(), softmax.total[:, 0])
            if plan.mends:
                with emmy.otherwise():
                    redo(q, cache, out, lse, rows, given, plan)


def query_grid(q: Array, k: Array, splits: Tile | int, given: Given, plan: Plan) -> Any:
    """Long tiles come first, within sections of key heads that fit in L2. A group's members run side by side."""
    heads, section = (k if given.page_table is None else q).shape[0] * k.shape[1], bounded(given.section)
    emmy.check((heads <= MOST) & (q.shape[2] * plan.packed <= MOST), "there are more than 2**29 heads or queries")
    return emmy.grid((bounded(heads) // section, row_blocks(q, plan), section, splits, plan.group // plan.packed))


@emmy.kernel
def combine(
    partials: Array, sums: Array, out: Array, lse: Array | None, fused_scale: Tile | None, sinks: Array | None,
    *, SPLITS: int, DIMS: int,
) -> None:  # fmt: skip
    """Weighs the splits of each row, of which there are at most SPLITS, and adds them in a fixed order."""
    splits, exponents = emmy.span(0, SPLITS), Exponents(fused_scale)
    for *row, dims in emmy.grid(out.shape, tile=(None, None, None, DIMS)):
        accs = partials[splits, *row, dims]
        maxima, totals = emmy.load(sums, splits, *row, 0, fill=LOWEST), sums[splits, *row, 1]
        largest = maxima.max()
        weights = exponents.exp(maxima - largest)
        acc, total = (accs * weights[:, None]).sum(0), (totals * weights).sum()
        finish(out, lse, sinks, tuple(row), dims, acc, exponents.natural(largest), total)
