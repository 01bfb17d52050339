"""Terms for batches of square matrices: the parts of an Invert, and the derivatives of a determinant."""

from __future__ import annotations

from itertools import product

from einfuse.dtypes import BOOL
from einfuse.program import graph
from einfuse.program.graph import EVERYTHING, Span, Window
from einfuse.program.terms import Term

LARGEST_WRITTEN_OUT = 3
DETERMINANT = 0, -1
"""Its place in a table."""


def solved(matrices: Term, size: int, gives: str) -> Term:
    node = graph.Invert(matrices.dtype, matrices.rank, (matrices.index,), size=size, gives=gives)
    return matrices.graph.add(node)


def matrix_in(table: Term, size: int) -> Term:
    return table.sliced((*_batch(table), EVERYTHING, Span(size, 2 * size)))


def determinant_in(table: Term) -> Term:
    return table.sliced((*_batch(table), *DETERMINANT))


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


def _batch(matrices: Term) -> Window:
    return (EVERYTHING,) * (matrices.rank - 2)
