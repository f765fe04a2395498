"""Reductions, softmax, running sums and sorts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import emmy
from emmy.graph.ir import index as ix
from emmy.graph.ir.builder import replaced
from emmy.graph.ir.index import Size, axes
from emmy.graph.ir.nodes import Node
from emmy.graph.writing.body import identity_of
from emmy.torch.lowering.rules import Context, axis_of, lowers

Dims = int | Sequence[int] | None

_MOST_WITHOUT_A_SORT = 256  # of a top-k


def _axes(x: Node, dims: Dims) -> list[int]:
    """No dims, or an empty list of them, are all."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(axis_of(dim, x) for dim in dims) if dims and x.shape else list(range(len(x.shape)))


def _reduced(g: Context, combine: str, x: Node, dims: Dims) -> Node:
    """It keeps the axes, at length 1."""
    over = _axes(x, dims)
    result = g.reduce(combine, x, over, identity_of(combine, x.dtype))
    return g.reshape(result, tuple(1 if axis in over else length for axis, length in enumerate(x.shape)))


def _count(x: Node, dims: Dims) -> Size:
    return ix.product(x.shape[axis] for axis in _axes(x, dims))


def _mean(g: Context, x: Node, dims: Dims) -> Node:
    return g.wide("div", _reduced(g, "sum", x, dims), _count(x, dims))


@lowers("sum sum.dim_IntList prims::sum")
def _sum(g: Context, x: Node, dim: Dims = None, keepdim: bool = False, **_: Any) -> Node:
    return g.reshape(_reduced(g, "sum", g.cast(x, g.dtype), dim), g.shape)


lowers("mean mean.dim")(
    lambda g, x, dim=None, keepdim=False, **_: g.reshape(_mean(g, g.cast(x, g.dtype), dim), g.shape)
)
lowers("amax max")(lambda g, x, dim=None, keepdim=False: g.reshape(_reduced(g, "max", x, dim), g.shape))
lowers("amin min")(lambda g, x, dim=None, keepdim=False: g.reshape(_reduced(g, "min", x, dim), g.shape))


def _truth(combine: str, g: Context, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    x = g.cast(x, emmy.bool)
    return x if dim in ([], ()) else g.reshape(_reduced(g, combine, x, dim), g.shape)


lowers("any any.dim any.dims")(lambda *args, **kwargs: _truth("max", *args, **kwargs))
lowers("all all.dim all.dims")(lambda *args, **kwargs: _truth("min", *args, **kwargs))


def _extreme(combine: str, g: Context, x: Node, dim: int | None = None, keepdim: bool = False) -> list[Node]:
    """Its value, and its first position. NaN wins."""
    x, axis = (g.reshape(x, (x.size,)), 0) if dim is None or not x.shape else (x, axis_of(dim, x))
    best, last = _reduced(g, combine, x, axis), x.shape[axis] - 1
    is_best = g.compare("eq", x, best)
    is_best = g.apply("or", emmy.bool, is_best, g.compare("ne", x, x)) if x.dtype.is_float else is_best
    first = g.reshape(_reduced(g, "min", g.where(is_best, g.positions(x.shape, axis), last, emmy.i64), axis), g.shape)
    first.range = 0, last
    return [g.reshape(best, g.shape), first]


lowers("max.dim")(lambda *args, **kwargs: _extreme("max", *args, **kwargs))
lowers("min.dim")(lambda *args, **kwargs: _extreme("min", *args, **kwargs))
lowers("argmax")(lambda *args, **kwargs: _extreme("max", *args, **kwargs)[1])
lowers("argmin")(lambda *args, **kwargs: _extreme("min", *args, **kwargs)[1])


@lowers("var_mean.correction")
def _var_mean(g: Context, x: Node, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> list[Node]:
    mean, count = _mean(g, x, dim), _count(x, dim)
    centred, correction = g.wide("sub", x, mean), 1 if correction is None else correction
    if isinstance(count, int) and isinstance(correction, int | float):
        freedom: Any = max(count - correction, 0)
    else:
        freedom = g.wide("maximum", g.wide("sub", count, correction), 0) if correction else count
    variance = g.wide("div", _reduced(g, "sum", g.wide("mul", centred, centred), dim), freedom)
    return [g.reshape(variance, g.shape), g.reshape(mean, g.shape)]


lowers("var.correction")(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])


def _shifted(g: Context, x: Node, dim: int) -> tuple[Node, Node]:
    largest = _reduced(g, "max", x, dim)
    return g.wide("sub", x, largest), largest


@lowers("_softmax")
def _softmax(g: Context, x: Node, dim: int, half_to_float: bool = False, is_safe: bool = False) -> Node:
    """A safe one gives zeros for a row of -inf."""
    shifted, largest = _shifted(g, x, dim)
    weights = g.wide("exp", shifted)
    result = g.wide("mul", weights, g.wide("div", 1, _reduced(g, "sum", weights, dim)))
    if is_safe:
        result = g.where(g.compare("eq", largest, -math.inf), 0, result, emmy.f32)
    if axis_of(dim, x) == len(x.shape) - 1:
        g.softmaxes[result] = x
    return result


lowers("_safe_softmax")(lambda g, x, dim, dtype=None: _softmax(g, g.cast(x, g.dtype), dim, is_safe=True))


@lowers("_log_softmax")
def _log_softmax(g: Context, x: Node, dim: int, half_to_float: bool = False) -> Node:
    shifted = _shifted(g, x, dim)[0]
    return g.wide("sub", shifted, g.wide("log", _reduced(g, "sum", g.wide("exp", shifted), dim)))


lowers("cumsum")(lambda g, x, dim, dtype=None: g.scan(g.cast(x, g.dtype), axis_of(dim, x)))


def _ordered(g: Context, x: Node, axis: int, call: str, count: Size) -> list[Node]:
    """The values and the positions that a function of the library picks from each row."""
    others = [other for other in range(len(x.shape)) if other != axis]
    rows = g.permute(x, [*others, axis])
    matrix = g.reshape(rows, (ix.product(rows.shape[:-1]), x.shape[axis]))
    (order,) = g.call(call, [matrix], ((matrix.shape[0], count), emmy.i64))
    order.range = 0, x.shape[axis] - 1
    order = g.reshape(order, (*rows.shape[:-1], count))
    order = g.permute(order, [[*others, axis].index(n) for n in range(len(x.shape))])
    return [g.gather(x, order.shape, replaced(axes(order.shape), axis, order)), order]


@lowers("sort sort.stable")
def _sort(g: Context, x: Node, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Node]:
    axis = axis_of(dim, x)
    if not x.shape or x.shape[axis] == 1:
        return [x, g.constant(0, emmy.i64, x.shape)]
    return _ordered(g, x, axis, f"argsort({{}}, {{}}{', descending=True' * descending})", x.shape[axis])


@lowers("topk")
def _topk(g: Context, x: Node, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Node]:
    axis = axis_of(dim, x)
    if x.shape and x.shape[axis] != 1 and largest and isinstance(k, int) and 0 < k <= _MOST_WITHOUT_A_SORT:
        return _ordered(g, x, axis, "largest({}, {})", k)
    return [g.slice(one, axis, 0, k) if x.shape else one for one in _sort(g, x, dim, largest)]
