"""A strict stand-in for the CUDA driver and for cuBLAS, which NVIDIA's real bindings load as libcuda.

It follows cuda.h and cublas_api.h. A call that a real driver would refuse, or that would be a race,
is noted in `violations`, and fails.
"""

import base64
import ctypes
import inspect
import os
import subprocess
import tempfile
import threading
from collections import Counter
from ctypes import c_int, c_int64, c_uint
from functools import cache
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from einfuse import dtypes
from einfuse.runtime.cuda import code, cublas
from tests.gpu import emulator
from tests.gpu.machine import Machine, Stream, Violation, require

_SOURCE = """
int (*look_up)();
int cuGetProcAddress_v2(const char *name, void **found, int version, long flags, int *status) {
    return look_up(name, found, version, flags, status);
}
"""
_IR_MARK = b"// IR "
LEGACY, FIRST_CONTEXT = 1, 0x1000
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED = 1, 2, 3
_RELAXED = 2
_ATTRIBUTES = {16: 132, 38: 50 << 20, 39: 2048, 75: 9, 76: 0, 81: 228 << 10, 87: 2, 106: 32}
"""Those of an H100, by their numbers."""
_CUDA_TYPES = {
    0: "float32",
    1: "float64",
    2: "float16",
    4: "complex64",
    5: "complex128",
    14: "bfloat16",
}


def _put(address, value, kind=c_int64):
    kind.from_address(address).value = value


def _get(address, kind=ctypes.c_uint64):
    return kind.from_address(address).value


