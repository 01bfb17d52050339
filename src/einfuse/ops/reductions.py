"""Reductions along axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from einfuse.dtypes import BOOL, SIGNED, DType
from einfuse.errors import DTypeError, ShapeError
from einfuse.ops.sizes import MOST_POSITIONS, length_of, positions_operand
from einfuse.ops.table import Bound, composite, reader, site
from einfuse.program.graph import EVERYTHING
from einfuse.program.indexing import read_axes
from einfuse.program.terms import Term


def _axes(x: Term, axis: Any) -> Sequence[int]:
    return x.labels if axis is None else read_axes(axis, x.rank)


def _reduced(x: Term, axis: Any, keepdims: bool, dtype: DType, reduction: str = "add") -> Term:
    axes = _axes(x, axis)
    kept = [label for label in x.labels if label not in axes]
    result = x.graph.contract(dtype, [x], [x.labels], kept, reduction=reduction)
    window = tuple([None if label in axes else EVERYTHING for label in x.labels])
    return result.sliced(window) if keepdims else result


@composite("sum .sum ef:sum ef:.sum lax:reduce_sum")
def sum(x: Term, /, axis: Any = None, *, keepdims: bool = False) -> Term:
    """The sum along some axes; by default, all. Integers are summed in 64 bits."""
    return _reduced(x, axis, keepdims, x.graph.promotion.of_sum(x.dtype))


@composite("mean .mean ef:mean ef:.mean")
def mean(x: Term, /, axis: Any = None, *, keepdims: bool = False) -> Term:
    """The mean along some axes; by default, all."""
    dtype = x.graph.promotion.inexact(x.dtype)
    total = _reduced(x, axis, keepdims, dtype.arithmetic)
    return (total / length_of(x, _axes(x, axis), total.dtype)).cast(dtype)


@composite("max .max amax torch:.amax ef:max ef:.max lax:reduce_max")
def max(x: Term, /, axis: Any = None, *, keepdims: bool = False) -> Term:
    """The largest element along some axes; by default, all. A NaN wins, and ties share the gradient."""
    return _extreme(x, axis, keepdims, "maximum")


@composite("min .min amin torch:.amin lax:reduce_min")
def min(x: Term, /, axis: Any = None, *, keepdims: bool = False) -> Term:
    return _extreme(x, axis, keepdims, "minimum")


def _extreme(x: Term, axis: Any, keepdims: bool, which: str) -> Term:
    if x.dtype.kind == "complex":
        raise DTypeError(f"{which[:3]} is not defined for {x.dtype}")
    return _reduced(x, axis, keepdims, x.dtype, which)


@composite("prod .prod", gradient="unknown")
def prod(x: Term, /, axis: Any = None, *, keepdims: bool = False) -> Term:
    return _reduced(x, axis, keepdims, x.graph.promotion.of_sum(x.dtype), "multiply")


@composite("any .any lax:reduce_or")
def any(x: Term, /, axis: Any = None, *, keepdims: bool = False) -> Term:
    return _reduced(x.cast(BOOL), axis, keepdims, BOOL, "maximum")


@composite("all .all lax:reduce_and")
def all(x: Term, /, axis: Any = None, *, keepdims: bool = False) -> Term:
    return _reduced(x.cast(BOOL), axis, keepdims, BOOL, "minimum")


@composite("count_nonzero")
def count_nonzero(x: Term, /, axis: Any = None, *, keepdims: bool = False) -> Term:
    return _reduced(x.cast(BOOL), axis, keepdims, SIGNED[8])


@reader("argmin .argmin")
def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Bound:
    return _searching(x, axis, keepdims, "minimum")


@reader("argmax .argmax")
def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Bound:
    return _searching(x, axis, keepdims, "maximum")


def _searching(x: Any, axis: int | None, keepdims: bool, which: str) -> Bound:
    if axis is None and x.ndim != 1:
        if keepdims:
            raise ShapeError("a position in a flattened array that keeps its axes is not recorded")
        return site(_flat_position, which=which), (x, positions_operand(math.prod(x.shape)))
    (axis,) = read_axes([axis or 0], x.ndim)
    positions = positions_operand(x.shape[axis])
    return site(_position, axis=axis, keepdims=bool(keepdims), which=which), (x, positions)


def _flat_position(x: Term, positions: Term, which: str) -> Term:
    return _position(x.reshaped((-1,)), positions, 0, False, which)


def _position(x: Term, positions: Term, axis: int, keepdims: bool, which: str) -> Term:
    """Of the first element that is the extreme, or is a NaN."""
    hits = x.equal(_extreme(x, axis, True, which)).bitwise_or(x.not_equal(x))
    lined_up = positions.sliced((EVERYTHING, *[None] * (x.rank - axis - 1)))
    first = _reduced(
        hits.where(lined_up, MOST_POSITIONS), axis, keepdims, positions.dtype, "minimum"
    )
    return first.cast(x.graph.promotion.of_sum(positions.dtype))


def _squares(x: Term, axis: Any, keepdims: bool) -> Term:
    """Summed, in the precision that half precision is worked in."""
    return _reduced(x * x.conj(), axis, keepdims, x.dtype.arithmetic).cast(x.dtype.arithmetic.real)


def _variance(x: Term, axis: Any, keepdims: bool, correction: float) -> Term:
    dtype, axes = x.graph.promotion.inexact(x.dtype), _axes(x, axis)
    x = x.cast(dtype.arithmetic)
    count = length_of(x, axes, x.dtype.real)
    deviations = x - _reduced(x, axis, True, x.dtype) / count
    return (_squares(deviations, axis, keepdims) / (count - correction).maximum(0)).cast(dtype.real)


def _root(square: Term) -> Term:
    """With no slope at zero, as the libraries' norms have it."""
    is_zero = square.equal(0)
    return is_zero.where(0, is_zero.where(1, square).sqrt())


