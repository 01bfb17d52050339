"""One budget, in bytes, for all the caches whose keys are as large as users make them.

They share their keys, so evicting from one alone would free nothing. Instead, whatever makes a large
key charges its size, and all are emptied together once the budget is spent. Kernels are kept apart,
under short names, so nothing is compiled again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, cast

BUDGET_BYTES = 32 << 20

on_clear: list[Callable[[], None]] = []
_charged = 0


def budgeted[Function: Callable[..., Any]](entries: int) -> Callable[[Function], Function]:
    """`functools.lru_cache`, within the budget."""

    def decorate(function: Function) -> Function:
        cached = lru_cache(entries)(function)
        on_clear.append(cached.cache_clear)
        return cast("Function", cached)

    return decorate


def charge(size: int) -> None:
    """Count some bytes that a cache may be about to hold."""
    global _charged  # noqa: PLW0603
    if _charged + size > BUDGET_BYTES:
        clear()
    _charged += size


def clear() -> None:
    global _charged  # noqa: PLW0603
    _charged = 0
    for empty in on_clear:
        empty()
