"""Whether a recorded step would give the same with no spare slots in its cache."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from emmy.graph.ir.index import linear
from emmy.graph.ir.nodes import Call, Constant, Indexing, Iota, Node, View
from emmy.torch.lowering.core import Lowering, Value
from emmy.torch.lowering.rules import Unsupported


def require_indifference(
    model: Any, lowering: Lowering, results: Sequence[Any], lengths: dict[str, int], slots: set[str]
) -> None:
    """`lengths` has every symbol's value, and `slots` names those that count slots."""
    longer = {name: length + (name in slots) for name, length in lengths.items()}

    def moves(size: object) -> bool:
        return (
            not isinstance(size, int) and len({eval(str(size), {"math": math, **it}) for it in (lengths, longer)}) > 1
        )

    if any(moves(size) for result in results if isinstance(result, Value) for size in result.node.shape):
        raise Unsupported("it returns something for each slot of its cache, as output_attentions does")
    if getattr(model, "_can_compile_fullgraph", False):  # it is made for a static cache
        return
    is_aligned_to_the_end = any(isinstance(node, Call) and "causal=True" in node.text for node in lowering.live)
    if is_aligned_to_the_end or any(moves(number) for node in lowering.live for number in _numbers(node)):
        raise Unsupported("it takes positions from the length of its keys, which would count its cache's spare slots")


def _numbers(node: Node) -> Iterator[object]:
    """Those of its values and positions that follow from lengths alone."""
    if isinstance(node, Constant) and isinstance(node.value, str):
        yield node.value
    formulas = (node.formula,) if isinstance(node, Iota) else node.index if isinstance(node, View | Indexing) else ()
    yield from (linear(formula)[1] for formula in formulas if formula is not None)
