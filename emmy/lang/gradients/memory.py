"""What the backward kernels take beyond the forward one's arguments, and how they read and write it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from emmy.ir.access import Access, Index
from emmy.ir.core import Op, Value
from emmy.ir.ops import Dim, For, Load, Store, ThreadAccess
from emmy.ir.types import ArrayType, DType, TileType, bool_, i64
from emmy.lang.promotion import widened
from emmy.lang.tile import Tile
from emmy.lang.tracer import current

Kind = Literal["argument", "cotangent", "gradient", "tape", "shares", "steps", "layer"]


@dataclass(frozen=True)
class Need:
    """One parameter of a backward kernel.

    An argument, a cotangent and a gradient belong to a forward parameter. The scalars are the number of shares, the
    most steps of a loop, and the first layer of a load's partial sums. A tape is [step of the grid, step of `loop`,
    *shape], with one step where it has no loop. One with `sides` has no tiles, so that any can read it: it is as long
    as the grid along those two axes, which follow a step of each of the others.
    """

    kind: Kind
    of: Hashable = None
    dtype: DType = i64
    shape: tuple[int, ...] = ()
    loop: For | None = None
    sides: tuple[Value, ...] = ()


def parameter(name: str, dtype: DType, rank: int | None) -> Value:
    """The launch gives an array its real type."""
    return Value(TileType(dtype) if rank is None else ArrayType(dtype, (None,) * rank, None, 1, -1), name)


def tape_of(role: str, value: Value, loop: For | None = None, like: TileType | None = None) -> Need:
    type = like or value.type
    return Need("tape", (role, value), widened(type.dtype) if type.dtype.is_nibble else type.dtype, type.shape, loop)


def emit(op: ThreadAccess, access: Access) -> Op:
    op.spans, op.shape = access.spans, access.shape
    return current().op(op, access.operands(), [TileType(access.array.dtype, access.shape)] * (op.result_count or 0))


def read(access: Access) -> Tile:
    return Tile(emit(Load(spans=(), shape=()), replace(access, value=current().const(0, access.array.dtype))).result)


def write(access: Access, value: Tile, kind: type[ThreadAccess] = Store) -> None:
    emit(kind(spans=(), shape=()), replace(access, value=value.to(access.array.dtype)._read()))


def whole_tile(array: Value, place: Sequence[Tile], shape: tuple[int, ...]) -> Access:
    tracer = current()
    spans = [Index(tracer.const(0, i64), tracer.const(length, i64), axis) for axis, length in enumerate(shape)]
    always = tracer.const(True, bool_)
    return Access(array, always, always, (*(Index(it._read()) for it in place), *spans), shape)


def length_of(array: Value, axis: int) -> Value:
    return current().value(Dim(axis=axis), [array], TileType(i64))
