"""Options as text, which is how they pass through a custom operator's schema and into a compiled graph."""

import contextlib
import functools
import json
import os
from dataclasses import dataclass
from typing import Any

import torch

import emmy
from emmy.errors import warn
from emmy.runtime.jit.options import Requests, scope


@dataclass
class Request:
    """The options of one call of `accelerate`, which all its modules share."""

    options: str
    has_warned: bool = False

    def idleness(self, dtype: torch.dtype) -> str | None:
        """What to tell a user who has asked for f16 sums of operands that never get them."""
        mode = _accumulation(self.options, scope.get()) if dtype in (torch.bfloat16, torch.float32) else "fp32"
        if mode == "fp32":
            return None
        return (
            f'accumulate="{mode}" does nothing for {dtype} weights, which are always summed in FP32. '
            "Load the model with dtype=torch.float16, or call model.half()."
        )

    def warn_if_idle(self, dtype: torch.dtype) -> None:
        if dtype is torch.float16 or torch.compiler.is_dynamo_compiling() or self.has_warned:
            return
        if message := self.idleness(dtype):
            self.has_warned = True
            warn(message)


def encode(options: dict[str, Any]) -> str:
    with emmy.options(**options):  # refuses a wrong name or value
        return json.dumps(options, sort_keys=True, default=_plain) if options else ""


def decode(encoded: str) -> dict[str, Any]:
    options = json.loads(encoded or "{}")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}


@functools.cache
def block(encoded: str) -> contextlib.AbstractContextManager[None]:
    return emmy.options(**decode(encoded)) if encoded else contextlib.nullcontext()


def is_batch_invariant(encoded: str) -> bool:
    """Under these options, and those of the blocks around the call."""
    return _is_batch_invariant(encoded, scope.get())


@functools.lru_cache(maxsize=64)
def _is_batch_invariant(encoded: str, around: Requests) -> bool:
    return bool((dict(around) | decode(encoded)).get("batch_invariant"))


@functools.lru_cache(maxsize=64)
def _accumulation(encoded: str, around: Requests) -> str:
    if (mode := (dict(around) | decode(encoded)).get("accumulate")) != "auto":
        return mode or "fp32"
    with block(encoded):
        return emmy.current_options().accumulate


def _plain(value: Any) -> str | int:
    return os.fspath(value) if isinstance(value, os.PathLike) else int(value)
