"""The derivative, from Program to Program, so that it nests. Our tape, torch and JAX all use it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce, singledispatch
from operator import add

from einfuse.caches import budgeted
from einfuse.program import graph
from einfuse.program.graph import EVERYTHING, Input, Program, Window
from einfuse.program.matrices import (
    DETERMINANT,
    PULL_BACKS,
    change_of_cofactors,
    cofactors,
    determinant_in,
    matrix_in,
)
from einfuse.program.pointwise import PRIMITIVES
from einfuse.program.terms import Graph, Term, are_apart

type Mask = tuple[bool, ...]


@budgeted(1024)
def backward_program(program: Program, wanted: Mask, given: Mask) -> Program:
    """From the inputs and the gradients of the `given` results, to those of the `wanted` inputs."""
    results = [index for index, has in zip(program.results, given, strict=True) if has]
    gradients = [Input(program.nodes[index].dtype, program.nodes[index].rank) for index in results]
    g = Graph((*program.inputs, *gradients))
    count = len(program.inputs)
    terms = g.include(program, g.inputs[:count])
    seeds = [(terms[index], seed) for index, seed in zip(results, g.inputs[count:], strict=True)]
    return g.finish(_pull_back(seeds, _chosen(g.inputs, wanted)))


@budgeted(1024)
def tangent_program(program: Program, given: Mask) -> Program:
    """From the inputs and the tangents of the `given` ones, to the tangents of the inexact results.

    The backward pass is linear in the results' gradients, and this is its own backward pass.
    """
    count = len(program.inputs)
    tangents = [
        Input(node.dtype, node.rank) for node, has in zip(program.inputs, given, strict=True) if has
    ]
    g = Graph((*program.inputs, *tangents))
    terms = g.include(program, g.inputs[:count])
    results = [terms[index] for index in program.results if terms[index].dtype.is_inexact]
    stand_ins = [
        g.add(graph.Literal(t.dtype, t.rank, shape=t.shape, value=1), unique=True) for t in results
    ]
    gradients = _pull_back(list(zip(results, stand_ins, strict=True)), _chosen(g.inputs, given))
    return g.finish(_pull_back(list(zip(gradients, g.inputs[count:], strict=True)), stand_ins))


@budgeted(1024)
def reached_inputs(program: Program, wanted: Mask, given: Mask) -> Mask:
    """Those of the `wanted` inputs that the `given` results' gradients flow to."""
    reached = {index for index, has in zip(program.results, given, strict=True) if has}
    for index, node in reversed(list(enumerate(program.nodes))):
        if (
            index in reached
            and node.dtype.is_inexact
            and getattr(node, "operation", "") != "detach"
        ):
            reached.update(node.operands)
    return tuple([has and n in reached for n, has in enumerate(wanted)])


def _chosen(terms: Sequence[Term], mask: Mask) -> list[Term]:
    return [term for term, chosen in zip(terms, mask, strict=False) if chosen]


def _pull_back(seeds: Sequence[tuple[Term, Term]], sources: Sequence[Term]) -> list[Term]:
    """The gradient of each source, given pairs of a term and its gradient."""
    if not sources:
        return []
    g = sources[0].graph
    affected = {term.index for term in sources}
    for index, node in enumerate(g.nodes):
        if node.dtype.is_inexact and not affected.isdisjoint(node.operands):
            affected.add(index)
    shares: dict[int, list[Term]] = {}
    for term, seed in seeds:
        shares.setdefault(term.index, []).append(seed)
    for index in sorted(affected, reverse=True):
        if index in shares and (node := g.nodes[index]).operands:
            operands = [Term(g, operand) for operand in node.operands]
            rule = _rule(node, _total(shares[index]), Term(g, index), operands)
            for position, operand in enumerate(operands):
                if operand.index in affected and (share := rule(position)) is not None:
                    shares.setdefault(operand.index, []).append(share.cast(operand.dtype))
    return [
        _total(shares[t.index]) if t.index in shares else g.full(0, t.dtype, t.shape)
        for t in sources
    ]


def _total(shares: Sequence[Term]) -> Term:
    """The gradients of slices of one array are assembled into one array, and not one each."""
    pieces: list[tuple[Term, Window, bool]] = []
    others = []
    for share in shares:
        node = share.node
        if isinstance(node, graph.Assemble) and all(node.adds):
            pieces += [
                (Term(share.graph, n), w, True)
                for n, w in zip(node.operands, node.windows, strict=True)
            ]
            shape = node.shape
        else:
            others.append(share)
    if pieces:
        others.append(shares[0].graph.assemble(shares[0].dtype, shape or (), pieces))
    return reduce(add, others)


