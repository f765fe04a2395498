"""Attention in a graph: the library's call, and how to find it where it is spelt as product, softmax, product."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import emmy
from emmy.graph.ir import index as ix
from emmy.graph.ir.access import Element, through_view
from emmy.graph.ir.builder import Builder, formula_of, replaced
from emmy.graph.ir.index import Index, Size, axes
from emmy.graph.ir.nodes import Constant, Node, Pointwise, Product, View, beneath
from emmy.graph.writing.terms import dtype_text, tuple_text
from emmy.ops.flash.checks import HEAD_UNIT, LARGEST_HEAD

_HIDES = -60_000.0  # a score that gets this, or less, has no weight beside one that gets nothing
_LOWEST_F16, _SWALLOWS = -65504.0, -1e30
# x <op> y as x - y <= bound, or as y - x <= bound
_INEQUALITIES = {"le": (1, 0), "lt": (1, -1), "ge": (-1, 0), "gt": (-1, -1)}
_AS_IN_PYTORCH = "hide_nans=False"  # which spares a masked step a launch in every layer. The option overrules it.


def is_supported(q: Node, v: Node) -> bool:
    sizes = q.shape[-1], v.shape[-1]
    return q.dtype in (emmy.f16, emmy.bf16) and all(isinstance(n, int) and n <= LARGEST_HEAD for n in sizes)


def attention(
    b: Builder, q: Node, k: Node, v: Node, mask: Node | None, is_spelt_out: bool = False, **options: Any
) -> Node:
    """With the shapes and options of `emmy.ops.attention`. `scale` must be among them."""
    (batch, heads, queries, _), width = q.shape, v.shape[3]
    if 0 in (*q.shape[:3], *v.shape[2:]):
        return b.constant(0, q.dtype, (batch, heads, queries, width))
    q, k, v = (b.pad(x, 3, 0, -x.shape[3] % HEAD_UNIT, 0) for x in (q, *_without_repeats(b, k, v)))
    if mask is not None and not (options.get("causal") or options.get("window")):
        mask, rules = _as_rules(b, b.broadcast(mask, (batch, heads, queries, k.shape[2])))
        options |= rules
    if is_spelt_out and mask is not None and mask.dtype is emmy.f16:
        mask = _swallowing(b, mask)
    options = {name: value for name, value in options.items() if value is not None and value is not False}
    operands, texts = [q, k, v], [f"{name}={value}" for name, value in options.items()]
    if mask is not None:
        operands.append(mask := b.broadcast(mask, (batch, heads, queries, k.shape[2])))
        texts.append("mask={3}")
    if mask is not None and not ix.variables_of(axes(mask.shape)[1]) & ix.variables_of(*_index_of(mask)):
        facts = [*(tuple_text(x.shape) for x in (q, k, v)), dtype_text(q.dtype)]
        facts += [f"{name}={value}" for name, value in options.items() if name != "scale"]
        operands += b.call(f"emmy.ops.mask_blocks({{}}, {', '.join(facts)})", [mask], None, None)
        texts.append("blocks=({4}, {5})")
    texts += [_AS_IN_PYTORCH] * (mask is not None or "causal" in options or "window" in options)
    text = f"emmy.ops.attention({{0}}, {{1}}, {{2}}, {', '.join(texts)}, out={{{len(operands)}}})"
    (out,) = b.call(text, operands, ((batch, heads, queries, v.shape[3]), q.dtype))
    return b.slice(out, 3, 0, width)


def attention_and_lse(b: Builder, q: Node, k: Node, v: Node, **options: Any) -> list[Node]:
    """For any of `emmy.ops.attention`'s options, with heads of a size that it takes."""
    if options.get("page_table") is None:
        k, v = _without_repeats(b, k, v)
    operands = [q, k, v]
    text = _options_text(_with_rules(b, q, k, options), operands)
    text = f"emmy.ops.attention({{0}}, {{1}}, {{2}}{text}, {_AS_IN_PYTORCH}, "
    text += f"out={{{len(operands)}}}, lse={{{len(operands) + 1}}})"
    return b.call(text, operands, ((*q.shape[:3], v.shape[3]), q.dtype), (q.shape[:3], emmy.f32))


