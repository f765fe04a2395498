"""What the lowering of every operation shares: the entry's parameters, where a thread is, and what values became."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from emmy.backend.thread import ThreadBuilder
from emmy.hardware.registers import MANY_PRODUCTS
from emmy.hardware.targets import Target
from emmy.ir.core import Op, Region, Value
from emmy.ir.facts import Facts
from emmy.ir.launch import Parameter, TensorMap
from emmy.ir.layout import LANES, Digit, Layout, uniform_layout
from emmy.ir.ops import Dot, Fill, Loop, RingOp
from emmy.ir.ops.thread import BarrierAll, BarrierSync, SharedBase
from emmy.ir.program import Program
from emmy.ir.shared import Ring
from emmy.ir.types import DType, TileType, bool_, i32, i64

_COMPUTE_BARRIER = 1  # barrier 0 is the whole block's, producer included


@dataclass(frozen=True)
class Position:
    """A position along one axis of a tile: a part that only the thread knows, plus a constant."""

    dynamic: Value
    possible: frozenset[int]  # all that the dynamic part can be, and maybe more
    constant: int = 0

    def __add__(self, constant: int) -> Position:
        return Position(self.dynamic, self.possible, self.constant + constant)

    @property
    def highest(self) -> int:
        return max(self.possible) + self.constant


Rule = Callable[["Lowering", Any], list[Any] | None]  # returns what each result becomes
Rules = dict[type[Op], Rule]  # by class or trait


class Lowering(ThreadBuilder):
    """A tile becomes a list with one scalar for each register of its layout, and a scalar a list of one."""

    def __init__(self, program: Program, target: Target, rules: Rules) -> None:
        super().__init__(target)
        self.program, self.rules, self.facts = program, rules, Facts(program)
        self.schedule, self.users = program.schedule, program.users()
        self.warps = program.schedule.warps
        self.threads = LANES * self.warps
        self.lowered: dict[Value, Any] = {}
        self.parameters: dict[str, tuple[Parameter, Value]] = {}
        self.cursors: dict[tuple[type[RingOp], Ring], list[Value]] = {}  # slot and phase, by what moves them
        self.last_waits: dict[Ring, list[Value]] = {}  # the mbarrier and parity of the slot that is held
        self.tile_starts: list[Value] = []  # the grid's, inside it
        self.is_shared: Value | None = None  # with stream-K, whether a pair of blocks share this tile
        self.in_producer = False
        self.is_crowded = False  # among so many products that nothing should be worked out ahead
        self.is_lone_thread = False  # a producer that only TMA keeps busy
        self.thread = self.special("tid.x")
        self.lane = self.apply("urem", self.thread, LANES)
        self.warp = self.apply("udiv", self.thread, LANES)
        if program.ops(Dot, Fill):
            # Through a shuffle, ptxas knows that the number is the same across the warp, and branches on it are too.
            self.warp = self.shuffle(self.warp, "idx", 0)
        self.shared = self.emit(SharedBase(), (), [i32])[0]

    def run(self, region: Region) -> None:
        place = self.lane, self.warp, self.shared, {start: self.lowered[start] for start in self.tile_starts}
        is_crowded = sum(dot.instruction.is_asynchronous for dot in region.own(Dot)) >= MANY_PRODUCTS
        was_crowded, self.is_crowded = self.is_crowded, self.is_crowded or is_crowded
        for op in region.ops:
            self.location = op.location
            if is_crowded and (op is region.ops[0] or isinstance(op, Dot)):  # each makes its addresses anew
                self.shared = self.pin(self.shared)
                self._pin_place()
            rule = next(self.rules[kind] for kind in type(op).__mro__ if kind in self.rules)
            self.lowered.update(zip(op.results, rule(self, op) or (), strict=True))
            if op.regions and op.holds(Dot):
                self._pin_place()
        self.is_crowded, (self.lane, self.warp, self.shared, starts) = was_crowded, place
        self.lowered.update(starts)

    def _pin_place(self) -> None:
        """Addresses for what follows a loop of products would otherwise be made before it, and crowd it."""
        self.lane, self.warp = self.pin(self.lane), self.pin(self.warp)
        for start in self.tile_starts:
            self.lowered[start] = [self.pin(self.scalar(start))]

    @contextmanager
    def set_apart(self, arm: Region) -> Iterator[None]:
        """Nothing for a plain loop in this arm is worked out ahead of it, where it would crowd the products."""
        if not (self.schedule.has_products and arm.find(Loop)) or arm.find(Dot, RingOp):
            yield
            return
        scalars = (it for it in arm.inputs() if isinstance(it.type, TileType) and not it.shape and it.constant is None)
        held = {it: self.lowered[it] for it in scalars if it.dtype in (i32, i64)}
        place = self.lane, self.warp, self.shared
        self.lane, self.warp, self.shared = map(self.pin, place)
        self.lowered.update({value: [self.pin(own)] for value, (own,) in held.items()})
        yield
        self.lane, self.warp, self.shared = place
        self.lowered.update(held)

    @contextmanager
    def lane_pinned(self) -> Iterator[None]:
        lane, self.lane = self.lane, self.pin(self.lane)
        yield
        self.lane = lane

    @property
    def copying_warps(self) -> tuple[Value, int]:
        """This warp's number among those that run the same code, and how many they are."""
        return (
            (self.add(self.warp, -self.warps), self.schedule.roles[1].warps)
            if self.in_producer
            else (self.warp, self.warps)
        )

    def scalar(self, value: Value, dtype: DType | None = None) -> Value:
        return self.cast(self.lowered[value][0], dtype or value.dtype)

    def registers(self, value: Value, layout: Layout) -> list[Value]:
        """Those of a tile in this layout, or a scalar once for each."""
        return self.lowered[value] if value.shape else self.lowered[value] * layout.registers

    def layout(self, value: Value) -> Layout:
        return value.type.layout or uniform_layout(self.warps)

    def parameter(
        self, kind: str, owner: Value, dtype: DType, axis: int | None = None, tensor_map: TensorMap | None = None
    ) -> Value:
        parameter = Parameter(kind, self.program.parameters.index(owner), dtype.name, axis, tensor_map)
        if repr(parameter) not in self.parameters:
            name = f"{owner.name}.{kind}{'' if axis is None else axis}"
            self.parameters[repr(parameter)] = parameter, Value(TileType(dtype), name)
        value = self.parameters[repr(parameter)][1]
        return self.pin(value) if self.is_crowded and kind in ("stride", "length") else value

    def length(self, array: Value, axis: int) -> Value:
        dtype = i64 if array.type.long_axes else i32
        static = array.shape[axis]
        return self.parameter("length", array, dtype, axis) if static is None else self.const(static, dtype)

    def stride_bytes(self, array: Value, axis: int) -> Value:
        if axis == array.type.contiguous_axis:
            return self.const(array.dtype.bytes, i64)
        stride = self.parameter("stride", array, i64 if array.type.wide_offsets else i32, axis)
        return self.mul(self.cast(stride, i64), array.dtype.bytes)

    def barrier(self) -> None:
        self.emit(BarrierSync(id=_COMPUTE_BARRIER, threads=self.threads))

    def everywhere(self, condition: Value) -> Value:
        """Whether it holds in every thread that computes. This is a barrier too."""
        return self.emit(BarrierAll(id=_COMPUTE_BARRIER, threads=self.threads), [condition], [bool_])[0]

    def thread_digits(self, layout: Layout) -> list[tuple[Digit, Value]]:
        """The value in this thread of each lane digit and warp digit."""
        values = []
        for unit, number, count in (("lane", self.lane, LANES), ("warp", self.warp, self.warps)):
            below = 1
            for digit in layout.unit(unit):
                last = below * digit.size == count
                values.append(
                    (digit, self.apply("udiv", number, below) if last else self.digit(number, below, digit.size))
                )
                below *= digit.size
        return values

    def position(self, layout: Layout, axis: int, units: tuple[str, ...] = ("lane", "warp")) -> Position:
        """Where this thread's first register lies."""
        position = self.fixed(0)
        for digit, value in self.thread_digits(layout):
            if digit.axis == axis and digit.unit in units:
                position = self.moved(position, value, range(digit.size), digit.stride)
        return position

    def positions(self, layout: Layout) -> list[list[Position]]:
        """[register][axis]."""
        first = [self.position(layout, axis) for axis in range(layout.rank)]
        return [[a + b for a, b in zip(first, row, strict=True)] for row in layout.register_positions.tolist()]

    def fixed(self, constant: int) -> Position:
        return Position(self.const(0, i32), frozenset({0}), constant)

    def moved(self, position: Position, steps: Value, possible: range, stride: int = 1) -> Position:
        reachable = frozenset(old + step * stride for old in position.possible for step in possible)
        return replace(position, dynamic=self.add(position.dynamic, self.mul(steps, stride)), possible=reachable)

    def whole(self, position: Position) -> Value:
        return self.add(position.dynamic, position.constant)

    def below(self, position: Position, end: Value | int) -> Value:
        known = end if isinstance(end, int) else end.constant
        if known is not None and (position.highest < known or position.constant >= known):
            return self.const(position.highest < known, bool_)
        return self.apply("lt", position.constant, self.apply("sub", end, position.dynamic))

    def is_live(self, positions: list[Position], shape: tuple[int, ...]) -> Value:
        return self.all(*(self.below(position, length) for position, length in zip(positions, shape, strict=True)))

    def is_first_copy(self, layout: Layout) -> Value:
        copies = [value for digit, value in self.thread_digits(layout) if digit.axis is None]
        return self.all(*(self.apply("eq", value, 0) for value in copies))
