"""The shape of each kind of node, with the checks that go with it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import singledispatch
from math import prod
from textwrap import shorten

from einfuse.errors import IndexingError, ShapeError
from einfuse.program import graph
from einfuse.program.graph import EVERYTHING, Axis, Label, Program, Span, Window

type Shape = tuple[int, ...]


def infer_shapes(program: Program, inputs: Sequence[Shape]) -> list[Shape]:
    """Every node's shape from the inputs', or an error that says which sizes disagree."""
    shapes = list(inputs)
    for node in program.nodes[len(inputs) :]:
        stated = [shapes[e.node][e.axis] if isinstance(e, Axis) else e for e in node.shape or ()]
        shapes.append(_shape(node, [shapes[operand] for operand in node.operands], tuple(stated)))
    return shapes


def window_shape(window: Window, shape: Shape) -> Shape:
    result, axes = [], iter(enumerate(shape))
    for entry in window:
        axis, extent = (0, 1) if entry is None else next(axes)
        if isinstance(entry, Span):
            result.append(extent if entry == EVERYTHING else len(range(extent)[slice(*entry)]))
        elif entry is None:
            result.append(1)
        elif not -extent <= entry < extent:
            raise IndexingError(f"index {entry} is out of range for axis {axis} of size {extent}")
    return tuple(result)


def reshaped(given: Shape, shape: Shape) -> Shape:
    """A shape with as many elements as `shape`, with a -1 in it worked out."""
    known, unknown = prod([n for n in given if n != -1]), sum([n == -1 for n in given])
    solved = given
    if unknown == 1 and known > 0:
        solved = tuple([prod(shape) // known if n == -1 else n for n in given])
    if prod(solved) != prod(shape) or any(n < 0 for n in solved):
        raise ShapeError(f"{prod(shape)} elements, of shape {shape}, cannot take the shape {given}")
    return solved


@singledispatch
def _shape(node: graph.Node, operands: list[Shape], stated: Shape) -> Shape:
    return stated


@_shape.register
def _(node: graph.Contraction, operands: list[Shape], stated: Shape) -> Shape:
    def clash(label: Label, *sides: tuple[int, int]) -> ShapeError:
        names = [f"operand {n} (shape {shape})" for n, shape in enumerate(operands)]
        names.append(f"the output (shape {stated})")
        one, other = (f"{size} in {names[position]}" for position, size in sides)
        where = shorten(str(node).replace(",", ", "), 200).replace(", ", ",")
        return ShapeError(f'label {node.names[label]!r} is {one} but {other}, in "{where}"')

    first: dict[Label, tuple[int, int]] = {}
    rows = [*zip(node.terms, operands, strict=True), (node.output, stated)]
    for position, (term, shape) in enumerate(rows):
        own: dict[Label, int] = {}
        for label, extent in zip(term, shape, strict=False):
            # A diagonal does not broadcast.
            if own.setdefault(label, extent) != extent:
                raise clash(label, (position, own[label]), (position, extent))
            is_exact = label in node.rigid or (node.rigid_output and position == len(operands))
            if (is_exact or extent != 1) and first.setdefault(label, (position, extent))[
                1
            ] != extent:
                raise clash(label, first[label], (position, extent))
    if node.reduction != "add" and any(
        n == 0 and k not in node.output for k, (_, n) in first.items()
    ):
        raise ShapeError(
            f"there is no {node.reduction} along an empty axis, in shape {operands[0]}"
        )
    if node.shape is not None:
        return stated
    return tuple([first[label][1] if label in first else 1 for label in node.output])


@_shape.register
def _(node: graph.Pointwise, operands: list[Shape], stated: Shape) -> Shape:
    result = [1] * node.rank
    for shape in operands:
        for axis, extent in enumerate(shape, node.rank - len(shape)):
            if extent != 1:
                if result[axis] != 1 and result[axis] != extent:
                    shapes = " and ".join(map(str, operands))
                    raise ShapeError(
                        f"shapes {shapes} cannot be broadcast together, in {node.operation}"
                    )
                result[axis] = extent
    return tuple(result)


@_shape.register
def _(node: graph.Slice, operands: list[Shape], stated: Shape) -> Shape:
    return window_shape(node.window, operands[0])


@_shape.register
def _(node: graph.Reshape, operands: list[Shape], stated: Shape) -> Shape:
    return reshaped(stated, operands[0])


@_shape.register
def _(node: graph.Assemble, operands: list[Shape], stated: Shape) -> Shape:
    for position, (window, shape) in enumerate(zip(node.windows, operands, strict=True)):
        room = window_shape(window, stated)
        if shape != room:
            raise ShapeError(f"piece {position} has shape {shape}, where there is room for {room}")
    return stated


@_shape.register
def _(node: graph.Gather, operands: list[Shape], stated: Shape) -> Shape:
    source, indices = operands
    return indices + source[node.batch + 1 :]


@_shape.register
def _(node: graph.Scatter, operands: list[Shape], stated: Shape) -> Shape:
    values, indices = operands
    if values != indices + stated[node.batch + 1 :]:
        raise ShapeError(
            f"the values' shape, {values}, must start with the indices' shape, {indices}"
        )
    return stated


@_shape.register
def _(node: graph.Invert, operands: list[Shape], stated: Shape) -> Shape:
    *batch, rows, columns = operands[0]
    if not rows == columns == node.size:
        raise ShapeError(f"shape {operands[0]} is not that of {node.size} by {node.size} matrices")
    if node.sides and operands[1] != (*batch, rows, node.sides):
        raise ShapeError(f"right-hand sides of shape {operands[1]} do not fit {operands[0]}")
    return (*batch, rows, node.width)
