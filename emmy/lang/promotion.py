"""Which dtype an operation has, and how its operands get there."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from emmy.ir.builder import constant_value
from emmy.ir.core import Value
from emmy.ir.types import DTYPES, DType, bf16, bool_, f16, f32, i32, i64, u64
from emmy.lang.phrase_book import DTYPE_NAMES
from emmy.lang.tracer import current, error

Operand = Value | bool | int | float


def as_dtype(dtype: Any) -> DType:
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, int):
        raise error(f"expected a dtype, not {dtype}: a shape is one tuple, as in emmy.zeros((64, 64), emmy.f32)")
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
    names = [DTYPE_NAMES[name]] if name in DTYPE_NAMES else [name] if name in DTYPES else DTYPES
    raise error(f"{dtype!r} is not one of Emmy's dtypes: use {', '.join(f'emmy.{each}' for each in names)}")


def dtype_of(x: Operand) -> DType:
    if isinstance(x, Value):
        return x.dtype
    return bool_ if isinstance(x, bool) else i64 if isinstance(x, int) else f32


def shape_of(x: Operand) -> tuple[int, ...]:
    return x.shape if isinstance(x, Value) else ()


def is_weak(x: Operand) -> bool:
    return not isinstance(x, Value) or x in current().weak


def holds(dtype: DType, low: int, high: int) -> bool:
    return dtype.limits[0] <= low and high <= dtype.limits[1]


def widened(dtype: DType) -> DType:
    """The one in which arithmetic on it is done."""
    return dtype if not dtype.is_narrow else f32 if dtype.is_float else i32


def _widened_together(operands: Sequence[Operand]) -> list[DType]:
    """A 16-bit float holds every value of a narrow one that has a fraction, so it stays as it is beside that."""
    dtypes = [dtype_of(x) for x in operands]
    has_half = any(dtype in (f16, bf16) for dtype in dtypes)
    return [widened(it) for it in dtypes if not (has_half and it.format and it.format.fraction_bits)]


def promote(a: DType, b: DType) -> DType:
    if a.is_float and b.is_float:
        return a if a is b else f32
    if a.is_float or b.is_float:
        return a if a.is_float else b
    for dtype in (a, b, i32, i64):
        if holds(dtype, *a.limits) and holds(dtype, *b.limits):
            return dtype
    raise error(f"no integer dtype holds both {a} and {b}: convert one side with .to(emmy.u64) or .to(emmy.i64)")


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def common_dtype(*operands: Operand) -> DType:
    """Weak operands count only where they are of a higher category (bool, integer, float) than all the others."""
    # Floats go first, since they take in any two integers.
    dtypes = _widened_together([x for x in operands if not is_weak(x)])
    strong = reduce(promote, sorted(dtypes, key=_category)[::-1], bool_)
    weak = reduce(promote, (dtype_of(x) for x in operands if is_weak(x)), bool_)
    return weak if _category(weak) > _category(strong) else strong


def moved_dtype(*operands: Operand) -> DType:
    """For an operation that only picks or joins them. A narrow dtype stays, if it holds them all."""
    dtypes = {x.dtype for x in operands if isinstance(x, Value)}
    if len(dtypes) == 1 and (dtype := dtypes.pop()).is_narrow:
        numbers = [x for x in operands if not isinstance(x, Value)]
        if all((dtype.is_float or isinstance(x, int)) and constant_value(x, dtype) == x for x in numbers):
            return dtype
    return common_dtype(*operands)


def float_dtype(*operands: Operand) -> DType:
    floats = [x for x in operands if dtype_of(x).is_float]
    return common_dtype(*floats) if floats else f32


def convert(x: Operand, dtype: DType) -> Value:
    """An implicit conversion. As in NumPy, a Python int must fit."""
    tracer = current()
    if not isinstance(x, Value):
        if dtype.is_integer and not holds(dtype, int(x), int(x)):
            raise error(f"{x} does not fit {dtype}, which holds {_range_and_fix(dtype)}")
        return tracer.const(x, dtype)
    is_narrowed = x in tracer.weak and x.dtype is i64 and dtype.is_integer and dtype is not i64
    if is_narrowed and (x, dtype) not in tracer.known_to_fit:
        tracer.known_to_fit.add((x, dtype))
        low, high = dtype.limits[0], min(dtype.limits[1], i64.limits[1])
        fits = tracer.apply("and", tracer.apply("le", low, x), tracer.apply("le", x, high))
        name = f"`{x.name}`" if x.name else "a Python int"
        tracer.check_at_launch(fits, f"{name} does not fit {dtype}, which holds {_range_and_fix(dtype)}")
    return tracer.cast(x, dtype)


def _range_and_fix(dtype: DType) -> str:
    fixes = {i64: "use a float, or u64", u64: "use a float, or convert the other side with .to(emmy.i64)"}
    return f"{dtype.limits[0]} to {dtype.limits[1]}: {fixes.get(dtype, 'widen the other side with .to(emmy.i64)')}"


def as_index(x: Operand) -> Value:
    """An integer in a dtype that i64 holds. A u64 saturates, since a span that wrapped could reach the array."""
    if isinstance(x, Value) and x.dtype is u64:
        return current().cast(current().apply("min", x, i64.limits[1]), i64)
    return convert(x, dtype_of(x))


def as_value(x: Operand) -> Value:
    """`x` in its own dtype, and no longer weak."""
    if isinstance(x, Value) and is_weak(x):
        return current().elementwise("cast", [x], x.dtype)
    return convert(x, dtype_of(x))


def assign(x: Operand, dtype: DType, destination: Callable[[], str]) -> Value:
    """Converts for a store or a write. It may round or wrap, but drops no fraction and makes no number a bool."""
    if not isinstance(x, Value) and not dtype.is_float and x % 1 == 0:
        x = bool(x) if dtype is bool_ and x in (0, 1) else int(x)
    if _category(dtype_of(x)) > _category(dtype):
        what = f"a value of type {x.dtype}" if isinstance(x, Value) else repr(x)
        raise error(
            f"{destination()} holds {dtype}, and {what} would lose its meaning there. "
            f"Give it another dtype, or convert the value on purpose with .to(emmy.{dtype})"
        )
    return as_value(convert(x, dtype))
