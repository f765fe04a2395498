"""Lowers a record. A change in place becomes a new value of the tensor, and of all that shares its memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from emmy.graph.ir.access import through_view
from emmy.graph.ir.index import axes
from emmy.graph.ir.nodes import Input, Node
from emmy.torch.capture.recorder import ASSIGN, LITERAL, Name, Recorder, Step, mapped
from emmy.torch.lowering.core import Lowering, Value
from emmy.torch.lowering.rules import Unsupported
from emmy.torch.lowering.sizes import SYMBOLIC


@dataclass(eq=False)
class _Tensor:
    value: Value
    origin: tuple[_Tensor, Step, int] | None = None  # of a view: its source, and which result of which step it is
    version: int = 0  # of its memory, when `value` was worked out

    @property
    def root(self) -> _Tensor:
        return self.origin[0].root if self.origin else self


class Lowered:
    def __init__(self, recorder: Recorder, lowering: Lowering, names: dict[int, str]) -> None:
        """`names` has the names of the tensors that were there before, by their identities."""
        self._recorder, self._lowering, self._names = recorder, lowering, names
        self._tensors: dict[Name, _Tensor] = {}
        self._inputs: dict[_Tensor, Value] = {}
        self._writable: set[_Tensor] = set()

    def input(self, title: str, fake: Tensor, is_writable: bool) -> None:
        tensor = self._tensors[self._recorder.name(fake)] = _Tensor(self._lowering.input(title, fake))
        self._inputs[tensor] = tensor.value
        self._writable |= {tensor} if is_writable else set()

    def outputs(self, results: Sequence[Any]) -> list[Any]:
        """Lowers every call, and gives the values of these tensors and numbers."""
        for fragment, inputs, outputs, scope in self._recorder.uses:
            local = dict(zip(fragment.inputs, map(self._find, inputs), strict=True))
            for step in fragment.steps:
                self._lower(step, local, scope)
            for old, new in zip(fragment.outputs, outputs, strict=True):
                self._tensors[new] = local.get(old) or self._find(old)
        for tensor, before in self._inputs.items():
            if tensor.version and tensor not in self._writable:
                raise Unsupported(f"it changes `{before.node.name}` in place")
            if tensor.version:
                self._lowering.write(before, tensor.value)
        return self._values(mapped(self._recorder.name, Tensor, list(results)), {})

    def _find(self, name: Name) -> _Tensor:
        if name not in self._tensors:
            real = self._recorder.real[name]
            tensor = self._tensors[name] = _Tensor(self._lowering.constant(self._names.get(id(real), "constant"), real))
            self._inputs[tensor] = tensor.value
        return self._tensors[name]

    def _values(self, x: Any, local: dict[Name, _Tensor]) -> Any:
        def value(one: Any) -> Any:
            if isinstance(one, Name):
                return self._read(local.get(one) or self._find(one))
            return self._lowering.sizes.number(one)

        return mapped(value, (Name, *SYMBOLIC), x)

    def _lower(self, step: Step, local: dict[Name, _Tensor], scope: str) -> None:
        first = step.args[0] if step.args else None
        source = (local.get(first) or self._find(first)) if isinstance(first, Name) else None
        if step.target is ASSIGN:
            assert source is not None
            return self._assign(source, self._values(step.args[1], local))
        if step.target is LITERAL:
            values = self._lowering.literal(step.args[0].tensor)
        else:
            kwargs = {key: self._values(one, local) for key, one in step.kwargs.items()}
            values = self._lowering.call(step.target, self._values(step.args, local), kwargs, step.example, scope)
        for number, name in enumerate(step.results):
            if name is not None:
                value = values[number] if isinstance(values, tuple | list) else values
                local[name] = _Tensor(value)
                if source is not None and (value.base is not None or step.target.is_view):
                    local[name] = _Tensor(value, (source, step, number), source.root.version)

    def _viewed(self, tensor: _Tensor, root: Value) -> Value:
        """The same view of another value."""
        if tensor.origin is None:
            return root
        source, step, number = tensor.origin
        args = [self._viewed(source, root), *self._values(step.args[1:], {})]
        values = self._lowering.call(step.target, args, step.kwargs, step.example)
        return values[number] if isinstance(values, tuple | list) else values

    def _read(self, tensor: _Tensor) -> Value:
        if tensor.origin and tensor.version != (root := tensor.root).version:
            tensor.value, tensor.version = self._viewed(tensor, root.value), root.version
        return tensor.value

    def _assign(self, tensor: _Tensor, new: Value) -> None:
        g, root = self._lowering.g, tensor.root
        if obstacle := new.obstacle or root.value.obstacle or tensor.value.obstacle:
            raise Unsupported(f"it changes a tensor in place where {obstacle}")
        old, node = root.value.node, g.cast(new.node, root.value.node.dtype)
        if tensor.origin:
            stand_in: Node = Input(old.shape, old.dtype, ())
            part = self._viewed(tensor, Value(stand_in, root.value.strides)).node
            source, index = through_view(part, axes(part.shape))
            if source is not stand_in and 0 not in part.shape:
                raise Unsupported("it changes a tensor through a view that has no lowering")
            is_whole = part.size == old.size and g.reshape(stand_in, part.shape) is part
            node = g.reshape(node, old.shape) if is_whole else g.scatter(old, index, node)
        root.value, root.version = replace(root.value, node=node, buffer=None), root.version + 1
