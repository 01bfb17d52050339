"""Exact scaling by powers of two. An exponent is a whole number, held in the same type of float."""

from __future__ import annotations

from einfuse.codegen.builder.elementary import FORMATS
from einfuse.codegen.builder.ir import Value


def larger(one: Value, other: Value) -> Value:
    """It is `other` if either is a NaN."""
    return one.b.select(one > other, one, other)


def exponent_of(size: Value) -> Value:
    """Of a number that is not negative. Zero and subnormals have one less than any normal number."""
    form = FORMATS[size.type.bits]
    # The last bit of this number is worth 1, so an integer can be laid over its mantissa.
    unit = size.b.like(size, 2.0**form.mantissa).cast("bitcast", form.bits)
    field = size.cast("bitcast", form.bits) >> form.mantissa
    return (field | unit).cast("bitcast", size.type) - (2.0**form.mantissa + form.bias)


def factors_for(exponent: Value) -> tuple[Value, Value]:
    """Two numbers whose product is 2^exponent, or as near as two can come."""
    form, b = FORMATS[exponent.type.bits], exponent.b

    def within_range(x: Value) -> Value:
        limit = form.bias - 1
        return larger(b.select(x < limit, x, limit), b.like(x, -limit))

    def power(x: Value) -> Value:
        field = (x + (2.0**form.mantissa + form.bias)).cast("bitcast", form.bits)
        return (field << form.mantissa).cast("bitcast", x.type)

    first = within_range(exponent)
    # The lesser part goes first, so that a subnormal result is rounded only once.
    return power(within_range(exponent - first)), power(first)