def attention_backward(b: Builder, arrays: Sequence[Node], wrt: Sequence[str], **options: Any) -> list[Node]:
    """`arrays` are the positional arguments of `emmy.ops.attention_backward`."""
    operands, sources = list(arrays), options | dict(zip("qkv", arrays[1:4], strict=True))
    text = _options_text(options if "mask" in wrt else _with_rules(b, sources["q"], sources["k"], options), operands)
    into = "".join(f"{{{len(operands) + number}}}, " for number in range(len(wrt)))
    text = "emmy.ops.attention_backward({0}, {1}, {2}, {3}, {4}, {5}" + f"{text}, wrt={tuple(wrt)}, into=({into}))"
    return b.call(text, operands, *((sources[name].shape, sources[name].dtype) for name in wrt))


def _with_rules(b: Builder, q: Node, k: Node, options: dict[str, Any]) -> dict[str, Any]:
    """`causal` and `window` count from a sequence's own end, which a mask of positions does not know."""
    if options.get("mask") is None or any(options.get(name) for name in ("causal", "window", "kv_lengths")):
        return options
    mask, rules = _as_rules(b, b.broadcast(options["mask"], (*q.shape[:3], k.shape[2])))
    return options | rules | {"mask": mask}


def _options_text(options: dict[str, Any], operands: list[Node]) -> str:
    """Keyword arguments, each after a comma. It adds their arrays to `operands`."""

    def text(value: Any) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(text, value))})"
        if not isinstance(value, Node):
            return str(value)
        operands.append(value)
        return f"{{{len(operands) - 1}}}"

    given = {name: value for name, value in options.items() if value is not None and value is not False}
    return "".join(f", {name}={text(value)}" for name, value in given.items() if (name, value) != ("dropout", 0))


def _swallowing(b: Builder, mask: Node) -> Node:
    """In f16, adding the lowest number leaves nothing of a score. The kernel adds in f32, where that takes more."""
    wide = b.cast(beneath(mask), emmy.f32)
    is_lowest = b.apply("eq", emmy.bool, wide, b.constant(_LOWEST_F16, emmy.f32))
    wide = b.apply("where", emmy.f32, is_lowest, b.constant(_SWALLOWS, emmy.f32), wide)
    return b.view(wide, mask.shape, _index_of(mask))


def _index_of(x: Node) -> Index:
    return through_view(x, axes(x.shape))[1]


