"""Tiles, and the variables that hold them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from emmy.errors import Location
from emmy.ir.core import Value
from emmy.ir.types import DTYPES, DType, TileType, bf16, bool_, f32, i16, i32, u16, u64
from emmy.lang import arithmetic, bits, movement, parts, products, reductions
from emmy.lang.host.rebinding import refuse_alias
from emmy.lang.promotion import Operand, as_dtype, as_value, assign
from emmy.lang.traced import Traced
from emmy.lang.tracer import Cell, current, error, user_location

Axis = int | tuple[int, ...] | None
# Any other NumPy scalar counts as a Python number.
_NUMPY_DTYPES = {
    dtype.carrier: dtype for dtype in DTYPES.values() if not (dtype.is_narrow or dtype in (bf16, i16, u16, u64))
}


def operand(x: Any) -> Operand:
    """The IR value of a tile, or a Python number."""
    if isinstance(x, Tile):
        return x._read()
    if isinstance(x, np.generic) and x.dtype.kind in "biuf":
        return current().const(x, _NUMPY_DTYPES[x.dtype]) if x.dtype in _NUMPY_DTYPES else x.item()
    if isinstance(x, bool | int | float):
        return x
    current()  # outside a kernel, that is the mistake to name
    if isinstance(x, Traced):
        x._refuse()
    raise error(f"expected a tile or a number, not {'None' if x is None else f'a {type(x).__name__}'}: {_fix_for(x)}")


def _fix_for(x: Any) -> str:
    if x is None:
        return "does a helper lack its `return`, or is an argument None?"
    if hasattr(x, "__dlpack__"):
        return "pass it to the kernel as a positional argument, and index it"
    if isinstance(x, list | tuple | range):
        return "make a tile of its items with emmy.stack([...]) or emmy.arange"
    return "call it" if callable(x) else "convert it with float() or int()"


def _with_values(index: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(as_value(operand(item)) if isinstance(item, Traced) else item for item in index)


def _operator(kind: str, *, swap: bool = False) -> Callable[[Tile, TileLike], Tile]:
    def method(self: Tile, other: TileLike) -> Tile:
        x, y = self._read(), operand(other)
        return Tile(arithmetic.binary(kind, y, x) if swap else arithmetic.binary(kind, x, y))

    return method


class Tile(Traced):
    """An immutable block of numbers, of constant shape. A run-time scalar is a tile of shape ()."""

    __slots__ = ("_type", "_value")

    def __init__(self, value: Value) -> None:
        super().__init__()
        self._type: TileType = value.type
        self._value = value

    def _read(self) -> Value:
        self._check_visible()
        return self._value

    @property
    def shape(self) -> tuple[int, ...]:
        return self._type.shape

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._type.size

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self._type}>"

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swap=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swap=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swap=True)
    __and__, __rand__ = _operator("and"), _operator("and", swap=True)
    __or__, __ror__ = _operator("or"), _operator("or", swap=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swap=True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", swap=True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __divmod__(self, other: TileLike) -> tuple[Tile, Tile]:
        return self // other, self % other

    def __rdivmod__(self, other: TileLike) -> tuple[Tile, Tile]:
        return other // self, other % self

    def __neg__(self) -> Tile:
        return Tile(arithmetic.unary("neg", self._read()))

    def __pos__(self) -> Tile:
        return self.copy()

    def __abs__(self) -> Tile:
        return Tile(arithmetic.unary("abs", self._read()))

    def __round__(self, digits: int | None = None) -> Tile:
        if digits is not None and movement.constant_int(digits, "the number of digits"):
            raise error("a tile rounds only to whole numbers: for two digits, write round(x * 100) / 100")
        return Tile(arithmetic.unary("round", self._read()))

    def __invert__(self) -> Tile:
        return Tile(arithmetic.unary("not", self._read()))

    def __matmul__(self, other: Tile) -> Tile:
        return Product(products.Terms(self._read(), operand(other)))

    def __iadd__(self, other: TileLike) -> Tile:
        if (
            isinstance(other, Product)
            and other._scope is current().scope
            and self.shape == other.shape
            and (self.dtype is f32 or (self.dtype is i32 and other._terms.is_exact))
        ):
            return Tile(other._terms.added_to(self._read(), self.dtype))
        return self + other

    def copy(self) -> Tile:
        """The present value, which no later write to a variable changes."""
        return Tile(self._read())

    def __copy__(self, *_: Any) -> Tile:
        return self.copy()

    __deepcopy__ = __copy__

    def to(self, dtype: DType) -> Tile:
        """Floats round to nearest, or truncate and saturate into an integer type. Integers wrap.

        A float of 8 or 4 bits saturates.
        """
        return Tile(current().cast(as_value(self._read()), as_dtype(dtype)))

    astype = to

    def bitcast(self, dtype: DType) -> Tile:
        """The same bits, read as another dtype. Another width scales the last axis, as NumPy's `view` does."""
        return Tile(bits.bitcast(self._read(), as_dtype(dtype)))

    @property
    def T(self) -> Tile:
        return self.transpose()

    def transpose(self, *axes: Any) -> Tile:
        order = movement.as_tuple(axes[0]) if len(axes) == 1 else axes or range(self.ndim)[::-1]
        return Tile(movement.transpose(self._read(), order))

    def reshape(self, *shape: Any) -> Tile:
        value, lengths = self._read(), movement.as_tuple(shape[0]) if len(shape) == 1 else shape
        return Tile(movement.reshape(value, movement.resolve_shape(value, lengths)))

    def __getitem__(self, index: Any) -> Tile:
        items = index if isinstance(index, tuple) else (index,)
        if not self.shape and any(isinstance(item, int | slice | Tile) for item in items):
            raise error(f"{self._name('this')} is a scalar, which takes no index: use it as it is, or pass an array")
        return Tile(parts.read(self._read(), _with_values(items)))

    def __setitem__(self, index: Any, value: TileLike) -> None:
        raise error(
            f"{self._name('this')} is a tile, which cannot be changed. Make a new one with emmy.where(mask, new, old), "
            "write a variable from emmy.var(...) with `v[...] = value`, or store into an array"
        )

    def __len__(self) -> int:
        if not self.shape:
            raise error(f"{self._name('this')} is a scalar, and has no items. To loop up to it, use emmy.range")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tile]:
        return iter([self[position] for position in range(len(self))])

    def sum(self, axis: Axis = None, *, keepdims: bool = False, where: TileLike = True) -> Tile:
        """In f32 for floats, in u64 for u64, and in i64 for other integers and bools."""
        return Tile(reductions.reduce("add", self._read(), axis, keepdims, operand(where)))

    def mean(self, axis: Axis = None, *, keepdims: bool = False, where: TileLike = True) -> Tile:
        return Tile(reductions.mean(self._read(), axis, keepdims, operand(where)))

    def max(self, axis: Axis = None, *, keepdims: bool = False, where: TileLike = True) -> Tile:
        """A NaN wins. Padding takes part, unless `where` leaves it out."""
        return Tile(reductions.reduce("max", self._read(), axis, keepdims, operand(where)))

    def min(self, axis: Axis = None, *, keepdims: bool = False, where: TileLike = True) -> Tile:
        """A NaN wins. Padding takes part, unless `where` leaves it out."""
        return Tile(reductions.reduce("min", self._read(), axis, keepdims, operand(where)))

    def any(self, axis: Axis = None, *, keepdims: bool = False, where: TileLike = True) -> Tile:
        return self.to(bool_).max(axis, keepdims=keepdims, where=where)

    def all(self, axis: Axis = None, *, keepdims: bool = False, where: TileLike = True) -> Tile:
        return self.to(bool_).min(axis, keepdims=keepdims, where=where)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False, where: TileLike = True) -> Tile:
        """The position of the first NaN, else of the first maximum."""
        return Tile(reductions.position_of("max", self._read(), axis, keepdims, operand(where)))

    def argmin(self, axis: int | None = None, *, keepdims: bool = False, where: TileLike = True) -> Tile:
        """The position of the first NaN, else of the first minimum."""
        return Tile(reductions.position_of("min", self._read(), axis, keepdims, operand(where)))

    def cumsum(self, axis: int | None = None) -> Tile:
        return Tile(reductions.cumulative("add", self._read(), axis))

    def __bool__(self) -> NoReturn:
        # If an `except` swallowed this, the kernel would go on with neither arm of the branch.
        current().pending_error = refusal = error(
            f"Python cannot branch on {self._name('this value')}, which is known only when the kernel runs. "
            "For `if`, write `with emmy.when(c):` or emmy.where; for min and max, emmy.minimum and emmy.maximum; "
            "for and, or and not, & | and ~; for `assert`, emmy.check; for `while`, emmy.while_"
        )
        raise refusal

    def __index__(self) -> NoReturn:
        if self._value in current().program.parameters:
            raise error(
                f"a constant is needed here, but `{self._value.name}` is a positional parameter, and so is known only "
                f"when the kernel runs. Make it keyword-only, as in `def f(x, *, {self._value.name})`; or, to loop up "
                "to it, use emmy.range"
            )
        raise error(
            f"a constant is needed here, but {self._name('this value')} is known only when the kernel runs. Loop with "
            "emmy.range; make a length constant with emmy.static(a.shape[i]); pass a size as a keyword-only argument; "
            "convert a value with .to(dtype)"
        )

    def __float__(self) -> NoReturn:
        raise error(
            f"{self._name('this value')} is known only when the kernel runs, so it is no Python float: "
            "use .to(emmy.f32), and Emmy's functions such as emmy.sqrt in place of the math module's"
        )

    def __format__(self, specification: str) -> str:
        if specification:
            raise error("a traced value has no digits until the kernel runs: show it then with emmy.print(label, x)")
        return repr(self)


