"""Moves codes between the packings of checkpoints and `QuantizedWeight`'s, with a byte for each on the way."""

import dataclasses

import torch
from torch import Tensor

from emmy.ops import QuantizedWeight
from emmy.torch.tensors import HALVES


def as_bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(torch.uint8)


def unpack(words: Tensor, bits: int) -> Tensor:
    """The fields of 4 or 8 bits along the last axis, lowest bits first."""
    data = as_bytes(words)
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(-2)


def pack(nibbles: Tensor) -> Tensor:
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous()


def centred(codes: Tensor) -> Tensor:
    """Unsigned bytes less 128."""
    return (codes ^ 128).view(torch.int8)


def for_products(weight: QuantizedWeight, dtype: torch.dtype) -> QuantizedWeight:
    """The same values, as products read them quickest: a group's scales together, and in `dtype` if that is exact."""
    arrays = {name: one for name, one in weight.arrays().items() if name not in ("codes", "order")}
    scales = arrays["scales"]
    if dtype in HALVES and scales.dtype in (*HALVES, torch.float32) and not weight.quantize_inputs:
        arrays["scales"] = scales.to(dtype) if torch.equal(scales.to(dtype).float(), scales.float()) else scales
    return dataclasses.replace(weight, **{name: one.T.contiguous().T for name, one in arrays.items()})
