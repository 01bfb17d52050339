"""Extents and strides, which are constants or polynomials in a kernel's arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import prod


@dataclass(frozen=True, slots=True)
class Symbolic:
    """A polynomial in the sizes that the kernel is called with."""

    terms: tuple[tuple[tuple[int, ...], int], ...]
    """Each term's symbols and its coefficient, sorted so that equal polynomials compare equal."""
    expected: int = field(compare=False, repr=False)
    """The value in the call being planned. It steers choices, and is never relied on."""

    def __add__(self, other: Size) -> Size:
        return _collect([*self.terms, *_terms(other)], self.expected + expected(other))

    def __mul__(self, other: Size) -> Size:
        terms = [(tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in _terms(other)]
        return _collect(terms, self.expected * expected(other))

    __radd__, __rmul__ = __add__, __mul__


type Size = int | Symbolic
type Known = tuple[tuple[int, int], ...]
"""Some symbols, each with the value that it is sure to have."""


def symbol(index: int, value: int) -> Symbolic:
    return Symbolic((((index,), 1),), value)


def _terms(size: Size) -> tuple[tuple[tuple[int, ...], int], ...]:
    return (((), size),) if isinstance(size, int) else size.terms


def _collect(terms: list[tuple[tuple[int, ...], int]], value: int) -> Size:
    totals: dict[tuple[int, ...], int] = {}
    for symbols, coefficient in terms:
        totals[symbols] = totals.get(symbols, 0) + coefficient
    kept = sorted([term for term in totals.items() if term[1]])
    return Symbolic(tuple(kept), value) if kept and kept[-1][0] else totals.get((), 0)


def expected(size: Size) -> int:
    return size if isinstance(size, int) else size.expected


def evaluate(size: Size, values: Sequence[int]) -> int:
    return sum([prod([values[n] for n in symbols], start=c) for symbols, c in _terms(size)])


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << (count - 1).bit_length()


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
