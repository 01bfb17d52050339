"""Views of stand-ins. The library takes those of real arrays, so their positions reach no kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from weakref import ref

import numpy as np

from einfuse import caches
from einfuse.errors import CopyError
from einfuse.ops.table import OPERATIONS
from einfuse.tracing import handover
from einfuse.tracing.outcomes import Refusal
from einfuse.tracing.spelling import Spelling
from einfuse.tracing.values import Link, Outcome, StandIn, Value, pending

if TYPE_CHECKING:
    from einfuse.tracing.trace import Trace

LONG_FIRST_AXIS, LONG_AXIS = 64, 512
"""Past these, an axis is not one that a kernel would hold whole."""
_WHOLE = slice(None)
_INDEXING = Spelling("indexing", operator.getitem, OPERATIONS["index"])
_POSITIONS = frozenset([int, type(None)])

_seen: dict[Hashable, tuple[Outcome, Callable[..., Any]]] = {}
"""For views that have been taken before, a short cut past the reading of their arguments."""
caches.on_clear.append(_seen.clear)


def is_basic(key: Any) -> bool:
    for entry in key if type(key) is tuple else (key,):
        kind = type(entry)
        if kind is slice:
            ends = entry.start, entry.stop, entry.step
            if not all(
                [type(end) in _POSITIONS or issubclass(type(end), np.integer) for end in ends]
            ):
                return False
        elif not (kind in _POSITIONS or entry is ... or issubclass(kind, np.integer)):
            return False
    return True


def show(trace: Trace, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    assert spelling.operation
    if spelling.operation.role == "window" and not is_basic(args[1]) and _indexes_as_numpy(args[0]):
        return trace.record(_INDEXING, *trace.bind(_INDEXING, args, kwargs), args, kwargs)
    parent, is_window = args[0] if args else None, spelling.operation.role == "window"
    if (
        not isinstance(parent, StandIn)
        or parent._recorder is not trace
        or (is_window and not is_basic(args[1]))
    ):
        raise Refusal(
            "takes an index that is not basic" if is_window else "is given no stand-in first"
        )
    is_mutable = type(parent)._dialect.is_mutable
    if (array := parent._real) is not None and is_mutable:
        if is_window and type(array) is np.ndarray and not trace.wraps_scalars:
            part = array[args[1]]
            return (
                trace.wrap(part, parent._dialect.form(part)) if type(part) is np.ndarray else part
            )
        # Our own tensors refuse a reshape that copies, but not within a fused function.
        with suppress(CopyError):
            view = handover.run_library(trace, spelling, args, kwargs)
            if is_window and getattr(parent._real, "requires_grad", False):
                _read_through_parent(trace, spelling, args, view)
            return view
    is_plain = not kwargs and (is_window or _POSITIONS.issuperset(map(type, args[1:])))
    source = parent._now
    key = (
        (spelling, args[1:], source.form, trace.mode())
        if is_plain and source and source.operands
        else None
    )
    if key and source and (seen := _seen.get(key)):
        view = trace.put_off(seen[0], (source,))
        view._now.redo = seen[1]
        tie(trace, view, parent)
        trace.check_room()
    else:
        view = trace.record(spelling, *trace.bind(spelling, args, kwargs), args, kwargs, parent)
        if key and isinstance(view, StandIn) and (link := view._link):
            _seen[key] = link.outcome, link.redo
    if not is_mutable and isinstance(view, StandIn) and view._link is None:
        # A write to it could not reach its parent.
        view._role = "fixed"
    return view


def _indexes_as_numpy(array: Any) -> bool:
    """JAX clamps an index that is out of range."""
    return (
        isinstance(array, StandIn) and array._dialect.is_mutable and array._dialect.has_known_views
    )


def tie(trace: Trace, view: StandIn, parent: StandIn) -> None:
    value = view._now
    assert value
    if view._dialect.is_mutable or parent._role == "temporary":
        view._link, view._role = Link(parent, value.outcome, value.redo), parent._role
        trace.views.append(ref(view))


def _read_through_parent(
    trace: Trace, spelling: Spelling, args: tuple[Any, ...], view: Any
) -> None:
    """So one kernel assembles the gradients of an array's columns, where torch would make a whole one for each."""
    key = args[1]
    if (
        isinstance(view, StandIn)
        and type(key) is tuple
        and key
        and (key[0] is ... or key[0] == _WHOLE)
    ):
        with suppress(Refusal):
            site, operands = trace.bind(spelling, args, {})
            (outcome,), (source,), _ = trace.resolve(spelling, site, operands, args, {})
            if (
                type(source) is Value
                and not source.operands
                and source.form.size >= trace.small_work
            ):
                view._now = pending(outcome, (source,))
                view._now.redo = redoer(spelling, args, {})
                trace.live.append(ref(view))


def redoer(spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """The same call, on other operands."""
    function, rest = spelling.function, args[1:]
    if list in map(type, rest):
        rest = tuple([tuple(x) if type(x) is list else x for x in rest])
    if type(args[0]) in (list, tuple):
        return lambda *pieces: function(list(pieces), *rest, **kwargs)
    return lambda array: function(array, *rest, **kwargs)
