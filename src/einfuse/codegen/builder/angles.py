"""The inverse circular functions, and the hyperbolic ones."""

from __future__ import annotations

from decimal import Decimal
from math import log, nan, pi, sqrt

from einfuse.codegen.builder.elementary import (
    FORMATS,
    clamped,
    copysign,
    exp_parts,
    log1p,
    polynomial,
    power_of_two,
    scaled,
    signbit,
)
from einfuse.codegen.builder.fitting import fitted
from einfuse.codegen.builder.ir import Value

_TAN_OF_EIGHTH = sqrt(2) - 1


def _arctan_tail(square: Decimal) -> Decimal:
    """(arctan(t) - t) / t^3"""
    return sum([-((-square) ** n) / (2 * n + 3) for n in range(40)], Decimal(0))


def arctan2(y: Value, x: Value) -> Value:
    b, is_steep = x.b, abs(y) > abs(x)
    large, small = abs(b.select(is_steep, y, x)), abs(b.select(is_steep, x, y))
    # Beyond an eighth of a half turn, it is measured from the diagonal. The sum must not overflow.
    is_far, scale = small > large * _TAN_OF_EIGHTH, b.select(large > 1, 0.5, b.like(x, 1))
    above = b.select(is_far, (small - large) * scale, small)
    t = above / b.select(is_far, small * scale + large * scale, large)
    # Two zeros count as lying on the axis, and two infinities on the diagonal.
    is_level = small.equals(large)
    t, is_far = b.select(is_level, 0, t), is_far | (is_level & (small > 0))
    terms = fitted(_arctan_tail, 0, _TAN_OF_EIGHTH**2, 11 if x.type.bits == 64 else 5)
    square = t * t
    angle = t + t * square * polynomial(square, terms)
    angle = b.select(is_far, angle + pi / 4, angle)
    angle = b.select(is_steep, pi / 2 - angle, angle)
    return copysign(b.select(signbit(x), pi - angle, angle), y)


def _other_side(x: Value) -> Value:
    """Of a right triangle whose hypotenuse is 1."""
    return x.b.intrinsic("sqrt", (1 - x) * (x + 1))


def arctan(x: Value) -> Value:
    return arctan2(x, x.b.like(x, 1))


def arcsin(x: Value) -> Value:
    return arctan2(x, _other_side(x))


def arccos(x: Value) -> Value:
    return arctan2(_other_side(x), x)


def _growth(x: Value) -> tuple[Value, Value]:
    """`exp_parts` of the magnitude."""
    return exp_parts(clamped(abs(x), (FORMATS[x.type.bits].bias + 4) * log(2)))


def sinh(x: Value) -> Value:
    count, p = _growth(x)
    scale = power_of_two(count, x)
    minus_one = p * scale + (scale - 1)
    near = (minus_one + minus_one / (minus_one + 1)) * 0.5
    return copysign(x.b.select(abs(x) < 20, near, scaled(p + 1, count - 1)), x)


def cosh(x: Value) -> Value:
    count, p = _growth(x)
    half = scaled(p + 1, count - 1)
    return half + x.b.like(x, 0.25) / half


def _log1p_or_of_twice(near: Value, x: Value) -> Value:
    """`log1p(near)`, or `log(2 x)` where x is so large that its square might overflow."""
    is_huge = x > 2.0 ** (FORMATS[x.type.bits].mantissa + 2)
    result = log1p(x.b.select(is_huge, x, near))
    return x.b.select(is_huge, result + log(2), result)


def arcsinh(x: Value) -> Value:
    size, square = abs(x), x * x
    near = size + square / (x.b.intrinsic("sqrt", square + 1) + 1)
    return copysign(_log1p_or_of_twice(near, size), x)


def arccosh(x: Value) -> Value:
    near = x - 1 + x.b.intrinsic("sqrt", (x - 1) * (x + 1))
    return x.b.select(x < 1, nan, _log1p_or_of_twice(near, x))


def arctanh(x: Value) -> Value:
    size = abs(x)
    return copysign(log1p(size * 2 / (1 - size)) * 0.5, x)
