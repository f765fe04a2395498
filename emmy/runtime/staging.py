"""Runs a GPU kernel on host arrays, by copying them there and back."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from emmy.runtime import driver
from emmy.runtime.arguments import Scalar
from emmy.runtime.launching import Plan
from emmy.runtime.signature import overlapping_runs, span_of
from emmy.runtime.views import View, as_numpy

_ALIGNMENT = 256  # of the driver's allocations


def run_staged(plan: Plan, arguments: Sequence[View | Scalar]) -> None:
    """Each copy has its array's strides and alignment, and overlaps what the array overlaps: the signature holds."""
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
        for index in plan.trace.written:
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
