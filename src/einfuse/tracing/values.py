"""The nouns of tracing: a stand-in has a value, and a value has a form."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from einfuse.caches import budgeted
from einfuse.memory import layouts
from einfuse.planning.signature import Layout
from einfuse.program.graph import Input, Program
from einfuse.program.shapes import Shape

if TYPE_CHECKING:
    from einfuse.tracing.dialect import Dialect


@dataclass(frozen=True, eq=False)
class Form:
    """All that there is to know of an array but its elements.

    Equal ones are nearly always the same object, which is quick to look up.
    """

    dialect: Dialect | None
    """None for a number or a sparse constant."""
    kind: type
    input: Input
    shape: Shape
    strides: tuple[int, ...]
    device: str
    """Empty if it goes along with any."""
    is_tracked: bool
    """Whether it needs a gradient."""

    @property
    def layout(self) -> Layout:
        return Layout(self.input.dtype, self.shape, self.strides)

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def span(self) -> tuple[int, int]:
        return layouts.span(self.layout)

    @cached_property
    def axis_order(self) -> tuple[int, ...] | None:
        """Outermost first, or None for C order."""
        moving = [axis for axis, extent in enumerate(self.shape) if extent > 1]
        ranked = iter(order := sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        if order == moving:
            return None
        return tuple([next(ranked) if axis in moving else axis for axis in range(len(self.shape))])

    @cached_property
    def blank(self) -> Any:
        """An array with this shape and type, and next to no memory."""
        assert self.dialect
        return self.dialect.blank(self)

    @cached_property
    def allocate(self) -> Callable[[], StandIn]:
        assert self.dialect
        return self.dialect.allocator(self)


form_of = budgeted(8192)(Form)


@dataclass(frozen=True, eq=False)
class Fragment:
    """One operation's Program, as an object that is as quick to look up as a Form."""

    program: Program


fragment_of = budgeted(4096)(Fragment)


@dataclass(frozen=True, eq=False, slots=True)
class Outcome:
    """What an operation gives for operands of some forms, and how to compute it."""

    name: str
    fragment: Fragment
    form: Form
    role: Literal["value", "window", "view", "join", "put"] = "value"
    is_view: bool = False
    """Whether it shares its operand's memory, as a window or a view does unless it has to copy."""
    work: int = 0
    """Its elements, or its multiply-adds."""
    can_fail: bool = False
    has_doubt: bool = False
    """Whether its fragment has a second result, which is true if the library must redo the call."""
    packing: type = tuple
    """The kind of tuple that it comes in, if the call has several results."""
    is_extension: bool = False
    """Whether the library would refuse it, and a fused function allows it."""


SERIAL_NUMBERS = count()
_new = object.__new__


class Value:
    """An array as it was at one moment. It is pending for as long as it has operands."""

    __slots__ = ("array", "form", "operands", "outcome", "redo", "serial")

    form: Form
    operands: tuple[Value, ...]
    array: Any
    outcome: Outcome
    serial: int
    """Its place in the program."""
    redo: Callable[..., Any]
    """Has the library make a view, a join or a doubtful result from real operands. For a put, it gives the part to write."""

    def settle(self, array: Any) -> None:
        self.array, self.operands = array, ()


class Captured(Value):
    """An array that the body may change at any time."""

    __slots__ = ()


def known(form: Form, array: Any, kind: type[Value] = Value) -> Value:
    value = _new(kind)
    value.form, value.operands, value.array = form, (), array
    return value


def pending(outcome: Outcome, operands: tuple[Value, ...]) -> Value:
    value = _new(Value)
    value.form, value.operands, value.outcome = outcome.form, operands, outcome
    value.serial = next(SERIAL_NUMBERS)
    return value


_BY_SERIAL = attrgetter("serial")


def cone(roots: Iterable[Value]) -> list[Value]:
    """The pending values that some roots depend on, themselves included, in the order of the program."""
    seen = {root for root in roots if root.operands}
    found = list(seen)
    for value in found:
        for operand in value.operands:
            if operand.operands and operand not in seen:
                seen.add(operand)
                found.append(operand)
    found.sort(key=_BY_SERIAL)
    return found


@dataclass(slots=True)
class Link:
    """Ties a view to the stand-in that it shows, so that each follows the other's writes."""

    parent: StandIn
    outcome: Outcome
    redo: Callable[[Any], Any]


class StandIn:
    """What a body gets in place of an array. `standins.py` makes a subclass for each kind of array.

    Its names must not hide any of the array's own.
    """

    if not TYPE_CHECKING:
        __slots__ = ()

    _dialect: ClassVar[Dialect]
    _recorder: Any
    """Its trace."""
    _real: Any
    """The array, or None while that is pending."""
    _now: Value | None
    """Its value, or None if that is to be found from the array or the link."""
    _link: Link | None
    _role: Literal["fixed", "temporary"] | None
    """Where arrays never change: one that cannot be written, or one from `ef.zeros` and its kin."""


def real_of(item: Any) -> Any:
    """A stand-in's array, which is computed if it is pending. Anything else is given back as it is."""
    if not isinstance(item, StandIn):
        return item
    if item._real is None:
        item._recorder.flush("its value is needed")
    return item._real
