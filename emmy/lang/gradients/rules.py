"""For each operation on tiles, its operands' gradients from its result's. Every gradient is f32."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emmy.errors import EmmyError
from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import (
    Bincount,
    Broadcast,
    Concat,
    Dot,
    Elementwise,
    For,
    Load,
    Permute,
    Reduce,
    Reshape,
    Slice,
    Take,
    Transpose,
)
from emmy.ir.types import DType, TileType, bf16, f16, f32, i32, i64
from emmy.lang import movement, parts
from emmy.lang.functions import arange, broadcast_to, where
from emmy.lang.tangents import partials_of
from emmy.lang.tile import Tile
from emmy.lang.tracer import current

_LARGEST_ONE_HOT = 1 << 13  # elements


class Gradients(dict[Value, Tile]):
    """Those found so far, by the forward kernel's values. `primal` gives such a value in the kernel being written."""

    def __init__(self, active: set[Value], primals: dict[Value, Value]) -> None:
        self.active, self.primals = active, primals
        self.region = Region()  # the one that is being swept. It hands on gradients only for the values that it reads.
        self.factors: dict[Value, tuple[Tile, Tile]] = {}  # by the gradient that they make

    def primal(self, value: Value) -> Tile:
        return Tile(self.primals[value])

    def add_factored(self, value: Value, seed: Tile, rows: Tile) -> None:
        """Adds seed * rows. A product can take the 16-bit seed as it is, and apply the rows' factor elsewhere."""
        self.add(value, seed.to(f32) * rows)
        self.factors[self[value]._read()] = seed, rows

    def of(self, value: Value) -> Tile:
        return self[value] if value in self else zeros(value.shape)

    def add(self, value: Value, term: Tile) -> None:
        """It sums over the axes along which `value` was broadcast."""
        if value not in self.active:
            return
        axes = tuple(axis for axis in range(term.ndim) if not value.shape or value.shape[axis] < term.shape[axis])
        term = broadcast_to(term.sum(axes, keepdims=bool(value.shape)) if axes else term, value.shape)
        self[value] = self[value] + term if value in self else term


def zeros(shape: tuple[int, ...]) -> Tile:
    return Tile(current().splat(0, f32, shape))


def loop(
    bounds: Sequence[Tile | int], initial: Sequence[Tile], body: Callable[[Tile, list[Tile]], Sequence[Tile]]
) -> list[Tile]:
    """From a start to a stop, by a step."""
    tracer, starts = current(), [tile._read() for tile in initial]
    controls = [it._read() if isinstance(it, Tile) else tracer.const(it, i64) for it in bounds]
    types = [value.type for value in starts]
    with tracer.inside(Region(map(Value, [TileType(i64), *types]))) as region:
        index, *carried = map(Tile, region.arguments)
        region.results = [tile._read() for tile in body(index, carried)]
    return list(map(Tile, tracer.op(For(), [*controls, *starts], types, [region]).results))


def refuse_bits(op: Op) -> EmmyError:
    return EmmyError(
        "this works on the bits of a float that needs a gradient, and bits have none. Use float arithmetic, or apply "
        "emmy.stop_gradient before the bitcast",
        op.location,
    )


def _elementwise(op: Elementwise, grad: Tile, found: Gradients) -> None:
    if op.kind == "select":
        condition = found.primal(op.operands[0])
        found.add(op.operands[1], where(condition, grad, 0.0))
        found.add(op.operands[2], where(condition, 0.0, grad))
    elif op.kind == "bitcast" and {op.result.dtype, op.operands[0].dtype} == {f32, i32}:  # an index into a tile
        found.add(op.operands[0], grad)
    elif op.kind == "bitcast" or not op.result.dtype.is_float:
        raise refuse_bits(op)
    else:
        for value, partial in zip(op.operands, partials_of(op, found.primal), strict=True):
            found.add(value, times(grad, partial))


def times(grad: Tile, partial: Any) -> Tile:
    """Zero wins over NaN, so that an element that was dropped later gives nothing."""
    if not isinstance(partial, Tile):
        return grad if partial == 1 else grad * partial
    return grad * partial if _is_finite(partial._read()) else where(grad == 0, 0.0, grad * partial)


def _is_finite(value: Value) -> bool:
    while (op := value.made_by("cast", "broadcast")) and value.dtype is f32:
        value = op.operands[0]
    return not value.dtype.is_float or (value.constant is not None and math.isfinite(value.constant))


def _slice(op: Slice, grad: Tile, found: Gradients) -> None:
    stops = (start + step * count for start, step, count in zip(op.starts, op.steps, grad.shape, strict=True))
    window = tuple(slice(a, None if b < 0 else b, c) for a, b, c in zip(op.starts, stops, op.steps, strict=True))
    found.add(op.source, Tile(parts.replaced(zeros(op.source.shape)._read(), window, grad._read())))


def _concat(op: Concat, grad: Tile, found: Gradients) -> None:
    start = 0
    for part in op.operands:
        found.add(part, grad[(slice(None),) * op.axis + (slice(start, start := start + part.shape[op.axis]),)])


def _along(vector: Tile, axis: int, rank: int) -> Tile:
    return vector.reshape([vector.size if each == axis else 1 for each in range(rank)])


def _taken(x: Tile, indices: Tile, axis: int) -> Tile:
    shape = (*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :])
    return Tile(parts.take(x._read(), broadcast_to(indices, shape)._read(), axis))