type Rule = Callable[[int], Term | None]
"""Given the position of an operand, its share of the gradient."""


@singledispatch
def _rule(node: graph.Node, gradient: Term, result: Term, operands: Sequence[Term]) -> Rule:
    raise NotImplementedError(node)


@_rule.register
def _(node: graph.Pointwise, gradient: Term, result: Term, operands: Sequence[Term]) -> Rule:
    pull_back = PRIMITIVES[node.operation].pull_back
    assert pull_back is not None
    shares = pull_back(gradient, result, *map(Term.cast, operands, node.types), *node.parameters)
    return lambda n: shares[n] and shares[n].fitted(operands[n].shape)


@_rule.register
def _(node: graph.Contraction, gradient: Term, result: Term, operands: Sequence[Term]) -> Rule:
    g = result.graph

    def contract(factors: Sequence[Term], terms: Sequence[graph.Labels], like: int) -> Term:
        return g.contract(
            node.dtype, factors, terms, node.terms[like], node.names, operands[like].shape
        )

    def of_product(n: int) -> Term:
        others = [term.conj() for term in (*operands[:n], *operands[n + 1 :])]
        return contract(
            [*others, gradient], [*node.terms[:n], *node.terms[n + 1 :], node.output], n
        )

    def of_extreme(_: int) -> Term:
        # Ties share the gradient evenly.
        hits = operands[0].equal(contract([result], [node.output], 0)).cast(node.dtype.arithmetic)
        count = g.contract(hits.dtype, [hits], node.terms, node.output, shape=result.shape)
        return contract([hits, gradient / count], [*node.terms, node.output], 0)

    return of_product if node.reduction == "add" else of_extreme


@_rule.register
def _(node: graph.Slice, gradient: Term, result: Term, operands: Sequence[Term]) -> Rule:
    return lambda _: result.graph.assemble(
        node.dtype, operands[0].shape, [(gradient, node.window, True)]
    )


@_rule.register
def _(node: graph.Reshape, gradient: Term, result: Term, operands: Sequence[Term]) -> Rule:
    return lambda _: gradient.reshaped(operands[0].shape)


@_rule.register
def _(node: graph.Assemble, gradient: Term, result: Term, operands: Sequence[Term]) -> Rule:
    def share(n: int) -> Term:
        surviving = gradient
        for later in range(n + 1, len(operands)):
            window = node.windows[later]
            if not node.adds[later] and not are_apart(window, node.windows[n]):
                surviving = surviving.updated(
                    window, result.graph.full(0, node.dtype, operands[later].shape)
                )
        return surviving.sliced(node.windows[n])

    return share


@_rule.register
def _(node: graph.Gather, gradient: Term, result: Term, operands: Sequence[Term]) -> Rule:
    return lambda _: gradient.scattered(
        operands[1], operands[0].shape, node.batch, wraps=node.wraps
    )


@_rule.register
def _(node: graph.Scatter, gradient: Term, result: Term, operands: Sequence[Term]) -> Rule:
    return lambda _: gradient.gathered(operands[1], node.batch, wraps=node.wraps)


@_rule.register
def _(node: graph.Invert, gradient: Term, result: Term, operands: Sequence[Term]) -> Rule:
    if pull_back := PULL_BACKS.get(node.gives):
        return pull_back(node, gradient, result, operands[0]).__getitem__
    matrices, shares = operands[0].conj(), []
    # Each part that is not used is left out, since it may be infinite where the other is not.
    pieces = gradient.node.windows if isinstance(gradient.node, graph.Assemble) else ()
    used = {window[-2:] == DETERMINANT for window in pieces} or {False, True}
    if True in used and node.gives != "adjugate":
        scale = determinant_in(gradient)
        scale = scale.sliced((*[EVERYTHING] * scale.rank, None, None))
        shares.append(scale * cofactors(matrices, node.size))
    if False in used and node.gives == "inverse":
        batch, (i, j, k, m) = result.labels[:-2], range(result.rank - 2, result.rank + 2)
        inverse, by_inverse = matrix_in(result, node.size).conj(), matrix_in(gradient, node.size)
        terms = [(*batch, k, i), (*batch, k, m), (*batch, j, m)]
        factors = [inverse, by_inverse, inverse]
        shares.append(-result.graph.contract(node.dtype, factors, terms, (*batch, i, j)))
    if node.gives == "adjugate":
        shares.append(change_of_cofactors(matrices, matrix_in(gradient, node.size).mT, node.size))
    return lambda _: reduce(add, shares)
