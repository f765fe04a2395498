"""A lowered program as a module that Python has run."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

import emmy
from emmy.graph.ir.nodes import Call, Product
from emmy.graph.writing.module import Module
from emmy.runtime.arrays.libraries import torch_library
from emmy.torch.freeing import consuming
from emmy.torch.lowering.core import Lowering
from emmy.torch.options import block

_KNOWN_NOT_TO_WAIT = {"aten._scaled_dot_product_efficient_attention.default"}


class Program:
    def __init__(self, lowering: Lowering, outputs: Sequence[Any], options: str, module: Module | None = None) -> None:
        module = module or Module()
        name = module.add(lowering.finish(outputs))
        self.source, self.fallbacks = module.text, lowering.fallbacks
        self.namespace = _executed(self.source)
        self.parts = list(module.parts.values())
        self.device, self.constants = lowering.device, lowering.constants
        calls = [node for node in lowering.live if isinstance(node, Call)]
        self.has_attention = any(call.text.startswith(("emmy.ops.attention(", "attend_to_pages(")) for call in calls)
        # A CUDA graph would miss the host's work, and cannot hold an operator that waits for the GPU.
        self.can_be_captured = self.device.type == "cuda" and not self.fallbacks.keys() - _KNOWN_NOT_TO_WAIT
        dtypes = {node.dtype for node in lowering.live if isinstance(node, Product)}
        self.product_dtype = (
            torch.float16 if emmy.f16 in dtypes or not dtypes else torch_library().native[min(dtypes, key=str)]
        )
        self._run, self._options = self.namespace[name].unchecked, options

    def __call__(self, *inputs: Any) -> list[Any]:
        with block(self._options), torch.no_grad():
            return self._run(*inputs, *self.constants)

    def consume(self, inputs: list[Any]) -> list[Any]:
        """A call that empties the list, and lets go of each input after its last use."""
        inputs += self.constants
        with block(self._options), torch.no_grad():
            return self._consuming(inputs)

    @functools.cached_property
    def _consuming(self) -> Callable[[list[Any]], Any]:
        return consuming(self.source, self._run)


def _executed(source: str) -> dict[str, Any]:
    """Its lines are kept under a name of their own, so that tracebacks and `.explain()` can show them."""
    name = f"<emmy graph {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace: dict[str, Any] = {"__name__": "emmy_graph"}
    with _disable_current_modes():  # a back end is called with fake tensors on
        exec(compile(source, name, "exec"), namespace)
    return namespace
