"""Operations that join arrays."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from math import prod
from typing import Any

from einfuse.errors import ArgumentError, ShapeError
from einfuse.execute.frameworks import framework_of, shape_of
from einfuse.ops.table import Bound, reader, site
from einfuse.program.graph import EVERYTHING, Span
from einfuse.program.indexing import read_axes, read_integers
from einfuse.program.terms import Term

FEW_BLOCKS, FEW_INTERLEAVED = 3, 16
"""Past so many pieces, along the first axis or another, their number is likely to change."""


def _by_their_library(arrays: Any, /, axis: Any = 0, *, stacks: bool) -> Any:
    """Copying piece by piece is as fast for many, and compiles nothing for each new number of them."""
    few = FEW_INTERLEAVED if axis else FEW_BLOCKS
    if type(arrays) in (list, tuple) and len(arrays) > few and type(axis) is int:
        if len({(type(x), getattr(x, "dtype", None)) for x in arrays}) == 1:
            # The kernel's own checks will say what is wrong.
            with suppress(ValueError, IndexError, TypeError, RuntimeError):
                return framework_of(arrays[0]).joined(arrays, axis, stacks)
    return None


@reader(
    "concat concatenate torch:cat ef:concat lax:concatenate",
    role="join",
    instead=partial(_by_their_library, stacks=False),
)
def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Bound:
    """Join arrays along an axis that they have. With `axis=None` they are flattened first."""
    shapes = list(map(shape_of, arrays := _some(arrays)))
    if axis is None:
        sizes = [operator.index(prod(shape)) for shape in shapes]
        return site(_flattened, sizes=tuple(sizes)), arrays
    (axis,) = read_axes([axis], min(map(len, shapes)))
    sizes = [operator.index(shape[axis]) for shape in shapes]
    return site(joined, axis=axis, sizes=tuple(sizes)), arrays


@reader("stack ef:stack lax:stack", role="join", instead=partial(_by_their_library, stacks=True))
def stack(arrays: Sequence[Any], /, axis: int = 0) -> Bound:
    """Join arrays of one shape along a new axis."""
    return site(joined, axis=read_integers([axis], "axis")[0], sizes=None), _some(arrays)


@reader("hstack", role="join")
def hstack(arrays: Sequence[Any], /) -> Bound:
    return concat.bind(arrays, min(_some(arrays)[0].ndim - 1, 1))


@reader("vstack", role="join")
def vstack(arrays: Sequence[Any], /) -> Bound:
    return (stack if _some(arrays)[0].ndim == 1 else concat).bind(arrays)


@reader("column_stack", role="join")
def column_stack(arrays: Sequence[Any], /) -> Bound:
    return (stack if _some(arrays)[0].ndim == 1 else concat).bind(arrays, 1)


def _some(arrays: Sequence[Any]) -> tuple[Any, ...]:
    if not (found := tuple(arrays)):
        raise ArgumentError("there are no arrays to join")
    return found


def _flattened(*pieces: Term, sizes: tuple[int, ...]) -> Term:
    flat = [piece.reshaped((size,)) for piece, size in zip(pieces, sizes, strict=True)]
    return joined(*flat, axis=0, sizes=sizes)


def joined(*pieces: Term, axis: int, sizes: tuple[int, ...] | None) -> Term:
    """Pieces that have these sizes along an axis; or with no sizes, stacked along a new one."""
    first, stacks = pieces[0], sizes is None
    if len(ranks := {piece.rank for piece in pieces}) > 1:
        raise ShapeError(f"arrays cannot be joined, because they have {sorted(ranks)} axes")
    (axis,) = read_axes(axis, first.rank + stacks)
    bounds = [0, *accumulate(sizes or [1] * len(pieces))]
    before, after = first.shape[:axis], first.shape[axis + (not stacks) :]
    windows = [
        (
            *[EVERYTHING] * len(before),
            start if stacks else Span(start, stop),
            *[EVERYTHING] * len(after),
        )
        for start, stop in pairwise(bounds)
    ]
    return first.graph.assemble(
        first.graph.common_type(pieces),
        (*before, bounds[-1], *after),
        [(piece, window, False) for piece, window in zip(pieces, windows, strict=True)],
    )
