"""Folds constants, merges equal operations and loads, hoists scalars out of loops and removes dead code."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from emmy.ir.access import Index
from emmy.ir.core import Effect, Op, Region, Value
from emmy.ir.dead_code import remove_dead_code
from emmy.ir.fold import FoldingBuilder, identity_of
from emmy.ir.ops import (
    ArrayOp,
    Broadcast,
    Concat,
    Dot,
    Elementwise,
    If,
    Load,
    Loop,
    Move,
    Permute,
    Reshape,
    Slice,
    Transpose,
)
from emmy.ir.program import Program
from emmy.ir.types import TileType, Type
from emmy.passes.context import Context

_LOADS_REMEMBERED = 8  # merging from further back would hold a whole unrolled loop's tiles in registers


def simplify(program: Program, context: Context) -> None:
    remove_dead_code(program.body)
    Simplifier(program).run()
    remove_dead_code(program.body)


class Simplifier(FoldingBuilder):
    """Builds the program again, operation by operation. A subclass adds rules by overriding `rewrite`."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self.open_regions = [program.body]
        self.depth: dict[Value, int] = {}  # of the region that defines a value
        self.replaced: dict[Value, Value] = {}
        self.uses = Counter({value: len(users) for value, users in program.users().items()})
        factors = (value.made_by(Reshape) for dot in program.ops(Dot) for value in dot.factors)
        self.to_products = {reshape.source.op for reshape in factors if reshape}
        self.written = program.written_groups()
        self.loaded: dict[Hashable, Value] = {}  # since the last loop, across which a tile would hold registers

    def run(self) -> None:
        ops, self.region.ops = self.region.ops, []
        self.visit(ops)

    def place(self, key: Hashable, op: Op, operands: tuple[Value, ...], type: Type) -> Value:
        # A scalar rises to the outermost region that has its operands. A tile stays, as it would hold registers.
        depth = len(self.open_regions) - 1
        if not type.shape:
            depth = max((self.depth.get(operand, 0) for operand in operands), default=0)
        self.open_regions[depth].ops.append(op.bind(operands, [type], (), self.location))
        self.scopes[depth].append(key)
        self.depth[op.result] = depth
        return op.result

    def visit(self, ops: list[Op]) -> None:
        for op in ops:
            self.location = op.location
            op.operands = self.current(op.operands)
            for old, new in zip(op.results, self.rewrite(op), strict=True):
                if new is not old:
                    self.replaced[old] = new
                    self.uses[new] += self.uses[old]
                    new.name = new.name or (old.name if new.constant is None else None)

    def current(self, values: list[Value]) -> list[Value]:
        return [self.replaced.get(value, value) for value in values]

    def rewrite(self, op: Op) -> list[Value]:
        """Emits what stands for `op`, and returns its results."""
        if isinstance(op, Elementwise):
            value = self.elementwise(op.kind, [_unsplat(operand) for operand in op.operands], op.result.dtype)
            return [self.spread(value, op.result.type)]
        if isinstance(op, Move) and isinstance(op.result.type, TileType) and (moved := self.movement(op)):
            return [moved]
        if op.effect is Effect.PURE:
            return [self.value(op.unbound(), op.operands, op.result.type)]
        if isinstance(op, If) and op.condition.constant is not None:
            taken = op.regions[0 if op.condition.constant else 1]
            self.visit(taken.ops)
            return self.current(taken.results)
        if isinstance(op, ArrayOp):
            op.value, op.mask = _unsplat(op.value), _unsplat(op.mask)
        if isinstance(op, Load) and op.alias_group not in self.written:
            key = self.region, *op.operands, identity_of(op)
            if self.loaded.setdefault(key, op.result) is not op.result:
                return [self.loaded[key]]
            if len(self.loaded) > _LOADS_REMEMBERED:
                del self.loaded[next(iter(self.loaded))]
        if isinstance(op, Loop):
            unchanged = {argument: initial for initial, argument, last, _ in op.carried if last is argument}
            self.replaced.update(unchanged)
            self.keep(op)
            self.loaded.clear()
            return [unchanged.get(argument, result) for _, argument, _, result in op.carried]
        self.keep(op)
        return op.results

    def keep(self, op: Op) -> None:
        for region in op.regions:
            ops, region.ops = region.ops, []
            self.depth.update(dict.fromkeys(region.arguments, len(self.open_regions)))
            self.open_regions.append(region)
            with self.inside(region):
                self.enter(op, region)
                self.visit(ops)
            self.open_regions.pop()
            region.results = self.current(region.results)
        self.region.ops.append(op)
        self.depth.update(dict.fromkeys(op.results, len(self.open_regions) - 1))

    def enter(self, op: Op, region: Region) -> None:
        """Called at the start of each region."""

    def spread(self, value: Value, type: TileType) -> Value:
        return value if value.shape == type.shape else self.value(Broadcast(), [value], type)

    def movement(self, op: Move) -> Value | None:
        source, type = op.source, op.result.type
        if isinstance(op, Concat):
            return source if len(op.operands) == 1 else None
        if not _unsplat(source).shape:
            return self.spread(_unsplat(source), type)
        if isinstance(op, Transpose):
            return self.transpose(source, op.axes, type)
        if isinstance(op, Permute):
            return None
        if isinstance(op, Slice) and (part := self.part_of_load(op)):
            return part
        if source.type == type and (not isinstance(op, Slice) or set(op.steps) == {1}):
            return source
        if not isinstance(op, Slice) and (inner := source.made_by(op.kind)):
            origin = inner.operands[0]
            return origin if origin.type == type else self.value(op.unbound(), [origin], type)
        return None

    def part_of_load(self, op: Slice) -> Value | None:
        """One matrix of a batch of operands is loaded by itself, so that it can stream."""
        load, shape = op.source.made_by(Load), op.result.shape
        if load is None or len(shape) != 3 or shape[0] > 1 or shape[1:] != load.shape[1:] or set(op.steps) != {1}:
            return None
        if (
            any(value.shape for value in load.operands[1:])
            or load.alias_group in self.written
            or op not in self.to_products
        ):
            return None
        indices = tuple(
            replace(it, start=self.apply("add", self.apply("min", it.start, 1 << 62), op.starts[0]))
            if it.tile_axis == 0
            else it
            for it in load.access.indices
        )
        part = self.op(load.unbound(), replace(load.access, indices=indices).operands(), [op.result.type])
        part.shape, self.depth[part.result] = shape, len(self.open_regions) - 1
        return part.result

    def transpose(self, source: Value, axes: tuple[int, ...], type: TileType) -> Value:
        if inner := source.made_by(Transpose):
            source, axes = inner.source, tuple(inner.axes[axis] for axis in axes)
        if axes == tuple(range(len(axes))):
            return source
        load = source.made_by(Load)
        if load and self.uses[source] == 1 and not inner and not any(value.shape for value in load.operands[1:]):
            # Nothing else reads the load, so its spans can lie along the new axes from the start.
            access = load.access
            indices = [
                index if index.tile_axis is None else Index(index.start, index.limit, axes.index(index.tile_axis))
                for index in access.indices
            ]
            turned, depth = load.unbound().bind(load.operands, [type], (), load.location), self.depth[source]
            turned.spans, turned.shape = replace(access, indices=tuple(indices)).spans, type.shape
            ops = self.open_regions[depth].ops
            ops.insert(ops.index(load), turned)
            self.depth[turned.result] = depth
            return turned.result
        return self.value(Transpose(axes=axes), [source], type)


def _unsplat(value: Value) -> Value:
    op = value.made_by(Broadcast)
    return op.source if op is not None and not op.source.shape else value
