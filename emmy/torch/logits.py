"""A head's result as a tensor whose values are worked out when they are first read, which a cross-entropy never does.

Autograd records each operator on it as on any tensor. Only the values wait: through views, casts, scales and a cap.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

import emmy
from emmy.runtime.jit.options import Block, scope
from emmy.torch import losses, operators
from emmy.torch.losses import Criterion, Curve
from emmy.torch.tensors import autocast_dtype

aten = torch.ops.aten
# These reach for a tensor's memory, and not through an operator.
_RAW = {
    Tensor.__array__, Tensor.__deepcopy__, Tensor.__dlpack__, Tensor.__format__, Tensor.__reduce_ex__,
    Tensor.__repr__, Tensor.data_ptr, Tensor.numpy, Tensor.storage, Tensor.tolist, Tensor.untyped_storage,
}  # fmt: skip


class Head:
    """One call of a linear layer."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, options: str) -> None:
        self.x, self.weight, self.bias, self.options = x.reshape(-1, x.shape[-1]).clone(), weight, bias, options
        # An optimizer may step before the logits are read. What autocast has converted is a copy already.
        self._kept = [None if it is None else _as_it_is_now(it) for it in (weight, bias)]
        self._versions, self._scope = self._versions_now(), Block(dict(scope.get()))
        self.is_open = False  # whether the model's own forward pass is still running
        self.fault: str | None = "no cross-entropy took its logits"

    def _versions_now(self) -> list[tuple[int, int]]:
        return [(it._version, it.untyped_storage().nbytes()) for it in self._kept if it is not None]

    def result(self, rows: Tensor | None) -> Tensor:
        if self._versions_now() != self._versions:
            raise emmy.EmmyError(
                "these logits were left to be worked out when read, and the head's frozen weight has since been "
                "changed or freed. Read them before that, or call the model without `labels`."
            )
        x = self.x.detach() if rows is None else self.x.detach()[rows]
        weight, bias = self._kept
        assert weight is not None
        with self._scope:
            return operators.linear_with(x, weight, bias, self.options)


def _as_it_is_now(tensor: Tensor) -> Tensor:
    is_converted = type(tensor.grad_fn).__name__ == "ToCopyBackward0"
    return tensor.detach().clone() if tensor.requires_grad and not is_converted else tensor.detach()


@dataclasses.dataclass
class _Memory:
    """Stands for a dense matrix of logits, which views share."""

    head: Head
    rows: Tensor | None  # which of the head's, or None for all
    curve: Curve
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    values: Tensor | None = None


class Logits(Tensor):
    _memory: _Memory

    @staticmethod
    def __new__(cls, memory: _Memory, like: Tensor) -> Logits:
        layout = dict(strides=like.stride(), storage_offset=like.storage_offset())
        self = Tensor._make_wrapper_subclass(cls, like.shape, **layout, dtype=like.dtype, device=memory.head.x.device)  # type: ignore[arg-type]
        self._memory = memory
        return self

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function in _RAW:
                return function(_values_of(args[0]).requires_grad_(args[0].requires_grad), *args[1:], **kwargs)
            if torch.is_inference_mode_enabled() and function.__name__ != "__get__":  # where a "view" may copy
                args, kwargs = pytree.tree_map_only(Logits, _values_of, (args, kwargs))
            elif function is functional.cross_entropy and (loss := _loss(Criterion(*args, **kwargs))) is not None:
                return loss
            return function(*args, **kwargs)

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0]
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(first, Logits) and torch.Tag.inplace_view in operator.tags:
                with torch._C._DisableTorchDispatch():
                    return operator(*args, **kwargs)
            if isinstance(first, Logits) and (result := _put_off(operator, first, args[1:], kwargs)) is not None:
                return result
            args, kwargs = pytree.tree_map_only(Logits, _values_of, (args, kwargs))
            return operator(*args, **kwargs)


