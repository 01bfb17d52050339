"""The few things asked of the CUDA driver to pass device memory along.

The driver is never loaded or started from here. Device memory can only come from a library that
has done both, so in a process where none has, there is nothing to ask and no work to wait for.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

from einfuse.errors import DeviceError

LEGACY_STREAM = 1
_DEVICE_ORDINAL = 9
_EVENT_DISABLE_TIMING = 2


def _driver() -> Any:
    """The driver, if something in this process has started it."""
    try:
        library = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    return library if library.cuDeviceGetCount(byref(c_int())) == 0 else None


def _call(driver: Any, name: str, *arguments: Any) -> None:
    if status := getattr(driver, name)(*arguments):
        raise DeviceError(f"the CUDA driver's {name} failed with error {status}")


@contextmanager
def _on_device(driver: Any, index: int) -> Iterator[None]:
    """Use a device's primary context, and then leave the thread's current one as it was."""
    device, context = c_int(), c_void_p()
    _call(driver, "cuDeviceGet", byref(device), index)
    _call(driver, "cuDevicePrimaryCtxRetain", byref(context), device)
    try:
        _call(driver, "cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            _call(driver, "cuCtxPopCurrent_v2", byref(context))
    finally:
        _call(driver, "cuDevicePrimaryCtxRelease_v2", device)


def device_of(address: int) -> int:
    """The index of the device that holds an address."""
    index = c_int()
    if address and (driver := _driver()):
        _call(driver, "cuPointerGetAttribute", byref(index), _DEVICE_ORDINAL, c_void_p(address))
    return index.value


def order_streams(index: int, earlier: int, later: int) -> None:
    """Make one stream wait for the work that another has now."""
    if earlier != later and (driver := _driver()):
        with _on_device(driver, index):
            event = c_void_p()
            _call(driver, "cuEventCreate", byref(event), _EVENT_DISABLE_TIMING)
            try:
                _call(driver, "cuEventRecord", event, c_void_p(earlier))
                _call(driver, "cuStreamWaitEvent", c_void_p(later), event, 0)
            finally:
                _call(driver, "cuEventDestroy_v2", event)


def download(index: int, stream: int, source: int, destination: int, size: int) -> None:
    """Copy bytes to the host, after the work on a stream, and wait for them."""
    if (driver := _driver()) is None:
        raise DeviceError(
            f"memory is said to be on cuda:{index}, but this process has not started CUDA"
        )
    with _on_device(driver, index):
        addresses = c_void_p(destination), c_void_p(source)
        _call(driver, "cuMemcpyDtoHAsync_v2", *addresses, c_size_t(size), c_void_p(stream))
        _call(driver, "cuStreamSynchronize", c_void_p(stream))
