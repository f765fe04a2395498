"""Products, convolutions, attention, and Emmy's own operators."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

import emmy
from emmy.graph.attention import as_attention, attention, attention_and_lse, attention_backward, is_supported, unwrapped
from emmy.graph.ir import index as ix
from emmy.graph.ir.index import Size, axes, nominal
from emmy.graph.ir.nodes import Node
from emmy.graph.quantized import quantized_product
from emmy.ops.weights import ARRAYS, as_codes
from emmy.torch import losses
from emmy.torch.lowering.rules import Context, Unsupported, lowers
from emmy.torch.operators import DIFFERENTIABLE, attention_options

_SMALL_RESULT, _LONG_SUM = 1 << 20, 4096
_FILTERS_WORTH_A_COPY, _SMALL_COPY = 384, 1 << 20


def _batched(g: Context, a: Node, b: Node, bias: Node | None = None) -> Node:
    """The bias is added before the sum is rounded."""
    scores = g.softmaxes.get(unwrapped(g, a))
    if scores is not None and bias is None and (out := as_attention(g, scores, b)) is not None:
        return out
    shape, k = (*a.shape[:2], b.shape[2]), a.shape[2]
    is_long = not isinstance(k, int) or k >= max(_LONG_SUM, 8 * max(map(nominal, shape[1:])))
    is_long = is_long and not g.is_batch_invariant
    if a.dtype.is_float and is_long and isinstance(size := ix.product(shape), int) and 0 < size <= _SMALL_RESULT:
        dtype = a.dtype if bias is None else emmy.f32  # too few tiles for the card: the library splits the sum
        (result,) = g.call("emmy.ops.matmul({}, {}, out={})", [a, b], (shape, dtype))
    else:
        result = g.product(a, b)
    return result if bias is None else g.apply("add", a.dtype, result, g.operand(bias, a.dtype), follows_source=True)


def _mm(g: Context, a: Node, b: Node, bias: Node | None = None) -> Node:
    result = _batched(g, g.reshape(a, (1, *a.shape)), g.reshape(b, (1, *b.shape)), bias)
    return g.reshape(result, result.shape[1:])


lowers("mm")(lambda g, a, b: _mm(g, a, b))
lowers("bmm")(lambda g, a, b: _batched(g, a, b))


@lowers("addmm baddbmm")
def _addmm(g: Context, x: Node, a: Node, b: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    multiply = _mm if len(a.shape) == 2 else _batched
    if beta == 1 and alpha == 1 and len(a.shape) == 2:
        return multiply(g, a, b, x)
    result = multiply(g, a, b)
    result = result if alpha == 1 else g.compute("mul", result, alpha)
    if beta == 0:  # which leaves out even a NaN
        return result
    addend = g.operand(x if beta == 1 else g.compute("mul", x, beta), g.dtype)
    return g.apply("add", g.dtype, result, addend, follows_source=True)


@lowers("_grouped_mm transformers::grouped_mm_fallback")
def _grouped(g: Context, a: Node, b: Node, offs: Node | None = None, bias: Any = None, out_dtype: Any = None) -> Node:
    if bias is not None or len(b.shape) != 3 or a.dtype is not g.dtype:
        raise Unsupported("only groups of rows are lowered, with no bias or other dtype")
    return _batched(g, a, b) if offs is None else g.grouped_product(a, b, offs)


@lowers("convolution")
def _convolution(
    g: Context, x: Node, weight: Node, bias: Node | None, stride: Sequence[Size], padding: Sequence[Size],
    dilation: Sequence[Size], transposed: bool, output_padding: Any, groups: int,
) -> Node:  # fmt: skip
    """A product of the windows with the filters. Where they cannot be gathered, they are copied out."""
    (batch, filters, *places), (_, channels, *window) = g.shape, weight.shape
    stride, padding, dilation = (list(items) * (len(window) // len(items)) for items in (stride, padding, dilation))
    if transposed or not x.dtype.is_float:
        raise Unsupported("it is transposed, or of integers")
    steps = dict(stride=tuple(stride), padding=tuple(padding), dilation=tuple(dilation))
    is_static = all(isinstance(it, int) for it in (*stride, *padding, *dilation, *window))
    is_deep = isinstance(channels, int) and channels % 8 == 0 and channels >= 32
    if is_static and is_deep and groups == 1 and x.dtype.bits == 16 and window != stride:
        last = 0, *range(2, len(x.shape)), 1
        text = ", ".join(["{0}, {1}", "{3}, {2}" if bias else "{2}", *(f"{name}={it}" for name, it in steps.items())])
        operands = [g.permute(x, last), g.permute(weight, last), *filter(None, [bias])]
        (out,) = g.call(f"convolve({text})", operands, ((batch, *places, filters), x.dtype))
        return g.permute(out, [last.index(axis) for axis in range(len(last))])
    for axis, amount in enumerate(padding, 2):
        x = g.pad(x, axis, amount, amount, 0)
    shape = groups, batch, *places, channels, *window
    (group, item, *at), (channel, *within) = axes(shape)[: 2 + len(places)], axes(shape)[2 + len(places) :]
    positions = (
        place * step + offset * gap for place, step, offset, gap in zip(at, stride, within, dilation, strict=True)
    )
    windows = g.view(x, shape, (item, group * channels + channel, *positions))
    rows, k, n = batch * ix.product(places), channels * ix.product(window), filters // groups
    a, b = g.reshape(windows, (groups, rows, k)), g.reshape(weight, (groups, n, k))
    bias = bias and g.reshape(bias, (groups, 1, n))
    if channels == 1 and groups > 1:  # depthwise, so no window is copied
        terms = g.wide("mul", g.reshape(a, (groups, rows, 1, k)), g.reshape(b, (groups, 1, n, k)))
        order = (1, 0, 2 + len(places), *range(2, 2 + len(places)), 3 + len(places))
        sums = g.reduce("sum", g.permute(g.reshape(terms, (groups, batch, *places, n, k)), order), [len(order) - 1], 0)
        sums = g.reshape(sums, g.shape)
        return g.wide("add", sums, g.reshape(bias, (filters, *[1] * len(places)))) if bias else sums
    overlaps = nominal(windows.size) > 2 * nominal(x.size)
    if overlaps and nominal(n) < _FILTERS_WORTH_A_COPY and nominal(windows.size) > _SMALL_COPY:
        raise Unsupported("its windows overlap, and it has too few filters to pay for a copy of them")
    result = g.reshape(_batched(g, a, g.transpose(b), bias), (groups, batch, *places, n))
    return g.reshape(g.permute(result, (1, 0, 2 + len(places), *range(2, 2 + len(places)))), g.shape)


@lowers("emmy::scaled_dot_product_attention")
def _sdpa(g: Context, q: Node, k: Node, v: Node, mask: Node | None, causal: bool, scale: float, *_: Any) -> Node:
    if causal:  # PyTorch lines the first query up with the first key
        shape = q.shape[2], k.shape[2]
        mask = g.compare("le", g.positions(shape, 1), g.positions(shape, 0))
    return attention(g, q, k, v, mask, scale=scale)


def _plainly(options: str) -> None:
    if options:
        raise Unsupported("it has options of its own, and so stays a call of Emmy's operator")


@lowers("emmy::attention")
def _attention(
    g: Context, q: Node, k: Node, v: Node, mask: Node | None, kv_lengths: Node | None, causal: bool, window: Any,
    scale: float | None, softcap: float | None, options: str,
) -> Node:  # fmt: skip
    _plainly(options)
    if kv_lengths is not None or not is_supported(q, v):
        raise Unsupported("it stays a call of Emmy's operator")
    scale = 1 / math.sqrt(nominal(q.shape[3])) if scale is None else scale
    return g.permute(
        attention(g, q, k, v, mask, scale=scale, causal=causal, window=window, softcap=softcap), (0, 2, 1, 3)
    )


def _attention_arguments(arguments: Sequence[Any]) -> tuple[list[Node], dict[str, Any]]:
    operands, options, rules = attention_options(arguments)
    _plainly(options)
    if not all(isinstance(rules[name], int | float | None) for name in ("scale", "softcap", "dropout")):
        raise Unsupported("one of its numbers is known only at run time, and so it stays a call of Emmy's operator")
    return operands, rules


@lowers("emmy::attention_and_lse")
def _attention_and_lse(g: Context, *arguments: Any) -> list[Node]:
    operands, rules = _attention_arguments(arguments)
    out, lse = attention_and_lse(g, *operands, **rules)
    return [g.permute(out, (0, 2, 1, 3)), lse]


@lowers("emmy::attention_backward")
def _attention_backward(g: Context, grad: Node, out: Node, lse: Node, wanted: Sequence[bool], *arguments: Any) -> Any:
    operands, rules = _attention_arguments(arguments)
    arrays = g.permute(grad, (0, 2, 1, 3)), *operands, g.permute(out, (0, 2, 1, 3)), lse
    found = iter(attention_backward(g, arrays, list(itertools.compress(DIFFERENTIABLE, wanted)), **rules))
    return [next(found) if is_wanted else g.constant(0, out.dtype, (0,)) for is_wanted in wanted]


@lowers("emmy::rms_norm")
def _rms_norm(g: Context, x: Node, weight: Node | None, eps: float) -> Node:
    text = f"emmy.ops.rms_norm({{}}, {'None' if weight is None else '{}'}, {_number_text(eps)}, out={{}})"
    return g.call(text, [x, *filter(None, [weight])], (x.shape, x.dtype))[0]


@lowers("emmy::rms_norm_backward")
def _rms_norm_backward(g: Context, grad: Node, x: Node, weight: Node | None, eps: float) -> list[Node]:
    sources, place = [x, *filter(None, [weight])], "None" if weight is None else "{}"
    text = f"emmy.ops.rms_norm_backward({{}}, {{}}, {place}, {_number_text(eps)}, into=({{}}, {place}))"
    found = g.call(text, [grad, *sources], *((one.shape, one.dtype) for one in sources))
    return [*found, g.constant(0, x.dtype, (0,))][:2]


@lowers("emmy::linear_cross_entropy")
def _losses(g: Context, x: Node, weight: Node, bias: Node | None, targets: Node, *rest: Any) -> list[Node]:
    text = f"emmy.ops.linear_cross_entropy({{}}, {{}}, {{}}, {_loss_settings(bias, *rest)}, out={{}}, lse={{}})"
    return g.call(text, [x, weight, targets, *filter(None, [bias])], *[(x.shape[:1], emmy.f32)] * 2)


@lowers("emmy::linear_cross_entropy_backward")
def _loss_gradients(
    g: Context, grad: Node, lse: Node, wanted: Sequence[bool], x: Node, weight: Node, bias: Any, targets: Node,
    *rest: Any,
) -> list[Node]:  # fmt: skip
    wrt = tuple(itertools.compress(losses.DIFFERENTIABLE, wanted))
    sources = itertools.compress((x, weight, bias), wanted)
    text = f"{'{}, ' * 5}{_loss_settings(bias, *rest)}, wrt={wrt}, into=({'{}, ' * len(wrt)})"
    operands, results = [grad, x, weight, targets, lse, *filter(None, [bias])], [(it.shape, it.dtype) for it in sources]
    found = iter(g.call(f"emmy.ops.linear_cross_entropy_backward({text})", operands, *results))
    return [next(found) if is_wanted else g.constant(0, emmy.f32, (0,)) for is_wanted in wanted]


def _loss_settings(bias: Node | None, *rest: Any) -> str:
    _plainly(rest[-1])
    return ", ".join(["{}"] * bool(bias) + [f"{name}={it}" for name, it in losses.settings_of(*rest).items()])


def _number_text(number: Any) -> str:
    if not (isinstance(number, int | float) and math.isfinite(number)):
        raise Unsupported("its eps is no finite constant, and so it stays a call of Emmy's operator")
    return repr(number)


@lowers("emmy::linear")
def _linear(g: Context, x: Node, weight: Node, bias: Node | None, options: str) -> Node:
    _plainly(options)
    if len(weight.shape) != 2 or weight.dtype is not x.dtype:
        raise Unsupported("it stays a call of Emmy's operator")
    return g.reshape(_mm(g, g.reshape(x, (ix.product(x.shape[:-1]), x.shape[-1])), g.transpose(weight), bias), g.shape)


@lowers("emmy::quantized_linear")
def _quantized_linear(g: Context, x: Node, bias: Node | None, options: str, settings: str, *given: Node | None) -> Node:
    _plainly(options)
    arrays = {name: array for name, array in zip(ARRAYS, given, strict=True) if array is not None}
    if x.dtype not in (emmy.f16, emmy.bf16, emmy.f32):
        raise Unsupported("it stays a call of Emmy's operator")
    rows, weight = g.reshape(x, (ix.product(x.shape[:-1]), x.shape[-1])), as_codes(settings, arrays)
    result = quantized_product(g, rows, weight, arrays.get("order"), json.loads(settings)["quantize_inputs"])
    if bias is not None:
        result = g.apply("add", x.dtype, result, bias, follows_source=True)
    return g.reshape(result, g.shape)
