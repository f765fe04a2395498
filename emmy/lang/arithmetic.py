"""Element-wise operations, with NumPy's broadcasting and Emmy's promotion."""

import math

from emmy.ir.builder import constant_value
from emmy.ir.core import Value
from emmy.ir.ops import FUNCTIONS
from emmy.ir.types import DType, bf16, bool_, f16, f32, i32, i64, u64
from emmy.lang.movement import common_shape, spread
from emmy.lang.powers import NO_NEGATIVE_POWERS, refuse_negative_exponent
from emmy.lang.promotion import (
    Operand,
    as_value,
    common_dtype,
    convert,
    dtype_of,
    float_dtype,
    holds,
    is_weak,
    moved_dtype,
    shape_of,
    widened,
)
from emmy.lang.tracer import current, error

_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_BOOL_KINDS = {"add": "or", "max": "or", "mul": "and", "min": "and", **{k: k for k in ("and", "or", "xor", "eq", "ne")}}
_FLOAT_KINDS = {"floordiv": "ffloordiv", "mod": "fmod"}
_ARITHMETIC = {"add", "sub", "mul", "div", "ffloordiv", "fmod", "pow", "atan2"}
_SMALLEST_NORMAL = {f16: 2.0**-14, bf16: 2.0**-126}
_MULTIPLIED_POWERS = range(-2, 9)  # each multiplication rounds, so a longer chain loses to `pow`


def _emit(kind: str, dtype: DType, *operands: Operand) -> Value:
    """Converts the operands to `dtype`, but for a condition, and broadcasts them together."""
    tracer = current()
    if kind in _ARITHMETIC and dtype in (f16, bf16) and any(_may_pass_range(x, dtype) for x in operands):
        wide = [_rounded_within_range(x, dtype) if _may_pass_range(x, dtype) else convert(x, dtype) for x in operands]
        return tracer.cast(_emit(kind, f32, *wide), dtype)
    shape = common_shape(*map(shape_of, operands))
    dtypes = [bool_, dtype, dtype] if kind == "select" else [dtype] * len(operands)
    values = [spread(convert(x, wanted), shape) for x, wanted in zip(operands, dtypes, strict=True)]
    result = tracer.elementwise(kind, values, bool_ if FUNCTIONS[kind].is_comparison else dtype)
    if all(map(is_weak, operands)):
        tracer.weak.add(result)
    return result


def _may_pass_range(x: Operand, dtype: DType) -> bool:
    """Whether it is a number or a scalar that `dtype` might make infinite, subnormal or zero."""
    if isinstance(x, Value) and (x.shape or x.dtype is dtype):
        return False
    if isinstance(x, Value) and not x.dtype.is_float:
        return x.dtype.is_integer and any(_may_pass_range(end, dtype) for end in current().bounds[x][:2])
    if isinstance(x, Value):
        return True
    return 0 < abs(x) < math.inf and not _SMALLEST_NORMAL[dtype] <= abs(constant_value(x, dtype)) < math.inf


def _rounded_within_range(x: Operand, dtype: DType) -> Value:
    """In f32. Beyond the range of `dtype` it keeps its value, as in PyTorch, since the result may well be in range."""
    if not isinstance(x, Value):
        return convert(x, f32)
    tracer = current()
    rounded = tracer.cast(tracer.cast(x, dtype), f32)
    size, least = tracer.apply("abs", rounded), _SMALLEST_NORMAL[dtype]
    is_normal = tracer.apply("and", tracer.apply("le", least, size), tracer.apply("lt", size, math.inf))
    return tracer.apply("select", is_normal, rounded, tracer.cast(x, f32))


def as_condition(x: Operand, what: str) -> Value:
    if dtype_of(x) is not bool_:
        raise error(f"{what} must be a bool, not {dtype_of(x)}: write a comparison, such as `x != 0`")
    return convert(x, bool_)


def unary(kind: str, x: Operand) -> Value:
    """`neg`, `abs`, `not`, `floor` and `round`, which keep the dtype."""
    dtype = widened(dtype_of(x))
    if kind == "neg" and dtype is bool_:
        raise error("a bool has no negative: use ~ for `not`, or convert it with .to(emmy.i32)")
    if kind == "not" and dtype.is_float:
        raise error(f"~ needs bools or integers, not {dtype}")
    if (kind in ("floor", "round") and not dtype.is_float) or (kind == "abs" and dtype.kind in ("bool", "uint")):
        return convert(x, dtype)
    return _emit(kind, dtype, x)


def float_function(kind: str, *operands: Operand) -> Value:
    return _emit(kind, float_dtype(*operands), *operands)


