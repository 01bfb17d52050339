"""Powers, roots, and logarithms to other bases. Each is exact where its result can be.

`exp` magnifies the error of a logarithm up to 745 times. So float32 works in double precision, and
float64 in pairs of doubles, the first cut short so that its products need no fused multiply-add.
"""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import batched
from math import factorial, inf, nan

from einfuse.codegen.builder.elementary import (
    FORMATS,
    LN2,
    any_lane,
    as_logarithm,
    clamped,
    copysign,
    exp,
    head,
    logarithm,
    nearest,
    polynomial,
    power_of_two,
    scaled,
    split_exponent,
)
from einfuse.codegen.builder.fitting import fitted
from einfuse.codegen.builder.ir import F32, F64, Value, Variable
from einfuse.codegen.builder.rounding import rint

LN10 = Fraction("2.3025850929940456840179914546843642076011014886287729760333279009675726")
_LARGEST_SQUARE = 0.0295
"""Of (m - 1) / (m + 1), for m between the roots of a half and of two."""


def _pieces(constant: Fraction, bits: int) -> tuple[float, float]:
    """So many bits after the point, and the rest."""
    high = Fraction(round(constant * 2**bits), 2**bits)
    return float(high), float(constant - high)


def _by_pairs(x: Value, coefficients: Sequence[float]) -> Value:
    """A polynomial by Estrin's scheme, since a power is one long chain that waits on each step."""
    terms = [x.b.like(x, coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        terms = [
            x.b.intrinsic("fmuladd", pair[1], x, pair[0]) if len(pair) == 2 else pair[0]
            for pair in batched(terms, 2)
        ]
        x *= x
    return terms[0]


def _arctanh_tail(square: Decimal) -> Decimal:
    """(3 arctanh(s) - 3 s - s^3) / s^5"""
    return sum([3 * square**n / (2 * n + 5) for n in range(30)], Decimal(0))


def _wide_logarithm(x: Value) -> tuple[Value, Value]:
    """26 bits of the logarithm of a double, and what they leave over, good to 63 in all."""
    exponent, f = split_exponent(x)
    # log(1 + f) is 2 arctanh(s). The cube of the first 17 bits of s is exact.
    inverse, f_high = x.b.like(x, 1) / (f + 2), head(f, 26)
    high = head(f * inverse, 17)
    low = (f - high * 2 - high * f_high - high * (f - f_high)) * inverse
    s, high_square = high + low, high * high
    square, first, second = s * s, high * 3, high_square * high
    tail = square * square * s * _by_pairs(square, fitted(_arctanh_tail, 0, _LARGEST_SQUARE, 8))
    high, low = _sum(first, second, low * (square + s * high + high_square + 3) + tail)
    high, low = _product(high, low, Fraction(2, 3))
    ln2_high, ln2_low = _pieces(LN2, 40)
    return _sum(exponent * ln2_high, high, low + exponent * ln2_low)


def _sum(large: Value, middle: Value, small: Value) -> tuple[Value, Value]:
    high = head(large + middle + small, 26)
    return high, large - high + middle + small


def _product(high: Value, low: Value, constant: Fraction) -> tuple[Value, Value]:
    first, rest = _pieces(constant, 25)
    return high * first, high * rest + low * float(constant)


def _doubled_logarithm(x: Value) -> Value:
    """That of a float32, as a double that is good to 38 bits."""
    exponent, f = [part.cast("fpext", F64) for part in split_exponent(x)]
    s = f / (f + 2)
    tail = [term * 2 / 3 for term in fitted(_arctanh_tail, 0, _LARGEST_SQUARE, 3)]
    return exponent * float(LN2) + s * _by_pairs(s * s, [2, 2 / 3, *tail])


def _wide_exp(high: Value, low: Value) -> Value:
    """The one rounding that matters comes last."""
    b, (ln2_high, ln2_low) = high.b, _pieces(LN2, 40)
    low, high = b.select(abs(high) < 750, low, 0), clamped(high, 750)
    count, whole = nearest(high * float(1 / LN2))
    high, low = high - whole * ln2_high, low - whole * ln2_low
    r = high + low
    first = r + 1
    rest = r * r * _by_pairs(r, [1 / factorial(n) for n in range(2, 15)])
    return scaled(first + (1 - first + r + (high - r + low) * first + rest), count)


def _positive_power(x: Value, y: Value) -> Value:
    if x.type.bits == 64:
        (high, low), y_high = _wide_logarithm(x), head(y, 26)
        return _wide_exp(y_high * high, (y - y_high) * high + y * low)
    power = clamped(_doubled_logarithm(x) * y.cast("fpext", F64), 110)
    count, whole = nearest(power * float(1 / LN2))
    series = _by_pairs(power - whole * float(LN2), [1 / factorial(n) for n in range(9)])
    return (series * power_of_two(count, series)).cast("fptrunc", F32)


def power(x: Value, y: Value) -> Value:
    # Any larger exponent is even too, and takes every base but 1 and -1 out of range.
    y = clamped(y, 2.0**64)
    result = Variable(_positive_power(abs(x), y))
    with x.b.when(any_lane(~((x > 0) & (x < inf) & y.equals(y))), [result]):
        result.value = _special_power(x, y, result.value)
    return result.value


def _special_power(x: Value, y: Value, of_size: Value) -> Value:
    """As C99 has it, given the power of the magnitude if that is positive and finite."""
    b, size = x.b, abs(x)
    is_ordinary, growth = (size > 0) & (size < inf), y * (size - 1)
    result = b.select(is_ordinary, of_size, b.select(growth < 0, 0, growth * inf))
    is_whole, is_even = [rint(v).equals(v) for v in (y, y * 0.5)]
    result = b.select(is_whole & ~is_even, copysign(result, x), result)
    result = b.select(is_ordinary & (x < 0) & ~is_whole, nan, result)
    return b.select(x.equals(1) | y.equals(0), 1, result)


def half_power(x: Value, halves: int) -> Value:
    """`pow` for an odd number of halves."""
    b = x.b
    # Adding zero takes the sign from a zero.
    x = b.select(x.equals(-inf), inf, x + 0)
    total = b.intrinsic("sqrt", x)
    if halves < -1:
        # This keeps the divisor in range wherever the quotient is.
        margin = 2.0 ** (FORMATS[x.type.bits].mantissa + 4)
        scale = b.select(x > 1, 1 / margin, b.like(x, margin))
        total *= scale
    else:
        scale = b.like(x, 1)
    for _ in range(abs(halves) // 2):
        total *= x
    return total if halves > 0 else scale / total


def integer_power(x: Value, y: Value, *, signed: bool) -> Value:
    """It wraps. With a negative exponent it is the quotient, truncated."""
    b = x.b
    is_negative = y.compare("<", 0, unsigned=not signed)
    total, square = Variable(b.like(x, 1)), Variable(x)
    bits = Variable(b.select(is_negative, y & 1, y))
    with b.repeat([total, square, bits]) as again:
        total.value *= b.select((bits.value & 1).differs(0), square.value, 1)
        square.value *= square.value
        bits.value >>= 1
        again.value = any_lane(bits.value.differs(0))
    return b.select(is_negative & x.differs(1) & x.differs(-1), 0, total.value)


def logarithm_to(x: Value, log_of_base: Fraction) -> Value:
    if x.type.bits == 32:
        result = (_doubled_logarithm(x) * float(1 / log_of_base)).cast("fptrunc", F32)
    else:
        high, low = _product(*_wide_logarithm(x), 1 / log_of_base)
        result = high + low
    return as_logarithm(x, result)


def exp2(x: Value) -> Value:
    form = FORMATS[x.type.bits]
    x = clamped(x, form.bias + form.mantissa + 2)
    count, whole = nearest(x)
    terms = [float(LN2**n / factorial(n)) for n in range(form.exp_terms + 1)]
    return scaled(polynomial(x - whole, terms), count)


def cbrt(x: Value) -> Value:
    size = abs(x)
    # A guess whose square is exact, and then one step of Halley's method.
    guess = head(exp(logarithm(size) * (1 / 3)), (FORMATS[x.type.bits].mantissa + 1) // 2)
    quotient = size / (guess * guess)
    root = guess + guess * ((quotient - guess) / (guess * 2 + quotient))
    return x.b.select((size > 0) & (size < inf), copysign(root, x), x)
