"""Chooses how each product's operands travel: by TMA, by `cp.async`, or through registers."""

from collections import defaultdict
from dataclasses import replace
from functools import reduce

from emmy.errors import EmmyError
from emmy.hardware.copies import CP_ASYNC, TMA_LOAD, TMA_STORE
from emmy.ir.access import Access, Index
from emmy.ir.builder import Builder
from emmy.ir.core import Level, Op, Region, Value
from emmy.ir.facts import Facts, minimum_terms
from emmy.ir.formula import Formula, formula_of
from emmy.ir.machine import CopyInstruction
from emmy.ir.ops import (
    ArrayOp,
    Block,
    Concat,
    Dim,
    Dot,
    Elementwise,
    FromShared,
    If,
    Load,
    Loop,
    Move,
    Patch,
    Reshape,
    Store,
    Stream,
    Transpose,
    is_rare,
)
from emmy.ir.program import Program
from emmy.ir.shared import SLAB_ROWS, shared_type
from emmy.ir.types import SHORT_AXIS, GlobalTileType, SharedType, TileType, i64
from emmy.passes.context import Context
from emmy.passes.select import tma_rules
from emmy.passes.select.gathers import NoRows, by_rows, hoist
from emmy.passes.simplify import simplify

_SMALLEST_INDIRECT_STREAM = 1024  # elements; below this a slot's barriers cost more than they hide
_RESERVED_BYTES = 4096  # for barriers, alignment and the least scratch


def select_transport(program: Program, context: Context) -> None:
    program.level = Level.SCHEDULED
    _Selector(program, context).visit(program.body, in_loop=False, rare=False)
    simplify(program, context)


