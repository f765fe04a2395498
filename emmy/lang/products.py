"""Matrix products. A batch of them is one product for each matrix."""

import math

from emmy.hardware.products import CHUNK_MULTIPLE, MX_SCALES, NV_SCALES
from emmy.ir.core import Value
from emmy.ir.ops import Accumulation, Dot, Transpose
from emmy.ir.types import FP8, DType, TileType, e2m1, e4m3, e8m0, f16, f32, i8, i32, u8
from emmy.lang.arithmetic import binary, fused_multiply_add, unary
from emmy.lang.bits import bitcast
from emmy.lang.movement import broadcast, common_shape, concatenate, constant_int, reshape, subscript, transpose
from emmy.lang.promotion import Operand, as_value, convert, dtype_of, float_dtype, shape_of
from emmy.lang.tracer import current, error

_BYTES_STEP = 32  # of k, in one instruction


class Terms:
    """A checked product, which can be traced into more than one accumulator."""

    def __init__(
        self,
        x: Operand,
        y: Operand,
        accumulate: Accumulation | None = None,
        promote_every: int | None = None,
        scales: tuple[Operand | None, Operand | None] = (None, None),
    ) -> None:
        left, right = shape_of(x), shape_of(y)
        if not {len(left), len(right)} <= {2, 3}:
            raise error(
                f"a product needs 2-D tiles, or 3-D ones for a batch, not shapes {left} and {right}: "
                "make a vector 2-D with [None, :] or [:, None], and merge batch axes with .reshape"
            )
        if left[-1] != right[-2]:
            raise error(
                f"shapes {left} and {right} cannot be multiplied: {left[-1]} is not {right[-2]}. Is a .T missing?"
            )
        self.x, self.y = _factors(as_value(x), as_value(y))
        self.accumulate, self.promote_every = accumulate, _period(self.x.dtype, dtype_of(x), accumulate, promote_every)
        self.shape, self.depth, self.batch = (left[-2], right[-1]), left[-1], common_shape(left[:-2], right[:-2])
        self.scales = [None if it is None else self._scale(as_value(it), n) for n, it in enumerate(scales)]
        self.is_exact = self.x.dtype.is_integer and all(it is None for it in scales)

    def added_to(self, acc: Value | None, dtype: DType = f32) -> Value:
        """`dtype` is that of the sum: f32, or i32 if the product is exact."""

        def one(number: int) -> Value:
            start, x, y, *scales = (it and _matrix(it, number) for it in (acc, self.x, self.y, *self.scales))
            assert x is not None and y is not None
            if x.dtype is e2m1 or any(scales):
                return self._scaled(x, y, scales, start)
            return self._sum(x, y, start, dtype, (0, self.depth))

        if not self.batch:
            return one(0)
        return concatenate([reshape(one(number), (1, *self.shape)) for number in range(*self.batch)], 0)

    def _scale(self, scale: Value, side: int) -> Value:
        name, own, shape = f"{'xy'[side]}_scale", self.shape[side], scale.shape or (1, 1)
        if not scale.dtype.is_float:
            raise error(f"{name} must be a float, not {scale.dtype}: for bytes of exponents, use .bitcast(emmy.e8m0)")
        across, along = shape[-2:][:: 1 - 2 * side] if len(shape) > 1 else (0, 1)
        if shape[:-2] not in ((), (1,), self.batch) or across not in (1, own) or self.depth % along:
            wanted = [own, f"{self.depth} / G"][:: 1 - 2 * side]
            raise error(
                f"{name} has shape {scale.shape}. It must be a scalar, or [{wanted[0]}, {wanted[1]}] with a scale for "
                f"every G values of k; its axis of {own} may be 1"
            )
        return reshape(scale, shape)

    def _sum(self, x: Value, y: Value, acc: Value | None, dtype: DType, ks: tuple[int, int]) -> Value:
        tracer, sums = current(), f32 if x.dtype.is_float else i32
        dot = Dot(accumulate=self.accumulate, promote_every=self.promote_every, k_range=ks)
        start = acc if acc and sums is dtype else tracer.splat(0, sums, self.shape)
        total = tracer.cast(tracer.value(dot, [x, y, start], TileType(sums, self.shape)), dtype)
        return binary("add", acc, total) if acc and sums is not dtype else total

    def _scaled(self, x: Value, y: Value, scales: list[Value | None], acc: Value | None) -> Value:
        tracer, is_fp4 = current(), x.dtype is e2m1
        groups = [self.depth // it.shape[1 - side] if it else 0 for side, it in enumerate(scales)]
        forms = {(it.dtype, group) for it, group in zip(scales, groups, strict=True) if it}
        for block in (MX_SCALES, NV_SCALES) if is_fp4 else (MX_SCALES,) if x.dtype in FP8 else ():
            if forms <= {(block.dtype, block.group)} and self.depth % (_BYTES_STEP << is_fp4) == 0:
                shapes = (self.shape[0], self.depth // block.group), (self.depth // block.group, self.shape[1])
                whole = [broadcast(it or tracer.const(1, block.dtype), n) for it, n in zip(scales, shapes, strict=True)]
                x, y = (_packed(x), transpose(_packed(transpose(y, (1, 0))), (1, 0))) if is_fp4 else (x, y)
                dot, start = Dot(accumulate="fp32", k_range=(0, x.shape[1])), acc or tracer.splat(0, f32, self.shape)
                return tracer.value(dot, [x, y, start, *whole], TileType(f32, self.shape))
        if is_fp4:  # as the instruction does, which reads e4m3 scales without their sign
            x, y = tracer.cast(x, f16), tracer.cast(y, f16)
            scales = [unary("abs", it) if it and it.dtype is e4m3 else it for it in scales]
        if not any(scales):
            return self._sum(x, y, acc, f32, (0, self.depth))
        return self._by_groups(x, y, [(side, it, groups[side]) for side, it in enumerate(scales) if it], acc)

    def _by_groups(self, x: Value, y: Value, scales: list[tuple[int, Value, int]], acc: Value | None) -> Value:
        """Each group's product is scaled and added in one FMA."""
        tracer, step = current(), math.gcd(*(group for _, _, group in scales))
        for k in range(0, self.depth, step):
            if step % _BYTES_STEP == 0:
                part = self._sum(x, y, None, f32, (k, k + step))
            else:
                ks = slice(k, k + step)
                part = self._sum(subscript(x, (slice(None), ks)), subscript(y, (ks,)), None, f32, (0, step))
            picks = [(it, (slice(None), slice(k // n, k // n + 1))[:: 1 - 2 * side]) for side, it, n in scales]
            scale, *other = (tracer.cast(subscript(it, index), f32) for it, index in picks)
            scale = binary("mul", scale, *other) if other else scale
            acc = fused_multiply_add(part, scale, acc) if acc else binary("mul", part, scale)
        assert acc is not None
        return acc


def _factors(x: Value, y: Value) -> list[Value]:
    """In dtypes that a product takes."""
    dtypes = x.dtype, y.dtype
    if all(dtype.is_integer and dtype.bits == 8 for dtype in dtypes):
        largest = math.prod(max(map(abs, dtype.limits)) for dtype in dtypes)
        if largest * x.shape[-1] <= i32.limits[1]:
            return [current().cast(it, i8) if it.dtype.is_nibble else it for it in (x, y)]
    elif set(dtypes) <= {*FP8} or set(dtypes) == {e2m1}:
        return [x, y]
    elif set(dtypes) <= {*FP8, e2m1}:
        return [current().cast(it, f16) for it in (x, y)]
    elif e8m0 in dtypes:
        raise error("e8m0 is for scales: pass it to emmy.mma as x_scale or y_scale, or convert it with .to(emmy.bf16)")
    elif x.dtype is not y.dtype:
        raise error(f"a product needs tiles of one dtype, not {x.dtype} and {y.dtype}: convert one with .to(dtype)")
    return [convert(factor, float_dtype(x)) for factor in (x, y)]


def _period(dtype: DType, given: DType, accumulate: Accumulation | None, promote_every: int | None) -> int | None:
    if accumulate == "hybrid" and dtype not in (f16, *FP8):
        raise error(
            f"emmy.mma_hybrid needs f16 tiles, or FP8 ones, not {given}: write `x @ y`, or convert with .to(emmy.f16)"
        )
    if promote_every is None:
        return None
    period, step = constant_int(promote_every, "promote_every"), CHUNK_MULTIPLE * f16.bits // dtype.bits
    if period < 1 or period % step:
        raise error(f"promote_every must be a positive multiple of {step}, such as 64, not {period}")
    return period


def _packed(x: Value) -> Value:
    """Two to a byte along the last axis: the bytes that it was read from, if it lies as they did."""
    origin, turns = x, 0
    while move := origin.made_by(Transpose):
        origin, turns = move.source, turns + (move.axes == (1, 0))
    return bitcast(x, u8) if turns % 2 or origin not in current().packed else current().packed[origin]


def _matrix(x: Value, number: int) -> Value:
    return x if len(x.shape) == 2 else subscript(x, (number % x.shape[0],))
