"""RMS normalisation along the last axis, with f32 statistics."""

from __future__ import annotations

import numbers
from typing import Any

import emmy
from emmy import Array, Tile
from emmy.ops.arguments import as_matrices, floats, output

TILE = 4096  # elements: 16-byte loads, several in flight for each thread
LONGEST_IN_REGISTERS = 16384


@emmy.kernel
def normalise_rows(x: Array, weight: Array | None, out: Array, eps: Tile, *, ROWS: int) -> None:
    """Reads each row once, and holds it in registers."""
    for *outer, rows in emmy.grid(x.shape[:-1], tile=(*[None] * (x.ndim - 2), ROWS)):
        values = x[*outer, rows, :].to(emmy.f32)
        weights = 1.0 if weight is None else weight[:]
        mean_square = (values * values).sum(1, keepdims=True) * (1 / values.shape[1])
        out[*outer, rows, :] = (values * emmy.rsqrt(mean_square + eps) * weights).to(out.dtype)


@emmy.kernel
def normalise_long_rows(x: Array, weight: Array | None, out: Array, eps: Tile) -> None:
    """Reads each row twice, the second time mostly from L2."""
    length = x.shape[-1]
    for row in emmy.grid(x.shape[:-1], tile=(None,) * (x.ndim - 1)):
        squares = emmy.zeros((TILE,), emmy.f32)
        for cols in emmy.tiles(length, TILE):
            values = x[*row, cols].to(emmy.f32)
            squares += values * values
        scale = emmy.rsqrt(squares.sum(0) / length + eps)
        for cols in emmy.tiles(length, TILE):
            values, weights = x[*row, cols], 1.0 if weight is None else weight[cols]
            out[*row, cols] = (values.to(emmy.f32) * scale * weights).to(out.dtype)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Any:
    """x / sqrt(mean(x², axis=-1) + eps) * weight, computed in f32 and rounded once."""
    x = floats("x", x)
    if x.ndim == 0:
        raise emmy.EmmyError("`x` has no axes, and rms_norm works along the last one.")
    length = x.shape[-1]
    if weight is not None:
        weight = floats("weight", weight, beside=x)
        if weight.shape != (length,):
            raise emmy.EmmyError(f"`weight` has shape {weight.shape}, but the rows of `x` call for shape {(length,)}.")
    if not (isinstance(eps, numbers.Real) and eps >= 0):
        raise emmy.EmmyError(f"`eps` must be a number that is zero or more, not {eps!r}.")

    result, view = output(out, x.shape, None, like=x)
    if out is not None and (view.overlaps(x) or (weight is not None and view.overlaps(weight))):
        raise emmy.EmmyError("`out` overlaps `x` or `weight`. Leave `out` out, or pass another array.")
    if 0 in x.shape:
        return result
    if x.ndim != 2:
        x, view = as_matrices(x, view)
    if length > LONGEST_IN_REGISTERS:
        normalise_long_rows(x, weight, view, float(eps))
    else:
        # A power of two of rows, which divides evenly among warps.
        normalise_rows(x, weight, view, float(eps), ROWS=max(1, TILE >> (length - 1).bit_length()))
    return result
