"""Runs a kernel's function on stand-ins for its arguments, and returns the tile program that it wrote."""

import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from emmy.errors import EmmyError, Location
from emmy.ir.core import Program, Region, Value
from emmy.ir.kinds import PURE
from emmy.ir.types import ArrayType, DType, TileType
from emmy.lang.arrays import Array
from emmy.lang.tile import Tile
from emmy.lang.tracer import Tracer, is_internal


@dataclass(frozen=True)
class ArraySpec:
    type: ArrayType
    lengths: tuple[int, ...]  # this call's, for the kernel to make static


@dataclass(frozen=True)
class ScalarSpec:
    dtype: DType
    weak: bool  # a Python number, which takes the dtype of the tile that it meets


Spec = ArraySpec | ScalarSpec | None


def trace(function: Callable[..., Any], arguments: Sequence[Spec], constants: Mapping[str, Any]) -> Program:
    """In the result, an array's type has the lengths that the kernel made static."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    location = Location(code.co_filename, code.co_firstlineno) if code else Location("<kernel>", 0)
    program = Program(getattr(function, "__name__", "kernel"), Region())
    tracer = Tracer(program, location)
    with tracer.running(sys._getframe()):
        names = _parameter_names(function, len(arguments))
        stand_ins = [_stand_in(tracer, name, spec) for name, spec in zip(names, arguments, strict=True)]
        for op in program.body.ops:
            op.location = location
        try:
            result = function(*stand_ins, **constants)
        except EmmyError as mistake:
            mistake.location = mistake.location or _users_line(mistake, location)
            raise
        except Exception as cause:
            raise _as_emmy_error(cause, location) from cause
        tracer.leave(tracer.root)
    if result is not None:
        raise EmmyError("a kernel cannot return or yield a value: store its results into an array argument", location)
    _fold_static_lengths(program)
    _drop_unused(program.body, set())
    _refuse_racing_loads(program)
    return program


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "argument")
    return names[:count] + [f"{rest}[{number}]" for number in range(count - len(names))]


def _stand_in(tracer: Tracer, name: str, spec: Spec) -> Array | Tile | None:
    if spec is None:
        return None
    value = Value(spec.type if isinstance(spec, ArraySpec) else TileType(spec.dtype), name)
    tracer.program.parameters.append(value)
    if isinstance(spec, ArraySpec):
        tracer.lengths[value] = spec.lengths
        return Array(value)
    if spec.weak:
        tracer.weak.add(value)
    return Tile(value)


def _users_line(cause: Exception, location: Location) -> Location:
    for frame, line in traceback.walk_tb(cause.__traceback__):
        if not is_internal(frame) and frame.f_globals.get("__name__", "").partition(".")[0] != "numpy":
            location = Location(frame.f_code.co_filename, line)
    return location


def _as_emmy_error(cause: Exception, location: Location) -> EmmyError:
    message = type(cause).__name__ + (f": {cause}" if str(cause) else "")
    if "ufunc" in message:
        message += ". NumPy cannot work on a traced value: use Emmy's functions, such as emmy.exp"
    return EmmyError(message, _users_line(cause, location))


def _fold_static_lengths(program: Program) -> None:
    for op in program.ops("dim"):
        length = op.operands[0].shape[op.attrs["axis"]]
        if length is not None:
            op.kind, op.operands, op.attrs = "const", [], {"value": length}


def _drop_unused(region: Region, used: set[Value]) -> None:
    """Above all, the bare products that `+=` has replaced."""
    used.update(region.results)
    kept = []
    for op in reversed(region.ops):
        if op.kind not in PURE or op.result in used:
            kept.append(op)
            used.update(op.operands)
            for inner in op.regions:
                _drop_unused(inner, used)
    region.ops = kept[::-1]


def _refuse_racing_loads(program: Program) -> None:
    """Every block of the GPU runs what stands before the grid, perhaps after another block has stored."""
    written = {array.type.alias_group for array in program.written_arrays()}
    for outside in program.body.ops:
        if outside.kind == "grid":
            return
        for op in outside.walk():
            if op.kind == "load" and op.operands[0].type.alias_group in written:
                raise EmmyError(
                    f"`{op.operands[0].name}` is read outside the grid, while the grid's steps write its memory in "
                    "parallel. Read it from an array that the kernel does not write, or pass it as a scalar",
                    op.location,
                )
