"""Every function of real vectors, by name, and the two special ones."""

from __future__ import annotations

from collections.abc import Callable
from decimal import Decimal
from math import log

from einfuse.codegen.builder import angles, elementary, powers, rounding
from einfuse.codegen.builder.elementary import (
    HALF_PI,
    LN2,
    clamped,
    copysign,
    exp,
    log1p,
    polynomial,
)
from einfuse.codegen.builder.fitting import fitted
from einfuse.codegen.builder.ir import Value


def _erf_over_x(square: Decimal) -> Decimal:
    term, total = (Decimal(2 * HALF_PI.denominator) / HALF_PI.numerator).sqrt(), Decimal(0)
    for n in range(200):
        total, term = total + term / (2 * n + 1), -term * square / (n + 1)
    return total


def _erf_near(square: Decimal) -> Decimal:
    return _erf_over_x(square) - 1


def _erf_far(t: Decimal) -> Decimal:
    """erfc(x) exp(x^2), where t is (x - 2) / (x + 2)."""
    x = 2 * (1 + t) / (1 - t)
    return (1 - x * _erf_over_x(x * x)) * (x * x).exp()


def erf(x: Value) -> Value:
    near_terms, far_terms = (12, 16) if x.type.bits == 64 else (7, 7)
    size = clamped(abs(x), 6)
    square, t = size * size, (size - 2) / (size + 2)
    near = size + size * polynomial(square, fitted(_erf_near, 0, 1, near_terms))
    far = 1 - exp(-square) * polynomial(t, fitted(_erf_far, -1 / 3, 0.5, far_terms))
    return copysign(x.b.select(size < 1, near, far), x)


def logaddexp(x: Value, y: Value) -> Value:
    apart = x.b.select(x > y, x, y) + log1p(exp(-abs(x - y)))
    # Equal infinities have no difference.
    return x.b.select(x.equals(y), x + log(2), apart)


REAL_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "exp2": powers.exp2,
    "expm1": elementary.expm1,
    "log": elementary.logarithm,
    "log1p": log1p,
    "log2": lambda x: powers.logarithm_to(x, LN2),
    "log10": lambda x: powers.logarithm_to(x, powers.LN10),
    "logaddexp": logaddexp,
    "pow": powers.power,
    "sqrt": lambda x: x.b.intrinsic("sqrt", x),
    "cbrt": powers.cbrt,
    "hypot": elementary.hypot,
    "sin": lambda x: elementary.sine(x, "sin"),
    "cos": lambda x: elementary.sine(x, "cos"),
    "tan": elementary.tan,
    "arcsin": angles.arcsin,
    "arccos": angles.arccos,
    "arctan": angles.arctan,
    "arctan2": angles.arctan2,
    "sinh": angles.sinh,
    "cosh": angles.cosh,
    "tanh": elementary.tanh,
    "arcsinh": angles.arcsinh,
    "arccosh": angles.arccosh,
    "arctanh": angles.arctanh,
    "sigmoid": elementary.sigmoid,
    "erf": erf,
    "copysign": copysign,
    "floor": rounding.floor,
    "ceil": rounding.ceil,
    "trunc": rounding.trunc,
    "rint": rounding.rint,
    "fmod": rounding.fmod,
    "remainder": rounding.remainder,
    "floor_divide": rounding.floor_divide,
}
