"""Lowers what takes a tile's elements to other threads: by shuffles within a warp, or through the scratch area."""

from functools import reduce

import numpy as np

from emmy.backend.state import Lowering, Position, Rules
from emmy.ir.core import Value
from emmy.ir.exchange import Exchange, Placement, Route
from emmy.ir.ops import Bincount, Move, Take
from emmy.ir.ops.thread import AddShared
from emmy.ir.types import DType, Memory, SharedType, i32, i64

Vector = tuple[slice, tuple[Value, int], Value]  # a run of registers, its address, and whether it is in the window


def _move(b: Lowering, op: Move) -> list[object]:
    source = op.source
    if isinstance(source.type, SharedType):
        return [b.lowered[source].transposed()]
    registers = [register for value in op.operands for register in b.lowered[value]]
    if op.exchanges:
        return [_exchange(b, op, Exchange.of(op, b.warps))]
    if op.shuffles:
        return [_by_shuffles(b, registers, Exchange.of(op, b.warps).routes() or [])]
    if op.renaming is None:  # from a scalar
        return [b.registers(source, b.layout(op.result))]
    return [[registers[number] for number in op.renaming]]


def _by_shuffles(b: Lowering, registers: list[Value], routes: list[list[Route]]) -> list[Value]:
    per_word = max(1, registers[0].dtype.count_in(4))
    fetched: dict[tuple[int, tuple[int, ...]], list[Value]] = {}

    def fetch(route: Route) -> Value:
        if route.lanes is None:
            return registers[route.register]
        word, place = divmod(route.register, per_word)
        if (word, route.lanes) not in fetched:
            values, mask = registers[word * per_word : (word + 1) * per_word], route.lanes[0]
            is_butterfly = all(source == lane ^ mask for lane, source in enumerate(route.lanes))
            words = [
                b.shuffle(it, "bfly", mask) if is_butterfly else b.shuffle(it, "idx", _look_up(b, route.lanes))
                for it in b.pack(values)
            ]
            fetched[word, route.lanes] = b.unpack(words, values[0].dtype, len(values))
        return fetched[word, route.lanes][place]

    def choose(value: Value, route: Route) -> Value:
        return b.apply("select", b.apply("ne", _look_up(b, route.takers), 0), fetch(route), value)

    return [reduce(choose, others, fetch(first)) for first, *others in routes]


def _look_up(b: Lowering, table: tuple[int, ...]) -> Value:
    """table[lane]. Each of its bits is a constant, the lane's own, or one bit of a word."""
    kept, flipped, terms = 0, 0, []
    for bit in range(max(table).bit_length()):
        column = [entry >> bit & 1 for entry in table]
        if len({value ^ lane >> bit & 1 for lane, value in enumerate(column)}) == 1:
            kept, flipped = kept | 1 << bit, flipped | column[0] << bit
        elif len(set(column)) == 1:
            flipped |= column[0] << bit
        else:
            word = sum(value << lane for lane, value in enumerate(column))
            terms.append(b.apply("shl", b.apply("and", b.apply("shr", word, b.lane), 1), bit))
    return reduce(lambda x, y: b.apply("or", x, y), terms, b.apply("xor", b.apply("and", b.lane, kept), flipped))


def _windows(b: Lowering, length: int, dtype: DType) -> list[range]:
    size = b.schedule.scratch.bytes // dtype.bytes
    return [range(start, min(start + size, length)) for start in range(0, length, size)]


def _write(b: Lowering, values: list[Value], sides: tuple[Placement, ...], window: range) -> None:
    if window.start:
        b.barrier()
    for value, source in zip(values, sides, strict=True):
        writer = b.is_first_copy(source.layout)
        for registers, address, guard in _vectors(b, source, value.dtype, window):
            b.store(Memory.SHARED, address, b.lowered[value][registers], b.all(writer, guard))
    b.barrier()


def _exchange(b: Lowering, op: Move, exchange: Exchange) -> list[Value]:
    """Through the scratch area, one window of the line at a time."""
    dtype = op.result.dtype
    result = [b.const(0, dtype)] * exchange.result.layout.registers
    for window in _windows(b, exchange.length, dtype):
        _write(b, op.operands, exchange.sources, window)
        for registers, address, guard in _vectors(b, exchange.result, dtype, window):
            result[registers] = b.load(Memory.SHARED, address, result[registers], guard)
    return result


