"""Swaps the operands of a kernel's products, where the tensor cores take them better the other way round.

x @ y is the transpose of y.T @ x.T, bit for bit. So every 2-D tile is held transposed, and no element moves.
"""

from collections.abc import Iterator
from dataclasses import replace

from emmy.hardware.products import mirrored, warpgroup_product
from emmy.hardware.targets import Target
from emmy.ir.builder import Builder
from emmy.ir.core import Op, Region, Value
from emmy.ir.dead_code import remove_dead_code
from emmy.ir.ops import (
    AllFinite,
    ArrayOp,
    Broadcast,
    CombineParts,
    Concat,
    ControlFlow,
    Dot,
    Elementwise,
    Load,
    Loop,
    Reduce,
    Reshape,
    Slice,
    Transpose,
)
from emmy.ir.program import Program
from emmy.passes.context import Context

_LONGEST = 64  # operations that are rebuilt for one operand


def swap_operands(program: Program, context: Context) -> None:
    dots = program.ops(Dot)
    if not dots or (reason := _reason_to_swap(program, dots, context.target)) is None:
        return
    tiles = [value for region in program.body.regions() for value in _defined(region) if _is_matrix(value)]
    for value in tiles:
        value.type = replace(value.type, shape=value.shape[::-1])
    for region in list(program.body.regions()):
        ops, region.ops = region.ops, []
        for op in ops:
            if _turn(op):
                region.ops.append(op)
            else:
                _between_transposes(op, Builder(region, op.location))
    homes = {op: region for region in program.body.regions() for op in region.ops}
    for dot in dots:
        if (transpose := dot.x.made_by(Transpose)) and _is_computed(dot.x):
            dot.x = _transposed(transpose.source, homes, {}) or dot.x
        context.note(dot.location, f"product: its operands are swapped, {reason}")
    remove_dead_code(program.body)


def _reason_to_swap(program: Program, dots: list[Dot], target: Target) -> str | None:
    shapes = [(warpgroup_product(target, dot.instruction), dot.x.shape[0], dot.y.shape[1]) for dot in dots]
    as_is = sum(bool(row and m % row.m == 0 and n % row.n.step == 0) for row, m, n in shapes)
    swapped = sum(bool(row and n % row.m == 0 and m in row.n) for row, m, n in shapes)
    if swapped < as_is or any(_is_computed(dot.x) for dot in dots):
        return None
    if program.ops(Reduce):  # rows are reduced within a warp, and columns across warps
        return None
    if computed := [dot for dot in dots if _is_computed(dot.y)]:
        steps = [loop.body.ops for loop in program.ops(Loop)]
        in_each_step = all(any(dot in ops and dot.y.op in ops for ops in steps) for dot in computed)
        if not in_each_step or not all(dot.instruction.chains and dot.y.shape[1] % 64 == 0 for dot in computed):
            return None
        return "so that the computed one stays in registers"
    if swapped > as_is:
        return "since a warpgroup takes rows in 64s, and columns in 8s"
    if all(row and m > n and n % (2 * row.m) == 0 and m in row.n for row, m, n in shapes):
        return "since each warpgroup reads all of the right one"
    return None


def _is_computed(operand: Value) -> bool:
    while move := operand.made_by(Transpose, Reshape, Slice):
        operand = move.operands[0]
    return not operand.made_by(Load)


def _defined(region: Region) -> Iterator[Value]:
    yield from region.arguments
    for op in region.ops:
        yield from op.results


def _is_matrix(value: Value) -> bool:
    return value.is_register_tile and len(value.shape) == 2


def _turn(op: Op) -> bool:
    """Makes it right for transposed operands and results, if its attributes can say that."""
    values = [*op.operands, *op.results]
    if isinstance(op, ArrayOp):
        if len(op.shape) == 2:
            op.spans, op.shape = tuple(None if axis is None else 1 - axis for axis in op.spans), op.shape[::-1]
    elif isinstance(op, Dot):
        op.x, op.y, op.scales, op.chosen = op.y, op.x, op.scales[::-1], mirrored(op.instruction)
    elif not any(map(_is_matrix, values)):
        pass
    elif isinstance(op, Slice):
        op.starts, op.steps = op.starts[::-1], op.steps[::-1]
    elif isinstance(op, Concat):
        op.axis = 1 - op.axis
    elif isinstance(op, Reshape):
        return all(1 in value.shape for value in values if _is_matrix(value))
    else:
        return isinstance(op, Elementwise | Broadcast | Transpose | ControlFlow | AllFinite | CombineParts)
    return True


def _between_transposes(op: Op, build: Builder) -> None:
    def turned(value: Value) -> Value:
        return build.value(Transpose(axes=(1, 0)), [value], replace(value.type, shape=value.shape[::-1]))

    op.operands = [turned(value) if _is_matrix(value) else value for value in op.operands]
    build.region.ops.append(op)
    for number, result in enumerate(op.results):
        if _is_matrix(result):
            op.results[number] = Value(replace(result.type, shape=result.shape[::-1]), None, op)
            result.op = build.op(Transpose(axes=(1, 0)), [op.results[number]])
            result.op.results = [result]


def _transposed(value: Value, homes: dict[Op, Region], done: dict[Value, Value | None]) -> Value | None:
    """The transpose, worked out from transposed loads. None where the tile comes from anything else."""
    op = value.op
    if not _is_matrix(value):
        return value
    if isinstance(op, Transpose):
        return op.source
    if value not in done and isinstance(op, Elementwise | Broadcast | Concat | Load | Reshape) and len(done) < _LONGEST:
        done[value] = None
        operands = [_transposed(operand, homes, done) for operand in op.operands]
        twin = op.unbound().bind(
            filter(None, operands), [replace(value.type, shape=value.shape[::-1])], (), op.location
        )
        if None not in operands and _turn(twin):
            homes[twin] = homes[op]
            homes[op].replace(op, [op, twin])
            done[value] = twin.result
    return done.get(value)
