"""Operations on registers. `ir.ops.evaluate` is the meaning of the element-wise kinds; these are short cuts."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from emmy.cpu.sim.meanings.table import ARITHMETIC, meaning
from emmy.cpu.sim.threads import Register
from emmy.ir.core import Op
from emmy.ir.minifloats import nearest_code
from emmy.ir.ops import Elementwise, evaluate
from emmy.ir.ops.thread import (
    MaskAndFlip,
    MixedAdd,
    Pack,
    Paired,
    PairedFma,
    RoundAndPack,
    RoundToFp8,
    RoundToTf32,
    Unpack,
    WidenFp8,
)
from emmy.ir.scalar import from_bits, round_to, to_bits, to_tf32
from emmy.ir.types import DTYPES, DType, bf16, f16, f32

Function = Callable[..., Any]
_Table = dict[str, Function]

_COMPARISONS: _Table = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
_ON_NUMBERS: _Table = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_ON_BITS: _Table = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
_ON_INTEGERS: _Table = {
    **_ON_NUMBERS,
    **_ON_BITS,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": np.minimum,
    "max": np.maximum,
}


@meaning(Elementwise, table=ARITHMETIC)
def _elementwise(op: Op) -> Function:
    return elementwise(op.kind, op.results[0].dtype, op.operands[0].dtype)


@cache
def elementwise(kind: str, dtype: DType, source: DType) -> Function:
    def exact(*operands: Register) -> Register:
        return evaluate(kind, dtype, source, operands)

    carrier = dtype.carrier
    if kind == "select":
        return lambda condition, x, y: np.where(condition, x, y) if condition.ndim else x if condition else y
    if source.is_narrow or dtype.is_narrow:
        return exact
    if kind in _COMPARISONS:
        return _COMPARISONS[kind]
    if kind == "cast" and (dtype is f32 or (source, dtype) == (f32, f16) or not (source.is_float or dtype.is_float)):
        return lambda x: x.astype(carrier)
    if kind == "bitcast" and bf16 not in (source, dtype):
        return lambda x: x.view(carrier)
    if kind in ("udiv", "urem"):  # undefined below zero, where the GPU's answer is the one that shows a misuse
        divide, bits = operator.floordiv if kind == "udiv" else operator.mod, np.dtype(f"u{dtype.bytes}")
        return lambda x, y: divide(x.view(bits), y.view(bits)).view(carrier)
    if not source.is_float:
        return (_ON_INTEGERS if source.is_integer else _ON_BITS).get(kind, exact) if dtype is source else exact
    if source is f32 and kind in ("min", "max"):
        return _extreme(np.minimum if kind == "min" else np.maximum, np.bitwise_or if kind == "min" else np.bitwise_and)
    if source is f32 and kind == "fma":
        return _fma(exact)
    return {**_ON_NUMBERS, "div": operator.truediv}.get(kind, exact) if source is f32 else exact


def _extreme(pick: np.ufunc, join_zeros: np.ufunc) -> Function:
    def extreme(x: Register, y: Register) -> Register:
        result = pick(x, y)
        if result.all():
            return result
        return np.where(x == y, join_zeros(x.view(np.int32), y.view(np.int32)).view(np.float32), result)

    return extreme


def _fma(exact: Function) -> Function:
    def fma(x: Register, y: Register, z: Register) -> Register:
        # Rounding twice goes wrong only from a tie. Any tie, among subnormals too, has its low 28 bits clear.
        total = np.multiply(x, y, dtype=np.float64) + z
        result = total.astype(np.float32)
        return exact(x, y, z) if ((total.view(np.int64) & 0xFFFFFFF == 0) & (result != total)).any() else result

    return fma


def _pack(dtype: DType, low: Register, high: Register) -> Register:
    return to_bits(dtype, low).astype(np.int32) | to_bits(dtype, high).astype(np.int32) << 16


@meaning(Pack, table=ARITHMETIC)
def _pack_halves(op: Pack) -> Function:
    dtype = op.operands[0].dtype
    return lambda low, high: _pack(dtype, low, high)


@meaning(Unpack, table=ARITHMETIC)
def _unpack(op: Unpack) -> Function:
    low, high = (result.dtype for result in op.results)
    return lambda word: (from_bits(low, word), from_bits(high, word >> 16))


@meaning(RoundAndPack, table=ARITHMETIC)
def _round_and_pack(op: RoundAndPack) -> Function:
    dtype = DTYPES[op.dtype]
    return lambda low, high: _pack(dtype, round_to(dtype, low), round_to(dtype, high))


@meaning(RoundToFp8, table=ARITHMETIC)
def _round_to_fp8(op: RoundToFp8) -> Function:
    def code(x: Register) -> Register:
        return nearest_code(DTYPES[op.dtype], np.asarray(x)).astype(np.uint16)

    return lambda low, high: code(low) | code(high) << 8


@meaning(WidenFp8, table=ARITHMETIC)
def _widen_fp8(op: WidenFp8) -> Function:
    dtype = DTYPES[op.dtype]
    return lambda codes: _pack(f16, *(round_to(f16, from_bits(dtype, it)) for it in (codes, codes >> 8)))


@meaning(Paired, table=ARITHMETIC)
def _paired(op: Paired) -> Function:
    dtype = DTYPES[op.dtype]

    def half(x: Register, y: Register) -> Register:
        return evaluate(op.function, dtype, dtype, [from_bits(dtype, x), from_bits(dtype, y)])

    return lambda x, y: _pack(dtype, half(x, y), half(x >> 16, y >> 16))


@meaning(PairedFma, table=ARITHMETIC)
def _paired_fma(op: PairedFma) -> Function:
    def half(*words: Register) -> Register:
        x, y, z = (from_bits(bf16, word).astype(np.float64) for word in words)
        exact = x * y + z
        single = exact.astype(np.float32)  # rounded to odd, so that the second rounding gives what a single one would
        is_even = np.isfinite(single) & (single != exact) & (single.view(np.int32) & 1 == 0)
        towards = np.where(exact > single, np.float32(np.inf), np.float32(-np.inf))
        return round_to(bf16, np.where(is_even, np.nextafter(single, towards), single))

    return lambda *words: _pack(bf16, half(*words), half(*(word >> 16 for word in words)))


@meaning(MaskAndFlip, table=ARITHMETIC)
def _mask_and_flip(op: MaskAndFlip) -> Function:
    return lambda word, mask, flips: word & mask ^ flips


@meaning(MixedAdd, table=ARITHMETIC)
def _add_mixed(op: MixedAdd) -> Function:
    return lambda half, single: half.astype(np.float32) + single


@meaning(RoundToTf32, table=ARITHMETIC)
def _round_to_tf32(op: RoundToTf32) -> Function:
    return lambda value: to_tf32(value, op.rounding).view(np.int32)
