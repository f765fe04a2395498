"""Writes checkpoints with each format's own package, and gives that package's dequantised weights."""

import copy
import json

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from small_models import VOCABULARY

gguf = pytest.importorskip("gguf")

TEMPLATE = (
    "{% for turn in messages %}{{ 'w3' if turn.role == 'system' else 'w4' }} {{ turn.content }} {% endfor %}"
    "{% if add_generation_prompt %}w5{% endif %}"
)


def save_tokenizer(folder, template=TEMPLATE):
    """Token n is the word "wn", and a text starts with token 1."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="w1", eos_token="w199", split_special_tokens=True, chat_template=template
    ).save_pretrained(folder)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def edit_tensors(folder, change):
    tensors = {key: one.clone() for key, one in safetensors.torch.load_file(folder / "model.safetensors").items()}
    change(tensors)
    safetensors.torch.save_file({key: one.contiguous() for key, one in tensors.items()}, folder / "model.safetensors")


def preset(name, targets=("Linear",), **changes):
    scheme = pytest.importorskip("compressed_tensors.quantization").preset_name_to_scheme(name, list(targets))
    scheme.weights = scheme.weights.model_copy(update=changes)
    return scheme


@torch.no_grad()
def compress(model, *schemes, ignore=("lm_head",)):
    """Rounds to nearest, in place. It returns the compressor."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = {f"group_{number}": scheme for number, scheme in enumerate(schemes)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if not hasattr(layer, "quantization_scheme"):
            continue
        how, weight, overall = layer.quantization_scheme.weights, layer.weight, None
        n, k = weight.shape
        rows, columns = how.block_structure or (n if how.strategy == "tensor" else 1, how.group_size or k)
        blocks = torch.nn.functional.pad(weight, (0, -k % columns, 0, -n % rows))
        blocks = blocks.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        if how.strategy == "tensor_group":
            overall = layer.weight_global_scale.copy_(generate_gparam(weight.min().float(), weight.max().float()))
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), how, overall)
        for name, tensor in layer.named_parameters():
            if name.startswith("input_"):
                tensor.fill_(name.endswith("scale"))
            elif name in ("weight_scale", "weight_zero_point"):
                tensor.copy_((scales if name == "weight_scale" else zeros).reshape(tensor.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def save_compressed(original, folder, *schemes, ignore=("lm_head",), **saving):
    """Returns a plain model with the weights that compressed-tensors reads back."""
    model, plain = copy.deepcopy(original), copy.deepcopy(original)
    compressor = compress(model, *schemes, ignore=ignore)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    plain.load_state_dict({key: model.state_dict()[key] for key in plain.state_dict()})
    return plain


def words_of(codes, bits, order=None):
    """Packs the last axis into int32, lowest bits first. Field i of a word holds its value `order[i]`."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def save_grouped(original, folder, method, bits=4, group=32, scattered=False, **settings):
    """GPTQ or AWQ, with a zero point for each group. Returns a plain f32 model of (code - zero) * scale."""
    original.save_pretrained(folder)
    plain, top, generator = copy.deepcopy(original).float(), (1 << bits) - 1, torch.Generator().manual_seed(0)

    def quantize(tensors):
        for name, layer in plain.named_modules():
            if type(layer) is not torch.nn.Linear or name == "lm_head":
                continue
            weight, k = tensors.pop(f"{name}.weight").float(), layer.in_features
            groups = (torch.randperm(k, generator=generator) if scattered else torch.arange(k)) // (group % (k + 1))
            members = torch.stack([weight[:, groups == one] for one in groups.unique()], 1)
            scales = ((members.amax(2) - members.amin(2)) / top).half()
            zeros = (-members.amin(2) / scales).round().clamp(0, top)
            zeros[0, 0], zeros[1, 0] = 0, top
            codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
            layer.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
            if method == "awq":
                parts = {"qweight": codes.T, "qzeros": zeros.T}
                parts = {key: words_of(one, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for key, one in parts.items()}
            else:
                stored = zeros.T.long() - int(settings.get("checkpoint_format") != "gptq_v2") & top
                parts = {"qweight": words_of(codes, bits).T, "qzeros": words_of(stored, bits), "g_idx": groups.int()}
                tensors.setdefault(f"{name}.bias", torch.zeros(len(weight)).half())  # as AutoGPTQ does
            tensors.update({f"{name}.{key}": one for key, one in (parts | {"scales": scales.T}).items()})

    settings |= {"quant_method": method, "bits": bits, "group_size": group}
    settings |= {"version": "GEMM", "zero_point": True} if method == "awq" else {"desc_act": scattered, "sym": False}
    edit_tensors(folder, quantize)
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    return plain


def save_fine_grained_fp8(original, folder, block):
    """Returns a plain f32 model with the weights of compressed-tensors' reader of this format."""
    converters = pytest.importorskip("compressed_tensors.entrypoints.convert.converters.fp8block_dequantizer")
    original.save_pretrained(folder)
    reader = converters.FP8BlockDequantizer(targets=["re:.*proj$"], weight_block_size=block, dtype=torch.float32)

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("proj.weight")]:
            (n, k), (rows, columns) = tensors[key].shape, block
            largest = torch.nn.functional.max_pool2d(tensors[key].abs().float()[None], block, ceil_mode=True)[0]
            scales = tensors[f"{key}_scale_inv"] = largest / 448
            spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
            tensors[key] = (tensors[key] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)

    edit_tensors(folder, quantize)
    expanded = reader.process(safetensors.torch.load_file(folder / "model.safetensors"))
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block}
    edit_config(folder, lambda config: config.update(quantization_config=settings))
    return type(original).from_pretrained(None, config=original.config, state_dict=expanded, dtype=torch.float32)


