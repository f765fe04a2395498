"""The functions on tiles."""

import math
from collections.abc import Callable, Sequence
from typing import Any, overload

from emmy.errors import EmmyError, entry_point
from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import Bincount, Dot, Permute, Print, Reduce, Slice, Take, Transpose
from emmy.ir.types import DType, f32, i32, i64
from emmy.lang import arithmetic, movement, products
from emmy.lang.promotion import as_dtype, as_value, assign, common_dtype, convert, dtype_of, moved_dtype
from emmy.lang.tile import Product, Tile, TileLike, Variable, operand
from emmy.lang.tracer import current, error

ShapeLike = int | Sequence[int]


def _tile(x: TileLike) -> Tile:
    return Tile(as_value(operand(x)))


@entry_point
def var(x: TileLike, dtype: DType | None = None) -> Variable:
    """A variable that starts as `x`. A Python int gives i64, and a float f32."""
    value = operand(x)
    return Variable(assign(value, dtype_of(value) if dtype is None else as_dtype(dtype), lambda: "the variable"))


@entry_point
def full(shape: ShapeLike, value: TileLike, dtype: DType | None = None) -> Variable:
    """A variable of this shape that starts as `value`."""
    return Variable(movement.broadcast(var(value, dtype)._read(), movement.as_shape(shape)))


@entry_point
def zeros(shape: ShapeLike, dtype: DType = f32) -> Variable:
    """A variable of this shape that starts as zero."""
    return full(shape, 0, as_dtype(dtype))


@entry_point
def arange(start: int, stop: int | None = None, step: int = 1, *, dtype: DType = i64) -> Tile:
    """The numbers of Python's `range`, as a 1-D tile. The bounds are constants."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    numbers = range(*(movement.constant_int(bound, "a bound of emmy.arange") for bound in bounds))
    tile = Tile(movement.iota(len(numbers)))
    tile = tile if numbers.step == 1 else tile * numbers.step
    return (tile + numbers.start if numbers.start else tile).to(dtype)


@entry_point
def broadcast_to(x: TileLike, shape: ShapeLike) -> Tile:
    return Tile(movement.broadcast(as_value(operand(x)), movement.as_shape(shape)))


def _alike(tiles: Sequence[TileLike], axis: Any) -> list[Value]:
    if isinstance(axis, Tile):
        raise error("the tiles to join go in one list, as in emmy.concatenate([x, y], axis=0)")
    operands = [operand(tile) for tile in tiles]
    if not operands:
        raise error("there is nothing to join: give a list of at least one tile")
    dtype = moved_dtype(*operands)
    return [convert(x, dtype) for x in operands]


@entry_point
def concatenate(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Joins tiles along one of their axes."""
    parts = _alike(tiles, axis)
    return Tile(movement.concatenate(parts, movement.as_axis(axis, len(parts[0].shape))))


@entry_point
def stack(tiles: Sequence[TileLike], axis: int = 0) -> Tile:
    """Joins tiles of one shape along a new axis."""
    parts = _alike(tiles, axis)
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise error(f"emmy.stack needs tiles of one shape, not {[part.shape for part in parts]}")
    axis = movement.as_axis(axis, len(shape) + 1)
    layers = [movement.reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts]
    return Tile(movement.concatenate(layers, axis))


@entry_point
def cumsum(x: Tile, axis: int | None = None) -> Tile:
    """Running sums, in f32 for floats, in u64 for u64, and in i64 for other integers and bools."""
    return _tile(x).cumsum(axis)


@entry_point
def elementwise(function: Callable[..., Any], x: Tile, *others: Any) -> Any:
    """function(x, *others), for a function that someone else supplies: an error if it mixes a tile's elements."""
    size, ops = as_value(operand(x)).type.size, current().region.ops
    first = len(ops)
    result = function(x, *others)
    for op in Region(ops=ops[first:]).walk():
        if _mixes_elements(op, size):
            raise EmmyError(
                "this function must work element by element, since the tile's size is its caller's choice, and it "
                "would see only a part of each row. For reductions, products and slices, write a kernel",
                op.location,
            )
    return result


