"""Makes `torch.library` custom operators of functions that launch kernels."""

import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

import emmy
from emmy.torch.autodiff import refuse_derivatives

_SCALARS = {"int": "SymInt", "float": "float", "bool": "bool"}


def register(name: str, kernel: emmy.Kernel, outputs: Callable[..., Any], /, **constants: Any) -> Any:
    """Makes a kernel the custom operator `name`, such as "mine::scale", and returns that.

    `outputs(*inputs)` is the shape function: it allocates the result, a tensor or a tuple of them. The operator runs
    `kernel(*inputs, *results, **constants)`. Annotate a scalar parameter of the kernel as `int`, `float` or `bool`.
    Its backward pass is derived by `emmy.vjp`, unless you give it one with `.register_autograd`.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII)):
        raise emmy.EmmyError(f"{name!r} is not an operator's name. Give it a namespace, as in 'mine::scale'.")
    if not isinstance(kernel, emmy.Kernel):
        raise emmy.EmmyError(f"{kernel!r} is not a kernel. Decorate it with @emmy.kernel.")
    parameters, count = _positional(kernel.function), len(_positional(outputs))
    if not 0 < count < len(parameters):
        raise emmy.EmmyError(
            f"the shape function takes {count} arguments and {kernel.__name__} takes {len(parameters)}. "
            "It must take the kernel's inputs, which come before the kernel's outputs."
        )

    def run(*inputs: Any) -> Any:
        results = outputs(*inputs)
        kernel(*map(_read_only, inputs), *(results if isinstance(results, tuple | list) else [results]), **constants)
        return results

    arguments = ", ".join(f"{_schema_type(parameter)} {parameter.name}" for parameter in parameters[:count])
    returned = ", ".join(["Tensor"] * (len(parameters) - count))
    operator = torch.library.custom_op(name, run, mutates_args=(), schema=f"({arguments}) -> ({returned})")
    operator.register_fake(outputs)
    refuse_derivatives(operator, name)

    def gradients(inputs: Sequence[Any], cotangents: Sequence[torch.Tensor | None], wanted: Sequence[bool]) -> Any:
        results, names = outputs(*inputs), [parameter.name for parameter in parameters]
        results = results if isinstance(results, tuple | list) else [results]
        seeds, wrt = dict(zip(names[count:], cotangents, strict=True)), list(itertools.compress(names, wanted))
        return list(emmy.vjp(kernel, *inputs, *results, cotangents=seeds, wrt=wrt, **constants))

    _differentiate(operator, name, arguments, gradients)
    return operator


def _differentiate(operator: Any, name: str, arguments: str, gradients: Callable[..., Any]) -> None:
    """The backward pass is an operator too, so that torch.compile traces it without deriving or running anything."""
    schema = f"({arguments}, Tensor?[] emmy_cotangents, bool[] emmy_wanted) -> Tensor[]"
    derived = torch.library.custom_op(
        f"{name}_emmy_vjp", lambda *given: gradients(given[:-2], *given[-2:]), mutates_args=(), schema=schema
    )
    derived.register_fake(lambda *given: [it.new_empty(it.shape) for it in itertools.compress(given, given[-1])])

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*(value if isinstance(value, torch.Tensor) else None for value in inputs))
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in inputs]

    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise emmy.EmmyError(
                f"the derived gradient of {name} has no gradient of its own. Leave out create_graph=True, or give the "
                "operator a backward pass in PyTorch with its `.register_autograd`."
            )
        inputs = [
            other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)
        ]
        seeds = [it if it is not None and it.is_floating_point() else None for it in cotangents]
        found = iter(derived(*inputs, seeds, list(ctx.needs_input_grad)))
        return tuple(next(found) if is_wanted else None for is_wanted in ctx.needs_input_grad)

    operator.register_autograd(backward, setup_context=save)


def _positional(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise emmy.EmmyError(f"{function!r} has no signature. Write `lambda x: torch.empty_like(x)`.") from None
    return [one for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]


def _schema_type(parameter: inspect.Parameter) -> str:
    return _SCALARS.get(getattr(parameter.annotation, "__name__", parameter.annotation), "Tensor?")


def _read_only(value: Any) -> Any:
    """torch.compile takes the operator's word that it writes no input, so a kernel that does is refused."""
    if not isinstance(value, torch.Tensor):
        return value
    view = emmy.view(value)
    view.writable = False
    return view
