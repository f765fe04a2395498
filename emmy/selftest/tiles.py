"""The checks' work for all but the tensor cores: arithmetic, memory, and what passes between threads."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import emmy
from emmy import Array, DType, Tile, View, bf16, f16, f32, i8, i16, i32, i64, u8, u16, u32, u64
from emmy.selftest.arrays import Arrays, read
from emmy.selftest.verdicts import Bounded

Functions = Callable[[Tile, Tile], list[Tile]]
_SPECIAL = [0.0, -0.0, 1.0, -1.5, 2.5, 1e-7, 1e-40, 65504.0, 65520.0, 3e38, -3e9, np.inf, -np.inf, np.nan]


@emmy.kernel
def apply(x: Array, y: Array, out: Array, *, functions: Functions) -> None:
    for span in emmy.grid(x.shape[0], tile=256):
        for row, result in enumerate(functions(x[span], y[span])):
            out[row, span] = result.to(out.dtype)


@emmy.kernel
def convert(x: Array, *outs: Array) -> None:
    for span in emmy.grid(x.shape[0], tile=1024):
        for out in outs:
            out[span] = x[span].to(out.dtype)


@emmy.kernel(warps=4)
def reduce(x: Array, by_row: Array, by_column: Array, running: Array) -> None:
    for block in emmy.grid(x.shape[0]):
        tile = x[block, :, :]
        for axis, out in ((1, by_row), (0, by_column)):
            for row, result in enumerate([tile.sum(axis), tile.max(axis), tile.min(axis), tile.argmax(axis)]):
                out[block, row, :] = result.to(out.dtype)
        running[block, :] = emmy.cumsum(tile[0], 0).to(running.dtype)


@emmy.kernel
def move(x: Array, index: Array, transposed: Array, gathered: Array, scattered: Array) -> None:
    for rows, cols in emmy.grid(x.shape, tile=(32, 64)):
        transposed[cols, rows] = x[rows, cols].T
        gathered[rows, cols] = x[index[rows], cols]
        emmy.store(scattered, index[rows], cols, value=x[rows, cols], where=rows.valid[:, None])


@emmy.kernel
def centre(x: Array, out: Array) -> None:
    for row in emmy.grid(x.shape[0]):
        out[row, :] = x[row, :] - x[row, :].max()


@emmy.kernel
def histogram(index: Array, values: Array, *totals: Array, atomic: Callable[..., Tile]) -> None:
    for span in emmy.grid(index.shape[0], tile=128):
        for total in totals:
            atomic(total, index[span], value=values[span].to(total.dtype), where=span.valid)


@emmy.kernel(warps=4)
def add_rows(x: Array, total: Array) -> None:
    for row, span in emmy.grid(x.shape, tile=(None, 1024)):
        emmy.atomic_add(total, span, value=x[row, span])


@emmy.kernel
def exchange(x: Array, *arrays: Array) -> None:
    """Each call has its own row, and the old values go in the row below it."""
    swap = partial(emmy.atomic_cas, expected=1)
    for span in emmy.grid(x.shape[0], tile=128):
        for array in arrays:
            calls: list[Callable[..., Tile]] = [emmy.atomic_add, emmy.atomic_min, emmy.atomic_exchange, swap]
            calls += [] if array.dtype.is_float else [emmy.atomic_and, emmy.atomic_or, emmy.atomic_xor]
            for row, atomic in enumerate(calls):
                array[2 * row + 1, span] = atomic(array, 2 * row, span, value=x[span].to(array.dtype))


@emmy.kernel(warps=4)
def rearrange(x: Array, ids: Array, out: Array) -> None:
    for row in emmy.grid(x.shape[0]):
        values, places = x[row, :], ids[row, :]
        counts = [emmy.bincount(places, 200, weights) for weights in (None, places.to(i64), places.to(f32))]
        for number, result in enumerate([emmy.sort(values), emmy.cumsum(values, 0), values[places], *counts]):
            out[row, number, :] = result.to(out.dtype)


@emmy.kernel
def neighbours(x: Array, shift: Any, out: Array) -> None:
    for span in emmy.grid(x.shape[0], tile=1024):
        out[span] = x[emmy.span(span.start - 1, 1024)] * x[span] + x[emmy.span(span.start + shift, 1024)]


@emmy.kernel
def subtract_sums(x: Array, out: Array) -> None:
    for rows in emmy.grid(x.shape[0], tile=32):
        total = emmy.zeros((32,), f32)
        for cols in emmy.tiles(x.shape[1], 64):
            total += x[rows, cols].sum(1)
        for cols in emmy.tiles(x.shape[1], 64):
            out[rows, cols] = x[rows, cols] - total[:, None]


@emmy.kernel
def collatz(x: Array, steps: Array) -> None:
    for item in emmy.grid(x.shape[0]):
        value, count = emmy.var(x[item]), emmy.var(0)
        for _ in emmy.range(x[item] % 50):
            with emmy.when(value % 2 == 0):
                value[...] = value // 2
            with emmy.otherwise():
                value[...] = 3 * value + 1
                count += 1
        for _ in emmy.while_(partial(operator.gt, value, 1000)):
            value //= 3
        steps[item] = 100 * value + count


@emmy.kernel
def draw(out: Array, seed: Any) -> None:
    for span in emmy.grid(out.shape[0], tile=256):
        out[span] = emmy.random(seed, span.index)


@emmy.kernel
def show(x: Array) -> None:
    for item in emmy.grid(x.shape[0]):
        emmy.print("item", item, "is", x[item])


def _floats(arrays: Arrays, dtype: DType) -> tuple[View, View]:
    """Every pair of special values, then numbers of many magnitudes."""
    shape = 2, arrays.length(300, 100_000)
    spread = arrays.random.standard_normal(shape) * 2.0 ** arrays.random.integers(-20, 20, shape)
    x, y = np.concatenate([np.reshape(np.meshgrid(_SPECIAL, _SPECIAL), (2, -1)), spread], axis=1)
    return arrays.of(x, dtype), arrays.of(y, dtype)


def _applied(arrays: Arrays, functions: Functions, count: int, x: View, y: View) -> View:
    out = arrays.output((count, *x.shape), x.dtype)
    apply(x, y, out, functions=functions)
    return out


def float_arithmetic(arrays: Arrays) -> list[View]:
    def functions(x: Tile, y: Tile) -> list[Tile]:
        rounded = [x + y, x - y, x * y, x / y, x * y + x, emmy.fma(x, y, x), emmy.sqrt(x), emmy.floor(x)]
        extremes = [emmy.maximum(x, y), emmy.minimum(x, y), emmy.fmax(x, y), emmy.fmin(x, y)]
        return [*rounded, *extremes, emmy.round(x), -x, abs(x), x < y, x <= y, x == y, x != y]

    return [_applied(arrays, functions, 19, *_floats(arrays, dtype)) for dtype in (f32, f16, bf16)]


def integer_arithmetic(arrays: Arrays) -> list[View]:
    def functions(x: Tile, y: Tile) -> list[Tile]:
        bitwise = [x & y, x | y, x ^ y, ~x, x << (y & 127), x >> (y & 127)]
        return [*bitwise, x + y, x - y, x * y, x // y, x % y, abs(x), emmy.maximum(x, y), x < y]

    def operand(dtype: DType) -> View:
        length = arrays.length(500, 100_000)
        wide = arrays.random.integers(*dtype.limits, length, dtype.carrier, endpoint=True)
        return arrays.of(wide >> arrays.random.integers(0, dtype.bits, length, dtype.carrier), dtype)

    dtypes = i8, i16, u16, i32, u32, i64, u64
    return [_applied(arrays, functions, 14, operand(dtype), operand(dtype)) for dtype in dtypes]


def conversions(arrays: Arrays) -> list[View]:
    outputs = []
    for x in (_floats(arrays, f32)[0], *(arrays.whole((500,), dtype, -(1 << 40), 1 << 40) for dtype in (i64, u64))):
        outs = [arrays.output(x.shape, dtype) for dtype in (f16, bf16, f32, i8, u8, i16, u16, i32, u32, i64, u64)]
        convert(x, *outs)
        outputs += outs
    return outputs


def exact_math(arrays: Arrays) -> list[View]:
    """The recipes that use no approximate instruction."""

    def functions(x: Tile, y: Tile) -> list[Tile]:
        circular = [emmy.sin(x), emmy.cos(x), emmy.tan(x), emmy.asin(x), emmy.acos(x), emmy.atan(x), emmy.atan2(y, x)]
        return [emmy.log(x), emmy.log2(x), emmy.log1p(x), emmy.expm1(x), *circular]

    return [_applied(arrays, functions, 11, *_floats(arrays, f32))]


def remainder(arrays: Arrays) -> list[View]:
    """It starts from the approximate reciprocal, and must end exact all the same."""
    return [_applied(arrays, lambda x, y: [x % y], 1, *_floats(arrays, f32))]


def approximate(
    arrays: Arrays,
    function: Callable[[Tile], Tile],
    exact: Callable[[float], float],
    low: float,
    high: float,
    ulps: float,
) -> Bounded:
    x = arrays.of(arrays.random.uniform(low, high, arrays.length(500, 100_000)), f32)
    out = _applied(arrays, lambda x, _: [function(x)], 1, x, x)
    values = np.array([exact(value) for value in read(x).tolist()])
    return Bounded(out, values, np.spacing(np.abs(values).astype(np.float32)).astype(np.float64), ulps, "ulps")


def reciprocal_root(x: float) -> float:
    return 1 / math.sqrt(x)


def logistic(x: float) -> float:
    return 1 / (1 + math.exp(-x))


def softplus(x: float) -> float:
    return math.log1p(math.exp(x))


def reductions(arrays: Arrays) -> list[View]:
    blocks = arrays.length(2, 1000)
    x = arrays.whole((blocks, 24, 200), f32, -1000, 1000)
    outs = [arrays.output((blocks, *shape), f32) for shape in [(4, 24), (4, 200), (200,)]]
    reduce(x, *outs)
    return outs


def movement(arrays: Arrays) -> list[View]:
    """Elements of 1, 2 and 8 bytes, in rows whose lengths end inside a vector."""
    rows, outputs = arrays.length(37, 2005), []
    index = arrays.of(arrays.random.permutation(rows), i32)
    for dtype in (u8, f16, i64):
        x = arrays.whole((rows, 96), dtype, 0, 256)[:, :83]
        outs = [arrays.output(shape, dtype) for shape in [(96, rows), (rows, 96), (rows, 96)]]
        move(x, index, outs[0][:83], outs[1][:, :83], outs[2][:, :83])
        outputs += outs
    return outputs


def long_rows(arrays: Arrays) -> list[View]:
    x = arrays.normal((arrays.length(2, 400), 12_288), f32)
    out = arrays.output(x.shape, f32)
    centre(x, out)
    return [out]


def atomics(arrays: Arrays, atomic: Callable[..., Tile]) -> list[View]:
    """Each total stays below 256, so that even bf16 holds it exactly."""
    count = arrays.length(300, 100_000)
    index = arrays.of(arrays.random.permutation(count) // 50, i32)
    totals = [arrays.output((count // 50,), dtype) for dtype in (f16, bf16, f32, i8, u8, i16, u16, i32, u32, i64, u64)]
    histogram(index, arrays.whole((count,), i32, 0, 4), *totals, atomic=atomic)
    return totals


def vector_atomics(arrays: Arrays) -> list[View]:
    """The last tile ends inside a vector."""
    totals = [arrays.output((2048,), dtype) for dtype in (f16, bf16, f32)]
    for total in totals:
        add_rows(arrays.whole((arrays.length(2, 50), 2048), total.dtype, 0, 4), total[:2045])
    return totals


def old_values(arrays: Arrays) -> list[View]:
    length = arrays.length(100, 50_000)
    changed = [arrays.whole((14, length), dtype, -2, 2) for dtype in (f16, f32, i8, i16, u32, i64)]
    exchange(arrays.whole((length,), i32, -100, 100), *changed)
    return changed


def rearrangements(arrays: Arrays) -> list[View]:
    shape = arrays.length(1, 1000), 200
    out = arrays.output((shape[0], 6, 200), f32)
    rearrange(arrays.normal(shape, f32), arrays.whole(shape, i32, -5, 205), out)
    return [out]


def shifted_spans(arrays: Arrays) -> list[View]:
    """In 16 bits, where the arithmetic takes two elements at a time."""
    length = arrays.length(2000, 1_000_000)
    outs = [arrays.output((length,), dtype) for dtype in (f16, bf16)]
    for out in outs:
        neighbours(arrays.normal((length,), out.dtype), 3, out)
    return outs


def shared_loops(arrays: Arrays) -> list[View]:
    x = arrays.whole((arrays.length(30, 3000), arrays.length(200, 1000)), f32, -1000, 1000)
    out = arrays.output(x.shape, f32)
    subtract_sums(x, out)
    return [out]


def control_flow(arrays: Arrays) -> list[View]:
    x = arrays.whole((arrays.length(8, 500),), i64, 1, 1 << 30)
    steps = arrays.output(x.shape, i64)
    collatz(x, steps)
    return [steps]


def random_numbers(arrays: Arrays) -> list[View]:
    out = arrays.output((arrays.length(500, 100_000),), f32)
    draw(out, 12345)
    return [out]


def printing(arrays: Arrays) -> list[View]:
    x = arrays.of([2.5], f32)
    show(x)
    return [x]
