"""A kernel's array arguments: their shapes, loads and stores."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NoReturn

from emmy.errors import entry_point
from emmy.ir.access import Access, Index
from emmy.ir.core import Value
from emmy.ir.ops import Dim, Load, Store, ThreadAccess, Write
from emmy.ir.types import DType, TileType, bool_, i64
from emmy.lang import movement
from emmy.lang.arithmetic import as_condition
from emmy.lang.promotion import as_index, assign, dtype_of
from emmy.lang.spans import Span, span
from emmy.lang.tile import Tile, TileLike, operand
from emmy.lang.traced import Opaque
from emmy.lang.tracer import current, error


class ArrayShape(tuple[Any, ...]):
    """A tuple of lengths whose `==` gives a run-time bool, for emmy.check, where a length is not constant."""

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, tuple) or len(self) != len(other):
            return False
        equal = True
        for mine, theirs in zip(self, other, strict=True):
            equal &= mine == theirs
        return equal

    def __ne__(self, other: object) -> Any:
        return (self == other) ^ True

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return ArrayShape(super().__getitem__(index))
        if not -len(self) <= index < len(self):
            raise error(f"the array has {len(self)} axes, so there is no shape[{index}]: check the argument's rank")
        return super().__getitem__(index)


class Array(Opaque):
    """An array argument. Indexing it loads a tile, and assigning to an index stores one."""

    __slots__ = ("_lengths", "_value")

    def __init__(self, value: Value) -> None:
        super().__init__()
        self._value = value
        self._lengths = [Tile(current().value(Dim(axis=axis), [value], TileType(i64))) for axis in range(self.ndim)]

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        """Run-time scalars, but for the lengths that the kernel has made static, which are Python ints."""
        lengths = zip(self._value.type.shape, self._lengths, strict=True)
        return ArrayShape(at_run_time if known is None else known for known, at_run_time in lengths)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def __getitem__(self, index: Any) -> Tile:
        return load(self, index)

    def __setitem__(self, index: Any, value: TileLike) -> None:
        store(self, index, value=value)

    def __repr__(self) -> str:
        return f"`{self._value.name}`"

    def __len__(self) -> NoReturn:
        raise error(f"the length of {self} is known only when the kernel runs: write {self._value.name}.shape[0]")

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(Tile, name):
            self._refuse()
        raise AttributeError(f"an array has no .{name}", name=name, obj=self)

    def _refuse(self, *_: Any) -> NoReturn:
        raise error(f"{self} is an array in memory: load a tile from it first, as in {self._value.name}[rows, cols]")


def _make_static(array: Value, axis: int) -> int:
    length = current().lengths[array][axis]
    shape = array.type.shape
    array.type = dataclasses.replace(array.type, shape=(*shape[:axis], length, *shape[axis + 1 :]))
    return length


@entry_point
def static(x: Any) -> Any:
    """The Python value of an array's length, or of a shape or arithmetic on lengths. Each new one compiles anew."""
    if isinstance(x, tuple | list):
        return tuple(static(item) for item in x)
    value = operand(x) if isinstance(x, Tile | Opaque) else x
    if not isinstance(value, Value):
        return value
    known = current().from_lengths(value)
    if known is None:
        raise error("emmy.static takes arrays' lengths only. To make a scalar constant, pass it as a keyword-only one")
    number, axes = known
    for array, axis in axes:
        _make_static(array, axis)
    return number


def _refuse_negative(array: Array, axis: int, position: int) -> None:
    if position < 0:
        raise error(
            f"a negative index does not count from the end of an array: write {array._value.name}.shape[{axis}] - "
            f"{-position}"
        )


def _slice_as_span(array: Array, axis: int, item: slice) -> Span:
    if any(isinstance(bound, Tile) for bound in (item.start, item.stop, item.step)):
        raise error("a slice of an array needs constant bounds: write emmy.span(start, size), whose start may vary")
    if item.step not in (None, 1):
        raise error("a slice of an array has no step: index with emmy.arange(start, stop, step), or slice the tile")
    start = movement.constant_int(item.start or 0, "a slice's start")
    stop = _make_static(array._value, axis) if item.stop is None else movement.constant_int(item.stop, "a slice's stop")
    _refuse_negative(array, axis, min(start, stop))
    if stop <= start:
        raise error(f"this takes no element of axis {axis} of {array}, and a tile cannot be empty: use emmy.tiles")
    return span(start, stop - start)


