"""A call that has been traced and checked, and how each device runs one."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from emmy.runtime.arrays.foreign import libraries_of
from emmy.runtime.arrays.overlap import overlapping_runs, span_of
from emmy.runtime.arrays.views import View, as_numpy
from emmy.runtime.conditions import Conditions
from emmy.runtime.cuda import driver
from emmy.runtime.cuda.launching import Plan
from emmy.runtime.cuda.modules import Function, function_on
from emmy.runtime.jit.arguments import Scalar
from emmy.runtime.jit.choice import Choice
from emmy.runtime.jit.devices import Options
from emmy.runtime.jit.programs import Trace
from emmy.runtime.jit.warm import WarmCache

_ALIGNMENT = 256  # of the driver's allocations


class Call(NamedTuple):
    """The lists leave out the arguments that are None."""

    arguments: list[Any]  # a View or a Scalar each
    names: list[str]
    positions: int  # how many arguments there were, None included
    options: Options
    cache_dir: str | None
    trace: Trace
    warm: WarmCache | None  # where its launch may be remembered
    has_work: bool
    is_on_gpu: bool
    choice: Choice | None = None


def function_for(call: Call) -> Function:
    card, variant = call.options.card, call.trace.variant
    assert card is not None
    binary = variant.binary(call.cache_dir)
    return function_on(card, variant.digest, binary.ptx, binary.launch)


def plan_for(call: Call) -> Plan:
    return plan_of(function_for(call), call.trace, call.arguments)


def plan_of(function: Function, conditions: Conditions, arguments: Sequence[View | Scalar]) -> Plan:
    layouts = {at: (it.dtype, it.shape, it.strides) for at, it in enumerate(arguments) if isinstance(it, View)}
    return Plan(function, conditions, layouts, [library.stream for library in libraries_of(arguments)])


def run_on_gpu(plan: Plan, arguments: list[Any], is_on_gpu: bool) -> None:
    if is_on_gpu:
        plan.prepare([view.address if isinstance(view, View) else view.value for view in arguments]).launch()
    else:
        _run_staged(plan, arguments)


def _run_staged(plan: Plan, arguments: Sequence[View | Scalar]) -> None:
    """Copies host arrays to the GPU and back. The copies keep strides, alignment and overlap: the signature holds."""
    values = [argument.value if isinstance(argument, Scalar) else 0 for argument in arguments]
    views = {index: view for index, view in enumerate(arguments) if isinstance(view, View)}
    spans = {index: span_of(view, index) for index, view in views.items()}
    api = driver.api()
    with plan.card.current(), contextlib.ExitStack() as allocations:
        for run in overlapping_runs(list(spans.values())):
            low, high = min(spans[index][0] for index in run), max(spans[index][1] for index in run)
            memory = driver.call("cuMemAlloc", low % _ALIGNMENT + high - low)
            allocations.callback(api.cuMemFree, memory)
            start = int(memory) + low % _ALIGNMENT
            driver.call("cuMemcpyHtoD", api.CUdeviceptr(start), low, high - low)
            for index in run:
                values[index] = start + views[index].address - low
        plan.prepare(values).launch()
        driver.call("cuStreamSynchronize", api.CUstream(0))
        for index in plan.conditions.written:
            _copy_back(views[index], int(values[index]))


def _copy_back(view: View, address: int) -> None:
    """Writes the view's own elements only. The bytes between them may belong to another thread."""
    low, high = view.bounds()
    if low == high:
        return
    source = driver.api().CUdeviceptr(address + low)
    if high - low == view.size * view.dtype.bytes:
        driver.call("cuMemcpyDtoH", view.address + low, source, high - low)
        return
    buffer = np.empty(high - low, np.uint8)
    driver.call("cuMemcpyDtoH", buffer.ctypes.data, source, high - low)
    destination = as_numpy(view)
    destination[...] = np.ndarray(view.shape, destination.dtype, buffer, -low, destination.strides)


def run_on_host(call: Call) -> Any:
    variant = call.trace.variant
    values = [as_numpy(argument) if isinstance(argument, View) else argument.value for argument in call.arguments]
    if call.options.device == "sim":
        from emmy.cpu.sim import simulate

        return simulate(*variant.lowered, values, variant.settings, call.names)
    from emmy.cpu.interpreter import interpret

    interpret(variant.tile_program, values)
    return None
