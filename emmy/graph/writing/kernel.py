"""A kernel's text, with what to pass it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from emmy.graph.ir.nodes import Node
from emmy.graph.writing.body import Array, Parameters, short_name

_MOST_IN_A_TITLE = 3


class Kernel(NamedTuple):
    title: str
    parameters: tuple[str, ...]
    lines: tuple[str, ...]
    arguments: tuple[Array | str, ...]
    launch: str = "{kernel}"  # a format for what to call

    @classmethod
    def of(cls, title: str, parameters: Parameters, constants: Sequence[str], lines: Sequence[str]) -> Kernel:
        names = *parameters.arrays.values(), *parameters.scalars.values(), *(["*", *constants] if constants else [])
        return cls(title, names, tuple(lines), (*parameters.arrays, *parameters.scalars))


def title_of(nodes: Sequence[Node]) -> str:
    return "_".join(list(dict.fromkeys(map(short_name, nodes)))[:_MOST_IN_A_TITLE])
