"""Runs a kernel's own Python on NumPy. This module stands in for `emmy` there, so its names are the language's."""

import builtins
import contextlib
import functools
import itertools
import operator
import sys
import types

import numpy as np
from fuzz.reference_tiles import Product, Tile, Variable, as_tile, combine, convert, run, sum_dtype, within

f16, bf16, f32, i8, u8, i32, u32, i64, bool = "f16", "bf16", "f32", "i8", "u8", "i32", "u32", "i64", "bool"
i16, u16, u64 = "i16", "u16", "u64"
e4m3, e5m2, e8m0, e2m1, i4, u4 = "e4m3", "e5m2", "e8m0", "e2m1", "i4", "u4"


def execute(function, arguments, accumulate, is_split):
    """`arguments` are this module's Arrays, which are changed in place, and Python numbers."""
    run.accumulate, run.is_split, run.conditions = accumulate, is_split, []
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


def while_(condition):
    steps = itertools.takewhile(lambda _: run.is_active and condition().values, itertools.count())
    return (Tile(step, i64) for step in steps)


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


def _atomic(function):
    """The caller keeps sums exact, and reads the old values only where positions do not repeat."""

    def atomic(array, *index, value, where=True):
        old = load(array, *index, where=where)
        takes_part, positions = _reach(array, index, where)
        function.at(array.values, positions, _spread(value, array, takes_part.shape)[takes_part])
        array.values[positions] = convert(array.values[positions], array.dtype)
        return old

    return atomic


atomic_add, atomic_max, atomic_min = map(_atomic, (np.add, np.maximum, np.minimum))
atomic_and, atomic_or, atomic_xor = map(_atomic, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))


def atomic_exchange(array, *index, value, where=True):
    old = load(array, *index, where=where)
    store(array, *index, value=value, where=where)
    return old


def atomic_cas(array, *index, expected, value, where=True):
    old = load(array, *index, where=where)
    store(array, *index, value=value, where=(old == as_tile(expected).to(array.dtype)) & where)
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


def _each(function, *tiles):
    """Of tiles, or of tuples of them."""
    return tuple(map(function, *tiles)) if isinstance(tiles[0], tuple) else function(*tiles)


def _runs(function, x, axis):
    """The axis's length, and what combines a run of it: first its longest power of two, and then the rest."""

    @functools.cache
    def total(start, stop):
        if stop - start == 1:
            return _each(lambda tile: Tile(tile.values.take(start, axis), tile.dtype), x)
        middle = start + (1 << (stop - start - 1).bit_length() - 1)
        return function(total(start, middle), total(middle, stop))

    return (x[0] if isinstance(x, tuple) else x).shape[axis], total


def reduce(function, x, axis):
    length, total = _runs(function, x, axis)
    return total(0, length)


def scan(function, x, axis, reverse=False):
    """Brent and Kung's order is a Fenwick tree's: the first n are a shorter prefix, and a run of n's lowest bit."""
    if reverse:
        return _each(lambda it: flip(it, axis), scan(function, _each(lambda it: flip(it, axis), x), axis))
    (length, total), prefixes = _runs(function, x, axis), {}
    for n in builtins.range(1, length + 1):
        start = n & n - 1
        prefixes[n] = function(prefixes[start], total(start, n)) if start else total(0, n)
    return _each(lambda *tiles: Tile(np.stack([it.values for it in tiles], axis), tiles[0].dtype), *prefixes.values())


def cumsum(x, axis):
    return scan(operator.add, x.to(sum_dtype(x.dtype)), axis)


def cumprod(x, axis):
    return scan(operator.mul, x.to(sum_dtype(x.dtype)), axis)


def cummax(x, axis):
    return Tile(np.maximum.accumulate(x.values, axis), x.dtype)


def flip(x, axis):
    return Tile(np.flip(x.values, axis), x.dtype)


def argsort(x, axis, descending=False):
    if descending:  # equals keep their order
        return x.shape[axis] - 1 - flip(argsort(flip(x, axis), axis), axis)
    return Tile(np.argsort(x.values, axis, kind="stable"), i64)


def sort(x, axis, descending=False):
    return take_along_axis(x, argsort(x, axis, descending), axis)


def topk(x, k, axis):
    positions = Tile(argsort(x, axis, descending=True).values.take(np.arange(k), axis), i64)
    return take_along_axis(x, positions, axis), positions


def take_along_axis(x, indices, axis):
    padded = np.insert(x.values, x.shape[axis], 0, axis)
    return Tile(np.take_along_axis(padded, within(indices, x.shape[axis]), axis), x.dtype)


def bincount(ids, length, weights=True):
    weights = as_tile(weights)
    is_in_bin = within(ids, length).reshape(-1, 1) == np.arange(length)
    terms = np.where(is_in_bin, np.broadcast_to(weights.values, ids.shape).reshape(-1, 1), 0)
    return Tile(terms, weights.dtype).sum(0)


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


def mma(x, y, **scales):
    return Product(x, y, "fp32", **scales)


def mma_hybrid(x, y, promote_every=None):
    return Product(x, y, "hybrid")


tma_load = load