class _Selector(Builder):
    def __init__(self, program: Program, context: Context) -> None:
        super().__init__(program.body)
        self.program, self.context = program, context
        self.facts, self.users, self.written = Facts(program), program.users(), program.written_groups()
        self.accesses: dict[int, list[Op]] = defaultdict(list)  # by alias group
        for op in program.ops(ArrayOp):
            self.accesses[op.alias_group].append(op)
        self.excluded: dict[Op, set[Op]] = defaultdict(set)  # what never runs in a store's own step
        for branch in program.ops(If):
            for own, other in (branch.regions, branch.regions[::-1]):
                for store in own.find(Store):
                    self.excluded[store].update(other.find(ArrayOp))
        self.operand: dict[Value, Value] = {}  # a tile's stand-in for products: shared, or a block
        self.merged: dict[Value, Value] = {}  # a box of other than two spans, as a matrix in shared memory
        self.indirect: set[Load] = set()  # those that are worth a place in a ring
        self.open_regions: list[Region] = []
        self.room = _room_for_other_streams(program, context)

    def visit(self, region: Region, in_loop: bool, rare: bool) -> None:
        ops, region.ops = region.ops, []
        indirect = [op for op in ops if in_loop and isinstance(op, Load) and self.is_indirect(op)]
        large = [op for op in indirect if op.result.type.size >= _SMALLEST_INDIRECT_STREAM]
        self.indirect.update(large)
        if any(map(self.takes_tma, large)):  # small ones then share its slot
            self.indirect.update(filter(self.takes_tma, indirect))
        self.open_regions.append(region)
        with self.inside(region):
            for op in ops:
                self.location = op.location
                for inner in op.regions:
                    self.visit(inner, in_loop or isinstance(op, Loop), rare or is_rare(op, inner))
                if isinstance(op, Load) and rare:
                    self.leave_in_place(op)
                elif isinstance(op, Load):
                    op = self.load(op)
                elif isinstance(op, Store) and not in_loop:
                    self.store(op)
                elif isinstance(op, Transpose) and op.source in self.operand:
                    self.operand[op.result] = self.transposed(self.operand[op.source])
                elif isinstance(op, Dot):
                    self.product(op)
                elif isinstance(op, Reshape) and (box := self.merged.get(op.source)) and box.shape == op.result.shape:
                    self.operand[op.result] = box
                region.ops.append(op)
        self.open_regions.pop()

    def leave_in_place(self, load: Load) -> None:
        """The rings have moved on when work is redone, and shared memory has no room for a second set of tiles."""
        if tma_rules.block_refusal(load.access) is None and not load.value.shape:
            block, type = Block(spans=load.spans, shape=load.shape), GlobalTileType(load.result.dtype, load.shape)
            self.operand[load.result] = self.value(block, load.operands, type)

    def is_indirect(self, load: Load) -> bool:
        """Whether threads work on it, and then hand it to a product."""
        if len(load.shape) != 2 or self.products_fed(load.result, (Transpose,)):
            return False
        return bool(self.products_fed(load.result, (Elementwise, Move)))

    def takes_tma(self, load: Load) -> bool:
        return self.context.settings.transport != "cp_async" and not self.tma_refusal(load.access)

    def tma_refusal(self, access: Access) -> str | None:
        return (
            tma_rules.load_refusal(access, self.written)
            or tma_rules.box_refusal(access)
            or tma_rules.copy_refusal(access, self.facts, TMA_LOAD, self.context.target)
        )

    def load(self, load: Load) -> Op:
        """Returns what gives its tile from now on."""
        demanded, size, rank = load.demands_tma, load.result.type.bytes, len(load.shape)
        products = self.products_fed(load.result, (Transpose, Reshape) if rank > 2 else (Transpose,))
        if not (demanded or products or load in self.indirect):
            self.note(load, "into registers, as it feeds no product directly")
            return load
        if not (demanded or products) and size > self.room:
            self.note(load, "into registers, as shared memory has no room for it")
            return load
        row, why = self.choose(load, products)
        try:
            shared = self.stream(load, row) if row else None
        except NoRows as reason:
            shared, why = None, f"through registers; no TMA or cp.async, as {reason}"
        self.note(load, why)
        if shared is None:
            return load
        self.room -= 0 if products else size
        if rank == 2:
            self.operand[load.result] = shared
            return FromShared().bind([shared], location=load.location).take_results(load)
        self.merged[load.result] = shared
        matrix = self.value(FromShared(), [shared], TileType(shared.dtype, shared.shape))
        return Reshape().bind([matrix], location=load.location).take_results(load)

    def stream(self, load: Load, row: CopyInstruction) -> Value:
        access, stream = load.access, Stream(spans=load.spans, shape=load.shape, instruction=row)
        matrix = tma_rules.as_matrix(access)
        assert matrix is not None
        patches: list[tuple[int, Value]] = []
        if row.has_tensor_map:
            access, stream.extents, patches = self.fold_limits(access)
        else:
            stream.piece_bytes = tma_rules.vector_bytes(access, self.facts)
            stream.gathers = tma_rules.block_refusal(access) is not None
        if stream.gathers:
            if access.array.dtype.bytes_for(matrix[0][matrix[1]]).bit_count() > 1:
                raise NoRows("it gathers rows whose length is no power of two")
            access, places = by_rows(access, matrix[0], self.written, self)
            hoist(places, self.open_regions)  # which end where their inner ones will stand
        stream.spans, stream.shape = access.spans, access.shape
        like = Value(TileType(access.array.dtype, matrix[0]))
        shared = self.value(stream, access.operands(), shared_type(like, matrix[1]))
        for axis, count in patches:
            self.op(Patch(axis=axis), [shared, count])
            self.note(load, "a span can end inside the array, so its last step is zeroed in shared memory")
        return shared

    def choose(self, load: Load, products: list[Dot]) -> tuple[CopyInstruction | None, str]:
        access, target, wanted = load.access, self.context.target, self.context.settings.transport
        never, no_tma = tma_rules.load_refusal(access, self.written), self.tma_refusal(access)
        if not no_tma and len(access.shape) != 2 and self.fold_limits(access)[2]:
            no_tma = "a span can end inside the array, at a place that the host does not know"
        if load.demands_tma and no_tma:
            raise EmmyError(
                f"emmy.tma_load cannot load `{access.array.name}`: {no_tma}. "
                f"Write {access.array.name}[...] instead, which uses TMA wherever it can.",
                load.location,
                array=access.array.name,
            )
        if wanted == "tma" and not target.has("tma"):
            raise EmmyError(f"transport='tma' is not possible: {target.name} has no TMA. Use 'auto'.", load.location)
        if load.demands_tma:
            return TMA_LOAD, "by TMA, as demanded"
        if products and all(map(_padding, products)):
            never = never or f"the product's K is no multiple of {products[0].instruction.k}"
        if not never and not no_tma and wanted != "cp_async":
            return TMA_LOAD, "by TMA"
        never = never or tma_rules.copy_refusal(access, self.facts, CP_ASYNC, target)
        if never:
            return None, f"through registers; no TMA or cp.async, as {never}"
        return CP_ASYNC, f"by cp.async; no TMA, as {no_tma or 'the options say so'}"

    def products_fed(self, value: Value, through: tuple[type[Op], ...]) -> list[Dot]:
        products, seen, pending = [], {value}, [value]
        while pending:
            value = pending.pop()
            for user in self.users[value]:
                if isinstance(user, Dot) and value in (*user.factors, *user.scales * (Move in through)):
                    products.append(user)
                elif isinstance(user, through) and user.result not in seen:
                    seen.add(user.result)
                    pending.append(user.result)
        return products

    def fold_limits(self, access: Access) -> tuple[Access, list[Formula], list[tuple[int, Value]]]:
        """TMA stops at the end of its map, never at a span's. So ends that are known at launch go into the map.

        Returns the access with only those ends, the map's extents, and (tile axis, length) for the ends that are left.
        """
        indices, extents, patches = [], [], []
        for axis, index in enumerate(access.indices):
            static = access.array.shape[axis]
            ends = [self.value(Dim(axis=axis), [access.array], TileType(i64))]
            if static is not None:
                ends = [self.const(static, i64)]
            if index.limit is not None and index.tile_axis is not None:
                varying = []
                for term in minimum_terms(index.limit):
                    fixed = formula_of(self.program, term)
                    if fixed is None and not self.facts.is_whole_span(index.start, access.shape[index.tile_axis], term):
                        varying.append(term)
                    elif fixed is not None and fixed != formula_of(self.program, ends[0]):
                        ends.append(self.cast(term, i64))
                if varying:
                    # No end beyond the array matters, and a far one would make the difference wrap.
                    end = self.apply("max", self.least([*varying, self.const(SHORT_AXIS, i64)]), 0)
                    patches.append((index.tile_axis, self.apply("sub", end, index.start)))
            extent = self.least(ends)
            indices.append(index if index.limit is None else Index(index.start, extent, index.tile_axis))
            extents.append(formula_of(self.program, extent) or [])
        return replace(access, indices=tuple(indices)), extents, patches

    def least(self, values: list[Value]) -> Value:
        return reduce(lambda x, y: self.apply("min", x, y), values)

    def store(self, store: Store) -> None:
        """Gives `extents` to a store that TMA could make. `allocate` knows if its layout and the room allow it."""
        access = store.access
        if (
            self.context.settings.transport == "cp_async"
            or self.meets_others(store)  # nothing orders a TMA store with the block's other accesses
            or tma_rules.block_refusal(access)
            or tma_rules.copy_refusal(access, self.facts, TMA_STORE, self.context.target)
            or access.shape[0] % SLAB_ROWS
            or any(self.facts[index.start].low < 0 for index in access.indices)  # which a TMA store traps on
        ):
            return
        folded, extents, patches = self.fold_limits(access)
        if not patches:
            store.operands, store.extents = folded.operands(), extents

    def meets_others(self, store: Store) -> bool:
        """Whether its step of the grid can reach the same memory again. A branch takes only one of its arms."""
        return any(op is not store and op not in self.excluded[store] for op in self.accesses[store.alias_group])

    def transposed(self, operand: Value) -> Value:
        type = replace(operand.type, shape=operand.shape[::-1])
        if isinstance(type, SharedType):
            return self.value(Transpose(axes=(1, 0)), [operand], replace(type, inner_axis=1 - type.inner_axis))
        block = operand.made_by(Block)
        assert block is not None
        spans = tuple(None if axis is None else 1 - axis for axis in block.spans)
        return self.value(Block(spans=spans, shape=type.shape), block.operands, type)

    def product(self, dot: Dot) -> None:
        if not (extra := _padding(dot)):
            dot.x, dot.y = (self.operand.get(value, value) for value in dot.factors)
            return
        (rows, length), columns = dot.x.shape, dot.y.shape[1]
        for number, (tile, axis, shape) in enumerate([(dot.x, 1, (rows, extra)), (dot.y, 0, (extra, columns))]):
            padded = TileType(tile.dtype, (rows, length + extra) if axis else (length + extra, columns))
            dot.operands[number] = self.value(Concat(axis=axis), [tile, self.splat(0, tile.dtype, shape)], padded)
        begin, end = dot.k_range
        dot.k_range = begin, end + -end % dot.instruction.k

    def note(self, load: Load, text: str) -> None:
        self.context.note(load.location, f"load of `{load.array.name}` {list(load.shape)}: {text}")


