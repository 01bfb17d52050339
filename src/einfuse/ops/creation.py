"""Operations that make an array from nothing."""

from __future__ import annotations

from typing import Any

from einfuse import dtypes
from einfuse.dtypes import DType
from einfuse.errors import DTypeError
from einfuse.ops.sizes import length_operand
from einfuse.ops.table import Bound, composite, reader, site
from einfuse.program.indexing import read_shape
from einfuse.program.terms import Term


@reader("", gradient="stops")
def full(like: Any, shape: Any, value: Any, dtype: Any) -> Bound:
    """An array of one value, with the library and the device of `like`."""
    lengths, into = map(length_operand, read_shape(shape)), dtypes.parse(dtype)
    if type(value) is int and value in (0, 1):
        return site(_known, value=value, dtype=into), (like, *lengths)
    return site(_filled, dtype=into), (like, value, *lengths)


def _known(like: Term, *lengths: Term, value: int, dtype: DType) -> Term:
    return like.graph.full(value, dtype, tuple([length.shape[0] for length in lengths]))


def _filled(like: Term, value: Term, *lengths: Term, dtype: DType) -> Term:
    shape = tuple([length.shape[0] for length in lengths])
    return value.astype(dtype).fitted((), rigid=True).fitted(shape)


def _like(x: Term, value: Term | int, dtype: Any) -> Term:
    into = x.dtype if dtype is None else dtypes.parse(dtype)
    if isinstance(value, int):
        return x.graph.full(value, into, x.shape)
    if not dtypes.can_cast(value.dtype, into, "same_kind"):
        raise DTypeError(f"a cast from {value.dtype} to {into} is not recorded")
    return value.astype(into).fitted(x.shape, rigid=True)


@composite("zeros_like empty_like", gradient="stops")
def zeros_like(x: Term, /, dtype: Any = None) -> Term:
    return _like(x, 0, dtype)


@composite("ones_like", gradient="stops")
def ones_like(x: Term, /, dtype: Any = None) -> Term:
    return _like(x, 1, dtype)


@composite("full_like", gradient="stops")
def full_like(x: Term, value: Term, /, dtype: Any = None) -> Term:
    return _like(x, value, dtype)
