"""Rounding, signs, activations, the inverse circular functions, and other element-wise functions of NumPy's."""

from typing import Any

from emmy.errors import entry_point
from emmy.lang import arithmetic
from emmy.lang.functions import maximum, minimum, where
from emmy.lang.promotion import as_value, dtype_of
from emmy.lang.tile import Tile, TileLike, operand


@entry_point
def round(x: TileLike) -> Tile:
    """To the nearest whole number, in the same dtype. Ties go to the even one."""
    return Tile(arithmetic.unary("round", operand(x)))


@entry_point
def sign(x: TileLike) -> Tile:
    """-1, 0 or 1 in the same dtype. As in NumPy, NaN stays NaN."""
    tile = Tile(as_value(operand(x)))
    if tile.dtype.kind in ("bool", "uint"):
        return (tile != 0).to(tile.dtype)
    return where(tile > 0, 1, where(tile < 0, -1, abs(tile)))


@entry_point
def fmax(x: TileLike, y: TileLike) -> Any:
    """`maximum`, but that a NaN loses."""
    return Tile(arithmetic.float_function("fmax", operand(x), operand(y))) if _has_float(x, y) else maximum(x, y)


@entry_point
def fmin(x: TileLike, y: TileLike) -> Any:
    """`minimum`, but that a NaN loses."""
    return Tile(arithmetic.float_function("fmin", operand(x), operand(y))) if _has_float(x, y) else minimum(x, y)


def _has_float(*operands: TileLike) -> bool:
    return any(not isinstance(x, int) and dtype_of(operand(x)).is_float for x in operands)


@entry_point
def sigmoid(x: TileLike) -> Tile:
    """1 / (1 + exp(-x))."""
    return Tile(arithmetic.float_function("sigmoid", operand(x)))


@entry_point
def softplus(x: TileLike) -> Tile:
    """log(1 + exp(x)), which does not overflow."""
    return Tile(arithmetic.float_function("softplus", operand(x)))


@entry_point
def log1p(x: TileLike) -> Tile:
    """log(1 + x), accurate near zero too."""
    return Tile(arithmetic.float_function("log1p", operand(x)))


@entry_point
def expm1(x: TileLike) -> Tile:
    """exp(x) - 1, accurate near zero too."""
    return Tile(arithmetic.float_function("expm1", operand(x)))


@entry_point
def tan(x: TileLike) -> Tile:
    return Tile(arithmetic.float_function("tan", operand(x)))


@entry_point
def asin(x: TileLike) -> Tile:
    return Tile(arithmetic.float_function("asin", operand(x)))


@entry_point
def acos(x: TileLike) -> Tile:
    return Tile(arithmetic.float_function("acos", operand(x)))


@entry_point
def atan(x: TileLike) -> Tile:
    return Tile(arithmetic.float_function("atan", operand(x)))


@entry_point
def atan2(y: TileLike, x: TileLike) -> Tile:
    """The angle of the point (x, y), from -π to π."""
    return Tile(arithmetic.float_function("atan2", operand(y), operand(x)))
