"""Writes the chosen layouts into the program, with the conversions and the staging that they call for."""

import math
from dataclasses import replace

from emmy.ir.access import Access
from emmy.ir.builder import Builder
from emmy.ir.core import Op, Region, Value
from emmy.ir.dead_code import remove_dead_code
from emmy.ir.exchange import Exchange
from emmy.ir.layout import Layout, WarpTiling
from emmy.ir.machine import ProductInstruction
from emmy.ir.ops import (
    Atomic,
    Bincount,
    CombineParts,
    Concat,
    Convert,
    Dot,
    Elementwise,
    For,
    FromShared,
    Load,
    Move,
    Permute,
    Print,
    Reduce,
    Store,
    Take,
    ThreadAccess,
    ToShared,
    While,
    is_rare,
    shared_source,
)
from emmy.ir.program import Program
from emmy.ir.shared import Buffer, shared_type
from emmy.ir.types import SharedType, TileType
from emmy.passes.context import Context
from emmy.passes.layout.instructions import choose_instruction
from emmy.passes.layout.layouts import Layouts, layout_for_access, plain_layout
from emmy.passes.select.tma_rules import inner_span

_SECTOR_BYTES = 32
_WORTH_SHARING = 8
_SMALLEST_RECOALESCED = 512  # elements; a smaller tile is not worth two barriers


def assign_layouts(program: Program, context: Context) -> None:
    _Placer(program, context).visit(program.body, None)
    remove_dead_code(program.body)
    for op in program.ops(Move):
        if isinstance(op.result.type, TileType) and (isinstance(op, Convert) or op.source.shape):
            may_rename = not (isinstance(op, Convert) and op.from_first_copy)
            exchange = Exchange.of(op, program.schedule.warps)
            op.renaming = exchange.renaming() if may_rename else None
            op.shuffles = may_rename and op.renaming is None and exchange.routes() is not None
            op.exchanges = op.renaming is None and not op.shuffles
            if op.exchanges:
                context.note(op.location, f"a {list(op.result.shape)} tile changes threads through shared memory")
    for combine in program.ops(CombineParts):
        combine.is_scattered = _is_only_stored(combine.results, program.users())


def _is_only_stored(values: list[Value], users: dict[Value, list[Op]]) -> bool:
    """Whether each warp needs only its own share of these."""
    seen, pending = set(values), list(values)
    while pending:
        if not (value := pending.pop()).shape:
            return False
        for op in users[value]:
            is_within_warps = isinstance(op, Elementwise) or (isinstance(op, Move) and not op.exchanges)
            if not (is_within_warps or (isinstance(op, Store) and op.by_owner)):
                return False
            pending += set(op.results) - seen
            seen.update(op.results)
    return True


