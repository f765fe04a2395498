"""Gemma 4 12B with random weights, quantised. Each measurement has a process of its own."""

import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

import emmy
from emmy import testing
from emmy.bench.harness import weights
from emmy.bench.harness.caches import CACHE
from emmy.bench.harness.measure import interleaved, machine, wall_seconds
from emmy.bench.harness.turns import Facts
from emmy.bench.harness.workloads import GEMMA
from emmy.bench.low_precision.products import INT4_GROUP
from emmy.torch import QuantizedLinear, accelerate, quantize, report
from emmy.torch.quantized import chosen_layers

ROUNDS, STEPS = 7, 8  # a round of decode has this many tokens
CHECKED_TOKENS = 64
_prepared: dict[str, tuple[Any, int]] = {}


def prepare(name: str, depth: int, tokens: int) -> Facts:
    _prepared[name] = configuration(depth), tokens
    return machine() | {"layers": _prepared[name][0].num_hidden_layers, "tokens": tokens}


def configuration(depth: int) -> Any:
    return transformers.Gemma4UnifiedTextConfig(**GEMMA, num_hidden_layers=depth)


@torch.no_grad()
def measure(name: str) -> Facts:
    (_, format, kind), (config, tokens) = name.split(), _prepared.pop(name)
    if kind == "memory":
        return _memory(config, tokens)
    plain = weights.with_dummy_weights(transformers.Gemma4UnifiedForCausalLM, config, torch.float16)
    weights.fill_at_random(plain)
    ours = accelerate(quantize(weights.shallow_copy(plain), format))
    errors = _check(ours, plain)
    ids, models = weights.prompt(plain, tokens), {"quantised": ours, "f16": accelerate(plain)}
    calls = {name: (_decoder if kind == "decode" else _prefill)(model, ids) for name, model in models.items()}
    seconds = interleaved(calls, lambda name: wall_seconds(calls[name]), ROUNDS, warmup=1)
    for model in models.values():
        _require_fused(model)
    return {"ms": {name: 1000 * time / (STEPS if kind == "decode" else 1) for name, time in seconds.items()}, **errors}


def _prefill(model: Any, ids: Tensor) -> Callable[[], object]:
    return functools.partial(model, ids, logits_to_keep=1)


def _decoder(model: Any, ids: Tensor) -> Callable[[], None]:
    """Greedy steps, each of which waits for its token as `generate` does."""
    output = model(ids, logits_to_keep=1)
    token, cache = output.logits.argmax(-1), output[CACHE]

    def decode() -> None:
        for _ in range(STEPS):
            token.copy_(model(token, **{CACHE: cache}).logits.argmax(-1))
            token.item()

    return decode


def _require_fused(model: Any) -> None:
    if left := report(model).left:
        raise emmy.EmmyError(f"part of the model was left as it is: {left}")


def _check(ours: Any, plain: Any) -> Facts:
    """Gives `plain` the dequantised weights. Emmy may be twice as far from an f32 run as PyTorch's f16 is.

    Where the format rounds the products' inputs, that f16 run does so too.
    """
    layers = {name: layer for name, layer in ours.named_modules() if isinstance(layer, QuantizedLinear)}
    for name, layer in layers.items():
        plain.get_submodule(name).weight.copy_(layer.weight)
    stock, wide = weights.shallow_copy(plain), weights.shallow_copy(plain)
    for name, layer in layers.items():
        if layer.quantized_weight.quantize_inputs:
            stock.get_submodule(name).register_forward_pre_hook(lambda _, inputs: _in_fp8(inputs[0]))
    wide.get_input_embeddings().register_forward_hook(lambda _, __, output: output.float())
    for module in wide.modules():
        if isinstance(module, nn.Linear):  # one weight at a time, since all in f32 might not fit
            module.forward = functools.partial(_linear_in_f32, module.weight)  # type: ignore[method-assign]
    ids = weights.prompt(plain, CHECKED_TOKENS)

    def logits(model: Any) -> Tensor:
        first = model(ids[:, :-1])
        return torch.cat([first.logits, model(ids[:, -1:], **{CACHE: first[CACHE]}).logits], 1).float()

    exact, errors = wide(ids, use_cache=False).logits, {}
    results = {"Emmy": logits(ours), "PyTorch": logits(stock)}
    for phase, part in {"prefill": slice(-1), "decode": slice(-1, None)}.items():
        errors[phase] = found = {
            name: testing.compare(it[:, part], exact[:, part]).relative for name, it in results.items()
        }
        if not found["Emmy"] <= 2 * found["PyTorch"]:
            raise emmy.EmmyError(f"wrong result: at {phase}, the logits' distances from FP32 are {found}")
    return {"errors": errors}


def _in_fp8(x: Tensor) -> Tensor:
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return ((x / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


def _linear_in_f32(weight: Tensor, x: Tensor) -> Tensor:
    return nn.functional.linear(x.float(), weight.float())


def _memory(config: Any, tokens: int) -> Facts:
    """From opening a checkpoint to the end of a long prompt's first few new tokens."""
    cuda = testing.torch_on_gpu().cuda
    with tempfile.TemporaryDirectory() as folder:
        _write_checkpoint(config, Path(folder))
        cuda.empty_cache()
        cuda.reset_peak_memory_stats()
        model = emmy.torch.load(folder, progress=False)
        model.generate(weights.prompt(model, tokens), max_new_tokens=STEPS, do_sample=False, eos_token_id=None)
    _require_fused(model)
    return {"bytes": cuda.max_memory_allocated(), "reserved bytes": cuda.max_memory_reserved()}


def _write_checkpoint(config: Any, folder: Path) -> None:
    """In compressed-tensors' symmetric `pack-quantized` format, with a shard for each matrix."""
    model = weights.with_dummy_weights(transformers.Gemma4UnifiedForCausalLM, config, torch.bfloat16)
    chosen, shards = chosen_layers(model, "int4", INT4_GROUP), dict[str, str]()
    for number, (name, tensor) in enumerate(model.state_dict().items()):
        layer, tensors = name.removesuffix(".weight"), {name: tensor}
        if model.get_submodule(name.rpartition(".")[0]) is model.get_output_embeddings():
            continue  # it is tied to the embedding
        if tensor.ndim > 1:
            tensors[name] = torch.empty_like(tensor).normal_(std=0.02)
        if layer in chosen:
            weight = emmy.ops.quantize(tensors.pop(name), "int4", group=INT4_GROUP)
            parts = dict(packed=weight.codes.view(torch.int32), scale=weight.scales, shape=torch.tensor(weight.shape))
            tensors = {f"{name}_{suffix}": part for suffix, part in parts.items()}
        shards |= dict.fromkeys(tensors, f"{number}.safetensors")
        safetensors.torch.save_file(
            {key: it.contiguous() for key, it in tensors.items()}, folder / f"{number}.safetensors"
        )
    scheme = dict(num_bits=4, type="int", symmetric=True, strategy="group", group_size=INT4_GROUP)
    quantization = dict(
        quant_method="compressed-tensors", format="pack-quantized", quantization_status="compressed",
        ignore=["lm_head"], config_groups={"group_0": dict(targets=["Linear"], weights=scheme)},
    )  # fmt: skip
    settings = config.to_dict() | dict(dtype="bfloat16", quantization_config=quantization)
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