def deferred(head: Head, shape: torch.Size) -> Tensor:
    """The head's result, for an input of this shape."""
    return _Deferred.apply(head.x.view(shape), head.weight, head.bias, head)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, head: Head) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.options = head.options
        return Logits(_Memory(head, None, Curve()), x.new_empty((*x.shape[:-1], weight.shape[0]), device="meta"))

    backward = staticmethod(operators.linear_backward)  # type: ignore[assignment]


@_disable_current_modes()  # a compiler may ask for them while its fake tensors are on
def _values_of(logits: Logits) -> Tensor:
    memory = logits._memory
    if memory.values is None:
        memory.head.fault = memory.head.fault and "something other than a plain cross-entropy read its logits"
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            memory.values = functools.reduce(lambda x, step: step(x), memory.steps, memory.head.result(memory.rows))
    return memory.values.as_strided(logits.shape, logits.stride(), logits.storage_offset()).detach()


def _put_off(operator: Any, logits: Logits, others: tuple[Any, ...], kwargs: dict[str, Any]) -> Logits | None:
    """The operator's result, if its values can wait too."""
    memory, name = logits._memory, operator.overloadpacket.__name__
    if memory.values is not None or torch.is_inference_mode_enabled():
        return None
    if any(isinstance(it, Tensor) for it in pytree.tree_leaves((others, kwargs))):
        return None

    def step(x: Tensor) -> Tensor:
        return operator(x, *others, **kwargs)

    if operator.is_view or operator is aten._unsafe_view.default:
        span = torch.empty(logits.untyped_storage().nbytes() // logits.itemsize, dtype=logits.dtype, device="meta")
        like = step(span.as_strided(logits.shape, logits.stride(), logits.storage_offset()))
        return Logits(memory, like) if isinstance(like, Tensor) and like.dtype is logits.dtype else None
    dtype = kwargs.get("dtype", logits.dtype)
    is_cast = name == "_to_copy" and kwargs.get("device", logits.device) == logits.device
    if name == "clone" or (is_cast and dtype in (logits.dtype, torch.float32)):
        curve: Curve | None = memory.curve
    else:
        curve = None if kwargs else memory.curve.then(name, *others)
    is_dense = kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
    if curve is None or not is_dense or not _has_whole_rows(logits):
        return None
    changed = _Memory(memory.head, _rows_of(logits), curve, (*memory.steps, step))
    return Logits(changed, torch.empty(logits.shape, dtype=dtype, device="meta"))


def _has_whole_rows(logits: Logits) -> bool:
    classes = logits._memory.head.weight.shape[0]
    if not logits.ndim or logits.shape[-1] != classes or logits.stride(-1) != 1:
        return False
    return not any(step % classes for step in (*logits.stride()[:-1], logits.storage_offset()))


def _rows_of(logits: Logits) -> Tensor | None:
    """Which of the head's rows it has, in order. None stands for all."""
    head, rows, classes = logits._memory.head, logits._memory.rows, logits.shape[-1]
    if logits.is_contiguous() and logits.numel() == classes * len(head.x if rows is None else rows):
        return rows
    rows = torch.arange(len(head.x), device=head.x.device) if rows is None else rows
    steps = [step // classes for step in logits.stride()[:-1]]
    return rows.as_strided(logits.shape[:-1], steps, logits.storage_offset() // classes).flatten().clone()


def _loss(criterion: Criterion) -> Tensor | None:
    """None where PyTorch must compute it, from the values."""
    logits, targets = criterion.input, criterion.target
    if not isinstance(logits, Logits) or logits._memory.values is not None or not _has_whole_rows(logits):
        return None
    memory, head = logits._memory, logits._memory.head
    # Once the model has returned, its caller may have detached the logits, or may want their own gradient.
    if not head.is_open or not logits.requires_grad or logits.is_leaf or criterion.fault(logits, targets):
        return None
    head.fault, rows = None, _rows_of(logits)
    x, dtype = head.x if rows is None else head.x[rows], torch.float32 if autocast_dtype(logits) else logits.dtype
    settings = *memory.curve, criterion.ignore_index, criterion.reduction, dtype, head.options
    return losses.cross_entropy(x, head.weight, head.bias, targets, *settings)  # type: ignore[arg-type]
