"""Llama 3.2 1B's published shape, and the contenders."""

EAGER, COMPILED, EMMY, BACKEND = "eager", "torch.compile", "accelerate", 'backend="emmy"'
CONTENDERS = {"eager": EAGER, "compile": COMPILED, "backend": BACKEND, "accelerate": EMMY}
DEPTH, BATCH, LENGTH = 16, 4, 2048
LLAMA = dict(
    vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_attention_heads=32, num_key_value_heads=8,
    max_position_embeddings=131072, rms_norm_eps=1e-5, tie_word_embeddings=True,
)  # fmt: skip
