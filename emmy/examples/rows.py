"""Softmax, layer norm and cross-entropy along the rows of a matrix, however long they are."""

import math
from collections.abc import Iterable
from typing import Any

import emmy
from emmy import Array, Span, Tile

LOG2_E = math.log2(math.e)
LOWEST = -3.4028234663852886e38  # a maximum starts here and not at -inf, so that -inf - -inf never comes up


def _pieces(x: Array, width: int) -> Iterable[Span]:
    """A row that fits is one piece, which stays in registers between the passes. A longer one is read in each."""
    length = emmy.static(x.shape[1])
    return [emmy.span(0, length)] if length <= width else emmy.tiles(length, width)


def _exp(x: Tile) -> Tile:
    return emmy.exp2(x * LOG2_E)  # a quarter of the instructions of emmy.exp, and exact enough for x <= 0


def _largest_and_total(x: Array, rows: Span, width: int) -> tuple[Tile, Tile]:
    """Each row's maximum, and its sum of exp(x - maximum), in one pass."""
    largest, total = emmy.full((rows.size, 1), LOWEST, emmy.f32), emmy.zeros((rows.size, 1))
    for cols in _pieces(x, width):
        values = emmy.load(x, rows, cols, fill=-math.inf).to(emmy.f32)
        new = emmy.maximum(largest, values.max(1, keepdims=True))
        total[...] = total * _exp(largest - new) + _exp(values - new).sum(1, keepdims=True)
        largest[...] = new
    return largest, total


@emmy.kernel
def softmax_rows(x: Array, out: Array, *, ROWS: int, WIDTH: int) -> None:
    for rows in emmy.grid(x.shape[0], tile=ROWS):
        largest, total = _largest_and_total(x, rows, WIDTH)
        for cols in _pieces(x, WIDTH):
            values = emmy.load(x, rows, cols, fill=-math.inf).to(emmy.f32)
            out[rows, cols] = _exp(values - largest) * (1 / total)


@emmy.kernel
def cross_entropy_rows(logits: Array, labels: Array, losses: Array, *, ROWS: int, WIDTH: int) -> None:
    emmy.check(labels.shape[0] == logits.shape[0], "there must be one label for each row")
    for rows in emmy.grid(logits.shape[0], tile=ROWS):
        chosen = emmy.load(logits, rows.index, labels[rows], fill=math.nan)
        largest, total = _largest_and_total(logits, rows, WIDTH)
        losses[rows] = largest[:, 0] - chosen + emmy.log(total[:, 0])


@emmy.kernel
def layer_norm_rows(x: Array, weight: Array, bias: Array, out: Array, eps: Tile, *, ROWS: int, WIDTH: int) -> None:
    """Merges the pieces' means and squared deviations, since E[x²] - E[x]² would cancel."""
    emmy.check((weight.shape == x.shape[1:]) & (bias.shape == x.shape[1:]), "weight and bias must be as long as a row")
    for rows in emmy.grid(x.shape[0], tile=ROWS):
        mean, squares = emmy.zeros((ROWS, 1)), emmy.zeros((ROWS, 1))
        for cols in _pieces(x, WIDTH):
            values, count = x[rows, cols].to(emmy.f32), cols.stop - cols.start
            own_mean = values.sum(1, keepdims=True) * (1 / count)
            centred, shift, share = values - own_mean, own_mean - mean, count / cols.stop
            squares += (centred * centred).sum(1, keepdims=True, where=cols.valid) + cols.start * share * shift * shift
            mean += shift * share
        scale = emmy.rsqrt(squares * (1 / x.shape[1]) + eps)
        for cols in _pieces(x, WIDTH):
            out[rows, cols] = emmy.fma((x[rows, cols].to(emmy.f32) - mean) * scale, weight[cols], bias[cols])


def _tile(x: Any, width: int | None) -> dict[str, int]:
    """Short rows share a tile of about 4,096 elements. A row of 49,152 fills an SM's registers."""
    length = x.shape[1]
    width = width or (49152 if length <= 49152 else 16384 if length <= 65536 else 8192)
    return {"ROWS": max(1, 4096 >> (length - 1).bit_length()), "WIDTH": width}


def softmax(x: Any, *, width: int | None = None) -> Any:
    out = emmy.empty(x.shape, emmy.view(x).dtype, like=x)
    softmax_rows(x, out, **_tile(x, width))
    return out


def cross_entropy(logits: Any, labels: Any, *, width: int | None = None) -> Any:
    """Each row's loss in f32. A label that is no column gives NaN."""
    losses = emmy.empty(logits.shape[:1], emmy.f32, like=logits)
    cross_entropy_rows(logits, labels, losses, **_tile(logits, width or 8192))  # one pass, so nothing need be kept
    return losses


def layer_norm(x: Any, weight: Any, bias: Any, eps: float = 1e-5, *, width: int | None = None) -> Any:
    out = emmy.empty(x.shape, emmy.view(x).dtype, like=x)
    layer_norm_rows(x, weight, bias, out, eps, **_tile(x, width))
    return out
