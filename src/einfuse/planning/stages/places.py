"""Where values lie: in memory, or a block at a time in a thread's scratch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from einfuse.dtypes import DType
from einfuse.planning.plan import Buffer, View
from einfuse.planning.sizes import Size
from einfuse.planning.steps.step import Space, Value, by_stride
from einfuse.program.graph import Label, Labels


@dataclass(frozen=True, eq=False)
class Place:
    """One with no view is in scratch, and gets its strides once the blocks are known."""

    dtype: DType
    labels: Labels
    """Outermost first."""
    run: Labels
    """The innermost labels that are contiguous. In scratch, padding follows them."""
    view: View | None = None
    lanes: int = 1
    """In scratch, the run is padded to a multiple of this."""
    part_of: tuple[Place, Value] | None = None
    """In scratch, the place that this is part of, and the value that says which part."""

    @property
    def whole(self) -> Place:
        return self.part_of[0] if self.part_of else self

    def is_aligned_with(self, vector: Labels) -> bool:
        """Whether a step vectorised along these labels can use the value where it lies."""
        return self.run[-len(vector) :] == vector or not set(vector) & set(self.labels)


def in_scratch(dtype: DType, order: Sequence[Label], run: Labels, lanes: int) -> Place:
    return Place(dtype, (*(label for label in order if label not in run), *run), run, None, lanes)


def in_memory(view: View, space: Space, without: Collection[Label] = ()) -> Place:
    labels = tuple(label for label in by_stride(view.strides) if label not in without)
    run: Labels = ()
    dense: Size = view.unit
    for label in reversed(labels):
        if view.strides[label] != dense:
            break
        run, dense = (label, *run), dense * space.extents[label]
    return Place(view.dtype, labels, run, view)


def shared(place: Place, space: Space, *, apart: bool = True) -> Place:
    """A whole value laid out as a block of it would be, in scratch that all threads share.

    `apart` keeps the real parts of each run apart from the imaginary ones.
    """
    strides: dict[Label, Size] = {}
    apart = apart and place.dtype.parts == 2
    size: Size = place.dtype.real.size if apart else place.dtype.size
    for label in reversed(place.run):
        strides[label], size = size, size * space.extents[label]
    imaginary, size = (size, size * 2) if apart else (None, size)
    for label in reversed(place.labels[: len(place.labels) - len(place.run)]):
        strides[label], size = size, size * space.extents[label]
    return in_memory(View(Buffer("shared", size=size), place.dtype, strides, imaginary), space)


def part(place: Place, value: Value, space: Space) -> Place:
    """Where a value lies, given the place of its whole."""
    if value.base is None:
        return place
    if place.view is not None:
        return in_memory(part_view(place.view, value), space)
    # The same layout, with a gap after every axis outside the run, tells what is surely contiguous.
    strides: dict[Label, Size] = {}
    size: Size = place.dtype.size
    for label in reversed(place.labels):
        size = size if label in place.run else size * 2 + 1
        strides[label], size = size, size * space.extents[label]
    like = in_memory(part_view(View(Buffer("local"), place.dtype, strides), value), space)
    padded = like.run[-len(place.run) :] == place.run and all(map(value.passes, place.run))
    run = place.run if padded and place.run else like.run
    return Place(place.dtype, like.labels, run, None, place.lanes if padded else 1, (place, value))


def part_view(view: View, value: Value) -> View:
    strides: dict[Label, Size] = dict.fromkeys(value.labels, 0)
    offset = view.offset
    for axis, (start, moves) in value.index.items():
        offset += start * view.strides[axis]
        for label, step in moves.items():
            strides[label] += step * view.strides[axis]
    return replace(view, strides=strides, offset=offset)
