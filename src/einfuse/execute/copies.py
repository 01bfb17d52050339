"""Copies, casts and fills of raw views, and the exports that may need one."""

from __future__ import annotations

import warnings
from math import prod

import numpy as np

from einfuse import dtypes
from einfuse.dtypes import DType
from einfuse.errors import (
    ArgumentError,
    CopyError,
    DTypeError,
    ExchangeError,
    ReadOnlyError,
)
from einfuse.execute.binding import require_memory
from einfuse.execute.device import is_number
from einfuse.execute.frameworks import RAW_VIEWS, as_array
from einfuse.execute.site import COPY, Call
from einfuse.memory import device as device_memory
from einfuse.memory import devices, dlpack, host, layouts, ndarray
from einfuse.memory.devices import CPU
from einfuse.memory.dlpack_export import make_capsule
from einfuse.memory.streams import Stream
from einfuse.memory.view import RawView
from einfuse.program.shapes import Shape
from einfuse.runtime.cuda.device import LEGACY_STREAM

_NO_SYNCHRONISATION = -1


def allocate(dtype: DType, shape: Shape, device: str | Stream = CPU) -> RawView:
    """New, dense, uninitialised memory, on a device or for a stream."""
    place = device if isinstance(device, str) else f"cuda:{device.index}"
    size = prod([extent or 1 for extent in shape]) * dtype.size
    if 0 not in shape or size >> 62:
        require_memory(size, f"a tensor of shape {shape} and type {dtype}", place)
    layout = layouts.dense(dtype, shape)
    if place == CPU:
        return host.adopt(ndarray.allocator(layout)())
    stream = device if isinstance(device, Stream) else Stream(devices.device_index(device))
    return device_memory.allocate(layout, stream)


def assign(into: RawView, source: RawView) -> None:
    """The source may be on another device."""
    if into.readonly:
        raise ReadOnlyError("the tensor is read-only")
    spread, here, there = source.broadcast(into.shape), source.storage.device, into.storage.device
    if here != there and (here != CPU or not is_number(spread.layout)):
        if into.layout[:2] == source.layout[:2] and all(
            layouts.is_dense(v.layout) for v in (into, source)
        ):
            device_memory.transfer(into, source)
            into.storage.note_write()
            return
        spread = moved(source, there).broadcast(into.shape)
    source = spread

    if source.dtype == into.dtype and into.dtype in dtypes.FLOAT8:
        into, source = (view._replace(dtype=dtypes.UNSIGNED[1]) for view in (into, source))
    elif source.dtype in dtypes.FLOAT8 or into.dtype in dtypes.FLOAT8:
        raise DTypeError(
            f"einfuse cannot cast {source.dtype} to {into.dtype}; use .numpy().astype()"
        )
    if source.dtype.kind == "complex" and into.dtype.kind not in ("complex", "bool"):
        message = f"casting {source.dtype} to {into.dtype} discards the imaginary part"
        warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=3)
    COPY.execute(Call(RAW_VIEWS, (as_array(source),), as_array(into)))
    into.storage.note_write()


def copied(view: RawView, dtype: DType | None = None) -> RawView:
    """A dense copy on the same device."""
    place = CPU if view.storage.device == CPU else device_memory.home(view.storage).current()
    result = allocate(dtype or view.dtype, view.shape, place)
    assign(result, view)
    return result


def moved(view: RawView, device: str) -> RawView:
    """A dense copy on another device."""
    result = allocate(view.dtype, view.shape, device)
    device_memory.transfer(result, view if layouts.is_dense(view.layout) else copied(view))
    return result


def suits_torch(view: RawView) -> bool:
    """torch has neither read-only tensors nor negative strides."""
    return not view.readonly and min(view.strides, default=0) >= 0


def export(
    view: RawView,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
    *,
    for_torch: bool,
) -> object:
    """`__dlpack__`, as the array API standard defines it."""
    for name, pair in (("max_version", max_version), ("dl_device", dl_device)):
        # Not a TypeError, which tells a consumer that the keyword is unknown.
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise ArgumentError(f"{name} must be a pair of integers, not {pair!r}")
    here = view.storage.device
    there = here if dl_device is None else devices.from_dlpack_device(*dl_device)
    if there not in (here, CPU):
        raise ExchangeError(f"a tensor on {here} cannot be exported to {there}")
    if there == CPU and stream is not None:
        raise ArgumentError(f"stream must be None for memory on the CPU, not {stream!r}")
    if stream is not None and (not isinstance(stream, int) or stream == 0 or stream < -1):
        raise ArgumentError(f"a CUDA stream must be None, -1, 1, 2 or a handle, not {stream!r}")

    reason = None
    if there != here:
        reason = f"the tensor is on {here}"
    elif for_torch and not suits_torch(view):
        reason = "torch has neither read-only tensors nor negative strides"
    if reason and copy is False:
        raise CopyError(f"{reason}, and copy=False forbids a copy")
    is_copy = bool(reason or copy)
    if is_copy:
        view = copied(view) if there == here else moved(view, there)

    versioned = max_version is not None and max_version[0] >= dlpack.VERSION[0]
    if view.readonly and not versioned:
        raise ExchangeError(
            "the tensor is read-only, which an unversioned DLPack capsule cannot say; "
            "ask with max_version=(1, 0), or with copy=True"
        )
    if there != CPU and stream != _NO_SYNCHRONISATION:
        device_memory.hand_over(view.storage, stream or LEGACY_STREAM)
    flags = dlpack.READ_ONLY * view.readonly | dlpack.IS_COPIED * is_copy
    return make_capsule(view, flags if versioned else None)
