"""The CUDA driver: finding the cards, entering their contexts, and turning its results into errors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from emmy.errors import EmmyError
from emmy.targets import Target, target_for_card

_ADVICE = {
    "CUDA_ERROR_OUT_OF_MEMORY": "The GPU is out of memory: free some, or use smaller arrays.",
    "CUDA_ERROR_NOT_INITIALIZED": "A process that has used CUDA cannot hand it to a forked child: fork first, or "
    "use multiprocessing's 'spawn' method.",
}


@functools.cache
def api() -> Any:
    """cuda.bindings.driver, which takes as long to import as all of Emmy."""
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: Any) -> Any:
    """Calls the driver, and returns its first result after the status."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if results else None


def failure(name: str, status: Any, details: str = "") -> EmmyError:
    return EmmyError(f"{name} failed with {status.name}. {_ADVICE.get(status.name, details)}".strip())


@functools.cache
def _survey() -> tuple[tuple[Card, ...], str]:
    """The cards, or why there are none. This starts no context."""
    try:
        (status,) = api().cuInit(0)
    except ImportError:
        return (), "the package cuda-bindings is not installed"
    except (RuntimeError, OSError):
        return (), "no NVIDIA driver was found"
    if status.name == "CUDA_ERROR_NOT_INITIALIZED":
        raise failure("cuInit", status)
    if status:
        return (), f"the driver reports {status.name}"
    return tuple(map(Card, range(call("cuDeviceGetCount")))), "the driver lists no GPU"


def is_started() -> bool:
    return _survey.cache_info().currsize > 0


def cards() -> tuple[Card, ...]:
    return _survey()[0]


def why_no_card() -> str:
    return _survey()[1]


def version() -> tuple[int, int]:
    """The CUDA release that the driver supports."""
    number = call("cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


def current_ordinal() -> int:
    """The card of this thread's context, or the first."""
    status, device = api().cuCtxGetDevice()
    return 0 if status else int(device)


def ordinal_of(address: int) -> int | None:
    """The card that holds an address."""
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    with cards()[current_ordinal()].current():
        status, ordinal = api().cuPointerGetAttribute(attribute, address)
    return None if status else int(ordinal)


class Card:
    """One GPU. All work goes through its primary context, which PyTorch, CuPy and JAX use too."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = call("cuDeviceGet", ordinal)
        self.name = call("cuDeviceGetName", 256, self.handle).split(b"\0")[0].decode().strip()
        self.capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.sms = self._attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.modules: dict[Any, Any] = {}  # never unloaded, since a CUDA graph may hold on to their functions

    def _attribute(self, name: str) -> int:
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return call("cuDeviceGetAttribute", attribute, self.handle)

    @functools.cached_property
    def target(self) -> Target:
        row = target_for_card(self.name, *self.capability, self.sms, self.shared_bytes)
        # Only GeForce halves FP32 accumulation: a workstation card with the same chip runs it at the full rate.
        return row if "GeForce" in self.name else replace(row, f32_flops_per_clock=row.f16_flops_per_clock)

    @functools.cached_property
    def context(self) -> Any:
        return call("cuDevicePrimaryCtxRetain", self.handle)

    @functools.cached_property
    def spare_address(self) -> int:
        """A valid address that nothing reads or writes."""
        with self.setting_up():
            return int(call("cuMemAlloc", 256))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            api().cuCtxPopCurrent()

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """For calls that would otherwise spoil a CUDA graph that is being captured."""
        relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.current():
            previous = call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                api().cuThreadExchangeStreamCaptureMode(previous)

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            return bool(int(call("cuStreamIsCapturing", api().CUstream(stream))))

    def in_context(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A driver function that runs in this card's context, whichever is current."""

        def wrapped(*arguments: Any) -> Any:
            with self.current():
                return function(*arguments)

        return wrapped

    def order(self, earlier: Iterable[int], later: Iterable[int]) -> None:
        """Makes the `later` streams wait for the work that is now on the `earlier` ones."""
        with self.current():
            event = call("cuEventCreate", int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                for source in earlier:
                    call("cuEventRecord", event, api().CUstream(source))
                    for waiter in later:
                        call("cuStreamWaitEvent", api().CUstream(waiter), event, 0)
            finally:
                api().cuEventDestroy(event)
