"""Operations that show an array's elements in another arrangement, and writes through those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einfuse.errors import ShapeError
from einfuse.execute.frameworks import shape_of
from einfuse.ops.table import Bound, composite, reader, site
from einfuse.program import graph, indexing
from einfuse.program.graph import Axis, Program, Window
from einfuse.program.terms import Graph, Term


@reader("operator:getitem", role="window")
def getitem(x: Any, key: Any, /) -> Bound:
    """Integers, slices, `None` and `...`."""
    has_ellipsis = key is ... or (type(key) is tuple and any([entry is ... for entry in key]))
    window = indexing.read_window(key, x.ndim)
    return site(_indexed, window=window, has_ellipsis=has_ellipsis), (x,)


def _indexed(x: Term, window: Window, has_ellipsis: bool) -> Term:
    """An ellipsis makes it another site, since NumPy then gives a view and never a scalar."""
    return x.sliced(window)


@reader("reshape .reshape lax:reshape", role="view")
def reshape(x: Any, /, *shape: Any) -> Bound:
    before = shape_of(x)
    after = indexing.read_reshape(shape[0] if len(shape) == 1 else shape, before)
    return site(Term.reshaped, shape=_relative(after, before)), (x,)


def _relative(after: Sequence[int], before: Sequence[int]) -> graph.Extents:
    """A shape with as few numbers as it can have, so that another batch size needs no other Program."""
    extents: list[int | Axis] = list(after)
    for ends in (
        range(min(len(after), len(before))),
        range(-1, -1 - min(len(after), len(before)), -1),
    ):
        for n in ends:
            if after[n] != before[n] or isinstance(extents[n], Axis):
                break
            extents[n] = Axis(0, n % len(before))
    numbers = [n for n in extents if isinstance(n, int)]
    if numbers and 0 not in after:
        extents[extents.index(max(numbers))] = -1
    return tuple(extents)


@composite("numpy:transpose permute_dims torch:permute ef:transpose lax:transpose", role="view")
def transpose(x: Term, /, axes: Any = None) -> Term:
    """A new array with the axes in this order; by default, reversed."""
    return x.permuted(indexing.read_permutation(axes, x.rank))


@reader("numpy:.transpose torch:.permute .T", role="view")
def permute(x: Any, /, *axes: Any) -> Bound:
    return transpose.bind(x, axes[0] if len(axes) == 1 else axes or None)


@composite("swapaxes .swapaxes torch:transpose torch:.transpose", role="view")
def swapaxes(x: Term, /, axis1: int, axis2: int) -> Term:
    (one,), (other,) = (indexing.read_axes([axis], x.rank) for axis in (axis1, axis2))
    return x.permuted([{one: other, other: one}.get(axis, axis) for axis in x.labels])


@composite("matrix_transpose .mT", role="view")
def matrix_transpose(x: Term, /) -> Term:
    if x.rank < 2:
        raise ShapeError(f"mT needs two axes, and there are {x.rank}")
    return x.mT


@composite("expand_dims torch:unsqueeze torch:.unsqueeze", role="view")
def expand_dims(x: Term, /, axis: Any) -> Term:
    rank = x.rank + len(indexing.read_integers(axis, "axes"))
    new = indexing.read_axes(axis, rank)
    return x.sliced(tuple([None if n in new else graph.EVERYTHING for n in range(rank)]))


@reader("squeeze .squeeze", role="view")
def squeeze(x: Any, /, axis: Any = None) -> Bound:
    axes = range(x.ndim) if axis is None else indexing.read_axes(axis, x.ndim)
    window = [0 if n in axes and size == 1 else graph.EVERYTHING for n, size in enumerate(x.shape)]
    return site(Term.sliced, window=tuple(window)), (x,)


@composite("moveaxis torch:movedim torch:.movedim", role="view")
def moveaxis(x: Term, /, source: Any, destination: Any) -> Term:
    moved, places = (indexing.read_axes(axes, x.rank) for axes in (source, destination))
    if len(moved) != len(places):
        raise ShapeError(f"the axes {moved} and {places} do not pair up")
    rest = iter([axis for axis in x.labels if axis not in moved])
    return x.permuted([moved[places.index(n)] if n in places else next(rest) for n in x.labels])


@composite("numpy:flip standard:flip", role="view")
def flip(x: Term, /, axis: Any = None) -> Term:
    axes = x.labels if axis is None else indexing.read_axes(axis, x.rank)
    return x.sliced(
        tuple([graph.Span(step=-1) if n in axes else graph.EVERYTHING for n in x.labels])
    )


@composite("lax:broadcast_in_dim")
def broadcast_in_dim(x: Term, /, shape: Sequence[int], broadcast_dimensions: Sequence[int]) -> Term:
    window = [graph.EVERYTHING if n in broadcast_dimensions else None for n in range(len(shape))]
    return x.sliced(tuple(window)).fitted(tuple(shape), rigid=True)


def put(target: Term, values: Term, window: Window) -> Term:
    """The target, with the values broadcast into a window of it."""
    return target.updated(window, _fitted(values, target.sliced(window)))


def _fitted(values: Term, like: Term) -> Term:
    return values.astype(like.dtype).fitted(like.shape, rigid=True)


def written_through(
    views: Sequence[Program], base: graph.Input, values: graph.Input, *, reads_base: bool
) -> Program:
    """The new value of an array, once some values are written to a view of a view of it.

    With `reads_base`, an old value that is wholly overwritten has a gradient of zero, and not none.
    """
    g = Graph([base, values])
    path, (part, new) = [], g.inputs
    for view in views:
        for node in view.nodes[1:]:
            path.append((part, node))
            part = _viewed(part, node)
    new = _fitted(new, part)
    for whole, node in reversed(path):
        if isinstance(node, graph.Slice):
            new = whole.updated(node.window, new)
        elif isinstance(node, graph.Reshape):
            new = new.reshaped(whole.shape)
        elif isinstance(node, graph.Contraction):
            new = new.permuted([node.output.index(axis) for axis in whole.labels])
    program = g.finish([new])
    if reads_base and 0 not in program.needed:
        return g.finish([g.full(0, new.dtype, new.shape).where(g.inputs[0], new)])
    return program


def _viewed(x: Term, node: graph.Node) -> Term:
    if isinstance(node, graph.Slice):
        return x.sliced(node.window)
    if isinstance(node, graph.Reshape):
        return x.reshaped(
            tuple([x.shape[n.axis] if isinstance(n, Axis) else n for n in node.shape or ()])
        )
    return x.permuted(node.output) if isinstance(node, graph.Contraction) else x
