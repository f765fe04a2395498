"""An LLVM builder for vectors: loops, memory, and the bit tricks that take floats apart and round them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from emmy.ir.types import DType, f16

LANES = 16  # LLVM splits a vector that is wider than the host's
I16, I32, I64, F32, F64 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()
EXPONENT_OF_ZERO, EXPONENT_OF_SPECIAL = -1000, 4000

Vector = Any  # an llvmlite value of LANES elements


def lanes(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, LANES)


def splat(element: ir.Type, number: float) -> Vector:
    return ir.Constant(lanes(element), number)


class VectorBuilder(ir.IRBuilder):
    """A Python number stands for a constant."""

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
        """The body runs at least once."""
        start, stop, step = (I64(bound) if isinstance(bound, int) else bound for bound in (start, stop, step))
        before, body = self.block, self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        index = self.phi(I64)
        index.add_incoming(start, before)
        yield index
        following, after = self.add(index, step), self.append_basic_block()
        index.add_incoming(following, self.block)
        self.cbranch(self.icmp_signed("<", following, stop), body, after)
        self.position_at_end(after)

    def stack(self, element: ir.Type, vectors: int) -> Any:
        slot = self.alloca(lanes(element), vectors)
        slot.type = ir.PointerType()
        return slot

    def at(self, pointer: Any, element: ir.Type, index: Any, pitch: Any = 1) -> Any:
        index, pitch = (I64(factor) if isinstance(factor, int) else factor for factor in (index, pitch))
        return self.gep(pointer, [self.mul(index, pitch)], source_etype=element)

    def read(self, pointer: Any, element: ir.Type, index: Any = 0, pitch: Any = LANES) -> Vector:
        return self.load(self.at(pointer, element, index, pitch), typ=lanes(element), align=1)

    def write(self, vector: Vector, pointer: Any, index: Any = 0, pitch: Any = LANES) -> None:
        self.store(vector, self.at(pointer, vector.type.element, index, pitch), align=1)

    def read_one(self, pointer: Any, element: ir.Type, index: Any) -> Vector:
        """One element, in every lane."""
        scalar = self.load(self.at(pointer, element, index), typ=element, align=1)
        vector = self.insert_element(lanes(element)(ir.Undefined), scalar, I32(0))
        return self.shuffle_vector(vector, vector, splat(I32, 0))

    def holds(self, x: Any, relation: str, y: Any) -> Any:
        element = getattr(x.type, "element", x.type)
        compare = self.icmp_signed if isinstance(element, ir.IntType) else self.fcmp_ordered
        return compare(relation, x, x.type(y) if isinstance(y, int | float) else y)

    def larger(self, x: Any, y: Any) -> Any:
        return self.select(self.holds(x, ">", y), x, x.type(y) if isinstance(y, int) else y)

    def smaller(self, x: Any, y: Any) -> Any:
        return self.select(self.holds(x, "<", y), x, x.type(y) if isinstance(y, int) else y)

    def any(self, flags: Vector) -> Any:
        return self.holds(self.bitcast(flags, ir.IntType(LANES)), "!=", 0)

    def convert(self, x: Vector, element: ir.Type) -> Vector:
        """Between f32 and f64."""
        return x if x.type.element == element else (self.fpext if element == F64 else self.fptrunc)(x, lanes(element))

    def bits(self, x: Vector) -> Vector:
        return self.bitcast(x, lanes(I32))

    def from_bits(self, bits: Vector) -> Vector:
        return self.bitcast(bits, lanes(F32))

    def field(self, bits: Vector, lowest: int, width: int) -> Vector:
        return self.and_(self.lshr(bits, bits.type(lowest)), bits.type((1 << width) - 1))

    def intrinsic(self, name: str, *operands: Vector) -> Vector:
        type = operands[0].type
        name = f"llvm.{name}.v{LANES}{type.element.intrinsic_name}"
        signature = ir.FunctionType(type, [type] * len(operands))
        return self.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), operands)

    def power_of_two(self, exponent: Vector, element: ir.Type) -> Vector:
        """`exponent` is i32, and that of a normal number."""
        if element == F32:
            return self.from_bits(self.shl(self.add(exponent, splat(I32, 127)), splat(I32, 23)))
        biased = self.zext(self.add(exponent, splat(I32, 1023)), lanes(I64))
        return self.bitcast(self.shl(biased, splat(I64, 52)), lanes(F64))

    def exponent(self, x: Vector, dtype: DType) -> Vector:
        """The i32 exponent that the tensor core sees in an f32 which carries a `dtype`."""
        biased = self.field(self.bits(x), 23, 8)
        exponent = self.larger(self.sub(biased, splat(I32, 127)), dtype.lowest_exponent)
        exponent = self.select(self.holds(biased, "==", 255), splat(I32, EXPONENT_OF_SPECIAL), exponent)
        return self.select(self.holds(x, "==", 0.0), splat(I32, EXPONENT_OF_ZERO), exponent)

    def read_carrier(self, pointer: Any, dtype: DType, index: Any, pitch: Any) -> Vector:
        """As f32."""
        if dtype is not f16:
            return self.read(pointer, F32, index, pitch)
        half = self.zext(self.read(pointer, I16, index, pitch), lanes(I32))
        magnitude = self.field(half, 0, 15)
        rebias = self.select(self.holds(magnitude, ">=", 0x7C00), splat(I32, 224 << 23), splat(I32, 112 << 23))
        normal = self.add(self.shl(magnitude, splat(I32, 13)), rebias)
        subnormal = self.bits(self.fmul(self.sitofp(magnitude, lanes(F32)), splat(F32, 2.0**-24)))
        sign = self.shl(self.field(half, 15, 1), splat(I32, 31))
        return self.from_bits(self.or_(sign, self.select(self.holds(magnitude, "<", 0x400), subnormal, normal)))

    def write_carrier(self, x: Vector, pointer: Any, dtype: DType, index: Any, pitch: Any) -> None:
        """`x` is an f32 that holds a value of `dtype`. Every NaN becomes the GPU's."""
        is_nan, bits = self.fcmp_unordered("uno", x, x), self.bits(x)
        if dtype is not f16:
            return self.write(self.select(is_nan, splat(I32, 0x7FFFFFFF), bits), pointer, index, pitch)
        magnitude = self.intrinsic("fabs", x)
        normal = self.smaller(self.sub(self.field(bits, 13, 18), splat(I32, 112 << 10)), 0x7C00)
        subnormal = self.fptosi(self.fmul(magnitude, splat(F32, 2.0**24)), lanes(I32))
        sign = self.shl(self.field(bits, 31, 1), splat(I32, 15))
        half = self.or_(sign, self.select(self.holds(magnitude, "<", 2.0**-14), subnormal, normal))
        self.write(self.trunc(self.select(is_nan, splat(I32, 0x7FFF), half), lanes(I16)), pointer, index, pitch)

    def round_to_f32_toward_zero(self, exact: Vector, kept_bits: int) -> Vector:
        nearest, magnitude = self.convert(exact, F32), self.intrinsic("fabs", exact)
        went_up = self.holds(self.intrinsic("fabs", self.convert(nearest, F64)), ">", magnitude)
        steps_back = self.and_(went_up, self.holds(magnitude, "<", 2.0**128))  # an overflow stays Inf
        bits = self.add(self.bits(nearest), self.sext(steps_back, lanes(I32)))
        truncated = self.from_bits(self.and_(bits, splat(I32, -1 << 23 - kept_bits)))
        return self.fadd(truncated, splat(F32, 0.0))  # -0 becomes +0

    def round_to_f16(self, exact: Vector) -> Vector:
        """To nearest even, as f32. Adding a number whose last place is f16's does the rounding."""
        binade = self.bitcast(self.and_(self.bitcast(exact, lanes(I64)), splat(I64, 0x7FF << 52)), lanes(F64))
        shifter = self.fmul(self.larger(binade, splat(F64, 2.0**-14)), splat(F64, 1.5 * 2.0**42))
        rounded = self.convert(self.fsub(self.fadd(exact, shifter), shifter), F32)
        overflows = self.holds(self.intrinsic("fabs", rounded), ">", 65504.0)
        return self.select(overflows, self.fmul(rounded, splat(F32, float("inf"))), rounded)


def element_of(dtype: DType) -> ir.Type:
    return I16 if dtype is f16 else F32
