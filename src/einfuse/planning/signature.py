"""What a kernel may assume about its operands: which extents and strides are constants."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from einfuse.dtypes import DType
from einfuse.planning.sizes import Size, symbol
from einfuse.program.dimensions import Dimensions
from einfuse.program.graph import Program

LARGEST_CONSTANT_GAP = 256
"""A stride that does not follow from the extents is an argument, if it is more bytes than this."""


class Layout(NamedTuple):
    """How an array lies in memory. Strides are in bytes."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    """Calls with equal signatures can share a kernel. Arguments are the inputs, then the results."""

    extents: tuple[Size, ...]
    axes: tuple[tuple[int, ...], ...]
    dtypes: tuple[DType, ...]
    strides: tuple[tuple[Size, ...], ...]
    symbols: int
    details: tuple[tuple[int, object], ...]


def make_signature(
    program: Program, dimensions: Dimensions, layouts: Sequence[Layout], variable: Collection[int]
) -> tuple[Signature, list[int]]:
    """The signature that leaves the `variable` dimensions open, and the values of its symbols.

    The first symbols are those dimensions, in order.
    """
    values: list[int] = []

    def argument(value: int) -> Size:
        values.append(value)
        return symbol(len(values) - 1, value)

    extents = tuple([argument(n) if d in variable else n for d, n in enumerate(dimensions.extents)])
    nodes = (*range(len(layouts) - len(program.results)), *program.results)
    all_strides = []
    for node, (dtype, shape, actual) in zip(nodes, layouts, strict=True):
        strides: list[Size] = [0] * len(shape)
        dense: Size = dtype.size
        dense_value = dtype.size
        moving = [axis for axis, extent in enumerate(shape) if extent > 1 and actual[axis]]
        for axis in sorted(moving, key=lambda axis: abs(actual[axis])):
            stride = actual[axis]
            if abs(stride) == abs(dense_value):
                strides[axis] = dense * (stride // dense_value)
            else:
                strides[axis] = stride if abs(stride) <= LARGEST_CONSTANT_GAP else argument(stride)
            dense = strides[axis] * extents[dimensions.axes[node][axis]]
            dense_value = stride * shape[axis]
        all_strides.append(tuple(strides))
    dtypes = tuple([layout.dtype for layout in layouts])
    return Signature(
        extents, dimensions.axes, dtypes, tuple(all_strides), len(values), dimensions.details
    ), values
