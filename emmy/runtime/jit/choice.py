"""`emmy.auto`, and what the compiler puts in its place."""

import enum
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Auto(enum.Enum):
    auto = "auto"

    def __repr__(self) -> str:
        return "emmy.auto"


auto: Any = Auto.auto  # so that it may be the default of an int


class Choice(NamedTuple):
    """For one call: the constants and options that were open, and what the cost model expects of them."""

    constants: dict[str, int]
    options: dict[str, Any]
    microseconds: float
    blocks: int


def open_constants(function: Callable[..., Any], constants: Mapping[str, Any]) -> list[str]:
    defaults = getattr(inspect.unwrap(function), "__kwdefaults__", None) or {}
    return [name for name, value in {**defaults, **constants}.items() if value is auto]
