"""`load` gives each format's own weights, exactly, and refuses what it does not understand."""

import codecs
import contextlib
import copy
import json
import shutil
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from checkpoints import (
    compress,
    edit_config,
    edit_tensors,
    preset,
    save_compressed,
    save_fine_grained_fp8,
    save_gguf,
    save_grouped,
    words_of,
)
from small_models import VOCABULARY, assert_as_accurate, build, logits_of, tokens

import emmy
import emmy.torch
from emmy.evaluation.loading import on_pytorch
from emmy.testing import compare
from emmy.torch import QuantizedLinear

pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_checkpoints")
BF16, long = torch.bfloat16, pytest.mark.long


@pytest.fixture(autouse=True)
def on_the_cpu():
    with emmy.options(device="cpu"):
        yield


def load(folder, **how):
    return emmy.torch.load(folder, progress=False, **how)


def llama(dtype=BF16, **changes):
    return build("llama", dtype, **{"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1} | changes)


def quantized_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)}


def assert_same_weights(model, plain, count):
    layers = quantized_layers(model)
    assert len(layers) == count
    for key, wanted in plain.state_dict().items():
        name, _, part = key.rpartition(".")
        if name in layers and part == "weight":
            found = layers[name].quantized_weight.dequantize(wanted.dtype)
        else:
            found = getattr(model.get_submodule(name), part).to(wanted.dtype)
        assert torch.equal(found, wanted), key


@pytest.fixture(params=["PyTorch's products", pytest.param("Emmy's kernels", marks=long)])
def assert_same_answers(request):
    """The first way tests the model that was built, and needs no time to compile."""

    def check(model, plain, is_fused=True):
        is_quick = request.param == "PyTorch's products"
        with on_pytorch() if is_quick else contextlib.nullcontext():
            model = emmy.torch.restore(model) if is_quick else model
            assert_as_accurate(model, plain.to(model.dtype), lambda one: logits_of(one, tokens(2, 7), (6, 1)))
        assert is_quick or (not emmy.torch.report(model).left) == is_fused

    return check


@pytest.mark.parametrize(
    ("name", "changes", "kind", "block", "warning"),
    [
        ("W4A16", {"group_size": 32}, "int4", (1, 32), None),
        ("W4A16", {}, "int4", (1, 128), None),
        ("W4A16_ASYM", {"group_size": 32}, "int4", (1, 32), None),
        ("W4A16_ASYM", {}, "int4", (1, 128), None),
        ("W8A16", {"symmetric": False, "strategy": "channel", "group_size": None}, "int8", (1, 256), None),
        ("W8A8", {}, "int8", (1, 256), None),
        ("FP8_DYNAMIC", {}, "fp8", (1, 256), None),
        ("FP8_BLOCK", {}, "fp8", (128, 128), None),
        ("FP8", {}, "fp8", (128, 256), "fixed scales for activations"),
        ("NVFP4A16", {}, "fp4", (1, 16), None),
        ("NVFP4", {}, "fp4", (1, 16), "stay unquantised"),
        ("MXFP4A16", {}, "fp4", (1, 32), None),
        ("MXFP8A16", {}, "fp8", (1, 32), None),
    ],
)
def test_compressed_tensors(tmp_path, recwarn, name, changes, kind, block, warning):
    plain = save_compressed(llama(), tmp_path, preset(name, **changes))
    recwarn.clear()
    model = load(tmp_path)
    assert [warning in str(one.message) for one in recwarn] == [True] * bool(warning)
    assert_same_weights(model, plain, 7)
    weight = model.model.layers[0].mlp.down_proj.quantized_weight
    assert (weight.kind, weight.block) == (kind, block) and model.dtype is BF16
    assert weight.quantize_inputs == (name in ("W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "FP8"))


def test_googles_kind_of_gemma_checkpoint(tmp_path, assert_same_answers):
    """Groups of 32 inside the multimodal wrapper, in shards, with a tied head that is left out."""
    scheme = preset("W4A16", group_size=32)
    plain = save_compressed(build("multimodal gemma", BF16), tmp_path, scheme, max_shard_size="40KB")
    model = load(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2 and type(model) is type(plain)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_same_weights(model, plain, 20)
    assert_same_answers(model, plain)


def test_layers_in_different_schemes_and_a_quantised_embedding_and_head(tmp_path):
    schemes = [
        preset("W8A8", ["re:.*q_proj"]),
        preset("W8A16", ["re:.*o_proj"], strategy="channel", group_size=None),
        preset("NVFP4A16", ["re:.*up_proj"]),
        preset("W4A16", ["Linear", "Embedding"]),
    ]
    plain = save_compressed(llama(attention_bias=True), tmp_path, *schemes, ignore=["re:.*down_proj"])
    edit_config(tmp_path, lambda config: config.update(tie_word_embeddings=True))
    model = load(tmp_path)
    model.tie_weights()  # as other tools do
    assert_same_weights(model, plain, 7)
    assert [name for name, one in quantized_layers(model).items() if one.quantized_weight.quantize_inputs] == [
        "model.layers.0.self_attn.q_proj"
    ]
    assert type(model.model.layers[0].mlp.down_proj) is torch.nn.Linear and not model.config.tie_word_embeddings


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"scattered": True},
        {"group": -1},
        {"bits": 8, "scattered": True},
        {"checkpoint_format": "gptq_v2", "group": 128},
    ],
    ids=str,
)
def test_gptq(tmp_path, how, assert_same_answers):
    plain = save_grouped(llama(torch.float16), tmp_path, "gptq", **how)
    model = load(tmp_path)
    assert_same_weights(model, plain, 7)
    assert_same_answers(model, plain)


