"""Pointwise functions and reductions, for arrays of any kind. Operands broadcast as in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from einfuse import formulas
from einfuse.dynamo import opaque
from einfuse.tensor.operators import reduce_axes


def _unary(name: str, summary: str) -> Callable[[Any], Any]:
    site = formulas.pointwise(name)

    def function(x: Any, /) -> Any:
        return site((x,))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return opaque(function)


exp = _unary("exp", "The exponential of each element.")
log = _unary("log", "The natural logarithm of each element.")
sqrt = _unary("sqrt", "The square root of each element.")
sin = _unary("sin", "The sine of each element, in radians.")
cos = _unary("cos", "The cosine of each element, in radians.")
tanh = _unary("tanh", "The hyperbolic tangent of each element.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))` for each element, without overflow.")
abs = _unary("abs", "The magnitude of each element.")
conj = _unary("conj", "The complex conjugate of each element.")


@opaque
def maximum(a: Any, b: Any, /) -> Any:
    """The larger of each pair of elements. A NaN wins, and a tie shares the gradient."""
    return formulas.pointwise("maximum")((a, b))


@opaque
def minimum(a: Any, b: Any, /) -> Any:
    """The smaller of each pair of elements. A NaN wins, and a tie shares the gradient."""
    return formulas.pointwise("minimum")((a, b))


@opaque
def where(condition: Any, a: Any, b: Any, /) -> Any:
    """Elements of `a` where the condition holds, and of `b` elsewhere."""
    return formulas.pointwise("where")((condition, a, b))


@opaque
def sum(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The sum along some axes; by default, all. Integers are summed in 64 bits."""
    return reduce_axes("sum", x, axis, keepdims)


@opaque
def mean(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The mean along some axes; by default, all."""
    return reduce_axes("mean", x, axis, keepdims)


@opaque
def max(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The largest element along some axes; by default, all. A NaN wins, and ties share the gradient."""
    return reduce_axes("max", x, axis, keepdims)
