"""Sizes that stay out of a Program, so that a change in one needs no new kernel."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np

from einfuse.errors import ShapeError
from einfuse.program.graph import Axis, Extents
from einfuse.program.indexing import read_integers

LARGEST_CONSTANT = 64
"""A larger integer in a shape is passed to the kernel, as the length of an array with no memory."""


class Extent:
    """The length of an axis of a traced array. It acts as an int, and says when it has been used as one."""

    __slots__ = ("_read", "array", "axis", "value")

    def __init__(self, array: object, axis: int, value: int, read: Callable[[], None]) -> None:
        self.array, self.axis, self.value, self._read = array, axis, value, read

    def __index__(self) -> int:
        self._read()
        return self.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.__index__(), dtype)

    def __repr__(self) -> str:
        return repr(self.__index__())


def _as_int(name: str) -> Callable[..., Any]:
    def method(self: Extent, *others: Any) -> Any:
        value, arguments = (
            self.__index__(),
            [x.__index__() if isinstance(x, Extent) else x for x in others],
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


def shape_operands(shape: Any, first: int, *, may_infer: bool = False) -> tuple[Extents, list[Any]]:
    """A shape for a formula, and the operands from position `first` on whose axes it names."""
    extents: list[int | Axis] = []
    operands: list[Any] = []
    for size in (
        shape
        if isinstance(shape, list | tuple)
        else [shape]
        if hasattr(shape, "__index__")
        else read_integers(shape, "a shape")
    ):
        if isinstance(size, Extent):
            operand, axis = size.array, size.axis
        elif type(size).__name__ == "SymInt":
            operand, axis = sys.modules["torch"].empty((), device="cpu").expand(size), 0
        else:
            (size,) = read_integers([size], "a shape")
            if size < -may_infer:
                raise ShapeError(f"a size cannot be negative, as {size} is")
            if size <= LARGEST_CONSTANT:
                extents.append(size)
                continue
            operand, axis = _of_length(size), 0
        extents.append(Axis(first + len(operands), axis))
        operands.append(operand)
    return tuple(extents), operands


@lru_cache(maxsize=256)
def _of_length(size: int) -> Any:
    if size > sys.maxsize:
        raise ShapeError(f"the size {size} is too large")
    return np.broadcast_to(False, size)
