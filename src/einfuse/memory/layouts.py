"""Dense layouts, and facts about any layout."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np

from einfuse.dtypes import DType
from einfuse.planning.signature import Layout
from einfuse.program.dimensions import Dimensions
from einfuse.program.shapes import Shape


def dense(dtype: DType, shape: Shape, outermost_first: Sequence[int] | None = None) -> Layout:
    strides, size = [0] * len(shape), dtype.size
    for axis in reversed(outermost_first or range(len(shape))):
        strides[axis], size = size, size * max(shape[axis], 1)
    return Layout(dtype, shape, tuple(strides))


def axis_order(
    order: str, node: int, dimensions: Dimensions, inputs: Sequence[Layout]
) -> list[int]:
    """A result's axes, outermost first, as NumPy's `order=` asks."""
    axes = list(range(len(dimensions.axes[node])))
    if order == "F" or (order == "A" and all(map(_is_fortran, inputs))):
        return axes[::-1]
    if order == "K":
        reach: dict[int, int] = {}
        for layout, own in zip(inputs, dimensions.axes, strict=False):
            for dimension, stride in zip(own, layout.strides, strict=True):
                reach[dimension] = max(reach.get(dimension, 0), abs(stride) // layout.dtype.size)
        axes.sort(key=lambda axis: -reach.get(dimensions.axes[node][axis], 0))
    return axes


def _is_fortran(layout: Layout) -> bool:
    return is_dense(layout, range(len(layout.shape))[::-1])


def is_dense(layout: Layout, outermost_first: Sequence[int] | None = None) -> bool:
    wanted = dense(layout.dtype, layout.shape, outermost_first).strides
    rows = zip(layout.shape, layout.strides, wanted, strict=True)
    return all(extent == 1 or stride == expected for extent, stride, expected in rows)


def span(layout: Layout) -> tuple[int, int]:
    """The bytes that an array reaches, from its first element."""
    if 0 in layout.shape:
        return 0, 0
    reaches = [(n - 1) * stride for n, stride in zip(layout.shape, layout.strides, strict=True)]
    return sum([r for r in reaches if r < 0]), sum(
        [r for r in reaches if r > 0]
    ) + layout.dtype.size


def repeats_elements(layout: Layout) -> bool:
    """Whether two elements of an array share memory, as those of a broadcast view do."""
    axes = sorted(
        (abs(stride), n) for stride, n in zip(layout.strides, layout.shape, strict=True) if n != 1
    )
    reach, count = layout.dtype.size, prod(layout.shape)
    for stride, extent in axes:
        if stride < reach and count:
            break
        reach += stride * (extent - 1)
    else:
        return False
    low, high = span(layout)
    if count * layout.dtype.size > high - low:
        return True
    # Axes that interleave, which only hand-made strides do.
    offsets = reduce(np.add.outer, [stride * np.arange(extent) for stride, extent in axes])
    return bool((np.diff(np.sort(offsets, axis=None)) < layout.dtype.size).any())
