"""The grid, loops, branches and launch checks."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

from emmy.errors import EmmyError, entry_point
from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import For, Grid, If, While
from emmy.ir.types import TileType, bool_, i64
from emmy.lang.arithmetic import as_condition
from emmy.lang.functions import where
from emmy.lang.host.bytecode import bytecode_of
from emmy.lang.host.rebinding import Snapshot
from emmy.lang.movement import as_tuple, constant_size
from emmy.lang.spans import Span, as_position
from emmy.lang.tile import Tile, TileLike, operand
from emmy.lang.traced import Traced
from emmy.lang.tracer import MAX_TILE_ELEMENTS, Cell, Scope, current, error, user_location

_GENERATOR_FIX = "a generator hides state from the tracer: make it a plain function, which may return emmy.tiles(...)"


class Loop(Traced):
    """What a `for` statement runs once, to trace the body of a run-time loop or of the grid."""

    def __init__(
        self,
        kind: str,
        begin: Callable[[Region], Any],
        finish: Callable[[Scope], None],
        test: Callable[[], None] = lambda: None,
    ) -> None:
        """`test` runs in front of the loop, and again at the end of its body."""
        super().__init__()
        self._kind, self._begin, self._finish, self._test = kind, begin, finish, test

    def __iter__(self) -> _Iteration:
        frame = sys._getframe(1)
        code = bytecode_of(frame.f_code)
        if not code.starts_for_statement(frame.f_lasti):
            raise error(
                "only a `for` statement can run a traced loop, whose body is traced once: not zip, enumerate, "
                "reversed, list or a comprehension. Count with the loop's own index, or unroll with Python's range"
            )
        if code.is_generator:
            raise error(_GENERATOR_FIX)
        if self._scope not in current().open_scopes():
            raise error(f"this loop was made inside {self._scope}, and does not exist outside it: make it here")
        return _Iteration(self)

    def _refuse(self, *_: Any) -> NoReturn:
        raise error(f"this is the {self._kind} itself: take its spans with a `for` statement, as in `for rows in ...:`")

    __getitem__ = __next__ = _refuse

    def __reversed__(self) -> Any:
        raise error("a traced loop cannot be reversed: write emmy.range(last, -1, -1), and emmy.span for its tiles")


class _Iteration:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.tracer = loop, current()
        self.body: tuple[Scope, Snapshot] | None = None

    def __iter__(self) -> _Iteration:
        return self

    def __next__(self) -> Any:
        tracer, frame = self.tracer, sys._getframe(1)
        if self.body is None:
            if self.loop._kind == "grid":
                _check_grid_may_start()
            self.loop._test()
            scope = tracer.enter(self.loop._kind)
            tracer.grid = scope if scope.kind == "grid" else tracer.grid
            self.body = scope, Snapshot(bytecode_of(frame.f_code).live_names(frame.f_lasti))
            return self.loop._begin(scope.region)
        (scope, snapshot), self.body = self.body, None
        self.loop._test()
        tracer.leave(scope)
        snapshot.compare(scope, bytecode_of(frame.f_code).loop_body(frame.f_lasti))
        self.loop._finish(scope)
        raise StopIteration

    def __del__(self) -> None:
        # A `for` statement drops its iterator on the very line that leaves it. Nothing can be raised from here.
        if self.body is not None and self.tracer.pending_error is None:
            self.tracer.pending_error = EmmyError(
                f"`break` and `return` cannot leave {self.body[0]}, whose body is traced once for all its steps. "
                "Shorten the loop's range, use emmy.while_, or put the rest of its body under `with emmy.when(...)`",
                user_location(),
            )


def _check_grid_may_start() -> None:
    tracer = current()
    if tracer.grid is not None:
        raise error(
            f"a kernel has one grid, and this one has {tracer.grid}. Give that grid more axes, "
            "loop inside it with emmy.tiles or emmy.range, or write a second kernel"
        )
    if tracer.scope is not tracer.root:
        raise error(f"the grid cannot be inside {tracer.scope}: make the grid the outermost loop")


def _add_index(region: Region, low: int, stop: Value) -> Value:
    index = Value(TileType(i64))
    region.arguments.append(index)
    current().bounds.add_index(index, low, stop)
    return index


@entry_point
def grid(shape: Any, tile: Any = None) -> Loop:
    """The kernel's parallel loop, which covers `shape` in tiles and runs in any order.

    It yields a span for each axis, or a scalar where the tile size is None. An int for a shape yields its item bare.
    """
    tracer = current()
    hoisted = [tracer.at_launch(as_position(length, "a grid's extent")) for length in as_tuple(shape)]
    extents = list(filter(None, hoisted))
    if len(extents) < len(hoisted):
        raise error(
            "a grid's extents must be known at launch, from shapes and scalar arguments. "
            "Cover the largest case, and loop up to a loaded value with emmy.tiles or emmy.range"
        )
    given = (None,) * len(extents) if tile is None else as_tuple(tile)
    sizes = [None if size is None else constant_size(size, "a tile size") for size in given]
    if len(sizes) != len(extents):
        raise error(f"the grid has {len(extents)} axes, but tile= has {len(sizes)}: give a size or None for each")

    def begin(region: Region) -> Any:
        items = [
            Tile(_add_index(region, 0, extent)) if size is None else Span(_add_index(region, 0, extent), size, extent)
            for extent, size in zip(extents, sizes, strict=True)
        ]
        return tuple(items) if isinstance(shape, tuple | list) else items[0]

    def finish(scope: Scope) -> None:
        if not extents:  # the shape of a 0-D array has one step
            extents.append(tracer.const(1, i64))
            sizes.append(None)
            _add_index(scope.region, 0, extents[0])
        tracer.op(Grid(steps=tuple(size or 1 for size in sizes)), extents, (), [scope.region])

    return Loop("grid", begin, finish)


def _emit_loop(op: For | While, bounds: list[Value], scope: Scope, written: list[Cell]) -> None:
    tracer = current()
    outer, body = tracer.scope, scope.region
    unwritten = {value: outer.value_of(cell) for cell, value in scope.on_entry.items() if cell not in scope.values}
    body.arguments += [scope.on_entry.get(cell) or Value(cell.type) for cell in written]
    body.results = [scope.values[cell] for cell in written]
    if unwritten:
        body.substitute(unwritten)
    tracer.op(op, [*bounds, *map(outer.value_of, written)], [cell.type for cell in written], [body])
    outer.values.update(zip(written, op.results, strict=True))


def _sequential(start: Value, stop: Value, step: int, item: Callable[[Value], Any]) -> Loop:
    tracer = current()

    def finish(scope: Scope) -> None:
        _emit_loop(For(), [start, stop, tracer.const(step, i64)], scope, scope.outer_writes())

    return Loop("loop", lambda region: item(_add_index(region, tracer.bounds[start].low, stop)), finish)


@entry_point
def while_(condition: Callable[[], TileLike]) -> Loop:
    """A run-time loop that goes on while `condition()`, a scalar bool, is true. It yields the step's number."""
    if isinstance(condition, Traced) or not callable(condition):
        raise error("emmy.while_ tests its condition before each step, so pass a function: `lambda: x > 0`")
    tracer = current()
    goes_on = Cell(TileType(bool_), tracer.scope)

    def test() -> None:
        value = _scalar_condition(condition(), "emmy.while_", "reduce it with .any() or .all()")
        tracer.scope.values[goes_on] = value

    def finish(scope: Scope) -> None:
        if scope.values[goes_on].constant is True:
            raise error("this loop would never end, as its condition is always true: make it read a variable")
        _emit_loop(While(), [], scope, list(dict.fromkeys([goes_on, *scope.outer_writes()])))
        del tracer.scope.values[goes_on]

    return Loop("loop", lambda region: Tile(_add_index(region, 0, tracer.const(1 << 62, i64))), finish, test)