class Driver(Machine):
    def __init__(self, devices):
        super().__init__()
        self.devices, self.capacity, self.thread_order = devices, 4 << 30, "forwards"
        self.violations, self.calls, self.products = [], [], []
        self.launched_on, self.started_in, self.retained = [], None, Counter()
        self.is_running = threading.Event()
        """Clear this, and no wait for the device returns."""
        self.is_running.set()
        self.streams = [Stream(device) for device in range(devices)]
        self.objects, self._handles = {}, count(0x10000, 16)
        self._lock, self._thread, self._callbacks = threading.RLock(), threading.local(), {}

    def callback(self, name):
        method = getattr(self, name)
        parameters = inspect.signature(method).parameters.values()
        types = [ctypes.c_uint64 if p.annotation is p.empty else p.annotation for p in parameters]

        def call(*arguments):
            if threading.current_thread() is threading.main_thread():
                self.calls.append(name)
            if name.endswith("Synchronize"):
                self.is_running.wait()
            try:
                if name not in ("cuInit", "cuGetProcAddress", "cuDriverGetVersion"):
                    require(self.started_in == os.getpid(), "called before cuInit, or after a fork")
                with self._lock:
                    return method(*arguments) or 0
            except (Violation, emulator.KernelFault) as complaint:
                self.violations.append(f"{name}: {complaint}")
            except Exception as error:
                self.violations.append(f"{name}: {error!r}")
            return INVALID_VALUE

        return self._callbacks.setdefault(name, ctypes.CFUNCTYPE(c_int, *types)(call))

    # What tests do in the place of another library

    def new(self, item):
        self.objects[handle := next(self._handles)] = item
        return handle

    def new_stream(self, device=0):
        """One that does not wait for the legacy stream."""
        self.streams.append(Stream(device))
        return self.new(self.streams[-1])

    def stream(self, handle, device=None):
        if handle in (0, LEGACY):
            return self.streams[self._device() if device is None else device]
        require(isinstance(stream := self.objects.get(handle), Stream), "no such stream")
        require(
            device is not None or stream.device == self._device(), "a stream of another context"
        )
        return stream

    def replay(self, graph, stream):
        for work in graph:
            work(stream)

    @property
    def contexts(self):
        """This thread's stack."""
        return self._thread.__dict__.setdefault("contexts", [])

    def _device(self):
        require(self.contexts, "no context is current")
        return self.contexts[-1] - FIRST_CONTEXT

    def _queue(self, handle, work):
        stream = self.stream(handle)
        stream.graph.append(work) if stream.graph is not None else work(stream)

    def _require_safe(self):
        is_relaxed = getattr(self._thread, "mode", 0) == _RELAXED
        require(is_relaxed or all(s.graph is None for s in self.streams), "this breaks a capture")

    # Starting, devices and contexts

    def cuGetProcAddress(self, name: ctypes.c_char_p, found, version: c_int, flags, status):
        # From CUDA 13, some names mean functions with other parameters.
        is_known = hasattr(self, name := name.decode()) and version < 13_000
        _put(found, ctypes.cast(self.callback(name), ctypes.c_void_p).value if is_known else 0)
        if status:
            _put(status, not is_known, c_int)

    def cuInit(self, flags: c_uint):
        if self.started_in not in (None, os.getpid()):
            return NOT_INITIALIZED
        self.started_in = os.getpid()
        return None

    def cuDriverGetVersion(self, version):
        _put(version, 13_000, c_int)

    def cuDeviceGetCount(self, found):
        _put(found, self.devices, c_int)

    def cuDeviceGet(self, device, index: c_int):
        require(0 <= index < self.devices, "no such device")
        _put(device, index, c_int)

    def cuDeviceGetAttribute(self, value, attribute: c_int, device: c_int):
        _put(value, _ATTRIBUTES[attribute], c_int)

    def cuDeviceTotalMem(self, size, device: c_int):
        _put(size, 4 << 30)

    def cuDevicePrimaryCtxRetain(self, context, device: c_int):
        self.retained[device] += 1
        _put(context, FIRST_CONTEXT + device)

    def cuCtxPushCurrent(self, context):
        require(self.retained[context - FIRST_CONTEXT], "not a retained primary context")
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        _put(context, self.contexts.pop())

    def cuCtxGetDevice(self, device):
        _put(device, self._device(), c_int)

    def cuCtxSynchronize(self):
        for stream in self.streams:
            if stream.device == self._device():
                require(stream.graph is None, "this breaks a capture")
                self.host_clock |= stream.clock

    # Streams and events

    def cuThreadExchangeStreamCaptureMode(self, mode):
        old, self._thread.mode = getattr(self._thread, "mode", 0), _get(mode, c_int)
        _put(mode, old, c_int)

    def cuStreamIsCapturing(self, stream, status):
        _put(status, self.stream(stream).graph is not None, c_int)

    def cuStreamSynchronize(self, stream):
        self._require_safe()
        require(self.stream(stream).graph is None, "this breaks a capture")
        self.host_clock |= self.stream(stream).clock

    def cuEventCreate(self, event, flags: c_uint):
        _put(event, self.new(SimpleNamespace(device=self._device(), clock=Counter())))

    def cuEventRecord(self, event, stream):
        require(
            self.objects[event].device == self.stream(stream).device, "an event of another context"
        )
        require(self.stream(stream).graph is None, "an event is recorded in a capture")
        self.objects[event].clock = Counter(self.stream(stream).clock)

    def cuStreamWaitEvent(self, stream, event, flags: c_uint):
        require(self.stream(stream).graph is None, "a capture waits for work outside it")
        self.stream(stream).clock |= self.objects[event].clock

    def cuEventSynchronize(self, event):
        self._require_safe()
        self.host_clock |= self.objects[event].clock

    def cuEventDestroy(self, event):
        del self.objects[event]

    # Memory

    def cuMemPoolCreate(self, pool, properties):
        kind, _, place, device = (_get(properties + 4 * n, c_int) for n in range(4))
        require((kind, place) == (1, 1), "a pool must be of pinned memory on a device")
        _put(pool, self.new(device))

    def cuMemPoolSetAttribute(self, pool, attribute: c_int, value):
        require(attribute == 4 and pool in self.objects, "not the release threshold of a pool")

    def cuMemAllocFromPoolAsync(self, address, size, pool, handle):
        stream = self.stream(handle)
        require(size and self.objects[pool] == stream.device, "no size, or another device's pool")
        if self.live_bytes() + size > self.capacity:
            return OUT_OF_MEMORY
        if stream.graph is None:
            self._require_safe()
        _put(address, self.allocate(size, stream.device, stream=stream))
        return None

    def cuMemFreeAsync(self, address, handle):
        # A graph keeps the memory that it allocates and frees.
        if self.stream(handle).graph is None:
            self._require_safe()
            self.free(address, self.stream(handle))

    def cuMemHostAlloc(self, address, size, flags: c_uint):
        self._require_safe()
        _put(address, self.allocate(size, self._device(), "pinned"))

    def cuMemAllocManaged(self, address, size, flags: c_uint):
        require(size and flags == 1, "no size, or not attached globally")
        _put(address, self.allocate(size, self._device(), "managed"))

    def cuMemFree(self, address):
        self.free(address)

    cuMemFreeHost = cuMemFree

    def cuPointerGetAttributes(self, number: c_uint, attributes, values, address):
        found, known = self.find(address), {2: 0, 8: 0, 9: -2}
        if found and not found.is_freed:
            known = {
                2: 1 if found.kind == "pinned" else 2,
                8: found.kind == "managed",
                9: found.device,
            }
        for n in range(number):
            attribute = _get(attributes + 4 * n, c_int)
            _put(_get(values + 8 * n), known[attribute], ctypes.c_bool if attribute == 8 else c_int)

    def cuMemcpyHtoDAsync(self, into, source, size, stream):
        self._queue(stream, lambda stream: self.copy(stream, into, source, size, [into]))

    def cuMemcpyDtoHAsync(self, into, source, size, stream):
        self._queue(stream, lambda stream: self.copy(stream, into, source, size, [source]))

    def cuMemcpyPeerAsync(self, into, there, source, here, size, stream):
        for address, context in ((into, there), (source, here)):
            require(self.find(address).device == context - FIRST_CONTEXT, "the wrong context")
        self._queue(stream, lambda stream: self.copy(stream, into, source, size, [into, source]))

    # Kernels

    def cuLibraryLoadData(self, library, ptx: ctypes.c_char_p):
        ir = base64.b64decode(ptx.partition(b"\n")[0].removeprefix(_IR_MARK)).decode()
        _put(library, self.new(emulator.compile_kernels(ir)))

    def cuLibraryGetKernel(self, kernel, library, name: ctypes.c_char_p):
        _put(kernel, self.new(self.objects[library][name.decode()]))

    def cuLaunchKernel(
        self, handle, blocks: c_uint, y: c_uint, z: c_uint, threads: c_uint, v: c_uint, w: c_uint,
        shared: c_uint, stream, parameters, extra,
    ):  # fmt: skip
        kernel = self.objects[handle]
        require((y, z, v, w, shared, extra) == (1, 1, 1, 1, 0, 0), "not a simple launch")
        require(0 < blocks < 1 << 31 and 0 < threads <= kernel.max_threads, "a bad grid")
        require(len(kernel.types) <= 512 and kernel.shared_bytes <= 48 << 10, "too much asked for")
        values = [_get(_get(parameters + 8 * n)) for n in range(len(kernel.types))]
        pointers = [
            value for value, kind in zip(values, kernel.types, strict=True) if kind == "ptr"
        ]

        def work(stream):
            self.launched_on.append(stream)
            with self.working(stream, pointers):
                kernel.run(blocks, threads, values, self.thread_order)

        self._queue(stream, work)

    # cuBLAS

    def cublasCreate_v2(self, handle):
        self._require_safe()
        _put(
            handle, self.new(SimpleNamespace(device=self._device(), stream=0, workspace=0, mode=0))
        )

    def cublasSetMathMode(self, handle, mode: c_int):
        self.objects[handle].mode = mode

    def cublasSetStream_v2(self, handle, stream):
        self.objects[handle].stream, self.objects[handle].workspace = stream, 0

    def cublasSetWorkspace_v2(self, handle, address, size):
        found = self.find(address)
        require(
            address % 256 == 0 and address + size <= found.address + found.size, "a bad workspace"
        )
        self.objects[handle].workspace = address

    def cublasGemmStridedBatchedEx_64(
        self, handle, turn_a: c_int, turn_b: c_int, m: c_int64, n: c_int64, k: c_int64, alpha,
        a, type_a: c_int, lead_a: c_int64, step_a: c_int64,
        b, type_b: c_int, lead_b: c_int64, step_b: c_int64, beta,
        c, type_c: c_int, lead_c: c_int64, step_c: c_int64,
        batch: c_int64, compute: c_int, algorithm: c_int,
    ):  # fmt: skip
        state = self.objects[handle]
        source, result = (dtypes.BY_NAME[_CUDA_TYPES[kind]] for kind in (type_a, type_c))
        require(
            state.device == self._device() and state.workspace, "another device, or no workspace"
        )
        require(type_a == type_b and result in (source, source.arithmetic), "unsupported types")
        allowed = {2: [68], 4: [68, 77], 8: [70]}[source.real.size]
        require(compute in allowed and state.mode == 16, "the wrong precision")
        wide = source.arithmetic.numpy
        alpha, beta = (
            np.frombuffer(ctypes.string_at(x, wide.itemsize), wide)[0] for x in (alpha, beta)
        )
        self.products.append(SimpleNamespace(shape=(batch, m, n, k), is_tf32=compute == 77))

        def matrices(address, dtype, rows, columns, lead, step, is_turned):
            rows, columns = (columns, rows) if is_turned else (rows, columns)
            require(
                lead >= rows and address % dtype.size == 0, "a bad leading dimension or address"
            )
            found, strides = self.find(address), np.array([step, 1, lead]) * dtype.size
            shape, start = (batch, rows, columns), address - found.address
            array = np.ndarray(shape, dtype.numpy, found.memory[: found.size], start, strides)
            return array.mT if is_turned else array

        def work(stream):
            self.launched_on.append(stream)
            with self.working(stream, [a, b, c, state.workspace], [c]):
                left = matrices(a, source, m, k, lead_a, step_a, turn_a).astype(wide)
                right = matrices(b, source, k, n, lead_b, step_b, turn_b).astype(wide)
                into = matrices(c, result, m, n, lead_c, step_c, False)
                require(batch == 1 or step_c, "the results overlap")
                into[...] = alpha * (left @ right) + (beta * into.astype(wide) if beta else 0)

        self._queue(state.stream, work)


@cache
def install(devices=2):
    """Make this process find the stand-in when it looks for the driver or for cuBLAS."""
    driver = Driver(devices)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        command = [
            "cc",
            "-shared",
            "-fPIC",
            "-std=c99",
            f"-Wl,-soname,{path.name}",
            "-o",
            path,
            "-xc",
            "-",
        ]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        library = ctypes.CDLL(str(path))
    look_up = ctypes.cast(driver.callback("cuGetProcAddress"), ctypes.c_void_p)
    ctypes.c_void_p.in_dll(library, "look_up").value = look_up.value

    names = [name for name in dir(driver) if name.startswith("cublas")]
    cublas.find_library = lambda: SimpleNamespace(**{name: driver.callback(name) for name in names})
    compile_image = code.compile_image
    code.compile_image = lambda sources, gpu: (
        _IR_MARK + base64.b64encode(sources.device.encode()) + b"\n" + compile_image(sources, gpu)
    )
    return driver