def random_blocks(kind, shape, seed=0):
    """For the types that the gguf package reads but cannot write: any codes, under small f16 scales."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (shape[0], shape[1] // values, size), np.uint8)
    scales = random.uniform(-1e-4, 1e-4, (*blocks.shape[:2], 1 if kind == "Q6_K" else 2)).astype(np.float16)
    blocks[..., slice(-2, None) if kind == "Q6_K" else slice(4)] = scales.view(np.uint8)
    return blocks.reshape(shape[0], -1)


def save_gguf(original, path, architecture, kind_of, metadata=None, extra=None, tokenizer=None, **splitting):
    """Follows llama.cpp's converter. Returns a plain f32 model with the gguf package's dequantised weights."""
    config, plain, types = original.config, copy.deepcopy(original).float(), gguf.GGMLQuantizationType
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    size = original.model.layers[-1].self_attn.head_dim
    keys = {
        "context_length": config.max_position_embeddings, "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers, "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads, "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.key_length": size, "attention.value_length": size,
    }  # fmt: skip
    if "attention.head_count_kv" not in (metadata or {}):
        keys["attention.head_count_kv"] = config.num_key_value_heads
    if "rope_theta" in config.rope_parameters:
        keys["rope.freq_base"] = float(config.rope_parameters["rope_theta"])
    for key, value in (keys | (metadata or {})).items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    if tokenizer is not None:
        add_vocabulary(writer, tokenizer)
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for key, tensor in plain.state_dict().items():
        if key == "lm_head.weight" and config.tie_word_embeddings:
            continue
        name = table.get_name(f"{key}.weight" if key.endswith("scalar") else key, (".weight", ".bias"))
        rows, offset = np.arange(len(tensor)), architecture == "gemma3" and key.endswith("norm.weight")
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            rows = rows.reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()
        kind, values = types[kind_of(name) if tensor.ndim == 2 else "F32"], tensor.numpy()[rows] + offset
        is_unwritable = kind.name.endswith("_K")
        data = random_blocks(kind.name, values.shape, len(key)) if is_unwritable else gguf.quantize(values, kind)
        writer.add_tensor(name, data, raw_dtype=kind)
        tensor[rows] = torch.from_numpy(gguf.dequantize(data, kind) - offset)
    for name, values in (extra or {}).items():
        writer.add_tensor(name, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return plain


def add_vocabulary(writer, tokenizer):
    """Of a byte-level BPE tokenizer."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in tokenizer.get_added_vocab() else 1 for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer._tokenizer.to_str())["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.eos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
