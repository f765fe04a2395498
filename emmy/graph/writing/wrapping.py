"""Breaks long lines at their commas."""

import itertools
import re

_WIDTH = 120
_TOKENS = re.compile(r"""'[^']*'|"[^"]*"|, |.""")


def wrapped(line: str) -> str:
    """Only within the outermost brackets that hold a comma."""
    if len(line) <= _WIDTH:
        return line
    tokens = _TOKENS.findall(line)
    depths = list(itertools.accumulate((token in "([") - (token in ")]") for token in tokens))
    level = min((depth for token, depth in zip(tokens, depths, strict=True) if token == ", " and depth), default=1)
    pieces = [""]
    for token, depth in zip(tokens, depths, strict=True):
        pieces[-1] += token
        if 0 < depth <= level and token in (", ", "("):
            pieces.append("")
    indent = " " * (len(line) - len(line.lstrip()) + (8 if line.endswith(":") else 4))
    lines = [""]
    for piece in pieces:
        if lines[-1].strip() and len(lines[-1] + piece.rstrip()) > _WIDTH:
            lines[-1:] = [lines[-1].rstrip(), indent]
        lines[-1] += piece
    return "\n".join(lines)
