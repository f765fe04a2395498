"""Cuts a training graph into its forward and backward passes."""

from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch import Tensor, fx


def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's cut, but a mask that follows from positions is made again, so that attention sees its formula."""
    forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    fixed: dict[str, fx.Node] = {}
    for node in joint.graph.nodes:
        is_pure = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace in ("aten", "prims")
        is_pure = is_pure and torch.Tag.nondeterministic_seeded not in node.target.tags
        if is_pure and all(source.name in fixed for source in node.all_input_nodes):
            fixed[node.name] = node
    inputs, copies = backward.graph.find_nodes(op="placeholder"), dict[fx.Node, fx.Node]()

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = backward.graph.node_copy(node, copied)
        return copies[node]

    with backward.graph.inserting_before(inputs[-1].next if inputs else None):
        for saved in inputs:
            example, source = saved.meta.get("val"), fixed.get(saved.name)
            if source and example is source.meta.get("val") and isinstance(example, Tensor) and example.ndim == 4:
                saved.replace_all_uses_with(copied(source))
    backward.recompile()
    return forward, backward
