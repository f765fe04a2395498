"""What every machine instruction has. A thread program holds these, `const`, `for`, `if` and scalar arithmetic.

Shared addresses are i32 and global ones i64. A "word" is an i32 of raw bits.
"""

from typing import ClassVar

from emmy.ir.core import Level, Op, Value


class Instruction(Op):
    """A guarded one has a bool as its last operand, and does nothing in threads where that is false.

    If it has results, one value for each stands before the guard: what those threads get.
    """

    level = Level.THREAD
    ptx: ClassVar[str | None] = None  # {r[i]} is a result, {x[i]} an operand, and any other name an attribute
    needs: ClassVar[str | None] = None  # a capability of the target
    in_place: ClassVar[bool] = False  # the first operands are updated in their registers, and come back as the results
    is_heavy: ClassVar[bool] = False  # a loop with one of these gains nothing from unrolling
    guarded: bool = False

    @property
    def ptx_version(self) -> int:
        """The lowest that has it, where some target's own is lower."""
        return 0

    @property
    def own_operands(self) -> list[Value]:
        return self.operands[: -1 - len(self.results)] if self.guarded else self.operands

    def spell(self, r: list[str], x: list[str]) -> str:
        """Its PTX, given the names of its results and operands."""
        assert self.ptx is not None
        return self.ptx.format(r=r, x=x, **self.attributes)


class Builtin(Instruction):
    """LLVM has its own way to say it."""


class GlobalAccess(Instruction):
    """One operand is an address in an array, or that of an array's tensor map."""

    address_operand: ClassVar[int] = 0
    writes: ClassVar[bool] = False


def vector(registers: list[str]) -> str:
    return "{" + ", ".join(registers) + "}"


def words(registers: list[str]) -> str:
    return vector(registers) if len(registers) > 1 else registers[0]