TileLike = Tile | bool | int | float


class Product(Tile):
    """The result of a matrix product, which `+=` can sum straight into its accumulator."""

    __slots__ = ("_terms",)

    def __init__(self, terms: products.Terms, dtype: DType = f32) -> None:
        super().__init__(terms.added_to(None, dtype))
        self._terms = terms


def _in_place(operation: Callable[[Any, Any], Tile]) -> Callable[[Variable, Any], Variable]:
    def method(self: Variable, other: Any) -> Variable:
        self[...] = operation(self, other)
        return self

    return method


class Variable(Tile):
    """A tile that can be written, and that carries its value across loops and branches."""

    __slots__ = ("_cell", "_last_write")

    def __init__(self, value: Value) -> None:
        super().__init__(value)
        self._cell = Cell(value.type, self._scope)
        self._last_write: tuple[Location, int] | None = None  # the line, and the offset in its function
        self._scope.values[self._cell] = value

    def _read(self) -> Value:
        self._check_visible()
        tracer = current()
        tracer.step()
        return tracer.scope.value_of(self._cell)

    def __setitem__(self, index: Any, value: TileLike) -> None:
        self._check_visible()
        tracer = current()
        tracer.step()
        items = index if isinstance(index, tuple) else (index,)
        is_whole = all(it is ... or (isinstance(it, slice) and it.start is it.stop is it.step is None) for it in items)
        scopes = tracer.open_scopes()
        if tracer.grid in scopes[: scopes.index(self._scope)]:
            raise error(
                f"{self._name('this variable')} was made outside the grid, whose steps run in parallel, so they cannot "
                "write it. Make it inside the grid, or combine the steps' results with emmy.atomic_add"
            )
        refuse_alias(self)
        self._last_write = user_location(), tracer.user_frames()[0].f_lasti
        if isinstance(value, Variable):
            value._refuse_if_just_written(*self._last_write)
        new = assign(operand(value), self.dtype, lambda: self._name("the variable"))
        new = new if is_whole else parts.replaced(self._read(), _with_values(items), new)
        tracer.scope.values[self._cell] = movement.broadcast(new, self.shape)

    def _refuse_if_just_written(self, line: Location, offset: int) -> None:
        if self._last_write is not None and self._last_write[0] == line and self._last_write[1] < offset:
            raise error(
                f"this line writes {self._name('a variable')} before it assigns it elsewhere, so the old value is "
                "lost. To swap, write `a[...], b[...] = b.copy(), a.copy()`"
            )

    __iadd__, __isub__, __imul__ = _in_place(Tile.__iadd__), _in_place(operator.sub), _in_place(operator.mul)
    __itruediv__, __ifloordiv__ = _in_place(operator.truediv), _in_place(operator.floordiv)
    __imod__, __ipow__, __imatmul__ = _in_place(operator.mod), _in_place(operator.pow), _in_place(operator.matmul)
    __iand__, __ior__, __ixor__ = _in_place(operator.and_), _in_place(operator.or_), _in_place(operator.xor)
    __ilshift__, __irshift__ = _in_place(operator.lshift), _in_place(operator.rshift)
