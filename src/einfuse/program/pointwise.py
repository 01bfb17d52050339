"""The pointwise primitives. Each is defined here alone: its types, value, gradient and spellings.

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
from math import log, pi, sqrt
from typing import Any, Literal

from einfuse.dtypes import BFLOAT16, FLOAT16


@dataclass(frozen=True)
class Primitive:
    compute: Callable[..., Any]
    pull_back: Callable[..., Sequence[Any]] | None = None
    takes: Literal[
        "any",
        "numbers",
        "inexact",
        "floats",
        "reals",
        "ordered",
        "real numbers",
        "integers",
        "whole numbers",
    ] = "any"
    """Integers are cast for "inexact" as a division would, and for "floats" and "reals" as `exp`
    would; other misfits are refused. The kinds of "numbers" leave out bool."""
    gives: Literal["same", "real", "bool"] = "same"
    conditions: int = 0
    """How many of the first operands are booleans, and so have no part in promotion."""
    cycles: float = 0.5
    """For one vector."""
    spelled: str = ""
    """What libraries call it, as `ops/table.py` explains. With this it enters that table."""
    operands: int = 2
    summary: str | None = None


def _smooth(
    name: str, meaning: str, slope: Callable[[Any, Any, Any], Any], cycles: float, also: str = ""
) -> Primitive:
    """A function of one operand that the code generator has."""
    return Primitive(
        lambda x: x.elementary(name),
        lambda g, y, x: [slope(g, y, x)],
        takes="floats",
        cycles=cycles,
        spelled=f"{name} torch:.{name} ef:{name} {also or f'lax:{name}'}",
        operands=1,
        summary=f"{meaning} of each element.",
    )


def _real(
    name: str,
    pull_back: Callable[..., Sequence[Any]],
    cycles: float,
    spelled: str = "",
    operands: int = 1,
) -> dict[str, Primitive]:
    """A function of real floats that the code generator has."""
    short = name.replace("arc", "a")
    names = [f"{word} torch:.{word}" for word in dict.fromkeys([name, short])]
    primitive = Primitive(
        lambda x, *others: x.elementary(name, *others),
        pull_back,
        takes="reals",
        cycles=cycles,
        spelled=spelled or " ".join([*names, f"lax:{short}"]),
        operands=operands,
    )
    return {name: primitive}


def _flat(g: Any, y: Any, *operands: Any) -> Sequence[Any]:
    """The gradient of a step function is zero, and not absent."""
    return [g.graph.full(0, g.dtype, x.shape) for x in operands]


def _step(name: str, spelled: str = "") -> Primitive:
    return Primitive(
        lambda x: x.elementary(name), _flat, "reals", cycles=3, spelled=spelled, operands=1
    )


def _one_minus_square(x: Any) -> Any:
    return (1 - x) * (x + 1)


def _pull_back_hypot(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    length = y.equal(0).where(1, y)
    return [g * (a / length), g * (b / length)]


def _pull_back_angle(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    length = a.hypot(b)
    length = length.equal(0).where(1, length)
    return [g * b.divide(length, parameters=(2,)), -g * a.divide(length, parameters=(2,))]


def _pull_back_copysign(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    return [g * (a.sign() * y.sign()), *_flat(g, y, b)]


def _division(name: str, pull_back: Callable[..., Sequence[Any]]) -> Primitive:
    return Primitive(lambda a, b: a.divided(name, b), pull_back, "real numbers", cycles=20)


def _pull_back_remainder(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    return [g, -g * a.floor_divide(b)]


def _bound(name: str, is_free: Callable[[Any, Any], Any]) -> Primitive:
    """A maximum or a minimum with a constant, which is flat in a tie."""
    return Primitive(
        lambda x, bound: x.extreme(name, bound),
        lambda g, y, x, bound: [is_free(x, bound).where(g, 0), None],
        "ordered",
        cycles=2,
    )


def _shift(side: str, also: str = "") -> Primitive:
    name, short = f"bitwise_{side}_shift", f"{side[0]}shift"
    spelled = f"numpy:{side}_shift {name} torch:.{name} operator:{short} {also}"
    return Primitive(getattr(operator, short), takes="whole numbers", cycles=2, spelled=spelled)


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


def _comparison(
    relation: str, name: str, short: str, takes: Literal["any", "ordered"] = "ordered"
) -> Primitive:
    spelled = (
        f"numpy:{name} standard:{name} torch:{short} torch:.{short} operator:{short} lax:{short}"
    )
    return Primitive(
        lambda a, b: a.compare(relation, b), takes=takes, gives="bool", spelled=spelled
    )


def _extreme(name: str, word: str) -> Primitive:
    return Primitive(
        lambda a, b: a.extreme(name, b),
        _pull_back_choice,
        "ordered",
        cycles=2,
        spelled=f"{name} torch:.{name} ef:{name} lax:{name[:3]}",
        summary=f"The {word} of each pair of elements. A NaN wins, and a tie shares the gradient.",
    )


def _bitwise(name: str) -> Primitive:
    spelled = f"bitwise_{name} torch:.bitwise_{name} torch:.__{name}__ operator:{name} lax:{name}"
    return Primitive(getattr(operator, f"__{name}__"), takes="integers", spelled=spelled)


PRIMITIVES = {
    "add": Primitive(
        operator.add, lambda g, y, a, b: [g, g], spelled="add torch:.add operator:add lax:add"
    ),
    "subtract": Primitive(
        operator.sub,
        lambda g, y, a, b: [g, -g],
        "numbers",
        spelled="subtract torch:sub torch:.sub operator:sub lax:sub",
    ),
    "positive": Primitive(
        lambda x: x, lambda g, y, x: [g], cycles=0, spelled="positive operator:pos", operands=1
    ),
    "detach": Primitive(lambda x: x, lambda g, y, x: [None], cycles=0),
    **{
        f"round_to_{half}": Primitive(
            operator.methodcaller("rounded", half), lambda g, y, x: [g], "inexact", cycles=6
        )
        for half in (FLOAT16, BFLOAT16)
    },
    "negative": Primitive(
        operator.neg,
        lambda g, y, x: [-g],
        "numbers",
        spelled="negative torch:neg torch:.neg operator:neg lax:neg",
        operands=1,
    ),
    "multiply": Primitive(
        operator.mul,
        lambda g, y, a, b: [g * b.conj(), g * a.conj()],
        spelled="multiply torch:mul torch:.mul operator:mul lax:mul",
    ),
    "divide": Primitive(
        lambda a, b, times=1: reduce(operator.truediv, [b] * times, a),
        _pull_back_quotient,
        takes="inexact",
        cycles=5,
        spelled="divide torch:div torch:.div operator:truediv lax:div",
    ),
    "power": Primitive(lambda x, p: x.power(p), _pull_back_power, "inexact", cycles=60),
    "power_term": Primitive(_power_term, _pull_back_power_term, "inexact", cycles=80),
    "integer_power": Primitive(lambda x, p: x.power(p), takes="whole numbers", cycles=30),
    "half_power": Primitive(
        lambda x, halves: x.half_power(halves),
        lambda g, y, x, halves: [g * (x.half_power(parameters=(halves - 2,)) * (halves / 2))],
        "reals",
        cycles=12,
    ),
    "whole_power": Primitive(lambda x, n: x.whole_power(n), _pull_back_whole_power, cycles=2),
    "exp": _smooth("exp", "The exponential", lambda g, y, x: g * y.conj(), 10),
    "log": _smooth("log", "The natural logarithm", lambda g, y, x: g / x.conj(), 16),
    "sqrt": _smooth("sqrt", "The square root", lambda g, y, x: g * 0.5 / y.conj(), 8),
    "sin": _smooth("sin", "The sine", lambda g, y, x: g * x.cos().conj(), 16),
    "cos": _smooth("cos", "The cosine", lambda g, y, x: g * -x.sin().conj(), 16),
    "tanh": _smooth(
        "tanh",
        "The hyperbolic tangent",
        lambda g, y, x: g * ((x + x).sigmoid_slope() * 4).conj(),
        16,
    ),
    "sigmoid": _smooth(
        "sigmoid",
        "The logistic function",
        lambda g, y, x: g * x.sigmoid_slope().conj(),
        16,
        "lax:logistic scipy:expit torch:special.expit",
    ),
    "sigmoid_slope": Primitive(
        lambda x: x.sigmoid_slope(),
        lambda g, y, x: [g * (y * (x * -0.5).tanh()).conj()],
        takes="floats",
        cycles=16,
    ),
    **_real("exp2", lambda g, y, x: [g * (y * log(2))], 10),
    **_real("expm1", lambda g, y, x: [g * x.exp()], 12),
    **_real("log1p", lambda g, y, x: [g / (x + 1)], 22),
    **_real("log2", lambda g, y, x: [g / log(2) / x], 30, "log2 torch:.log2"),
    **_real("log10", lambda g, y, x: [g / log(10) / x], 30, "log10 torch:.log10"),
    **_real("cbrt", lambda g, y, x: [g / (y * y * 3)], 40, "numpy:cbrt lax:cbrt"),
    **_real("tan", lambda g, y, x: [g * (y * y + 1)], 20),
    **_real("arcsin", lambda g, y, x: [g / _one_minus_square(x).sqrt()], 30),
    **_real("arccos", lambda g, y, x: [-g / _one_minus_square(x).sqrt()], 30),
    **_real("arctan", lambda g, y, x: [g / (x * x + 1)], 20),
    **_real("sinh", lambda g, y, x: [g * x.cosh()], 18),
    **_real("cosh", lambda g, y, x: [g * x.sinh()], 15),
    **_real("arcsinh", lambda g, y, x: [g / x.hypot(1)], 36),
    **_real("arccosh", lambda g, y, x: [g / (x - 1).sqrt() / (x + 1).sqrt()], 32),
    **_real("arctanh", lambda g, y, x: [g / _one_minus_square(x)], 28),
    **_real(
        "erf",
        lambda g, y, x: [g * ((-x * x).exp() * (2 / sqrt(pi)))],
        30,
        "torch:erf torch:.erf torch:special.erf scipy:erf lax:erf",
    ),
    **_real("arctan2", _pull_back_angle, 22, operands=2),
    **_real("hypot", _pull_back_hypot, 12, "hypot torch:.hypot", 2),
    **_real(
        "logaddexp",
        lambda g, y, a, b: [g * (a - b).sigmoid(), g * (b - a).sigmoid()],
        34,
        "logaddexp torch:.logaddexp",
        2,
    ),
    **_real("copysign", _pull_back_copysign, 1, "copysign torch:.copysign", 2),
    **{name: _step(name) for name in ("floor", "ceil", "trunc")},
    "rint": _step("rint", "numpy:rint"),
    "sign": Primitive(lambda x: x.sign(), _flat, "real numbers", cycles=2),
    "signbit": Primitive(
        lambda x: x.signbit(),
        takes="reals",
        gives="bool",
        spelled="signbit torch:.signbit",
        operands=1,
    ),
    "floor_divide": _division("floor_divide", _flat),
    "fmod": _division("fmod", lambda g, y, a, b: [g, -g * (a / b).trunc()]),
    "remainder": _division("remainder", _pull_back_remainder),
    "signed_remainder": Primitive(
        lambda a, b: a.divided("remainder", b).elementary("copysign", b),
        _pull_back_remainder,
        "reals",
        cycles=20,
    ),
    "at_least": _bound("maximum", lambda x, low: low.less(x)),
    "at_most": _bound("minimum", lambda x, high: x.less(high)),
    "left_shift": _shift("left", "lax:shift_left"),
    "right_shift": _shift("right"),
    "rising_abs": Primitive(abs, lambda g, y, x: [(-x).less_equal(0).where(g, -g)], "reals"),
    "abs": Primitive(
        abs,
        lambda g, y, x: [g * x.direction()],
        gives="real",
        spelled="abs torch:.abs operator:abs ef:abs lax:abs",
        operands=1,
        summary="The magnitude of each element.",
    ),
    "direction": Primitive(lambda x: x.direction(), _pull_back_direction, "floats", cycles=2),
    "conj": Primitive(
        lambda x: x.conjugate(),
        lambda g, y, x: [g.conj()],
        spelled="conj .conj ef:conj",
        operands=1,
        summary="The complex conjugate of each element.",
    ),
    "maximum": _extreme("maximum", "larger"),
    "minimum": _extreme("minimum", "smaller"),
    "where": Primitive(
        lambda condition, a, b: a.where(condition.truth(), b),
        lambda g, y, condition, a, b: [None, condition.where(g, 0), condition.where(0, g)],
        conditions=1,
        spelled="where ef:where",
        operands=3,
        summary="Elements of `a` where the condition holds, and of `b` elsewhere.",
    ),
    "equal": _comparison("==", "equal", "eq", "any"),
    "not_equal": _comparison("!=", "not_equal", "ne", "any"),
    "less": _comparison("<", "less", "lt"),
    "less_equal": _comparison("<=", "less_equal", "le"),
    **{f"bitwise_{name}": _bitwise(name) for name in ("and", "or", "xor")},
    "bitwise_invert": Primitive(
        operator.invert,
        takes="integers",
        spelled="bitwise_invert torch:bitwise_not operator:invert lax:not",
        operands=1,
    ),
}
