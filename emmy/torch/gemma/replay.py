"""Decodes at the GPU's pace: a run of one-token steps keeps its arrays at fixed addresses, and replays a CUDA graph."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from emmy.torch.gemma import cache as caches
from emmy.torch.gemma.decoder import Decoder, Memory

# A run ends when its spare slots do, and the next costs a copy of the cache and a capture.
FEWEST_STEPS, MOST_STEPS = 64, 256

# By stream. Its graphs run one after another, so they share a memory pool, which lasts only as long as a graph does.
_latest_graphs: dict[Any, Any] = {}
_capturing = threading.Lock()


class Run:
    """`setting` stands for all else that the graph depends on."""

    def __init__(self, decoder: Decoder, cache: Any, embedded: Tensor, is_padded: bool, setting: Hashable) -> None:
        self._decoder: Any = weakref.ref(decoder)  # a cache that outlives its model must not keep the weights
        self._setting, self._is_padded = setting, is_padded
        self._steps, self._taken = min(max(cache.get_seq_length() // 8, FEWEST_STEPS), MOST_STEPS), 0
        self._graph: Any = None
        self._logits: Any = None  # where the graph leaves them
        batch = len(embedded)
        self._embedded = torch.empty_like(embedded, memory_format=torch.contiguous_format)
        self._positions = embedded.new_empty((batch, 1), dtype=torch.int64)
        self._starts = [caches.kept(entry) for entry in cache.layers]
        # Layers that hold equally many tokens share their lengths and their mask.
        self._extents = {
            start: (
                embedded.new_empty(batch, dtype=torch.int32),
                embedded.new_zeros((batch, 1, 1, start + self._steps), dtype=torch.bool) if is_padded else None,
            )
            for start in set(self._starts)
        }
        self._memories = []
        for entry, layer, start in zip(cache.layers, decoder.layers, self._starts, strict=True):
            keys, values = caches.enlarge(entry, layer, batch, self._steps)
            caches.show(entry, keys, values, start, added=0)  # frees the old ones
            self._memories.append(Memory(keys, values, *self._extents[start]))
        self._shown = _tensors_of(cache)

    def continues(self, decoder: Decoder, cache: Any, is_padded: bool, setting: Hashable) -> bool:
        is_same = decoder is self._decoder() and (is_padded, setting) == (self._is_padded, self._setting)
        is_untouched = list(map(id, _tensors_of(cache))) == list(map(id, self._shown))
        return is_same and is_untouched and self._taken < self._steps

    def step(
        self, cache: Any, embedded: Tensor, positions: Tensor, mask: Tensor | None, is_stale: Callable[[], bool]
    ) -> Tensor | None:
        """One token's logits; or None, with the cache as it was, if the model has changed since the decoder was made.

        Asking takes the host a twentieth of a step, so a graph is already running by then.
        """
        taken = self._taken + 1
        self._embedded.copy_(embedded)
        self._positions.copy_(positions)
        for start, (lengths, slots) in self._extents.items():
            lengths.fill_(start + taken)
            if slots is not None and mask is not None:
                slots[:, 0, 0, : start + taken] = mask[:, -(start + taken) :]
        if self._graph is not None:
            self._graph.replay()
        if is_stale():
            return None
        if self._graph is not None:
            logits = self._logits.clone()
        else:
            logits = self._launch()
            # While the GPU is busy with that. Never at the first step: a beam search ends every run there.
            if taken == 2 and embedded.is_cuda:
                self._logits = torch.empty_like(logits)  # outside the pool, where other graphs would overwrite it
                self._graph = _capture(lambda: self._logits.copy_(self._launch()), embedded.device)
        for entry, memory, start in zip(cache.layers, self._memories, self._starts, strict=True):
            caches.show(entry, memory.keys, memory.values, start + taken, added=1)
        self._taken, self._shown = taken, _tensors_of(cache)
        return logits

    def _launch(self) -> Tensor:
        return self._decoder().logits(self._embedded, self._positions, self._memories.__getitem__, 1)


def _tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for entry in cache.layers for tensor in (entry.keys, entry.values)]


def _capture(launch: Callable[[], Tensor], device: torch.device) -> Any:
    """Not `torch.cuda.graph`, which would wait for the GPU, collect garbage and empty the allocator's cache."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
    with _capturing, torch.cuda.stream(_capture_stream(stream)):
        latest = _latest_graphs.get(stream)
        graph.capture_begin(pool=latest and latest.pool(), capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
        _latest_graphs[stream] = graph
    return graph


@functools.cache
def _capture_stream(stream: Any) -> Any:
    return torch.cuda.Stream(stream.device)