def _without_repeats(b: Builder, k: Node, v: Node) -> tuple[Node, Node]:
    """Where both repeat each head for a group of queries, the heads once."""
    heads = k.shape[1]
    for group in (n for n in range(heads, 1, -1) if heads % n == 0) if isinstance(heads, int) else ():
        once = [b.slice(x, 1, 0, heads // group, group) for x in (k, v)]
        index = [replaced(axes(x.shape), 1, ix.divide(axes(x.shape)[1], group)[0]) for x in (k, v)]
        if all(b.view(few, x.shape, at) is x for few, x, at in zip(once, (k, v), index, strict=True)):
            return once[0], once[1]
    return k, v


def _as_rules(b: Builder, mask: Node) -> tuple[Node | None, dict[str, Any]]:
    """What a mask says of positions alone, as `causal` and `window`; and the rest of it."""
    index, (queries, keys) = axes(mask.shape), mask.shape[2:]
    element = through_view(mask, index)
    if mask.dtype is not emmy.bool:
        if not (choice := _choice(*element)) or _number(choice[1][0]) != 0 or (added := _number(choice[2][0])) is None:
            return mask, {}
        rest, rules = _as_rules(b, b.view(choice[0][0], mask.shape, choice[0][1]))
        has_a_key = rest is None and ix.is_at_most(queries, keys)  # so no row is all equally faint
        return (rest, rules) if added == -math.inf or (added <= _HIDES and has_a_key) else (mask, {})
    age = index[2] + (keys - queries) - index[3]
    rules, others = {}, []
    for condition in _conjuncts(*element):
        slack = _slack(*condition)
        if slack == age:
            rules["causal"] = True
        elif slack is not None and isinstance(last := slack + age, int) and last >= 0:
            rules["window"] = min(last + 1, rules.get("window", last + 1))
        else:
            others.append(condition)
    if len(others) > 1 or rules.keys() == {"window"}:
        return mask, {}
    return (b.view(others[0][0], mask.shape, others[0][1]) if others else None), rules


def _choice(node: Node, index: Index) -> list[Element] | None:
    if not (isinstance(node, Pointwise) and node.operation == "where"):
        return None
    return [through_view(operand, index) for operand in node.operands]


def _conjuncts(node: Node, index: Index) -> Iterator[Element]:
    """Conditions that must all hold, but for those that always do."""
    if isinstance(node, Pointwise) and node.operation == "and":
        for operand in node.operands:
            yield from _conjuncts(*through_view(operand, index))
    elif not (isinstance(node, Constant) and node.value is True):
        slack = _slack(node, index)
        if slack is None or not ix.is_at_most(0, ix.bounds(slack)[0]) or len(ix.variables_of(slack)) > 1:
            yield node, index


def _slack(node: Node, index: Index) -> Size | None:
    """Of a comparison of positions: it holds where this is not negative."""
    if not (isinstance(node, Pointwise) and node.operation in _INEQUALITIES):
        return None
    (x, y), (sign, bound) = map(formula_of, node.operands), _INEQUALITIES[node.operation]
    return None if x is None or y is None else ix.substitute(bound - sign * (x - y), index)


def _number(x: Node) -> float | None:
    return float(x.value) if isinstance(x, Constant) and not isinstance(x.value, str) else None


def unwrapped(b: Builder, x: Node) -> Node:
    """Without the reshapes, and the casts between floats, around it."""
    while True:
        is_cast = isinstance(x, Pointwise) and x.operation == "cast" and x.dtype.is_float and x.source.dtype.is_float
        if not (is_cast or (isinstance(x, View) and x.size == x.source.size and b.reshape(x.source, x.shape) is x)):
            return x
        x = x.source


def as_attention(b: Builder, scores: Node, v: Node) -> Node | None:
    """softmax(scores) @ v, if the scores are a product that is scaled, capped and masked, in that order."""
    *batch, queries, keys = scores.shape if len(scores.shape) > 1 else (0, 0)
    shape = ix.product(batch[:1]), ix.product(batch[1:]), queries, keys
    x, mask = _unmasked(b, unwrapped(b, scores), shape)
    x, scale = _unscaled(b, x)
    softcap = None
    if isinstance(x, Pointwise) and x.operation == "tanh" and scale > 0:
        softcap, (x, slope) = scale, _unscaled(b, unwrapped(b, x.source))
        scale *= slope
    if not isinstance(x, Product) or len(x.operands) > 2 or x.shape != (shape[0] * shape[1], queries, keys):
        return None
    if v.shape[:2] != (x.shape[0], keys) or x.dtype is not v.dtype or not is_supported(x.source, v):
        return None
    q, k, v = (b.reshape(one, (*shape[:2], *one.shape[1:])) for one in (x.source, b.transpose(x.operands[1]), v))
    out = attention(b, q, k, v, mask, True, scale=scale, softcap=softcap) if math.isfinite(scale) else None
    return out and b.reshape(out, (x.shape[0], *out.shape[2:]))


def _unmasked(b: Builder, x: Node, shape: ix.Shape) -> tuple[Node, Node | None]:
    if not isinstance(x, Pointwise):
        return x, None
    if x.operation == "add":
        return unwrapped(b, x.operands[0]), b.reshape(x.operands[1], shape)
    if x.operation == "where" and -math.inf in (hidden := [*map(_number, x.operands[1:])]):
        condition, shown = x.source, x.operands[2 - hidden.index(-math.inf)]
        if hidden[0] == -math.inf:
            inverse = b.apply("not", emmy.bool, beneath(condition))
            condition = b.view(inverse, condition.shape, _index_of(condition))
        return unwrapped(b, shown), b.reshape(condition, shape)
    return x, None


def _unscaled(b: Builder, x: Node) -> tuple[Node, float]:
    scale = 1.0
    while isinstance(x, Pointwise) and x.operation in ("mul", "div") and (factor := _number(x.operands[1])):
        scale, x = scale * factor if x.operation == "mul" else scale / factor, unwrapped(b, x.source)
    return x, scale
