"""`functools.cached_property`, without the lock that it has in Python 3.11.

All instances share that lock, so a child forked while another thread held it would hang.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        def __init__(self, compute):
            self.compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            # Threads that race all get the first one's value.
            return vars(instance).setdefault(self.compute.__name__, self.compute(instance))
