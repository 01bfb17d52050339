"""A draft of a stage: where each value lies and how each step is vectorised, before blocking."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

from einfuse.dtypes import DType
from einfuse.planning.plan import Buffer, View
from einfuse.planning.sizes import Size
from einfuse.planning.steps import Space, Step, Value, stored, unique
from einfuse.planning.target import Target
from einfuse.program.graph import Label, Labels

PACKING_REUSE = 24
"""A large factor is packed if each of its elements is used this many times."""
CONVERTING_REUSE = 8
"""The same, for a factor that has to be converted or taken apart whenever it is read."""
SHALLOW_SUM = 16
"""A sum of up to this many terms can read each from another cache line."""
LONG_SUM_BLOCKS = 128
"""A single-precision sum of more blocks than this totals them in double precision."""


@dataclass(frozen=True, eq=False)
class Place:
    """Where a value lies: in memory, or, with no view, a block at a time in a thread's scratch."""

    dtype: DType
    labels: Labels
    """Outermost first."""
    run: Labels
    """The innermost labels that are contiguous. In scratch, padding follows them."""
    view: View | None = None
    lanes: int = 1
    """In scratch, the run is padded to a multiple of this."""

    def is_aligned_with(self, vector: Labels) -> bool:
        """Whether a step vectorised along these labels can use the value where it lies."""
        return self.run[-len(vector) :] == vector or not set(vector) & set(self.labels)


@dataclass(frozen=True, eq=False)
class Action:
    """A step, or a copy between two places. It becomes an operation once the blocks are known."""

    dtype: DType
    places: tuple[Place, ...]
    """The result, then the factors."""
    vector: Labels = ()
    lanes: int = 1
    step: Step | None = None

    @cached_property
    def labels(self) -> Labels:
        return unique(label for place in self.places for label in place.labels)

    @property
    def summed(self) -> Labels:
        return self.labels[len(self.places[0].labels) :]


@dataclass(frozen=True)
class Group:
    """Steps to fuse into one stage."""

    steps: tuple[Step, ...]
    exported: Collection[Value]
    """The results that are needed after the stage."""
    sources: Mapping[Value, Place]
    """Where the values that it reads, but does not make, lie."""
    space: Space
    target: Target

    @cached_property
    def common(self) -> Labels:
        """The labels that every step keeps."""
        first, *others = (step.result.labels for step in self.steps)
        return tuple(label for label in first if all(label in labels for labels in others))

    def lanes(self, dtype: DType) -> int:
        return self.target.lanes(dtype.arithmetic)

    def packing(self, place: Place, step: Step, vector: Labels) -> Labels | None:
        """The labels to pack a factor along, if it must be packed or is read enough to repay it."""
        if not place.is_aligned_with(vector):
            return vector
        elements = self.space.volume(place.labels)
        reuse = self.space.volume(step.labels) // elements
        if place.view is None or reuse < CONVERTING_REUSE:
            return None
        converted = place.dtype != step.dtype.arithmetic
        distant = elements * place.dtype.size > self.target.l1_bytes and reuse >= PACKING_REUSE
        if vector[0] in place.labels:
            interleaved = place.view.unit != place.dtype.real.size
            # Our own buffers are aligned, and one with short rows is as compact as a packed block.
            compact = place.view.buffer.space == "shared" and self.space.volume(vector) <= 64
            return vector if converted or interleaved or (distant and not compact) else None
        # This factor is broadcast an element at a time, walking along the sum.
        summed = tuple(label for label in place.labels if label in step.summed)
        along_sum = self.space.volume(takewhile(summed.__contains__, place.run[::-1]))
        scattered = self.space.volume(summed) > SHALLOW_SUM > along_sum
        return summed[-1:] if summed and (converted or (distant and scattered)) else None

    def destination(self, step: Step) -> Place | None:
        view = step.result.view
        return None if view is None else place_in_memory(view, self.space)


@dataclass
class Draft:
    """Schedules build one of these, a step at a time."""

    schedule: str
    group: Group
    actions: list[Action] = field(default_factory=list)
    exports: dict[Value, Place] = field(default_factory=dict)
    places: dict[Value, Place] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.places.update(self.group.sources)

    def read(self, value: Value, step: Step, vector: Labels) -> Place:
        """Where a step can best read a factor from: where it lies, or a packed copy of each block."""
        place = self.places[value]
        run = self.group.packing(place, step, vector)
        if run is None:
            return place
        packed = _in_scratch(step.dtype.arithmetic, place.labels, run, self.group.lanes(step.dtype))
        self.actions.append(Action(packed.dtype, (packed, place)))
        return packed

    def compute(self, step: Step, factors: Sequence[Place], vector: Labels, lanes: int) -> None:
        """Add a step whose factors can all be read along `vector`, and place its result."""
        space, dtype = self.group.space, step.dtype.arithmetic
        largest_first = sorted(factors, key=lambda place: -space.volume(place.labels))
        inherited = [label for place in largest_first for label in place.labels]
        order = [label for label in unique((*inherited, *step.labels)) if label not in step.summed]
        # With one lane, or with lanes along a sum, results are stored one at a time.
        stores_vectors = lanes > 1 and vector[0] in order
        run = vector if stores_vectors else tuple(order[-1:])
        result = _in_scratch(dtype, order, run, lanes if stores_vectors else 1)

        home = None
        if step.result in self.group.exported:
            home = self.group.destination(step) or share(result, space)
            self.exports[step.result] = home
            total = self._total_type(step)
            aligned = not stores_vectors or home.is_aligned_with(vector)
            if aligned and (home.dtype == total or not step.summed):
                result = home
            else:
                result = _in_scratch(total, home.labels, run, result.lanes)
        self.places[step.result] = result
        self.actions.append(Action(dtype, (result, *factors), vector, lanes, step))
        if home is not None and result is not home:
            self.actions.append(Action(result.dtype, (home, result)))

    def _total_type(self, step: Step) -> DType:
        """The type in which the blocks of a sum are added up."""
        dtype = step.dtype.arithmetic
        longest = LONG_SUM_BLOCKS * self.group.target.single_sum_terms
        return dtype.doubled if self.group.space.volume(step.summed) > longest else dtype


def place_in_memory(view: View, space: Space) -> Place:
    labels = stored(view).labels
    run: Labels = ()
    dense: Size = view.unit
    for label in reversed(labels):
        if view.strides[label] != dense:
            break
        run, dense = (label, *run), dense * space.extents[label]
    return Place(view.dtype, labels, run, view)


def share(place: Place, space: Space) -> Place:
    """Lay a whole value out as a block of it would be, in scratch that all threads share."""
    strides: dict[Label, Size] = {}
    size: Size = place.dtype.real.size
    for label in reversed(place.run):
        strides[label], size = size, size * space.extents[label]
    imaginary = size if place.dtype.parts == 2 else None
    size = size * place.dtype.parts
    for label in reversed(place.labels[: len(place.labels) - len(place.run)]):
        strides[label], size = size, size * space.extents[label]
    return place_in_memory(
        View(Buffer("shared", size=size), place.dtype, strides, imaginary), space
    )


def _in_scratch(dtype: DType, order: Sequence[Label], run: Labels, lanes: int) -> Place:
    return Place(dtype, (*(label for label in order if label not in run), *run), run, None, lanes)
