"""NumPy's rules for basic indices, axes and shapes, as arithmetic on shapes alone."""

from __future__ import annotations

import operator
import reprlib
from contextlib import suppress
from functools import lru_cache
from typing import Any

from einfuse.errors import IndexingError, OperandError, ShapeError
from einfuse.program.graph import EVERYTHING, Span, Window
from einfuse.program.notation import MAX_RANK
from einfuse.program.shapes import Shape, reshaped


def read_window(key: Any, rank: int) -> Window:
    """A basic index, with its ellipsis written out."""
    return _unfolded(tuple(map(_entry, key)) if isinstance(key, tuple) else (_entry(key),), rank)


def _entry(entry: Any) -> Any:
    if type(entry) is int or entry is None or entry is ...:
        return entry
    with suppress(TypeError):
        if type(entry) is slice:
            span = Span(
                *[
                    n if n is None else operator.index(n)
                    for n in (entry.start, entry.stop, entry.step)
                ]
            )
            if span.step != 0:
                return span
        elif not getattr(entry, "ndim", 0) and "bool" not in str(
            getattr(entry, "dtype", type(entry))
        ):
            return operator.index(entry)
    raise IndexingError(
        f"{reprlib.repr(entry)} is not a basic index: an integer, a slice of integers with a step other "
        "than 0, None or ...; ef.gather takes arrays of indices"
    )


@lru_cache(maxsize=4096)
def _unfolded(entries: tuple[Any, ...], rank: int) -> Window:
    used = sum(entry is not None and entry is not ... for entry in entries)
    if entries.count(...) > 1:
        raise IndexingError("an index can have only one ellipsis")
    if used > rank:
        raise IndexingError(f"the index is for {used} axes, but there are {rank}")
    gap = entries.index(...) if ... in entries else len(entries)
    window = (*entries[:gap], *[EVERYTHING] * (rank - used), *entries[gap + 1 :])
    if sum(not isinstance(entry, int) for entry in window) > MAX_RANK:
        raise IndexingError(f"the index makes too many axes; the limit is {MAX_RANK}")
    return window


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


def read_transpose(arguments: tuple[Any, ...], rank: int) -> tuple[int, ...]:
    """The arguments of NumPy's `.transpose`: the axes, a sequence of them, or nothing."""
    return read_permutation(arguments[0] if len(arguments) == 1 else arguments or None, rank)


def read_reshape(requested: Any, shape: Shape) -> Shape:
    """A shape with as many elements as `shape`, with a -1 in it worked out."""
    return read_shape(reshaped(read_integers(requested, "a shape"), shape))


def read_relayout(source: str, target: str, rank: int) -> tuple[int, ...]:
    """The order of axes that takes one naming of them to another."""
    if not len(set(source)) == len(source) == rank or sorted(source) != sorted(target):
        raise ShapeError(
            f"{source!r} and {target!r} must each name the {rank} axes once, with the same letters"
        )
    return tuple([source.index(name) for name in target])
