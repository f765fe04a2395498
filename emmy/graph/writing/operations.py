"""How each element-wise operation is written in the language."""

from collections.abc import Sequence

import emmy
from emmy import DType
from emmy.graph.writing import terms
from emmy.graph.writing.terms import AND, ATOM, COMPARISON, OR, POWER, PRODUCT, SHIFT, SUM, UNARY, XOR, Term

_OPERATORS = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "floor_divide": ("//", PRODUCT),
    "remainder": ("%", PRODUCT),
    "pow": ("**", POWER),
    "and": ("&", AND),
    "or": ("|", OR),
    "xor": ("^", XOR),
    "left_shift": ("<<", SHIFT),
    "right_shift": (">>", SHIFT),
    "eq": ("==", COMPARISON),
    "ne": ("!=", COMPARISON),
    "lt": ("<", COMPARISON),
    "le": ("<=", COMPARISON),
    "gt": (">", COMPARISON),
    "ge": (">=", COMPARISON),
}
_PREFIXES = {"neg": "-", "not": "~"}
# Their results jump, so they see their operands rounded, as they would be in memory.
JUMPS = frozenset(
    "eq ne lt le gt ge floor ceil trunc round sign floor_divide remainder fmod isinf isfinite cast".split()  # noqa: SIM905
)


def apply(operation: str, operands: Sequence[Term], dtype: DType) -> Term:
    """Floats are worked on in f32."""
    condition, operands = (operands[:1], operands[1:]) if operation == "where" else ((), operands)
    is_wide = any(x.dtype is emmy.f32 and not x.is_literal for x in operands)
    if all(x.is_literal for x in operands):
        operands = [terms.typed(operands[0]), *operands[1:]]
    elif not is_wide and (narrow := next((x for x in operands if x.dtype.is_float and not x.is_literal), None)):
        operands = [terms.converted(x, emmy.f32) if x is narrow else x for x in operands]  # and it promotes the rest
    result = emmy.f32 if dtype.is_float else dtype
    if operation in _OPERATORS:
        symbol, binding = _OPERATORS[operation]
        return terms.combined(f"{{}} {symbol} {{}}", operands, result, binding)
    if operation in _PREFIXES:
        return terms.combined(f"{_PREFIXES[operation]}{{}}", operands, result, UNARY)
    module, operands = "emmy" if operation in emmy.__all__ else "functions", [*condition, *operands]
    return terms.combined(f"{module}.{operation}({', '.join(['{}'] * len(operands))})", operands, result, ATOM)
