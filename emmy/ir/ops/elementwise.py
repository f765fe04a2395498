"""The element-wise operations, one row each, with their meaning on NumPy arrays and their derivatives.

Constant folding, launch formulas, the interpreter and the simulator all call `evaluate`. Every float operation rounds
once, to nearest even, and nothing is contracted into an FMA.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from emmy.errors import EmmyError
from emmy.ir.core import DEFINITIONS, Effect, Level, Operands, Value
from emmy.ir.gradient import Differentiable, Gradients, Tile
from emmy.ir.scalar import from_bits, round_to, to_bits
from emmy.ir.types import DTYPES, DType, bool_, f16, f32, i32

_SMALLEST_NORMAL = np.float32(2.0**-126)
_ALL = frozenset(DTYPES.values())
_FLOATS = frozenset(dtype for dtype in _ALL if dtype.is_float and not dtype.is_narrow)
_INTEGERS = frozenset(dtype for dtype in _ALL if dtype.is_integer and not dtype.is_narrow)
_NUMBERS, _BITS = _FLOATS | _INTEGERS, _INTEGERS | {bool_}
# From the language's functions `m`, and the result and the operands as f32 tiles, the derivative by each operand. At a
# kink it is PyTorch's choice.
Slopes = Callable[..., tuple[Any, ...]]


@dataclass(frozen=True)
class Function:
    arity: int
    dtypes: frozenset[DType]
    meaning: Any = None  # None for a conversion, and for a composed function
    slopes: Slopes | None = None
    is_flat: bool = False  # its derivative is zero
    is_composed: bool = False  # the first pass writes it as a sequence of the others
    is_approximate: bool = False  # the GPU's instruction agrees with the meaning only to about two ulps
    is_comparison: bool = False
    commutes: bool = False
    right_identity: int | None = None  # on integers
    spreads_infinity: tuple[int, ...] = ()  # see `Op`. Inf × 0 is NaN.


def _cast(source: DType, dtype: DType, x: np.ndarray) -> np.ndarray:
    if source.is_float and dtype.is_integer:  # truncates and saturates; NaN gives 0
        low, high = dtype.limits
        wide = np.nan_to_num(x.astype(np.float64), nan=0.0)
        inside = np.where((wide > low) & (wide < high), wide, 0).astype(dtype.carrier)
        return np.where(wide >= high, dtype.carrier.type(high), np.where(wide <= low, dtype.carrier.type(low), inside))
    return round_to(dtype, x.astype(np.float32) if dtype.is_float else x)


def _fma(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    product, addend = x.astype(np.float64) * y, z.astype(np.float64)
    total = np.asarray(product + addend)
    # Round the f64 sum to odd, so that the second rounding, to f32, gives what a single one would.
    virtual = total - product
    error = (product - (total - virtual)) + (addend - virtual)
    inexact_and_even = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, error)), total)


def _extreme(pick: np.ufunc, zero_sign: np.ufunc) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def extreme(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f":
            return pick(x, y)
        zero = np.where(zero_sign(np.signbit(x), np.signbit(y)), np.float32(-0.0), np.float32(0.0))
        return np.where((x == 0) & (y == 0), zero, pick(x, y))  # -0 is below +0, as on the GPU

    return extreme


_minimum, _maximum = _extreme(np.minimum, np.logical_or), _extreme(np.maximum, np.logical_and)


def _ignoring_nan(extreme: Callable[..., np.ndarray]) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """NumPy's own `fmax` may let a signalling NaN win."""
    return lambda x, y: np.where(np.isnan(x), y, np.where(np.isnan(y), x, extreme(x, y)))


_fmin, _fmax = _ignoring_nan(_minimum), _ignoring_nan(_maximum)


def _flush(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < _SMALLEST_NORMAL, np.copysign(np.float32(0), x), x)