def _permute(op: Permute, grad: Tile, found: Gradients) -> None:
    """Each position collects the few that read it. The last also has all that would have read beyond it."""
    axis, length = op.axis, op.source.shape[op.axis]
    if (op.repeats, op.step, op.start, grad.shape[axis]) == (1, 1, 0, length) and length % (
        1 << op.flip.bit_length()
    ) == 0:
        return found.add(op.source, Tile(movement.permute(grad._read(), axis, length, flip=op.flip)))
    places = _along(arange(length, dtype=i32), axis, grad.ndim)
    run, rest = divmod((places ^ op.flip) - op.start, op.step)
    for repeat in range(min(op.repeats, grad.shape[axis])):
        found.add(op.source, _taken(grad, where((rest == 0) & (run >= 0), run * op.repeats + repeat, -1), axis))
    if ((np.arange(grad.shape[axis]) // op.repeats * op.step + op.start) ^ op.flip).max() >= length:
        own = _along(arange(grad.shape[axis], dtype=i32), axis, grad.ndim)
        beyond = grad.sum(axis, keepdims=True, where=(own // op.repeats * op.step + op.start) ^ op.flip >= length)
        found.add(op.source, where(places == length - 1, beyond, 0.0))


def _reduce(op: Reduce, grad: Tile, found: Gradients) -> None:
    kept = tuple(1 if axis == op.axis else length for axis, length in enumerate(op.source.shape))
    grad = grad.reshape(kept)
    if op.combine != "add":  # equals share it
        is_best = found.primal(op.source) == found.primal(op.result).reshape(kept)
        grad = where(is_best, grad / is_best.to(f32).sum(op.axis, keepdims=True), 0.0)
    found.add(op.source, grad)


def _take(op: Take, grad: Tile, found: Gradients) -> None:
    """A sum in a fixed order, where a scatter would need atomics."""
    axis, length, indices = op.axis, op.source.shape[op.axis], found.primal(op.indices)
    before = (slice(None),) * axis
    if grad.size * length <= _LARGEST_ONE_HOT:
        hits = indices[*before, None] == _along(arange(length), axis, grad.ndim + 1)
        return found.add(op.source, where(hits, grad[*before, None], 0.0).sum(axis + 1))

    def step(number: Tile, totals: list[Tile]) -> list[Tile]:
        index, term = (it[*before, number][*before, None] for it in (indices, grad))
        return [totals[0] + where(index == _along(arange(length), axis, grad.ndim), term, 0.0)]

    start = zeros((*grad.shape[:axis], length, *grad.shape[axis + 1 :]))
    found.add(op.source, loop((0, grad.shape[axis], 1), [start], step)[0])


def _bincount(op: Bincount, grad: Tile, found: Gradients) -> None:
    ids = found.primal(op.ids)
    found.add(op.weights, _taken(grad, ids.reshape(-1), 0).reshape(ids.shape))


def _dot(op: Dot, grad: Tile, found: Gradients) -> None:
    if op.scales:
        raise EmmyError(
            "a product with block scales has no gradient. Multiply the operands by their scales in bf16, or apply "
            "emmy.stop_gradient",
            op.location,
        )
    found.add(op.acc, grad)
    dtype, ks = gradient_dtype(op.x.dtype), slice(*op.k_range)
    is_whole = op.k_range == (0, op.x.shape[1])
    for side, (own, other) in enumerate([(op.x, op.y), (op.y, op.x)]):
        if own not in found.active:
            continue
        factor = found.primal(other)[(ks, slice(None))[:: 1 - 2 * side]].to(dtype)
        seed, rows = found.factors.get(grad._read(), (grad, None))
        if rows is not None and side:
            factor = where(rows == 0, 0.0, factor.to(f32) * rows).to(dtype)
        elif not _is_loaded(other):  # its padding may be NaN, where the gradient is zero
            factor = where((grad != 0).any(side, keepdims=True), factor, 0)
        left, right = (factor.T, seed.to(dtype)) if side else (seed.to(dtype), factor.T)
        if rows is not None and not side:
            found.add(own, product(left, right, zeros(own.shape)) * rows)
            continue
        if is_whole and (turn := own.made_by(Transpose)) and turn.axes == (1, 0) and turn in found.region.ops:
            own, left, right = turn.source, right.T, left.T
        if (cast := own.made_by("cast")) and cast in found.region.ops and cast.operands[0].dtype is f32:
            own = cast.operands[0]  # whose gradient so far can then start the sum
        start = found.of(own) if is_whole else zeros((left.shape[0], right.shape[1]))
        total = product(left, right, start)
        if is_whole:
            found[own] = total
        else:
            window = (slice(None), ks)[:: 1 - 2 * side]
            found.add(own, Tile(parts.replaced(zeros(own.shape)._read(), window, total._read())))


def gradient_dtype(factor: DType) -> DType:
    """What a product rounds the gradient to."""
    return factor if factor in (f16, bf16, f32) else bf16


def product(left: Tile, right: Tile, start: Tile) -> Tile:
    dot = Dot(accumulate="fp32", k_range=(0, left.shape[1]))
    return Tile(current().value(dot, [it._read() for it in (left, right, start)], start._type))


def _is_loaded(value: Value) -> bool:
    while op := value.made_by(Transpose, Reshape, Slice):
        value = op.source
    load = value.made_by(Load)
    return load is not None and _is_finite(load.value)


RULES: dict[type[Op], Callable[[Any, Tile, Gradients], None]] = {
    Elementwise: _elementwise,
    Broadcast: lambda op, grad, found: found.add(op.source, grad),
    Reshape: lambda op, grad, found: found.add(op.source, grad.reshape(op.source.shape)),
    Transpose: lambda op, grad, found: found.add(op.source, grad.transpose(np.argsort(op.axes).tolist())),
    Slice: _slice,
    Concat: _concat,
    Permute: _permute,
    Reduce: _reduce,
    Take: _take,
    Bincount: _bincount,
    Dot: _dot,
}
