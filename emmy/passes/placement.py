"""Writes the chosen layouts into the program, with the conversions and the staging that they call for."""

from dataclasses import replace

from emmy.ir.access import Access
from emmy.ir.builder import Builder
from emmy.ir.core import Op, Program, Region, Value
from emmy.ir.dead_code import remove_dead_code
from emmy.ir.kinds import MOVEMENT
from emmy.ir.layout import Layout, WarpTiling
from emmy.ir.movement import Movement
from emmy.ir.scalar import ELEMENTWISE
from emmy.ir.scheduled import Buffer, shared_source, shared_type
from emmy.ir.types import TileType, f32
from emmy.passes.context import Context
from emmy.passes.layouts import ACCESSES, Layouts, is_tile, layout_for_access, plain_layout, source_layout
from emmy.passes.tma_rules import inner_span
from emmy.passes.warps import engine_for

_SECTOR_BYTES = 32
_SMALLEST_RECOALESCED = 512  # elements; a smaller tile is not worth two barriers


def assign_layouts(program: Program, context: Context) -> None:
    _Placer(program, context).visit(program.body, None)
    remove_dead_code(program.body)
    for op in program.ops("convert", *MOVEMENT):
        if isinstance(op.result.type, TileType) and (op.kind == "convert" or op.operands[0].shape):
            free = not op.attrs.get("scratch_only")
            op.attrs["renaming"] = Movement.of(op, program.attrs["warps"]).renaming() if free else None
            if op.attrs["renaming"] is None:
                context.note(op.location, f"a {list(op.result.shape)} tile changes threads through shared memory")


