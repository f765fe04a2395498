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
from emmy.ir.core import Op, Program, Region, Value
from emmy.ir.kinds import MEMORY
from emmy.ir.scalar import ELEMENTWISE, MEANINGS, evaluate, round_to
from emmy.ir.types import ArrayType, DType, bf16, f16
from emmy.settings import Settings

Values = dict[Value, Any]
Step = Callable[[Values], None]

# Only products run outside the GIL for long. Below this many multiply-adds, threads would mostly wait for each other.
_PRODUCT_WORTH_THREADS = 1 << 18


def interpret(program: Program, arguments: Sequence[Any], settings: Settings) -> None:
    """`arguments` are views of the caller's memory, with bf16 as uint16, and Python numbers."""
    values = {
        parameter: argument if isinstance(parameter.type, ArrayType) else round_to(parameter.dtype, argument)
        for parameter, argument in zip(program.parameters, arguments, strict=True)
    }
    with np.errstate(all="ignore"):
        _prepare_region(program.body, settings)(values)


def _prepare_region(region: Region, settings: Settings) -> Callable[[Values], list[Any]]:
    steps = [_prepare(op, settings) for op in region.ops if op.kind != "check"]  # the launch has tested those

    def run(values: Values) -> list[Any]:
        for step in steps:
            step(values)
        return [values[result] for result in region.results]

    return run


def _prepare(op: Op, settings: Settings) -> Step:
    if op.kind in _CONTROL:
        return _CONTROL[op.kind](op, *(_prepare_region(region, settings) for region in op.regions))
    if op.kind in MEMORY:
        return interpreter_memory.prepare(op)
    if op.kind == "print":
        return lambda values: _print(op.attrs["labels"], [values[operand] for operand in op.operands])

    function, operands, result = _function_of(op, settings), op.operands, op.result

    def step(values: Values) -> None:
        values[result] = function(*[values[operand] for operand in operands])

    return step


def _function_of(op: Op, settings: Settings) -> Callable[..., Any]:
    """What a pure operation makes of its operands."""
    attrs, dtype, shape = op.attrs, op.result.dtype, op.result.shape
    match op.kind:
        case kind if kind in ELEMENTWISE:
            return _elementwise(kind, dtype, op.operands[0].dtype)
        case "const":
            constant = dtype.carrier.type(attrs["value"])
            return lambda: constant
        case "dim":
            return lambda array: dtype.carrier.type(array.shape[attrs["axis"]])
        case "iota":
            return partial(np.arange, shape[0], dtype=dtype.carrier)
        case "broadcast":
            return lambda x: np.broadcast_to(x, shape)
        case "reshape":
            return lambda x: x.reshape(shape)
        case "transpose":
            return lambda x: x.transpose(attrs["axes"])
        case "slice":
            window = tuple(map(_slice, attrs["starts"], attrs["steps"], shape))
            return lambda x: x[window]
        case "concat":
            return lambda *xs: np.concatenate(xs, attrs["axis"])
        case "reduce":
            return partial(_reduce, attrs["combine"], attrs["axis"], dtype)
        case "all_finite":
            return lambda x: np.isfinite(x).all()
        case "dot":
            return _dot(op, settings)
    raise AssertionError(f"{op!r} is not an operation of the tile level after its passes")


def _elementwise(kind: str, dtype: DType, source: DType) -> Callable[..., Any]:
    meaning = MEANINGS.get(kind)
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


def _dot(op: Op, settings: Settings) -> Callable[..., np.ndarray]:
    ks = slice(*op.attrs["k_range"])
    multiply = partial(
        tensor_core.multiply,
        dtype=op.operands[0].dtype,
        core=settings.target.tensor_core,
        accumulate=op.attrs["accumulate"],
        promote_every=op.attrs.get("promote_every") or settings.promote_every,
    )
    return lambda x, y, acc: multiply(x[:, ks], y[ks], acc)


def _print(labels: Sequence[str], operands: list[Any]) -> None:
    tiles = np.broadcast_arrays(*operands)
    for position in np.ndindex(tiles[0].shape if tiles else ()):
        numbers = [tile[position].item() for tile in tiles]
        texts = [f"{number:g}" if isinstance(number, float) else f"{number:d}" for number in numbers]
        line = "".join(label + text for label, text in zip(labels, [*texts, ""], strict=True))
        print(f"{list(position)} {line}" if position else line)


def _for(op: Op, body: Callable[[Values], list[Any]]) -> Step:
    index, *carried = op.regions[0].arguments
    bounds, initial, as_index = op.operands[:3], op.operands[3:], index.dtype.carrier.type

    def step(values: Values) -> None:
        state = [values[value] for value in initial]
        for position in range(*[int(values[bound]) for bound in bounds]):
            values[index] = as_index(position)
            values.update(zip(carried, state, strict=True))
            state = body(values)
        values.update(zip(op.results, state, strict=True))

    return step


def _if(op: Op, then: Callable[[Values], list[Any]], otherwise: Callable[[Values], list[Any]]) -> Step:
    (condition,) = op.operands

    def step(values: Values) -> None:
        values.update(zip(op.results, then(values) if values[condition] else otherwise(values), strict=True))

    return step


def _grid(op: Op, body: Callable[[Values], list[Any]]) -> Step:
    arguments, uses_threads = op.regions[0].arguments, _is_worth_threads(op)

    def run_tile(outside: Values, starts: tuple[int, ...]) -> None:
        own = {argument: argument.dtype.carrier.type(start) for argument, start in zip(arguments, starts, strict=True)}
        with np.errstate(all="ignore"):  # each thread has its own
            body(outside | own)

    def step(values: Values) -> None:
        axes = [
            range(0, int(values[extent]), size) for extent, size in zip(op.operands, op.attrs["steps"], strict=True)
        ]
        if not all(axes):  # the others may be too long to list
            return
        if uses_threads:
            threads.for_each(partial(run_tile, values), itertools.product(*axes))
        else:
            for starts in itertools.product(*axes):
                run_tile(values, starts)

    return step


def _is_worth_threads(grid: Op) -> bool:
    if any(op.kind in ("atomic_add", "print") for op in grid.walk()):  # their order shows, and should repeat
        return False
    sizes = [math.prod(op.result.shape) * op.operands[0].shape[1] for op in grid.walk() if op.kind == "dot"]
    return max(sizes, default=0) >= _PRODUCT_WORTH_THREADS


_CONTROL: dict[str, Callable[..., Step]] = {"for": _for, "if": _if, "grid": _grid}
