"""Encodes the descriptors that TMA copies read."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from emmy.ir.formula import evaluate_formula
from emmy.ir.launch import MAP_ALIGNMENT, MAP_BYTES, TensorMap
from emmy.ir.types import DType
from emmy.runtime.cuda import driver
from emmy.runtime.cuda.driver import Card

Shape = tuple[int, ...]
_ELEMENTS = {"f16": "FLOAT16", "bf16": "BFLOAT16", "f32": "FLOAT32", "i32": "INT32", "u32": "UINT32", "i64": "INT64"}
_ELEMENTS |= {"i16": "UINT16", "u16": "UINT16", "u64": "UINT64"}  # a copy needs only the width
_PITCH_UNIT = 16
_MAX_PITCH = (1 << 40) - _PITCH_UNIT
# On Blackwell the driver sets a bit in maps of small arrays that makes the hardware read past their allocation.
_SMALL_BYTES = 1 << 17
_READ_AHEAD_BIT = 1 << 21
_Storage = ctypes.c_char * (MAP_BYTES + MAP_ALIGNMENT)


class Encoder:
    """Makes the maps of one array layout, at any address."""

    def __init__(
        self, card: Card, dtype: DType, lengths: Shape, pitches: Shape, box: Shape, swizzle: int, to_tf32: bool
    ) -> None:
        api, rank = driver.api(), len(lengths)
        self.card = card
        name = "TFLOAT32" if to_tf32 else _ELEMENTS.get(dtype.name, "UINT8")
        element = getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}")
        self.head = int(element), rank
        self.tail = (
            (ctypes.c_uint64 * rank)(*lengths),
            (ctypes.c_uint64 * rank)(*pitches or (_PITCH_UNIT,)),  # rank 1 needs a list all the same
            (ctypes.c_uint32 * rank)(*box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            int(api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}")),
            int(api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
            int(api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        reach = lengths[0] * dtype.bytes + sum((n - 1) * pitch for n, pitch in zip(lengths[1:], pitches, strict=True))
        self.needs_repair = card.capability >= (10, 0) and reach < _SMALL_BYTES


@functools.lru_cache(maxsize=8192)
def encode(encoder: Encoder, address: int) -> tuple[Any, int]:
    """The map's storage, and where its bytes lie. It depends on nothing but these two, so it cannot be stale."""
    storage = _Storage()
    start = (ctypes.addressof(storage) + MAP_ALIGNMENT - 1) & -MAP_ALIGNMENT
    arguments = ctypes.c_void_p(start), *encoder.head, ctypes.c_void_p(address), *encoder.tail
    encode_tiled = driver.c_function("cuTensorMapEncodeTiled")  # cuda.bindings would hand it a misaligned map
    if encode_tiled(*arguments):  # this thread may have no context
        with encoder.card.current():
            if status := encode_tiled(*arguments):
                raise driver.failure("cuTensorMapEncodeTiled", driver.api().CUresult(status))
    if encoder.needs_repair:
        ctypes.c_uint64.from_address(start + 8).value &= ~_READ_AHEAD_BIT
    return storage, start


_encoder = functools.lru_cache(maxsize=1024)(Encoder)


def encoder_for(
    card: Card, spec: TensorMap, dtype: DType, shape: Sequence[int], strides: Sequence[int], facts: Sequence[Any]
) -> Encoder:
    lengths = tuple([evaluate_formula(extent, facts) for extent in spec.extents])
    if min(lengths) <= 0:  # every box lies outside, and the map must describe memory that exists
        lengths = (1,) * len(lengths)
    pitches = [lengths[0] * dtype.bytes]
    for axis, inner_length in zip(spec.axes[1:], (1, *lengths[1:]), strict=False):
        # Nothing is reached through the stride of an axis of length 1, so a dense array's stands in for it.
        dense = min(-(-pitches[-1] * inner_length // _PITCH_UNIT) * _PITCH_UNIT, _MAX_PITCH)
        pitches.append(strides[axis] * dtype.bytes if shape[axis] > 1 and 0 not in shape else dense)
    return _encoder(card, dtype, lengths, tuple(pitches[1:]), tuple(spec.box_for(lengths)), spec.swizzle, spec.to_tf32)
