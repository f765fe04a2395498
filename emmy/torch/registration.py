"""Makes `torch.library` custom operators of functions that launch kernels."""

import contextlib
import inspect
import itertools
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

import emmy
from emmy.runtime.jit.gradients.calls import Resumption, run_and_save
from emmy.runtime.jit.options import situation
from emmy.runtime.memo import Memo
from emmy.torch.autodiff import is_traced, is_unobserved, refuse_derivatives, save_inputs, saved_inputs
from emmy.torch.tensors import REAL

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

    return _Operator(name, kernel, outputs, constants, parameters, count).operator


class _Operator:
    def __init__(
        self,
        name: str,
        kernel: emmy.Kernel,
        outputs: Callable[..., Any],
        constants: dict[str, Any],
        parameters: list[inspect.Parameter],
        count: int,
    ) -> None:
        self.name, self.kernel, self.outputs, self.constants = name, kernel, outputs, constants
        self.names, self.count = [parameter.name for parameter in parameters], count
        self.call = threading.local()  # between the autograd kernel and the ones that it runs
        self.unsaved: Memo[Hashable, None] = Memo(1024)
        arguments = ", ".join(f"{_schema_type(parameter)} {parameter.name}" for parameter in parameters[:count])
        schema = f"({arguments}) -> ({', '.join(['Tensor'] * (len(parameters) - count))})"
        self.operator = torch.library.custom_op(name, self._run, mutates_args=(), schema=schema)
        self.operator.register_fake(outputs)
        self.operator.register_autograd(self._backward, setup_context=self._save)
        refuse_derivatives(self.operator, name, around=self._recording)

        # The backward pass is an operator too, so that torch.compile traces it without deriving or running anything.
        schema = f"({arguments}, Tensor?[] emmy_cotangents, bool[] emmy_wanted) -> Tensor[]"
        self.vjp = torch.library.custom_op(f"{name}_emmy_vjp", self._vjp, mutates_args=(), schema=schema)
        self.vjp.register_fake(lambda *given: [it.new_empty(it.shape) for it in itertools.compress(given, given[-1])])

    @contextlib.contextmanager
    def _recording(self, inputs: Sequence[Any]) -> Iterator[None]:
        """Has an eager call save its loops' work.

        A tracer would have to know the tapes' shapes, and checkpointing's hooks must see the same tensors twice.
        """
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        is_own = torch.is_grad_enabled() and self.operator._backward_fn == self._backward
        is_watched = is_traced() or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        if is_own and not is_watched and all(type(it) in REAL for it in tensors):
            self.call.wanted = tuple(getattr(value, "requires_grad", False) for value in inputs)
        try:
            yield
        finally:
            vars(self.call).clear()

    def _results(self, inputs: Sequence[Any]) -> tuple[Any, Sequence[torch.Tensor]]:
        results = self.outputs(*inputs)
        return results, results if isinstance(results, tuple | list) else [results]

    def _run(self, *inputs: Any) -> Any:
        returned, results = self._results(inputs)
        given, wanted = (*map(_read_only, inputs), *results), getattr(self.call, "wanted", ())
        self.call.saved = self._run_and_save(given, wanted) if any(wanted) else None
        if self.call.saved is None:
            self.kernel(*given, **self.constants)
        return returned

    def _run_and_save(self, given: tuple[Any, ...], wanted: tuple[bool, ...]) -> tuple[Resumption, list[Any]] | None:
        key = situation(), wanted, *[(it.shape, it.dtype) if hasattr(it, "dtype") else it for it in given]
        if key in self.unsaved:  # to find that out again would cost more than the launch
            return None
        results = zip(self.names[self.count :], given[self.count :], strict=False)
        outputs = [name for name, it in results if it is not None and it.is_floating_point()]
        saved = run_and_save(self.kernel, given, self.constants, list(itertools.compress(self.names, wanted)), outputs)
        if saved is None:
            self.unsaved.remember(key, None)
        return saved

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.resumption, tapes = getattr(self.call, "saved", None) or (None, ())
        save_inputs(ctx, inputs, *tapes)

    def _backward(self, ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise emmy.EmmyError(
                f"the derived gradient of {self.name} has no gradient of its own. Leave out create_graph=True, or give "
                "the operator a backward pass in PyTorch with its `.register_autograd`."
            )
        inputs, tapes = saved_inputs(ctx)
        seeds = [_in_memory(it) if it is not None and it.is_floating_point() else None for it in cotangents]
        floats = [it for it in seeds if it is not None]
        if ctx.resumption and all(map(is_unobserved, floats)):
            inputs = [_in_memory(it) if isinstance(it, torch.Tensor) else it for it in inputs]
            found = iter(ctx.resumption.gradients((*inputs, *self._results(inputs)[1]), floats, tapes))
        else:
            found = iter(self.vjp(*inputs, seeds, list(ctx.needs_input_grad)))
        return tuple(next(found) if is_wanted else None for is_wanted in ctx.needs_input_grad)

    def _vjp(self, *given: Any) -> list[torch.Tensor]:
        *inputs, cotangents, wanted = given
        seeds, wrt = (
            dict(zip(self.names[self.count :], cotangents, strict=True)),
            itertools.compress(self.names, wanted),
        )
        arguments = *inputs, *self._results(inputs)[1]
        return list(emmy.vjp(self.kernel, *arguments, cotangents=seeds, wrt=list(wrt), **self.constants))


def _in_memory(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch may leave a tensor's zeros or its negation to whoever reads it."""
    return tensor.clone() if tensor._is_zerotensor() else tensor.resolve_neg()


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