def binary(kind: str, x: Operand, y: Operand) -> Value:
    if kind == "pow":
        return _power(x, y)
    if FUNCTIONS[kind].is_comparison and any(dtype_of(a) is u64 and _is_signed(b) for a, b in ((x, y), (y, x))):
        return _compare_across_signs(kind, x, y)
    dtype = float_dtype(x, y) if kind == "div" else common_dtype(x, y)
    if dtype.is_float:
        if kind in _BITWISE:
            raise error(
                f"{_BITWISE[kind]} needs bools or integers, not {dtype}. It binds tighter than a comparison, so write "
                "`(a < b) & (c < d)`; for a float's bits, use .bitcast"
            )
        return _emit(_FLOAT_KINDS.get(kind, kind), dtype, x, y)
    if dtype is bool_:
        if kind == "sub":
            raise error("bools cannot be subtracted: use ^, or convert them with .to(emmy.i32)")
        return _emit(_BOOL_KINDS[kind], bool_, x, y) if kind in _BOOL_KINDS else _emit(kind, i32, x, y)
    if FUNCTIONS[kind].is_comparison and not (_surely_fits(x, dtype) and _surely_fits(y, dtype)):
        dtype = u64 if dtype is u64 else i64
    return _emit(kind, dtype, x, y)


def _is_signed(x: Operand) -> bool:
    return x.dtype.kind == "int" if isinstance(x, Value) else isinstance(x, int) and x < 0


def _compare_across_signs(kind: str, x: Operand, y: Operand) -> Value:
    """Of a u64 and a signed integer, which no dtype holds together. A negative one is below every u64."""
    signed = as_value(x if _is_signed(x) else y)
    unsigned = current().cast(signed, u64)
    by_bits = _emit(kind, u64, unsigned, y) if _is_signed(x) else _emit(kind, u64, x, unsigned)
    if_negative = kind == "ne" or (kind != "eq" and _is_signed(x))
    return _emit("select", bool_, binary("lt", signed, 0), if_negative, by_bits)


def _surely_fits(x: Operand, dtype: DType) -> bool:
    return holds(dtype, *x.dtype.limits) if isinstance(x, Value) else holds(dtype, int(x), int(x))


def select(condition: Operand, x: Operand, y: Operand) -> Value:
    return _emit("select", moved_dtype(x, y), as_condition(condition, "the condition"), x, y)


def fused_multiply_add(x: Operand, y: Operand, z: Operand) -> Value:
    return current().cast(_emit("fma", f32, x, y, z), float_dtype(x, y, z))


def _power(x: Operand, y: Operand) -> Value:
    dtype = common_dtype(x, y)
    if not dtype.is_float:
        return _integer_power(x, y, i32 if dtype is bool_ else dtype)
    if isinstance(y, Value) or not (y == 0.5 or y in _MULTIPLIED_POWERS):
        return _emit("pow", dtype, x, y)
    if y == 0.5:
        return _emit("sqrt", dtype, x)
    product = _repeated_product(x, abs(int(y)), f32)
    return current().cast(_emit("div", f32, 1, product) if y < 0 else product, dtype)


def _repeated_product(x: Operand, count: int, dtype: DType) -> Value:
    if count == 0:
        return current().splat(1, dtype, shape_of(x))
    if count == 1:
        return _emit("cast", dtype, x) if is_weak(x) else convert(x, dtype)
    root = _repeated_product(x, count // 2, dtype)
    square = _emit("mul", dtype, root, root)
    return _emit("mul", dtype, square, x) if count % 2 else square


def _integer_power(x: Operand, y: Operand, dtype: DType) -> Value:
    if not isinstance(y, Value):
        if y < 0:
            raise error(NO_NEGATIVE_POWERS)
        return _repeated_product(x, int(y), dtype)
    if isinstance(x, Value) or abs(x) != 1:  # every power of 1 or -1 is an integer
        refuse_negative_exponent(y)
    if not isinstance(x, Value) and x == 2:
        return _emit("shl", dtype, 1, y)
    result: Operand = 1
    square = x
    for bit in range(dtype.bits):
        is_set = _emit("ne", dtype, _emit("and", dtype, _emit("shr", dtype, y, bit), 1), 0)
        result = _emit("select", dtype, is_set, _emit("mul", dtype, result, square), result)
        square = _emit("mul", dtype, square, square)
    is_fraction = binary("and", binary("lt", y, 0), binary("ne", unary("abs", x), 1))
    return _emit("select", dtype, is_fraction, 0, result)
