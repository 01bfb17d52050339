"""A frozen function: which of its scripts suits a call, and when to write another."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from einfuse.errors import EinfuseError, TracingError
from einfuse.execute.binding import Options
from einfuse.execute.constants import Sparse
from einfuse.execute.frameworks import NUMPY, framework_of
from einfuse.execute.site import active
from einfuse.tracing import calls
from einfuse.tracing.dialect import describe, dialect_of
from einfuse.tracing.freezing import Revise, digest, freeze, ordinary, recorders
from einfuse.tracing.nesting import is_plain_tuple, rebuilt
from einfuse.tracing.reach import NUMBERS, Reach
from einfuse.tracing.rehearsal import Rehearsal, Report
from einfuse.tracing.script import Mismatch, Script, parts_of
from einfuse.tracing.trace import Trace
from einfuse.tracing.values import Form, StandIn

MAX_SCRIPTS, MAX_SHAPES = 16, 256


class _Identity:
    """Compares an argument by identity, since its `==` may be anything."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item

    __hash__ = None  # type: ignore[assignment]


class _Keyed(dict[Any, Any]):
    """An argument as the body gets it. It notes whether the order of its keys is looked at."""

    is_ordered = False

    def _note(self) -> None:
        self.is_ordered = True

    def __iter__(self) -> Iterator[Any]:
        self._note()
        return super().__iter__()

    def keys(self) -> Any:
        self._note()
        return super().keys()

    def values(self) -> Any:
        self._note()
        return super().values()

    def items(self) -> Any:
        self._note()
        return super().items()

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())


class _Arguments:
    """Those of one call, taken apart."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.given, self.arrays = (args, kwargs), list[Any]()
        self.orders: list[tuple[Any, ...]] = []
        """The keys of each dict, as they were given."""
        self.form = self._form(self.given), recorders()
        """Equal for calls that differ only in their arrays' sizes and values."""

    def _form(self, item: Any) -> Any:
        kind = type(item)
        if kind in NUMBERS or item is None or issubclass(kind, np.generic):
            return kind, repr(item)
        if kind is list or is_plain_tuple(item):
            return kind, [self._form(inner) for inner in item]
        if issubclass(kind, dict):
            self.orders += [tuple(item)] if item else ()
            return [(key, self._form(item[key])) for key in sorted(item, key=repr)]
        if not is_array(item):
            return _Identity(item)
        self.arrays.append(array := item if isinstance(item, StandIn) else ordinary(item))
        form = _form_of(array)
        assert form.dialect
        return form.dialect.framework.name, form.input.dtype.name, form.input.weak, len(form.shape)

    def call(self, body: Callable[..., Any], arrays: Iterator[Any], made: list[Any]) -> Any:
        """With other arrays. Each container that is made for it goes in `made`."""

        def build(item: Any) -> Any:
            if type(item) is list or is_plain_tuple(item):
                items = list(map(build, item))
                new: Any = items if type(item) is list else rebuilt(item, items)
            elif issubclass(type(item), dict):
                built = {key: build(item[key]) for key in sorted(item, key=repr)}
                new = _Keyed({key: built[key] for key in item})
            else:
                return next(arrays) if is_array(item) else item
            made.append((new, _identities(new)))
            return new

        args, kwargs = build(self.given)
        returned = body(*args, **kwargs)
        if any(_identities(container) != before for container, before in made):
            raise TracingError(
                "a frozen function cannot change a list or a dict that it was given; "
                "return the new value, or write into the array, as in x[...] = value"
            )
        return returned


def _identities(container: Any) -> list[int]:
    return list(map(id, dict.values(container) if isinstance(container, dict) else container))


def is_array(item: object) -> bool:
    if isinstance(item, np.generic | str | bytes | type):
        return False
    return isinstance(item, np.ndarray | StandIn) or framework_of(item) is not NUMPY


@dataclass
class _Version:
    form: Any
    orders: Any
    """None if the body does not look at them."""
    script: Script
    shapes: dict[Any, bool] = field(default_factory=dict)
    """For some shapes of the arguments, whether the sizes that the body used as numbers are the same."""


