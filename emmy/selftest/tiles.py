"""The checks' work for all but the tensor cores: arithmetic, memory, and what passes between threads."""

import math
from collections.abc import Callable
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
    totals = [arrays.output((count // 50,), dtype) for dtype in (f16, bf16, f32, i8, u8, i32, u32, i64)]
    histogram(index, arrays.whole((count,), i32, 0, 4), *totals, atomic=atomic)
    return totals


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
