"""The shapes of Gemma 4 12B's projections, x[M, K] @ weight[N, K].T."""

from collections.abc import Sequence
from typing import NamedTuple

HIDDEN = 3840
PROJECTIONS = {  # N, K
    "q": (4096, HIDDEN),
    "kv": (2048, HIDDEN),
    "o": (HIDDEN, 4096),
    "global_q": (8192, HIDDEN),
    "global_k": (512, HIDDEN),
    "global_o": (HIDDEN, 8192),
    "gate_up": (15360, HIDDEN),
    "down": (HIDDEN, 15360),
    "head": (262144, HIDDEN),
}
DECODE_TOKENS = (1, 16)
PREFILL_TOKENS = (128, 512, 2048, 8192)


class Gemm(NamedTuple):
    layer: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.layer} {self.m}x{self.n}x{self.k}"


def gemm_set(layers: Sequence[str] | None = None, tokens: Sequence[int] | None = None) -> list[Gemm]:
    """The 50 cases, or those of some layers or other numbers of tokens. The head sees one token of each sequence."""
    return [
        Gemm(layer, m, *PROJECTIONS[layer])
        for layer in layers or PROJECTIONS
        for m in tokens or (DECODE_TOKENS if layer == "head" else DECODE_TOKENS + PREFILL_TOKENS)
    ]
