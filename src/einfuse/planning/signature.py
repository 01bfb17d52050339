"""What a kernel may assume about its operands: which extents and strides are constants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from einfuse.dtypes import DType
from einfuse.planning.sizes import Size, ceil_div, expected, power_of_two, symbol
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
    details: tuple[tuple[int, object], ...]
    planned: tuple[int, ...] = field(compare=False)
    """The value of each symbol to plan for."""


def make_signature(
    program: Program,
    dimensions: Dimensions,
    layouts: Sequence[Layout],
    variable: Mapping[int, int],
    *,
    exact: bool = False,
) -> tuple[Signature, list[int]]:
    """The signature that leaves some dimensions open, and the values of its symbols.

    `variable` has the extent to plan each of those for. They are the first symbols, in order. Unless
    `exact`, the strides that are left open are planned for in round figures.
    """
    values: list[int] = []
    planned: list[int] = []

    def argument(value: int, typical: int) -> Size:
        values.append(value)
        planned.append(typical)
        return symbol(len(values) - 1, typical)

    extents = tuple(
        [argument(n, variable[d]) if d in variable else n for d, n in enumerate(dimensions.extents)]
    )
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
            elif abs(stride) <= LARGEST_CONSTANT_GAP:
                strides[axis] = stride
            else:
                gaps = power_of_two(ceil_div(abs(stride), abs(dense_value)))
                typical = abs(expected(dense)) * gaps * (stride // abs(stride))
                strides[axis] = argument(stride, stride if exact else typical)
            dense = strides[axis] * extents[dimensions.axes[node][axis]]
            dense_value = stride * shape[axis]
        all_strides.append(tuple(strides))
    dtypes = tuple([layout.dtype for layout in layouts])
    return Signature(
        extents, dimensions.axes, dtypes, tuple(all_strides), dimensions.details, tuple(planned)
    ), values
