"""Quantised matrices inside a kernel: their tiles, and their products. The graph compiler's kernels use these too."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import emmy
from emmy import Array, DType, Span, Tile

Block = tuple[int | None, int | None]  # the rows and the k that share an entry. None is the whole axis.
ARRAYS = ("codes", "scales", "zeros", "minimums", "outer_scales", "outer_minimums")
# Registers for the sums and two steps of widened codes: of an SM's 64 Ki, and of the two threads that hold an output.
_MOST_REGISTERS, _MOST_FOR_AN_OUTPUT = 48 << 10, 2 * 168


class Codes(NamedTuple):
    """The arrays of a `QuantizedWeight`, or of a quantised input, with K last. `scales` may be a scalar, or None."""

    kind: str
    codes: Any
    scales: Any
    block: Block = (1, None)
    zero: int = 0  # where there are no `zeros`
    zeros: Any = None
    minimums: Any = None
    outer_scales: Any = None
    outer_minimums: Any = None
    outer_block: Block = (None, None)
    outer_divides: bool = False

    @property
    def arrays(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in ARRAYS)

    def holding(self, *arrays: Any) -> Codes:
        """The same format with other `arrays`. With none it is a constant, which a kernel takes beside them."""
        given: dict[str, Any] = dict.fromkeys(ARRAYS) | dict(zip(ARRAYS, arrays, strict=False))
        return self._replace(**given)

    def load(self, rows: Span, ks: Span) -> Tile:
        if self.kind not in ("int4", "fp4"):
            return self.codes[rows, ks]
        pairs = self.codes[rows, emmy.span(ks.start // 2, ks.size // 2)]
        return pairs.bitcast(emmy.u4 if self.kind == "int4" else emmy.e2m1)

    def dequantized(self, rows: Span, ks: Span) -> Tile:
        """In f32, as the format defines it."""
        values = self._levels(rows, ks, emmy.f32) * _repeated(self._scale(rows, ks).to(emmy.f32), ks.size)
        return values if self.minimums is None else values - _repeated(self._minimum(rows, ks), ks.size)

    def widened(self, rows: Span, ks: Span, dtype: DType) -> Tile:
        """An operand for a product in `dtype`. It lacks `row_factor`."""
        if self.has_row_scales:
            return self._levels(rows, ks, dtype)
        # Rounding a scale to 16 bits is lost in the error of 4-bit codes, but not in that of 8-bit ones.
        is_rounded = self.outer_scales is not None or self.scales.dtype is not dtype
        if (dtype is emmy.f32 and not self.defers_outer) or (is_rounded and self.kind in ("int8", "fp8")):
            return self.dequantized(rows, ks).to(dtype)
        scale = entries(self.scales, self.block, rows, ks) if self.defers_outer else self._scale(rows, ks)
        values = self._levels(rows, ks, dtype) * _repeated(scale.to(dtype), ks.size)
        return values if self.minimums is None else values - _repeated(self._minimum(rows, ks).to(dtype), ks.size)

    def row_factor(self, rows: Span) -> Tile | None:
        """What is the same along K, and so multiplies the finished sum: f32 [rows or 1, 1], or None."""
        if self.has_row_scales:
            return None if self.scales is None else self._scale(rows, emmy.span(0, 1)).to(emmy.f32)
        return self._with_outer(emmy.full((1, 1), 1.0), rows, emmy.span(0, 1)) if self.defers_outer else None

    @property
    def has_row_scales(self) -> bool:
        return self.block[1] is None and self.minimums is None

    @property
    def defers_outer(self) -> bool:
        """An e2m1 value times an e4m3 scale is exact in 16 bits, and the outer scale can wait for the sum."""
        is_exact = self.kind == "fp4" and self.scales.dtype is emmy.e4m3 and self.minimums is None
        return is_exact and self.outer_scales is not None and self.outer_block[1] is None

    def _levels(self, rows: Span, ks: Span, dtype: DType) -> Tile:
        codes = self.load(rows, ks)
        if self.zeros is not None:
            return codes.to(dtype) - _repeated(entries(self.zeros, self.block, rows, ks).to(dtype), ks.size)
        return (codes.to(emmy.i32) - self.zero if self.zero else codes).to(dtype)

    def _scale(self, rows: Span, ks: Span) -> Tile:
        scale = entries(self.scales, self.block, rows, ks)
        return scale if self.outer_scales is None else self._with_outer(scale, rows, ks)

    def _with_outer(self, scale: Tile, rows: Span, ks: Span) -> Tile:
        outer = entries(self.outer_scales, self.outer_block, rows, ks, fill=int(self.outer_divides))
        scale, outer = _paired(scale, outer, ks)
        return scale / outer if self.outer_divides else scale * outer

    def _minimum(self, rows: Span, ks: Span) -> Tile:
        minimum = entries(self.minimums, self.block, rows, ks).to(emmy.f32)
        if self.outer_minimums is None:
            return minimum
        minimum, outer = _paired(minimum, entries(self.outer_minimums, self.outer_block, rows, ks), ks)
        return minimum * outer


class Sum:
    """One tile of x @ weight.T. A plain input widens the weight, and `Codes` meet its codes as they are."""

    def __init__(
        self, x: Array | Codes, weight: Codes, rows: Span, cols: Span, *, in_integers: bool = False, sums: int = 1
    ) -> None:
        """`in_integers` keeps the sum exact. It is for integer codes with no scale that changes along K.

        `sums` is how many the loop keeps at once.
        """
        self.sums = sums
        self.x, self.weight, self.rows, self.cols = x, weight, rows, cols
        self.acc = emmy.zeros((rows.size, cols.size), emmy.i32 if in_integers else emmy.f32)

    def add(self, ks: Span) -> None:
        x, weight, rows, cols = self.x, self.weight, self.rows, self.cols
        if not isinstance(x, Codes):
            held = self.sums * rows.size + ks.size
            if held > _MOST_FOR_AN_OUTPUT or cols.size * held > _MOST_REGISTERS:  # `emmy.auto` then takes another tile
                raise emmy.EmmyError("this tile's sum and widened codes would spill registers. Use a smaller one.")
            left, right = x[rows, ks], weight.widened(cols, ks, x.dtype).T
            lacks_scale = weight.has_row_scales or weight.defers_outer  # so that f16 sums would often overflow
            self.acc += emmy.mma(left, right) if lacks_scale else left @ right
        elif self.acc.dtype is emmy.i32:
            self.acc += emmy.mma(x.load(rows, ks), weight.load(cols, ks).T, out_dtype=emmy.i32)
        elif x.has_row_scales and weight.has_row_scales:
            self.acc += x.load(rows, ks) @ weight.load(cols, ks).T
        else:
            x_scale = None if x.has_row_scales else entries(x.scales, x.block, rows, ks)
            y_scale = None if weight.has_row_scales else entries(weight.scales, weight.block, cols, ks).T
            self.acc += emmy.mma(x.load(rows, ks), weight.load(cols, ks).T, x_scale=x_scale, y_scale=y_scale)

    def total(self) -> Tile:
        """In f32; or in i32, if it is `in_integers` and has no scale."""
        total = self.acc.copy()
        if isinstance(self.x, Codes) and (factor := self.x.row_factor(self.rows)) is not None:
            total = total * factor
        if (factor := self.weight.row_factor(self.cols)) is not None:
            total = total * factor.T
        return total


def sums_in_integers(x: Codes | None, weight: Codes, k: int) -> bool:
    """Whether `Sum` can be `in_integers`, with no overflow."""
    if x is None or not (x.kind == weight.kind == "int8" and x.has_row_scales and weight.has_row_scales):
        return False
    return k * math.prod(max(map(abs, side.codes.dtype.limits)) for side in (x, weight)) < 1 << 31


def fixed_step(x: Codes | None, weight: Codes) -> int | None:
    """The k of a step, where it is best left to no search: with one group a step, its scaling hides under the next."""
    group = 0 if x is None else math.gcd(x.block[1] or 0, weight.block[1] or 0)
    return group if group in (64, 128, 256) else None


def entries(array: Array | Tile, block: Block, rows: Span, ks: Span, fill: int = 0) -> Tile:
    """Of an array with one for each block: a column for each equal run of `ks`, and one row if all rows share it."""
    if isinstance(array, Tile):
        return emmy.broadcast_to(array, (1, 1))
    at_rows, at_ks = _blocks(rows, block[0]), _blocks(ks, block[1])
    if block[0] not in (None, 1) and block[0] % rows.size:
        at_rows = (rows.index // block[0])[:, None] if isinstance(at_ks, Tile) else rows.index // block[0]
    return emmy.load(array, at_rows, at_ks, fill=fill) if fill else array[at_rows, at_ks]


def _blocks(span: Span, size: int | None) -> Span | Tile:
    """The blocks of a span that starts at a multiple of its own size: one for each of its equal runs."""
    if size is None:
        return emmy.span(0, 1)
    if size == 1:
        return span
    run = math.gcd(span.size, size)
    if run in (span.size, size):
        return emmy.span(span.start // size, span.size // run)
    return (span.start + run * emmy.arange(span.size // run)) // size


def _paired(inner: Tile, outer: Tile, ks: Span) -> tuple[Tile, Tile]:
    """In f32, with the same columns: at least four, so that the cost model's small probes all repeat both."""
    count = math.lcm(inner.shape[1], outer.shape[1], math.gcd(ks.size, 4))
    return _repeated(inner.to(emmy.f32), count), _repeated(outer.to(emmy.f32), count)


def _repeated(tile: Tile, count: int) -> Tile:
    """With that many columns. It takes the same steps for any sizes, as the cost model's sketch requires."""
    rows, given = tile.shape
    return emmy.broadcast_to(tile[:, :, None], (rows, given, count // given)).reshape(rows, count)
