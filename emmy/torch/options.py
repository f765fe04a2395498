"""Options as text, which is how they pass through a custom operator's schema and into a compiled graph."""

import contextlib
import functools
import json
import os
from typing import Any

import emmy


def encode(options: dict[str, Any]) -> str:
    with emmy.options(**options):  # refuses a wrong name or value
        return json.dumps(options, sort_keys=True, default=_plain) if options else ""


def decode(encoded: str) -> dict[str, Any]:
    options = json.loads(encoded or "{}")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}


@functools.cache
def block(encoded: str) -> contextlib.AbstractContextManager[None]:
    return emmy.options(**decode(encoded)) if encoded else contextlib.nullcontext()


def _plain(value: Any) -> str | int:
    return os.fspath(value) if isinstance(value, os.PathLike) else int(value)
