"""Writes. One to real memory is made at once, and touches only its own elements.

One to a pending array is recorded as a new value of the whole, if a kernel would hold that whole.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from math import isfinite
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

import numpy as np

from einfuse import dtypes
from einfuse.errors import EinfuseError
from einfuse.execute.constants import fits_no_type
from einfuse.execute.frameworks import NUMPY
from einfuse.execute.site import Site, check_distinct_elements
from einfuse.ops.table import OPERATIONS
from einfuse.program.graph import EVERYTHING, Contraction, Slice
from einfuse.tracing import handover, views
from einfuse.tracing.dialect import describe, dialect_of
from einfuse.tracing.exposure import overlap, span_of
from einfuse.tracing.frames import is_within_try
from einfuse.tracing.nesting import leaves
from einfuse.tracing.outcomes import Refusal, copy_outcome, put_outcome
from einfuse.tracing.spelling import Spelling
from einfuse.tracing.values import Form, Link, StandIn, Value, cone, known, pending, real_of

if TYPE_CHECKING:
    from einfuse.tracing.trace import Trace

_GETITEM = Spelling("indexing", operator.getitem, OPERATIONS["getitem"])
_SETITEM = Spelling("assignment", operator.setitem, writes=True)
_UNDER_MASK = Spelling("assignment", operator.setitem, OPERATIONS["masked_fill"], writes=True)
_HALF_RANGE = 65504


class Update(NamedTuple):
    """A call whose result is to be stored."""

    spelling: Spelling
    site: Site
    operands: Sequence[Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def assign(trace: Trace, target: StandIn, key: Any, source: Any) -> None:
    args = target, key, source
    if trace.is_closed or target._role == "fixed":
        handover.run_library(trace, _SETITEM, args, {})
        return
    is_basic = target._dialect.has_known_views and views.is_basic(key)
    if "bool" in str(getattr(key, "dtype", "")) and target._dialect.is_mutable:
        with suppress(Refusal):
            update(trace, Update(_UNDER_MASK, *trace.bind(_UNDER_MASK, args, {}), args, {}), target)
            return
    if not _is_real(target):
        with suppress(Refusal):
            if is_basic:
                _assign_pending(trace, target, key, source)
                return
        trace.flush("a write goes to real memory", is_for_write=True)
    if (
        is_basic
        and isinstance(source, StandIn)
        and source._real is None
        and source._recorder is trace
        and describe(target._real)
    ):
        with suppress(Refusal):
            _assign_real(trace, _part(trace, target._real, key), source)
            return
    _by_library(trace, _SETITEM, args, {}, target._real)


def update(trace: Trace, call: Update, target: Any) -> Any:
    if not isinstance(target, StandIn) or target._recorder is not trace or target._role == "fixed":
        raise Refusal("writes to an array that is not an argument or a temporary")
    if isinstance(target, np.generic):
        raise Refusal("writes to a scalar")
    if call.spelling.function is operator.imatmul and not target._dialect.has_known_views:
        raise Refusal("may give a new array in its library")
    if not _is_real(target) or _may_be_replaced(trace, target):
        with suppress(Refusal):
            links = _links(target)
            value, is_urgent = _result(trace, call, target)
            _put(trace, target, links, value)
            if value.outcome.can_fail:
                trace.fallible.append(value)
            _after_put(trace, is_urgent)
            return target
        trace.flush("a write goes to real memory", is_for_write=True)
    with suppress(Refusal):
        form = _storable(trace, target._real)
        sources = [x._now for x in call.operands if isinstance(x, StandIn) and x._now]
        _clear_the_way(trace, target._real, form, sources)
        value, _ = _result(trace, call, target, is_at_once=True)
        _store(trace, value, target._real)
        return target
    _by_library(trace, call.spelling, call.args, call.kwargs, target._real)
    # torch resizes an `out` that has another shape.
    target._now = None if target._real is not None else target._now
    return target


def _may_be_replaced(trace: Trace, target: StandIn) -> bool:
    """Whether nothing else has its array, so that a write to all of it can wait, and give it another."""
    return target._dialect.is_unshared(target) and target._real.size >= trace.small_work


def _is_real(target: StandIn) -> bool:
    return target._real is not None and target._dialect.is_mutable


def _result(
    trace: Trace, call: Update, target: StandIn, *, is_at_once: bool = False
) -> tuple[Value, bool]:
    """Also says whether it reads something that cannot wait."""
    (outcome, *_), values, _ = trace.resolve(*call, out=target)
    if is_at_once and outcome.work < trace.small_work and handover.is_ready(outcome, values):
        raise Refusal
    if outcome.can_fail and is_within_try():
        raise Refusal
    assert outcome.form.dialect
    dtype = outcome.form.input.dtype
    if dtype not in (dtype.arithmetic, trace.read(target).form.input.dtype):
        raise Refusal("may or may not round to half precision on its way")
    # Where an operand or the old value has no part in the gradient, each spelling has its own rule.
    if not dtype.is_inexact and any([x.form.is_tracked for x in values]):
        raise Refusal
    if trace.read(target).form.is_tracked and not any([x is target for x in call.operands]):
        raise Refusal
    if not outcome.form.dialect.allows_overlap and not call.spelling.is_ours:
        # Only a pointwise operation reads each element just before it writes it.
        sums = any(
            [isinstance(x, Contraction) and x.terms[1:] for x in outcome.fragment.program.nodes]
        )
        if any((sums or x is not target) and _may_share(x, target) for x in call.operands):
            raise Refusal
    is_urgent = trace.secure(outcome, call.operands, values)
    return pending(outcome, tuple(values)), is_urgent


def _may_share(operand: Any, target: StandIn) -> bool:
    if target._real is None:
        return isinstance(operand, StandIn) and _root(operand) is _root(target)
    array = operand._real if isinstance(operand, StandIn) else operand
    return bool(dialect_of(array)) and overlap(span_of(array), span_of(target._real))


def _check_assignment(source: Any, given: Form, into: Form) -> None:
    """The library does any that may lose a value's kind, since it may warn or refuse."""
    assert into.dialect
    held, wanted = given.input.dtype, into.input.dtype
    if type(source) is int and wanted.is_integer:
        fits = wanted.bounds[0] <= source <= wanted.bounds[1]
    elif type(source) in (int, float):
        is_tame = (
            wanted.real.size == 8
            or abs(source) <= _HALF_RANGE
            or (type(source) is float and not isfinite(source))
        )
        fits = wanted.is_inexact and is_tame and not fits_no_type(source)
    else:
        fits = dtypes.can_cast(
            held, wanted, "same_kind" if given.shape or wanted.is_inexact else "safe"
        )
    is_welcome = given.dialect in (None, into.dialect) or given.dialect.framework is NUMPY
    is_here = given.device in ("", into.device) or not into.device or not any(given.strides)
    if not (fits and is_welcome and is_here) or (given.shape and not into.shape):
        raise Refusal


