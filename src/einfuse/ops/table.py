"""The table of operations, and how an entry is made.

An entry has its spellings, and a formula that builds its Program, from which its types, shapes and
derivatives all follow. A spelling is `name` for a function, `.name` for a method or an attribute, or
either after the one library that it is for:

    numpy:  torch:  standard:   with no prefix, all three, wherever the name exists
    operator:                   Python's own, with its reflected and in-place forms
    scipy:                      a ufunc of scipy.special
    lax:                        a primitive of JAX
    ef:                         a function of einfuse, or a method of its Tensor
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal

from einfuse.caches import budgeted
from einfuse.execute.site import Site, active
from einfuse.program.terms import Term

type Bound = tuple[Site, tuple[Any, ...]]
"""The site for a call's parameters, and the operands to give it."""
type Formula = Callable[..., Term | Sequence[Term]]
"""Takes the operands as terms, and then the parameters by name."""

_ARRAY_LIBRARIES = ("numpy", "torch", "standard")
_SIMPLE = frozenset([int, bool, float, str, type(None)])

OPERATIONS: dict[str, Operation] = {}


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    spelled: str
    bind: Callable[..., Bound]
    """Takes a call's arguments, but for `out`. Its signature and its docstring are the public ones."""
    role: Literal["value", "window", "view", "join", "update"] = "value"
    """A window is a view that picks by position. An update writes to its first operand."""
    takes_out: bool = False
    """Whether the libraries' `out=` and in-place forms just cast its result and store that."""
    can_fail: bool = False
    """Whether some values make it raise."""
    has_doubt: bool = False
    """Whether its formula has one more result: true if the library must redo the call, and may raise."""
    needs_regular: bool = False
    """Whether its first operand must be positive definite, when the library is tried."""
    site: Site | None = None
    arity: int = 0
    """If a call has so many operands and nothing else, `bind` would give that site."""
    gradient: Literal["flows", "stops", "unknown"] = "flows"
    """Where it is unknown, a call that needs one is left to the library."""
    instead: Callable[..., Any] | None = None
    """Given a call's arguments, its result if there is a better way than a kernel, or else None."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if trace := active.trace:
            return trace.call_ours(self, self, args, kwargs)
        if self.instead and (result := self.instead(*args, **kwargs)) is not None:
            return result
        out = kwargs.pop("out", None) if self.takes_out else None
        site, operands = self.bind(*args, **kwargs)
        return site(operands, operands[0] if self.role == "update" else out)

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)


def named(name: str) -> Operation:
    return OPERATIONS[name]


def spellings(library: str) -> Iterator[tuple[str, Operation]]:
    """Each name that a library has for an operation."""
    for entry in OPERATIONS.values():
        for spelling in entry.spelled.split():
            prefix, _, name = spelling.rpartition(":")
            if prefix == library or (not prefix and library in _ARRAY_LIBRARIES):
                yield name, entry


@budgeted(4096)
def site(formula: Formula, *, autocasts: bool = False, **parameters: Any) -> Site:
    """The same site each time, for a formula with these parameters."""

    def results(graph: Any, _: object) -> Sequence[Term]:
        found = formula(*graph.inputs, **parameters)
        return [found] if isinstance(found, Term) else found

    return Site(results, autocasts=autocasts, differentiates_writes=True)


def reader(spelled: str, **traits: Any) -> Callable[[Callable[..., Bound]], Operation]:
    """Enter an operation by the function that reads its arguments, and picks a formula for them."""

    def enter(bind: Callable[..., Bound]) -> Operation:
        entry = OPERATIONS[bind.__name__] = Operation(bind.__name__, spelled, bind, **traits)
        return entry

    return enter


def composite(
    spelled: str, *, autocasts: bool = False, **traits: Any
) -> Callable[[Formula], Operation]:
    """Enter an operation by its formula. The positional-only arguments are its operands."""

    def enter(formula: Formula) -> Operation:
        signature = inspect.signature(formula)
        kinds = [(name, parameter.kind) for name, parameter in signature.parameters.items()]
        count = sum(kind is inspect.Parameter.POSITIONAL_ONLY for _, kind in kinds)
        by_position = [
            name for name, kind in kinds if kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
        ]

        @wraps(formula)
        def bind(*args: Any, **kwargs: Any) -> Bound:
            if len(args) == count and not kwargs:
                return plain, args
            if not count <= len(args) <= count + len(by_position):
                signature.bind(*args, **kwargs)
            given = dict(**dict(zip(by_position, args[count:], strict=False)), **kwargs)
            parameters = {name: _hashable(value) for name, value in given.items()}
            return site(formula, autocasts=autocasts, **parameters), args[:count]

        plain = site(formula, autocasts=autocasts)
        is_direct = "role" not in traits
        return reader(spelled, site=plain if is_direct else None, arity=count, **traits)(bind)

    return enter


def _hashable(parameter: Any) -> Any:
    """Its value as it is now, with sequences and arrays as tuples."""
    if type(parameter) in _SIMPLE or isinstance(parameter, type):
        return parameter
    if active.trace and hasattr(parameter, "__dlpack__"):
        raise TypeError("an array is not a parameter that can be recorded")
    if hasattr(parameter, "__iter__") and getattr(parameter, "ndim", 1) != 0:
        return tuple(map(_hashable, parameter))
    if hasattr(parameter, "item"):
        return parameter.item()
    return operator.index(parameter) if hasattr(parameter, "__index__") else parameter
