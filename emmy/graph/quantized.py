"""A product with a quantised weight, as nodes. Its input is reordered and quantised by ordinary ones, which fuse."""

from __future__ import annotations

import emmy
from emmy.graph.ir import index as ix
from emmy.graph.ir.builder import Builder
from emmy.graph.ir.nodes import Node, QuantizedProduct
from emmy.ops.codes import Codes
from emmy.ops.quantizing import LARGEST, SMALLEST_SCALE, code_dtype


def quantized_product(g: Builder, x: Node, weight: Codes, order: Node | None, quantizes_input: bool) -> Node:
    """x @ weight.T, as [1, M, N]. `x` is [M, K], and `weight` holds nodes."""
    if order is not None:
        x = g.gather(x, x.shape, [ix.axes(x.shape)[0], g.cast(order, emmy.i64)])
    left, *scales = _quantized(g, x, weight.kind, weight.block[1]) if quantizes_input else [x]
    right = [g.transpose(array) for array in weight.arrays if array is not None]
    operands = tuple(g.reshape(matrix, (1, *matrix.shape)) for matrix in (left, *right, *scales))
    numbers = iter(range(1, len(operands)))
    form = weight.holding(*(array and next(numbers) for array in weight.arrays))
    x_form = Codes(weight.kind, 0, next(numbers), (1, weight.block[1])) if quantizes_input else None
    return g.add(QuantizedProduct((1, x.shape[0], weight.codes.shape[0]), x.dtype, operands, x_form, form))


def _quantized(g: Builder, x: Node, kind: str, group: int | None) -> list[Node]:
    """Its codes and scales, by the arithmetic of the library's `quantize_input`."""
    (m, k), wide, f32 = x.shape, g.cast(x, emmy.f32), emmy.f32
    size = group or k
    count = ix.ceil_div(k, size)
    groups = g.reshape(g.pad(wide, 1, 0, count * size - k, 0.0), (m, count, size))
    largest = g.reduce("max", g.apply("abs", f32, groups), [2], 0.0)
    scales = g.apply("div", f32, largest, g.constant(LARGEST[kind], f32))
    name, g.name = g.name, "input.scales"
    scales = g.apply("maximum", f32, scales, g.constant(SMALLEST_SCALE, f32))
    g.name = "input.codes"
    levels = g.apply("div", f32, groups, g.reshape(scales, (m, count, 1)))
    codes = g.cast(levels if kind == "fp8" else g.apply("round", f32, levels), code_dtype(kind))
    g.name = name
    return [g.slice(g.reshape(codes, (m, count * size)), 1, 0, k), scales]