def _mixes_elements(op: Op, size: int) -> bool:
    """Of a tile of that size. To add an axis and then sum or index it, as for a table, leaves each element apart."""
    if (
        not isinstance(op, Reduce | Slice | Dot | Transpose | Permute | Take | Bincount)
        or op.operands[0].type.size < size
    ):
        return False
    return (
        isinstance(op, Dot | Transpose | Permute | Take | Bincount)
        or not size <= op.result.type.size < op.operands[0].type.size
    )


@entry_point
def where(condition: TileLike, x: TileLike, y: TileLike) -> Tile:
    return Tile(arithmetic.select(operand(condition), operand(x), operand(y)))


@entry_point
def maximum(x: TileLike, y: TileLike) -> Any:
    """A NaN wins. Two Python ints give a Python int."""
    if isinstance(x, int) and isinstance(y, int):
        return max(x, y)
    return Tile(arithmetic.binary("max", operand(x), operand(y)))


@entry_point
def minimum(x: TileLike, y: TileLike) -> Any:
    """A NaN wins. Two Python ints give a Python int."""
    if isinstance(x, int) and isinstance(y, int):
        return min(x, y)
    return Tile(arithmetic.binary("min", operand(x), operand(y)))


@entry_point
def clip(x: TileLike, low: TileLike, high: TileLike) -> Any:
    return minimum(maximum(x, low), high)


