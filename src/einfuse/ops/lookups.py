"""Operations that take arrays of indices."""

from __future__ import annotations

from typing import Any

from einfuse import dtypes
from einfuse.errors import DTypeError, ShapeError
from einfuse.ops.sizes import length_operand
from einfuse.ops.table import Bound, reader, site
from einfuse.program.terms import Term


@reader("ef:gather", can_fail=True)
def gather(source: Any, indices: Any) -> Bound:
    """`source[indices]`, along axis 0. An index that is negative, or too large, raises an IndexError.

    >>> gather([10, 20, 30], [[2, 0], [0, 0]])
    array([[30, 10],
           [10, 10]])
    """
    return site(_gathered), (source, indices)


def _gathered(source: Term, indices: Term) -> Term:
    if not source.rank:
        raise ShapeError("gather needs a source with at least one axis")
    return source.gathered(_as_indices(indices))


@reader("ef:scatter_add", can_fail=True)
def scatter_add(values: Any, indices: Any, size: int) -> Bound:
    """The adjoint of `gather`: `size` rows of zeros, with `values[i]` added to row `indices[i]`.

    The same thread count gives the same bits each time.

    >>> scatter_add([1, 2, 3], [2, 0, 2], size=4)
    array([2, 0, 4, 0])
    """
    return site(_scattered), (values, indices, length_operand(size))


def _scattered(values: Term, indices: Term, rows: Term) -> Term:
    if values.rank < indices.rank:
        raise ShapeError(
            f"the values have {values.rank} axes, fewer than the indices' {indices.rank}"
        )
    return values.scattered(_as_indices(indices), (*rows.shape, *values.shape[indices.rank :]))


def _as_indices(indices: Term) -> Term:
    if not indices.dtype.is_integer:
        raise DTypeError(f"indices must be integers, not {indices.dtype}")
    return indices if indices.dtype == dtypes.SIGNED[4] else indices.cast(dtypes.SIGNED[8])
