"""The schemes that a `quantization_config` can name. Each makes a `QuantizedWeight` of one layer's tensors."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from emmy.errors import EmmyError, warn
from emmy.ops import QuantizedWeight
from emmy.torch.checkpoints.bits import as_bytes, centred, pack, unpack

Settings = dict[str, Any]
Parts = dict[str, Tensor]  # a layer's tensors, by the last word of their names
_WHOLE = 1 << 62  # a block that spans its axis
_OTHERWISE = "Use a checkpoint in another format, or an unquantised one with `quantize`."


class Scheme(ABC):
    marker: ClassVar[str]  # the tensor that only a quantised layer has
    parts: ClassVar[tuple[str, ...]]
    unused: ClassVar[tuple[str, ...]] = ()  # what is calibrated for activations and caches, which Emmy does without

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def split(self, key: str) -> tuple[str, str]:
        """The name of the weight that a tensor would be part of, and of the part."""
        layer, _, part = key.rpartition(".")
        return f"{layer}.weight", part

    def read(self, name: str, parts: Parts) -> QuantizedWeight | list[QuantizedWeight]:
        try:
            return self._read(name, parts)
        except KeyError as missing:
            raise EmmyError(f"its {missing.args[0]} is missing. Download or copy the checkpoint again.") from None
        except (IndexError, ValueError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            found = ", ".join(f"{part} {tensor.dtype} {list(tensor.shape)}" for part, tensor in parts.items())
            raise EmmyError(f"its tensors do not fit together as its quantization_config says: {found}.") from error

    @abstractmethod
    def _read(self, name: str, parts: Parts) -> QuantizedWeight | list[QuantizedWeight]: ...


def _setting(settings: Settings, name: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
    value = default if settings.get(name) is None else settings[name]
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        raise EmmyError(
            f"its quantization_config has {name} = {json.dumps(value)}, and Emmy reads "
            f"{' or '.join(map(json.dumps, allowed))}. {_OTHERWISE}"
        )
    return value


def _sizes(settings: Settings, name: str, count: int) -> tuple[int, ...]:
    """-1 stands for a whole axis."""
    sizes = settings.get(name) if count > 1 else [settings.get(name)]
    sizes = sizes if isinstance(sizes, list | tuple) else ()
    if len(sizes) != count or not all(type(size) is int and (size > 0 or size == -1) for size in sizes):
        raise EmmyError(
            f"its quantization_config has {name} = {json.dumps(settings.get(name))}. "
            f"That must be {'a positive integer' if count == 1 else f'{count} positive integers'}."
        )
    return tuple(size if size > 0 else _WHOLE for size in sizes)


def _table(settings: Settings, name: str) -> Settings:
    if not isinstance(table := settings.get(name) or {}, dict):
        raise EmmyError(f"its quantization_config has {name} = {json.dumps(table)}. That must be a JSON object.")
    return table


def _in_groups(codes: Tensor, groups: Tensor, size: int) -> tuple[Tensor, Tensor | None]:
    """The columns sorted by their group, and their order if that moved any. GPTQ's `desc_act` scatters the groups."""
    ranks, order = groups.sort(stable=True)
    plain = torch.arange(codes.shape[1], device=codes.device)
    if ranks.shape != plain.shape or not torch.equal(ranks.long(), plain // size):
        raise EmmyError(f"its g_idx does not put its {len(plain)} inputs into groups of the group_size. {_OTHERWISE}")
    return (codes, None) if torch.equal(order, plain) else (codes[:, order], order.int())


def _integers(
    bits: int, codes: Tensor, scales: Tensor, block: tuple[int, int], zeros: Tensor | None, order: Tensor | None = None
) -> QuantizedWeight:
    """From unsigned codes and zero points, a byte each. Zero points that are all in the middle are not kept."""
    if zeros is not None:
        zeros = None if (zeros == 1 << bits - 1).all() else zeros if bits == 4 else centred(zeros)
    codes = pack(codes) if bits == 4 else centred(codes).contiguous()
    return QuantizedWeight(f"int{bits}", codes, scales, block, zeros=zeros, order=order)


def _exponents(scales: Tensor) -> Tensor:
    """Powers of two are saved as plain bytes."""
    return scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales


class CompressedTensors(Scheme):
    marker = "weight_scale"
    parts = (marker, "weight", *(f"weight_{it}" for it in ("packed", "shape", "zero_point", "g_idx", "global_scale")))
    unused = ("input_scale", "input_zero_point", "input_global_scale", "k_scale", "v_scale")
    _FORMATS = (
        *("pack-quantized", "float-quantized", "int-quantized", "naive-quantized"),
        *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        _setting(_table(settings, "sparsity_config"), "format", ("dense",), "dense")
        if _table(settings, "transform_config"):
            raise EmmyError(f"it has a transform_config, whose rotations Emmy does not apply. {_OTHERWISE}")
        groups = _table(settings, "config_groups")
        self.groups = [_table(groups, name) for name in groups]
        for group in (settings, *self.groups):
            _setting(group, "format", self._FORMATS, "mixed-precision")
        for group in self.groups:
            self._check(group)
        if settings.get("kv_cache_scheme"):
            warn("this checkpoint has scales for a quantised key-value cache. Emmy keeps the cache unquantised.")

    def _check(self, group: Settings) -> None:
        weights, inputs = _table(group, "weights"), _table(group, "input_activations")
        _setting(weights, "type", ("int", "float"), "int")
        _setting(weights, "num_bits", (4, 8))
        self._block(weights)
        if _table(group, "output_activations"):
            warn("this checkpoint quantises its layers' outputs. Emmy leaves them unquantised.")
        if inputs and not self._quantizes_inputs(group):
            warn("this checkpoint also quantises activations, in a way that Emmy lacks. They stay unquantised.")
        elif inputs and not inputs.get("dynamic"):
            warn("this checkpoint has fixed scales for activations. Emmy works out each token's own instead.")

    @staticmethod
    def _block(weights: Settings) -> tuple[int, int]:
        strategy = _setting(weights, "strategy", ("tensor", "channel", "group", "tensor_group", "block"))
        if strategy == "block":
            rows, columns = _sizes(weights, "block_structure", 2)
            return rows, columns
        group = _sizes(weights, "group_size", 1)[0] if "group" in strategy else _WHOLE
        return _WHOLE if strategy == "tensor" else 1, group

    @staticmethod
    def _quantizes_inputs(group: Settings) -> bool:
        weights, inputs = group["weights"], group.get("input_activations") or {}
        is_alike = inputs.get("num_bits") == weights["num_bits"] == 8 and inputs.get("type") == weights.get("type")
        return is_alike and weights.get("symmetric", True) and "group" not in weights["strategy"]

    def _group_of(self, layer: str, kind: str, bits: int, shape: tuple[int, int], scales: Tensor) -> Settings:
        """The tensors decide, since targets name the modules of whichever release of transformers wrote them."""

        def fits(weights: Settings) -> bool:
            blocks = tuple(-(-length // size) for length, size in zip(shape, self._block(weights), strict=True))
            return (weights.get("type") or "int", weights["num_bits"], blocks) == (kind, bits, scales.shape)

        def names(target: str) -> bool:
            return bool(re.match(target[3:], layer)) if target.startswith("re:") else target == layer

        if not (groups := [group for group in self.groups if fits(group["weights"])]):
            raise ValueError
        named = [group for group in groups if any(map(names, group.get("targets") or ()))]
        return (named or [group for group in groups if "Linear" in (group.get("targets") or ())] or groups)[0]

    def _read(self, name: str, parts: Parts) -> QuantizedWeight:
        codes, scales = parts["weight"] if "weight" in parts else parts["weight_packed"], parts["weight_scale"]
        scales = torch.atleast_2d(_exponents(scales))
        if codes.dtype is torch.int32:
            n, k = parts["weight_shape"].tolist()
            kind, bits = "int", 4 if codes.shape[1] == -(-k // 8) else 8
        elif codes.dtype is torch.uint8:
            (n, k), kind, bits = (codes.shape[0], codes.shape[1] * 2), "float", 4
        elif codes.dtype in (torch.int8, torch.float8_e4m3fn):
            (n, k), kind, bits = codes.shape, "int" if codes.dtype is torch.int8 else "float", 8
        else:
            raise EmmyError(f"it has scales, but is {codes.dtype}. Save the model again with `save_compressed=True`.")
        group = self._group_of(name.removesuffix(".weight"), kind, bits, (n, k), scales)
        block, inputs = self._block(group["weights"]), self._quantizes_inputs(group)
        zeros = None if group["weights"].get("symmetric", True) else parts["weight_zero_point"]
        if zeros is None and "weight_zero_point" in parts and parts["weight_zero_point"].dtype is torch.int32:
            raise EmmyError("it has zero points, but its quantization_config says that it is symmetric.")
        groups = parts.get("weight_g_idx")
        if codes.dtype is torch.int32:
            codes, order = unpack(codes, bits)[:, :k], None
            if groups is not None and (groups >= 0).any():
                codes, order = _in_groups(codes, groups, block[1])
            if zeros is not None and zeros.dtype is torch.int32:
                zeros = unpack(zeros.T, bits).T[:n]
            elif zeros is not None:
                zeros = (zeros.int() + (1 << bits - 1)).to(torch.uint8).reshape(scales.shape)
            return _integers(bits, codes, scales, block, zeros, order)
        if groups is not None:
            raise EmmyError(f"it has a g_idx, which Emmy reads for packed integers only. {_OTHERWISE}")
        outer = parts["weight_global_scale"].reshape(1, 1) if group["weights"]["strategy"] == "tensor_group" else None
        return QuantizedWeight(
            f"{'int' if kind == 'int' else 'fp'}{bits}",
            codes,
            scales,
            block,
            zeros=None if zeros is None else zeros.reshape(scales.shape),
            outer_scales=outer,
            outer_divides=outer is not None,
            quantize_inputs=inputs,
        )


class FineGrainedFp8(Scheme):
    marker = "weight_scale_inv"  # despite its name, it multiplies
    parts = (marker, "weight")
    unused = ("activation_scale",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        _setting(settings, "fmt", ("e4m3",), "e4m3")
        self.block = _sizes(settings, "weight_block_size", 2) if settings.get("weight_block_size") else (_WHOLE,) * 2
        if _setting(settings, "activation_scheme", ("dynamic", "static"), "dynamic") == "static":
            warn("this checkpoint has fixed scales for activations. Emmy works out each token's own instead.")

    def _read(self, name: str, parts: Parts) -> QuantizedWeight:
        scales, (rows, columns) = torch.atleast_2d(_exponents(parts[self.marker])), self.block
        return QuantizedWeight("fp8", parts["weight"], scales, (rows, columns), quantize_inputs=True)


class Gptq(Scheme):
    marker = "qweight"
    parts = (marker, "qzeros", "scales", "g_idx")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.bits, (self.group,) = _setting(settings, "bits", (4, 8)), _sizes(settings, "group_size", 1)
        _setting(settings, "pack_dtype", ("int32",), "int32")
        _setting(settings, "is_marlin_format", (False,), False)
        name = "checkpoint_format" if "checkpoint_format" in settings else "format"
        self.zero_offset = int(_setting(settings, name, ("gptq", "gptq_v2"), "gptq") == "gptq")

    def _read(self, name: str, parts: Parts) -> QuantizedWeight:
        codes, order = unpack(parts["qweight"].T, self.bits), None
        if "g_idx" in parts:
            codes, order = _in_groups(codes, parts["g_idx"], self.group)
        elif self.settings.get("desc_act"):
            raise KeyError("g_idx")
        zeros = unpack(parts["qzeros"], self.bits).T + self.zero_offset & (1 << self.bits) - 1
        return _integers(self.bits, codes, parts["scales"].T, (1, self.group), zeros, order)


class Awq(Scheme):
    marker = "qweight"
    parts = (marker, "qzeros", "scales")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        _setting(settings, "bits", (4,), 4)
        _setting(settings, "version" if "version" in settings else "format", ("gemm",), "gemm")
        _setting(settings, "zero_point", (True,), True)
        if settings.get("backend") == "llm-awq":
            raise EmmyError(f"it is in llm-awq's packing, and Emmy reads AutoAWQ's. {_OTHERWISE}")
        (self.group,) = _sizes(settings, "group_size", 1)

    def _read(self, name: str, parts: Parts) -> QuantizedWeight:
        def by_output(words: Tensor) -> Tensor:
            """A word holds the outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
            return unpack(words, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T

        return _integers(4, by_output(parts["qweight"]), parts["scales"].T, (1, self.group), by_output(parts["qzeros"]))


class Mxfp4(Scheme):
    """As gpt-oss has it, for all of a layer's experts at once."""

    marker = "blocks"
    parts = (marker, "scales")

    def split(self, key: str) -> tuple[str, str]:
        name, _, part = key.rpartition("_")
        return name, part

    def _read(self, name: str, parts: Parts) -> list[QuantizedWeight]:
        blocks, scales = as_bytes(parts["blocks"]).flatten(2), _exponents(parts["scales"])
        return [QuantizedWeight("fp4", *pair, (1, 32)) for pair in zip(blocks, scales, strict=True)]


SCHEMES: dict[str, type[Scheme]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": FineGrainedFp8,
    "gptq": Gptq,
    "awq": Awq,
    "mxfp4": Mxfp4,
}


def scheme_of(settings: Any) -> Scheme:
    settings = _table({"quantization_config": settings}, "quantization_config")
    return SCHEMES[_setting(settings, "quant_method", tuple(SCHEMES))](settings)
