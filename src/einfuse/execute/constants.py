"""Operands with no kind, device or precision of their own: Python numbers and sparse constants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from einfuse import dtypes
from einfuse.caches import budgeted, charge_again_when_dropped
from einfuse.errors import NumberError, ShapeError
from einfuse.program import graph
from einfuse.program.graph import Input, Program
from einfuse.program.pattern import Pattern

MAX_NON_ZEROS, MAX_SPARSE_ELEMENTS = 1 << 18, 1 << 24
_FITS_ANY_TYPE = 127
_NUMBER_TYPES = {
    bool: dtypes.BOOL,
    int: dtypes.SIGNED[8],
    float: dtypes.FLOAT64,
    complex: dtypes.COMPLEX128,
}
NUMBER_INPUTS = {kind: Input(dtype, 0, weak=True) for kind, dtype in _NUMBER_TYPES.items()}
_UNSIGNED_NUMBER = Input(dtypes.UNSIGNED[8], 0, weak=True)


class Sparse:
    """A constant whose zeros are structural. Make one with `sparse`."""

    known: ClassVar[WeakValueDictionary[str, Sparse]] = WeakValueDictionary()
    """By digest, for tracers that can carry only text."""

    def __init__(self, values: NDArray[Any]) -> None:
        widest = {"b": "bool", "i": "int64", "u": "int64", "c": "complex128"}
        dtype = dtypes.BY_NAME[widest.get(values.dtype.kind, "float64")]
        if values.dtype.kind == "u" and values.max(initial=0) >= 1 << 63:
            dtype = dtypes.UNSIGNED[8]
        if values.size > MAX_SPARSE_ELEMENTS or np.count_nonzero(values) > MAX_NON_ZEROS:
            raise ShapeError(
                f"a sparse constant can have {MAX_SPARSE_ELEMENTS:,} elements, and {MAX_NON_ZEROS:,} "
                "that are not zero"
            )
        data = values.astype(dtype.numpy).tobytes()
        self.dense = np.frombuffer(data, dtype.numpy).reshape(values.shape)
        pattern = Pattern.of_array(self.dense, dtype)
        self.input = Input(dtype, values.ndim, weak=True, pattern=pattern)
        self.digest = pattern.digest
        self.extremes = [int(f(values, initial=0)) for f in (np.min, np.max) if dtype.is_integer]
        # The first with this digest is kept for as long as any other needs it to be found.
        self._first = self.known.get(self.digest)
        if self.known.setdefault(self.digest, self) is self:
            charge_again_when_dropped(self, len(pattern.data))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.dense.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.dense, dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sparse, (self.dense,)

    def __repr__(self) -> str:
        return f"sparse(shape={self.shape}, non_zeros={np.count_nonzero(self.dense)})"


TYPES = frozenset([*NUMBER_INPUTS, Sparse])


def is_constant(operand: object) -> bool:
    return type(operand) in TYPES


def constant_input(operand: Any) -> Input:
    if type(operand) is int and 1 << 63 <= operand < 1 << 64:
        return _UNSIGNED_NUMBER
    return NUMBER_INPUTS.get(type(operand)) or operand.input


def constant_array(operand: Any) -> NDArray[Any]:
    if isinstance(operand, Sparse):
        return operand.dense
    try:
        array = np.array(operand)
        return array.astype(float) if array.dtype == object else array
    except OverflowError:
        raise NumberError("an integer operand is too large for any type") from None


def may_not_fit(operand: Any) -> bool:
    return not 0 <= operand <= _FITS_ANY_TYPE if type(operand) is int else type(operand) is Sparse


def fits_no_type(operand: Any) -> bool:
    return type(operand) is int and not -(1 << 63) <= operand < 1 << 64


def check_integers(program: Program, operands: Sequence[Any], promotion: dtypes.Promotion) -> None:
    """An integer with no type of its own must fit the one that it is to take, unless it may wrap."""
    for position, dtype in _integer_uses(program, promotion):
        operand, (low, high) = operands[position], dtype.bounds
        for number in [operand] if type(operand) is int else getattr(operand, "extremes", ()):
            if not low <= number <= high:
                raise NumberError(f"the number {number} does not fit in {dtype}")


@budgeted(1024)
def _integer_uses(program: Program, promotion: dtypes.Promotion) -> list[tuple[int, dtypes.DType]]:
    uses = []
    for node in program.nodes:
        types, wraps = (node.dtype,) * len(node.operands), False
        if isinstance(node, graph.Pointwise):
            types, wraps = node.types, promotion.wraps_numbers(node.operation)
        for operand, dtype in zip(node.operands, types, strict=True):
            source = program.nodes[operand]
            if (
                isinstance(source, Input)
                and source.weak
                and source.dtype.is_integer
                and dtype.is_integer
            ):
                # Past 64 bits it is held as a float, which cannot wrap.
                uses.append((operand, promotion.of_number(source.dtype) if wraps else dtype))
    return uses
