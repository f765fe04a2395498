"""Lets kernels write straight into a `DynamicCache`.

The cache stays transformers' own. Its tensors become views of larger ones, which grow in place. Anything else that
changes the cache, such as a beam search or a crop, makes new tensors or views, and so is noticed.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from emmy.torch.lowering.rules import Unsupported


def kind_of(cache: Any) -> Any:
    """All that a recording could tell of a cache, but for what it holds."""
    if cache is None:
        return None
    kinds = [
        (type(layer), window_of(layer), getattr(layer, "record_past", None)) for layer in getattr(cache, "layers", ())
    ]
    if type(cache) is not DynamicCache or cache.offloading or any(kind[0] not in _LAYERS for kind in kinds):
        raise Unsupported("its cache was not a plain DynamicCache")
    return cache.layer_class_to_replicate, *kinds


_LAYERS = DynamicLayer, DynamicSlidingWindowLayer


def window_of(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)


def kept(layer: Any) -> int:
    """The tokens whose keys one layer of a cache still holds."""
    return layer.keys.shape[2] if layer.is_initialized and layer.keys.numel() else 0


def with_layers(cache: Any, layers: list[Any]) -> Any:
    other = copy.copy(cache)
    other.layers = layers
    return other


def emptied(cache: Any) -> Any:
    """A cache of its kind that holds nothing."""
    layers = [copy.copy(layer) for layer in cache.layers]
    for layer in layers:
        vars(layer).update(keys=None, values=None, is_initialized=False)
        vars(layer).update({"cumulative_length": 0} if layer.is_sliding else {})
    return with_layers(cache, layers)


def hold(layer: Any, keys: Tensor, values: Tensor, seen: int) -> None:
    """Not through `update`, which copies them, and waits for the GPU as it moves a number there."""
    layer.keys, layer.values, layer.device, layer.is_initialized = keys, values, keys.device, True
    layer.dtype = keys.dtype
    if layer.is_sliding:
        layer.cumulative_length = seen


def show(layer: Any, keys: Tensor, values: Tensor, end: int, seen: int) -> None:
    """Leaves the layer as its own `update` would, after `seen` tokens that end at slot `end`."""
    start = max(0, end - layer.sliding_window + 1) if layer.is_sliding and not layer.record_past else 0
    hold(layer, keys.narrow(2, start, end - start), values.narrow(2, start, end - start), seen)


class Slots(DynamicLayer):
    """Stands in for a layer while a step is recorded. As in a static cache, the count of tokens is a tensor."""

    is_compileable = True

    def __init__(self, like: Any, keys: Tensor, values: Tensor, seen: Tensor, width: Any) -> None:
        """The slots are those of the last of `width` positions."""
        super().__init__()
        self.is_sliding, self.is_initialized, self.was_updated = like.is_sliding, True, False
        if like.is_sliding:
            self.sliding_window = like.sliding_window
        self._keys, self._values, self._seen, self._first = keys, values, seen, width - keys.shape[2]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.was_updated:
            raise Unsupported("it adds to a layer of its cache twice")
        slots = torch.arange(keys.shape[2], device=keys.device) + (self._seen - self._first)
        for held, new in ((self._keys, keys), (self._values, values)):
            if held.dtype != new.dtype or (held.shape[1], held.shape[3]) != (new.shape[1], new.shape[3]):
                raise Unsupported("its cache holds tensors of another kind than it makes")
            held.copy_(torch.ops.aten._unsafe_index_put(held, [None, None, slots], new))
        self._seen, self.was_updated = self._seen + keys.shape[2], True
        return self._keys, self._values

    def get_seq_length(self) -> Any:
        return self._seen

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, Any]:
        return self._keys.shape[2], self._first

    def __getattribute__(self, name: str) -> Any:
        if name in ("keys", "values"):  # they would show the slots that are not in use
            raise Unsupported("it reads its cache's tensors itself")
        return super().__getattribute__(name)
