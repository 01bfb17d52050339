"""Operations that take arrays of indices."""

from __future__ import annotations

from typing import Any

from einfuse import dtypes
from einfuse.errors import DTypeError, IndexingError, ShapeError
from einfuse.ops.sizes import length_of, length_operand
from einfuse.ops.table import Bound, composite, reader, site
from einfuse.program.graph import EVERYTHING
from einfuse.program.indexing import read_axes
from einfuse.program.terms import Term

_WHOLE = slice(None)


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


@reader("", can_fail=True)
def index(x: Any, key: Any, /) -> Bound:
    """Indexing with arrays of integers on neighbouring axes, and whole slices on the rest."""
    entries = list(key) if type(key) is tuple else [key]
    places = [n for n, entry in enumerate(entries) if hasattr(entry, "ndim")]
    others = [entry for entry in entries if not hasattr(entry, "ndim")]
    is_whole = (
        all([entry == _WHOLE or entry is ... for entry in others])
        and ... not in others[: places[0] if places else 0]
    )
    if (
        not places
        or len(places) > 2
        or places[-1] - places[0] >= len(places)
        or not is_whole
        or len(entries) > x.ndim
        or 0 in x.shape
    ):
        raise IndexingError("this index is not recorded")
    return site(_indexed, axis=places[0]), (x, *[entries[n] for n in places])


def _indexed(x: Term, *indices: Term, axis: int) -> Term:
    count, rest = len(indices), x.labels[axis + len(indices) :]
    front, rows = x.permuted([*range(axis, axis + count), *range(axis), *rest]), _signed(indices[0])
    if count == 2:
        rows, columns = (_from_start(own, x, axis + n) for n, own in enumerate(indices))
        width = length_of(x, [axis + 1], columns.dtype)
        # A bad column must not pass for one of the next row.
        is_inside = columns.less(width).bitwise_and(columns.less(0).bitwise_invert())
        rows = is_inside.where(rows * width + columns, -1)
        front = front.reshaped((-1, *front.shape[2:]))
    found = front.gathered(rows, wraps=count == 1)
    leading = range(rows.rank, rows.rank + axis)
    return (
        found.permuted([*leading, *range(rows.rank), *range(rows.rank + axis, found.rank)])
        if axis
        else found
    )


def _signed(indices: Term) -> Term:
    if indices.dtype.kind != "int":
        raise DTypeError(f"indices of {indices.dtype} are not recorded")
    return _as_indices(indices)


def _from_start(indices: Term, x: Term, axis: int) -> Term:
    """One that is too negative stays so."""
    indices = _signed(indices).cast(dtypes.SIGNED[8])
    return indices.less(0).where(indices + length_of(x, [axis], indices.dtype), indices)


@composite("numpy:take standard:take", can_fail=True)
def take(x: Term, indices: Term, /, axis: int | None = None) -> Term:
    if axis is None:
        return _indexed(x.reshaped((-1,)), indices, axis=0)
    return _indexed(x, indices, axis=read_axes([axis], x.rank)[0])


@reader("numpy:take_along_axis standard:take_along_axis", can_fail=True)
def take_along_axis(x: Any, indices: Any, /, axis: int = -1) -> Bound:
    if x.ndim != indices.ndim or axis not in (-1, x.ndim - 1) or x.shape[:-1] != indices.shape[:-1]:
        raise ShapeError("only a choice along the last axis, with no broadcasting, is recorded")
    return site(_along_last), (x, indices)


def _along_last(x: Term, indices: Term) -> Term:
    return x.gathered(_signed(indices), x.rank - 1, wraps=True)


@reader("numpy:add.at", role="update", can_fail=True)
def add_at(target: Any, indices: Any, values: Any, /) -> Bound:
    return site(_added_at), (target, indices, values)


def _added_at(target: Term, indices: Term, values: Term) -> Term:
    if not target.rank or target.graph.common_type([target, values]) != target.dtype:
        raise DTypeError("an addition in a wider type than the target's is not recorded")
    spread = values.cast(target.dtype).fitted((*indices.shape, *target.shape[1:]), rigid=True)
    return target + spread.scattered(_signed(indices), target.shape, wraps=True)


@reader("", role="update")
def masked_fill(target: Any, mask: Any, value: Any, /) -> Bound:
    """An assignment of one number under a mask."""
    if tuple(mask.shape) != tuple(target.shape[: mask.ndim]) or getattr(value, "ndim", 0) != 0:
        raise ShapeError("this assignment under a mask is not recorded")
    return site(_filled_under), (target, mask, value)


def _filled_under(target: Term, mask: Term, value: Term) -> Term:
    if mask.dtype != dtypes.BOOL or target.graph.common_type([target, value]) != target.dtype:
        raise DTypeError("this assignment is not recorded")
    return mask.sliced((*[EVERYTHING] * mask.rank, *[None] * (target.rank - mask.rank))).where(
        value, target
    )


def _as_indices(indices: Term) -> Term:
    if not indices.dtype.is_integer:
        raise DTypeError(f"indices must be integers, not {indices.dtype}")
    return indices if indices.dtype == dtypes.SIGNED[4] else indices.cast(dtypes.SIGNED[8])
