"""What a row of `emmy/hardware` says of a product or a copy instruction. An operation holds the row chosen for it."""

from dataclasses import dataclass
from typing import Literal

from emmy.ir.types import DType, Memory, f16, u8

Rounding = Literal["rn", "rna"]  # to nearest, with ties to even or away from zero
Offsets = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class TensorCore:
    """The arithmetic of one fused block, d = c + a sum of products."""

    products: int
    fraction_bits: int
    lowest_exponent_f32: int
    lowest_exponent_f16: int
    kept_bits: int = 23  # of an f32 result's fraction


@dataclass(frozen=True)
class BlockScales:
    """Each `group` values along k, of each row of a and each column of b, share a scale."""

    dtype: DType
    group: int


@dataclass(frozen=True, repr=False)
class ProductInstruction:
    """d[m, n] = a[m, k] @ b[k, n] + c[m, n]. The sums lie in the fragments of `layout.WarpTiling`."""

    name: str
    format: str  # of the operands, as PTX spells it
    operands: DType
    sums: DType
    m: int
    n: range
    k: int
    warps: int  # that issue it together
    left: frozenset[Memory]
    right: frozenset[Memory]
    arithmetic: TensorCore | None  # None for one FMA for each k
    transposes: bool = True  # it reads shared tiles that are not K-major as fast as those that are
    is_asynchronous: bool = False  # it completes in groups, which are waited for
    rounding: Rounding | None = None  # how operands are first rounded to a `format` with fewer bits than they have
    sum_memory: Memory = Memory.REGISTERS
    needs: str | None = None  # a capability of the target
    other_operands: DType | None = None  # the right one's, where the two may differ
    scales: BlockScales | None = None  # a product that has none gives it ones
    stands_in: bool = False  # no warp has this arithmetic, so the warpgroup's instruction must take its place

    def __repr__(self) -> str:
        return f"{self.name}.{self.sums}.{self.format}" + (f".{self.scales.dtype}" if self.scales else "")

    @property
    def factors(self) -> tuple[DType, DType]:
        """The dtypes of the tiles. Those of FP4 are bytes of two values each, and `k` counts the bytes."""
        return self.operands, self.other_operands or self.operands

    @property
    def is_packed(self) -> bool:
        return self.operands is u8 and self.scales is not None

    @property
    def loses_bits(self) -> bool:
        """Whether its sums are short of f32, so that a long one must be promoted."""
        return self.sums is f16 or (self.arithmetic is not None and self.arithmetic.kept_bits < 23)

    @property
    def per_word(self) -> int:
        """Neighbours along k in one register. An 8-row *matrix* has one word in each lane, four lanes to a row."""
        return self.operands.count_in(4)

    @property
    def left_matrices(self) -> Offsets:
        """The row and k of each register of a warp's left fragment."""
        return (0, 0), (8, 0), (0, self.k // 2), (8, self.k // 2)

    @property
    def right_matrices(self) -> Offsets:
        """The column and k of each register of two right fragments side by side."""
        return (0, 0), (0, self.k // 2), (8, 0), (8, self.k // 2)

    @property
    def chains(self) -> bool:
        """Whether two neighbouring fragments of sums, packed in order, are one left fragment."""
        return Memory.REGISTERS in self.left and self.per_word == 2


@dataclass(frozen=True, repr=False)
class CopyInstruction:
    """An asynchronous copy between global and shared memory."""

    name: str
    source: Memory
    destination: Memory
    alignment: int  # of the address, the row pitch and the start of a row, in bytes
    completion: Literal["mbarrier", "groups"]
    has_tensor_map: bool = False  # one thread names a whole box; otherwise every thread copies its own pieces
    most_axes: int | None = None
    most_rows: int | None = None  # in one box
    rounding: Rounding | None = None  # by which it can turn f32 into TF32 on the way
    needs: str | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def has_mbarrier(self) -> bool:
        return self.completion == "mbarrier"

    def box_rows(self, rows: int) -> int | None:
        """Those of one box: whole swizzle patterns, where a tile takes several."""
        if self.most_rows is None or rows <= self.most_rows:
            return rows
        return next((part for part in range(self.most_rows, 0, -8) if rows % part == 0), None)
