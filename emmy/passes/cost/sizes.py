"""What a call's shapes make of a workload: how many tiles it has, and how many steps its loops take."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from emmy.ir.core import Value
from emmy.ir.ops import ArrayOp, Const, Dim, Elementwise, For, LastPart, Loop, evaluate
from emmy.ir.types import ArrayType
from emmy.passes.cost.workload import Number, Workload

_GUESSED_STEPS = 8


@dataclass
class Sizes:
    extents: list[Number]
    lengths: list[Number]  # of each phase's innermost loop, for a tile in the middle of the grid
    strides: list[Number]  # by which that loop steps
    array_bytes: dict[int, int]
    row_bytes: dict[int, int]  # of each array, which is taken to be dense


class _Unknown(Exception):
    pass


def sizes_of(workload: Workload, facts: Sequence[Any]) -> Sizes:
    """`facts` has a shape for each array, and a number for each scalar."""
    program, grid = workload.program, workload.program.grid
    typical = _Typical(dict(zip(program.parameters, facts, strict=True)))
    extents = [typical.of(extent) for extent in grid.extents] if grid else []
    for start, extent, step in zip(grid.starts, extents, grid.steps, strict=True) if grid else ():
        typical.known[start] = (extent - 1) // step // 2 * step
    if grid and program.schedule.parts > 1:
        typical.known[grid.starts[0]], extents = 0, extents[1:]
    loops = [typical.loop(phase.loops[-1]) if phase.loops else (1, 1) for phase in workload.phases]
    arrays = {n: it.dtype.bytes * math.prod(facts[n]) for n, it in enumerate(program.parameters) if it.shape}
    rows = {
        n: it.type.dtype.bytes_for(facts[n][it.type.contiguous_axis or 0])
        for n, it in enumerate(program.parameters)
        if isinstance(it.type, ArrayType) and it.shape
    }
    return Sizes(extents, [length for length, _ in loops], [stride for _, stride in loops], arrays, rows)


class _Typical:
    def __init__(self, known: dict[Value, Any]) -> None:
        self.known = known

    def of(self, value: Value) -> Any:
        if value not in self.known:
            op = value.op
            if isinstance(op, Const):
                return op.constant
            if isinstance(op, LastPart):
                return 0
            if isinstance(op, Dim):
                return self.known[op.array][op.axis]
            if not isinstance(op, Elementwise) or op.function.is_composed:
                raise _Unknown
            operands = [operand.dtype.carrier.type(self.of(operand)) for operand in op.operands]
            self.known[value] = evaluate(op.kind, value.dtype, op.operands[0].dtype, operands).item()
        return self.known[value]

    def loop(self, loop: Loop) -> tuple[float, float]:
        """One with loaded bounds is taken to cover half of the axis that it runs along."""
        if not isinstance(loop, For):
            return _GUESSED_STEPS, 1
        step = loop.step.constant
        with contextlib.suppress(_Unknown, OverflowError, RecursionError):
            start, stop = self.of(loop.start), self.of(loop.stop)
            self.known[loop.index] = start + max(stop - start, 0) // step // 2 * step
            return max(stop - start, 0), step
        for op in loop.body.find(ArrayOp):
            for axis, index in enumerate(op.access.indices):
                if index.start is loop.index:
                    return self.known[op.array][axis] / 2, step
        return _GUESSED_STEPS * step, step
