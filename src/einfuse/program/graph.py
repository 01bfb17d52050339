"""A Program: a frozen graph that says what to compute, for operands of any size and layout."""

from __future__ import annotations

from dataclasses import dataclass

from einfuse.dtypes import DType

Label = int
Labels = tuple[Label, ...]
Path = tuple[tuple[int, ...], ...]
"""A contraction order as NumPy writes it: positions to take from a list, whose result joins its end."""


@dataclass(frozen=True)
class Input:
    """An argument of the Program. Inputs come first, in the caller's order."""

    dtype: DType
    rank: int


@dataclass(frozen=True)
class Contraction:
    """The product of earlier nodes, each cast to `dtype`, summed over labels not in `output`.

    Labels count from 0 within a node, and `names` spells them for people. An axis of size 1
    broadcasts against its label.
    """

    dtype: DType
    operands: tuple[int, ...]
    terms: tuple[Labels, ...]
    output: Labels
    names: tuple[str, ...]
    path: Path | None = None

    @property
    def rank(self) -> int:
        return len(self.output)

    def __str__(self) -> str:
        gap = " " if any(len(name) > 1 for name in self.names) else ""
        *terms, output = (
            gap.join(self.names[label] for label in term) for term in (*self.terms, self.output)
        )
        return f"{','.join(terms)}->{output}"


Node = Input | Contraction


@dataclass(frozen=True)
class Program:
    """Nodes in an order that they can be computed in, and which of them are results."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Input))


def copy_program(source: DType, rank: int) -> Program:
    """Copy one array. Storing the result in memory of another type makes this a cast."""
    labels = tuple(range(rank))
    copy = Contraction(source, (0,), (labels,), labels, tuple(map(str, labels)))
    return Program((Input(source, rank), copy), (1,))
