"""Starts transformers' continuous batching on Emmy's paged attention, or else leaves it as it would have been."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching.initialization import resolve_using_hints

import emmy
from emmy.errors import EmmyError
from emmy.torch.capture import watch
from emmy.torch.hugging_face import PAGED
from emmy.torch.lowering.rules import Unsupported
from emmy.torch.marks import mark_of, reaches_emmy, recording
from emmy.torch.options import is_batch_invariant
from emmy.torch.paged_attention import Trial
from emmy.torch.tensors import HALVES

_METHOD, _KEPT = "init_continuous_batching", "_cached_continuous_batching_manager"
_managers: weakref.WeakSet[Any] = weakref.WeakSet()  # those that build no mask, and so need Emmy's attention


class _Starter:
    """Stands in for the model's method. As `Forward` does, it holds the model weakly."""

    __slots__ = ("model",)

    def __init__(self, model: Any) -> None:
        self.model = weakref.ref(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (model := self.model()) is None:
            raise emmy.EmmyError("this method has outlived its model. Keep the model, and call it on that.")
        return (
            _start(model, *args, **kwargs) if mark_of(model) else getattr(type(model), _METHOD)(model, *args, **kwargs)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _Starter, (self.model(),)


def attach(model: Any) -> None:
    if hasattr(type(model), _METHOD):
        vars(model).setdefault(_METHOD, _Starter(model))


def detach(model: Any) -> None:
    if isinstance(vars(model).get(_METHOD), _Starter):
        delattr(model, _METHOD)
    if vars(model).get(_KEPT) in _managers:
        model.destroy_cached_continuous_batching_manager()


def _start(
    model: Any, generation_config: Any = None, continuous_batching_config: Any = None, workload_hints: Any = None,
    **others: Any,
) -> Any:  # fmt: skip
    if is_batch_invariant(model._emmy.request.options):
        raise EmmyError(
            "batch_invariant=True cannot hold under continuous batching, where a token's bits depend on its place in "
            "a packed row. Use model.generate, or leave the option off."
        )
    start, kept = getattr(type(model), _METHOD), vars(model).get(_KEPT)
    asked = continuous_batching_config or getattr(
        generation_config or model.generation_config, "continuous_batching_config", None
    )
    asked, original = asked or ContinuousBatchingConfig(), model.config._attn_implementation
    try:
        if kept not in _managers and (reason := _refusal(model, asked, kept)):
            raise Unsupported(reason)
        with _renamed(model):
            settings, pages = (None, 0) if kept else _settings(model, asked, workload_hints)
            manager = start(model, generation_config, settings, workload_hints, **others)
    except Unsupported as reason:
        model._emmy.batching = str(reason)
        return start(model, generation_config, continuous_batching_config, workload_hints, **others)
    if not kept:  # transformers gives a table of pages only to the kernels that it knows
        manager.continuous_batching_config.max_blocks_per_request = pages
    if original != PAGED:
        manager._original_attn_impl = original  # which it puts back when it stops
    _managers.add(manager)
    model._emmy.batching = ""
    return manager


def _refusal(model: Any, asked: Any, kept: Any) -> str | None:
    if kept is not None:
        return "its manager was kept from before. Call model.destroy_cached_continuous_batching_manager()"
    if (name := model.config._attn_implementation) not in ("sdpa", "eager", PAGED):
        return f"it asks for {name!r} attention"
    if not getattr(asked, "auto_switch_to_flash", True):
        return "auto_switch_to_flash is off"
    if asked.default_compile_level or asked.varlen_compile_config or asked.decode_compile_config:
        return "the engine is asked to compile it"
    if model.dtype not in HALVES:
        return f"it is {model.dtype}, not f16 or bf16"
    if not model._supports_flash_attn:
        return "its attention needs a mask"
    return None if reaches_emmy(model) else "another library has replaced its forward, as device_map does"


@contextlib.contextmanager
def _renamed(model: Any) -> Iterator[None]:
    """The name stays, unless the block fails. `set_attn_implementation` would look for it on the hub."""
    before = [(config, config._attn_implementation) for config in (model.config, model.config.get_text_config())]
    for config, _ in before:
        config._attn_implementation_internal = PAGED
    try:
        yield
    except BaseException:
        for config, name in before:
            config._attn_implementation_internal = name
        raise


def _settings(model: Any, asked: Any, hints: Any) -> tuple[Any, int]:
    """Those for transformers, and the width of the table of pages."""
    reads_values, settings, config = _try_out(model), copy.deepcopy(asked), model.config.get_text_config()
    sized = copy.copy(asked)
    resolve_using_hints(sized, hints)
    pages = (
        sized.fallback_max_blocks_per_request if sized.max_blocks_per_request is None else sized.max_blocks_per_request
    )
    kinds = getattr(config, "layer_types", None)
    if "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None):
        pages = 0  # the engine keeps no table for a window
    settings.max_blocks_per_request = 0
    if asked.use_cuda_graph is None and not (asked.q_padding_interval_size or asked.kv_padding_interval_size):
        can_replay = model.device.type == "cuda" and not reads_values and not watch.refusal(model)
        # A step with prompts hides the host's time, and seldom comes twice in one size. But with no table,
        # transformers 5.17 takes every step for one of those.
        settings.use_cuda_graph = can_replay and not pages, can_replay
    return settings, pages


def _try_out(model: Any) -> bool:
    """Runs two tokens through the stock layers. Gives whether they read a tensor's values on the host."""
    trial, token, ids = Trial(), recording.set(True), torch.arange(2, device=model.device)[None]
    try:
        with torch.no_grad(), _Reads() as reads:
            trial.through(model.eval(), dict(input_ids=ids, position_ids=ids, use_cache=False))
    except Unsupported:
        raise
    except Exception as error:  # the engine raises it again, if it is not of Emmy's making
        raise Unsupported(
            f"a trial raised {type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        ) from error
    finally:
        recording.reset(token)
    if trial.attended != set(range(model.config.get_text_config().num_hidden_layers)):
        raise Unsupported("not all its layers use transformers' attention interface")
    return reads.has_seen_one


class _Reads(TorchDispatchMode):
    has_seen_one = False

    def __torch_dispatch__(self, target: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if target is torch.ops.aten.index.Tensor:
            self.has_seen_one |= any(index is not None and index.dtype is torch.bool for index in args[1])
        else:
            self.has_seen_one |= bool(
                {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*target.tags}
            )
        return target(*args, **kwargs or {})
