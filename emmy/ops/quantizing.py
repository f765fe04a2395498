"""`quantize`: rounds each block to its nearest codes. The same kernels quantise a product's input."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import emmy
from emmy import Array, DType, Span, Tile
from emmy.ops.arguments import floats
from emmy.ops.codes import Codes
from emmy.ops.gemm import with_aligned_rows
from emmy.ops.norms import LONGEST_IN_REGISTERS, TILE
from emmy.ops.weights import QuantizedWeight

LARGEST = {"fp8": 448.0, "int8": 127.0, "fp4": 6.0}  # of each kind's codes
SMALLEST_SCALE = 2.0**-126  # of 8-bit codes, for a block of zeros
_GROUP_UNIT = 16


class Format(NamedTuple):
    kind: str
    group: int | None  # by default. None is a whole row.
    is_fixed: bool = False


FORMATS = {
    "int4": Format("int4", 32),
    "int8": Format("int8", None),
    "fp8": Format("fp8", None),
    "mxfp4": Format("fp4", 32, is_fixed=True),
    "nvfp4": Format("fp4", 16, is_fixed=True),
}


@emmy.entry_point
def quantize(weight: Any, format: str, *, group: int | None = None) -> QuantizedWeight:
    """Quantises a matrix of outputs by inputs to "int4", "int8", "fp8", "mxfp4" or "nvfp4", for `linear`.

    `group` inputs share a scale: by default 32 for "int4", and a whole row for "int8" and "fp8".
    """
    kind, group = checked_format(format, group)
    view = floats("weight", weight)
    if view.ndim != 2 or 0 in view.shape:
        raise emmy.EmmyError(f"`weight` has shape {view.shape}, not (outputs, inputs).")
    (n, k), is_packed = view.shape, kind in ("int4", "fp4")
    if is_packed and k % 2:
        raise emmy.EmmyError(f"`weight` has {k} inputs, and {format} holds them in pairs. Pad it, or use 8 bits.")
    group = min(group or k, k)
    codes = emmy.empty((n, k // 2 if is_packed else k), emmy.u8 if is_packed else code_dtype(kind), like=view)
    scales = _transposed(emmy.empty((emmy.cdiv(k, group), n), _scale_dtype(format, view.dtype, group == k), like=view))
    outer = None
    if format == "nvfp4":
        maxima, outer = emmy.empty((n, 1), emmy.f32, like=view), emmy.empty((1, 1), emmy.f32, like=view)
        _largest(view, maxima, divisor=1.0)
        _largest(emmy.view(maxima).T, outer, divisor=LARGEST["fp8"] * LARGEST["fp4"])
    _encode(view, codes, scales, outer, kind, group)
    return QuantizedWeight(kind, codes, scales, (1, group), outer_scales=outer, quantize_inputs=format == "fp8")


def checked_format(format: Any, group: Any) -> tuple[str, int | None]:
    """The kind of its codes, and the group."""
    if not isinstance(format, str) or format not in FORMATS:
        raise emmy.EmmyError(f"`format` is {format!r}. Use one of {', '.join(map(repr, FORMATS))}.")
    kind, default, is_fixed = FORMATS[format]
    if group is None:
        return kind, default
    size = operator.index(group) if hasattr(group, "__index__") else 0
    if is_fixed and size != default:
        raise emmy.EmmyError(f"`group` is {group!r}, but {format} has groups of {default}. Leave `group` out.")
    if size < 1 or size % _GROUP_UNIT:
        raise emmy.EmmyError(f"`group` is {group!r}. It must be a multiple of {_GROUP_UNIT}, such as 32 or 128.")
    return kind, size


def quantize_input(x: emmy.View, kind: str, group: int | None) -> Codes:
    """With an f32 scale for each group of each row."""
    (m, k), codes = x.shape, with_aligned_rows(x.shape, code_dtype(kind), like=x)
    scales = with_aligned_rows((emmy.cdiv(k, group or k), m), emmy.f32, like=x).T
    _encode(x, codes, scales, None, kind, group or k)
    return Codes(kind, codes, scales, (1, group))


def code_dtype(kind: str) -> DType:
    return emmy.e4m3 if kind == "fp8" else emmy.i8


def _scale_dtype(format: str, own: DType, is_whole_row: bool) -> DType:
    """A scale that a product applies to each tile is quickest in the product's dtype."""
    if format in ("mxfp4", "nvfp4"):
        return emmy.e8m0 if format == "mxfp4" else emmy.e4m3
    return emmy.f32 if format == "fp8" or is_whole_row else own


