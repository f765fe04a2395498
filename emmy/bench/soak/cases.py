"""The work of `emmy bench soak`: calls whose shapes and addresses keep changing, and every pipelined kernel."""

import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

import emmy
from emmy import Array
from emmy.bench.harness.matmuls import matmul
from emmy.examples import attention_backward, grouped_gemm, int4_gemm, linear_attention, paged_attention, rows
from emmy.ops.gemm import Tiling, multiply

_POOL_ELEMENTS = 1 << 23
_UNIT = 8  # f16 elements in the 16 bytes that TMA needs


@emmy.kernel
def scale(x: Array, out: Array, factor: Any) -> None:
    for span in emmy.grid(x.shape[0], tile=1024):
        out[span] = x[span] * factor


class Placed(NamedTuple):
    call: Callable[[], Any]  # returns its result
    exact: Callable[[], Any]


class Churn:
    """Each workload draws new shapes or strides, and returns a function that puts them at new addresses."""

    def __init__(self, device: str) -> None:
        self._random = random.Random(0)
        self._inputs = Maker(device, seed=0).normal(_POOL_ELEMENTS)
        self._outputs = torch.empty_like(self._inputs)
        self.workloads = [self.elementwise, self.tensor_maps, self.split_product, self.split_attention]

    def _place(self, pool: Any, count: int, length: int, pitch: int) -> Any:
        start = _UNIT * self._random.randrange((_POOL_ELEMENTS - count * pitch) // _UNIT)
        return pool.as_strided((count, length), (pitch, 1), start)

    def _multiple(self, low: int, high: int) -> int:
        return self._random.randrange(low, high, _UNIT)

    def elementwise(self) -> Callable[[], Placed]:
        length = self._random.randrange(2, 100_000)

        def place() -> Placed:
            x, out = (self._place(pool, 1, length, length)[0] for pool in (self._inputs, self._outputs))
            factor = self._random.uniform(1, 2)
            return Placed(lambda: scale(x, out, factor) or out, lambda: x.double() * factor)

        return place

    def tensor_maps(self) -> Callable[[], Placed]:
        m, n, k = self._random.randrange(2, 300), self._multiple(8, 300), self._multiple(8, 300)

        def place() -> Placed:
            a, b = self._place(self._inputs, m, k, k), self._place(self._inputs, k, n, n)
            out = self._place(self._outputs, m, n, n)
            return Placed(lambda: matmul(a, b, out) or out, lambda: a.double() @ b.double())

        return place

    def split_product(self) -> Callable[[], Placed]:
        """The sizes stay close, since far other ones would compile another tiling."""
        m, k, pitch = self._random.randrange(9, 17), 16384, self._multiple(16384, 32768)

        def place() -> Placed:
            x, weight = self._place(self._inputs, m, k, pitch), self._place(self._inputs, 128, k, pitch)
            return Placed(lambda: emmy.ops.linear(x, weight), lambda: x.double() @ weight.double().T)

        return place

    def split_attention(self) -> Callable[[], Placed]:
        keys, pitch = self._random.randrange(1100, 2048), self._multiple(64, 1024)

        def place() -> Placed:
            q, k, v = (self._place(self._inputs, count, 64, pitch)[None, None] for count in (4, keys, keys))
            return Placed(
                lambda: emmy.ops.attention(q, k, v), lambda: (q.double() @ k.double().mT / 8).softmax(-1) @ v.double()
            )

        return place


class Maker:
    """Makes a pipelined kernel's inputs, and returns the call. `size` is the length of the long axes."""

    def __init__(self, device: str, seed: int, size: int = 0) -> None:
        self._device, self._size = device, size
        self._generator, self._random = torch.Generator(device).manual_seed(seed), np.random.default_rng(seed)

    def normal(self, *shape: int) -> Any:
        return torch.randn(shape, dtype=torch.float16, device=self._device, generator=self._generator)

    def _integers(self, values: Any) -> Any:
        return torch.as_tensor(np.asarray(values, np.int32), device=self._device)

    def _tiled(self, m: int, n: int, k: int, tiling: Tiling) -> Callable[[], Any]:
        a, b = self.normal(m, k), self.normal(n, k).T

        def call() -> Any:
            out = emmy.empty((m, n), like=a)
            multiply(emmy.view(a), emmy.view(b), emmy.view(out), tiling=tiling)
            return out

        return call

    def gemm(self) -> Callable[[], Any]:
        """More tiles than SMs, so that a ring goes on from one tile to the next, and a ragged edge on each axis."""
        return self._tiled(self._size - 3, self._size - 8, 520, Tiling(128, 128, 64))

    def gemm_clustered(self) -> Callable[[], Any]:
        return self._tiled(self._size - 3, self._size - 8, 520, Tiling(128, 128, 64, cluster=(2, 1)))

    def gemm_split(self) -> Callable[[], Any]:
        return self._tiled(64, self._size // 2, 2 * self._size, Tiling(64, 128, 64, splits=4))

    def gemm_hybrid(self) -> Callable[[], Any]:
        return emmy.options(accumulate="hybrid")(self.gemm())

    def prefill(self) -> Callable[[], Any]:
        q, k, v = (self.normal(1, heads, self._size // 4 + 1, 128) for heads in (32, 8, 8))
        return functools.partial(emmy.ops.attention, q, k, v, causal=True, return_lse=True)

    def decode(self) -> Callable[[], Any]:
        q, k, v = self.normal(2, 16, 1, 128), *(self.normal(2, 4, 2 * self._size, 128) for _ in range(2))
        lengths = self._integers([2 * self._size, self._size + 1])
        return functools.partial(emmy.ops.attention, q, k, v, kv_lengths=lengths)

    def backward(self) -> Callable[[], Any]:
        q, k, v, d_out = (self.normal(1, 8, self._size // 4, 64) for _ in range(4))
        out, lse = emmy.ops.attention(q, k, v, causal=True, return_lse=True)
        return functools.partial(attention_backward.gradients, q, k, v, out, lse, d_out, True)

    def experts(self) -> Callable[[], Any]:
        ends = self._integers(self._random.multinomial(self._size, [0.5, 0.05, 0.2, 0.25]).cumsum())
        x, weights = self.normal(self._size, 512), self.normal(4, self._size // 2, 512).mT
        return functools.partial(grouped_gemm.grouped_gemm, x, weights, ends)

    def int4(self) -> Callable[[], Any]:
        k = 8 * int4_gemm.STEP
        packed = torch.as_tensor(int4_gemm.pack(self._random.integers(-8, 8, (self._size, k))), device=self._device)
        x, scales = self.normal(16, k), self.normal(k // int4_gemm.GROUP, self._size)
        return functools.partial(int4_gemm.int4_linear, x, packed, scales, splits=2)

    def paged(self) -> Callable[[], Any]:
        pages = self._size // 32
        q, k, v = self.normal(2, 16, 128), *(self.normal(2 * pages, 4, 64, 128) for _ in range(2))
        table = self._integers(self._random.permutation(2 * pages).reshape(2, pages))
        lengths = self._integers([64 * pages, 32 * pages + 1])
        return functools.partial(paged_attention.paged_attention, q, k, v, table, lengths)

    def linear_attention(self) -> Callable[[], Any]:
        q, k, v = (self.normal(1, 8, self._size // 4, 64) / 4 for _ in range(3))
        return functools.partial(linear_attention.linear_attention, q, k, v)

    def layer_norm(self) -> Callable[[], Any]:
        x, weight, bias = self.normal(self._size // 12, 32768), self.normal(32768), self.normal(32768)
        return functools.partial(rows.layer_norm, x, weight, bias)
