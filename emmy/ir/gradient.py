"""How an operation declares its gradient. The language stands above the IR, so a rule is handed what it writes with."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from emmy.ir.core import Op, Region, Value
from emmy.ir.types import DType, bf16, f16, f32

Tile = Any  # the language's, with its operators and methods


class Gradients(Protocol):
    """Those found so far, by the forward kernel's values, and the means to write more. Every gradient is f32."""

    active: set[Value]  # the values that need one
    region: Region  # the one that is being swept. It hands on gradients only for the values that it reads.

    def primal(self, value: Value) -> Tile:
        """The forward value, in the kernel that is being written."""

    def of(self, value: Value) -> Tile: ...

    def __setitem__(self, value: Value, total: Tile, /) -> None: ...

    def add(self, value: Value, term: Tile) -> None:
        """It sums over the axes along which `value` was broadcast."""

    def factored(self, grad: Tile) -> tuple[Tile, Tile | None]:
        """A 16-bit tile and a factor for each row, if `grad` is their product. Else itself and None."""

    def chained(self, op: Any, grad: Tile) -> Iterable[Tile]:
        """`grad` times each slope of an element-wise function."""

    def zeros(self, shape: tuple[int, ...]) -> Tile: ...

    def where(self, condition: Tile, x: Tile, y: Tile) -> Tile: ...

    def positions(self, length: int, axis: int, rank: int, dtype: DType = ...) -> Tile:
        """0, 1, ... along one axis."""

    def placed(self, part: Tile, window: tuple[slice, ...], shape: tuple[int, ...]) -> Tile:
        """Zeros, with `part` in the window."""

    def flipped(self, x: Tile, axis: int, flip: int) -> Tile: ...

    def taken(self, x: Tile, indices: Tile, axis: int) -> Tile: ...

    def product(self, left: Tile, right: Tile, start: Tile) -> Tile: ...

    def summed(self, count: int, term: Callable[[Tile], Tile], shape: tuple[int, ...]) -> Tile:
        """term(0) + term(1) + ..., in a loop."""


class Differentiable(Op):
    def gradient(self, grad: Tile, found: Gradients) -> None:
        """Adds to its operands' gradients what `grad`, its result's, gives them."""
        raise NotImplementedError


def gradient_dtype(factor: DType) -> DType:
    """What a product rounds the gradient to."""
    return factor if factor in (f16, bf16, f32) else bf16


def is_finite(value: Value) -> bool:
    """Whether it plainly is, so that zero times it is zero."""
    while (op := value.made_by("cast", "broadcast")) and value.dtype is f32:
        value = op.operands[0]
    return not value.dtype.is_float or (value.constant is not None and math.isfinite(value.constant))
