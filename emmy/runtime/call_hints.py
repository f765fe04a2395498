"""Fixes for the calls that habits from Triton and PyTorch lead to. For error messages."""

import inspect
from collections.abc import Iterable

from emmy.runtime.options import NAMES

NO_LAUNCH_GRID = "a kernel takes no [grid]: call it as f(x, y), and loop over emmy.grid(shape, tile=...) in its body."
_TRITON_OPTIONS = {"num_warps": "warps", "num_stages": "stages", "num_ctas": "cluster"}


def fix_for_call(signature: inspect.Signature, positional: int, keywords: Iterable[str]) -> str:
    """For a call with this many positional arguments and these keywords, which the signature does not take."""
    parameters = signature.parameters.values()
    constants = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    if unknown := [name for name in keywords if name not in signature.parameters]:
        return _fix_for_keyword(_TRITON_OPTIONS.get(unknown[0], unknown[0]))
    if next(iter(signature.parameters), None) == "self":
        return "A kernel is no method: make it a @staticmethod, and pass it what it needs of `self`."
    if constants and positional >= len(parameters) - len(constants):
        return f"Constants go by keyword, as in {constants[0]}=..."
    return "Pass one array, number or None for each parameter. Outputs are arguments too, and the caller makes them."


def _fix_for_keyword(name: str) -> str:
    if name in NAMES:
        return f"It is an option: write `with emmy.options({name}=...):` around the call, or @emmy.kernel({name}=...)."
    if name == "grid":
        return "The grid is a loop over emmy.grid(shape, tile=...) in the kernel's body."
    return f"To make it a constant, add it after a `*` in the kernel's parameters: `def f(x, *, {name})`."
