"""Sizes as a body sees them while it is being frozen, so that the result can serve other sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from einfuse.tracing.script import Slot


class Extent:
    """The length of an axis. It acts as an int, and says when it has been used as one."""

    __slots__ = ("_read", "slot", "value")

    def __init__(self, slot: Slot, value: int, read: Callable[[], None]) -> None:
        self.slot, self.value, self._read = slot, value, read

    def __index__(self) -> int:
        self._read()
        return self.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.__index__(), dtype)

    def __repr__(self) -> str:
        return repr(self.__index__())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int


def _as_int(name: str) -> Callable[..., Any]:
    def method(self: Extent, *others: Any) -> Any:
        value, arguments = (
            self.__index__(),
            [operator.index(x) if type(x) is Extent else x for x in others],
        )
        if arguments and type(arguments[0]) in (float, complex):
            value = type(arguments[0])(value)
        return getattr(value, name)(*arguments)

    return method


_BINARY = "add sub mul truediv floordiv mod divmod pow lshift rshift and or xor".split()  # noqa: SIM905
_OTHERS = "eq ne lt le gt ge hash bool int float neg pos abs round floor ceil format".split()  # noqa: SIM905
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Extent, f"__{_name}__", _as_int(f"__{_name}__"))
Integral.register(Extent)
# This drops the cache that registering made stale. CPython crashes at exit if a small stack has to.
isinstance(None, Integral)
