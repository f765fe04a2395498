"""Refuses a kernel that is too large to compile or to launch, before any pass has spent time on it."""

import functools
from collections import Counter

from emmy.errors import EmmyError, Location
from emmy.ir.builder import Builder
from emmy.ir.core import Op, Program, Value
from emmy.ir.kinds import COMPOSED, MEMORY
from emmy.ir.launch import MAX_PARAMETER_BYTES
from emmy.ir.layout import LANES
from emmy.ir.types import ArrayType, TileType, f32
from emmy.passes.context import Context
from emmy.passes.expand_math import expand_math
from emmy.passes.warps import LARGEST_TILE
from emmy.settings import Settings

MAX_INSTRUCTIONS = 250_000
_PER_ELEMENT_OF_MEMORY = 16  # twice what it takes, since LLVM's time grows with the square of the addresses
_PER_REDUCTION = 50  # shuffles, and a round through shared memory
_PRODUCTS_PER_INSTRUCTION = 512  # a quarter of an mma.sync's, since its operands must be loaded too


def refuse_long_kernel(program: Program, settings: Settings) -> None:
    """Lowering unrolls each operation over the elements that a thread holds, so time goes by their product."""
    _refuse_many_arguments(program)
    ops = list(program.body.walk())
    largest = max(map(_elements, ops), default=1)
    likely_warps = 8 if program.ops("dot") else min(32, -(-largest // (16 * LANES)))
    by_line: Counter[Location | None] = Counter()
    for op in ops:
        by_line[op.location] += _instructions(op, settings.warps or likely_warps, settings)
    if by_line.total() > MAX_INSTRUCTIONS:
        ((line, count),) = by_line.most_common(1)
        raise EmmyError(
            f"the kernel passes the limit of {MAX_INSTRUCTIONS:,} instructions for each thread: it would need about "
            f"{by_line.total():,}, and this line {count:,} of them. Python's own loops unroll: write a long one with "
            "emmy.range or emmy.tiles, or use smaller tiles.",
            line,
        )


def _refuse_many_arguments(program: Program) -> None:
    """Lowering tests this exactly, but the CPU device does not lower."""
    users = program.users()
    needed = sum(_parameter_bytes(parameter.type) for parameter in program.parameters if parameter in users)
    if needed > MAX_PARAMETER_BYTES:
        raise EmmyError(
            f"the kernel's arguments pass the limit of {MAX_PARAMETER_BYTES:,} bytes: their addresses, lengths, "
            f"strides and values need {needed:,}. Stack arrays along a new axis, or put scalars in an array."
        )


def _parameter_bytes(type: ArrayType | TileType) -> int:
    if isinstance(type, TileType):
        return type.dtype.bytes
    lengths, strides = type.shape.count(None), len(type.shape) - (type.contiguous_axis is not None)
    unpadded = 8 + lengths * (8 if type.long_axes else 4) + strides * (8 if type.wide_offsets else 4)
    return -(-unpadded // 8) * 8  # the next address is aligned


def _elements(op: Op) -> int:
    types = [value.type for value in (*op.operands, *op.results)]
    return max((type.size for type in types if isinstance(type, TileType)), default=1)


def _instructions(op: Op, warps: int, settings: Settings) -> int:
    held = min(LARGEST_TILE, -(-_elements(op) // (LANES * warps)))  # choose_warps refuses more, and says why
    if op.kind in MEMORY:
        return held * _PER_ELEMENT_OF_MEMORY
    if op.kind in COMPOSED:
        return held * _recipe_length(op.kind, len(op.operands), settings)
    if op.kind == "reduce":
        return held + _PER_REDUCTION
    if op.kind == "dot":
        return held + op.result.type.size * op.operands[0].shape[1] // (_PRODUCTS_PER_INSTRUCTION * warps)
    return 0 if op.kind in ("const", "broadcast", "reshape") else held


@functools.lru_cache(maxsize=64)
def _recipe_length(kind: str, arity: int, settings: Settings) -> int:
    builder = Builder()
    builder.elementwise(kind, [Value(TileType(f32)) for _ in range(arity)], f32)
    expand_math(Program(kind, builder.region), Context(settings))
    return sum(op.kind != "const" for op in builder.region.ops)
