"""Lowers casts to and from the narrow dtypes, and from bit fields, two elements at a time.

The card's own conversion of an integer runs at a fraction of the rate of logic. So a field is put under the exponent
that makes its last bit count 1, and that exponent's value is subtracted.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from emmy.backend.thread import ThreadBuilder
from emmy.ir.core import Value
from emmy.ir.minifloats import NAN_CODES
from emmy.ir.ops.thread import MaskAndFlip, Pack, RoundToFp8, WidenFp8
from emmy.ir.scalar import to_bits
from emmy.ir.types import FP8, DType, bf16, e2m1, e4m3, e5m2, e8m0, f16, f32, i8, i32, u8, u16

_BOTH = 0x10001  # times a number, it fills both halves of a word
_FRACTION_BITS = {f16: 10, bf16: 7, f32: 23}
_WIDEST_FIELD = 127  # which fits under bf16's exponent


class _Field(NamedTuple):
    """The integer ((source & mask) ^ flip) + offset."""

    source: Value
    mask: int
    flip: int = 0
    offset: int = 0

    def fits(self, dtype: DType) -> bool:
        return dtype.is_integer and dtype.limits[0] <= self.offset and self.offset + self.mask <= dtype.limits[1]


def convert(b: ThreadBuilder, values: Sequence[Value], dtype: DType) -> list[Value]:
    source = values[0].dtype
    if source is dtype or all(value.constant is not None and value.constant == value.constant for value in values):
        return [b.cast(value, dtype) for value in values]
    if source is e8m0:
        return convert(b, [_from_e8m0(b, _code(b, value)) for value in values], dtype)
    if source.format:
        half = bf16 if source is e2m1 and dtype is bf16 else f16
        return convert(b, _in_pairs(values, lambda x, y: b.unpack([_widen(b, x, y, half)], half, 2)), dtype)
    if dtype in FP8 and b.target.has("fp8_conversions"):
        return _in_pairs(convert(b, values, f32), lambda *pair: _round_to_fp8(b, pair, dtype))
    if dtype.format:
        return [_with_code(b, _nearest_code(b, value, dtype), dtype) for value in convert(b, values, f32)]
    if dtype.is_nibble:
        return [_to_nibble(b, value, dtype) for value in values]
    if source.is_integer and dtype.is_float and any(_field(it) or _difference(it) for it in values):
        if dtype is not f32:
            return _in_pairs(values, lambda x, y: _integers_as_halves(b, x, y, dtype))
        return [_integer_as_single(b, value) for value in values]
    return [b.elementwise("cast", [value], dtype) for value in values]


def _in_pairs(values: Sequence[Value], both: Callable[[Value, Value], list[Value]]) -> list[Value]:
    pairs = zip(values[::2], [*values[1::2], values[-1]], strict=False)
    return [value for pair in pairs for value in both(*pair)][: len(values)]


def _code(b: ThreadBuilder, value: Value) -> Value:
    return b.cast(b.apply("bitcast", value, dtype=u8), i32)


def _with_code(b: ThreadBuilder, code: Value, dtype: DType) -> Value:
    return b.apply("bitcast", b.cast(code, u8), dtype=dtype)


def _bits(number: float, dtype: DType) -> int:
    return int(to_bits(dtype, np.array(number)))


def _mask_and_flip(b: ThreadBuilder, word: Value, mask: int, flips: Value | int) -> Value:
    return b.emit(MaskAndFlip(), [word, mask, flips], [i32])[0]


def _field(value: Value) -> _Field | None:
    op = value.made_by("cast", "bitcast", "and", "shr", "add", "xor")
    if op is None or not op.operands[0].dtype.is_integer:
        return None
    x, constant = op.operands[0], op.operands[-1].constant
    if op.kind in ("and", "shr"):
        if constant is None or constant < 0 or (op.kind == "shr" and x.dtype.kind != "uint"):
            return None
        mask = constant if op.kind == "and" else x.dtype.limits[1] >> min(constant, 64)
        is_field = 1 < mask <= _WIDEST_FIELD and mask & mask + 1 == 0
        return _Field(x if op.kind == "and" else value, mask) if is_field else None
    if (field := _field(x)) is None or (op.kind in ("add", "xor") and constant is None):
        return None
    if op.kind == "xor":
        return field._replace(flip=field.flip ^ constant) if field.offset == 0 <= constant <= field.mask else None
    field = field._replace(offset=field.offset + constant) if op.kind == "add" else field
    return field if field.fits(value.dtype) and abs(field.offset) <= _WIDEST_FIELD else None


def _difference(value: Value) -> tuple[Value, Value] | None:
    """A field and a zero point, both of which every float holds exactly, and whose difference does not wrap."""
    op = value.made_by("sub")
    if op is None or value.dtype.kind != "int" or value.dtype.bits < 16 or not _field(op.operands[0]):
        return None
    code, zero = op.operands
    if not _field(zero) and (cast := zero.made_by("cast")) and cast.operands[0].dtype in (i8, u8):
        return code, cast.operands[0]
    return (code, zero) if _field(zero) else None


def _integer_as_single(b: ThreadBuilder, value: Value) -> Value:
    if parts := _difference(value):
        return b.apply("sub", *(_integer_as_single(b, part) for part in parts))
    if (field := _field(value)) is None:
        return b.cast(value, f32)
    one = 2.0 ** _FRACTION_BITS[f32]
    biased = _mask_and_flip(b, b.cast(field.source, i32), field.mask, _bits(one, f32) | field.flip)
    return b.apply("sub", b.apply("bitcast", biased, dtype=f32), one - field.offset)


def _integers_as_halves(b: ThreadBuilder, low: Value, high: Value, dtype: DType) -> list[Value]:
    first, second = _difference(low), _difference(high)
    if first and second and first[1].dtype is second[1].dtype:
        codes, zeros = (b.pack(_integers_as_halves(b, *pair, dtype))[0] for pair in zip(first, second, strict=True))
        return b.unpack([b.paired("sub", dtype, codes, zeros)], dtype, 2)
    x, y, one = _field(low), _field(high), 2.0 ** _FRACTION_BITS[dtype]
    if x is None or y is None or x[1:] != y[1:]:
        return [b.cast(value, dtype) for value in (low, high)]
    biased = _mask_and_flip(b, _side_by_side(b, x, y), x.mask * _BOTH, (_bits(one, dtype) | x.flip) * _BOTH)
    return b.unpack([b.paired("sub", dtype, biased, _bits(one - x.offset, dtype) * _BOTH)], dtype, 2)


def _side_by_side(b: ThreadBuilder, low: _Field, high: _Field) -> Value:
    """A word with one field at the bottom of each half, and anything above them."""
    shift = high.source.made_by("shr")
    is_one_byte = shift and shift.operands[0] is low.source and low.source.dtype is u8 and low.mask == 15
    if shift and is_one_byte and shift.operands[1].constant == 4:
        return b.mul(b.cast(low.source, i32), 1 | 1 << 12)
    return b.emit(Pack(), [b.cast(field.source, u16) for field in (low, high)], [i32])[0]


def _to_nibble(b: ThreadBuilder, value: Value, dtype: DType) -> Value:
    low, high = dtype.limits
    if value.dtype.is_float:
        return b.apply("bitcast", b.cast(b.clamp(b.cast(value, i32), low, high), i8), dtype=dtype)
    field = _field(value)
    if field is None or field[1:] != (15, 0, 0):
        field = _Field(b.apply("bitcast", value, dtype=u8) if value.dtype.is_nibble else value, 15)
    nibble = b.apply("and", b.cast(field.source, u8), 15)
    if low:
        nibble = b.add(b.apply("xor", b.cast(nibble, i8), -low), low)
    return b.apply("bitcast", nibble, dtype=dtype)


def _widen(b: ThreadBuilder, low: Value, high: Value, half: DType) -> Value:
    """Two floats as a word of 16-bit ones. A code's bits go to their places, and a factor mends the exponent's bias."""
    source, codes = low.dtype, [b.apply("bitcast", value, dtype=u8) for value in (low, high)]
    if source is e4m3 and b.target.has("fp8_conversions"):
        return b.emit(WidenFp8(dtype=source.name), [b.cast(b.pack(codes)[0], u16)], [i32])[0]
    fields = [_field(code) for code in codes]
    word = _side_by_side(
        b,
        *(
            it if it and it[1:] == (15, 0, 0) and source is e2m1 else _Field(code, 255)
            for it, code in zip(fields, codes, strict=True)
        ),
    )
    if source is e5m2:
        return b.apply("shl", word, 8)
    assert source.format is not None
    fraction_bits, lowest, _ = source.format
    sign, shift = source.width - 1, _FRACTION_BITS[half] - fraction_bits
    sizes = b.apply("and", b.apply("shl", word, shift), ((1 << sign) - 1 << shift) * _BOTH)
    placed = _mask_and_flip(b, b.apply("shl", word, 15 - sign), 0x8000 * _BOTH, sizes)
    if source is e4m3:  # the code of NaN alone carries into bit 14, and so gets f16's highest exponent
        placed = b.apply("or", placed, b.apply("and", b.add(sizes, (1 << shift) * _BOTH), 0x4000 * _BOTH))
    factor = 2.0 ** (lowest + (14 if half is f16 else 126))
    return b.paired("mul", half, placed, _bits(factor, half) * _BOTH)


def _from_e8m0(b: ThreadBuilder, code: Value) -> Value:
    is_special = b.apply("or", b.apply("eq", code, 0), b.apply("eq", code, NAN_CODES[e8m0]))  # 2^-127 is subnormal
    bits = b.apply("or", b.apply("shl", code, 23), b.apply("shl", b.cast(is_special, i32), 22))
    return b.apply("bitcast", bits, dtype=f32)


def _round_to_fp8(b: ThreadBuilder, pair: Sequence[Value], dtype: DType) -> list[Value]:
    return b.unpack([b.cast(b.emit(RoundToFp8(dtype=dtype.name), pair, [u16])[0], i32)], dtype, 2)


def _nearest_code(b: ThreadBuilder, x: Value, dtype: DType) -> Value:
    assert dtype.format is not None
    fraction_bits, lowest, largest = dtype.format
    bits, dropped = b.apply("bitcast", x, dtype=i32), _FRACTION_BITS[f32] - fraction_bits
    size = b.apply("min", b.apply("and", bits, i32.limits[1]), _bits(largest, f32))
    if dtype is e8m0:
        is_least = b.apply("lt", size, _bits(1.5 * 2.0**lowest, f32))
        code = b.apply("select", is_least, 0, b.apply("shr", b.add(size, 1 << dropped - 1), dropped))
    else:
        # An addition rounds to the last place of its larger term, which is made the narrow float's.
        exponent = b.apply("max", b.apply("and", size, 0xFF << 23), _bits(2.0**lowest, f32))
        larger = b.add(exponent, dropped << 23)
        total = b.apply("add", *(b.apply("bitcast", it, dtype=f32) for it in (size, larger)))
        steps = b.apply("sub", b.apply("bitcast", total, dtype=i32), larger)
        code = b.add(b.apply("shr", b.add(exponent, -_bits(2.0**lowest, f32)), dropped), steps)
        code = b.apply("or", code, b.apply("and", b.apply("shr", bits, 32 - dtype.width), 1 << dtype.width - 1))
    return b.apply("select", b.apply("ne", x, x), NAN_CODES[dtype], code)