def _transposed(array: Any) -> Any:
    """A step of a product wants one group's scales for many rows, so those lie together."""
    return array.T if hasattr(array, "T") else emmy.view(array).T


def _encode(x: emmy.View, codes: Any, scales: Any, outer: Any, kind: str, group: int) -> None:
    if group > LONGEST_IN_REGISTERS:
        _encode_long_groups(x, codes, scales, kind=kind, group=group)
        return
    count = max(1, min(TILE // 4, x.shape[1]) // group)
    rows = max(1, TILE >> (count * group - 1).bit_length())
    _encode_groups(x, codes, scales, outer, kind=kind, group=group, ROWS=rows, COUNT=count)


@emmy.kernel
def _encode_groups(
    x: Array, codes: Array, scales: Array, outer: Array | None, *, kind: str, group: int, ROWS: int, COUNT: int
) -> None:
    """Reads each group once, and holds it in registers."""
    for rows, ks in emmy.grid(x.shape, tile=(ROWS, COUNT * group)):
        values = x[rows, ks].to(emmy.f32).reshape(ROWS, COUNT, group)
        gain = 1.0 if outer is None else outer[0, 0]
        scale = _scale(kind, _extreme(kind, values), scales.dtype, gain)
        scales[rows, emmy.span(ks.start // group, COUNT)] = scale
        levels = values / _divisor(scale.to(emmy.f32) * gain)[:, :, None]
        _store(codes, rows, ks, kind, levels.reshape(ROWS, ks.size))


@emmy.kernel
def _encode_long_groups(x: Array, codes: Array, scales: Array, *, kind: str, group: int) -> None:
    """Reads each group twice, the second time mostly from L2."""
    for rows, number in emmy.grid(scales.shape, tile=(1, None)):
        start, stop, extremes = number * group, (number + 1) * group, emmy.zeros((1, TILE))
        for ks in emmy.tiles(start, stop, TILE):
            values = x[rows, ks].to(emmy.f32)
            extremes[...] = emmy.where((abs(values) > abs(extremes)) | emmy.isnan(values), values, extremes)
        scale = _scale(kind, _extreme(kind, extremes), scales.dtype, 1.0)
        scales[rows, number] = scale
        for ks in emmy.tiles(start, stop, TILE):
            _store(codes, rows, ks, kind, x[rows, ks].to(emmy.f32) / _divisor(scale.to(emmy.f32))[:, None])


@emmy.kernel
def _largest(x: Array, out: Array, *, divisor: float) -> None:
    """Each row's largest magnitude, over `divisor`."""
    for rows in emmy.grid(x.shape[0], tile=8):
        largest = emmy.zeros((8, TILE // 8))
        for ks in emmy.tiles(x.shape[1], TILE // 8):
            largest[...] = emmy.maximum(largest, abs(x[rows, ks].to(emmy.f32)))
        out[rows, 0] = emmy.maximum(largest.max(1) / divisor, SMALLEST_SCALE)


def _extreme(kind: str, values: Tile) -> Tile:
    """The largest magnitude along the last axis. For "int4" it keeps its sign."""
    largest = abs(values).max(-1)
    return emmy.where(values.max(-1) == largest, largest, -largest) if kind == "int4" else largest


def _scale(kind: str, extreme: Tile, dtype: DType, outer: Tile | float) -> Tile:
    if kind == "int4":  # the extreme becomes -8, so that all 16 codes are of use
        return (extreme / -8).to(dtype)
    if dtype is emmy.e8m0:  # OCP's rule: the extreme's exponent, less that of the largest code
        exponent = extreme.bitcast(emmy.i32) >> 23 & 255
        return emmy.where(exponent == 255, 255, emmy.maximum(exponent - 2, 0)).to(emmy.u8).bitcast(dtype)
    return emmy.maximum(extreme / LARGEST[kind] / outer, SMALLEST_SCALE).to(dtype)


def _divisor(scale: Tile) -> Tile:
    return emmy.where(scale == 0, 1.0, scale)


def _store(codes: Array, rows: Span, ks: Span, kind: str, levels: Tile) -> None:
    if kind in ("fp8", "int8"):
        codes[rows, ks] = (levels if kind == "fp8" else emmy.round(levels)).to(codes.dtype)
        return
    nibbles = levels.to(emmy.e2m1) if kind == "fp4" else emmy.clip(emmy.round(levels) + 8, 0, 15).to(emmy.u4)
    codes[rows, emmy.span(ks.start // 2, ks.size // 2, ks.stop // 2)] = nibbles.bitcast(emmy.u8)
