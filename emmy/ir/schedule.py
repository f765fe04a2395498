"""What the passes decide for a whole kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from emmy.ir.layout import LANES
from emmy.ir.machine import ProductInstruction
from emmy.ir.shared import Buffer


@dataclass(frozen=True)
class Role:
    """Warps that run a region of their own. Roles take the block's warps in order."""

    name: Literal["consumer", "producer"]
    warps: int
    registers: int | None = None  # for each thread, where setmaxnreg changes what it had at entry


@dataclass(frozen=True)
class TileOrder:
    """In which order blocks take the grid's tiles."""

    is_persistent: bool = False  # each block loops over tiles, in serpentine order; otherwise it has one
    group_rows: int = 1  # the last two axes go in bands of this many rows, column by column
    wave: int | None = None  # with stream-K, the blocks that run: pairs share the last wave's tiles, if they suffice

    def number_of(self, indices: Sequence[int], counts: Sequence[int]) -> int:
        """The place in this order of the tile with those indices."""
        number = int(np.ravel_multi_index(tuple(indices), tuple(counts)))
        if self.group_rows == 1:
            return number
        (row, column), (rows, columns) = indices[-2:], counts[-2:]
        band, below = divmod(row, self.group_rows)
        height = min(rows - (row - below), self.group_rows)
        return number - below * columns - column + (columns - 1 - column if band % 2 else column) * height + below


def band_rows(strides: Sequence[int], at_once: int) -> int:
    """Tiles that run at one time should cover a square of the last two axes: it shares the most operands in L2."""
    if len(strides) < 2 or min(strides[-2:]) == 1:
        return 1
    return 1 << max(0, round(math.log2(at_once * strides[-1] / strides[-2]) / 2))


def shared_tiles(total: Any, wave: int) -> Any:
    """How many of the last tiles stream-K shares."""
    return total % wave * (total % wave <= wave // 2)


@dataclass
class Schedule:
    roles: list[Role] = field(default_factory=list)  # the consumer, which computes, comes first
    entry_registers: int | None = None  # for each thread, where the roles change them
    order: TileOrder = TileOrder()
    cluster: tuple[int, ...] = ()  # blocks along each of the grid's axes
    parts: int = 1  # blocks that share each tile's loops, along the grid's first axis
    has_products: bool = False
    sums_in_f16: bool = False  # in some product. Then all are made by single warps, as on the cards that it is for.
    tiled_for: ProductInstruction | None = None  # sums are tiled so that a warpgroup can make them with this
    prefers_whole_rows: bool = False  # and otherwise so that a row stays within one warp
    scratch: Buffer = field(default_factory=lambda: Buffer(0))  # for exchanges between threads
    shared_bytes: int = 0

    @property
    def warps(self) -> int:
        """Those that compute."""
        return self.roles[0].warps

    @property
    def producer(self) -> Role | None:
        return next((role for role in self.roles if role.name == "producer"), None)

    @property
    def threads(self) -> int:
        return LANES * sum(role.warps for role in self.roles)
