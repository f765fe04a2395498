"""`torch.compile(..., backend="emmy")`. Dynamo and AOTAutograd capture the program, and its graphs are lowered here."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch.utils import _pytree as pytree

import emmy
from emmy.graph.writing.module import Module
from emmy.torch import sdpa
from emmy.torch.loss_fusion import fuse_losses
from emmy.torch.lowering.core import Lowering
from emmy.torch.lowering.decompositions import decompositions
from emmy.torch.options import Request, encode, is_batch_invariant
from emmy.torch.partition import partition
from emmy.torch.programs import Program
from emmy.torch.repeated_heads import share_repeated_heads

_NOT_NAMES = {"L", "G", "self", "fn", "_modules", "_parameters", "_buffers", "_orig_mod", "args", "kwargs", "getattr"}


def backend(
    graph: fx.GraphModule, examples: Sequence[Any], *, options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The options are those of `emmy.options`."""
    if mode not in (None, "default"):
        raise emmy.EmmyError(
            f'the "emmy" back end has no mode={mode!r}. To time its tiles, pass options={{"tune": True}}.'
        )
    return compile_graph(graph, examples, Request(encode(options or {})), lambda program: program)


def compile_graph(
    graph: fx.GraphModule, examples: Sequence[Any], request: Request, finish: Callable[[Program], Callable[..., Any]],
    module: Module | None = None,
) -> Callable[..., Any]:  # fmt: skip
    _keep_attention_whole(graph)
    with_logits = fuse_losses(graph, request.options)
    names = [_source_name(node) for node in graph.graph.find_nodes(op="placeholder")]

    def compiler(
        aten: fx.GraphModule, _: Any, is_training: bool = True, is_backward: bool = False
    ) -> Callable[..., Any]:
        @functools.cache
        def lowered(_: bool) -> tuple[Program, Callable[..., Any]]:
            """Once more, if a block around a later call changes `batch_invariant`."""
            program = _program(aten, names, request, module, is_training)
            request.warn_if_idle(program.product_dtype)
            return program, finish(program)

        def boxed(inputs: list[Any]) -> Any:
            program, run = lowered(is_batch_invariant(request.options))
            return program.consume(inputs) if is_backward and run is program else run(*inputs)

        lowered(is_batch_invariant(request.options))
        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    compiled = aot_autograd(
        fw_compiler=compiler,
        bw_compiler=functools.partial(compiler, is_backward=True),
        inference_compiler=functools.partial(compiler, is_training=False),
        decompositions=decompositions(),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )(graph, examples)
    return with_logits(compiled)


def _keep_attention_whole(graph: fx.GraphModule) -> None:
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.find_nodes(op="call_function", target=sdpa.stock):
                result = node.meta.get("example_value")
                order = [0, 1, 2, 3] if result is None or result.is_contiguous() else result.dim_order()
                node.target = sdpa.scaled_dot_product_attention
                node.kwargs = {**node.kwargs, "order": tuple(order), "takes_f32": True}
                share_repeated_heads(node)
            module.recompile()


def _program(
    aten: fx.GraphModule, names: list[str], request: Request, module: Module | None, is_training: bool
) -> Program:
    nodes = list(aten.graph.nodes)
    tensors = [one for node in nodes for one in pytree.tree_leaves(node.meta.get("val")) if isinstance(one, Tensor)]
    devices = [tensor.device for tensor in tensors if tensor.device.type in ("cuda", "meta")]
    lowering = Lowering(devices[0] if devices else torch.device("cpu"), is_training, request.options)
    values: dict[fx.Node, Any] = {}
    for node in nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            number = getattr(node.meta.get("desc"), "idx", len(names))
            values[node] = lowering.input(names[number] if number < len(names) else node.name, node.meta.get("val"))
        elif node.op == "get_attr":
            thing = operator.attrgetter(node.target)(aten)
            values[node] = lowering.literal(thing) if type(thing) is Tensor else lowering.constant(node.name, thing)
        elif node.op == "output":
            return Program(lowering, args[0], request.options, module)
        elif node.target is operator.getitem and isinstance(args[0], list | tuple):
            values[node] = args[0][args[1]]
        elif node.target is torch.ops.aten.copy_.default:
            lowering.write(*args[:2])
            values[node] = args[0]
        else:
            example = node.meta.get("val", object() if node.users else None)  # the partitioner's own calls have none
            values[node] = lowering.call(node.target, args, kwargs, example, _scope(node))
    raise AssertionError("a graph ends with its output")


def _scope(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return _dotted(next(reversed(stack.values()))[0]) if stack else ""


def _source_name(node: fx.Node) -> str:
    source = getattr(node.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", node.name)
    return _dotted(name() if callable(name) else name) or "x"


@functools.lru_cache(maxsize=4096)
def _dotted(path: str) -> str:
    """`L['args'][0]._modules['mlp']` is "mlp"."""
    words = re.findall(r"\w+", re.sub(r"^L\['args'\]\[(\d+)\]$", r"arg\1", path).removeprefix("L['args'][0]"))
    return ".".join(word for word in words if word not in _NOT_NAMES)
