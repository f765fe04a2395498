"""Makes a function a kernel with a tiling's warps, stages and cluster, as defaults that the caller may overrule."""

import functools
from collections.abc import Callable

import emmy


@functools.cache  # a kernel remembers its launches, so each is made once
def scheduled(
    function: Callable[..., None], warps: int | None, stages: int | None, cluster: tuple[int, ...] | None
) -> emmy.Kernel:
    return emmy.kernel(function, warps=warps, stages=stages, cluster=cluster)
