"""Records the ATen calls that Python makes on fake tensors.

Symbolic shapes make each call slow to work out. So a call of a PyTorch function that is like an earlier one reuses that
one's record, and only a model's first layers cost much. The Python of every layer still runs.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from emmy.torch import sdpa
from emmy.torch.lowering.decompositions import decompositions
from emmy.torch.lowering.rules import RULES, Unsupported
from emmy.torch.lowering.sizes import SYMBOLIC
from emmy.torch.marks import recording

aten = torch.ops.aten
ASSIGN, LITERAL = "assign", "literal"  # steps that are no operator's
_OF_LAYOUTS = {"size", "stride", "storage_offset", "numel", "dim"}
_READ_VALUES = {"tolist", "numpy", "__array__", "data_ptr", "untyped_storage"}


@dataclass(eq=False)
class Name:
    """Stands for a tensor. `example` has its shape and strides, and `layout` is equal where those are."""

    example: Tensor
    layout: Any


@dataclass
class Literal:
    """A tensor that Python made from numbers."""

    tensor: Tensor


class Step(NamedTuple):
    target: Any
    args: Any  # with names for the tensors
    kwargs: dict[str, Any]
    example: Any
    results: list[Name | None]


@dataclass(eq=False)
class Fragment:
    """What one call of a PyTorch function came down to."""

    inputs: list[Name]
    steps: list[Step] = field(default_factory=list)
    outputs: list[Name] = field(default_factory=list)
    container: type | None = None  # of the outputs, where it did not return one tensor


class Use(NamedTuple):
    fragment: Fragment
    inputs: list[Name]
    outputs: list[Name]
    scope: str


class Recorder:
    def __init__(self, fake_mode: FakeTensorMode, scopes: dict[int, str]) -> None:
        """`scopes` has the name of each module, by its identity."""
        self.fake_mode, self._scopes = fake_mode, scopes
        self.uses: list[Use] = []
        self.real: dict[Name, Tensor] = {}  # the tensors that were there before, such as weights
        self._names: dict[int, tuple[Tensor, Name]] = {}
        self._layouts: dict[Any, int] = {}
        self._fragments: dict[Any, Fragment] = {}
        self._open: Fragment | None = None
        self._operators = _Operators(self)

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = recording.set(True)
        try:
            # Without Python's dispatcher, some operators fix a symbolic length, or refuse it.
            with (
                torch.inference_mode(False), torch.no_grad(), enable_python_dispatcher(),
                self.fake_mode, self._operators, _Functions(self),
            ):  # fmt: skip
                yield
        finally:
            recording.reset(token)

    def name(self, tensor: Tensor) -> Name:
        if id(tensor) not in self._names:
            if isinstance(tensor, FakeTensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                raise Unsupported("it made a tensor in a way that cannot be recorded")
            self.real[self.define(tensor)] = tensor
        return self._names[id(tensor)][1]

    def define(self, tensor: Tensor, like: Name | None = None) -> Name:
        if like is None:
            lengths = *tensor.shape, None, *tensor.stride(), tensor.storage_offset()
            facts = tensor.dtype, tensor.device, *(n.node.expr if isinstance(n, SYMBOLIC) else n for n in lengths)
            like = Name(tensor, self._layouts.setdefault(facts, len(self._layouts)))
        self._names[id(tensor)] = tensor, (name := Name(like.example, like.layout))
        return name

    def function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is sdpa.stock:
            function = sdpa.scaled_dot_product_attention
        tensors: dict[int, Tensor] = {}
        try:
            key = (
                function,
                self._key(args, tensors),
                self._key(tuple(kwargs.items()), tensors),
                torch.is_autocast_enabled(),
            )
            known = self._fragments.get(key)
        except (Unsupported, TypeError):  # its operators are recorded one by one
            return function(*args, **kwargs)
        inputs = [self.name(tensor) for tensor in tensors.values()]
        if known is not None:
            return self._repeat(known, inputs, list(tensors.values()))
        self._open = fragment = Fragment(inputs)
        try:
            result = function(*args, **kwargs)
        finally:
            self._open = None
        results = list(result) if isinstance(result, tuple | list) else [result] * (result is not None)
        fragment.container = type(result) if not isinstance(result, Tensor) else None
        fragment.outputs = [self.name(one) for one in results if isinstance(one, Tensor)]
        if fragment.steps:
            self.uses.append(Use(fragment, inputs, fragment.outputs, self._scope()))
        # A fake tensor with a known value can be read by Python, and its copy could not.
        if all(
            isinstance(one, Tensor) and getattr(one, "constant", None) is None for one in (*results, *tensors.values())
        ):
            is_made = all(name in inputs or name not in self.real for name in fragment.outputs)
            if is_made and all(step.target is not LITERAL for step in fragment.steps):
                self._fragments[key] = fragment
        return result

    def _repeat(self, fragment: Fragment, inputs: list[Name], tensors: list[Tensor]) -> Any:
        results = []
        for name in fragment.outputs:
            if name in fragment.inputs:
                results.append(tensors[fragment.inputs.index(name)])
                continue
            with no_dispatch(), in_kernel_invocation_manager(self.fake_mode):
                results.append(FakeTensor(self.fake_mode, name.example, name.example.fake_device))
            self.define(results[-1], like=name)
        if fragment.steps:
            self.uses.append(Use(fragment, inputs, [*map(self.name, results)], self._scope()))
        return results[0] if fragment.container is None else fragment.container(*[results][: len(results)])

    def _key(self, x: Any, tensors: dict[int, Tensor]) -> Any:
        if isinstance(x, Tensor):
            layout = self.name(x).layout
            tensors.setdefault(id(x), x)
            return Tensor, layout, list(tensors).index(id(x))
        if isinstance(x, tuple | list):
            return type(x), *[self._key(item, tensors) for item in x]
        if isinstance(x, slice):
            return slice, self._key((x.start, x.stop, x.step), tensors)
        return type(x), x.node.expr if isinstance(x, SYMBOLIC) else repr(x) if isinstance(x, float) else x

    def _scope(self) -> str:
        frame: Any = sys._getframe(3)
        while frame is not None:
            if frame.f_code.co_name == "forward" and (scope := self._scopes.get(id(frame.f_locals.get("self")))):
                return scope
            frame = frame.f_back
        return ""

    def operator(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if target is aten.lift_fresh.default:
            return self._note(LITERAL, (Literal(args[0]),), {}, target(*args))
        if target._schema.is_mutable:
            return self._assignment(target, args, kwargs)
        if str(target) not in RULES:
            with self._operators:
                result = decompositions().get(target, target.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        with enable_python_dispatcher():  # which a dispatch mode has switched off
            result = (_grouped_result if target is aten._grouped_mm.default else target)(*args, **kwargs)
        has_tensors = isinstance(result, Tensor) or (
            isinstance(result, tuple | list) and any(map(torch.is_tensor, result))
        )
        return self._note(target, args, kwargs, result) if has_tensors or not target._schema.returns else result

    def _assignment(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        namespace, name, overload = str(target).split(".")
        pure = getattr(getattr(getattr(torch.ops, namespace), name[:-1], None), overload, None)
        if pure is None or not name.endswith("_") or torch.Tag.inplace_view in target.tags or pure._schema.is_mutable:
            raise Unsupported(f"it calls {target}, which changes a tensor in a way that cannot be recorded")
        self._note(ASSIGN, (args[0], self.operator(pure, args, kwargs)), {}, None)
        self.fake_mode.invalidate_written_to_constants(
            target, [x for x in args if isinstance(x, FakeTensor)], args, kwargs
        )
        return args[0]

    def _note(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        args, kwargs = (
            mapped(self.name, Tensor, args),
            {key: mapped(self.name, Tensor, it) for key, it in kwargs.items()},
        )
        results = result if isinstance(result, tuple | list) else [result]
        if any(id(one) in self._names for one in results):  # it is a new value all the same
            result = mapped(aten.alias.default, Tensor, result)
            results = result if isinstance(result, tuple | list) else [result]
        step = Step(
            target, args, kwargs, result, [self.define(one) if isinstance(one, Tensor) else None for one in results]
        )
        if self._open is None:
            names = [name for name in step.results if name]
            self.uses.append(Use(Fragment([], [step], names), [], names, self._scope()))
        else:
            self._open.steps.append(step)
        return result


def mapped(function: Callable[[Any], Any], kinds: Any, x: Any) -> Any:
    """Through lists and tuples."""
    if isinstance(x, tuple | list):
        items = [mapped(function, kinds, item) for item in x]
        return items if isinstance(x, list) else tuple(items)
    return function(x) if isinstance(x, kinds) else x


def _grouped_result(a: Tensor, b: Tensor, offs: Tensor | None = None, *rest: Any, **keywords: Any) -> Tensor:
    """PyTorch's own fake refuses f16, which its real operator takes."""
    if a.ndim == 2 and b.ndim == 3 and not any(rest) and not any(keywords.values()):
        return aten.new_empty.default(a, (a.shape[0], b.shape[2]))
    return aten._grouped_mm.default(a, b, offs, *rest, **keywords)


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return function(*args)
        if name in _READ_VALUES:
            raise Unsupported(f"its Python calls a tensor's .{name}()")
        return self._recorder.function(function, args, kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, target: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if target.namespace == "prim" or target._opname.startswith(("sym_", "is_")) or target._opname in _OF_LAYOUTS:
            return target(*args, **kwargs or {})
        return self._recorder.operator(target, args, kwargs or {})
