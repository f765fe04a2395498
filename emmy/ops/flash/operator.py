"""`attention`, its backward pass, and the summary of a mask."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import emmy
from emmy.ops.arguments import extra_output, output, refuse_overlap, shaped, wanted_gradients
from emmy.ops.flash import checks
from emmy.ops.flash.gradients import launch_backward
from emmy.ops.flash.launch import Scoring, blocks_for, launch

_OPTIONS = list(inspect.signature(checks.scoring_of).parameters)[2:]


@emmy.replayed
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    mask: Any = None,
    kv_lengths: Any = None,
    score_mod: Callable[..., Any] | None = None,
    return_lse: bool = False,
    out: Any = None,
    blocks: tuple[Any, Any] | None = None,
    segment_ids: Any = None,
    page_table: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    score_args: Sequence[Any] = (),
    k_scale: Any = None,
    v_scale: Any = None,
    lse: Any = None,
    hide_nans: bool | None = None,
) -> Any:
    """softmax(scale · q @ k.T) @ v for [batch, heads, length, dim] arrays, where `k` and `v` may have fewer heads.

    The last query lines up with the last key, which is each sequence's own with `kv_lengths`. `window=W` keeps the W
    keys that end at the query's, and implies `causal`. Scaled scores meet `softcap`, then
    `score_mod(scores, batch, head, q_index, k_index)`, then the boolean or additive `mask`. A row that sees no key is
    zero. With `return_lse` the result is (out, lse), the second being each row's natural log-sum-exp in f32.
    `blocks` is the mask's summary from `mask_blocks`, which the call otherwise makes for itself.

    A query sees only keys with its own id in `segment_ids`, which is [batch, length] or a pair of such. With
    `page_table`, `k` and `v` are [pages, heads, page size, dim]. `sinks` has a score for each head that has no value.
    `dropout` needs a `seed`. `score_mod` also gets the arrays in `score_args`. `k_scale` and `v_scale` multiply the
    keys and the values, and are a number or one for each key head. `lse` is an array to write the log-sum-exp to.
    A hidden NaN or Inf stays out of the result, unless an added mask hides it. `hide_nans=True` covers that too, and
    `False` spares the work.
    """
    q, k, v = checks.operands(q, k, v, page_table is not None)
    scoring = checks.scoring_of(
        q, k, causal=causal, window=window, scale=scale, softcap=softcap, mask=mask, kv_lengths=kv_lengths,
        score_mod=score_mod, blocks=blocks, segment_ids=segment_ids, page_table=page_table, sinks=sinks,
        dropout=dropout, seed=seed, score_args=score_args, k_scale=k_scale, v_scale=v_scale, hide_nans=hide_nans,
    )  # fmt: skip
    result, view = output(out, (*q.shape[:3], v.shape[3]), None, like=q)
    inputs = [("q", q), ("k", k), ("v", v), *checks.arrays_in(scoring)]
    if out is not None:
        refuse_overlap("out", view, inputs)
    sums = None
    if checks.flag("return_lse", return_lse) or lse is not None:
        lse, sums = extra_output("lse", lse, q.shape[:3], emmy.f32, q, [*inputs, ("out", view)])
    launch(q, k, v, view, sums, scoring)
    return (result, lse) if return_lse else result


@emmy.replayed
def attention_backward(
    grad: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, *, wrt: Sequence[str] = ("q", "k", "v"),
    into: Sequence[Any] | None = None, **options: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """(dq, dk, dv), given the gradient of `out`, where `out, lse = attention(q, k, v, **options, return_lse=True)`.

    `wrt` names the gradients to return, from "q", "k", "v", "mask" and "sinks". `into` has an array to write for each.
    """
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise emmy.EmmyError(f"attention_backward has no option `{unknown[0]}`. It takes {', '.join(_OPTIONS)}.")
    q, k, v = checks.operands(q, k, v, options.get("page_table") is not None)
    scoring, shape = checks.scoring_of(q, k, **options), (*q.shape[:3], v.shape[3])
    grad, out = shaped("grad", grad, shape, q, q.dtype), shaped("out", out, shape, q)
    lse = shaped("lse", lse, shape[:3], q, emmy.f32)

    sources = {"q": q, "k": k, "v": v, "sinks": scoring.sinks}
    if scoring.mask is not None and scoring.mask.dtype.is_float:
        sources["mask"] = emmy.view(options["mask"])
    inputs = [("grad", grad), ("q", q), ("k", k), ("v", v), ("out", out), ("lse", lse), *checks.arrays_in(scoring)]
    results, views = [], {}
    hint = " A mask has a gradient only if it is given as floats, and sinks only if they are given."
    for number, (name, source) in enumerate(wanted_gradients(wrt, into, sources, hint)):
        dtype = q.dtype if name in ("k", "v") else source.dtype
        given = None if into is None else into[number]
        result, view = extra_output(f"into[{number}]", given, source.shape, dtype, q, inputs)
        results.append(result)
        inputs.append((f"into[{number}]", view))
        views[name] = view[(None,) * (4 - view.ndim)] if name == "mask" else view
    launch_backward(grad, q, k, v, out, lse, scoring, views)
    return tuple(results)


@emmy.entry_point
def mask_blocks(
    mask: Any, q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], dtype: emmy.DType, *, causal: bool = False,
    window: int | None = None, softcap: float | None = None,
) -> tuple[Any, Any]:  # fmt: skip
    """Summarises a mask once, for all calls of `attention` with these shapes, this dtype and these options."""
    checks.check_shapes(q, k, v)
    window = None if window is None else checks.checked_window(window, k[2])
    mask = checks.checked_mask(emmy.view(mask, "`mask`"), q, k)
    scoring = Scoring(1.0, causal or window is not None, window, softcap, mask)
    scoring = scoring._replace(is_invariant=emmy.current_options(like=mask).batch_invariant)
    return tuple(blocks_for(q, k, v, dtype, scoring) or (None, None))  # type: ignore[return-value]
