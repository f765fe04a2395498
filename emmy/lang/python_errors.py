"""Turns an exception from a kernel's own Python into an EmmyError, with a fix where the mistake is a common one."""

import inspect
import re
from types import FrameType, TracebackType
from typing import Any

from emmy.errors import EmmyError, Location
from emmy.lang.functions import mma, mma_hybrid
from emmy.lang.host.bytecode import bytecode_of
from emmy.lang.phrase_book import DTYPE_NAMES, fix_for, keyword_for, meant_by, spelling_of
from emmy.lang.tile import Tile
from emmy.lang.traced import NUMPY_ARRAY_IN_KERNEL, Traced
from emmy.lang.tracer import is_users

_ON_TRACED_VALUES = re.compile(r"\b(Tile|Variable|Product|Span|Array)\b|ufunc")
_WRONG_ARGUMENTS = re.compile(r"([\w.<>]+)\(\) (?:takes|missing|got an unexpected keyword argument '(\w+)'|got mult)")
_BY_MESSAGE = {
    "'NoneType' object": "An argument is None, or a helper returns nothing. Test for it with `if x is not None:`",
    "'Tile' object is not callable": "A tile's .size and an array's are numbers: for a length, write x.shape[axis]",
    "'DType' object is not callable": "Convert a tile with x.to(dtype)",
    "context manager protocol": "A branch is a call: `with emmy.when(condition):` or `with emmy.otherwise():`",
    "unhashable type: 'Tile'": "A run-time value is no key of a dict or set: choose with emmy.where, or use an array",
    "tuple index out of range": "If that is a shape, check the rank: a number passed for an array has shape ()",
    "values to unpack": "emmy.grid yields a span for each axis of its shape, and x.shape has a length for each of x's",
    "maximum recursion depth": "Recursion unrolls, so it must end on constants. Repeat at run time with emmy.range",
}


def _users_entry(cause: BaseException) -> TracebackType | None:
    """The innermost part of its traceback that the user wrote."""
    entry, found = cause.__traceback__, None
    while entry is not None:
        found = entry if is_users(entry.tb_frame) else found
        entry = entry.tb_next
    return found


def users_line(cause: BaseException) -> Location | None:
    entry = _users_entry(cause)
    return entry and Location(entry.tb_frame.f_code.co_filename, entry.tb_lineno)


def explain(cause: Exception, otherwise: Location) -> EmmyError:
    """Where there is no fix to offer, the exception stays attached as the cause."""
    entry = _users_entry(cause)
    fix = entry and _fix(cause, entry.tb_frame, bytecode_of(entry.tb_frame.f_code).callee(entry.tb_lasti))
    error = EmmyError(fix or _as_python_says(cause), users_line(cause) or otherwise)
    error.__cause__ = None if fix else cause
    return error.with_traceback(_down_to(entry, cause.__traceback__) if fix else None)


def _down_to(last: TracebackType | None, first: TracebackType | None) -> TracebackType | None:
    """The traceback without the frames of whatever library refused the user's call."""
    if last is not None:
        last.tb_next = None
    return first


def _as_python_says(cause: Exception) -> str:
    return type(cause).__name__ + (f": {cause}" if str(cause) else "")


def _fix(cause: Exception, frame: FrameType, callee: list[str]) -> str | None:
    said, function = _as_python_says(cause), _look_up(frame, callee)
    if isinstance(cause, NameError) and cause.name:
        return f"{said}. {_for_undefined(cause.name, frame)}"
    if isinstance(cause, AttributeError) and cause.name and isinstance(cause.obj, Traced):
        kind = type(cause.obj).__name__.lower().replace("product", "tile")
        return f"{'an' if kind == 'array' else 'a'} {kind} has no .{cause.name}: {fix_for(cause.name, dir(cause.obj))}"
    is_foreign = _package_of(frame, callee) in ("numpy", "torch", "cupy", "triton", "scipy", "jax")
    if (is_foreign and _ON_TRACED_VALUES.search(said)) or _package_of(frame, callee) == "triton":
        fix = spelling_of(callee[-1]) or "use a tile's methods and Emmy's functions, such as emmy.exp"
        return f"{'.'.join(callee)} cannot work on a traced value: {fix}"
    if "ufunc" in said:
        return NUMPY_ARRAY_IN_KERNEL
    if isinstance(cause, TypeError) and (wrong := _WRONG_ARGUMENTS.match(str(cause))):
        return _for_arguments(said, wrong[1], wrong[2], function)
    return next((f"{said}. {fix}" for words, fix in _BY_MESSAGE.items() if words in said), None)


def _names(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_builtins, **frame.f_globals, **frame.f_locals}


def _look_up(frame: FrameType, path: list[str]) -> Any:
    found = _names(frame).get(path[0]) if path else None
    for name in path[1:]:
        found = inspect.getattr_static(found, name, None)
    return found


def _package_of(frame: FrameType, callee: list[str]) -> str:
    root = _look_up(frame, callee[:1])
    module = root.__name__ if inspect.ismodule(root) else getattr(root, "__module__", type(root).__module__)
    return str(module).partition(".")[0]


def _for_undefined(name: str, frame: FrameType) -> str:
    if name in ("tl", "triton"):
        return "Emmy's functions stand in emmy itself: write emmy.exp for tl.exp, and x[rows] for tl.load"
    if meant := meant_by(name, _names(frame)):
        return f"Did you mean `{meant}`?"
    spelling = spelling_of(name) if name not in DTYPE_NAMES else None
    return "Define or import it, or make it a parameter" + (f"; for Emmy's, {spelling}" if spelling else "")


def _for_arguments(said: str, name: str, keyword: str | None, function: Any) -> str | None:
    owner, _, method = name.rpartition(".")
    function = getattr(Tile, method, None) if owner == "Tile" else function
    if not inspect.isfunction(function) or function.__name__ != method:
        return None
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    signature = inspect.Signature([each for each in parameters if each.name != "self"])
    renamed = keyword_for(keyword or "")
    if renamed in signature.parameters:
        return f"{said}. Emmy calls it `{renamed}=`: {method}{signature}"
    adding = ", and `acc += product` accumulates" if function in (mma, mma_hybrid) else ""
    return f"{said}. It is called as {method}{signature}{adding}"
