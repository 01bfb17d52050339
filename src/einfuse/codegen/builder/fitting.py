"""Polynomials that are close to a function all over an interval, and so shorter than its series."""

from __future__ import annotations

from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from functools import cache
from math import cos, pi


@cache
def fitted(
    function: Callable[[Decimal], Decimal], low: float, high: float, terms: int
) -> list[float]:
    """Coefficients, the constant first, of the one that meets it at Chebyshev's nodes."""
    with localcontext(Context(prec=70)):
        # Rounded, so that the code does not depend on the C library's cosine.
        places = [round(cos(pi * (n + 0.5) / terms), 6) for n in range(terms)]
        nodes = [Decimal((low + high + (high - low) * place) / 2) for place in places]
        differences = [function(node) for node in nodes]
        for order in range(1, terms):
            for n in reversed(range(order, terms)):
                differences[n] = (differences[n] - differences[n - 1]) / (
                    nodes[n] - nodes[n - order]
                )
        total: list[Decimal] = []
        for node, difference in zip(reversed(nodes), reversed(differences), strict=True):
            pairs = zip([difference, *total], [*total, Decimal(0)], strict=True)
            total = [lower - node * same for lower, same in pairs]
        return [float(coefficient) for coefficient in total]
