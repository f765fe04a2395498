"""The interpreter's loads, stores and atomics.

An access of spans and scalars is a box, and becomes a NumPy slice. Any other lists the positions that take part.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from emmy.ir.access import Access
from emmy.ir.core import Value
from emmy.ir.ops import ArrayOp, Atomic, AtomicCas, Store, evaluate
from emmy.ir.scalar import from_memory, to_bits
from emmy.ir.types import DType, bf16, f32

Values = dict[Value, Any]


def prepare(op: ArrayOp) -> Callable[[Values], None]:
    access = op.access
    if isinstance(op, Store):
        is_in_order = _tile_axes(access) == sorted(_tile_axes(access))
        return partial(_store_box if _is_box(access) and is_in_order else _scatter, access)
    read = partial(_load_box, np.argsort(_tile_axes(access)).tolist()) if _is_box(access) else _gather
    read, result = partial(_atomic, op) if isinstance(op, Atomic) else read, op.result

    def step(values: Values) -> None:
        values[result] = read(access, values)

    return step


def _to_memory(dtype: DType, tile: np.ndarray) -> np.ndarray:
    return to_bits(dtype, tile) if dtype.is_carried else tile


def _tile_axes(access: Access) -> list[int]:
    """In the array's order. That of a transposed load is not the tile's."""
    return [index.tile_axis for index in access.indices if index.tile_axis is not None]


def _is_box(access: Access) -> bool:
    is_gather = any(index.is_gather for index in access.indices)
    return sorted(_tile_axes(access)) == list(range(len(access.shape))) and not is_gather


def _clip_box(access: Access, values: Values) -> tuple[np.ndarray, tuple[slice, ...]] | None:
    """The part of the array that the box covers, and where that lies in the tile. None if there is none."""
    array = values[access.array]
    in_array: list[int | slice] = []
    in_tile = [slice(None)] * len(access.shape)
    for index, length in zip(access.indices, array.shape, strict=True):
        start = int(values[index.start])  # Python's integers cannot wrap
        if index.limit is None or index.tile_axis is None:
            if not 0 <= start < length:
                return None
            in_array.append(start)
        else:
            begin, end = max(start, 0), min(start + access.shape[index.tile_axis], int(values[index.limit]), length)
            if begin >= end:
                return None
            in_array.append(slice(begin, end))
            in_tile[index.tile_axis] = slice(begin - start, end - start)
    return array[(*in_array, ...)], tuple(in_tile)


def _load_box(order: list[int], access: Access, values: Values) -> np.ndarray:
    dtype, fill, mask = access.array.dtype, values[access.value], values[access.mask]
    box = _clip_box(access, values)
    if box is None:
        return np.broadcast_to(fill, access.shape)
    memory, window = box
    tile = from_memory(dtype, memory.transpose(order).copy(order="K"))
    if tile.shape != access.shape:
        inside, tile = tile, np.full(access.shape, fill, dtype.carrier)
        tile[window] = inside
    return tile if not access.mask.shape and mask else np.where(mask, tile, fill)


def _store_box(access: Access, values: Values) -> None:
    box = _clip_box(access, values)
    if box is None:
        return
    memory, window = box
    tile, mask = _to_memory(access.array.dtype, values[access.value]), values[access.mask]
    np.copyto(memory, tile[window] if access.value.shape else tile, where=mask[window] if mask.shape else bool(mask))


def _list_positions(access: Access, values: Values) -> tuple[np.ndarray, tuple[np.ndarray, ...], np.ndarray]:
    """The array, the positions in it of the elements that take part, and a tile that is true for those."""
    array, takes_part = values[access.array], values[access.mask]
    coordinates = []
    for index, length in zip(access.indices, array.shape, strict=True):
        if index.limit is None or index.tile_axis is None:
            positions, end = np.asarray(values[index.start], np.int64), length
        else:
            size, later_axes = access.shape[index.tile_axis], len(access.shape) - index.tile_axis - 1
            start = min(max(int(values[index.start]), -size), length)  # as far outside, but safe to add to
            positions = np.arange(start, start + size).reshape(size, *[1] * later_axes)
            end = min(int(values[index.limit]), length)
        takes_part = takes_part & (positions >= 0) & (positions < end)
        coordinates.append(positions)
    if not coordinates:
        array, coordinates = array[None], [np.zeros((), np.int64)]
    takes_part = np.broadcast_to(takes_part, access.shape)
    return array, tuple(_select(positions, takes_part) for positions in coordinates), takes_part


def _select(tile: np.ndarray, takes_part: np.ndarray) -> np.ndarray:
    return np.broadcast_to(tile, takes_part.shape)[takes_part]


def _gather(access: Access, values: Values) -> np.ndarray:
    array, positions, takes_part = _list_positions(access, values)
    tile = np.full(access.shape, values[access.value], access.array.dtype.carrier)
    tile[takes_part] = from_memory(access.array.dtype, array[positions])
    return tile


def _scatter(access: Access, values: Values) -> None:
    array, positions, takes_part = _list_positions(access, values)
    array[positions] = _to_memory(access.array.dtype, _select(values[access.value], takes_part))


def _atomic(op: Atomic, access: Access, values: Values) -> np.ndarray:
    """Elements with one position go in the tile's row-major order, each seeing the result before it."""
    dtype = access.array.dtype
    array, positions, takes_part = _list_positions(access, values)
    given = _select(values[access.value], takes_part)
    expected = [_select(values[op.expected], takes_part)] if isinstance(op, AtomicCas) else []
    offsets = np.ravel_multi_index(positions, array.shape) if given.size else positions[0]
    order = np.argsort(offsets, kind="stable")
    _, firsts, counts = np.unique(offsets[order], return_index=True, return_counts=True)

    seen = np.empty_like(given)
    for count in np.unique(counts):  # positions that are hit equally often make the rows of one matrix
        elements = order[firsts[counts == count, None] + np.arange(count)]
        targets = tuple(coordinate[elements[:, 0]] for coordinate in positions)
        rows = np.column_stack([from_memory(dtype, array[targets]), given[elements]])
        results = _running(op.combine, dtype, rows, *(it[elements] for it in expected))
        seen[elements] = results[:, :-1]
        array[targets] = _to_memory(dtype, results[:, -1])

    old = np.zeros(access.shape, dtype.carrier)
    old[takes_part] = seen
    return old


