"""Matrix products with a tensor core's exact bits, at the speed of compiled code.

`docs/numerics.md` states the arithmetic, and `tensor_core_llvm.py` generates the code for it.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from emmy.cpu import threads
from emmy.cpu.block_scales import multiply_scaled
from emmy.cpu.tensor_core_llvm import SCRATCH_BYTES_PER_ELEMENT, Arithmetic, compiled
from emmy.cpu.tensor_core_vectors import LANES
from emmy.ir.machine import ProductInstruction
from emmy.ir.scalar import to_tf32
from emmy.ir.types import DType, i32

__all__ = ["multiply"]

_WORTH_THREADS = 1 << 24  # multiply-adds: about a millisecond
_PIECE = 256  # a large result is made in squares of this size, whose operands stay in the cache


def multiply(
    x: np.ndarray,
    y: np.ndarray,
    acc: np.ndarray,
    instruction: ProductInstruction,
    promote_every: int | None = None,
    scales: Sequence[np.ndarray] = (),
) -> np.ndarray:
    """acc[..., M, N] + x[..., M, K] @ y[..., K, N] as a new array, on carrier arrays: the meaning of `Dot`.

    With `promote_every`, the instruction's sums are promoted into an f32 `acc`.
    """
    *batch, m, k = x.shape
    n = y.shape[-1]
    # The compiled code trusts all of these.
    assert y.shape == (*batch, k, n) and acc.shape == (*batch, m, n), (x.shape, y.shape, acc.shape)
    assert promote_every is None or (instruction.loses_bits and promote_every > 0 == promote_every % instruction.k)
    if instruction.sums is i32:  # f64 holds each sum exactly
        return (acc + (x.astype(np.float64) @ y).astype(np.int64)).astype(np.int32)
    if instruction.is_packed or any((scale != 1).any() for scale in scales):
        return multiply_scaled(x, y, acc, instruction, *scales)
    arithmetic = Arithmetic(
        instruction.factors, instruction.sums, instruction.arithmetic, instruction.k, bool(promote_every)
    )
    if instruction.rounding:
        x, y = to_tf32(x, instruction.rounding), to_tf32(y, instruction.rounding)
    if not acc.size or not k:
        return acc.astype(arithmetic.accumulator.carrier)
    if acc.size * k < _WORTH_THREADS:
        return _multiply_here(x, y, acc, arithmetic, promote_every)

    result = np.empty(acc.shape, arithmetic.accumulator.carrier)
    x, y, acc, flat = (array.reshape(-1, *array.shape[-2:]) for array in (x, y, acc, result))

    def make_piece(piece: tuple[slice, ...]) -> None:
        items, rows, columns = piece
        flat[piece] = _multiply_here(x[items, rows], y[items, :, columns], acc[piece], arithmetic, promote_every)

    threads.for_each(make_piece, itertools.product(*map(_cut, flat.shape, _piece_shape(flat.shape, k))))
    return result


def _piece_shape(shape: tuple[int, ...], k: int) -> tuple[int, int, int]:
    batch, m, n = shape
    side = _PIECE
    while side > LANES and batch * math.ceil(m / side) * math.ceil(n / side) < threads.free_cores():
        side //= 2
    return max(1, _WORTH_THREADS // (2 * m * n * k)), side, side


def _cut(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def _multiply_here(
    x: np.ndarray, y: np.ndarray, acc: np.ndarray, arithmetic: Arithmetic, promote_every: int | None
) -> np.ndarray:
    rows, (k, n) = x.shape[-2], y.shape[-2:]
    depth = k + -k % arithmetic.step
    width = n + -n % LANES
    m = rows + -rows % (LANES // math.gcd(LANES, depth)) if arithmetic.core else rows  # x is decoded in whole vectors
    x = _packed(x, m, depth, arithmetic.operands)
    y = _packed(y, depth, width, arithmetic.operands)
    acc = _packed(acc, m, width, arithmetic.accumulator)
    result = np.empty_like(acc)
    scratch = np.empty(m * depth * SCRATCH_BYTES_PER_ELEMENT, np.uint8)
    addresses = [array.ctypes.data for array in (x, y, acc, result, scratch)]
    chunk = min(promote_every or depth, depth)
    compiled(arithmetic)(*addresses, acc.size // (m * width), m, width, depth, chunk)
    return result[..., :rows, :n]


def _packed(matrices: np.ndarray, rows: int, columns: int, dtype: DType) -> np.ndarray:
    """Contiguous, and filled up with zeros to `rows` × `columns`."""
    if matrices.shape[-2:] == (rows, columns):
        return np.ascontiguousarray(matrices, dtype.carrier)
    padded = np.zeros((*matrices.shape[:-2], rows, columns), dtype.carrier)
    padded[..., : matrices.shape[-2], : matrices.shape[-1]] = matrices
    return padded
