"""The functions that `elementary.library` calls, for a device that has no C library.

They take scalar doubles, and rely on a fused multiply-add. Special values follow C99.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from math import factorial, inf, nan, pi

from einfuse.codegen.builder.angles import arctan2
from einfuse.codegen.builder.elementary import (
    COMPLEX,
    HALF_PI,
    clamped,
    copysign,
    exp,
    exp_parts,
    hypot,
    logarithm,
    polynomial,
    power_of_two,
    sine,
    tanh,
)
from einfuse.codegen.builder.ir import F64, I64, IMPORT_PREFIX, Module, Value, integer

type Complex = tuple[Value, Value]

_EXP_LIMIT = 1500
"""Beyond this, exp times any double but zero has overflowed, or has vanished."""


def define_library(module: Module) -> None:
    """Replace the module's declarations of library functions with definitions."""
    for name, (emit, arity) in _FUNCTIONS.items():
        if module.declarations.pop(IMPORT_PREFIX + name, None) is None:
            continue
        returns = F64 if arity == 1 else COMPLEX
        with module.function(IMPORT_PREFIX + name, returns, [F64] * arity, internal=True) as b:
            result = emit(*b.arguments)
            if not isinstance(result, Value):
                half = b.emit(returns, f"insertvalue {returns} poison, {result[0]}, 0")
                result = b.emit(returns, f"insertvalue {half}, {result[1]}, 1")
            b.give(result)


@dataclass(frozen=True)
class _Wide:
    """A number of about 106 bits: the nearest double, and what that leaves over."""

    high: Value
    low: Value

    @staticmethod
    def of(x: Value) -> _Wide:
        return _Wide(x, x.b.like(x, 0))

    @staticmethod
    def sum(x: Value, y: Value) -> _Wide:
        total = x + y
        taken = total - x
        return _Wide(total, (x - (total - taken)) + (y - taken))

    def _like(self, other: _Wide | Fraction | int) -> _Wide:
        if isinstance(other, _Wide):
            return other
        parts = float(other), float(other - Fraction(float(other)))
        return _Wide(*[self.high.b.constant(F64, part) for part in parts])

    def _plus_smaller(self, more: Value) -> _Wide:
        low = self.low + more
        high = self.high + low
        return _Wide(high, low - (high - self.high))

    def __add__(self, other: _Wide | Fraction | int) -> _Wide:
        other = self._like(other)
        lows = _Wide.sum(self.low, other.low)
        return _Wide.sum(self.high, other.high)._plus_smaller(lows.high)._plus_smaller(lows.low)

    def __mul__(self, other: _Wide | Fraction | int) -> _Wide:
        other = self._like(other)
        high = self.high * other.high
        exact = _Wide(high, high.b.intrinsic("fma", self.high, other.high, -high))
        return exact._plus_smaller(self.high * other.low + self.low * other.high)


def _scaled(x: Value, y: Value, exponent: Value) -> Value:
    """x y 2^exponent, in steps that stay in range wherever the result does."""
    third = x.b.emit(I64, f"sdiv {exponent}, 3")
    step = power_of_two(third, x)
    # x may be subnormal, so it is scaled up exactly before anything rounds.
    return x * step * power_of_two(exponent - third * 2, x) * (y * step)


def _two_over_pi(bits: int) -> int:
    """Its first bits, from pi/2 = 1 + 1/3 (1 + 2/5 (1 + 3/7 (...))), which gains one a term."""
    precision = bits + 64
    half_pi = one = 1 << precision
    for n in range(precision, 0, -1):
        half_pi = one + half_pi * n // (2 * n + 1)
    return (one << bits) // half_pi


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """The nearest number of them modulo 4, and the angle left over, for x of at least a half.

    This is Payne and Hanek's reduction. The early bits of 2/pi add only whole turns and the late
    ones too little to matter, so x is multiplied by a window of them, with 190 after the point.
    """
    b, bits, i192 = x.b, x.cast("bitcast", I64), integer(192)
    # The largest doubles are an integer times 2^971. Their window is the end of the table.
    digits = _two_over_pi(971 + 190)
    table = b.table(I64, [digits >> 64 * n & (2**64 - 1) for n in range(20)])
    shift = b.word(b.maximum(b.minimum(2046 - (bits >> 52), 1024), 0))
    words = [(table + ((shift >> 6) + n) * 8).load(I64) for n in range(4)]
    window = b.constant(i192, 0)
    for n in range(3):
        window |= b.intrinsic("fshr", words[n + 1], words[n], shift).cast("zext", i192) << 64 * n
    product = window * (bits & (2**52 - 1) | 2**52).cast("zext", i192)
    # Up to 62 bits of the fraction cancel. Pieces of 48 bits are exact as doubles.
    rounded = product + 2**189
    first, second, third = [
        ((rounded >> 190 - n).cast("trunc", I64) & (2**48 - 1)).cast("sitofp", F64) * 2.0**-n
        for n in (48, 96, 144)
    ]
    fraction = _Wide.sum(first - 0.5, second) + _Wide.of(third)
    return (rounded >> 190).cast("trunc", I64), (fraction * HALF_PI).high


