"""Atomics. Each changes every element indivisibly, and returns the old values, with zero where one takes no part."""

from typing import Any

from emmy.errors import entry_point
from emmy.ir import ops
from emmy.ir.types import bool_
from emmy.lang.arrays import Array, access
from emmy.lang.tile import Tile, TileLike
from emmy.lang.tracer import error


def _atomic(
    kind: type[ops.Atomic], array: Array, index: tuple[Any, ...], value: TileLike, where: TileLike, *more: TileLike
) -> Tile:
    if isinstance(array, Array) and array.dtype is bool_:
        raise error(f"emmy.{kind.kind} cannot work on {array}, which holds bools: use an i32 array")
    if isinstance(array, Array) and array.dtype.is_narrow:
        raise error(f"emmy.{kind.kind} cannot work on {array}, which holds {array.dtype}: use an f32 or f16 array")
    if isinstance(array, Array) and array.dtype.is_float and kind.combine in ("and", "or", "xor"):
        raise error(f"emmy.{kind.kind} needs integers, and {array} holds {array.dtype}: pass an integer view of it")
    return access(kind, array, index, value, where, *more)


@entry_point
def atomic_add(array: Array, *index: Any, value: TileLike, where: TileLike = True) -> Tile:
    """Adds to each element indivisibly. Returns the old values, and zero for elements that take no part."""
    return _atomic(ops.AtomicAdd, array, index, value, where)


@entry_point
def atomic_max(array: Array, *index: Any, value: TileLike, where: TileLike = True) -> Tile:
    """As `atomic_add`, with `emmy.maximum` in place of the sum."""
    return _atomic(ops.AtomicMax, array, index, value, where)


@entry_point
def atomic_min(array: Array, *index: Any, value: TileLike, where: TileLike = True) -> Tile:
    """As `atomic_add`, with `emmy.minimum` in place of the sum."""
    return _atomic(ops.AtomicMin, array, index, value, where)


@entry_point
def atomic_and(array: Array, *index: Any, value: TileLike, where: TileLike = True) -> Tile:
    """As `atomic_add`, with `&` on integers."""
    return _atomic(ops.AtomicAnd, array, index, value, where)


@entry_point
def atomic_or(array: Array, *index: Any, value: TileLike, where: TileLike = True) -> Tile:
    """As `atomic_add`, with `|` on integers."""
    return _atomic(ops.AtomicOr, array, index, value, where)


@entry_point
def atomic_xor(array: Array, *index: Any, value: TileLike, where: TileLike = True) -> Tile:
    """As `atomic_add`, with `^` on integers."""
    return _atomic(ops.AtomicXor, array, index, value, where)


@entry_point
def atomic_exchange(array: Array, *index: Any, value: TileLike, where: TileLike = True) -> Tile:
    """Stores `value`, and returns what it replaced."""
    return _atomic(ops.AtomicExchange, array, index, value, where)


@entry_point
def atomic_cas(array: Array, *index: Any, expected: TileLike, value: TileLike, where: TileLike = True) -> Tile:
    """Stores `value` where the element has the bits of `expected`. Returns the old values."""
    return _atomic(ops.AtomicCas, array, index, value, where, expected)
