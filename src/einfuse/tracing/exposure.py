"""Knows which memory the body could write without a stand-in's seeing it. No read of that can wait."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import ref

import numpy as np

from einfuse.errors import EinfuseError
from einfuse.memory import layouts
from einfuse.memory.borrow import borrow
from einfuse.tracing.dialect import describe
from einfuse.tracing.reach import Reach
from einfuse.tracing.values import Form

MOST_SPANS = 4096
"""With more exposed arrays than this, all memory is taken to be exposed."""

type Span = tuple[int, int]
"""The first byte of an array, and the one after its last."""


def span_of(array: Any, form: Form | None = None) -> Span:
    """For an array whose memory cannot be seen, one that only it has."""
    if form := form or describe(array):
        if form.dialect and (address := form.dialect.address(array)) is not None:
            low, high = form.span
            return address + low, address + high
    elif isinstance(array, np.ndarray):
        return np.lib.array_utils.byte_bounds(array)
    else:
        with suppress(EinfuseError, RuntimeError, TypeError):
            view = borrow(array, copy=False)
            low, high = layouts.span(view.layout)
            return view.address + low, view.address + high
    return -2 * id(array), 1 - 2 * id(array)


def overlap(one: Span, other: Span) -> bool:
    return one[0] < other[1] and other[0] < one[1]


class Exposure:
    def __init__(self, reach: Reach) -> None:
        self._unread = list(reach.arrays)
        self._spans: dict[Span, Callable[[], object]] = {}
        """Each with a way to ask for the owner of its memory, which is None once that has gone."""
        self._is_total = not reach.is_whole

    def add(self, array: Any) -> None:
        form = describe(array)
        if form and form.dialect and not form.dialect.is_mutable:
            return
        if not len(self._spans) % 64:
            self._spans = {
                span: owner for span, owner in self._spans.items() if owner() is not None
            }
            self._is_total |= len(self._spans) > MOST_SPANS
        owner = form.dialect.owner(array) if form and form.dialect else array
        is_weak = form is not None and type(owner).__weakrefoffset__
        self._spans[span_of(array, form)] = ref(owner) if is_weak else lambda: owner

    def includes(self, array: Any, form: Form) -> bool:
        while self._unread:
            self.add(self._unread.pop())
        if self._is_total or not self._spans:
            return self._is_total
        low, high = span_of(array, form)
        for (start, stop), owner in self._spans.items():  # noqa: SIM110
            if start < high and low < stop and owner() is not None:
                return True
        return False
