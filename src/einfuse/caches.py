"""One budget, in bytes, for all the caches whose keys are as large as users make them.

They share their keys, so evicting from one alone would free nothing. Instead, whatever makes a large
key charges its size, and all are emptied together once the budget is spent. Kernels are kept apart,
under short names, so nothing is compiled again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, cast
from weakref import finalize

BUDGET_BYTES = 32 << 20

on_clear: list[Callable[[], None]] = []
_charged = _clearings = 0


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


def charge_again_when_dropped(owner: object, size: int) -> None:
    """For bytes that have been charged, and that `owner` can bring back after the caches are emptied."""
    finalize(owner, _charge_if_forgotten, size, _clearings).atexit = False


def _charge_if_forgotten(size: int, clearings: int) -> None:
    if clearings != _clearings:
        charge(size)


def clear() -> None:
    global _charged, _clearings
    _charged, _clearings = 0, _clearings + 1
    for empty in on_clear:
        empty()
