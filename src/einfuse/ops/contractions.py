"""Products that are summed."""

from __future__ import annotations

import reprlib
from typing import Any

from einfuse.caches import budgeted
from einfuse.errors import ArgumentError, NotationError, OperandError, ShapeError
from einfuse.execute.site import Site
from einfuse.ops.joining import joined
from einfuse.ops.subscripts import MAX_SITES, find_site
from einfuse.ops.table import Bound, composite, reader, site
from einfuse.program.graph import EVERYTHING
from einfuse.program.indexing import read_axes, read_integers
from einfuse.program.statements import Statement, parse_statement
from einfuse.program.terms import Term


@reader("einsum ef:einsum", takes_out=True)
def einsum(subscripts: Any, /, *operands: Any, **options: Any) -> Bound:
    return find_site(subscripts, operands, **options)


@composite(
    "matmul linalg.matmul torch:.matmul torch:mm torch:.mm torch:mv torch:.mv operator:matmul ef:matmul",
    autocasts=True,
    takes_out=True,
)
def matmul(a: Term, b: Term, /) -> Term:
    """The matrix product, as `numpy.matmul`."""
    return _product(a, b)


def _product(a: Term, b: Term) -> Term:
    if not a.rank or not b.rank:
        raise ShapeError(
            "matmul needs operands with at least one axis; multiply by a scalar with *"
        )
    row, inner, column = range(3)
    batch = list(range(3, max(a.rank, b.rank) + 1))
    rows, columns = [row] * (a.rank > 1), [column] * (b.rank > 1)
    terms = [[*batch, *rows, inner][-a.rank :], [*batch, inner, *columns][-b.rank :]]
    names = ["i", "j", "k", *(f"...{n}" for n in range(-len(batch), 0))]
    g, output = a.graph, batch + rows + columns
    return g.contract(g.common_type([a, b]), [a, b], terms, output, names, rigid=(inner,))


@composite("tensordot ef:tensordot", autocasts=True)
def tensordot(a: Term, b: Term, /, axes: Any = 2) -> Term:
    """The sum over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes."""
    if not isinstance(axes, tuple):
        (count,) = read_integers(axes, "axes")
        if not 0 <= count <= min(a.rank, b.rank):
            raise ShapeError(
                f"cannot sum over {count} axes of operands that have {a.rank} and {b.rank}"
            )
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ArgumentError(f"axes must be a number or a pair, not {reprlib.repr(axes)}")
    left, right = read_axes(axes[0], a.rank), read_axes(axes[1], b.rank)
    if len(left) != len(right):
        raise ShapeError(f"the axes {left} and {right} do not pair up")
    other = [left[right.index(n)] if n in right else a.rank + n for n in b.labels]
    g, output = a.graph, [label for label in (*a.labels, *other) if label not in left]
    return g.contract(g.common_type([a, b]), [a, b], [a.labels, other], output, rigid=left)


@composite("dot .dot", autocasts=True)
def dot(a: Term, b: Term, /) -> Term:
    if b.rank > 2:
        raise ShapeError("a dot with a stack of matrices is not recorded")
    return _product(a, b)


@composite("torch:bmm torch:.bmm", autocasts=True)
def bmm(a: Term, b: Term, /) -> Term:
    g, terms = a.graph, [(0, 1, 2)[: a.rank], (0, 2, 3)[: b.rank]]
    if (a.rank, b.rank) != (3, 3):
        raise ShapeError("bmm takes two stacks of matrices")
    return g.contract(g.common_type([a, b]), [a, b], terms, (0, 1, 3), rigid=(0, 2))


@composite("vdot")
def vdot(a: Term, b: Term, /) -> Term:
    if a.rank != b.rank:
        raise ShapeError("a vdot of arrays of different shapes is not recorded")
    g = a.graph
    return g.contract(g.common_type([a, b]), [a.conj(), b], [a.labels] * 2, (), rigid=a.labels)


@composite("vecdot linalg.vecdot")
def vecdot(a: Term, b: Term, /, *, axis: int = -1) -> Term:
    g, rank = a.graph, max(a.rank, b.rank)
    if not -min(a.rank, b.rank) <= axis < 0 and (a.rank != b.rank or not 0 <= axis < rank):
        raise ShapeError("this vecdot's axis is not recorded")
    terms, kept = (
        [range(rank - x.rank, rank) for x in (a, b)],
        [n for n in range(rank) if n != axis % rank],
    )
    return g.contract(g.common_type([a, b]), [a.conj(), b], terms, kept, rigid=(axis % rank,))


