"""A transformers configuration from a GGUF file's metadata.

transformers' own reader passes over what it does not know, such as RoPE scaling and Gemma 4's two sizes of head.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from emmy.errors import EmmyError

_OTHERWISE = "Use the model's safetensors checkpoint."


class Header:
    """The keys under the architecture's name. Each is struck off as it is taken."""

    def __init__(self, keys: dict[str, Any], tensors: Collection[str], rope_divisors: Tensor | None) -> None:
        self.keys, self.tensors, self.rope_divisors = keys, tensors, rope_divisors

    def take(self, key: str, *default: Any) -> Any:
        if key not in self.keys and not default:
            raise EmmyError(f"its metadata has no {key}. Convert the model again.")
        return self.keys.pop(key, *default)

    def expect(self, key: str, value: Any) -> None:
        if (found := self.take(key, value)) != value:
            raise EmmyError(f"its {key} is {found}, where Emmy can read only {value}. {_OTHERWISE}")


def _common(header: Header) -> dict[str, Any]:
    width, heads = header.take("embedding_length"), header.take("attention.head_count")
    size = header.take("attention.key_length", width // heads)
    header.expect("attention.value_length", size)
    header.expect("rope.dimension_count", size)
    header.expect("attention.causal", True)
    return {
        "hidden_size": width,
        "intermediate_size": header.take("feed_forward_length"),
        "num_hidden_layers": header.take("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": header.take("attention.head_count_kv", heads),
        "head_dim": size,
        "max_position_embeddings": header.take("context_length"),
        "rms_norm_eps": header.take("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }


def _rope(header: Header, base: float) -> dict[str, Any]:
    rope = {"rope_type": header.take("rope.scaling.type", "none"), "rope_theta": header.take("rope.freq_base", base)}
    header.take("rope.scaling.finetuned", None)
    if rope["rope_type"] == "none":
        return rope | {"rope_type": "default"}
    if rope["rope_type"] not in ("linear", "yarn"):
        raise EmmyError(f"its RoPE scaling is {rope['rope_type']}, and Emmy reads linear or yarn. {_OTHERWISE}")
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = header.take("rope.scaling.original_context_length")
    return rope | {"factor": header.take("rope.scaling.factor")}


def _plain(header: Header) -> dict[str, Any]:
    return _common(header) | {"rope_parameters": _rope(header, 1e4)}


def _llama(header: Header) -> dict[str, Any]:
    """Llama 3's RoPE scaling is stored as a divisor for each frequency, and transformers wants its parameters."""
    settings, divisors, header.rope_divisors = _plain(header), header.rope_divisors, None
    if divisors is None:
        return settings
    rope, factor, low, high, length = settings["rope_parameters"], float(divisors.max()), 1.0, 4.0, 8192
    turns = length / (2 * math.pi) * rope["rope_theta"] ** -(torch.arange(len(divisors)) / len(divisors))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    if rope["rope_type"] != "default" or not torch.allclose(1 / divisors, kept + (1 - kept) / factor, rtol=1e-4):
        raise EmmyError(f"its rope_freqs are not those of Llama 3's scaling. {_OTHERWISE}")
    rope |= {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": length}
    rope |= {"low_freq_factor": low, "high_freq_factor": high}
    return settings


def _gemma(header: Header, slides: list[bool], full_rope: dict[str, Any]) -> dict[str, Any]:
    sliding_rope = {"rope_type": "default", "rope_theta": header.take("rope.freq_base_swa", 1e4)}
    return {
        "layer_types": ["sliding_attention" if one else "full_attention" for one in slides],
        "sliding_window": header.take("attention.sliding_window"),
        "final_logit_softcapping": header.take("final_logit_softcapping", None) or None,
        "rope_parameters": {"sliding_attention": sliding_rope, "full_attention": full_rope},
    }


def _gemma3(header: Header) -> dict[str, Any]:
    settings, period = _common(header), header.take("attention.sliding_window_pattern", 6)
    layers = settings["num_hidden_layers"]
    slides = period if isinstance(period, list) else [(layer + 1) % period > 0 for layer in range(layers)]
    # The format has no key for the scores' scale. llama.cpp knows the one model that differs, the 27B, by its depth.
    scalar = settings["hidden_size"] // settings["num_attention_heads"] if layers == 62 else settings["head_dim"]
    return settings | _gemma(header, slides, _rope(header, 1e6)) | {"query_pre_attn_scalar": scalar}


def _gemma4(header: Header) -> dict[str, Any]:
    settings, slides = _common(header), header.take("attention.sliding_window_pattern")
    size, heads = header.take("attention.key_length_swa"), settings["num_key_value_heads"]
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        header.expect(key, size)
    for key in ("attention.shared_kv_layers", "embedding_length_per_layer_input"):
        header.expect(key, 0)
    heads = dict(zip(slides, heads, strict=True)) if isinstance(heads, list) else {True: heads, False: heads}
    # The dimensions that do not rotate have an enormous divisor.
    divisors, header.rope_divisors = header.rope_divisors, None
    if divisors is None or not ((divisors == 1) | (divisors > 1e20)).all():
        raise EmmyError(f"its rope_freqs do not say which dimensions rotate. {_OTHERWISE}")
    rope = {"rope_type": "proportional", "rope_theta": header.take("rope.freq_base")}
    rope["partial_rotary_factor"] = int((divisors == 1).sum()) / len(divisors)
    sizes = {"head_dim": size, "global_head_dim": settings["head_dim"]}
    sizes |= {"num_key_value_heads": heads[True], "num_global_key_value_heads": heads[False]}
    has_values = f"blk.{slides.index(False)}.attn_v.weight" in header.tensors
    return settings | _gemma(header, slides, rope) | sizes | {"attention_k_eq_v": not has_values}


class Architecture(NamedTuple):
    model_type: str
    settings: Callable[[Header], dict[str, Any]]
    interleaves_rope: bool = False  # the rows of Q and K pair neighbours, where transformers pairs a head's halves
    norm_offset: int = 0  # what has been added to the norms' weights
    dtype: str = "float16"  # that of the scales


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, interleaves_rope=True),
    "qwen2": Architecture("qwen2", _plain),
    "qwen3": Architecture("qwen3", _plain),
    "gemma3": Architecture("gemma3_text", _gemma3, norm_offset=1, dtype="bfloat16"),  # it overflows f16
    "gemma4": Architecture("gemma4_unified_text", _gemma4),
}


def architecture_of(name: Any) -> Architecture:
    if name not in ARCHITECTURES:
        raise EmmyError(f"its architecture is {name}, and Emmy reads {', '.join(ARCHITECTURES)}. {_OTHERWISE}")
    return ARCHITECTURES[name]


def config_of(architecture: Architecture, header: Header, **vocabulary: Any) -> Any:
    header.take("vocab_size", None)  # the embedding has the last word
    settings = architecture.settings(header)
    unknown = [key for key, value in header.keys.items() if value]
    if header.rope_divisors is not None:
        unknown.append("rope_freqs")
    if unknown:
        raise EmmyError(f"it has {', '.join(unknown)}, which Emmy does not understand. {_OTHERWISE}")
    return transformers.AutoConfig.for_model(
        architecture.model_type, **settings, **vocabulary, dtype=architecture.dtype
    )
