"""Calls a body with stand-ins for its arrays, and afterwards puts arrays wherever those have got to."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from contextlib import ExitStack
from operator import is_
from typing import Any

import numpy as np

from einfuse.execute.site import active
from einfuse.tracing.dialect import describe
from einfuse.tracing.nesting import is_plain_tuple, rebuilt
from einfuse.tracing.patching import Patcher
from einfuse.tracing.reach import NUMBERS, Reach, reach_of
from einfuse.tracing.trace import Trace
from einfuse.tracing.values import Form, StandIn

_REMEDY = (
    "Within a fused function, arrays are stand-ins, and this code demands a real one. "
    "Give it np.asarray(x), or make the call outside the fused function."
)
_DEEPEST = 32


def run(
    trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any], reach: Reach | None = None
) -> Any:
    call = _Call(trace, args, kwargs, reach)
    outer, active.trace = active.trace, trace
    try:
        if trace.modal:
            with ExitStack() as stack:
                for scope in trace.modal:
                    stack.enter_context(scope.running())
                box = [call.start()]
        else:
            box = [call.start()]
    except Exception as error:
        if "StandIn" in str(error):
            error.add_note(_REMEDY)
        call.finish([error])
        raise
    except BaseException:
        trace.close()
        raise
    finally:
        active.trace = outer
    call.finish(box)
    return box[0]


class _Call:
    def __init__(
        self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any], reach: Reach | None
    ) -> None:
        self.trace, self.others = trace, [trace.body]
        """With the arguments that the body gets as they are, and whatever those lead to."""
        self.forms: dict[int, Form] = {}
        self._sort((*args, *kwargs.values()) if kwargs else args, _DEEPEST)
        trace.reach = reach or reach_of(self.others)
        self.lifted: dict[int, Any] = {}
        self.copies: list[tuple[Any, Any, list[Any]]] = []
        """Each list or dict that the body gets a copy of, that copy, and what it held at first."""
        self.args = [x if type(x) in NUMBERS else self._lift(x, _DEEPEST) for x in args]
        self.kwargs = kwargs and {name: self._lift(item, _DEEPEST) for name, item in kwargs.items()}

    def _sort(self, items: Any, depth: int) -> None:
        for item in items:
            if (kind := type(item)) in NUMBERS or item is None:
                continue
            if form := describe(item):
                self.forms[id(item)] = form
            elif not depth or (held := _held_by(item, kind)) is None:
                self.others.append(item)
            elif not NUMBERS.issuperset(map(type, held)):
                self._sort(held, depth - 1)

    def _lift(self, item: Any, depth: int) -> Any:
        trace, key = self.trace, id(item)
        if key in self.lifted:
            return self.lifted[key]
        # What the body can reach by another name must still be the very same object.
        lifted, is_alone = item, key not in trace.reach.objects
        if (form := self.forms.get(key)) and form.dialect and not isinstance(item, np.generic):
            trace.arguments.append(form)
            if trace.scope_of(form.dialect).admit(trace.reach) and is_alone:
                lifted = trace.wrap(item, form)
                lifted._role = None if form.dialect.is_mutable else "fixed"
        elif is_alone and (held := _held_by(item, type(item))) is not None:
            lifted = self._copy(item, held, depth)
        self.lifted[key] = lifted
        return lifted

    def _copy(self, item: Any, held: Any, depth: int) -> Any:
        """Other threads may be using the container, so the stand-ins go in another."""
        if not depth or NUMBERS.issuperset(map(type, held)):
            return item
        items = [self._lift(inner, depth - 1) for inner in held]
        if all(map(is_, items, held)):
            return item
        if isinstance(item, tuple):
            return rebuilt(item, items)
        copy = item.copy()
        _refill(copy, item, items)
        self.copies.append((item, copy, _contents(copy)))
        return copy

    def start(self) -> Any:
        args, kwargs = self.args, self.kwargs
        del self.args, self.kwargs, self.lifted
        return self.trace.body(*args, **kwargs)

    def finish(self, box: list[Any]) -> None:
        """The box holds the only reference to what was returned, so any stand-in that outlasts it has escaped."""
        trace = self.trace
        try:
            trace.finish()
        finally:
            trace.close()
            if isinstance(box[0], StandIn) and box[0]._real is not None:
                box[0] = box[0]._real
            if self.copies or trace.has_stand_ins():
                self._patch(box)

    def _patch(self, box: list[Any]) -> None:
        patcher = Patcher({id(copy): original for original, copy, _ in self.copies})
        for entry in self.copies:
            _write_back(patcher, *entry)
        box[0] = patcher.replaced(box[0])
        self.copies, entry = [], ()  # type: ignore[assignment]
        if self.trace.has_stand_ins():
            patcher.patch(Reach([*self.others, *box, *patcher.originals.values()]))


def _write_back(patcher: Patcher, original: Any, copy: Any, before: list[Any]) -> None:
    after = _contents(copy)
    if len(after) != len(before) or not all(map(is_, after, before)):
        _refill(original, copy, list(map(patcher.replaced, _held_by(copy, type(copy)))))


def _held_by(item: Any, kind: type) -> Any:
    """The items of a container that stand-ins can go in, or None."""
    if kind is list or (issubclass(kind, tuple) and is_plain_tuple(item)):
        return item
    return item.values() if kind in (dict, OrderedDict, defaultdict) else None


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, keys: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        pairs = list(zip(keys, items, strict=True))
        container.clear()
        container.update(pairs)
    else:
        container[:] = items
