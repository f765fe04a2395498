"""A lowered program as a module that Python has run."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from emmy.graph.writing.module import Module
from emmy.torch.lowering.core import Lowering
from emmy.torch.options import block


class Program:
    def __init__(self, lowering: Lowering, outputs: Sequence[Any], options: str, module: Module | None = None) -> None:
        module = module or Module()
        name = module.add(lowering.finish(outputs))
        self.source, self.fallbacks = module.text, lowering.fallbacks
        self.namespace = _executed(self.source)
        self.parts = list(module.parts.values())
        self.device, self.constants = lowering.device, lowering.constants
        self._run, self._options = self.namespace[name].unchecked, options

    def __call__(self, *inputs: Any) -> list[Any]:
        with block(self._options), torch.no_grad():
            return self._run(*inputs, *self.constants)


def _executed(source: str) -> dict[str, Any]:
    """Its lines are kept under a name of their own, so that tracebacks and `.explain()` can show them."""
    name = f"<emmy graph {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace: dict[str, Any] = {"__name__": "emmy_graph"}
    with _disable_current_modes():  # a back end is called with fake tensors on
        exec(compile(source, name, "exec"), namespace)
    return namespace
