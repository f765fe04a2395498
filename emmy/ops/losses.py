"""A linear layer and the cross-entropy of its logits, which are never held whole.

The forward pass keeps two numbers from each row of a tile of logits. The backward pass works the logits out again, for
one chunk of the classes at a time. So each chunk finishes its rows of the weight's gradient, which needs no f32 copy.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import emmy
from emmy import Array, Span, Tile, View
from emmy.ops import gemm
from emmy.ops.arguments import extra_output, floats, real, shaped, wanted_gradients
from emmy.ops.flash.scores import LOG2_E, LOWEST
from emmy.ops.norms import add_rows

CHUNK = 1 << 27  # elements of the logits' gradient that are held at once
_CHUNK_UNIT = 256  # classes
_ROWS, _PARTS = 32, 64  # of a tile of `finish_losses`


class Head(NamedTuple):
    """Each kernel's first arguments."""

    x: Any
    weight: Any
    bias: Any
    targets: Any
    scale: Any
    softcap: Any
    ignore_index: Any

    def logits(self, rows: Span, cols: Span, step: int) -> tuple[Tile, Tile | float]:
        """In f32, with their derivative by the layer's result."""
        acc = emmy.zeros((rows.size, cols.size))
        for ks in emmy.tiles(self.x.shape[1], step):
            acc += emmy.mma(self.x[rows, ks], self.weight[cols, ks].T)
        plain = gemm.finish(acc, rows, cols, self.bias, None)
        if self.softcap is None:
            return (plain, 1.0) if self.scale is None else (plain * self.scale, self.scale)
        tanh = emmy.tanh(plain * (self.scale / self.softcap))
        return self.softcap * tanh, emmy.fma(tanh, -tanh, 1.0) * self.scale

    def is_target(self, rows: Span, cols: Span, first_class: Tile | int = 0) -> Tile:
        places = emmy.clip(self.targets[rows] - (first_class + cols.start), -1, cols.size).to(emmy.i32)
        return places[:, None] == emmy.arange(cols.size, dtype=emmy.i32)


