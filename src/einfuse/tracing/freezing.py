"""Runs a body once, and writes down its calls as a Script."""

from __future__ import annotations

import gc
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from hashlib import sha1
from itertools import count
from types import SimpleNamespace
from typing import Any, NoReturn
from weakref import ref

import numpy as np

from einfuse.errors import TracingError
from einfuse.execute import constants, copies
from einfuse.execute.frameworks import as_readable
from einfuse.execute.site import active
from einfuse.lazy import load
from einfuse.memory import host
from einfuse.memory.borrow import borrow
from einfuse.memory.devices import CPU
from einfuse.ops.table import OPERATIONS
from einfuse.tracing import calls
from einfuse.tracing.dialect import describe, dialect_of
from einfuse.tracing.exposure import Span, overlap, span_of
from einfuse.tracing.extents import Extent
from einfuse.tracing.frames import line_of_body
from einfuse.tracing.handover import may_write
from einfuse.tracing.outcomes import Refusal
from einfuse.tracing.reach import Reach
from einfuse.tracing.rehearsal import Rehearsal
from einfuse.tracing.script import Script, Slot, Step, map_parts, parts_of
from einfuse.tracing.spelling import Attribute, Method, Spelling
from einfuse.tracing.values import Form, StandIn, real_of

_SHAPES = (Attribute("shape"), Method("size"), np.shape)
_SIZES = ("size", "numel", "nelement", "nbytes", "__len__")
_RECORDERS = {"einfuse": "einfuse.tensor.dialect", "torch": "einfuse.frameworks.torch.dialect"}

type Revise = Callable[[Any, bool], Any]
"""Given a captured operand, and whether it is a size, gives the one to use."""


def freeze(
    body: Callable[..., Any], arrays: Sequence[Any], reach: Reach, revise: Revise | None = None
) -> Script:
    """The body takes the arrays."""
    freezer = _Freezer(body, len(arrays), revise)
    calls.run(freezer, tuple(arrays), {}, reach)
    return freezer.script


def recorders() -> tuple[tuple[str, bool], ...]:
    """Each library that can record gradients, and whether it is doing so."""
    homes = [home for library, home in _RECORDERS.items() if library in sys.modules]
    return tuple([(home, load(home).DIALECT.framework.is_recording()) for home in homes])


def digest(item: Any) -> str:
    """Tells numbers and arrays apart by their values."""
    if not dialect_of(item) and not isinstance(item, constants.Sparse):
        return f"{type(item).__name__} {item!r}"
    view = borrow(item)
    values = host.as_ndarray(view if view.storage.device == CPU else copies.moved(view, CPU))
    return f"{view.dtype} {view.shape} {sha1(values.tobytes()).hexdigest()}"


def temporary(shape: Any, value: Any, dtype: Any, device: Any) -> Any:
    return active.trace.create(shape, value, dtype, device)


