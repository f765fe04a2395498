"""Where a block is in its cluster. Ranks run row-major over the grid's axes."""

import math

from emmy.backend.state import Lowering
from emmy.ir.core import Value
from emmy.ir.types import i32


def rank_stride(b: Lowering, axis: int) -> int:
    return math.prod(b.schedule.cluster[axis + 1 :])


def owns_warp(b: Lowering) -> Value:
    """Whether this block, of those that share its tile, is the one that writes this warp's results."""
    is_owner = b.apply("eq", b.apply("urem", b.warp, b.schedule.parts), cluster_place(b, 0))
    return is_owner if b.is_shared is None else b.apply("select", b.is_shared, is_owner, True)


def cluster_place(b: Lowering, axis: int) -> Value:
    size = b.schedule.cluster[axis]
    return b.digit(b.special("cluster_ctarank"), rank_stride(b, axis), size) if size > 1 else b.const(0, i32)


def first_blocks_peers(b: Lowering, axes: tuple[int, ...]) -> set[int]:
    """The ranks that differ from rank 0 only along these axes."""
    ranks = {0}
    for axis in axes:
        ranks = {rank + step * rank_stride(b, axis) for rank in ranks for step in range(b.schedule.cluster[axis])}
    return ranks


def peer_mask(b: Lowering, axes: tuple[int, ...]) -> Value:
    """A bit for this block, and for each that differs from it only along these axes."""
    lowest = b.special("cluster_ctarank")
    for axis in axes:
        lowest = b.apply("sub", lowest, b.mul(cluster_place(b, axis), rank_stride(b, axis)))
    return b.apply("shl", sum(1 << rank for rank in first_blocks_peers(b, axes)), lowest)
