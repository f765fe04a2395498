"""transformers' caches, as the peers use them."""

from typing import Any

from transformers.modeling_outputs import CausalLMOutputWithPast

# transformers 5.24 renamed it.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


def hold_sliding_counts(cache: Any, tokens: int) -> None:
    """torch.compile's best case. A static window's count matters only as it fills up, but would recompile."""
    if cache.is_compileable:
        for layer in cache.layers:
            if layer.is_sliding and layer.cumulative_length_int > layer.max_cache_len:
                layer.cumulative_length_int = max(tokens, layer.max_cache_len)
            elif layer.is_sliding and cache.get_max_length() <= layer.max_cache_len:  # it never will
                layer.cumulative_length_int = tokens
