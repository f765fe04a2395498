"""GGUF files give the gguf package's weights, exactly, in the model that they were converted from."""

import numpy as np
import pytest
import torch
import transformers
from checkpoints import gguf, random_blocks, save_gguf
from small_models import VOCABULARY, WINDOW, build, tokens

import emmy
import emmy.torch
from emmy.evaluation.loading import on_pytorch
from emmy.testing import compare
from emmy.torch.checkpoints.gguf_blocks import READERS
from emmy.torch.checkpoints.loading import read_tokenizer

SIZES = dict(
    vocab_size=VOCABULARY, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, initializer_range=0.1,
)  # fmt: skip
LLAMA_3 = dict(
    rope_type="llama3", rope_theta=5e5, factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=8192,
)  # fmt: skip


def load(path, **how):
    return emmy.torch.load(path, progress=False, device="cpu", **how)


def model_of(kind, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | changes))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return model.eval()


def assert_is(model, plain):
    """The logits, in f32 and on PyTorch, test the configuration. They are of more tokens than a window holds."""
    for key, wanted in plain.state_dict().items():
        name, _, part = key.rpartition(".")
        assert torch.equal(getattr(model.get_submodule(name), part), wanted), key
    ids = tokens(1, WINDOW + 4)
    with on_pytorch(), torch.no_grad():
        ours, theirs = (one(ids).logits for one in (emmy.torch.restore(model), plain))
    assert compare(ours, theirs).relative < 1e-5
    for key, wanted in plain.named_buffers():
        torch.testing.assert_close(model.get_buffer(key), wanted, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", READERS)
def test_each_block_type(name):
    kind, shape = gguf.GGMLQuantizationType[name], (5, 512)
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    data = random_blocks(name, shape) if name.endswith("_K") else gguf.quantize(values, kind)
    weight = READERS[name](torch.from_numpy(data).unflatten(1, (-1, gguf.GGML_QUANT_SIZES[kind][1])))
    with emmy.options(device="cpu"):
        np.testing.assert_array_equal(weight.dequantize(), gguf.dequantize(data, kind))
    assert weight.nbytes <= (1.03 if "4" in name or "8" in name else 1.6) * data.nbytes


def test_a_q4_k_m_file_with_a_tied_head(tmp_path):
    original = model_of("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1, tie_word_embeddings=True)
    kinds = {"token_embd": "Q6_K", "ffn_down": "Q6_K", "attn_q": "Q4_0", "attn_v": "Q8_0", "attn_k": "BF16"}
    plain = save_gguf(original, tmp_path / "m.gguf", "llama", lambda name: kinds.get(name.split(".")[-2], "Q4_K"))
    assert_is(load(tmp_path / "m.gguf", dtype=torch.float32), plain)
    model = load(tmp_path)
    assert model.dtype is torch.float16 and model.lm_head.weight is model.model.embed_tokens.weight


def test_llama_3s_rope_in_a_split_file(tmp_path):
    original = model_of("llama", rope_parameters=dict(LLAMA_3), head_dim=32, max_position_embeddings=1 << 17)
    extra = {"rope_freqs.weight": 5e5 ** -(torch.arange(16) / 16) / original.model.rotary_emb.inv_freq}
    plain = save_gguf(original, tmp_path / "m.gguf", "llama", lambda _: "Q8_0", extra=extra, split_max_tensors=9)
    assert_is(load(tmp_path, dtype=torch.float32), plain)
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    with pytest.raises(emmy.EmmyError, match=r"lacks m-00002-of-00003\.gguf"):
        load(tmp_path)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_qwen(tmp_path, kind):
    rope = dict(rope_type="yarn", rope_theta=1e6, factor=4.0, original_max_position_embeddings=8192)
    keys = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 8192}
    original = model_of(kind, rope_parameters=rope, **{"head_dim": 32} if kind == "qwen3" else {})
    plain = save_gguf(original, tmp_path / "m.gguf", kind, lambda _: "Q8_0", keys)
    assert_is(load(tmp_path, dtype=torch.float32), plain)


def test_gemma_3(tmp_path):
    ropes = {
        "full_attention": dict(rope_type="linear", factor=8.0, rope_theta=1e6),
        "sliding_attention": dict(rope_type="default", rope_theta=1e4),
    }
    sizes = dict(head_dim=32, query_pre_attn_scalar=32, num_hidden_layers=6, sliding_window=WINDOW)
    keys = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0, "attention.sliding_window": WINDOW}
    original = model_of("gemma3_text", rope_parameters=ropes, **sizes)
    plain = save_gguf(original, tmp_path / "m.gguf", "gemma3", lambda _: "Q8_0", keys)
    assert_is(load(tmp_path, dtype=torch.float32), plain)


