"""Runs the tile IR on NumPy arrays: `device="cpu"`.

Each operation is turned into a closure once, so a loop's iteration pays for no dispatch. A value is a NumPy array or
scalar in its dtype's carrier, and is never written, so tiles may be views of one another.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from emmy.cpu import interpreter_memory, tensor_core, threads
from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import (
    AllFinite,
    ArrayOp,
    Atomic,
    Bincount,
    Broadcast,
    Check,
    CombineParts,
    Concat,
    Const,
    Dim,
    Dot,
    Elementwise,
    For,
    Grid,
    If,
    Iota,
    LastPart,
    Parts,
    Permute,
    Print,
    Reduce,
    Reshape,
    Slice,
    Take,
    Transpose,
    While,
    evaluate,
    fold_identity,
)
from emmy.ir.program import Program
from emmy.ir.scalar import round_to
from emmy.ir.schedule import shared_tiles
from emmy.ir.types import ArrayType, DType, bf16, f16

Values = dict[Value, Any]
Step = Callable[[Values], None]

# Only products run outside the GIL for long. Below this many multiply-adds, threads would mostly wait for each other.
_PRODUCT_WORTH_THREADS = 1 << 18


def interpret(program: Program, arguments: Sequence[Any]) -> None:
    """`arguments` are views of the caller's memory, with bf16 and FP8 as their bits, and Python numbers."""
    values = {
        parameter: argument if isinstance(parameter.type, ArrayType) else round_to(parameter.dtype, argument)
        for parameter, argument in zip(program.parameters, arguments, strict=True)
    }
    with np.errstate(all="ignore"):
        _prepare_region(program.body)(values)


def _prepare_region(region: Region) -> Callable[[Values], list[Any]]:
    steps = [_prepare(op) for op in region.ops if not isinstance(op, Check)]  # the launch has tested those

    def run(values: Values) -> list[Any]:
        for step in steps:
            step(values)
        return [values[result] for result in region.results]

    return run


def _prepare(op: Op) -> Step:
    if op.regions:
        return _CONTROL[type(op)](op, *map(_prepare_region, op.regions))
    if isinstance(op, ArrayOp):
        return interpreter_memory.prepare(op)
    if isinstance(op, CombineParts):
        return partial(_combine_parts, op)
    if isinstance(op, Print):
        return lambda values: _print(op.labels, [values[operand] for operand in op.operands])

    function, operands, result = _function_of(op), op.operands, op.result

    def step(values: Values) -> None:
        values[result] = function(*[values[operand] for operand in operands])

    return step


def _function_of(op: Op) -> Callable[..., Any]:
    """What a pure operation makes of its operands."""
    dtype, shape = op.result.dtype, op.result.shape
    match op:
        case Elementwise():
            return _elementwise(op, dtype, op.operands[0].dtype)
        case LastPart():
            return partial(_last_part, op)
        case Const():
            constant = dtype.carrier.type(op.constant)
            return lambda: constant
        case Dim(axis=axis):
            return lambda array: dtype.carrier.type(array.shape[axis])
        case Iota():
            return partial(np.arange, shape[0], dtype=dtype.carrier)
        case Broadcast():
            return lambda x: np.broadcast_to(x, shape)
        case Reshape():
            return lambda x: x.reshape(shape)
        case Transpose(axes=axes):
            return lambda x: x.transpose(axes)
        case Slice():
            window = tuple(map(_slice, op.starts, op.steps, shape))
            return lambda x: x[window]
        case Concat(axis=axis):
            return lambda *xs: np.concatenate(xs, axis)
        case Reduce():
            return partial(_reduce, op.combine, op.axis, dtype)
        case Permute():
            return partial(np.take, indices=op.positions(np.arange(shape[op.axis])), axis=op.axis)
        case Take():
            return partial(_take, op.axis, round_to(dtype, 0))
        case Bincount():
            return partial(_bincount, shape[0])
        case AllFinite():
            return lambda x: np.isfinite(x).all()
        case Dot():
            return _dot(op)
    raise AssertionError(f"{op!r} is not an operation of the tile level after its passes")


def _elementwise(op: Elementwise, dtype: DType, source: DType) -> Callable[..., Any]:
    kind, meaning = op.kind, op.function.meaning
    needs_no_rounding = not source.is_float or (isinstance(meaning, np.ufunc) and source not in (f16, bf16))
    if meaning is not None and needs_no_rounding:
        return meaning
    return lambda *operands: evaluate(kind, dtype, source, operands)


def _slice(start: int, step: int, count: int) -> slice:
    stop = start + step * count
    return slice(start, stop if stop >= 0 else None, step)


def _reduce(combine: str, axis: int, dtype: DType, x: np.ndarray) -> np.ndarray:
    if not dtype.is_float:
        return {"add": np.add, "max": np.maximum, "min": np.minimum}[combine].reduce(x, axis, dtype.carrier)
    # NumPy adds pairwise only along contiguous memory. The copy also makes the order independent of x's history.
    rows = np.ascontiguousarray(np.moveaxis(x, axis, -1), np.float32)
    if combine == "add":
        return round_to(dtype, rows.sum(-1))
    extreme = rows.max(-1) if combine == "max" else rows.min(-1)
    if not extreme.all():  # -0 is below +0
        is_negative = np.signbit(rows).all(-1) if combine == "max" else np.signbit(rows).any(-1)
        extreme = np.where(extreme == 0, np.where(is_negative, -0.0, 0.0), extreme)
    return round_to(dtype, extreme)