def _as_position(array: Array, axis: int, item: Any) -> Span | Value:
    if isinstance(item, slice):
        return _slice_as_span(array, axis, item)
    if isinstance(item, Span):
        item._check_visible()
        return item
    position = operand(item)
    if not dtype_of(position).is_integer:
        fix = "mask with emmy.load(..., where=)" if dtype_of(position) is bool_ else "divide with //, or use .to(dtype)"
        raise error(f"an index into {array} must be a span or an integer, not {dtype_of(position)}: {fix}")
    if not isinstance(item, Tile):
        _refuse_negative(array, axis, int(item))
    return as_index(position)


def _place_axes(items: list[Span | Value | None]) -> list[Span | int | None]:
    """The result's axes in order. An int is an axis of the integer tiles' common shape, and None a new axis."""
    gathered = movement.common_shape(*(item.shape for item in items if isinstance(item, Value)))
    integers = [place for place, item in enumerate(items) if isinstance(item, Value)]
    # NumPy's rule: those axes stand where the integer indices do, or first if something comes between the indices.
    first = integers[0] if integers and integers[-1] - integers[0] < len(integers) else 0
    others = [item for item in items if not isinstance(item, Value)]
    return [*others[:first], *gathered, *others[first:]]


def access(
    kind: type[ThreadAccess],
    array: Any,
    index: tuple[Any, ...],
    value: TileLike,
    where: TileLike,
    *more: TileLike,
    demands_tma: bool = False,
) -> Any:
    if not isinstance(array, Array):
        raise error(f"expected one of the kernel's array arguments, not {array!r}")
    array._check_visible()
    tracer = current()
    if issubclass(kind, Write) and tracer.grid not in tracer.open_scopes():
        raise error(f"{array} is written outside the grid: move this line into a `for ... in emmy.grid(...)` loop")

    index = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index
    counter = iter(range(array.ndim))
    written_out = movement.expand_ellipsis(index, array.ndim, repr(array))
    items = [None if item is None else _as_position(array, next(counter), item) for item in written_out]
    placed = _place_axes(items)
    seen_shape = tuple(1 if axis is None else axis.size if isinstance(axis, Span) else axis for axis in placed)
    axes = [axis for axis in placed if axis is not None]
    shape = tuple(axis.size if isinstance(axis, Span) else axis for axis in axes)
    span_axes = (number for number, axis in enumerate(axes) if isinstance(axis, Span))
    last_gathered = max((number for number, axis in enumerate(axes) if isinstance(axis, int)), default=0)

    indices = []
    for length, item in zip(array._lengths, (item for item in items if item is not None), strict=True):
        if isinstance(item, Span):
            indices.append(Index(item._start, item._limit or length._value, next(span_axes)))
        elif item.shape:
            aligned = movement.reshape(item, item.shape + (1,) * (len(shape) - 1 - last_gathered))
            indices.append(Index(movement.broadcast(aligned, shape)))
        else:
            indices.append(Index(item))

    def fit(x: Value) -> Value:
        x = movement.spread(x, seen_shape)
        return movement.reshape(x, shape) if x.shape else x

    data, *others = (fit(assign(operand(it), array.dtype, array.__repr__)) for it in (value, *more))
    mask = fit(as_condition(operand(where), "where="))
    reached = Access(array._value, data, mask, tuple(indices), shape)
    types = [TileType(array.dtype, shape)] if kind.result_count else []
    op = tracer.op(kind(spans=reached.spans, shape=shape), [*reached.operands(), *others], types)
    if isinstance(op, Load):
        op.demands_tma = demands_tma
    return Tile(movement.reshape(op.result, seen_shape)) if types else None


@entry_point
def load(array: Array, *index: Any, fill: TileLike = 0, where: TileLike = True) -> Tile:
    """`array[index]`, with `fill` outside the array, past a span's stop, and where `where` is false."""
    return access(Load, array, index, fill, where)


@entry_point
def tma_load(array: Array, *index: Any) -> Tile:
    """`array[index]`, copied by the tensor memory accelerator. It is an error where that cannot be done."""
    return access(Load, array, index, 0, True, demands_tma=True)


@entry_point
def store(array: Array, *index: Any, value: TileLike, where: TileLike = True) -> None:
    """`array[index] = value`, where `where` is true."""
    access(Store, array, index, value, where)
