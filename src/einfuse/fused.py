"""`fuse`: a function of our operations, run as one Program."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, update_wrapper
from operator import attrgetter
from types import CodeType, MethodType
from typing import Any
from weakref import WeakSet

import numpy as np

from einfuse.dynamo import is_compiling
from einfuse.errors import ArgumentError, OperandError, TracingError
from einfuse.execute.frameworks import common_framework, framework_of
from einfuse.execute.inspection import Inspection
from einfuse.execute.site import (
    ASSIGN,
    COPY,
    Site,
    active,
    check_distinct_elements,
    results_of,
    site_of,
)
from einfuse.memory import host
from einfuse.memory.borrow import borrow
from einfuse.program.graph import Program
from einfuse.tracing.extents import Extent
from einfuse.tracing.nesting import is_array, leaves, map_leaves
from einfuse.tracing.tape import Entry, tape_program
from einfuse.tracing.trace import Trace, check_writable
from einfuse.tracing.tracer import Tracer

_vetted: WeakSet[CodeType] = WeakSet()
"""Bodies that have run once without changing an array that they had used."""


@dataclass(frozen=True)
class _Result:
    """Stands in a returned structure for one of the Program's results."""

    position: int


@dataclass(frozen=True)
class Recording:
    """What one run of a body did, ready to be done to any such operands."""

    program: Program
    returned: Any
    writes: tuple[int, ...]
    """The operands that the first results are to be written to."""
    entries: tuple[Entry, ...]
    read_extents: dict[tuple[int, int], int]

    def run(self, operands: tuple[Any, ...], site: Site | None = None) -> Any:
        for position in self.writes:
            _refuse_aliases(operands, position, self.program)
        results: list[Any] = []
        if self.program.results:
            inputs = list(operands)
            if self.writes and any(getattr(x, "requires_grad", False) for x in operands):
                # The gradient may need them as they are now.
                for position in self.writes:
                    inputs[position] = COPY((operands[position],))
            results += results_of(self.program, (site or site_of(self.program))(tuple(inputs)))
        for n, position in enumerate(self.writes):
            results[n] = ASSIGN((results[n],), operands[position])
        return map_leaves(
            lambda leaf: results[leaf.position] if type(leaf) is _Result else leaf, self.returned
        )


def record(
    body: Callable[..., Any], args: Any, kwargs: Any, *, apart: bool = False, closely: bool = False
) -> tuple[Recording, tuple[Any, ...]]:
    """Trace a call. Also gives its operands: the array arguments, then all that it captured.

    An array that is passed twice is one operand, unless `apart`.
    """
    arrays = [leaf for leaf in leaves((args, kwargs)) if is_array(leaf)]
    trace = Trace(common_framework(list(map(framework_of, arrays))), closely)
    outer, active.trace = active.trace, trace
    try:
        args, kwargs = map_leaves(
            lambda leaf: trace.lift(leaf, apart=apart) if is_array(leaf) else leaf, (args, kwargs)
        )
        trace.end_arguments()
        given = list(leaves((args, kwargs)))
        returned = body(*args, **kwargs)
        trace.check_captured()
        if list(map(id, given)) != list(map(id, leaves((args, kwargs)))):
            raise TracingError(
                "a fused function changed a list or a dict that it was given, which is only a copy; "
                "return the new value, or write into the array, as in x[...] = value"
            )
        results = {tracer: n for n, tracer in enumerate(trace.written.values())}

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, Tracer):
                return _Result(results.setdefault(trace.lift(leaf), len(results)))
            return int(leaf) if isinstance(leaf, Extent) else leaf

        returned = map_leaves(stand_in, returned)
        slots = tuple([tracer._read().number for tracer in results])
        entries = tuple(trace.entries)
        program = tape_program(entries, tuple([slot.form.input for slot in trace.inputs]), slots)
        return Recording(
            program, returned, tuple(trace.written), entries, trace.read_extents
        ), tuple(trace.operands)
    finally:
        active.trace = outer
        trace.close()


def _refuse_aliases(operands: Sequence[Any], written: int, program: Program) -> None:
    """The trace took its operands to be separate, so a write to one must not show in another."""
    check_writable(operands[written])
    view = borrow(operands[written])
    check_distinct_elements(view.layout)
    target = host.outline(view)
    for position, operand in enumerate(operands):
        if position != written and position in program.needed and is_array(operand):
            if np.shares_memory(target, host.outline(borrow(operand))):
                raise ArgumentError(
                    "a fused function writes to an array that shares memory with another of its operands; "
                    "pass one array, and take the views inside the function"
                )


class Fused:
    """A function made by `fuse`."""

    def __init__(self, body: Callable[..., Any]) -> None:
        self.body = body
        update_wrapper(self, body, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or active.trace:
            return self.body(*args, **kwargs)
        code = getattr(self.body, "__code__", None)
        recording, operands = record(
            self.body, args, kwargs, closely=bool(code) and code not in _vetted
        )
        if code:
            _vetted.add(code)
        return recording.run(operands)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return (
            partial(self.body, instance)
            if is_compiling()
            else Fused(MethodType(self.body, instance))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        module, name = (getattr(self, key, "") for key in ("__module__", "__qualname__"))
        with suppress(AttributeError, KeyError):
            if attrgetter(name)(sys.modules[module]) is self:
                # As a decorator we took its name, so this is where pickle can find it.
                self.body.__qualname__ = f"{name}.body"
        return fuse, (self.body,)

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """How a call with these arguments would run, as `Kernel.explain` tells it."""
        recording, operands = record(self.body, args, kwargs)
        return Inspection(site_of(recording.program), operands).explain()


def fuse(function: Callable[..., Any]) -> Fused:
    """Run a function of einfuse's operations in as few kernels as its data flow allows.

    The body runs on tracers at every call, so nothing that it reads can go stale. Arrays and floats
    that it captures become operands, and only a change in what it does compiles anything.

    >>> from einfuse import einsum
    >>> @fuse
    ... def energy(x, stiffness):
    ...     return 0.5 * einsum("ni,ij,nj->n", x, stiffness, x).sum()
    >>> float(energy(np.ones((4, 3)), np.eye(3)))
    6.0
    """
    if not callable(function):
        raise OperandError(f"fuse takes a function, not {type(function).__name__}")
    return function if isinstance(function, Fused) else Fused(function)
