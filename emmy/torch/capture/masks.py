"""With no padding, transformers may build no mask. A recording has no values, so it builds one.

The recorded pass then stands for calls with and without it, which is right only where both attend alike.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from transformers import AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask

from emmy.torch.lowering.rules import Unsupported
from emmy.torch.marks import is_recorded

# The masks of this recording, by identity. Each is held, so that no other tensor takes its identity.
_built: ContextVar[dict[int, tuple[Tensor, bool | None]]] = ContextVar("emmy.masks")


@contextmanager
def noting() -> Iterator[None]:
    token = _built.set({})
    try:
        yield
    finally:
        _built.reset(token)


def is_causal_without_a_mask(module: nn.Module, is_causal: bool | None) -> bool:
    """As transformers' attention function decides it."""
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


def require_agreement(*args: Any, **kwargs: Any) -> None:
    """Without the mask, `is_causal` decides. PaliGemma's says otherwise, and Doge's own mask switches it off."""
    given, built = inspect.signature(sdpa_attention_forward).bind(*args, **kwargs).arguments, _built.get()
    mask, is_causal = given["attention_mask"], is_causal_without_a_mask(given["module"], given.get("is_causal"))
    if id(mask) in built:
        differs = built[id(mask)][1] is (not is_causal)
    else:  # the model may have made it from one that would be missing
        differs = is_causal and isinstance(mask, FakeTensor) and any(causal for _, causal in built.values())
    if differs and given["query"].shape[2] > 1:
        raise Unsupported("whether its attention is causal depends on whether transformers builds a mask")


def _stands_for_causal(keywords: Mapping[str, Any]) -> bool | None:
    """Whether a mask's absence would mean causal attention. None if it is built whatever the values are."""
    if "allow_is_bidirectional_skip" in keywords:
        return False if keywords["allow_is_bidirectional_skip"] else None
    may_be_packed = keywords.get("attention_mask") is None
    return True if keywords.get("allow_is_causal_skip", True) or may_be_packed else None


@functools.wraps(sdpa_mask)
def _mask(*args: Any, **kwargs: Any) -> Tensor | None:
    mask = sdpa_mask(*args, **kwargs)
    if mask is not None and is_recorded():
        _built.get()[id(mask)] = mask, _stands_for_causal(kwargs)
    return mask


if ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is sdpa_mask:
    AttentionMaskInterface.register("sdpa", _mask)
