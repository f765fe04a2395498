"""Keeps hybrid accumulation from overflowing silently.

An f16 sum that overflows becomes Inf. Where that must show in a value that a loop carries to its end, and the loop
has no effects and is sure to end, one test after it is enough: if that fails, the whole block runs the loop again in
FP32. Any other hybrid product is marked `is_tested`, and `chunks.py` tests each of its pieces.
"""

from collections import defaultdict
from collections.abc import Iterator

from emmy.ir.builder import Builder
from emmy.ir.core import Op, Region, Value
from emmy.ir.dead_code import needed_by
from emmy.ir.ops import AllFinite, Dot, If, Load, Loop
from emmy.ir.program import Program
from emmy.ir.types import TileType, bool_
from emmy.passes.context import Context
from emmy.passes.numerics.products import set_accumulation

Path = list[tuple[Op, Region]]  # the loops and branches around an operation, innermost first


def rescue_overflow(program: Program, context: Context) -> None:
    witnesses: dict[Op, dict[Value, None]] = defaultdict(dict)
    for dot, path in _hybrid_products(program.body, []):
        found = _outermost_witness(dot, path)
        if found is None:
            dot.is_tested = True
            context.note(dot.location, "overflow: each chunk is tested, and redone in FP32 if it overflowed")
        else:
            witnesses[found[0]][found[1]] = None
            context.note(dot.location, "overflow: tested once after the loop, which is redone in FP32 if it overflowed")
    for region in list(program.body.regions()):
        for loop in [op for op in region.ops if op in witnesses]:
            _redo_unless_finite(region, loop, list(witnesses[loop]), context)


def _hybrid_products(region: Region, path: Path) -> Iterator[tuple[Dot, Path]]:
    for op in region.ops:
        if isinstance(op, Dot) and op.accumulate == "hybrid":
            yield op, path
        for inner in op.regions:
            yield from _hybrid_products(inner, [(op, inner), *path])


def _outermost_witness(dot: Op, path: Path) -> tuple[Op, Value] | None:
    """A loop, and a result of it that is not finite if the product ever overflowed."""
    found, spoiled = None, {dot.result}
    for owner, region in path:
        if owner.has_effects or _bounds_a_loop(dot, owner):
            break
        reached = _spread(region, spoiled)
        numbers = [number for number, value in enumerate(region.results) if value in reached]
        if isinstance(owner, Loop):
            numbers = [number for number in numbers if _stays_spoiled(owner, number)]
        if not numbers:
            break
        spoiled = {owner.results[number] for number in numbers}
        if isinstance(owner, Loop):
            found = owner, owner.results[numbers[0]]
    return found


def _bounds_a_loop(dot: Op, owner: Op) -> bool:
    """Whether an overflow might set the length of a loop in there, which could then never end and come to the test."""
    loops = [op for op in owner.walk() if isinstance(op, Loop)]
    return bool(loops) and dot in needed_by(Region(ops=[owner]), loops)[0]


def _stays_spoiled(loop: Loop, number: int) -> bool:
    carried = loop.carried[number]
    return carried.last in _spread(loop.body, {carried.argument})


def _spread(region: Region, spoiled: set[Value]) -> set[Value]:
    """The values that are sure to hold an Inf or a NaN if these do."""
    spoiled = set(spoiled)
    for op in region.ops:
        if isinstance(op, Loop):
            starts = enumerate(carried.initial for carried in op.carried)
            spoiled.update(op.results[n] for n, value in starts if value in spoiled and _stays_spoiled(op, n))
        elif isinstance(op, If):
            branches = [(inner, _spread(inner, spoiled)) for inner in op.regions]
            for number, result in enumerate(op.results):
                if all(inner.results[number] in reached for inner, reached in branches):
                    spoiled.add(result)
        elif not spoiled.isdisjoint(op.spreads_infinity) and op.result.dtype.is_float:
            spoiled.add(op.result)
    return spoiled


def _redo_unless_finite(region: Region, loop: Op, witnesses: list[Value], context: Context) -> None:
    redo = loop.clone({})
    for op in redo.walk():
        if isinstance(op, Load):
            op.demands_tma = False
        elif isinstance(op, Dot) and op.accumulate == "hybrid":
            set_accumulation(op, "fp32", op.instruction.format, context.target)
    build = Builder(location=loop.location)
    finite = build.const(True, bool_)
    for witness in witnesses:
        finite = build.apply("and", finite, build.value(AllFinite(), [witness], TileType(bool_)))
    branches = [Region(results=loop.results), Region(ops=[redo], results=redo.results)]
    choice = build.op(If(rare=1), [finite], [value.type for value in loop.results], branches)
    region.substitute(dict(zip(loop.results, choice.results, strict=True)))
    after = region.ops.index(loop) + 1
    region.ops[after:after] = build.region.ops
