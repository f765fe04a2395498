"""The forward of an accelerated transformers model. A call that cannot be recorded goes through the model's layers."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache
from transformers.generation.continuous_batching import PagedAttentionCache

import emmy
from emmy.torch import batching, paged_steps
from emmy.torch.autodiff import is_traced
from emmy.torch.capture import caches, watch
from emmy.torch.capture.calls import MASK, Call, PagedCall, parameters_of
from emmy.torch.capture.decode import HeadStart, Run, Step
from emmy.torch.capture.passes import Pass, StandIn
from emmy.torch.hugging_face import PAGED
from emmy.torch.lowering.rules import Unsupported
from emmy.torch.marks import Mark, mark_of, replace_forward
from emmy.torch.options import is_batch_invariant
from emmy.torch.sharding import has_shards
from emmy.torch.tensors import autocast_dtype

_MOST_STATES, _MOST_PASSES = 4, 32
_MOST_STARTS = 16  # a model that changes at every call would spend its time being recorded


class FusionMark(Mark):
    """Unpickling one imports this module."""

    last: Any = None  # the fallbacks of the last call that was fused, and whether it had the library's attention
    batching: str | None = None  # why continuous batching last started without Emmy's pages; empty if it had them


class _State:
    """The passes that were recorded while the model was as `watch` saw it. None is dropped: a `Run` may be using it."""

    def __init__(self, model: Any) -> None:
        self.watch, self.refusal = watch.Watch(model), watch.refusal(model)
        self.passes: dict[Any, list[Pass]] = {}
        self.failures: dict[Any, str] = {}
        self.count = 0

    def known(self, key: Any, lengths: tuple[int, ...]) -> Pass | None:
        if key in self.failures:
            raise Unsupported(self.failures[key])
        return next((one for one in self.passes.get(key, ()) if one.serves(lengths)), None)


class _States(list[_State]):
    """The latest first. `generate` switches a mixture between two, and so may an adapter."""

    starts = 0  # since a pass was last used again


# Beside their owners and not on them, so that copying or saving a model or a cache meets no CUDA graph.
_states: weakref.WeakKeyDictionary[Any, _States] = weakref.WeakKeyDictionary()
_runs: weakref.WeakKeyDictionary[Any, Run] = weakref.WeakKeyDictionary()
_captured: weakref.WeakKeyDictionary[Any, set[Pass]] = weakref.WeakKeyDictionary()  # by the engine of a paged cache
_recording = threading.RLock()


class _Stale(Exception):
    pass


def fuse(model: Any, request: Any) -> None:
    model._emmy = FusionMark(request)
    replace_forward(model, _forward)
    batching.attach(model)


def unfuse(model: Any) -> None:
    batching.detach(model)
    _states.pop(model, None)


def _forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    if is_traced():
        model._emmy.note("it was compiled, traced or transformed")
        return type(model).forward(model, *args, **kwargs)
    if type(kwargs.get("cache")) is PagedAttentionCache and model.config._attn_implementation == PAGED:
        step, arguments = paged_steps.split(kwargs)
        output = _attempt(model, lambda: _fused_step(model, PagedCall(step, arguments), kwargs["cache"]))
        return step.through(model, arguments) if output is None else output
    early = None if args else _head_start(kwargs)
    output = _attempt(model, lambda: _fused(model, Call.of(model, args, kwargs), early))
    return type(model).forward(model, *args, **kwargs) if output is None else output


def _attempt(model: Any, fused: Callable[[], Any]) -> Any:
    """The output, or None where the model's layers must give it."""
    try:
        if has_shards(model):  # before any watch, which FSDP's moving weights would have made anew for every call
            raise Unsupported(watch.SHARDED)
        output = fused()
    except Unsupported as reason:
        model._emmy.note(str(reason))
        return None
    if model._emmy.handed_back:  # the layers' marks, too, still tell of that call
        for mark in filter(None, map(mark_of, model.modules())):
            mark.note(None)
    return output


def _fused_step(model: Any, call: PagedCall, cache: Any) -> Any:
    """It changes the cache, so it never starts before the model is known to be as it was recorded."""
    state = _current(model, _states.setdefault(model, _States()))
    if reason := state.refusal or _call_fault(state, call):
        raise Unsupported(reason)
    found = _pass_for(model, state, lambda: True, call)
    _captured.setdefault(cache, set()).add(found)  # a CUDA graph has the addresses of its constants
    _note_fused(model, found)
    return found.output(found.program(*call.tensors), None)


def _head_start(arguments: dict[str, Any]) -> HeadStart | None:
    cache = next((value for value in arguments.values() if type(value) is DynamicCache), None)
    return run.start(cache, arguments) if cache is not None and (run := _runs.get(cache)) else None


