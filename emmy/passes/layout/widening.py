"""Keeps a load wide where its span starts between two vectors: each thread loads both, and takes its part of them."""

from collections.abc import Hashable
from dataclasses import replace

from emmy.ir.core import Region, Value
from emmy.ir.facts import Facts
from emmy.ir.fold import FoldingBuilder, identity_of
from emmy.ir.ops import Funnel, Load
from emmy.ir.program import Program
from emmy.ir.types import i32
from emmy.passes.context import Context
from emmy.passes.select.tma_rules import inner_span

_MOST_REGISTERS = 32  # of a tile that is loaded twice


def widen_loads(program: Program, context: Context) -> None:
    written = program.written_groups()
    loads = [op for op in program.ops(Load) if op.alias_group not in written and op.vector_width > 1]
    if not loads:
        return
    facts = Facts(program)
    shifted = {op for op in loads if _is_shifted(op, facts)}
    for region in list(program.body.regions()):
        if shifted.intersection(region.ops):
            _Widener(region, facts, context).run(shifted, set(loads))


def _is_shifted(load: Load, facts: Facts) -> bool:
    index = inner_span(load.access)
    assert index is not None and load.layout is not None
    is_plain = not (load.value.shape or load.mask.shape or load.array.type.long_axes)
    is_small = load.result.dtype.bytes_for(load.layout.registers) <= 4 * _MOST_REGISTERS
    return is_plain and is_small and not facts.divides(load.vector_width, index.start)


class _Widener(FoldingBuilder):
    def __init__(self, region: Region, facts: Facts, context: Context) -> None:
        super().__init__(region)
        self.facts, self.context = facts, context
        self.loaded: dict[Hashable, Value] = {}

    def run(self, shifted: set[Load], wide: set[Load]) -> None:
        ops, self.region.ops = self.region.ops, []
        same: dict[Value, Value] = {}
        for op in ops:
            self.location = op.location
            if op.regions:  # across which a tile would hold registers
                self.loaded.clear()
            if isinstance(op, Load) and op in shifted:
                same[op.result] = self.widen(op)
            elif isinstance(op, Load) and op in wide:
                same[op.result] = self.load(op)
            else:
                self.region.ops.append(op)
        self.region.substitute(same)

    def load(self, load: Load) -> Value:
        key = identity_of(load), *[value if value.constant is None else repr(value.constant) for value in load.operands]
        if key not in self.loaded:
            self.region.ops.append(load)
        return self.loaded.setdefault(key, load.result)

    def widen(self, load: Load) -> Value:
        access, width = load.access, load.vector_width
        index = inner_span(access)
        assert index is not None and index.tile_axis is not None
        base, offset = op.operands if (op := index.start.made_by("add", "sub")) else (index.start, index.start)
        if op and offset.constant is not None and self.facts.divides(width, base):
            vectors, rest = divmod(offset.constant if op.kind == "add" else -offset.constant, width)
            starts, shift = [self.apply("add", base, (vectors + n) * width) for n in range(2)], self.const(rest, i32)
        else:
            below = self.apply("mul", self.apply("shr", index.start, width.bit_length() - 1), width)
            starts, shift = (
                [below, self.apply("add", below, width)],
                self.cast(self.apply("sub", index.start, below), i32),
            )
        tiles = []
        for start, mask in zip(
            starts, (access.mask, self.apply("and", access.mask, self.apply("ne", shift, 0))), strict=True
        ):
            indices = tuple(
                replace(it, start=start) if it.tile_axis == index.tile_axis else it for it in access.indices
            )
            operands = replace(access, mask=mask, indices=indices).operands()
            tiles.append(self.load(load.unbound().bind(operands, [load.result.type], (), load.location)))
        self.context.note(load.location, f"load of `{load.array.name}`: a shifted span, from aligned vectors")
        return self.op(Funnel(width=width), [*tiles, shift], [load.result.type]).result
