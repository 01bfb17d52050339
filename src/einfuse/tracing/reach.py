"""Finds what a body can get at, other than through its stand-ins.

Code can follow only the attributes and globals whose names it spells, so the walk follows only those.
It does not enter the code of Python's or an array library's own modules, which keep no arrays of users.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from mmap import mmap
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from einfuse.tracing.dialect import dialect_of
from einfuse.tracing.values import StandIn

MOST_OBJECTS = 20_000

NUMBERS = frozenset([int, float, complex, bool, str, bytes])
_BARREN = NUMBERS | {type(None), range, slice, CodeType, np.ufunc, type(...)}
_BUFFERS = frozenset([bytearray, memoryview, mmap])
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {
    "numpy",
    "scipy",
    "torch",
    "jax",
    "jaxlib",
    "cupy",
    "einfuse",
}
_ANY_NAME = frozenset(["getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"])


class Reach:
    def __init__(self, roots: Iterable[object]) -> None:
        self.objects: dict[int, Any] = {}
        """By identity; without arrays, numbers and text."""
        self.arrays: list[Any] = []
        self.names = {"__wrapped__"}
        self.numbers: list[object] = []
        """With text. Those that are named, or held by something small."""
        self.namespaces: dict[int, Mapping[str, Any]] = {}
        self._waiting = list(roots)
        while self._waiting and len(self.objects) < MOST_OBJECTS:
            item = self._waiting.pop()
            if (kind := type(item)) in _BARREN:
                self.numbers.append(item)
            elif id(item) not in self.objects and not issubclass(kind, StandIn):
                self.objects[id(item)] = item
                self._enter(item, kind)
        self.is_whole = not self._waiting

    def _enter(self, item: Any, kind: type) -> None:
        if kind is FunctionType:
            self._enter_function(item)
        elif kind is ModuleType:
            if not _is_library(item.__name__):
                self._search(vars(item))
        elif kind is BuiltinFunctionType:
            self._waiting.append(item.__self__)
        elif isinstance(item, type):
            self._enter_class(item)
        elif kind in _BUFFERS or (dialect_of(item) and getattr(item, "dtype", None) != "O"):
            self.arrays.append(item)
        elif isinstance(item, np.ndarray):
            self._waiting += item.flat
        elif kind.__dictoffset__ and not isinstance(item, dict | list | tuple | partial):
            self._search(vars(item), whole=hasattr(kind, "__getattr__"))
            self._waiting += [kind, *[getattr(item, name, None) for name in slots_of(kind)]]
        elif not _BARREN.issuperset(map(type, held := gc.get_referents(item))) or len(held) < 64:
            self._waiting += held

    def _enter_function(self, function: FunctionType) -> None:
        self._waiting += function.__closure__ or ()
        self._waiting += vars(function).values()
        if not _is_library(function.__globals__.get("__name__", "")):
            self._waiting += [*(function.__defaults__ or ()), function.__kwdefaults__]
            if new := _names_in(function.__code__) - self.names:
                self.names |= new
                for namespace in self.namespaces.values():
                    self._follow(namespace, new)
            self._search(function.__globals__)

    def _enter_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not _is_library(base.__module__) and id(base) not in self.namespaces:
                self._follow(namespace := vars(base), self.names)
                self.namespaces[id(base)] = namespace
                # Python, or a library's base class, calls these without the body's naming them.
                called = [name for name in namespace if name[:2] == "__" or name == "forward"]
                self._waiting += [namespace[name] for name in called if callable(namespace[name])]

    def _search(self, namespace: Mapping[str, Any], *, whole: bool = False) -> None:
        if whole:
            self._waiting += namespace.values()
        elif id(namespace) not in self.namespaces:
            self.namespaces[id(namespace)] = namespace
            self._follow(namespace, self.names)

    def _follow(self, namespace: Mapping[str, Any], names: set[str] | frozenset[str]) -> None:
        if _ANY_NAME.isdisjoint(names) or "__builtins__" in namespace:
            self._waiting += [namespace[name] for name in namespace.keys() & names]
        else:
            self._waiting += namespace.values()


_simple: WeakKeyDictionary[FunctionType, tuple[list[Any], Reach]] = WeakKeyDictionary()
"""For a body that reaches nothing but libraries and numbers: what its globals were, and that reach."""


def reach_of(roots: Sequence[object]) -> Reach:
    body = roots[0]
    if len(roots) > 1 or type(body) is not FunctionType or body.__closure__:
        return Reach(roots)
    named = list(map(body.__globals__.get, _names_in(body.__code__)))
    if (known := _simple.get(body)) and all(map(is_, named, known[0])):
        return known[1]
    reach = Reach(roots)
    others = [x for x in reach.objects.values() if x is not body]
    if all(type(x) is ModuleType and _is_library(x.__name__) for x in others):
        reach.objects, reach.namespaces = {id(x): x for x in others}, {}
        _simple[body] = named, reach
    return reach


@lru_cache(maxsize=1024)
def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> frozenset[str]:
    """With its text, which may be a name for `getattr` or a key of `globals()`."""
    inner = [_names_in(constant) for constant in code.co_consts if type(constant) is CodeType]
    text = [
        constant for constant in code.co_consts if type(constant) is str and constant.isidentifier()
    ]
    return frozenset(code.co_names).union(text, *inner)


def slots_of(kind: type) -> list[str]:
    bases = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [
        name
        for base in bases
        for name, member in base.items()
        if type(member) is MemberDescriptorType
    ]
