"""Gathers and scatters. An index that is not sure to be in range is checked, as PyTorch would check it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import emmy
from emmy.graph.ir import index as ix
from emmy.graph.ir.builder import Subscript, replaced
from emmy.graph.ir.index import Shape, Size, axes
from emmy.graph.ir.nodes import Node
from emmy.graph.ir.ranges import lies_in
from emmy.torch.lowering.rules import Context, Unsupported, axis_of, lowers


def _checked(g: Context, index: Node, length: Size, wraps: bool = False, is_trusted: bool = False) -> Node:
    """With `wraps`, a negative one counts from the end."""
    if index.dtype not in (emmy.i64, emmy.i32):
        raise Unsupported("it selects by a mask, so its result's shape depends on values")
    if lies_in(index, 0, length - 1) or 0 in index.shape:
        return index
    index = g.cast(index, emmy.i64)
    if wraps and not lies_in(index, 0, emmy.i64.limits[1]):
        index = g.where(g.compare("lt", index, 0), g.compute("add", index, length, dtype=emmy.i64), index, emmy.i64)
    if not is_trusted:
        is_inside = g.apply("and", emmy.bool, g.compare("ge", index, 0), g.compare("lt", index, length))
        g.checks[g.reduce("min", is_inside, range(len(index.shape)), True)] = None
    return index


def _advanced(g: Context, x: Node, indices: Sequence[Node | None], **how: bool) -> tuple[Shape, Subscript]:
    """The shape of x[indices], and its subscript."""
    given = {axis: _checked(g, one, x.shape[axis], **how) for axis, one in enumerate(indices) if one is not None}
    common = ix.broadcast_shapes([index.shape for index in given.values()])
    rest = [axis for axis in range(len(x.shape)) if axis not in given]
    first = min(given) if max(given) - min(given) < len(given) else 0
    shape = (*(x.shape[axis] for axis in rest[:first]), *common, *(x.shape[axis] for axis in rest[first:]))
    plain = dict(zip(rest, axes(shape)[:first] + axes(shape)[first + len(common) :], strict=True))
    trailing = (1,) * (len(rest) - first)
    return shape, [
        plain[axis] if axis in plain else g.reshape(given[axis], given[axis].shape + trailing)
        for axis in range(len(x.shape))
    ]


lowers("index.Tensor")(lambda g, x, indices: g.gather(x, *_advanced(g, x, indices, wraps=True)))
lowers("_unsafe_index.Tensor")(lambda g, x, at: g.gather(x, *_advanced(g, x, at, wraps=True, is_trusted=True)))
lowers("embedding")(lambda g, weight, indices, *_, **__: g.gather(weight, *_advanced(g, weight, [indices])))


@lowers("index_select")
def _index_select(g: Context, x: Node, dim: int, index: Node) -> Node:
    x = _with_an_axis(g, x)
    return g.reshape(g.gather(x, *_advanced(g, x, [*[None] * axis_of(dim, x), index])), g.shape)


def _with_an_axis(g: Context, x: Node) -> Node:
    return g.reshape(x, x.shape or (1,))


def _along(g: Context, x: Node, dim: int, index: Node) -> Subscript:
    axis = axis_of(dim, x)
    return replaced(axes(index.shape), axis, _checked(g, index, x.shape[axis]))


@lowers("gather")
def _gather(g: Context, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    x, index = _with_an_axis(g, x), _with_an_axis(g, index)
    return g.reshape(g.gather(x, index.shape, _along(g, x, dim, index)), g.shape)


def _scattered(g: Context, x: Node, subscript: Subscript, values: Node, adds: bool) -> Node:
    if adds and x.dtype.is_float and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("it must add floats in a fixed order")
    dtype = x.dtype  # a float sum is rounded once, and bools have no atomic sum
    dtype = (emmy.f32 if dtype.is_float else emmy.i32 if dtype is emmy.bool else dtype) if adds else dtype
    return g.scatter(g.cast(x, dtype), subscript, g.cast(values, dtype), adds)


@lowers("index_put")
def _index_put(
    g: Context, x: Node, indices: Sequence[Any], values: Node, accumulate: bool = False, **how: bool
) -> Node:
    masks = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(masks) == 1 and masks[0][1].dtype is emmy.bool and values.size == 1:
        (axis, mask), value = masks[0], g.reshape(values, ())
        mask = g.reshape(mask, mask.shape + (1,) * (len(x.shape) - axis - len(mask.shape)))
        return g.where(mask, g.compute("add", x, value) if accumulate else value, x)
    shape, subscript = _advanced(g, x, indices, wraps=True, **how)
    values = g.reshape(values, values.shape[max(len(values.shape) - len(shape), 0) :])
    return _scattered(g, x, subscript, g.broadcast(values, shape), accumulate)


lowers("_unsafe_index_put")(lambda g, *args, **kwargs: _index_put(g, *args, **kwargs, is_trusted=True))


@lowers("scatter.src scatter.value")
def _scatter(g: Context, x: Node, dim: int, index: Node, source: Any, adds: bool = False) -> Node:
    if 0 in index.shape:
        return x
    x, index = _with_an_axis(g, x), _with_an_axis(g, index)
    if isinstance(source, Node):
        values = g.view(_with_an_axis(g, source), index.shape, axes(index.shape))
    else:
        values = g.broadcast(g.exactly(source, g.dtype), index.shape)
    return g.reshape(_scattered(g, x, _along(g, x, dim, index), values, adds), g.shape)


lowers("scatter_add")(lambda g, x, dim, index, source: _scatter(g, x, dim, index, source, adds=True))


@lowers("scatter_reduce.two")
def _scatter_reduce(
    g: Context, x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True
) -> Node:
    if reduce != "sum":
        raise Unsupported(f"it reduces by {reduce!r}")
    return _scatter(g, x if include_self else _scatter(g, x, dim, index, 0), dim, index, source, adds=True)


@lowers("histc")
def _histc(g: Context, x: Node, bins: int = 100, min: Any = 0, max: Any = 0) -> Node:
    if not (isinstance(min, int | float) and isinstance(max, int | float) and min < max):
        raise Unsupported("its range comes from its values")
    scaled = g.wide("div", g.wide("mul", g.wide("sub", x, min), bins), max - min)
    place = g.compute("minimum", g.cast(scaled, emmy.i64), bins - 1, dtype=emmy.i64)
    is_inside = g.apply("and", emmy.bool, g.compare("ge", x, min), g.compare("le", x, max))
    ones, zeros = g.constant(1, emmy.i32, x.shape), g.constant(0, emmy.i32, g.shape)
    return g.scatter(zeros, [g.where(is_inside, place, -1, emmy.i64)], ones, adds=True)
