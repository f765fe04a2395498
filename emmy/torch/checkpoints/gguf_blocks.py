"""GGUF's block types. Each function takes the bytes [N, blocks of a row, bytes of a block], and changes no value."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from emmy.ops import QuantizedWeight
from emmy.torch.checkpoints.bits import pack


def _as(dtype: torch.dtype, data: Tensor) -> Tensor:
    return data.flatten(1).clone(memory_format=torch.contiguous_format).view(dtype)


def _planes(data: Tensor, run: int, bits: int) -> Tensor:
    """In each run of bytes, the lowest field of every byte comes first, then the next field of every byte."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data.unflatten(2, (-1, 1, run)) >> shifts[:, None]).bitwise_and_((1 << bits) - 1).flatten(1)


def _five_bits(data: Tensor) -> Tensor:
    return (_planes(data[..., 4:], 16, 4) | _planes(data[..., :4], 1, 1) << 4).view(torch.int8)


def _q4_0(blocks: Tensor) -> QuantizedWeight:
    scale, codes = blocks.split((2, 16), 2)
    return QuantizedWeight("int4", pack(_planes(codes, 16, 4)), _as(torch.float16, scale), (1, 32))


def _q4_1(blocks: Tensor) -> QuantizedWeight:
    scale, offset, codes = blocks.split((2, 2, 16), 2)
    scales, minimums = _as(torch.float16, scale), -_as(torch.float16, offset)
    return QuantizedWeight("int4", pack(_planes(codes, 16, 4)), scales, (1, 32), zeros=0, minimums=minimums)


def _q5_0(blocks: Tensor) -> QuantizedWeight:
    scale, codes = blocks.split((2, 20), 2)
    return QuantizedWeight("int8", _five_bits(codes) - 16, _as(torch.float16, scale), (1, 32))


def _q5_1(blocks: Tensor) -> QuantizedWeight:
    scale, offset, codes = blocks.split((2, 2, 20), 2)
    scales, minimums = _as(torch.float16, scale), -_as(torch.float16, offset)
    return QuantizedWeight("int8", _five_bits(codes), scales, (1, 32), minimums=minimums)


def _q8_0(blocks: Tensor) -> QuantizedWeight:
    scale, codes = blocks.split((2, 32), 2)
    return QuantizedWeight("int8", _as(torch.int8, codes), _as(torch.float16, scale), (1, 32))


def _two_levels(head: Tensor) -> dict[str, Any]:
    """Eight scales and minimums of 6 bits. The last four of each keep their high bits in the first four's bytes."""
    scale, minimum, first, second, rest = head.split((2, 2, 4, 4, 4), 2)
    return {
        "scales": torch.cat((first & 63, rest & 15 | first >> 6 << 4), 2).flatten(1),
        "minimums": torch.cat((second & 63, rest >> 4 | second >> 6 << 4), 2).flatten(1),
        "block": (1, 32),
        "outer_scales": _as(torch.float16, scale),
        "outer_minimums": _as(torch.float16, minimum),
    }


def _q4_k(blocks: Tensor) -> QuantizedWeight:
    head, codes = blocks.split((16, 128), 2)
    return QuantizedWeight("int4", pack(_planes(codes, 32, 4)), zeros=0, **_two_levels(head))


def _q5_k(blocks: Tensor) -> QuantizedWeight:
    head, high, low = blocks.split((16, 32, 128), 2)
    codes = _planes(high, 32, 1).mul_(16).add_(_planes(low, 32, 4))
    return QuantizedWeight("int8", codes.view(torch.int8), **_two_levels(head))


def _q6_k(blocks: Tensor) -> QuantizedWeight:
    low, high, scales, scale = blocks.split((128, 64, 16, 2), 2)
    codes = _planes(high, 32, 2).mul_(16).add_(_planes(low, 64, 4)).view(torch.int8).sub_(32)
    return QuantizedWeight("int8", codes, _as(torch.int8, scales), (1, 16), outer_scales=_as(torch.float16, scale))


def _mxfp4(blocks: Tensor) -> QuantizedWeight:
    scale, codes = blocks.split((1, 16), 2)
    return QuantizedWeight("fp4", pack(_planes(codes, 16, 4)), _as(torch.float8_e8m0fnu, scale), (1, 32))


# A file that is named for one type has others too: Q4_1 in a Q4_0, and Q5_0, Q5_K, Q6_K and Q8_0 in a Q4_K_M.
READERS: dict[str, Callable[[Tensor], QuantizedWeight]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "MXFP4": _mxfp4,
}
