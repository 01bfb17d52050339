"""Element types, and the types in which their arithmetic is done."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from einfuse.errors import DTypeError, ElementError
from einfuse.lazy import load


class DType(NamedTuple):
    """An element type, named as NumPy, torch and JAX all name it."""

    name: str
    kind: Literal["bool", "int", "uint", "float", "complex", "opaque"]
    size: int

    def __repr__(self) -> str:
        return self.name

    @property
    def parts(self) -> int:
        """How many real numbers one element holds."""
        return 2 if self.kind == "complex" else 1

    @property
    def is_inexact(self) -> bool:
        return self.kind in ("float", "complex")

    @property
    def python(self) -> type[Any]:
        """The kind of Python number that is like it."""
        return {"bool": bool, "float": float, "complex": complex}.get(self.kind, int)

    @property
    def real(self) -> DType:
        """The type of one part."""
        return BY_NAME[f"float{self.size * 4}"] if self.kind == "complex" else self

    @property
    def arithmetic(self) -> DType:
        """The type that products and sums are held in."""
        return FLOAT32 if self.kind == "float" and self.size < 4 else self

    @property
    def doubled(self) -> DType:
        """The double-precision type that totals the blocks of a very long sum."""
        return {"float": FLOAT64, "complex": COMPLEX128}.get(self.kind, self)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        low = -(1 << 8 * self.size - 1) if self.kind == "int" else 0
        return low, low + (1 << 8 * self.size) - 1

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_foreign_to_numpy(self) -> bool:
        return self == BFLOAT16 or self.kind == "opaque"

    @property
    @cache  # noqa: B019 (there are only so many types)
    def numpy(self) -> np.dtype[Any]:
        if self.is_foreign_to_numpy:
            return cast("np.dtype[Any]", np.dtype(getattr(load("ml_dtypes"), self.name)))
        return np.dtype(self.name)


BOOL = DType("bool", "bool", 1)
FLOAT16 = DType("float16", "float", 2)
BFLOAT16 = DType("bfloat16", "float", 2)
FLOAT32 = DType("float32", "float", 4)
FLOAT64 = DType("float64", "float", 8)
COMPLEX64 = DType("complex64", "complex", 8)
COMPLEX128 = DType("complex128", "complex", 16)
SIGNED = {size: DType(f"int{8 * size}", "int", size) for size in (1, 2, 4, 8)}
UNSIGNED = {size: DType(f"uint{8 * size}", "uint", size) for size in (1, 2, 4, 8)}

BY_NAME = {
    dtype.name: dtype
    for dtype in (
        BOOL,
        *SIGNED.values(),
        *UNSIGNED.values(),
        *(FLOAT16, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128),
    )
}


FLOAT8 = tuple(
    DType(f"float8_{format}", "opaque", 1)
    for format in (
        "e3m4",
        "e4m3",
        "e4m3b11fnuz",
        "e4m3fn",
        "e4m3fnuz",
        "e5m2",
        "e5m2fnuz",
        "e8m0fnu",
    )
)
"""In DLPack's order. These can be borrowed, viewed, copied and lent, but not computed with."""
STORABLE = BY_NAME | {dtype.name: dtype for dtype in FLOAT8}


def storable(name: str) -> DType:
    """The type of some memory that is to be borrowed."""
    if name not in STORABLE:
        raise ElementError(f"the data has type {name}; the types are {', '.join(STORABLE)}")
    return STORABLE[name]


def named(name: str, subject: str, among: Mapping[str, DType] = BY_NAME) -> DType:
    """Find a type by name. `subject` says whose type it is, for the error."""
    if name not in among:
        raise DTypeError(f"{subject} has type {name}; the supported types are {', '.join(among)}")
    return among[name]