# To real memory


def _part(trace: Trace, array: Any, key: Any) -> Any:
    """A view, even of one element."""
    entries = key if type(key) is tuple else (key,)
    with trace.aside():
        return array[entries if ... in entries else (*entries, ...)]


def _storable(trace: Trace, array: Any) -> Form:
    """The form of an array that a kernel may write to."""
    form = describe(array)
    if not form or not form.dialect or form.is_tracked or form.dialect.address(array) is None:
        raise Refusal
    trace.scope_of(form.dialect)
    try:
        form.dialect.framework.writable(array)
        check_distinct_elements(form.layout)
    except EinfuseError:
        raise Refusal from None
    return form


def _assign_real(trace: Trace, part: Any, source: StandIn) -> None:
    form, value = _storable(trace, part), trace.read(source)
    _check_assignment(source, value.form, form)
    if value.form.shape != form.shape:
        raise Refusal
    # Afterwards the source can be found where it was stored, and need not be computed again.
    moves = source._link is None and source._role is None and value.form.input == form.input
    moves = moves and value.form.dialect is form.dialect and not trace.is_exposed(part, form)
    if _clear_the_way(trace, part, form, [value], but=source if moves else None):
        raise Refusal
    _store(trace, value, part)
    if moves:
        trace.renew(source, pending(copy_outcome(form, value.form), (known(form, part),)))


def _store(trace: Trace, value: Value, array: Any) -> None:
    if value.form.is_tracked or trace.mode() is None:
        raise Refusal
    if trace.has_saved:
        handover.spare(trace, array)
    with trace.aside(flushing=True):
        if not trace.runner.compute_into(value, array):
            raise Refusal
    trace.spent.update([x.serial for x in cone([value])])
    trace.fallible, trace.has_recorded = [], True


def _clear_the_way(
    trace: Trace,
    array: Any,
    form: Form | None,
    sources: Sequence[Value] = (),
    but: StandIn | None = None,
) -> bool:
    """Flush if anything pending has yet to read some memory, or would be computed twice. Says if it did."""
    waiting = trace.waiting() if trace.live else []
    if not waiting and not trace.fallible:
        return False
    written = cone(sources)
    if (
        trace.has_failed
        or not set(written).issuperset(trace.fallible)
        or (trace.fallible and is_within_try())
    ):
        reason = "an index must be checked before a write"
    elif not trace.spent.isdisjoint([value.serial for value in written]):
        reason = "a second write needs the same value"
    elif _reads(cone([x._now for x in waiting if x._now and x is not but]), array, form):
        reason = "a write would change what is yet to be read"
    else:
        return False
    trace.flush(reason, is_for_write=True)
    return True


