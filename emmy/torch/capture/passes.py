"""A forward pass, recorded and compiled for calls of one kind."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from transformers import Cache

from emmy.runtime.memo import Memo
from emmy.torch.capture import caches, masks
from emmy.torch.capture.calls import Call
from emmy.torch.capture.lowering import Lowered
from emmy.torch.capture.recorder import Recorder
from emmy.torch.capture.slots import require_indifference
from emmy.torch.lowering.core import Lowering
from emmy.torch.lowering.rules import Unsupported
from emmy.torch.lowering.sizes import SYMBOLIC
from emmy.torch.programs import Program

# Makes the cache that the model sees, from the fakes for the tensors that follow the call's own.
StandIn = Callable[[list[Tensor]], Any]
_PLAIN = (type(None), bool, int, float, str)
_CACHE, _RESULT = object(), object()  # among an output's leaves


class Pass:
    def __init__(self, model: Any, call: Call, options: str, stand_in: StandIn | None = None) -> None:
        """With `stand_in`, the call's cache holds tokens, and its slots are the last of the call's tensors."""
        environment = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        symbols = [_symbol(environment, number, length) for number, length in enumerate(call.lengths)]
        scopes = {id(module): name for name, module in model.named_modules()}
        recorder = Recorder(FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True), scopes)
        recorder.fake_mode.cache_enabled = False  # the recorder reuses whole calls, and filling this doubles the time
        with torch.inference_mode(False), recorder.fake_mode:
            shapes = [[symbols[n[0]] if isinstance(n, tuple) else n for n in shape] for shape in call.shapes]
            fakes = [
                torch.empty(shape, dtype=it.dtype, device=it.device)
                for shape, it in zip(shapes, call.tensors, strict=True)
            ]
        for fake in fakes:
            recorder.define(fake)
        output, cache = _recorded(model, call, recorder, fakes, stand_in)

        leaves, self._structure = pytree.tree_flatten(output, is_leaf=lambda one: isinstance(one, Cache))
        cache = next((leaf for leaf in leaves if isinstance(leaf, Cache)), None) if cache is None else cache
        self._leaves = [_kind_of(leaf, cache) for leaf in leaves]
        results = [leaf for leaf, kind in zip(leaves, self._leaves, strict=True) if kind is _RESULT]
        self.count, self._empty_cache = len(results), None  # the program gives the cache's contents after these
        if cache is not None and stand_in is None:
            caches.kind_of(cache)
            results += [one for layer in cache.layers for one in (layer.keys, layer.values, layer.get_seq_length())]
            self._empty_cache = caches.emptied(cache)
        elif cache is not None and not all(layer.was_updated for layer in cache.layers):
            raise Unsupported("it leaves a layer of its cache as it was")

        lowering = Lowering(next(model.parameters()).device, options=options)
        names = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        lowered = Lowered(recorder, lowering, names)
        for title, fake in zip(call.titles, fakes, strict=True):
            lowered.input(title, fake, is_writable=title.startswith("slots."))
        values = lowered.outputs(results)
        self.program = Program(
            lowering, [*values[: self.count], *map(lowering.as_it_lies, values[self.count :])], options
        )
        if stand_in is not None:
            titles = [str(lowering.sizes.number(symbol)) for symbol in symbols]
            slots = {titles[number] for number in call.slots}
            require_indifference(model, lowering, values, dict(zip(titles, call.lengths, strict=True)), slots)
        self._environment, self._guards = environment, environment.produce_guards_expression(symbols) or "True"
        self._verdicts: Memo[tuple[int, ...], bool] = Memo(1024)

    def serves(self, lengths: tuple[int, ...]) -> bool:
        """Whether the model's Python would take the same branches."""
        if (verdict := self._verdicts.get(lengths)) is None:
            verdict = self._verdicts.remember(
                lengths, self._environment.evaluate_guards_expression(self._guards, lengths)
            )
        return verdict

    def output(self, results: list[Any], cache: Any) -> Any:
        """What the model would return. An empty cache is filled, or made."""
        if self._empty_cache is not None:
            cache = caches.with_layers(self._empty_cache, []) if cache is None else cache
            cache.layers += map(_fresh, self._empty_cache.layers[len(cache.layers) :])
            for number, layer in enumerate(cache.layers):
                keys, values, seen = results[self.count + 3 * number :][:3]
                if keys is not None:
                    caches.hold(layer, keys, values, seen)
        tensors = iter(results)
        leaves = [next(tensors) if leaf is _RESULT else cache if leaf is _CACHE else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)


def _fresh(layer: Any) -> Any:
    """Made anew, since the recording's own may hold fake tensors."""
    return type(layer)(**{"sliding_window": layer.sliding_window} if layer.is_sliding else {})


def _symbol(environment: ShapeEnv, number: int, length: int) -> Any:
    source = ConstantSource(f"length{number}")
    symbol = environment.create_symbol(length, source, DimDynamic.DYNAMIC)
    return environment.create_symintnode(symbol, hint=length, source=source)


def _recorded(
    model: Any, call: Call, recorder: Recorder, fakes: list[Tensor], stand_in: StandIn | None
) -> tuple[Any, Any]:
    """The model's output, and the cache that it was given."""
    chance = _random_states()
    try:
        with recorder.recording(), masks.noting():
            cache = stand_in(fakes) if stand_in else call.cache if call.cache is None else caches.emptied(call.cache)
            output = call.through(model, iter(fakes), cache)
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        raise Unsupported(f"its Python depends on a tensor's values, at {error.func}") from error
    if _random_states() != chance:
        raise Unsupported("its Python draws random numbers")
    return output, cache


def _random_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _kind_of(leaf: Any, cache: Any) -> Any:
    if isinstance(leaf, (Tensor, *SYMBOLIC)):
        return _RESULT
    if leaf is cache and cache is not None:
        return _CACHE
    if isinstance(leaf, _PLAIN):
        return leaf
    raise Unsupported(f"it returns a {type(leaf).__name__}")
