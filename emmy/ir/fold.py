"""A builder that folds constants, applies identities and reuses what it has already built."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from emmy.errors import Location
from emmy.ir.builder import Builder
from emmy.ir.core import Program, Region, Value
from emmy.ir.scalar import APPROXIMATE, evaluate
from emmy.ir.types import DType, TileType, Type, bool_

_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "ne", "min", "max"})
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1, "floordiv": 1, "udiv": 1}


def fold_static_lengths(program: Program) -> None:
    """Makes a constant of each length that its array's type holds."""
    for op in program.ops("dim"):
        if (length := op.operands[0].shape[op.attrs["axis"]]) is not None:
            op.kind, op.operands, op.attrs = "const", [], {"value": length}


class FoldingBuilder(Builder):
    """`value` is for pure operations only."""

    def __init__(self, region: Region | None = None, location: Location | None = None) -> None:
        super().__init__(region, location)
        self.built: dict[Hashable, Any] = {}
        self.scopes: list[list[Hashable]] = [[]]  # the keys of `built`, by the open region that holds them

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        self.scopes.append([])
        try:
            with super().inside(region):
                yield region
        finally:
            for key in self.scopes.pop():
                del self.built[key]

    def value(self, kind: str, operands: Iterable[Value], type: Type, /, **attrs: Any) -> Value:
        operands = tuple(operands)
        key = (kind, operands, type, repr(attrs) if attrs else None)  # repr tells 0.0 from -0.0
        if key not in self.built:
            self.built[key] = self.place(key, kind, operands, type, attrs)
        return self.built[key]

    def place(self, key: Hashable, kind: str, operands: tuple[Value, ...], type: Type, attrs: dict[str, Any]) -> Value:
        self.scopes[-1].append(key)
        return self.op(kind, operands, [type], **attrs).result

    def elementwise(self, kind: str, operands: list[Value], dtype: DType) -> Value:
        constants = [operand.constant for operand in operands]
        if None not in constants and kind not in APPROXIMATE:
            carried = [np.asarray(operand.constant, operand.dtype.carrier) for operand in operands]
            folded = evaluate(kind, dtype, operands[0].dtype, carried).item()
            if folded == folded:  # a constant would not keep a NaN's bits
                return self.const(folded, dtype)
        if kind in _COMMUTATIVE and constants[0] is not None:
            operands = operands[::-1]
        shape = max((operand.shape for operand in operands), key=len)
        simpler = self._identity(kind, operands, dtype)
        if simpler is None:
            return self.value(kind, operands, TileType(dtype, shape))
        return simpler if simpler.shape == shape else self.value("broadcast", [simpler], TileType(dtype, shape))

    def _identity(self, kind: str, operands: list[Value], dtype: DType) -> Value | None:
        x, y = operands[0], operands[-1]
        if kind == "select":
            if x.constant is not None or operands[1] is y:
                return y if x.constant is False else operands[1]
            return None
        if kind in ("cast", "bitcast"):
            return x if x.dtype is dtype else self._round_trip(kind, x, dtype)
        if x.dtype.is_float:
            return x if kind in ("mul", "div") and y.constant == 1 and x.constant is None else None
        if len(operands) == 2 and x is y and kind in ("min", "max", "and", "or"):
            return x
        if len(operands) != 2 or y.constant is None:
            return None
        if _RIGHT_IDENTITY.get(kind) == y.constant or (kind == "and" and y.constant is True):
            return x
        if (kind in ("mul", "and") and y.constant == 0) or (kind == "or" and y.constant is True):
            return y
        if kind in ("mod", "urem") and y.constant == 1:
            return self.const(0, dtype)
        inner = x.made_by(kind) if kind in ("add", "mul") else None
        if inner is not None and inner.operands[1].constant is not None:
            return self.apply(kind, inner.operands[0], self.apply(kind, inner.operands[1], y))
        return None

    def _round_trip(self, kind: str, x: Value, dtype: DType) -> Value | None:
        inner = x.made_by(kind)
        if inner is None:
            return None
        source = inner.operands[0]
        alike = source.dtype.kind == x.dtype.kind and x.dtype is not bool_
        lossless = kind == "bitcast" or (alike and source.dtype.bytes < x.dtype.bytes)
        if not lossless:
            return None
        return source if source.dtype is dtype else self.apply(kind, source, dtype=dtype)
