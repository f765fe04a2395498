"""Operations with regions."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from emmy.ir.core import Effect, Level, Op, Operand, Operands, Region, Value
from emmy.ir.types import TileType, bool_


def _types(values: list[Value]) -> list[object]:
    return [value.type for value in values]


class Carried(NamedTuple):
    initial: Value
    argument: Value  # its name in the body
    last: Value  # what the body hands on
    result: Value


class ControlFlow(Op):
    """It only chooses what runs, and hands values into and out of its regions."""

    level, effect, result_count = Level.ANY, Effect.ORDERED, None

    @property
    def controls(self) -> list[Value]:
        """The operands that choose."""
        raise NotImplementedError

    def flows(self) -> Iterator[tuple[Value, Value]]:
        """Each value that is handed on, and the one that it becomes."""
        raise NotImplementedError

    def keep_results(self, numbers: Collection[int]) -> None:
        self.results = [self.results[number] for number in numbers]
        for region in self.regions:
            region.results = [region.results[number] for number in numbers]


class Repeating(Op):
    """Its one region runs any number of times."""

    region_count = 1

    @property
    def body(self) -> Region:
        return self.regions[0]


class Loop(ControlFlow, Repeating):
    """Its steps run in order. The body's arguments are an index and the carried values, and it yields the next ones."""

    @property
    def first_initial(self) -> int:
        """The position among the operands of the first carried value."""
        return len(self.operands) - len(self.results)

    @property
    def index(self) -> Value:
        return self.body.arguments[0]

    @property
    def carried(self) -> list[Carried]:
        initial = self.operands[self.first_initial :]
        columns = zip(initial, self.body.arguments[1:], self.body.results, self.results, strict=True)
        return [Carried(*column) for column in columns]

    def flows(self) -> Iterator[tuple[Value, Value]]:
        for initial, argument, last, result in self.carried:
            yield from ((initial, argument), (last, argument), (argument, result))

    def keep_results(self, numbers: Collection[int]) -> None:
        first = self.first_initial
        self.operands[first:] = [self.operands[first + number] for number in numbers]
        self.body.arguments[1:] = [self.body.arguments[1 + number] for number in numbers]
        super().keep_results(numbers)


class For(Loop):
    """The index goes from `start` to below `stop`, and `step` is positive."""

    kind = "for"
    start, stop, step, initial = Operand(), Operand(), Operand(), Operands()

    @property
    def controls(self) -> list[Value]:
        return self.operands[:3]

    def verify(self) -> None:
        self.require(self.index.dtype.is_integer and _types(self.controls) == [self.index.type] * 3, "wrong bounds")
        lists = self.initial, self.body.arguments[1:], self.body.results
        self.require(all(_types(values) == _types(self.results) for values in lists), "carried values differ")


class While(Loop):
    """It goes on while its first carried value is true. The index counts the steps."""

    kind = "while"
    initial = Operands()

    @property
    def controls(self) -> list[Value]:
        return self.body.arguments[1:2]

    def verify(self) -> None:
        self.require(_types(self.controls) == [TileType(bool_)], "wrong condition")
        lists = self.initial, self.body.arguments[1:], self.body.results
        self.require(all(_types(values) == _types(self.results) for values in lists), "carried values differ")


class If(ControlFlow):
    """At thread level it may diverge."""

    kind, region_count = "if", 2
    condition = Operand(bool_)
    rare: int | None = None  # the number of a region that seldom runs

    @property
    def controls(self) -> list[Value]:
        return self.operands

    def flows(self) -> Iterator[tuple[Value, Value]]:
        for region in self.regions:
            yield from zip(region.results, self.results, strict=True)

    def verify(self) -> None:
        self.require(not self.condition.shape, "wrong condition")
        self.require(all(_types(region.results) == _types(self.results) for region in self.regions), "results differ")


def is_rare(owner: Op, region: Region) -> bool:
    return isinstance(owner, If) and owner.rare is not None and owner.regions[owner.rare] is region


class PerRow(ControlFlow):
    """Its region takes the number of a row of a gathered tile. Its results have a value for each row.

    Only that tile's copy reads them, or another of these, which hands them to its region.
    """

    kind, level, region_count = "per_row", Level.SCHEDULED, 1
    earlier = Operands()
    rows: int

    @property
    def controls(self) -> list[Value]:
        return self.operands

    def flows(self) -> Iterator[tuple[Value, Value]]:
        return zip(self.regions[0].results, self.results, strict=True)


class OverTiles(Op):
    """Its region's arguments are where a tile starts: 0, step, ... below the extent, along each axis."""

    region_count = 1
    extents = Operands()
    steps: tuple[int, ...]

    @property
    def starts(self) -> list[Value]:
        return self.regions[0].arguments

    def verify(self) -> None:
        self.require(len(self.extents) == len(self.steps) == len(self.starts), "wrong number of axes")
        self.require(not self.regions[0].results, "a grid has no results")


class Grid(OverTiles, Repeating):
    """It runs every tile, in any order. A kernel has at most one, at the top level."""

    kind = "grid"


class Ahead(OverTiles):
    """It runs for the tile `distance` places after the block's own, if there is one."""

    kind, level = "ahead", Level.SCHEDULED
    distance: int


class Roles(Op):
    """One thread of the producer runs the first region, and the warps that compute run the second."""

    kind, level, region_count = "roles", Level.SCHEDULED, 2

    @property
    def producer(self) -> Region:
        return self.regions[0]

    @property
    def consumer(self) -> Region:
        return self.regions[1]
