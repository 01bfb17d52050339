"""Copies, casts and fills of raw views."""

from __future__ import annotations

import warnings
from math import prod

import numpy as np

from einfuse import dtypes
from einfuse.dtypes import DType
from einfuse.errors import DTypeError, ReadOnlyError
from einfuse.execute.binding import require_memory
from einfuse.execute.device import is_uniform
from einfuse.execute.frameworks import RAW_VIEWS, as_array
from einfuse.execute.site import COPY, Call
from einfuse.memory import devices, gpu, host, layouts, ndarray
from einfuse.memory.devices import CPU
from einfuse.memory.streams import Stream
from einfuse.memory.view import RawView
from einfuse.program.shapes import Shape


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
    return gpu.allocate(layout, stream)


def assign(into: RawView, source: RawView) -> None:
    """The source may be on another device."""
    if into.readonly:
        raise ReadOnlyError("the tensor is read-only")
    spread, here, there = source.broadcast(into.shape), source.storage.device, into.storage.device
    if here != there and (here != CPU or not is_uniform(spread.layout)):
        if into.layout[:2] == source.layout[:2] and all(
            layouts.is_dense(v.layout) for v in (into, source)
        ):
            gpu.transfer(into, source)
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
    place = CPU if view.storage.device == CPU else gpu.home(view.storage).current()
    result = allocate(dtype or view.dtype, view.shape, place)
    assign(result, view)
    return result


def moved(view: RawView, device: str) -> RawView:
    """A dense copy on another device."""
    result = allocate(view.dtype, view.shape, device)
    gpu.transfer(result, view if layouts.is_dense(view.layout) else copied(view))
    return result