class _Placer(Builder):
    def __init__(self, program: Program, context: Context) -> None:
        super().__init__(program.body)
        self.program, self.context, self.warps = program, context, program.attrs["warps"]
        self.layouts = Layouts(program)
        self.homes: dict[Value, Region] = {}
        self.staged: dict[tuple[Value, int], Value] = {}
        self.in_rare_path = False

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
            if is_tile(value) and value not in self.layouts.recomputed:
                value.type = replace(value.type, layout=self.layouts[value])

    def place(self, op: Op) -> None:
        outer = self.in_rare_path
        for number, region in enumerate(op.regions):
            self.in_rare_path = outer or op.attrs.get("rare") == number
            self.visit(region, op)
        self.in_rare_path, self.location = outer, op.location
        if op.kind in ACCESSES:
            self.access(op)
            return
        if op.kind == "for":
            op.operands[3:] = self.like(op.operands[3:], op.results)
        elif op.kind == "dot":
            self.product(op)
        elif op.kind in ELEMENTWISE:
            op.operands = [self.laid_out(value, op.result.type.layout) for value in op.operands]
        elif op.kind == "print":
            op.operands = self.side_by_side(op.operands)
        elif op.kind == "concat":
            op.operands = [self.as_is(value, op.result.type.layout.resized(value.shape)) for value in op.operands]
        else:
            op.operands = [self.as_is(value) for value in op.operands]
        self.region.ops.append(op)
        if op.kind == "reduce" and op.result.shape:
            self.produce_in(op, op.operands[0].type.layout.without_axis(op.attrs["axis"]))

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
            return self.value("convert", [value], replace(value.type, layout=layout))
        return self.recompute(value, layout)

    def recompute(self, root: Value, root_layout: Layout) -> Value:
        """Builds a tile of indices again, here, so that it holds no registers before it is needed."""
        built: dict[tuple[Value, Layout | None], Value] = {}
        pending: list[tuple[Value, Layout | None]] = [(root, root_layout)]
        while pending:
            value, layout = pending[-1]
            op = value.op
            assert op is not None and layout is not None
            inner = source_layout(op, layout) if op.kind in MOVEMENT and op.operands[0].shape else layout
            if missing := [(x, inner) for x in op.operands if x.shape and (x, inner) not in built]:
                pending += missing
            elif pending.pop() not in built:
                operands = [built[x, inner] if x.shape else x for x in op.operands]
                built[value, layout] = self.value(op.kind, operands, replace(value.type, layout=layout), **op.attrs)
        return built[root, root_layout]

    def produce_in(self, op: Op, layout: Layout | None, scratch_only: bool = False) -> None:
        """Has the last operation make its result in `layout`, and converts that to the one its users expect."""
        wanted = op.result
        if wanted.type.layout != layout or scratch_only:
            op.results = []
            made = op.add_result(replace(wanted.type, layout=layout))
            wanted.op = self.op("convert", [made], scratch_only=scratch_only)
            wanted.op.results = [wanted]

    def access(self, op: Op) -> None:
        access = Access.of(op)
        layout = self.layouts[op] if access.shape else None
        if layout is not None and _is_scattered(access, layout):
            layout = layout_for_access(access, self.warps)
        op.operands[1:] = [self.laid_out(value, layout) for value in op.operands[1:]]
        if layout is not None:
            op.attrs["layout"] = layout
        self.region.ops.append(op)
        if op.results:
            # Of the threads that hold copies of an element, one adds. The others need what it saw.
            copies = layout is None or layout.is_replicated
            self.produce_in(op, layout, scratch_only=op.kind == "atomic_add" and copies)

    def product(self, dot: Op) -> None:
        x, y, _ = dot.operands
        layout = dot.result.type.layout
        dot.operands[2] = self.laid_out(dot.operands[2], layout)
        in_registers = is_tile(x) and x.dtype is not f32 and _same_rows(x.type.layout, layout)
        dot.operands[:2] = x if in_registers else self.stage(x, k_axis=1), self.stage(y, k_axis=0)
        dot.attrs["engine"], reason = engine_for(self.program, dot, self.context)
        for operand in dot.operands[:2]:
            source = shared_source(operand)
            if source is not None and source.kind == "to_shared" and dot.attrs["engine"] == "wgmma":
                source.attrs["for_wgmma"] = True
        tiling = WarpTiling.of(layout)
        if tiling is not None and not self.in_rare_path:
            where = "registers" if in_registers else "shared memory"
            self.context.note(
                dot.location,
                f"product {list(dot.result.shape)}: {tiling.warps_m} × {tiling.warps_n} warps, "
                f"the left operand from {where}, by {reason}",
            )

    def stage(self, tile: Value, k_axis: int) -> Value:
        """Puts a tile into shared memory in the region that made it, so a loop does not do that in every step."""
        if not is_tile(tile):
            return tile
        if (tile, k_axis) not in self.staged:
            with self.inside(self.homes[tile]):
                source = self.as_is(tile)
                # ldmatrix reads 8 neighbours at a time, and only K is sure to be a multiple of that.
                across_k = source.type.layout.digits[0].axis == 1 - k_axis and tile.shape[1 - k_axis] % 8 == 0
                type = shared_type(source, 1 - k_axis if across_k else k_axis)
                shared = self.value("to_shared", [source], type, buffer=Buffer(type.bytes), for_wgmma=False)
            self.staged[tile, k_axis] = shared
        return self.staged[tile, k_axis]


def _same_rows(operand: Layout | None, accumulator: Layout) -> bool:
    """An accumulator's fragments are the left operand's too, if each warp has whole rows of both."""
    left, result = WarpTiling.of(operand) if operand else None, WarpTiling.of(accumulator)
    if left is None or result is None:
        return False
    return left.warps_n == result.warps_n == 1 and left.fragments_m == result.fragments_m


def _is_scattered(access: Access, layout: Layout) -> bool:
    """Whether a warp would use only part of each sector that it touches."""
    index = inner_span(access)
    if index is None or index.tile_axis is None or layout.is_replicated:
        return False
    if layout.registers * len(layout.thread_positions) < _SMALLEST_RECOALESCED:
        return False
    wanted = min(_SECTOR_BYTES // access.array.dtype.bytes, access.shape[index.tile_axis])
    return layout.run(index.tile_axis, "register", "lane") < wanted
