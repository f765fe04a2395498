"""Lets kernels write straight into a `DynamicCache`.

The cache stays transformers' own. Its tensors become views of larger ones, which grow in place. Anything else that
changes the cache, such as a beam search or a crop, makes new tensors or views, and so is noticed.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from emmy.torch.gemma.weights import Layer


def is_writable(cache: Any, layers: Sequence[Layer], batch: int) -> bool:
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    if not cache.layers and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers.extend(DynamicLayer() for _ in layers)
    if len(cache.layers) != len(layers):
        return False
    for entry, layer in zip(cache.layers, layers, strict=True):
        slides_alike = type(entry) is DynamicSlidingWindowLayer and entry.sliding_window == layer.window
        if not (slides_alike or type(entry) is DynamicLayer):
            return False
    keys, weight = cache.layers[0].keys, layers[0].q
    return not kept(cache.layers[0]) or (len(keys), keys.dtype, keys.device) == (batch, weight.dtype, weight.device)


def kept(entry: Any) -> int:
    """The tokens whose keys one layer of a cache still holds."""
    return entry.keys.shape[2] if entry.is_initialized and entry.keys.numel() else 0


def allocate(layer: Layer, batch: int, slots: int) -> tuple[Tensor, Tensor]:
    shape = batch, layer.k_heads, slots, layer.dim
    return layer.q.new_empty(shape), layer.q.new_empty(shape)


def enlarge(entry: Any, layer: Layer, batch: int, room: int) -> tuple[Tensor, Tensor]:
    """New keys and values that start with the entry's, and have room for more."""
    count = kept(entry)
    keys, values = allocate(layer, batch, count + room)
    if count:
        keys[:, :, :count], values[:, :, :count] = entry.keys, entry.values
    # Not `lazy_initialization`, which copies a number to the GPU, and so waits for it in every layer.
    entry.dtype, entry.device, entry.is_initialized = keys.dtype, keys.device, True
    return keys, values


def show(entry: Any, keys: Tensor, values: Tensor, end: int, added: int) -> None:
    """Leaves the entry as its own `update` would, after `added` tokens that end at slot `end`."""
    start = 0
    if entry.is_sliding:
        entry.cumulative_length += added
        start = 0 if entry.record_past else max(0, end - entry.sliding_window + 1)
    entry.keys, entry.values = keys.narrow(2, start, end - start), values.narrow(2, start, end - start)