class _Placer(Builder):
    def __init__(self, program: Program, context: Context) -> None:
        super().__init__(program.body)
        self.program, self.context, self.warps = program, context, program.schedule.warps
        self.layouts = Layouts(program)
        self.homes: dict[Value, Region] = {}
        self.staged: dict[tuple[Value, int], Value] = {}
        self.views = [value for op in program.body.walk() for value in op.results if isinstance(value.type, SharedType)]
        self.in_rare_path = False
        self.read_as_is = {shared_source(op.source) for op in program.ops(FromShared)}

    def visit(self, region: Region, owner: Op | None) -> None:
        ops, region.ops = region.ops, []
        self.define(region.arguments, region)
        with self.inside(region):
            for op in ops:
                self.location = op.location
                self.define(op.results, region)
                if not (op.results and op.results[0] in self.layouts.recomputed):
                    self.place(op)
            if owner is not None:
                region.results = self.like(region.results, owner.results)

    def define(self, values: list[Value], region: Region) -> None:
        for value in values:
            self.homes[value] = region
            if value.is_register_tile and value not in self.layouts.recomputed:
                value.type = replace(value.type, layout=self.layouts[value])

    def place(self, op: Op) -> None:
        outer = self.in_rare_path
        for region in op.regions:
            self.in_rare_path = outer or is_rare(op, region)
            self.visit(region, op)
        self.in_rare_path, self.location = outer, op.location
        if isinstance(op, ThreadAccess):
            self.access(op)
            return
        if isinstance(op, For | While):
            op.initial = self.like(op.initial, op.results)
        elif isinstance(op, CombineParts):
            op.values = self.like(op.values, op.results)
        elif isinstance(op, Dot):
            self.product(op)
        elif isinstance(op, Elementwise):
            op.operands = [self.laid_out(value, op.result.type.layout) for value in op.operands]
        elif isinstance(op, Take):
            op.source, op.indices = self.as_is(op.source), self.laid_out(op.indices, op.result.type.layout)
        elif isinstance(op, Bincount):
            op.ids = self.as_is(op.ids, op.weights.type.layout)
            op.weights = self.laid_out(op.weights, op.ids.type.layout)
        elif isinstance(op, Permute):
            op.source = self.as_is(op.source, op.source_layout(op.result.type.layout))
        elif isinstance(op, Print):
            op.operands = self.side_by_side(op.operands)
        elif isinstance(op, Concat):
            op.operands = [self.as_is(value, op.result.type.layout.resized(value.shape)) for value in op.operands]
        else:
            op.operands = [self.as_is(value) for value in op.operands]
        self.region.ops.append(op)
        if isinstance(op, Reduce) and op.result.shape:
            self.produce_in(op, op.result_layout(op.source.type.layout))

    def like(self, values: list[Value], models: list[Value]) -> list[Value]:
        return [self.laid_out(value, model.type.layout) for value, model in zip(values, models, strict=True)]

    def side_by_side(self, values: list[Value]) -> list[Value]:
        shape = max((value.shape for value in values), key=len, default=())
        return [self.laid_out(value, plain_layout(shape, self.warps)) for value in values] if shape else values

    def as_is(self, value: Value, preferred: Layout | None = None) -> Value:
        if value not in self.layouts.recomputed:
            return value
        return self.laid_out(value, preferred or plain_layout(value.shape, self.warps))

    def laid_out(self, value: Value, layout: Layout | None) -> Value:
        if not value.shape or layout is None or value.type.layout == layout:
            return value
        if value not in self.layouts.recomputed:
            return self.value(Convert(), [value], replace(value.type, layout=layout))
        return self.recompute(value, layout)

    def recompute(self, root: Value, root_layout: Layout) -> Value:
        """Builds a tile of indices again, here, so that it holds no registers before it is needed."""
        built: dict[tuple[Value, Layout | None], Value] = {}
        pending: list[tuple[Value, Layout | None]] = [(root, root_layout)]
        while pending:
            value, layout = pending[-1]
            op = value.op
            assert op is not None and layout is not None
            inner = op.source_layout(layout) if isinstance(op, Move) and op.source.shape else layout
            if missing := [(x, inner) for x in op.operands if x.shape and (x, inner) not in built]:
                pending += missing
            elif pending.pop() not in built:
                operands = [built[x, inner] if x.shape else x for x in op.operands]
                built[value, layout] = self.value(op.unbound(), operands, replace(value.type, layout=layout))
        return built[root, root_layout]

    def produce_in(self, op: Op, layout: Layout | None, from_first_copy: bool = False) -> None:
        """Has the last operation make its result in `layout`, and converts that to the one its users expect."""
        wanted = op.result
        if wanted.type.layout != layout or from_first_copy:
            op.results = []
            made = op.add_result(replace(wanted.type, layout=layout))
            wanted.op = self.op(Convert(from_first_copy=from_first_copy), [made])
            wanted.op.results = [wanted]

    def access(self, op: ThreadAccess) -> None:
        access = op.access
        layout = self.layouts[op] if access.shape else None
        if layout is not None and (
            _is_scattered(access, layout) or (isinstance(op, Load) and _is_repeated(op, layout))
        ):
            layout = layout_for_access(access, self.warps)
        op.operands[1:] = [self.laid_out(value, layout) for value in op.operands[1:]]
        op.layout = layout
        self.region.ops.append(op)
        if op.results:
            # Of the threads that hold copies of an element, one takes part. The others need what it saw.
            copies = layout is None or layout.is_replicated
            self.produce_in(op, layout, from_first_copy=isinstance(op, Atomic) and copies)

    def product(self, dot: Dot) -> None:
        x, y, layout, row = dot.x, dot.y, dot.result.type.layout, dot.instruction
        dot.acc = self.laid_out(dot.acc, layout)
        in_registers = x.is_register_tile and row.chains and _same_rows(x.type.layout, layout)
        dot.x, dot.y = x if in_registers else self.stage(x, 1, row), self.stage(y, 0, row)
        reason = choose_instruction(self.views, self.program.schedule, dot, self.context.target, self.read_as_is)
        tiling = WarpTiling.of(layout)
        if tiling is not None:
            dot.scales = list(map(self.laid_out, dot.scales, tiling.scale_layouts([it.shape for it in dot.scales])))
        if tiling is not None and not self.in_rare_path:
            where = "registers" if in_registers else "shared memory"
            self.context.note(
                dot.location,
                f"product {list(dot.result.shape)}: {tiling.warps_m} × {tiling.warps_n} warps, "
                f"the left operand from {where}, by {reason}",
            )

    def stage(self, tile: Value, k_axis: int, row: ProductInstruction) -> Value:
        """Puts a tile into shared memory in the region that made it, so a loop does not do that in every step."""
        if not tile.is_register_tile:
            return tile
        if (tile, k_axis) not in self.staged:
            with self.inside(self.homes[tile]):
                source = self.as_is(tile)
                # ldmatrix reads 8 neighbours at a time, and only K is sure to be a multiple of that.
                across_k = (
                    row.transposes
                    and source.type.layout.digits[0].axis == 1 - k_axis
                    and tile.shape[1 - k_axis] % 8 == 0
                )
                type = shared_type(source, 1 - k_axis if across_k else k_axis)
                shared = self.value(ToShared(buffer=Buffer(type.bytes)), [source], type)
            self.staged[tile, k_axis] = shared
        return self.staged[tile, k_axis]


def _same_rows(operand: Layout | None, accumulator: Layout) -> bool:
    """An accumulator's fragments are the left operand's too, if each warp has whole rows of both."""
    left, result = WarpTiling.of(operand) if operand else None, WarpTiling.of(accumulator)
    if left is None or result is None:
        return False
    return left.warps_n == result.warps_n == 1 and left.fragments_m == result.fragments_m


def _is_repeated(load: Load, layout: Layout) -> bool:
    """Whether many threads would each fetch the same run of strided elements, one at a time."""
    copies = math.prod(digit.size for digit in layout.digits if digit.axis is None)
    is_plain = not any(value.shape for value in load.operands[1:])
    return is_plain and inner_span(load.access) is None and min(copies, layout.registers) >= _WORTH_SHARING


def _is_scattered(access: Access, layout: Layout) -> bool:
    """Whether a warp would use only part of each sector that it touches."""
    index = inner_span(access)
    if index is None or index.tile_axis is None or layout.is_replicated:
        return False
    if layout.registers * len(layout.thread_positions) < _SMALLEST_RECOALESCED:
        return False
    wanted = min(access.array.dtype.count_in(_SECTOR_BYTES), access.shape[index.tile_axis])
    return layout.run(index.tile_axis, "register", "lane") < wanted
