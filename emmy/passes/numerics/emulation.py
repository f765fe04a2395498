"""Writes a product of 8-bit or 4-bit operands with 16-bit ones, which hold every value exactly."""

from emmy.hardware.products import warp_product
from emmy.hardware.targets import Target
from emmy.ir.builder import Builder
from emmy.ir.core import Region, Value
from emmy.ir.ops import Broadcast, Dot, Iota, Move, Reshape, Transpose
from emmy.ir.types import DType, TileType, bf16, e2m1, e8m0, f16, f32, i32, i64, u4, u8

_EXACT_DEPTH = 256  # so many products of bytes stay below 2^24


def widen_product(region: Region, dot: Dot, target: Target) -> DType:
    """Replaces it, and returns the operands' new dtype."""
    b = _Widener(location=dot.location)
    dtype = bf16 if dot.scales and dot.scales[0].dtype is e8m0 else f16
    if dot.scales:
        x = b.scaled(dot.x, dot.scales[0], dtype)
        y = b.turned(b.scaled(b.turned(dot.y), b.turned(dot.scales[1]), dtype))
        begin, end = 0, x.shape[1]
    else:
        (x, y), (begin, end) = (b.cast(factor, dtype) for factor in dot.factors), dot.k_range

    def product(acc: Value, ks: tuple[int, int]) -> Value:
        wide = Dot(accumulate="fp32", k_range=ks, chosen=warp_product(target, dtype.name, f32))
        return b.value(wide, [x, y, acc], acc.type)

    total = dot.acc
    if total.dtype is i32:
        for k in range(begin, end, _EXACT_DEPTH):
            part = product(b.splat(0, f32, total.shape), (k, min(k + _EXACT_DEPTH, end)))
            total = b.apply("add", total, b.cast(part, i32))
    else:
        product(total, (begin, end))
    b.region.ops[-1].take_results(dot)
    region.replace(dot, b.region.ops)
    return dtype


class _Widener(Builder):
    def moved(self, move: Move, x: Value, *shape: int) -> Value:
        return self.value(move, [x], TileType(x.dtype, shape))

    def turned(self, x: Value) -> Value:
        return self.moved(Transpose(axes=(1, 0)), x, *x.shape[::-1])

    def repeated(self, x: Value, count: int) -> Value:
        """Along a new last axis."""
        return self.moved(Broadcast(), self.moved(Reshape(), x, *x.shape, 1), *x.shape, count)

    def scaled(self, x: Value, scales: Value, dtype: DType) -> Value:
        """Both are [row, k]."""
        rows, depth = x.shape
        if x.dtype is u8:
            shifts = self.cast(self.apply("mul", self.value(Iota(), [], TileType(i64, (2,))), 4), u8)
            shifts = self.moved(Broadcast(), self.moved(Reshape(), shifts, 1, 1, 2), rows, depth, 2)
            nibbles = self.cast(self.apply("shr", self.repeated(x, 2), shifts), u4)
            x = self.apply("bitcast", self.moved(Reshape(), nibbles, rows, depth := 2 * depth), dtype=e2m1)
        sizes = self.cast(self.apply("abs", self.cast(scales, f32)), dtype)
        spread = self.moved(Reshape(), self.repeated(sizes, depth // scales.shape[1]), rows, depth)
        return self.apply("mul", self.cast(x, dtype), spread)
