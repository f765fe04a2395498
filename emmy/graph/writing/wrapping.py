"""Breaks long lines at their commas."""

import re

_WIDTH = 120
_TOKENS = re.compile(r"""'[^']*'|"[^"]*"|, |.""")


def wrapped(line: str) -> str:
    """Only within the outermost brackets."""
    if len(line) <= _WIDTH:
        return line
    pieces, depth = [""], 0
    for token in _TOKENS.findall(line):
        depth += (token in "([") - (token in ")]")
        pieces[-1] += token
        if depth == 1 and token in (", ", "("):
            pieces.append("")
    indent = " " * (len(line) - len(line.lstrip()) + (8 if line.endswith(":") else 4))
    lines = [""]
    for piece in pieces:
        if lines[-1].strip() and len(lines[-1] + piece.rstrip()) > _WIDTH:
            lines[-1:] = [lines[-1].rstrip(), indent]
        lines[-1] += piece
    return "\n".join(lines)
