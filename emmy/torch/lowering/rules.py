"""The table of rules, and what a rule is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

import emmy
from emmy import DType
from emmy.graph.ir import index as ix
from emmy.graph.ir.builder import Builder
from emmy.graph.ir.index import Expr, Shape
from emmy.graph.ir.nodes import Node
from emmy.runtime.arrays.libraries import torch_library
from emmy.torch.lowering.sizes import HostNumber

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}  # by the names of overloads, such as "aten.add.Tensor"
TAKE_NARROW = {"emmy.quantized_linear.default"}
_NOT_LOWERED = (emmy.i16, emmy.u16, emmy.u64)  # the rules' sums, sorts and constants are not written for these


class Unsupported(Exception):
    """Why PyTorch must run this call, as a sentence about it."""


def lowers(names: str) -> Callable[[Rule], Rule]:
    """A name is ATen's unless it has a namespace, as in "prims::iota", and its overload is by default "default"."""

    def register(rule: Rule) -> Rule:
        for name in names.split():
            namespace, _, name = name.rpartition("::")
            RULES[f"{namespace or 'aten'}.{name}{'.default' * ('.' not in name)}"] = rule
        return rule

    return register


class Context(Builder):
    """A rule gets this, and then the call's arguments with nodes for its tensors. It returns a node for each result.

    That is cast to the result's dtype afterwards.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[Shape] = []  # of the call's results
        self.dtypes: list[DType] = []
        self.arguments: Sequence[Any] = ()  # as they came
        self.checks: dict[Node, None] = {}  # scalars that are true if the indices were in range
        self.softmaxes: dict[Node, Node] = {}  # their operands, for those along the last axis

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def dtype(self) -> DType:
        return self.dtypes[0]

    def exactly(self, x: Any, dtype: DType) -> Node:
        """A tensor or a number, converted as PyTorch would."""
        if isinstance(x, HostNumber):
            x = self.constant(x.text, emmy.f32)
        elif isinstance(x, Expr):
            x = self.iota(x)
        elif isinstance(x, complex):
            raise Unsupported("it has a complex number")
        elif not isinstance(x, Node):
            if dtype.is_integer and not dtype.limits[0] <= x <= dtype.limits[1]:
                raise Unsupported(f"it has a number that does not fit {dtype}")
            x = self.constant(x, emmy.f32 if isinstance(x, float) and not dtype.is_integer else emmy.i64)
        return self.cast(x, dtype)

    def operand(self, x: Any, dtype: DType) -> Node:
        """For arithmetic, which takes floats as they are, and anything else in f32."""
        if dtype.is_float and isinstance(x, Node) and x.dtype.is_float:
            return x
        return self.exactly(x, emmy.f32 if dtype.is_float else dtype)

    def compute(self, operation: str, *operands: Any, dtype: DType | None = None) -> Node:
        """In `dtype`, which is by default the result's."""
        dtype = dtype or self.dtype
        return self.apply(operation, dtype, *(self.operand(x, dtype) for x in operands))

    def wide(self, operation: str, *operands: Any) -> Node:
        return self.compute(operation, *operands, dtype=emmy.f32)

    def compare(self, operation: str, x: Any, y: Any) -> Node:
        dtype = promoted(x, y)
        return self.apply(operation, emmy.bool, self.exactly(x, dtype), self.exactly(y, dtype))

    def where(self, condition: Node, x: Any, y: Any, dtype: DType | None = None) -> Node:
        dtype = dtype or self.dtype
        return self.apply(
            "where", dtype, self.cast(condition, emmy.bool), self.exactly(x, dtype), self.exactly(y, dtype)
        )

    def positions(self, shape: Shape, axis: int) -> Node:
        return self.iota(ix.axes(shape)[axis], shape)


def dtype_of(dtype: torch.dtype) -> DType | None:
    """None for one that stays PyTorch's."""
    own = torch_library().dtypes.get(dtype)
    return None if own in _NOT_LOWERED or narrow_dtype_of(dtype) else own


def narrow_dtype_of(dtype: torch.dtype) -> DType | None:
    """For an 8-bit float. Only the rules in `TAKE_NARROW` take those: PyTorch's casts to them do not saturate."""
    own = torch_library().dtypes.get(dtype)
    return own if own is not None and own.is_float and own.bits < 16 else None


def promoted(*operands: Any) -> DType:
    """PyTorch's rule: a number, or a tensor with no axes, counts only if it is of a higher kind than the others."""

    def facts(x: Any) -> tuple[int, int, torch.dtype]:
        if isinstance(x, Node):
            kind = 2 if x.dtype.is_float else int(x.dtype is not emmy.bool)
            return kind, 1 + bool(x.shape), torch_library().native[x.dtype]
        kind = dict[type, int]({bool: 0, float: 2}).get(x.kind if isinstance(x, HostNumber) else type(x), 1)
        return kind, 0, (torch.bool, torch.int64, torch.get_default_dtype())[kind]

    first, second = sorted(map(facts, operands), key=lambda one: one[:2], reverse=True)
    dtype = dtype_of(torch.promote_types(first[2], second[2]) if first[:2] == second[:2] else first[2])
    if dtype is None:
        raise Unsupported("its operands meet in a dtype that Emmy lacks")
    return dtype


def axis_of(dim: int, x: Node | Shape) -> int:
    return dim % max(len(x.shape if isinstance(x, Node) else x), 1)
