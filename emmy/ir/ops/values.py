"""Operations that make a value from nothing, reductions, and those that only talk to the host."""

from typing import Any, Literal

from emmy.ir.core import Effect, Level, Op, Operand, Operands
from emmy.ir.gradient import Differentiable, Gradients, Tile
from emmy.ir.layout import Layout
from emmy.ir.types import ArrayType, TileType, bool_, f32, i32

_LARGEST_ONE_HOT = 1 << 13  # elements


class Const(Op):
    """A scalar."""

    kind, level, effect, result_count = "const", Level.ANY, Effect.PURE, 1
    constant: Any

    def verify(self) -> None:
        self.require(not self.result.shape and self.constant is not None, "no scalar")


class Dim(Op):
    """An array's length."""

    kind, effect, result_count = "dim", Effect.PURE, 1
    array = Operand()
    axis: int

    def verify(self) -> None:
        self.require(isinstance(self.array.type, ArrayType) and self.axis < len(self.array.shape), "no such axis")


class Iota(Op):
    """0, 1, ... n - 1."""

    kind, effect, result_count = "iota", Effect.PURE, 1

    def verify(self) -> None:
        self.require(len(self.result.shape) == 1 and self.result.dtype.is_integer, "no vector of integers")


class Reduce(Differentiable):
    """Drops an axis, in the tile's own dtype."""

    kind, effect, result_count = "reduce", Effect.PURE, 1
    source = Operand()
    axis: int
    combine: Literal["add", "max", "min"]

    def source_layout(self, result: Layout) -> Layout | None:
        return None

    def result_layout(self, source: Layout) -> Layout:
        return source.without_axis(self.axis)

    def verify(self) -> None:
        shape = self.source.shape
        self.require(self.result.shape == shape[: self.axis] + shape[self.axis + 1 :], "wrong shape")
        self.require(self.result.dtype is self.source.dtype is not bool_, "wrong dtype")
        self.require(self.combine in ("add", "max", "min"), "unknown combination")

    def gradient(self, grad: Tile, found: Gradients) -> None:
        kept = tuple(1 if axis == self.axis else length for axis, length in enumerate(self.source.shape))
        grad = grad.reshape(kept)
        if self.combine != "add":  # equals share it
            is_best = found.primal(self.source) == found.primal(self.result).reshape(kept)
            grad = found.where(is_best, grad / is_best.to(f32).sum(self.axis, keepdims=True), 0.0)
        found.add(self.source, grad)


class FoldRegisters(Op):
    """A reduction's first step. The axis keeps one position for each thread along it, with what that thread held."""

    kind, level, effect, result_count = "fold_registers", Level.SCHEDULED, Effect.PURE, 1
    source = Operand()
    axis: int
    combine: Literal["add", "max", "min"]


class Take(Differentiable):
    """As `numpy.take_along_axis`, with zero for an index outside the axis. The source's other axes may be 1 long."""

    kind, effect, result_count = "take", Effect.PURE, 1
    source, indices = Operand(), Operand()
    axis: int

    def verify(self) -> None:
        self.require(self.indices.dtype.is_integer and self.result.dtype is self.source.dtype, "wrong dtype")
        self.require(
            self.indices.shape == self.result.shape and len(self.source.shape) == len(self.result.shape), "wrong shape"
        )

    def gradient(self, grad: Tile, found: Gradients) -> None:
        """A sum in a fixed order, where a scatter would need atomics."""
        axis, length, indices = self.axis, self.source.shape[self.axis], found.primal(self.indices)
        before = (slice(None),) * axis
        if grad.size * length <= _LARGEST_ONE_HOT:
            hits = indices[*before, None] == found.positions(length, axis, grad.ndim + 1)
            return found.add(self.source, found.where(hits, grad[*before, None], 0.0).sum(axis + 1))

        def term(number: Tile) -> Tile:
            index, own = (it[*before, number][*before, None] for it in (indices, grad))
            return found.where(index == found.positions(length, axis, grad.ndim), own, 0.0)

        shape = (*grad.shape[:axis], length, *grad.shape[axis + 1 :])
        found.add(self.source, found.summed(grad.shape[axis], term, shape))


class Bincount(Differentiable):
    """For each position, the sum of the weights whose id it is, in no fixed order."""

    kind, effect, result_count = "bincount", Effect.PURE, 1
    ids, weights = Operand(), Operand()

    def verify(self) -> None:
        self.require(self.ids.dtype.is_integer and self.result.dtype is self.weights.dtype, "wrong dtype")
        self.require(self.weights.shape in ((), self.ids.shape) and len(self.result.shape) == 1, "wrong shape")

    def gradient(self, grad: Tile, found: Gradients) -> None:
        ids = found.primal(self.ids)
        found.add(self.weights, found.taken(grad, ids.reshape(-1), 0).reshape(ids.shape))


class Funnel(Op):
    """Each run of `width` registers of `low`, followed by the same run of `high`, gives `width` from `shift` on."""

    kind, level, effect, result_count = "funnel", Level.SCHEDULED, Effect.PURE, 1
    low, high, shift = Operand(), Operand(), Operand(i32)
    width: int


class AllFinite(Op):
    """One bool for the whole tile. It is a barrier too."""

    kind, effect, result_count = "all_finite", Effect.PURE, 1
    source = Operand()

    def verify(self) -> None:
        self.require(self.source.dtype.is_float and self.result.type == TileType(bool_), "wrong dtype")


class Print(Op):
    """`labels[i]` is the text before `values[i]`, and the last label ends the line."""

    kind = "print"
    values = Operands()
    labels: tuple[str, ...]

    def verify(self) -> None:
        self.require(len(self.labels) == len(self.values) + 1, "wrong number of labels")


class Check(Op):
    """It stands at the top level, and the host tests it before each launch."""

    kind = "check"
    condition = Operand(bool_)
    message: str
