"""What is wrong with attention's arguments."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import emmy
from emmy import View
from emmy.ops.arguments import floats, real
from emmy.ops.flash.blocks import Blocks
from emmy.ops.flash.launch import Scoring, Shape, dense_shape

HEAD_UNIT, LARGEST_HEAD, LARGEST_KEY = 8, 512, 576
_FP8 = emmy.e4m3, emmy.e5m2
_F32_RANGE = 2.0**-126, 2.0**127


def operands(q: Any, k: Any, v: Any, is_paged: bool) -> tuple[View, View, View]:
    q = floats("q", q)
    k, v = (_cached(name, array, q) for name, array in (("k", k), ("v", v)))
    if any(x.dtype not in (q.dtype, *_FP8) for x in (k, v)):
        raise emmy.EmmyError(f"`q`, `k` and `v` are {q.dtype}, {k.dtype} and {v.dtype}. Convert them to one dtype.")
    check_shapes(q.shape, k.shape, v.shape, is_paged)
    return q, k, v


def scoring_of(
    q: View, k: View, *, causal: Any = False, window: Any = None, scale: Any = None, softcap: Any = None,
    mask: Any = None, kv_lengths: Any = None, score_mod: Any = None, blocks: Any = None, segment_ids: Any = None,
    page_table: Any = None, sinks: Any = None, dropout: Any = 0.0, seed: Any = None, score_args: Any = (),
    k_scale: Any = None, v_scale: Any = None, hide_nans: Any = None,
) -> Scoring:  # fmt: skip
    scoring = Scoring(1.0, page_table=None if page_table is None else _page_table(page_table, q, k, kv_lengths))
    keys, arguments = dense_shape(q.shape, k.shape, scoring), _score_args(score_args, score_mod, q)
    rate, options = _dropout(dropout), emmy.current_options(like=q)
    if segment_ids is not None or page_table is not None or rate or options.batch_invariant:
        blocks = None  # `mask_blocks` knows none of these, and they change the tiles or the blocks that may be skipped
    scoring = scoring._replace(
        scale=q.shape[3] ** -0.5 if scale is None else _scale("scale", scale),
        causal=flag("causal", causal) or window is not None,
        window=None if window is None else checked_window(window, keys[2]),
        softcap=None if softcap is None else _softcap(softcap),
        mask=None if mask is None else checked_mask(beside("mask", mask, q), q.shape, keys),
        kv_lengths=None if kv_lengths is None else _kv_lengths(kv_lengths, q),
        score_mod=None if score_mod is None else _score_mod(score_mod, len(arguments)),
        blocks=None if blocks is None or blocks[0] is None else Blocks(*blocks),
        segment_ids=None if segment_ids is None else _segment_ids(segment_ids, q, keys[2]),
        sinks=None if sinks is None else _sinks(sinks, q),
        dropout=rate or None,
        seed=_seed(seed, q) if rate else None,
        k_scale=None if k_scale is None else _head_scale("k_scale", k_scale, k),
        v_scale=None if v_scale is None else _head_scale("v_scale", v_scale, k),
        score_args=arguments,
        hide_nans=(hide_nans is not None and flag("hide_nans", hide_nans)) or options.hide_nans,
        is_invariant=options.batch_invariant,
    )
    is_added = scoring.mask is not None and scoring.mask.dtype is not emmy.bool
    mends = _loads_hidden_values(scoring, q.shape[2]) and (hide_nans is None or scoring.hide_nans)
    return scoring._replace(mends=mends or (is_added and scoring.hide_nans))


def _loads_hidden_values(scoring: Scoring, queries: int) -> bool:
    """Beside an added mask's. A single query's steps hold only the keys that it sees, unless their places are fixed."""
    if scoring.segment_ids is not None or (scoring.mask is not None and scoring.mask.dtype is emmy.bool):
        return True
    has_fixed_steps = scoring.page_table is not None or scoring.is_invariant or scoring.mask is not None
    return scoring.causal and (queries > 1 or (scoring.window is not None and has_fixed_steps))


def arrays_in(scoring: Scoring) -> Iterator[tuple[str, View]]:
    for name, option in zip(scoring._fields, scoring, strict=True):
        for item in option if isinstance(option, tuple) else (option,):
            if isinstance(item, View):
                yield name, item


def _cached(name: str, array: Any, q: View) -> View:
    view = beside(name, array, q)
    return view if view.dtype in _FP8 else floats(name, view)


def check_shapes(q: Shape, k: Shape, v: Shape, is_paged: bool = False) -> None:
    for name, shape, largest in (("q", q, LARGEST_KEY), ("k", k, LARGEST_KEY), ("v", v, LARGEST_HEAD)):
        if len(shape) != 4:
            raise emmy.EmmyError(f"`{name}` has shape {shape}, but must have four axes: [batch, heads, length, dim].")
        if shape[3] % HEAD_UNIT or not 0 < shape[3] <= largest:
            raise emmy.EmmyError(
                f"`{name}` has heads of {shape[3]}. Their size must be a multiple of 8, from 8 to {largest}."
            )
    if k[:3] != v[:3]:
        raise emmy.EmmyError(f"`k` has shape {k} and `v` has shape {v}, but their batch, heads and length must match.")
    if q[3] != k[3] or (q[0] != k[0] and not is_paged):
        raise emmy.EmmyError(f"`q` has shape {q} and `k` has shape {k}, but their batch and dim must match.")
    if q[1] and (k[1] == 0 or q[1] % k[1]):
        raise emmy.EmmyError(
            f"`q` has {q[1]} heads, which is no multiple of the {k[1]} of `k` and `v`. "
            "If the arrays are [batch, length, heads, dim], swap their middle axes."
        )


def flag(name: str, value: Any) -> bool:
    if isinstance(value, str) or getattr(value, "ndim", 0) > 0:  # "top_left" would be true, and so might a mask
        raise emmy.EmmyError(f"`{name}` must be True or False, not a {type(value).__name__}.")
    return bool(value)


def _scale(name: str, scale: Any) -> float:
    if not abs(real(scale)) <= _F32_RANGE[1]:
        raise emmy.EmmyError(f"`{name}` must be a number that is finite in f32, not {scale!r}.")
    return float(scale)


def _softcap(softcap: Any) -> float:
    if not _F32_RANGE[0] <= real(softcap) <= _F32_RANGE[1]:
        raise emmy.EmmyError(f"`softcap` must be a finite number above zero, not {softcap!r}. For no cap, pass None.")
    return float(softcap)


def checked_window(window: Any, keys: int) -> int:
    if isinstance(window, bool) or not isinstance(window, numbers.Integral) or window < 1:
        raise emmy.EmmyError(
            f"`window` must be an integer of 1 or more, not {window!r}: it counts the query's own key. "
            "For no window, pass None."
        )
    return min(int(window), max(keys, 1))


def checked_mask(mask: View, q: Shape, k: Shape) -> View:
    shape = *q[:3], k[2]
    if mask.dtype not in (emmy.bool, emmy.f16, emmy.bf16, emmy.f32):
        raise emmy.EmmyError(
            f"`mask` has dtype {mask.dtype}. Convert it to bool to keep keys, or to a float to add it."
        )
    try:
        return mask.broadcast_to(shape)
    except emmy.EmmyError:
        raise emmy.EmmyError(
            f"`mask` has shape {mask.shape}, which does not broadcast to [batch, heads, queries, keys] = {shape}."
        ) from None


def _kv_lengths(array: Any, q: View) -> View:
    lengths = beside("kv_lengths", array, q)
    if not lengths.dtype.is_integer or lengths.shape != q.shape[:1]:
        raise emmy.EmmyError(
            f"`kv_lengths` is {lengths.dtype} of shape {lengths.shape}, but must hold an integer for each sequence: "
            f"shape {q.shape[:1]}."
        )
    return lengths


def _score_mod(function: Any, arrays: int) -> Callable[..., Any]:
    try:
        inspect.signature(function).bind(*range(5 + arrays))
    except (TypeError, ValueError):
        raise emmy.EmmyError(
            f"`score_mod` must be a function in the kernel language, and is {function!r}. "
            f"It must take (scores, batch, head, q_index, k_index){', and then the `score_args`' * bool(arrays)}."
        ) from None
    return function


def _score_args(arrays: Any, score_mod: Any, q: View) -> tuple[View, ...]:
    if not isinstance(arrays, tuple | list):
        raise emmy.EmmyError(f"`score_args` is a {type(arrays).__name__}. Pass a tuple of arrays, such as `(bias,)`.")
    if arrays and score_mod is None:
        raise emmy.EmmyError("`score_args` is given, but no `score_mod` to take it. Pass both, or neither.")
    return tuple(beside(f"score_args[{number}]", array, q) for number, array in enumerate(arrays))


def _segment_ids(ids: Any, q: View, keys: int) -> tuple[View, View]:
    pair = ids if isinstance(ids, tuple | list) else (ids, ids)
    if len(pair) != 2:
        raise emmy.EmmyError(f"`segment_ids` has {len(pair)} items. Pass one array, or the pair (q_ids, k_ids).")
    q_ids, k_ids = (beside("segment_ids", array, q) for array in pair)
    for view, side, length in ((q_ids, "queries", q.shape[2]), (k_ids, "keys", keys)):
        if not view.dtype.is_integer or view.shape != (q.shape[0], length):
            raise emmy.EmmyError(
                f"`segment_ids` is {view.dtype} of shape {view.shape}, but the {side} call for integers of shape "
                f"{(q.shape[0], length)}. Where queries and keys differ in number, pass the pair (q_ids, k_ids)."
            )
    return q_ids, k_ids


def _page_table(array: Any, q: View, k: View, kv_lengths: Any) -> View:
    table = beside("page_table", array, q)
    if not table.dtype.is_integer or table.ndim != 2 or table.shape[0] != q.shape[0]:
        raise emmy.EmmyError(
            f"`page_table` is {table.dtype} of shape {table.shape}, but must hold integers: a row of pages for each of "
            f"the {q.shape[0]} sequences."
        )
    if kv_lengths is None:
        raise emmy.EmmyError("`page_table` needs `kv_lengths`, to tell where each sequence ends. Pass both.")
    if k.shape[2] == 0:
        raise emmy.EmmyError(f"`k` has shape {k.shape}, but its pages must have room for a key or more.")
    return table


def _sinks(array: Any, q: View) -> View:
    sinks = floats("sinks", array, beside=q)
    if sinks.shape != q.shape[1:2]:
        raise emmy.EmmyError(
            f"`sinks` has shape {sinks.shape}, but must hold a logit for each query head: shape {q.shape[1:2]}."
        )
    return sinks


def _dropout(rate: Any) -> float:
    if not 0 <= real(rate) <= 1 - 2.0**-24:
        raise emmy.EmmyError(f"`dropout` must be a number from 0 up to, but not including, 1. It is {rate!r}.")
    return float(rate)


def _seed(seed: Any, q: View) -> int | View:
    if isinstance(seed, numbers.Integral) and not isinstance(seed, bool):
        return (int(seed) + 2**63) % 2**64 - 2**63
    if seed is not None and not isinstance(seed, numbers.Number):
        view = beside("seed", seed, q)
        if view.dtype.is_integer and view.size == 1 and (vector := view.reshape(1)) is not None:
            return vector
    raise emmy.EmmyError(
        f"`dropout` needs a `seed` that is an integer, or an array of one integer, not {seed!r}. "
        "Pass a new one at each step, and the same to the backward pass."
    )


def _head_scale(name: str, scale: Any, k: View) -> float | View:
    if isinstance(scale, numbers.Number | str):
        return _scale(name, scale)
    view = floats(name, scale, beside=k)
    if view.shape not in ((), (1,), k.shape[1:2]):
        raise emmy.EmmyError(
            f"`{name}` has shape {view.shape}, but must be one number, or one for each key head: shape {k.shape[1:2]}."
        )
    return view.broadcast_to(k.shape[1:2])


def beside(name: str, array: Any, q: View) -> View:
    view = emmy.view(array, f"`{name}`")
    if view.device != q.device:
        raise emmy.EmmyError(f"`{name}` is on {view.device}, but `q` is on {q.device}. Move them to one device.")
    return view