def test_awq_as_compressed_tensors_reads_it(tmp_path):
    converters = pytest.importorskip("compressed_tensors.entrypoints.convert.converters.autoawq")
    plain = save_grouped(llama(torch.float16), tmp_path, "awq")
    assert_same_weights(load(tmp_path), plain, 7)
    converter = converters.AutoAWQConverter(group_size=32)
    settings = converter.update_config(None).model_dump(mode="json")
    edit_tensors(tmp_path, converter.process)
    edit_config(tmp_path, lambda config: config.update(quantization_config=settings))
    assert_same_weights(load(tmp_path), plain, 7)


def test_fine_grained_fp8_with_ragged_blocks(tmp_path):
    plain = save_fine_grained_fp8(llama(intermediate_size=320), tmp_path, [128, 128])
    model = load(tmp_path)
    assert_same_weights(model, plain, 7)
    assert all(layer.quantized_weight.quantize_inputs for layer in quantized_layers(model).values())


def test_experts_that_are_stored_one_by_one(tmp_path, assert_same_answers):
    """Each expert's weights go through compressed-tensors as a plain linear layer."""
    original, scheme = build("experts", BF16), preset("W4A16", group_size=32)
    original.save_pretrained(tmp_path)
    expanded = safetensors.torch.load_file(tmp_path / "model.safetensors")
    layers = {key: torch.nn.Linear(1, 1, bias=False) for key in expanded if ".experts." in key}
    for key, layer in layers.items():
        layer.weight.data, (layer.out_features, layer.in_features) = expanded[key].clone(), expanded[key].shape
    compressor = compress(holder := torch.nn.ModuleList(layers.values()), scheme)
    packed = {key + part[6:]: one for key, layer in layers.items() for part, one in layer.state_dict().items()}
    edit_tensors(tmp_path, lambda tensors: ([*map(tensors.pop, layers)], tensors.update(packed)))
    compressor.update_config(tmp_path)
    compressor.decompress_model(holder)
    expanded |= {key: layer.weight.data for key, layer in layers.items()}
    model = load(tmp_path)
    assert len(quantized_layers(model)) == 2 * 4 * 3
    assert_same_answers(model, type(original).from_pretrained(None, config=original.config, state_dict=expanded), False)

    edit_tensors(tmp_path, lambda tensors: [tensors.pop(key) for key in packed if ".1.up_proj" in key])
    with pytest.raises(emmy.EmmyError, match="some of its experts' weights are missing"):
        load(tmp_path)


