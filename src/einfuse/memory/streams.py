"""A stream of a GPU's, together with the allocator whose blocks may be freed in its order."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from einfuse.errors import AllocationError
from einfuse.memory.storage import Release
from einfuse.runtime.cuda import driver, reaper
from einfuse.runtime.cuda.device import LEGACY_STREAM, PER_THREAD_STREAM, Device, get_device


@dataclass(frozen=True)
class Stream:
    """One that we know only by its handle. Memory for it comes from our own pool."""

    index: int
    handle: int = LEGACY_STREAM
    keeper: object = field(default=None, compare=False)
    """What keeps the handle valid."""

    is_librarys: ClassVar[bool] = False
    """Whether it is of a library that has a current stream, and whose addresses need no checking."""

    @classmethod
    def of(cls, index: int, handle: int | None, keeper: object = None) -> Stream:
        # A thread's own stream and the legacy one wait for each other, and only one suits any thread.
        return cls(
            index, handle if handle and handle != PER_THREAD_STREAM else LEGACY_STREAM, keeper
        )

    @property
    def device(self) -> Device:
        return get_device(self.index)

    def current(self) -> Stream:
        """The stream that its library is working on now."""
        return self

    def lasting(self) -> Stream:
        """A stream for results to belong to. A bare handle may be destroyed while they live."""
        return self if self.is_librarys else Stream(self.index)

    def allocate(self, size: int) -> tuple[int, object]:
        """An address, and its owner."""
        try:
            address = self.device.allocate(size, self.handle)
        except AllocationError:
            reaper.drain()
            address = self.device.allocate(size, self.handle)
        return address, Release(self._free, address)

    def _free(self, address: int, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, even this module's names may be gone.
        if is_exiting() or not driver.is_started():
            return
        if self.handle == LEGACY_STREAM and self.device.is_capturing(self.handle):
            reaper.keep(self.device, self.handle, Release(self._free, address))
        else:
            self.device.call("cuMemFreeAsync", address, self.handle)
