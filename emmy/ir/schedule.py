"""What the passes decide for a whole kernel."""

from dataclasses import dataclass, field
from typing import Literal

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
