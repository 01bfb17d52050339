"""`__cuda_array_interface__`, version 3."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from einfuse import dtypes
from einfuse.errors import ElementError, ExchangeError
from einfuse.memory import layouts
from einfuse.memory.devices import CPU
from einfuse.memory.gpu import hand_over, home, refuse_misaligned
from einfuse.memory.storage import Storage
from einfuse.memory.streams import Stream
from einfuse.memory.view import RawView, checked_size
from einfuse.program.indexing import read_integers, read_shape
from einfuse.runtime.cuda import driver
from einfuse.runtime.cuda.device import locate

VERSION = 3


def borrow(owner: object, interface: Mapping[str, Any], stream: Stream | None = None) -> RawView:
    try:
        (address, readonly), version = interface["data"], interface["version"]
        shape, described = read_shape(interface["shape"]), np.dtype(interface["typestr"])
    except (KeyError, TypeError, ValueError) as error:
        raise ExchangeError(f"the __cuda_array_interface__ is malformed: {error!r}") from None
    if version not in range(VERSION + 1):
        raise ExchangeError(f"__cuda_array_interface__ version {version} is unknown")
    if interface.get("mask") is not None:
        raise ExchangeError("the __cuda_array_interface__ has a mask, which einfuse cannot honour")
    if interface.get("stream") == 0:
        raise ExchangeError("the __cuda_array_interface__ names stream 0, which is ambiguous")
    if described.name not in dtypes.STORABLE or not described.isnative:
        raise ElementError(f"device memory of type {interface['typestr']!r} is not supported")
    layout = layouts.dense(dtypes.STORABLE[described.name], shape)
    if interface.get("strides") is not None:
        layout = layout._replace(strides=read_integers(interface["strides"], "strides"))
    if len(layout.strides) != len(shape):
        raise ExchangeError(f"there are {len(layout.strides)} strides for the shape {shape}")
    size = checked_size(address or 0, layout)
    if stream is None:
        index = locate(address)[1] if address and driver.is_installed() else None
        stream = Stream.of(index or 0, interface.get("stream"))
    storage = Storage(address or 0, size, (owner, interface), f"cuda:{stream.index}", stream)
    return RawView(storage, 0, *layout, bool(readonly))


def describe(view: RawView) -> dict[str, Any]:
    """Raises AttributeError where there is no interface, so that `hasattr` says so."""
    if view.storage.device == CPU:
        raise AttributeError("a tensor on the CPU has no __cuda_array_interface__")
    if view.dtype.is_foreign_to_numpy:
        raise AttributeError(f"__cuda_array_interface__ cannot describe {view.dtype}; use DLPack")
    if not view.is_aligned:
        refuse_misaligned(view)
    handle = home(view.storage).current().handle
    hand_over(view.storage, handle)
    view.storage.pin()
    return {
        "version": VERSION,
        "shape": view.shape,
        "typestr": view.dtype.numpy.str,
        "data": (0 if 0 in view.shape else view.address, view.readonly),
        "strides": None if layouts.is_dense(view.layout) else view.strides,
        "stream": handle,
    }
