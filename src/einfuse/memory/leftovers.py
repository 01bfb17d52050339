"""Calls, at exit, the deleters that Python would not.

The cycle collector cannot see through an export. So one in a module's globals is never dropped if its
deleter is a function of that module, and nor is one that a daemon thread holds.
"""

from __future__ import annotations

import atexit
import gc
import sys
import threading
import time
from types import ModuleType
from weakref import ref

from einfuse.memory.storage import Release

QUIET_SECONDS, PATIENCE = 0.02, 100
"""Other threads must rest for so long, in one of so many tries."""

_pending: dict[ref[Release], None] = {}


def surely(release: Release) -> Release:
    """Have its deleter called at exit, if it has not been by then."""
    _pending[ref(release, _pending.pop)] = None
    return release


class _Sweep:
    """Dropped after every exit handler, when no other thread can run Python any more."""

    def __init__(self) -> None:
        self.has_company = threading.active_count() > 1

    def __del__(self) -> None:
        if not _pending:
            return
        # Finalisers that can still read the memory go first.
        gc.collect()
        if _pending and (not self.has_company or _others_come_to_rest()):
            for reference in reversed(_pending.copy()):
                if (release := reference()) is not None:
                    try:
                        release.run()
                    except Exception as error:
                        sys.excepthook(type(error), error, error.__traceback__)


def _others_come_to_rest() -> bool:
    """A daemon thread in native code may be reading the memory. It stops once it wants Python again."""

    def theirs() -> float:
        return time.process_time() - time.thread_time()

    for _ in range(PATIENCE):
        before = theirs()
        time.sleep(QUIET_SECONDS)
        if theirs() - before < QUIET_SECONDS / 100:
            return True
    return False


@atexit.register
def _arm() -> None:
    """Python lets go of modules in the order that they were added, so this one is the last.

    Even if nothing is pending yet, a later exit handler may borrow memory.
    """
    holder = sys.modules[f"{__name__}.sweep"] = ModuleType("sweep")
    vars(holder)["sweep"] = _Sweep()
