"""The CUDA driver: finding the cards, entering their contexts, and turning its results into errors."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from emmy.errors import EmmyError
from emmy.hardware.targets import Target, target_for_card

_OLDEST_RELEASE = 12000  # CUDA 12.0, which came with driver 525
_FASTEST_LPDDR_HZ = 7.2e9  # an integrated GPU that reports more, as a DGX Spark may, has counted both clock edges
_TOO_OLD = "the NVIDIA driver is older than 525 (CUDA 12.0)"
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


@functools.cache
def c_function(name: str) -> Any:
    """The driver's own C function, in the form that the oldest driver has. For where cuda.bindings gets in the way."""
    if not (address := int(call("cuGetProcAddress", name.encode(), _OLDEST_RELEASE, 0) or 0)):
        raise EmmyError(f"the NVIDIA driver lacks {name}. Update the driver.")
    return ctypes.CFUNCTYPE(ctypes.c_int)(address)  # with no argument types, which are slow to check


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
            return (), _TOO_OLD
        return (), "no NVIDIA driver was found"
    if status.name == "CUDA_ERROR_NOT_INITIALIZED":
        raise failure("cuInit", status)
    if status:
        return (), f"the driver reports {status.name}"
    if call("cuDriverGetVersion") < _OLDEST_RELEASE:  # cuda-bindings 12.8 does without that entry
        return (), _TOO_OLD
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
    """None where the driver does not know the address. Through cuda-bindings 13.2 and 13.3, every ordinal is 0."""
    attribute, value = getattr(api().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}"), ctypes.c_uint64()

    def ask() -> Any:
        arguments = ctypes.byref(value), int(attribute), ctypes.c_uint64(address)
        return api().CUresult(c_function("cuPointerGetAttribute")(*arguments))

    status = ask()
    if status.name == "CUDA_ERROR_INVALID_CONTEXT":
        with cards()[0].current():
            status = ask()
    if status.name.removeprefix("CUDA_ERROR_") in _ADVICE:  # the address is not to blame
        raise failure("cuPointerGetAttribute", status)
    return None if status else value.value


def order(event: Any, earlier: int, later: int) -> None:
    """Makes the `later` stream wait for the work that is now on the `earlier` one."""
    call("cuEventRecord", event, api().CUstream(earlier))
    call("cuStreamWaitEvent", api().CUstream(later), event, 0)


def microseconds_between(start: Any, end: Any) -> float:
    """cuda-bindings 13 asks for this function in its form of CUDA 12.8, which no driver before 570 has."""
    milliseconds, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (start, end))
    if status := c_function("cuEventElapsedTime")(ctypes.byref(milliseconds), *events):
        raise failure("cuEventElapsedTime", api().CUresult(status))
    return 1000 * milliseconds.value


class Card:
    """One GPU. All work goes through its primary context, which PyTorch, CuPy and JAX use too."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = call("cuDeviceGet", ordinal)
        self.name = call("cuDeviceGetName", 256, self.handle).split(b"\0")[0].decode().strip()
        self.capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.sms = self._attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.has_pools = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))  # not on Windows in TCC mode
        self.modules: dict[Any, Any] = {}  # never unloaded, since a CUDA graph may hold on to their functions
        self.tried: set[tuple[str, str]] = set()  # each schedule's unconfirmed capabilities that have had their trial
        self.unfreed: list[int] = []  # addresses that were given up during a capture

    def _attribute(self, name: str) -> int:
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return call("cuDeviceGetAttribute", attribute, self.handle)

    def _reported(self, name: str) -> int:
        """A figure that only the cost models need. It is 0 where the driver has none for this card."""
        try:
            return max(0, self._attribute(name))
        except EmmyError:
            return 0

    def _dram_bytes_per_second(self) -> float:
        hertz = 1e3 * self._reported("MEMORY_CLOCK_RATE")
        is_data_rate = hertz > _FASTEST_LPDDR_HZ and self._reported("INTEGRATED")
        return hertz * (1 if is_data_rate else 2) * self._reported("GLOBAL_MEMORY_BUS_WIDTH") / 8

    @functools.cached_property
    def target(self) -> Target:
        memory = self._reported("L2_CACHE_SIZE"), self._dram_bytes_per_second()
        row = target_for_card(self.name, *self.capability, self.sms, self.shared_bytes, *memory)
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
        state = ctypes.c_int()
        with self.current():  # cuda-bindings 12.8 makes an enum of the state even where the driver has not set it
            status = c_function("cuStreamIsCapturing")(ctypes.c_void_p(stream), ctypes.byref(state))
        if status and status != api().CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
            raise failure("cuStreamIsCapturing", api().CUresult(status))
        return bool(status or state.value)

    @contextlib.contextmanager
    def event(self, is_timed: bool = False) -> Iterator[Any]:
        """The card's context is current while it lasts."""
        with self.current():
            event = call("cuEventCreate", 0 if is_timed else int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                yield event
            finally:
                api().cuEventDestroy(event)
