"""Matrix products, and the wait for those that are asynchronous."""

from collections.abc import Sequence
from typing import Literal

from emmy.errors import EmmyError
from emmy.ir.core import Effect, Level, Op, Operand, Operands, Value
from emmy.ir.gradient import Differentiable, Gradients, Tile, gradient_dtype, is_finite
from emmy.ir.machine import ProductInstruction
from emmy.ir.ops.memory import Load
from emmy.ir.ops.movement import Reshape, Slice, Transpose
from emmy.ir.shared import Buffer, Ring
from emmy.ir.types import FP8, SharedType, bf16, f16, f32, i8, i32, u8

Accumulation = Literal["fp32", "fp16", "hybrid"]


class Dot(Differentiable):
    """acc + x[:, k] @ y[k, :] over `k_range`, in order along k. A last short step is filled up with zeros.

    "fp32" and "fp16" sum in that type. "hybrid" sums each `promote_every` values of k from zero as "fp16" does, and
    adds that to an f32 `acc`. So does "fp32", from f32 sums, where the instruction loses bits. Integers are summed
    exactly, into an i32 `acc`.

    The tracer leaves None where the options decide. A bare product has zeros for `acc`.
    """

    kind, effect, result_count = "dot", Effect.PURE, 1
    x, y, acc = Operand(), Operand(), Operand()
    scales = Operands()  # none, or [M, K / group] and [K / group, N]. With them, a u8 factor is two e2m1 along k.
    accumulate: Accumulation | None
    promote_every: int | None = None
    k_range: tuple[int, int]
    is_tested: bool = False  # each chunk is tested for overflow
    chosen: ProductInstruction | None = None  # from `select_products` on

    @property
    def instruction(self) -> ProductInstruction:
        assert self.chosen is not None
        return self.chosen

    @property
    def factors(self) -> list[Value]:
        return self.operands[:2]

    @property
    def spreads_infinity(self) -> Sequence[Value]:
        return [self.acc]

    def verify(self) -> None:
        x, y, acc, *scales = self.operands
        is_pair = {x.dtype, y.dtype} in ({*FP8}, {i8, u8})
        self.require(
            is_pair or (x.dtype is y.dtype and x.dtype in (f16, bf16, f32, *FP8, i8, u8)), "wrong operand dtypes"
        )
        allowed = (f16, f32) if x.dtype.is_float or scales else (i32,)
        self.require(acc.type == self.result.type and acc.dtype in allowed, "wrong accumulator")
        self.require(len(scales) in (0, 2), "wrong number of scales")
        if not any(isinstance(value.type, SharedType) for value in self.factors):  # shared tiles are padded
            self.require(x.shape[1] == y.shape[0] and acc.shape == (x.shape[0], y.shape[1]), "wrong shapes")
        begin, end = self.k_range
        self.require(0 <= begin < end <= x.shape[1], "wrong k_range")
        if (row := self.chosen) is not None:
            sums = acc.dtype if self.accumulate == "fp32" else f16
            self.require(row.factors == (x.dtype, y.dtype) and row.sums is sums, "wrong instruction")
            self.require(begin % row.k == 0 and (row.scales or not scales), "wrong instruction")
            if acc.type.layout is not None:
                self.require(x.type.memory in row.left and y.type.memory in row.right, "an operand is out of reach")

    def gradient(self, grad: Tile, found: Gradients) -> None:
        if self.scales:
            raise EmmyError(
                "a product with block scales has no gradient. Multiply the operands by their scales in bf16, or apply "
                "emmy.stop_gradient",
                self.location,
            )
        found.add(self.acc, grad)
        for side, own in enumerate(self.factors):
            if own in found.active:
                self._factor_gradient(side, grad, found)

    def _factor_gradient(self, side: int, grad: Tile, found: Gradients) -> None:
        own, other = self.factors[side], self.factors[1 - side]
        dtype, ks = gradient_dtype(self.x.dtype), slice(*self.k_range)
        factor = found.primal(other)[(ks, slice(None))[:: 1 - 2 * side]].to(dtype)
        seed, rows = found.factored(grad)
        if rows is not None and side:
            factor = found.where(rows == 0, 0.0, factor.to(f32) * rows).to(dtype)
        elif not _is_loaded(other):  # its padding may be NaN, where the gradient is zero
            factor = found.where((grad != 0).any(side, keepdims=True), factor, 0)
        left, right = (factor.T, seed.to(dtype)) if side else (seed.to(dtype), factor.T)
        if rows is not None and not side:
            return found.add(own, found.product(left, right, found.zeros(own.shape)) * rows)
        is_whole = self.k_range == (0, self.x.shape[1])
        if is_whole and (turn := own.made_by(Transpose)) and turn.axes == (1, 0) and turn in found.region.ops:
            own, left, right = turn.source, right.T, left.T
        if (cast := own.made_by("cast")) and cast in found.region.ops and cast.operands[0].dtype is f32:
            own = cast.operands[0]  # whose gradient so far can then start the sum
        if is_whole:
            found[own] = found.product(left, right, found.of(own))
        else:
            total = found.product(left, right, found.zeros((left.shape[0], right.shape[1])))
            found.add(own, found.placed(total, (slice(None), ks)[:: 1 - 2 * side], own.shape))


def _is_loaded(value: Value) -> bool:
    while op := value.made_by(Transpose, Reshape, Slice):
        value = op.source
    load = value.made_by(Load)
    return load is not None and is_finite(load.value)


class DotWait(Op):
    """Hands its operands on, once at most `pending` asynchronous products are still in flight."""

    kind, level, result_count, unprinted = "dot_wait", Level.SCHEDULED, None, ("reads",)
    values = Operands()
    pending: int
    reads: tuple[Ring | Buffer, ...] = ()  # what the products that end here have been reading
    after_work: bool = False  # arithmetic has run under them

    def verify(self) -> None:
        self.require([it.type for it in self.values] == [it.type for it in self.results], "results differ")