def _sine(x: Value, quarters_ahead: int) -> Value:
    b, size = x.b, abs(x)
    quarters, r = _quarter_turns(size)
    quarters = b.select(size < pi / 4, 0, quarters) + quarters_ahead
    r = b.select(size < pi / 4, size, r)
    square, taylor = r * r, [(-1) ** (n // 2) / factorial(n) for n in range(19)]
    odd = r + r * square * polynomial(square, taylor[3::2])
    value = b.select((quarters & 1).differs(0), polynomial(square, taylor[::2]), odd)
    return b.select(size < inf, b.select((quarters & 2).differs(0), -value, value), nan)


def _direction(angle: Value, growth: Value) -> Complex:
    """Cosine and sine. Where the growth is infinite, so is a result, even if the angle is lost."""
    cos, sin = sine(angle, "cos"), sine(angle, "sin")
    return angle.b.select(cos.differs(cos) & abs(growth).equals(inf), 1, cos), sin


def _unless_zero(factor: Value, product: Value) -> Value:
    """A product that is zero if this factor is, even where another is NaN."""
    return factor.b.select(factor.equals(0) & product.differs(product), factor, product)


def _cexp(x: Value, y: Value) -> Complex:
    count, p = exp_parts(clamped(x, _EXP_LIMIT))
    real, imaginary = [_scaled(part, p + 1, count) for part in _direction(y, x)]
    return real, _unless_zero(x.b.select(x.equals(-inf), 0, y), imaginary)


def _hyperbolic(y: Value, of_cosh: Value, of_sinh: Value) -> Complex:
    """Multiples of cosh(y) and sinh(y), which can be in range where those two are not."""
    count, p = exp_parts(clamped(abs(y), _EXP_LIMIT))
    cosh = (p + 1) * (exp(abs(y) * -2) + 1) * 0.5
    real, imaginary = _scaled(of_cosh, cosh, count), _scaled(of_sinh, cosh * tanh(y), count)
    return _unless_zero(of_cosh, real), _unless_zero(of_sinh, _unless_zero(y, imaginary))


def _csin(x: Value, y: Value) -> Complex:
    cos, sin = _direction(x, y)
    return _hyperbolic(y, sin, cos)


def _ccos(x: Value, y: Value) -> Complex:
    cos, sin = _direction(x, y)
    return _hyperbolic(y, cos, -sin)


def _ctanh(x: Value, y: Value) -> Complex:
    # (sinh cosh + i sin cos) / (sinh^2 + cos^2), with cosh^2 divided out so that none overflows.
    (cos, sin), t, decay = _direction(y, x), tanh(x), exp(abs(x) * -2)
    damped = cos * (decay * 4 / (decay * (decay + 2) + 1))
    below = t * t + damped * cos
    imaginary = _unless_zero(x.b.select(abs(x).equals(inf), 0, y), damped * sin / below)
    return _unless_zero(x, t / below), imaginary


def _clog(x: Value, y: Value) -> Complex:
    b, is_steep = x.b, abs(y) > abs(x)
    large, small = abs(b.select(is_steep, y, x)), abs(b.select(is_steep, x, y))
    ratio = b.select(small.equals(large), (small > 0).cast("uitofp", F64), small / large)
    # Far from the unit circle, the larger part is divided out so that the squares stay in range.
    is_near = (large > 0.125) & (large < 8)
    u, v = _Wide.of(b.select(is_near, large, 1)), _Wide.of(b.select(is_near, small, ratio))
    # Near it, taking 1 away first keeps every bit of what survives the cancellation.
    square = u * u + -1 + v * v + 1
    real = (logarithm(square.high) + square.low / square.high) * 0.5
    real += logarithm(b.select(is_near, 1, large))
    return b.select(large.equals(inf) | small.equals(inf), inf, real), arctan2(y, x)


def _csqrt(x: Value, y: Value) -> Complex:
    # Scaled so that the sum below neither overflows nor is subnormal.
    b = x.b
    root = b.select(abs(x) + abs(y) < 1, 2.0**54, b.like(x, 0.5))
    u, v = abs(x) * (root * root), y * (root * root)
    large = b.intrinsic("sqrt", (u + hypot(u, v)) * 0.5) / root
    small = b.select(large.equals(0), 0, abs(y) / (large * 2))
    large, small = [b.select(abs(y).equals(inf), inf, part) for part in (large, small)]
    return b.select(x < 0, small, large), copysign(b.select(x < 0, large, small), y)


def _cpow(x: Value, y: Value, u: Value, v: Value) -> Complex:
    size, angle = _clog(x, y)
    real, imaginary = _cexp(u * size - v * angle, u * angle + v * size)
    is_one = u.equals(0) & v.equals(0)
    return x.b.select(is_one, 1, real), x.b.select(is_one, 0, imaginary)


_FUNCTIONS: dict[str, tuple[Callable[..., Value | Complex], int]] = {
    "cexp": (_cexp, 2),
    "clog": (_clog, 2),
    "csqrt": (_csqrt, 2),
    "csin": (_csin, 2),
    "ccos": (_ccos, 2),
    "ctanh": (_ctanh, 2),
    "cpow": (_cpow, 4),
    "sin": (lambda x: _sine(x, 0) * copysign(x.b.like(x, 1), x), 1),
    "cos": (lambda x: _sine(x, 1), 1),
}
"""Each with its number of arguments. Sine and cosine come last, since the others declare them."""
