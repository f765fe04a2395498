"""The state of the trace that this thread is running: its open regions, and the value of each variable in them."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from emmy.errors import PACKAGE, EmmyError, Location
from emmy.ir.builder import Builder
from emmy.ir.core import AnyOp, Op, Region, Value
from emmy.ir.formula import evaluate_formula, formula_of
from emmy.ir.ops import Check
from emmy.ir.program import Program
from emmy.ir.types import DType, TileType, Type
from emmy.lang.bounds import Bounds
from emmy.lang.host.bytecode import bytecode_of

MAX_OPERATIONS = 50_000
MAX_TILE_ELEMENTS = 1 << 22
MAX_RANK = 8
MAX_NESTING = 16

# The rest of the package holds kernels, which are traced like any other.
_TRACER_FILES = (*(PACKAGE + part + os.sep for part in ("lang", "ir")), PACKAGE + "errors.py", PACKAGE + "__init__.py")
_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "cupy", "triton", "scipy", "jax"}
_LONG_FUNCTION = 1 << 13  # bytes of bytecode
_thread = threading.local()


def is_internal(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TRACER_FILES)


def is_users(frame: FrameType) -> bool:
    """Whether an error may point at it. `numpy.sum(x)` is the user's line, and no line of NumPy's is."""
    return not is_internal(frame) and str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def user_location() -> Location:
    frame = sys._getframe(1)
    while frame.f_back is not None and is_internal(frame):
        frame = frame.f_back
    # f_lineno reads the line table from its start each time, which is quadratic in a long generated function.
    line = bytecode_of(frame.f_code).line_at(frame.f_lasti) if frame.f_lasti > _LONG_FUNCTION else None
    return Location(frame.f_code.co_filename, line or frame.f_lineno)


def error(message: str) -> EmmyError:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_users(frame))
    frame = next(frames, None)
    return EmmyError(message, frame and Location(frame.f_code.co_filename, frame.f_lineno))


def current() -> Tracer:
    tracer: Tracer | None = getattr(_thread, "tracer", None)
    if tracer is None:
        raise error(
            "this works only inside a kernel: call it from a function decorated with @emmy.kernel. "
            "On the host, use NumPy or PyTorch, and emmy.empty for a new array"
        )
    return tracer


@dataclass(eq=False)
class Scope:
    """A region while it is traced."""

    kind: str  # "kernel", "grid", "loop" or "branch"
    parent: Scope | None
    location: Location
    region: Region = field(default_factory=Region)
    values: dict[Cell, Value] = field(default_factory=dict)  # of the variables made or written here
    on_entry: dict[Cell, Value] = field(default_factory=dict)  # a loop's stand-ins for the outer variables it touches
    closed: bool = False

    def __str__(self) -> str:
        return f"the {self.kind} at line {self.location.line}"

    def value_of(self, cell: Cell) -> Value:
        if cell in self.values:
            return self.values[cell]
        assert self.parent is not None
        if self.kind != "loop":
            return self.parent.value_of(cell)
        # A later line may write the variable, so a loop cannot yet tell whether it reads the outer value.
        return self.on_entry.setdefault(cell, Value(cell.type))

    def outer_writes(self) -> list[Cell]:
        return [cell for cell in self.values if cell.home is not self]


@dataclass(eq=False)
class Cell:
    """The identity of a variable."""

    type: TileType
    home: Scope


class Tracer(Builder):
    def __init__(self, program: Program, location: Location, doubts: list[EmmyError]) -> None:
        super().__init__(program.body)
        self.program = program
        self.root = self.scope = Scope("kernel", None, location, program.body)
        self.lengths: dict[Value, tuple[int, ...]] = {}  # of each array, in the call that is being traced
        self.weak: set[Value] = set()  # scalars that stand for Python numbers
        self.known_to_fit: set[tuple[Value, DType]] = set()  # weak ints that a launch check holds to a dtype's range
        self.packed: dict[Value, Value] = {}  # the bytes that each tile of nibbles was read from
        self.bounds = Bounds()
        self.steps = 0
        self.doubts = doubts  # about changes to Python's state that may only have filled a cache
        self.grid: Scope | None = None
        self.last_branch: Any = None  # what an `otherwise` would continue
        self.pending_error: EmmyError | None = None  # raised at the next step, whatever the kernel has caught
        self._base: FrameType | None = None
        self._nested: dict[Op, int] = {}  # the operations below the top level, numbered in order

    @contextmanager
    def running(self, base: FrameType) -> Iterator[None]:
        """Makes this the thread's tracer. `base` is the frame that calls the kernel."""
        outer, _thread.tracer, self._base = getattr(_thread, "tracer", None), self, base
        try:
            yield
        finally:
            _thread.tracer, self._base = outer, None

    def user_frames(self) -> list[FrameType]:
        """From the line that is running up to the kernel."""
        frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._base:
            if not is_internal(frame):
                frames.append(frame)
            frame = frame.f_back
        return frames

    def open_scopes(self) -> list[Scope]:
        scopes = [self.scope]
        while scopes[-1].parent is not None:
            scopes.append(scopes[-1].parent)
        return scopes

    def step(self) -> None:
        """Counts one traced operation."""
        if self.pending_error is not None:
            raise self.pending_error
        self.last_branch = None
        self.steps += 1
        if self.steps > MAX_OPERATIONS:
            raise error(
                f"the kernel passes the limit of {MAX_OPERATIONS:,} traced operations. Python's own loops unroll: "
                "write a long one with emmy.range or emmy.tiles"
            )

    def op(
        self, op: AnyOp, operands: Iterable[Value] = (), types: Iterable[Type] = (), regions: Sequence[Region] = ()
    ) -> AnyOp:
        self.step()
        self.location = user_location()
        super().op(op, operands, types, regions)
        if self.region is not self.root.region:
            self._nested[op] = self.steps
        for result in op.results:
            _check_size(result.type)
        return op

    def enter(self, kind: str) -> Scope:
        self.step()
        if len(self.open_scopes()) > MAX_NESTING:
            raise error(f"this passes the limit of {MAX_NESTING} nested loops and branches: merge some of them")
        self.scope = Scope(kind, self.scope, user_location())
        self.region = self.scope.region
        return self.scope

    def leave(self, scope: Scope) -> None:
        self.step()
        if self.scope is not scope:
            raise EmmyError(f"{self.scope} was left before its end: remove the break or return", self.scope.location)
        scope.closed = True
        self.scope = scope.parent or scope
        self.region = self.scope.region

    def at_launch(self, value: Value) -> Value | None:
        """The same scalar, computed at the top level. None unless it follows from shapes and scalar arguments."""
        if formula_of(self.program, value) is None:
            return None
        if self.scope is self.root:
            return value
        needed, pending = set(), [value]
        while pending:
            op = pending.pop().op
            if op in self._nested and op not in needed:
                needed.add(op)
                pending += op.operands
        copies: dict[Value, Value] = {}
        self.root.region.ops += [op.clone(copies) for op in sorted(needed, key=self._nested.__getitem__)]
        return copies.get(value, value)

    def from_lengths(self, value: Value) -> tuple[Any, list[tuple[Value, int]]] | None:
        """A scalar's value in this call, with the arrays and axes that it reads. None unless lengths alone give it."""
        formula, parameters = formula_of(self.program, value), self.program.parameters
        if formula is None or any(step[0] == "scalar" for step in formula):
            return None
        axes = [(parameters[step[2]], step[3]) for step in formula if step[0] == "dim"]
        return evaluate_formula(formula, [self.lengths.get(parameter) for parameter in parameters]), axes

    def check_at_launch(self, condition: Value, message: str) -> bool:
        """False if the condition is not known at launch."""
        hoisted = self.at_launch(condition)
        if hoisted is not None:
            with self.inside(self.root.region):
                self.op(Check(message=message), [hoisted])
        return hoisted is not None


def _check_size(type: TileType) -> None:
    if len(type.shape) > MAX_RANK:
        raise error(f"a tile of shape {type.shape} passes the limit of {MAX_RANK} axes: merge some with .reshape")
    if type.size > MAX_TILE_ELEMENTS:
        raise error(
            f"a tile of shape {type.shape} passes the limit of {MAX_TILE_ELEMENTS:,} elements: "
            "use smaller tiles, and loop over them with emmy.tiles"
        )
    if not type.size:
        raise error(f"a tile of shape {type.shape} would be empty: each of its axes needs a length of at least 1")