def _room_for_other_streams(program: Program, context: Context) -> int:
    """The bytes of one stage that the products' own operands leave over."""
    stages, room = context.settings.stages or 1, context.target.shared_bytes - _RESERVED_BYTES
    for tile in _operands(program.body):
        room -= tile.type.bytes * (stages if tile.made_by(Load, Transpose, Reshape) else 1)
    return room // stages


def _operands(region: Region) -> set[Value]:
    """Those of the products, but for work that is redone, which needs no room of its own."""
    found = {tile for dot in region.own(Dot) for tile in dot.factors}
    for op in region.ops:
        arms = [_operands(inner) for inner in op.regions if not is_rare(op, inner)]
        # Only one arm runs, so those that are computed take turns in one place. Loaded ones may each need a ring.
        found |= max(arms, key=lambda tiles: sum(tile.type.bytes for tile in tiles), default=set())
        found |= {tile for tiles in arms for tile in tiles if _is_loaded(tile)}
    return found


def _is_loaded(tile: Value) -> bool:
    while move := tile.made_by(Transpose, Reshape):
        tile = move.source
    return tile.made_by(Load) is not None


def _padding(dot: Dot) -> int:
    """The zeros that fill its K up to whole instructions."""
    return -dot.x.shape[1] % dot.instruction.k