def _take(axis: int, zero: np.ndarray, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    is_inside = (indices >= 0) & (indices < x.shape[axis])
    return np.where(is_inside, np.take_along_axis(x, np.where(is_inside, indices, 0).astype(np.intp), axis), zero)


def _bincount(length: int, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
    sums, is_inside = np.zeros(length, weights.dtype), (ids >= 0) & (ids < length)
    np.add.at(sums, ids[is_inside].astype(np.intp), np.broadcast_to(weights, ids.shape)[is_inside])
    return sums


def _dot(op: Dot) -> Callable[..., np.ndarray]:
    ks = slice(*op.k_range)
    return lambda x, y, acc, *scales: tensor_core.multiply(
        x[:, ks], y[ks], acc, op.instruction, op.promote_every, scales
    )


def _print(labels: Sequence[str], operands: list[Any]) -> None:
    tiles = np.broadcast_arrays(*operands)
    for position in np.ndindex(tiles[0].shape if tiles else ()):
        numbers = [tile[position].item() for tile in tiles]
        texts = [f"{number:g}" if isinstance(number, float) else f"{number:d}" for number in numbers]
        line = "".join(label + text for label, text in zip(labels, [*texts, ""], strict=True))
        print(f"{list(position)} {line}" if position else line)


def _for(op: For, body: Callable[[Values], list[Any]]) -> Step:
    index, *carried = op.regions[0].arguments
    bounds, initial, as_index = op.controls, op.initial, index.dtype.carrier.type

    def step(values: Values) -> None:
        state = [values[value] for value in initial]
        for position in range(*[int(values[bound]) for bound in bounds]):
            values[index] = as_index(position)
            values.update(zip(carried, state, strict=True))
            state = body(values)
        values.update(zip(op.results, state, strict=True))

    return step


def _while(op: While, body: Callable[[Values], list[Any]]) -> Step:
    def step(values: Values) -> None:
        state, index = [values[value] for value in op.initial], np.int64(0)
        while state[0]:
            values.update(zip(op.body.arguments, (index, *state), strict=True))
            state, index = body(values), index + 1
        values.update(zip(op.results, state, strict=True))

    return step


def _if(op: Op, then: Callable[[Values], list[Any]], otherwise: Callable[[Values], list[Any]]) -> Step:
    (condition,) = op.operands

    def step(values: Values) -> None:
        values.update(zip(op.results, then(values) if values[condition] else otherwise(values), strict=True))

    return step


def _parts(op: Parts, body: Callable[[Values], list[Any]]) -> Step:
    def step(values: Values) -> None:
        results = [body(values | {op.body.arguments[0]: np.int64(part)}) for part in range(op.count)]
        values.update(zip(op.results, zip(*results, strict=True), strict=True))

    return step


def _last_part(op: LastPart, *place: Any) -> np.int64:
    assert op.order.wave is not None
    indices = [int(start) // step for start, step in zip(place, op.steps, strict=False)]
    counts = [-(-int(extent) // step) for extent, step in zip(place[len(indices) :], op.steps, strict=True)]
    total = math.prod(counts)
    return np.int64(op.order.number_of(indices, counts) >= total - shared_tiles(total, op.order.wave))


def _combine_parts(op: CombineParts, values: Values) -> None:
    part = int(values[op.part])
    among = {"all": slice(None), "before": slice(part), "after": slice(part + 1, None), "own": slice(part, part + 1)}
    among["through"] = slice(part + 1)
    for combine, value, result in zip(op.combines, op.values, op.results, strict=True):
        total = np.full(value.shape, fold_identity(combine, value.dtype), value.dtype.carrier)
        for tile in values[value][among[op.among]]:
            total = evaluate(combine, value.dtype, value.dtype, [total, tile])
        values[result] = total


def _grid(op: Grid, body: Callable[[Values], list[Any]]) -> Step:
    arguments, uses_threads = op.starts, _is_worth_threads(op)

    def run_tile(outside: Values, starts: tuple[int, ...]) -> None:
        own = {argument: argument.dtype.carrier.type(start) for argument, start in zip(arguments, starts, strict=True)}
        with np.errstate(all="ignore"):  # each thread has its own
            body(outside | own)

    def step(values: Values) -> None:
        axes = [range(0, int(values[extent]), size) for extent, size in zip(op.extents, op.steps, strict=True)]
        if not all(axes):  # the others may be too long to list
            return
        if uses_threads:
            threads.for_each(partial(run_tile, values), itertools.product(*axes))
        else:
            for starts in itertools.product(*axes):
                run_tile(values, starts)

    return step


def _is_worth_threads(grid: Op) -> bool:
    if grid.holds(Atomic, Print):  # their order shows, and should repeat
        return False
    sizes = [math.prod(op.result.shape) * op.x.shape[1] for op in grid.walk() if isinstance(op, Dot)]
    return max(sizes, default=0) >= _PRODUCT_WORTH_THREADS


_CONTROL: dict[type[Op], Callable[..., Step]] = {For: _for, While: _while, If: _if, Grid: _grid, Parts: _parts}