class Frozen:
    def __init__(self, body: Callable[..., Any], options: Options) -> None:
        self.body, self.options = body, options
        self.versions: list[_Version] = []
        self.state: Counter[str] = Counter()
        """Digests of the numbers and arrays that the body could reach, when it was last traced."""
        self.first_release: dict[str, tuple[Any, ...]] = {}
        """What it captured, if it comes from a pickle of einfuse 0.1."""
        self._signature = None
        with suppress(TypeError, ValueError):
            self._signature = inspect.signature(body, follow_wrapped=False)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        script, arrays = self._find(args, kwargs)
        if active.trace:
            return script.play(*arrays)
        trace = Trace(script.play, always=True)
        trace.options = self.options
        return calls.run(trace, arrays, {}, _NOTHING)

    def report(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
        script, arrays = self._find(args, kwargs)
        calls.run(Rehearsal(script.play, report := Report(), self.options), arrays, {}, _NOTHING)
        return report

    def _find(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Script, tuple[Any, ...]]:
        if kwargs and self._signature:
            bound = self._signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        given = _Arguments(args, kwargs)
        for version in self.versions:
            if (
                version.form == given.form
                and version.orders in (None, given.orders)
                and self._fits(version, given.arrays)
            ):
                break
        else:
            version = self._freeze(given)
            self.versions = [*self.versions[:1], version, *self.versions[1 : MAX_SCRIPTS - 1]]
        return version.script, (*given.arrays, *version.script.constants.values())

    def _fits(self, version: _Version, arrays: list[Any]) -> bool:
        if not version.script.sizes:
            return True
        if (shapes := _shapes(arrays)) not in version.shapes:
            if len(version.shapes) >= MAX_SHAPES:
                version.shapes.clear()
            script, examples = version.script, list(map(_example, arrays))
            try:
                calls.run(
                    _Trial(script.play, None), (*examples, *script.constants.values()), {}, _NOTHING
                )
            except (Mismatch, ValueError, IndexError, RuntimeError):
                version.shapes[shapes] = False
            else:
                version.shapes[shapes] = True
        return version.shapes[shapes]

    def _freeze(self, given: _Arguments) -> _Version:
        made: list[Any] = []
        orders: list[bool] = []

        def body(*arrays: Any) -> Any:
            try:
                return given.call(self.body, iter(arrays), made)
            finally:
                *dicts, _ = [container for container, _ in made if isinstance(container, _Keyed)]
                orders.append(
                    any(container.is_ordered for container in dicts) or bool(given.given[1])
                )
                made.clear()

        reach, examples = (
            Reach([self.body, *parts_of(given.given)]),
            list(map(_example, given.arrays)),
        )
        # Its arguments and what it captured all get stand-ins, whatever other names they have.
        reach.arrays = []
        reach.objects = {key: x for key, x in reach.objects.items() if not dialect_of(x)}
        script = self._from_first_release(given, body, examples, reach) or freeze(
            body, examples, reach
        )
        state = _state_of(self.body)
        if (
            self.versions
            and self.state - state
            and _captures(script) - _captures(self.versions[0].script)
        ):
            raise TracingError(
                "a frozen function must be traced again for these arguments, and what it captured has "
                "changed since it was frozen; call ef.compile again, or use ef.fuse"
            )
        self.state = state
        return _Version(
            given.form, given.orders if orders[-1] else None, script, {_shapes(given.arrays): True}
        )

    def _from_first_release(
        self, given: _Arguments, body: Callable[..., Any], examples: list[Any], reach: Reach
    ) -> Script | None:
        """Those pickles hold the captured operands in order, under words that describe the call."""
        for occasion, captured in self.first_release.items():
            described, sizes = re.fullmatch(r"(.*), \[([\d, ]*)\], \d+\)", occasion, re.S).groups()  # type: ignore[union-attr]
            if _words(described) == _words(repr(_described(given))):
                script = freeze(body, examples, reach, _reviser(captured))
                used = {str(size) for read in script.sizes.values() for size in read.values()}
                if used <= set(sizes.split(", ")):
                    return script
        return None


class _Trial(Rehearsal):
    """Only looks at shapes."""

    def finish(self) -> None:
        self.live, self.fallible = [], []


_NOTHING = Reach([])


def _form_of(array: Any) -> Form:
    form: Form | None = (
        array._recorder.read(array).form if isinstance(array, StandIn) else describe(array)
    )
    assert form
    return form


def _shapes(arrays: list[Any]) -> Any:
    return tuple([_form_of(x).shape for x in arrays])


def _example(array: Any) -> Any:
    if not isinstance(array, StandIn):
        return array
    with array._recorder.aside():
        return (
            array._real
            if array._real is not None
            else array._dialect.copy(array._recorder.shell(array))
        )


def _state_of(body: Callable[..., Any]) -> Counter[str]:
    reach = Reach([body])
    arrays = [x for x in reach.arrays if describe(x) and not getattr(x, "requires_grad", False)]
    numbers = [x for x in reach.numbers if type(x) in NUMBERS]
    found: Counter[str] = Counter(map(digest, numbers))
    for array in arrays:
        # One that JAX is tracing has no values.
        with suppress(EinfuseError, TypeError):
            found[digest(array)] += 1
    return Counter(set(found))


def _captures(script: Script) -> set[str]:
    numbers = [
        x
        for x in parts_of([step[1:3] for step in script.steps])
        if type(x) in NUMBERS or isinstance(x, Sparse | np.generic)
    ]
    arrays = [x for x in script.constants.values() if not getattr(x, "requires_grad", False)]
    return set(map(digest, [*numbers, *arrays]))


def _described(given: _Arguments) -> list[Any]:
    arrays = [(form.input.dtype.name, len(form.shape)) for form in map(_form_of, given.arrays)]
    return [*arrays, *[x for x in parts_of(given.given) if type(x) in NUMBERS]]


def _words(text: str) -> Counter[str]:
    """The element types and the numbers in some text."""
    return Counter(re.findall(r"(?:u?int|b?float|complex)\d+|-?\b\d[\d.e+-]*|True|False", text))


def _reviser(captured: tuple[Any, ...]) -> Revise:
    remaining, seen = list(captured), dict[int, Any]()

    def revise(operand: Any, is_size: bool) -> Any:
        if id(operand) not in seen:
            is_number = type(operand) in NUMBERS
            alike = (
                n
                for n, x in enumerate(remaining)
                if (type(x) in NUMBERS) == is_number and _outline(x) == _outline(operand)
            )
            if (position := next(alike, None)) is None:
                return operand
            found = remaining[position]
            del remaining[: position + 1]
            if is_number or type(operand) is list:
                return operand if is_size else found
            seen[id(operand)] = found
        return seen[id(operand)]

    return revise


def _outline(operand: Any) -> Any:
    return tuple(operand.shape if hasattr(operand, "shape") else np.shape(operand)), "bool" in str(
        getattr(operand, "dtype", "")
    )
