"""Launches on a GPU, with the work split by how often it must be done.

A `Plan` serves every call with the same shapes and strides. A `Ready` adds the addresses and scalars, and then only
the stream is left to look up. Neither holds an array, and neither changes once made, so threads can share them.
"""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from emmy.ir.launch import Parameter
from emmy.ir.types import DType
from emmy.runtime.conditions import Conditions
from emmy.runtime.cuda import driver
from emmy.runtime.cuda.modules import Function
from emmy.runtime.cuda.tensor_maps import Encoder, Shape, encode, encoder_for
from emmy.runtime.memo import Memo

Layout = tuple[DType, Shape, Shape]  # an array's dtype, shape and strides
StreamOf = Callable[[int], int]  # a library's current stream on a card
_WORD = (1 << 64) - 1


class _Geometry(NamedTuple):
    """What follows from the formulas."""

    blocks: tuple[int, int]
    maps: list[tuple[int, int, Encoder]]  # the parameter, its argument, and its encoder
    configs: Memo[int, Any]  # by stream


class Plan:
    """`layouts` has the arrays by index. Launches go to the first of `streams`, and are ordered with the rest."""

    def __init__(
        self, function: Function, conditions: Conditions, layouts: Mapping[int, Layout], streams: Sequence[StreamOf]
    ) -> None:
        self.function, self.conditions = function, conditions
        self.card, launch = function.card, function.launch
        self.launch_kernel = driver.api().cuLaunchKernelEx
        self.is_only_card = len(driver.cards()) == 1
        self._layouts = layouts
        self._empty = {index for index, (_, shape, _) in layouts.items() if 0 in shape}
        self.stream_of, *self.others_of = streams

        # The driver takes a list of pointers to the parameters. Lengths and strides have one home for all launches.
        self._fixed = array("Q", [self._fixed_value(parameter) & _WORD for parameter in launch.parameters])
        home = self._fixed.buffer_info()[0]
        self._varying = [
            (slot, parameter.argument, parameter.dtype if parameter.kind == "scalar" else None)
            for slot, parameter in enumerate(launch.parameters)
            if parameter.kind in ("pointer", "scalar")
        ]
        self._template = array("Q", [home + 8 * slot for slot in range(len(launch.parameters))])

        extents = [extent for entry in launch.parameters if entry.tensor_map for extent in entry.tensor_map.extents]
        formulas = [*conditions.formulas, *launch.extents, *extents]
        self._formula_scalars = sorted({step[2] for formula in formulas for step in formula if step[0] == "scalar"})
        self._geometries: Memo[tuple[Any, ...], _Geometry] = Memo(256)  # by those scalars' values

    def other_streams(self, stream: int) -> set[int]:
        return {stream_of(self.card.ordinal) for stream_of in self.others_of} - {stream}

    def _fixed_value(self, parameter: Parameter) -> int:
        if parameter.axis is None or parameter.kind not in ("length", "stride"):
            return 0
        _, shape, strides = self._layouts[parameter.argument]
        if parameter.kind == "length":
            return shape[parameter.axis]
        return strides[parameter.axis] if shape[parameter.axis] > 1 else 0

    def _measure(self, values: Sequence[Any]) -> _Geometry:
        launch = self.function.launch
        facts = [self._layouts[index][1] if index in self._layouts else value for index, value in enumerate(values)]
        if self._formula_scalars:
            self.conditions.check(facts)
        maps = [
            (slot, entry.argument, encoder_for(self.card, entry.tensor_map, *self._layouts[entry.argument], facts))
            for slot, entry in enumerate(launch.parameters)
            if entry.tensor_map
        ]
        return _Geometry(launch.blocks(facts, self.function.resident_blocks), maps, Memo(64))

    def prepare(self, values: Sequence[Any]) -> Ready:
        """`values` has an address for each array, and a number for each scalar."""
        scalars = self._formula_scalars
        key = tuple([repr(values[index]) for index in scalars]) if scalars else ()  # since 0.0 == -0.0
        geometry = self._geometries.get(key) or self._geometries.remember(key, self._measure(values))
        cells = array(
            "Q", [values[index] if dtype is None else _bits(values[index], dtype) for _, index, dtype in self._varying]
        )
        pointers, cell = self._template[:], cells.buffer_info()[0]
        for slot, _, _ in self._varying:
            pointers[slot] = cell
            cell += 8
        storage: list[Any] = [cells, pointers]
        for slot, index, encoder in geometry.maps:
            encoded, pointers[slot] = encode(
                encoder, self.card.spare_address if index in self._empty else values[index]
            )
            storage.append(encoded)
        return Ready(self, geometry, pointers.buffer_info()[0], storage)


class Ready:
    __slots__ = ("_blocks", "_configs", "_parameters", "_storage", "plan")

    def __init__(self, plan: Plan, geometry: _Geometry, parameters: int, storage: list[Any]) -> None:
        self.plan, self._parameters, self._storage = plan, parameters, storage
        self._blocks, self._configs = geometry.blocks, geometry.configs

    def launch(self) -> None:
        plan = self.plan
        stream = plan.stream_of(plan.card.ordinal)
        if not self._blocks[0]:
            return
        config = self._configs.get(stream)
        if config is None:
            config = self._configs.remember(stream, plan.function.config(self._blocks, stream))
        others = plan.other_streams(stream) if plan.others_of else ()
        # The card's context is nearly always current. Where it is not, the driver refuses, and launches nothing.
        if not others and (plan.is_only_card or driver.current_ordinal() == plan.card.ordinal):
            (status,) = plan.launch_kernel(config, plan.function.handle, self._parameters, 0)
            if not status:
                return
        self._launch_carefully(config, stream, others)

    def _launch_carefully(self, config: Any, stream: int, others: Collection[int]) -> None:
        plan, card = self.plan, self.plan.card
        if others and stream and card.is_capturing(stream):  # a graph cannot wait for work outside it
            others = [other for other in others if other and card.is_capturing(other)]
        with card.event() if others else card.current() as event:  # made first: nothing may fail after the launch
            for other in others:
                driver.order(event, other, stream)
            driver.call("cuLaunchKernelEx", config, plan.function.handle, self._parameters, 0)
            for other in others:
                driver.order(event, stream, other)


def _bits(number: Any, dtype: str) -> int:
    if dtype not in ("f32", "f16", "bf16"):
        return int(number) & _WORD
    if dtype == "f16":  # only a NumPy scalar is 16 bits wide, so nothing is left to round
        return int(np.float16(number).view(np.uint16))
    try:
        packed = struct.pack("<f", number)
    except OverflowError:
        packed = struct.pack("<f", math.copysign(math.inf, number))
    return int.from_bytes(packed, "little") >> (16 if dtype == "bf16" else 0)
