"""Generates the host's code for a tensor core's arithmetic.

Each vector lane owns one column of the result. A fused block, d = c + a sum of products, goes like this:

1. E is the largest exponent among c and the products, where a product's is the sum of its operands'.
2. Each term is scaled by 2^(F - E) and truncated to an integer. A product is exact in f32 for f16 and FP8, and in f64
   for the others, whose range is too wide for f32. Sixteen truncated products just fit an i32, and the rest is f64.
3. That exact sum is scaled back, and rounded once.

Zeros get an exponent too low to matter, and Inf and NaN one so high that it flags the lane for ordinary IEEE addition.
The code uses no `half` type and no target's intrinsics, so any host that LLVM knows can run it.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import binding, ir

from emmy.cpu.tensor_core_vectors import (
    EXPONENT_OF_SPECIAL,
    F32,
    F64,
    I16,
    I32,
    I64,
    LANES,
    Vector,
    VectorBuilder,
    element_of,
    lanes,
    splat,
)
from emmy.ir.machine import TensorCore
from emmy.ir.types import FP8, DType, f16, f32

SCRATCH_BYTES_PER_ELEMENT = 10  # for each element of x: its value, in f64 at most, and its exponent

_BAND = 32  # rows that share the decoding of y. They are independent, which hides a block's latency


class Arithmetic(NamedTuple):
    factors: tuple[DType, DType]
    sums: DType  # of each fused block
    core: TensorCore | None  # None for FMAs
    step: int  # the k of one instruction
    promotes: bool

    @property
    def operands(self) -> DType:
        """Both are carried as this is."""
        return self.factors[0]

    @property
    def accumulator(self) -> DType:
        return f32 if self.promotes else self.sums


class _Decoded(NamedTuple):
    """Where operands lie once taken apart: their values, and their exponents as i16."""

    values: Any
    exponents: Any


class _Generator:
    """Writes multiply(x, y, acc, result, scratch, batch, m, n, k, chunk) for contiguous arrays.

    No length is zero. k and chunk are multiples of the step; n, and for a tensor core m × k, are multiples of LANES.
    """

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        self.real = F32 if arithmetic.operands in (f16, *FP8) else F64
        self.module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [ir.PointerType()] * 5 + [I64] * 5)
        function = ir.Function(self.module, signature, "multiply")
        self.b = b = VectorBuilder(function.append_basic_block())
        *arrays, scratch, batch, self.m, self.n, self.k, self.chunk = function.args
        self.totals, self.chunk_sums = b.stack(F32, _BAND), b.stack(F32, _BAND)
        self.x_parts = _Decoded(scratch, b.at(scratch, self.real, self.m, self.k))
        self.y_parts = _Decoded(b.stack(self.real, arithmetic.step), b.stack(I16, arithmetic.step))
        with b.loop(0, batch) as item:
            sizes = b.mul(self.m, self.k), b.mul(self.k, self.n), b.mul(self.m, self.n), b.mul(self.m, self.n)
            dtypes = [arithmetic.operands] * 2 + [arithmetic.accumulator] * 2
            self._matrix(*map(b.at, arrays, map(element_of, dtypes), [item] * 4, sizes))
        b.ret_void()

    @property
    def core(self) -> TensorCore:
        assert self.arithmetic.core is not None
        return self.arithmetic.core

    def _matrix(self, x: Any, y: Any, acc: Any, result: Any) -> None:
        b, operands, accumulator = self.b, self.arithmetic.operands, self.arithmetic.accumulator
        if (core := self.arithmetic.core) is not None:
            with b.loop(0, b.mul(self.m, self.k), LANES) as index:
                self._decode(b.read_carrier(x, operands, index, 1), 0, index, 1)
        with b.loop(0, self.m, _BAND) as top, b.loop(0, self.n, LANES) as left:
            rows, corner = b.smaller(b.sub(self.m, top), _BAND), b.add(b.mul(top, self.n), left)
            source, destination = (b.at(array, element_of(accumulator), corner) for array in (acc, result))
            columns = b.at(y, element_of(operands), left)
            with b.loop(0, rows) as row:
                b.write(b.read_carrier(source, accumulator, row, self.n), self.totals, row)
            if core is None:
                self._fma_chains(b.at(x, F32, top, self.k), columns, rows)
            elif self.arithmetic.promotes:
                self._chunks(columns, top, rows)
            else:
                self._blocks(self.totals, columns, top, rows, I64(0), self.k)
            with b.loop(0, rows) as row:
                b.write_carrier(b.read(self.totals, F32, row), destination, accumulator, row, self.n)

    def _fma_chains(self, band: Any, columns: Any, rows: Any) -> None:
        b = self.b
        with b.loop(0, self.k) as k:
            y = b.read(columns, F32, k, self.n)
            with b.loop(0, rows) as row:
                x = b.read_one(b.at(band, F32, row, self.k), F32, k)
                b.write(b.intrinsic("fma", x, y, b.read(self.totals, F32, row)), self.totals, row)

    def _chunks(self, columns: Any, top: Any, rows: Any) -> None:
        b = self.b
        with b.loop(0, self.k, self.chunk) as begin:
            with b.loop(0, rows) as row:
                b.write(splat(F32, 0.0), self.chunk_sums, row)
            self._blocks(self.chunk_sums, columns, top, rows, begin, b.smaller(b.add(begin, self.chunk), self.k))
            with b.loop(0, rows) as row:
                b.write(b.fadd(b.read(self.totals, F32, row), b.read(self.chunk_sums, F32, row)), self.totals, row)

    def _decode(self, operands: Vector, side: int, index: Any, pitch: int) -> None:
        b, parts, dtype = self.b, (self.x_parts, self.y_parts)[side], self.arithmetic.factors[side]
        b.write(b.convert(operands, self.real), parts.values, index, pitch)
        b.write(b.trunc(b.exponent(operands, dtype), lanes(I16)), parts.exponents, index, pitch)

    def _blocks(self, sums: Any, columns: Any, top: Any, rows: Any, begin: Any, end: Any) -> None:
        b, products = self.b, self.core.products
        with b.loop(begin, end, products) as k:
            with b.loop(0, products) as i:
                y = b.read_carrier(columns, self.arithmetic.operands, b.add(k, i), self.n)
                self._decode(y, 1, i, LANES)
            with b.loop(0, rows) as row:
                first = b.add(b.mul(b.add(top, row), self.k), k)
                x = _Decoded(b.at(self.x_parts.values, self.real, first), b.at(self.x_parts.exponents, I16, first))
                self._fused_block(x, b.at(sums, F32, row, LANES))

    def _product(self, x: _Decoded, i: Any) -> Vector:
        return self.b.fmul(self.b.read_one(x.values, self.real, i), self.b.read(self.y_parts.values, self.real, i))

    def _fused_block(self, x: _Decoded, place: Any) -> None:
        """Replaces the c at `place` with d."""
        b, core, dtype = self.b, self.core, self.arithmetic.sums
        c, terms = b.read(place, F32), range(core.products)
        exponents = [b.add(b.read_one(x.exponents, I16, i), b.read(self.y_parts.exponents, I16, i)) for i in terms]
        largest = b.larger(b.sext(_tree(b.larger, exponents), lanes(I32)), b.exponent(c, dtype))
        largest = b.larger(largest, core.lowest_exponent_f16 if dtype is f16 else core.lowest_exponent_f32)

        shift = b.sub(splat(I32, core.fraction_bits), largest)
        wide_scale = b.power_of_two(shift, F64)
        # Beyond these limits every f16 product truncates to zero, or is zero. They keep the scale within f32.
        scale = wide_scale if self.real == F64 else b.power_of_two(b.smaller(b.larger(shift, -40), 80), F32)
        products = [b.fptosi(b.fmul(self._product(x, i), scale), lanes(I32)) for i in terms]
        sums = [_tree(b.add, products[first : first + 16]) for first in terms[::16]]
        addend = b.fptosi(b.fmul(b.convert(c, F64), wide_scale), lanes(I32))
        total = _tree(b.fadd, [b.sitofp(it, lanes(F64)) for it in (*sums, addend)])
        exact = b.fmul(total, b.power_of_two(b.neg(shift), F64))
        d = b.round_to_f16(exact) if dtype is f16 else b.round_to_f32_toward_zero(exact, core.kept_bits)

        is_special = b.holds(largest, ">", EXPONENT_OF_SPECIAL // 2)
        with b.if_else(b.any(is_special), likely=False) as (some, none):
            with some:  # no finite term overflows `real`, so the sum is the Inf or NaN that the specials make
                ordinary = reduce(b.fadd, [self._product(x, i) for i in terms], b.convert(c, self.real))
                b.write(b.select(is_special, b.convert(ordinary, F32), d), place)
            with none:
                b.write(d, place)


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