def _rsqrt(x: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(x.astype(np.float64))


def _exp2(x: np.ndarray) -> np.ndarray:
    return _flush(np.exp2(x.astype(np.float64)))


def _shared(m: Any, wins: Any, ties: Any) -> tuple[Any, Any]:
    first = m.where(wins, 1.0, m.where(ties, 0.5, 0.0))
    return first, 1 - first


def _chosen(m: Any, wins: Any) -> tuple[Any, Any]:
    return m.where(wins, 1.0, 0.0), m.where(wins, 0.0, 1.0)


def _composed(slopes: Slopes) -> Function:
    return Function(slopes.__code__.co_argcount - 2, _FLOATS, slopes=slopes, is_composed=True)


FUNCTIONS = {
    "cast": Function(1, _ALL, None, lambda m, r, x: (1,), spreads_infinity=(0,)),
    "bitcast": Function(1, _ALL - {bool_}),
    "neg": Function(1, _NUMBERS, np.negative, lambda m, r, x: (-1,), spreads_infinity=(0,)),
    "abs": Function(1, _NUMBERS, np.abs, lambda m, r, x: (m.sign(x),), spreads_infinity=(0,)),
    "not": Function(1, _BITS, np.invert),
    "floor": Function(1, _FLOATS, np.floor, is_flat=True),
    "round": Function(1, _FLOATS, np.rint, is_flat=True),
    "sqrt": Function(1, _FLOATS, np.sqrt, lambda m, r, x: (0.5 / r,)),
    "rsqrt": Function(1, _FLOATS, _rsqrt, lambda m, r, x: (-0.5 * r**3,), is_approximate=True),
    "exp2": Function(1, _FLOATS, _exp2, lambda m, r, x: (r * math.log(2),), is_approximate=True),
    "rcp": Function(1, _FLOATS, lambda x: _flush(1 / _flush(x)), is_approximate=True),
    "add": Function(
        2, _NUMBERS, np.add, lambda m, r, x, y: (1, 1), commutes=True, right_identity=0, spreads_infinity=(0, 1)
    ),
    "sub": Function(2, _NUMBERS, np.subtract, lambda m, r, x, y: (1, -1), right_identity=0, spreads_infinity=(0, 1)),
    "mul": Function(
        2, _NUMBERS, np.multiply, lambda m, r, x, y: (y, x), commutes=True, right_identity=1, spreads_infinity=(0, 1)
    ),
    # Its slopes need one division for a row, and not the result.
    "div": Function(2, _FLOATS, np.divide, lambda m, r, x, y: (1 / y, -(x * (1 / y)) * (1 / y)), spreads_infinity=(0,)),
    "floordiv": Function(2, _INTEGERS, np.floor_divide, right_identity=1),  # x // 0 and x % 0 are 0
    "mod": Function(2, _INTEGERS, np.mod),
    "udiv": Function(2, _INTEGERS, np.floor_divide, right_identity=1),  # for x >= 0 and y > 0 only
    "urem": Function(2, _INTEGERS, np.mod),
    "min": Function(2, _NUMBERS, _minimum, lambda m, r, x, y: _shared(m, x < y, x == y), commutes=True),  # a NaN wins
    "max": Function(2, _NUMBERS, _maximum, lambda m, r, x, y: _shared(m, x > y, x == y), commutes=True),
    "fmin": Function(2, _FLOATS, _fmin, lambda m, r, x, y: _chosen(m, (x <= y) | m.isnan(y)), commutes=True),
    "fmax": Function(2, _FLOATS, _fmax, lambda m, r, x, y: _chosen(m, (x >= y) | m.isnan(y)), commutes=True),
    "and": Function(2, _BITS, np.bitwise_and, commutes=True),
    "or": Function(2, _BITS, np.bitwise_or, commutes=True, right_identity=0),
    "xor": Function(2, _BITS, np.bitwise_xor, commutes=True, right_identity=0),
    "shl": Function(2, _INTEGERS, np.left_shift, right_identity=0),  # a count beyond the width shifts every bit out
    "shr": Function(2, _INTEGERS, np.right_shift, right_identity=0),
    "lt": Function(2, _NUMBERS, np.less, is_comparison=True),
    "le": Function(2, _NUMBERS, np.less_equal, is_comparison=True),
    "eq": Function(2, _NUMBERS | _BITS, np.equal, is_comparison=True, commutes=True),
    "ne": Function(2, _NUMBERS | _BITS, np.not_equal, is_comparison=True, commutes=True),
    "select": Function(3, _ALL, np.where),
    "fma": Function(3, frozenset({f32}), _fma, lambda m, r, x, y, z: (y, x, 1), spreads_infinity=(0, 1, 2)),
    "exp": _composed(lambda m, r, x: (r,)),
    "expm1": _composed(lambda m, r, x: (m.exp(x),)),
    "log": _composed(lambda m, r, x: (1 / x,)),
    "log2": _composed(lambda m, r, x: (math.log2(math.e) / x,)),
    "log1p": _composed(lambda m, r, x: (1 / (1 + x),)),
    "sigmoid": _composed(lambda m, r, x: (r * (1 - r),)),
    "softplus": _composed(lambda m, r, x: (m.sigmoid(x),)),
    "tanh": _composed(lambda m, r, x: (1 - r * r,)),
    "erf": _composed(lambda m, r, x: (m.exp(-x * x) * (2 / math.sqrt(math.pi)),)),
    "stop_gradient": Function(1, _FLOATS, is_flat=True, is_composed=True),
    "sin": _composed(lambda m, r, x: (m.cos(x),)),
    "cos": _composed(lambda m, r, x: (-m.sin(x),)),
    "tan": _composed(lambda m, r, x: (1 + r * r,)),
    "asin": _composed(lambda m, r, x: (m.rsqrt(1 - x * x),)),
    "acos": _composed(lambda m, r, x: (-m.rsqrt(1 - x * x),)),
    "atan": _composed(lambda m, r, x: (1 / (1 + x * x),)),
    "pow": _composed(lambda m, r, x, y: (m.where(y == 0, 0, y * x ** (y - 1)), m.where(r == 0, 0, r * m.log(x)))),
    "atan2": _composed(lambda m, r, y, x: (x / (x * x + y * y), -y / (x * x + y * y))),
    "ffloordiv": Function(2, _FLOATS, is_flat=True, is_composed=True),
    "fmod": _composed(lambda m, r, x, y: (1, -m.floor(x / y))),
}


class Elementwise(Differentiable):
    """Each operand is a scalar or has the result's shape. They share one dtype, but for `select`'s condition."""

    __slots__ = ("kind",)
    level, effect, result_count = Level.ANY, Effect.PURE, 1
    arguments = Operands()

    def __init__(self, kind: str, /) -> None:
        self.kind = kind

    def unbound(self) -> Self:
        return type(self)(self.kind)

    @property
    def function(self) -> Function:
        return FUNCTIONS[self.kind]

    @property
    def spreads_infinity(self) -> Sequence[Value]:
        saturates = self.result.dtype.is_narrow
        return [] if saturates else [self.operands[number] for number in self.function.spreads_infinity]

    def verify(self) -> None:
        self.require(len(self.operands) == self.function.arity, "wrong number of operands")
        result, data = self.result, self.operands[self.kind == "select" :]
        dtype, tiles = data[0].dtype, [value for value in self.operands if value.shape]
        self.require(all(value.shape == result.shape for value in tiles), "shapes differ")
        self.require(tiles or not result.shape, "scalars give a tile")
        self.require(all(value.type.layout == result.type.layout for value in tiles), "layouts differ")
        self.require(all(value.dtype is dtype for value in data), "dtypes differ")
        self.require(dtype in self.function.dtypes, f"not defined on {dtype}")
        if self.kind == "bitcast":
            self.require(result.dtype.bits == dtype.bits and result.dtype is not bool_, "widths differ")
        elif self.kind != "cast":
            self.require(result.dtype is (bool_ if self.function.is_comparison else dtype), "wrong result dtype")
        self.require(self.kind != "select" or self.operands[0].dtype is bool_, "the condition is no bool")

    def gradient(self, grad: Tile, found: Gradients) -> None:
        if self.kind == "select":
            condition = found.primal(self.operands[0])
            found.add(self.operands[1], found.where(condition, grad, 0.0))
            found.add(self.operands[2], found.where(condition, 0.0, grad))
        elif self.kind == "bitcast" and {self.result.dtype, self.operands[0].dtype} == {f32, i32}:  # to index a tile
            found.add(self.operands[0], grad)
        elif self.kind == "bitcast" or not self.result.dtype.is_float:
            raise EmmyError(
                "this works on the bits of a float that needs a gradient, and bits have none. Use float arithmetic, or "
                "apply emmy.stop_gradient before the bitcast",
                self.location,
            )
        else:
            for value, term in zip(self.operands, found.chained(self, grad), strict=True):
                found.add(value, term)


DEFINITIONS.update(dict.fromkeys(FUNCTIONS, Elementwise))


def fold_identity(combine: str, dtype: DType) -> float:
    if combine in ("add", "mul"):
        return 1 if combine == "mul" else -0.0 if dtype.is_float else 0
    return ((-np.inf, np.inf) if dtype.is_float else dtype.limits)[combine == "min"]


def evaluate(kind: str, dtype: DType, source: DType, operands: Sequence[Any]) -> np.ndarray:
    """`dtype` is the result's type, and `source` that of the first operand."""
    arrays = [np.asarray(operand) for operand in operands]
    with np.errstate(all="ignore"):
        if kind == "cast":
            return _cast(source, dtype, arrays[0])
        if kind == "bitcast":
            return from_bits(dtype, to_bits(source, arrays[0]))
        if kind == "select":
            return np.where(*arrays)
        if source is f16:
            arrays = [array.astype(f32.carrier) for array in arrays]
        return round_to(dtype, FUNCTIONS[kind].meaning(*arrays))
