"""Lowers `cp.async` copies into swizzled shared memory."""

from collections.abc import Callable
from functools import partial

from emmy.backend.global_memory import GlobalTile
from emmy.backend.shared_memory import SharedTile
from emmy.backend.state import Lowering, Position, Rules
from emmy.ir.core import Value
from emmy.ir.layout import LANES, coalesced_layout
from emmy.ir.ops import Copy, PerRow
from emmy.ir.ops.thread import CpAsync
from emmy.ir.types import i64


def copy_asynchronously(b: Lowering, copies: list[Copy], tiles: list[SharedTile]) -> None:
    """A copy that may be cut short takes several more instructions, so tiles inside the array have their own path."""
    for copy, tile in zip(copies, tiles, strict=True):
        if copy.gathers:
            _gather(b, copy, tile)
    tiles = [tile for copy, tile in zip(copies, tiles, strict=True) if not copy.gathers]
    copies = [copy for copy in copies if not copy.gathers]
    sources = [GlobalTile(b, copy.access) for copy in copies]

    def copy_all(copy_tile: Callable[[Lowering, GlobalTile, SharedTile, int], None]) -> list[Value]:
        for copy, source, tile in zip(copies, sources, tiles, strict=True):
            b.location = copy.location
            assert copy.piece_bytes is not None
            copy_tile(b, source, tile, copy.piece_bytes)
        return []

    inside = b.all(*(source.is_whole() for source in sources))
    b.branch(inside, partial(copy_all, _copy_inside), partial(copy_all, _copy_at_edge), rare=1)


def _copy_inside(b: Lowering, source: GlobalTile, tile: SharedTile, size: int) -> None:
    type = tile.type
    run = type.dtype.count_in(size)
    layout = coalesced_layout(type.shape, type.inner_axis, run, b.warps)
    with b.lane_pinned():  # the largest hybrid tile has no registers to hold each thread's pointers across its loop
        places = b.positions(layout)[::run]
    for positions in places:
        address, offset = tile.address(b, positions, run)
        guard = b.all(b.is_first_copy(layout), b.is_live(positions, type.shape))
        b.emit(CpAsync(offset=offset, bytes=size), [address, b.add(*source.address(positions)), size], guard=guard)


def _copy_at_edge(b: Lowering, source: GlobalTile, tile: SharedTile, size: int) -> None:
    type, inner = tile.type, tile.type.inner_axis
    run = type.dtype.count_in(size)
    rows, per_row = type.shape[1 - inner], type.shape[inner] // run

    def copy(number: Value, _: list[Value]) -> list[Value]:
        row = b.moved(b.fixed(0), b.apply("udiv", number, per_row), range(rows))
        column = b.moved(b.fixed(0), b.apply("urem", number, per_row), range(per_row), run)
        positions = (row, column) if inner else (column, row)
        left = b.apply("min", b.apply("sub", source.end[inner], column.dynamic), run)
        count = b.apply("select", source.takes_part(positions), b.mul(left, type.dtype.bytes), 0)
        address, offset = tile.address(b, positions, run)
        b.emit(CpAsync(offset=offset, bytes=size), [address, b.add(*source.address(positions)), count])
        return []

    b.loop(b.pin(b.thread), rows * per_row, b.threads, [], copy)


def _rows_of_warp(b: Lowering, rows: int) -> tuple[Position, int]:
    """The first of the rows of a gather that this warp copies, and how many. Its lanes find 32 of them at a time."""
    warp, warps = b.copying_warps
    share = -(-rows // warps)
    return b.moved(b.fixed(0), warp, range(warps), share), share


def _per_row(b: Lowering, op: PerRow) -> list[list[Value]]:
    (region,), (first, share), turns = op.regions, _rows_of_warp(b, op.rows), []
    for skipped in range(0, share, LANES):
        row = b.apply("min", b.add(first.dynamic, b.lane, skipped), op.rows - 1)
        b.lowered[region.arguments[0]] = [b.cast(row, region.arguments[0].dtype)]
        for argument, operand in zip(region.arguments[1:], op.earlier, strict=True):
            b.lowered[argument] = [b.lowered[operand][skipped // LANES]]
        b.run(region)
        turns.append([b.scalar(value) for value in region.results])
    return [list(values) for values in zip(*turns, strict=True)]


def _gather(b: Lowering, copy: Copy, tile: SharedTile) -> None:
    """A lane works out one row's address, and hands it to the lanes that copy that row side by side."""
    assert copy.piece_bytes is not None
    type, inner, size, b.location = tile.type, tile.type.inner_axis, copy.piece_bytes, copy.location
    run = type.dtype.count_in(size)
    across = min(LANES, type.shape[inner] // run)
    first, share = _rows_of_warp(b, type.shape[1 - inner])
    turns = {value: b.lowered[value] for value in copy.operands if value.made_by(PerRow)}
    down = b.moved(b.fixed(0), b.apply("udiv", b.lane, across), range(LANES // across))
    column = b.moved(b.fixed(0), b.apply("urem", b.lane, across), range(across), run)
    for turn, skipped in enumerate(range(0, share, LANES)):
        b.lowered.update({value: [values[turn]] for value, values in turns.items()})
        source = GlobalTile(b, copy.access)
        origin = b.apply("select", source.present, source.origin, 0)  # no row lies at address 0
        for step in range(0, min(LANES, share - skipped), LANES // across):
            start = b.shuffle(origin, "idx", b.whole(down + step))
            row = b.moved(first, down.dynamic, range(LANES // across)) + (skipped + step)
            guard = b.all(b.below(down + (skipped + step), share), b.below(row, type.shape[1 - inner]))
            for at in (column + n for n in range(0, type.shape[inner], across * run)):
                left = b.clamp(b.apply("sub", source.end[inner], b.whole(at)), 0, run)
                begun = [b.apply("not", b.below(at, source.first[inner]))] if inner in source.first else []
                count = b.apply("select", b.all(b.apply("ne", start, 0), *begun), b.mul(left, type.dtype.bytes), 0)
                address, offset = tile.address(b, (row, at) if inner else (at, row), run)
                piece = b.add(start, b.cast(b.mul(b.whole(at), type.dtype.bytes), i64))
                b.emit(CpAsync(offset=offset, bytes=size), [address, piece, count], guard=guard)
    b.lowered.update(turns)


RULES: Rules = {PerRow: _per_row}
