"""A model of some GPUs that knows which work is ordered after which, and objects to any race.

Work runs as soon as it is queued, but nothing may rely on that: each stream has a vector clock, and
each allocation remembers its last writer and its readers since. The host cannot touch device memory.
"""

import ctypes
import mmap
from bisect import bisect_right, insort
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from tests.support import guarded, protect

FREED_KEPT = 500
"""So many freed allocations keep their addresses, so that a late use is recognised."""


class Violation(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


@dataclass(eq=False)
class Stream:
    device: int
    clock: Counter = field(default_factory=Counter)
    graph: list | None = None
    """The work that has been captured, while it is capturing."""


@dataclass(eq=False)
class Allocation:
    memory: np.ndarray
    size: int
    device: int
    kind: str
    """ "device", "pinned" or "managed"."""
    is_freed: bool = False
    write: dict = field(default_factory=dict)
    reads: dict = field(default_factory=dict)

    @property
    def address(self):
        return self.memory.ctypes.data

    def open(self, is_open):
        if self.kind == "device":
            start = self.address // mmap.PAGESIZE * mmap.PAGESIZE
            protect(start, self.address + len(self.memory) - start, is_open)


class Machine:
    def __init__(self):
        self.allocations, self._addresses, self._freed = {}, [], deque()
        self.host_clock = Counter()
        """The work that the host knows to be done."""

    def live_bytes(self):
        return sum(
            a.size for a in self.allocations.values() if a.kind == "device" and not a.is_freed
        )

    def allocate(self, size, device, kind="device", stream=None):
        allocation = Allocation(guarded(-(-size // 16) * 16, True), size, device, kind)
        allocation.memory[:] = 0xFF
        allocation.open(False)
        self.allocations[allocation.address] = allocation
        insort(self._addresses, allocation.address)
        if stream:
            self._tick(stream)
            allocation.write = {stream: stream.clock[stream]}
        return allocation.address

    def find(self, address):
        position = bisect_right(self._addresses, address) - 1
        found = self.allocations[self._addresses[position]] if position >= 0 else None
        return found if found and address <= found.address + found.size else None

    def free(self, address, stream=None):
        """In a stream's order, or else at once."""
        allocation = self.allocations.get(address)
        require(allocation and not allocation.is_freed, "freed twice, or never allocated")
        if stream:
            self._tick(stream)
        clock = stream.clock if stream else self.host_clock
        self._require_after(clock, allocation.write, allocation.reads, what="a free")
        allocation.is_freed = True
        self._freed.append(address)
        if len(self._freed) > FREED_KEPT:
            self._addresses.remove(oldest := self._freed.popleft())
            del self.allocations[oldest]

    def _tick(self, stream):
        stream.clock |= self.host_clock
        stream.clock[stream] += 1

    def _require_after(self, clock, *accesses, what):
        for access in accesses:
            for stream, time in access.items():
                require(clock[stream] >= time, f"a stream wait is missing before {what}")

    @contextmanager
    def working(self, stream, addresses, written=(), anywhere=False):
        """Work on a stream. Whatever it changes counts as written too."""
        found = list(map(self.find, addresses))
        require(all(found), "an address is not in any allocation")
        used = {allocation: None for allocation in found if allocation.kind != "pinned"}
        self._tick(stream)
        for allocation in used:
            require(not allocation.is_freed, "a use after free")
            is_near = anywhere or allocation.kind == "managed" or allocation.device == stream.device
            require(is_near, "memory of another device is used")
            self._require_after(stream.clock, allocation.write, what="a use")
        for allocation in used:
            allocation.open(True)
            used[allocation] = allocation.memory.tobytes()
        try:
            yield
            for allocation, before in used.items():
                now = {stream: stream.clock[stream]}
                if allocation in map(self.find, written) or before != allocation.memory.tobytes():
                    self._require_after(stream.clock, allocation.reads, what="a write")
                    allocation.write, allocation.reads = now, {}
                else:
                    allocation.reads |= now
        finally:
            for allocation in used:
                allocation.open(False)

    def copy(self, stream, into, source, size, on_device):
        """`on_device` has those of the two addresses that should be."""
        with self.working(stream, on_device, {into} & set(on_device), anywhere=len(on_device) == 2):
            for address in on_device:
                allocation = self.find(address)
                require(address + size <= allocation.address + allocation.size, "a copy overruns")
            ctypes.memmove(into, source, size)
