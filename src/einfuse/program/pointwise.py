"""The pointwise operations. Each is defined here alone: its types, its value and its gradient.

`compute` works on the code generator's numbers. `pull_back` works on a graph's terms: given the
gradient of the result, the result and the operands, it gives each operand's gradient. Complex
gradients are conjugated, as in torch. Both are given any constant parameters last.

A derivative must be finite wherever the true one is, to any order. So where a formula would meet zero
times infinity, it is an operation of its own, whose derivatives are that operation again.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

from einfuse.dtypes import BFLOAT16, FLOAT16


@dataclass(frozen=True)
class Operation:
    compute: Callable[..., Any]
    pull_back: Callable[..., Sequence[Any]] | None = None
    takes: Literal["any", "numbers", "inexact", "floats", "ordered", "integers"] = "any"
    """Integers are cast for "inexact" as a division would, and for "floats" as `exp` would;
    other misfits are refused."""
    gives: Literal["same", "real", "bool"] = "same"
    conditions: int = 0
    """How many of the first operands are booleans, and so have no part in promotion."""
    cycles: float = 0.5
    """For one vector."""


def _smooth(name: str, pull_back: Callable[[Any, Any, Any], Any], cycles: float) -> Operation:
    """A function of one operand that the code generator has."""
    return Operation(
        lambda x: x.elementary(name),
        lambda g, y, x: [pull_back(g, y, x)],
        takes="floats",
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
    # As in torch and JAX, 0 ** 0 does not change with its exponent.
    changes = x.not_equal(0).bitwise_or(p.not_equal(0)).cast(y.dtype)
    by_base = _signed(p, x, p).power_term(x, p - 1, parameters=(0,))
    return [g * slope.conj() for slope in (by_base, changes.power_term(x, p, parameters=(1,)))]


def _signed(factor: Any, x: Any, p: Any) -> Any:
    """A factor of `x ** (p - 1)`. It takes the sign if that exponent is too large to be odd."""
    if x.dtype.kind == "complex":
        return factor
    return x.less(0).bitwise_and((p - 1 - p).not_equal(-1)).where(-factor, factor)


def _power_term(scale: Any, x: Any, p: Any, logarithms: int) -> Any:
    """`scale * x**p * log(x)**logarithms`, in which a zero beats an infinity."""
    zero, factor = x.like(0), scale
    if logarithms:
        log = x.elementary("log")
        factor = (scale * log.whole_power(logarithms)).where(log.truth(), zero)
    return factor.times_power(x, p).where(scale.truth(), zero)


def _pull_back_power_term(g: Any, y: Any, scale: Any, x: Any, p: Any, logs: int) -> Sequence[Any]:
    def term(scale: Any, p: Any, logs: int) -> Any:
        return g * y.graph.pointwise("power_term", scale, x, p, parameters=(logs,)).conj()

    by_base = term(_signed(scale * p, x, p), p - 1, logs)
    if logs:
        by_base += term(scale * logs, p - 1, logs - 1)
    return [term(1, p, logs), by_base, term(scale, p, logs + 1)]


def _pull_back_whole_power(g: Any, y: Any, x: Any, n: int) -> Sequence[Any]:
    lower = x if n == 2 else x.whole_power(parameters=(n - 1,))
    return [g * (lower * n).conj()]


def _pull_back_quotient(g: Any, y: Any, a: Any, b: Any, times: int = 1) -> Sequence[Any]:
    further = a.divide(b, parameters=(times + 1,))
    by_divisor = -further if times == 1 else further * -times
    return [g.divide(b.conj(), parameters=(times,)), g * by_divisor.conj()]


def _pull_back_direction(g: Any, y: Any, x: Any) -> Sequence[Any]:
    if x.dtype.kind != "complex":
        return [None]
    # Only the part of the gradient that is across the direction counts.
    turned = g * y.conj()
    return [x.equal(0).where(0, y * (turned - turned.conj()) * 0.5 / x.abs())]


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
        lambda a, b, times=1: reduce(operator.truediv, [b] * times, a),
        _pull_back_quotient,
        takes="inexact",
        cycles=5,
    ),
    "power": Operation(lambda x, p: x.power(p), _pull_back_power, "inexact", cycles=200),
    "power_term": Operation(_power_term, _pull_back_power_term, "inexact", cycles=200),
    "whole_power": Operation(lambda x, n: x.whole_power(n), _pull_back_whole_power, cycles=2),
    "exp": _smooth("exp", lambda g, y, x: g * y.conj(), 10),
    "log": _smooth("log", lambda g, y, x: g / x.conj(), 16),
    "sqrt": _smooth("sqrt", lambda g, y, x: g * 0.5 / y.conj(), 8),
    "sin": _smooth("sin", lambda g, y, x: g * x.cos().conj(), 16),
    "cos": _smooth("cos", lambda g, y, x: g * -x.sin().conj(), 16),
    "tanh": _smooth("tanh", lambda g, y, x: g * ((x + x).sigmoid_slope() * 4).conj(), 16),
    "sigmoid": _smooth("sigmoid", lambda g, y, x: g * x.sigmoid_slope().conj(), 16),
    "sigmoid_slope": Operation(
        lambda x: x.sigmoid_slope(),
        lambda g, y, x: [g * (y * (x * -0.5).tanh()).conj()],
        takes="floats",
        cycles=16,
    ),
    "abs": Operation(abs, lambda g, y, x: [g * x.direction()], gives="real"),
    "direction": Operation(lambda x: x.direction(), _pull_back_direction, "floats", cycles=2),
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
