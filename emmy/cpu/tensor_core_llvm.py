"""Generates the host's code for a tensor core's arithmetic.

Each vector lane owns one column of the result. A fused block, d = c + a sum of products, goes like this:

1. E is the largest exponent among c and the products, where a product's is the sum of its operands'.
2. Each term is scaled by 2^(F - E) and truncated to an integer. A product is exact in f32 for f16 operands, and in f64
   for bf16, whose range is too wide for f32. Sixteen truncated products just fit an i32, so c joins them in f64.
3. That exact sum is scaled back, and rounded once.

Zeros get an exponent too low to matter, and Inf and NaN one so high that it flags the lane for ordinary IEEE addition.
The code uses no `half` type and no target's intrinsics, so any host that LLVM knows can run it.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import binding, ir

from emmy.ir.types import DType, bf16, f16, f32
from emmy.targets import TensorCore

STEP = 16  # the k of one instruction
LANES = 16  # LLVM splits a vector that is wider than the host's
SCRATCH_BYTES_PER_ELEMENT = 10  # for each element of x: its value, in f64 at most, and its exponent

_BAND = 32  # rows that share the decoding of y. They are independent, which hides a block's latency
_EXPONENT_OF_ZERO, _EXPONENT_OF_SPECIAL = -1000, 4000
_SMALLEST_EXPONENT = {f16: -14, bf16: -126, f32: -126}
_I16, _I32, _I64, _F32, _F64 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()
_INFINITY = float("inf")

Vector = Any  # an llvmlite value of LANES elements


class Arithmetic(NamedTuple):
    operands: DType
    core: TensorCore
    accumulate: str

    @property
    def accumulator(self) -> DType:
        return f16 if self.accumulate == "fp16" else f32

    @property
    def block_result(self) -> DType:
        return f32 if self.accumulate == "fp32" else f16


def _lanes(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, LANES)


def _all(element: ir.Type, number: float) -> Vector:
    return ir.Constant(_lanes(element), number)


class _VectorBuilder(ir.IRBuilder):
    """Loops, vectors in memory, and the bit tricks on floats. A Python number stands for a constant."""

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
        """The body runs at least once."""
        start, stop, step = (_I64(bound) if isinstance(bound, int) else bound for bound in (start, stop, step))
        before, body = self.block, self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)
        index = self.phi(_I64)
        index.add_incoming(start, before)
        yield index
        following, after = self.add(index, step), self.append_basic_block()
        index.add_incoming(following, self.block)
        self.cbranch(self.icmp_signed("<", following, stop), body, after)
        self.position_at_end(after)

    def stack(self, element: ir.Type, vectors: int) -> Any:
        slot = self.alloca(_lanes(element), vectors)
        slot.type = ir.PointerType()
        return slot

    def at(self, pointer: Any, element: ir.Type, index: Any, pitch: Any = 1) -> Any:
        index, pitch = (_I64(factor) if isinstance(factor, int) else factor for factor in (index, pitch))
        return self.gep(pointer, [self.mul(index, pitch)], source_etype=element)

    def read(self, pointer: Any, element: ir.Type, index: Any = 0, pitch: Any = LANES) -> Vector:
        return self.load(self.at(pointer, element, index, pitch), typ=_lanes(element), align=1)

    def write(self, vector: Vector, pointer: Any, index: Any = 0, pitch: Any = LANES) -> None:
        self.store(vector, self.at(pointer, vector.type.element, index, pitch), align=1)

    def read_one(self, pointer: Any, element: ir.Type, index: Any) -> Vector:
        """One element, in every lane."""
        scalar = self.load(self.at(pointer, element, index), typ=element, align=1)
        vector = self.insert_element(_lanes(element)(ir.Undefined), scalar, _I32(0))
        return self.shuffle_vector(vector, vector, _all(_I32, 0))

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
        return x if x.type.element == element else (self.fpext if element == _F64 else self.fptrunc)(x, _lanes(element))

    def bits(self, x: Vector) -> Vector:
        return self.bitcast(x, _lanes(_I32))

    def from_bits(self, bits: Vector) -> Vector:
        return self.bitcast(bits, _lanes(_F32))

    def field(self, bits: Vector, lowest: int, width: int) -> Vector:
        return self.and_(self.lshr(bits, bits.type(lowest)), bits.type((1 << width) - 1))

    def intrinsic(self, name: str, *operands: Vector) -> Vector:
        type = operands[0].type
        name = f"llvm.{name}.v{LANES}{type.element.intrinsic_name}"
        signature = ir.FunctionType(type, [type] * len(operands))
        return self.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), operands)

    def power_of_two(self, exponent: Vector, element: ir.Type) -> Vector:
        """`exponent` is i32, and that of a normal number."""
        if element == _F32:
            return self.from_bits(self.shl(self.add(exponent, _all(_I32, 127)), _all(_I32, 23)))
        biased = self.zext(self.add(exponent, _all(_I32, 1023)), _lanes(_I64))
        return self.bitcast(self.shl(biased, _all(_I64, 52)), _lanes(_F64))

    def exponent(self, x: Vector, dtype: DType) -> Vector:
        """The i32 exponent that the tensor core sees in an f32 which carries a `dtype`."""
        biased = self.field(self.bits(x), 23, 8)
        exponent = self.larger(self.sub(biased, _all(_I32, 127)), _SMALLEST_EXPONENT[dtype])
        exponent = self.select(self.holds(biased, "==", 255), _all(_I32, _EXPONENT_OF_SPECIAL), exponent)
        return self.select(self.holds(x, "==", 0.0), _all(_I32, _EXPONENT_OF_ZERO), exponent)

    def read_carrier(self, pointer: Any, dtype: DType, index: Any, pitch: Any) -> Vector:
        """As f32."""
        if dtype is not f16:
            return self.read(pointer, _F32, index, pitch)
        half = self.zext(self.read(pointer, _I16, index, pitch), _lanes(_I32))
        magnitude = self.field(half, 0, 15)
        rebias = self.select(self.holds(magnitude, ">=", 0x7C00), _all(_I32, 224 << 23), _all(_I32, 112 << 23))
        normal = self.add(self.shl(magnitude, _all(_I32, 13)), rebias)
        subnormal = self.bits(self.fmul(self.sitofp(magnitude, _lanes(_F32)), _all(_F32, 2.0**-24)))
        sign = self.shl(self.field(half, 15, 1), _all(_I32, 31))
        return self.from_bits(self.or_(sign, self.select(self.holds(magnitude, "<", 0x400), subnormal, normal)))

    def write_carrier(self, x: Vector, pointer: Any, dtype: DType, index: Any, pitch: Any) -> None:
        """`x` is an f32 that holds a value of `dtype`. Every NaN becomes the GPU's."""
        is_nan, bits = self.fcmp_unordered("uno", x, x), self.bits(x)
        if dtype is not f16:
            return self.write(self.select(is_nan, _all(_I32, 0x7FFFFFFF), bits), pointer, index, pitch)
        magnitude = self.intrinsic("fabs", x)
        normal = self.smaller(self.sub(self.field(bits, 13, 18), _all(_I32, 112 << 10)), 0x7C00)
        subnormal = self.fptosi(self.fmul(magnitude, _all(_F32, 2.0**24)), _lanes(_I32))
        sign = self.shl(self.field(bits, 31, 1), _all(_I32, 15))
        half = self.or_(sign, self.select(self.holds(magnitude, "<", 2.0**-14), subnormal, normal))
        self.write(self.trunc(self.select(is_nan, _all(_I32, 0x7FFF), half), _lanes(_I16)), pointer, index, pitch)

    def round_to_f32_toward_zero(self, exact: Vector) -> Vector:
        nearest, magnitude = self.convert(exact, _F32), self.intrinsic("fabs", exact)
        went_up = self.holds(self.intrinsic("fabs", self.convert(nearest, _F64)), ">", magnitude)
        steps_back = self.and_(went_up, self.holds(magnitude, "<", 2.0**128))  # an overflow stays Inf
        truncated = self.from_bits(self.add(self.bits(nearest), self.sext(steps_back, _lanes(_I32))))
        return self.fadd(truncated, _all(_F32, 0.0))  # -0 becomes +0

    def round_to_f16(self, exact: Vector) -> Vector:
        """To nearest even, as f32. Adding a number whose last place is f16's does the rounding."""
        binade = self.bitcast(self.and_(self.bitcast(exact, _lanes(_I64)), _all(_I64, 0x7FF << 52)), _lanes(_F64))
        shifter = self.fmul(self.larger(binade, _all(_F64, 2.0**-14)), _all(_F64, 1.5 * 2.0**42))
        rounded = self.convert(self.fsub(self.fadd(exact, shifter), shifter), _F32)
        overflows = self.holds(self.intrinsic("fabs", rounded), ">", 65504.0)
        return self.select(overflows, self.fmul(rounded, _all(_F32, _INFINITY)), rounded)


