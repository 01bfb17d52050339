"""The record of one run of a fused function's body, and the Program that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from einfuse.program.graph import Input, Program
from einfuse.program.shapes import Shape, infer_shapes
from einfuse.program.terms import Graph

Entry = tuple[Program, tuple[int, ...]] | None
"""An operation and the slots of its operands, or None for the next input. Each result takes a slot."""


class Slot(NamedTuple):
    """A value on a tape."""

    number: int
    input: Input
    """Its type and rank."""
    shape: Shape


@lru_cache(maxsize=4096)
def outcome(program: Program, shapes: tuple[Shape, ...]) -> list[tuple[Input, Shape]]:
    found, nodes = infer_shapes(program, shapes), program.nodes
    return [(Input(nodes[n].dtype, nodes[n].rank), found[n]) for n in program.results]


@lru_cache(maxsize=512)
def tape_program(
    entries: tuple[Entry, ...], inputs: tuple[Input, ...], results: tuple[int, ...]
) -> Program:
    graph = Graph(inputs)
    remaining, terms = iter(graph.inputs), []
    for entry in entries:
        if entry is None:
            terms.append(next(remaining))
        else:
            program, operands = entry
            included = graph.include(program, [terms[slot] for slot in operands])
            terms += [included[result] for result in program.results]
    return graph.finish([terms[slot] for slot in results])


def replay_shapes(entries: Sequence[Entry], inputs: Sequence[Shape]) -> list[Shape]:
    """The shape in each slot, for other inputs."""
    remaining, shapes = iter(inputs), []
    for entry in entries:
        if entry is None:
            shapes.append(next(remaining))
        else:
            shapes += [
                shape for _, shape in outcome(entry[0], tuple([shapes[slot] for slot in entry[1]]))
            ]
    return shapes
