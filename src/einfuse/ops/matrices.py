"""Operations on batches of small matrices, which are the last two axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from einfuse.errors import ShapeError
from einfuse.execute.frameworks import shape_of
from einfuse.ops.table import Bound, reader, site
from einfuse.program.matrices import determinant_in, matrix_in, solved
from einfuse.program.terms import Term

LARGEST_MATRIX = 256


@reader("ef:inv")
def inv(matrices: Any) -> Bound:
    """The inverse of each matrix in the last two axes. A singular one gives inf or NaN, for itself only."""
    return _bound(matrices, "inverse")


@reader("ef:det")
def det(matrices: Any) -> Bound:
    """The determinant of each matrix in the last two axes."""
    return _bound(matrices, "determinant")


@reader("ef:inv_det")
def inv_det(matrices: Any) -> Bound:
    """Both `inv` and `det`, for the cost of one."""
    return _bound(matrices, "inverse", "determinant")


def _bound(matrices: Any, *parts: str) -> Bound:
    if len(shape := shape_of(matrices)) < 2:
        raise ShapeError(f"matrices need at least two axes, and the shape is {shape}")
    return site(_eliminated, size=operator.index(shape[-1]), parts=parts), (matrices,)


def _eliminated(x: Term, size: int, parts: Sequence[str]) -> Sequence[Term]:
    if not 0 < size <= LARGEST_MATRIX:
        raise ShapeError(
            f"matrices to invert must have from 1 to {LARGEST_MATRIX} rows, not {size}"
        )
    table = solved(x.cast(x.graph.promotion.inexact(x.dtype)), size, parts[0])
    return [
        matrix_in(table, size) if part == "inverse" else determinant_in(table) for part in parts
    ]