def _place(b: Lowering, side: Placement, positions: list[Position]) -> tuple[Value, int]:
    """As a part that only the thread knows, and a constant."""
    if side.remap is not None:
        axis, position = side.remap.axis, b.whole(positions[side.remap.axis])
        moved = b.add(b.mul(b.apply("udiv", position, side.remap.repeats), side.remap.step), side.remap.start)
        moved = b.apply("min", b.apply("xor", moved, side.remap.flip), side.remap.source.shape[axis] - 1)
        positions = [*positions[:axis], Position(moved, frozenset()), *positions[axis + 1 :]]
    pairs = list(zip(positions, side.strides, strict=True))
    dynamic = b.add(b.const(0, i32), 0, *(b.mul(position.dynamic, stride) for position, stride in pairs))
    return dynamic, side.offset + sum(position.constant * stride for position, stride in pairs)


def _vectors(b: Lowering, side: Placement, dtype: DType, window: range) -> list[Vector]:
    positions, width, vectors = b.positions(side.layout), _widest_run(side, dtype.count_in(16)), []
    for register in range(0, side.layout.registers, width):
        places = side.places[register][side.places[register] >= 0]
        inside = (places >= window.start) & (places < window.stop)
        if not inside.any():
            continue
        first, offset = _place(b, side, positions[register])
        offset -= window.start
        guard = b.is_live(positions[register], side.shape)
        if not inside.all():
            guard = b.all(guard, b.apply("le", -offset, first), b.apply("lt", first, len(window) - offset))
        address = b.add(b.shared, b.mul(first, dtype.bytes)), b.schedule.scratch.offset + offset * dtype.bytes
        vectors.append((slice(register, register + width), address, guard))
    return vectors


def _widest_run(side: Placement, width: int) -> int:
    while width > 1:
        if side.layout.registers % width == 0:
            runs = side.places.reshape(-1, width, side.places.shape[1])
            steps = np.arange(width)[:, None]
            aligned = (runs == runs[:, :1] + steps) & (runs[:, :1] % width == 0)
            if np.where(runs[:, :1] < 0, runs < 0, aligned).all():
                break
        width //= 2
    return width


def _within(b: Lowering, index: Value, allowed: range) -> Value:
    index = b.cast(index, i32 if index.dtype.bits < 32 or index.dtype is i32 else i64)
    return b.all(b.apply("le", allowed.start, index), b.apply("lt", index, allowed.stop))


def _take(b: Lowering, op: Take) -> list[list[Value]]:
    source, dtype, layout = Placement.in_order(op.source), op.result.dtype, b.layout(op.result)
    strides = [stride * (length > 1) for stride, length in zip(source.strides, source.shape, strict=True)]
    others = Placement(layout, op.result.shape, (*strides[: op.axis], 0, *strides[op.axis + 1 :]))
    result = [b.const(0, dtype)] * layout.registers
    for window in _windows(b, op.source.type.size, dtype):
        _write(b, [op.source], (source,), window)
        for n, (index, positions) in enumerate(zip(b.registers(op.indices, layout), b.positions(layout), strict=True)):
            place = b.add(*_place(b, others, positions), b.mul(b.cast(index, i32), strides[op.axis]))
            guard = b.all(b.is_live(positions, others.shape), _within(b, index, range(source.shape[op.axis])))
            guard = guard if len(window) == op.source.type.size else b.all(guard, _within(b, place, window))
            address = b.add(b.shared, b.mul(place, dtype.bytes)), b.schedule.scratch.offset - window.start * dtype.bytes
            (result[n],) = b.load(Memory.SHARED, address, [result[n]], guard)
    return [result]


def _bincount(b: Lowering, op: Bincount) -> list[list[Value]]:
    bins, dtype, layout = Placement.in_order(op.result), op.result.dtype, b.layout(op.ids)
    zero, scratch = b.const(0, dtype), b.schedule.scratch.offset
    result = [zero] * bins.layout.registers
    for window in _windows(b, bins.shape[0], dtype):
        if window.start:
            b.barrier()
        for first in range(0, len(window), b.threads):
            address = b.add(b.shared, b.mul(b.thread, dtype.bytes)), scratch + first * dtype.bytes
            b.store(Memory.SHARED, address, [zero], b.apply("lt", b.thread, len(window) - first))
        b.barrier()
        for id, weight, at in zip(b.lowered[op.ids], b.registers(op.weights, layout), b.positions(layout), strict=True):
            guard = b.all(b.is_first_copy(layout), b.is_live(at, op.ids.shape), _within(b, id, window))
            add = AddShared(offset=scratch - window.start * dtype.bytes, bytes=dtype.bytes, dtype=dtype.name)
            b.emit(add, [b.add(b.shared, b.mul(b.cast(id, i32), dtype.bytes)), weight], guard=guard)
        b.barrier()
        for registers, address, guard in _vectors(b, bins, dtype, window):
            result[registers] = b.load(Memory.SHARED, address, result[registers], guard)
    return [result]


RULES: Rules = {Move: _move, Take: _take, Bincount: _bincount}
