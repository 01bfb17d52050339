"""Terms for batches of square matrices: the parts of an Invert, and their derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from einfuse.dtypes import BOOL
from einfuse.program import graph
from einfuse.program.graph import EVERYTHING, Program, Span, Window
from einfuse.program.terms import Graph, Term

LARGEST_WRITTEN_OUT = 3
DETERMINANT = 0, -1
"""Its place in a table. That of a logarithm has the sign here."""
DOUBT = 0, -2
"""Not zero if the matrix is so near to being refused that only its library can tell."""
LOGARITHM = 0, -3


def solved(matrices: Term, size: int, gives: str, *others: Term, **traits: Any) -> Term:
    operands = tuple([term.index for term in (matrices, *others)])
    node = graph.Invert(matrices.dtype, matrices.rank, operands, size=size, gives=gives, **traits)
    return matrices.graph.add(node)


def columns_in(table: Term, start: int, count: int) -> Term:
    return table.sliced((*_batch(table), EVERYTHING, Span(start, start + count)))


def element_in(table: Term, place: tuple[int, int]) -> Term:
    return table.sliced((*_batch(table), *place))


def doubt_in(table: Term) -> Term:
    """Whether there is any, in the whole batch."""
    each = element_in(table, DOUBT).not_equal(0)
    return table.graph.contract(BOOL, [each], [each.labels], (), reduction="maximum")


def adjoint(matrices: Term) -> Term:
    return matrices.mT.conj()


def sharing_eliminations(program: Program) -> Program:
    """The same, with each determinant taken from the inverse of its matrix, where there is one."""
    tables = [node for node in program.nodes if isinstance(node, graph.Invert)]
    inverses = {
        replace(node, gives="determinant"): node for node in tables if node.gives == "inverse"
    }
    if inverses.keys().isdisjoint(tables):
        return program
    nodes = [inverses.get(x, x) if isinstance(x, graph.Invert) else x for x in program.nodes]
    g = Graph(program.inputs)
    terms = g.include(Program(tuple(nodes), program.results), g.inputs)
    return g.finish([terms[result] for result in program.results])


def matrix_in(table: Term, size: int) -> Term:
    return columns_in(table, size, size)


def determinant_in(table: Term) -> Term:
    return element_in(table, DETERMINANT)


def cofactors(matrices: Term, size: int) -> Term:
    """The gradient of the determinant. It needs no inverse, so a singular matrix has it too."""
    if size > LARGEST_WRITTEN_OUT:
        return matrix_in(solved(matrices, size, "adjugate"), size).mT
    g, batch = matrices.graph, _batch(matrices)

    def cofactor(row: int, column: int) -> Term:
        def beyond(down: int, across: int) -> Term:
            return matrices.sliced((*batch, (row + down) % size, (column + across) % size))

        if size == 3:
            return beyond(1, 1) * beyond(2, 2) - beyond(1, 2) * beyond(2, 1)
        if size == 2:
            return beyond(1, 1) if row == column else -beyond(1, 1)
        return g.full(1, matrices.dtype, matrices.shape[:-2])

    pieces: list[tuple[Term, Window, bool]] = [
        (cofactor(row, column), (*batch, row, column), False)
        for row, column in product(range(size), repeat=2)
    ]
    return g.assemble(matrices.dtype, matrices.shape, pieces)


def change_of_cofactors(matrices: Term, direction: Term, size: int) -> Term:
    """Their derivative in a direction. Being a Hessian's product, it is its own transpose.

    A cofactor is linear in each row but its own. So this is the sum, over the rows, of the cofactors
    with that row taken from the direction.
    """
    g, rows = matrices.graph, matrices.shape[-2]
    diagonal = g.contract(BOOL, [g.full(1, BOOL, (rows,))], [(0,)], (0, 0), shape=(rows, rows))
    is_taken = diagonal.sliced((EVERYTHING, EVERYTHING, None))
    copies = (*_batch(matrices), None, EVERYTHING, EVERYTHING)
    mixed = is_taken.where(direction.sliced(copies), matrices.sliced(copies))
    shares = is_taken.where(0, cofactors(mixed, size))
    kept = shares.labels[:-3] + shares.labels[-2:]
    return g.contract(matrices.dtype, [shares], [shares.labels], kept)


def _pull_back_solution(node: graph.Invert, gradient: Term, table: Term, a: Term) -> list[Term]:
    size, sides = node.size, node.sides
    traits = {"sides": sides, "is_upper": not node.is_upper, "is_unit": node.is_unit}
    back = solved(adjoint(a), size, node.gives, columns_in(gradient, size, sides), **traits)
    by_sides = columns_in(back, size, sides)
    by_matrix = -_product(by_sides, adjoint(columns_in(table, size, sides)))
    if node.gives == "substitution":
        by_matrix = _triangle(by_matrix, size, is_upper=node.is_upper, is_strict=node.is_unit)
    return [by_matrix, by_sides]


def _pull_back_cholesky(node: graph.Invert, gradient: Term, table: Term, a: Term) -> list[Term]:
    """As in torch, the change is taken to be Hermitian, and both triangles share the gradient."""
    size = node.size
    upper = adjoint(columns_in(table, 0, size))

    def divided(x: Term) -> Term:
        return matrix_in(solved(upper, size, "substitution", x, sides=size, is_upper=True), size)

    whole = _product(upper, columns_in(gradient, 0, size))
    halved = (_triangle(whole, size) + adjoint(_triangle(whole, size, is_strict=True))) * 0.5
    return [adjoint(divided(adjoint(divided(halved))))]


def _pull_back_logarithm(node: graph.Invert, gradient: Term, table: Term, a: Term) -> list[Term]:
    scale = element_in(gradient, LOGARITHM)
    if node.dtype.kind == "complex":
        turn = determinant_in(table).conj() * determinant_in(gradient)
        scale = scale + (turn - turn.conj()) * 0.5
    inverse = matrix_in(solved(a, node.size, "inverse"), node.size)
    return [scale.sliced((*_batch(a), None, None)) * adjoint(inverse)]


PULL_BACKS: dict[str, Callable[[graph.Invert, Term, Term, Term], Sequence[Term]]] = {
    "solution": _pull_back_solution,
    "substitution": _pull_back_solution,
    "cholesky": _pull_back_cholesky,
    "logarithm": _pull_back_logarithm,
}
"""From a node, its table's gradient, its table and its matrices, to the gradients of its operands."""


def _product(left: Term, right: Term) -> Term:
    batch, (i, j, k) = left.labels[:-2], range(left.rank - 2, left.rank + 1)
    terms = [(*batch, i, k), (*batch, k, j)]
    return left.graph.contract(left.dtype, [left, right], terms, (*batch, i, j))


def _triangle(x: Term, size: int, *, is_upper: bool = False, is_strict: bool = False) -> Term:
    g = x.graph
    rows: list[tuple[Term, Window, bool]] = [
        (g.full(1, BOOL, (length,)), (row, Span(0, length)), False)
        for row in range(size)
        if (length := row + 1 - is_strict)
    ]
    lower = g.assemble(BOOL, (size, size), rows) if rows else g.full(0, BOOL, (1, 1))
    return (lower.mT if is_upper else lower).where(x, 0)


def _batch(matrices: Term) -> Window:
    return (EVERYTHING,) * (matrices.rank - 2)
