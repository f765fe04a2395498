"""Decides how the gradient of each load reaches memory, with no two blocks writing one element."""

import enum
import itertools
from collections.abc import Collection
from typing import NamedTuple

from emmy.ir.core import Region, Value
from emmy.ir.dead_code import slice_of
from emmy.ir.facts import minimum_terms
from emmy.ir.ops import Dot, For, Grid, Load, Loop, Reduce, Store, Write
from emmy.ir.program import Program
from emmy.ir.types import bf16, f16, f32
from emmy.lang.gradients.activity import active_values, refuse_what_cannot_be_undone
from emmy.lang.gradients.ownership import DATA, Ownership, are_disjoint
from emmy.lang.gradients.products import sums_of


class Route(enum.Enum):
    STORE = "each element is read once, so its gradient is stored"
    UPDATE = "one step of the grid reads each element, and adds up its gradient in order"
    SHARES = "many steps of the grid read it, so their gradients go into partial sums for a second kernel"
    EXCHANGE = "many steps of the grid read it, so the loops are exchanged, and its gradient is a sum in registers"
    ATOMIC = "it is gathered, so its gradient is added by atomics, and the last bits can vary from run to run"


class Exchange(NamedTuple):
    """A kernel whose grid has the loop, and which loops over the `loose` axes of the forward grid."""

    loop: For
    loose: tuple[Value, ...]


class Plan:
    """For a simplified program that has a grid. It moves what needs a gradient into that grid."""

    def __init__(self, program: Program, inputs: Collection[Value], outputs: Collection[Value]) -> None:
        assert program.grid is not None
        self.program, self.grid, self.outputs = program, program.grid, outputs
        _sink_into_grid(program, self.grid, inputs)
        self.active = active_values(program, inputs, outputs)
        refuse_what_cannot_be_undone(program, self.active, outputs)
        self.ownership, self.users = Ownership(self.grid), program.users()
        self.overwritten = [array for array in outputs if self._may_overwrite(array)]
        self.routes: dict[Load, Route] = {}
        self.exchanges: dict[Exchange, list[Load]] = {}
        shared: set[Value] = set()
        for load in program.ops(Load):
            if load.array in inputs and load.result in self.active:
                owned = self.ownership.owned(load)
                loose = tuple(axis for axis in self.grid.starts if axis not in owned)
                route = self.routes[load] = self._route(load, owned, loose)
                shared.update(loose if route is Route.SHARES else ())
                if route is Route.EXCHANGE:
                    self.exchanges.setdefault(Exchange(self.loops_around(load)[0], loose), []).append(load)
        # Each block loops over a share of these.
        self.shared = tuple(axis for axis in self.grid.starts if axis in shared)
        loops = dict.fromkeys(exchange.loop for exchange in self.exchanges)
        self.sums = {loop: sums for loop in loops if (sums := sums_of(loop, program, self.ownership))}

    def loops_around(self, op: Load | Write) -> list[For]:
        return [outer for outer in self.ownership.paths[op] if isinstance(outer, For)]

    def worth_keeping(self, loop: For) -> list[Value]:
        """Of a step's values: a variable that was rounded to 16 bits, and a reduction's result with no gradient."""
        rounded = [
            op.result
            for op in loop.body.ops
            if op.kind == "cast" and op.operands[0] in loop.body.arguments[1:]
            if op.operands[0].dtype is f32 and op.result.dtype in (f16, bf16)
        ]
        reduced = [
            value
            for value in dict.fromkeys(loop.body.results)
            if value not in self.active and value.dtype is f32
            if any(
                isinstance(op, Reduce) and op.source.type.size > value.type.size for op in slice_of(loop.body, [value])
            )
        ]
        return rounded + reduced

    def loads_of(self, array: Value) -> list[Load]:
        return [load for load in self.routes if load.array is array]

    def is_direct(self, array: Value) -> bool:
        """Whether each element's gradient is stored once at most, and so can go straight into the result."""
        loads = self.loads_of(array)
        is_stored = all(self.routes[load] in (Route.STORE, Route.EXCHANGE) for load in loads)
        return is_stored and all(itertools.starmap(are_disjoint, itertools.combinations(loads, 2)))

    def _may_overwrite(self, array: Value) -> bool:
        writes = [op for op in self.program.ops(Write) if op.array is array]
        for store in (op for op in writes if isinstance(op, Store)):
            owned, loops = (
                self.ownership.owned(store),
                [it for it in self.ownership.paths[store] if isinstance(it, Loop)],
            )
            if any(loop.index not in owned for loop in loops):
                return True
            if not all(other is store or are_disjoint(store, other) for other in writes):
                return True
        return False

    def _route(self, load: Load, owned: set[Value], loose: tuple[Value, ...]) -> Route:
        placed_by = self.ownership.placed_by(load)
        if any(index.is_gather for index in load.access.indices) or (loose and DATA in placed_by):
            return Route.ATOMIC
        owns_loops = all(loop.index in owned for loop in self.loops_around(load))
        if not loose:
            return Route.STORE if owns_loops else Route.UPDATE
        path = self.ownership.paths[load]
        is_a_sum = owns_loops and placed_by.isdisjoint(loose) and len(path) == 1 and isinstance(path[0], For)
        return Route.EXCHANGE if is_a_sum and self._may_exchange(self.loops_around(load)[0]) else Route.SHARES

    def _may_exchange(self, loop: For) -> bool:
        """It pays for products. The host must know a bound, and steps that run apart cannot share a workspace."""
        sources = self.ownership.sources
        is_bounded = not sources(loop.start) and any(DATA not in sources(term) for term in minimum_terms(loop.stop))
        return loop.holds(Dot) and is_bounded and not (loop.body.find(Loop) or self.overwrites(loop.body))

    def overwrites(self, region: Region) -> bool:
        return any(op.array in self.overwritten for op in region.find(Write))


def _sink_into_grid(program: Program, grid: Grid, inputs: Collection[Value]) -> None:
    moved, values = [], set[Value]()
    for op in program.body.ops[: program.body.ops.index(grid)]:
        if not values.isdisjoint(op.inputs()) or any(isinstance(it, Load) and it.array in inputs for it in op.walk()):
            moved.append(op)
            values.update(op.results)
    program.body.ops = [op for op in program.body.ops if op not in moved]
    grid.body.ops[:0] = moved
