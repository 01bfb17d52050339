"""Operations on each element that are made of the primitives, or on which the libraries differ."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, pi, sqrt
from typing import Any

from einfuse.dtypes import BOOL
from einfuse.errors import DTypeError
from einfuse.ops.table import Bound, composite, reader, site
from einfuse.program.terms import Term

_FLAT_IN_A_TIE = {"maximum": "at_least", "minimum": "at_most"}
_MOST_DECIMALS = 22
"""Beyond this, a power of ten is not exact."""


def _everywhere(name: str, *others: str) -> str:
    return " ".join([name, f"torch:.{name}", *others])


def _in_full_precision(x: Term, formula: Callable[[Term], Term]) -> Term:
    """A formula for real floats, whose constants are not rounded to half precision."""
    dtype = x.graph.promotion.floating(x.dtype)
    if dtype.kind != "float":
        raise DTypeError(f"the operation is not defined for {dtype}")
    return formula(x.cast(dtype.arithmetic)).cast(dtype)


# Arithmetic


@composite(_everywhere("square", "lax:square"), takes_out=True)
def square(x: Term, /) -> Term:
    if x.dtype == BOOL:
        raise DTypeError("square is not defined for bool")
    return x * x


@composite(_everywhere("reciprocal"), takes_out=True)
def reciprocal(x: Term, /) -> Term:
    if x.dtype.kind == "complex":
        raise DTypeError("the libraries differ on the reciprocal of a complex zero")
    return 1 / x


@composite("torch:rsqrt torch:.rsqrt lax:rsqrt", takes_out=True)
def rsqrt(x: Term, /) -> Term:
    return _in_full_precision(x, lambda x: 1 / x.sqrt())


@composite("numpy:fabs", takes_out=True)
def fabs(x: Term, /) -> Term:
    return _in_full_precision(x, lambda x: x.abs())


@composite(_everywhere("deg2rad", "numpy:radians"), takes_out=True)
def deg2rad(x: Term, /) -> Term:
    return _in_full_precision(x, lambda x: x * (pi / 180))


@composite(_everywhere("rad2deg", "numpy:degrees"), takes_out=True)
def rad2deg(x: Term, /) -> Term:
    return _in_full_precision(x, lambda x: x * (180 / pi))


@composite("numpy:sign standard:sign", takes_out=True)
def sign(x: Term, /) -> Term:
    return x.not_equal(x).where(x.detach(), x.sign())


@composite("torch:sign torch:.sign", takes_out=True)
def sign_or_zero(x: Term, /) -> Term:
    return x.sign()


@composite("lax:sign")
def sign_or_itself(x: Term, /) -> Term:
    return x.sign().equal(0).where(x.detach(), x.sign())


# Rounding


def _rounded(x: Term, name: str) -> Term:
    return x.graph.pointwise(name, x) if x.dtype.is_inexact else x.positive()


@composite(_everywhere("floor", "lax:floor"), takes_out=True)
def floor(x: Term, /) -> Term:
    return _rounded(x, "floor")


@composite(_everywhere("ceil", "lax:ceil"), takes_out=True)
def ceil(x: Term, /) -> Term:
    return _rounded(x, "ceil")


@composite(_everywhere("trunc", "torch:fix torch:.fix"), takes_out=True)
def trunc(x: Term, /) -> Term:
    return _rounded(x, "trunc")


@composite("round .round numpy:around")
def round(x: Term, /, decimals: int = 0) -> Term:
    if not decimals:
        return _rounded(x, "rint")
    if x.dtype.kind != "float" or x.dtype.size < 4 or abs(decimals) > _MOST_DECIMALS:
        raise DTypeError(f"{x.dtype} cannot be rounded to {decimals} decimals")
    scale = 10.0 ** abs(decimals)
    return (x * scale).rint() / scale if decimals > 0 else (x / scale).rint() * scale


@composite("lax:round")
def round_by_method(x: Term, /, rounding_method: int) -> Term:
    """A tie goes to the even one by method 1, and away from zero by method 0."""
    if rounding_method:
        return x.rint()
    return (x - x.trunc()).abs().equal(0.5).where(x.trunc() + x.sign(), x.rint())


# Division with a remainder


def _division(name: str, a: Any, b: Any) -> Bound:
    # A Python integer may wrap to zero in a narrow type.
    sizes = [size for size in (1, 2, 4, 8) if type(b) is int and b % (1 << 8 * size)]
    return site(_divided, name=name, nonzero_in=tuple(sizes)), (a, b)


def _divided(a: Term, b: Term, name: str, nonzero_in: tuple[int, ...]) -> Term:
    g = a.graph
    dtype, by_zero = g.common_type([a, b]), g.promotion.integer_division_by_zero
    if dtype.is_integer and dtype.size not in nonzero_in and by_zero != "zero":
        if by_zero == "dividend" and name == "fmod":
            return b.equal(0).where(a, a.fmod(b))
        if by_zero == "error" or name == "floor_divide":
            raise DTypeError("these integers can be divided only by a Python integer that is not 0")
    if name == "remainder" and dtype.kind == "float" and g.promotion.signs_zero_remainders:
        name = "signed_remainder"
    return g.pointwise(name, a, b)


@reader(_everywhere("remainder", "operator:mod"), takes_out=True)
def remainder(a: Any, b: Any, /) -> Bound:
    return _division("remainder", a, b)


@reader(_everywhere("fmod", "lax:rem"), takes_out=True)
def fmod(a: Any, b: Any, /) -> Bound:
    return _division("fmod", a, b)


@reader(_everywhere("floor_divide", "operator:floordiv"), takes_out=True)
def floor_divide(a: Any, b: Any, /) -> Bound:
    return _division("floor_divide", a, b)


@composite("lax:shift_right_arithmetic")
def shift_signed(a: Term, b: Term, /) -> Term:
    if a.dtype.kind != "int":
        raise DTypeError(f"{a.dtype} has no sign to shift in")
    return a.right_shift(b)


@composite("lax:shift_right_logical")
def shift_unsigned(a: Term, b: Term, /) -> Term:
    if a.dtype.kind != "uint":
        raise DTypeError(f"{a.dtype} would shift its sign in")
    return a.right_shift(b)


# Bounds


@reader("clip .clip torch:clamp torch:.clamp", takes_out=True)
def clip(
    x: Any, /, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None
) -> Bound:
    given = {"maximum": a_min if min is None else min, "minimum": a_max if max is None else max}
    if not (bounds := {name: bound for name, bound in given.items() if bound is not None}):
        raise TypeError("clip needs a bound")
    return site(_clipped, names=tuple(bounds)), (x, *bounds.values())


def _clipped(x: Term, *bounds: Term, names: tuple[str, ...]) -> Term:
    g, is_plain = x.graph, x.graph.promotion.clip_ties == "shared"
    result = x = x.astype(g.common_type([x, *bounds]))
    if g.promotion.clip_ties == "unknown" and x.dtype.is_inexact:
        raise DTypeError("the gradient of this library's clip at a bound is not known")
    for name, bound in zip(names, bounds, strict=True):
        is_flat = bound.is_weak and not is_plain
        result = g.pointwise(_FLAT_IN_A_TIE[name] if is_flat else name, result, bound)
    if is_plain or len(bounds) == 1 or bounds[0].is_weak or not x.dtype.is_inexact:
        return result
    # Between equal bounds, torch gives the whole gradient to one operand.
    low, high = [bound.astype(x.dtype) for bound in bounds]
    return low.equal(high).where(x.less(low).where(low, high.less(x).where(high, x)), result)


@reader("torch:clamp_min torch:.clamp_min", takes_out=True)
def clamp_min(x: Any, /, min: Any) -> Bound:
    return clip.bind(x, min, None)


@reader("torch:clamp_max torch:.clamp_max", takes_out=True)
def clamp_max(x: Any, /, max: Any) -> Bound:
    return clip.bind(x, None, max)


# Tests and logic


def _size(x: Term) -> Term:
    if x.dtype.kind == "complex":
        raise DTypeError("the magnitude of a finite complex number may be infinite")
    return x.abs()


@composite(_everywhere("isnan"), takes_out=True)
def isnan(x: Term, /) -> Term:
    return x.not_equal(x)


@composite(_everywhere("isinf"), takes_out=True)
def isinf(x: Term, /) -> Term:
    return _size(x).equal(inf)


@composite(_everywhere("isfinite", "lax:is_finite"), takes_out=True)
def isfinite(x: Term, /) -> Term:
    return _size(x).less(inf)


@composite(_everywhere("logical_and"), takes_out=True)
def logical_and(a: Term, b: Term, /) -> Term:
    return a.cast(BOOL).bitwise_and(b.cast(BOOL))


@composite(_everywhere("logical_or"), takes_out=True)
def logical_or(a: Term, b: Term, /) -> Term:
    return a.cast(BOOL).bitwise_or(b.cast(BOOL))


@composite(_everywhere("logical_xor"), takes_out=True)
def logical_xor(a: Term, b: Term, /) -> Term:
    return a.cast(BOOL).bitwise_xor(b.cast(BOOL))


@composite(_everywhere("logical_not"), takes_out=True)
def logical_not(x: Term, /) -> Term:
    return x.cast(BOOL).bitwise_invert()


# Activations


def _refuse_in_place(inplace: bool) -> None:
    if inplace:
        raise TypeError("an activation in place is not recorded")


@composite("torch:relu torch:.relu torch:nn.functional.relu")
def relu(x: Term, /, inplace: bool = False) -> Term:
    _refuse_in_place(inplace)
    return x.less_equal(0).where(0, x)


@composite("torch:nn.functional.leaky_relu")
def leaky_relu(x: Term, /, negative_slope: float = 0.01, inplace: bool = False) -> Term:
    _refuse_in_place(inplace)
    return _in_full_precision(x, lambda x: (-x).less(0).where(x, x * negative_slope))


@composite("torch:nn.functional.silu")
def silu(x: Term, /, inplace: bool = False) -> Term:
    _refuse_in_place(inplace)
    return _in_full_precision(x, lambda x: x * x.sigmoid())


@composite("torch:nn.functional.gelu")
def gelu(x: Term, /, *, approximate: str = "none") -> Term:
    def by_tanh(x: Term) -> Term:
        return x * ((x + x * x * x * 0.044715) * sqrt(8 / pi)).sigmoid()

    def by_erf(x: Term) -> Term:
        return x * 0.5 * ((x * sqrt(0.5)).erf() + 1)

    return _in_full_precision(x, by_tanh if approximate == "tanh" else by_erf)


@composite("torch:nn.functional.softplus")
def softplus(x: Term, /, beta: float = 1.0, threshold: float = 20.0) -> Term:
    def formula(x: Term) -> Term:
        return (-x * beta).less(-threshold).where(x, (x * beta).logaddexp(0) / beta)

    return _in_full_precision(x, formula)
