"""Checks operand shapes against a Program, and finds which axes must be equally long."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import shorten

from einfuse.errors import ShapeError
from einfuse.program.graph import Contraction, Label, Program

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Dimensions:
    """Axes that the Program ties together share a dimension. Dimension 0 is every axis of size 1."""

    extents: tuple[int, ...]
    axes: tuple[tuple[int, ...], ...]
    """For each node, the dimension of each of its axes."""

    def shape(self, node: int) -> Shape:
        return tuple([self.extents[dimension] for dimension in self.axes[node]])


def infer_dimensions(program: Program, shapes: Sequence[Shape]) -> Dimensions:
    """Work out every node's shape from the inputs', or raise a ShapeError."""
    extents = [1]
    axes: list[list[int]] = []
    for shape in shapes:
        axes.append([])
        for extent in shape:
            axes[-1].append(0 if extent == 1 else len(extents))
            extents.append(extent)
    leaders = list(range(len(extents)))

    def leader(dimension: int) -> int:
        while leaders[dimension] != dimension:
            dimension = leaders[dimension]
        return dimension

    for node in program.nodes[len(shapes) :]:
        assert isinstance(node, Contraction)
        _check(node, [tuple([extents[d] for d in axes[operand]]) for operand in node.operands])
        tied: dict[Label, int] = {}
        for operand, term in zip(node.operands, node.terms, strict=True):
            for label, dimension in zip(term, axes[operand], strict=True):
                if dimension:
                    leaders[leader(dimension)] = leader(tied.setdefault(label, dimension))
        axes.append([tied.get(label, 0) for label in node.output])

    numbers = {0: 0}
    numbered = [tuple([numbers.setdefault(leader(d), len(numbers)) for d in row]) for row in axes]
    return Dimensions(tuple([extents[dimension] for dimension in numbers]), tuple(numbered))


def _check(node: Contraction, shapes: Sequence[Shape]) -> None:
    def clash(label: Label, *sides: tuple[int, int]) -> ShapeError:
        one, other = (f"{size} in operand {at} (shape {shapes[at]})" for at, size in sides)
        where = shorten(str(node).replace(",", ", "), 200).replace(", ", ",")
        return ShapeError(f'label {node.names[label]!r} is {one} but {other}, in "{where}"')

    first: dict[Label, tuple[int, int]] = {}
    for position, (term, shape) in enumerate(zip(node.terms, shapes, strict=True)):
        own: dict[Label, int] = {}
        for label, extent in zip(term, shape, strict=True):
            # A diagonal does not broadcast.
            if own.setdefault(label, extent) != extent:
                raise clash(label, (position, own[label]), (position, extent))
            if extent != 1 and first.setdefault(label, (position, extent))[1] != extent:
                raise clash(label, first[label], (position, extent))
