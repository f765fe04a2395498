"""Runs a kernel's own Python on NumPy. This module stands in for `emmy` there, so its names are the language's."""

import builtins
import contextlib
import itertools
import sys
import types

import numpy as np
from fuzz.reference_tiles import Product, Tile, Variable, as_tile, combine, convert, run

f16, bf16, f32, i8, u8, i32, u32, i64, bool = "f16", "bf16", "f32", "i8", "u8", "i32", "u32", "i64", "bool"
i16, u16, u64 = "i16", "u16", "u64"


def execute(function, arguments, accumulate):
    """`arguments` are this module's Arrays, which are changed in place, and Python numbers."""
    run.accumulate, run.conditions = accumulate, []
    on_numpy = types.FunctionType(function.__code__, {**function.__globals__, "emmy": sys.modules[__name__]})
    with np.errstate(all="ignore"):
        on_numpy(*(argument if isinstance(argument, Array) else as_tile(argument) for argument in arguments))


class span:
    def __init__(self, start, size, stop=None):
        end = int(start) + size
        self.start, self.size = Tile(int(start), i64), size
        self.stop = Tile(end if stop is None else min(end, int(stop)), i64)
        self.index = self.start + arange(size)
        self.valid = self.index < self.stop


def tiles(*bounds):
    start, stop, size = (0, *bounds)[-3:]
    return [span(first, size, stop) for first in range(start, stop, size)]


def range(*bounds):
    return [Tile(index, i64) for index in builtins.range(*bounds)] if run.is_active else []


def grid(shape, tile):
    if not isinstance(shape, tuple):
        return range(shape) if tile is None else tiles(shape, tile)
    return itertools.product(*map(grid, shape, tile))


@contextlib.contextmanager
def when(condition):
    run.conditions.append(builtins.bool(as_tile(condition).values))
    yield
    run.last_condition = run.conditions.pop()


def otherwise():
    return when(not run.last_condition)


class Array:
    def __init__(self, values, dtype):
        self.values, self.dtype = values, dtype
        self.shape = tuple(Tile(length, i64) for length in values.shape)

    def __getitem__(self, index):
        return load(self, *(index if isinstance(index, tuple) else (index,)))

    def __setitem__(self, index, value):
        store(self, *(index if isinstance(index, tuple) else (index,)), value=value)


def _reach(array, index, where):
    """Which elements of the tile take part, and their positions in the array."""
    items = [
        span(item.start or 0, (item.stop or length) - (item.start or 0)) if isinstance(item, slice) else item
        for item, length in zip(index, array.values.shape, strict=True)
    ]
    integers = [place for place, item in enumerate(items) if not isinstance(item, span)]
    gathered = np.broadcast_shapes(*(as_tile(items[place]).shape for place in integers))
    first = integers[0] if integers and integers[-1] - integers[0] == len(integers) - 1 else 0
    sizes = [item.size for item in items if isinstance(item, span)]
    shape = (*sizes[:first], *gathered, *sizes[first:])
    span_axes = (axis for axis in builtins.range(len(shape)) if not first <= axis < first + len(gathered))

    takes_part, positions = np.broadcast_to(as_tile(where).values, shape), []
    for item, length in zip(items, array.values.shape, strict=True):
        if isinstance(item, span):
            position, last_axis, length = item.index.values, next(span_axes), min(length, int(item.stop))
        else:
            position, last_axis = np.broadcast_to(as_tile(item).values, gathered), first + len(gathered) - 1
        position = np.broadcast_to(position.reshape(position.shape + (1,) * (len(shape) - 1 - last_axis)), shape)
        takes_part = takes_part & (position >= 0) & (position < length)
        positions.append(position)
    takes_part = np.asarray(takes_part & run.is_active)
    return takes_part, tuple(position[takes_part] for position in positions)


def _spread(value, array, shape):
    return np.broadcast_to(convert(as_tile(value).values, array.dtype), shape)


def load(array, *index, fill=0, where=True):
    takes_part, positions = _reach(array, index, where)
    values = _spread(fill, array, takes_part.shape).copy()
    values[takes_part] = array.values[positions]
    return Tile(values, array.dtype)


def store(array, *index, value, where=True):
    takes_part, positions = _reach(array, index, where)
    array.values[positions] = _spread(value, array, takes_part.shape)[takes_part]


def atomic_add(array, *index, value, where=True):
    """The caller keeps sums exact, and reads the old values only where positions do not repeat."""
    old = load(array, *index, where=where)
    takes_part, positions = _reach(array, index, where)
    np.add.at(array.values, positions, _spread(value, array, takes_part.shape)[takes_part])
    array.values[positions] = convert(array.values[positions], array.dtype)
    return old


def atomic_max(array, *index, value, where=True):
    old = load(array, *index, where=where)
    takes_part, positions = _reach(array, index, where)
    np.maximum.at(array.values, positions, _spread(value, array, takes_part.shape)[takes_part])
    return old


def var(x):
    return Variable(as_tile(x).values, as_tile(x).dtype)


def full(shape, value, dtype):
    return Variable(np.full(shape, value), dtype)


def zeros(shape, dtype=f32):
    return full(shape, 0, dtype)


def arange(*bounds):
    return Tile(np.arange(*bounds), i64)


def broadcast_to(x, shape):
    return Tile(np.broadcast_to(x.values, shape), x.dtype)


def concatenate(parts, axis):
    return Tile(np.concatenate([part.values for part in parts], axis), parts[0].dtype)


def cumsum(x, axis):
    return x.cumsum(axis)


def where(condition, x, y):
    return combine(lambda x, y: np.where(condition.values, x, y), x, y)


def maximum(x, y):
    return combine(np.maximum, x, y)


def minimum(x, y):
    return combine(np.minimum, x, y)


def exp2(x):
    return Tile(np.exp2(x.values), x.dtype)


def fmax(x, y):
    return combine(np.fmax, x, y)


def fmin(x, y):
    return combine(np.fmin, x, y)


def _keeping_dtype(function):
    return lambda x, *others: Tile(function(x.values, *(other.values for other in others)), x.dtype)


round, sign, log1p, expm1, tan = map(_keeping_dtype, (np.round, np.sign, np.log1p, np.expm1, np.tan))
asin, acos, atan, atan2 = map(_keeping_dtype, (np.arcsin, np.arccos, np.arctan, np.arctan2))
sigmoid, softplus = _keeping_dtype(lambda x: 1 / (1 + np.exp(-x))), _keeping_dtype(lambda x: np.logaddexp(0, x))


def tril(x, k):
    return Tile(np.tril(x.values, int(k)), x.dtype)


def triu(x, k):
    return Tile(np.triu(x.values, int(k)), x.dtype)


def eye(rows, columns, k, dtype):
    return Variable(np.eye(rows, columns, int(k)), dtype)


def mma(x, y):
    return Product(x, y, "fp32")


def mma_hybrid(x, y, promote_every=None):
    return Product(x, y, "hybrid")


tma_load = load
