"""Stable sorts of whole rows. A tile sorts a run, and each element then counts those before it in the other runs."""

import math
from typing import Any

import emmy
from emmy import Array, Tile

_RUN, _RUNS_MERGED = 1024, 32
_WIDEST = 16384  # of the tile from which the largest are taken


def argsort(x: Any, order: Any, *, descending: bool = False) -> None:
    """Writes the positions that sort each row of a matrix. NaN counts as the largest."""
    x = emmy.view(x)
    length, run = x.shape[1], min(_RUN, max(32, 1 << (x.shape[1] - 1).bit_length()))

    def next_arrays() -> tuple[Any, Any]:
        """The last round needs no keys."""
        if run >= length:
            return None, order
        return emmy.empty(x.shape, emmy.i64, like=x), emmy.empty(x.shape, emmy.i64, like=x)

    keys, positions = next_arrays()
    _sort_runs(x, keys, positions, RUN=run, descending=descending)
    while run < length:
        old, run = (keys, positions), run * _RUNS_MERGED
        keys, positions = next_arrays()
        _merge_runs(*old, keys, positions, RUN=run // _RUNS_MERGED)


def largest(x: Any, order: Any) -> None:
    """Writes the positions of each row's largest, as many as `order` has columns."""
    width = min(_WIDEST, 1 << (x.shape[1] - 1).bit_length())
    _largest(x, order, ROWS=max(1, 256 // width), WIDTH=width)


@emmy.kernel
def _largest(x: Array, order: Array, *, ROWS: int, WIDTH: int) -> None:
    k, lowest = emmy.static(order.shape[1]), -math.inf if x.dtype.is_float else x.dtype.limits[0]
    for rows in emmy.grid(x.shape[0], tile=ROWS):
        best, positions = map(emmy.var, emmy.topk(emmy.load(x, rows, emmy.span(0, WIDTH), fill=lowest), k))
        for cols in emmy.tiles(WIDTH, x.shape[1], WIDTH) if WIDTH == _WIDEST else ():
            values, places = emmy.topk(emmy.load(x, rows, cols, fill=lowest), k)
            best[...], winners = emmy.topk(emmy.concatenate([best, values], 1), k)
            positions[...] = emmy.take_along_axis(emmy.concatenate([positions, cols.start + places], 1), winners, 1)
        order[rows, :] = positions


def _keys(values: Tile, descending: bool) -> Tile:
    """Integers in the order of the sort."""
    if values.dtype.is_float:
        bits = (values.to(emmy.f32) + 0.0).bitcast(emmy.i32)  # adding zero makes -0 equal to it
        values = emmy.where(emmy.isnan(values), 2**31 - 1, emmy.where(bits < 0, bits ^ 2**31 - 1, bits))
    values = values.to(emmy.i64 if values.dtype in (emmy.i64, emmy.u32) else emmy.i32)
    return ~values if descending else values


@emmy.kernel
def _sort_runs(x: Array, keys: Array | None, positions: Array, *, RUN: int, descending: bool) -> None:
    for row, run in emmy.grid(x.shape, tile=(None, RUN)):
        own = _keys(x[row, run], descending)
        order = emmy.argsort(emmy.where(run.valid, own, own.dtype.limits[1]))
        positions[row, run] = run.start + order
        if keys is not None:
            keys[row, run] = own[order]


@emmy.kernel
def _merge_runs(keys: Array, positions: Array, new_keys: Array | None, new_positions: Array, *, RUN: int) -> None:
    """Each element searches every run that is merged with its own."""
    for row, mine in emmy.grid(keys.shape, tile=(None, 16)):
        first = mine.start // (RUN * _RUNS_MERGED) * (RUN * _RUNS_MERGED)
        own, starts = keys[row, mine], first + emmy.arange(_RUNS_MERGED) * RUN
        ends = emmy.minimum(starts + RUN, keys.shape[1])
        before = emmy.zeros((mine.size, _RUNS_MERGED), emmy.i64)
        for power in reversed(range(RUN.bit_length())):
            probe = starts + before + ((1 << power) - 1)
            found = keys[row, probe]
            is_before = (found < own[:, None]) | ((found == own[:, None]) & (probe < mine.index[:, None]))
            before += emmy.where(is_before & (probe < ends), 1 << power, 0)
        rank = first + before.sum(1)
        emmy.store(new_positions, row, rank, value=positions[row, mine], where=mine.valid)
        if new_keys is not None:
            emmy.store(new_keys, row, rank, value=own, where=mine.valid)
