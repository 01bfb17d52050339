"""Finds which axes of a Program are always equally long, so that one symbol can stand for them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from einfuse.program import graph
from einfuse.program.graph import EVERYTHING, Axis, Label, Program, Span, Window
from einfuse.program.shapes import Shape, infer_shapes

type Run = tuple[tuple[int, ...], tuple[int, ...]]
"""Axes before a reshape, and the axes after it that hold the same elements."""


@dataclass(frozen=True)
class Dimensions:
    """Axes that the Program ties together share a dimension. Dimension 0 is every axis of size 1."""

    extents: tuple[int, ...]
    axes: tuple[tuple[int, ...], ...]
    """For each node, the dimension of each of its axes."""
    fixed: frozenset[int]
    """The dimensions whose extents a kernel has to know."""
    details: tuple[tuple[int, object], ...]
    """For some nodes, what else their code depends on: where windows start, or a reshape's runs."""

    def shape(self, node: int) -> Shape:
        return tuple([self.extents[dimension] for dimension in self.axes[node]])


def infer_dimensions(program: Program, inputs: Sequence[Shape]) -> Dimensions:
    shapes = infer_shapes(program, inputs)
    leaders: dict[tuple[int, int], tuple[int, int]] = {}

    def leader(axis: tuple[int, int]) -> tuple[int, int]:
        while axis in leaders:
            axis = leaders[axis]
        return axis

    fixed: list[tuple[int, int]] = []
    details: list[tuple[int, object]] = []
    for index, node in enumerate(program.nodes):
        for pair in _ties(index, node, shapes):
            one, other = sorted(map(leader, pair))
            if one != other and shapes[one[0]][one[1]] == shapes[other[0]][other[1]] != 1:
                leaders[other] = one
        if isinstance(node, graph.Slice):
            details.append((index, _starts(node.window, shapes[node.operands[0]])))
        elif isinstance(node, graph.Assemble):
            details.append(
                (index, tuple([_starts(window, shapes[index]) for window in node.windows]))
            )
            for piece, window in zip(node.operands, node.windows, strict=True):
                fixed += [(index, a) for a in _cut_axes([e for e in window if e is not None])]
                fixed += [(piece, a) for a in _cut_axes([e for e in window if type(e) is not int])]
        elif isinstance(node, graph.Reshape):
            details.append((index, reshape_runs(shapes[node.operands[0]], shapes[index])))
        elif isinstance(node, graph.Invert):
            fixed += [(n, node.rank - back) for n in (index, *node.operands) for back in (1, 2)]
        elif isinstance(node, graph.Input) and node.pattern is not None:
            fixed += [(index, axis) for axis in range(node.rank)]

    numbers: dict[tuple[int, int], int] = {}
    extents, axes = [1], []
    for index, shape in enumerate(shapes):
        row = []
        for axis, extent in enumerate(shape):
            row.append(
                0 if extent == 1 else numbers.setdefault(leader((index, axis)), len(extents))
            )
            if row[-1] == len(extents):
                extents.append(extent)
        axes.append(tuple(row))
    known = frozenset([axes[index][axis] for index, axis in fixed])
    return Dimensions(tuple(extents), tuple(axes), known, tuple(details))


def _ties(
    index: int, node: graph.Node, shapes: Sequence[Shape]
) -> Iterator[tuple[tuple[int, int], ...]]:
    """Pairs of axes that are equally long, unless one is being broadcast."""
    for axis, extent in enumerate(node.shape or ()):
        if isinstance(extent, Axis):
            yield (index, axis), extent
    if isinstance(node, graph.Contraction):
        seen: dict[Label, tuple[int, int]] = {}
        for source, term in zip((*node.operands, index), (*node.terms, node.output), strict=True):
            for axis, label in enumerate(term):
                if shapes[source][axis] != 1:
                    yield seen.setdefault(label, (source, axis)), (source, axis)
    elif isinstance(node, graph.Pointwise):
        for source in node.operands:
            rank = len(shapes[source])
            yield from (((source, a), (index, a + node.rank - rank)) for a in range(rank))
    elif isinstance(node, graph.Slice):
        yield from _window_ties(node.window, node.operands[0], index)
    elif isinstance(node, graph.Assemble):
        for window, piece in zip(node.windows, node.operands, strict=True):
            yield from _window_ties(window, index, piece)
    elif isinstance(node, graph.Reshape):
        for before, after in reshape_runs(shapes[node.operands[0]], shapes[index]):
            if len(before) == len(after) == 1:
                yield (node.operands[0], before[0]), (index, after[0])
    elif isinstance(node, graph.Gather | graph.Scatter):
        other, indices = node.operands
        table, rows = (other, index) if isinstance(node, graph.Gather) else (index, other)
        count = len(shapes[indices])
        yield from (((indices, axis), (rows, axis)) for axis in range(count))
        yield from (((table, axis), (rows, axis)) for axis in range(node.batch))
        for n, axis in enumerate(range(node.batch + 1, len(shapes[table]))):
            yield (table, axis), (rows, count + n)
    elif isinstance(node, graph.Invert):
        for operand in node.operands:
            yield from (((operand, axis), (index, axis)) for axis in range(node.rank - 1))


def _window_ties(window: Window, whole: int, part: int) -> Iterator[tuple[tuple[int, int], ...]]:
    outer = inner = 0
    for entry in window:
        if entry == EVERYTHING:
            yield (whole, outer), (part, inner)
        outer, inner = outer + (entry is not None), inner + (not isinstance(entry, int))


def _cut_axes(entries: Sequence[object]) -> list[int]:
    return [n for n, entry in enumerate(entries) if entry != EVERYTHING]


def _starts(window: Window, shape: Shape) -> tuple[int, ...]:
    """Where a window starts on each axis."""
    entries = zip((entry for entry in window if entry is not None), shape, strict=True)
    return tuple([slice(*e).indices(n)[0] if isinstance(e, Span) else e % n for e, n in entries])


def reshape_runs(before: Shape, after: Shape) -> tuple[Run, ...]:
    """The shortest runs of axes that hold the same elements in two shapes, without those of size 1."""
    if 0 in before:
        return ()
    sides = [
        [axis for axis, extent in enumerate(shape) if extent != 1] for shape in (before, after)
    ]
    runs = []
    while sides[0]:
        run: tuple[list[int], list[int]] = ([], [])
        sizes = [1, 1]
        while not run[0] or sizes[0] != sizes[1]:
            side = int(sizes[1] < sizes[0])
            run[side].append(sides[side].pop(0))
            sizes[side] *= (before, after)[side][run[side][-1]]
        runs.append((tuple(run[0]), tuple(run[1])))
    return tuple(runs)
