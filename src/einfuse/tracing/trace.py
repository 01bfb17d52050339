"""One run of a fused function's body. Each call on a stand-in comes here, and is put off if it can be."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from threading import RLock
from typing import Any
from weakref import ref

import numpy as np

from einfuse import caches
from einfuse.errors import EinfuseError, TracingError
from einfuse.execute import constants
from einfuse.execute.binding import Options
from einfuse.execute.frameworks import NUMPY, as_readable
from einfuse.execute.site import Site, active
from einfuse.memory.devices import CPU, parse_device
from einfuse.ops.creation import full
from einfuse.ops.table import Operation
from einfuse.tracing import handover, repeats, views, writes
from einfuse.tracing.dialect import Dialect, Scope, constant_form, describe
from einfuse.tracing.exposure import Exposure
from einfuse.tracing.frames import is_within_try, line_of_body
from einfuse.tracing.outcomes import Question, Refusal, tracked, work_out
from einfuse.tracing.reach import Reach
from einfuse.tracing.runner import Runner
from einfuse.tracing.snapshots import Snapshots
from einfuse.tracing.spelling import Spelling
from einfuse.tracing.tape import kind_of
from einfuse.tracing.values import Captured, Form, Outcome, StandIn, Value, cone, known, pending

SMALL_WORK = 4096
"""Below so many elements or multiply-adds, a library does an operation sooner than it can be recorded."""
MOST_PENDING = 512
"""Operations. A loop is flushed at the end of the pass in which it reaches about so many."""
_KEY_BYTES = 400

_outcomes: dict[tuple[Any, ...], tuple[Outcome, ...] | str] = {}
"""For a spelling, a site, a mode and some forms; or why there are none."""
caches.on_clear.append(_outcomes.clear)

_NUMBER_FORMS = {
    kind: constant_form(kind, node, ()) for kind, node in constants.NUMBER_INPUTS.items()
}


class Trace:
    def __init__(
        self,
        body: Callable[..., Any],
        *,
        always: bool = False,
        strict: bool = False,
        options: Options | None = None,
    ) -> None:
        """Unless `always`, a small operation is left to the library. If `strict`, a flush raises."""
        self.body, self.strict = body, strict
        self.small_work = 0 if always or strict else SMALL_WORK
        self.runner = Runner(self, options)
        self.lock, self.wraps_scalars = RLock(), False
        self.arguments: list[Form] = []
        self.live: list[ref[StandIn]] = []
        """The stand-ins that are pending or have been read, since the last flush."""
        self.views: list[ref[StandIn]] = []
        """Those that have links."""
        self.settled: list[ref[StandIn]] = []
        """All the rest."""
        self.fallible: list[Value] = []
        self.spent: set[int] = set()
        """The serial numbers of values that a write has computed and left pending."""
        self.snapshots = Snapshots()
        self.scopes: dict[Dialect, Scope] = {}
        self.mode: Callable[[], Hashable] = bool
        self.is_closed = self.has_recorded = self.has_saved = False
        self._error: BaseException | None = None
        self._room, self._is_ending_pass, self._tidy_at = MOST_PENDING, False, MOST_PENDING

    def open(self, reach: Reach) -> None:
        self.reach, self.exposure = reach, Exposure(reach)

    def finish(self) -> None:
        self.flush(None)

    def close(self) -> None:
        """From now on its stand-ins act as their arrays."""
        self.is_closed = True
        if self._error:
            # What did not depend on the failure is still good.
            self._error, self.fallible = None, []
            for stand_in in self.waiting():
                with suppress(Exception):
                    self._compute(self._roots([stand_in]), [stand_in])
            self._error = None
        elif not self.live:
            self.runner.trace, self.scopes, self.mode = None, {}, bool
        self.body = self.reach = self.exposure = None  # type: ignore[assignment]

    def has_stand_ins(self) -> bool:
        return any([weak() is not None for weak in self.settled])

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    # Calls

    def call(self, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reason = "is not in the table"
        if (operation := spelling.operation) and not self.is_closed:
            try:
                with self.lock:
                    if operation.role == "value" and not (
                        kwargs or spelling.writes or spelling.translate
                    ):
                        site, operands = _bind(operation, args, kwargs)
                        return self.record(spelling, site, operands, args, kwargs)
                    return self._put_off(spelling, operation, args, kwargs)
            except Refusal as refusal:
                reason = str(refusal)
        return handover.hand_over(self, spelling, args, kwargs, reason)

    def call_ours(
        self,
        function: Callable[..., Any],
        operation: Operation,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        return self.call(_ours(function, operation), args, kwargs)

    def assign(self, target: StandIn, key: Any, source: Any) -> None:
        with self.lock:
            writes.assign(self, target, key, source)

    def describe(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Answer a question about shapes and types."""
        return function(*[self.shell(x) if isinstance(x, StandIn) else x for x in args], **kwargs)

    def follow(self, array: Any) -> StandIn | None:
        """A stand-in for a captured array, if its views are to be recorded."""
        return None

    def create(self, shape: Any, value: Any, dtype: Any, device: Any) -> Any:
        """A temporary, which belongs to the arguments' library. None if it is for another device."""
        forms = self.arguments or [describe(np.empty(0))]
        if all(form.dialect.framework is NUMPY for form in forms):
            forms += [form for form in map(describe, self.reach.arrays) if form and form.is_tracked]
        like = max(
            forms,
            key=lambda form: (form.dialect.framework.rank, form.device != CPU and bool(form.shape)),
        )
        if device is not None and parse_device(device) != (like.device or CPU):
            return None
        with self.aside():
            model = like.dialect.array(np.zeros(()), replace(like, is_tracked=False))
        with self.lock:
            is_small, self.small_work, self.has_recorded = self.small_work, 0, True
            try:
                args = model, shape, value, dtype
                made = self.record(_ours(full, full), *_bind(full, args, {}), args, {})
            except Refusal:
                return None
            finally:
                self.small_work = is_small
        if isinstance(made, StandIn) and not like.dialect.is_mutable:
            made._role = "temporary"
        return made

    def ask_library(self, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return spelling.function(*args, **kwargs)

    def write_by_library(
        self, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        handover.run_library(self, spelling, args, kwargs)

    def shell(self, stand_in: StandIn) -> Any:
        """Its array, or one like it with no values."""
        return (
            stand_in._recorder.read(stand_in).form.blank
            if stand_in._real is None
            else stand_in._real
        )

    def _put_off(
        self,
        spelling: Spelling,
        operation: Operation,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if operation.role in ("window", "view") and not spelling.is_ours:
            return views.show(self, spelling, args, kwargs)
        if operation.role == "join" and not (args and type(args[0]) in (list, tuple)):
            raise Refusal("was not given a list")
        options = dict(kwargs)
        out = options.pop("out", None) if operation.takes_out else None
        site, operands = self.bind(spelling, args, options)
        if spelling.writes or operation.role == "update":
            # An operation may put its operands in another order, as `greater` does.
            out = args[0] if spelling.writes else operands[0]
        if out is None:
            return self.record(spelling, site, operands, args, kwargs)
        target = out[0] if type(out) is tuple and len(out) == 1 else out
        return writes.update(self, writes.Update(spelling, site, operands, args, kwargs), target)

    def bind(
        self, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Site, tuple[Any, ...]]:
        assert spelling.operation
        if spelling.translate:
            args, kwargs = spelling.translate(args, kwargs)
        return _bind(spelling.operation, args, kwargs)

    # Recording

    def record(
        self,
        spelling: Spelling,
        site: Site,
        operands: Sequence[Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        parent: StandIn | None = None,
    ) -> Any:
        """`parent` is for a view."""
        outcomes, values, has_others = self.resolve(spelling, site, operands, args, kwargs)
        if not outcomes:
            return operands[0]
        outcome = outcomes[0]
        if outcome.work < self.small_work and handover.is_ready(outcome, values):
            if parent is None or parent._role != "temporary":
                return handover.run_library(self, spelling, args, kwargs)
        if outcome.can_fail and is_within_try():
            raise Refusal("may raise, within a try or a with")
        is_urgent = has_others and self.secure(outcome, operands, values)
        if len(outcomes) == 1:
            result: Any = self.put_off(outcome, tuple(values))
            if outcome.role != "value":
                result._now.redo = views.redoer(spelling, args, kwargs)
            if parent is not None and outcome.is_view:
                views.tie(self, result, parent)
        else:
            result = tuple([self.put_off(each, tuple(values)) for each in outcomes])
        if is_urgent:
            self.flush(
                f"{spelling.name} reads a large array that the body could change; as an argument, with no other name, it would fuse"
            )
        elif self._room <= 0:
            self.check_room()
        return result

    def resolve(
        self,
        spelling: Spelling,
        site: Site,
        operands: Sequence[Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        out: Any = None,
    ) -> tuple[tuple[Outcome, ...], list[Value], bool]:
        """A call's outcomes, its operands' values, and whether `secure` has to look at those."""
        values, has_others = [], False
        key: list[Any] = [spelling, site, out is None or self.read(out).form]
        for x in operands:
            if type(x) is float:
                value = known(_NUMBER_FORMS[float], np.array(x))
            elif not (isinstance(x, StandIn) and (value := x._now) and x._recorder is self):  # type: ignore[assignment]
                value, has_others = self.read(x, converts=spelling.is_ours), True
            values.append(value)
            key.append(value.form)
        key.append(mode := self.mode())
        if (found := _outcomes.get(known_as := tuple(key))) is None:
            if mode is None:
                raise Refusal("is called in a mode that only its library knows")
            forms, written = [value.form for value in values], None if out is None else key[2]
            call = handover.substituting(spelling.function, args, kwargs, [*operands, out])
            caches.charge(_KEY_BYTES + 8 * len(key))
            try:
                with self.aside():
                    found = work_out(spelling, site, Question(call, forms, written))
            except Refusal as refusal:
                found = str(refusal)
            _outcomes[known_as] = found
        if type(found) is str:
            raise Refusal(found)
        return found, values, has_others  # type: ignore[return-value]

    def secure(self, outcome: Outcome, operands: Sequence[Any], values: list[Value]) -> bool:
        """Check numbers, and copy what the body could change. Says if any of that is too large to copy."""
        is_urgent = False
        for n, value in enumerate(values):
            if type(value) is Captured:
                with self.aside():
                    snapshot = self.snapshots.take(value, outcome.work, self.mode())
                values[n], is_urgent = snapshot or value, is_urgent or not snapshot
            elif value.form.dialect is None and constants.may_not_fit(operands[n]):
                assert outcome.form.dialect
                numbers = [x if constants.is_constant(x) else None for x in operands]
                try:
                    constants.check_integers(
                        outcome.fragment.program, numbers, outcome.form.dialect.framework.promotion
                    )
                except EinfuseError as error:
                    raise Refusal(str(error)) from None
        return is_urgent

    def put_off(self, outcome: Outcome, operands: tuple[Value, ...]) -> StandIn:
        form = outcome.form
        value, stand_in = Value(form, operands), form.allocate()
        value.outcome = outcome
        stand_in._recorder, stand_in._now = self, value
        stand_in._real = stand_in._link = stand_in._role = None
        self.live.append(ref(stand_in))
        self._room -= 1
        self.has_recorded = True
        if outcome.can_fail:
            self.fallible.append(value)
        return stand_in

    def renew(self, stand_in: StandIn, value: Value) -> None:
        """Give a stand-in a new, pending value."""
        if stand_in._now is None:
            self.live.append(ref(stand_in))
        stand_in._now, stand_in._real, self.has_recorded = value, None, True
        self._room -= 1

    def forget(self, view: StandIn) -> None:
        """What a view shows has been written to."""
        if view._real is not None:
            self.live.append(ref(view))
        view._now = view._real = None

    def wrap(self, array: Any, form: Form) -> StandIn:
        stand_in = form.allocate()
        stand_in._recorder, stand_in._real = self, array
        stand_in._now = stand_in._link = stand_in._role = None
        self.settled.append(ref(stand_in))
        if len(self.settled) > self._tidy_at:
            self.settled = [weak for weak in self.settled if weak() is not None]
            self._tidy_at = MOST_PENDING + 2 * len(self.settled)
        return stand_in

    # Reading

    def read(self, operand: Any, *, converts: bool = False) -> Value:
        """`converts` allows sequences of numbers."""
        if isinstance(operand, StandIn):
            if operand._recorder is self:
                return operand._now or self._read_own(operand)
            operand = handover.lent(operand)
        if type(operand) in constants.TYPES:
            return self._read_constant(operand)
        if converts and type(operand) in (list, tuple) and not handover.has_stand_ins(operand):
            return self._read_real(as_readable(operand, "an operand"), is_private=True)
        return self._read_real(operand, is_private=False)

    def _read_constant(self, operand: Any) -> Value:
        if isinstance(operand, constants.Sparse):
            return self.snapshots.shared(
                operand, constant_form(type(operand), operand.input, operand.shape)
            )
        try:
            return known(
                constant_form(type(operand), constants.constant_input(operand), ()),
                constants.constant_array(operand),
            )
        except EinfuseError as error:
            raise Refusal(str(error)) from None

    def _read_real(self, array: Any, *, is_private: bool) -> Value:
        if (form := describe(array)) is None or (dialect := form.dialect) is None:
            raise Refusal(f"was given a {type(array).__name__} that stays with its library")
        if dialect not in self.scopes:
            self.scope_of(dialect)
        if isinstance(array, np.generic):
            return known(form, np.asarray(array))
        is_safe = (is_private and not self.exposure.includes(array, form)) or dialect.is_constant(
            array
        )
        if is_safe and not is_private:
            return self.snapshots.shared(array, form)
        return known(form, array, Value if is_safe else Captured)

    def _read_own(self, stand_in: StandIn) -> Value:
        stale = []
        while stand_in._now is None and stand_in._real is None:
            stale.append(stand_in)
            stand_in = stand_in._link.parent  # type: ignore[union-attr]
        if (value := stand_in._now) is None:
            value = self._read_real(stand_in._real, is_private=True)
            if type(value) is not Captured:
                stand_in._now = value
                self.live.append(ref(stand_in))
        for view in reversed(stale):
            link: Any = view._link
            gains = (
                value.form.is_tracked
                and not link.outcome.form.is_tracked
                and link.outcome.name != "detach"
            )
            value = view._now = pending(tracked(link.outcome) if gains else link.outcome, (value,))
            value.redo = link.redo
            self._room -= 1
        return value

    def scope_of(self, dialect: Dialect) -> Scope:
        if (scope := self.scopes.get(dialect)) is None:
            scope = self.scopes[dialect] = dialect.scope(self)
            modes = [each.mode for each in self.scopes.values()]
            self.mode = modes[0] if len(modes) == 1 else lambda: _all_of(modes)
        return scope

    # Flushing

    def waiting(self) -> list[StandIn]:
        """The stand-ins that are pending."""
        alive = [x for weak in self.live if (x := weak()) is not None]
        self.live = list(map(ref, alive))
        return [x for x in alive if x._real is None]

    def flush(self, reason: str | None, *, is_for_write: bool = False) -> None:
        """Compute all that is pending. There is no reason for the last flush, or for one that was noted."""
        with self.lock:
            if self._error:
                raise self._error
            alive = [x for weak in self.live if (x := weak()) is not None]
            if (roots := self._roots(alive)) or self.fallible:
                if reason:
                    self.note(reason, is_for_write=is_for_write)
                self._compute(roots, alive)
            for stand_in in alive:
                stand_in._now = None
            self.live, self.fallible, self._room = [], [], MOST_PENDING
            self.views = self.views and [
                weak for weak in self.views if (x := weak()) is not None and x._link
            ]
            self.spent.clear()
            self.snapshots.clear()

    def _roots(self, alive: Sequence[StandIn]) -> dict[Value, None]:
        roots: dict[Value, None] = {}
        for x in alive:
            value = x._now
            if x._real is not None:
                if value and value.operands:
                    # A gradient may be asked for this view, so those who read it must go through it.
                    value.settle(x._real)
            elif x._link is None or x._role or (value and value.form.is_tracked):
                roots[value or self._read_own(x)] = None
        return roots

    def _compute(self, roots: dict[Value, None], alive: Sequence[StandIn]) -> None:
        try:
            with self.aside(flushing=True):
                self.runner.compute(list(roots), self.fallible)
                for x in alive:
                    if x._real is None:
                        link: Any = x._link
                        x._real = (
                            x._now.array
                            if x._now and x._now in roots
                            else link.redo(link.parent._real)
                        )
                        x._link = link if x._role else None
                        self.settled.append(ref(x))
        except Exception as error:
            # Plain code would have stopped before any handler that this now reaches.
            self._error = error
            raise

    def check_room(self) -> None:
        """Flush if too much is pending."""
        if self._room > 0:
            return
        kinds = [
            kind_of(value.outcome) for value in cone([x._now for x in self.waiting() if x._now])
        ]
        if (
            len(kinds) <= repeats.LONG_RUN
            and not self._is_ending_pass
            and len(self.fallible) <= repeats.LONG_RUN
        ):
            self._room = MOST_PENDING - len(kinds)
        elif not self._is_ending_pass and (more := repeats.until_next_pass(kinds)):
            self._room, self._is_ending_pass = more, True
        else:
            self._is_ending_pass = False
            self.flush("the run of operations is long")

    @contextmanager
    def aside(self, *, flushing: bool = False) -> Iterator[None]:
        """In this, calls are made and not recorded."""
        outer, active.trace = active.trace, None
        try:
            if modal := [scope for scope in self.scopes.values() if scope.is_modal]:
                with ExitStack() as stack:
                    for scope in modal:
                        stack.enter_context(scope.flushing() if flushing else scope.aside())
                    yield
            else:
                yield
        finally:
            active.trace = outer

    def note(self, reason: str, *, is_for_write: bool = False) -> None:
        """Told why work is not all in one kernel."""
        if self.strict and not is_for_write and not self.is_closed:
            raise TracingError(f"{line_of_body()}: {reason}, and strict=True allows no flush")

    def origin(self) -> tuple[Hashable, Hashable] | None:
        """The body and the shapes of its arguments, by which to notice integers that keep changing."""
        body = getattr(self.body, "func", self.body)
        shapes = frozenset([form.shape for form in self.arguments])
        return None if self.strict else (getattr(body, "__code__", type(body)), shapes)


def _bind(
    operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Site, tuple[Any, ...]]:
    try:
        return operation.bind(*args, **kwargs)
    except (EinfuseError, TypeError, AttributeError) as error:
        raise Refusal(f"has arguments that einfuse does not take ({error})") from None


@cache
def _ours(function: Callable[..., Any], operation: Operation) -> Spelling:
    return Spelling(f"ef.{operation.name}", function, operation, is_ours=True)


def _all_of(modes: Sequence[Callable[[], Hashable]]) -> Hashable:
    found = tuple([mode() for mode in modes])
    return None if None in found else found
