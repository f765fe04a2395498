"""Loads, stores and atomics between memory and registers."""

from typing import ClassVar

from emmy.ir.core import Operand, Operands
from emmy.ir.ops.thread.instruction import GlobalAccess, Instruction, vector, words
from emmy.ir.types import i32, i64

_WIDTHS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}
_ATOMIC_TYPES = {"f16": "noftz.f16", "bf16": "noftz.bf16", "f32": "f32", "i32": "s32", "u32": "u32", "i64": "s64"}


class Sized(Instruction):
    """It moves `bytes` at address + `offset`. Less than a word is zero-extended, or cut."""

    space: ClassVar[str]
    offset: int
    bytes: int


class WordLoad(Sized):
    result_count = None

    def spell(self, r: list[str], x: list[str]) -> str:
        return f"ld.{self.space}.{_WIDTHS[self.bytes]} {words(r)}, [{x[0]}+{self.offset}];"

    def verify(self) -> None:
        self.require(len(self.results) == -(-self.bytes // 4), "wrong number of words")


class WordStore(Sized):
    def spell(self, r: list[str], x: list[str]) -> str:
        return f"st.{self.space}.{_WIDTHS[self.bytes]} [{x[0]}+{self.offset}], {words(x[1:])};"

    def verify(self) -> None:
        self.require(len(self.own_operands) - 1 == -(-self.bytes // 4), "wrong number of words")


class LoadGlobal(WordLoad, GlobalAccess):
    kind, space = "ld.global", "global"
    address = Operand(i64)


class StoreGlobal(WordStore, GlobalAccess):
    kind, space, writes = "st.global", "global", True
    address, values = Operand(i64), Operands(i32)


class LoadShared(WordLoad):
    kind, space = "ld.shared", "shared"
    address = Operand(i32)


class LoadRemote(WordLoad):
    """From the shared memory of the cluster's block with that rank."""

    kind, space, needs = "ld.remote", "shared::cluster", "clusters"
    address, rank = Operand(i32), Operand(i32)

    def spell(self, r: list[str], x: list[str]) -> str:
        return f"{{ .reg .b32 far; mapa.shared::cluster.u32 far, {x[0]}, {x[1]}; <guard>{super().spell(r, ['far'])} }}"


class StoreShared(WordStore):
    kind, space = "st.shared", "shared"
    address, values = Operand(i32), Operands(i32)


class PrefetchL2(GlobalAccess):
    kind, ptx = "prefetch.l2", "prefetch.global.L2 [{x[0]}+{offset}];"
    address = Operand(i64)
    offset: int


class Atom(GlobalAccess):
    """It gives the old value. Where the card has no such atomic, it retries a compare-and-swap."""

    kind, result_count, writes = "atom", 1, True
    address, value = Operand(i64), Operand()
    combine: str
    dtype: str
    native: bool

    def spell(self, r: list[str], x: list[str]) -> str:
        if self.native:
            type = "u64" if (self.combine, self.dtype) == ("add", "i64") else _ATOMIC_TYPES[self.dtype]
            return f"atom.global.{self.combine}.{type} {r[0]}, [{x[0]}], {x[1]};"
        if self.dtype in ("i8", "u8"):  # on the word around it
            find = f"and.b64 at, {x[0]}, -4; cvt.u32.u64 bit, {x[0]}; and.b32 bit, bit, 3; shl.b32 bit, bit, 3;"
            take = f"bfe.{'s32' if self.dtype == 'i8' else 'u32'} new, seen, bit, 8;"
            update = f"{take} {self.combine}.s32 new, new, {x[1]}; bfi.b32 new, new, seen, bit, 8;"
            return _retried("b32", find, update, f"bfe.u32 {r[0]}, old, bit, 8;")
        bits = "b32" if self.dtype == "f32" else "b16"
        update = f"{self.combine}.NaN.{self.dtype} new, seen, {x[1]};"
        if self.combine == "add":  # bf16 has only an FMA before sm_90
            update = f"mov.b16 new, 0x3F80; fma.rn.bf16 new, seen, new, {x[1]};"
        return _retried(bits, f"mov.b64 at, {x[0]};", update, f"mov.{bits} {r[0]}, old;")


def _retried(bits: str, find: str, update: str, deliver: str) -> str:
    """What changes nothing is not written, which spares most contenders for a maximum.

    The result is delivered last, since LLVM may give it the register of an operand.
    """
    return (
        f"{{ .reg .b64 at; .reg .b32 bit; .reg .{bits} old, seen, new; .reg .pred again; <skip> {find} "
        f"ld.relaxed.gpu.global.{bits} old, [at]; RETRY: mov.{bits} seen, old; {update} "
        f"setp.ne.{bits} again, new, seen; @again atom.global.cas.{bits} old, [at], seen, new; "
        f"setp.ne.{bits} again, old, seen; @again bra RETRY; {deliver} SKIP: }}"
    )


class MatrixAccess(Instruction):
    """Of 1, 2 or 4 matrices of 8 × 16 bytes, each in one word of every lane."""

    address = Operand(i32)
    offset: int
    trans: bool


class LoadMatrix(MatrixAccess):
    kind, result_count = "ldmatrix", None

    def spell(self, r: list[str], x: list[str]) -> str:
        form = f"x{len(r)}{'.trans' * self.trans}"
        return f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {vector(r)}, [{x[0]}+{self.offset}];"


class StoreMatrix(MatrixAccess):
    kind, needs = "stmatrix", "tma"
    values = Operands(i32)

    def spell(self, r: list[str], x: list[str]) -> str:
        form = f"x{len(x) - 1}{'.trans' * self.trans}"
        return f"stmatrix.sync.aligned.m8n8.{form}.shared.b16 [{x[0]}+{self.offset}], {vector(x[1:])};"
