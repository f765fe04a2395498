"""Asynchronous copies: `cp.async` and TMA."""

from typing import Literal

from emmy.ir.core import Operand, Operands
from emmy.ir.ops.thread.instruction import GlobalAccess, Instruction, vector
from emmy.ir.types import i32, i64


class CpAsync(GlobalAccess):
    """It reads `count` bytes, and zeros fill the rest of `bytes`. `offset` is for the shared address."""

    kind, address_operand, is_heavy = "cp.async", 1, True
    destination, source, count = Operand(i32), Operand(i64), Operand(i32)
    offset: int
    bytes: int

    def spell(self, r: list[str], x: list[str]) -> str:
        cache = "cg" if self.bytes == 16 else "ca"
        return f"cp.async.{cache}.shared.global [{x[0]}+{self.offset}], [{x[1]}], {self.bytes}, {x[2]};"


class CpAsyncCommit(Instruction):
    kind, ptx = "cp.async.commit", "cp.async.commit_group;"


class CpAsyncWait(Instruction):
    kind, ptx = "cp.async.wait", "cp.async.wait_group {pending};"
    pending: int


class BulkCopyIn(Instruction):
    """A multicast has one more operand, last: a mask of the blocks that receive it."""

    needs = "tma"
    destination, source, barrier, rest = Operand(i32), Operand(i64), Operand(i32), Operands(i32)
    space: Literal["cta", "cluster"]
    multicast: bool

    def _spell(self, form: str, operands: str, mask: str) -> str:
        name = f"cp.async.bulk{form}.shared::{self.space}.global.mbarrier::complete_tx::bytes"
        if self.multicast:
            return f"{{ .reg .b16 mask; cvt.u16.u32 mask, {mask}; <guard>{name}.multicast::cluster {operands}, mask; }}"
        return f"{name} {operands};"


class TmaLoad(BulkCopyIn, GlobalAccess):
    """The source is a tensor map, and the box's coordinates follow the barrier."""

    kind, address_operand, is_heavy = "tma.load", 1, True

    @property
    def ptx_version(self) -> int:
        return 86 if self.space == "cta" else 0

    def spell(self, r: list[str], x: list[str]) -> str:
        coordinates = x[3:-1] if self.multicast else x[3:]
        operands = f"[{x[0]}], [{x[1]}, {vector(coordinates)}], [{x[2]}]"
        return self._spell(f".tensor.{len(coordinates)}d", operands, x[-1])


class BulkLoad(BulkCopyIn):
    """The number of bytes follows the barrier."""

    kind = "bulk.load"

    def spell(self, r: list[str], x: list[str]) -> str:
        return self._spell("", f"[{x[0]}], [{x[1]}], {x[3]}, [{x[2]}]", x[-1])


class TmaStore(GlobalAccess):
    kind, needs, address_operand, writes = "tma.store", "tma", 1, True
    source, tensor_map, coordinates = Operand(i32), Operand(i64), Operands(i32)

    def spell(self, r: list[str], x: list[str]) -> str:
        return f"cp.async.bulk.tensor.{len(x) - 2}d.global.shared::cta.bulk_group [{x[1]}, {vector(x[2:])}], [{x[0]}];"


class TmaCommit(Instruction):
    kind, ptx, needs = "tma.commit", "cp.async.bulk.commit_group;", "tma"


class TmaWaitRead(Instruction):
    kind, ptx, needs = "tma.wait_read", "cp.async.bulk.wait_group.read {pending};", "tma"
    pending: int


class PrefetchTensorMap(Instruction):
    kind, ptx, needs = "tensormap.prefetch", "prefetch.tensormap [{x[0]}];", "tma"
    tensor_map = Operand(i64)
