"""Takes over the layers of a model that transformers has loaded quantised."""

from typing import Any

import torch
from torch import Tensor, nn

from emmy.errors import EmmyError, warn
from emmy.ops import QuantizedWeight
from emmy.torch.checkpoints.bits import for_products
from emmy.torch.checkpoints.schemes import SCHEMES, Gptq, Scheme, scheme_of
from emmy.torch.checkpoints.stored import about
from emmy.torch.quantized import QuantizedLinear, forbid_saving

_PROBE_TOLERANCE = 0.02  # five times bf16's rounding. A zero point that is off by one makes about 0.3.


def adopt(model: Any) -> None:
    """Replaces all of its quantised layers, or none: the scheme's own library looks after them as a whole."""
    settings = getattr(model.config, "quantization_config", None)
    if not hasattr(model, "hf_quantizer") or settings is None:
        return
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    if settings.get("quant_method") not in SCHEMES:
        return
    try:
        scheme = scheme_of(settings)
        layers = {name: module for name, module in model.named_modules() if _is_quantized(module, scheme)}
        for name, module in layers.items():  # a trial, whose results are dropped so that no weight is held twice
            with about(name):
                _check(module, _converted(name, module, scheme, model.dtype), scheme)
    except EmmyError as error:
        warn(f"its quantised layers stay on PyTorch. Open the checkpoint with `emmy.torch.load`. {error.message}")
        return
    if not layers:
        return
    dtype = model.dtype
    for name in list(layers):
        model.set_submodule(name, _converted(name, layers.pop(name), scheme, dtype))
    if hasattr(model, "ct_decompress_hook"):  # with which compressed-tensors expands the model at its first call
        vars(model).pop("ct_decompress_hook").remove()
    model.hf_quantizer.remove_quantization_config(model)
    forbid_saving(model)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: one.detach() for name, one in (*module._parameters.items(), *module._buffers.items()) if one is not None
    }


def _is_quantized(module: nn.Module, scheme: Scheme) -> bool:
    tensors = _tensors(module)
    stacks = [one for one in tensors.values() if one.ndim > 2]  # of experts, under names that vary
    return scheme.marker in tensors or any(one.itemsize == 1 or not one.is_floating_point() for one in stacks)


def _converted(name: str, module: Any, scheme: Scheme, dtype: torch.dtype) -> nn.Module:
    tensors = _tensors(module)
    known = (*scheme.parts, *scheme.unused, "bias")
    if not hasattr(module, "in_features") or scheme.marker not in tensors:
        raise EmmyError(f"it is a {type(module).__name__}, and no linear layer.")
    if "weight" in tensors and tensors["weight"].itemsize > 1:
        raise EmmyError("it has been expanded, as compressed-tensors does at a model's first call.")
    if any(tensor.is_meta for tensor in tensors.values()) or hasattr(module, "_hf_hook"):
        raise EmmyError("device_map has wrapped it.")
    if module._forward_hooks or module._forward_pre_hooks:
        raise EmmyError("it has a hook, which would be lost.")
    if isinstance(scheme, Gptq) and hasattr(module, "qzero_format"):  # GPTQModel rewrites zero points as it loads
        scheme.zero_offset = int(module.qzero_format() == 1)
    weight = scheme.read(f"{name}.weight", {part: tensor for part, tensor in tensors.items() if part in known})
    if not isinstance(weight, QuantizedWeight) or weight.shape != (module.out_features, module.in_features):
        raise EmmyError("its tensors are no longer in the checkpoint's layout.")
    return QuantizedLinear(for_products(weight, dtype), tensors.get("bias"), dtype=dtype)


@torch.no_grad()
def _check(module: Any, ours: Any, scheme: Scheme) -> None:
    """GPTQ's and AWQ's kernels may shuffle a weight in place, which only their own results show."""
    if scheme.marker != "qweight":
        return
    scales = ours.quantized_weight.scales
    x = torch.randn(4, module.in_features, generator=torch.Generator().manual_seed(0)).to(scales)
    bias = 0 if ours.bias is None else ours.bias.float()
    wanted = x.float() @ ours.quantized_weight.dequantize().T + bias
    if not (module(x).float() - wanted).norm() <= _PROBE_TOLERANCE * wanted.norm():
        raise EmmyError("its tensors are no longer in the checkpoint's layout.")