@composite("outer numpy:linalg.outer standard:linalg.outer torch:.outer")
def outer(a: Term, b: Term, /) -> Term:
    return a.reshaped((-1, 1)) * b.reshaped((1, -1))


@composite("numpy:trace numpy:.trace torch:trace torch:.trace")
def trace(x: Term, /, *, axis1: int = 0, axis2: int = 1) -> Term:
    one, other = read_axes([axis1, axis2], x.rank)
    labels, kept = (
        [one if n == other else n for n in x.labels],
        [n for n in x.labels if n not in (one, other)],
    )
    return x.graph.contract(x.graph.promotion.of_sum(x.dtype), [x], [labels], kept)


@reader("numpy:cross linalg.cross")
def cross(a: Any, b: Any, /, *, axis: int = -1) -> Bound:
    if axis != -1 or tuple(a.shape[-1:]) != (3,) or tuple(b.shape[-1:]) != (3,):
        raise ShapeError("only a cross product along a last axis of 3 is recorded")
    return site(_crossed), (a, b)


def _crossed(a: Term, b: Term) -> Term:
    def part(x: Term, n: int) -> Term:
        return x.sliced((*[EVERYTHING] * (x.rank - 1), n % 3))

    parts = [part(a, n + 1) * part(b, n + 2) - part(a, n + 2) * part(b, n + 1) for n in range(3)]
    return joined(*parts, axis=-1, sizes=None)


@reader("lax:dot_general")
def dot_general(a: Any, b: Any, /, dimension_numbers: Any) -> Bound:
    summed, batch = (dict(zip(theirs, ours, strict=True)) for ours, theirs in dimension_numbers)
    left = list(range(a.ndim))
    right = [(summed | batch).get(axis, a.ndim + axis) for axis in range(b.ndim)]
    alone = [label for label in left + right if (label in left) != (label in right)]
    return find_site(a, (left, b, right, [*batch.values(), *alone]))


@composite("torch:nn.functional.linear", autocasts=True)
def linear(x: Term, weight: Term, bias: Term, /) -> Term:
    if not x.rank or weight.rank != 2:
        raise ShapeError("linear needs an input with at least one axis, and a weight with two")
    g, (*batch, inner) = x.graph, x.labels
    terms, output = [x.labels, [x.rank, inner]], [*batch, x.rank]
    return g.contract(g.common_type([x, weight]), [x, weight], terms, output, rigid=(inner,)) + bias


@reader("ef:contract", role="update")
def contract(statement: str, output: Any, /, *inputs: Any) -> Bound:
    """Run a statement in Acrotensor's notation, which writes its first tensor. Gives that tensor.

    An index that is only on the right is summed. One that is only on the left broadcasts, and one
    that repeats there writes a diagonal. The operator is `=`, `+=` or `-=`.

    >>> import numpy as np
    >>> total = np.ones(2)
    >>> contract("S_i += A_n_i B_n", total, [[1, 2], [3, 4]], [1, 1])
    array([5., 7.])
    """
    if not isinstance(statement, str):
        raise OperandError(f"the statement must be a string, not {type(statement).__name__}")
    found, count = _statement_site(statement)
    if count != len(inputs) + 1:
        raise NotationError(f"the statement has {count} tensors, but {len(inputs) + 1} were given")
    return found, (output, *inputs)


@budgeted(MAX_SITES)
def _statement_site(statement: str) -> tuple[Site, int]:
    parsed = parse_statement(statement)
    return site(_stated, parsed=parsed), len(parsed.terms)


def _stated(*tensors: Term, parsed: Statement) -> Term:
    """The new value of the first tensor."""
    g = tensors[0].graph
    numbers: dict[str, int] = {}
    output, *terms = (
        [numbers.setdefault(index, len(numbers)) for index in term] for term in parsed.terms
    )
    for name, term, operand in zip(parsed.names, parsed.terms, tensors, strict=True):
        if len(term) != operand.rank:
            raise NotationError(
                f"{name} is written with {len(term)} indices, but has {operand.rank} axes"
            )
    old, *factors = tensors
    new = g.contract(
        g.common_type(tensors), factors, terms, output, list(numbers), old.shape, rigid_output=True
    )
    return {"=": lambda: new, "+=": lambda: old + new, "-=": lambda: old - new}[parsed.operator]()
