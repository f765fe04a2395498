"""PyTorch's symbolic numbers as the graph's."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import sympy
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from emmy.graph.ir import index as ix
from emmy.graph.ir.index import Shape, Size

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class HostNumber(NamedTuple):
    """A float or a bool that follows from the lengths."""

    text: str
    kind: type


class Sizes:
    def __init__(self) -> None:
        self.bound: set[sympy.Symbol] = set()  # those whose values the host has by now
        self._known: dict[Any, Size] = {}

    def number(self, x: Any) -> Any:
        if not isinstance(x, SYMBOLIC):
            return x
        expression = x.node.expr
        if isinstance(x, torch.SymInt):
            return self._size(expression, x.node.shape_env)
        kind = x.node.pytype
        return HostNumber(f"({python(expression)})", kind) if expression.free_symbols else kind(expression)

    def shape(self, lengths: Any) -> Shape:
        return tuple([length if type(length) is int else self.number(length) for length in lengths])

    def binds(self, x: Any) -> str | None:
        """Its name, if it is a symbol that had no value before."""
        if not (isinstance(x, SYMBOLIC) and (symbol := x.node.expr).is_Symbol) or symbol in self.bound:
            return None
        self.bound.add(symbol)
        return symbol.name

    def is_bound(self, x: Any) -> bool:
        return not isinstance(x, SYMBOLIC) or x.node.expr.free_symbols <= self.bound

    def _size(self, x: Any, environment: Any) -> Size:
        if x not in self._known:
            self._known[x] = self._converted(x, environment)
        return self._known[x]

    def _converted(self, x: Any, environment: Any) -> Size:
        if x.is_Integer:
            return int(x)
        is_power = x.is_Pow and x.exp.is_Integer and x.exp > 0
        is_division = isinstance(x, functions.FloorDiv | functions.Mod | functions.PythonMod)
        if (x.is_Add or x.is_Mul or is_power or is_division) and all(part.is_integer for part in x.args):
            parts = [self._size(part, environment) for part in x.args]
            if not is_division:
                return sum(parts) if x.is_Add else ix.product(parts[:1] * int(x.exp) if is_power else parts)
            if ix.is_at_most(1, parts[1]):
                return ix.divide(*parts)[not isinstance(x, functions.FloorDiv)]
        low = float(environment.bound_sympy(x).lower)
        return ix.Symbol(x.name if x.is_Symbol else f"({python(x)})", int(low) if math.isfinite(low) else None).value


def python(expression: Any) -> str:
    return PythonPrinter().doprint(expression)
