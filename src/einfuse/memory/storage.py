"""A block of memory and whatever keeps it alive. It goes with the last view or export of it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, ref

from einfuse.errors import ExchangeError
from einfuse.lazy import load
from einfuse.memory.devices import CPU

if TYPE_CHECKING:
    from einfuse.memory.streams import Stream

_live: dict[ref[Storage], int] = {}
"""The size of each storage; negative if it is ours. Entries remove themselves, in one atomic step."""
_forget = _live.pop


class Storage:
    # Defaults here cost nothing to a borrow that never needs them.
    writes = 0
    recorded = 0
    """How many of the writes were of values that need gradients."""
    has_variable = False
    is_lent = False
    savers: WeakSet[Any] | None = None
    """Those who keep its values for a gradient, and need a copy once others can write to it."""
    witness: Any = None
    """A torch tensor that shares its version counter with those that are over this memory."""

    is_in_use = False
    """On a GPU, whether it has been made ready for our kernels."""
    hold: Release | None = None
    """Keeps its owner until those have finished."""

    def __init__(
        self,
        address: int,
        size: int,
        owner: object,
        device: str = CPU,
        stream: Stream | None = None,
    ) -> None:
        """A negative size claims the memory."""
        self.address, self.owner, self.device = address, owner, device
        self.stream = stream
        """On a GPU, its home stream, if that is not the legacy one."""
        _live[ref(self, _forget)] = size

    def claim(self) -> None:
        """Count this memory as ours: nobody else has it."""
        key = ref(self)
        _live[key] = -abs(_live[key])

    @property
    def is_ours(self) -> bool:
        return _live[ref(self)] < 0

    @property
    def is_settled(self) -> bool:
        """Whether `base` will always give the same address."""
        return type(self) is Storage and type(self.owner) is not Release

    def base(self) -> int:
        """The address that views count from. Ask again before each use: some lenders move memory."""
        # The cycle collector may run another object's finaliser after the deleter.
        if type(self.owner) is Release and self.owner.is_done:
            raise ExchangeError("this tensor's memory has been released by the garbage collector")
        return self.address

    def note_write(self) -> None:
        """Tell whoever saved these values for a gradient that they have changed."""
        self.writes += 1
        if self.witness is not None:
            sys.modules["torch"].autograd.graph.increment_version(self.witness)

    def version(self) -> int:
        """Changes with each write by us, or by torch."""
        if self.witness is None:
            return self.writes
        return self.writes + int(
            load("einfuse.frameworks.torch.internals").version_of(self.witness)
        )

    @property
    def sees_writes(self) -> bool:
        """Whether `version` is sure to change with the values."""
        return not self.is_lent and (self.witness is not None or self.is_ours)

    def outlives_work(self) -> bool:
        """Ask its lender not to reuse it while its home stream has work, and say whether it can be asked."""
        return False

    def pin(self) -> None:
        """Get ready for its address to be handed to someone else."""
        savers, self.savers, self.is_lent = self.savers, None, True
        for saver in savers or ():
            saver.take_copy()


class Release:
    """Calls a deleter when it is dropped.

    It is apart from the Storage that owns it, so that weak references have expired by the time the
    deleter runs, and no other thread can revive the memory while it is being freed.
    """

    __slots__ = ("__weakref__", "argument", "deleter", "is_done", "owner")

    def __init__(
        self, deleter: Callable[[Any], object], argument: object, owner: object = None
    ) -> None:
        self.deleter, self.argument, self.owner = deleter, argument, owner
        self.is_done = False

    def run(self) -> None:
        if not self.is_done:
            self.is_done = True
            self.deleter(self.argument)

    __del__ = run


def storage_stats() -> tuple[int, int, int]:
    """How many storages there are, and their bytes that are ours and that are borrowed."""
    sizes = _live.copy().values()
    return len(sizes), -sum(n for n in sizes if n < 0), sum(n for n in sizes if n > 0)
