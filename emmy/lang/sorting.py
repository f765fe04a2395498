"""Sorts, by a bitonic network on integers that hold each element's rank and then its position."""

import math

from emmy.errors import entry_point
from emmy.ir.layout import power_of_two_above
from emmy.ir.types import DType, bool_, i16, i32, i64, u32, u64
from emmy.lang.functions import arange, broadcast_to, concatenate, full, isnan, maximum, minimum, where
from emmy.lang.indexing import take_along_axis
from emmy.lang.movement import as_axis, constant_int, permute
from emmy.lang.promotion import as_value, widened
from emmy.lang.tile import Tile, operand
from emmy.lang.tracer import error

_LONGEST_NETWORK = 1024  # for a top-k; a longer axis is thinned out first


@entry_point
def sort(x: Tile, axis: int = -1, *, descending: bool = False) -> Tile:
    """Stable, with NaN as the largest."""
    rows, back = _along_last_axis(x, axis)
    if rows.dtype.is_float or rows.dtype is bool_:
        return take_along_axis(rows, _order(rows, descending), -1).transpose(back)
    (keys,) = _bitonic([~rows if descending else rows])
    return (~keys if descending else keys).transpose(back)


@entry_point
def argsort(x: Tile, axis: int = -1, *, descending: bool = False) -> Tile:
    """The positions that sort the axis. It is stable, with NaN as the largest."""
    rows, back = _along_last_axis(x, axis)
    return _order(rows, descending).to(i64).transpose(back)


@entry_point
def topk(x: Tile, k: int, axis: int = -1) -> tuple[Tile, Tile]:
    """The k largest values and their positions, largest first. NaN is the largest, and the earlier of equals wins."""
    rows, back = _along_last_axis(x, axis)
    if not 1 <= (k := constant_int(k, "k")) <= rows.shape[-1]:
        raise error(f"k must be from 1 to the axis's length, {rows.shape[-1]}, and not {k}")
    positions = _largest(rows, k)
    return take_along_axis(rows, positions, -1).transpose(back), positions.to(i64).transpose(back)


def _along_last_axis(x: Tile, axis: int) -> tuple[Tile, list[int]]:
    """The tile with that axis last, and the order of axes that undoes that."""
    tile = Tile(as_value(operand(x)))
    tile, axis = tile.to(widened(tile.dtype)), as_axis(axis, tile.ndim)
    order = [*(other for other in range(tile.ndim) if other != axis), axis]
    return tile.transpose(order), [order.index(other) for other in range(tile.ndim)]


def _largest(x: Tile, k: int) -> Tile:
    """The k largest lie in the k runs whose maxima are largest."""
    *batch, length = x.shape
    run = 1 << max(1, min(math.isqrt(length // k), _LONGEST_NETWORK // k)).bit_length() - 1
    if length <= _LONGEST_NETWORK or run == 1:
        return _order(x, descending=True)[..., :k]
    x = _padded(x, length + -length % run, -math.inf if x.dtype.is_float else x.dtype.limits[0])
    firsts = _largest(x.reshape(*batch, -1, run).max(-1), k) * run
    positions = (firsts[..., None] + arange(run, dtype=i32)).reshape(*batch, -1)
    return _order(take_along_axis(x, positions, -1), True, positions, x.shape[-1])[..., :k]


def _padded(x: Tile, length: int, filler: float) -> Tile:
    missing = length - x.shape[-1]
    return concatenate([x, full((*x.shape[:-1], missing), filler, x.dtype)], -1) if missing else x


def _ranks(x: Tile) -> tuple[Tile, int]:
    """Signed integers in the same order, and their bits."""
    bits = x.dtype.bits
    if x.dtype.is_float:
        raw, highest = x.bitcast(i16 if bits == 16 else i32).to(i32), (1 << bits - 1) - 1
        return where(isnan(x), highest, where(raw < 0, -(raw & highest), raw)), bits  # so -0 equals 0
    if x.dtype in (u32, u64):
        return (x ^ 1 << bits - 1).bitcast(i32 if bits == 32 else i64), bits
    return x.to(i64 if bits == 64 else i32), bits + (x.dtype.kind != "int")


def _order(x: Tile, descending: bool, positions: Tile | None = None, length: int = 0) -> Tile:
    """The positions, all below `length`, in the order of their elements."""
    if positions is None:
        positions, length = arange(x.shape[-1], dtype=i32), x.shape[-1]
    (ranks, bits), low_bits = _ranks(x), (length - 1).bit_length()
    ranks = ~ranks if descending else ranks
    if bits + low_bits > 64:
        return _bitonic([ranks, broadcast_to(positions, x.shape)])[1]
    dtype: DType = i32 if bits + low_bits <= 32 else i64
    (keys,) = _bitonic([ranks.to(dtype) << low_bits | positions.to(dtype)])
    return keys.to(i32) & (1 << low_bits) - 1


def _bitonic(keys: list[Tile]) -> list[Tile]:
    """In rising order of one key, or of two. Each merge starts by pairing mirror images, so every run rises."""
    length = keys[0].shape[-1]
    size = power_of_two_above(length)
    keys, places = [_padded(key, size, key.dtype.limits[1]) for key in keys], arange(size, dtype=i32)
    for merge in range(size.bit_length() - 1):
        for bit in reversed(range(merge + 1)):
            flip = (2 << bit) - 1 if bit == merge else 1 << bit
            others = [Tile(permute(key._read(), key.ndim - 1, size, flip=flip)) for key in keys]
            keys = _exchanged(keys, others, is_lower=places & 1 << bit == 0)
    return [key[..., :length] for key in keys]


def _exchanged(own: list[Tile], other: list[Tile], is_lower: Tile) -> list[Tile]:
    if len(own) == 1 and own[0].dtype.bits <= 32:
        return [where(is_lower, minimum(own[0], other[0]), maximum(own[0], other[0]))]
    is_less = other[0] < own[0]
    if len(own) == 2:
        is_less |= (other[0] == own[0]) & (other[1] < own[1])
    return [where(is_less == is_lower, theirs, mine) for mine, theirs in zip(own, other, strict=True)]