def _running(combine: str, dtype: DType, rows: np.ndarray, *expected: np.ndarray) -> np.ndarray:
    if combine == "add" and dtype is not bf16:  # in one call, for the many that meet in a histogram's bin
        sums = np.add.accumulate(rows, axis=1, dtype=dtype.carrier)
        if dtype is not f32 or not _is_subnormal(np.hstack([rows, sums])).any():
            return sums
    results = rows.copy()
    for column in range(1, rows.shape[1]):
        operands = results[:, column - 1], rows[:, column], *(it[:, column - 1] for it in expected)
        results[:, column] = combine_atomically(combine, dtype, *operands)
    return results


def combine_atomically(combine: str, dtype: DType, x: np.ndarray, y: np.ndarray, *expected: np.ndarray) -> np.ndarray:
    """As the GPU's atomics do. Their addition in f32 takes subnormals for zero."""
    if combine in ("exch", "cas"):
        return np.where(to_bits(dtype, x) == to_bits(dtype, expected[0]), y, x) if expected else y

    def flushed(z: np.ndarray) -> np.ndarray:
        return np.where(_is_subnormal(z), z * 0, z) if dtype is f32 and combine == "add" else z

    return flushed(evaluate(combine, dtype, dtype, [flushed(x), flushed(y)]))


def _is_subnormal(x: np.ndarray) -> np.ndarray:
    return (x != 0) & (np.abs(x) < np.finfo(np.float32).tiny)
