"""Linear layers with quantised weights, their operators, and `quantize`, which puts them into a model."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import emmy
from emmy.ops import QuantizedWeight
from emmy.ops.products import quantized_linear
from emmy.ops.quantizing import checked_format
from emmy.ops.weights import ARRAYS, flatten, unflatten
from emmy.torch import linear_layers
from emmy.torch.autodiff import is_transformed, is_unobserved
from emmy.torch.marks import Forward, Mark, is_recorded, mark_of
from emmy.torch.operators import linear_with
from emmy.torch.options import block, decode, encode
from emmy.torch.tensors import FLOATS, autocast_dtype, fault, realign

Model = TypeVar("Model", bound=nn.Module)
_AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class QuantizedLinear(nn.Module):
    """`nn.Linear` with a `QuantizedWeight` of tensors, which become its buffers. `dtype` is that of `.weight`.

    Gradients reach the input and the bias. `.to(dtype)` changes the bias, and leaves codes and scales as they are.
    """

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedWeight) or not all(map(torch.is_tensor, weight.arrays().values())):
            raise emmy.EmmyError("`weight` must be a QuantizedWeight of tensors, as emmy.ops.quantize makes of one.")
        self.out_features, self.in_features = weight.shape
        if bias is not None and not (torch.is_tensor(bias) and bias.shape == weight.shape[:1] and bias.dtype in FLOATS):
            raise emmy.EmmyError(f"`bias` must be None, or a float tensor of shape {weight.shape[:1]}.")
        self.dtype = dtype or (torch.get_default_dtype() if bias is None else bias.dtype)
        self._settings, *arrays = flatten(weight)
        for name, array in zip(ARRAYS, arrays, strict=True):
            self.register_buffer(name, None if array is None else array.detach())
        is_ready = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_ready else nn.Parameter(bias, requires_grad=False))  # type: ignore[arg-type]

    @property
    def quantized_weight(self) -> QuantizedWeight:
        return unflatten(self._settings, *self._arrays())

    @property
    def weight(self) -> Tensor:
        """A dequantised copy, made at each use, for code that reads a linear layer's weight itself."""
        return _dequantize(self.dtype, self._settings, *self._arrays())

    def _arrays(self) -> list[Tensor | None]:
        return [self._buffers[name] for name in ARRAYS]

    def forward(self, input: Tensor) -> Tensor:
        if (dtype := autocast_dtype(input)) is not None:
            input = input.to(dtype)
        if not torch.compiler.is_compiling() and is_transformed():
            bias = None if self.bias is None else self.bias.to(input.dtype)
            return nn.functional.linear(input, _dequantize(input.dtype, self._settings, *self._arrays()), bias)
        mark = mark_of(self)
        options = "" if mark is None or is_recorded() else mark.request.options
        return (_run_linear if is_unobserved(input) else _linear)(
            input, self.bias, options, self._settings, *self._arrays()
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Codes and scales pass as integers, which a change of dtype leaves alone."""
        own = {id(array) for array in self._arrays()}

        def keeping_bits(tensor: Tensor) -> Tensor:
            if id(tensor) not in own:
                return fn(tensor)
            bits = tensor.view(_AS_INTEGERS[tensor.itemsize])
            if (moved := fn(bits)).dtype is not bits.dtype:
                raise emmy.EmmyError("`.type` would convert a quantised layer's codes. Use `.to(dtype)`.")
            return tensor if moved is bits else moved.view(tensor.dtype)

        super()._apply(keeping_bits, recurse)
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.get_buffer("codes").device)).dtype
        return self

    def extra_repr(self) -> str:
        return f"{self.quantized_weight}, bias={self.bias is not None}"


@emmy.entry_point
def quantize(model: Model, format: str, *, group: int | None = None) -> Model:
    """Replaces the model's linear layers by `QuantizedLinear`, in place and one at a time, and returns the model.

    `format` and `group` are those of `emmy.ops.quantize`. A language model's head stays, as does a tied weight.
    """
    layers = chosen_layers(model, format, group)
    for name, layer in layers.items():
        if reason := _refusal(layer):
            raise emmy.EmmyError(f"`{name}` cannot be quantised, as {reason}")
    places = [(parent, key) for parent in model.modules() if not _is_linear(parent) for key in parent._modules]
    while layers:  # so that each weight is freed before the next is quantised
        layer = layers.pop(next(iter(layers)))
        realign(layer)
        weight = layer.weight.detach() if type(layer) is nn.Linear else layer.weight.detach().t()
        new = QuantizedLinear(emmy.ops.quantize(weight, format, group=group), layer.bias, weight.dtype)
        new.train(layer.training)
        if mark := mark_of(layer):
            new._emmy = Mark(mark.request)  # type: ignore[assignment]
        for parent, key in places:
            if parent._modules[key] is layer:
                setattr(parent, key, new)
    for module in model.modules():  # but for a model of peft, which saves only its adapters
        if _is_pretrained(module) and any(isinstance(it, QuantizedLinear) for it in module.modules()):
            forbid_saving(module)
    return model


def forbid_saving(model: Any) -> None:
    """transformers would write the layers' buffers under a plain configuration, and read back random weights."""
    model.save_pretrained = _refuse_to_save


def _refuse_to_save(*arguments: Any, **keywords: Any) -> None:
    raise emmy.EmmyError(
        "Emmy's quantised layers are in no checkpoint's format, and cannot be saved. Keep the original."
    )


def chosen_layers(model: nn.Module, format: str, group: int | None) -> dict[str, Any]:
    """The layers that `quantize` replaces, by name. The model may be on the meta device."""
    if not isinstance(model, nn.Module):
        raise emmy.EmmyError(f"quantize takes a torch.nn.Module, not a {type(model).__name__}.")
    if _is_linear(model):
        raise emmy.EmmyError("a lone layer cannot be replaced in place. Wrap it in torch.nn.Sequential.")
    unit = 2 if checked_format(format, group)[0] in ("int4", "fp4") else 1
    modules: dict[str, Any] = dict(model.named_modules())
    uses = Counter(id(one) for module in modules.values() for one in module.parameters(recurse=False))
    heads = [one.get_output_embeddings() for one in modules.values() if _is_pretrained(one)]
    return {
        name: layer
        for name, layer in modules.items()
        if _is_linear(layer) and layer not in heads and uses[id(layer.weight)] <= 1 and layer.weight.numel()
        if layer.weight.shape[type(layer) is nn.Linear] % unit == 0
    }


def _is_linear(module: nn.Module) -> bool:
    return type(module) in linear_layers.forwards()


def _is_pretrained(module: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(module, sys.modules["transformers"].PreTrainedModel)


def _refusal(layer: Any) -> str | None:
    has_own_forward = not isinstance(vars(layer).get("forward"), Forward | None)
    if has_own_forward or any(getattr(layer, hooks) for hooks in _HOOKS):
        return "it has a hook or a forward of its own, which would be lost. Quantise first, and add that afterwards."
    if layer.weight.is_meta:
        return "its weight is on the meta device. Load the weights first, or use emmy.torch.load(..., quantize=)."
    reason = fault(layer.weight, FLOATS)
    return None if reason is None or "misaligned" in reason else f"its weight {reason}. Convert it first."


def _run_linear(x: Tensor, bias: Tensor | None, options: str, settings: str, *arrays: Tensor | None) -> Tensor:
    with block(options):
        return quantized_linear(x, bias, None, None, None, settings, *arrays)


def _run_dequantize(dtype: torch.dtype, settings: str, *arrays: Tensor | None) -> Tensor:
    return unflatten(settings, *arrays).dequantize(dtype)


def _shape_of(settings: str, arrays: tuple[Tensor | None, ...]) -> tuple[int, int]:
    """`int` also pins down a length that `torch.compile` has made symbolic."""
    for array in filter(torch.is_tensor, arrays):
        [*map(int, array.shape)]  # type: ignore[union-attr]
    return tuple(decode(settings)["shape"])


def _linear_result(x: Tensor, bias: Tensor | None, options: str, settings: str, *arrays: Tensor | None) -> Tensor:
    n, k = _shape_of(settings, arrays)
    if x.ndim == 0 or x.shape[-1] != k:
        raise emmy.EmmyError(f"the input has shape {tuple(x.shape)}, but this layer takes rows of {k}.")
    return x.new_empty((*x.shape[:-1], n))


def _dequantize_result(dtype: torch.dtype, settings: str, *arrays: Any) -> Tensor:
    return arrays[0].new_empty(_shape_of(settings, arrays), dtype=dtype)


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, ctx.options, ctx.settings, *arrays = inputs
    ctx.save_for_backward(*arrays)


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The rounding of a quantised input counts as the identity. One layer's weight is expanded for a moment."""
    for_x = for_bias = None
    if ctx.needs_input_grad[0]:
        weight = _dequantize(gradient.dtype, ctx.settings, *ctx.saved_tensors)
        for_x = linear_with(gradient, weight.t(), None, encode(decode(ctx.options) | {"accumulate": "fp32"}))
    if ctx.needs_input_grad[1]:
        for_bias = gradient.sum_to_size(gradient.shape[-1])
    return for_x, for_bias, *[None] * (2 + len(ARRAYS))


_operator = functools.partial(torch.library.custom_op, mutates_args=())
_WEIGHT = ", ".join(["str settings", *(f"Tensor? {name}" for name in ARRAYS)])

_linear = _operator(
    "emmy::quantized_linear", _run_linear, schema=f"(Tensor x, Tensor? bias, str options, {_WEIGHT}) -> Tensor"
)
_linear.register_fake(_linear_result)
_linear.register_autograd(_linear_backward, setup_context=_save_weight)

_dequantize = _operator("emmy::dequantize", _run_dequantize, schema=f"(ScalarType dtype, {_WEIGHT}) -> Tensor")
_dequantize.register_fake(_dequantize_result)
