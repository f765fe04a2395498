"""Chooses a product's tile from the target's description."""

from dataclasses import dataclass
from typing import Any

import emmy


@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k: int
    batch: int
    dtype: Any
    out_dtype: Any
    a_k_major: bool
    b_k_major: bool


@dataclass(frozen=True)
class Tiling:
    bm: int
    bn: int
    bk: int
    splits: int = 1
    warps: int | None = None
    stages: int | None = None
    cluster: tuple[int, int] | None = None


def choose(problem: Problem, target: Any, accumulate: str) -> Tiling:
    if problem.dtype is emmy.f32:
        return Tiling(64, 64, 32)
    if problem.m <= 16:
        return Tiling(16, 32, 256)
    if problem.m * problem.n <= 256 * 256 and problem.k >= 2048:
        return Tiling(64, 64, 64, splits=4)
    return Tiling(128, 128, 64)
