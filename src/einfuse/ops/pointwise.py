"""Operations on each element. The primitives are in `program/pointwise.py`, with their spellings."""

from __future__ import annotations

from inspect import Parameter, Signature
from math import inf
from typing import Any

import numpy as np

from einfuse import dtypes
from einfuse.errors import DTypeError, NumberError
from einfuse.execute.constants import fits_no_type
from einfuse.ops.table import OPERATIONS, Bound, composite, reader, site
from einfuse.program.pointwise import PRIMITIVES, Primitive
from einfuse.program.terms import Term

LARGEST_UNROLLED_POWER = 64
LARGEST_HALF_POWER = 4.5
"""Each factor adds a rounding."""

_OPERAND_NAMES = {1: ["x"], 2: ["a", "b"], 3: ["condition", "a", "b"]}


def _applied(*terms: Term, name: str) -> Term:
    g = terms[0].graph
    if name == "abs" and g.promotion.abs_rises_at_zero and terms[0].dtype.kind == "float":
        name = "rising_abs"
    return g.pointwise(name, *terms)


def _enter(name: str, primitive: Primitive) -> None:
    own, count, compares = site(_applied, name=name), primitive.operands, primitive.gives == "bool"

    def bind(*operands: Any) -> Bound:
        if len(operands) != count:
            raise TypeError(f"{name} takes {count} operands, not {len(operands)}")
        if compares and int in map(type, operands):
            operands = tuple(map(_comparable, operands, operands[::-1]))
        return own, operands

    bind.__name__, bind.__doc__ = name, primitive.summary
    bind.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter(operand, Parameter.POSITIONAL_ONLY) for operand in _OPERAND_NAMES[count]]
    )
    direct = None if compares else own
    reader(primitive.spelled, takes_out=not primitive.conditions, site=direct, arity=count)(bind)


def _comparable(number: Any, other: Any) -> Any:
    """To NumPy's integers, one that fits in no type is as good as infinite."""
    dtype = getattr(other, "dtype", None)
    if fits_no_type(number) and isinstance(dtype, np.dtype) and dtype.kind in "iu":
        return inf if number > 0 else -inf
    return number


for _name, _primitive in PRIMITIVES.items():
    if _primitive.spelled:
        _enter(_name, _primitive)


@reader("greater torch:gt torch:.gt operator:gt lax:gt", takes_out=True)
def greater(a: Any, b: Any, /) -> Bound:
    return OPERATIONS["less"].bind(b, a)


@reader("greater_equal torch:ge torch:.ge operator:ge lax:ge", takes_out=True)
def greater_equal(a: Any, b: Any, /) -> Bound:
    return OPERATIONS["less_equal"].bind(b, a)


@reader("pow numpy:power torch:.pow operator:pow lax:pow lax:integer_pow", takes_out=True)
def power(base: Any, exponent: Any, /) -> Bound:
    """A whole exponent, or a small number of halves, is compiled in."""
    kind = type(exponent)
    is_whole = kind is float and exponent.is_integer() and abs(exponent) <= LARGEST_UNROLLED_POWER
    if is_whole or (kind is int and abs(exponent) < 1 << 63):
        return site(_whole_power, exponent=int(exponent), as_float=is_whole), (base,)
    if kind is float and exponent == 0.5:
        return site(_root), (base,)
    if kind is float and exponent % 1 == 0.5 and abs(exponent) <= LARGEST_HALF_POWER:
        return site(_half_power, halves=int(exponent * 2)), (base,)
    return site(_power), (base, exponent)


def _whole_power(x: Term, exponent: int, as_float: bool) -> Term:
    g = x.graph
    x = x.cast(g.common_type([x], numbers=[0.0 if as_float else 0]))
    if exponent < 0 and not x.dtype.is_inexact:
        raise DTypeError(f"{x.dtype} cannot be raised to a negative power; cast it to a float type")
    is_beyond = x.dtype.is_integer and exponent > x.dtype.bounds[1]
    if is_beyond and not g.promotion.wraps_numbers("whole_power"):
        raise NumberError(f"the number {exponent} does not fit in {x.dtype}")
    if exponent == 0:
        # It reads the base, so that the gradient is zero and not absent.
        return g.full(0, x.dtype, x.shape).where(x, g.full(1, x.dtype, x.shape))
    if exponent in (1, 2):
        return x if exponent == 1 else x * x
    if x.dtype.is_inexact and abs(exponent) > LARGEST_UNROLLED_POWER:
        # Each squaring doubles the error. In double precision, the exponent keeps its parity.
        return x.cast(x.dtype.doubled).power(exponent).cast(x.dtype)
    return x.whole_power(parameters=(exponent,))


def _root(x: Term) -> Term:
    g = x.graph
    x = x.astype(g.common_type([x], numbers=[0.5]))
    if g.promotion.roots_are_powers and x.dtype.kind == "float":
        x = x.equal(-inf).where(inf, x)
    return x.sqrt()


def _half_power(x: Term, halves: int) -> Term:
    g = x.graph
    x = x.astype(g.common_type([x], numbers=[0.5]))
    if x.dtype.kind == "complex":
        return x.power(halves / 2)
    if halves == -1 and not g.promotion.inverse_roots_are_powers:
        return 1 / x.sqrt()
    return x.half_power(parameters=(halves,))


def _power(base: Term, exponent: Term) -> Term:
    g = base.graph
    if (dtype := g.common_type([base, exponent])).is_inexact:
        return base.power(exponent)
    cannot_fail = exponent.dtype.kind == "uint" or g.promotion.has_negative_integer_powers
    if not dtype.is_integer or exponent.is_weak or not cannot_fail:
        raise DTypeError(f"{dtype} can be raised only to a Python integer; cast it to a float type")
    return base.integer_power(exponent)


@composite("astype .astype torch:.to lax:convert_element_type")
def astype(x: Term, /, dtype: Any, *, copy: bool = True) -> Term:
    return x.astype(dtypes.parse(dtype))


@composite("numpy:copy numpy:.copy torch:clone torch:.clone")
def copy(x: Term, /) -> Term:
    return x


@composite("torch:detach torch:.detach ef:.detach lax:stop_gradient", role="view", gradient="stops")
def detach(x: Term, /) -> Term:
    return x.detach()
