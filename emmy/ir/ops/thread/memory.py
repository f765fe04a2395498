"""Loads and stores between memory and registers."""

from typing import ClassVar

from emmy.ir.core import Operand, Operands
from emmy.ir.ops.thread.instruction import GlobalAccess, Instruction, vector, words
from emmy.ir.types import i32, i64

_WIDTHS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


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


class StoreRemote(Sized):
    """Into the shared memory of the cluster's block with that rank, whose mbarrier counts the bytes."""

    kind, space, needs = "st.async", "shared::cluster", "clusters"
    address, barrier, rank, values = Operand(i32), Operand(i32), Operand(i32), Operands(i32)

    @property
    def ptx_version(self) -> int:
        return 81

    def spell(self, r: list[str], x: list[str]) -> str:
        find = f"mapa.shared::cluster.u32 far, {x[0]}, {x[2]}; mapa.shared::cluster.u32 full, {x[1]}, {x[2]};"
        name = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{_WIDTHS[self.bytes]}"
        return f"{{ .reg .b32 far, full; {find} <guard>{name} [far+{self.offset}], {words(x[3:])}, [full]; }}"


class StoreShared(WordStore):
    kind, space = "st.shared", "shared"
    address, values = Operand(i32), Operands(i32)


class PrefetchL2(GlobalAccess):
    kind, ptx = "prefetch.l2", "prefetch.global.L2 [{x[0]}+{offset}];"
    address = Operand(i64)
    offset: int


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
