"""A Program: a frozen graph that says what to compute, for operands of any size and layout.

Nodes name earlier nodes by position. Where a node needs a size, it can name an axis of an earlier
node instead of a number, which does not make that node's values needed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from einfuse import caches
from einfuse.dtypes import DType
from einfuse.program.pattern import Pattern

_NODE_BYTES = 200
"""About what a node takes, or two more of its operands."""

type Label = int
type Labels = tuple[Label, ...]
type Path = tuple[tuple[int, ...], ...]
"""A contraction order as NumPy writes it: positions to take from a list, whose result joins its end."""


class Axis(NamedTuple):
    node: int
    axis: int


type Extents = tuple[int | Axis, ...]


class Span(NamedTuple):
    """A slice, in a form that can be hashed."""

    start: int | None = None
    stop: int | None = None
    step: int | None = None


type Window = tuple[int | Span | None, ...]
"""A basic index with no ellipsis, and with an entry for every axis."""
EVERYTHING = Span()


@dataclass(frozen=True)
class Node:
    dtype: DType
    rank: int
    operands: tuple[int, ...] = ()
    """The nodes whose values it reads."""
    shape: Extents | None = field(default=None, kw_only=True)
    """Its shape, where that does not follow from its operands'."""


@dataclass(frozen=True)
class Input(Node):
    """An argument. Inputs come first, in the caller's order. One with a pattern never changes."""

    weak: bool = False
    """Whether it takes its precision from what it meets, as a Python number does."""
    pattern: Pattern | None = None
    unit_axes: tuple[int, ...] = ()
    """Those of size 1, where the type of a result depends on them."""


@dataclass(frozen=True, kw_only=True)
class Literal(Node):
    """`value` everywhere, times the extents of the `counted` axes."""

    value: complex
    counted: tuple[Axis, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Contraction(Node):
    """The product of the operands, each cast to `dtype`, reduced over labels not in `output`.

    Labels count from 0 within a node, and `names` spells them for people. An axis of size 1
    broadcasts against its label. Given a `shape`, the output can do what an operand can: an axis of
    size 1 sums its label, a label that no operand has broadcasts, and a repeated one is a diagonal.
    """

    terms: tuple[Labels, ...]
    output: Labels
    names: tuple[str, ...]
    path: Path | None = None
    reduction: str = "add"
    in_order: bool = False
    """Whether each sum takes its terms one by one, with the lowest label outermost."""
    rigid: Labels = ()
    """Labels that must not broadcast."""
    rigid_output: bool = False
    """Whether an axis of size 1 in `shape` must not sum its label."""

    def __str__(self) -> str:
        gap = " " if any(len(name) > 1 for name in self.names) else ""
        *terms, output = (
            gap.join(self.names[label] for label in term) for term in (*self.terms, self.output)
        )
        return f"{','.join(terms)}->{output}"


@dataclass(frozen=True, kw_only=True)
class Pointwise(Node):
    """An operation on operands that are cast to `types`, and broadcast as NumPy would."""

    operation: str
    types: tuple[DType, ...]
    parameters: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Slice(Node):
    window: Window


@dataclass(frozen=True, kw_only=True)
class Reshape(Node):
    """The operand's elements, in order, in a `shape` that may have one -1."""


@dataclass(frozen=True, kw_only=True)
class Assemble(Node):
    """Zeros of a `shape`, with each operand in turn written to its window, or added to it."""

    windows: tuple[Window, ...]
    adds: tuple[bool, ...]
    is_shifted: bool = False
    """Whether it is a large array that has been rolled or padded. Its windows then tile it."""

    @property
    def is_update(self) -> bool:
        """Whether it is its first operand with its second written into it."""
        return self.adds == (False, False) and all(entry == EVERYTHING for entry in self.windows[0])


@dataclass(frozen=True, kw_only=True)
class Gather(Node):
    """`source[indices]`, for each position in the first `batch` axes, which the two share."""

    batch: int = 0
    wraps: bool = False
    """Whether a negative index counts from the end."""


@dataclass(frozen=True, kw_only=True)
class Scatter(Node):
    """The adjoint of a Gather from an array of `shape`. Its operands are values and indices."""

    batch: int = 0
    wraps: bool = False


@dataclass(frozen=True, kw_only=True)
class Invert(Node):
    """For each n by n matrix, the table of n rows in which it has been worked on.

    `program/matrices.py` says where each part of the answer lies. A second operand has right-hand
    sides, and the same batch.
    """

    size: int
    gives: str
    """ "determinant", "logarithm", "inverse", "adjugate", "solution", "substitution" (a solution
    from one triangle), "cholesky", "eigenvalues" or "eigenvectors"."""
    sides: int = 0
    """The columns of the second operand."""
    is_upper: bool = False
    """Which triangle is read, if only one is."""
    is_unit: bool = False
    """Whether a substitution takes the diagonal to be ones."""

    @property
    def width(self) -> int:
        is_doubled = self.gives in ("inverse", "adjugate", "eigenvectors")
        return self.size + (self.size if is_doubled else self.sides) + 2


@dataclass(frozen=True)
class Program:
    """Nodes in an order that they can be computed in, and which of them are results."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]

    def __post_init__(self) -> None:
        caches.charge(_NODE_BYTES * sum([1 + len(node.operands) // 2 for node in self.nodes]))

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Input))

    @cached_property
    def differentiable(self) -> tuple[bool, ...]:
        """For each result, whether it can have a gradient."""
        return tuple([self.nodes[result].dtype.is_inexact for result in self.results])

    @cached_property
    def needed(self) -> frozenset[int]:
        """The nodes whose values, and not only whose shapes, the results depend on."""
        found = set(self.results)
        for index in reversed(range(len(self.nodes))):
            if index in found:
                found.update(self.nodes[index].operands)
        return frozenset(found)

    @cached_property
    def _hash(self) -> int:
        return hash((self.nodes, self.results))

    def __hash__(self) -> int:
        return self._hash
