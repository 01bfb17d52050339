"""Reads rolled and padded arrays where their elements lie, so that they are never made.

Such an array is a few pieces, with seams between them. Pointwise work on it is cut along the seams,
into an interior and its borders. Within each of those regions, every operand is a plain slice.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise, product
from math import prod

from einfuse.program import graph
from einfuse.program.graph import EVERYTHING, Program, Span, Window
from einfuse.program.terms import Graph, Term, renumbered

MOST_REGIONS = 9
"""Each has its own code."""

type Seams = dict[int, list[int]]
"""For each axis that has any, counted back from -1, where they are. Its two ends are among them."""
type Region = dict[int, tuple[range, int]]
"""For some axes, a part of each, and its whole length."""


def cut_along_seams(program: Program) -> Program:
    if not any(isinstance(node, graph.Assemble) and node.is_shifted for node in program.nodes):
        return program
    return _Cutter(program).run()


class _Cutter:
    def __init__(self, program: Program) -> None:
        self.program, self.graph = program, Graph(program.inputs)
        self.terms = list(self.graph.inputs)
        self.seams: dict[int, Seams] = defaultdict(dict)
        self.stored = set(program.results)
        """The nodes that something needs whole."""
        for node in map(program.nodes.__getitem__, program.needed):
            self.stored.update(() if isinstance(node, graph.Pointwise) else node.operands)

    def run(self) -> Program:
        for index, old in list(enumerate(self.program.nodes))[len(self.terms) :]:
            self.terms.append(self.graph.add(renumbered(old, lambda n: self.terms[n].index)))
            seams = self._seams_of(old)
            if index not in self.stored or not isinstance(old, graph.Pointwise):
                self.seams[index] = seams
            elif 1 < prod(len(own) - 1 for own in seams.values()) <= MOST_REGIONS:
                self.terms[index] = self._by_regions(index, seams)
        return self.graph.finish([self.terms[index] for index in self.program.results])

    def _seams_of(self, node: graph.Node) -> Seams:
        found: dict[int, set[int]] = defaultdict(set)
        if isinstance(node, graph.Assemble) and node.is_shifted:
            for window in node.windows:
                for axis, entry in enumerate(window, -node.rank):
                    if isinstance(entry, Span) and entry != EVERYTHING:
                        found[axis] |= {entry.start or 0, entry.stop or 0}
        elif isinstance(node, graph.Slice):
            for axis, shown in self._shown(node).items():
                inside = [n for n in self.seams[node.operands[0]][axis] if n in shown]
                found[axis] = {0, len(shown), *map(shown.index, inside)}
        elif isinstance(node, graph.Pointwise):
            for operand in node.operands:
                for axis, own in self.seams[operand].items():
                    found[axis].update(own)
        return {axis: sorted(own) for axis, own in found.items()}

    def _shown(self, node: graph.Slice) -> dict[int, range]:
        """What a window shows of each axis that has seams; or nothing, if it does more than trim those."""
        seams, shown = self.seams[node.operands[0]], {}
        for axis, entry in enumerate(node.window, -len(node.window)):
            if axis in seams and isinstance(entry, Span) and entry.step in (None, 1):
                shown[axis] = range(seams[axis][-1])[slice(*entry)]
            elif entry != EVERYTHING:
                return {}
        # An axis of one might broadcast.
        return shown if all(len(own) > 1 for own in shown.values()) else {}

    def _by_regions(self, index: int, seams: Seams) -> Term:
        whole, pieces = self.terms[index], []
        for parts in product(*map(pairwise, seams.values())):
            bounds = zip(seams, parts, strict=True)
            region = {axis: (range(*part), seams[axis][-1]) for axis, part in bounds}
            piece = self._computed(index, region, {})
            pieces.append((piece, _window(whole.rank, region), False))
        return self.graph.assemble(whole.dtype, _shape(whole, region), pieces)

    def _computed(self, index: int, region: Region, made: dict[int, Term]) -> Term:
        node = self.program.nodes[index]
        for n in node.operands:
            if n not in made:
                is_inner = (
                    isinstance(self.program.nodes[n], graph.Pointwise) and n not in self.stored
                )
                made[n] = self._computed(n, region, made) if is_inner else self._read(n, region)
        return self.graph.add(replace(node, operands=tuple([made[n].index for n in node.operands])))

    def _read(self, index: int, region: Region) -> Term:
        node, seams = self.program.nodes[index], self.seams[index]
        if seams and isinstance(node, graph.Slice):
            moved = {
                axis: (shown[region[axis][0].start : region[axis][0].stop], 0)
                for axis, shown in self._shown(node).items()
            }
            return self._read(node.operands[0], region | moved)
        if not seams or not isinstance(node, graph.Assemble):
            return _part(self.terms[index], region)
        piece, within = next(
            (piece, within)
            for piece, window in zip(node.operands, node.windows, strict=True)
            if (within := _within(window, region, seams))
        )
        return _part(self.terms[piece], region | within)


def _within(window: Window, region: Region, seams: Seams) -> Region | None:
    """Where a region is in the piece that has this window, if it is there."""
    found = {}
    for axis, own in seams.items():
        entry, (part, _) = window[axis], region[axis]
        assert isinstance(entry, Span)
        room = range(own[-1])[slice(*entry)]
        if part.start not in room:
            return None
        found[axis] = range(part.start - room.start, part.stop - room.start), len(room)
    return found


def _part(x: Term, region: Region) -> Term:
    """It is first broadcast, in case it has an axis of one."""
    if region.keys().isdisjoint(range(-x.rank, 0)):
        return x
    return x.fitted(_shape(x, region), rigid=True).sliced(_window(x.rank, region))


def _shape(x: Term, region: Region) -> graph.Extents:
    return tuple([region[n][1] if n in region else own for n, own in enumerate(x.shape, -x.rank)])


def _window(rank: int, region: Region) -> Window:
    spans = {axis: Span(part.start, part.stop) for axis, (part, _) in region.items()}
    return tuple([spans.get(axis, EVERYTHING) for axis in range(-rank, 0)])
