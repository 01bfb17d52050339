"""Dense layouts, and facts about any layout."""

from __future__ import annotations

from collections.abc import Sequence

from einfuse.dtypes import DType
from einfuse.planning.signature import Layout
from einfuse.program.shapes import Dimensions, Shape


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
    """Whether an array surely has more elements than memory for them, as a broadcast view does."""
    count = 1
    reach = layout.dtype.size
    for stride, extent in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        count, reach = count * extent, reach + stride * (extent - 1)
        if count * layout.dtype.size > reach and 0 not in layout.shape:
            return True
    return False