@entry_point
def tiles(*bounds: Tile | int, size: int | None = None) -> Loop:
    """`tiles([start,] stop, size)`: a run-time loop that yields spans of a constant size, in order."""
    given = bounds if size is None else (*bounds, size)
    if len(given) not in (2, 3):
        raise error("write emmy.tiles(stop, size) or emmy.tiles(start, stop, size)")
    start, stop = (as_position(bound, "a loop's bound") for bound in (0, *given)[-3:-1])
    step = constant_size(given[-1], "a tile size")
    return _sequential(start, stop, step, lambda index: Span(index, step, stop))


@entry_point
def range(start: Tile | int, stop: Tile | int | None = None, step: Tile | int = 1) -> Loop:
    """A run-time loop over the numbers of Python's `range`. A run-time step of zero gives no steps."""
    first, end = (as_position(bound, "a loop's bound") for bound in ((0, start) if stop is None else (start, stop)))
    stride = as_position(step, "a loop's step")
    if stride.constant == 0:
        raise error("the step of emmy.range cannot be zero")
    if stride.constant is not None and 0 < stride.constant <= MAX_TILE_ELEMENTS:
        return _sequential(first, end, stride.constant, Tile)
    count = _constant_count(first, end, stride) or _count_steps(Tile(first), Tile(end), Tile(stride))._read()
    return _sequential(current().const(0, i64), count, 1, lambda index: Tile(first) + Tile(index) * Tile(stride))


