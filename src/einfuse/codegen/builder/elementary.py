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

LIBRARY_FUNCTIONS = ("sin", "cos", "pow", "cexp", "clog", "csqrt", "csin", "ccos", "ctanh", "cpow")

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


def _reduce(x: Value, period: Fraction, pieces: int) -> tuple[Value, Value]:
    """The nearest whole number of periods, as an integer, and what is left of x."""
    form = FORMATS[x.type.bits]
    # Adding this leaves no bits for a fraction, so the adder rounds and the integer can be read off.
    magic = x.b.like(x, 1.5 * 2**form.mantissa)
    shifted = x * float(1 / period) + magic
    count, rest = shifted - magic, period
    for piece in range(pieces):
        scale = 2 ** (form.short * (piece + 1) - 1)
        part = rest if piece == pieces - 1 else Fraction(round(rest * scale), scale)
        x, rest = x - count * float(part), rest - part
    return shifted.cast("bitcast", form.bits) - magic.cast("bitcast", form.bits), x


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


def exp(x: Value) -> Value:
    form = FORMATS[x.type.bits]
    count, p = exp_parts(clamped(x, (form.bias + form.mantissa + 2) * log(2)))
    # In two halves, each of which is a normal number even where the result is not.
    half = x.b.emit(count.type, f"ashr {count}, {x.b.like(count, 1).name}")
    return (p + 1) * power_of_two(half, x) * power_of_two(count - half, x)


def tanh(x: Value) -> Value:
    count, p = exp_parts(clamped(abs(x), 20) * 2)
    scale = power_of_two(count, x)
    minus_one = p * scale + (scale - 1)
    return x.b.intrinsic("copysign", minus_one / (minus_one + 2), x)


def sigmoid(x: Value) -> Value:
    small = exp(-abs(x))
    return x.b.select(x >= 0, 1, small) / (small + 1)


def logarithm(x: Value) -> Value:
    b, form = x.b, FORMATS[x.type.bits]
    is_tiny = x < 2.0 ** (1 - form.bias)
    bits = b.select(is_tiny, x * 2.0**form.mantissa, x).cast("bitcast", form.bits)
    # Splits x into a power of two and a number between the roots of a half and of two.
    pivot = b.like(x, sqrt(0.5)).cast("bitcast", form.bits)
    moved = bits - pivot + (form.bias << form.mantissa)
    f = ((moved & ((1 << form.mantissa) - 1)) + pivot).cast("bitcast", x.type) - 1
    exponent = ((moved >> form.mantissa).cast("trunc", I32) - form.bias).cast("sitofp", x.type)
    exponent = b.select(is_tiny, exponent - form.mantissa, exponent)
    s = f / (f + 2)
    series = s * s * polynomial(s * s, [2 / (2 * n + 3) for n in range(form.log_terms)])
    high = Fraction(round(LN2 * 2**form.short), 2**form.short)
    result = exponent * float(high) + (f - (s * (f - series) - exponent * float(LN2 - high)))
    return b.select(
        (x > 0) & (x < inf), result, b.select(x.equals(0), -inf, b.select(x < 0, nan, x))
    )


def any_lane(mask: Value) -> Value:
    lanes = mask.type.lanes
    return mask.b.emit(Type(f"i{lanes}", lanes), f"bitcast {mask} to i{lanes}").differs(0)


def _sine(x: Value, name: str) -> Value:
    b, form = x.b, FORMATS[x.type.bits]
    quarters, r = _reduce(x, HALF_PI, 4)
    quarters += int(name == "cos")
    square = r * r
    signs = [(-1) ** n for n in range(form.sine_terms + 1)]
    odd = r + r * square * polynomial(
        square, [signs[n] / factorial(2 * n + 1) for n in range(1, form.sine_terms)]
    )
    even = polynomial(square, [sign / factorial(2 * n) for n, sign in enumerate(signs)])
    value = b.select((quarters & 1).differs(0), even, b.select(x.equals(0), x, odd))
    result = Variable(b.select((quarters & 2).differs(0), -value, value))
    is_large = abs(x) > 2.0 ** (form.mantissa - form.short) * pi / 2
    with b.when(any_lane(is_large), [result]):
        result.value = b.select(is_large, library(name, [x])[0], result.value)
    return result.value


def hypot(x: Value, y: Value) -> Value:
    b, x, y = x.b, abs(x), abs(y)
    large, small = b.select(x > y, x, y), b.select(x > y, y, x)
    ratio = b.select(small.equals(0), 0, small / large)
    return b.select(
        x.equals(inf) | y.equals(inf), inf, large * b.intrinsic("sqrt", ratio * ratio + 1)
    )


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


REAL_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "log": logarithm,
    "sqrt": lambda x: x.b.intrinsic("sqrt", x),
    "sin": lambda x: _sine(x, "sin"),
    "cos": lambda x: _sine(x, "cos"),
    "tanh": tanh,
    "sigmoid": sigmoid,
    "pow": lambda x, p: library("pow", [x, p])[0],
}
