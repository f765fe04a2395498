"""What the graph compiler makes of a call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import emmy
from emmy.graph.writing.module import Module
from emmy.torch.options import Request
from emmy.torch.programs import Program


@dataclass
class Explanation:
    """`source` is a module whose `run(*inputs)` does the work. After a graph break come `run_2` and so on."""

    source: str = ""
    kernels: list[emmy.CompiledKernel] = field(default_factory=list)  # one for each launch, in order
    fallbacks: dict[str, str] = field(default_factory=dict)  # the operators that PyTorch runs, each with the reason
    inputs: tuple[Any, ...] = ()  # of `run`, in this call

    def __str__(self) -> str:
        lines = [
            f"{len(self.kernels)} launches, of {self.source.count('@emmy.kernel')} generated kernels and the library's"
        ]
        return "\n".join([*lines, *(f"PyTorch runs {name}, as {reason}" for name, reason in self.fallbacks.items())])

    __repr__ = __str__


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Compiles a function or a model for this call, under the current options, and runs it once.

    On meta tensors nothing runs, so a model of any size can be looked at.
    """
    from emmy.torch.backend import compile_graph

    if not callable(function):
        raise emmy.EmmyError(f"explain takes a function or a model, not a {type(function).__name__}.")
    result, module = Explanation(), Module()

    def launch(part: Callable[..., Any], is_meta: bool, *arguments: Any) -> Any:
        made = []
        result.kernels += emmy.compile(lambda: made.append(part(*arguments)))
        return made[0] if is_meta else part(*arguments)

    def watched(program: Program) -> Callable[..., Any]:
        result.source, result.fallbacks = program.source, result.fallbacks | program.fallbacks
        for name in program.parts:
            program.namespace[name] = functools.partial(launch, program.namespace[name], program.device.type == "meta")

        def run(*inputs: Any) -> Any:
            result.inputs = result.inputs or (*inputs, *program.constants)
            return program(*inputs)

        return run

    backend = functools.partial(compile_graph, request=Request(""), finish=watched, module=module)
    # Dynamo remembers each back end that a function has met, and would soon give up on it.
    with torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20):
        torch.compile(function, backend=lambda graph, examples: backend(graph, examples), dynamic=False)(
            *args, **kwargs
        )
    return result
