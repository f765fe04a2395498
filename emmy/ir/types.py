"""The types of values."""

from __future__ import annotations

import enum
import math
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from emmy.errors import EmmyError

if TYPE_CHECKING:
    from emmy.ir.layout import Layout

_DTYPE_NAME = re.compile(
    r"(\w+\.)?((b?f|fp|b?float|u?int|[iu])\d+(_?e\dm\d\w*)?|e\dm\d|half|float|double|int|long|bool)"
)


class Format(NamedTuple):
    """A float of at most eight bits."""

    fraction_bits: int
    lowest_exponent: int  # of a normal number
    largest: float


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. There is one object for each, so compare with `is`."""

    name: str
    bits: int  # in memory
    kind: str  # "float", "int", "uint" or "bool"
    carrier: np.dtype  # holds this type's values on the host; NumPy has no bf16, so f32 carries it
    format: Format | None = None
    is_nibble: bool = False  # it has four bits. No array holds it, and a tile gives each element a byte.
    bytes: int = field(init=False)  # the fewest that hold one element

    def __post_init__(self) -> None:
        object.__setattr__(self, "bytes", self.bytes_for(1))

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        """`if a.dtype == np.float16:` would otherwise take the wrong branch without a word."""
        is_numpys = isinstance(other, np.dtype) or (isinstance(other, type) and issubclass(other, np.generic))
        is_pythons = any(other is kind for kind in (float, int, bool))
        is_a_name = isinstance(other, str) and _DTYPE_NAME.fullmatch(other)
        if is_numpys or is_pythons or is_a_name or (type(other).__module__, type(other).__name__) == ("torch", "dtype"):
            raise EmmyError(f"this dtype is emmy.{self}, and {other!r} is foreign: compare it with Emmy's own")
        return self is other

    __hash__ = object.__hash__

    def __reduce__(self) -> str:
        return "bool_" if self.kind == "bool" else self.name

    def bytes_for(self, count: int) -> int:
        return -(-count * self.bits // 8)

    def count_in(self, size: int) -> int:
        """How many elements fill that many bytes."""
        return 8 * size // self.bits

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow(self) -> bool:
        """Such values are only moved, converted and multiplied as matrices. Arithmetic widens them."""
        return self.format is not None or self.is_nibble

    @property
    def is_carried(self) -> bool:
        """Whether NumPy lacks it, so that host memory shows it as unsigned integers."""
        return self.is_float and self.carrier.itemsize != self.bytes

    @property
    def lowest_exponent(self) -> int:
        """That of a float's smallest normal number."""
        return self.format.lowest_exponent if self.format else int(np.finfo(self.carrier).minexp)

    @property
    def width(self) -> int:
        """The bits that a bitcast sees."""
        return 4 if self.is_nibble else self.bits

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest value of an integer or bool type."""
        if self.kind == "int":
            return -(1 << self.width - 1), (1 << self.width - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.width) - 1


f16 = DType("f16", 16, "float", np.dtype(np.float16))
bf16 = DType("bf16", 16, "float", np.dtype(np.float32))
f32 = DType("f32", 32, "float", np.dtype(np.float32))
i8 = DType("i8", 8, "int", np.dtype(np.int8))
u8 = DType("u8", 8, "uint", np.dtype(np.uint8))
i16 = DType("i16", 16, "int", np.dtype(np.int16))
u16 = DType("u16", 16, "uint", np.dtype(np.uint16))
i32 = DType("i32", 32, "int", np.dtype(np.int32))
u32 = DType("u32", 32, "uint", np.dtype(np.uint32))
i64 = DType("i64", 64, "int", np.dtype(np.int64))
u64 = DType("u64", 64, "uint", np.dtype(np.uint64))
bool_ = DType("bool", 8, "bool", np.dtype(np.bool_))
e4m3 = DType("e4m3", 8, "float", np.dtype(np.float32), Format(3, -6, 448.0))
e5m2 = DType("e5m2", 8, "float", np.dtype(np.float32), Format(2, -14, 57344.0))
e8m0 = DType("e8m0", 8, "float", np.dtype(np.float32), Format(0, -127, 2.0**127))
e2m1 = DType("e2m1", 8, "float", np.dtype(np.float32), Format(1, 0, 6.0), is_nibble=True)
i4 = DType("i4", 8, "int", np.dtype(np.int8), is_nibble=True)
u4 = DType("u4", 8, "uint", np.dtype(np.uint8), is_nibble=True)
FP8 = e4m3, e5m2
DTYPES = {dtype.name: dtype for dtype in (f16, bf16, f32, i8, u8, i16, u16, i32, u32, i64, u64, bool_)}
DTYPES |= {dtype.name: dtype for dtype in (e4m3, e5m2, e8m0, e2m1, i4, u4)}
ARRAY_DTYPES = {name: dtype for name, dtype in DTYPES.items() if not dtype.is_nibble}

MAX_TILES = 1 << 45  # what the hardware's grid holds, along two of its axes
SHORT_AXIS = 1 << 29  # a few such lengths can be added in 32 bits


class Memory(enum.Enum):
    """Where a value is held."""

    REGISTERS = "registers"
    SHARED = "shared memory"
    GLOBAL = "global memory"


@dataclass(frozen=True)
class TileType:
    """A tile, or a scalar where the shape is (). A scalar is the same in every thread above thread level."""

    memory: ClassVar[Memory] = Memory.REGISTERS
    dtype: DType
    shape: tuple[int, ...] = ()
    layout: Layout | None = None  # set at the scheduled level

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.dtype.bytes_for(self.size)

    def __str__(self) -> str:
        shape = f"[{', '.join(map(str, self.shape))}]" if self.shape else ""
        return f"{self.dtype}{shape}"


@dataclass(frozen=True)
class GlobalTileType:
    """A 2-D part of an array that stays where it is, for a product to read a fragment at a time."""

    memory: ClassVar[Memory] = Memory.GLOBAL
    dtype: DType
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"global<{self.dtype}[{', '.join(map(str, self.shape))}]>"


@dataclass(frozen=True)
class ArrayType:
    """What the signature says of an array argument. The stride of an axis of length 0 or 1 counts for nothing."""

    memory: ClassVar[Memory] = Memory.GLOBAL
    dtype: DType
    shape: tuple[int | None, ...]  # None where the length is known only at launch
    contiguous_axis: int | None  # the axis whose stride is one element
    alignment: int  # the largest power of two up to 16 that divides the address and every other stride, in bytes
    alias_group: int  # arguments whose memory may overlap have the same number
    forward_strides: bool = True  # every stride is positive, and below 2**40 bytes
    wide_offsets: bool = False  # some element lies 2**31 elements or more from the first
    long_axes: bool = False  # some length exceeds SHORT_AXIS

    def __str__(self) -> str:
        axes = [
            f"{'?' if length is None else length}{'*' * (axis == self.contiguous_axis)}"
            for axis, length in enumerate(self.shape)
        ]
        flags = "".join(f", {flag}" for flag in ("wide_offsets", "long_axes") if getattr(self, flag))
        flags += "" if self.forward_strides else ", any strides"
        return f"array<{self.dtype}[{', '.join(axes)}], align {self.alignment}, group {self.alias_group}{flags}>"


@dataclass(frozen=True)
class SharedType:
    """A 2-D tile in shared memory.

    It is cut along `inner_axis` into panels `width` bytes wide, stored one after the other, each row by row.
    A width of 32, 64 or 128 has the hardware's swizzle of that size; 16 has none.
    """

    memory: ClassVar[Memory] = Memory.SHARED
    dtype: DType
    shape: tuple[int, ...]
    inner_axis: int
    width: int

    @property
    def rows(self) -> int:
        """Rows in a panel. The swizzle repeats every eight."""
        return -(-self.shape[1 - self.inner_axis] // 8) * 8

    @property
    def panel_columns(self) -> int:
        return self.dtype.count_in(self.width)

    @property
    def panels(self) -> int:
        return -(-self.shape[self.inner_axis] // self.panel_columns)

    @property
    def panel_bytes(self) -> int:
        return self.rows * self.width

    @property
    def bytes(self) -> int:
        return self.panels * self.panel_bytes

    def __str__(self) -> str:
        axes = [f"{length}{'*' * (axis == self.inner_axis)}" for axis, length in enumerate(self.shape)]
        return f"shared<{self.dtype}[{', '.join(axes)}], swizzle {self.width}>"


Type = TileType | GlobalTileType | ArrayType | SharedType
