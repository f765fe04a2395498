"""Checks that a program is well formed. A failure here is a bug in Emmy, never in the user's kernel."""

from collections.abc import Callable

from emmy.ir.access import Access
from emmy.ir.core import Op, Program, Region, Value
from emmy.ir.kinds import COMPOSED, MEMORY
from emmy.ir.scalar import APPROXIMATE, COMPARISONS, ELEMENTWISE
from emmy.ir.types import ArrayType, TileType, bf16, bool_, f16, f32

_FLOAT_ONLY = COMPOSED | APPROXIMATE | {"div", "sqrt", "floor", "fma"}
_INTEGER_ONLY = {"floordiv", "mod", "udiv", "urem", "shl", "shr"}
_ON_BOOL = {"and", "or", "xor", "not", "eq", "ne", "select", "cast"}


class InvalidProgram(AssertionError):
    pass


def verify(program: Program) -> None:
    _verify_region(program.body, set(), set())


def _require(condition: object, op: Op | None, what: str) -> None:
    if not condition:
        raise InvalidProgram(f"{op!r}: {what}: {op.operands if op else ''} -> {op.results if op else ''}")


def _verify_region(region: Region, visible: set[Value], defined: set[Value]) -> None:
    local: list[Value] = []

    def define(values: list[Value], op: Op | None) -> None:
        for value in values:
            _require(value not in defined and value.op is op, op, "a value has two definitions")
            defined.add(value)
            visible.add(value)
            local.append(value)

    define(region.arguments, None)
    for op in region.ops:
        _require(visible.issuperset(op.operands), op, "an operand is used outside its region or before it is made")
        for inner in op.regions:
            _verify_region(inner, visible, defined)
        if op.kind in _RULES:
            _RULES[op.kind](op)
        define(op.results, op)
    _require(visible.issuperset(region.results), None, "a region's result is not visible in it")
    visible.difference_update(local)


def _types(values: list[Value]) -> list[object]:
    return [value.type for value in values]


def _elementwise(op: Op) -> None:
    result, data = op.result, op.operands[op.kind == "select" :]
    dtype = data[0].dtype
    tiles = [value for value in op.operands if value.shape]
    _require(all(value.shape == result.shape for value in tiles), op, "shapes differ")
    _require(tiles or not result.shape, op, "scalars give a tile")
    _require(all(value.type.layout == result.type.layout for value in tiles), op, "layouts differ")
    _require(all(value.dtype is dtype for value in data), op, "dtypes differ")
    _require(dtype is not bool_ or op.kind in _ON_BOOL, op, "not defined on bool")
    _require(dtype.is_float or op.kind not in _FLOAT_ONLY, op, "needs floats")
    _require(dtype is f32 or op.kind != "fma", op, "needs f32")
    _require(dtype.is_integer or op.kind not in _INTEGER_ONLY, op, "needs integers")
    _require(not dtype.is_float or op.kind not in ("and", "or", "xor", "not"), op, "not defined on floats")
    if op.kind == "bitcast":
        _require(result.dtype.bytes == dtype.bytes and result.dtype is not bool_, op, "widths differ")
    elif op.kind != "cast":
        _require(result.dtype is (bool_ if op.kind in COMPARISONS else dtype), op, "wrong result dtype")
    if op.kind == "select":
        _require(op.operands[0].dtype is bool_, op, "the condition is no bool")


def _movement(op: Op) -> None:
    source, result = op.operands[0].shape, op.result.shape
    _require(all(value.dtype is op.result.dtype for value in op.operands), op, "dtypes differ")
    if op.kind == "broadcast":
        fits = not source or (len(source) == len(result) and all(source[i] in (1, n) for i, n in enumerate(result)))
    elif op.kind == "reshape":
        fits = op.operands[0].type.size == op.result.type.size
    elif op.kind == "transpose":
        fits = result == tuple(source[axis] for axis in op.attrs["axes"])
    elif op.kind == "slice":
        ends = zip(op.attrs["starts"], op.attrs["steps"], result, source, strict=True)
        fits = all(0 <= start < size and 0 <= start + step * (count - 1) < size for start, step, count, size in ends)
    else:
        axis = op.attrs["axis"]
        fits = result[axis] == sum(value.shape[axis] for value in op.operands) and all(
            _without(value.shape, axis) == _without(result, axis) for value in op.operands
        )
    _require(fits and all(result), op, "wrong shape")


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def _reduce(op: Op) -> None:
    (source,) = op.operands
    _require(op.result.shape == _without(source.shape, op.attrs["axis"]), op, "wrong shape")
    _require(op.result.dtype is source.dtype is not bool_, op, "wrong dtype")
    _require(op.attrs["combine"] in ("add", "max", "min"), op, "unknown combination")


def _dot(op: Op) -> None:
    x, y, acc = op.operands
    _require(x.dtype is y.dtype and x.dtype in (f16, bf16, f32), op, "wrong operand dtypes")
    _require(acc.type == op.result.type and acc.dtype in (f16, f32), op, "wrong accumulator")
    if isinstance(x.type, TileType) and isinstance(y.type, TileType):  # shared tiles are padded
        _require(x.shape[1] == y.shape[0] and acc.shape == (x.shape[0], y.shape[1]), op, "wrong shapes")
    begin, end = op.attrs["k_range"]
    _require(begin % 16 == 0 and 0 <= begin < end <= x.shape[1], op, "wrong k_range")


def _memory(op: Op) -> None:
    access = Access.of(op)
    _require(isinstance(access.array.type, ArrayType), op, "no array")
    _require(len(access.indices) == len(access.array.shape), op, "wrong number of indices")
    _require(access.value.dtype is access.array.dtype and access.mask.dtype is bool_, op, "wrong dtype")
    _require(all(value.dtype.is_integer for value in op.operands[3:]), op, "an index is no integer")
    _require(all(value.shape in ((), access.shape) for value in op.operands[1:]), op, "wrong shape")
    _require(not any(index.is_gather for index in access.indices if index.limit), op, "a span starts at a tile")
    _require(all(value.shape == access.shape for value in op.results), op, "wrong result shape")
    _require(len(op.results) == (op.kind not in ("store", "copy")), op, "wrong number of results")


def _for(op: Op) -> None:
    (body,) = op.regions
    index, *carried = body.arguments
    _require(index.dtype.is_integer and _types(op.operands[:3]) == [index.type] * 3, op, "wrong bounds")
    _require(_types(op.operands[3:]) == _types(carried) == _types(body.results) == _types(op.results), op, "carried")


def _if(op: Op) -> None:
    _require(_types(op.operands) == [TileType(bool_)] and len(op.regions) == 2, op, "wrong condition")
    _require(all(_types(region.results) == _types(op.results) for region in op.regions), op, "results differ")


def _grid(op: Op) -> None:
    (body,) = op.regions
    _require(len(op.operands) == len(op.attrs["steps"]) == len(body.arguments), op, "wrong number of axes")
    _require(not body.results and not op.results, op, "a grid has no results")


_RULES: dict[str, Callable[[Op], None]] = {
    **dict.fromkeys(ELEMENTWISE | COMPOSED, _elementwise),
    **dict.fromkeys(("broadcast", "reshape", "transpose", "slice", "concat"), _movement),
    **dict.fromkeys(MEMORY, _memory),
    "reduce": _reduce,
    "dot": _dot,
    "for": _for,
    "if": _if,
    **dict.fromkeys(("grid", "ahead"), _grid),
}