@composite("numpy:var numpy:.var standard:var")
def var(
    x: Term, /, axis: Any = None, *, keepdims: bool = False, ddof: float = 0, correction: float = 0
) -> Term:
    return _variance(x, axis, keepdims, ddof + correction)


@composite("numpy:std numpy:.std standard:std")
def std(
    x: Term, /, axis: Any = None, *, keepdims: bool = False, ddof: float = 0, correction: float = 0
) -> Term:
    return _variance(x, axis, keepdims, ddof + correction).sqrt()


def _sample_variance(x: Term, axis: Any, keepdims: bool, correction: float, unbiased: bool) -> Term:
    """torch takes a lone boolean for `unbiased`."""
    if isinstance(axis, bool):
        axis, unbiased = None, axis
    return _variance(x, axis, keepdims, correction * unbiased)


@composite("torch:var torch:.var")
def sample_var(
    x: Term,
    /,
    axis: Any = None,
    *,
    keepdims: bool = False,
    correction: float = 1,
    unbiased: bool = True,
) -> Term:
    return _sample_variance(x, axis, keepdims, correction, unbiased)


@composite("torch:std torch:.std")
def sample_std(
    x: Term,
    /,
    axis: Any = None,
    *,
    keepdims: bool = False,
    correction: float = 1,
    unbiased: bool = True,
) -> Term:
    return _root(_sample_variance(x, axis, keepdims, correction, unbiased))


@composite("numpy:linalg.norm torch:linalg.norm")
def norm(x: Term, /, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Term:
    if ord is not None and len(_axes(x, axis)) != 1:
        raise ShapeError("a norm of matrices is not recorded")
    return _norm(x, 2 if ord is None else ord, axis, keepdims)


@composite("linalg.vector_norm")
def vector_norm(x: Term, /, ord: Any = 2, axis: Any = None, keepdims: bool = False) -> Term:
    return _norm(x, ord, axis, keepdims)


def _norm(x: Term, order: Any, axis: Any, keepdims: bool) -> Term:
    x = x.cast(x.graph.promotion.inexact(x.dtype))
    if order == 2:
        return _root(_squares(x, axis, keepdims)).cast(x.dtype.real)
    if order not in (1, math.inf):
        raise ShapeError(f"a norm of order {order} is not recorded")
    return _reduced(x.abs(), axis, keepdims, x.dtype.real, "add" if order == 1 else "maximum")


def _below_largest(x: Term, axis: Any) -> Term:
    """No gradient needs to flow through the largest."""
    x = x.cast(x.dtype.arithmetic)
    return x - _extreme(x.detach(), axis, True, "maximum")


@composite("torch:softmax torch:.softmax")
def softmax(x: Term, /, axis: int) -> Term:
    weights = _below_largest(x, axis).exp()
    return (weights / _reduced(weights, axis, True, weights.dtype)).cast(x.dtype)


@composite("torch:log_softmax torch:.log_softmax")
def log_softmax(x: Term, /, axis: int) -> Term:
    below = _below_largest(x, axis)
    return (below - _reduced(below.exp(), axis, True, below.dtype).log()).cast(x.dtype)
