"""What the user asked for: `emmy.options`, then a kernel's defaults, then the environment."""

from __future__ import annotations

import contextlib
import difflib
import os
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from numbers import Integral
from typing import Any

from emmy.errors import EmmyError, caller, entry_point, warn
from emmy.hardware.products import CHUNK_MULTIPLE
from emmy.hardware.targets import TARGETS
from emmy.lang.host.bytecode import bytecode_of
from emmy.settings import STREAM_K

# Pairs of a name and a value. A frozenset remembers its hash, and every launch looks one up.
Requests = frozenset[tuple[str, Any]]

_NOTHING: Requests = frozenset()
scope: ContextVar[Requests] = ContextVar("emmy.options", default=_NOTHING)
_outer_scopes: ContextVar[tuple[Requests, ...]] = ContextVar("emmy.outer_options", default=())

_VARIABLES = {"device": "EMMY_DEVICE", "target": "EMMY_TARGET", "cache_dir": "EMMY_CACHE_DIR"}
# os.environ.get takes a microsecond to miss, so the launch path reads the dictionary behind it.
_raw_environment = os.environ._data  # type: ignore[attr-defined]
_DEVICE, _TARGET = os.environ.encodekey("EMMY_DEVICE"), os.environ.encodekey("EMMY_TARGET")


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _is_cluster(value: Any) -> bool:
    return _is_count(value) or (isinstance(value, tuple) and len(value) > 0 and all(map(_is_count, value)))


def _one_of(*choices: str) -> tuple[Callable[[Any], bool], str]:
    return (lambda value: isinstance(value, str) and value in choices), "one of " + ", ".join(map(repr, choices))


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "device": _one_of("cuda", "cpu", "sim"),
    "target": _one_of(*TARGETS),
    "accumulate": _one_of("fp32", "hybrid", "fp16", "auto"),
    "promote_every": (
        lambda value: _is_count(value) and value % CHUNK_MULTIPLE == 0,
        f"a positive multiple of {CHUNK_MULTIPLE}",
    ),
    "f32_products": _one_of("exact", "tf32"),
    "transport": _one_of("auto", "tma", "cp_async"),
    "warps": (lambda value: _is_count(value) and value <= 32, "an integer from 1 to 32"),
    "stages": (_is_count, "a positive integer"),
    "cluster": (_is_cluster, "a positive integer, or a tuple of them for the grid's last axes"),
    "split": (
        lambda value: value == STREAM_K if isinstance(value, str) else _is_count(value) and value <= 8,
        f"an integer from 1 to 8, or {STREAM_K!r}",
    ),
    "batch_invariant": (lambda value: isinstance(value, bool), "True or False"),
    "hide_nans": (lambda value: isinstance(value, bool), "True or False"),
    "tune": (lambda value: isinstance(value, bool), "True or False"),
    "cache_dir": (lambda value: isinstance(value, str | os.PathLike), "a folder's path"),
}
NAMES = tuple(_RULES)


def validate(requests: Mapping[str, Any]) -> dict[str, Any]:
    """The requests in plain types. None asks for the option's default."""
    for name, value in requests.items():
        if name not in _RULES:
            close = difflib.get_close_matches(name, _RULES, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(_RULES)}."
            raise EmmyError(f"there is no option {name!r}. {hint}", caller())
        if value is not None:
            _check(name, value, name)
    return {name: _plain(value) for name, value in requests.items()}


def _check(name: str, value: Any, spelling: str) -> None:
    accepts, wanted = _RULES[name]
    if not accepts(value):
        raise EmmyError(f"{spelling}={value!r} is not valid: use {wanted}.", caller())


def _plain(value: Any) -> Any:
    if isinstance(value, bool):
        return value
    if isinstance(value, tuple):
        return tuple(map(int, value))
    return int(value) if isinstance(value, Integral) else os.fspath(value) if value is not None else None


@entry_point
def options(*unnamed: Any, **requests: Any) -> Block:
    """Sets options for everything that this thread calls inside the `with` block.

    They are device, target, accumulate, promote_every, f32_products, transport, warps, stages, cluster, split,
    batch_invariant, hide_nans, tune and cache_dir.
    """
    if unnamed:
        raise EmmyError(f"options go by keyword, as in emmy.options(device='cpu'), and {unnamed[0]!r} has none.")
    return _UsersBlock(validate(requests))


class Block(contextlib.ContextDecorator):
    """It keeps no state of its own, so it can be entered again, and by several threads at once."""

    def __init__(self, requests: Mapping[str, Any]) -> None:
        self._requests = requests

    def __enter__(self) -> None:
        _outer_scopes.set((*_outer_scopes.get(), scope.get()))
        scope.set(frozenset({**dict(scope.get()), **self._requests}.items()))

    def __exit__(self, *_: object) -> None:
        scope.set(_outer_scopes.get()[-1])
        _outer_scopes.set(_outer_scopes.get()[:-1])


class _UsersBlock(Block):
    """It warns of a bare `emmy.options(...)`, which was meant to set something for good."""

    _is_used = False

    def __enter__(self) -> None:
        self._is_used = True
        super().__enter__()

    def __call__(self, function: Any) -> Any:
        self._is_used = True
        return super().__call__(function)

    def __del__(self) -> None:
        if self._is_used or (frame := sys._getframe().f_back) is None:
            return
        if bytecode_of(frame.f_code).is_discarding(frame.f_lasti):  # one that was kept for later is no mistake
            warn("emmy.options(...) sets nothing by itself. Write `with emmy.options(...):`.")


def situation() -> tuple[Any, ...]:
    """A key that changes whenever the device or the generated code might."""
    return scope.get(), _raw_environment.get(_DEVICE), _raw_environment.get(_TARGET)


def requested(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Every option that somebody has set."""
    requests = {name: value for name, value in {**defaults, **dict(scope.get())}.items() if value is not None}
    for name, variable in _VARIABLES.items():
        if name not in requests and (value := os.environ.get(variable)):
            _check(name, value, variable)
            requests[name] = value
    return _for_any_batch(requests) if requests.get("batch_invariant") else requests


def _for_any_batch(requests: dict[str, Any]) -> dict[str, Any]:
    if (mode := requests.get("accumulate")) in ("hybrid", "fp16"):
        raise EmmyError(
            f"batch_invariant=True needs FP32 sums, not accumulate={mode!r}: an f16 sum's chunks and rescues follow "
            "from its tile. Leave `accumulate` out, or use 'auto'.",
            caller(),
        )
    if (split := requests.get("split", 1)) != 1:
        raise EmmyError(
            f"batch_invariant=True allows no split={split!r}, whose shares follow from the tiles. Leave `split` out.",
            caller(),
        )
    return requests | {"accumulate": "fp32", "split": 1}
