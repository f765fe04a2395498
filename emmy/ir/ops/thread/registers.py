"""Instructions that touch no memory: where a thread is, conversions, and what a warp's lanes tell each other."""

from typing import Literal

from emmy.ir.core import Effect, Operand, Operands
from emmy.ir.machine import Rounding
from emmy.ir.ops.thread.instruction import Builtin, Instruction
from emmy.ir.types import f16, f32, i32, u16

SpecialRegister = Literal["tid.x", "ctaid.x", "ctaid.y", "nctaid.x", "cluster_ctarank"]


class Special(Builtin):
    kind, effect, result_count = "special", Effect.PURE, 1
    name: SpecialRegister


class SharedBase(Builtin):
    """The address of dynamic shared memory."""

    kind, effect, result_count = "shared_base", Effect.PURE, 1


class Zeros(Builtin):
    """The global address of that many zero bytes."""

    kind, effect, result_count = "zeros", Effect.PURE, 1
    bytes: int


class BeginTile(Builtin):
    """Tells the simulator that a step of the grid begins."""

    kind = "tile"
    number = Operand()


class Printf(Builtin):
    """It takes i64 for %lld, u64 for %llu and f32 for %g."""

    kind = "printf"
    values = Operands()
    format: str


class Pin(Instruction):
    """The same word. What follows from it stays where it is, so a rare path holds no registers outside itself."""

    kind, effect, result_count, ptx = "pin", Effect.ORDERED, 1, "mov.b32 {r[0]}, {x[0]};"
    word = Operand(i32)


class Pack(Instruction):
    kind, effect, result_count, ptx = "pack", Effect.PURE, 1, "mov.b32 {r[0]}, {{{x[0]}, {x[1]}}};"
    low, high = Operand(), Operand()


class Unpack(Instruction):
    """It gives the low half, and then the high one."""

    kind, effect, result_count, ptx = "unpack", Effect.PURE, 2, "mov.b32 {{{r[0]}, {r[1]}}}, {x[0]};"
    word = Operand(i32)


class RoundAndPack(Instruction):
    kind, effect, result_count, ptx = "cvt.pack", Effect.PURE, 1, "cvt.rn.{dtype}x2.f32 {r[0]}, {x[1]}, {x[0]};"
    low, high = Operand(f32), Operand(f32)
    dtype: str


class Fp8Conversion(Instruction):
    effect, result_count, needs = Effect.PURE, 1, "fp8_conversions"
    dtype: str

    @property
    def ptx_version(self) -> int:
        return 81


class RoundToFp8(Fp8Conversion):
    """It gives two codes in a u16."""

    kind, ptx = "cvt.fp8", "cvt.rn.satfinite.{dtype}x2.f32 {r[0]}, {x[1]}, {x[0]};"
    low, high = Operand(f32), Operand(f32)


class WidenFp8(Fp8Conversion):
    """It gives two f16 in a word."""

    kind, ptx = "cvt.from_fp8", "cvt.rn.f16x2.{dtype}x2 {r[0]}, {x[0]};"
    codes = Operand(u16)


class Paired(Instruction):
    """An addition, subtraction or multiplication of both 16-bit floats in a word."""

    kind, effect, result_count, ptx = "paired", Effect.PURE, 1, "{function}.rn.{dtype}x2 {r[0]}, {x[0]}, {x[1]};"
    left, right = Operand(i32), Operand(i32)
    function: str
    dtype: str


class PairedFma(Instruction):
    """x * y + z on both bf16 in a word. Before sm_90 it is the only arithmetic on them."""

    kind, effect, result_count, ptx = "paired.fma", Effect.PURE, 1, "fma.rn.bf16x2 {r[0]}, {x[0]}, {x[1]}, {x[2]};"
    x, y, z = Operand(i32), Operand(i32), Operand(i32)


class MaskAndFlip(Instruction):
    """(word & mask) ^ flips. With two constants, ptxas would make two instructions of it."""

    kind, effect, result_count, ptx = "lop3", Effect.PURE, 1, "lop3.b32 {r[0]}, {x[0]}, {x[1]}, {x[2]}, 0x6A;"
    word, mask, flips = Operand(i32), Operand(i32), Operand(i32)


class RoundToTf32(Instruction):
    kind, effect, result_count, ptx = "cvt.tf32", Effect.PURE, 1, "cvt.{rounding}.tf32.f32 {r[0]}, {x[0]};"
    value = Operand(f32)
    rounding: Rounding


class MixedAdd(Instruction):
    kind, effect, result_count, ptx = "add.mixed", Effect.PURE, 1, "add.rn.f32.f16 {r[0]}, {x[0]}, {x[1]};"
    needs = "mixed_add"
    half, single = Operand(f16), Operand(f32)


class Shuffle(Instruction):
    kind, effect, result_count, ptx = "shfl", Effect.ORDERED, 1, "shfl.sync.{mode}.b32 {r[0]}, {x[0]}, {x[1]}, 31, -1;"
    word, lane = Operand(i32), Operand(i32)
    mode: Literal["bfly", "idx"]


class Elect(Instruction):
    """True in one lane."""

    kind, effect, result_count, ptx, needs = "elect", Effect.ORDERED, 1, "elect.sync _|{r[0]}, -1;", "tma"


class SetMaxRegisters(Instruction):
    kind, ptx, needs = "setmaxnreg", "setmaxnreg.{change}.sync.aligned.u32 {count};", "warp_roles"
    change: Literal["inc", "dec"]
    count: int
