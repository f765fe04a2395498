"""The tiles of docs/language.md on NumPy, with none of Emmy's code. Floats are held in FP64, and integers in 64 bits.

Each operation rounds once to its dtype, which leaves open only the order of a sum. So every sum is required to be
exact in any order, and then a device's result must equal the reference's in every element. Scans, and reductions with
a function, have one order, which the reference follows.
"""

import operator
from dataclasses import dataclass, field

import numpy as np

FLOATS = ("f16", "bf16", "f32")
INTEGERS = {"i8": np.int8, "u8": np.uint8, "i32": np.int32, "u32": np.uint32, "i64": np.int64}
INTEGERS |= {"i16": np.int16, "u16": np.uint16, "u64": np.uint64}
# The magnitude of each code, up to the largest that is finite.
MINIFLOATS = {
    name: np.array(
        [(code % per + per * (code >= per)) * 2.0 ** max(code // per - 1, 0) * least for code in range(count)]
    )
    for name, per, least, count in [("e4m3", 8, 2.0**-9, 127), ("e5m2", 4, 2.0**-16, 124), ("e2m1", 2, 0.5, 8)]
}
# A tensor core truncates the terms that it aligns, so f32 sums keep two bits in hand.
_EXACT_UNITS = {"f16": 2**11, "f32": 2**22}
_LARGEST_F16 = 65504


class Inexact(Exception):
    """The kernel has a sum that depends on its order, so no one result is right."""


@dataclass
class Run:
    accumulate: str = "fp32"
    is_split: bool = False  # a variable's sum over a loop then has no one order either
    conditions: list = field(default_factory=list)  # Python runs every `with` block, so a false one disarms its body
    last_condition: bool = True

    @property
    def is_active(self):
        return all(self.conditions)


run = Run()


def limits(dtype):
    if dtype in INTEGERS:
        return np.iinfo(INTEGERS[dtype]).min, np.iinfo(INTEGERS[dtype]).max
    return (0, 1) if dtype == "bool" else (-np.inf, np.inf)


def convert(values, dtype):
    values = np.asarray(values)
    if dtype == "bool":
        return values != 0
    if dtype in MINIFLOATS:
        return np.where(np.isnan(values), 6.0 if dtype == "e2m1" else np.nan, _nearest(values, MINIFLOATS[dtype]))
    if dtype == "e8m0":  # which is given only powers of two
        return values.astype(np.float64)
    if dtype == "bf16":
        fraction, exponent = np.frexp(values if values.dtype.kind == "f" else convert(values, "f32"))
        return convert(np.ldexp(np.rint(fraction * 256), exponent - 8), "f32")
    if dtype in FLOATS:
        return values.astype(np.float16 if dtype == "f16" else np.float32).astype(np.float64)
    held = np.uint64 if dtype == "u64" else np.int64
    if values.dtype.kind == "f":
        low, high = limits(dtype)
        return np.where(values >= high, high, np.clip(np.nan_to_num(values), low, high).astype(held))
    return values.astype(INTEGERS[dtype]).astype(held)


def _nearest(values, sizes):
    size = abs(values.astype(np.float64))
    ties = (sizes[:-1] + sizes[1:]) / 2
    below, above = (np.searchsorted(ties, size, side) for side in ("left", "right"))
    return np.copysign(sizes[np.where(below % 2, above, below)], values)


def sum_dtype(dtype):
    return "f32" if dtype in FLOATS else "u64" if dtype == "u64" else "i64"


def _kind(dtype):
    return 2 if dtype in FLOATS else int(dtype in INTEGERS)


def _promote(x, y):
    if x == y or _kind(x) != _kind(y):
        return max(x, y, key=_kind)
    if x in FLOATS:
        return "f32"
    ends = (*limits(x), *limits(y))
    return next(it for it in (x, y, "i32", "i64") if limits(it)[0] <= min(ends) and max(ends) <= limits(it)[1])


def as_tile(x):
    if isinstance(x, Tile):
        return x
    return Tile(x, "bool" if isinstance(x, bool) else "i64" if isinstance(x, int) else "f32", is_weak=True)


def combine(function, x, y, result=None):
    x, y = (it.to("f32") if it.dtype in MINIFLOATS else it for it in map(as_tile, (x, y)))
    if x.is_weak == y.is_weak:
        dtype = _promote(x.dtype, y.dtype)
    else:
        dtype = max(*((y.dtype, x.dtype) if x.is_weak else (x.dtype, y.dtype)), key=_kind)
    if result == "bool" and dtype in INTEGERS:
        dtype = sum_dtype(dtype)
    values = function(convert(x.values, dtype), convert(y.values, dtype))
    return Tile(values, result or dtype, is_weak=x.is_weak and y.is_weak)


def _finite(values):
    return np.where(np.isfinite(values), values, 0)


def _unit(values):
    """The largest power of two that divides every finite value."""
    fraction, exponent = np.frexp(_finite(values))
    digits = np.ldexp(fraction, 53).astype(np.int64)
    return np.ldexp((digits & -digits).astype(np.float64), exponent - 53).min(initial=2.0**200, where=digits != 0)


def _require(is_exact):
    if run.is_active and not is_exact:
        raise Inexact


def within(index, length):
    """Any position outside the axis becomes `length`."""
    return np.where((index.values >= 0) & (index.values < length), index.values, length).astype(np.int64)


def _operator(function, result=None, swap=False):
    return lambda x, y: combine(function, *((y, x) if swap else (x, y)), result)


class Tile:
    def __init__(self, values, dtype, is_weak=False):
        self.values, self.dtype, self.is_weak = convert(values, dtype), dtype, is_weak
        self.shape = self.values.shape

    __add__ = __radd__ = _operator(operator.add)
    __mul__ = __rmul__ = _operator(operator.mul)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, swap=True)
    __truediv__ = _operator(operator.truediv)
    __floordiv__, __mod__ = _operator(operator.floordiv), _operator(operator.mod)
    __and__, __or__, __xor__ = _operator(operator.and_), _operator(operator.or_), _operator(operator.xor)
    __lshift__, __rshift__ = _operator(operator.lshift), _operator(operator.rshift)
    __lt__, __le__, __eq__ = (_operator(function, "bool") for function in (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = (_operator(function, "bool") for function in (operator.gt, operator.ge, operator.ne))

    def __neg__(self):
        return Tile(-self.values, self.dtype, self.is_weak)

    def __abs__(self):
        return Tile(abs(self.values), self.dtype, self.is_weak)

    def __invert__(self):
        return Tile(~self.values, self.dtype, self.is_weak)

    def __index__(self):
        return int(self.values)

    def __matmul__(self, other):
        return Product(self, other, run.accumulate)

    def __getitem__(self, index):
        padded, index = self._padded(index)
        return Tile(padded[index], self.dtype)

    def _padded(self, index):
        """A copy with one more element, a zero, on each axis that a tile indexes. Positions outside all go there."""
        values, items, axis = np.array(self.values), [], 0
        for item in index if isinstance(index, tuple) else (index,):
            if isinstance(item, Tile):
                values = np.insert(values, self.shape[axis], 0, axis)
            items.append(within(item, self.shape[axis]) if isinstance(item, Tile) else item)
            axis += item is not None
        return values, tuple(items)

    def to(self, dtype):
        return Tile(self.values, dtype)

    def bitcast(self, dtype):
        if dtype in ("u4", "i4", "e2m1"):
            pairs = self.bitcast("u8").values
            codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*self.shape[:-1], -1)
            if dtype == "e2m1":
                return Tile(MINIFLOATS[dtype][codes & 7] * np.where(codes & 8, -1, 1), dtype)
            return Tile(codes - 16 * (codes >> 3) * (dtype == "i4"), "i32")  # in which arithmetic on them is done
        return Tile(np.ascontiguousarray(self.values.astype(INTEGERS[self.dtype])).view(INTEGERS[dtype]), dtype)

    def copy(self):
        return self.to(self.dtype)

    @property
    def T(self):
        return self.transpose()

    def transpose(self, *axes):
        return Tile(self.values.transpose(*axes), self.dtype)

    def reshape(self, shape):
        return Tile(self.values.reshape(shape), self.dtype)

    def _taking_part(self, where, filler):
        return np.where(np.broadcast_to(as_tile(where).values, self.shape), self.values, filler)

    def sum(self, axis=None, *, keepdims=False, where=True):
        terms, dtype = self._taking_part(where, 0), sum_dtype(self.dtype)
        if dtype == "f32":
            _require(abs(_finite(terms)).sum(axis).max() <= _EXACT_UNITS["f32"] * _unit(terms))
        return Tile(convert(terms, dtype).sum(axis, keepdims=keepdims), dtype)

    def max(self, axis=None, *, keepdims=False, where=True):
        return Tile(self._taking_part(where, limits(self.dtype)[0]).max(axis, keepdims=keepdims), self.dtype)

    def min(self, axis=None, *, keepdims=False, where=True):
        return Tile(self._taking_part(where, limits(self.dtype)[1]).min(axis, keepdims=keepdims), self.dtype)

    def any(self, axis=None, **keywords):
        return self.to("bool").max(axis, **keywords)

    def all(self, axis=None, **keywords):
        return self.to("bool").min(axis, **keywords)

    def argmax(self, axis=None, *, keepdims=False):
        return Tile(self.values.argmax(axis, keepdims=keepdims), "i64")

    def argmin(self, axis=None, *, keepdims=False):
        return Tile(self.values.argmin(axis, keepdims=keepdims), "i64")


class Product(Tile):
    def __init__(self, x, y, accumulate, x_scale=None, y_scale=None):
        self.accumulate = accumulate if x.dtype == "f16" else "fp32"
        if x.dtype in ("e4m3", "e5m2"):  # a card may keep 13 bits, and so is held to what f16 keeps
            self.accumulate = "fp16" if accumulate == "fp16" else "hybrid"
        if x_scale is not None:
            x = Tile(x.values * np.repeat(x_scale.values, x.shape[1] // x_scale.shape[1], 1), "f32")
        if y_scale is not None:
            y = Tile(y.values * np.repeat(y_scale.values, y.shape[0] // y_scale.shape[0], 0), "f32")
        super().__init__(x.values @ y.values, "f32")
        self.unit = _unit(x.values) * _unit(y.values)
        x, y = _finite(x.values), _finite(y.values)
        self.reach = (abs(x) @ abs(y) + abs(x @ y)) / 2  # no partial sum is further from zero
        self.require_exact(self.reach, self.unit)

    def require_exact(self, reach, unit):
        _require(reach.max() <= unit * _EXACT_UNITS["f32" if self.accumulate == "fp32" else "f16"])
        _require(reach.max() <= _LARGEST_F16 or self.accumulate != "fp16")


class Variable(Tile):
    def __init__(self, values, dtype):
        super().__init__(values, dtype)
        self._open_sum = 0, np.inf  # the reach and unit of products that may still share an f16 partial sum

    def __setitem__(self, index, value):
        if not run.is_active:
            return
        padded, index = self._padded(index)
        padded[index] = convert(as_tile(value).values, self.dtype)
        old, self.values = self.values, np.asarray(padded[tuple(map(slice, self.shape))])
        self._open_sum = 0, np.inf
        if run.is_split and self.dtype == "f32":
            both = _finite(np.stack([old, self.values]))
            _require(abs(both).max() <= _EXACT_UNITS["f32"] * _unit(both))

    def __iadd__(self, other):
        reach, unit = self._open_sum
        if isinstance(other, Product):
            reach, unit = reach + other.reach, min(unit, other.unit)
            other.require_exact(reach, unit)
            largest = (abs(_finite(self.values)) + other.reach).max()
            _require(largest <= _EXACT_UNITS["f32"] * min(unit, _unit(self.values)))
        self[...] = self + other
        if isinstance(other, Product) and run.is_active:
            self._open_sum = reach, unit
        return self

    def __isub__(self, other):
        self[...] = self - other
        return self

    def __imul__(self, other):
        self[...] = self * other
        return self
