"""Lets a generated function free each input after its last use, as a backward pass must its saved activations."""

import ast
from collections.abc import Callable
from typing import Any


def consuming(source: str, function: Any) -> Callable[[list[Any]], Any]:
    """The function of that module's source, but it takes its arguments in a list, which it empties.

    A caller holds on to plain arguments until the call returns.
    """
    code = function.__code__
    (original,) = (it for it in ast.parse(source).body if isinstance(it, ast.FunctionDef) and it.name == code.co_name)
    names, body = [it.arg for it in original.args.args], []
    waiting = set(names)
    for statement in reversed(original.body):
        used = waiting & {it.id for it in ast.walk(statement) if isinstance(it, ast.Name)}
        waiting -= used
        body += [*_deletion(used), statement]
    head = f"def {code.co_name}(_arguments):\n    [{', '.join(names)}] = _arguments\n    _arguments.clear()"
    module, made = ast.parse(head), dict[str, Any]()
    module.body[0].body += [*_deletion(waiting), *reversed(body)]  # type: ignore[attr-defined]
    exec(compile(module, code.co_filename, "exec"), function.__globals__, made)
    return made[code.co_name]


def _deletion(names: set[str]) -> list[ast.stmt]:
    return ast.parse(f"del {', '.join(sorted(names))}").body if names else []
