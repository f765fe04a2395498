"""`attention`: its arguments, and what is wrong with them."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable
from typing import Any

import emmy
from emmy.ops.arguments import floats, output, real
from emmy.ops.flash.blocks import Blocks
from emmy.ops.flash.launch import Scoring, blocks_for, launch

LARGEST_HEAD = 512
_F32_RANGE = 2.0**-126, 2.0**127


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
) -> Any:
    """softmax(scale · q @ k.T) @ v for [batch, heads, length, dim] arrays, where `k` and `v` may have fewer heads.

    The last query lines up with the last key, which is each sequence's own with `kv_lengths`. `window=W` keeps the W
    keys that end at the query's, and implies `causal`. Scaled scores meet `softcap`, then
    `score_mod(scores, batch, head, q_index, k_index)`, then the boolean or additive `mask`. A row that sees no key is
    zero. With `return_lse` the result is (out, lse), the second being each row's natural log-sum-exp in f32.
    `blocks` is the mask's summary from `mask_blocks`, which the call otherwise makes for itself.
    """
    q = floats("q", q)
    k, v = floats("k", k, beside=q), floats("v", v, beside=q)
    _check_dtypes(q, k, v)
    _check_shapes(q.shape, k.shape, v.shape)
    scoring = Scoring(
        scale=q.shape[3] ** -0.5 if scale is None else _scale(scale),
        causal=_flag("causal", causal) or window is not None,
        window=None if window is None else _window(window, k.shape[2]),
        softcap=None if softcap is None else _softcap(softcap),
        mask=None if mask is None else _mask(_beside("mask", mask, q), q.shape, k.shape),
        kv_lengths=None if kv_lengths is None else _kv_lengths(kv_lengths, q),
        score_mod=None if score_mod is None else _score_mod(score_mod),
        blocks=None if blocks is None or blocks[0] is None else Blocks(*blocks),
    )
    result, view = output(out, (*q.shape[:3], v.shape[3]), None, like=q)
    if out is not None:
        for name, other in {"q": q, "k": k, "v": v, "mask": scoring.mask, "kv_lengths": scoring.kv_lengths}.items():
            if other is not None and view.overlaps(other):
                raise emmy.EmmyError(f"`out` overlaps `{name}`. Leave `out` out, or pass another array.")
    lse = emmy.empty(q.shape[:3], emmy.f32, like=q) if _flag("return_lse", return_lse) else None
    launch(q, k, v, view, lse, scoring)
    return (result, lse) if return_lse else result


@emmy.entry_point
def mask_blocks(
    mask: Any, q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], dtype: emmy.DType, *, causal: bool = False,
    window: int | None = None, softcap: float | None = None,
) -> tuple[Any, Any]:  # fmt: skip
    """Summarises a mask once, for all calls of `attention` with these shapes, this dtype and these options."""
    _check_shapes(q, k, v)
    window = None if window is None else _window(window, k[2])
    scoring = Scoring(1.0, causal or window is not None, window, softcap, _mask(emmy.view(mask, "`mask`"), q, k))
    return tuple(blocks_for(q, k, v, dtype, scoring) or (None, None))  # type: ignore[return-value]


def _check_dtypes(q: emmy.View, k: emmy.View, v: emmy.View) -> None:
    if not (q.dtype is k.dtype is v.dtype):
        raise emmy.EmmyError(f"`q`, `k` and `v` are {q.dtype}, {k.dtype} and {v.dtype}. Convert them to one dtype.")
    if q.dtype is emmy.f32:
        raise emmy.EmmyError("`q`, `k` and `v` are f32. Convert them to f16 or bf16.")


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    for name, shape in (("q", q), ("k", k), ("v", v)):
        if len(shape) != 4:
            raise emmy.EmmyError(f"`{name}` has shape {shape}, but must have four axes: [batch, heads, length, dim].")
        if shape[3] % 8 or not 0 < shape[3] <= LARGEST_HEAD:
            raise emmy.EmmyError(
                f"`{name}` has heads of {shape[3]}. Their size must be a multiple of 8, from 8 to {LARGEST_HEAD}."
            )
    if k[:3] != v[:3]:
        raise emmy.EmmyError(f"`k` has shape {k} and `v` has shape {v}, but their batch, heads and length must match.")
    if (q[0], q[3]) != (k[0], k[3]):
        raise emmy.EmmyError(f"`q` has shape {q} and `k` has shape {k}, but their batch and dim must match.")
    if q[1] and (k[1] == 0 or q[1] % k[1]):
        raise emmy.EmmyError(
            f"`q` has {q[1]} heads, which is no multiple of the {k[1]} of `k` and `v`. "
            "If the arrays are [batch, length, heads, dim], swap their middle axes."
        )


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, str) or getattr(value, "ndim", 0) > 0:  # "top_left" would be true, and so might a mask
        raise emmy.EmmyError(f"`{name}` must be True or False, not a {type(value).__name__}.")
    return bool(value)


def _scale(scale: Any) -> float:
    if not abs(real(scale)) <= _F32_RANGE[1]:
        raise emmy.EmmyError(f"`scale` must be a number that is finite in f32, not {scale!r}.")
    return float(scale)


def _softcap(softcap: Any) -> float:
    if not _F32_RANGE[0] <= real(softcap) <= _F32_RANGE[1]:
        raise emmy.EmmyError(f"`softcap` must be a finite number above zero, not {softcap!r}. For no cap, pass None.")
    return float(softcap)


def _window(window: Any, keys: int) -> int:
    if isinstance(window, bool) or not isinstance(window, numbers.Integral) or window < 1:
        raise emmy.EmmyError(
            f"`window` must be an integer of 1 or more, not {window!r}: it counts the query's own key. "
            "For no window, pass None."
        )
    return min(int(window), max(keys, 1))


def _mask(mask: emmy.View, q: tuple[int, ...], k: tuple[int, ...]) -> emmy.View:
    shape = *q[:3], k[2]
    if mask.dtype.is_integer:
        raise emmy.EmmyError(
            f"`mask` has dtype {mask.dtype}. Convert it to bool to keep keys, or to a float to add it."
        )
    try:
        return mask.broadcast_to(shape)
    except emmy.EmmyError:
        raise emmy.EmmyError(
            f"`mask` has shape {mask.shape}, which does not broadcast to [batch, heads, queries, keys] = {shape}."
        ) from None


def _kv_lengths(array: Any, q: emmy.View) -> emmy.View:
    lengths = _beside("kv_lengths", array, q)
    if not lengths.dtype.is_integer or lengths.shape != q.shape[:1]:
        raise emmy.EmmyError(
            f"`kv_lengths` is {lengths.dtype} of shape {lengths.shape}, but must hold an integer for each sequence: "
            f"shape {q.shape[:1]}."
        )
    return lengths


def _score_mod(function: Any) -> Callable[..., Any]:
    try:
        inspect.signature(function).bind(*range(5))
    except (TypeError, ValueError):
        raise emmy.EmmyError(
            f"`score_mod` must be a function in the kernel language, and is {function!r}. "
            "It must take (scores, batch, head, q_index, k_index)."
        ) from None
    return function


def _beside(name: str, array: Any, q: emmy.View) -> emmy.View:
    view = emmy.view(array, f"`{name}`")
    if view.device != q.device:
        raise emmy.EmmyError(f"`{name}` is on {view.device}, but `q` is on {q.device}. Move them to one device.")
    return view
