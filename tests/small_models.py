"""Small transformers models with random weights, and the comparison with an FP32 run."""

import copy
import inspect

import torch
import transformers

from emmy.testing import compare

VOCABULARY = 200
WINDOW = 8


def gemma_config(**changes):
    settings = dict(
        vocab_size=VOCABULARY, hidden_size=64, intermediate_size=160, num_hidden_layers=3, num_attention_heads=4,
        num_key_value_heads=2, head_dim=32, global_head_dim=64, num_global_key_value_heads=1, attention_k_eq_v=True,
        sliding_window=WINDOW, final_logit_softcapping=3.0, initializer_range=0.1, eos_token_id=None,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
    )  # fmt: skip
    return transformers.Gemma4UnifiedTextConfig(**settings | changes)


_COMMON = dict(
    vocab_size=VOCABULARY, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4,
    initializer_range=0.1, bos_token_id=None, eos_token_id=None, pad_token_id=0,
)  # fmt: skip
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, norm_topk_prob=True)
_BUILDERS = {
    "gemma": lambda **changes: transformers.Gemma4UnifiedForCausalLM(gemma_config(**changes)),
    "multimodal gemma": lambda: transformers.Gemma4UnifiedForConditionalGeneration(
        transformers.Gemma4UnifiedConfig(text_config=gemma_config(), image_token_id=7)
    ),
    "llama": lambda **changes: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**_COMMON | changes, num_key_value_heads=2)
    ),
    "mistral": lambda: transformers.MistralForCausalLM(
        transformers.MistralConfig(**_COMMON, num_key_value_heads=2, sliding_window=WINDOW)
    ),
    "experts": lambda: transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(**_COMMON, **_EXPERTS, num_key_value_heads=2, head_dim=16)
    ),
    "neox": lambda: transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**_COMMON)),
    "gpt2": lambda **changes: transformers.GPT2LMHeadModel(transformers.GPT2Config(**_COMMON | changes)),
}


def build(name, dtype=torch.float16, place="cpu", **changes):
    """No norm weight, bias or layer gain is left at 1 or 0, where mixing two up would not show."""
    torch.manual_seed(0)
    model = _BUILDERS[name](**changes).eval()
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.ndim == 1:
                tensor.add_(torch.randn_like(tensor), alpha=0.1)
            if "q_norm" in key:  # Gemma's attention has no scale of its own
                tensor.mul_(0.3)
    return model.to(place, dtype)


def layer_by_layer():
    """A block in which no model is fused, as there is a hook that fused kernels would skip."""
    return torch.nn.modules.module.register_module_forward_hook(lambda *_: None)


def cache_argument(model, cache):
    """transformers 5.24 renamed it."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def tokens(batch, length, place="cpu"):
    return torch.randint(1, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1)).to(place)


@torch.no_grad()
def logits_of(model, ids, pieces, mask=None, cache=None):
    """Feeds `ids` through the cache in pieces of these lengths, and gives each piece's logits."""
    results, start = [], 0
    for length in pieces:
        end = start + length
        padding = {}
        if mask is not None:
            padding = dict(attention_mask=mask[:, :end], position_ids=(mask.cumsum(1) - 1).clamp(0)[:, start:end])
        argument = cache_argument(model, cache)
        output = model(ids[:, start:end], **argument, use_cache=True, **padding)
        results.append(output.logits if mask is None else output.logits[mask[:, start:end].bool()])
        cache, start = output[next(iter(argument))], end
    return results


def assert_as_accurate(accelerated, stock, run):
    """Each of `run`'s results is no further from an FP32 model's than twice the stock model's is."""
    exact = run(copy.deepcopy(stock).float())
    for step, (ours, theirs, wanted) in enumerate(zip(run(accelerated), run(stock), exact, strict=True)):
        error, stock_error = compare(ours, wanted).relative, compare(theirs, wanted).relative
        assert error <= 2 * stock_error, f"result {step}: {error:.2e}, against the stock model's {stock_error:.2e}"
