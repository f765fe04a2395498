"""Layers and tensors that FSDP2 or a tensor-parallel plan has spread over processes. Kernels get the local shards."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor. Their package is slow to import, and there are none without it."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def has_shards(model: nn.Module) -> bool:
    return (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and any(map(is_sharded, model.parameters()))
    )


def local(tensor: Any) -> Any:
    """To look at, as autograd does not follow it."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def class_of(module: nn.Module) -> type:
    """Without the subclass that `fully_shard` gives it, which changes no forward."""
    kind = type(module)
    is_wrapped = kind.__module__.startswith("torch.distributed.fsdp") and "forward" not in vars(kind)
    return kind.__bases__[-1] if is_wrapped else kind


def inner_forward(module: nn.Module) -> CellType | None:
    """Where transformers' tensor-parallel wrapper keeps the forward that it calls between its collectives."""
    wrapper = vars(module).get("forward")
    if not (getattr(wrapper, "__module__", None) or "").startswith("transformers.") or not hasattr(
        wrapper, "__closure__"
    ):
        return None
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    return cells.get("original_forward") if wrapper.__name__ == "tp_forward" else None


def placement_fault(x: Any, weight: Any) -> str | None:
    """Why `x @ weight.T` needs more than a product in each process."""
    if not (is_sharded(x) and is_sharded(weight) and x.device_mesh == weight.device_mesh):
        return "its input and its weight were not DTensors on one mesh"
    if None in _placements(x, weight):
        return f"its input was placed as {x.placements} and its weight as {weight.placements}, which needs a collective"
    return None


def linear(product: Callable[[Tensor, Tensor], Tensor], x: Any, weight: Any) -> Any:
    """`x @ weight.T` as a DTensor, by `product` on the local shards."""
    results, for_x, for_weight = zip(*_placements(x, weight), strict=True)
    out = product(x.to_local(grad_placements=for_x), weight.to_local(grad_placements=for_weight))
    whole = torch.empty((*x.shape[:-1], len(weight)), device="meta")  # the shards may be uneven
    return type(x).from_local(out, x.device_mesh, results, run_check=False, shape=whole.shape, stride=whole.stride())


def _placements(x: Any, weight: Any) -> list[Any]:
    """For each axis of the mesh: those of the result, and of the gradients that each process finds."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    whole, last = Replicate(), x.ndim - 1
    rules = {
        (whole, whole): (whole, whole, whole),
        (whole, Shard(0)): (Shard(last), Partial(), Shard(0)),
        (Shard(last), Shard(1)): (Partial(), Shard(last), Shard(1)),
        **{(Shard(axis), whole): (Shard(axis), Shard(axis), Partial()) for axis in range(last)},
    }
    return [rules.get(pair) for pair in zip(x.placements, weight.placements, strict=True)]
