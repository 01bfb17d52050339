"""One run of a fused function's body. Each call on a stand-in comes here, and is put off if it can be."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from threading import RLock
from typing import Any
from weakref import ref

import numpy as np

from einfuse import caches
from einfuse.errors import EinfuseError, TracingError
from einfuse.execute import constants
from einfuse.execute.binding import Options
from einfuse.execute.frameworks import as_readable
from einfuse.execute.site import Site, active
from einfuse.memory.devices import CPU, parse_device
from einfuse.ops.creation import full
from einfuse.ops.table import Operation
from einfuse.tracing import handover, repeats, views, writes
from einfuse.tracing.dialect import Dialect, Scope, constant_form, describe
from einfuse.tracing.exposure import Exposure
from einfuse.tracing.frames import is_within_try, line_of_body
from einfuse.tracing.nesting import leaves, packed
from einfuse.tracing.outcomes import Question, Refusal, leader_of, tracked, work_out
from einfuse.tracing.reach import Reach
from einfuse.tracing.runner import Runner
from einfuse.tracing.snapshots import Snapshots
from einfuse.tracing.spelling import Spelling
from einfuse.tracing.tape import kind_of
from einfuse.tracing.values import (
    SERIAL_NUMBERS,
    Captured,
    Form,
    Outcome,
    StandIn,
    Value,
    cone,
    known,
    pending,
    real_of,
)

SMALL_WORK = 4096
"""Below so many elements or multiply-adds, a library does an operation sooner than it can be recorded."""
MOST_PENDING = 512
"""Operations. A loop is flushed at the end of the pass in which it reaches about so many."""
_KEY_BYTES = 400
_CAPTURED = (
    "reads a large array that the body could change; "
    "as an argument that has no other name there, it would fuse"
)
_new = object.__new__

_outcomes: dict[tuple[Any, ...], tuple[Outcome, ...] | str] = {}
"""For a spelling, a site, a mode and some forms; or why there are none."""
caches.on_clear.append(_outcomes.clear)

_NUMBER_FORMS = {
    kind: constant_form(kind, node, ()) for kind, node in constants.NUMBER_INPUTS.items()
}


class Trace:
    # Defaults here cost nothing to a call that never changes them.
    is_closed = has_recorded = has_saved = wraps_scalars = False
    mode: Callable[[], Hashable] = bool
    modal: Sequence[Scope] = ()
    """Those of its scopes that have contexts."""
    options: Options | None = None
    reach: Reach
    _error: BaseException | None = None
    _room = _tidy_at = MOST_PENDING
    _is_ending_pass = False

    def __init__(
        self, body: Callable[..., Any], always: bool = False, strict: bool = False
    ) -> None:
        """Unless `always`, a small operation is left to the library. If `strict`, a flush raises."""
        self.body, self.strict, self.lock = body, strict, RLock()
        self.small_work = 0 if always or strict else SMALL_WORK
        self.arguments: list[Form] = []
        self.live: list[ref[StandIn]] = []
        """The stand-ins that are pending or have been read, since the last flush."""
        self.views: list[ref[StandIn]] = []
        """Those that have links."""
        self.settled: list[ref[StandIn]] = []
        """Those that have been real."""
        self.fallible: list[Value] = []
        self.spent: set[int] = set()
        """The serial numbers of values that a write has computed and left pending."""
        self.snapshots: Snapshots | None = None
        self.scopes: dict[Dialect, Scope] = {}

    @cached_property
    def exposure(self) -> Exposure:
        return Exposure(self.reach)

    @property
    def runner(self) -> Runner:
        return Runner(self)

    def copies(self) -> Snapshots:
        self.snapshots = self.snapshots or Snapshots()
        return self.snapshots

    def finish(self) -> None:
        if self.live or self.fallible or self._error:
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
            self.scopes, self.modal, self.mode = {}, (), bool
        self.body = self.reach = self.exposure = None  # type: ignore[assignment]

    def has_stand_ins(self) -> bool:
        for weak in self.settled:  # noqa: SIM110
            if weak() is not None:
                return True
        return False

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    # Calls

    def call(self, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        reason = "is not in the table"
        if (operation := spelling.operation) and not self.is_closed:
            try:
                with self.lock:
                    if (site := spelling.site) and len(args) == operation.arity and not kwargs:
                        return self.record(spelling, site, args, args, kwargs)
                    return self._put_off(spelling, operation, args, kwargs)
            except Refusal as refusal:
                reason = str(refusal)
        return handover.hand_over(self, spelling, args, kwargs, reason)

    def operate(self, spelling: Spelling, a: Any, b: Any) -> Any:
        """As `call`, by a short cut for the commonest: an operator on two stand-ins, as it has been before."""
        with self.lock:
            if type(a) is type(b) and (x := a._now) and (y := b._now) and b._recorder is self:
                found = _outcomes.get((spelling, spelling.site, True, x.form, y.form, self.mode()))
                if found and type(found) is tuple and x.operands and self._room > 0:
                    return self.put_off(found[0], (x, y))
        return self.call(spelling, (a, b), {})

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
        forms = self.arguments or _forms([np.empty(0)])
        if all(form.kind is np.ndarray for form in forms):
            forms = forms + [form for form in _forms(self.reach.arrays) if form.is_tracked]
        dialect = leader_of(forms)
        own = [form for form in forms if form.dialect is dialect]
        like = max(own, key=lambda form: form.device not in ("", CPU) and bool(form.shape))
        if device is not None and parse_device(device) != (like.device or CPU):
            return None
        if self.mode() is None and not self.scope_of(dialect).may_wrap():
            return None
        with self.aside():
            model = dialect.array(np.zeros(()), replace(like, is_tracked=False))
        with self.lock:
            is_small, self.small_work, self.has_recorded = self.small_work, 0, True
            try:
                args = model, shape, value, dtype
                made = self.record(_ours(full, full), *_bind(full, args, {}), args, {})
            except Refusal:
                return None
            finally:
                self.small_work = is_small
        if isinstance(made, StandIn) and not dialect.is_mutable:
            made._role = "temporary"
        return made

    def ask_library(self, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return spelling.function(*args, **kwargs)

    def write_by_library(
        self, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        args, kwargs = handover.unwrapped(args, kwargs, real_of)
        with self.aside():
            spelling.function(*args, **kwargs)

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
        out = None
        if "out" in kwargs and operation.takes_out:
            site, operands = self.bind(
                spelling, args, {k: v for k, v in kwargs.items() if k != "out"}
            )
            out = kwargs["out"]
        else:
            site, operands = self.bind(spelling, args, kwargs)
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
        if kwargs and (names := spelling.keywords):
            kwargs = {names.get(name, name): value for name, value in kwargs.items()}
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
        if outcome.has_doubt and not all([scope.shows_values() for scope in self.scopes.values()]):
            raise Refusal("may raise, within a transform")
        is_urgent = has_others and self.secure(outcome, operands, values)
        if len(outcomes) == 1:
            result: Any = self.put_off(outcome, tuple(values))
            if outcome.role != "value":
                result._now.redo = views.redoer(spelling, args, kwargs)
            if parent is not None and outcome.is_view:
                views.tie(self, result, parent)
        else:
            result = packed(outcome.packing, [self.put_off(x, tuple(values)) for x in outcomes])
        if outcome.has_doubt:
            redo = partial(_redone, spelling.function, args[len(operands) :], kwargs)
            for n, value in enumerate(self.fallible[-len(outcomes) :]):
                value.redo = partial(redo, n if len(outcomes) > 1 else None)
        if is_urgent:
            self.flush(f"{spelling.name} {_CAPTURED}")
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
            if mode is None and spelling.operation is not full:
                raise Refusal("is called in a mode that only its library knows")
            forms, written = [value.form for value in values], None if out is None else key[2]
            call = handover.substituting(spelling.function, args, kwargs, [*operands, out])
            passed = set(map(id, leaves((args, kwargs))))
            given = [form for x, form in zip(operands, forms, strict=True) if id(x) in passed]
            caches.charge(_KEY_BYTES + 8 * len(key))
            try:
                with self.aside():
                    found = work_out(spelling, site, Question(call, forms, written, given))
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
                    snapshot = self.copies().take(value, outcome.work, self.mode())
                values[n], is_urgent = snapshot or value, is_urgent or not snapshot
            elif value.form.dialect is None and constants.may_not_fit(operands[n]):
                assert outcome.form.dialect
                if constants.fits_no_type(operands[n]):
                    raise Refusal("was given an integer of more than 64 bits")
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
        value, stand_in = _new(Value), form.allocate()
        value.form, value.operands, value.outcome, value.serial = (
            form,
            operands,
            outcome,
            next(SERIAL_NUMBERS),
        )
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
            return self.copies().shared(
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
        is_safe = (is_private and not self.is_exposed(array, form)) or dialect.is_constant(array)
        if is_safe and not is_private:
            return self.copies().shared(array, form)
        return known(form, array, Value if is_safe else Captured)

    def is_exposed(self, array: Any, form: Form) -> bool:
        is_clear = self.reach.is_whole and not self.reach.arrays and "exposure" not in vars(self)
        return not is_clear and self.exposure.includes(array, form)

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
            is_first = len(self.scopes) == 1
            self.mode = (
                scope.mode if is_first else partial(_all_of, [x.mode for x in self.scopes.values()])
            )
            self.modal = [*self.modal, scope] if scope.is_modal else self.modal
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
            self.snapshots = None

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

    def aside(self, *, flushing: bool = False) -> _Aside:
        """In this, calls are made and not recorded."""
        return _Aside(self.modal and [x.flushing() if flushing else x.aside() for x in self.modal])

    def note(self, reason: str, *, is_for_write: bool = False) -> None:
        """Told why work is not all in one kernel."""
        if self.strict and not is_for_write and not self.is_closed:
            raise TracingError(f"{line_of_body()}: {reason}, and strict=True allows no flush")

    def origin(self) -> tuple[Any, Hashable] | None:
        """The body and the shapes of its arguments, by which to notice integers that keep changing."""
        body = getattr(self.body, "func", self.body)
        shapes = frozenset([form.shape for form in self.arguments])
        return None if self.strict else (getattr(body, "__code__", None) or type(body), shapes)


class _Aside:
    __slots__ = ("_contexts", "_outer")

    def __init__(self, contexts: Any) -> None:
        self._contexts = contexts

    def __enter__(self) -> None:
        self._outer, active.trace = active.trace, None
        for context in self._contexts:
            context.__enter__()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        for context in self._contexts[::-1]:
            context.__exit__(None, None, None)
        active.trace = self._outer


def _redone(
    function: Any, rest: Sequence[Any], kwargs: dict[str, Any], position: int | None, *arrays: Any
) -> Any:
    result = function(*arrays, *rest, **kwargs)
    return result if position is None else result[position]


def _forms(arrays: Sequence[Any]) -> list[Form]:
    return [form for form in map(describe, arrays) if form]


def _bind(
    operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Site, tuple[Any, ...]]:
    try:
        return operation.bind(*args, **kwargs)
    except (EinfuseError, TypeError, AttributeError, ValueError, IndexError) as error:
        raise Refusal(f"has arguments that einfuse does not take ({error})") from None


@cache
def _ours(function: Callable[..., Any], operation: Operation) -> Spelling:
    return Spelling(f"ef.{operation.name}", function, operation, is_ours=True)


def _all_of(modes: Sequence[Callable[[], Hashable]]) -> Hashable:
    found = tuple([mode() for mode in modes])
    return None if None in found else found
