"""Lowers work on tiles in registers: element-wise operations and reductions."""

import math
from functools import reduce
from itertools import pairwise

from emmy.backend.conversions import convert
from emmy.backend.division import FEWEST_SHARERS, divide_by_few
from emmy.backend.state import Lowering, Rules
from emmy.backend.thread import LARGEST_OFFSET, split_offset
from emmy.ir.core import Value
from emmy.ir.layout import Layout, uniform_layout
from emmy.ir.ops import AllFinite, Const, Dim, Elementwise, FoldRegisters, Funnel, Iota, Print, Reduce, fold_identity
from emmy.ir.ops.thread import Printf
from emmy.ir.types import DType, Memory, bf16, f16, f32, i32, i64, u64

_FEW_REGISTERS = 8  # which can each have a branch around their 64-bit division


def _elementwise(b: Lowering, op: Elementwise) -> list[list[Value]]:
    layout, dtype = b.layout(op.result), op.result.dtype
    if op.kind in ("udiv", "urem") and not op.result.shape:
        return [[b.divmod(*map(b.scalar, op.operands))[op.kind == "urem"]]]
    if op.kind == "cast":
        return [convert(b, b.registers(op.operands[0], layout), dtype)]
    if op.kind in ("add", "sub", "mul") and dtype in (f16, bf16) and layout.registers > 1:
        pairs = zip(*(b.pack(b.registers(value, layout)) for value in op.operands), strict=True)
        words = [b.paired(op.kind, dtype, *pair) for pair in pairs]
        return [b.unpack(words, dtype, layout.registers)]
    if op.kind == "div" and dtype is f32 and not b.schedule.has_products:  # which leave no registers for two paths
        dividends, divisors = (b.registers(value, layout) for value in op.operands)
        if len(dividends) >= FEWEST_SHARERS * len(set(divisors)):
            return [divide_by_few(b, dividends, divisors)]
    columns = zip(*(b.registers(value, layout) for value in op.operands), strict=True)
    if op.kind in ("udiv", "urem") and dtype is i64 and layout.registers <= _FEW_REGISTERS:
        return [[b.divmod(b.apply("max", x, 0), b.apply("max", y, 1))[op.kind == "urem"] for x, y in columns]]
    if op.kind in ("udiv", "urem") and op.operands[1].shape:
        # A dead position may divide by zero, from which LLVM would conclude that no position is dead.
        return [[b.apply(op.kind, x, b.apply("max", y, 1)) for x, y in columns]]
    if op.kind == "add" and dtype.is_integer and op.result.shape:
        return [[b.add_offsets_last(x, y) for x, y in columns]]
    if op.function.is_comparison and _difference_fits(b, *op.operands):
        return [[_compare_offsets(b, op.kind, x, y) for x, y in columns]]
    return [[b.elementwise(op.kind, list(operands), dtype) for operands in columns]]


def _difference_fits(b: Lowering, x: Value, y: Value) -> bool:
    if x.dtype not in (i32, i64):
        return False
    reach = max(b.facts[x].high - b.facts[y].low, b.facts[y].high - b.facts[x].low)
    return reach + 2 * LARGEST_OFFSET < x.dtype.limits[1]


def _compare_offsets(b: Lowering, kind: str, x: Value, y: Value) -> Value:
    """Positions differ by constants, so a whole mask takes one subtraction, and no register for each column."""
    (x, x_offset), (y, y_offset) = split_offset(x), split_offset(y)
    return b.apply(kind, x_offset - y_offset, b.apply("sub", y, x))


def _iota(b: Lowering, op: Iota) -> list[list[Value]]:
    return [
        [
            b.add(b.cast(position.dynamic, op.result.dtype), position.constant)
            for (position,) in b.positions(op.result.type.layout)
        ]
    ]


