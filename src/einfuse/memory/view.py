"""A raw view: some of a storage's elements. Making one from another never touches the memory."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from einfuse.dtypes import DType
from einfuse.errors import ExchangeError, ShapeError
from einfuse.memory import layouts
from einfuse.memory.storage import Storage
from einfuse.planning.signature import Layout
from einfuse.program.graph import EVERYTHING, Window
from einfuse.program.shapes import Shape, window_shape

ADDRESS_SPACE = 1 << 63


class RawView(NamedTuple):
    """The offset and the strides are in bytes. Strides are whole elements."""

    storage: Storage
    offset: int
    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    readonly: bool

    @property
    def address(self) -> int:
        return self.storage.base() + self.offset

    @property
    def is_aligned(self) -> bool:
        """Whether each element starts at a multiple of its size."""
        return 0 in self.shape or not self.address % self.dtype.size

    @property
    def layout(self) -> Layout:
        return Layout(self.dtype, self.shape, self.strides)

    @property
    def element_strides(self) -> tuple[int, ...]:
        return tuple([stride // self.dtype.size for stride in self.strides])

    def sliced(self, window: Window) -> RawView:
        shape, offset, strides = window_shape(window, self.shape), self.offset, []
        remaining = zip(self.shape, self.strides, strict=True)
        for entry in window:
            extent, stride = (1, 0) if entry is None else next(remaining)
            if isinstance(entry, int):
                offset += entry % extent * stride
            else:
                picked = range(extent)[slice(*entry or EVERYTHING)]
                offset += picked.start * stride if picked else 0
                strides.append(stride * picked.step if len(picked) > 1 else abs(stride))
        return RawView(self.storage, offset, self.dtype, shape, tuple(strides), self.readonly)

    def permuted(self, axes: Sequence[int]) -> RawView:
        shape, strides = (
            tuple([values[axis] for axis in axes]) for values in (self.shape, self.strides)
        )
        return self._replace(shape=shape, strides=strides)

    def reshaped(self, shape: Shape) -> RawView | None:
        """The same elements in another shape, if strides can describe that."""
        if prod(shape) <= 1:
            return self._replace(shape=shape, strides=layouts.dense(self.dtype, shape).strides)
        old = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]
        strides: list[int] = []
        # From the innermost axis: `left` elements, `stride` apart, are still to be handed out.
        left, stride = 1, old[-1][1]
        for extent in reversed(shape):
            while left % extent:
                more, next_stride = old.pop()
                if left > 1 and next_stride != stride * left:
                    return None
                left, stride = left * more, stride if left > 1 else next_stride
            strides.insert(0, stride)
            left, stride = left // extent, stride * extent
        return self._replace(shape=shape, strides=tuple(strides))

    def broadcast(self, shape: Shape) -> RawView:
        if shape == self.shape:
            return self
        missing = len(shape) - len(self.shape)
        own = [*[(1, 0)] * missing, *zip(self.shape, self.strides, strict=True)]
        extra, own = own[: max(-missing, 0)], own[max(-missing, 0) :]
        pairs = [
            *((n, 1) for n, _ in extra),
            *((n, m) for (n, _), m in zip(own, shape, strict=True)),
        ]
        if any(have not in (1, wanted) for have, wanted in pairs):
            raise ShapeError(f"data of shape {self.shape} cannot be broadcast to shape {shape}")
        strides = tuple([0 if extent == 1 else stride for extent, stride in own])
        return self._replace(shape=shape, strides=strides, readonly=True)


def checked_size(address: int, layout: Layout) -> int:
    """The bytes that a foreign description spans, once it is known to describe possible memory."""
    _, shape, strides = layout
    if min(shape, default=0) < 0:
        raise ExchangeError(f"the shape {shape} has a negative size")
    low, high = layouts.span(layout)
    elements = prod([extent or 1 for extent in shape]) * layout.dtype.size
    if max(elements, high - low, *map(abs, strides)) >= ADDRESS_SPACE:
        raise ExchangeError(f"the shape {shape}, with strides of {strides} bytes, overflows")
    if high and not address:
        raise ExchangeError(f"the pointer is null, but the shape {shape} has elements")
    if not 0 <= address + low <= address + high < 2 * ADDRESS_SPACE or (
        high and address + low == 0
    ):
        raise ExchangeError(
            f"the shape {shape} at address {address:#x} overflows the address space"
        )
    if any(
        stride % layout.dtype.size
        for stride, extent in zip(strides, shape, strict=True)
        if extent > 1
    ):
        raise ExchangeError(f"the strides, {strides} bytes, are not whole {layout.dtype} elements")
    return high - low
