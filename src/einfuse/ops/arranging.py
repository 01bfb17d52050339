"""Operations that copy an array's elements into another arrangement."""

from __future__ import annotations

from collections import Counter
from itertools import product
from math import prod
from typing import Any

import numpy as np

from einfuse.errors import ShapeError
from einfuse.ops.sizes import positions_operand
from einfuse.ops.table import Bound, composite, reader, site
from einfuse.program.graph import EVERYTHING, Span, Window
from einfuse.program.indexing import read_axes, read_integers
from einfuse.program.terms import Term

MOST_CUT_AXES = 3
"""The pieces multiply with each."""
LARGE = 1 << 16
"""Elements. To copy fewer costs less than to compile their borders."""


@composite("numpy:.flatten")
def flatten(x: Term, /) -> Term:
    return x.reshaped((-1,))


@reader("roll torch:.roll")
def roll(
    x: Any, /, shift: Any = None, axis: Any = None, *, axes: Any = None, shifts: Any = None
) -> Bound:
    axis, shift = axes if axis is None else axis, shifts if shift is None else shift
    if axis is None and x.ndim != 1:
        raise ShapeError("a roll of a flattened array is not recorded")
    steps, along = (
        read_integers(shift, "a shift"),
        read_integers(0 if axis is None else axis, "axes"),
    )
    if len(steps) not in (1, len(along)) or 0 in x.shape:
        raise ShapeError("this roll is not recorded")
    totals: Counter[int] = Counter()
    for n, one in enumerate(along):
        totals[read_axes(one, x.ndim)[0]] += steps[n % len(steps)]
    # The shorter way round, which stays the same for any long axis.
    moves = [(totals[n] + size // 2) % size - size // 2 for n, size in enumerate(x.shape)]
    if sum(map(bool, moves)) > MOST_CUT_AXES:
        raise ShapeError("a roll along so many axes is not recorded")
    return site(_rolled, moves=tuple(moves), shape=tuple(x.shape)), (x,)


def _rolled(x: Term, moves: tuple[int, ...], shape: tuple[int, ...]) -> Term:
    def runs(move: int, size: int) -> list[tuple[Span, Span]]:
        """Each is where some elements are, and where they go."""
        if not (move := move % size):
            return [(EVERYTHING, EVERYTHING)]
        return [(Span(0, size - move), Span(move, size)), (Span(size - move, size), Span(0, move))]

    pieces = [zip(*corner, strict=True) for corner in product(*map(runs, moves, shape))]
    return x.graph.assemble(
        x.dtype,
        x.shape,
        [(x.sliced(source), into, False) for source, into in pieces],
        is_shifted=prod(shape) >= LARGE,
    )


@reader("numpy:pad")
def pad(x: Any, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Bound:
    widths = np.asarray(pad_width)
    if (
        widths.dtype.kind != "i"
        or widths.ndim > 2
        or widths.min(initial=0) < 0
        or not x.ndim
        or 0 in x.shape
    ):
        raise ShapeError("this padding is not recorded")
    if widths.shape[-1:] not in ((), (1,), (2,)) or widths.shape[:-1] not in ((), (1,), (x.ndim,)):
        raise ShapeError("this padding is not recorded")
    sides = tuple(map(tuple, np.broadcast_to(widths, (x.ndim, 2)).tolist()))
    is_known = type(constant_values) in (int, float) and mode in ("constant", "edge", "wrap")
    wraps_twice = mode == "wrap" and any(
        max(side) > n for side, n in zip(sides, x.shape, strict=True)
    )
    if (
        not is_known
        or wraps_twice
        or (mode != "constant" and sum(map(any, sides)) > MOST_CUT_AXES - 1)
    ):
        raise ShapeError("this padding is not recorded")
    return site(_padded, sides=sides, shape=tuple(x.shape), mode=mode), (x, constant_values)


def _padded(
    x: Term, value: Term, sides: tuple[tuple[int, int], ...], shape: tuple[int, ...], mode: str
) -> Term:
    if x.graph.common_type([x, value]) != x.dtype:
        raise ShapeError("padding with a number of another kind is not recorded")
    padded = [before + size + after for (before, after), size in zip(sides, shape, strict=True)]
    # For each axis, where each run goes, and which of the array's elements it holds.
    runs = [
        [(Span(before, before + n) if before or after else EVERYTHING, EVERYTHING)]
        + [(Span(0, before), Span(n - before, n) if mode == "wrap" else Span(0, 1))] * bool(before)
        + [
            (
                Span(before + n, before + n + after),
                Span(0, after) if mode == "wrap" else Span(n - 1, n),
            )
        ]
        * bool(after)
        for (before, after), n in zip(sides, shape, strict=True)
    ]

    def piece(source: Term, into: Window) -> tuple[Term, Window, bool]:
        room = [
            len(range(n)[slice(*span)])
            for span, n in zip(into, padded, strict=True)
            if isinstance(span, Span)
        ]
        return source.fitted(tuple(room), rigid=True), into, False

    middle = tuple([own[0][0] for own in runs])
    if mode == "constant":
        ends = [
            (*middle[:n], into, *[EVERYTHING] * (x.rank - n - 1))
            for n, own in enumerate(runs)
            for into, _ in own[1:]
        ]
        borders = [piece(value.astype(x.dtype), window) for window in ends]
    else:
        corners = [tuple(zip(*corner, strict=True)) for corner in product(*runs)][1:]
        borders = [piece(x.sliced(source), into) for into, source in corners]
    return x.graph.assemble(
        x.dtype, tuple(padded), [(x, middle, False), *borders], is_shifted=prod(shape) >= LARGE
    )


@reader("tile torch:.tile")
def tile(x: Any, /, reps: Any) -> Bound:
    counts = read_integers(reps, "repetitions")
    if min(counts, default=1) < 1 or 0 in x.shape:
        raise ShapeError("an empty tiling is not recorded")
    rank = max(len(counts), x.ndim)
    counts, shape = ((1,) * (rank - len(own)) + tuple(own) for own in (counts, x.shape))
    return site(_tiled, counts=counts, shape=shape), (x,)


def _tiled(x: Term, counts: tuple[int, ...], shape: tuple[int, ...]) -> Term:
    pairs = list(zip(counts, shape, strict=True))
    spaced = x.reshaped(tuple([n for _, size in pairs for n in (1, size)]))
    copies = spaced.fitted(tuple([n for pair in pairs for n in pair]), rigid=True)
    return copies.reshaped(tuple([count * size for count, size in pairs]))


# torch saves nothing for a triangle's gradient, and so allows a second backward pass. Ours would not.
@reader("tril torch:.tril", gradient="unknown")
def tril(x: Any, /, k: int = 0, *, diagonal: int = 0) -> Bound:
    return _triangle(x, k + diagonal, is_lower=True)


@reader("triu torch:.triu", gradient="unknown")
def triu(x: Any, /, k: int = 0, *, diagonal: int = 0) -> Bound:
    return _triangle(x, k + diagonal, is_lower=False)


def _triangle(x: Any, offset: int, *, is_lower: bool) -> Bound:
    if x.ndim < 2 or type(offset) is not int or abs(offset) >= 1 << 30:
        raise ShapeError("this triangle is not recorded")
    rows, columns = map(positions_operand, x.shape[-2:])
    return site(_kept_beside_diagonal, offset=offset, is_lower=is_lower), (x, rows, columns)


def _kept_beside_diagonal(x: Term, rows: Term, columns: Term, offset: int, is_lower: bool) -> Term:
    edge = rows.sliced((EVERYTHING, None)) + offset
    return (columns.less_equal(edge) if is_lower else edge.less_equal(columns)).where(
        x, x.graph.full(0, x.dtype)
    )
