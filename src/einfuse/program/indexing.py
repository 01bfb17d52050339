"""NumPy's rules for basic indices, axes and shapes, as arithmetic on shapes alone."""

from __future__ import annotations

import operator
import reprlib
from typing import Any

from einfuse.errors import IndexingError, OperandError, ShapeError
from einfuse.program.graph import Span, Window
from einfuse.program.notation import MAX_RANK
from einfuse.program.shapes import Shape, reshaped

Pick = int | range | None
"""What an index does with the next axis: picks an element or some elements, or first adds an axis."""


def read_index(key: Any, shape: Shape) -> list[Pick]:
    """A basic index with its ellipsis written out, and its positions checked and made positive."""
    axes = iter(enumerate(shape))
    return [None if entry is None else _pick(entry, *next(axes)) for entry in _entries(key, shape)]


def _entries(key: Any, shape: Shape) -> list[Any]:
    entries = list(key) if isinstance(key, tuple) else [key]
    gaps = [n for n, entry in enumerate(entries) if entry is ...]
    used = sum(entry is not None and entry is not ... for entry in entries)
    if len(gaps) > 1:
        raise IndexingError("an index can have only one ellipsis")
    if used > len(shape):
        raise IndexingError(f"the index is for {used} axes, but the shape is {shape}")
    if len(shape) + sum(entry is None for entry in entries) > MAX_RANK + sum(
        hasattr(entry, "__index__") for entry in entries
    ):
        raise IndexingError(f"the index makes too many axes; the limit is {MAX_RANK}")
    gap = gaps[0] if gaps else len(entries)
    entries[gap : gap + 1] = [slice(None)] * (len(shape) - used)
    return entries


def read_window(key: Any, shape: Shape) -> Window:
    """A basic index as a Program holds it, which does not depend on the shape that checks it."""
    picks, entries = read_index(key, shape), _entries(key, shape)
    return tuple(
        Span(*(None if n is None else operator.index(n) for n in (e.start, e.stop, e.step)))
        if isinstance(pick, range)
        else (None if e is None else operator.index(e))
        for pick, e in zip(picks, entries, strict=True)
    )


def _pick(entry: Any, axis: int, extent: int) -> int | range:
    try:
        if getattr(entry, "ndim", 0) or "bool" in str(getattr(entry, "dtype", type(entry))):
            raise TypeError
        return range(extent)[entry]  # type: ignore[no-any-return]
    except IndexError:
        raise IndexingError(
            f"index {entry} is out of range for axis {axis} of size {extent}"
        ) from None
    except (TypeError, ValueError):
        raise IndexingError(
            f"{reprlib.repr(entry)} is not a basic index: an integer, a slice of integers with a "
            "step other than 0, None or ..."
        ) from None


def read_integers(values: Any, subject: str) -> tuple[int, ...]:
    """One integer, or a sequence of them."""
    try:
        return (
            tuple(map(operator.index, values))
            if _is_sequence(values)
            else (operator.index(values),)
        )
    except TypeError:
        raise OperandError(f"{subject} must be integers, not {reprlib.repr(values)}") from None


def _is_sequence(values: Any) -> bool:
    return hasattr(values, "__iter__") and getattr(values, "ndim", 1) != 0


def read_shape(shape: Any) -> Shape:
    extents = read_integers(shape, "a shape")
    if len(extents) > MAX_RANK:
        raise ShapeError(f"the shape has {len(extents)} axes; the limit is {MAX_RANK}")
    if min(extents, default=0) < 0:
        raise ShapeError(f"the shape {extents} has a negative size")
    return extents


def read_axes(axes: Any, rank: int) -> tuple[int, ...]:
    given = read_integers(axes, "axes")
    if not all(-rank <= axis < rank for axis in given):
        raise IndexingError(f"the axes {given} are not all in range for {rank} dimensions")
    found = tuple(axis % rank for axis in given)
    if len(set(found)) < len(found):
        raise ShapeError(f"the axes {given} repeat")
    return found


def read_permutation(axes: Any, rank: int) -> tuple[int, ...]:
    """All the axes in some order; by default, reversed."""
    found = tuple(range(rank))[::-1] if axes is None else read_axes(axes, rank)
    if len(found) != rank:
        raise ShapeError(f"the axes {found} do not name each of {rank} dimensions once")
    return found


def read_reshape(requested: Any, shape: Shape) -> Shape:
    """A shape with as many elements as `shape`, with a -1 in it worked out."""
    return read_shape(reshaped(read_integers(requested, "a shape"), shape))
