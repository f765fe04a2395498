"""What the scheduled level adds to the tile level (`kinds.py`). Every tile now has a layout.

Registers and shared memory
    convert(x; scratch_only)         the same tile in another layout
    to_shared(x; buffer, for_wgmma)  writes a tile to shared memory
    from_shared(shared)              reads one back
    transpose(shared)                the same bytes, with the axes swapped
    block(access)                    a product's operand that stays in global memory, read a fragment at a time
    dot(...; engine)                 "wgmma", "mma" or "fma". x may be in registers, and either may be shared or a block
    Movement kinds and `convert` have `renaming`: for each register of the result, the register of the operands that
    holds it. Without one, they exchange elements through the scratch area.

Asynchronous copies
    stream(access; transport, extents)    a load into shared memory, until `form_rings` splits it into:
    fill(; ring) {copy(access; tile, ...)}    waits for the ring's next slot to be free, and starts copies into it
                                     A copy's `steady` axes are those along which its loop does not move it
    commit_copies()                  closes a `cp.async` group
    ring_wait(; ring) -> shared...   waits for the oldest slot to be full
    patch(shared, count; axis)       zeroes all from `count` on, where a span ends sooner than its tensor map
    ring_release(; ring)             frees the oldest slot
    store(access; extents, staging)  goes through shared memory and TMA
    ahead(*extents; steps, distance) {starts}    runs its region for the tile `distance` places on, if there is one
    prefetch(access)                 asks L2 for what a load will read

Synchronisation
    dot_wait(*values; pending, reads, after_work) -> values    at most `pending` wgmma products are still in flight
    barrier()                        among the warps that compute
    roles() {producer} {consumer}    one thread runs the first region, and the warps that compute run the second

`Program.attrs` has `warps`, `cluster` (blocks along each grid axis), `producer`, `scratch` and `shared_bytes`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from emmy.ir.core import Op, Program, Region, Value
from emmy.ir.types import SharedType

BARRIER_BYTES = 8


class RegisterSplit(NamedTuple):
    """For each thread. The last two must fit in what the first allocates, or setmaxnreg waits for ever."""

    entry: int
    producer: int
    compute: int


_SPLITS = {8: RegisterSplit(168, 40, 232), 12: RegisterSplit(128, 32, 160)}  # by the warps that compute
_SPLIT_FOR_SMALL_PRODUCTS, _SMALL_PRODUCTS = RegisterSplit(168, 56, 224), 32


def register_split(program: Program) -> RegisterSplit | None:
    """None where all threads keep what they had at entry."""
    warps = program.attrs["warps"]
    if not program.attrs["producer"]:
        return None
    if warps == 8 and all(dot.result.type.layout.registers < _SMALL_PRODUCTS for dot in program.ops("dot")):
        return _SPLIT_FOR_SMALL_PRODUCTS
    return _SPLITS.get(warps)


@dataclass(eq=False)
class Buffer:
    """A range of shared memory. `allocate` sets its offset."""

    bytes: int
    offset: int = 0

    def overlaps(self, other: "Buffer") -> bool:
        return self.offset < other.offset + other.bytes and other.offset < self.offset + self.bytes

    def __str__(self) -> str:
        return f"bytes {self.offset}..{self.offset + self.bytes}"


@dataclass(eq=False)
class Ring:
    """Slots that copies fill in turn. A slot holds one of each of `tiles`."""

    name: str
    transport: str  # "tma" or "cp_async"
    tiles: list[SharedType]
    runs_ahead: bool  # copies can start before the step that needs them
    multicast: tuple[tuple[int, ...], ...] = ()  # for each tile that is shared: the grid axes that it is shared along
    stages: int = 1
    offset: int = 0
    barriers: int = 0  # the offset of `stages` "full" mbarriers, and as many "empty" ones after them

    def is_like(self, other: "Ring") -> bool:
        return all(vars(self)[key] == vars(other)[key] for key in ("transport", "tiles", "runs_ahead", "multicast"))

    def tile_offset(self, number: int) -> int:
        return sum(aligned(tile.bytes, self.alignment) for tile in self.tiles[:number])

    @property
    def alignment(self) -> int:
        return max(map(alignment_of, self.tiles))

    @property
    def slot_bytes(self) -> int:
        return self.tile_offset(len(self.tiles))

    def __str__(self) -> str:
        return f"{self.name}({self.transport} × {self.stages})"


def rings_of(program: Program) -> list[Ring]:
    return list(dict.fromkeys(op.attrs["ring"] for op in program.ops("fill")))


def reuses_a_ring(region: Region) -> bool:
    rings = [op.attrs["ring"] for op in region.ops if op.kind == "ring_wait"]
    return len(set(rings)) < len(rings)


def aligned(number: int, alignment: int) -> int:
    return -(-number // alignment) * alignment


def alignment_of(tile: SharedType) -> int:
    """The swizzle works on address bits, so a tile starts where its pattern does."""
    return 8 * tile.width


def shared_type(like: Value, inner_axis: int) -> SharedType:
    row_bytes = like.shape[inner_axis] * like.dtype.bytes
    width = next((width for width in (128, 64, 32) if row_bytes % width == 0), 16)
    return SharedType(like.dtype, like.shape, inner_axis, width)


def shared_source(value: Value) -> Op | None:
    """The operation that put a value into shared memory, if it is there."""
    if not isinstance(value.type, SharedType):
        return None
    while op := value.made_by("transpose"):
        value = op.operands[0]
    return value.op


def memories_read(op: Op) -> list[Ring | Buffer]:
    """Where an operation's shared operands lie."""
    sources = filter(None, map(shared_source, op.operands))
    return [source.attrs.get("ring") or source.attrs["buffer"] for source in sources]


def box_rows(rows: int) -> int | None:
    """Rows for one TMA box: at most 256, and whole swizzle patterns where there are several boxes."""
    return rows if rows <= 256 else next((part for part in range(256, 0, -8) if rows % part == 0), None)


# A TMA store goes out in slabs of one warp's 16 rows, and each warp takes turns between two buffers.
SLAB_ROWS, SLABS_PER_WARP = 16, 2
