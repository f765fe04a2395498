"""The forward of an accelerated Gemma 4. A call that the fused kernels cannot serve goes through the model's layers."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.models.gemma4_unified import modeling_gemma4_unified as stock

import emmy
from emmy.torch import hugging_face
from emmy.torch.gemma import cache as caches
from emmy.torch.gemma import weights
from emmy.torch.gemma.decoder import Decoder, Memory
from emmy.torch.gemma.replay import Run
from emmy.torch.linear_layers import autocast_dtype
from emmy.torch.operators import is_traced
from emmy.torch.options import block

MODELS = (stock.Gemma4UnifiedForCausalLM, stock.Gemma4UnifiedForConditionalGeneration)


class _Call(NamedTuple):
    """The arguments that the fused kernels serve."""

    input_ids: Tensor | None = None
    inputs_embeds: Tensor | None = None
    attention_mask: Tensor | None = None
    position_ids: Tensor | None = None
    past_key_values: Any = None
    labels: Tensor | None = None
    use_cache: bool | None = None
    logits_to_keep: int = 0
    return_dict: bool | None = None


class _State:
    def __init__(self, text: Any, head: Any) -> None:
        self.parts, self.refusal = (text, head), weights.refusal(text, head)
        if self.refusal is None:
            weights.pack(text)
        self.decoder = None if self.refusal else Decoder(text, head)
        self.watch = weights.Watch(text, head)


# Beside their owners and not on them, so that copying or saving a model or a cache meets no CUDA graph.
_states: weakref.WeakKeyDictionary[Any, _State] = weakref.WeakKeyDictionary()
_runs: weakref.WeakKeyDictionary[Any, Run] = weakref.WeakKeyDictionary()


def fuse(model: Any) -> str | None:
    """Returns the reason, if it cannot."""
    if "forward" in vars(model):
        return "another library has replaced its forward"
    if _text_model(model).config._attn_implementation != hugging_face.NAME:
        return "its attention is not Emmy's"
    if reason := _new_state(model).refusal:
        del _states[model]
        return reason
    model.forward = types.MethodType(_forward_for(model.__class__), model)
    return None


def unfuse(model: Any) -> None:
    vars(model).pop("forward", None)
    _states.pop(model, None)
    weights.unpack(_text_model(model))


def _text_model(model: Any) -> Any:
    return getattr(model.model, "language_model", model.model)


def _new_state(model: Any) -> _State:
    state = _states[model] = _State(_text_model(model), model.lm_head)
    return state


@functools.cache
def _forward_for(kind: Any) -> Callable[..., Any]:
    names = list(inspect.signature(kind.forward).parameters)[1:-1]

    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_traced() and len(args) <= len(names):
            call = _plain_call(model, dict(**dict(zip(names, args, strict=False)), **kwargs))
            if call and (output := _serve(model, call)) is not None:
                return output
        return kind.forward(model, *args, **kwargs)

    forward.__signature__ = inspect.signature(kind.forward)  # type: ignore[attr-defined]  # `generate` reads it
    return forward


def _plain_call(model: Any, arguments: dict[str, Any]) -> _Call | None:
    """None where the call asks for more than text in and logits out."""
    if (token_types := arguments.pop("mm_token_type_ids", None)) is not None and token_types.any():
        return None
    for name in ("output_hidden_states", "output_attentions"):
        if arguments.pop(name, getattr(_text_model(model).config, name)):
            return None
    given = {name: value for name, value in arguments.items() if value is not None}
    if not given.keys() <= set(_Call._fields) or ("input_ids" in given) == ("inputs_embeds" in given):
        return None
    if not (isinstance(kept := given.get("logits_to_keep", 0), int) and kept >= 0):
        return None
    return _Call(**{"use_cache": _text_model(model).config.use_cache, "return_dict": model.config.return_dict} | given)


def _serve(model: Any, call: _Call) -> Any:
    """The output, or None if the model's own layers must give it."""
    state = _states.get(model)
    if state is None or state.watch.losses or state.parts != (_text_model(model), model.lm_head):
        state = _new_state(model)
    if state.decoder and _can_serve(model, state.decoder, call):
        with block(model.emmy_options):
            if (output := _fused_forward(model, state.decoder, call, state.watch.has_changed)) is not None:
                return output
    if not state.watch.has_changed():
        return None
    del _states[model]
    return _serve(model, call)


