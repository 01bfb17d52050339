"""Makes the class of the stand-ins for a kind of array. It has the attributes that the array has."""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from einfuse import dtypes
from einfuse.memory.borrow import borrow, borrowers
from einfuse.ops.table import OPERATIONS, Operation, spellings
from einfuse.program.indexing import read_relayout
from einfuse.tracing.frames import comparison_in, is_spelled_out
from einfuse.tracing.spelling import Attribute, Method, Spelling
from einfuse.tracing.values import StandIn

if TYPE_CHECKING:
    from einfuse.tracing.dialect import Dialect

_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_ONE_WAY = "lt le gt ge eq ne neg pos abs invert getitem".split()  # noqa: SIM905
_ASKING = frozenset(
    "__bool__ __int__ __float__ __complex__ __index__ __round__ __trunc__ __floor__ __ceil__ "  # noqa: SIM905
    "__contains__ __divmod__ __rdivmod__ __reversed__ __repr__ __str__ __format__ __bytes__ "
    "__sizeof__ __copy__ __deepcopy__ __delitem__ __dlpack_device__".split()
)
_LENDING = frozenset(
    "__array__ __buffer__ __dlpack__ __array_interface__ __array_struct__ __arrow_c_array__ "  # noqa: SIM905
    "__cuda_array_interface__ __reduce__ __reduce_ex__ data_ptr ctypes unsafe_buffer_pointer".split()
)
_SLOTS = ("_recorder", "_real", "_now", "_link", "_role")
_MIRRORS = {"__lt__": ">", "__le__": ">=", "__gt__": "<", "__ge__": "<="}
_OPERATORS = dict(spellings("operator"))
_NO_KEYWORDS: dict[str, Any] = {}
_ITERATE = Spelling("iterating", list)
LEND = Spelling("lending its memory", lambda array: array, lends=True)


@cache
def stand_in_class(dialect: Dialect, kind: type) -> type[StandIn]:
    base = dialect.base_class(kind)
    slots = [*_SLOTS, *["__weakref__"] * (not base.__weakrefoffset__)]
    members: dict[str, Any] = {
        "__slots__": slots,
        "__module__": "einfuse",
        "_dialect": dialect,
        "__getattr__": _other_attribute,
    }
    if base is object:
        members["__class__"] = property(lambda _: kind)
    names, special = set(dialect.names(kind)), _ASKING | _LENDING | dialect.described
    for name in names:
        if name[0] != "_" or name in special:
            members[name] = _member(dialect, kind, name)
    members |= _operators(dialect, kind)
    if base is kind:
        members |= {name: _as_written(members[name], symbol) for name, symbol in _MIRRORS.items()}
    if hasattr(kind, "__iter__") or "__iter__" in names:
        members["__iter__"] = _rows if "__len__" in members else _items
    elif issubclass(kind, np.generic):
        # Or Python would iterate by indexing.
        members["__iter__"] = None
    if hasattr(kind, "__setitem__"):
        members["__setitem__"] = lambda self, key, source: self._recorder.assign(self, key, source)
    by_identity = None if kind.__hash__ is None else object.__hash__
    is_by_value = issubclass(kind, np.generic)
    members["__hash__"] = _method(Spelling("hash", hash)) if is_by_value else by_identity
    made: type[StandIn] = type(base)("StandIn", (StandIn, base), members | dialect.members(kind))
    borrowers[made] = lambda stand_in, copy: borrow(
        stand_in._recorder.call(LEND, (stand_in,), {}), copy
    )
    return made


def _as_written(compare: Callable[[Any, Any], Any], mirror: str) -> Callable[[Any, Any], Any]:
    """Python turns `array < subclass` round, and the order of the operands decides the result's layout."""

    def method(self: Any, other: Any) -> Any:
        is_base = type(other) is not type(self) and isinstance(self, type(other))
        if is_base and comparison_in(sys._getframe(1)) == mirror:
            return NotImplemented
        return compare(self, other)

    return method


def _rows(self: Any) -> Iterator[Any]:
    return map(self.__getitem__, range(len(self)))


def _items(self: StandIn) -> Iterator[Any]:
    """An array with no length has its own rules for this."""
    items: Iterable[Any] = self._recorder.call(_ITERATE, (self,), {})
    return iter(items)


