"""RMS normalisation along the last axis, with f32 statistics."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import emmy
from emmy import Array, Span, Tile
from emmy.ops.arguments import as_matrices, extra_output, floats, output, real, shaped

TILE = 4096  # elements: 16-byte loads, several in flight for each thread
REDONE_TILE = 512  # small, so that the rare path claims no registers
LONGEST_IN_REGISTERS = 16384
LONGEST_WITH_GRADIENTS = 8192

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
    gain = _gain(mean_square)
    with emmy.when((gain != 1).any()):
        tile = *gain.shape[:1], emmy.cdiv(REDONE_TILE, gain.size)
        _in_two_passes(x, weight, out, eps, rows, tile, gain)


def _gain(mean_square: Tile) -> Tile:
    return emmy.where(mean_square == math.inf, 2.0**-80, emmy.where(mean_square < 2.0**-100, 2.0**96, 1.0))


@emmy.kernel
def row_gradients(
    grad: Array, x: Array, weight: Array | None, dx: Array, partials: Array | None, eps: Tile, parts: Tile,
    *, ROWS: int, WHOLE: bool,
) -> None:  # fmt: skip
    """Each part takes every so-manyth tile of rows, and sums their gradients of the weight in a row of `partials`.

    WHOLE rows are read once, and held in registers. Others go in pieces, which are read again.
    """
    length = emmy.static(x.shape[-1]) if WHOLE else x.shape[-1]
    width, counts = length if WHOLE else TILE, (*x.shape[:-2], emmy.cdiv(x.shape[-2], ROWS))

    def pieces() -> Any:
        return [emmy.span(0, width)] if WHOLE else emmy.tiles(length, width)

    def means(rows: Index, gain: Tile | float) -> tuple[Tile, Tile]:
        """Of x² with eps, and of x times the normalised rows' gradient, as if x were `gain` times as large."""
        squares, products = emmy.zeros((ROWS, width)), emmy.zeros((ROWS, width))
        for cols in pieces():
            values = x[*rows, cols].to(emmy.f32) * gain
            squares += values * values
            products += values * grad[*rows, cols] * (1.0 if weight is None else weight[cols])
        return squares.sum(1, keepdims=True) / length + eps * gain * gain, products.sum(1, keepdims=True) / length

    for part in emmy.grid(parts):
        d_weight = emmy.zeros((ROWS, width))
        for number in emmy.range(part, math.prod(counts), parts):
            *outer, tile = (number // math.prod(counts[axis + 1 :]) % counts[axis] for axis in range(len(counts)))
            rows = *outer, emmy.span(tile * ROWS, ROWS)
            mean_square, mean_product = map(emmy.var, means(rows, 1.0))
            gain = 1.0 if x.dtype is emmy.f16 else _gain(mean_square)
            if isinstance(gain, Tile):
                with emmy.when((gain != 1).any()):
                    mean_square[...], mean_product[...] = means(rows, gain)
            scale = emmy.where(rows[-1].index[:, None] < x.shape[-2], emmy.rsqrt(mean_square), 0)
            for cols in pieces():
                normalised, grads = x[*rows, cols].to(emmy.f32) * gain * scale, grad[*rows, cols].to(emmy.f32)
                weighted = grads if weight is None else grads * weight[cols]
                dx[*rows, cols] = ((weighted - normalised * (mean_product * scale)) * scale * gain).to(dx.dtype)
                if WHOLE:
                    d_weight += grads * normalised
                elif partials is not None:
                    so_far = emmy.load(partials, part, cols, where=number != part)
                    partials[part, cols] = so_far + (grads * normalised)[0]
        if WHOLE and partials is not None:
            partials[part, :] = d_weight.sum(0)


@emmy.kernel
def add_rows(partials: Array, out: Array) -> None:
    for cols in emmy.grid(out.shape[0], tile=32):
        acc = emmy.zeros((64, 32))
        for rows in emmy.tiles(partials.shape[0], 64):
            acc += partials[rows, cols]
        out[cols] = acc.sum(0).to(out.dtype)


@emmy.replayed
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Any:
    """x / sqrt(mean(x², axis=-1) + eps) * weight, computed in f32 and rounded once."""
    x, weight = _operands(x, weight, eps)
    length = x.shape[-1]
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


@emmy.replayed
def rms_norm_backward(
    grad: Any, x: Any, weight: Any = None, eps: float = 1e-6, *, into: Sequence[Any] | None = None
) -> tuple[Any, Any]:
    """The gradients of `x` and `weight`, given that of `rms_norm`'s result. `into` is a pair of arrays to write."""
    x, weight = _operands(x, weight, eps)
    grad, into = shaped("grad", grad, x.shape, x), (None, None) if into is None else into
    if not (isinstance(into, tuple | list) and len(into) == 2 and (weight is not None or into[1] is None)):
        raise emmy.EmmyError("`into` must be a pair of arrays, for `x` and `weight`, or for `x` and then None.")
    inputs = [("grad", grad), ("x", x)] + ([] if weight is None else [("weight", weight)])
    (dx, view), d_weight = extra_output("into[0]", into[0], x.shape, x.dtype, x, inputs), None
    if weight is not None:
        d_weight, _ = extra_output("into[1]", into[1], weight.shape, weight.dtype, x, [*inputs, ("into[0]", view)])

    length, arrays = x.shape[-1], (grad, x, view)
    matrices: list[Any] = [array.reshape(math.prod(x.shape[:-1]), length) for array in arrays]
    grad, x, view = arrays if None in matrices else matrices
    rows = max(1, TILE >> (length - 1).bit_length())
    parts = min(2 * emmy.target(like=x).sms, math.prod(x.shape[:-2]) * emmy.cdiv(x.shape[-2], rows))
    partials = None if weight is None else emmy.empty((parts, length), emmy.f32, like=x)
    if 0 not in x.shape:
        row_gradients(
            grad, x, weight, view, partials, float(eps), parts, ROWS=rows, WHOLE=length <= LONGEST_WITH_GRADIENTS
        )
    if weight is not None:
        add_rows(partials, d_weight)
    return dx, d_weight


def _operands(x: Any, weight: Any, eps: Any) -> tuple[emmy.View, emmy.View | None]:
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
    return x, weight
