"""RMS normalisation along the last axis, with f32 statistics."""

from __future__ import annotations

import math
from typing import Any

import emmy
from emmy import Array, Span, Tile
from emmy.ops.arguments import as_matrices, floats, output, real

TILE = 4096  # elements: 16-byte loads, several in flight for each thread
REDONE_TILE = 512  # small, so that the rare path claims no registers
LONGEST_IN_REGISTERS = 16384

Index = tuple[Span | Tile, ...]


@emmy.kernel
def normalise_rows(x: Array, weight: Array | None, out: Array, eps: Tile, *, ROWS: int) -> None:
    """Reads each row once, and holds it in registers."""
    for rows in emmy.grid(x.shape[:-1], tile=(*[None] * (x.ndim - 2), ROWS)):
        values = x[*rows, :].to(emmy.f32)
        weights = 1.0 if weight is None else weight[:]
        mean_square = (values * values).sum(1, keepdims=True) * (1 / values.shape[1]) + eps
        out[*rows, :] = (values * emmy.rsqrt(mean_square) * weights).to(out.dtype)
        _redo_extremes(x, weight, out, eps, rows, mean_square)


@emmy.kernel
def normalise_long_rows(x: Array, weight: Array | None, out: Array, eps: Tile) -> None:
    """Reads each row twice, the second time mostly from L2."""
    for row in emmy.grid(x.shape[:-1], tile=(None,) * (x.ndim - 1)):
        mean_square = _in_two_passes(x, weight, out, eps, row, (TILE,))
        _redo_extremes(x, weight, out, eps, row, mean_square)


def _in_two_passes(
    x: Array, weight: Array | None, out: Array, eps: Tile, rows: Index, tile: tuple[int, ...], gain: Tile | float = 1.0
) -> Tile:
    """Normalises the rows as if they were `gain` times as large, and returns their mean square plus eps."""
    length, squares = x.shape[-1], emmy.zeros(tile, emmy.f32)
    for cols in emmy.tiles(length, tile[-1]):
        values = x[*rows, cols].to(emmy.f32) * gain
        squares += values * values
    mean_square = squares.sum(-1, keepdims=len(tile) > 1) / length + eps * gain * gain
    scale = emmy.rsqrt(mean_square)
    for cols in emmy.tiles(length, tile[-1]):
        values, weights = x[*rows, cols], 1.0 if weight is None else weight[cols]
        out[*rows, cols] = (values.to(emmy.f32) * gain * scale * weights).to(out.dtype)
    return mean_square


def _redo_extremes(x: Array, weight: Array | None, out: Array, eps: Tile, rows: Index, mean_square: Tile) -> None:
    """Where a row's squares have left f32's range, a power of two brings them back. Those of f16 never leave it."""
    if x.dtype is emmy.f16:
        return
    gain = emmy.where(mean_square == math.inf, 2.0**-80, emmy.where(mean_square < 2.0**-100, 2.0**96, 1.0))
    with emmy.when((gain != 1).any()):
        tile = *gain.shape[:1], emmy.cdiv(REDONE_TILE, gain.size)
        _in_two_passes(x, weight, out, eps, rows, tile, gain)


@emmy.replayed
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Any:
    """x / sqrt(mean(x², axis=-1) + eps) * weight, computed in f32 and rounded once."""
    x = floats("x", x)
    if x.ndim == 0:
        raise emmy.EmmyError("`x` has no axes. Pass a vector, or an array of rows.")
    length = x.shape[-1]
    if weight is not None:
        weight = floats("weight", weight, beside=x)
        if weight.shape != (length,):
            raise emmy.EmmyError(f"`weight` has shape {weight.shape}, but the rows of `x` call for shape {(length,)}.")
    if not real(eps) >= 0:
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