def _member(dialect: Dialect, kind: type, name: str) -> Any:
    found = inspect.getattr_static(kind, name, None)
    is_attribute = inspect.isdatadescriptor(found) or name in dialect.attributes
    if (
        not is_attribute
        and found is not None
        and not (callable(found) or hasattr(found, "__get__"))
    ):
        return found
    function = Attribute(name) if is_attribute else Method(name)
    if name in dialect.described:
        member = _describer(function)
    else:
        member = _method(dialect.method_spelling(name, function, lends=name in _LENDING))
    if not is_attribute:
        return member
    setter = _method(Spelling(f"setting .{name}", setattr))
    return property(member, lambda self, value: setter(self, name, value))


def _describer(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: args[0]._recorder.describe(function, args, kwargs)


def _method(spelling: Spelling) -> Callable[..., Any]:
    return lambda *args, **kwargs: args[0]._recorder.call(spelling, args, kwargs)


def _operators(dialect: Dialect, kind: type) -> dict[str, Any]:
    def spelled(name: str, prefix: str = "") -> Spelling:
        function, entry = getattr(operator, f"__{prefix}{name}__"), _OPERATORS.get(name)
        is_ours = dialect.operators_are_ours and name != "getitem"
        return Spelling(
            f"__{prefix}{name}__" if name != "getitem" else "indexing",
            function,
            entry,
            bool(prefix),
            is_ours,
        )

    def forward(spelling: Spelling) -> Callable[..., Any]:
        if spelling.site and spelling.operation and spelling.operation.arity == 2:
            return lambda self, other: self._recorder.operate(spelling, self, other)
        return lambda *args: args[0]._recorder.call(spelling, args, _NO_KEYWORDS)

    def reflected(spelling: Spelling) -> Callable[..., Any]:
        return lambda self, other: self._recorder.call(spelling, (other, self), _NO_KEYWORDS)

    def in_place(plain: Spelling, writing: Spelling) -> Callable[..., Any]:
        """Where arrays never change it rebinds, except on the temporaries that `ef.zeros` makes."""
        return lambda *args: args[0]._recorder.call(
            writing if args[0]._role == "temporary" else plain, args, _NO_KEYWORDS
        )

    found = {}
    for name in (*_BINARY, *_ONE_WAY):
        plain = spelled(name)
        if hasattr(kind, f"__{name}__") or not dialect.has_arithmetic:
            found[f"__{name}__"] = forward(plain)
        if name in _BINARY and f"__{name}__" in found:
            found[f"__r{name}__"] = reflected(plain)
            if not dialect.is_mutable:
                found[f"__i{name}__"] = in_place(plain, spelled(name, "i"))
            elif hasattr(kind, f"__i{name}__"):
                found[f"__i{name}__"] = forward(spelled(name, "i"))
    return found


def _other_attribute(self: StandIn, name: str) -> Any:
    """One that the array's class does not have."""
    if name in _SLOTS:
        raise AttributeError(name)
    if name in _EXTENSIONS and is_spelled_out(sys._getframe(1)):
        self._recorder.has_recorded = True
        return MethodType(_EXTENSIONS[name], self)
    if not hasattr(self._recorder.shell(self), name):
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
    if name in self._dialect.described:
        return _describer(Attribute(name))(self)
    return self._recorder.call(
        Spelling(f".{name}", Attribute(name), lends=name[0] == "_"), (self,), {}
    )


# A Tensor's methods work on any stand-in, but only when written out, so `hasattr` tells the truth.


def _ours(operation: Operation, self: StandIn, *args: Any, **kwargs: Any) -> Any:
    return self._recorder.call_ours(operation, operation, (self, *args), kwargs)


def astype(self: Any, dtype: Any, *, copy: bool = True) -> Any:
    is_same = dtypes.parse(dtype, dtypes.STORABLE) == dtypes.parse(self.dtype, dtypes.STORABLE)
    return self if is_same and not copy else _ours(OPERATIONS["astype"], self, dtype)


def _copy_from(self: Any, source: Any) -> Any:
    self[...] = source
    return self


def _relayout(self: Any, source: str, target: str) -> Any:
    return getattr(self, "permute", self.transpose)(*read_relayout(source, target, self.ndim))


_EXTENSIONS: dict[str, Callable[..., Any]] = {
    "astype": astype,
    "copy_": _copy_from,
    "fill_": _copy_from,
    "relayout": _relayout,
    **{name: partial(_ours, OPERATIONS[name]) for name in ("detach", "sum", "mean", "max")},
}