def test_mxfp4_experts_of_gpt_oss(tmp_path, assert_same_answers):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    sizes = dict(hidden_size=64, intermediate_size=96, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    config = transformers.GptOssConfig(**sizes, vocab_size=VOCABULARY, num_hidden_layers=1, num_local_experts=4)
    plain = transformers.GptOssForCausalLM(config).to(BF16).eval()
    experts, packed = plain.model.layers[0].mlp.experts, {}
    for name in ("gate_up_proj", "down_proj"):
        count, k, n = getattr(experts, name).shape
        blocks = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, (count, n, k // 32), dtype=torch.uint8)
        getattr(experts, name).data = convert_moe_packed_tensors(blocks, scales)
        getattr(experts, f"{name}_bias").data.normal_(std=0.3)
        packed[f"model.layers.0.mlp.experts.{name}"] = blocks, scales
    plain.save_pretrained(tmp_path)

    def quantize(tensors):
        for key, pair in packed.items():
            del tensors[key]
            tensors[f"{key}_blocks"], tensors[f"{key}_scales"] = pair

    edit_tensors(tmp_path, quantize)
    edit_config(tmp_path, lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    model = load(tmp_path)
    ours = model.model.layers[0].mlp.experts
    for layers, wanted in ((ours.up, experts.gate_up_proj), (ours.down, experts.down_proj)):
        assert torch.equal(torch.stack([layer.weight.T for (layer,) in layers]), wanted)
    assert_same_answers(model, plain, False)


@pytest.mark.parametrize("name", ["gpt2", "multimodal gemma", "experts", "neox"])
def test_an_unquantised_checkpoint_is_loaded_as_transformers_loads_it(tmp_path, name):
    original = build(name, BF16)
    original.generation_config.repetition_penalty = 1.5
    original.save_pretrained(tmp_path, max_shard_size="100KB")
    ours = load(tmp_path, dtype=torch.float16, accumulate="hybrid")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    for listing in ("named_parameters", "named_buffers"):  # which name a tied weight once
        torch.testing.assert_close(dict(getattr(ours, listing)()), dict(getattr(theirs, listing)()), rtol=0, atol=0)
    assert ours.generation_config.repetition_penalty == 1.5 and not any(one.training for one in ours.modules())
    assert "hybrid" in ours._emmy.request.options and emmy.torch.report(ours).replaced["forward"]


@pytest.mark.parametrize(("name", "format", "group"), [("gpt2", "int4", 16), ("multimodal gemma", "int8", None)])
def test_quantising_while_loading_gives_what_quantising_afterwards_gives(tmp_path, name, format, group):
    (original := build(name)).save_pretrained(tmp_path)
    ours, theirs = load(tmp_path, quantize=format, group=group), emmy.torch.quantize(original, format, group=group)
    assert quantized_layers(ours)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_quantising_experts_while_loading(tmp_path, assert_same_answers):
    (original := build("experts")).save_pretrained(tmp_path)
    model = load(tmp_path, quantize="int8")
    with torch.no_grad():
        for key, weight in original.named_parameters():
            if "proj" in key:
                for matrix in weight.view(-1, *weight.shape[-2:]):
                    matrix.copy_(emmy.ops.quantize(matrix, "int8").dequantize())
    assert len(quantized_layers(model)) == 2 * (4 + 4 * 2)
    assert_same_answers(model, original, False)


def test_a_quantised_model_is_not_saved_as_if_it_were_plain(sound, tmp_path):
    adopted = emmy.torch.accelerate(transformers.AutoModelForCausalLM.from_pretrained(sound / "ct"))
    for model in (load(sound / "ct"), copy.deepcopy(adopted)):
        with pytest.raises(emmy.EmmyError, match="cannot be saved"):
            model.save_pretrained(tmp_path / "copy")
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["W4A16_ASYM", "NVFP4A16", "MXFP4A16", "gptq", "Q4_K", "Q6_K", "int4"])
def test_on_the_gpu(tmp_path, format):
    original, how = llama(torch.float16, hidden_size=256), {}
    if format == "gptq":
        save_grouped(original, tmp_path, format, scattered=True)
    elif format == "int4":
        original.save_pretrained(tmp_path)
        how = {"quantize": format}
    elif format.startswith("Q"):
        save_gguf(original, tmp_path / "model.gguf", "llama", lambda _: format)
    else:
        save_compressed(original, tmp_path, preset(format))
    plain, on_cpu = original, load(tmp_path, **how)
    plain.load_state_dict({key: attrgetter(key)(on_cpu) for key in plain.state_dict()})
    with emmy.options(device="cuda"):
        model, plain = load(tmp_path, **how), plain.cuda()
        assert_same_weights(model, plain, 7 + format.startswith("Q"))
        assert_as_accurate(model, plain, lambda one: logits_of(one, tokens(2, 8, "cuda"), (6, 1, 1)))


def test_progress_is_shown(tmp_path, capsys):
    llama().save_pretrained(tmp_path)
    capsys.readouterr()
    load(tmp_path)
    assert capsys.readouterr().err == ""
    emmy.torch.load(str(tmp_path))
    assert "Loading: 100%" in capsys.readouterr().err


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("sound")
    save_compressed(llama(), path / "ct", preset("W4A16_ASYM", group_size=32))
    save_compressed(llama(), path / "sharded", preset("W4A16"), max_shard_size="100KB")
    save_grouped(llama(torch.float16), path / "gptq", "gptq", scattered=True)
    save_grouped(llama(torch.float16), path / "awq", "awq")
    return path


def setting(**changes):
    return lambda folder: edit_config(folder, lambda config: config["quantization_config"].update(changes))


def weights_setting(**changes):
    def change(config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"].update(changes)

    return lambda folder: edit_config(folder, change)


def configured(**changes):
    return lambda folder: edit_config(folder, lambda config: config.update(changes))


def rewritten(pattern, change):
    def rewrite(folder):
        path = min(folder.glob(pattern))
        path.write_bytes(change(path.read_bytes()))

    return rewrite


def without(key):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(key))


def having(key, tensor):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({key: tensor}))


UP = "model.layers.0.mlp.up_proj"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
FAULTS = [
    ("ct", setting(quant_method="bitsandbytes"), 'quant_method = "bitsandbytes", and Emmy reads "compressed-tensors"'),
    ("ct", setting(format="marlin-24"), 'format = "marlin-24"'),
    ("ct", setting(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ("ct", setting(transform_config={"config_groups": {"u": {}}}), "transform_config"),
    ("ct", setting(config_groups=[1]), "config_groups = .1.. That must be a JSON object"),
    ("ct", weights_setting(num_bits=3), "num_bits = 3"),
    ("ct", weights_setting(group_size="32"), 'group_size = "32"'),
    ("ct", weights_setting(group_size=64), "proj.weight: its tensors do not fit together"),
    ("ct", weights_setting(symmetric=True), "has zero points"),
    ("ct", configured(quantization_config=None), "weight_packed, which neither the model nor a quantization_config"),
    ("ct", configured(intermediate_size=512), "the configuration calls for .*512"),
    ("ct", configured(num_hidden_layers=2), "lacks 9 of its model's weights, such as model.layers.1"),
    ("ct", configured(hidden_size="128"), "config.json: transformers refuses it.*hidden_size"),
    ("ct", configured(model_type="llama9"), "no model_type 'llama9'"),
    ("ct", configured(model_type="t5"), "t5, is not a causal language model"),
    ("ct", without(f"{UP}.weight_zero_point"), "up_proj.weight: its weight_zero_point is missing"),
    ("ct", without(f"{UP}.weight_scale"), "up_proj.weight_packed"),
    ("ct", without("lm_head.weight"), "such as lm_head.weight"),
    ("ct", having(f"{UP}.pre_quant_scale", torch.ones(128)), "up_proj.pre_quant_scale"),
    ("ct", having(f"{UP}.bias", torch.ones(256)), "up_proj.bias"),
    ("ct", having("lm_head.weight", torch.ones(200, 128).to(torch.float8_e4m3fn)), "e4m3fn, but has no scales"),
    ("ct", rewritten("*.safetensors", lambda data: data[:-1]), "model.safetensors is truncated"),
    ("ct", rewritten("*.safetensors", lambda data: data[:100]), "model.safetensors is truncated"),
    ("ct", rewritten("*.safetensors", lambda data: b""), "model.safetensors is empty"),
    ("ct", rewritten("*.safetensors", lambda data: POINTER), "model.safetensors is a Git LFS pointer"),
    ("ct", rewritten("config.json", lambda data: data[:50]), r"config.json, line \d+: not valid JSON"),
    ("ct", rewritten("config.json", lambda data: codecs.BOM_UTF8 + data), "config.json has a byte order mark"),
    ("ct", rewritten("config.json", lambda data: data.decode().encode("utf-16")), "config.json is not UTF-8"),
    ("ct", lambda folder: (folder / "config.json").unlink(), "has no config.json"),
    ("ct", lambda folder: (folder / "model.safetensors").unlink(), "has neither model.safetensors nor"),
    ("sharded", lambda folder: max(folder.glob("*.safetensors")).unlink(), r"lacks model-0000\d-of-0000\d.safetensors"),
    ("sharded", rewritten("*.safetensors", lambda data: data[:-9]), r"00001-of-0000\d.safetensors is truncated"),
    ("sharded", rewritten("*.index.json", lambda data: data.replace(b"lm_head", b"head")), "lacks head.weight"),
    ("sharded", rewritten("*.index.json", lambda data: b"{}"), "has no weight_map"),
    ("gptq", setting(bits=3), "bits = 3"),
    ("gptq", setting(bits=8), "g_idx does not put"),
    ("gptq", setting(checkpoint_format="marlin"), "marlin"),
    ("gptq", without(f"{UP}.g_idx"), "its g_idx is missing"),
    ("gptq", having(f"{UP}.g_idx", torch.zeros(128, dtype=torch.int32)), "g_idx does not put"),
    ("awq", setting(version="gemv"), "gemv"),
    ("awq", setting(group_size=64), "`scales` has shape"),
]


@pytest.mark.parametrize(("kind", "damage", "message"), FAULTS, ids=[fault[2][:30] for fault in FAULTS])
def test_a_fault_is_named(sound, tmp_path, kind, damage, message):
    damage(folder := shutil.copytree(sound / kind, tmp_path / "model"))
    with pytest.raises(emmy.EmmyError, match=message):
        load(folder)


def test_wrong_arguments(sound, tmp_path):
    for name, how, message in [
        (tmp_path / "none", {}, "there is no folder or file"),
        ("model.gguf", {}, "there is no file model.gguf"),
        (sound / "ct" / "model.safetensors", {}, "Give its folder"),
        (None, {}, "not a NoneType"),
        (sound / "ct", {"dtype": "float16"}, "Use torch.float16"),
        (sound / "ct", {"quantize": "int4"}, "quantised already"),
        (sound / "ct", {"quantize": "int3"}, "int3"),
        (sound / "ct", {"group": 32}, "`group` is for `quantize`"),
        (sound / "ct", {"acumulate": "fp32"}, "acumulate"),
    ]:
        with pytest.raises(emmy.EmmyError, match=message):
            load(name, **how)


def test_a_weight_with_no_place_is_warned_of(sound, tmp_path):
    having("value_head.weight", torch.ones(3))(folder := shutil.copytree(sound / "ct", tmp_path / "model"))
    with pytest.warns(UserWarning, match="no place for 1 of the checkpoint's weights, such as value_head.weight"):
        load(folder)


def test_a_name_on_the_hub_is_fetched_file_by_file(sound, monkeypatch):
    import huggingface_hub

    fetched = []

    def download(repository, file):
        if not (path := sound / repository.removeprefix("owner/") / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        fetched.append(file)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert len(quantized_layers(load("owner/sharded"))) == 7
    assert sorted(fetched) == sorted(path.name for path in (sound / "sharded").iterdir())
    with pytest.raises(emmy.EmmyError, match=r"owner/none has no config\.json.*Check the name"):
        load("owner/none")


@pytest.mark.parametrize("name", ["W4A16_ASYM", "NVFP4A16", "FP8_DYNAMIC"])
def test_accelerate_takes_over_what_transformers_has_loaded(tmp_path, name, assert_same_answers):
    plain = save_compressed(llama(attention_bias=True), tmp_path, preset(name))
    model = emmy.torch.accelerate(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert_same_weights(model, plain, 7)
    if name != "FP8_DYNAMIC":  # whose activations are rounded too
        assert_same_answers(emmy.torch.accelerate(model), plain)
        assert len(quantized_layers(model)) == 7


def test_accelerate_takes_over_googles_kind_of_gemma(tmp_path, assert_same_answers):
    plain = save_compressed(build("multimodal gemma", BF16), tmp_path, preset("W4A16", group_size=32))
    model = emmy.torch.accelerate(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert_same_weights(model, plain, 20)
    assert_same_answers(model, plain)


def as_if_loaded(model, folder, layer_of):
    """transformers loads these schemes only with a GPU or another library, so their layers are put in by hand."""
    from transformers.quantizers import HfQuantizer

    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name, _ in model.named_modules() if name.endswith("proj")]:
        own = {key.removeprefix(f"{name}."): one for key, one in tensors.items() if key.startswith(name)}
        model.set_submodule(name, layer_of(name, own))
    model.config.quantization_config = json.loads((folder / "config.json").read_text())["quantization_config"]
    model.hf_quantizer = type("Quantizer", (), {"remove_quantization_config": HfQuantizer.remove_quantization_config})()
    return model


def test_accelerate_takes_over_transformers_fp8_layers(tmp_path):
    from transformers.integrations.finegrained_fp8 import FP8Linear

    def layer_of(name, tensors):
        layer = FP8Linear(*tensors["weight"].shape[::-1], block_size=(128, 128))
        layer.load_state_dict(tensors)
        return layer

    plain = save_fine_grained_fp8(model := llama(), tmp_path, [128, 128])
    assert_same_weights(emmy.torch.accelerate(as_if_loaded(model, tmp_path, layer_of)), plain, 7)


def test_accelerate_leaves_what_compressed_tensors_has_expanded(sound):
    model = transformers.AutoModelForCausalLM.from_pretrained(sound / "ct")
    with torch.no_grad():
        before = model(tokens(1, 4)).logits
        with pytest.warns(UserWarning, match="stay on PyTorch.*has been expanded"):
            emmy.torch.accelerate(model)
        assert compare(model(tokens(1, 4)).logits, before).relative < 0.02 and not quantized_layers(model)


class KernelsLayer(torch.nn.Module):
    """Stands for a layer of a GPTQ library, whose kernel gives the right product however it stores the codes."""

    def __init__(self, layer, tensors, is_shuffled):
        super().__init__()
        self.in_features, self.out_features, self.product = layer.in_features, layer.out_features, layer.forward
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.flip(0) if is_shuffled and name == "qweight" else tensor)

    def forward(self, x):
        return self.product(x.float()).to(x.dtype)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_accelerate_holds_gptq_layers_to_their_own_results(tmp_path, recwarn, is_shuffled):
    def layer_of(name, tensors):
        return KernelsLayer(plain.get_submodule(name), tensors, is_shuffled and "down" in name)

    plain = save_grouped(model := llama(torch.float16), tmp_path, "gptq")
    emmy.torch.accelerate(as_if_loaded(model, tmp_path, layer_of))
    if is_shuffled:
        assert not quantized_layers(model) and "down_proj: its tensors are no longer" in str(recwarn.pop().message)
    else:
        assert_same_weights(model, plain, 7)


PEAK = """
import gc, re, sys, torch, emmy.torch

def kilobytes(name):
    return int(re.search(rf"{name}:\\s*(\\d+)", open("/proc/self/status").read())[1])

def growth(folder, **how):
    gc.collect()
    open("/proc/self/clear_refs", "w").write("5")  # resets the peak
    before = kilobytes("VmRSS")
    emmy.torch.load(folder, progress=False, device="cpu", **how)
    return 1024 * (kilobytes("VmHWM") - before)

for folder, format in zip(sys.argv[1::2], sys.argv[2::2]):
    print(growth(folder, quantize=format or None))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("format", ["gptq", pytest.param("gguf", marks=long), pytest.param("int4", marks=long)])
def test_the_expanded_model_is_never_held(sound, tmp_path, monkeypatch, format):
    """In a process of its own, which first loads a small model so that nothing is left to import or compile."""
    config = llama().config
    config.hidden_size, config.intermediate_size, config.head_dim, config.num_hidden_layers = 512, 1024, 128, 24
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).half()
    model.to_empty(device="cpu").load_state_dict({key: torch.ones_like(one) for key, one in model.state_dict().items()})
    model.save_pretrained(tmp_path / "plain")
    size, small = sum(one.nbytes for one in model.parameters()), copy.deepcopy(config)
    small.num_hidden_layers = 1
    if format == "gguf":
        save_gguf(type(model)(small), first := tmp_path / "small.gguf", "llama", lambda _: "Q4_0")
        save_gguf(model, second := tmp_path / "large.gguf", "llama", lambda _: "Q4_0")
    elif format == "int4":
        type(model)(small).half().save_pretrained(first := tmp_path / "small")
        second = tmp_path / "plain"
    else:
        first, second = sound / "gptq", shutil.copytree(tmp_path / "plain", tmp_path / "gptq")
        edit_tensors(second, as_gptq)
        configured(quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})(second)
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that what is freed goes back to the system
    how = "int4" * (format == "int4")
    command = [sys.executable, "-c", PEAK, first, how, second, how, tmp_path / "plain", ""]
    done = subprocess.run(command, cwd=Path(emmy.__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, quantized, plain = map(int, done.stdout.split())
    assert quantized < 0.45 * size and 0.9 * size < plain < 1.2 * size


def as_gptq(tensors):
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        (n, k), name = tensors.pop(key).shape, key.removesuffix("weight")
        tensors[f"{name}qweight"] = torch.ones(k // 8, n, dtype=torch.int32)
        tensors[f"{name}qzeros"] = words_of(torch.ones(k // 32, n), 4)
        tensors[f"{name}scales"] = torch.ones(k // 32, n).half()
