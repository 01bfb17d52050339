"""The pointwise operations. Each is defined here alone: its types, its value and its gradient.

`compute` works on the code generator's numbers. `pull_back` works on a graph's terms: given the
gradient of the result, the result and the operands, it gives each operand's gradient. Complex
gradients are conjugated, as in torch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from einfuse.dtypes import BFLOAT16, FLOAT16


@dataclass(frozen=True)
class Operation:
    compute: Callable[..., Any]
    pull_back: Callable[..., Sequence[Any]] | None = None
    takes: Literal["any", "numbers", "inexact", "ordered", "integers"] = "any"
    """Integers are cast for an operation on "inexact" operands; other misfits are refused."""
    gives: Literal["same", "real", "bool"] = "same"
    conditions: int = 0
    """How many of the first operands are booleans, and so have no part in promotion."""
    cycles: float = 0.5
    """For one vector."""


def _smooth(name: str, slope: Callable[[Any, Any], Any], cycles: float) -> Operation:
    """A function that the code generator has, with its derivative in terms of x and of y = f(x)."""
    return Operation(
        lambda x: x.elementary(name),
        lambda g, y, x: [g * slope(x, y).conj()],
        takes="inexact",
        cycles=cycles,
    )


def _pull_back_choice(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    """A tie shares the gradient evenly."""
    share = a.equal(b).where(g * 0.5, g)
    return [
        x.equal(other).bitwise_or(y.not_equal(other)).where(share, 0)
        for x, other in ((a, b), (b, a))
    ]


def _pull_back_power(g: Any, y: Any, x: Any, p: Any) -> Sequence[Any]:
    # At x = 0 each formula multiplies zero by infinity, where the limit is zero.
    by_base = p.equal(0).where(0, p * x.power(p - 1))
    by_exponent = y * x.equal(0).where(1, x).log()
    return [g * by_base.conj(), g * by_exponent.conj()]


def _comparison(relation: str, takes: Literal["any", "ordered"] = "ordered") -> Operation:
    return Operation(lambda a, b: a.compare(relation, b), takes=takes, gives="bool")


OPERATIONS = {
    "add": Operation(operator.add, lambda g, y, a, b: [g, g]),
    "subtract": Operation(operator.sub, lambda g, y, a, b: [g, -g], takes="numbers"),
    "positive": Operation(lambda x: x, lambda g, y, x: [g], cycles=0),
    "detach": Operation(lambda x: x, lambda g, y, x: [None], cycles=0),
    **{
        f"round_to_{half}": Operation(
            operator.methodcaller("rounded", half), lambda g, y, x: [g], "inexact", cycles=6
        )
        for half in (FLOAT16, BFLOAT16)
    },
    "negative": Operation(operator.neg, lambda g, y, x: [-g], takes="numbers"),
    "multiply": Operation(operator.mul, lambda g, y, a, b: [g * b.conj(), g * a.conj()]),
    "divide": Operation(
        operator.truediv,
        lambda g, y, a, b: [g / b.conj(), -(g / b.conj()) * y.conj()],
        takes="inexact",
        cycles=5,
    ),
    "power": Operation(
        lambda x, p: x.elementary("pow", p), _pull_back_power, "inexact", cycles=200
    ),
    "exp": _smooth("exp", lambda x, y: y, 10),
    "log": _smooth("log", lambda x, y: 1 / x, 16),
    "sqrt": _smooth("sqrt", lambda x, y: 0.5 / y, 8),
    "sin": _smooth("sin", lambda x, y: x.cos(), 16),
    "cos": _smooth("cos", lambda x, y: -x.sin(), 16),
    "tanh": _smooth("tanh", lambda x, y: 1 - y * y, 16),
    "sigmoid": _smooth("sigmoid", lambda x, y: y * (-x).sigmoid(), 16),
    "abs": Operation(abs, lambda g, y, x: [g * (x / y.equal(0).where(1, y))], gives="real"),
    "conj": Operation(lambda x: x.conjugate(), lambda g, y, x: [g.conj()]),
    "maximum": Operation(
        lambda a, b: a.extreme("maximum", b), _pull_back_choice, "ordered", cycles=2
    ),
    "minimum": Operation(
        lambda a, b: a.extreme("minimum", b), _pull_back_choice, "ordered", cycles=2
    ),
    "where": Operation(
        lambda condition, a, b: a.where(condition.truth(), b),
        lambda g, y, condition, a, b: [None, condition.where(g, 0), condition.where(0, g)],
        conditions=1,
    ),
    "equal": _comparison("==", "any"),
    "not_equal": _comparison("!=", "any"),
    "less": _comparison("<"),
    "less_equal": _comparison("<="),
    "bitwise_and": Operation(operator.and_, takes="integers"),
    "bitwise_or": Operation(operator.or_, takes="integers"),
    "bitwise_xor": Operation(operator.xor, takes="integers"),
    "bitwise_invert": Operation(operator.invert, takes="integers"),
}
