"""Finds a head and its cross-entropy in Dynamo's graph, and makes them one operator.

Logits that the graph returns become `Logits`, which are made outside it. A head whose logits have any other use stays.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from emmy.torch import losses
from emmy.torch.logits import Head, deferred
from emmy.torch.losses import Criterion, Curve
from emmy.torch.tensors import FLOATS, fault

Run = Callable[..., Any]
_LINEARS = functional.linear, torch.ops.emmy.linear.default
_CASTS, _RESHAPES = {"float", "to", "contiguous", "clone"}, {"view", "reshape", "flatten"}
_QUESTIONS = {"size", "dim", "numel", "stride"}
_SPELLINGS = {"truediv": "div", "true_divide": "div"}


class _Derived(NamedTuple):
    """How a value follows from a head's result."""

    steps: tuple[fx.Node, ...] = ()
    curve: Curve = Curve()
    slices: tuple[Any, ...] = ()  # indices that pick rows, and so can be applied to the head's input
    is_reshaped: bool = False


class _Returned(NamedTuple):
    """A head whose logits the graph returned."""

    operands: list[int | None]  # their places among the inputs and then the results
    dtype: torch.dtype
    options: str
    steps: dict[int, list[Run]]  # for each of those results


def fuse_losses(module: fx.GraphModule, options: str) -> Callable[[Run], Run]:
    """Changes the graph, and gives a wrapper with which its compiled function returns what it did before."""
    graph, returned = module.graph, list[_Returned]()
    count = len(graph.output_node().args[0])  # type: ignore[arg-type]
    if not graph.find_nodes(op="call_function", target=functional.cross_entropy):
        return lambda run: run
    for node in list(graph.nodes):
        if (operands := _operands_of(node)) and (derived := _derived_from(node)):
            own = node.args[3] if node.target is _LINEARS[1] else ""
            _fuse(node, operands, derived, own)
            returned += filter(None, [_take_from_results(node, operands, derived, own or options)])
    module.recompile()
    return lambda run: functools.partial(_with_logits, run, returned, count) if returned else run


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _name(node: fx.Node) -> str:
    """Of a tensor's method, or of the same as PyTorch's or Python's function."""
    name = str(getattr(node.target, "__name__", node.target))
    is_known = node.op == "call_method" or node.target in (getattr(it, name, None) for it in (torch, operator))
    return _SPELLINGS.get(name, name) if is_known else ""


def _operands_of(node: fx.Node) -> list[Any] | None:
    """x, the weight and the bias, if it is a linear layer with a gradient. A product's weight is transposed."""
    if not (node.target in _LINEARS or _name(node) == "matmul") or node.kwargs or not _example(node).requires_grad:
        return None
    operands = [*node.args, None][:3]
    _, weight, bias = examples = [*map(_example, operands)]
    if any(it is not None and fault(it, FLOATS) for it in examples) or weight.ndim != 2 or 0 in weight.shape:
        return None
    return operands if bias is None or bias.shape == weight.shape[:1] else None


def _derived_from(head: fx.Node) -> dict[fx.Node, _Derived] | None:
    """All that holds its logits. None unless those go to cross-entropies, and otherwise only out of the graph."""
    found, pending, has_loss = {head: _Derived()}, [head], False
    while pending:
        for user in (node := pending.pop()).users:
            if user.op == "output":  # its steps are repeated outside, where the graph's lengths are not known
                if any(len(step.all_input_nodes) > 1 for step in found[node].steps):
                    return None
            elif user.target is functional.cross_entropy:
                criterion, has_loss = Criterion(*user.args, **user.kwargs), True
                if criterion.input is not node or criterion.fault(_example(node), _example(criterion.target)):
                    return None
            elif _name(user) not in _QUESTIONS:
                if (derived := _after(found[node], node, user)) is None:
                    return None
                found[user] = derived._replace(steps=(*derived.steps, user))
                pending.append(user)
    return found if has_loss else None


