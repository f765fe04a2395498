"""The model's published shape, the requests, and each contender's settings for transformers' engine."""

from typing import Any, NamedTuple

LLAMA = dict(
    hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8, vocab_size=128256,
    max_position_embeddings=32768,
)  # fmt: skip
SHORTEST, LONGEST = 32, 1024  # tokens in a prompt

EMMY, EMMY_WITHOUT_GRAPHS, PADDED = "accelerate", "accelerate, no CUDA graphs", "stock generate, padded"
DEFAULT, GRAPHS, COMPILED = "stock, defaults", "stock, CUDA graphs", "stock, compiled"
SETTINGS: dict[str, dict[str, Any]] = {
    EMMY: {},
    EMMY_WITHOUT_GRAPHS: dict(use_cuda_graph=False, use_async_batching=False),
    DEFAULT: {},
    # Without FlashAttention a step meets all its queries with all its keys, so short steps and little padding pay.
    GRAPHS: dict(use_cuda_graph=True, max_batch_tokens=2048, kv_padding_interval_size=4096),
    COMPILED: dict(use_cuda_graph=True, max_batch_tokens=2048, kv_padding_interval_size=4096, default_compile_level=1),
}


class Workload(NamedTuple):
    depth: int
    requests: int
    new_tokens: int

    @property
    def lengths(self) -> list[int]:
        """Evenly spread on a log scale."""
        return [round(SHORTEST * (LONGEST / SHORTEST) ** ((n + 0.5) / self.requests)) for n in range(self.requests)]
