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
    DeviceError,
    DTypeError,
    ExchangeError,
    ReadOnlyError,
)
from einfuse.execute.binding import require_memory
from einfuse.execute.frameworks import RAW_VIEWS
from einfuse.execute.site import COPY, Call
from einfuse.memory import devices, dlpack, host, layouts, ndarray
from einfuse.memory.devices import CPU
from einfuse.memory.dlpack_export import make_capsule
from einfuse.memory.view import RawView
from einfuse.program.shapes import Shape
from einfuse.runtime import cuda

_NO_SYNCHRONISATION = -1


def allocate(dtype: DType, shape: Shape, device: str = CPU) -> RawView:
    """New, dense, uninitialised memory."""
    if device != CPU:
        raise DeviceError(f"einfuse cannot allocate on {device}; make the array with a GPU library")
    size = prod([extent or 1 for extent in shape]) * dtype.size
    if 0 not in shape or size >> 62:
        require_memory(size, f"a tensor of shape {shape} and type {dtype}")
    return host.adopt(ndarray.allocator(layouts.dense(dtype, shape))())


def assign(into: RawView, source: RawView) -> None:
    if into.readonly:
        raise ReadOnlyError("the tensor is read-only")
    source = source.broadcast(into.shape)
    if source.dtype == into.dtype and into.dtype in dtypes.FLOAT8:
        into, source = (view._replace(dtype=dtypes.UNSIGNED[1]) for view in (into, source))
    elif source.dtype in dtypes.FLOAT8 or into.dtype in dtypes.FLOAT8:
        raise DTypeError(
            f"einfuse cannot cast {source.dtype} to {into.dtype}; use .numpy().astype()"
        )
    if source.dtype.kind == "complex" and into.dtype.kind not in ("complex", "bool"):
        message = f"casting {source.dtype} to {into.dtype} discards the imaginary part"
        warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=3)
    COPY.execute(Call(RAW_VIEWS, (host.as_ndarray(source),), host.as_ndarray(into)))
    into.storage.note_write()


def copied(view: RawView, dtype: DType | None = None) -> RawView:
    """A dense copy on the same device."""
    result = allocate(dtype or view.dtype, view.shape, view.storage.device)
    assign(result, view)
    return result


def moved(view: RawView, device: str) -> RawView:
    """A dense copy on another device."""
    low, high = layouts.span(view.layout)
    staged = allocate(dtypes.UNSIGNED[1], (high - low,), device)
    if high:
        stream = view.storage.stream or cuda.LEGACY_STREAM
        index = devices.device_index(view.storage.device)
        cuda.download(index, stream, view.address + low, staged.address, high - low)
    arrived = RawView(staged.storage, -low, *view.layout, False)
    return arrived if layouts.is_dense(view.layout) else copied(arrived)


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
    if view.storage.stream is not None and stream != _NO_SYNCHRONISATION:
        cuda.order_streams(
            devices.device_index(there), view.storage.stream, stream or cuda.LEGACY_STREAM
        )
    flags = dlpack.READ_ONLY * view.readonly | dlpack.IS_COPIED * is_copy
    return make_capsule(view, flags if versioned else None)
