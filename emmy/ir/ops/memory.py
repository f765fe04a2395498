"""Accesses to arrays."""

from typing import Any, ClassVar

from emmy.ir.access import Access, Index
from emmy.ir.core import Effect, Level, Op, Operand, Operands, Value
from emmy.ir.layout import Layout
from emmy.ir.machine import CopyInstruction
from emmy.ir.shared import Buffer
from emmy.ir.types import ArrayType, bool_


class ArrayOp(Op):
    """It keeps an `Access` in its operands: for each of the array's axes a position, or a span's start and limit."""

    unprinted: ClassVar[tuple[str, ...]] = ("spans", "shape", "extents")
    array, value, mask, positions = Operand(), Operand(), Operand(bool_), Operands()
    spans: tuple[int | None, ...]  # for each of the array's axes, the tile's axis that its span lies along
    shape: tuple[int, ...]

    @property
    def access(self) -> Access:
        positions = iter(self.positions)
        indices = tuple(
            Index(next(positions)) if axis is None else Index(next(positions), next(positions), axis)
            for axis in self.spans
        )
        return Access(self.array, self.value, self.mask, indices, self.shape)

    @property
    def alias_group(self) -> int:
        return int(self.array.type.alias_group)

    def verify(self) -> None:
        access = self.access
        self.require(isinstance(access.array.type, ArrayType), "no array")
        self.require(len(access.indices) == len(access.array.shape), "wrong number of indices")
        self.require(access.value.dtype is access.array.dtype, "wrong dtype")
        self.require(all(value.dtype.is_integer for value in access.operands()[3:]), "an index is no integer")
        self.require(all(value.shape in ((), access.shape) for value in self.operands[1:]), "wrong shape")
        self.require(not any(index.is_gather for index in access.indices if index.limit), "a span starts at a tile")
        tiles = [value for value in self.results if value.is_register_tile]
        self.require(all(value.shape == access.shape for value in tiles), "wrong result shape")


class ThreadAccess(ArrayOp):
    """Each thread makes it for the elements that it holds."""

    layout: Layout | None = None

    @property
    def vector_width(self) -> int:
        return self.access.vector_width(self.layout)


class Read(ArrayOp):
    """What it gives depends on the array's elements."""


class Write(ThreadAccess):
    """It stands inside the grid."""

    by_owner: bool = False  # all blocks of a cluster come to it, and each warp's share is written by one of them


class Boxed(ArrayOp):
    """It may go through a tensor map."""

    extents: list[Any] | None = None  # the map's length along each axis, as a formula


class Load(ThreadAccess, Read):
    kind, effect, result_count = "load", Effect.ORDERED, 1
    demands_tma: bool = False


class Store(Write, Boxed):
    """Which value wins among equal positions of one scatter is not defined."""

    kind = "store"
    staging: Buffer | None = None  # where it goes through shared memory and TMA


class Atomic(Write, Read):
    """Combines each element with the array's, indivisibly. It gives the old values, and zero where none takes part."""

    result_count = 1
    combine: ClassVar[str]  # an element-wise kind, "exch" or "cas"


class AtomicAdd(Atomic):
    kind, combine = "atomic_add", "add"


class AtomicMax(Atomic):
    kind, combine = "atomic_max", "max"


class AtomicMin(Atomic):
    kind, combine = "atomic_min", "min"


class AtomicAnd(Atomic):
    kind, combine = "atomic_and", "and"


class AtomicOr(Atomic):
    kind, combine = "atomic_or", "or"


class AtomicXor(Atomic):
    kind, combine = "atomic_xor", "xor"


class AtomicExchange(Atomic):
    kind, combine = "atomic_exchange", "exch"


class AtomicCas(Atomic):
    """It stores where the element has the bits of `expected`, which follows the positions."""

    kind, combine = "atomic_cas", "cas"

    @property
    def expected(self) -> Value:
        return self.operands[-1]


class Prefetch(ThreadAccess):
    """Asks L2 for what a load will read."""

    kind, level = "prefetch", Level.SCHEDULED


class Block(Read):
    """A product's operand that stays in global memory."""

    kind, level, effect, result_count = "block", Level.SCHEDULED, Effect.ORDERED, 1


class AsyncLoad(Read, Boxed):
    """From global into shared memory."""

    level = Level.SCHEDULED
    instruction: CopyInstruction
    piece_bytes: int | None = None  # that one thread copies at a time
    multicast: tuple[int, ...] = ()  # the grid's axes along which blocks share it
    to_tf32: bool = False
    gathers: bool = False  # its mask and some positions come from `per_row`


class Stream(AsyncLoad):
    """It gives a shared tile, until `form_rings` splits it into a copy and a wait."""

    kind, effect, result_count = "stream", Effect.ORDERED, 1


class Copy(AsyncLoad):
    """It stands in a `fill`, and starts to bring one tile of the slot."""

    kind = "copy"
    steady: tuple[int, ...]  # the array's axes along which its loop does not move it
