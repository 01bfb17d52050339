"""The record of one run of a fused function's body, and the Program that it stands for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from einfuse.caches import budgeted
from einfuse.dtypes import Promotion
from einfuse.execute.site import Site, check_out_shape, with_unit_axes
from einfuse.program import graph
from einfuse.program.graph import Input, Program
from einfuse.program.shapes import Shape, infer_shapes
from einfuse.program.terms import Graph, Term

type Entry = tuple[Program, tuple[int, ...]] | None
"""An operation and the slots of its operands, or None for the next input. Each result takes a slot."""


@dataclass(frozen=True, eq=False)
class Form:
    """A type and a shape. Equal ones are nearly always the same object, which is quick to look up."""

    input: Input
    shape: Shape


form_of = budgeted(4096)(Form)


class Slot(NamedTuple):
    """A value on a tape."""

    number: int
    form: Form


@budgeted(8192)
def outcome(
    site: Site, promotion: Promotion, out: Form | None, *operands: Form
) -> tuple[Program, list[Form]]:
    """The Program for a call, and the forms of its results."""
    inputs = with_unit_axes(promotion, [(form.input, form.shape) for form in operands])
    program = site.program(promotion, inputs, out.input if out else None)
    shapes, nodes = infer_shapes(program, [form.shape for form in operands]), program.nodes
    results = [form_of(Input(nodes[n].dtype, nodes[n].rank), shapes[n]) for n in program.results]
    if out is not None:
        check_out_shape(out.shape, results[0].shape)
    return program, results


@budgeted(512)
def detached(program: Program) -> Program:
    """The same values, through which no gradient flows."""
    g = Graph(program.inputs)
    terms = g.include(program, g.inputs)
    return g.finish([terms[result].detach() for result in program.results])


@budgeted(512)
def tape_program(
    entries: tuple[Entry, ...], inputs: tuple[Input, ...], results: tuple[int, ...]
) -> Program:
    g = Graph(inputs)
    remaining, terms = iter(g.inputs), []
    for entry in entries:
        if entry is None:
            terms.append(next(remaining))
        else:
            program, operands = entry
            included = g.include(program, [terms[slot] for slot in operands])
            terms += [_as_stored(included[result], program) for result in program.results]
    return g.finish([terms[slot] for slot in results])


def _as_stored(result: Term, program: Program) -> Term:
    """An operation in half precision is worked out in float32, and then rounded as an array would be."""
    if result.dtype == result.dtype.arithmetic or all(
        [_only_moves(n, program) for n in program.nodes]
    ):
        return result
    return result.rounded(result.dtype)


def _only_moves(node: graph.Node, program: Program) -> bool:
    if isinstance(node, graph.Contraction):
        is_alone = [program.nodes[n].dtype for n in node.operands] == [node.dtype]
        return is_alone and set(node.terms[0]) <= set(node.output)
    return not isinstance(node, graph.Pointwise | graph.Scatter | graph.Invert)


@budgeted(512)
def replay_shapes(entries: tuple[Entry, ...], inputs: tuple[Shape, ...]) -> list[Shape]:
    """The shape in each slot, for other inputs."""
    remaining, shapes = iter(inputs), []
    for entry in entries:
        if entry is None:
            shapes.append(next(remaining))
        else:
            found = infer_shapes(entry[0], [shapes[slot] for slot in entry[1]])
            shapes += [found[result] for result in entry[0].results]
    return shapes
