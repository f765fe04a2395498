"""What generated modules call around PyTorch's operators. Users keep and edit those modules, so these names stay."""

from collections.abc import Sequence

from torch import Tensor
from torch.utils._pytree import tree_leaves as leaves

__all__ = ["conform", "leaves", "reinterpret"]


def reinterpret(buffer: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    """Its memory as another tensor, which autograd does not take for a view."""
    return buffer.as_strided(shape, strides, buffer.storage_offset() + offset).detach()


def conform(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The tensor, or a copy of it with these strides."""
    facts = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if tensor.numel() and any(length > 1 and stride != wanted for length, stride, wanted in facts):
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    return tensor