def _can_serve(model: Any, decoder: Decoder, call: _Call) -> bool:
    text, weight, cache, mask = _text_model(model), decoder.head, call.past_key_values, call.attention_mask
    inputs: Any = call.inputs_embeds if call.input_ids is None else call.input_ids
    if text.config._attn_implementation != hugging_face.NAME or autocast_dtype(weight) is not None:
        return False
    if torch.is_grad_enabled() and (inputs.requires_grad or any(one.requires_grad for one in model.parameters())):
        return False
    if text.training and (text.config.attention_dropout or text.gradient_checkpointing):
        return False
    if inputs.device != weight.device or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    if call.input_ids is None and (inputs.shape[2:], inputs.dtype) != (weight.shape[1:], weight.dtype):
        return False
    if inputs.ndim != (3 if call.input_ids is None else 2) or not inputs.numel():
        return False
    batch, tokens = inputs.shape[:2]
    if (positions := call.position_ids) is not None:
        may_be_packed = cache is None and mask is None and not call.use_cache  # several sequences in one row
        if may_be_packed or positions.shape not in ((1, tokens), (batch, tokens)) or positions.is_floating_point():
            return False
    if cache is not None and not caches.is_writable(cache, decoder.layers, batch):
        return False
    seen = 0 if cache is None else cache.get_seq_length()
    return mask is None or (isinstance(mask, Tensor) and mask.shape == (batch, seen + tokens))


def _fused_forward(model: Any, decoder: Decoder, call: _Call, is_stale: Callable[[], bool]) -> Any:
    """None where the decoder turns out to be stale."""
    text, cache, mask = _text_model(model), call.past_key_values, call.attention_mask
    embedded = _embed(model, call)
    (batch, tokens, _), device = embedded.shape, embedded.device
    if cache is None and call.use_cache:
        cache = DynamicCache(config=text.config)
    seen = 0 if cache is None else cache.get_seq_length()
    positions = torch.arange(seen, seen + tokens, device=device) if call.position_ids is None else call.position_ids
    positions = positions.to(device, torch.int64).expand(batch, tokens)
    mask = None if mask is None or mask.all() else mask.to(device, torch.bool)
    if tokens == 1 and seen:
        logits = _run_of(decoder, cache, embedded, mask is not None).step(cache, embedded, positions, mask, is_stale)
    elif is_stale():
        logits = None
    else:
        if cache is not None:
            _runs.pop(cache, None)
        memory_of = functools.partial(_appended, decoder, cache, batch, tokens, mask)
        logits = decoder.logits(embedded, positions, memory_of, min(call.logits_to_keep or tokens, tokens))
    if logits is None:
        return None
    loss = None if call.labels is None else model.loss_function(logits, call.labels, text.config.vocab_size)
    output = stock.Gemma4UnifiedCausalLMOutputWithPast(loss=loss, logits=logits, past_key_values=cache)
    return output if call.return_dict else output.to_tuple()


def _embed(model: Any, call: _Call) -> Tensor:
    if call.inputs_embeds is not None:
        return call.inputs_embeds.clone(memory_format=torch.contiguous_format)
    text, ids = _text_model(model), call.input_ids
    if text is not model.model:  # as the multimodal model does, where no picture or sound takes their place
        image, video, audio = model.model.get_placeholder_mask(ids, None)
        ids = torch.where(image | video | audio, text.config.pad_token_id, ids)
    return text.embed_tokens(ids)


def _run_of(decoder: Decoder, cache: Any, embedded: Tensor, is_padded: bool) -> Run:
    stream = torch.cuda.current_stream(embedded.device) if embedded.is_cuda else None
    setting = emmy.current_options(), torch.is_inference_mode_enabled(), stream
    if cache not in _runs or not _runs[cache].continues(decoder, cache, is_padded, setting):
        _runs.pop(cache, None)  # first, so that its memory goes layer by layer as the new run's comes
        _runs[cache] = Run(decoder, cache, embedded, is_padded, setting)
    return _runs[cache]


def _appended(decoder: Decoder, cache: Any, batch: int, tokens: int, mask: Tensor | None, index: int) -> Memory:
    layer = decoder.layers[index]
    if cache is None:
        keys, values = caches.allocate(layer, batch, tokens)
    else:
        keys, values = caches.enlarge(cache.layers[index], layer, batch, tokens)
        caches.show(cache.layers[index], keys, values, keys.shape[2], added=tokens)
    return Memory(keys, values, None, None if mask is None else mask[:, None, None, -keys.shape[2] :])
