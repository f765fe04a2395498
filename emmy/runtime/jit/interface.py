"""What compiled code assumes of its arguments, and whether a call keeps to it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from emmy.errors import EmmyError
from emmy.ir.types import DTYPES, SHORT_AXIS, ArrayType
from emmy.lang.trace import ScalarSpec
from emmy.runtime.arrays.overlap import alias_groups, span_of
from emmy.runtime.arrays.views import View
from emmy.runtime.conditions import Check, Conditions, Grid
from emmy.runtime.jit.arguments import Argument, Scalar
from emmy.runtime.jit.signature import MAX_ALIGNMENT, array_type

Expected = ArrayType | ScalarSpec | None


@dataclass(frozen=True)
class Interface:
    """`expected` has every positional parameter by name, those that were None too."""

    expected: dict[str, Expected]
    conditions: Conditions

    def require(self, arguments: Sequence[Argument]) -> None:
        """Any call that the code is right for passes, even one that could have had faster code."""
        for (name, expected), argument in zip(self.expected.items(), arguments, strict=True):
            if wanted := _unmet(expected, argument):
                raise EmmyError(
                    f"argument {name!r} is {_described(argument)}, but this kernel was compiled for {wanted}. "
                    "Pass such an argument, or compile and save the kernel for this one."
                )
        present = [argument for argument in arguments if argument is not None]
        spans = [span_of(view, index) for index, view in enumerate(present) if isinstance(view, View)]
        for group in alias_groups(spans, self.conditions.written):
            names = [self.conditions.names[index] for index in group]
            if len({getattr(self.expected[name], "alias_group", None) for name in names}) > 1:
                raise EmmyError(
                    f"arguments {' and '.join(map(repr, names))} overlap, but this kernel was compiled for separate "
                    "ones. Pass a copy, or compile and save the kernel for arrays that overlap."
                )

    def to_json(self) -> dict[str, Any]:
        conditions = self.conditions
        return {
            "parameters": [{"name": name, **_to_json(expected)} for name, expected in self.expected.items()],
            "written": conditions.written,
            "checks": [{"formula": check.formula, "message": check.message} for check in conditions.checks],
            "extents": conditions.grid.extents,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], steps: Sequence[int]) -> Interface:
        expected = {entry["name"]: _from_json(entry) for entry in data["parameters"]}
        names = [name for name, entry in expected.items() if entry is not None]
        checks = [Check(**entry) for entry in data["checks"]]
        steps = steps[len(steps) - len(data["extents"]) :]  # a split puts an axis of its own in front
        return cls(expected, Conditions(names, data["written"], checks, Grid(data["extents"], steps)))


def _to_json(expected: Expected) -> dict[str, Any]:
    if isinstance(expected, ArrayType):
        return {"kind": "array", **asdict(expected), "dtype": expected.dtype.name}
    if isinstance(expected, ScalarSpec):
        return {"kind": "scalar", "dtype": expected.dtype.name, "weak": expected.weak}
    return {"kind": "none"}


def _from_json(entry: dict[str, Any]) -> Expected:
    if entry["kind"] == "array":
        facts = {name: fact for name, fact in entry.items() if name not in ("name", "kind", "dtype", "shape")}
        return ArrayType(DTYPES[entry["dtype"]], tuple(entry["shape"]), **facts)
    return ScalarSpec(DTYPES[entry["dtype"]], entry["weak"]) if entry["kind"] == "scalar" else None


def _described(argument: Argument | ScalarSpec) -> str:
    if isinstance(argument, View):
        return f"an array of {argument.dtype} with shape {argument.shape} and strides {argument.strides}"
    if argument is None:
        return "None"
    return f"a Python {argument.dtype.kind}" if argument.weak else f"a NumPy scalar of {argument.dtype}"


def _unmet(expected: Expected, argument: Argument) -> str | None:
    """What was expected, where the argument is not that."""
    if isinstance(expected, ArrayType):
        return _unmet_by_array(expected, argument) if isinstance(argument, View) else f"an array of {expected.dtype}"
    given = ScalarSpec(argument.dtype, argument.weak) if isinstance(argument, Scalar) else argument
    return None if given == expected else _described(expected)


def _unmet_by_array(expected: ArrayType, view: View) -> str | None:
    if view.dtype is not expected.dtype or view.ndim != len(expected.shape):
        return f"a {len(expected.shape)}-D array of {expected.dtype}"
    for axis, length in enumerate(expected.shape):
        if length not in (None, view.shape[axis]):
            return f"a length of {length} along axis {axis}"
    actual = array_type(view, 0)
    if actual.long_axes and not expected.long_axes:
        return f"lengths up to {SHORT_AXIS:,}"
    if 0 in view.shape:
        return None
    strides = {axis: stride for axis, stride in enumerate(view.strides) if view.shape[axis] > 1}
    if expected.contiguous_axis is not None and strides.pop(expected.contiguous_axis, 1) != 1:
        return f"a stride of 1 along axis {expected.contiguous_axis}"
    pitches = [stride * view.dtype.bytes for stride in strides.values()]
    if math.gcd(MAX_ALIGNMENT, view.address, *pitches) < expected.alignment:
        return f"an address and outer strides that are multiples of {expected.alignment} bytes"
    if expected.forward_strides and not actual.forward_strides:
        return "positive strides"
    return "offsets below 2**31 elements" if actual.wide_offsets and not expected.wide_offsets else None
