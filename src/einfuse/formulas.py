"""Each operation as a call site. Arrays of every kind, and tracers, all go through these."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, wraps
from itertools import accumulate
from math import inf
from typing import Concatenate

from einfuse import dtypes
from einfuse.caches import budgeted
from einfuse.dtypes import DType
from einfuse.errors import DTypeError, NotationError, NumberError, ShapeError
from einfuse.execute.site import Site
from einfuse.program import graph, indexing, matrices
from einfuse.program.graph import EVERYTHING, Extents, Input, Path, Span, Window
from einfuse.program.notation import Subscripts
from einfuse.program.statements import Statement
from einfuse.program.terms import Graph, Term

LARGEST_MATRIX = 256
LARGEST_UNROLLED_POWER = 64


def _site[**P](
    formula: Callable[Concatenate[Graph, P], Term | Sequence[Term]], *, autocasts: bool = False
) -> Callable[P, Site]:
    """Turns a formula into a function of its parameters that gives the same site each time."""

    @wraps(formula)
    def make(*args: P.args, **kwargs: P.kwargs) -> Site:
        def results(g: Graph, _: Input | None) -> Sequence[Term]:
            found = formula(g, *args, **kwargs)
            return [found] if isinstance(found, Term) else found

        return Site(results, autocasts=autocasts, differentiates_writes=True)

    return budgeted(1024)(make)


_product_site = partial(_site, autocasts=True)


def einsum(
    subscripts: Subscripts,
    dtype: DType | None,
    casting: str,
    path: Path | None,
    g: Graph,
    out: Input | None,
) -> list[Term]:
    # A framework's own promotion is always allowed, even where NumPy would not call it safe.
    checked = dtype is not None or casting in ("no", "equiv")
    if dtype is None:
        dtype = g.common_type(g.inputs, [(out.dtype, out.rank)] if out else [])
        if not out and g.promotion.widens_lone_sums and _has_lone_sum(subscripts, g):
            dtype = g.promotion.of_sum(dtype)
        # As in NumPy, a wider `out` widens the arithmetic too.
        dtype = out.dtype if out and dtypes.can_cast(dtype, out.dtype, "safe") else dtype
    node = subscripts.contract([term.node for term in g.inputs], dtype, path)
    for position, term in enumerate(g.inputs if checked else ()):
        source = g.common_type([term], [(dtype, 1)]) if term.is_weak else term.dtype
        if not dtypes.can_cast(source, dtype, casting):
            raise DTypeError(
                f"operand {position} cannot be cast from {source} to {dtype} with casting={casting!r}"
            )
    return [g.add(node)]


def _has_lone_sum(subscripts: Subscripts, g: Graph) -> bool:
    """Whether it sums a label that only one operand has. With several, an axis of size 1 is passed over."""
    inputs = [node for node in g.nodes if isinstance(node, Input)]
    node = subscripts.contract(inputs, dtypes.BOOL, None)
    uses = Counter(
        label
        for term, operand in zip(node.terms, inputs, strict=True)
        for label in {
            label for n, label in enumerate(term) if len(inputs) == 1 or n not in operand.unit_axes
        }
    )
    return any(count == 1 and label not in node.output for label, count in uses.items())


@_site
def pointwise(g: Graph, name: str) -> Term:
    return g.pointwise(name, *g.inputs)


@_site
def whole_power(g: Graph, exponent: int, *, as_float: bool) -> Term:
    (x,) = g.inputs
    x = x.cast(g.common_type([x], numbers=[0.0 if as_float else 0]))
    if exponent < 0 and not x.dtype.is_inexact:
        raise DTypeError(f"{x.dtype} cannot be raised to a negative power; cast it to a float type")
    is_beyond = x.dtype.is_integer and exponent > x.dtype.bounds[1]
    if is_beyond and not g.promotion.wraps_numbers("whole_power"):
        raise NumberError(f"the number {exponent} does not fit in {x.dtype}")
    if exponent == 0:
        return g.full(1, x.dtype, x.shape)
    if exponent in (1, 2):
        return x if exponent == 1 else x * x
    if x.dtype.is_inexact and abs(exponent) > LARGEST_UNROLLED_POWER:
        # Each squaring doubles the error. In double precision, the exponent keeps its parity.
        return x.cast(x.dtype.doubled).power(exponent).cast(x.dtype)
    return x.whole_power(parameters=(exponent,))


@_site
def root(g: Graph) -> Term:
    """To the power of 0.5."""
    x = g.inputs[0].astype(g.common_type(g.inputs, numbers=[0.5]))
    if g.promotion.roots_are_powers and x.dtype.kind == "float":
        x = x.equal(-inf).where(inf, x)
    return x.sqrt()


@_site
def power(g: Graph) -> Term:
    if not (dtype := g.common_type(g.inputs)).is_inexact:
        raise DTypeError(f"{dtype} can be raised only to a Python integer; cast it to a float type")
    return g.pointwise("power", *g.inputs)


@_site
def cast(g: Graph, dtype: DType) -> Term:
    return g.inputs[0].cast(dtype)


@_site
def astype(g: Graph, dtype: DType) -> Term:
    return g.inputs[0].astype(dtype)


@_site
def reduction(g: Graph, name: str, axis: int | tuple[int, ...] | None, *, keepdims: bool) -> Term:
    """A "sum", a "mean" or a "max"."""
    (x,) = g.inputs
    axes = x.labels if axis is None else indexing.read_axes(axis, x.rank)
    kept = [label for label in x.labels if label not in axes]
    if name == "max":
        if x.dtype.kind == "complex":
            raise DTypeError(f"max is not defined for {x.dtype}")
        result = g.contract(x.dtype, [x], [x.labels], kept, reduction="maximum")
    elif name == "sum":
        result = g.contract(g.promotion.of_sum(x.dtype), [x], [x.labels], kept)
    else:
        dtype = g.promotion.inexact(x.dtype)
        total = g.contract(dtype.arithmetic, [x], [x.labels], kept)
        count = graph.Literal(
            total.dtype, 0, shape=(), value=1, counted=tuple(x.shape[n] for n in axes)
        )
        result = (total / g.add(count)).cast(dtype)
    return (
        result.sliced(tuple(None if n in axes else EVERYTHING for n in x.labels))
        if keepdims
        else result
    )


@_product_site
def matmul(g: Graph) -> Term:
    a, b = g.inputs
    if not a.rank or not b.rank:
        raise ShapeError(
            "matmul needs operands with at least one axis; multiply by a scalar with *"
        )
    row, inner, column = range(3)
    batch = list(range(3, max(a.rank, b.rank) + 1))
    rows, columns = [row] * (a.rank > 1), [column] * (b.rank > 1)
    terms = [[*batch, *rows, inner][-a.rank :], [*batch, inner, *columns][-b.rank :]]
    names = ["i", "j", "k", *(f"...{n}" for n in range(-len(batch), 0))]
    return g.contract(
        g.common_type(g.inputs), g.inputs, terms, batch + rows + columns, names, rigid=(inner,)
    )


@_product_site
def tensordot(g: Graph, axes: int | tuple[tuple[int, ...], tuple[int, ...]]) -> Term:
    a, b = g.inputs
    if isinstance(axes, int) and not 0 <= axes <= min(a.rank, b.rank):
        raise ShapeError(f"cannot sum over {axes} axes of operands that have {a.rank} and {b.rank}")
    sides = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = (
        indexing.read_axes(side, term.rank) for side, term in zip(sides, g.inputs, strict=True)
    )
    if len(left) != len(right):
        raise ShapeError(f"the axes {left} and {right} do not pair up")
    other = [left[right.index(n)] if n in right else a.rank + n for n in b.labels]
    output = [label for label in (*a.labels, *other) if label not in left]
    return g.contract(g.common_type(g.inputs), g.inputs, [a.labels, other], output, rigid=left)


@_site
def statement(g: Graph, parsed: Statement) -> Term:
    """The new value of its first input."""
    numbers: dict[str, int] = {}
    output, *terms = (
        [numbers.setdefault(index, len(numbers)) for index in term] for term in parsed.terms
    )
    for name, term, operand in zip(parsed.names, parsed.terms, g.inputs, strict=True):
        if len(term) != operand.rank:
            raise NotationError(
                f"{name} is written with {len(term)} indices, but has {operand.rank} axes"
            )
    old, *factors = g.inputs
    new = g.contract(
        g.common_type(g.inputs), factors, terms, output, list(numbers), old.shape, rigid_output=True
    )
    return {"=": lambda: new, "+=": lambda: old + new, "-=": lambda: old - new}[parsed.operator]()


# Shapes. An `Axis` in a shape names an input, which is there only for that.


@_site
def full(g: Graph, dtype: DType, shape: Extents, value: int | None) -> Term:
    """With no `value`, it is the first input."""
    return g.inputs[0].cast(dtype).fitted(shape) if value is None else g.full(value, dtype, shape)


@_site
def transpose(g: Graph, axes: tuple[int, ...] | None) -> Term:
    return g.inputs[0].permuted(indexing.read_permutation(axes, g.inputs[0].rank))


@_site
def reshape(g: Graph, shape: Extents) -> Term:
    return g.inputs[0].reshaped(shape)


@_site
def take(g: Graph, window: Window) -> Term:
    return g.inputs[0].sliced(window)


@_site
def put(g: Graph, window: Window) -> Term:
    """The first input, with the second broadcast into a window of it."""
    target, values = g.inputs
    return target.updated(
        window, values.cast(target.dtype).fitted(target.sliced(window).shape, rigid=True)
    )


@_site
def concat(g: Graph, axis: int, sizes: tuple[int, ...] | None) -> Term:
    """Joins inputs that have these sizes along an axis, or with no sizes, stacks them along a new one."""
    first, stacks = g.inputs[0], sizes is None
    if len(ranks := {term.rank for term in g.inputs}) > 1:
        raise ShapeError(f"arrays cannot be joined, because they have {sorted(ranks)} axes")
    (axis,) = indexing.read_axes(axis, first.rank + stacks)
    bounds = [0, *accumulate(sizes or [1] * len(g.inputs))]
    before, after = first.shape[:axis], first.shape[axis + (not stacks) :]
    pieces = [
        (
            term,
            (
                *[EVERYTHING] * len(before),
                start if stacks else Span(start, stop),
                *[EVERYTHING] * len(after),
            ),
            False,
        )
        for term, start, stop in zip(g.inputs, bounds, bounds[1:], strict=False)
    ]
    return g.assemble(g.common_type(g.inputs), (*before, bounds[-1], *after), pieces)


@_site
def gather(g: Graph) -> Term:
    source, indices = g.inputs
    if not source.rank:
        raise ShapeError("gather needs a source with at least one axis")
    return source.gathered(_as_indices(indices))


@_site
def scatter_add(g: Graph, size: Extents) -> Term:
    values, indices = g.inputs[:2]
    if values.rank < indices.rank:
        raise ShapeError(
            f"the values have {values.rank} axes, fewer than the indices' {indices.rank}"
        )
    return values.scattered(_as_indices(indices), (*size, *values.shape[indices.rank :]))


def _as_indices(indices: Term) -> Term:
    if indices.dtype.kind not in ("int", "uint"):
        raise DTypeError(f"indices must be integers, not {indices.dtype}")
    return indices if indices.dtype == dtypes.SIGNED[4] else indices.cast(dtypes.SIGNED[8])


@_site
def invert(g: Graph, size: int, parts: tuple[int, ...]) -> Sequence[Term]:
    """`parts` picks from the inverse and the determinant."""
    if not 0 < size <= LARGEST_MATRIX:
        raise ShapeError(
            f"matrices to invert must have from 1 to {LARGEST_MATRIX} rows, not {size}"
        )
    x = g.inputs[0].cast(g.promotion.inexact(g.inputs[0].dtype))
    table = matrices.solved(x, size, "inverse" if 0 in parts else "determinant")
    return [matrices.determinant_in(table) if n else matrices.matrix_in(table, size) for n in parts]
