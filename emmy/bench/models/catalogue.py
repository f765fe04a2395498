"""The models' published shapes, and the cases that are timed on them."""

from typing import Any, NamedTuple

from emmy.bench.harness.workloads import GEMMA

EAGER, COMPILED, GRAPHS, EMMY, BACKEND = "eager", "torch.compile", "CUDA graphs", "accelerate", 'backend="emmy"'
PEERS = EAGER, COMPILED, GRAPHS
MAIN_PROMPTS, OTHER_PROMPTS, BATCHES = (512, 2048), (300, 1500), (1, 16)
LAYERS = 8


class Model(NamedTuple):
    kind: str  # transformers' class
    settings: dict[str, Any]
    layers: int  # of the whole model
    is_cut: bool = True  # to LAYERS
    dtype: str = "bfloat16"
    inputs: tuple[int, ...] = ()  # an encoder's shape of them


def _decoder(hidden: int, mlp: int, heads: int, key_heads: int, vocabulary: int, **others: Any) -> dict[str, Any]:
    sizes = dict(hidden_size=hidden, intermediate_size=mlp, vocab_size=vocabulary, max_position_embeddings=32768)
    return sizes | dict(num_attention_heads=heads, num_key_value_heads=key_heads) | others


_EXPERTS = dict(head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True)
_VIT = dict(hidden_size=1024, intermediate_size=4096, num_attention_heads=16)
_WHISPER = dict(d_model=1280, encoder_ffn_dim=5120, encoder_attention_heads=20, num_mel_bins=128)
MODELS = {
    "Llama-8B": Model("LlamaForCausalLM", _decoder(4096, 14336, 32, 8, 128256), 32),
    "Qwen3-1.7B": Model(
        "Qwen3ForCausalLM", _decoder(2048, 6144, 16, 8, 151936, head_dim=128, tie_word_embeddings=True), 28
    ),
    "Gemma-12B": Model("Gemma4UnifiedForCausalLM", GEMMA, 48, is_cut=False),
    "Qwen3-30B-A3B": Model("Qwen3MoeForCausalLM", _decoder(2048, 6144, 32, 4, 151936, **_EXPERTS), 48),
    "BERT": Model("BertModel", {}, 12, is_cut=False, inputs=(32, 384)),
    "ViT-L": Model("ViTModel", _VIT, 24, inputs=(64, 3, 224, 224)),
    "Whisper": Model("models.whisper.modeling_whisper.WhisperEncoder", _WHISPER, 32, inputs=(4, 128, 3000)),
}


class Case(NamedTuple):
    model: str
    task: str  # "prefill", "encoder", "generate" or "bandwidth"
    size: int = 0  # tokens in the prompt, or sequences in the batch

    @property
    def name(self) -> str:
        return f"{self.model} {self.task} {self.size or ''}".strip()


def cases() -> dict[str, Case]:
    found = []
    for name, model in MODELS.items():
        if model.inputs:
            found.append(Case(name, "encoder"))
        else:
            found += [Case(name, "prefill", tokens) for tokens in sorted(MAIN_PROMPTS + OTHER_PROMPTS)]
            found += [Case(name, "generate", batch) for batch in BATCHES]
    found += [Case(name, "bandwidth") for name in ("Llama-8B", "Gemma-12B")]
    return {case.name: case for case in found}
