"""Reads one step of transformers' continuous batching: its cache's tensors, and where each token lies in them.

The engine may capture all this in a CUDA graph. So no value comes to the host, and the only numbers that are read
there are those by which the engine tells its graphs apart.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache

from emmy.graph.library.paging import Places

# All that the engine tells the attention, under the names of every version.
_ENGINES_OWN = frozenset({
    "attention_mask", "block_table", "cache", "cu_seq_lens_k", "cu_seq_lens_q", "is_causal", "logits_indices",
    "logits_processor_args", "max_length_k", "max_length_q", "max_seqlen_k", "max_seqlen_q", "read_index",
    "write_index",
})  # fmt: skip


class Layer(NamedTuple):
    keys: Tensor  # [slots, heads, dim]
    values: Tensor
    group: int


class Group(NamedTuple):
    """Layers that keep a token in the same slot."""

    places: Places
    page: int  # the slots that an entry of the table stands for
    window: int | None


class Step(PagedAttentionCache):
    """Stands in for the engine's cache, and goes with the model's keyword arguments to its attention."""

    def __init__(self, layers: dict[int, Layer], groups: list[Group]) -> None:
        self.layers, self.groups = layers, groups

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """The attention stores them, and reads the earlier ones where they lie."""
        return keys, values

    def with_tensors(self, replace: Callable[[str, Tensor], Tensor]) -> Step:
        """`replace` gets each tensor, after its name."""
        layers = {
            number: Layer(replace(f"keys.{number}", keys), replace(f"values.{number}", values), group)
            for number, (keys, values, group) in self.layers.items()
        }
        groups = []
        for number, group in enumerate(self.groups):
            named = group.places._asdict().items()
            places = (None if tensor is None else replace(f"{name}.{number}", tensor) for name, tensor in named)
            groups.append(group._replace(places=Places(*places)))
        return Step(layers, groups)

    def through(self, model: Any, arguments: dict[str, Any]) -> Any:
        """The output of the model's own forward."""
        output = type(model).forward(model, **arguments, cache=self, emmy_step=self)
        return type(output)(**{name: value for name, value in output.items() if value is not self})


def split(arguments: dict[str, Any]) -> tuple[Step, dict[str, Any]]:
    """The engine's arguments as a step, and those that are left for the model."""
    cache = arguments["cache"]
    _wait_for_inputs(arguments["input_ids"].device)
    layers, windows, page = (_by_allocators if hasattr(cache, "layer_to_allocator") else _by_groups)(cache)
    index = torch.int32 if all(len(layer.keys) < 1 << 31 for layer in layers.values()) else torch.int64
    groups = [_group(arguments, number, page, window, index) for number, window in sorted(windows.items())]
    return Step(layers, groups), {name: value for name, value in arguments.items() if name not in _ENGINES_OWN}


def _wait_for_inputs(device: torch.device) -> None:
    """Without `use_async_batching`, the engine writes them on the default stream, and computes on another."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(device).wait_stream(torch.cuda.default_stream(device))


def _by_groups(cache: Any) -> tuple[dict[int, Layer], dict[int, int | None], int]:
    """The layers, each group's window, and the size of a page, as transformers 5.17 keeps them."""
    layers, windows = {}, {}
    for number, (group, member) in cache.layer_index_to_group_indices.items():
        layers[number] = Layer(cache.key_cache[member], cache.value_cache[member], group)
        windows[group] = None if cache.sliding_windows[number] == 1 else cache.sliding_windows[number]
    return layers, windows, cache.block_size


def _by_allocators(cache: Any) -> tuple[dict[int, Layer], dict[int, int | None], int]:
    """Later, all layers' pages are interleaved in one tensor, and each layer's view starts at its first."""
    layers, windows, page = dict[int, Layer](), {}, 0
    for allocator in cache.cache_allocators.values():
        views, page = allocator._kv_token_views, allocator.tokens_per_page
        slots = min(len(values) for _, values in views.values())  # so that the layers are alike
        layers |= {number: Layer(k[:slots], v[:slots], allocator.index) for number, (k, v) in views.items()}
        windows[allocator.index] = getattr(allocator, "sliding_window", None)
    return layers, windows, page


def _group(arguments: dict[str, Any], number: int, page: int, window: int | None, index: torch.dtype) -> Group:
    def given(*names: str) -> Any:
        value = next(arguments[name] for name in names if name in arguments)
        return value["sliding_attention" if window else "full_attention"] if isinstance(value, dict) else value

    starts, key_starts = given("cu_seq_lens_q"), given("cu_seq_lens_k")
    if arguments.get("block_table") is not None:
        return Group(_from_a_table(arguments["block_table"][number], key_starts.diff(), page), page, window)
    slots, reads = arguments["write_index"][number], arguments["read_index"][number].to(index)
    if not len(reads):
        return Group(Places(slots, owners=_owners(starts, len(slots))), page, window)
    page, longest = 1 if window else page, given("max_length_k", "max_seqlen_k")  # a window's ring starts anywhere
    entries = torch.arange(max(2, -(-min(longest, window or longest) // page)), device=reads.device)
    table = reads[(key_starts[:-1, None] + entries * page).clamp(max=len(reads) - 1)] // page
    if given("max_length_q", "max_seqlen_q") > 1 or len(slots) != len(table):
        return Group(_mixed(slots, reads, table, starts, key_starts, window), page, window)
    lengths = key_starts.diff()
    if window:  # the engine lists no slot for the new key
        table = torch.where(entries == lengths[:, None] - 1, slots[:, None].to(index), table)
    return Group(Places(slots, table, lengths), page, window)


def _from_a_table(table: Tensor, lengths: Tensor, page: int) -> Places:
    """A row that pads the batch has no keys, and its table is -1."""
    last = (lengths - 1).clamp(min=0).long()
    return Places(table.gather(1, last[:, None] // page)[:, 0].long() * page + last % page, table, lengths)


def _mixed(
    slots: Tensor, reads: Tensor, table: Tensor, starts: Tensor, key_starts: Tensor, window: int | None
) -> Places:
    """`reads` has each sequence's earlier slots, and then an entry for each of its new tokens."""
    sequences, counts = len(table), starts.diff()
    owners, readers, past_ends = _owners(starts, len(slots)), _owners(key_starts, len(reads)), key_starts[1:] - counts
    lengths = (past_ends - key_starts[:-1]) * (counts == 1)
    ends = (past_ends * (counts > 1))[readers.clamp(max=sequences - 1)]
    is_other = torch.arange(len(reads), device=reads.device) >= ends
    past = reads.masked_fill(is_other, -1), readers.masked_fill(is_other, sequences + 1), key_starts[-1:]
    if window is None:
        return Places(slots, table, lengths, owners, starts, *past)
    shifts = (key_starts - starts)[1:][owners.clamp(max=sequences - 1)]  # from a token to its own entry of `reads`
    oldest = torch.arange(1 - window, len(slots) + 1 - window, dtype=shifts.dtype, device=shifts.device) + shifts
    return Places(slots, table, lengths, owners, starts, *past, oldest)


def _owners(starts: Tensor, count: int) -> Tensor:
    """The sequence of each position. Padding gets the number after the last."""
    positions = torch.arange(count, dtype=starts.dtype, device=starts.device)
    return torch.searchsorted(starts[1:], positions, right=True, out_int32=True)
