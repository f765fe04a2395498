"""The attention that an accelerated model has while transformers' continuous batching runs it."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import create_causal_mask, sdpa_mask

import emmy
from emmy.graph.ir.nodes import Node
from emmy.graph.library.paging import attend_to_pages
from emmy.torch import operators
from emmy.torch.capture import masks
from emmy.torch.hugging_face import PAGED, arguments_fault, tensors_fault
from emmy.torch.lowering.rules import Context, Unsupported, lowers
from emmy.torch.marks import is_recorded, mark_of
from emmy.torch.options import block
from emmy.torch.paged_steps import Step


class Trial(Step):
    """A step with no cache, which finds out whether Emmy knows all that a model asks of its attention."""

    def __init__(self) -> None:
        super().__init__({}, [])
        self.stored: dict[int, tuple[Tensor, Tensor]] = {}
        self.attended: set[int] = set()

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.stored.setdefault(layer_idx, (keys, values))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stored = self.stored.get(layer, (None, None) if self.stored else (key, value))
        if stored[0] is not key or stored[1] is not value or layer in self.attended:
            raise Unsupported("a layer attends to other keys or values than it stores")
        self.attended.add(layer)
        return query.transpose(1, 2)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *more: Any,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    cache: Any = None,
    emmy_step: Step | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    mark, is_causal = mark_of(module), masks.is_causal_without_a_mask(module, is_causal)
    reason = arguments_fault(dropout, scaling, more, rest) or tensors_fault(query, key, value, attention_mask, None)
    reason = reason or _step_fault(emmy_step, key, value, attention_mask, is_causal)
    if reason and isinstance(emmy_step, Trial):
        raise Unsupported(f"in a trial of its attention {reason}")
    if reason:
        raise emmy.EmmyError(
            f"this model is in continuous batching on Emmy's attention, which cannot serve a call as {reason}. "
            "Stop the manager before you call or restore the model."
        )
    if isinstance(emmy_step, Trial):
        return emmy_step.attend(module.layer_idx, query, key, value), None
    if mark and not is_recorded():
        mark.note(None)
    with block(mark.request.options if mark else ""):
        if emmy_step is None:
            rules: Any = dict(mask=attention_mask, scale=scaling, softcap=softcap, sinks=s_aux)
            return operators.attention(query, key, value, **rules).transpose(1, 2), None
        keys, values, group = emmy_step.layers[module.layer_idx]
        places, page, window = emmy_step.groups[group]
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        if k.shape[1:] != keys.shape[1:]:
            raise emmy.EmmyError(
                f"layer {module.layer_idx} has keys of {tuple(k.shape[1:])}, but transformers made its pages for "
                f"{tuple(keys.shape[1:])}. Use model.generate, or a later transformers."
            )
        run = _recordable if is_recorded() else _run
        return run(q, k, v, keys, values, s_aux, list(places), page, window, scaling, softcap)[None], None


def _step_fault(step: Step | None, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> str | None:
    if step is None:
        return "it had neither a mask nor Emmy's pages" if mask is None and is_causal else None
    if mask is not None or not is_causal:
        return "it had a mask of its own, or was not causal"
    return None if key.shape == value.shape else "its keys and values had different sizes"


def _mask(*args: Any, **kwargs: Any) -> Tensor | None:
    """For an ordinary call while the engine runs. It is always built, so that it alone says what is hidden."""
    return sdpa_mask(*args, **kwargs | {"allow_is_causal_skip": False})


def _run(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None,
    places: Sequence[Tensor | None], page: int, window: int | None, scale: float | None, softcap: float | None,
) -> Tensor:  # fmt: skip
    out = q.new_empty(q.shape)
    attend_to_pages(q, k, v, keys, values, out, sinks, *places, page=page, window=window, scale=scale, softcap=softcap)
    return out


# It does not declare that it writes the cache. Only a recording calls it, in which nothing else touches those tensors.
_recordable = torch.library.custom_op("emmy::attend_to_pages", _run, mutates_args=())
_recordable.register_fake(lambda q, *_: q.new_empty(q.shape))


@lowers("emmy::attend_to_pages")
def _lowered(
    g: Context, q: Node, k: Node, v: Node, keys: Node, values: Node, sinks: Node | None, places: list[Node | None],
    page: int, window: int | None, scale: float | None, softcap: float | None,
) -> Node:  # fmt: skip
    operands = [q, k, v, keys, values, *filter(None, [sinks, *places])]
    numbers = iter(range(5, len(operands)))
    optional = ", ".join("None" if node is None else f"{{{next(numbers)}}}" for node in (sinks, *places))
    arrays = f"{{0}}, {{1}}, {{2}}, {{3}}, {{4}}, {{{len(operands)}}}, {optional}"
    return g.call(f"attend_to_pages({arrays}, {page=}, {window=}, {scale=}, {softcap=})", operands, (q.shape, q.dtype))[
        0
    ]


AttentionInterface.register(PAGED, _attention)
if "cache" in inspect.signature(create_causal_mask).parameters:  # before 5.24, every step would get a mask too
    AttentionMaskInterface.register(PAGED, _mask)