def _reads(values: Sequence[Value], array: Any, form: Form | None) -> bool:
    inputs = {x for value in values for x in value.operands if not x.operands and x.form.dialect}
    if not inputs or (span := span_of(array, form))[0] < 0:
        return bool(inputs)
    spans = [span_of(x.array) for x in inputs if x.form.dialect and x.form.dialect.is_mutable]
    return any([other[0] < 0 or overlap(span, other) for other in spans])


def _by_library(
    trace: Trace, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any], array: Any
) -> None:
    if trace.live or trace.fallible:
        if any([isinstance(x, StandIn) and x._real is None for x in leaves((args, kwargs))]):
            trace.flush("the library makes a write", is_for_write=True)
        _clear_the_way(trace, array, None)
        if getattr(array, "requires_grad", False) or any(
            [getattr(real_of(x), "requires_grad", False) for x in args]
        ):
            # Its form may change, as may those of its views.
            trace.flush("a write changes the graph of gradients", is_for_write=True)
    if trace.has_saved:
        handover.spare(trace, array)
    trace.write_by_library(spelling, args, kwargs)


# To pending arrays


def _root(stand_in: StandIn) -> StandIn:
    while stand_in._link:
        stand_in = stand_in._link.parent
    return stand_in


def _links(target: StandIn) -> list[Link]:
    """From the root."""
    links = []
    while link := target._link:
        links.append(link)
        target = link.parent
    return links[::-1]


def _assign_pending(trace: Trace, target: StandIn, key: Any, source: Any) -> None:
    if type(source) in (list, tuple) and not _began_as_ours(trace.read(_root(target))):
        raise Refusal
    entries = key if type(key) is tuple else (key,)
    args = target, entries if ... in entries else (*entries, ...)
    site, operands = trace.bind(_GETITEM, args, {})
    (window,), _, _ = trace.resolve(_GETITEM, site, operands, args, {})
    if isinstance(source, StandIn):
        # `x[key] += y` has just written this very part, through a view.
        if (
            (link := source._link)
            and link.parent is target
            and link.outcome.fragment is window.fragment
        ):
            return
        assert window.form.dialect
        if not window.form.dialect.allows_overlap and _root(source) is _root(target):
            raise Refusal
    values = [trace.read(source, converts=True)]
    _check_assignment(source, values[0].form, window.form)
    is_urgent = trace.secure(window, [None], values)
    _put(
        trace,
        target,
        [*_links(target), Link(target, window, views.redoer(_GETITEM, args, {}))],
        values[0],
    )
    _after_put(trace, is_urgent)


def _began_as_ours(value: Value) -> bool:
    """Whether it is of a temporary that einfuse made. Each library has its own rules for a list."""
    while value.operands and value.outcome.name == "put":
        value = value.operands[0]
    is_ours = bool(value.operands) and value.outcome.name == "full"
    dialect = value.form.dialect
    return bool(dialect and dialect.framework is not NUMPY and (is_ours or not dialect.is_mutable))


def _put(trace: Trace, target: StandIn, links: Sequence[Link], value: Value) -> None:
    old = trace.read(root := _root(target))
    dialect = root._dialect
    if dialect.is_mutable and any(_cuts_long_axis(link, trace) for link in links):
        raise Refusal
    if value.form.dialect not in (None, dialect) and value.form.dialect.framework is not NUMPY:
        raise Refusal
    if old.form.is_tracked or value.form.is_tracked:
        if not dialect.framework.is_recording() or any(
            link.outcome.name == "detach" for link in links
        ):
            raise Refusal
    new = pending(
        put_outcome(tuple([link.outcome for link in links]), old.form, value.form), (old, value)
    )
    redos = [link.redo for link in links]
    new.redo = lambda array: reduce(lambda part, redo: redo(part), redos, array)
    trace.renew(root, new)
    alive = [x for weak in trace.views if (x := weak()) is not None and x._link]
    trace.views = list(map(ref, alive))
    for view in alive:
        if _root(view) is root:
            trace.forget(view)


def _after_put(trace: Trace, is_urgent: bool) -> None:
    if is_urgent:
        trace.flush("a large captured array is stored", is_for_write=True)
    trace.check_room()


def _cuts_long_axis(link: Link, trace: Trace) -> bool:
    node, shape = link.outcome.fragment.program.nodes[-1], trace.read(link.parent).form.shape
    entries = (
        [entry for entry in node.window if entry is not None] if isinstance(node, Slice) else []
    )
    limits = [views.LONG_FIRST_AXIS, *[views.LONG_AXIS] * len(shape)]
    return any(
        entry != EVERYTHING and n > most
        for entry, n, most in zip(entries, shape, limits, strict=False)
    )
