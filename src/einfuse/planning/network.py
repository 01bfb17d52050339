"""A lone contraction with its sizes, for those who cut it into pieces and do not plan it whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from einfuse.dtypes import DType
from einfuse.planning.steps.order import first_path, follow_path
from einfuse.planning.steps.step import unique
from einfuse.program.graph import Contraction, Label, Labels, Path, Program
from einfuse.program.shapes import Shape, infer_shapes


class Pair(NamedTuple):
    """Two tensors to multiply. Each product takes the next number after the operands."""

    one: int
    other: int
    kept: Labels
    labels: Labels


@dataclass(frozen=True)
class Network:
    """An axis of size 1 that is broadcast has a label of its own."""

    dtype: DType
    terms: tuple[Labels, ...]
    output: Labels
    sizes: dict[Label, int]
    path: Path | None = None
    sparse: tuple[int, ...] = ()
    """The operands whose zeros are structural."""

    @staticmethod
    def of(program: Program, shapes: Sequence[Shape]) -> Network | None:
        """Gives None for a Program that is anything else."""
        if (node := lone_contraction(program)) is None:
            return None
        result = infer_shapes(program, shapes)[-1]
        sparse = tuple([n for n, operand in enumerate(program.inputs) if operand.pattern])
        return replace(Network.of_node(node, shapes, result), sparse=sparse)

    @staticmethod
    def of_node(node: Contraction, shapes: Sequence[Shape], result: Shape) -> Network:
        axes = [list(zip(*row, strict=True)) for row in zip(node.terms, shapes, strict=True)]
        sizes = dict.fromkeys(range(len(node.names)), 1)
        sizes |= {label: extent for row in axes for label, extent in row if extent != 1}

        def own(label: Label, extent: int) -> Label:
            if extent != sizes[label]:
                sizes[label := len(sizes)] = 1
            return label

        terms = tuple([tuple([own(*axis) for axis in row]) for row in axes])
        # A stated shape may broadcast the result, or sum a label down to size 1.
        kept = zip(node.output, result, strict=True)
        output = tuple([label for label, extent in kept if extent == sizes[label]])
        return Network(node.dtype, terms, output, sizes, node.path)

    def volume(self, labels: Iterable[Label]) -> int:
        return prod([self.sizes[label] for label in labels])

    @cached_property
    def pairs(self) -> list[Pair]:
        """A good order to multiply in."""
        tensors, pairs = list(self.terms), []
        uses = Counter(label for labels in (*tensors, self.output) for label in labels)
        path = self.path or first_path(self.output, tensors, self.sizes)
        for one, other in follow_path(path, len(tensors)):
            uses.subtract(both := tensors[one] + tensors[other])
            kept = tuple([label for label in unique(both) if uses[label]])
            uses.update(kept)
            tensors.append(kept)
            pairs.append(Pair(one, other, kept, unique(both)))
        return [*pairs[:-1], *[last._replace(kept=self.output) for last in pairs[-1:]]]

    @cached_property
    def steps(self) -> list[Pair]:
        """The pairs, or for one operand, that paired with itself."""
        return self.pairs or [Pair(0, 0, self.output, unique(self.terms[0]))]

    @cached_property
    def tensors(self) -> list[Labels]:
        """The labels of the operands, and then of each product."""
        return [*self.terms, *[pair.kept for pair in self.pairs]]

    def work(self, parts: dict[Label, int]) -> int:
        """Multiply-adds in all, if labels are cut into so many parts and each piece is done whole."""
        steps = [pair.labels for pair in self.steps]
        return sum(
            self.volume(labels) * prod([n for label, n in parts.items() if label not in labels])
            for labels in steps
        )


def lone_contraction(program: Program) -> Contraction | None:
    """The product of a Program's inputs, if it does nothing else."""
    node, count = program.nodes[-1], len(program.inputs)
    is_alone = program.results == (count,) and node.operands == tuple(range(count))
    if not is_alone or not isinstance(node, Contraction):
        return None
    return node if node.shape is None and node.reduction == "add" else None
