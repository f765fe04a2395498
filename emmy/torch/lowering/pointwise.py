"""Element-wise operators, and tensors that are made from numbers."""

from __future__ import annotations

import functools
from typing import Any

import emmy
from emmy.graph.ir.nodes import Node
from emmy.torch.lowering.rules import Context, Unsupported, lowers

_OF_FLOATS = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
_SOFTPLUS_IS_LINEAR = 16  # from here on, softplus(x) rounds to x in f32


def _plain(operation: str, g: Context, *operands: Any) -> Node:
    return g.compute(operation, *operands)


def _whole(operation: str, g: Context, x: Node) -> Node:
    return g.compute(operation, x) if x.dtype.is_float else x


def _compared(operation: str, g: Context, x: Any, y: Any) -> Node:
    return g.compare(operation, x, y)


def _logical(operation: str, g: Context, *operands: Node) -> Node:
    return g.compute(operation, *operands, dtype=emmy.bool)


def _activation(operation: str, g: Context, x: Node) -> Node:
    return g.compute(operation + "16" * (g.dtype.bits == 16), x)


for _name in [*_OF_FLOATS.split(), "atan2", "neg"]:
    lowers(_name)(functools.partial(_plain, _name))
for _name in ("floor", "ceil", "trunc", "round"):
    lowers(_name)(functools.partial(_whole, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(f"{_name}.Tensor {_name}.Scalar")(functools.partial(_compared, _name))
for _name in ("and", "or", "xor", "not"):
    lowers(f"logical_{_name}")(functools.partial(_logical, _name))
for _name in ("and", "or", "xor"):
    lowers(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar")(functools.partial(_plain, _name))
for _name in ("left_shift", "right_shift"):
    lowers(f"bitwise_{_name}.Tensor bitwise_{_name}.Tensor_Scalar")(functools.partial(_plain, _name))
    lowers(f"__{_name[0]}shift__.Tensor __{_name[0]}shift__.Scalar")(functools.partial(_plain, _name))
for _name in ("sigmoid", "silu"):
    lowers(_name)(functools.partial(_activation, _name))
lowers("bitwise_not")(functools.partial(_plain, "not"))
lowers("copysign.Tensor copysign.Scalar")(functools.partial(_plain, "copysign"))
lowers("fmod.Tensor fmod.Scalar")(functools.partial(_plain, "fmod"))
lowers("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(functools.partial(_plain, "remainder"))
lowers("floor_divide floor_divide.Scalar")(functools.partial(_plain, "floor_divide"))


def _scaled(g: Context, x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else g.compute("mul", x, factor)


@lowers("add.Tensor add.Scalar")
def _add(g: Context, x: Any, y: Any, alpha: Any = 1) -> Node:
    return g.compute("add", x, _scaled(g, y, alpha))


@lowers("sub.Tensor sub.Scalar")
def _sub(g: Context, x: Any, y: Any, alpha: Any = 1) -> Node:
    return g.compute("sub", x, _scaled(g, y, alpha))


@lowers("mul.Tensor mul.Scalar")
def _mul(g: Context, x: Any, y: Any) -> Node:
    return g.operand(_scaled(g, x, y), g.dtype)


@lowers("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def _div(g: Context, x: Any, y: Any, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return g.compute("floor_divide", x, y)
    if rounding_mode is None:
        return g.compute("div", x, y)
    if g.dtype.is_float:
        return g.compute("trunc", g.compute("div", x, y))
    return g.compute("floor_divide", g.compute("sub", x, g.compute("fmod", x, y)), y)


@lowers("reciprocal")
def _reciprocal(g: Context, x: Node) -> Node:
    return g.compute("div", 1, x)


@lowers("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _pow(g: Context, x: Any, y: Any) -> Node:
    if g.dtype is emmy.bool:
        raise Unsupported("it is a power of bools")
    return g.compute("rsqrt", x) if isinstance(y, float) and y == -0.5 else g.compute("pow", x, y)


@lowers("abs")
def _abs(g: Context, x: Node) -> Node:
    return x if x.dtype is emmy.bool else g.compute("abs", x)


@lowers("sign")
def _sign(g: Context, x: Node) -> Node:
    """PyTorch gives 0 for NaN, where emmy.sign gives NaN."""
    return x if x.dtype is emmy.bool else g.compute("sub", g.compare("gt", x, 0), g.compare("lt", x, 0))


@lowers("isnan")
def _isnan(g: Context, x: Node) -> Node:
    return g.compare("ne", x, x)


@lowers("isinf")
def _isinf(g: Context, x: Node) -> Node:
    return g.apply("isinf", emmy.bool, x) if x.dtype.is_float else g.constant(False, emmy.bool, x.shape)


@lowers("clamp clamp.Tensor")
def _clamp(g: Context, x: Any, min: Any = None, max: Any = None) -> Node:
    for operation, bound in (("maximum", min), ("minimum", max)):
        x = x if bound is None else g.apply(operation, g.dtype, g.exactly(x, g.dtype), g.exactly(bound, g.dtype))
    return x


def _ignoring_nan(operation: str, g: Context, x: Node, y: Node) -> Node:
    return g.apply(operation, g.dtype, g.cast(x, g.dtype), g.cast(y, g.dtype))


for _name in ("fmax", "fmin"):
    lowers(_name)(functools.partial(_ignoring_nan, _name))
lowers("maximum clamp_min clamp_min.Tensor")(lambda g, x, y: _clamp(g, x, y))
lowers("minimum clamp_max clamp_max.Tensor")(lambda g, x, y: _clamp(g, x, None, y))
lowers("relu")(lambda g, x: _clamp(g, x, 0))
lowers("hardtanh")(lambda g, x, min_val=-1, max_val=1: _clamp(g, x, min_val, max_val))
lowers("where.self")(lambda g, condition, x, y: g.where(condition, x, y))
lowers("masked_fill.Scalar masked_fill.Tensor")(lambda g, x, mask, value: g.where(mask, value, x))


@lowers("softplus")
def _softplus(g: Context, x: Node, beta: Any = 1, threshold: Any = 20) -> Node:
    is_plain = isinstance(beta, int | float) and beta == 1
    if is_plain and isinstance(threshold, int | float) and threshold >= _SOFTPLUS_IS_LINEAR:
        return g.compute("softplus", x)
    scaled = g.wide("mul", x, beta)
    return g.where(g.compare("gt", scaled, threshold), x, g.compute("div", g.wide("softplus", scaled), beta))


@lowers("gelu")
def _gelu(g: Context, x: Node, approximate: str = "none") -> Node:
    return _activation("gelu" if approximate == "none" else "gelu_tanh", g, x)


@lowers("_to_copy prims::convert_element_type prims::copy_strided clone lift_fresh_copy")
def _convert(g: Context, x: Node, *_: Any, **__: Any) -> Node:
    """The result's dtype and strides are known, and its device is the graph's."""
    if x.dtype.is_float and g.dtype.is_integer and g.dtype.bits < 32:
        x = g.cast(x, emmy.i64)  # PyTorch wraps here, where Emmy would saturate
    return g.cast(x, g.dtype)


@lowers("copy")
def _copy(g: Context, _: Node, source: Node, non_blocking: bool = False) -> Node:
    return g.broadcast(_convert(g, source), g.shape)


def _filled(g: Context, value: Any) -> Node:
    return g.broadcast(g.exactly(value, g.dtype), g.shape)


lowers("full full_like fill.Scalar fill.Tensor")(lambda g, _, value, **__: _filled(g, value))
lowers("new_full")(lambda g, _, size, value, **__: _filled(g, value))
lowers("scalar_tensor")(lambda g, value, **_: _filled(g, value))
lowers("ones ones_like new_ones")(lambda g, *_, **__: _filled(g, 1))
lowers("zeros zeros_like new_zeros zero empty.memory_format empty_like empty_strided empty_permuted new_empty")(
    lambda g, *_, **__: _filled(g, 0)
)
lowers("new_empty_strided")(lambda g, *_, **__: _filled(g, 0))


@lowers("arange.start arange.start_step")
def _arange(g: Context, start: Any, end: Any, step: Any = 1, **_: Any) -> Node:
    are_whole = not any(isinstance(x, float | tuple) for x in (start, step))
    if not (are_whole or g.dtype.is_float):
        raise Unsupported("it counts integers in fractions")
    dtype, counts = emmy.i64 if are_whole else emmy.f32, g.positions(g.shape, 0)
    if not are_whole:
        return g.wide("fma", counts, step, start)
    return g.compute("add", g.compute("mul", counts, step, dtype=dtype), start, dtype=dtype)


lowers("arange")(lambda g, end, **_: _arange(g, 0, end))
lowers("prims::iota")(lambda g, length, start, step, **_: _arange(g, start, None, step))
