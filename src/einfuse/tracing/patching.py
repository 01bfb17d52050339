"""Puts arrays in the places where a body has left stand-ins."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from operator import is_
from types import CellType
from typing import Any

import numpy as np

from einfuse.tracing.nesting import is_plain_tuple, rebuilt
from einfuse.tracing.reach import NUMBERS, Reach, slots_of
from einfuse.tracing.values import StandIn


class Patcher:
    def __init__(self, originals: dict[int, Any]) -> None:
        """`originals` has the caller's own container, for the identity of each copy that the body got."""
        self.originals = originals
        self._seen: set[int] = set()

    def replaced(self, item: Any) -> Any:
        """A tuple is built again. Any other container is mended where it is."""
        kind = type(item)
        if issubclass(kind, StandIn):
            return item if item._real is None else item._real
        if kind is np.ndarray:
            return _lender(item) if type(item.base) is memoryview else item
        if kind in NUMBERS or id(item) in self.originals:
            return self.originals.get(id(item), item)
        if is_plain_tuple(item):
            items = list(map(self.replaced, item))
            return item if all(map(is_, items, item)) else rebuilt(item, items)
        if issubclass(kind, list | dict | deque) and id(item) not in self._seen:
            self._seen.add(id(item))
            is_dict = issubclass(kind, dict)
            if not NUMBERS.issuperset(map(type, item.values() if is_dict else item)):
                self._mend(item, list(item) if is_dict else range(len(item)))
        return item

    def patch(self, reach: Reach) -> None:
        for namespace in reach.namespaces.values():
            if type(namespace) is dict:
                self._mend(
                    namespace,
                    namespace.keys() & reach.names
                    if "__builtins__" in namespace
                    else list(namespace),
                )
        for item in reach.objects.values():
            kind = type(item)
            if kind is CellType:
                self._mend_attributes(item, ["cell_contents"])
            elif issubclass(kind, list | dict | deque):
                self.replaced(item)
            elif isinstance(item, type):
                self._mend_attributes(
                    item, vars(item).keys() & reach.names if id(item) in reach.namespaces else ()
                )
            else:
                self._mend_attributes(item, slots_of(kind))
                if kind.__dictoffset__ and hasattr(kind, "__getattr__"):
                    self.replaced(vars(item))

    def _mend(self, container: Any, keys: Iterable[Any]) -> None:
        for key in keys:
            if (new := self.replaced(old := container[key])) is not old:
                container[key] = new

    def _mend_attributes(self, item: Any, names: Iterable[str]) -> None:
        for name in names:
            # A slot or a cell may be empty.
            with suppress(AttributeError, ValueError):
                if (new := self.replaced(old := getattr(item, name))) is not old:
                    (type if isinstance(item, type) else object).__setattr__(item, name, new)


def _lender(array: Any) -> Any:
    """`np.asarray` gives an array itself, but for a stand-in it makes a new one over the same buffer."""
    for holder in gc.get_referents(array.base.obj):
        if isinstance(holder, StandIn) and type(real := holder._real) is np.ndarray:
            mine, theirs = array.__array_interface__, real.__array_interface__
            return real if mine == theirs else array
    return array
