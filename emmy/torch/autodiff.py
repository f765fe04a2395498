"""What an operator does under `torch.func` and forward-mode AD. Left to itself, a custom operator drops a tangent."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import emmy

Around = Callable[[Sequence[Any]], contextlib.AbstractContextManager[Any]]  # each usual call, from its inputs
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMeta")


def is_transformed() -> bool:
    """Whether a `torch.func` transform or a level of forward-mode AD is open."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_unobserved(tensor: Tensor) -> bool:
    """Whether nothing records the call, so that it may skip the dispatcher, which costs more than the launch."""
    if is_traced() or torch.is_grad_enabled() or tensor.is_meta or type(tensor) is not Tensor:
        return False
    return not torch._C._functorch.is_legacy_batchedtensor(tensor)  # as a gradient is under `is_grads_batched`


def is_traced() -> bool:
    """By torch.compile, torch.jit, a dispatch mode or a transform. They see operators, and would miss a bare launch."""
    if torch.compiler.is_compiling():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing() or is_transformed()


def save_inputs(ctx: Any, inputs: Sequence[Any], *more: Tensor) -> None:
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs), *more)
    ctx.others = [None if isinstance(value, Tensor) else value for value in inputs]


def saved_inputs(ctx: Any) -> tuple[list[Any], Sequence[Tensor]]:
    """And the tensors that were saved with them."""
    saved = ctx.saved_tensors
    inputs = [other if tensor is None else tensor for tensor, other in zip(saved, ctx.others, strict=False)]
    return inputs, saved[len(inputs) :]


def transform_as(operator: Any, reference: Callable[..., Any]) -> None:
    """Under `torch.func`, and on a dual tensor, the operator runs `reference`."""

    def run(*inputs: Any) -> Any:
        with torch._C._DisableAutocast():  # which a custom operator is not subject to
            return reference(*inputs)

    operator._lib.impl(operator._name, run, "FuncTorchDynamicLayerFrontMode")
    _divert(operator, _has_tangent, run)


def differentiate_as(
    operator: Any, kernels: Callable[..., Sequence[Tensor | None]], reference: Callable[..., Any]
) -> None:
    """The backward pass is `kernels(gradient, results, wanted, *inputs)`, for the first result's gradient.

    Where it is to be differentiated in turn, it runs `reference` again, and takes its gradients.
    """

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        results = output if isinstance(output, tuple) else ()  # only an operator that gives statistics needs its own
        ctx.mark_non_differentiable(*results[1:])
        save_inputs(ctx, inputs, *results)

    def backward(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        (inputs, results), wanted = saved_inputs(ctx), ctx.needs_input_grad
        if torch.is_grad_enabled() or _has_tangent(gradient):
            return _by_reference(reference, gradient, wanted, inputs)
        found = [*kernels(gradient, results, wanted, *inputs), *[None] * len(inputs)]
        return tuple(one if is_wanted else None for one, is_wanted in zip(found, wanted, strict=False))

    operator.register_autograd(backward, setup_context=save)


def _by_reference(
    reference: Callable[..., Any], gradient: Tensor, wanted: Sequence[bool], inputs: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    is_nested = torch.is_grad_enabled()
    with torch.enable_grad(), torch._C._DisableAutocast():
        # Views, so that one tensor in several places has a gradient for each.
        inputs = [value.view_as(value) if isinstance(value, Tensor) else value for value in inputs]
        result = reference(*inputs)
        result, sources = result[0] if isinstance(result, tuple) else result, list(itertools.compress(inputs, wanted))
        found = iter(torch.autograd.grad(result, sources, gradient, create_graph=is_nested))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)


def refuse_derivatives(operator: Any, name: str, around: Around = contextlib.nullcontext) -> None:
    """Those of `torch.func` and of forward mode, for an operator with no reference."""

    def refuse(*inputs: Any) -> None:
        raise emmy.EmmyError(
            f"{name} has no derivative for torch.func or for a dual tensor. Wrap it in a `torch.autograd.Function` "
            "with `setup_context`, and `jvp` or `backward`. If its inputs are constants, pass their `.detach()`."
        )

    _divert(operator, lambda tensor: _has_tangent(tensor) or _is_tracked_by_func(tensor), refuse, around)


def _divert(
    operator: Any,
    is_special: Callable[[Tensor], bool],
    run: Callable[..., Any],
    around: Around = contextlib.nullcontext,
) -> None:
    """Takes calls on special tensors before the operator's own autograd kernel, which these keys outrank."""
    usual = torch.library.get_kernel(operator._opoverload, _AUTOGRAD_KEYS[0])

    def choose(keys: Any, *inputs: Any) -> Any:
        if is_transformed() and any(isinstance(value, Tensor) and is_special(value) for value in inputs):
            return run(*inputs)
        with around(inputs):
            return usual.call_boxed(keys, *inputs)

    for key in _AUTOGRAD_KEYS:
        operator._lib.impl(operator._name, choose, key, with_keyset=True)


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _is_tracked_by_func(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled() and torch._C._functorch.is_gradtrackingtensor(tensor)
