"""A head and its cross-entropy as one operator, and which of PyTorch's calls it can stand in for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import emmy
from emmy.torch import references
from emmy.torch.autodiff import differentiate_as, transform_as
from emmy.torch.options import block

DIFFERENTIABLE = "x", "weight", "bias"
_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor targets, float scale, float? softcap, int ignore_index, str options"
)


class Curve(NamedTuple):
    """What has been done to each of a head's results: softcap * tanh(scale * result / softcap), or the scale alone."""

    scale: float = 1.0
    softcap: float | None = None

    def then(self, name: str, *others: Any) -> Curve | None:
        """After PyTorch's function of that name, with these further arguments. None where no curve gives that."""
        if name == "tanh":
            return None if others or self.softcap else Curve(self.scale, 1.0)
        if name not in ("mul", "div") or len(others) != 1 or type(number := others[0]) not in (int, float):
            return None
        if not 0 < number < math.inf:
            return None
        factor = number if name == "mul" else 1 / number
        return Curve(self.scale * factor, self.softcap and self.softcap * factor)


class Criterion(NamedTuple):
    """The arguments of PyTorch's `cross_entropy`."""

    input: Any
    target: Any
    weight: Any = None
    size_average: Any = None
    ignore_index: Any = -100
    reduce: Any = None
    reduction: Any = "mean"
    label_smoothing: Any = 0.0

    def fault(self, logits: Tensor, targets: Any) -> str | None:
        """Why the operator cannot compute it."""
        if self.weight is not None or self.label_smoothing != 0:
            return "its cross-entropy has class weights or label smoothing"
        is_known = self.reduction in ("mean", "sum", "none") and type(self.ignore_index) is int
        if not (is_known and self.size_average is None and self.reduce is None):
            return "its cross-entropy has an argument that Emmy does not know"
        is_plain = isinstance(targets, Tensor) and targets.dtype is torch.int64 and targets.device == logits.device
        if not (is_plain and logits.ndim == 2 and targets.shape == logits.shape[:1]):
            return "its cross-entropy does not have one class for each row of a matrix"
        return None


def cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float, softcap: float | None,
    ignore_index: int, reduction: str, dtype: torch.dtype, options: str,
) -> Tensor:  # fmt: skip
    """PyTorch's, of the logits that the rows of `x` have."""
    counts = targets != ignore_index
    is_fine = ~counts | ((targets >= 0) & (targets < weight.shape[0]))
    torch._assert_async(is_fine.all(), "a target of cross_entropy is neither a class nor ignore_index")
    losses = _losses(x.reshape(-1, x.shape[-1]), weight, bias, targets, scale, softcap, ignore_index, options)[0]
    if reduction != "none":
        losses = losses.sum() if reduction == "sum" else losses.sum() / counts.sum()
    return losses.to(dtype)


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    with block(rest[-1]):
        return emmy.ops.linear_cross_entropy(x, weight, targets, bias, **settings_of(*rest), return_lse=True)


def _run_backward(
    gradient: Tensor, lse: Tensor, wanted: Sequence[bool], x: Tensor, weight: Tensor, bias: Tensor | None,
    targets: Tensor, *rest: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    results = _gradient_results(gradient, lse, wanted, x, weight, bias)
    wrt, into = (tuple(itertools.compress(items, wanted)) for items in (DIFFERENTIABLE, results))
    with block(rest[-1]):
        emmy.ops.linear_cross_entropy_backward(
            gradient, x, weight, targets, lse, bias, **settings_of(*rest), wrt=wrt, into=into
        )
    return results


def settings_of(scale: float, softcap: float | None, ignore_index: int, options: str) -> dict[str, Any]:
    return dict(scale=scale, softcap=softcap, ignore_index=ignore_index)


def _gradient_results(gradient: Tensor, lse: Tensor, wanted: Sequence[bool], *inputs: Any) -> tuple[Tensor, ...]:
    """One that is not wanted is empty."""
    pairs = zip(inputs, wanted, strict=False)
    return tuple(source.new_empty(source.shape) if is_wanted else lse.new_empty(0) for source, is_wanted in pairs)


def _gradients(gradient: Tensor, results: Sequence[Tensor], wanted: Sequence[bool], *inputs: Any) -> Sequence[Tensor]:
    return _backward(gradient, results[1], list(wanted[: len(DIFFERENTIABLE)]), *inputs)


_losses = torch.library.custom_op(
    "emmy::linear_cross_entropy", _run, mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)"
)
_losses.register_fake(lambda x, *_: tuple(x.new_empty(x.shape[:1], dtype=torch.float32) for _ in range(2)))
differentiate_as(_losses, _gradients, references.linear_cross_entropy)
transform_as(_losses, references.linear_cross_entropy)

_backward = torch.library.custom_op(
    "emmy::linear_cross_entropy_backward",
    _run_backward,
    mutates_args=(),
    schema=f"(Tensor gradient, Tensor lse, bool[] wanted, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
)
_backward.register_fake(_gradient_results)
