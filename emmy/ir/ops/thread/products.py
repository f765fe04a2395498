"""The tensor cores' instructions. `dtype` and `k` come from the product's row in `emmy/hardware`."""

from emmy.ir.core import Effect, Operands
from emmy.ir.ops.thread.instruction import Instruction, vector, words


def _spelt(dtype: str) -> tuple[str, str]:
    """The type of 32-bit sums, and those of the two operands."""
    return "s32" if dtype[1] == "8" else "f32", dtype if "." in dtype else f"{dtype}.{dtype}"


class Mma(Instruction):
    """It takes 4 words of A, 2 of B, and C. C and D are four f32 or i32, or two words of f16."""

    kind, effect, result_count, is_heavy = "mma", Effect.ORDERED, None, True
    registers = Operands()
    dtype: str
    k: int

    def spell(self, r: list[str], x: list[str]) -> str:
        (sums, types), operands = _spelt(self.dtype), ", ".join(map(vector, (r, x[:4], x[4:6], x[6:])))
        sums = sums if len(r) == 4 else "f16"
        return f"mma.sync.aligned.m16n8k{self.k}.row.col.{sums}.{types}.{sums} {operands};"

    @property
    def ptx_version(self) -> int:
        return 0 if not self.dtype.startswith("e") else 84 if len(self.results) == 4 else 87

    def verify(self) -> None:
        self.require(len(self.results) in (2, 4) and len(self.registers) == 6 + len(self.results), "wrong fragments")


class ScaledMma(Instruction):
    """It takes 4 words of A, 2 of B, 4 f32, and a word of scales for each operand, lowest byte first.

    A's scales come from lanes 4g and 4g + 1 for rows g and g + 8, and B's from lane 4g for column g.
    """

    kind, effect, result_count, is_heavy, needs = "mma.scaled", Effect.ORDERED, 4, True, "block_scales"
    registers = Operands()
    dtype: str
    scales: str

    def spell(self, r: list[str], x: list[str]) -> str:
        k, kind, count = (64, "mxf4", 2) if self.dtype.startswith("e2m1") else (32, "mxf8f6f4", 1)
        kind, count = ("mxf4nvf4", 4) if self.scales == "e4m3" else (kind, count)
        form = f"kind::{kind}.block_scale.scale_vec::{count}X.f32.{self.dtype}.f32.u{self.scales}"
        operands = ", ".join(map(vector, (r, x[:4], x[4:6], x[6:10])))
        return f"mma.sync.aligned.m16n8k{k}.row.col.{form} {operands}, {x[10]}, {{0, 0}}, {x[11]}, {{0, 0}};"

    @property
    def ptx_version(self) -> int:
        return 88  # which brought sm_120f

    def verify(self) -> None:
        self.require(len(self.registers) == 12, "wrong fragments")


class HoldsRegisters(Instruction):
    """Its results belong to the wgmma pipeline, so that LLVM cannot move a register's use across a fence or a wait."""

    needs, in_place, result_count = "wgmma", True, None
    registers = Operands()


class Wgmma(HoldsRegisters):
    """It takes n/2 sums, then A as a descriptor or 4 words, then B's descriptor.

    The results are in flight: only another wgmma may take them before a wait has covered their group.
    """

    kind, is_heavy = "wgmma", True
    dtype: str
    k: int
    scale_d: bool  # without it the old sums are not read
    trans_a: bool | None = None  # None where this form has no such flag
    trans_b: bool | None = None

    def spell(self, r: list[str], x: list[str]) -> str:
        *a, b = x[len(r) :]
        sums, types = _spelt(self.dtype)
        flags = [self.scale_d, *[1, 1] * (sums == "f32"), self.trans_a if len(a) == 1 else None, self.trans_b]
        name = f"wgmma.mma_async.sync.aligned.m64n{2 * len(r)}k{self.k}.{sums}.{types}"
        return f"{name} {vector(r)}, {words(a)}, {b}, {', '.join(str(int(it)) for it in flags if it is not None)};"

    @property
    def ptx_version(self) -> int:
        return 84 if self.dtype in ("s8.u8", "u8.s8") else 0

    def verify(self) -> None:
        self.require(len(self.registers) - len(self.results) in (2, 5), "wrong operands")


class WgmmaFence(HoldsRegisters):
    kind, ptx = "wgmma.fence", "wgmma.fence.sync.aligned;"


class WgmmaCommit(Instruction):
    kind, ptx, needs = "wgmma.commit", "wgmma.commit_group.sync.aligned;", "wgmma"


class WgmmaWait(HoldsRegisters):
    kind, ptx = "wgmma.wait", "wgmma.wait_group.sync.aligned {pending};"
    pending: int
