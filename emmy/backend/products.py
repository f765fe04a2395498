"""Lowers products that warps make on their own: by `mma.sync`, or by FMAs for f32.

Both operands are seen as [row of x or column of y, k]. A *matrix* is 8 rows of that in one word of each lane: lane l
has row l // 4, and the (l % 4)-th word along k.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import reduce

from emmy.backend.global_memory import GlobalTile
from emmy.backend.shared_memory import SharedTile
from emmy.backend.state import Lowering, Position
from emmy.ir.core import Value
from emmy.ir.layout import WarpTiling
from emmy.ir.machine import Offsets, ProductInstruction
from emmy.ir.ops import Dot
from emmy.ir.ops.thread import LoadMatrix, Mma, ScaledMma
from emmy.ir.types import Memory, e8m0, f16, f32, i32

_HELD_FRAGMENTS = 16  # of x, four registers each, kept while a hybrid chunk passes over y
_FMA_DEPTH = 4  # values of k that one 16-byte load brings
_FMA_UNROLLED = 8  # and in one step of the loop, after which a swizzle repeats


class _Operand:
    def __init__(self, b: Lowering, instruction: ProductInstruction, value: Value, k_axis: int) -> None:
        self.instruction = instruction
        self.b, self.value, self.k_axis, self.source = b, value, k_axis, b.lowered[value]

    def _ordered(self, row: Position, k: Position) -> tuple[Position, Position]:
        return (row, k) if self.k_axis else (k, row)

    def elements(self, row: Position, k: Position, count: int) -> list[Value]:
        """`count` values along k."""
        b, source = self.b, self.source
        if isinstance(source, GlobalTile):
            places = [self._ordered(row, k + step) for step in range(count)]
            fill = [b.scalar(source.access.value)]
            return [x for at in places for x in b.load(Memory.GLOBAL, source.address(at), fill, source.takes_part(at))]
        run = count if source.type.inner_axis == self.k_axis else 1
        addresses = [source.address(b, self._ordered(row, k + step), run) for step in range(0, count, run)]
        return [
            x for address in addresses for x in b.load(Memory.SHARED, address, [b.const(0, self.value.dtype)] * run)
        ]

    def columns(self, rows: list[Position], k: Position, count: int) -> dict[Position, list[Value]]:
        """`elements` for each of several rows, which come in neighbouring pairs."""
        b, source, zeros = self.b, self.source, [self.b.const(0, self.value.dtype)] * 2
        if (
            isinstance(source, GlobalTile)
            or source.type.inner_axis == self.k_axis
            or source.type.shape[1 - self.k_axis] % 2
        ):
            return {row: self.elements(row, k, count) for row in rows}
        steps = [
            [
                x
                for row in rows[::2]
                for x in b.load(Memory.SHARED, source.address(b, self._ordered(row, k + step), 2), zeros)
            ]
            for step in range(count)
        ]
        return dict(zip(rows, map(list, zip(*steps, strict=True)), strict=True))

    def matrices(self, row: Position, k: Position, offsets: Offsets) -> list[Value]:
        b, words, rounding = self.b, self._words(row, k, offsets), self.instruction.rounding
        return words if rounding is None else [b.to_tf32(word, rounding) for word in words]

    def _words(self, row: Position, k: Position, offsets: Offsets) -> list[Value]:
        b, source, count = self.b, self.source, self.instruction.per_word
        if isinstance(source, SharedTile) and (self.instruction.transposes or source.type.inner_axis == self.k_axis):
            return self._ldmatrix(source, row, k, offsets)
        lane = b.pin(b.lane)  # or an address for every row would be held across the loop
        row = b.moved(row, b.apply("udiv", lane, 4), range(8))
        k = b.moved(k, b.apply("urem", lane, 4), range(4), count)
        return [word for down, along in offsets for word in b.pack(self.elements(row + down, k + along, count))]

    def _ldmatrix(self, tile: SharedTile, row: Position, k: Position, offsets: Offsets) -> list[Value]:
        """Lanes 8j to 8j + 7 point at the eight lines of matrix j."""
        b, transposed = self.b, tile.type.inner_axis != self.k_axis
        for bit in range(len(offsets) // 2):
            down, along = offsets[1 << bit]
            upper = b.digit(b.lane, 8 << bit, 2)
            row, k = b.moved(row, upper, range(2), down), b.moved(k, upper, range(2), along)
        line = b.apply("urem", b.lane, 8)
        row, k = (row, b.moved(k, line, range(8))) if transposed else (b.moved(row, line, range(8)), k)
        address, offset = tile.address(b, self._ordered(row, k), 4 * self.instruction.per_word)
        return b.emit(LoadMatrix(offset=offset, trans=transposed), [address], [i32] * len(offsets))


def left_from_registers(b: Lowering, x: Value, m: int, k: int) -> list[Value]:
    """Two neighbouring accumulator fragments, packed in order, are one left fragment."""
    tiling = WarpTiling.of(x.type.layout)
    assert tiling is not None
    return b.pack([value for n in (k // 8, k // 8 + 1) for value in b.lowered[x][tiling.fragment(m, n)]])


class WarpProduct:
    def __init__(self, b: Lowering, op: Dot) -> None:
        self.b, self.op, self.layout = b, op, op.result.type.layout
        self.x, self.y = _Operand(b, op.instruction, op.x, 1), _Operand(b, op.instruction, op.y, 0)
        tiling = WarpTiling.of(self.layout)
        assert tiling is not None
        assert not op.instruction.stands_in
        self.tiling = tiling
        self.row, self.column = (b.position(self.layout, axis, ("warp",)) for axis in (0, 1))

    def run(self) -> list[Value]:
        b, op, step = self.b, self.op, self.op.instruction.k
        acc, (begin, end) = list(b.lowered[op.acc]), op.k_range
        if op.instruction.arithmetic is None:
            depth = _FMA_DEPTH if (end - begin) % _FMA_DEPTH == 0 else 1
            starts = range(0, _FMA_UNROLLED if (end - begin) % _FMA_UNROLLED == 0 else depth, depth)

            def steps(acc: list[Value], k: Position) -> list[Value]:
                return reduce(lambda acc, start: self._fma_step(acc, k + start, depth), starts, acc)

            return self._loop(acc, range(begin, end, starts.stop), steps)
        if op.promote_every is not None:
            for start in range(begin, end, op.promote_every):
                self._hybrid_chunk(acc, range(start, min(start + op.promote_every, end), step))
            return acc
        from_global = isinstance(self.x.source, GlobalTile) or isinstance(self.y.source, GlobalTile)
        if from_global and not (op.scales or isinstance(self.x.source, list)):  # the rare path: keep it short
            return self._loop(acc, range(begin, end, step), self._mma_step)
        for k in range(begin, end, step):
            acc = self._mma_step(acc, b.fixed(k))
        return acc

    def _loop(self, acc: list[Value], ks: range, step: Callable[[list[Value], Position], list[Value]]) -> list[Value]:
        b = self.b
        return b.loop(ks.start, ks.stop, ks.step, acc, lambda k, acc: step(acc, b.moved(b.fixed(0), k, ks)))

    def _left(self, m: int, k: Position) -> list[Value]:
        if isinstance(self.x.source, list):
            return left_from_registers(self.b, self.x.value, m, k.constant)
        return self.x.matrices(self.row + 16 * self.tiling.warps_m * m, k, self.op.instruction.left_matrices)

    def _right(self, n: int, k: Position) -> dict[int, list[Value]]:
        """Fragment n, and the next if there is one."""
        count = min(2, self.tiling.fragments_n - n)
        words = self.y.matrices(self.column + 8 * n, k, self.op.instruction.right_matrices[: 2 * count])
        return {n + step: words[2 * step : 2 * step + 2] for step in range(count)}

    def _mma(self, left: list[Value], right: list[Value], acc: list[Value], m: int, n: int, k: int) -> list[Value]:
        b, row = self.b, self.op.instruction
        if row.scales:
            scaled = ScaledMma(dtype=row.format, scales=row.scales.dtype.name)
            return b.emit(scaled, [*left, *right, *acc, self._scales(0, m, k), self._scales(1, n, k)], [f32] * 4)
        mma = Mma(dtype=row.format, k=row.k)
        if row.sums is not f16:
            return b.emit(mma, [*left, *right, *acc], [row.sums] * 4)
        return b.unpack(b.emit(mma, [*left, *right, *b.pack(acc)], [i32] * 2), f16, 4)

    def _scales(self, side: int, fragment: int, k: int) -> Value:
        """The word for one instruction, from the registers of `WarpTiling.scale_layouts`."""
        b, op, row = self.b, self.op, self.op.instruction
        if not op.scales:
            return b.pack([b.const(1, e8m0)])[0]
        groups, depth = op.scales[0].shape[1], op.k_range[1]
        first = fragment * groups + k * groups // depth
        return b.pack(b.lowered[op.scales[side]][first : first + row.k * groups // depth])[0]

    def _mma_step(self, acc: list[Value], k: Position) -> list[Value]:
        acc, lefts = list(acc), [self._left(m, k) for m in range(self.tiling.fragments_m)]
        for pair in range(0, self.tiling.fragments_n, 2):
            for n, right in self._right(pair, k).items():
                for m, left in enumerate(lefts):
                    part = self.tiling.fragment(m, n)
                    acc[part] = self._mma(left, right, acc[part], m, n, k.constant)
        return acc

    def _hybrid_chunk(self, acc: list[Value], ks: range) -> None:
        """A few fragments go through the whole chunk and are promoted at once, so few partial sums are ever live."""
        b, tiling, dtype = self.b, self.tiling, self.op.instruction.sums
        held = max(1, _HELD_FRAGMENTS // len(ks))
        for first in range(0, tiling.fragments_m, held):
            rows = range(first, min(first + held, tiling.fragments_m))
            lefts = {(m, k): self._left(m, b.fixed(k)) for k in ks for m in rows}
            for pair in range(0, tiling.fragments_n, 2):
                partials: dict[tuple[int, int], list[Value]] = defaultdict(lambda: [b.const(0, dtype)] * 4)
                for k in ks:
                    for n, right in self._right(pair, b.fixed(k)).items():
                        for m in rows:
                            partials[m, n] = self._mma(lefts[m, k], right, partials[m, n], m, n, k)
                for (m, n), partial in partials.items():
                    sums = zip(acc[tiling.fragment(m, n)], partial, strict=True)
                    acc[tiling.fragment(m, n)] = [b.apply("add", total, b.cast(part, f32)) for total, part in sums]

    def _fma_step(self, acc: list[Value], k: Position, depth: int) -> list[Value]:
        b, positions, acc = self.b, self.b.positions(self.layout), list(acc)
        lefts = {row: self.x.elements(row, k, depth) for row in dict.fromkeys(row for row, _ in positions)}
        rights = self.y.columns(list(dict.fromkeys(column for _, column in positions)), k, depth)
        for step in range(depth):
            for row, left in lefts.items():
                for n in (n for n, position in enumerate(positions) if position[0] == row):
                    acc[n] = b.apply("fma", left[step], rights[positions[n][1]][step], acc[n])
        return acc