def _fused(model: Any, call: Call, early: HeadStart | None) -> Any:
    states = _states.setdefault(model, _States())
    likely = next((state for state in states[:] if state.watch.has_same_settings()), None)
    if likely and not likely.watch.losses and likely.watch.tensors[0].is_cuda:
        try:
            return _serve(model, likely, call, early, is_sure=False)
        except (_Stale, Unsupported, emmy.EmmyError):
            if likely.watch.holds():
                raise
    return _serve(model, _current(model, states), call, early, is_sure=True)


def _current(model: Any, states: _States) -> _State:
    with _recording:
        state = next((state for state in states if state.watch.holds()), None)
        if state is None:
            states[:] = [old for old in states if not old.refusal and old.watch.has_same_tensors()]
            del states[_MOST_STATES - 1 :]
            state = _State(model)
        states[:] = [state, *(old for old in states if old is not state)]
        return state


def _serve(model: Any, state: _State, call: Call, early: HeadStart | None, is_sure: bool) -> Any:
    """Unless the state `is_sure` to be the model's, the kernels start first, and the host looks while they run."""
    if reason := state.refusal or _call_fault(state, call):
        raise Unsupported(reason)
    holds = (lambda: True) if is_sure else state.watch.holds
    find = functools.partial(_pass_for, model, state, holds)
    if call.cache is not None and caches.kind_of(call.cache) and any(map(caches.kept, call.cache.layers)):
        if MASK not in parameters_of(type(model).forward):
            raise Unsupported("its forward takes no mask, which would hide its cache's spare slots")
        run = _run_for(step := Step(call), state, find)
        found, output = run.recorded, run.take(step, holds, early)
    else:
        found = find(call)
        results = found.program(*call.tensors)
        output = found.output(results, call.cache) if holds() else None
    if output is None:
        raise _Stale
    assert found is not None
    _note_fused(model, found)
    return output


def _note_fused(model: Any, found: Pass) -> None:
    model._emmy.last = found.program.fallbacks, found.program.has_attention
    model._emmy.request.warn_if_idle(found.program.product_dtype)


def _call_fault(state: _State, call: Call) -> str | None:
    weight = state.watch.tensors[0]
    if autocast_dtype(weight) is not None:
        return "it was under autocast"
    if state.watch.takes_gradients() or (torch.is_grad_enabled() and any(one.requires_grad for one in call.tensors)):
        return "gradients were on. Use torch.no_grad()"
    if weight.is_cuda and torch.cuda.is_current_stream_capturing() and not isinstance(call, PagedCall):
        return "it was in a CUDA graph's capture"
    return None


def _run_for(step: Step, state: _State, find: Callable[..., Pass]) -> Run:
    cache, device = step.cache, step.cache.layers[0].keys.device
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    setting = weakref.ref(state), emmy.current_options(), torch.is_inference_mode_enabled(), stream
    if cache not in _runs or not _runs[cache].continues(step, setting):
        _runs.pop(cache, None)  # first, so that its memory goes layer by layer as the new run's comes
        _runs[cache] = Run(step, find, setting, state.watch.losses)
    return _runs[cache]


def _pass_for(
    model: Any, state: _State, holds: Callable[[], bool], call: Call, stand_in: StandIn | None = None
) -> Pass:
    key = call.key, caches.kind_of(call.cache), is_batch_invariant(model._emmy.request.options)
    lengths, states = call.lengths, _states[model]
    if known := state.known(key, lengths):
        states.starts = 0
        return known
    with _recording:
        if known := state.known(key, lengths):  # from the thread that held the lock
            return known
        if not holds():
            raise _Stale
        if state.count >= _MOST_PASSES or states.starts >= _MOST_STARTS:
            raise Unsupported("it, or the kind of its arguments, keeps changing")
        states.starts += not state.count
        state.count += 1
        found = _recorded(model, state, call, stand_in)
        if isinstance(found, str):
            state.failures[key] = found
            raise Unsupported(found)
        state.passes.setdefault(key, []).append(found)
        return found


def _recorded(model: Any, state: _State, call: Call, stand_in: StandIn | None) -> Pass | str:
    """The pass, or why there is none. The model's own layers will raise again whatever was the caller's mistake."""
    try:
        found: Pass | str = Pass(model, call, model._emmy.request.options, stand_in)
    except Unsupported as reason:
        found = str(reason)
    except Exception as error:
        found = f"recording it raised {type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
    if not state.watch.holds():
        state.watch.undo()
        return "its forward changes the model"
    return found
