"""Kinds of array. NumPy's is here; the others are loaded by name once their arrays are seen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib import import_module
from operator import itemgetter
from typing import Any

import numpy as np

from einfuse import dtypes
from einfuse.dtypes import DType
from einfuse.errors import ArgumentError, OperandError, ReadOnlyError
from einfuse.memory import ndarray
from einfuse.planning.signature import Layout

Number = bool | int | float | complex
NUMBER_TYPES = (bool, int, float, complex)

_ADAPTERS = {("torch", "Tensor"): "einfuse.frameworks.torch"}
"""For the module and name of an array class, the module that defines its `FRAMEWORK`."""


class Framework:
    """How to read, promote and allocate one kind of array. This one is NumPy."""

    name = "NumPy"

    def readable(self, operand: Any, subject: str) -> Any:
        """The operand as an array that the launcher can read. `subject` names it in errors."""
        if type(operand) is not np.ndarray:
            if isinstance(operand, np.ma.MaskedArray) and np.ma.is_masked(operand):
                raise ArgumentError(
                    f"{subject} has masked elements; fill them first, with .filled()"
                )
            try:
                operand = np.asarray(operand)
            except ValueError as error:
                raise ArgumentError(f"{subject} is not an array: {error}") from None
        dtype = dtypes.named(dtypes.numpy_name(operand.dtype), subject)
        return operand if operand.dtype.isnative else operand.astype(dtype.numpy)

    def writable(self, out: Any) -> Any:
        """`out` as an array that the launcher can read, which shares its memory."""
        if not isinstance(out, np.ndarray):
            raise OperandError(f"out must be an array, not {type(out).__name__}")
        if not out.flags.writeable:
            raise ReadOnlyError("out is read-only")
        if isinstance(out, np.ma.MaskedArray) and np.ma.is_masked(out):
            raise ArgumentError("out has masked elements, which would hide the result")
        dtypes.named(dtypes.numpy_name(out.dtype), "out")
        return np.asarray(out)

    def layout(self, array: Any) -> Layout:
        return Layout(dtypes.BY_NAME[dtypes.numpy_name(array.dtype)], array.shape, array.strides)

    def promote(self, arrays: Sequence[tuple[DType, int]], numbers: Sequence[Number]) -> DType:
        """The common type of some arrays, given as types and ranks, and some Python numbers."""
        kinds = sorted({dtype for dtype, _ in arrays})
        if dtypes.BFLOAT16 not in kinds:
            common = np.result_type(*(dtype.numpy for dtype in kinds), *numbers)
            return dtypes.named(dtypes.numpy_name(common), "the result")
        # NumPy has no rule for bfloat16, so it goes as float16 does, and the two make float32.
        stand_ins = [(dtypes.FLOAT16 if dtype == dtypes.BFLOAT16 else dtype, 1) for dtype in kinds]
        promoted = self.promote(stand_ins, numbers)
        if promoted != dtypes.FLOAT16:
            return promoted
        return dtypes.FLOAT32 if dtypes.FLOAT16 in kinds else dtypes.BFLOAT16

    def preparer(self, result: Layout | None) -> Callable[[Any, Any], Any] | None:
        """A record's `prepare`, for a new result with this layout, or for `out`."""
        return None if result is None else ndarray.allocator(result)

    def finisher(self, result: Layout) -> Callable[[Any], Any] | None:
        """A record's `finish`, for a new result."""
        return None if result.shape else itemgetter(())


NUMPY = Framework()


@lru_cache(maxsize=256)
def framework_of(kind: type) -> Framework:
    for base in kind.__mro__:
        if adapter := _ADAPTERS.get((base.__module__, base.__name__)):
            framework: Framework = import_module(adapter).FRAMEWORK
            return framework
    return NUMPY


def common_framework(operands: Sequence[Any]) -> Framework:
    """NumPy operands go along with any one other kind."""
    others = {framework_of(type(operand)) for operand in operands} - {NUMPY}
    if len(others) > 1:
        names = " and ".join(sorted(framework.name for framework in others))
        raise OperandError(f"one call cannot mix {names} arrays; convert one kind to the other")
    return others.pop() if others else NUMPY
