"""Builds thread-level IR: scalar arithmetic, machine instructions, and control flow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Literal

from emmy.hardware.targets import Target
from emmy.ir.core import Effect, Region, Value
from emmy.ir.fold import FoldingBuilder, identity_of
from emmy.ir.machine import Rounding
from emmy.ir.ops import For, If, Loop
from emmy.ir.ops.thread import (
    Elect,
    Instruction,
    LoadGlobal,
    LoadShared,
    MixedAdd,
    Pack,
    Paired,
    PairedFma,
    Pin,
    RoundAndPack,
    RoundToTf32,
    Shuffle,
    Special,
    SpecialRegister,
    StoreGlobal,
    StoreShared,
    Unpack,
)
from emmy.ir.scalar import to_bits
from emmy.ir.types import DType, Memory, TileType, bf16, bool_, f16, f32, i8, i32, i64, u8, u32

Operand = Value | int
LARGEST_OFFSET = 1 << 16


def split_offset(value: Value) -> tuple[Value, int]:
    """An integer as another one plus a small constant."""
    offset = op.operands[1].constant if (op := value.made_by("add")) else None
    return (op.operands[0], offset) if op and offset is not None and abs(offset) <= LARGEST_OFFSET else (value, 0)


class ThreadBuilder(FoldingBuilder):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def elementwise(self, kind: str, operands: list[Value], dtype: DType) -> Value:
        if kind == "add" and dtype is f32 and self.target.has("mixed_add"):
            for widened, other in (operands, operands[::-1]):
                if (cast := widened.made_by("cast")) and cast.operands[0].dtype is f16:
                    return self.emit(MixedAdd(), [cast.operands[0], other], [f32])[0]
        if kind == "cast" and operands[0].dtype in (i8, u8) and dtype in (f32, bf16) and operands[0].constant is None:
            zero = 0x4B000000 - operands[0].dtype.limits[0]  # as in `_bytes_as_f16`
            biased = self.apply("xor", self.cast(self.cast(operands[0], u8), i32), zero)
            single = self.apply("sub", *(self.apply("bitcast", x, dtype=f32) for x in (biased, self.const(zero, i32))))
            return self.cast(single, dtype)
        return super().elementwise(kind, operands, dtype)

    def add_offsets_last(self, x: Value, y: Value) -> Value:
        (x, x_offset), (y, y_offset) = split_offset(x), split_offset(y)
        return self.add(self.add(x, y), x_offset + y_offset)

    def add(self, *terms: Operand) -> Value:
        return self.apply("add", terms[0], self.add(*terms[1:]) if len(terms) > 2 else terms[1])

    def mul(self, x: Value, y: Operand) -> Value:
        return self.apply("mul", x, y)

    def all(self, *conditions: Value) -> Value:
        return reduce(lambda x, y: self.apply("and", x, y), conditions, self.const(True, bool_))

    def clamp(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.apply("min", self.apply("max", x, low), high)

    def digit(self, number: Value, below: int, size: int) -> Value:
        return self.apply("urem", self.apply("udiv", number, below), size)

    def divmod(self, x: Value, y: Value) -> list[Value]:
        """For x >= 0 and y > 0. ptxas calls a routine for 64 bits, and a call costs a wgmma kernel its overlap."""
        if x.dtype is not i64 or y.constant is not None:
            return [self.apply("udiv", x, y), self.apply("urem", x, y)]

        def short() -> list[Value]:
            return [self.cast(self.apply(kind, self.cast(x, i32), self.cast(y, i32)), i64) for kind in ("udiv", "urem")]

        def next_bit(step: Value, state: list[Value]) -> list[Value]:
            quotient, rest = state
            shift = self.cast(self.apply("sub", 62, step), i64)
            fits = self.apply("le", y, self.apply("shr", rest, shift))
            less = self.apply("sub", rest, self.apply("shl", y, shift))
            return [self.add(quotient, quotient, self.cast(fits, i64)), self.apply("select", fits, less, rest)]

        small = self.apply("le", self.apply("or", x, y), i32.limits[1])
        return self.branch(small, short, lambda: self.loop(0, 63, 1, [self.const(0, i64), x], next_bit), rare=1)

    def emit(
        self,
        instruction: Instruction,
        operands: Sequence[Operand] = (),
        results: Sequence[DType] = (),
        *,
        guard: Value | None = None,
        otherwise: Sequence[Value] = (),
    ) -> list[Value]:
        """Threads where `guard` is false skip it, and get `otherwise` for results."""
        assert instruction.needs is None or self.target.has(instruction.needs), instruction
        values = [operand if isinstance(operand, Value) else self.const(operand, i32) for operand in operands]
        if guard is not None and guard.constant is False:
            return list(otherwise)
        if guard is not None and guard.constant is None:
            values, instruction.guarded = [*values, *otherwise, guard], True
        if instruction.effect is not Effect.PURE:
            return self.op(instruction, values, map(TileType, results)).results
        key = identity_of(instruction), tuple(values), tuple(results)
        if key not in self.built:
            self.built[key] = self.op(instruction, values, map(TileType, results)).results
            self.scopes[-1].append(key)
        return self.built[key]

    def special(self, name: SpecialRegister) -> Value:
        return self.emit(Special(name=name), (), [i32])[0]

    def pack(self, values: Sequence[Value]) -> list[Value]:
        """Elements as the words that memory holds. A last word may be partly filled."""
        dtype = values[0].dtype
        if dtype.bits == 64:
            return [self.cast(half, i32) for value in values for half in (value, self.apply("shr", value, 32))]
        if dtype.bits == 32:
            return [self.apply("bitcast", value, dtype=i32) for value in values]
        if dtype.bits == 16:
            return [self._pair(values[n], values[min(n + 1, len(values) - 1)]) for n in range(0, len(values), 2)]
        values = [self.apply("bitcast", value, dtype=u8) for value in values] if dtype.is_narrow else values
        placed = [self.apply("shl", self.cast(self.cast(value, u8), i32), n % 4 * 8) for n, value in enumerate(values)]
        return [reduce(lambda x, y: self.apply("or", x, y), placed[n : n + 4]) for n in range(0, len(values), 4)]

    def _pair(self, low: Value, high: Value) -> Value:
        if (origin := low.made_by(Unpack)) and origin.results == [low, high]:
            return origin.operands[0]
        if low.constant is not None and high.constant is not None:
            bits = to_bits(low.dtype, [low.constant, high.constant]).tolist()
            return self.const(bits[0] | bits[1] << 16, i32)
        sources = [op.operands[0] for value in (low, high) if (op := value.made_by("cast"))]
        if low.dtype.is_float and [source.dtype for source in sources] == [f32, f32]:
            return self.emit(RoundAndPack(dtype=low.dtype.name), sources, [i32])[0]
        if low.dtype is f16 and [source.dtype for source in sources] in ([i8, i8], [u8, u8]):
            return self._bytes_as_f16(*sources)
        return self.emit(Pack(), [low, high], [i32])[0]

    def _bytes_as_f16(self, low: Value, high: Value) -> Value:
        """A conversion is slow. Under the exponent of 1024, a byte is a number already."""
        zero = 0x6400 - low.dtype.limits[0]
        low, high = (self.cast(self.cast(value, u8), i32) for value in (low, high))
        biased = self.apply("xor", self.apply("or", low, self.apply("shl", high, 16)), zero * 0x10001)
        return self.paired("sub", f16, biased, zero * 0x10001)

    def unpack(self, words: Sequence[Value], dtype: DType, count: int) -> list[Value]:
        if dtype.bits == 64:
            halves = zip(words[::2], words[1::2], strict=True)
            return [
                self.apply("or", self.cast(self.cast(low, u32), dtype), self.apply("shl", self.cast(high, dtype), 32))
                for low, high in halves
            ]
        if dtype.bits == 32:
            return [self.apply("bitcast", word, dtype=dtype) for word in words]
        if dtype.bits == 16:
            return [half for word in words for half in self.emit(Unpack(), [word], [dtype, dtype])][:count]
        kind = "bitcast" if dtype.is_narrow else "cast"
        return [
            self.apply(kind, self.cast(self.apply("shr", words[n // 4], n % 4 * 8), u8), dtype=dtype)
            for n in range(count)
        ]

    def load(
        self, memory: Memory, address: tuple[Value, int], fills: Sequence[Value], guard: Value | None = None
    ) -> list[Value]:
        """Neighbouring elements in one instruction, as many as `fills`, which is what a thread left out gets."""
        words, dtype = self.pack(fills), fills[0].dtype
        load = (LoadShared if memory is Memory.SHARED else LoadGlobal)(
            offset=address[1], bytes=dtype.bytes_for(len(fills))
        )
        return self.unpack(
            self.emit(load, address[:1], [i32] * len(words), guard=guard, otherwise=words), dtype, len(fills)
        )

    def store(
        self, memory: Memory, address: tuple[Value, int], values: Sequence[Value], guard: Value | None = None
    ) -> None:
        size = values[0].dtype.bytes_for(len(values))
        store = (StoreShared if memory is Memory.SHARED else StoreGlobal)(offset=address[1], bytes=size)
        self.emit(store, [address[0], *self.pack(values)], guard=guard)

    def paired(self, function: str, dtype: DType, x: Value, y: Operand) -> Value:
        """Adds, subtracts or multiplies both 16-bit floats of two words."""
        if dtype is f16 or self.target.has("packed_bf16"):
            return self.emit(Paired(function=function, dtype=dtype.name), [x, y], [i32])[0]
        one, minus_one, minus_zero = (int(bits) * 0x10001 for bits in to_bits(bf16, [1, -1, -0.0]))
        terms: dict[str, list[Operand]] = {"add": [x, one, y], "sub": [y, minus_one, x], "mul": [x, y, minus_zero]}
        return self.emit(PairedFma(), terms[function], [i32])[0]

    def to_tf32(self, value: Value, rounding: Rounding) -> Value:
        """From an f32 or its word, as a word."""
        return self.emit(RoundToTf32(rounding=rounding), [self.apply("bitcast", value, dtype=f32)], [i32])[0]

    def pin(self, value: Value) -> Value:
        return self.unpack([self.emit(Pin(), [word], [i32])[0] for word in self.pack([value])], value.dtype, 1)[0]

    def shuffle(self, value: Value, mode: Literal["bfly", "idx"], lane: Operand) -> Value:
        words = [self.emit(Shuffle(mode=mode), [word, lane], [i32])[0] for word in self.pack([value])]
        return self.unpack(words, value.dtype, 1)[0]

    @contextmanager
    def when(self, condition: Value, rare: int | None = None) -> Iterator[Region]:
        with self.inside(Region()) as taken:
            yield taken
        self.op(If(rare=rare), [condition], (), [taken, Region()])

    @contextmanager
    def in_one_lane(self) -> Iterator[Region]:
        # Unlike a test of the lane's number, elect tells ptxas that TMA's operands need no loop over lanes.
        with self.when(self.emit(Elect(), (), [bool_])[0]) as region:
            yield region

    def branch(
        self,
        condition: Value,
        then: Callable[[], list[Value]],
        otherwise: Callable[[], list[Value]],
        rare: int | None = None,
    ) -> list[Value]:
        if condition.constant is not None:
            return then() if condition.constant else otherwise()
        regions = [Region(), Region()]
        for region, body in zip(regions, (then, otherwise), strict=True):
            with self.inside(region):
                region.results = body()
        return self.op(If(rare=rare), [condition], [value.type for value in regions[0].results], regions).results

    def loop(
        self,
        start: Operand,
        stop: Operand,
        step: Operand,
        initial: Sequence[Value],
        body: Callable[[Value, list[Value]], list[Value]],
    ) -> list[Value]:
        dtype = next((bound.dtype for bound in (start, stop, step) if isinstance(bound, Value)), i32)
        bounds = [bound if isinstance(bound, Value) else self.const(bound, dtype) for bound in (start, stop, step)]
        return self.repeat(For(), bounds, dtype, initial, body)

    def repeat(
        self,
        loop: Loop,
        bounds: Sequence[Value],
        dtype: DType,
        initial: Sequence[Value],
        body: Callable[[Value, list[Value]], list[Value]],
    ) -> list[Value]:
        types = [value.type for value in initial]
        with self.inside(Region(map(Value, [TileType(dtype), *types]))) as region:
            region.results = body(region.arguments[0], region.arguments[1:])
        return self.op(loop, [*bounds, *initial], types, [region]).results
