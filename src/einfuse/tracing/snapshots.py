"""Copies of captured arrays, so that each is read as it was at its line."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable
from typing import Any

from einfuse.memory.devices import CPU
from einfuse.tracing.values import Form, Value, known

SMALL_BYTES, MOST_BYTES = 64 << 10, 64 << 20
"""An array up to the first is always copied, unless the copies since the last flush come to the second."""


class Snapshots:
    def __init__(self) -> None:
        self._taken: dict[Hashable, tuple[Any, Value]] = {}
        """Each with its original, whose identity is in the key."""
        self._bytes = 0

    def shared(self, constant: Any, form: Form) -> Value:
        """One value for all the uses of something that cannot change."""
        if (key := (id(constant), form)) not in self._taken:
            self._taken[key] = constant, known(form, constant)
        return self._taken[key][1]

    def take(self, captured: Value, work: int, mode: Hashable) -> Value | None:
        """None if copying would cost more than a little of an operation that does so much work."""
        array, form = captured.array, captured.form
        assert form.dialect
        size = form.size * form.input.dtype.size
        if size > max(SMALL_BYTES, work) or self._bytes + size > MOST_BYTES:
            return None
        # Uses of unchanged values share a copy, and so can share the work that is done on it.
        key = id(array), form, mode, _contents(array, form) or object()
        if key not in self._taken:
            self._taken[key] = array, known(form, form.dialect.copy(array))
            self._bytes += size
        return self._taken[key][1]


def _contents(array: Any, form: Form) -> bytes | None:
    assert form.dialect
    low, high = form.span
    if (
        form.device != CPU
        or high - low > SMALL_BYTES
        or not (address := form.dialect.address(array))
    ):
        return None
    return ctypes.string_at(address + low, high - low)
