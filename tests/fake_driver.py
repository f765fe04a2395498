"""A CUDA driver with no GPU behind it, for what no one card can show.

It stands in for libcuda, below the real cuda.bindings, so calls arrive as the C interface defines them. It holds them
to that interface's rules, records the launches, and runs no kernel. Its device memory is host memory.
"""

import ctypes
import re
import struct
import subprocess
import threading
from collections import Counter
from ctypes import CFUNCTYPE, c_char_p, c_float, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, INVALID_PTX, INVALID_HANDLE = 1, 2, 100, 201, 218, 400
CAPTURE_UNSUPPORTED, RELAXED = 900, 2
LARGE_BYTES = 1 << 26  # such memory is never touched, so it costs nothing

SHIM = """
#include <string.h>
void *(*resolve)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    *function = strcmp(name, "cuGetProcAddress") ? resolve(name) : (void *)cuGetProcAddress_v2;
    return 0;
}
"""


@dataclass
class Gpu:
    name: str = "NVIDIA H100 80GB HBM3"
    capability: tuple = (9, 0)
    sms: int = 132
    shared_bytes: int = 232_448


class Refused(Exception):
    pass


def need(condition, status=INVALID_VALUE):
    if not condition:
        raise Refused(status)


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def read(address, kind, count):
    return list((kind * count).from_address(address))


def read_config(address):
    *sizes, shared_bytes, stream, attributes, count = struct.unpack("<7I4xQQI", ctypes.string_at(address, 52))
    entries = [struct.unpack("<i4x3I", ctypes.string_at(attributes + 72 * number, 20)) for number in range(count)]
    found = {name: values for name, *values in entries}
    return SimpleNamespace(
        grid=tuple(sizes[:3]),
        block=tuple(sizes[3:]),
        shared_bytes=shared_bytes,
        stream=stream,
        cluster=found.get(4),
        dependent=found.get(6, [0])[0] == 1,
    )


class ThreadState(threading.local):
    def __init__(self):
        self.contexts, self.capture_mode = [], 0