@emmy.kernel(split=1)
def summarise_logits(parts: Array, *arguments: Any, BM: int, BN: int, BK: int, RAGGED: bool) -> None:
    """For each tile of classes and each row: the largest logit, the sum of exponentials beside it, and the target's."""
    head = Head(*arguments)
    for rows, cols in emmy.grid((head.x.shape[0], head.weight.shape[0]), tile=(BM, BN)):
        logits, _ = head.logits(rows, cols, BK)
        if RAGGED:
            logits = emmy.where(cols.valid[None, :], logits, -math.inf)
        largest = emmy.maximum(logits.max(1, keepdims=True), LOWEST)
        total = emmy.exp2((logits - largest) * LOG2_E).sum(1)
        picked = emmy.where(head.is_target(rows, cols), logits, 0).sum(1)
        for number, column in enumerate((largest[:, 0], total, picked)):
            parts[number, cols.start // BN, rows] = column


@emmy.kernel(warps=4, split=1)
def finish_losses(parts: Array, targets: Array, out: Array, lse: Array, classes: Tile, ignore_index: Tile) -> None:
    for rows in emmy.grid(out.shape[0], tile=_ROWS):
        largest, totals = emmy.full((_PARTS, _ROWS), LOWEST, emmy.f32), emmy.zeros((_PARTS, _ROWS))
        picked = emmy.zeros((_PARTS, _ROWS))
        for tiles in emmy.tiles(parts.shape[1], _PARTS):
            own = emmy.load(parts, 0, tiles, rows, fill=LOWEST)
            new = emmy.maximum(largest, own)
            totals[...] = totals * emmy.exp(largest - new) + parts[1, tiles, rows] * emmy.exp(own - new)
            largest[...] = new
            picked += parts[2, tiles, rows]
        peak, target = largest.max(0), targets[rows]
        surplus = emmy.log((totals * emmy.exp(largest - peak)).sum(0))
        loss = emmy.where((target >= 0) & (target < classes), (peak - picked.sum(0)) + surplus, math.nan)
        out[rows], lse[rows] = emmy.where(target == ignore_index, 0, loss).to(out.dtype), peak + surplus


@emmy.kernel(split=1)
def logit_gradients(
    out: Array, grad: Array, lse: Array, first_class: Tile, *arguments: Any, BM: int, BN: int, BK: int
) -> None:
    """By the layer's result, for the classes from `first_class` on, which are those in the head."""
    head = Head(*arguments)
    for rows, cols in emmy.grid(out.shape, tile=(BM, BN)):
        logits, slope = head.logits(rows, cols, BK)
        factor = emmy.where(head.targets[rows] == head.ignore_index, 0, grad[rows].to(emmy.f32))
        chances = emmy.exp2((logits - lse[rows][:, None]) * LOG2_E)
        surplus = emmy.where(head.is_target(rows, cols, first_class), chances - 1, chances)
        out[rows, cols] = (surplus * factor[:, None] * slope).to(out.dtype)


@emmy.kernel
def add(first: Array, second: Array, out: Array) -> None:
    for at in gemm.tiles_of(out, 8, 256):
        out[at] = (first[at] + second[at]).to(out.dtype)


@emmy.replayed
def linear_cross_entropy(
    x: Any, weight: Any, targets: Any, bias: Any = None, *, scale: float = 1.0, softcap: float | None = None,
    ignore_index: int = -100, return_lse: bool = False, out: Any = None, lse: Any = None,
) -> Any:  # fmt: skip
    """Each row's cross-entropy, in f32, for the logits `scale * (x @ weight.T + bias)` and the classes in `targets`.

    With `softcap`, the logits are `softcap * tanh(those / softcap)`. A row whose target is `ignore_index` gets zero,
    and one whose target is no class gets NaN. With `return_lse` the result is (losses, each row's log-sum-exp).
    """
    head = _checked(x, weight, targets, bias, scale, softcap, ignore_index)
    (rows, _), classes, inputs = head.x.shape, head.weight.shape[0], _arrays_in(head)
    if lse is not None:
        shaped("lse", lse, (rows,), head.x, emmy.f32)
    out, losses = extra_output("out", out, (rows,), emmy.f32, head.x, inputs)
    lse, sums = extra_output("lse", lse, (rows,), emmy.f32, head.x, [*inputs, ("out", losses)])
    if rows:
        sizes = _tiles(head.x)
        parts = gemm.with_aligned_rows((3, emmy.cdiv(classes, sizes["BN"]), rows), emmy.f32, like=head.x)
        summarise_logits(parts, *head, **sizes, RAGGED=classes % sizes["BN"] != 0)
        finish_losses(parts, head.targets, losses, sums, classes, head.ignore_index)
    return (out, lse) if return_lse else out


@emmy.replayed
def linear_cross_entropy_backward(
    grad: Any, x: Any, weight: Any, targets: Any, lse: Any, bias: Any = None, *, scale: float = 1.0,
    softcap: float | None = None, ignore_index: int = -100, wrt: Sequence[str] = ("x", "weight"),
    into: Sequence[Any] | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    """The gradients that `wrt` names, from "x", "weight" and "bias", given that of each row's loss.

    `lse` is the forward call's. `into` has an array to write for each gradient.
    """
    head = _checked(x, weight, targets, bias, scale, softcap, ignore_index)
    grad, lse = shaped("grad", grad, head.x.shape[:1], head.x), shaped("lse", lse, head.x.shape[:1], head.x, emmy.f32)
    sources = {name: array for name, array in _arrays_in(head) if name != "targets"}
    inputs, results, views = [*_arrays_in(head), ("grad", grad), ("lse", lse)], [], {}
    for number, (name, source) in enumerate(wanted_gradients(wrt, into, sources)):
        given = None if into is None else into[number]
        result, views[name] = extra_output(f"into[{number}]", given, source.shape, source.dtype, head.x, inputs)
        results.append(result)
        inputs.append((f"into[{number}]", views[name]))
    with emmy.options(accumulate="fp32"):  # gradients are often too small for f16 sums
        _by_chunks(head, grad, lse, views)
    return tuple(results)


def _by_chunks(head: Head, grad: View, lse: View, results: dict[str, View]) -> None:
    x, (rows, _), classes = head.x, head.x.shape, head.weight.shape[0]
    widest = max(CHUNK // max(rows, 1) // _CHUNK_UNIT, 1) * _CHUNK_UNIT
    width = emmy.cdiv(emmy.cdiv(classes, emmy.cdiv(classes, widest)), _CHUNK_UNIT) * _CHUNK_UNIT
    room, dx = gemm.with_aligned_rows((rows, min(width, classes)), x.dtype, like=x), results.get("x")
    if dx is not None and width < classes:
        total, share = (emmy.view(emmy.empty(x.shape, emmy.f32, like=x)) for _ in range(2))
    for start in range(0, classes, width):
        own = slice(start, min(start + width, classes))
        part = head._replace(weight=head.weight[own], bias=head.bias and head.bias[own])
        d_logits = room[:, : own.stop - start]
        logit_gradients(d_logits, grad, lse, start, *part, **_tiles(x))
        if "weight" in results:
            gemm.multiply(d_logits.T, x, results["weight"][own])
        if "bias" in results:
            add_rows(d_logits, results["bias"][own])
        if dx is not None:
            gemm.multiply(d_logits, part.weight, dx if width >= classes else share if start else total)
            if start:
                add(total, share, dx if own.stop == classes else total)


def _tiles(x: View) -> dict[str, int]:
    """They follow from no length, so that a row's loss has the same bits in any batch."""
    if x.dtype is emmy.f32:
        return dict(BM=64, BN=64, BK=16)
    return dict(BM=128, BN=256, BK=64) if emmy.target(like=x).has("wgmma") else dict(BM=128, BN=128, BK=32)


def _arrays_in(head: Head) -> list[tuple[str, View]]:
    return [(name, array) for name, array in head._asdict().items() if isinstance(array, View)]


def _checked(x: Any, weight: Any, targets: Any, bias: Any, scale: Any, softcap: Any, ignore_index: Any) -> Head:
    x = floats("x", x)
    weight, targets = floats("weight", weight, beside=x), emmy.view(targets, "`targets`")
    if not (x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1] and 0 not in weight.shape):
        raise emmy.EmmyError(
            f"`x` has shape {x.shape} and `weight` has shape {weight.shape}. They must be [rows, inputs] and "
            "[classes, inputs], with at least one class and one input."
        )
    if x.dtype is not weight.dtype:
        raise emmy.EmmyError(f"`x` is {x.dtype}, but `weight` is {weight.dtype}. Convert them to one dtype.")
    if targets.dtype not in (emmy.i32, emmy.i64) or targets.shape != x.shape[:1] or targets.device != x.device:
        raise emmy.EmmyError(f"`targets` is {targets}. Pass an i32 or i64 for each row of `x`, on {x.device}.")
    bias = None if bias is None else shaped("bias", bias, weight.shape[:1], x)
    for name, number in (("scale", scale), ("softcap", 1 if softcap is None else softcap)):
        if not 0 < real(number) < math.inf:
            raise emmy.EmmyError(f"`{name}` must be a finite number above zero, not {number!r}.")
    if not isinstance(ignore_index, numbers.Integral):
        raise emmy.EmmyError(f"`ignore_index` must be an integer, not {ignore_index!r}.")
    factor = None if scale == 1 and softcap is None else float(scale)
    return Head(x, weight, bias, targets, factor, softcap and float(softcap), int(ignore_index))
