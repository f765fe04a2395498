"""Takes a program's calls one by one. Each goes to its rule, or else stays a call of PyTorch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

import emmy
from emmy.graph.ir.access import address, through_view
from emmy.graph.ir.index import Expr, Shape, Size, atom_of, axes, linear, steps_along
from emmy.graph.ir.nodes import Call, Graph, Input, Node, Pointwise, Product, Result, Write, beneath, home, in_order
from emmy.graph.writing.module import is_dense
from emmy.graph.writing.terms import tuple_text
from emmy.torch.lowering import indexing, movement, pointwise, products, reductions  # noqa: F401  (for their rules)
from emmy.torch.lowering.rules import RULES, TAKE_NARROW, Context, Unsupported, dtype_of, narrow_dtype_of
from emmy.torch.lowering.sizes import SYMBOLIC, HostNumber, Sizes
from emmy.torch.options import is_batch_invariant

_IMPORTS = {"torch": [], "emmy.torch.running": ["conform", "leaves", "reinterpret"]}
_ALREADY_CHECKED = {"aten._assert_tensor_metadata.default", "aten.sym_constrain_range_for_size.default"}
_UNMARKED_VIEWS = {"aten._unsafe_view.default"}
_ON_THE_HOST = {"aten._assert_scalar.default", "aten._assert_async.msg", "aten._assert_async.default"}
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)


@dataclass(eq=False)
class Value:
    """A tensor as PyTorch would have laid it out, or any other object that only the running program has."""

    node: Node
    strides: Shape = ()
    offset: Size = 0
    base: Value | None = None  # the tensor that it is a view of
    buffer: Node | None = None  # which holds it as PyTorch would, once that is needed
    obstacle: str | None = None  # why no kernel can take it

    @property
    def starts_its_memory(self) -> bool:
        return self.base is None and not isinstance(self.node, Input | Result)


class Lowering:
    def __init__(self, device: torch.device, is_training: bool = False, options: str = "") -> None:
        self.device, self.g, self.sizes, self._is_training = device, Context(), Sizes(), is_training
        self.g.is_batch_invariant = is_batch_invariant(options)
        self.inputs: list[Node] = []
        self.constants: list[Any] = []  # the last inputs: weights, and objects that have no Python literal
        self._constants: dict[Node, Any] = {}
        self._symbols: dict[str, str] = {}
        self._effects: list[Node] = []
        self._writes: dict[Node, Node] = {}
        self._reasons: dict[Node, tuple[str, str]] = {}
        self._facts: dict[int, tuple[Any, ...]] = {}
        self.fallbacks: dict[str, str] = {}
        self.live: list[Node] = []

    def input(self, name: str, example: Any) -> Any:
        """The examples are PyTorch's fake tensors and symbolic numbers."""
        place = f"{{{len(self.inputs)}}}"
        self._symbols |= dict(self._bindings(example, place))
        value = self._held(example, lambda shape, dtype: Input(shape, dtype, ()))
        value.node.name = name
        self.inputs.append(value.node)
        return self.sizes.number(example) if isinstance(example, (*SYMBOLIC, int, float)) else value

    def constant(self, name: str, thing: Any) -> Value:
        value = self._held(thing, lambda shape, dtype: Input(shape, dtype, ()))
        value.node.name = name
        self._constants[value.node] = thing
        return value

    def literal(self, tensor: Tensor) -> Value:
        """A tensor that never changes. One number becomes a constant, wherever it lies."""
        value, dtype = self.constant("constant", tensor), dtype_of(tensor.dtype)
        if tensor.numel() == 1 and dtype is not None and not tensor.is_meta:
            with _disable_current_modes():
                value.node, value.obstacle = self.g.constant(tensor.item(), dtype, tuple(tensor.shape)), None
        value.buffer = value.buffer if value.obstacle or tensor.device != self.device else None  # each run gets its own
        return value

    def call(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], example: Any, scope: str = "") -> Any:
        name = _name_of(target)
        if name in _ALREADY_CHECKED:
            return None
        if isinstance(example, (*SYMBOLIC, int, float)) and self.sizes.is_bound(example):
            return self.sizes.number(example)
        self.g.name = scope or name.split(".")[1 if name.count(".") > 1 else -1].strip("_")
        try:
            return self._lowered(target, name, args, kwargs, example)
        except Unsupported as reason:
            return self._foreign(target, name, args, kwargs, example, str(reason))

    def write(self, target: Value, value: Value) -> None:
        """Overwrites an input, once all else is done."""
        if obstacle := target.obstacle or value.obstacle:
            self._foreign(torch.ops.aten.copy_.default, "aten.copy_.default", (target, value), {}, None, obstacle)
            return
        node = self.g.broadcast(self.g.cast(value.node, target.node.dtype), target.node.shape)
        self._writes[target.node] = node

    def as_it_lies(self, value: Any) -> Any:
        """The same tensor with whatever strides spare it a copy, for an output whose strides nobody relies on."""
        if not isinstance(value, Value) or value.obstacle or 0 in value.node.shape:
            return value
        node, index = through_view(value.node, own := axes(value.node.shape))
        steps, offset = linear(place := address(node, index))
        if isinstance(home(node), Input | Result) or not steps.keys() <= {*map(atom_of, own)}:
            return value
        home(node).is_claimed = True
        return Value(value.node, steps_along(place, own), offset, Value(node, buffer=node))

    def finish(self, outputs: Sequence[Any]) -> Graph:
        g, nodes = self.g, list[Node]()
        returned = f"[{', '.join(self._text(output, nodes) for output in outputs)}]"
        g.name = "indices_in_range"
        if g.checks:
            fine = g.claim(functools.reduce(lambda x, y: g.apply("and", emmy.bool, x, y), g.checks), ())
            self._effects.append(
                g.fresh(Call((), None, (fine,), 'torch._assert_async({}, "index out of range")', True))
            )
        for target, node in self._writes.items():
            g.name = target.name
            self._effects += [g.fresh(Write(target.shape, target.dtype, (target, node)))] * (0 not in target.shape)
        live = in_order([*self._effects, *nodes])
        self.fallbacks = dict(self._reasons[node] for node in live if node in self._reasons)
        self.live = live
        device = f'torch.empty(0, device="{self.device}")'
        used = set(live)
        self.constants = [thing for node, thing in self._constants.items() if node in used]
        inputs = self.inputs + [node for node in self._constants if node in used]
        return Graph(inputs, self._symbols, self._effects, nodes, returned, _IMPORTS, device)

    def _describe(self, tensor: Tensor) -> tuple[Any, ...]:
        """Its shape, dtype, strides and offset, and why no kernel can take it."""
        if (facts := self._facts.get(id(tensor))) is None:
            dtype, obstacle = dtype_of(tensor.dtype), None
            if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg() or tensor.is_conj():
                return (), None, (), 0, "a tensor is not plain strided memory"
            if dtype is None or tensor.device != self.device:
                obstacle = f"a tensor is {tensor.dtype}" if dtype is None else f"a tensor is on {tensor.device}"
            shape, strides = self.sizes.shape(tensor.shape), self.sizes.shape(tensor.stride())
            offset = self.sizes.number(tensor.storage_offset())
            dtype = (dtype or narrow_dtype_of(tensor.dtype)) if tensor.device == self.device else None
            facts = self._facts[id(tensor)] = shape, dtype, strides, offset, obstacle, tensor
        return facts[:5]

    def _held(self, example: Any, make: Callable[[Shape, Any], Node]) -> Value:
        """A value that comes from outside."""
        facts = self._describe(example) if isinstance(example, Tensor) else ((), None, (), 0, "it takes an object")
        shape, dtype, strides, offset, obstacle = facts
        node = make(shape, dtype)
        node.strides, node.is_claimed = strides, True
        return Value(node, strides, offset, None, node, obstacle)

    def _bindings(self, example: Any, text: str) -> list[tuple[str, str]]:
        """The new symbols that it gives a value, each with that value as Python."""
        places = [(example, text)]
        if isinstance(example, Tensor) and example.layout is torch.strided and not example.is_nested:
            places = [(length, f"{text}.shape[{axis}]") for axis, length in enumerate(example.shape)]
            places += [(step, f"{text}.stride({axis})") for axis, step in enumerate(example.stride())]
            places.append((example.storage_offset(), f"{text}.storage_offset()"))
        return [(name, place) for number, place in places if (name := self.sizes.binds(number))]

    def _lowered(self, target: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], example: Any) -> Any:
        g, examples = self.g, example if isinstance(example, tuple | list) else [example]
        if name not in RULES:
            raise Unsupported("it draws random numbers" if _is_random(target) else "it has no lowering")
        arguments = _nodes_in(args, takes_narrow=name in TAKE_NARROW)
        keywords = {key: _nodes_in(value) for key, value in kwargs.items()}
        if not all(
            self.sizes.is_bound(length) for one in examples if id(one) not in self._facts for length in one.shape
        ):
            raise Unsupported("its result's shape depends on values")
        facts = [self._describe(one) for one in examples]
        if obstacle := next((one[4] for one in facts if one[4]), None) or (
            kwargs.get("pin_memory") and "it pins memory"
        ):
            raise Unsupported(obstacle)
        g.shapes, g.dtypes, g.arguments = [one[0] for one in facts], [one[1] for one in facts], args
        if all(0 in shape for shape in g.shapes):
            nodes = [g.constant(0, dtype, shape) for shape, dtype in zip(g.shapes, g.dtypes, strict=True)]
        else:
            nodes = RULES[name](g, *arguments, **keywords)
        base = (args[0].base or args[0]) if _is_view(target, name) else None
        values = []
        for node, (shape, dtype, strides, offset, _) in zip(
            nodes if isinstance(nodes, list) else [nodes], facts, strict=True
        ):
            # A backward pass works some values out again. They must be the forward pass's, whichever that stored.
            is_rounded = self._is_training and isinstance(node, Pointwise) and node.operation != "cast"
            # And what is fused, and so not rounded, may change with the batch.
            if (is_rounded or (g.is_batch_invariant and _is_computed(node))) and node.dtype.is_float:
                node = g.cast(node, emmy.f32)
            node = g.cast(node, dtype)
            assert len(node.shape) <= len(shape), f"{name} gave {node} for {shape}"
            node = node if node.shape == shape else g.broadcast(node, shape)  # lengths may be equal, but spelt apart
            values.append(Value(node, strides, offset, base))
        return values if examples is example else values[0]

    def _foreign(
        self, target: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], example: Any, reason: str
    ) -> Any:
        operands: list[Node] = []
        if isinstance(target, torch._ops.OpOverload | torch._ops.HigherOrderOperator):
            callee = f"torch.ops.{name}"
        else:
            callee = self._text(target, operands)
        texts = [self._text(one, operands) for one in args]
        texts += [f"{key}={self._text(one, operands)}" for key, one in kwargs.items()]
        examples, structure = pytree.tree_flatten(example)
        text = f"{callee}({', '.join(texts)})"
        text = text if structure.is_leaf() else f"leaves({text}){'[0]' * (len(examples) == 1)}"
        call = self.g.fresh(Call((), None, tuple(operands), text, is_foreign=True))
        if name not in _ON_THE_HOST:
            self._reasons[call] = name, reason
        results = [self._result(call, one) for one in (() if example is None else examples)]
        if (
            not results
            or _is_random(target)
            or not isinstance(target, torch._ops.OpOverload)
            or target._schema.is_mutable
        ):
            self._effects.append(call)
        return pytree.tree_unflatten(results, structure) if results else None

    def _result(self, call: Call, example: Any) -> Any:
        lines = [f"{symbol} = {value}" for symbol, value in self._bindings(example, "{0}")]
        value = self._held(example, lambda shape, dtype: self.g.fresh(Result(shape, dtype, (call,), is_handed=False)))
        result = value.node
        assert isinstance(result, Result)
        self._effects += [result] * bool(lines)
        # PyTorch's fake tensors are now and then wrong about strides.
        result.then = *lines, *[f"{{0}} = conform({{0}}, {tuple_text(value.strides)})"] * (result.dtype is not None)
        call.results.append(result)
        return self.sizes.number(example) if isinstance(example, SYMBOLIC) and self.sizes.is_bound(example) else value

    def _text(self, x: Any, operands: list[Node]) -> str:
        """A format for Python that gives it. The nodes that it needs join `operands`."""
        if isinstance(x, HostNumber):
            return x.text
        if isinstance(x, list | tuple):
            items = [self._text(item, operands) for item in x]
            return f"[{', '.join(items)}]" if isinstance(x, list) else tuple_text(items)
        if isinstance(x, dict):
            return f"dict({self._text(list(x.items()), operands)})"
        if isinstance(x, torch.device):
            return f'torch.device("{x}")'
        if isinstance(x, float) and not math.isfinite(x):
            return f'float("{x}")'
        if x is None or isinstance(x, (bool, int, float, str, Expr, *_ENUMS)):
            return repr(x).replace("{", "{{").replace("}", "}}")
        return self._exposed(x if isinstance(x, Value) else self.constant("constant", x), operands)

    def _exposed(self, value: Value, operands: list[Node]) -> str:
        """With PyTorch's strides, and sharing memory where PyTorch's tensors would."""
        root = value.base or value
        if root.buffer is None:
            root.buffer = self.g.claim(root.node, root.strides)
        buffer, shape = root.buffer, value.node.shape
        operands.append(buffer)
        place = f"{{{len(operands) - 1}}}"
        is_foreign = isinstance(home(buffer), Input) or (isinstance(buffer, Result) and not buffer.is_handed)
        if value is root and (is_foreign or (buffer.shape == shape and is_dense(buffer))):
            return place
        shift = value.offset - root.offset
        facts = [place, tuple_text(shape), tuple_text(value.strides), *[str(shift)] * (shift != 0)]
        return f"reinterpret({', '.join(facts)})"


def _nodes_in(x: Any, takes_narrow: bool = False) -> Any:
    if isinstance(x, Value):
        if x.obstacle and not (takes_narrow and x.node.dtype is not None):
            raise Unsupported(x.obstacle)
        return x.node
    is_list = isinstance(x, list | tuple) and not isinstance(x, HostNumber)
    return [_nodes_in(item, takes_narrow) for item in x] if is_list else x


@functools.cache
def _name_of(target: Any) -> str:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(target) if isinstance(target, torch._ops.OpOverload) else getattr(target, "__name__", str(target))


def _is_view(target: Any, name: str) -> bool:
    return target.is_view or name in _UNMARKED_VIEWS


def _is_computed(node: Node) -> bool:
    node = beneath(node)
    return isinstance(node, Product) or (isinstance(node, Pointwise) and node.operation != "cast")


def _is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
