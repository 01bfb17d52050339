"""Borrowing from CuPy, whose current stream and allocator we use."""

from __future__ import annotations

from typing import Any

import cupy

from einfuse.memory import cuda_interface
from einfuse.memory.streams import Stream
from einfuse.memory.view import RawView


class CupyStream(Stream):
    is_librarys = True

    def current(self) -> Stream:
        return current_stream(self.index)

    def allocate(self, size: int) -> tuple[int, object]:
        with cupy.cuda.Device(self.index):
            pointer = cupy.cuda.alloc(size)
        return pointer.ptr, pointer


def current_stream(index: int) -> Stream:
    stream = cupy.cuda.get_current_stream(index)
    return CupyStream.of(index, stream.ptr, stream)


def borrow(array: Any, copy: bool | None) -> RawView:
    return cuda_interface.borrow(
        array, array.__cuda_array_interface__, current_stream(array.device.id)
    )
