"""What a step does at each point of its labels, where that is more than multiplying its factors.

A body's `core` labels are those that it walks itself. They are never blocked or vectorised.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from einfuse.dtypes import DType
from einfuse.planning.sizes import Size
from einfuse.program.graph import Invert, Label, Labels
from einfuse.program.pointwise import PRIMITIVES


@dataclass(frozen=True)
class Constant:
    """`value` times `count`."""

    dtype: DType
    value: complex
    count: Size = 1


@dataclass(frozen=True)
class Apply:
    """A pointwise operation on operands that are cast to `types`. An int names a factor."""

    operation: str
    types: tuple[DType, ...]
    operands: tuple[Expression, ...]
    parameters: tuple[int, ...] = ()


type Expression = int | Constant | Apply


@dataclass(frozen=True, eq=False)
class Sparse:
    """The product of the factors and a constant, at only the constant's non-zero positions."""

    core: Labels
    """The labels that the result has come first."""
    rows: tuple[tuple[tuple[int, ...], tuple[tuple[tuple[int, ...], complex], ...]], ...]
    """For each position in the result, the positions and values of its terms."""
    terms: int


@dataclass(frozen=True)
class Lookup:
    """A copy from the first factor, where the second gives one side's position along `label`."""

    label: Label
    scatters: bool
    """Whether that side is the result, which is then zeros with each element added to it."""
    limit: Size
    """The extent of `label`."""
    wraps: bool
    """Whether a negative position counts from there."""

    @property
    def core(self) -> Labels:
        return (self.label,)


@dataclass(frozen=True)
class Tally:
    """One pass of a scatter that adds in fixed point, so that the order of its terms cannot matter.

    Along `word`, each element of the table has integers: an exponent, and the digits of a sum.
    """

    phase: Literal["measure", "add", "settle"]
    """To find each element's largest term; to add the terms; or to turn the sums into numbers."""
    lookup: Lookup
    word: Label
    terms: Size
    """The most that one element can be given."""

    @property
    def core(self) -> Labels:
        return (self.word,) if self.phase == "settle" else (self.lookup.label, self.word)

    @staticmethod
    def words(dtype: DType) -> int:
        """For one part of a number."""
        return 1 + dtype.arithmetic.real.size // 4 if dtype.is_inexact else 1


@dataclass(frozen=True)
class Elimination:
    """Works out an Invert. An axis of size 1 has no label."""

    task: Invert
    matrix: tuple[Label | None, Label | None]
    sides: tuple[Label | None, Label | None]
    table: tuple[Label | None, Label | None]

    @property
    def size(self) -> int:
        return self.task.size

    @property
    def core(self) -> Labels:
        labels = *self.matrix, self.sides[1], *self.table
        return tuple(label for label in labels if label is not None)


Special = Sparse | Lookup | Tally | Elimination
type Body = Constant | Apply | Special | None
"""None is the plain product."""


def applications(body: Body | Expression) -> Iterator[Apply]:
    if isinstance(body, Apply):
        yield body
        for operand in body.operands:
            yield from applications(operand)


def body_cycles(body: Body, dtype: DType, factors: int) -> float:
    """Cycles for one vector of results, at one point of the labels outside the core, on two pipes."""
    scale = dtype.parts**2
    match body:
        case None:
            return scale * (factors - 1) / 2 if factors > 1 else dtype.parts / 2
        case Sparse():
            return scale * body.terms * max(factors, 1) * 0.6 + len(body.rows)
        case Lookup():
            return 2
        case Tally():
            return 12 * dtype.parts
        case Elimination():
            return scale * (4 * body.size**2 * (body.size + body.task.sides) + 20 * body.size)
    return scale * sum((PRIMITIVES[node.operation].cycles for node in applications(body)), 0.25)