def _after(derived: _Derived, node: fx.Node, user: fx.Node) -> _Derived | None:
    name, before, after = _name(user), _example(node), _example(user)
    if not (isinstance(after, Tensor) and after.requires_grad and after.ndim and after.shape[-1] == before.shape[-1]):
        return None
    if after.device != before.device or after.dtype not in (before.dtype, torch.float32):
        return None
    first, *others = user.args[::-1] if name == "mul" and user.args[-1] is node else user.args or [None]
    if first is not node:
        return None
    if name in _CASTS or name in _RESHAPES:
        return derived._replace(is_reshaped=derived.is_reshaped or name in _RESHAPES)
    if name == "getitem":
        is_fine = not derived.is_reshaped and _picks_rows(others[0], before.ndim)
        return derived._replace(slices=(*derived.slices, others[0])) if is_fine else None
    curve = None if user.kwargs else derived.curve.then(name, *others)
    return curve and derived._replace(curve=curve)


def _picks_rows(index: Any, rank: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is ... or type(part) is int or (type(part) is slice and _is_constant(part)) for part in parts):
        return False
    return parts[-1] in (slice(None), ...) or (... not in parts and len(parts) < rank)


def _is_constant(part: slice) -> bool:
    return all(isinstance(it, int | None) for it in (part.start, part.stop, part.step))


def _fuse(head: fx.Node, operands: list[Any], derived: dict[fx.Node, _Derived], options: str) -> None:
    """The head's own nodes stay, for questions about shapes, and AOTAutograd drops them."""
    graph, dtype = head.graph, _example(head).dtype
    with graph.inserting_before(head):  # a copy, as the input may be changed in place before the loss
        operands[0] = graph.call_method("to", (operands[0], dtype), {"copy": True})
        if _name(head) == "matmul":
            operands[1] = graph.call_method("t", (operands[1],))
        weight = graph.call_method("to", (operands[1], dtype))
    for node, (_, curve, slices, _) in derived.items():
        for loss in [user for user in node.users if user.target is functional.cross_entropy]:
            criterion = Criterion(*loss.args, **loss.kwargs)
            with graph.inserting_before(loss):
                x = functools.reduce(lambda x, at: graph.call_function(operator.getitem, (x, at)), slices, operands[0])
            settings = *curve, criterion.ignore_index, criterion.reduction, _example(loss).dtype, options
            loss.target, loss.kwargs = losses.cross_entropy, {}
            loss.args = x, weight, operands[2], criterion.target, *settings


def _take_from_results(
    head: fx.Node, operands: list[Any], derived: dict[fx.Node, _Derived], options: str
) -> _Returned | None:
    """The graph returns None for its logits, and at the end those operands that are not among its inputs."""
    output, inputs = head.graph.output_node(), head.graph.find_nodes(op="placeholder")
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    steps = {place: [*map(_repeated, derived[node].steps)] for place, node in enumerate(results) if node in derived}
    if not steps:
        return None
    results = [None if node in derived else node for node in results]
    results += [node for node in operands if node is not None and node not in inputs]
    output.args = (tuple(results),)
    places = [node and [*inputs, *results].index(node) for node in operands]
    return _Returned(places, _example(head).dtype, options, steps)


def _repeated(node: fx.Node) -> Run:
    """Its call, as a function of its one tensor."""
    function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda _: _repeated)
    return lambda x: function(*(x if it is _repeated else it for it in args), **kwargs)


def _with_logits(run: Run, heads: Sequence[_Returned], count: int, *inputs: Any) -> list[Any]:
    results = list(run(*inputs))
    for head in heads:
        x, weight, bias = (None if place is None else [*inputs, *results][place] for place in head.operands)
        assert x is not None and weight is not None
        with torch.enable_grad():
            logits = deferred(Head(x, weight.to(head.dtype), bias, head.options), x.shape)
            for place, steps in head.steps.items():
                results[place] = functools.reduce(lambda x, step: step(x), steps, logits)
    return results[:count]
