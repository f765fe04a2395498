"""Views, joins and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import emmy
from emmy.graph.ir import index as ix
from emmy.graph.ir.builder import replaced
from emmy.graph.ir.index import Size, axes
from emmy.graph.ir.nodes import Node
from emmy.torch.lowering.rules import Context, Unsupported, axis_of, lowers


@lowers("view _unsafe_view _reshape_alias view_copy squeeze squeeze.dim squeeze.dims unsqueeze alias detach lift_fresh")
def _reshape(g: Context, x: Node, *_: Any) -> Node:
    return g.reshape(x, g.shape)


lowers("expand")(lambda g, x, size, implicit=False: g.broadcast(x, g.shape))
lowers("permute")(lambda g, x, dims: g.permute(x, [axis_of(dim, x) for dim in dims]))
lowers("t")(lambda g, x: g.permute(x, range(len(x.shape))[::-1]))


@lowers("transpose.int")
def _transpose(g: Context, x: Node, dim0: int, dim1: int) -> Node:
    swapped = {axis_of(dim0, x): axis_of(dim1, x), axis_of(dim1, x): axis_of(dim0, x)}
    return g.permute(x, [swapped.get(axis, axis) for axis in range(len(x.shape))])


@lowers("prims::broadcast_in_dim")
def _broadcast_in_dim(g: Context, x: Node, _: Any, dims: Sequence[int]) -> Node:
    return g.view(x, g.shape, tuple(0 if n == 1 else axes(g.shape)[dim] for n, dim in zip(x.shape, dims, strict=True)))


def _start(length: Size, start: Size | None, end: Size | None, count: Size | None) -> Size:
    """Where a slice begins. `count` is its length, if its step is 1."""
    if start is None or ix.is_at_most(0, start):
        return start or 0
    if count is not None and (end is None or (isinstance(end, int) and end >= 1 << 62)):
        return length - count
    if ix.is_at_most(start, -1) and ix.is_at_most(-start, length):
        return length + start
    if isinstance(start, int) and isinstance(length, int):
        return 0
    return ix.Symbol(f"slice({start}, None).indices({length})[0]", 0).value


@lowers("slice.Tensor")
def _slice(g: Context, x: Node, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1) -> Node:
    axis = axis_of(dim, x)
    count = g.shape[axis]
    return g.slice(x, axis, _start(x.shape[axis], start, end, count if step == 1 else None), count, step)


def _position(length: Size, index: Size) -> Size:
    return index if ix.is_at_most(0, index) else index + length if ix.is_at_most(index, -1) else index % length


@lowers("select.int")
def _select(g: Context, x: Node, dim: int, index: Size) -> Node:
    axis = axis_of(dim, x)
    return g.reshape(g.slice(x, axis, _position(x.shape[axis], index), 1), g.shape)


@lowers("split.Tensor split_with_sizes")
def _split(g: Context, x: Node, _: Any, dim: int = 0) -> list[Node]:
    axis = axis_of(dim, x)
    lengths = [shape[axis] for shape in g.shapes]
    return [g.slice(x, axis, sum(lengths[:number]), length) for number, length in enumerate(lengths)]


@lowers("flip")
def _flip(g: Context, x: Node, dims: Sequence[int]) -> Node:
    for axis in {axis_of(dim, x) for dim in dims} if x.shape else ():
        x = g.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


lowers("diagonal")(lambda g, x, *args, **kwargs: g.view(x, g.shape, _diagonal_index(x, g.shape, *args, **kwargs)))


def _diagonal_index(x: Node, shape: ix.Shape, offset: int = 0, dim1: int = 0, dim2: int = 1) -> ix.Index:
    *others, along = axes(shape)
    own = {axis_of(dim1, x): along + max(-offset, 0), axis_of(dim2, x): along + max(offset, 0)}
    return tuple(own[axis] if axis in own else others.pop(0) for axis in range(len(x.shape)))


@lowers("unfold")
def _unfold(g: Context, x: Node, dimension: int, size: int, step: int) -> Node:
    if not x.shape:
        return g.broadcast(x, g.shape)
    (*index, within), axis = axes(g.shape), axis_of(dimension, x)
    return g.view(x, g.shape, replaced(index, axis, index[axis] * step + within))


@lowers("repeat")
def _repeat(g: Context, x: Node, repeats: Sequence[Size]) -> Node:
    shape = (1,) * (len(repeats) - len(x.shape)) + x.shape
    apart = g.reshape(x, tuple(n for length in shape for n in (1, length)))
    return g.reshape(g.broadcast(apart, tuple(n for pair in zip(repeats, shape, strict=True) for n in pair)), g.shape)


@lowers("as_strided")
def _as_strided(g: Context, x: Node, _: Any, strides: Sequence[Size], offset: Size | None = None) -> Node:
    place = (offset or 0) + ix.offset_of(axes(g.shape), tuple(strides))
    value = g.arguments[0]
    is_dense = ix.offset_of(axes(x.shape), value.strides) == ix.flatten(axes(x.shape), x.shape)
    if not (is_dense and ix.is_within(place, x.size) and (offset is None or value.starts_its_memory)):
        raise Unsupported("it reads memory by strides of its own")
    return g.view(g.reshape(x, (x.size,)), g.shape, (place,))


@lowers("cat")
def _cat(g: Context, tensors: Sequence[Node], dim: int = 0) -> Node:
    parts = [g.cast(x, g.dtype) for x in tensors if 0 not in x.shape]
    return g.concat(parts, axis_of(dim, g.shape))


@lowers("constant_pad_nd")
def _pad(g: Context, x: Node, pad: Sequence[Size], value: Any = 0) -> Node:
    fill = g.exactly(value, g.dtype)
    for number, sides in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis, (before, after) = len(x.shape) - 1 - number, map(_added_and_cut, sides)
        kept = x.shape[axis] - before[1] - after[1]
        if not ix.is_at_most(0, kept) and (before[1], after[1]) != (0, 0):
            raise Unsupported("it may cut off more than there is")
        first, last = (g.broadcast(fill, replaced(x.shape, axis, side[0])) for side in (before, after))
        x = g.concat([first, g.slice(x, axis, before[1], kept), last], axis)
    return x


def _added_and_cut(amount: Size) -> tuple[Size, Size]:
    if ix.is_at_most(0, amount) or ix.is_at_most(amount, 0):
        return (amount, 0) if ix.is_at_most(0, amount) else (0, -amount)
    return ix.Symbol(f"max({amount}, 0)", 0).value, ix.Symbol(f"max({-amount}, 0)", 0).value


@lowers("slice_scatter")
def _slice_scatter(
    g: Context, x: Node, part: Node, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1
) -> Node:
    axis, part = axis_of(dim, x), g.cast(part, g.dtype)
    if 0 in part.shape:
        return x
    length, count = x.shape[axis], part.shape[axis]
    first = _start(length, start, end, count if step == 1 else None)
    if step == 1 or count == 1:
        return g.concat(
            [g.slice(x, axis, 0, first), part, g.slice(x, axis, first + count, length - first - count)], axis
        )
    return g.scatter(x, replaced(axes(part.shape), axis, first + step * axes(part.shape)[axis]), part)


@lowers("select_scatter")
def _select_scatter(g: Context, x: Node, part: Node, dim: int, index: Size) -> Node:
    axis = axis_of(dim, x)
    is_there = g.compare("eq", g.positions(x.shape, axis), g.exactly(_position(x.shape[axis], index), emmy.i64))
    return g.where(is_there, g.reshape(part, replaced(x.shape, axis, 1)), x)


@lowers("diagonal_scatter")
def _diagonal_scatter(g: Context, x: Node, part: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    return g.scatter(x, _diagonal_index(x, part.shape, offset, dim1, dim2), g.cast(part, g.dtype))
