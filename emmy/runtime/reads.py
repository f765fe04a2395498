"""Finds, in a function's bytecode, what it can read from outside: `SCALE`, `config.sizes["m"]`, a helper."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

Step = tuple[str, Any]  # ("attribute", name) or ("item", key)


class Read(NamedTuple):
    """A name, and the attributes and constant items that are taken from it at once. The end is used in any way."""

    source: str  # "global", "closure" or "import"
    name: str
    steps: tuple[Step, ...] = ()


@functools.lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> tuple[Read, ...]:
    return tuple(dict.fromkeys(_scan(code, frozenset(code.co_freevars))))


def _scan(code: CodeType, outside: frozenset[str]) -> Iterator[Read]:
    """`outside` has those of the code's free variables that the outermost function takes from its closure."""
    instructions = [entry for entry in dis.get_instructions(code) if entry.opname != "EXTENDED_ARG"]
    for position, entry in enumerate(instructions):
        if entry.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            yield Read("global", entry.argval, tuple(_steps(instructions, position + 1)))
        elif entry.opname.startswith("LOAD_") and entry.opname.endswith("DEREF") and entry.argval in outside:
            yield Read("closure", entry.argval, tuple(_steps(instructions, position + 1)))
        elif entry.opname == "IMPORT_NAME":
            is_relative = instructions[position - 2].argval != 0
            yield Read("import", "." * is_relative + entry.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _scan(inner, outside & frozenset(inner.co_freevars))


def _steps(instructions: list[dis.Instruction], position: int) -> Iterator[Step]:
    while position + 1 < len(instructions):
        entry, following = instructions[position : position + 2]
        if entry.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield "attribute", entry.argval
            position += 1
        elif entry.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _is_subscript(following):
            yield "item", entry.argval
            position += 2
        else:
            return


def _is_subscript(entry: dis.Instruction) -> bool:
    return entry.opname == "BINARY_SUBSCR" or (entry.opname == "BINARY_OP" and entry.argrepr == "[]")
