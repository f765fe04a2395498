"""The shapes of Gemma 4 12B's projections and of other models' layers, x[M, K] @ weight[N, K].T."""

import random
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

# The cost model is fitted to Gemma's shapes. Keep these out of its fitting, or they stop measuring how it carries over.
OTHER_LAYERS = {  # N, K
    "llama2_7b.up": (11008, 4096),
    "llama2_7b.down": (4096, 11008),
    "llama3_8b.q": (4096, 4096),
    "llama3_8b.kv": (1024, 4096),
    "llama3_8b.up": (14336, 4096),
    "llama3_8b.down": (4096, 14336),
    "llama3_3b.q": (3072, 3072),
    "llama3_1b.q": (2048, 2048),
    "llama3_1b.kv": (512, 2048),
    "llama3_1b.up": (8192, 2048),
    "llama3_1b.down": (2048, 8192),
    "qwen2_7b.q": (3584, 3584),
    "qwen2_7b.kv": (512, 3584),
    "qwen2_7b.up": (18944, 3584),
    "qwen2_7b.down": (3584, 18944),
    "qwen2_0.5b.q": (896, 896),
    "qwen2_0.5b.up": (4864, 896),
    "qwen2_0.5b.down": (896, 4864),
    "qwen3_4b.q": (4096, 2560),
    "qwen3_4b.up": (9728, 2560),
    "qwen3_4b.down": (2560, 9728),
    "bert_base.q": (768, 768),
    "bert_base.up": (3072, 768),
    "bert_base.down": (768, 3072),
    "bert_large.q": (1024, 1024),
    "bert_large.up": (4096, 1024),
    "siglip_400m.q": (1152, 1152),
    "siglip_400m.up": (4304, 1152),
    "siglip_400m.down": (1152, 4304),
    "dit_xl.qkv": (3456, 1152),
    "dit_xl.up": (4608, 1152),
    "dit_xl.down": (1152, 4608),
    "dit_xl.modulation": (6912, 1152),
}
FEWEST_TOKENS, MOST_TOKENS = 2, 6000
GEMMA = dict(
    hidden_size=3840, intermediate_size=15360, num_attention_heads=16, num_key_value_heads=8, head_dim=256,
    global_head_dim=512, num_global_key_value_heads=1, attention_k_eq_v=True, sliding_window=1024,
    final_logit_softcapping=30.0,
)  # fmt: skip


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


def other_set(layers: Sequence[str] | None = None, tokens: Sequence[int] | None = None, seed: int = 0) -> list[Gemm]:
    """One case for each layer, with a log-uniform M that is the same whichever other layers are picked."""
    draw = random.Random(seed).random  # the one method whose sequence Python keeps from version to version
    drawn = {layer: round(FEWEST_TOKENS * (MOST_TOKENS / FEWEST_TOKENS) ** draw()) for layer in OTHER_LAYERS}
    return [Gemm(layer, m, *OTHER_LAYERS[layer]) for layer in layers or OTHER_LAYERS for m in tokens or [drawn[layer]]]
