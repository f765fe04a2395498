"""The derivative of an element-wise function, in forward mode over the operations that a call of it traced."""

import functools
import operator
from collections.abc import Callable
from types import SimpleNamespace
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

_FUNCTIONS = SimpleNamespace(
    cos=cos, exp=exp, floor=floor, isnan=isnan, log=log, rsqrt=rsqrt, sigmoid=sigmoid, sign=sign, sin=sin, where=where
)
Slope = Tile | int  # an int stands for a constant tile, and spares the arithmetic


def partials_of(op: Elementwise, primal: Callable[[Value], Tile]) -> tuple[TileLike, ...]:
    assert op.function.slopes is not None
    return op.function.slopes(_FUNCTIONS, *(primal(value).to(f32) for value in (op.result, *op.operands)))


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
    if not op.result.dtype.is_float or op.function.is_flat:
        return None
    if op.kind == "select":  # not a product, so that a NaN in the other arm stays there
        chosen = where(Tile(op.operands[0]), *(slopes.get(value, 0) for value in op.operands[1:]))
        return broadcast_to(chosen.to(f32), op.result.shape)
    partials = partials_of(op, Tile)
    pairs = [(slopes[value], partial) for value, partial in zip(op.operands, partials, strict=True) if value in slopes]
    total = functools.reduce(operator.add, (_times(*pair) for pair in pairs))
    return total if isinstance(total, int) else broadcast_to(total, op.result.shape)


def _times(x: Any, y: Any) -> Slope:
    return y if isinstance(x, int) and x == 1 else x if isinstance(y, int) and y == 1 else x * y
