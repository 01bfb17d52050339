"""Operations on batches of small matrices, which are the last two axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from einfuse import dtypes
from einfuse.errors import ArgumentError, DTypeError, ShapeError
from einfuse.execute.frameworks import shape_of
from einfuse.ops.table import Bound, reader, site
from einfuse.program.graph import EVERYTHING
from einfuse.program.matrices import (
    LOGARITHM,
    adjoint,
    columns_in,
    determinant_in,
    doubt_in,
    eigenvalues_in,
    element_in,
    matrix_in,
    solved,
)
from einfuse.program.terms import Term

LARGEST_MATRIX = 256
LARGEST_RECORDED = 16
"""The rows or right-hand sides beyond which a library's call is left to LAPACK."""
LARGEST_ROTATED = 5
"""The same for eigenvalues, whose sweeps are unrolled."""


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


# The libraries' own calls


@reader("linalg.inv torch:inverse torch:.inverse", has_doubt=True, needs_regular=True)
def checked_inv(a: Any, /) -> Bound:
    return site(_inverse, size=_size_of(a)), (a,)


def _inverse(a: Term, size: int) -> Sequence[Term]:
    wide, dtype = _widened(a)
    table = solved(wide, size, "inverse")
    return matrix_in(table, size).cast(dtype), doubt_in(table)


@reader("linalg.det torch:det torch:.det")
def determinant(a: Any, /) -> Bound:
    return site(_determinant, size=_size_of(a)), (a,)


def _determinant(a: Term, size: int) -> Term:
    wide, dtype = _widened(a)
    return determinant_in(solved(wide, size, "determinant")).cast(dtype)


@reader("linalg.slogdet torch:slogdet torch:.slogdet", has_doubt=True)
def slogdet(a: Any, /) -> Bound:
    return site(_slogdet, size=_size_of(a)), (a,)


def _slogdet(a: Term, size: int) -> Sequence[Term]:
    wide, dtype = _widened(a)
    table = solved(wide, size, "logarithm")
    logarithm = element_in(table, LOGARITHM).cast(dtype.real)
    sign = determinant_in(table).cast(dtype)
    return sign if dtype.kind == "complex" else sign.detach(), logarithm, doubt_in(table)


@reader("numpy:linalg.solve standard:linalg.solve", has_doubt=True, needs_regular=True)
def solve(a: Any, b: Any, /) -> Bound:
    return _system(a, b, "solution", is_vector=b.ndim == 1)


@reader("torch:linalg.solve", has_doubt=True, needs_regular=True)
def solve_as_torch(a: Any, b: Any, /) -> Bound:
    """A batch of vectors is known by its shape."""
    return _system(a, b, "solution", is_vector=b.ndim == 1 or b.shape == a.shape[:-1])


@reader("torch:linalg.solve_triangular")
def solve_triangular(
    a: Any, b: Any, /, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Bound:
    _check_flags(upper, left, unitriangular)
    return _system(
        a, b, "substitution", is_left=left, is_upper=upper == left, is_unit=unitriangular
    )


def _system(
    a: Any, b: Any, gives: str, *, is_vector: bool = False, is_left: bool = True, **traits: bool
) -> Bound:
    size, shape = _size_of(a), (*b.shape, 1) if is_vector else b.shape
    rows, sides = map(operator.index, shape[-2:] if is_left else shape[:-3:-1])
    if rows != size or not 0 < sides <= LARGEST_RECORDED:
        raise ShapeError(f"right-hand sides of shape {tuple(b.shape)} are not recorded")
    found = site(
        _solution,
        size=size,
        gives=gives,
        sides=sides,
        is_vector=is_vector,
        is_left=is_left,
        **traits,
    )
    return found, (a, b)


def _solution(
    a: Term,
    b: Term,
    size: int,
    gives: str,
    sides: int,
    is_vector: bool,
    is_left: bool,
    **traits: bool,
) -> Sequence[Term]:
    (a, one), (b, other) = _widened(a), _widened(b)
    dtype = a.graph.promotion.common([(one, 2), (other, 2)], [])
    if is_vector:
        b = b.sliced((*[EVERYTHING] * b.rank, None))
    if not is_left:
        a, b = a.mT, b.mT
    corners = element_in(a, (0, 0)) + element_in(b, (0, 0))
    a, b = (
        x.cast(corners.dtype).fitted((*corners.shape, *x.shape[-2:]), rigid=True) for x in (a, b)
    )
    table = solved(a, size, gives, b, sides=sides, **traits)
    x = columns_in(table, size, sides).cast(dtype)
    if gives == "substitution":
        return [x if is_left else x.mT]
    return x.sliced((*[EVERYTHING] * (x.rank - 1), 0)) if is_vector else x, doubt_in(table)


@reader("numpy:linalg.cholesky torch:linalg.cholesky", has_doubt=True, needs_regular=True)
def cholesky(a: Any, /, *, upper: bool = False) -> Bound:
    _check_flags(upper)
    return site(_cholesky, size=_size_of(a), is_upper=upper), (a,)


@reader("standard:linalg.cholesky", has_doubt=True, needs_regular=True)
def lower_cholesky(a: Any, /) -> Bound:
    """The standard does not say which triangle is read for an upper factor."""
    return cholesky.bind(a)


def _cholesky(a: Term, size: int, is_upper: bool) -> Sequence[Term]:
    wide, dtype = _widened(a)
    table = solved(wide, size, "cholesky", is_upper=is_upper)
    lower = columns_in(table, 0, size).cast(dtype)
    return adjoint(lower) if is_upper else lower, doubt_in(table)


@reader("linalg.eigvalsh", has_doubt=True)
def eigvalsh(a: Any, /, UPLO: str = "L") -> Bound:
    """`eigh` is not recorded: the signs of LAPACK's eigenvectors follow from its own method."""
    if UPLO not in ("L", "U"):
        raise ArgumentError(f"UPLO is {UPLO!r}")
    return site(_eigenvalues, size=_size_of(a, LARGEST_ROTATED), is_upper=UPLO == "U"), (a,)


def _eigenvalues(a: Term, size: int, is_upper: bool) -> Sequence[Term]:
    wide, dtype = _widened(a)
    if dtype.kind == "complex":
        raise DTypeError("only real matrices are rotated")
    table = solved(wide, size, "eigenvalues", is_upper=is_upper)
    return eigenvalues_in(table, size).cast(dtype), doubt_in(table)


def _size_of(a: Any, largest: int = LARGEST_RECORDED) -> int:
    rows, columns = map(operator.index, a.shape[-2:])
    if not 0 < rows == columns <= largest:
        raise ShapeError(f"only square matrices of up to {largest} rows are recorded")
    return rows


def _check_flags(*flags: object) -> None:
    if any([type(flag) is not bool for flag in flags]):
        raise ArgumentError("a flag is not a bool")


def _widened(x: Term) -> tuple[Term, dtypes.DType]:
    """In the type that its library works in, which for NumPy is always double; and the result's type."""
    dtype = x.dtype if x.dtype.is_inexact else dtypes.FLOAT64
    if x.graph.promotion is not dtypes.NUMPY:
        return x.cast(dtype), dtype
    return x.cast(dtypes.BY_NAME["complex128" if dtype.kind == "complex" else "float64"]), dtype
