"""Builds any of transformers' architectures at a tiny size, and compares it, accelerated, with the stock model."""

import contextlib
import copy
import inspect
import itertools
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from small_models import layer_by_layer
from transformers.models.auto import modeling_auto

import emmy.torch
from emmy.testing import compare

TOKENS, PROMPT, MOST_PARAMETERS = 12, 9, 20_000_000
_UNSTABLE = "the stock model itself is far from its FP32 copy"
_NOISE = 0.15
_ENDLESS = {"vits"}  # on random weights, the stock model predicts hours of speech
_SIZES = {
    96: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size",
    32: """hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim intermediate_size d_ff
        ffn_dim n_inner hidden_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim moe_intermediate_size image_size
        shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size lru_width
        projection_dim output_hidden_size out_hidden_size dense_intermediate_size mamba_d_ssm
        moe_shared_expert_intermediate_size""",
    16: """head_dim global_head_dim d_kv kv_channels v_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim
        patch_size linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input swa_head_dim qk_head_dim
        linear_head_dim mamba_head_dim ssm_state_size""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim index_n_heads mamba_d_state mamba_chunk_size chunk_size",
    5: "sliding_window attention_chunk_size attention_window_size",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts index_topk mamba_n_heads mamba_num_heads""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth
        num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok
        num_key_value_heads index_kpool moe_topk moe_k top_k_experts linear_num_key_heads linear_num_value_heads
        linear_num_heads num_experts_per_token""",
    1: "n_shared_experts n_group n_groups topk_group first_k_dense_replace mamba_n_groups",
    0: "num_kv_shared_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
# A recording takes a second or two. So of each of these lists, the fused path gets the first call that the model takes.
_FUSED_CALLS = {
    "sdpa": [["a picture", "a mask of ones", "plain"], ["a cache and padding", "a cache", "right padding"]],
    "eager": [["left padding", "plain"]],
}
VARIANTS = [
    {"num_hidden_layers": 4},  # which gives most hybrids both of their kinds of layer
    {"num_hidden_layers": 8},
    {"hidden_size": 128, "head_dim": 64},  # for RoPE in sections of fixed sizes
    {"hidden_size": 256, "head_dim": 128},
]


class Outcome(NamedTuple):
    calls: int  # that the stock model took
    is_accelerated: bool  # its attention too, and not only its linear layers
    obstacles: set[str]  # what was not fused, or fell back
    faults: list[str]


def classes():
    """One class for each model type: its language model if it has one."""
    names = modeling_auto.MODEL_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return {kind: name if isinstance(name, str) else name[0] for kind, name in names.items() if kind not in _ENDLESS}


def shrunk(config, sizes, fills):
    """The settings that make a configuration tiny. With `fills`, sizes that it leaves at None are set too."""
    settings = {}
    for name in inspect.signature(type(config).__init__).parameters:
        value = vars(config).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**shrunk(value, sizes, fills))
        elif name in sizes and (type(value) is int or (value is None and (fills or name == "num_key_value_heads"))):
            settings[name] = sizes[name]
        elif name.endswith("_token_id") and type(value) is int and value >= sizes["vocab_size"]:
            settings[name] = 2
    return settings


def build(kind, attention, seed, noise=_NOISE):
    """The first of the variants that takes a call, or None.

    A model with no norms may blow up, so that a rounding picks another key for a query. That one gets less noise.
    """
    for changes, fills in itertools.product(VARIANTS, (False, True)):
        with contextlib.suppress(Exception):
            model_class = getattr(transformers, classes()[kind])
            settings = shrunk(model_class.config_class(), SIZES | changes, fills)
            config = model_class.config_class(**settings, attn_implementation=attention)
            with torch.device("meta"):
                if model_class(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
                    return None
            torch.manual_seed(seed)
            model = model_class(config).eval().requires_grad_(False)
            for weight in model.parameters():  # so that scores are of unit size, and no gate is shut
                weight.add_(torch.randn_like(weight), alpha=noise * (32 / (SIZES | changes)["hidden_size"]) ** 0.5)
            for call in _calls(model.half()).values():
                with contextlib.suppress(Exception):
                    has_blown_up = _run(call, model).abs().median() > 100 and noise == _NOISE
                    return build(kind, attention, seed, noise / 3) if has_blown_up else model
    return None


def _text_calls(model):
    ids = torch.randint(3, SIZES["vocab_size"], (2, TOKENS), generator=torch.Generator().manual_seed(1))
    left, right = torch.ones_like(ids), torch.ones_like(ids)
    left[0, :3] = right[1, -4:] = 0

    def given(start=0, end=TOKENS):
        if model.config.is_encoder_decoder:
            return dict(input_ids=ids, decoder_input_ids=ids[:, start:end])
        return dict(input_ids=ids[:, start:end])

    def cached(model, mask=None):
        cache, results = {}, []
        for start, end in ((0, PROMPT), (PROMPT, PROMPT + 1), (PROMPT + 1, TOKENS)):
            masks = {} if mask is None else {"attention_mask": mask[:, : None if len(given()) > 1 else end]}
            output = model(**given(start, end), **masks, **cache, use_cache=True)
            name = "cache" if "cache" in output else "past_key_values"
            cache = {name: output[name]}
            results.append(output[0])
        return torch.cat(results, 1)

    picture = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(1))
    with_picture = {"a picture": lambda model: model(**given(), pixel_values=picture.to(model.dtype))[0]}
    return (with_picture if "pixel_values" in inspect.signature(model.forward).parameters else {}) | {
        "plain": lambda model: model(**given())[0],
        "a mask of ones": lambda model: model(**given(), attention_mask=torch.ones_like(ids))[0],
        "left padding": lambda model: model(**given(), attention_mask=left)[0],
        "right padding": lambda model: model(**given(), attention_mask=right)[0],
        "is_causal=False": lambda model: model(**given(), is_causal=False)[0],
        "is_causal=False and padding": lambda model: model(**given(), attention_mask=right, is_causal=False)[0],
        "a cache": cached,
        "a cache and padding": lambda model: cached(model, left),
    }


