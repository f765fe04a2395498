"""The CUDA driver: finding the cards, entering their contexts, and turning its results into errors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from emmy.errors import EmmyError
from emmy.targets import Target, target_for_card

_FAULTS = "ILLEGAL_ADDRESS ILLEGAL_INSTRUCTION MISALIGNED_ADDRESS INVALID_ADDRESS_SPACE INVALID_PC ASSERT LAUNCH_FAILED"
_FAULTS += " LAUNCH_TIMEOUT HARDWARE_STACK_ERROR ECC_UNCORRECTABLE"
_ADVICE = {
    "OUT_OF_MEMORY": "The GPU is out of memory: free some, or use smaller arrays.",
    "NOT_INITIALIZED": "A process that has used CUDA cannot hand it to a forked child: fork first, or use "
    "multiprocessing's 'spawn' method. With device='cpu' and a named target, Emmy leaves CUDA alone.",
    "UNSUPPORTED_PTX_VERSION": "The driver is older than this kernel's PTX. Update the driver.",
    "JIT_COMPILER_NOT_FOUND": "The driver's PTX assembler, libnvidia-ptxjitcompiler, is missing. Install it.",
    **dict.fromkeys(
        ("STREAM_CAPTURE_UNSUPPORTED", "STREAM_CAPTURE_IMPLICIT", "STREAM_CAPTURE_ISOLATION"),
        "A CUDA graph is being captured. Pass only GPU arrays, whose library's current stream is the captured one.",
    ),
    **dict.fromkeys(
        _FAULTS.split(),
        "A kernel has failed on the GPU, perhaps an earlier one or another library's, and this process cannot use the "
        "GPU again. Run it with CUDA_LAUNCH_BLOCKING=1 to find which, and check that its arrays were still alive.",
    ),
}


@functools.cache
def api() -> Any:
    """cuda.bindings.driver, which takes as long to import as all of Emmy."""
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: Any) -> Any:
    """Calls the driver, and returns its first result after the status."""
    try:
        status, *results = getattr(api(), name)(*arguments)
    except RuntimeError:  # how cuda.bindings says that the driver has no such function
        raise EmmyError(f"the NVIDIA driver lacks {name}, as cuda-bindings calls it. Update the driver.") from None
    if status:
        raise failure(name, status)
    return results[0] if results else None


def failure(name: str, status: Any, details: str = "") -> EmmyError:
    advice = _ADVICE.get(status.name.removeprefix("CUDA_ERROR_"), details)
    return EmmyError(f"{name} failed with {status.name}. {advice}".strip())


@functools.cache
def _survey() -> tuple[tuple[Card, ...], str]:
    """The cards, or why there are none. This starts no context."""
    try:
        (status,) = api().cuInit(0)
    except ImportError:
        return (), "the package cuda-bindings is not installed"
    except (RuntimeError, OSError) as error:
        if "cuGetProcAddress" in str(error):  # the library is there, but not the entry that leads to all the others
            return (), "the NVIDIA driver is older than 525 (CUDA 12.0)"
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


def pointer_attribute(address: int, name: str) -> int | None:
    """None where the driver does not know the address."""
    attribute = getattr(api().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    status, value = api().cuPointerGetAttribute(attribute, address)
    if status.name == "CUDA_ERROR_INVALID_CONTEXT":
        with cards()[0].current():
            status, value = api().cuPointerGetAttribute(attribute, address)
    if status.name.removeprefix("CUDA_ERROR_") in _ADVICE:  # the address is not to blame
        raise failure("cuPointerGetAttribute", status)
    return None if status else int(value)


def order(event: Any, earlier: int, later: int) -> None:
    """Makes the `later` stream wait for the work that is now on the `earlier` one."""
    call("cuEventRecord", event, api().CUstream(earlier))
    call("cuStreamWaitEvent", api().CUstream(later), event, 0)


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
        self.unfreed: list[int] = []  # addresses that were given up during a capture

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
        """The default stream is never captured. It counts as such while another's capture forbids its use."""
        with self.current():
            status, state = api().cuStreamIsCapturing(api().CUstream(stream))
        if status and status.name != "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT":
            raise failure("cuStreamIsCapturing", status)
        return bool(status or int(state))

    @contextlib.contextmanager
    def event(self, is_timed: bool = False) -> Iterator[Any]:
        """The card's context is current while it lasts."""
        with self.current():
            event = call("cuEventCreate", 0 if is_timed else int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                yield event
            finally:
                api().cuEventDestroy(event)
