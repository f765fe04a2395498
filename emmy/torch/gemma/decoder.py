"""Gemma 4's layers as launches: eight for each, and one more wherever a sum is split."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import emmy
from emmy.torch.gemma import kernels
from emmy.torch.gemma.weights import Layer, layer_of


class Memory(NamedTuple):
    """One layer's keys and values, [batch, heads, slots, dim]. The last slots in use are for the new tokens."""

    keys: Tensor
    values: Tensor
    lengths: Tensor | None  # the slots in use, where that is not all
    mask: Tensor | None  # [batch, 1, 1, slots], false for padding


class Decoder:
    def __init__(self, text: Any, head: Any) -> None:
        self.layers = [layer_of(module) for module in text.layers]
        self.rotary, self.last_norm, self.eps = text.rotary_emb, text.norm.weight, text.norm.eps
        self.head, self.cap = head.weight, text.config.final_logit_softcapping

    def run(self, embedded: Tensor, positions: Tensor, memory_of: Callable[[int], Memory]) -> Tensor:
        """The last hidden states. It overwrites `embedded`, which is contiguous and becomes the residual stream."""
        residual, eps = embedded.flatten(0, 1), self.eps
        turns = {kind: self.turns(kind, positions) for kind in self.rotary.layer_types}
        x = emmy.ops.rms_norm(residual, self.layers[0].before_attention, eps)
        next_norms = [*(layer.before_attention for layer in self.layers[1:]), self.last_norm]
        for index, (layer, next_norm) in enumerate(zip(self.layers, next_norms, strict=True)):
            update = emmy.ops.linear(self._attend(x, layer, turns[layer.kind], memory_of(index)), layer.o)
            kernels.add_and_normalise(residual, update, layer.after_attention, None, layer.before_mlp, x, eps)
            update = emmy.ops.linear(kernels.gate_and_up(x, layer.gate, layer.up), layer.down)
            kernels.add_and_normalise(residual, update, layer.after_mlp, layer.gain, next_norm, x, eps)
        return x.view_as(embedded)

    def logits(self, hidden: Tensor) -> Tensor:
        return emmy.ops.linear(hidden, self.head, epilogue=None if self.cap is None else kernels.soft_cap(self.cap))

    def turns(self, kind: str, positions: Tensor) -> Tensor:
        frequencies = getattr(self.rotary, f"{kind}_inv_freq")
        turns = positions.new_empty((*positions.shape, 2, len(frequencies)), dtype=torch.float32)
        kernels.tabulate_turns(positions, frequencies, turns, float(getattr(self.rotary, f"{kind}_attention_scaling")))
        return turns

    def _attend(self, x: Tensor, layer: Layer, turns: Tensor, memory: Memory) -> Tensor:
        keys, values, lengths, mask = memory
        projected = emmy.ops.linear(x, layer.qkv).view(*turns.shape[:2], -1, layer.dim)
        queries = x.new_empty((*turns.shape[:2], layer.q_heads, layer.dim))
        kernels.place_heads(projected, turns, layer.q_norm, layer.k_norm, queries, keys, values, lengths, self.eps)
        del projected
        out = torch.empty_like(queries)
        rules: Any = dict(causal=True, window=layer.window, scale=layer.scale, mask=mask, kv_lengths=lengths)
        emmy.ops.attention(queries.transpose(1, 2), keys, values, **rules, out=out.transpose(1, 2))
        return out.view(len(x), -1)