def _funnel(b: Lowering, op: Funnel) -> list[list[Value]]:
    dtype, width, shift, result = op.result.dtype, op.width, b.scalar(op.shift), []
    for n in range(0, len(b.lowered[op.low]), width):
        run = b.lowered[op.low][n : n + width] + b.lowered[op.high][n : n + width]
        if shift.constant is not None:
            result += run[shift.constant : shift.constant + width]
            continue
        words, bits = b.pack(run), b.mul(shift, dtype.bits)
        for step in (1 << power for power in reversed(range(len(words).bit_length() - 2))):
            is_set = b.apply("ne", b.apply("and", bits, 32 * step), 0)
            words = [b.apply("select", is_set, far, near) for near, far in zip(words, words[step:], strict=False)]
        if dtype.bits < 32:
            pairs = (b.unpack(pair, i64, 1)[0] for pair in pairwise(words if words[1:] else words * 2))
            words = [b.cast(b.apply("shr", pair, b.cast(b.apply("and", bits, 31), i64)), i32) for pair in pairs]
        result += b.unpack(words[: -(-width * dtype.bits // 32)], dtype, width)
    return [result]


def _live_registers(b: Lowering, tile: Value, axes: list[int], filler: float) -> list[Value]:
    """With `filler` wherever a position is dead along one of these axes."""
    return [
        b.apply("select", b.all(*(b.below(position[axis], tile.shape[axis]) for axis in axes)), register, filler)
        for register, position in zip(b.lowered[tile], b.positions(b.layout(tile)), strict=True)
    ]


def _tree(b: Lowering, combine: str, values: list[Value]) -> Value:
    """Pairwise, which is both more accurate than a chain and has less latency."""
    while len(values) > 1:
        pairs = [b.apply(combine, x, y) for x, y in zip(values[::2], values[1::2], strict=False)]
        values = pairs + values[2 * len(pairs) :]
    return values[0]


def _within_threads(b: Lowering, op: Reduce | FoldRegisters) -> list[Value]:
    tile, axis, combine = op.source, op.axis, op.combine
    layout: Layout = tile.type.layout
    kept = layout.without_axis(axis)
    groups: dict[tuple[int, ...], list[Value]] = {tuple(row): [] for row in kept.register_positions.tolist()}
    registers = _live_registers(b, tile, [axis], fold_identity(combine, tile.dtype))
    for register, row in zip(registers, layout.register_positions.tolist(), strict=True):
        groups[(*row[:axis], *row[axis + 1 :])].append(register)
    return [_tree(b, combine, group) for group in groups.values()]


def _reduce(b: Lowering, op: Reduce) -> list[list[Value]]:
    layout, axis, combine, results = op.source.type.layout, op.axis, op.combine, _within_threads(b, op)
    below = 1
    for digit in layout.unit("lane"):
        for bit in range(digit.size.bit_length() - 1) if digit.axis == axis else ():
            results = [b.apply(combine, value, b.shuffle(value, "bfly", below << bit)) for value in results]
        below *= digit.size
    return [_across_warps(b, layout, axis, combine, results) if layout.count("warp", axis) > 1 else results]


def _across_warps(b: Lowering, layout: Layout, axis: int, combine: str, partials: list[Value]) -> list[Value]:
    """The warps along the axis write side by side. Each reads them all, in one order, so all get the same bits."""
    dtype, scratch = partials[0].dtype, b.schedule.scratch
    digits = b.thread_digits(layout)
    partners = [(digit.size, value) for digit, value in digits if digit.unit == "warp" and digit.axis == axis]
    others = [(digit.size, value) for digit, value in digits if digit.axis not in (axis, None)]
    count, row_bytes = (math.prod(size for size, _ in part) for part in (partners, partners + others))
    row_bytes *= dtype.bytes

    def number(part: list[tuple[int, Value]]) -> Value:
        return reduce(lambda high, digit: b.add(b.mul(high, digit[0]), digit[1]), reversed(part), b.const(0, i32))

    first = b.add(b.shared, b.mul(number(others), count * dtype.bytes))
    own = b.add(first, b.mul(number(partners), dtype.bytes))
    idle = [value for digit, value in digits if digit.axis is None or (digit.unit == "lane" and digit.axis == axis)]
    writer = b.all(*(b.apply("eq", value, 0) for value in idle))
    width, at_once, results = math.gcd(count, dtype.count_in(16)), scratch.bytes // row_bytes, []
    for start in range(0, len(partials), at_once):
        rows = [scratch.offset + row * row_bytes for row in range(min(at_once, len(partials) - start))]
        if start:
            b.barrier()
        for row, partial in zip(rows, partials[start:], strict=False):
            b.store(Memory.SHARED, (own, row), [partial], writer)
        b.barrier()
        for row in rows:
            addresses = [(first, row + partner * dtype.bytes) for partner in range(0, count, width)]
            loaded = [x for address in addresses for x in b.load(Memory.SHARED, address, [b.const(0, dtype)] * width)]
            results.append(_tree(b, combine, loaded))
    return results


def _all_finite(b: Lowering, op: AllFinite) -> list[list[Value]]:
    tile = op.source
    zero = b.const(0, f32)
    sums = [zero] * 4  # x × 0 is NaN for Inf and NaN alike, so one FMA tests an element
    for number, register in enumerate(_live_registers(b, tile, list(range(len(tile.shape))), 0)):
        sums[number % 4] = b.apply("fma", b.cast(register, f32), zero, sums[number % 4])
    return [[b.everywhere(b.apply("eq", _tree(b, "add", sums), zero))]]


def _print(b: Lowering, op: Print) -> None:
    widest = max(op.operands, key=lambda value: len(value.shape), default=None)
    layout = b.layout(widest) if widest else uniform_layout(b.warps)
    labels = [label.replace("%", "%%") for label in op.labels]
    fields = ["%g" if value.dtype.is_float else "%llu" if value.dtype is u64 else "%lld" for value in op.operands]
    text = "".join(label + field for label, field in zip(labels, [*fields, "\n"], strict=True))
    if layout.rank:
        text = f"[{', '.join(['%lld'] * layout.rank)}] {text}"
    columns = [b.registers(value, layout) for value in op.operands]
    printers = [b.is_first_copy(layout)]
    if not b.tile_starts:  # every block runs what stands outside the grid
        printers += [b.apply("eq", number, 0) for number in (b.special("ctaid.x"), b.special("ctaid.y"))]
    for register, position in enumerate(b.positions(layout)):
        values = [*map(b.whole, position), *(column[register] for column in columns)]
        with b.when(b.all(*printers, b.is_live(position, widest.shape if widest else ()))):
            b.emit(Printf(format=text), [convert(b, [value], _printed_as(value.dtype))[0] for value in values])


def _printed_as(dtype: DType) -> DType:
    return f32 if dtype.is_float else u64 if dtype is u64 else i64


RULES: Rules = {
    Elementwise: _elementwise,
    Funnel: _funnel,
    Const: lambda b, op: [[b.const(op.constant, op.result.dtype)]],
    Dim: lambda b, op: [[b.cast(b.length(op.array, op.axis), op.result.dtype)]],
    Iota: _iota,
    Reduce: _reduce,
    FoldRegisters: lambda b, op: [_within_threads(b, op)],
    AllFinite: _all_finite,
    Print: _print,
}
