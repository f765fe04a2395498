"""Loops whose steps the blocks of a cluster share, and how the blocks' results meet."""

from collections.abc import Iterator
from typing import Literal

from emmy.ir.core import Effect, Level, Op, Operand, Operands, Region, Value
from emmy.ir.ops.control import ControlFlow
from emmy.ir.schedule import TileOrder
from emmy.ir.shared import Buffer

Among = Literal["all", "before", "after", "through", "own"]


class Parts(ControlFlow):
    """Runs its region for each part's number. A result has a value for each part, which only `combine_parts` reads."""

    kind, level, region_count = "parts", Level.TILE, 1
    count: int

    @property
    def body(self) -> Region:
        return self.regions[0]

    @property
    def controls(self) -> list[Value]:
        return []

    def flows(self) -> Iterator[tuple[Value, Value]]:
        return zip(self.body.results, self.results, strict=True)

    def verify(self) -> None:
        self.require([it.type for it in self.body.results] == [it.type for it in self.results], "results differ")


class LastPart(Op):
    """With stream-K: 1 in a tile that a pair of blocks share, and 0 in any other.

    At the tile level it takes the grid's starts and then its extents. Later it takes only the part's number.
    """

    kind, effect, result_count = "last_part", Effect.PURE, 1
    place = Operands()
    steps: tuple[int, ...]
    order: TileOrder


class CombineParts(Op):
    """Folds each value in order: over all parts, those before, after or through `part`, or that one alone."""

    kind, effect, result_count = "combine_parts", Effect.ORDERED, None
    part, values = Operand(), Operands()
    combines: tuple[str, ...]  # an element-wise kind for each value
    among: Among = "all"
    is_scattered: bool = False  # a warp's share of the result is right only in the block that stores it
    buffer: Buffer | None = None
    barriers: int = 0  # the offset of its mbarriers

    def groups(self, warps: int, parts: int) -> int:
        """Of a block's threads, that each wait for their own results."""
        return -(-warps // parts) if self.is_scattered else 1

    def verify(self) -> None:
        self.require([it.type for it in self.values] == [it.type for it in self.results], "results differ")
        self.require(len(self.combines) == len(self.values), "wrong number of folds")