@lru_cache(maxsize=256)
def numpy_name(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, which NumPy takes microseconds to work out."""
    return dtype.name


def parse(spec: object, among: Mapping[str, DType] = BY_NAME) -> DType:
    """Read a `dtype=` argument: a name, a Python type, or a NumPy, torch or JAX type."""
    if isinstance(spec, DType):
        return spec
    name = str(spec).removeprefix("torch.")
    if name in STORABLE:
        return named(name, "dtype=", among)
    try:
        found = np.dtype(spec)  # type: ignore[call-overload]
    except (TypeError, ValueError, SyntaxError):
        raise DTypeError(f"dtype={spec!r} is not a supported element type") from None
    if not found.isnative:
        raise DTypeError(f"dtype={spec!r} is not in this machine's byte order")
    return named(found.name, "dtype=", among)


class Promotion:
    """A rule for the type in which mixed operands are computed. This one is NumPy 2's."""

    compares_exactly = True
    """Whether integers are compared by their values, even if no type holds both."""
    roots_are_powers = False
    """Whether `x ** 0.5` is C's `pow`, which is infinite at minus infinity, and not `sqrt`."""
    inverse_roots_are_powers = True
    """Whether `x ** -0.5` is C's `pow`, and not the reciprocal of `sqrt`."""
    has_negative_integer_powers = False
    """Whether an array of exponents may hold negative integers. Otherwise the library raises."""
    integer_division_by_zero: Literal["zero", "dividend", "error"] = "zero"
    """What the remainder is then."""
    signs_zero_remainders = True
    """Whether a remainder of zero has the divisor's sign, and not the dividend's."""
    clip_ties: Literal["shared", "flat at numbers", "unknown"] = "shared"
    """The gradient of `clip` at a bound. "shared" is as for `maximum` and `minimum`."""
    abs_rises_at_zero = False
    """Whether the slope of `abs` at zero is 1, and not 0."""
    widens_lone_sums = False
    """Whether an einsum has the type of a sum, if it sums some axis of one operand alone."""

    def common(self, arrays: Sequence[tuple[DType, int]], numbers: Sequence[complex]) -> DType:
        """For some arrays, given as types and ranks, and some Python numbers."""
        kinds = sorted({dtype for dtype, _ in arrays})
        if len(kinds) == 1 and not numbers:
            return kinds[0]
        if BFLOAT16 not in kinds:
            common = np.result_type(
                *(dtype.numpy for dtype in kinds), *(type(n)() for n in numbers)
            )
            return named(numpy_name(common), "the result")
        # NumPy has no rule for bfloat16, so it goes as float16 does, and the two make float32.
        promoted = self.common([(_known_to_numpy(dtype), 1) for dtype in kinds], numbers)
        if promoted != FLOAT16:
            return promoted
        return FLOAT32 if FLOAT16 in kinds else BFLOAT16

    def inexact(self, dtype: DType) -> DType:
        """The type in which integers are divided."""
        return dtype if dtype.is_inexact else FLOAT64

    def floating(self, dtype: DType) -> DType:
        """The type in which integers have their logarithm taken."""
        return dtype if dtype.is_inexact else self.common([(dtype, 1), (FLOAT16, 1)], ())

    def wraps_numbers(self, operation: str) -> bool:
        """Whether a Python integer that does not fit its type wraps. Otherwise it is refused."""
        return False

    def of_number(self, held: DType) -> DType:
        """The type that a Python integer must fit even if it may wrap, given the one we hold it in."""
        return held

    def rounds_scalars(self, operation: str) -> bool:
        """Whether a lone number is rounded to half precision before it meets an array of that."""
        return True

    def of_sum(self, dtype: DType) -> DType:
        return {"bool": SIGNED[8], "int": SIGNED[8], "uint": UNSIGNED[8]}.get(dtype.kind, dtype)


NUMPY = Promotion()


def _known_to_numpy(dtype: DType) -> DType:
    return FLOAT16 if dtype == BFLOAT16 else dtype


def can_cast(source: DType, into: DType, casting: str) -> bool:
    """NumPy's rule, with bfloat16 as a float16 that cannot safely become the real one."""
    if {source, into} == {FLOAT16, BFLOAT16}:
        return casting in ("same_kind", "unsafe")
    return bool(np.can_cast(_known_to_numpy(source).numpy, _known_to_numpy(into).numpy, casting))  # type: ignore[arg-type]
