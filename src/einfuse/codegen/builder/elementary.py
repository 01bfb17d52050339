"""Elementary functions of vectors.

LLVM would turn its own into calls, one lane at a time. Here the common ones are polynomials, good to
a few units in the last place, and only what is rare or complex goes to the C library.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from math import factorial, inf, log, nan, pi, sqrt
from typing import NamedTuple

from einfuse.codegen.builder.ir import F64, I32, I64, IMPORT_PREFIX, Type, Value, Variable

LIBRARY_FUNCTIONS = ("sin", "cos", "cexp", "clog", "csqrt", "csin", "ccos", "ctanh", "cpow")

LN2 = Fraction("0.6931471805599453094172321214581765680755001343602552541206800094933936")
HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529104874722961539082")
COMPLEX = Type("{double, double}", 128)


class _Format(NamedTuple):
    bits: Type
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int
    sine_terms: int
    short: int
    """Bits in each piece of a constant that an integer is to multiply exactly."""


FORMATS = {32: _Format(I32, 23, 127, 7, 4, 5, 11), 64: _Format(I64, 52, 1023, 13, 10, 9, 32)}


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = x.b.like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.b.intrinsic("fmuladd", total, x, x.b.like(x, coefficient))
    return total


def copysign(size: Value, sign: Value) -> Value:
    return size.b.intrinsic("copysign", size, sign)


def signbit(x: Value) -> Value:
    return x.cast("bitcast", FORMATS[x.type.bits].bits) < 0


def head(x: Value, bits: int) -> Value:
    """With only its first significant bits."""
    form = FORMATS[x.type.bits]
    return (x.cast("bitcast", form.bits) & -(1 << form.mantissa + 1 - bits)).cast("bitcast", x.type)


def nearest(x: Value) -> tuple[Value, Value]:
    """The nearest whole number, as an integer and as a float, for x that is not huge."""
    form = FORMATS[x.type.bits]
    # Adding this leaves no bits for a fraction, so the adder rounds and the integer can be read off.
    magic = x.b.like(x, 1.5 * 2**form.mantissa)
    shifted = x + magic
    return shifted.cast("bitcast", form.bits) - magic.cast("bitcast", form.bits), shifted - magic


def _reduce(x: Value, period: Fraction, pieces: int) -> tuple[Value, Value]:
    """The nearest whole number of periods, as an integer, and what is left of x."""
    form, rest = FORMATS[x.type.bits], period
    periods, count = nearest(x * float(1 / period))
    for piece in range(pieces):
        scale = 2 ** (form.short * (piece + 1) - 1)
        part = rest if piece == pieces - 1 else Fraction(round(rest * scale), scale)
        x, rest = x - count * float(part), rest - part
    return periods, x


def power_of_two(exponent: Value, like: Value) -> Value:
    form = FORMATS[like.type.bits]
    return ((exponent + form.bias) << form.mantissa).cast("bitcast", like.type)


def exp_parts(x: Value) -> tuple[Value, Value]:
    """n and p, where exp(x) is 2^n (1 + p)."""
    count, r = _reduce(x, LN2, 2)
    terms = range(2, FORMATS[x.type.bits].exp_terms + 1)
    return count, r + r * r * polynomial(r, [1 / factorial(n) for n in terms])


def clamped(x: Value, limit: float) -> Value:
    """A NaN stays one."""
    return x.b.select(x > limit, limit, x.b.select(x < -limit, -limit, x))


def scaled(x: Value, exponent: Value) -> Value:
    """x 2^exponent, in two steps, each by a normal number even where the result is not one."""
    half = x.b.emit(exponent.type, f"ashr {exponent}, {x.b.like(exponent, 1).name}")
    return x * power_of_two(half, x) * power_of_two(exponent - half, x)


def exp(x: Value) -> Value:
    form = FORMATS[x.type.bits]
    count, p = exp_parts(clamped(x, (form.bias + form.mantissa + 2) * log(2)))
    return scaled(p + 1, count)


def expm1(x: Value) -> Value:
    b, limit = x.b, (FORMATS[x.type.bits].bias + 1.25) * log(2)
    count, p = exp_parts(b.select(x < -40, -40, b.select(x > limit, limit, x)))
    # Halved, so that the last power of two is finite.
    half = power_of_two(count - 1, x)
    return b.select(abs(x) < 2.0**-60, x, (p * half + (half - 0.5)) * 2)


def tanh(x: Value) -> Value:
    count, p = exp_parts(clamped(abs(x), 20) * 2)
    scale = power_of_two(count, x)
    minus_one = p * scale + (scale - 1)
    return x.b.intrinsic("copysign", minus_one / (minus_one + 2), x)


def sigmoid(x: Value) -> Value:
    small = exp(-abs(x))
    return x.b.select(x >= 0, 1, small) / (small + 1)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """e and f, where x is 2^e (1 + f), and 1 + f is between the roots of a half and of two."""
    b, form = x.b, FORMATS[x.type.bits]
    is_tiny = x < 2.0 ** (1 - form.bias)
    bits = b.select(is_tiny, x * 2.0**form.mantissa, x).cast("bitcast", form.bits)
    pivot = b.like(x, sqrt(0.5)).cast("bitcast", form.bits)
    moved = bits - pivot + (form.bias << form.mantissa)
    f = ((moved & ((1 << form.mantissa) - 1)) + pivot).cast("bitcast", x.type) - 1
    exponent = ((moved >> form.mantissa).cast("trunc", I32) - form.bias).cast("sitofp", x.type)
    return b.select(is_tiny, exponent - form.mantissa, exponent), f


def as_logarithm(x: Value, result: Value) -> Value:
    """The result if x is positive and finite, and otherwise what any logarithm gives."""
    special = x.b.select(x.equals(0), -inf, x.b.select(x < 0, nan, x))
    return x.b.select((x > 0) & (x < inf), result, special)


def logarithm(x: Value) -> Value:
    form, (exponent, f) = FORMATS[x.type.bits], split_exponent(x)
    s = f / (f + 2)
    series = s * s * polynomial(s * s, [2 / (2 * n + 3) for n in range(form.log_terms)])
    high = Fraction(round(LN2 * 2**form.short), 2**form.short)
    result = exponent * float(high) + (f - (s * (f - series) - exponent * float(LN2 - high)))
    return as_logarithm(x, result)


def log1p(x: Value) -> Value:
    total = x + 1
    lost = x.b.select((total > 0) & (total < inf), (x - (total - 1)) / total, 0)
    return x.b.select(total.equals(1), x, logarithm(total) + lost)


def any_lane(mask: Value) -> Value:
    lanes = mask.type.lanes
    return mask.b.emit(Type(f"i{lanes}", lanes), f"bitcast {mask} to i{lanes}").differs(0)


def _quadrant(x: Value) -> tuple[Value, Value, Value]:
    """The nearest number of quarter turns, and the sine and cosine of what is left."""
    form = FORMATS[x.type.bits]
    quarters, r = _reduce(x, HALF_PI, 4)
    square = r * r
    signs = [(-1) ** n for n in range(form.sine_terms + 1)]
    odd = r + r * square * polynomial(
        square, [signs[n] / factorial(2 * n + 1) for n in range(1, form.sine_terms)]
    )
    even = polynomial(square, [sign / factorial(2 * n) for n, sign in enumerate(signs)])
    return quarters, x.b.select(x.equals(0), x, odd), even


def _unless_large(x: Value, value: Value, otherwise: Callable[[], Value]) -> Value:
    """`_quadrant` cannot reduce a large angle."""
    form, result = FORMATS[x.type.bits], Variable(value)
    is_large = abs(x) > 2.0 ** (form.mantissa - form.short) * pi / 2
    with x.b.when(any_lane(is_large), [result]):
        result.value = x.b.select(is_large, otherwise(), value)
    return result.value


def sine(x: Value, name: str) -> Value:
    """The name is "sin" or "cos"."""
    quarters, odd, even = _quadrant(x)
    quarters += int(name == "cos")
    value = x.b.select((quarters & 1).differs(0), even, odd)
    value = x.b.select((quarters & 2).differs(0), -value, value)
    return _unless_large(x, value, lambda: library(name, [x])[0])


def tan(x: Value) -> Value:
    quarters, odd, even = _quadrant(x)
    is_turned = (quarters & 1).differs(0)
    value = x.b.select(is_turned, -even, odd) / x.b.select(is_turned, odd, even)
    return _unless_large(x, value, lambda: library("sin", [x])[0] / library("cos", [x])[0])


def hypot(x: Value, y: Value) -> Value:
    b, x, y = x.b, abs(x), abs(y)
    # Scaled by a power of two, so that the squares stay in range.
    limit, total = 2.0 ** (FORMATS[x.type.bits].bias * 2 // 5), x + y
    is_large, is_small = total > limit, total < 1 / limit
    scale, back = [
        b.select(is_large, 1 / factor, b.select(is_small, factor, b.like(x, 1)))
        for factor in (limit**2, limit**-2)
    ]
    u, v = x * scale, y * scale
    return b.select(x.equals(inf) | y.equals(inf), inf, b.intrinsic("sqrt", u * u + v * v) * back)


def library(name: str, operands: Sequence[Value], *, is_complex: bool = False) -> list[Value]:
    """A function of the C library, in double precision. Complex numbers go as pairs of parts."""
    b, type = operands[0].b, operands[0].type
    size = 8 * type.lanes
    memory = b.reserve(size * len(operands))
    for n, operand in enumerate(operands):
        (memory + n * size).store(operand.cast("fpext", F64))
    with b.loop(0, size, 8) as lane:
        arguments = [(memory + lane + n * size).load(F64) for n in range(len(operands))]
        result = b.call(IMPORT_PREFIX + name, COMPLEX if is_complex else F64, *arguments)
        parts = (
            [b.emit(F64, f"extractvalue {result}, {n}") for n in range(2)]
            if is_complex
            else [result]
        )
        for n, part in enumerate(parts):
            (memory + lane + n * size).store(part)
    return [
        (memory + n * size).load(F64.times(type.lanes)).cast("fptrunc", type)
        for n in range(len(parts))
    ]
