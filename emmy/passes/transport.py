"""Chooses how each product's operands travel: by TMA, by `cp.async`, or through registers."""

from collections import Counter
from dataclasses import replace
from functools import reduce

from emmy.errors import EmmyError
from emmy.ir.access import Access, Index
from emmy.ir.builder import Builder
from emmy.ir.core import Op, Program, Region, Value
from emmy.ir.facts import Facts, minimum_terms
from emmy.ir.formula import Formula, formula_of
from emmy.ir.kinds import MEMORY, MOVEMENT
from emmy.ir.scalar import ELEMENTWISE
from emmy.ir.scheduled import SLAB_ROWS, shared_type
from emmy.ir.types import SHORT_AXIS, SharedType, TileType, f32, i64
from emmy.passes import tma_rules
from emmy.passes.context import Context
from emmy.passes.simplify import simplify

_SMALLEST_INDIRECT_STREAM = 1024  # elements; below this a slot's barriers cost more than they hide
_RESERVED_BYTES = 4096  # for barriers, alignment and the least scratch


def select_transport(program: Program, context: Context) -> None:
    _Selector(program, context).visit(program.body, in_loop=False, rare=False)
    simplify(program, context)


class _Selector(Builder):
    def __init__(self, program: Program, context: Context) -> None:
        super().__init__(program.body)
        self.program, self.context = program, context
        self.facts, self.users, self.written = Facts(program), program.users(), program.written_groups()
        self.accesses = Counter(op.operands[0].type.alias_group for op in program.ops(*MEMORY))
        self.operand: dict[Value, Value] = {}  # a tile's stand-in for products: shared, or a block
        self.room = _room_for_other_streams(program, context)

    def visit(self, region: Region, in_loop: bool, rare: bool) -> None:
        ops, region.ops = region.ops, []
        with self.inside(region):
            for op in ops:
                self.location = op.location
                for number, inner in enumerate(op.regions):
                    self.visit(inner, in_loop or op.kind == "for", rare or op.attrs.get("rare") == number)
                if op.kind == "load" and rare:
                    self.leave_in_place(op)
                elif op.kind == "load":
                    self.load(op, in_loop)
                elif op.kind == "store" and not in_loop:
                    self.store(op)
                elif op.kind == "transpose" and op.operands[0] in self.operand:
                    self.operand[op.result] = self.transposed(self.operand[op.operands[0]])
                elif op.kind == "dot":
                    self.product(op)
                region.ops.append(op)

    def leave_in_place(self, load: Op) -> None:
        """The rings have moved on when work is redone, and shared memory has no room for a second set of tiles."""
        access = Access.of(load)
        if tma_rules.block_refusal(access) is None and not access.value.shape:
            self.operand[load.result] = self.op("block", load.operands, [load.result.type], **load.attrs).result

    def load(self, load: Op, in_loop: bool) -> None:
        access, demanded = Access.of(load), load.attrs.pop("demand", None) == "tma"
        products = self.products_fed(load.result, {"transpose"})
        indirect = in_loop and load.result.type.size >= _SMALLEST_INDIRECT_STREAM
        if not (demanded or products or (indirect and self.products_fed(load.result, ELEMENTWISE | MOVEMENT))):
            self.note(load, "into registers, as it feeds no product directly")
            return
        size = load.result.type.size * load.result.dtype.bytes
        if not (demanded or products) and size > self.room:
            self.note(load, "into registers, as shared memory has no room for it")
            return
        transport, why = self.choose(load, demanded, products)
        self.room -= size if transport and not products else 0
        self.note(load, why)
        if transport is None:
            return
        inner = tma_rules.inner_span(access)
        assert inner is not None and inner.tile_axis is not None
        attrs: dict[str, object] = {"transport": transport}
        patches: list[tuple[int, Value]] = []
        if transport == "tma":
            access, attrs["extents"], patches = self.fold_limits(access)
        else:
            attrs["bytes"] = tma_rules.vector_bytes(access, self.facts)
        type = shared_type(load.result, inner.tile_axis)
        shared = self.op("stream", access.operands(), [type], **access.attrs(), **attrs).result
        for axis, count in patches:
            self.op("patch", [shared, count], axis=axis)
            self.note(load, "a span can end inside the array, so its last step is zeroed in shared memory")
        self.operand[load.result] = shared
        load.kind, load.operands, load.attrs = "from_shared", [shared], {}

    def choose(self, load: Op, demanded: bool, products: list[Op]) -> tuple[str | None, str]:
        access, target, wanted = Access.of(load), self.context.target, self.context.settings.transport
        never = tma_rules.load_refusal(access, self.written)
        no_tma = never or tma_rules.tma_refusal(access, self.facts, target)
        if demanded and no_tma:
            raise EmmyError(
                f"emmy.tma_load cannot load `{access.array.name}`: {no_tma}. "
                f"Write {access.array.name}[...] instead, which uses TMA wherever it can.",
                load.location,
                array=access.array.name,
            )
        if wanted == "tma" and not target.has("tma"):
            raise EmmyError(f"transport='tma' is not possible: {target.name} has no TMA. Use 'auto'.", load.location)
        if demanded:
            return "tma", "by TMA, as demanded"
        if products and all(map(_needs_padding, products)):
            never = never or "the product's K is no multiple of 16"
        if not never and not no_tma and wanted != "cp_async":
            return "tma", "by TMA"
        never = never or tma_rules.copy_refusal(access, self.facts, 4)
        if never:
            return None, f"through registers; no TMA or cp.async, as {never}"
        return "cp_async", f"by cp.async; no TMA, as {no_tma or 'the options say so'}"

    def products_fed(self, value: Value, through: set[str] | frozenset[str]) -> list[Op]:
        products, seen, pending = [], {value}, [value]
        while pending:
            value = pending.pop()
            for user in self.users[value]:
                if user.kind == "dot" and value in user.operands[:2]:
                    products.append(user)
                elif user.kind in through and user.result not in seen:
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
            ends = [self.value("dim", [access.array], TileType(i64), axis=axis)]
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

    def store(self, store: Op) -> None:
        """Gives `extents` to a store that TMA could make. `allocate` knows if its layout and the room allow it."""
        access, group = Access.of(store), store.operands[0].type.alias_group
        if (
            self.context.settings.transport == "cp_async"
            or self.accesses[group] > 1  # nothing orders a TMA store with the block's other accesses
            or tma_rules.block_refusal(access)
            or tma_rules.tma_refusal(access, self.facts, self.context.target)
            or access.shape[0] % SLAB_ROWS
            or any(self.facts[index.start].low < 0 for index in access.indices)  # which a TMA store traps on
        ):
            return
        folded, extents, patches = self.fold_limits(access)
        if not patches:
            store.operands, store.attrs["extents"] = folded.operands(), extents

    def transposed(self, operand: Value) -> Value:
        type = replace(operand.type, shape=operand.shape[::-1])
        if isinstance(type, SharedType):
            return self.value("transpose", [operand], replace(type, inner_axis=1 - type.inner_axis), axes=(1, 0))
        assert operand.op is not None
        spans = tuple(None if axis is None else 1 - axis for axis in operand.op.attrs["spans"])
        return self.value("block", operand.op.operands, type, spans=spans, shape=type.shape)

    def product(self, dot: Op) -> None:
        if not _needs_padding(dot):
            dot.operands[:2] = [self.operand.get(value, value) for value in dot.operands[:2]]
            return
        x, y = dot.operands[:2]
        (rows, length), columns = x.shape, y.shape[1]
        extra = -length % 16
        for number, (tile, axis, shape) in enumerate([(x, 1, (rows, extra)), (y, 0, (extra, columns))]):
            padded = TileType(x.dtype, (rows, length + extra) if axis else (length + extra, columns))
            dot.operands[number] = self.value("concat", [tile, self.splat(0, x.dtype, shape)], padded, axis=axis)
        begin, end = dot.attrs["k_range"]
        dot.attrs["k_range"] = begin, end + -end % 16

    def note(self, load: Op, text: str) -> None:
        self.context.note(load.location, f"load of `{load.operands[0].name}` {list(load.result.shape)}: {text}")


def _room_for_other_streams(program: Program, context: Context) -> int:
    """The bytes of one stage that the products' own operands leave over."""
    stages, room = context.settings.stages or 1, context.target.shared_bytes - _RESERVED_BYTES
    for tile in _operands(program.body):
        room -= tile.type.size * tile.dtype.bytes * (stages if tile.made_by("load", "transpose") else 1)
    return room // stages


def _operands(region: Region) -> set[Value]:
    """Those of the products, but for work that is redone, which needs no room of its own."""
    found = {tile for op in region.ops if op.kind == "dot" for tile in op.operands[:2]}
    inner = [inner for op in region.ops for number, inner in enumerate(op.regions) if op.attrs.get("rare") != number]
    return found.union(*map(_operands, inner))


def _needs_padding(dot: Op) -> bool:
    return dot.operands[0].dtype is not f32 and dot.operands[0].shape[1] % 16 != 0
