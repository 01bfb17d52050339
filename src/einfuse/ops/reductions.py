"""Reductions along axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einfuse.dtypes import DType
from einfuse.errors import DTypeError
from einfuse.ops.table import composite
from einfuse.program.graph import EVERYTHING, Literal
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
    counted = tuple([x.shape[n] for n in _axes(x, axis)])
    count = x.graph.add(Literal(total.dtype, 0, shape=(), value=1, counted=counted))
    return (total / count).cast(dtype)


@composite("max .max amax torch:.amax ef:max ef:.max lax:reduce_max")
def max(x: Term, /, axis: Any = None, *, keepdims: bool = False) -> Term:
    """The largest element along some axes; by default, all. A NaN wins, and ties share the gradient."""
    if x.dtype.kind == "complex":
        raise DTypeError(f"max is not defined for {x.dtype}")
    return _reduced(x, axis, keepdims, x.dtype, "maximum")
