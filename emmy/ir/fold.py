"""A builder that folds constants, applies identities and reuses what it has already built."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from emmy.errors import Location
from emmy.ir.builder import Builder
from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import FUNCTIONS, Broadcast, Const, Dim, Elementwise, evaluate
from emmy.ir.program import Program
from emmy.ir.types import DType, TileType, Type, bool_, e8m0


def fold_static_lengths(program: Program) -> None:
    """Makes a constant of each length that its array's type holds."""
    for region in program.body.regions():
        for position, op in enumerate(region.ops):
            if isinstance(op, Dim) and (length := op.array.shape[op.axis]) is not None:
                region.ops[position] = Const(constant=length).bind(location=op.location).take_results(op)


def identity_of(op: Op) -> Hashable:
    """Equal for two operations that do the same to their operands. `repr` tells 0.0 from -0.0."""
    if op.constant is not None:
        return repr(op.constant)
    return (op.kind, repr(op.attributes)) if op.attribute_names else op.kind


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

    def value(self, op: Op, operands: Iterable[Value], type: Type) -> Value:
        operands = tuple(operands)
        key = identity_of(op), operands, type
        if key not in self.built:
            self.built[key] = self.place(key, op, operands, type)
        return self.built[key]

    def place(self, key: Hashable, op: Op, operands: tuple[Value, ...], type: Type) -> Value:
        self.scopes[-1].append(key)
        return self.op(op, operands, [type]).result

    def elementwise(self, kind: str, operands: list[Value], dtype: DType) -> Value:
        function, constants = FUNCTIONS[kind], [operand.constant for operand in operands]
        if None not in constants and not (function.is_approximate or function.is_composed):
            carried = [np.asarray(operand.constant, operand.dtype.carrier) for operand in operands]
            folded = evaluate(kind, dtype, operands[0].dtype, carried).item()
            if folded == folded:  # a constant would not keep a NaN's bits
                return self.const(folded, dtype)
        if function.commutes and constants[0] is not None:
            operands = operands[::-1]
        shape = max((operand.shape for operand in operands), key=len)
        simpler = self._identity(kind, operands, dtype)
        if simpler is None:
            return self.value(Elementwise(kind), operands, TileType(dtype, shape))
        return simpler if simpler.shape == shape else self.value(Broadcast(), [simpler], TileType(dtype, shape))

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
        if FUNCTIONS[kind].right_identity == y.constant or (kind == "and" and y.constant is True):
            return x
        if kind == "sub" and dtype.kind == "int":
            return self.apply("add", x, -y.constant)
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
        alike &= not (source.dtype.is_narrow and (dtype.is_narrow or source.dtype is e8m0))  # these may saturate
        lossless = kind == "bitcast" or (alike and source.dtype.bits < x.dtype.bits)
        if not lossless:
            return None
        return source if source.dtype is dtype else self.apply(kind, source, dtype=dtype)