@overload
def cdiv(x: int, y: int) -> int: ...
@overload
def cdiv(x: Tile, y: Tile | int) -> Tile: ...
@overload
def cdiv(x: int, y: Tile) -> Tile: ...
@entry_point
def cdiv(x: Any, y: Any) -> Any:
    """Integer division that rounds up. On Python ints it works outside a kernel too."""
    if type(x) is type(y) is int and y:  # host code, on the way to a launch
        return -(-x // y)
    if not isinstance(x, Tile) and not isinstance(y, Tile):
        if movement.constant_int(y, "the divisor of emmy.cdiv") == 0:
            raise error("emmy.cdiv cannot divide by zero")
        return -(-movement.constant_int(x, "the dividend of emmy.cdiv") // int(y))
    dtype = common_dtype(operand(x), operand(y))
    if not dtype.is_integer:
        raise error(f"emmy.cdiv needs integers, not {dtype}: for floats, write emmy.ceil(x / y)")
    if dtype is i64 and isinstance(y, int) and y > 0 and not current().bounds.may_wrap(x._read(), y - 1):
        return (x + (y - 1)) // y
    return x // y + (x % y != 0)  # the shorter form wraps at the top of the type


@entry_point
def abs(x: TileLike) -> Tile:
    return Tile(arithmetic.unary("abs", operand(x)))


@entry_point
def floor(x: TileLike) -> Tile:
    return Tile(arithmetic.unary("floor", operand(x)))


@entry_point
def ceil(x: TileLike) -> Tile:
    return -floor(-x) if dtype_of(operand(x)).is_float else floor(x)


@entry_point
def exp(x: TileLike) -> Tile:
    return Tile(arithmetic.float_function("exp", operand(x)))


@entry_point
def exp2(x: TileLike) -> Tile:
    """One instruction on a GPU. Results below 2**-126 become zero."""
    return Tile(arithmetic.float_function("exp2", operand(x)))


@entry_point
def log(x: TileLike) -> Tile:
    return Tile(arithmetic.float_function("log", operand(x)))


@entry_point
def log2(x: TileLike) -> Tile:
    return Tile(arithmetic.float_function("log2", operand(x)))


@entry_point
def sqrt(x: TileLike) -> Tile:
    return Tile(arithmetic.float_function("sqrt", operand(x)))


@entry_point
def rsqrt(x: TileLike) -> Tile:
    return Tile(arithmetic.float_function("rsqrt", operand(x)))


@entry_point
def tanh(x: TileLike) -> Tile:
    return Tile(arithmetic.float_function("tanh", operand(x)))


@entry_point
def erf(x: TileLike) -> Tile:
    return Tile(arithmetic.float_function("erf", operand(x)))


@entry_point
def sin(x: TileLike) -> Tile:
    return Tile(arithmetic.float_function("sin", operand(x)))


@entry_point
def cos(x: TileLike) -> Tile:
    return Tile(arithmetic.float_function("cos", operand(x)))


@entry_point
def fma(x: TileLike, y: TileLike, z: TileLike) -> Tile:
    """x * y + z in f32, rounded once."""
    return Tile(arithmetic.fused_multiply_add(operand(x), operand(y), operand(z)))


@entry_point
def isnan(x: TileLike) -> Tile:
    tile = _tile(x)
    return tile != tile


@entry_point
def isinf(x: TileLike) -> Tile:
    return abs(x) == math.inf


@entry_point
def isfinite(x: TileLike) -> Tile:
    return abs(x) < math.inf


@entry_point
def mma(
    x: Tile, y: Tile, *, x_scale: TileLike | None = None, y_scale: TileLike | None = None, out_dtype: DType = f32
) -> Tile:
    """`x @ y`, always accumulated in FP32, or exactly for 8-bit integers, which `out_dtype=emmy.i32` keeps so.

    `x_scale` is [M, K / G] and `y_scale` [K / G, N]: each multiplies G values along k.
    """
    x_factor, y_factor = (None if scale is None else operand(scale) for scale in (x_scale, y_scale))
    terms = products.Terms(operand(x), operand(y), "fp32", scales=(x_factor, y_factor))
    if (dtype := as_dtype(out_dtype)) is not f32 and not (dtype is i32 and terms.is_exact):
        raise error(
            f"out_dtype must be emmy.f32, or emmy.i32 for integers of at most 8 bits with no scales, and not {dtype} "
            f"for {x.dtype}: convert the result with .to(dtype)"
        )
    return Product(terms, dtype)


@entry_point
def mma_hybrid(x: Tile, y: Tile, promote_every: int | None = None) -> Tile:
    """`x @ y` on f16 or FP8 tiles, summed in f16 for `promote_every` products at a time, and in FP32 across those."""
    return Product(products.Terms(operand(x), operand(y), "hybrid", promote_every))


def _scramble(bits: Tile) -> Tile:
    """The output function of SplitMix64. The masks turn i64's signed shifts into unsigned ones."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> shift & (1 << 64 - shift) - 1)) * (multiplier - (1 << 64))
    return bits ^ (bits >> 31 & (1 << 33) - 1)


@entry_point
def random(seed: TileLike, index: TileLike) -> Tile:
    """Uniform f32 numbers in [0, 1) that depend only on the integers `seed` and `index`, which broadcast together."""
    key, counter = _tile(seed), _tile(index)
    if not (key.dtype.is_integer and counter.dtype.is_integer):
        raise error(f"emmy.random needs an integer seed and index, not {key.dtype} and {counter.dtype}")
    golden_ratio = 0x9E3779B97F4A7C15 - (1 << 64)
    bits = _scramble(counter.to(i64) * golden_ratio + _scramble(key.to(i64) + golden_ratio))
    return ((bits >> 40).to(i32) & (1 << 24) - 1).to(f32) * 2.0**-24


@entry_point
def print(*items: Any) -> None:
    """Prints tiles, scalars and constants each time that the running kernel gets here."""
    labels, values = [""], []
    for position, item in enumerate(items):
        labels[-1] += " " * bool(position)
        if isinstance(item, Tile):
            values.append(item._read())
            labels.append("")
        else:
            labels[-1] += str(item)
    current().op(Print(labels=tuple(labels)), values)
