"""Decodes at the GPU's pace: a run of steps keeps its arrays at fixed addresses, and replays a CUDA graph."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emmy.ops.gemm import copy
from emmy.torch.capture import caches
from emmy.torch.capture.calls import MASK, Call
from emmy.torch.capture.passes import Pass
from emmy.torch.lowering.rules import Unsupported

# A run ends when its spare slots do, and the next costs a copy of the cache and a capture.
FEWEST_STEPS, MOST_STEPS = 64, 256

# By stream. Its graphs run one after another, so they share a memory pool, which lasts only as long as a graph does.
_latest_graphs: dict[Any, Any] = {}
_pool = threading.Lock()  # held until a replay's results have left it, as another graph may overwrite them


class Step:
    """A call with tokens in its cache. Its mask goes apart, since that grows with every step."""

    def __init__(self, call: Call) -> None:
        self.cache, self.mask = call.cache, call.arguments.get(MASK)
        self.call = Call({name: value for name, value in call.arguments.items() if name != MASK})
        self.seen = self.cache.get_seq_length()
        shapes = [tensor.shape for tensor in self.call.tensors if tensor.ndim > 1]
        if not shapes or (batch := len(self.cache.layers[0].keys)) != shapes[0][0]:
            raise Unsupported("its input did not go with its cache")
        self.batch, self.tokens = batch, shapes[0][1]
        if self.mask is not None and not (
            isinstance(self.mask, Tensor) and self.mask.shape == (batch, self.seen + self.tokens)
        ):
            raise Unsupported("its mask was not one of padding")

    @property
    def key(self) -> Any:
        return self.call.key, self.call.lengths, self.mask is not None and (self.mask.dtype, self.mask.device)


class HeadStart(NamedTuple):
    """A step that was replayed before the host had looked at its call."""

    run: Run
    tensors: list[Any]  # the mask last
    results: list[Any]


class Run:
    def __init__(self, step: Step, find: Callable[..., Pass], setting: Hashable, losses: list[object]) -> None:
        """`find` gives the pass for a call. `setting` stands for all else that the CUDA graph depends on.

        `losses` stays empty while the model's memory is where the graph will look for it.
        """
        self._losses = losses
        cache, device = step.cache, step.cache.layers[0].keys.device
        self._setting, self._taken, self._first = (setting, step.key), 0, step.seen
        self._room = min(max(step.seen // 8, FEWEST_STEPS), MOST_STEPS) if step.tokens == 1 else step.tokens
        self._starts = [caches.kept(layer) for layer in cache.layers]
        if 0 in self._starts or any(
            layer.keys.ndim != 4 or layer.get_seq_length() != step.seen for layer in cache.layers
        ):
            raise Unsupported("the layers of its cache did not all hold keys for the same tokens")
        like = torch.empty(0, dtype=torch.int64, device=device) if step.mask is None else step.mask
        self._mask, self._seen = (
            like.new_zeros((step.batch, step.seen + self._room)),
            like.new_zeros((), dtype=torch.int64),
        )
        found = find(*self._described(step))
        self._pass: Any = weakref.ref(found)  # a cache that outlives its model must not keep the weights
        self._inputs = [torch.empty_like(tensor) for tensor in step.call.tensors]
        self._forms = list(map(_form, step.call.titles, self._inputs))
        self._slots: list[Tensor] = []
        for layer, start in zip(cache.layers, self._starts, strict=True):
            keys, values = (_with_room(held, self._room) for held in (layer.keys, layer.values))
            self._slots += [keys, values]
            caches.show(layer, keys, values, start, step.seen)  # frees the old ones
        self._shown = _tensors_of(cache)
        self._graph: Any = None
        self._stream: Any = None  # that it replays on
        self._results: list[Any] = []  # where the graph leaves them

    def _described(self, step: Step) -> tuple[Call, Callable[[list[Tensor]], Any]]:
        """The call as it is recorded, with the whole mask, the count and the slots; and what stands for its cache."""
        call, layers = Call(step.call.arguments | {MASK: self._mask}), step.cache.layers
        batch, width = call.shapes[-1]
        call.add("seen", self._seen, ())
        for number, (layer, start) in enumerate(zip(layers, self._starts, strict=True)):
            slots = call.symbol(layer.sliding_window, start + self._room) if layer.is_sliding else width
            call.slots |= {length[0] for length in (slots, width) if isinstance(length, tuple)}
            for name, held in (("keys", layer.keys), ("values", layer.values)):
                call.add(f"slots.{number}.{name}", held, (batch, held.shape[1], slots, held.shape[3]))
        call.extra = tuple([(layer.keys.dtype, layer.values.dtype, layer.keys.device) for layer in layers])

        def stand_in(fakes: list[Tensor]) -> Any:
            mask, seen, *held = fakes[-2 * len(layers) - 2 :]
            pairs = zip(layers, held[::2], held[1::2], strict=True)
            return caches.with_layers(step.cache, [caches.Slots(*pair, seen, mask.shape[1]) for pair in pairs])

        return call, stand_in

    @property
    def recorded(self) -> Pass | None:
        return self._pass()

    def continues(self, step: Step, setting: Hashable) -> bool:
        is_untouched = list(map(id, _tensors_of(step.cache))) == list(map(id, self._shown))
        has_room = step.seen == self._first + self._taken and self._taken + step.tokens <= self._room
        return is_untouched and has_room and (setting, step.key) == self._setting and self.recorded is not None

    def start(self, cache: Any, arguments: dict[str, Any]) -> HeadStart | None:
        """For a call that looks like the next step, as the GPU is idle. If it is not, only a spare slot is written."""
        if self._graph is None or self._losses or self._taken >= self._room or self.recorded is None:
            return None
        tensors = {name: value for name, value in arguments.items() if type(value) is Tensor and name != MASK}
        mask, seen = arguments.get(MASK), self._first + self._taken
        if (
            torch.is_grad_enabled()
            or cache.layers[0].keys is not self._shown[0]  # after a crop, the run's position may lie past the model's
            or list(map(_form, tensors, tensors.values())) != self._forms
            or (mask is not None and (type(mask) is not Tensor or mask.shape != (len(self._mask), seen + 1)))
            or torch.is_inference_mode_enabled() != self._mask.is_inference()
            or torch.cuda.current_stream(self._mask.device) != self._stream
        ):
            return None
        self._stage([*tensors.values()], mask, seen, seen + 1)
        return HeadStart(self, [*tensors.values(), mask], self._replay())

    def take(self, step: Step, holds: Callable[[], bool], early: HeadStart | None) -> Any:
        """The model's output; or None, with the cache as it was, if the model has changed since it was recorded.

        Asking takes the host a good part of a step, so a graph is already running by then.
        """
        recorded, end = self._pass(), step.seen + step.tokens
        if early and early.run is self and [*map(id, early.tensors)] == [*map(id, (*step.call.tensors, step.mask))]:
            results = early.results
        else:
            self._stage(step.call.tensors, step.mask, step.seen, end)
            results = [] if self._graph is None else self._replay()
        if not holds():
            return None
        if self._graph is None:
            results = self._launch()
            # While the GPU is busy with that. Never at the first step: a beam search ends every run there.
            if self._taken == 1 and recorded.program.can_be_captured and all(map(torch.is_tensor, results)):
                self._graph, self._results = _capture(self._launch, self._seen.device)
                self._stream = torch.cuda.current_stream(self._seen.device)
        self._taken += step.tokens
        for number, (layer, start) in enumerate(zip(step.cache.layers, self._starts, strict=True)):
            caches.show(layer, self._slots[2 * number], self._slots[2 * number + 1], start + self._taken, end)
        self._shown = _tensors_of(step.cache)
        return recorded.output(results, step.cache)

    def _stage(self, tensors: list[Tensor], mask: Tensor | None, seen: int, end: int) -> None:
        torch._foreach_copy_(self._inputs, tensors)
        self._mask[:, :end] = 1 if mask is None else mask
        self._seen.fill_(seen)

    def _replay(self) -> list[Any]:
        with _pool:
            self._graph.replay()
            return [result.clone() for result in self._results]

    def _launch(self) -> list[Any]:
        return self._pass().program(*self._inputs, self._mask, self._seen, *self._slots)


def _with_room(held: Tensor, room: int) -> Tensor:
    """The spare slots load as zeros, which they must be: a hidden value still meets its weight of zero."""
    batch, heads, tokens, width = held.shape
    slots = held.new_empty((batch, heads, tokens + room, width))
    copy(held.detach(), slots)
    return slots


def _form(name: str, tensor: Tensor) -> tuple[Any, ...]:
    return name, tensor.shape, tensor.dtype, tensor.device


def _tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _capture(launch: Callable[[], object], device: torch.device) -> tuple[Any, Any]:
    """Not `torch.cuda.graph`, which would wait for the GPU, collect garbage and empty the allocator's cache."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
    with _pool, torch.cuda.stream(_capture_stream(stream)):
        latest = _latest_graphs.get(stream)
        graph.capture_begin(pool=latest and latest.pool(), capture_error_mode="thread_local")
        try:
            results = launch()
        finally:
            graph.capture_end()
        _latest_graphs[stream] = graph
    return graph, results


@functools.cache
def _capture_stream(stream: Any) -> Any:
    return torch.cuda.Stream(stream.device)