def _constant_count(start: Value, stop: Value, step: Value) -> Value | None:
    """So that the tracer knows the index's bounds."""
    if start.constant is None or stop.constant is None or step.constant is None:
        return None
    count = -((start.constant - stop.constant) // step.constant)
    return current().const(min(max(count, 0), i64.limits[1]), i64)


def _count_steps(start: Tile, stop: Tile, step: Tile) -> Tile:
    """`stop - start` may not fit 64 bits, so each bound is divided by itself."""
    (first, first_rest), (last, last_rest) = divmod(start, step), divmod(stop, step)
    has_part_step = where(step > 0, last_rest > first_rest, last_rest < first_rest)
    has_steps = where(step > 0, start < stop, (step < 0) & (start > stop))
    return where(has_steps, last - first + has_part_step, 0)


@dataclass
class _FirstArm:
    """A `when` block that has just ended, with what an `otherwise` needs to take its `if` back."""

    op: Op
    scope: Scope
    outer_values: dict[Cell, Value]


class Branch:
    """The context manager of `when`, or of `otherwise`, which has no condition."""

    def __init__(self, condition: Tile | None) -> None:
        self._condition = condition
        self._open: list[tuple[Scope, Snapshot, int, _FirstArm | None]] = []

    def __enter__(self) -> None:
        tracer, frame = current(), sys._getframe(1)
        code = bytecode_of(frame.f_code)
        if not code.starts_with_statement(frame.f_lasti):
            raise error("only a `with` statement can enter emmy.when or emmy.otherwise")
        if code.is_generator:
            raise error(_GENERATOR_FIX)
        first: _FirstArm | None = None
        if self._condition is None:
            first = tracer.last_branch
            if first is None:
                raise error("`with emmy.otherwise():` must come straight after a `with emmy.when(...):` block")
            tracer.region.ops.pop()  # its `if`, which is written again with both arms
            tracer.scope.values = first.outer_values
        self._open.append((tracer.enter("branch"), Snapshot(code.live_after_with(frame.f_lasti)), frame.f_lasti, first))

    def __exit__(self, exception_type: type | None, *_: object) -> None:
        tracer = current()
        scope, snapshot, entered_at, first = self._open.pop()
        if exception_type is not None:
            tracer.pending_error = tracer.pending_error or error(
                f"an exception cannot leave {scope} and then be caught"
            )
            return
        frame = sys._getframe(1)
        _refuse_jump(frame, entered_at, scope)
        tracer.leave(scope)
        snapshot.compare(scope, builtins.range(entered_at, frame.f_lasti))
        if first is not None:
            _emit_if(first.op.operands[0], first.scope, scope)
            return
        assert self._condition is not None
        outer_values = dict(tracer.scope.values)
        op = _emit_if(self._condition._read(), scope, Scope("branch", tracer.scope, scope.location))
        tracer.last_branch = _FirstArm(op, scope, outer_values)

    def __bool__(self) -> bool:
        raise error("a branch is entered with `with`, not `if`: write `with emmy.when(condition):`")


def _refuse_jump(frame: FrameType, entered_at: int, scope: Scope) -> None:
    line = bytecode_of(frame.f_code).jump_out_of_with(entered_at, frame.f_lasti)
    if line is not None:
        raise EmmyError(
            f"`break`, `continue` and `return` cannot leave {scope}: Python would jump whatever the condition. Put the "
            "lines to skip under `with emmy.otherwise():`, or pick a result with emmy.where",
            scope.location._replace(line=line),
        )


def _emit_if(condition: Value, *arms: Scope) -> Op:
    tracer = current()
    written = list(dict.fromkeys(cell for arm in arms for cell in arm.outer_writes()))
    for arm in arms:
        arm.region.results = [arm.value_of(cell) for cell in written]
    op = tracer.op(If(), [condition], [cell.type for cell in written], [arm.region for arm in arms])
    op.location = arms[0].location
    tracer.scope.values.update(zip(written, op.results, strict=True))
    return op


def _scalar_condition(condition: TileLike, what: str, fix: str) -> Value:
    value = as_condition(operand(condition), f"the condition of {what}")
    if value.shape:
        raise error(f"{what} needs a scalar condition, not a tile of shape {value.shape}: {fix}")
    return value


@entry_point
def when(condition: TileLike) -> Branch:
    """`with emmy.when(c):` runs its block only if the scalar `c` is true."""
    _refuse_bare_call("emmy.when(condition)")
    fix = "choose element by element with emmy.where or where=, or reduce with .any() or .all()"
    return Branch(Tile(_scalar_condition(condition, "emmy.when", fix)))


@entry_point
def otherwise() -> Branch:
    """`with emmy.otherwise():` runs its block only if the `when` block just before it did not run."""
    _refuse_bare_call("emmy.otherwise()")
    return Branch(None)


def _refuse_bare_call(call: str) -> None:
    frame = current().user_frames()[0]
    if bytecode_of(frame.f_code).discards_result(frame.f_lasti):
        raise error(f"by itself this guards nothing: write `with {call}:`, and indent the lines that it guards")


@entry_point
def check(condition: TileLike, message: str = "a check in the kernel failed") -> None:
    """Refuses any launch for which `condition`, on shapes and scalar arguments, is false."""
    tracer = current()
    if any(scope.kind == "branch" for scope in tracer.open_scopes()):
        raise error(
            "emmy.check is tested before the launch, so it cannot be under `emmy.when(c)`: "
            "move it out, and check `~c | condition`"
        )
    fix = "it can test only shapes and scalar arguments"
    value = _scalar_condition(condition, "emmy.check", fix)
    known = tracer.from_lengths(value)
    if known is not None and not known[0]:  # now, before the wrong shapes cause an error that says less
        raise error(str(message))
    if value.constant is None and not tracer.check_at_launch(value, str(message)):
        raise error(f"emmy.check runs before the launch, so {fix}. Guard against loaded values with emmy.when")
