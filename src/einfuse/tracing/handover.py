"""Has the library make a call on real arrays, and goes on tracing with what it gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np

from einfuse.memory.devices import CPU
from einfuse.tracing.dialect import Dialect, describe, dialect_of
from einfuse.tracing.nesting import is_plain_tuple, leaves, map_leaves, rebuilt
from einfuse.tracing.reach import NUMBERS
from einfuse.tracing.spelling import Arguments, Spelling
from einfuse.tracing.values import Outcome, StandIn, Value, real_of

if TYPE_CHECKING:
    from einfuse.tracing.trace import Trace

_HARMLESS = (type(None), np.generic, np.dtype, Number, type, type(NotImplemented))
"""Results that lead to no array's memory."""


def hand_over(
    trace: Trace, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str
) -> Any:
    """For a call that may do anything."""
    trace.note(f"{spelling.name} {reason}")
    trace.flush(None)
    given = leaves((args, kwargs))
    if trace.has_saved and may_write(spelling, kwargs):
        for target in leaves((args[:2], kwargs.get("out"))):
            spare(trace, real_of(target))
    outcome = _Library(trace, spelling)
    try:
        return outcome.call(args, kwargs)
    finally:
        lets_out = (
            outcome.lets_out
            or spelling.lends
            or any([callable(x) and not isinstance(x, type) for x in given])
        )
        for item in () if trace.is_closed else given:
            if isinstance(item, StandIn):
                # Another library's array may be over the same memory, as that from `.numpy()` is.
                if lets_out or outcome.gave not in (None, item._dialect):
                    lent(item)
            elif dialect_of(item):
                trace.exposure.add(item)


def run_library(
    trace: Trace, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """For a call that is known to keep nothing, and to write to nothing that is yet to be read."""
    return _Library(trace, spelling).call(args, kwargs)


def is_ready(outcome: Outcome, values: Sequence[Value]) -> bool:
    """Whether the library could make a small call now, and as fast. On a GPU, each launch counts."""
    is_suited = not outcome.is_extension and outcome.form.device in ("", CPU)
    return is_suited and not any([value.operands for value in values])


def lent(stand_in: StandIn) -> Any:
    """Its array, which others can write to from now on."""
    trace = stand_in._recorder
    if not trace.is_closed:
        trace.flush("an array is given out")
        trace.exposure.add(stand_in._real)
        if trace.has_saved:
            spare(trace, stand_in._real)
    return real_of(stand_in)


def may_write(spelling: Spelling, kwargs: dict[str, Any]) -> bool:
    is_in_place = spelling.name.endswith("_") and not spelling.name.endswith("__")
    return (
        spelling.writes
        or is_in_place
        or "__setitem__" in spelling.name
        or "out" in kwargs
        or "inplace" in kwargs
    )


def spare(trace: Trace, array: Any) -> None:
    if dialect := dialect_of(array):
        with trace.aside():
            trace.scope_of(dialect).spare(array)


def unwrapped(
    args: tuple[Any, ...], kwargs: dict[str, Any], unwrap: Callable[[Any], Any]
) -> Arguments:
    given = [
        x if type(x) in NUMBERS else unwrap(x) if isinstance(x, StandIn) else map_leaves(unwrap, x)
        for x in args
    ]
    return tuple(given), kwargs and map_leaves(unwrap, kwargs)


def has_stand_ins(tree: Any) -> bool:
    return any(isinstance(leaf, StandIn) for leaf in leaves(tree))


def substituting(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    operands: Sequence[Any],
) -> Callable[..., Any]:
    """The call as a function of its operands, with None for any that is to stay."""

    def call(*arrays: Any) -> Any:
        instead = {
            id(x): array for x, array in zip(operands, arrays, strict=False) if array is not None
        }
        positional, named = map_leaves(lambda leaf: instead.get(id(leaf), leaf), (args, kwargs))
        return function(*positional, **named)

    return call


class _Library:
    def __init__(self, trace: Trace, spelling: Spelling) -> None:
        self.trace, self.spelling = trace, spelling
        self.given: dict[int, Any] = {}
        """For each array that the library gets, what the body had for it."""
        self.lets_out = False
        self.gave: Dialect | None = None
        """That of the arrays in the result."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = unwrapped(args, kwargs, self._unwrap)
        with self.trace.aside():
            result = self.trace.ask_library(self.spelling, args, kwargs)
        return result if self.spelling.lends else self._wrap(result)

    def _unwrap(self, leaf: Any) -> Any:
        array = real_of(leaf)
        self.given[id(array)] = leaf
        return array

    def _wrap(self, result: Any) -> Any:
        is_kept = isinstance(result, np.generic) and self.trace.wraps_scalars
        if (kind := type(result)) in NUMBERS or (isinstance(result, _HARMLESS) and not is_kept):
            return result
        if id(result) in self.given:
            return self.given[id(result)]
        if self.trace.is_closed:
            return result
        if (form := describe(result)) and form.dialect:
            self.gave = form.dialect
            if self.trace.scope_of(form.dialect).may_wrap():
                return self.trace.wrap(result, form)
        elif kind is list or is_plain_tuple(result):
            if not result or (kind is list and type(result[0]) in NUMBERS):
                return result
            items = list(map(self._wrap, result))
            return items if kind is list else rebuilt(result, items)
        self.lets_out |= not any(
            [isinstance(result, dialect.atoms) for dialect in self.trace.scopes]
        )
        return result
