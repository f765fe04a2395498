"""Where a model repeats its key heads for attention, gives attention the heads once, before AOTAutograd sees it.

The backward pass would otherwise keep each of them once for every query head, and sum their gradients afterwards.
"""

import operator
from typing import Any

from torch import fx

from emmy.ops.flash.checks import LARGEST_HEAD

_LIFTS = [(slice(None), slice(None), None, *[slice(None)] * rest) for rest in (0, 2)]


def share_repeated_heads(call: Any) -> None:
    """`call` is Dynamo's node for `scaled_dot_product_attention`."""
    sources = [_before_repeating(node) for node in call.args[1:3]]
    # With dropout, PyTorch runs it, and would choose another kernel for grouped heads.
    if not (3 <= len(call.args) <= 4 and all(sources)) or call.kwargs.get("dropout_p"):
        return
    out, q, k, v, own_k, own_v = map(_example, (call, *call.args[:3], *sources))
    is_grouped = q.ndim == 4 and q.shape[1] == k.shape[1] == v.shape[1] and own_k.shape[1] == own_v.shape[1]
    if is_grouped and out.requires_grad and max(int(k.shape[3]), int(v.shape[3])) <= LARGEST_HEAD:
        call.args, call.kwargs = (call.args[0], *sources, *call.args[3:]), {**call.kwargs, "enable_gqa": True}


def _example(node: Any) -> Any:
    return node.meta["example_value"]


def _before_repeating(node: Any) -> fx.Node | None:
    """The x of `x[:, :, None].expand(...).reshape(...)`, where that repeats each head."""
    chain = [node]
    for target in ("reshape", "expand", operator.getitem):
        if not (isinstance(last := chain[-1], fx.Node) and last.target == target and len(last.users) == 1):
            return None
        chain.append(last.args[0])
    if not all("example_value" in it.meta for it in chain) or chain[2].args[1] not in _LIFTS:
        return None
    if any(user.target not in ("size", "output") for user in chain[3].users if user is not chain[2]):
        return None  # it may be changed in place before attention reads it
    repeated, expanded, _, x = (_example(it).shape for it in chain)
    is_expanded = len(x) == 4 and len(expanded) == 5 and expanded == (*x[:2], expanded[2], *x[2:])
    return chain[3] if is_expanded and repeated == (x[0], x[1] * expanded[2], *x[2:]) else None
