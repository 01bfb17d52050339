"""Borrowing from CuPy, whose current stream and allocator we use."""

from __future__ import annotations

from typing import Any

import cupy

from einfuse import dtypes
from einfuse.memory.storage import Storage
from einfuse.memory.streams import Stream
from einfuse.memory.view import RawView, checked_size
from einfuse.planning.signature import Layout
from einfuse.runtime.cuda import reaper


class CupyStream(Stream):
    is_librarys = True

    def current(self) -> Stream:
        return current_stream(self.index)

    def allocate(self, size: int) -> tuple[int, object]:
        with cupy.cuda.Device(self.index):
            try:
                pointer = cupy.cuda.alloc(size)
            except MemoryError:
                # The operands of earlier calls go back to its pool only once those have finished.
                reaper.drain()
                pointer = cupy.cuda.alloc(size)
        return pointer.ptr, pointer


def current_stream(index: int) -> Stream:
    stream = cupy.cuda.get_current_stream(index)
    return CupyStream.of(index, stream.ptr, stream)


def borrow(array: Any, copy: bool | None) -> RawView:
    """Not through its array interface, which cannot name bfloat16."""
    dtype = dtypes.storable(dtypes.numpy_name(array.dtype))
    layout, address = Layout(dtype, array.shape, array.strides), array.data.ptr
    stream = current_stream(array.device.id)
    # The owner outlives the storage, until an event on the stream, which CuPy must not destroy first.
    owner = array, stream
    storage = Storage(address, checked_size(address, layout), owner, f"cuda:{stream.index}", stream)
    return RawView(storage, 0, *layout, False)