def _calls(model):
    """By name. The model may not take them all."""
    if model.main_input_name == "input_ids":
        return _text_calls(model)
    shapes = [(2, 3, 32, 32), (2, 1, 2000), (2, 2000), (2, 24, 80), (2, 24, 160)]
    inputs = [torch.randn(shape, generator=torch.Generator().manual_seed(1)) for shape in shapes]
    return {f"an input of {tuple(x.shape)}": lambda model, x=x: model(x.to(model.dtype))[0] for x in inputs}


def _run(call, model):
    torch.manual_seed(0)
    return call(model).float()


def _stable_calls(stock):
    """For each call that the stock model takes: the call, its error and an FP32 run's result; or None if unstable."""
    exact, found = copy.deepcopy(stock).float(), {}
    for name, call in _calls(stock).items():
        with contextlib.suppress(Exception):
            theirs, wanted = _run(call, stock), _run(call, exact)
            error = compare(theirs, wanted).relative
            found[name] = (call, error, wanted) if error < 0.02 else None
    return found


def _judge(model, call, stock_error, wanted):
    """The fault or None, and whether Emmy's attention ran in the last step, which is what the report tells of."""

    def step(*args, **kwargs):
        attention.reset_mock()
        return model(*args, **kwargs)

    step.dtype = model.dtype
    try:
        with mock.patch.object(emmy.ops, "attention", wraps=emmy.ops.attention) as attention:
            error = compare(_run(call, step), wanted).relative
    except Exception as exception:
        return f"{type(exception).__name__}: {exception}", False
    entries, fault = emmy.torch.report(model), None
    claims = [what == "attention" for what in entries.replaced.values()]
    excuses = [what.startswith("attention, as") for what in entries.left.values()]
    if not error <= max(3 * stock_error, 2e-3):
        fault = f"off by {error:.2g}, and the stock model by {stock_error:.2g}"
    elif not (any(claims) if attention.called else any(excuses)):
        fault = f"Emmy's attention ran {attention.call_count} times, but the report is {entries}"
    return fault, attention.called


def _obstacles(model):
    left = emmy.torch.report(model).left
    operators = {f"{name}: {why}" for name, why in left.items() if why.startswith("operator")}
    return {left["forward"]} if "forward" in left else operators


@torch.no_grad()
def _examine(stock, attention, passed):
    """Whether Emmy's attention ran; the obstacles; and each call's fault, None or `_UNSTABLE`."""
    model, calls = emmy.torch.accelerate(copy.deepcopy(stock)), _stable_calls(stock)
    wanted = _FUSED_CALLS[attention if stock._supports_sdpa else "sdpa"]  # or no sweep would try its cache
    fused = [next((name for name in names if calls.get(name)), None) for names in wanted]
    fused = [*filter(None, fused)] or list(calls)[:1]
    is_accelerated, obstacles, faults = False, set(), {}
    for name, is_fused in [*((name, False) for name in calls), *((name, True) for name in fused)]:
        if (title := name + ", fused" * is_fused) in passed:
            continue
        if calls[name] is None:
            faults[title] = _UNSTABLE
            continue
        with contextlib.nullcontext() if is_fused else layer_by_layer():
            faults[title], has_run = _judge(model, *calls[name])
        is_accelerated |= has_run
        obstacles |= _obstacles(model) if is_fused else set()
    return is_accelerated, obstacles, faults


def examine(kind, attention):
    """None where it does not build or run. Every call goes through the layers, and some through the fused path too.

    A rounding can tip a router's choice of expert, so a call that fails gets two more sets of weights to pass with.
    """
    is_accelerated, obstacles, faults = False, set(), {}
    for seed in range(3):
        if (stock := build(kind, attention, seed)) is None:
            return None
        has_run, met, found = _examine(stock, attention, {name for name, fault in faults.items() if not fault})
        is_accelerated, obstacles = is_accelerated or has_run, obstacles | met
        for name, fault in found.items():
            if faults.get(name, _UNSTABLE) is _UNSTABLE or fault is None:
                faults[name] = fault
        if not any(faults.values()):
            break
    judged = {name: fault for name, fault in faults.items() if fault is not _UNSTABLE}
    listed = [f"{kind}, {name}: {fault}" for name, fault in judged.items() if fault]
    obstacles |= set() if any(name.endswith(", fused") for name in judged) else {_UNSTABLE}
    return Outcome(len(judged), is_accelerated, obstacles, listed) if judged else None
