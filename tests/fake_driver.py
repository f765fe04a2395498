"""A CUDA driver with no GPU behind it, for what no one card can show.

It stands in for libcuda, below the real cuda.bindings, so calls arrive as the C interface defines them. It holds them
to that interface's rules, records the launches, and runs no kernel. Its device memory is host memory.

What a real driver would let pass, and go wrong later, lands in `faults`: two streams that use one allocation with
nothing to order them, a tensor map that reaches past its allocation, a spoilt capture. Its streams are non-blocking.
"""

import ctypes
import os
import re
import struct
import subprocess
import threading
from collections import Counter, defaultdict
from ctypes import CFUNCTYPE, c_char_p, c_float, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE, INVALID_CONTEXT, INVALID_HANDLE = 1, 2, 3, 100, 201, 400
NO_BINARY, INVALID_PTX, UNSUPPORTED_PTX, NOT_READY, ILLEGAL_ADDRESS, NOT_SUPPORTED = 209, 218, 222, 600, 700, 801
CAPTURE_UNSUPPORTED, CAPTURE_ISOLATION, CAPTURE_IMPLICIT, RELAXED = 900, 905, 906, 2
USERS_CONTEXT = 100  # one that is not primary, on the first card
# By PTX version.
FIRST_RELEASES = {"7.0": 11000, "7.1": 11010, "7.8": 11080, "8.0": 12000, "8.1": 12010, "8.6": 12070, "8.7": 12080}
FIRST_RELEASES |= {"8.4": 12040, "8.8": 12090}
OLDEST_RELEASE = 12000  # that Emmy admits: driver 525
LARGE_BYTES = 1 << 26  # such memory is never touched, so it costs nothing

SHIM = """
#include <string.h>
void *(*resolve)(const char *);
int release;
int cuInit(unsigned flags) { return ((int (*)(unsigned))resolve("cuInit"))(flags); }
int cuDriverGetVersion(int *out) { return ((int (*)(int *))resolve("cuDriverGetVersion"))(out); }
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    if (version > release) {
        *function = 0;
        return 1;
    }
    *function = strcmp(name, "cuGetProcAddress") ? resolve(name) : (void *)cuGetProcAddress_v2;
    if (status) *status = !*function;
    return 0;
}
"""


