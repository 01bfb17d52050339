"""A block of memory and whatever keeps it alive. It goes with the last view or export of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import ref

from einfuse.memory.devices import CPU

_live: dict[ref[Storage], int] = {}
"""The size of each storage; negative if it is ours. Entries remove themselves, in one atomic step."""
_forget = _live.pop


class Storage:
    __slots__ = ("__weakref__", "address", "device", "owner", "stream")

    def __init__(
        self, address: int, size: int, owner: object, device: str = CPU, stream: int | None = None
    ) -> None:
        self.address, self.owner, self.device = address, owner, device
        self.stream = stream
        """On a device, the stream whose work must finish before the memory is read."""
        _live[ref(self, _forget)] = size

    def claim(self) -> None:
        """Count this memory as ours: nobody else has it."""
        _live[ref(self)] = -abs(_live[ref(self)])

    @property
    def is_ours(self) -> bool:
        return _live[ref(self)] < 0

    def base(self) -> int:
        """The address that views count from. Ask again before each use: some lenders move memory."""
        return self.address

    def note_write(self) -> None:
        """Tell whoever saved these values for a gradient that they have changed."""

    def pin(self) -> None:
        """Stop the lender from moving the memory, before its address is handed to someone else."""


class Release:
    """Calls a deleter when it is dropped.

    It is apart from the Storage that owns it, so that weak references have expired by the time the
    deleter runs, and no other thread can revive the memory while it is being freed.
    """

    __slots__ = ("argument", "deleter", "owner")

    def __init__(
        self, deleter: Callable[[Any], object], argument: object, owner: object = None
    ) -> None:
        self.deleter, self.argument, self.owner = deleter, argument, owner

    def __del__(self) -> None:
        self.deleter(self.argument)


class MemoryStats(NamedTuple):
    storages: int
    owned_bytes: int
    borrowed_bytes: int


def memory_stats() -> MemoryStats:
    """What our tensors, and their views and exports, hold now."""
    sizes = list(_live.values())
    return MemoryStats(len(sizes), -sum(n for n in sizes if n < 0), sum(n for n in sizes if n > 0))
