"""Maps a Program over a new first axis, for the frameworks' `vmap`."""

from __future__ import annotations

from dataclasses import replace

from einfuse.caches import budgeted
from einfuse.program import graph
from einfuse.program.graph import EVERYTHING, Axis, Extents, Program
from einfuse.program.terms import Graph, Term


@budgeted(256)
def batched_program(program: Program, mapped: tuple[bool, ...]) -> Program:
    """The `mapped` inputs, and all the results, have one more axis at the front."""
    pairs = zip(program.inputs, mapped, strict=True)
    g = Graph(graph.Input(node.dtype, node.rank + 1) if has else node for node, has in pairs)
    size = Axis(mapped.index(True), 0)
    terms, is_mapped = list(g.inputs), list(mapped)

    def axis(old: Axis) -> Axis:
        return Axis(terms[old.node].index, old.axis + is_mapped[old.node])

    def extents(old: Extents) -> Extents:
        return tuple(axis(extent) if isinstance(extent, Axis) else extent for extent in old)

    def with_batch(index: int) -> Term:
        term = terms[index]
        return term if is_mapped[index] else term.fitted((size, *term.shape))

    for node in program.nodes[len(mapped) :]:
        flags = [is_mapped[operand] for operand in node.operands]
        operands = [terms[operand] for operand in node.operands]
        shape = node.shape and extents(node.shape)
        if isinstance(node, graph.Literal):
            node = replace(node, counted=tuple(map(axis, node.counted)))
        if any(flags):
            shape = None if shape is None else (size, *shape)
            if isinstance(node, graph.Pointwise):
                operands = [
                    _padded(t, node.rank) if has else t
                    for t, has in zip(operands, flags, strict=True)
                ]
            elif not isinstance(node, graph.Contraction):
                operands = [with_batch(operand) for operand in node.operands]
            node = replace(_widened(node, flags), rank=node.rank + 1)
        terms.append(
            g.add(replace(node, operands=tuple(term.index for term in operands), shape=shape))
        )
        is_mapped.append(any(flags))
    return g.finish([with_batch(result) for result in program.results])


def _padded(term: Term, rank: int) -> Term:
    """With axes of size 1 after the batch, so that it still lines up from the right."""
    return term.sliced(
        (EVERYTHING, *[None] * (rank + 1 - term.rank), *[EVERYTHING] * (term.rank - 1))
    )


def _widened(node: graph.Node, flags: list[bool]) -> graph.Node:
    match node:
        case graph.Contraction():
            new = len(node.names)
            terms = tuple(
                (new, *term) if has else term for term, has in zip(node.terms, flags, strict=True)
            )
            return replace(
                node, terms=terms, output=(new, *node.output), names=(*node.names, "batch")
            )
        case graph.Slice():
            return replace(node, window=(EVERYTHING, *node.window))
        case graph.Assemble():
            return replace(node, windows=tuple((EVERYTHING, *window) for window in node.windows))
        case graph.Gather() | graph.Scatter():
            return replace(node, batch=node.batch + 1)
    return node
