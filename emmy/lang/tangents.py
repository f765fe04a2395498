"""The derivative of an element-wise function, in forward mode over the operations that a call of it traced."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from emmy.errors import EmmyError, entry_point
from emmy.ir.core import Op, Value
from emmy.ir.ops import Broadcast, Elementwise, Reshape
from emmy.ir.types import f32
from emmy.lang import movement
from emmy.lang.functions import broadcast_to, cos, elementwise, exp, floor, isnan, log, rsqrt, sin, where
from emmy.lang.math import sigmoid, sign
from emmy.lang.promotion import as_value, widened
from emmy.lang.tile import Tile, TileLike, operand
from emmy.lang.tracer import current, error


def _share(wins: Tile, ties: Tile) -> tuple[Tile, Tile]:
    first = where(wins, 1.0, where(ties, 0.5, 0.0))
    return first, 1 - first


# From the result and the operands in f32, the derivative by each operand. At a kink it is PyTorch's choice.
PARTIALS: dict[str, Callable[..., tuple[TileLike, ...]]] = {
    "cast": lambda r, x: (1,),
    "neg": lambda r, x: (-1,),
    "abs": lambda r, x: (sign(x),),
    "add": lambda r, x, y: (1, 1),
    "sub": lambda r, x, y: (1, -1),
    "mul": lambda r, x, y: (y, x),
    "div": lambda r, x, y: (1 / y, -(x * (1 / y)) * (1 / y)),  # so that a row needs one division, and not `r`
    "fma": lambda r, x, y, z: (y, x, 1),
    "fmod": lambda r, x, y: (1, -floor(x / y)),
    "pow": lambda r, x, y: (where(y == 0, 0, y * x ** (y - 1)), where(r == 0, 0, r * log(x))),
    "min": lambda r, x, y: _share(x < y, x == y),
    "max": lambda r, x, y: _share(x > y, x == y),
    "fmin": lambda r, x, y: (where((x <= y) | isnan(y), 1.0, 0.0), where((x <= y) | isnan(y), 0.0, 1.0)),
    "fmax": lambda r, x, y: (where((x >= y) | isnan(y), 1.0, 0.0), where((x >= y) | isnan(y), 0.0, 1.0)),
    "sqrt": lambda r, x: (0.5 / r,),
    "rsqrt": lambda r, x: (-0.5 * r**3,),
    "exp": lambda r, x: (r,),
    "exp2": lambda r, x: (r * math.log(2),),
    "expm1": lambda r, x: (exp(x),),
    "log": lambda r, x: (1 / x,),
    "log2": lambda r, x: (math.log2(math.e) / x,),
    "log1p": lambda r, x: (1 / (1 + x),),
    "sigmoid": lambda r, x: (r * (1 - r),),
    "softplus": lambda r, x: (sigmoid(x),),
    "tanh": lambda r, x: (1 - r * r,),
    "erf": lambda r, x: (exp(-x * x) * (2 / math.sqrt(math.pi)),),
    "sin": lambda r, x: (cos(x),),
    "cos": lambda r, x: (-sin(x),),
    "tan": lambda r, x: (1 + r * r,),
    "asin": lambda r, x: (rsqrt(1 - x * x),),
    "acos": lambda r, x: (-rsqrt(1 - x * x),),
    "atan": lambda r, x: (1 / (1 + x * x),),
    "atan2": lambda r, y, x: (x / (x * x + y * y), -y / (x * x + y * y)),
}
STEPS = ("floor", "round", "ffloordiv", "stop_gradient")  # whose derivative is zero

Slope = Tile | int  # an int stands for a constant tile, and spares the arithmetic


@entry_point
def stop_gradient(x: TileLike) -> Tile:
    """`x` itself, with a gradient of zero."""
    value = as_value(operand(x))
    value = current().cast(value, widened(value.dtype)) if value.dtype.is_float else value
    return Tile(current().apply("stop_gradient", value) if value.dtype.is_float else value)


@entry_point
def derivative(function: Callable[..., Any], x: Tile, *others: Any) -> tuple[Tile, Tile]:
    """function(x, *others), and its derivative by `x` in f32, for a function that works element by element."""
    given, tracer = as_value(operand(x)), current()
    if not given.dtype.is_float:
        raise error(f"emmy.derivative needs a tile of floats, not {given.dtype}: convert it with .to(emmy.f32)")
    own = tracer.value(Reshape(), [given], given.type)  # so that `x` counts as a constant among the others
    first, slopes = len(tracer.region.ops), dict[Value, Slope]({own: 1})
    result = as_value(operand(elementwise(function, Tile(own), *others)))
    for op in tracer.region.ops[first:]:
        if not slopes.keys().isdisjoint(op.inputs()) and (slope := _slope_after(op, slopes)) is not None:
            slopes[op.result] = slope
    return Tile(result), broadcast_to(slopes.get(result, 0), result.shape).to(f32)


def _slope_after(op: Op, slopes: dict[Value, Slope]) -> Slope | None:
    """None where the result moves only in steps."""
    if isinstance(op, Broadcast | Reshape):
        slope, move = slopes[op.source], movement.broadcast if isinstance(op, Broadcast) else movement.reshape
        return slope if isinstance(slope, int) else Tile(move(as_value(operand(slope)), op.result.shape))
    if not isinstance(op, Elementwise) or op.kind == "bitcast":
        raise EmmyError(
            f"emmy.derivative cannot follow a value through `{op.kind}`. Use element-wise arithmetic, with emmy.where "
            "in the place of a branch and Python's `range` in that of a loop",
            op.location,
        )
    if not op.result.dtype.is_float or op.kind in STEPS:
        return None
    if op.kind == "select":  # not a product, so that a NaN in the other arm stays there
        chosen = where(Tile(op.operands[0]), *(slopes.get(value, 0) for value in op.operands[1:]))
        return broadcast_to(chosen.to(f32), op.result.shape)
    partials = PARTIALS[op.kind](*(Tile(value).to(f32) for value in (op.result, *op.operands)))
    pairs = [(slopes[value], partial) for value, partial in zip(op.operands, partials, strict=True) if value in slopes]
    total = functools.reduce(operator.add, (_times(*pair) for pair in pairs))
    return total if isinstance(total, int) else broadcast_to(total, op.result.shape)


def _times(x: Any, y: Any) -> Slope:
    return y if isinstance(x, int) and x == 1 else x if isinstance(y, int) and y == 1 else x * y
