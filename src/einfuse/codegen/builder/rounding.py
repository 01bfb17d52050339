"""Rounding to whole numbers, and division with a remainder.

LLVM's own rounding is a call on processors without the instruction, so here the adder does it.
"""

from __future__ import annotations

from math import inf, nan

from einfuse.codegen.builder.elementary import FORMATS, any_lane, copysign, head
from einfuse.codegen.builder.ir import Value, Variable


def rint(x: Value) -> Value:
    """A tie goes to the even one."""
    size, whole = abs(x), 2.0 ** FORMATS[x.type.bits].mantissa
    return x.b.select(size < whole, copysign(size + whole - whole, x), x)


def floor(x: Value) -> Value:
    nearest = rint(x)
    return x.b.select(nearest > x, nearest - 1, nearest)


def ceil(x: Value) -> Value:
    return -floor(-x)


def trunc(x: Value) -> Value:
    return copysign(floor(abs(x)), x)


def fmod(x: Value, y: Value) -> Value:
    """Exact, by long division. A quotient of up to half the precision takes one step."""
    b, half = x.b, (FORMATS[x.type.bits].mantissa + 1) // 2
    base = 2.0 ** (half - 1)
    is_defined = (abs(x) < inf) & (abs(y) > 0)
    is_divided = is_defined & (abs(y) < inf)
    unit = b.select(is_divided, abs(y), 1)
    rest, divisor = Variable(b.select(is_divided, abs(x), 0)), Variable(unit)
    with b.repeat([rest, divisor]) as again:
        # The divisor climbs until the quotient is one digit, and then comes back down.
        r, d = rest.value, divisor.value
        is_far, is_raised, high = r >= d * base, d > unit, head(d, half)
        digit = floor(r / d)
        left = r - digit * high - digit * (d - high)
        # The division may have rounded up to a whole number.
        left = b.select(left < 0, left + d, left)
        rest.value = b.select(is_far, r, left)
        divisor.value = b.select(is_far, d * base, b.select(is_raised, d * (1 / base), d))
        again.value = any_lane(is_far | is_raised)
    return b.select(is_divided, copysign(rest.value, x), b.select(is_defined, x, nan))


def _is_across(rest: Value, divisor: Value) -> Value:
    """Whether a truncated quotient is one more than the floor."""
    return rest.differs(0) & ((rest < 0) ^ (divisor < 0))


def remainder(x: Value, y: Value) -> Value:
    """It has the divisor's sign, unless it is zero."""
    rest = fmod(x, y)
    return x.b.select(_is_across(rest, y), rest + y, rest)


def floor_divide(x: Value, y: Value) -> Value:
    """As Python does it, so that it agrees with the remainder."""
    b, rest, plain = x.b, fmod(x, y), x / y
    near = (x - rest) / y
    near = b.select(_is_across(rest, y), near - 1, near)
    below = floor(near)
    whole = b.select(near - below > 0.5, below + 1, below)
    return b.select(y.equals(0), plain, b.select(near.equals(0), copysign(near, plain), whole))


def divide_integers(x: Value, y: Value, *, signed: bool, floors: bool) -> tuple[Value, Value]:
    """The quotient and the remainder. Both are 0 for a divisor of 0, and nothing traps."""
    b, is_zero = x.b, y.equals(0)
    divisor = b.select(is_zero | y.equals(-1) if signed else is_zero, 1, y)
    quotient = b.emit(x.type, f"{'s' if signed else 'u'}div {x}, {divisor.name}")
    rest = x - quotient * divisor
    if signed:
        quotient = b.select(y.equals(-1), -x, quotient)
    if signed and floors:
        is_across = _is_across(rest, y)
        quotient, rest = (
            b.select(is_across, quotient - 1, quotient),
            b.select(is_across, rest + y, rest),
        )
    return b.select(is_zero, 0, quotient), rest
