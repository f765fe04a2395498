"""Does 64-bit index arithmetic in 32 bits where the ranges prove that the same, and makes divisions cheap."""

from dataclasses import replace

from emmy.ir.core import Op, Region, Value
from emmy.ir.facts import Facts
from emmy.ir.ops import ArrayOp, Dim, Elementwise, For, Grid, Iota, Move
from emmy.ir.program import Program
from emmy.ir.types import TileType, i32, i64
from emmy.passes.context import Context
from emmy.passes.simplify import Simplifier, simplify

# Loops keep room for the pipeline to look some steps past their end.
_LOOP_BOUND, _LOOP_STEP = 3 << 29, 1 << 22


def narrow(program: Program, context: Context) -> None:
    _Narrower(program).run()
    simplify(program, context)


class _Narrower(Simplifier):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        facts = Facts(program)
        # Decided on the program as it was, since the values that replace these have no facts.
        self.fitting = {op for op in program.body.walk() if _fits(op, facts)}
        divisions = program.ops("floordiv", "mod")
        self.unsigned = {op for op in divisions if all(facts[value].low >= 0 for value in op.operands)}
        self.by_zero = {op for op in self.unsigned if facts[op.operands[1]].low == 0}
        self.short = {value for value, fact in facts.known.items() if fact.fits(i32)}

    def rewrite(self, op: Op) -> list[Value]:
        if op.kind in ("floordiv", "mod"):
            self.cheapen_division(op)
        if isinstance(op, ArrayOp):
            op.positions = map(_unwidened, op.positions)
        if op not in self.fitting:
            return super().rewrite(op)
        if isinstance(op, For):
            op.start, op.stop, op.step = (self.cast(bound, i32) for bound in op.controls)
            return super().rewrite(op)
        operands = [self.cast(value, i32) if _is_wide(value) else value for value in op.operands]
        type = replace(op.result.type, dtype=i32) if _is_wide(op.result) else op.result.type
        (result,) = super().rewrite(op.unbound().bind(operands, [type]))
        return [self.cast(result, op.result.dtype)]

    def enter(self, op: Op, region: Region) -> None:
        count = len(region.arguments) if isinstance(op, Grid) else int(isinstance(op, For) and op in self.fitting)
        for number, old in enumerate(region.arguments[:count]):
            if old in self.short:
                region.arguments[number] = new = Value(TileType(i32), old.name)
                self.depth[new] = self.depth[old]
                self.replaced[old] = self.cast(new, old.dtype)

    def cheapen_division(self, op: Op) -> None:
        x, y = op.operands
        quotient = op.kind == "floordiv"
        if y.constant is not None and y.constant > 0 and y.constant.bit_count() == 1:
            op.kind = "shr" if quotient else "and"
            op.operands = [x, self.const(y.constant.bit_length() - 1 if quotient else y.constant - 1, y.dtype)]
        elif op in self.unsigned:
            op.kind = "udiv" if quotient else "urem"
            if op in self.by_zero:  # which gives 0
                op.operands = [self.apply("select", self.apply("eq", y, 0), 0, x), self.apply("max", y, 1)]


def _is_wide(value: Value) -> bool:
    return isinstance(value.type, TileType) and value.dtype is i64


def _fits(op: Op, facts: Facts) -> bool:
    if isinstance(op, For):
        start, stop, step = (facts[bound] for bound in op.controls)
        inside = min(start.low, stop.low) >= -_LOOP_BOUND and max(start.high, stop.high) <= _LOOP_BOUND
        return _is_wide(op.start) and inside and step.fits(i32) and step.high <= _LOOP_STEP
    if not isinstance(op, Elementwise | Move | Dim | Iota) or op.kind == "bitcast":
        return False
    wide = [value for value in (*op.operands, *op.results) if _is_wide(value)]
    return bool(wide) and all(facts[value].fits(i32) for value in wide)


def _unwidened(value: Value) -> Value:
    if value.constant is not None:
        return value
    op = value.made_by("cast")
    return op.operands[0] if op and value.dtype is i64 and op.operands[0].dtype is i32 else value
