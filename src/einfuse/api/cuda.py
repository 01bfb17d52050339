"""Questions about GPUs, and the few settings and kinds of memory that only they have."""

from __future__ import annotations

from typing import Any

from einfuse import dtypes
from einfuse.errors import ArgumentError, DeviceError
from einfuse.execute import binding, launcher
from einfuse.memory import layouts
from einfuse.memory.devices import CPU, device_index, parse_device
from einfuse.memory.gpu import allocate_shared
from einfuse.program.indexing import read_shape
from einfuse.runtime.cuda import driver, reaper
from einfuse.runtime.cuda.device import get_device, started_devices
from einfuse.tensor.tensor import Tensor


def device_count() -> int:
    """How many GPUs einfuse can use. This starts CUDA, after which a forked process cannot use it."""
    try:
        return int(driver.call("cuDeviceGetCount"))
    except DeviceError:
        return 0


def is_available() -> bool:
    """Whether there is a GPU, with its driver and NVIDIA's bindings. It starts CUDA."""
    return device_count() > 0


def is_initialized() -> bool:
    """Whether einfuse has started CUDA in this process. Work on a CPU never does."""
    return driver.is_started()


def synchronize(device: Any = None) -> None:
    """Wait for all the work on a GPU, by default on each that einfuse has used.

    Raises `IndexingError` if any of that work met a bad index.
    """
    devices = started_devices() if device is None else [get_device(_index(device))]
    for each in devices:
        each.call("cuCtxSynchronize")
    if devices:
        reaper.drain()
    for each in devices:
        each.raise_faults()


def set_tf32(allowed: bool) -> None:
    """Let large single-precision matrix products round their operands to 10 bits. It starts off."""
    binding.uses_tf32 = bool(allowed)
    launcher.records.clear()


def empty_pinned(shape: Any, dtype: Any = "float64", device: Any = "cuda") -> Tensor:
    """A Tensor on the CPU that copies to and from GPUs at full speed. `device` is one that will use it."""
    return _empty(shape, dtype, device, managed=False)


def empty_managed(shape: Any, dtype: Any = "float64", device: Any = "cuda") -> Tensor:
    """A Tensor on a GPU whose pages the driver moves to whichever processor touches them."""
    return _empty(shape, dtype, device, managed=True)


def _empty(shape: Any, dtype: Any, device: Any, *, managed: bool) -> Tensor:
    layout = layouts.dense(dtypes.parse(dtype, dtypes.STORABLE), read_shape(shape))
    index, subject = _index(device), f"a tensor of shape {layout.shape} and type {layout.dtype}"
    binding.require_memory(layouts.span(layout)[1], subject)
    return Tensor._over(allocate_shared(layout, index, managed=managed))


def _index(device: Any) -> int:
    if (name := parse_device(device)) == CPU:
        raise ArgumentError(f"the device must be a GPU, not {device!r}")
    return device_index(name)
