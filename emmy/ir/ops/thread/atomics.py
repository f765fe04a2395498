"""Atomics. `combine` is an element-wise kind, "exch" or "cas"."""

from emmy.ir.core import Operand, Operands
from emmy.ir.ops.thread.instruction import GlobalAccess, vector
from emmy.ir.ops.thread.memory import Sized
from emmy.ir.types import DTYPES, DType, i32, i64


def _type(combine: str, dtype: DType) -> str:
    if combine not in ("add", "min", "max"):
        return f"b{dtype.bits}"
    if dtype.is_float:
        return "noftz." * (dtype.bits == 16) + dtype.name
    return f"{'s' if dtype.kind == 'int' and (combine != 'add' or dtype.bits < 64) else 'u'}{dtype.bits}"


class Atom(GlobalAccess):
    """It gives the old value. Where the card has no such atomic, it retries a compare-and-swap."""

    kind, result_count, writes = "atom", 1, True
    address, value, expected = Operand(i64), Operand(), Operands()
    combine: str
    dtype: str
    native: bool

    def spell(self, r: list[str], x: list[str]) -> str:
        dtype = DTYPES[self.dtype]
        if self.native:
            return f"atom.global.{self.combine}.{_type(self.combine, dtype)} {r[0]}, [{x[0]}], {', '.join(x[:0:-1])};"
        if dtype.bits > 8:
            bits = f"b{dtype.bits}"
            return _retried(bits, f"mov.b64 at, {x[0]};", self._update(dtype, "seen", x), f"mov.{bits} {r[0]}, old;")
        # On the word around it.
        find = f"and.b64 at, {x[0]}, -4; cvt.u32.u64 bit, {x[0]}; and.b32 bit, bit, 3; shl.b32 bit, bit, 3;"
        take = f"bfe.{'s32' if dtype.kind == 'int' else 'u32'} new, seen, bit, 8;"
        update = f"{take} {self._update(i32, 'new', x)} bfi.b32 new, new, seen, bit, 8;"
        return _retried("b32", find, update, f"bfe.u32 {r[0]}, old, bit, 8;")

    def _update(self, dtype: DType, old: str, x: list[str]) -> str:
        if self.combine == "exch":
            return f"mov.b{dtype.bits} new, {x[1]};"
        if self.combine == "cas":
            return f"setp.eq.b{dtype.bits} again, {old}, {x[2]}; selp.b{dtype.bits} new, {x[1]}, {old}, again;"
        if not dtype.is_float:
            return f"{self.combine}.{_type(self.combine, dtype)} new, {old}, {x[1]};"
        if self.combine == "add":  # bf16 has only an FMA before sm_90
            return f"mov.b16 new, 0x3F80; fma.rn.bf16 new, {old}, new, {x[1]};"
        return f"{self.combine}.NaN.{dtype} new, {old}, {x[1]};"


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


class Red(Sized, GlobalAccess):
    """An atomic with no result. It takes one element, or neighbours packed into words. Each is atomic by itself."""

    kind, space, writes = "red", "global", True
    address, values = Operand(i64), Operands()
    combine: str
    dtype: str

    @property
    def ptx_version(self) -> int:
        return 81 if len(self.own_operands) > 2 else 0  # for vectors

    def spell(self, r: list[str], x: list[str]) -> str:
        dtype, words = DTYPES[self.dtype], x[1:]
        type = _type(self.combine, dtype) + "x2" * (dtype.bits == 16 and self.bytes > 2)
        type, operand = (f"v{len(words)}.{type}", vector(words)) if len(words) > 1 else (type, words[0])
        return f"red.global.{self.combine}.{type} [{x[0]}+{self.offset}], {operand};"


class AddShared(Sized):
    kind, space = "red.shared", "shared"
    address, value = Operand(i32), Operand()
    dtype: str

    def spell(self, r: list[str], x: list[str]) -> str:
        return f"red.shared.add.{_type('add', DTYPES[self.dtype])} [{x[0]}+{self.offset}], {x[1]};"
