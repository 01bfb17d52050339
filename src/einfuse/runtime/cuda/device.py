"""One GPU: its primary context, which other libraries share, and what we ask of it."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from einfuse.errors import DeviceError, IndexingError
from einfuse.planning.target import GPUS, Gpu, make_gpu
from einfuse.runtime import jit
from einfuse.runtime.cuda import driver
from einfuse.runtime.cuda.driver import call

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
KEPT_POOL_BYTES = 1 << 30
"""Our pool keeps this much for reuse, and returns the rest at the next synchronisation."""
_EVENT_BLOCKS, _EVENT_UNTIMED = 1, 2
_WAITS_FOR_CAPTURE = 906
"""The error of the legacy stream, while a stream that it would wait for is being captured."""
_HOST_PORTABLE, _HOST_MAPPED, _ATTACH_GLOBAL = 1, 2, 1

_devices: dict[int, Device] = {}


def get_device(index: int) -> Device:
    driver.api()
    if index not in _devices:
        with jit.lock:
            _devices[index] = _devices.get(index) or Device(index)
    return _devices[index]


def started_devices() -> list[Device]:
    return list(_devices.values()) if driver.is_started() else []


class Device:
    def __init__(self, index: int) -> None:
        if index >= (count := call("cuDeviceGetCount")):
            raise DeviceError(f"there is no cuda:{index}; the last device is cuda:{count - 1}")
        self.index, self._handle = index, call("cuDeviceGet", index)
        self.target = self._describe()
        # Never released: the last release would reset it under every other library.
        self.context = int(call("cuDevicePrimaryCtxRetain", self._handle))
        self.fault = self.allocate_pinned(16)
        """Where kernels report a bad index."""
        self._fault = (ctypes.c_int64 * 2).from_address(self.fault)
        self._fault[0] = 0

    def _describe(self) -> Gpu:
        def ask(name: str) -> int:
            attribute = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call("cuDeviceGetAttribute", attribute, self._handle))

        capability = 10 * ask("COMPUTE_CAPABILITY_MAJOR") + ask("COMPUTE_CAPABILITY_MINOR")
        if capability < (oldest := min(gpu.capability for gpu in GPUS.values())):
            raise DeviceError(
                f"cuda:{self.index} is sm_{capability}; einfuse needs sm_{oldest} or later"
            )
        gpu = make_gpu(
            capability,
            ask("MULTIPROCESSOR_COUNT"),
            ask("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO"),
            ask("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR") >> 10,
            ask("L2_CACHE_SIZE") >> 20,
        )
        return replace(
            gpu,
            resident_threads=ask("MAX_THREADS_PER_MULTIPROCESSOR"),
            resident_blocks=ask("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            memory_bytes=call("cuDeviceTotalMem", self._handle),
            is_present=True,
        )

    @contextmanager
    def current(self) -> Iterator[None]:
        """Afterwards the thread has the context that it had. A graph's capture elsewhere goes on."""
        call("cuCtxPushCurrent", self.context)
        relaxed = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            yield
        finally:
            call("cuThreadExchangeStreamCaptureMode", mode)
            call("cuCtxPopCurrent")

    def call(self, name: str, *arguments: Any) -> Any:
        with self.current():
            return call(name, *arguments)

    # Streams

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            status, state = driver.api().cuStreamIsCapturing(stream)
        if status not in (0, _WAITS_FOR_CAPTURE):
            driver.refuse(status, "cuStreamIsCapturing")
        return bool(status or state)

    def mark(self, stream: int) -> Any:
        """An event after the work that a stream has now. The caller must destroy it."""
        with self.current():
            event = call("cuEventCreate", _EVENT_BLOCKS | _EVENT_UNTIMED)
            call("cuEventRecord", event, stream)
            return event

    def follow(self, stream: int, event: Any) -> None:
        """Make a stream wait for an event, which may be another device's, and destroy the event."""
        with self.current():
            call("cuStreamWaitEvent", stream, event, 0)
            call("cuEventDestroy", event)

    def order(self, earlier: int, later: int) -> None:
        """Make one stream wait for the work that another has now. A capture cannot reach outside itself."""
        if earlier != later and not (self.is_capturing(earlier) or self.is_capturing(later)):
            self.follow(later, self.mark(earlier))

    def raise_faults(self) -> None:
        flag, index = self._fault
        if flag:
            self._fault[0] = 0
            raise IndexingError(
                f"index {index} was out of range for an axis of size {flag - 1}, in an earlier "
                f"call on cuda:{self.index}"
            )

    # Memory

    @cached_property
    def _pool(self) -> Any:
        """Our own, since the default one belongs to every library."""
        api = driver.api()
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.index
        pool = self.call("cuMemPoolCreate", properties)
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self.call("cuMemPoolSetAttribute", pool, threshold, api.cuuint64_t(KEPT_POOL_BYTES))
        return pool

    def allocate(self, size: int, stream: int) -> int:
        return int(self.call("cuMemAllocFromPoolAsync", size, self._pool, stream))

    def allocate_pinned(self, size: int) -> int:
        return int(self.call("cuMemHostAlloc", size, _HOST_PORTABLE | _HOST_MAPPED))

    def allocate_managed(self, size: int) -> int:
        return int(self.call("cuMemAllocManaged", size, _ATTACH_GLOBAL))


def locate(address: int) -> tuple[bool, int | None]:
    """Whether devices can reach an address, and the index of the one that holds it, if only it can."""
    api = driver.api()
    names = ("MEMORY_TYPE", "IS_MANAGED", "DEVICE_ORDINAL")
    attributes = [
        getattr(api.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names
    ]
    kind, is_managed, index = call("cuPointerGetAttributes", len(attributes), attributes, address)
    is_confined = kind == api.CUmemorytype.CU_MEMORYTYPE_DEVICE and not is_managed
    return bool(kind), index if is_confined else None
