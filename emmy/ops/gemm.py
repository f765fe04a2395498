"""The two kernels behind every product, and how they are launched."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import emmy
from emmy import Array, Span, Tile
from emmy.ops.scheduling import scheduled

Axes = tuple[int, ...]
_USES_WORTH_TRANSPOSING, _USES_WORTH_ALIGNING = 1024, 256  # of each element of an operand
_SPLITS, _LONG_SUM = (2, 4, 8, 16, 32), 1024
_EVERY_SPLIT, _THIN, _LARGE_TILE = (2, 3, 4, 5, 6, 7, 8, 16, 32), 16, 256
_PARTIALS_FOR_EACH_SM = 1 << 16  # elements
_NOWHERE = 1 << 60  # the address of an array that is only planned
_HOPELESS = 1.5
_SECOND_KERNEL = 1.0  # µs
_SHARE_OF_L2, _L2_OVER_DRAM = 0.25, 2.0  # up to which partial sums are still there when they are read, and how fast


class Tiling(NamedTuple):
    """It overrules the cost model. With `splits`, shares of K go through memory to a second kernel."""

    bm: int = emmy.auto
    bn: int = emmy.auto
    bk: int = emmy.auto
    splits: int = 1
    warps: int | None = None
    stages: int | None = None
    cluster: tuple[int, int] | None = None


class Epilogue(NamedTuple):
    function: Callable[..., Tile]
    takes_spans: bool


def product(
    a: Array,
    b: Array,
    out: Array,
    bias: Array | None,
    *,
    BM: int = emmy.auto,
    BN: int = emmy.auto,
    BK: int = emmy.auto,
    a_axes: Axes = (),
    b_axes: Axes = (),
    in_shares: bool = False,
    epilogue: Epilogue | None = None,
) -> None:
    """out = a @ b. `a_axes` and `b_axes` are the batch axes that each operand has, with -1 for the last.

    With `in_shares`, out[s] is the product over the s-th share of K.
    """
    K = a.shape[-1]
    for *outer, rows, cols in tiles_of(out, BM, BN):
        start, stop = share_of(K, BK, outer[0], out.shape[0]) if in_shares else (0, K)
        in_a, in_b = [outer[axis] for axis in a_axes], [outer[axis] for axis in b_axes]
        acc = emmy.zeros((BM, BN), emmy.f32)
        for ks in emmy.tiles(start, stop, BK):
            acc += a[*in_a, rows, ks] @ b[*in_b, ks, cols]
        out[*outer, rows, cols] = finish(acc, rows, cols, bias, epilogue).to(out.dtype)


@emmy.kernel(warps=4)
def sum_splits(partials: Array, out: Array, bias: Array | None, *, splits: int, epilogue: Epilogue | None) -> None:
    """out = partials[0] + partials[1] + ..., in that order, so that every run gives the same bits."""
    tile = (4, 128)  # small, so that even the few rows of a decode step spread over many SMs
    for *batch, rows, cols in tiles_of(out, *tile):
        shares = [partials[split, *batch, rows, cols] for split in range(splits)]  # all in flight at once
        acc = sum(shares, start=emmy.zeros(tile, emmy.f32))
        out[*batch, rows, cols] = finish(acc, rows, cols, bias, epilogue).to(out.dtype)


def share_of(length: Any, step: int, number: Any, count: Any) -> tuple[Any, Any]:
    """Where one of `count` shares starts and stops. All but the last are whole steps."""
    share = emmy.cdiv(emmy.cdiv(length, step), count) * step
    return number * share, emmy.minimum((number + 1) * share, length)


def tiles_of(matrices: Array, rows: int, cols: int) -> Any:
    return emmy.grid(matrices.shape, tile=(*[None] * (matrices.ndim - 2), rows, cols))


def finish(acc: Tile, rows: Span, cols: Span, bias: Array | None, epilogue: Epilogue | None) -> Tile:
    if bias is not None:
        acc = acc + bias[cols].to(emmy.f32)
    if epilogue is None:
        return acc
    result = emmy.elementwise(epilogue.function, acc.copy(), *((rows, cols) if epilogue.takes_spans else ()))
    if not isinstance(result, Tile) or result.shape != acc.shape:
        raise emmy.EmmyError(
            f"`epilogue` must work element by element, and return a tile of its argument's shape. It gave {result!r}."
        )
    return result


def multiply(
    a: emmy.View,
    b: emmy.View,
    out: emmy.View,
    bias: emmy.View | None = None,
    epilogue: Epilogue | None = None,
    *,
    overlapping: bool = False,
    tiling: Tiling | None = None,
) -> None:
    """out = epilogue(a @ b + bias), for checked views of two or more axes.

    `overlapping` says that `out` shares memory with an operand.
    """
    if 0 in out.shape:
        return
    if a.shape[-1] == 0:
        sum_splits(None, out, bias, splits=0, epilogue=epilogue)
        return
    (a, a_axes), (b, b_axes) = _without_repeats(a), _without_repeats(b)
    options = emmy.current_options(like=out)
    in_tf32 = options.f32_products == "tf32" and a.dtype is emmy.f32 and options.target.has("wgmma")
    a, b = fit_for_tma(a, out.shape[-1], in_tf32), _swapped(fit_for_tma(_swapped(b), out.shape[-2], in_tf32))
    given = tiling or Tiling()
    kernel = scheduled(product, given.warps, given.stages, given.cluster)
    # The cost model is fitted to shares without clusters, whose neighbouring blocks meet in the caches by themselves.
    for_shares = scheduled(product, given.warps, given.stages, given.cluster or (1,))
    constants = dict(BM=given.bm, BN=given.bn, BK=given.bk, a_axes=a_axes, b_axes=b_axes)

    def microseconds(partials: emmy.View | None) -> float:
        if partials is None:
            return kernel.choose(a, b, out, None, **constants).microseconds
        return for_shares.choose(a, b, partials, None, in_shares=True, **constants).microseconds

    splits = tiling.splits if tiling else best_splits(microseconds, out, a.shape[-1], options.target)
    # The detour through partial sums also lets `out` overlap an operand, which is read in full before `out` is written.
    if splits > 1 or overlapping:
        partials = emmy.empty((splits, *out.shape), emmy.f32, like=out)
        for_shares(a, b, partials, None, in_shares=True, **constants)
        sum_splits(partials, out, bias, splits=splits, epilogue=epilogue)
    else:
        kernel(a, b, out, bias, epilogue=epilogue, **constants)


def best_splits(microseconds: Callable[[emmy.View | None], float], out: emmy.View, k: int, target: emmy.Target) -> int:
    """How many shares of K go through memory, for a second kernel to add. `microseconds` rates the first."""
    is_thin = k >= _THIN * max(out.shape[-2:]) and min(out.shape[-2:]) > _LARGE_TILE  # whole waves then matter
    counts = [
        count
        for count in (_EVERY_SPLIT if is_thin else _SPLITS)
        if count * out.size <= _PARTIALS_FOR_EACH_SM * target.sms
    ]
    if k < _LONG_SUM or not counts or emmy.current_options(like=out).batch_invariant:
        return 1
    times = {1: microseconds(None)}
    strides = tuple(math.prod(out.shape[axis:]) for axis in range(out.ndim + 1))
    for count in counts:
        size = 4 * count * out.size
        rate = target.dram_bytes_per_second * (_L2_OVER_DRAM if size <= _SHARE_OF_L2 * target.l2_bytes else 1)
        summing = 1e6 * size / rate
        partials = emmy.View(_NOWHERE, (count, *out.shape), strides, emmy.f32, out.device, None, out.library)
        times[count] = microseconds(partials) + _SECOND_KERNEL + summing
        if times[count] > _HOPELESS * min(times.values()):
            break
    return min(times, key=times.__getitem__)


@emmy.kernel
def copy(source: Array, destination: Array) -> None:
    for index in tiles_of(destination, 64, 64):
        destination[index] = source[index]


def fit_for_tma(operand: emmy.View, uses: int, wants_k_major: bool) -> emmy.View:
    """A copy pays where each element has many uses. TMA needs aligned rows, and wgmma transposes only 16 bits."""
    per_row = operand.dtype.count_in(16)
    # The layout decides which instruction takes FP8, and so its bits.
    is_needed = operand.dtype.bits == 8 and emmy.current_options(like=operand).batch_invariant
    is_aligned = operand.address % 16 == 0 and all(stride == 1 or stride % per_row == 0 for stride in operand.strides)
    if wants_k_major and operand.strides[-1] != 1:
        is_aligned &= uses < _USES_WORTH_TRANSPOSING and not is_needed
    if is_aligned or (not is_needed and (uses < _USES_WORTH_ALIGNING or 1 in operand.shape[-2:])):
        return operand
    copied = with_aligned_rows(operand.shape, operand.dtype, like=operand)
    copy(operand, copied)
    return copied


def with_aligned_rows(shape: tuple[int, ...], dtype: emmy.DType, like: emmy.View) -> emmy.View:
    """New memory, whose rows start on multiples of 16 bytes."""
    (*outer, k), per_row = shape, dtype.count_in(16)
    return emmy.view(emmy.empty((*outer, emmy.cdiv(k, per_row) * per_row), dtype, like=like))[..., :k]


def _swapped(matrices: emmy.View) -> emmy.View:
    return matrices.transpose(*range(matrices.ndim - 2), -1, -2)


def _without_repeats(operand: emmy.View) -> tuple[emmy.View, Axes]:
    """Drops the batch axes that are broadcast, since a stride of 0 would rule TMA out, and names those that stay."""
    if len(operand.shape) == 2:
        return operand, ()
    batch = range(2 - operand.ndim, 0)
    kept = tuple(axis for axis in batch if operand.shape[axis - 2] > 1 and operand.strides[axis - 2] != 0)
    return operand[tuple(slice(None) if axis in kept else 0 for axis in batch)], kept