class _Decoded(NamedTuple):
    """Where operands lie once taken apart: their values, and their exponents as i16."""

    values: Any
    exponents: Any


class _Generator:
    """Writes multiply(x, y, acc, result, scratch, batch, m, n, k, chunk) for contiguous arrays.

    No length is zero, n is a multiple of LANES and, for 16-bit operands, k and chunk are multiples of STEP.
    """

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        self.real = _F64 if arithmetic.operands is bf16 else _F32
        self.module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [ir.PointerType()] * 5 + [_I64] * 5)
        function = ir.Function(self.module, signature, "multiply")
        self.b = b = _VectorBuilder(function.append_basic_block())
        *arrays, scratch, batch, self.m, self.n, self.k, self.chunk = function.args
        self.totals, self.chunk_sums = b.stack(_F32, _BAND), b.stack(_F32, _BAND)
        self.x_parts = _Decoded(scratch, b.at(scratch, self.real, self.m, self.k))
        self.y_parts = _Decoded(b.stack(self.real, STEP), b.stack(_I16, STEP))
        with b.loop(0, batch) as item:
            sizes = b.mul(self.m, self.k), b.mul(self.k, self.n), b.mul(self.m, self.n), b.mul(self.m, self.n)
            dtypes = [arithmetic.operands] * 2 + [arithmetic.accumulator] * 2
            self._matrix(*map(b.at, arrays, map(_element_of, dtypes), [item] * 4, sizes))
        b.ret_void()

    def _matrix(self, x: Any, y: Any, acc: Any, result: Any) -> None:
        b, operands, accumulator = self.b, self.arithmetic.operands, self.arithmetic.accumulator
        if operands is not f32:
            with b.loop(0, b.mul(self.m, self.k), LANES) as index:
                self._decode(b.read_carrier(x, operands, index, 1), self.x_parts, index, 1)
        with b.loop(0, self.m, _BAND) as top, b.loop(0, self.n, LANES) as left:
            rows, corner = b.smaller(b.sub(self.m, top), _BAND), b.add(b.mul(top, self.n), left)
            source, destination = (b.at(array, _element_of(accumulator), corner) for array in (acc, result))
            columns = b.at(y, _element_of(operands), left)
            with b.loop(0, rows) as row:
                b.write(b.read_carrier(source, accumulator, row, self.n), self.totals, row)
            if operands is f32:
                self._fma_chains(b.at(x, _F32, top, self.k), columns, rows)
            elif self.arithmetic.accumulate == "hybrid":
                self._chunks(columns, top, rows)
            else:
                self._blocks(self.totals, columns, top, rows, _I64(0), self.k)
            with b.loop(0, rows) as row:
                b.write_carrier(b.read(self.totals, _F32, row), destination, accumulator, row, self.n)

    def _fma_chains(self, band: Any, columns: Any, rows: Any) -> None:
        b = self.b
        with b.loop(0, self.k) as k:
            y = b.read(columns, _F32, k, self.n)
            with b.loop(0, rows) as row:
                x = b.read_one(b.at(band, _F32, row, self.k), _F32, k)
                b.write(b.intrinsic("fma", x, y, b.read(self.totals, _F32, row)), self.totals, row)

    def _chunks(self, columns: Any, top: Any, rows: Any) -> None:
        b = self.b
        with b.loop(0, self.k, self.chunk) as begin:
            with b.loop(0, rows) as row:
                b.write(_all(_F32, 0.0), self.chunk_sums, row)
            self._blocks(self.chunk_sums, columns, top, rows, begin, b.smaller(b.add(begin, self.chunk), self.k))
            with b.loop(0, rows) as row:
                b.write(b.fadd(b.read(self.totals, _F32, row), b.read(self.chunk_sums, _F32, row)), self.totals, row)

    def _decode(self, operands: Vector, parts: _Decoded, index: Any, pitch: int) -> None:
        b = self.b
        b.write(b.convert(operands, self.real), parts.values, index, pitch)
        b.write(b.trunc(b.exponent(operands, self.arithmetic.operands), _lanes(_I16)), parts.exponents, index, pitch)

    def _blocks(self, sums: Any, columns: Any, top: Any, rows: Any, begin: Any, end: Any) -> None:
        b, products = self.b, self.arithmetic.core.products
        with b.loop(begin, end, products) as k:
            with b.loop(0, products) as i:
                y = b.read_carrier(columns, self.arithmetic.operands, b.add(k, i), self.n)
                self._decode(y, self.y_parts, i, LANES)
            with b.loop(0, rows) as row:
                first = b.add(b.mul(b.add(top, row), self.k), k)
                x = _Decoded(b.at(self.x_parts.values, self.real, first), b.at(self.x_parts.exponents, _I16, first))
                self._fused_block(x, b.at(sums, _F32, row, LANES))

    def _product(self, x: _Decoded, i: Any) -> Vector:
        return self.b.fmul(self.b.read_one(x.values, self.real, i), self.b.read(self.y_parts.values, self.real, i))

    def _fused_block(self, x: _Decoded, place: Any) -> None:
        """Replaces the c at `place` with d."""
        b, core, dtype = self.b, self.arithmetic.core, self.arithmetic.block_result
        c, terms = b.read(place, _F32), range(core.products)
        exponents = [b.add(b.read_one(x.exponents, _I16, i), b.read(self.y_parts.exponents, _I16, i)) for i in terms]
        largest = b.larger(b.sext(_tree(b.larger, exponents), _lanes(_I32)), b.exponent(c, dtype))
        largest = b.larger(largest, core.lowest_exponent_f16 if dtype is f16 else core.lowest_exponent_f32)

        shift = b.sub(_all(_I32, core.fraction_bits), largest)
        wide_scale = b.power_of_two(shift, _F64)
        # Beyond these limits every f16 product truncates to zero, or is zero. They keep the scale within f32.
        scale = wide_scale if self.real == _F64 else b.power_of_two(b.smaller(b.larger(shift, -40), 80), _F32)
        products = _tree(b.add, [b.fptosi(b.fmul(self._product(x, i), scale), _lanes(_I32)) for i in terms])
        addend = b.fptosi(b.fmul(b.convert(c, _F64), wide_scale), _lanes(_I32))
        total = b.fadd(b.sitofp(products, _lanes(_F64)), b.sitofp(addend, _lanes(_F64)))
        exact = b.fmul(total, b.power_of_two(b.neg(shift), _F64))
        d = b.round_to_f16(exact) if dtype is f16 else b.round_to_f32_toward_zero(exact)

        is_special = b.holds(largest, ">", _EXPONENT_OF_SPECIAL // 2)
        with b.if_else(b.any(is_special), likely=False) as (some, none):
            with some:  # no finite term overflows `real`, so the sum is the Inf or NaN that the specials make
                ordinary = reduce(b.fadd, [self._product(x, i) for i in terms], b.convert(c, self.real))
                b.write(b.select(is_special, b.convert(ordinary, _F32), d), place)
            with none:
                b.write(d, place)


def _element_of(dtype: DType) -> ir.Type:
    return _I16 if dtype is f16 else _F32


def _tree(combine: Callable[[Vector, Vector], Vector], terms: Sequence[Vector]) -> Vector:
    half = len(terms) // 2
    return combine(_tree(combine, terms[:half]), _tree(combine, terms[half:])) if half else terms[0]


def generate(arithmetic: Arithmetic) -> str:
    return str(_Generator(arithmetic).module)


def host_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # on some arm64 systems LLVM cannot ask, and the CPU's name implies them
        features = ""
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu=binding.get_host_cpu_name(), features=features, jit=True)


def load(arithmetic: Arithmetic, machine: binding.TargetMachine) -> Callable[..., None]:
    """ctypes releases the GIL for each call of the result."""
    module = binding.parse_assembly(generate(arithmetic), binding.create_context())
    module.triple = machine.triple
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5, *[ctypes.c_int64] * 5)
    function: Any = signature(engine.get_function_address("multiply"))
    function.engine = engine  # which owns the code
    return function


_functions: dict[Arithmetic, Callable[..., None]] = {}
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def compiled(arithmetic: Arithmetic) -> Callable[..., None]:
    if arithmetic not in _functions:
        with _compiling:
            if arithmetic not in _functions:
                _functions[arithmetic] = load(arithmetic, host_machine())
    return _functions[arithmetic]