@dataclass
class Gpu:
    name: str = "NVIDIA H100 80GB HBM3"
    capability: tuple = (9, 0)
    sms: int = 132
    shared_bytes: int = 232_448
    has_pools: bool = True  # not on Windows in TCC mode
    memory_mhz: int | None = 0  # with None, the driver refuses to say
    bus_bits: int = 0
    l2_bytes: int = 0
    is_integrated: bool = False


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
    captured: set = field(default_factory=set)  # the streams whose work goes into a graph
    capture_is_blocking: bool = False  # then the default stream must be left alone
    is_busy: bool = False  # no stream gets on while this is set
    error: int = 0  # of a kernel that has failed, which every later call reports
    requests_left: float = float("inf")  # calls that need memory; the one after these finds none
    on_launch: object = None
    microseconds: float = 0.0  # the clock that events read; `on_launch` may advance it

    def __post_init__(self):
        self.thread, self.lock, self.process = ThreadState(), threading.RLock(), None
        self.calls, self.memory, self.events, self.retained = Counter(), {}, {}, set()
        self.modules, self.maps, self.launches, self.timeline, self.faults = [], [], [], [], []
        # For each stream, and for the host, how many steps of each stream it has waited for.
        self.clocks, self.host_clock = defaultdict(Counter), Counter()

    def array(self, shape, dtype, ordinal=0, stream=None, at=None):
        """An array in this driver's memory, which speaks the CUDA array interface."""
        address = at or self.allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize, ordinal)
        interface = {"version": 3, "shape": shape, "typestr": np.dtype(dtype).str, "data": (address, False)}
        return SimpleNamespace(__cuda_array_interface__={**interface, "stream": stream}, address=address)

    def allocate(self, size, ordinal):
        backing = np.full(size + 256, 0xEE, np.uint8) if size < LARGE_BYTES else np.empty(size + 256, np.uint8)
        address = -(-backing.ctypes.data // 256) * 256
        self.memory[address] = SimpleNamespace(
            end=address + size, size=size, ordinal=ordinal, context=ordinal + 1, backing=backing, last_use=None
        )
        return address

    def allocations(self, address, size=1):
        return [entry for start, entry in list(self.memory.items()) if start <= address <= entry.end - size]

    def allocation(self, address, size=1):
        """One that the current context may use."""
        found = self.allocations(address, size)
        need(found and found[0].ordinal == self.ordinal)
        return found[0]

    def synchronize(self):
        for clock in self.clocks.values():
            self.host_clock |= clock

    def leaks(self):
        """What no call may leave behind, whether or not it failed."""
        return [*self.events, *self.thread.contexts, *[self.thread.capture_mode] * bool(self.thread.capture_mode)]

    @property
    def context(self):
        need(self.thread.contexts, INVALID_CONTEXT)
        need(not self.error, self.error)
        return self.thread.contexts[-1]

    @property
    def ordinal(self):
        return 0 if self.context == USERS_CONTEXT else self.context - 1

    def take_memory(self):
        self.requests_left -= 1
        need(self.requests_left != -1, OUT_OF_MEMORY)

    def spoil_capture(self, condition, status):
        if condition:
            self.faults.append(("spoilt capture", status))
            raise Refused(status)

    def forbid_capture(self, stream=None):
        is_unsafe = self.captured and self.thread.capture_mode != RELAXED
        self.spoil_capture(is_unsafe or stream in self.captured, CAPTURE_UNSUPPORTED)

    def clock(self, stream):
        """The stream's name and its clock, which has caught up with the host's."""
        self.spoil_capture(stream < 2 and self.captured and self.capture_is_blocking, CAPTURE_IMPLICIT)
        name = self.context, 0 if stream == 1 else stream
        self.clocks[name] |= self.host_clock
        return name, self.clocks[name]

    def use(self, stream, *allocations, is_kernel=False):
        name, clock = self.clock(stream)
        clock[name] += 1
        for entry in allocations if stream not in self.captured else ():
            if entry.last_use and clock[entry.last_use[0]] < entry.last_use[1]:
                self.faults.append(("race", entry.last_use[0], name))
            entry.last_use = name, clock[name], is_kernel

    def cuInit(self, flags):
        need(self.gpus, NO_DEVICE)
        self.process = os.getpid()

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
        values |= {18: gpu.is_integrated, 36: gpu.memory_mhz and 1000 * gpu.memory_mhz, 37: gpu.bus_bits}
        values |= {38: gpu.l2_bytes, 115: gpu.has_pools}
        need(values[attribute & 0xFF] is not None)
        put(out, values[attribute & 0xFF], c_int)

    def cuDevicePrimaryCtxRetain(self, out, device):
        self.take_memory()
        self.retained.add((device & 0xFF) + 1)
        put(out, (device & 0xFF) + 1)

    def cuCtxPushCurrent(self, context):
        need(context in self.retained, INVALID_CONTEXT)
        self.thread.contexts.append(context)

    def cuCtxPopCurrent(self, out):
        put(out, self.thread.contexts.pop())

    def cuCtxGetDevice(self, out):
        put(out, self.ordinal, c_int)

    def cuThreadExchangeStreamCaptureMode(self, cell):
        mode = c_int.from_address(cell)
        mode.value, self.thread.capture_mode = self.thread.capture_mode, mode.value

    def cuStreamIsCapturing(self, stream, out):
        put(out, -1, c_int)  # a call that fails leaves whatever was there
        need(self.context)
        need(not (stream < 2 and self.captured and self.capture_is_blocking), CAPTURE_IMPLICIT)
        put(out, int(stream in self.captured), c_int)

    def cuPointerGetAttribute(self, out, attribute, address):
        need(self.context)
        need(found := self.allocations(address))
        put(out, *{1: (found[0].context, c_uint64), 9: (found[0].ordinal, c_int)}[attribute & 0xFF])

    def cuMemAlloc(self, out, size):
        self.forbid_capture()
        self.take_memory()
        need(size > 0)
        need(size + sum(entry.size for entry in self.memory.values()) <= self.free_bytes, OUT_OF_MEMORY)
        put(out, self.allocate(size, self.ordinal))

    def cuMemAllocAsync(self, out, size, stream):
        need(self.gpus[self.ordinal].has_pools, NOT_SUPPORTED)
        self.cuMemAlloc(out, size)
        entry = self.allocation(read(out, c_uint64, 1)[0])
        entry.context = 0
        self.use(stream, entry)

    def free(self, address):
        self.forbid_capture()
        need(self.thread.contexts, INVALID_CONTEXT)
        return self.memory.pop(address)

    def cuMemFree(self, address):
        """It need not wait for the kernels that use the memory."""
        use = self.free(address).last_use
        if use and use[2] and self.host_clock[use[0]] < use[1] and not self.error:
            self.faults.append(("freed in use", use[0]))

    def cuMemFreeAsync(self, address, stream):
        need(self.gpus[self.ordinal].has_pools, NOT_SUPPORTED)
        self.use(stream, self.memory[address])
        self.free(address)

    def cuMemcpyHtoD(self, destination, source, size):
        """It may return before the copy has landed."""
        self.use(0, self.allocation(destination, size))
        ctypes.memmove(destination, source, size)

    def cuMemcpyDtoH(self, destination, source, size):
        self.use(0, self.allocation(source, size))
        self.cuStreamSynchronize(0)
        ctypes.memmove(destination, source, size)

    def cuMemcpyDtoDAsync(self, destination, source, size, stream):
        self.use(stream, self.allocation(destination, size), self.allocation(source, size))
        ctypes.memmove(destination, source, size)
        self.timeline.append(("copy", stream))

    def cuMemsetD8Async(self, destination, byte, size, stream):
        self.use(stream, self.allocation(destination, size))
        if size < LARGE_BYTES:
            ctypes.memset(destination, byte & 0xFF, size)
        self.timeline.append(("fill", stream))

    def cuStreamQuery(self, stream):
        self.forbid_capture(stream)
        need(not self.is_busy, NOT_READY)
        self.cuStreamSynchronize(stream)

    def cuStreamSynchronize(self, stream):
        self.forbid_capture(stream)
        assert not self.is_busy, "a wait that would never end"
        self.host_clock |= self.clock(stream)[1]

    def cuEventCreate(self, out, flags):
        self.take_memory()
        self.events[self.calls["cuEventCreate"]] = SimpleNamespace(context=self.context, is_timed=not flags & 2)
        put(out, self.calls["cuEventCreate"])

    def cuEventRecord(self, event, stream):
        event = self.events[event]
        need(event.context == self.context, INVALID_HANDLE)
        event.time, event.clock, event.stream = self.microseconds, self.clock(stream)[1].copy(), stream
        self.timeline.append(("record", stream))

    def cuStreamWaitEvent(self, stream, event, flags):
        event, (_, clock) = self.events[event], self.clock(stream)
        self.spoil_capture(stream in self.captured and event.stream not in self.captured, CAPTURE_ISOLATION)
        self.spoil_capture(stream < 2 and event.stream in self.captured, CAPTURE_IMPLICIT)
        clock |= event.clock
        self.timeline.append(("wait", stream))

    def cuEventQuery(self, event):
        need(not self.is_busy, NOT_READY)
        self.cuEventSynchronize(event)

    def cuEventSynchronize(self, event):
        self.forbid_capture(self.events[event].stream)
        assert not self.is_busy, "a wait that would never end"
        self.host_clock |= self.events[event].clock

    def cuEventElapsedTime(self, out, start, end):
        need(self.events[start].is_timed and self.events[end].is_timed, INVALID_HANDLE)
        put(out, (self.events[end].time - self.events[start].time) / 1000, c_float)

    def cuEventDestroy(self, event):
        del self.events[event]

    def cuModuleLoadData(self, out, image):
        self.forbid_capture()
        self.take_memory()
        need(not self.assembler_error, INVALID_PTX)
        ptx, capability = ctypes.string_at(image).decode(), self.gpus[self.ordinal].capability
        need(FIRST_RELEASES[re.search(r"^\.version (\S+)", ptx, re.MULTILINE)[1]] <= self.version, UNSUPPORTED_PTX)
        if target := re.search(r"^\.target sm_(\d+)(\d)(a?)", ptx, re.MULTILINE):
            needed = int(target[1]), int(target[2])
            need(capability == needed if target[3] else capability >= needed, NO_BINARY)
        self.modules.append(SimpleNamespace(ptx=ptx, context=self.context, shared_limit=48 << 10, is_loaded=True))
        put(out, len(self.modules))

    def cuModuleLoadDataEx(self, out, image, count, names, values):
        given = dict(zip(read(names, c_int, count & 0xFF), read(values, c_uint64, count & 0xFF), strict=True))
        if 5 in given:
            ctypes.memmove(given[5], self.assembler_error, min(len(self.assembler_error), given[6] & 0xFFFFFFFF))
        self.cuModuleLoadData(out, image)
        self.modules[-1].keeps_lines = given.get(13, 0) & 0xFFFFFFFF == 1

    def cuModuleUnload(self, module):
        self.modules[module - 1].is_loaded = False

    def cuModuleGetFunction(self, out, module, name):
        self.take_memory()  # code reaches the card only now
        need(f".entry {ctypes.string_at(name).decode()}(" in self.modules[module - 1].ptx)
        put(out, module)

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute & 0xFF == 8:
            need(value & 0xFFFFFFFF <= self.gpus[self.ordinal].shared_bytes)
            self.modules[function - 1].shared_limit = value & 0xFFFFFFFF

    def cuFuncGetAttribute(self, out, attribute, function):
        need(attribute & 0xFF == 4)
        put(out, self.registers, c_int)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads, shared_bytes):
        put(out, self.blocks_per_sm, c_int)

    def cuOccupancyMaxActiveClusters(self, out, function, config):
        config = read_config(config)
        need(config.cluster and config.grid[0] % config.cluster[0] == 0)
        put(out, (self.gpus[self.ordinal].sms - 4) // config.cluster[0], c_int)  # some SMs have no partner

    def cuTensorMapEncodeTiled(
        self, out, dtype, rank, address, lengths, pitches, box, steps, interleave, swizzle, promotion, fill
    ):
        need(self.gpus[self.ordinal].capability >= (9, 0), NOT_SUPPORTED)
        rank, swizzle = rank & 0xFF, (0, 32, 64, 128)[swizzle & 0xFF]
        size = {0: 1, 1: 2, 4: 8, 5: 8, 6: 2, 9: 2}.get(dtype & 0xFF, 4)
        need(out % 64 == 0 and 0 < rank <= 5)
        lengths, pitches, box = (
            read(lengths, c_uint64, rank),
            read(pitches, c_uint64, rank - 1),
            read(box, c_uint32, rank),
        )
        need(address and address % 16 == 0 and all(0 < length <= 1 << 31 for length in lengths))
        need(
            all(pitch % 16 == 0 and pitch < 1 << 40 for pitch in pitches) and read(steps, c_uint32, rank) == [1] * rank
        )
        need(all(0 < side <= 256 for side in box) and box[0] * size % 16 == 0 and box[0] * size <= (swizzle or 1 << 20))
        encoded = SimpleNamespace(address=address, lengths=lengths, pitches=pitches, promotion=promotion & 0xFF)
        encoded.reach = lengths[0] * size + sum((n - 1) * pitch for n, pitch in zip(lengths[1:], pitches, strict=True))
        ctypes.memmove(out, struct.pack("<QQ112x", len(self.maps), 1 << 21), 128)
        self.maps.append(encoded)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        module, launch = self.modules[function - 1], read_config(config)
        need(self.context == module.context and module.is_loaded, INVALID_HANDLE)
        need(launch.shared_bytes <= module.shared_limit and launch.block[0] <= 1024 and not extra)
        need(0 < launch.grid[0] < 1 << 31 and all(0 < side < 1 << 16 for side in launch.grid[1:]))
        need(not launch.dependent or self.gpus[self.ordinal].capability >= (9, 0), NOT_SUPPORTED)
        if cluster := re.search(r"\.reqnctapercluster (\d+)", module.ptx):
            need(launch.grid[0] % int(cluster[1]) == 0)
        launch.ordinal, launch.ptx = module.context - 1, module.ptx
        launch.numbers, launch.maps = [], []
        header = re.search(r"\.entry [^(]*\((.*?)\)", module.ptx, re.DOTALL)[1]
        declared = re.findall(r"\.param[^,]*?\.[bufs](\d+)[^,\[]*(\[128\])?", header)
        for (bits, is_map), pointer in zip(declared, read(parameters, c_uint64, len(declared)), strict=True):
            if is_map:
                number, word = read(pointer, c_uint64, 2)
                launch.maps.append(SimpleNamespace(**vars(self.maps[number]), reads_ahead=bool(word >> 21 & 1)))
            else:
                launch.numbers.append(int.from_bytes(ctypes.string_at(pointer, int(bits) // 8), "little", signed=True))
        used = [entry for number in launch.numbers for entry in self.allocations(number)]
        for found in launch.maps:
            used += (holders := self.allocations(found.address, found.reach))
            assert holders, "a tensor map reaches past its allocation"
        assert all(entry.ordinal == launch.ordinal for entry in used), "memory of another card"
        self.take_memory()  # for its stack
        self.use(launch.stream, *used, is_kernel=True)
        self.launches.append(launch)
        self.timeline.append(("launch", launch.stream))
        if self.on_launch:
            self.on_launch(launch)


class Library:
    """libcuda.so.1 for the rest of this process. While `driver` is None it reports that there is no GPU.

    It refuses to look up a function in the form of a later CUDA than `release`. The bindings look all of them up
    once for a process, so by default every test has only those of the oldest driver.
    """

    def __init__(self, folder, compiler, shim=SHIM, release=OLDEST_RELEASE):
        self.driver = None
        (folder / "shim.c").write_text(shim)
        command = [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "shim.c"]
        subprocess.run(command, cwd=folder, check=True)
        self.shim = ctypes.CDLL(str(folder / "libcuda.so.1"))
        c_int.in_dll(self.shim, "release").value = release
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
            if driver.process not in (None, os.getpid()):
                return NOT_INITIALIZED
            try:
                with driver.lock:
                    driver.calls[name] += 1
                    getattr(driver, name)(*arguments)
            except Refused as refusal:
                return refusal.args[0]
            except Exception as fault:
                driver.faults.append((name, fault))
                return INVALID_VALUE
            return 0

        return CFUNCTYPE(c_int, *[c_uint64] * (method.__code__.co_argcount - 1))(call)