def test_gemma_4(tmp_path):
    keys = {
        "attention.head_count_kv": [2, 2, 1], "attention.sliding_window_pattern": [True, True, False],
        "attention.sliding_window": WINDOW, "attention.key_length_swa": 32, "attention.value_length_swa": 32,
        "attention.shared_kv_layers": 0, "embedding_length_per_layer_input": 0, "final_logit_softcapping": 3.0,
        "rope.dimension_count": 64, "rope.dimension_count_swa": 32, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4,
    }  # fmt: skip
    extra = {"rope_freqs.weight": [1.0] * 8 + [1e30] * 24}
    plain = save_gguf(build("gemma", torch.float32), tmp_path / "m.gguf", "gemma4", lambda _: "Q4_0", keys, extra)
    assert_is(load(tmp_path, dtype=torch.float32), plain)


@pytest.mark.parametrize(
    ("how", "damage", "message"),
    [
        ({"architecture": "mamba"}, None, "its architecture is mamba"),
        ({"kind_of": lambda _: "TQ2_0"}, None, "is TQ2_0, and Emmy reads Q4_0"),
        ({"metadata": {"expert_count": 8}}, None, "it has expert_count, which Emmy does not understand"),
        ({"metadata": {"rope.dimension_count": 8}}, None, "rope.dimension_count is 8"),
        ({"metadata": {"feed_forward_length": 512}}, None, "the configuration calls for"),
        ({"extra": {"rope_freqs.weight": range(1, 33)}}, None, "not those of Llama 3"),
        ({"extra": {"blk.0.attn_sinks.weight": [1]}}, None, "has blk.0.attn_sinks.weight"),
        ({}, lambda data: data[:-64], "m.gguf is truncated"),
        ({}, lambda data: data[:200], "m.gguf is truncated"),
        ({}, lambda data: data[:6], "m.gguf is truncated"),
        ({}, lambda data: b"<html>", "m.gguf is not a GGUF file"),
        ({}, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "m.gguf is a Git LFS pointer"),
    ],
)
def test_a_fault_is_named(tmp_path, how, damage, message):
    path, model = tmp_path / "m.gguf", build("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    architecture = how.get("architecture", "llama").encode()
    save_gguf(model, path, **{"kind_of": lambda _: "Q8_0", **how, "architecture": "llama"})
    path.write_bytes((damage or (lambda data: data.replace(b"llama", architecture, 1)))(path.read_bytes()))
    with pytest.raises(emmy.EmmyError, match=message):
        load(path)


@pytest.mark.parametrize(("architecture", "kind", "first"), [("gemma4", "gemma4", 9), ("llama", "llama", 11)])
def test_the_tokenizer_has_the_files_special_tokens(tmp_path, architecture, kind, first):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", architecture)
    writer.add_tokenizer_model(kind)
    writer.add_token_list(["<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>", "▁", "a", "b", "ab", "▁a", "▁ab"])
    writer.add_token_scores([-1.0] * 12)
    writer.add_token_types([3] * 6 + [1] * 6)
    writer.add_token_merges(["a b", "▁ a", "▁ ab"])
    for name, index in {"pad": 0, "eos": 1, "bos": 2, "unk": 3}.items():
        getattr(writer, f"add_{name}_token_id")(index)
    writer.add_add_bos_token(True)
    writer.add_add_space_prefix(kind == "llama")
    writer.add_head_count_kv([2, 1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    tokenizer = read_tokenizer(tmp_path)
    assert tokenizer.encode("ab ab<turn|>") == [2, first, 11, 5] and tokenizer.eos_token_id == 1
    assert tokenizer.decode([4, 9, 11, 5], skip_special_tokens=True) == "ab ab"


def test_a_folder_of_several_files(tmp_path):
    for name in ("a.gguf", "b.gguf", "mmproj-a.gguf"):
        (tmp_path / name).touch()
    with pytest.raises(emmy.EmmyError, match=r"several GGUF files: a\.gguf, b\.gguf\. Give"):
        load(tmp_path)