class _Freezer(Rehearsal):
    def __init__(self, body: Callable[..., Any], arguments: int, revise: Revise | None) -> None:
        super().__init__(self._watch, None)
        self.wraps_scalars, self.is_busy = True, False
        self.script, self._numbers = Script(arguments), count(arguments)
        self._body, self._revise = body, revise
        self._slots: dict[int, tuple[ref[StandIn], Slot]] = {}
        self._captured: dict[tuple[int, str], tuple[Any, StandIn]] = {}
        self._spans: list[Span] = []
        self._recorders = recorders()
        self._fault: TracingError | None = None

    def _watch(self, *given: Any) -> None:
        if not all(isinstance(x, StandIn) for x in given):
            self._refuse("it reaches code that takes no stand-ins")
        # An array that is given twice may be two arrays next time.
        arrays = [self.wrap(x._real, _traceable(x._real)) for x in given]
        for n, (stand_in, first) in enumerate(zip(arrays, given, strict=True)):
            stand_in._role = first._role
            self._slots[id(stand_in)] = ref(stand_in), Slot(n)
        self._modes = {dialect: scope.mode() is None for dialect, scope in self.scopes.items()}
        with _following_parameters():
            returned = self._body(*arrays)
        if self._fault:
            raise self._fault
        self.script.returned = map_parts(self._as_result, returned)
        del returned
        self._check_nothing_escaped({id(x) for x in arrays})

    def _check_nothing_escaped(self, arguments: set[int]) -> None:
        gc.collect(0)
        kept = arguments | {id(x) for _, x in self._captured.values()}
        if any(weak() is not None and key not in kept for key, (weak, _) in self._slots.items()):
            gc.collect()
            if any(
                weak() is not None and key not in kept for key, (weak, _) in self._slots.items()
            ):
                self._refuse(
                    "it stores an array, or returns one in an object that is not a container or a dataclass"
                )

    def finish(self) -> None:
        self.live, self.fallible, self._captured = [], [], {}

    def _as_result(self, leaf: Any) -> Any:
        if (
            dialect_of(leaf)
            and not isinstance(leaf, np.generic)
            and describe(leaf)
            and not getattr(leaf, "requires_grad", False)
        ):
            # Each call must give an array of its own.
            leaf = self.call_ours(OPERATIONS["copy"], OPERATIONS["copy"], (leaf,), {})
        return self._template(leaf)

    # The trace's own entries

    def call(self, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_busy or self.is_closed:
            return super().call(spelling, args, kwargs)
        if self._revise and spelling.operation:
            args, kwargs = self._revised(spelling, args, kwargs)
        with self._step(spelling.function, args, kwargs, spelling.name) as step:
            if may_write(spelling, kwargs) and not spelling.operation:
                self.write_by_library(spelling, step.args, step.kwargs)
            step.result = super().call(spelling, step.args, step.kwargs)
        return step.result

    def operate(self, spelling: Spelling, a: Any, b: Any) -> Any:
        return self.call(spelling, (a, b), {})

    def assign(self, target: StandIn, key: Any, source: Any) -> None:
        if self._revise and not isinstance(source, StandIn):
            source = self._revised_operand(source)
        with self._step(operator.setitem, (target, key, source), {}, "an assignment") as step:
            super().assign(*step.args)

    def create(self, shape: Any, value: Any, dtype: Any, device: Any) -> Any:
        if self._revise and not (type(value) is int and value in (0, 1)):
            value = self._revised_operand(value)
        with self._step(temporary, (shape, value, dtype, device), {}, "a temporary") as step:
            if (made := super().create(*step.args)) is None:
                self._refuse("it makes a temporary on another device")
            step.result = made
        return made

    def describe(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        is_busy, self.is_busy = self.is_busy, True
        try:
            answer = super().describe(function, args, kwargs)
            name = getattr(function, "name", None) or getattr(function, "__name__", "")
            if (
                is_busy
                or self.is_closed
                or not isinstance(args[0], StandIn)
                or not (function in _SHAPES or name in _SIZES)
            ):
                return answer
            extents = self._extents(args[0])
        finally:
            self.is_busy = is_busy
        if isinstance(answer, tuple):
            return extents
        if name == "__len__":
            return operator.index(extents[0])
        if function == Method("size"):
            return extents[(*args[1:], *kwargs.values())[0]]
        list(map(operator.index, extents))
        return answer

    def follow(self, array: Any) -> StandIn | None:
        if self.is_busy:
            return None
        return self._lifted(self._revise(array, False) if self._revise else array)  # type: ignore[no-any-return]

    def skip_write(self, array: Any) -> None:
        if not dialect_of(array) or any([overlap(span_of(array), span) for span in self._spans]):
            self._refuse(
                "it writes to an array that it captured; pass that as an argument, or make it with ef.zeros"
            )

    # Writing down

    @contextmanager
    def _step(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], name: str
    ) -> Iterator[Any]:
        self.is_busy = True
        try:
            if any(
                scope.mode() is None and not self._modes.get(d, True)
                for d, scope in self.scopes.items()
            ):
                self._refuse(f"it calls {name} in a mode that it has set itself")
            args, kwargs = map_parts(self._lifted, (args, kwargs))
            written = map_parts(self._template, (args, kwargs))
            args, kwargs = map_parts(lambda x: x.value if type(x) is Extent else x, (args, kwargs))
            step = SimpleNamespace(args=args, kwargs=kwargs, result=None)
            yield step
            changed = tuple([entry for entry in recorders() if entry not in self._recorders])
            self.script.steps.append(
                Step(function, written[0], written[1], self._slots_for(step.result, name), changed)
            )
        except Exception as error:
            # If the body catches it, then it has branched.
            self._fault = (
                error
                if isinstance(error, TracingError)
                else TracingError(
                    f"a function cannot be frozen if it catches an error, as here from {name}: {error}"
                )
            )
            raise
        finally:
            self.is_busy = False

    def _lifted(self, leaf: Any) -> Any:
        """A captured array becomes a stand-in for a copy of it."""
        if isinstance(leaf, StandIn) and leaf._recorder is self:
            return leaf
        if not dialect_of(array := real_of(leaf)) or isinstance(array, np.generic):
            return array
        with self.aside():
            array = ordinary(array)
            form = _traceable(array)
            assert form.dialect
            is_live = bool(getattr(array, "requires_grad", False))
            if (
                key := (id(leaf), "" if is_live or not form.dialect.is_mutable else digest(array))
            ) not in self._captured:
                kept = array if is_live else form.dialect.copy(array)
                stand_in, slot = self.wrap(kept, _traceable(kept)), Slot(next(self._numbers))
                self._captured[key], self._slots[id(stand_in)] = (
                    (leaf, stand_in),
                    (ref(stand_in), slot),
                )
                self.script.constants[slot.number] = kept
                self._spans.append(span_of(kept))
        return self._captured[key][1]

    def _template(self, leaf: Any) -> Any:
        if type(leaf) is Extent:
            return leaf.slot
        if dialect_of(leaf) and not isinstance(leaf, np.generic):
            leaf = self._lifted(leaf)
        return self._slots[id(leaf)][1] if isinstance(leaf, StandIn) else leaf

    def _slots_for(self, result: Any, name: str) -> Any:
        if isinstance(result, StandIn):
            slot = Slot(next(self._numbers))
            weak, _ = self._slots.get(id(result), (None, None))
            if weak and weak() is result:
                # It is an operand again, and keeps its slot.
                return None
            self._slots[id(result)] = ref(result), slot
            return slot
        if isinstance(result, list | tuple):
            return [self._slots_for(item, name) for item in result]
        if result is not None and result is not NotImplemented:
            self._refuse(f"{name} needs an array's values, as a branch on one does")
        return None

    def _extents(self, stand_in: StandIn) -> tuple[Extent, ...]:
        number, shape = next(self._numbers), tuple(self.shell(stand_in).shape)
        self.script.steps.append(
            Step(Attribute("shape"), (self._template(stand_in),), {}, Slot(number))
        )

        def read(axis: int) -> None:
            self.script.sizes.setdefault(number, {})[axis] = shape[axis]

        return tuple(
            [
                Extent(Slot(number, axis), size, partial(read, axis))
                for axis, size in enumerate(shape)
            ]
        )

    def _revised(self, spelling: Spelling, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._revise
        self.is_busy = True
        try:
            sizes = map_parts(
                lambda x: x.value if type(x) is Extent else x,
                (args, {k: v for k, v in kwargs.items() if k != "out"}),
            )
            _, operands = self.bind(spelling, *sizes)
        except Refusal:
            operands = ()
        finally:
            self.is_busy = False
        given = {id(x) for x in (*args, *parts_of(args)) if not isinstance(x, StandIn)}
        extents = {x.value for x in args if type(x) is Extent}
        new = {
            id(x): self._revise(x, type(x) is int and x in extents)
            for x in operands
            if id(x) in given or (type(x) is int and x in extents)
        }
        return tuple(
            [
                new[id(x)] if id(x) in new else map_parts(lambda y: new.get(id(y), y), x)
                for x in args
            ]
        ), kwargs

    def _revised_operand(self, operand: Any) -> Any:
        assert self._revise
        if type(operand) is Extent:
            self._revise(operand.value, True)
            return operand
        return self._revise(operand, False)

    def _refuse(self, reason: str) -> NoReturn:
        self._fault = TracingError(
            f"{line_of_body()}: this function cannot be frozen, because {reason}"
        )
        raise self._fault


def _traceable(array: Any) -> Form:
    form = describe(array)
    assert form
    return form


def ordinary(array: Any) -> Any:
    """An array as one that can be traced: in memory, of no subclass, and in this machine's byte order."""
    if describe(array):
        return array
    if isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap):
        raise TracingError(
            f"a frozen function cannot take a {type(array).__name__}, which has rules of its own"
        )
    found = as_readable(array, "an array of a frozen function")
    if not describe(found):
        raise TracingError(f"a frozen function cannot take this {type(array).__name__}")
    return found


def _following_parameters() -> AbstractContextManager[object]:
    return (
        load(_RECORDERS["torch"]).FollowingParameters() if "torch" in sys.modules else nullcontext()
    )