@dataclass
class Driver:
    """Each `cu` method takes the C arguments as integers. A context is its card's ordinal plus one."""

    gpus: list = field(default_factory=lambda: [Gpu()])
    version: int = 13000
    free_bytes: int = 1 << 30
    registers: int = 255
    blocks_per_sm: int = 1
    assembler_error: bytes = b""
    capturing: bool = False
    on_launch: object = None
    microseconds: float = 0.0  # the clock that events read; `on_launch` may advance it

    def __post_init__(self):
        self.thread = ThreadState()
        self.calls, self.memory, self.events = Counter(), {}, []
        self.modules, self.maps, self.launches, self.timeline, self.faults = [], [], [], [], []

    def array(self, shape, dtype, ordinal=0, stream=None, at=None):
        """An array in this driver's memory, which speaks the CUDA array interface."""
        address = at or self.allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize, ordinal)
        interface = {"version": 3, "shape": shape, "typestr": np.dtype(dtype).str, "data": (address, False)}
        return SimpleNamespace(__cuda_array_interface__={**interface, "stream": stream}, address=address)

    def allocate(self, size, ordinal):
        backing = np.full(size + 256, 0xEE, np.uint8) if size < LARGE_BYTES else np.empty(size + 256, np.uint8)
        address = -(-backing.ctypes.data // 256) * 256
        self.memory[address] = SimpleNamespace(size=size, ordinal=ordinal, backing=backing)
        return address

    def allocation(self, address, size=1):
        found = [entry for start, entry in list(self.memory.items()) if start <= address <= start + entry.size - size]
        need(found)
        return found[0]

    @property
    def context(self):
        need(self.thread.contexts, INVALID_CONTEXT)
        return self.thread.contexts[-1]

    def forbid_capture(self):
        need(not self.capturing or self.thread.capture_mode == RELAXED, CAPTURE_UNSUPPORTED)

    def cuInit(self, flags):
        need(self.gpus, NO_DEVICE)

    def cuDriverGetVersion(self, out):
        put(out, self.version, c_int)

    def cuDeviceGetCount(self, out):
        put(out, len(self.gpus), c_int)

    def cuDeviceGet(self, out, ordinal):
        put(out, ordinal & 0xFF, c_int)

    def cuDeviceGetName(self, out, length, device):
        name = self.gpus[device & 0xFF].name.encode() + b"\0"
        ctypes.memmove(out, name, len(name))

    def cuDeviceGetAttribute(self, out, attribute, device):
        gpu = self.gpus[device & 0xFF]
        values = {16: gpu.sms, 75: gpu.capability[0], 76: gpu.capability[1], 97: gpu.shared_bytes}
        put(out, values[attribute & 0xFF], c_int)

    def cuDevicePrimaryCtxRetain(self, out, device):
        put(out, (device & 0xFF) + 1)

    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)

    def cuCtxPopCurrent(self, out):
        put(out, self.thread.contexts.pop())

    def cuCtxGetDevice(self, out):
        put(out, self.context - 1, c_int)

    def cuThreadExchangeStreamCaptureMode(self, cell):
        mode = c_int.from_address(cell)
        mode.value, self.thread.capture_mode = self.thread.capture_mode, mode.value

    def cuStreamIsCapturing(self, stream, out):
        put(out, int(self.capturing), c_int)

    def cuPointerGetAttribute(self, out, attribute, address):
        need(attribute & 0xFF == 9)
        put(out, self.allocation(address).ordinal, c_int)

    def cuMemAlloc(self, out, size):
        self.forbid_capture()
        self.cuMemAllocAsync(out, size, 0)

    def cuMemAllocAsync(self, out, size, stream):
        need(size > 0)
        need(size + sum(entry.size for entry in self.memory.values()) <= self.free_bytes, OUT_OF_MEMORY)
        put(out, self.allocate(size, self.context - 1))

    def cuMemFree(self, address):
        need(self.context)
        del self.memory[address]

    def cuMemFreeAsync(self, address, stream):
        self.cuMemFree(address)

    def cuMemcpyHtoD(self, destination, source, size):
        need(self.allocation(destination, size).ordinal == self.context - 1)
        ctypes.memmove(destination, source, size)

    def cuMemcpyDtoH(self, destination, source, size):
        need(self.allocation(source, size).ordinal == self.context - 1)
        ctypes.memmove(destination, source, size)

    def cuMemcpyDtoDAsync(self, destination, source, size, stream):
        need(self.allocation(destination, size).ordinal == self.allocation(source, size).ordinal == self.context - 1)
        ctypes.memmove(destination, source, size)
        self.timeline.append(("copy", stream))

    def cuMemsetD8Async(self, destination, byte, size, stream):
        need(self.allocation(destination, size).ordinal == self.context - 1)
        if size < LARGE_BYTES:
            ctypes.memset(destination, byte & 0xFF, size)
        self.timeline.append(("fill", stream))

    def cuStreamSynchronize(self, stream):
        need(self.context)
        need(not self.capturing, CAPTURE_UNSUPPORTED)

    def cuEventCreate(self, out, flags):
        need(self.context)
        self.events.append(None)
        put(out, len(self.events))

    def cuEventSynchronize(self, event):
        need(self.events[event - 1] is not None and not self.capturing)

    def cuEventElapsedTime(self, out, start, end):
        put(out, (self.events[end - 1] - self.events[start - 1]) / 1000, c_float)

    def cuEventDestroy(self, event):
        pass

    def cuEventRecord(self, event, stream):
        self.events[event - 1] = self.microseconds
        self.timeline.append(("record", stream))

    def cuStreamWaitEvent(self, stream, event, flags):
        self.timeline.append(("wait", stream))

    def cuModuleLoadData(self, out, image):
        self.forbid_capture()
        need(not self.assembler_error, INVALID_PTX)
        ptx = ctypes.string_at(image).decode()
        self.modules.append(SimpleNamespace(ptx=ptx, context=self.context, shared_limit=48 << 10))
        put(out, len(self.modules))

    def cuModuleLoadDataEx(self, out, image, count, names, values):
        given = dict(zip(read(names, c_int, count & 0xFF), read(values, c_uint64, count & 0xFF), strict=True))
        if 5 in given:
            ctypes.memmove(given[5], self.assembler_error, min(len(self.assembler_error), given[6] & 0xFFFFFFFF))
        self.cuModuleLoadData(out, image)
        self.modules[-1].keeps_lines = given.get(13, 0) & 0xFFFFFFFF == 1

    def cuModuleUnload(self, module):
        pass

    def cuModuleGetFunction(self, out, module, name):
        need(f".entry {ctypes.string_at(name).decode()}(" in self.modules[module - 1].ptx)
        put(out, module)

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute & 0xFF == 8:
            need(value & 0xFFFFFFFF <= self.gpus[self.context - 1].shared_bytes)
            self.modules[function - 1].shared_limit = value & 0xFFFFFFFF

    def cuFuncGetAttribute(self, out, attribute, function):
        need(attribute & 0xFF == 4)
        put(out, self.registers, c_int)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads, shared_bytes):
        put(out, self.blocks_per_sm, c_int)

    def cuOccupancyMaxActiveClusters(self, out, function, config):
        config = read_config(config)
        need(config.cluster and config.grid[0] % config.cluster[0] == 0)
        put(out, (self.gpus[self.context - 1].sms - 4) // config.cluster[0], c_int)  # some SMs have no partner

    def cuTensorMapEncodeTiled(
        self, out, dtype, rank, address, lengths, pitches, box, steps, interleave, swizzle, promotion, fill
    ):
        need(self.context)
        rank, swizzle, size = (
            rank & 0xFF,
            (0, 32, 64, 128)[swizzle & 0xFF],
            {0: 1, 5: 8, 6: 2, 9: 2}.get(dtype & 0xFF, 4),
        )
        lengths, pitches, box = (
            read(lengths, c_uint64, rank),
            read(pitches, c_uint64, rank - 1),
            read(box, c_uint32, rank),
        )
        need(address and address % 16 == 0 and all(0 < length <= 1 << 32 for length in lengths))
        need(
            all(pitch % 16 == 0 and pitch < 1 << 40 for pitch in pitches) and read(steps, c_uint32, rank) == [1] * rank
        )
        need(all(0 < side <= 256 for side in box) and box[0] * size % 16 == 0 and box[0] * size <= (swizzle or 1 << 20))
        encoded = SimpleNamespace(address=address, lengths=lengths, pitches=pitches, promotion=promotion & 0xFF)
        self.maps.append(encoded)
        ctypes.memmove(out, struct.pack("<QQ112x", id(encoded), 1 << 21), 128)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        module, launch = self.modules[function - 1], read_config(config)
        need(self.context == module.context, INVALID_HANDLE)
        need(launch.shared_bytes <= module.shared_limit and min(launch.grid) > 0 and not extra)
        launch.ordinal, launch.ptx = module.context - 1, module.ptx
        launch.numbers, launch.maps = [], []
        header = re.search(r"\.entry [^(]*\((.*?)\)", module.ptx, re.DOTALL)[1]
        declared = re.findall(r"\.param[^,]*?\.[bufs](\d+)[^,\[]*(\[128\])?", header)
        for (bits, is_map), pointer in zip(declared, read(parameters, c_uint64, len(declared)), strict=True):
            if is_map:
                identity, word = read(pointer, c_uint64, 2)
                (encoded,) = [entry for entry in self.maps if id(entry) == identity]
                launch.maps.append(SimpleNamespace(**vars(encoded), reads_ahead=bool(word >> 21 & 1)))
            else:
                launch.numbers.append(int.from_bytes(ctypes.string_at(pointer, int(bits) // 8), "little", signed=True))
        self.launches.append(launch)
        self.timeline.append(("launch", launch.stream))
        if self.on_launch:
            self.on_launch(launch)


class Library:
    """libcuda.so.1 for the rest of this process. While `driver` is None it reports that there is no GPU."""

    def __init__(self, folder, compiler):
        self.driver, self.lock = None, threading.RLock()
        (folder / "shim.c").write_text(SHIM)
        command = [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "shim.c"]
        subprocess.run(command, cwd=folder, check=True)
        self.shim = ctypes.CDLL(str(folder / "libcuda.so.1"))
        self.entries = {name.encode(): self.entry(name) for name in vars(Driver) if name.startswith("cu")}
        self.resolve = CFUNCTYPE(c_void_p, c_char_p)(lambda name: ctypes.cast(self.entries.get(name), c_void_p).value)
        put(ctypes.addressof(c_void_p.in_dll(self.shim, "resolve")), ctypes.cast(self.resolve, c_void_p).value)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # the bindings keep pointers to its callbacks for good

    def entry(self, name):
        method = getattr(Driver, name)

        def call(*arguments):
            driver = self.driver
            if driver is None:
                return NO_DEVICE
            driver.calls[name] += 1
            try:
                with self.lock:
                    getattr(driver, name)(*arguments)
            except Refused as refusal:
                return refusal.args[0]
            except Exception as fault:
                driver.faults.append((name, fault))
                return INVALID_VALUE
            return 0

        return CFUNCTYPE(c_int, *[c_uint64] * (method.__code__.co_argcount - 1))(call)
