"""A draft of a stage: where each value lies and how each step is vectorised, before blocking."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import ClassVar

from einfuse.dtypes import DType
from einfuse.planning.bodies import Lookup, Sparse
from einfuse.planning.sizes import Size, expected
from einfuse.planning.stages import places
from einfuse.planning.stages.places import Place
from einfuse.planning.steps.step import Space, Step, Value, unique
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
LONG_ROW = 8
"""Rows of a table that are this long are moved as vectors."""


@dataclass(frozen=True, eq=False)
class Action:
    """A step, or a copy between two places. It becomes an operation once the blocks are known."""

    dtype: DType
    places: tuple[Place, ...]
    """The result, then the factors."""
    vector: Labels = ()
    lanes: int = 1
    step: Step | None = None
    finishes: Step | None = None
    """The step whose result this action puts in its place."""

    @cached_property
    def core(self) -> Labels:
        return self.step.core if self.step else ()

    @cached_property
    def labels(self) -> Labels:
        """Those outside the core."""
        return unique(n for place in self.places for n in place.labels if n not in self.core)

    @cached_property
    def summed(self) -> Labels:
        return tuple(label for label in self.labels if label not in self.places[0].labels)


@dataclass(frozen=True)
class Group:
    """Steps to fuse into one stage."""

    steps: tuple[Step, ...]
    exported: Collection[Value]
    """The intermediates that are needed after the stage."""
    homes: Mapping[Value, Place]
    """Where earlier stages have put intermediates."""
    space: Space
    target: Target
    batch: Label | None = None
    """The label that these steps were grouped for, if some of them may sum it."""

    def exports(self, step: Step) -> bool:
        whole = step.result.whole
        return step.result.view is not None or whole in self.exported or whole in self.homes

    def lanes(self, step: Step) -> int:
        return self.target.lanes(step.widest)

    def packing(self, place: Place, step: Step, vector: Labels) -> Labels | None:
        """The labels to pack a factor along, if it must be packed or is read enough to repay it."""
        if not place.is_aligned_with(vector):
            return vector
        elements = self.space.volume(label for label in place.labels if label not in step.core)
        reuse = self.space.volume(step.labels) // elements
        if place.view is None or reuse < CONVERTING_REUSE:
            return None
        converted = place.dtype != read_as(place, step)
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
        return None if view is None else places.in_memory(view, self.space)


@dataclass
class Draft:
    """Schedules build one of these, a step at a time."""

    schedule: str
    group: Group
    actions: list[Action] = field(default_factory=list)
    exports: dict[Value, Place] = field(default_factory=dict)
    made: dict[Value, Place] = field(default_factory=dict)
    packed: dict[tuple[Value, Labels, DType], Place] = field(default_factory=dict)

    splits_complex: ClassVar[bool] = True
    """Whether an intermediate in memory has its real parts apart from its imaginary ones."""

    def copy(self) -> Draft:
        state = list(self.actions), dict(self.exports), dict(self.made), dict(self.packed)
        return Draft(self.schedule, self.group, *state)

    def locate(self, value: Value) -> Place:
        if value.view is not None:
            return places.in_memory(value.view, self.group.space)
        whole = self.made.get(value.whole) or self.group.homes[value.whole]
        return places.part(whole, value, self.group.space)

    def add(self, step: Step, vector: Labels, lanes: int) -> None:
        """Add a step along `vector`, after packing the factors that need it."""
        if isinstance(step.body, Lookup):
            self._look_up(step, step.body, vector, lanes)
            return
        factors = []
        for value in step.factors:
            place = self.locate(value)
            run = self.group.packing(place, step, vector) if lanes > 1 else None
            factors.append(place if run is None else self._pack(value, place, step, run, lanes))
        self._compute(step, factors, vector, lanes)

    def _pack(self, value: Value, place: Place, step: Step, run: Labels, lanes: int) -> Place:
        """A copy of each block in scratch, with `run` innermost."""
        key = value, run, read_as(place, step)
        if key not in self.packed:
            self.packed[key] = places.in_scratch(key[2], place.labels, run, lanes)
            self.actions.append(Action(key[2], (self.packed[key], place)))
        return self.packed[key]

    def _compute(self, step: Step, factors: Sequence[Place], vector: Labels, lanes: int) -> None:
        space, dtype = self.group.space, step.dtype.arithmetic
        largest_first = sorted(factors, key=lambda place: -space.volume(place.labels))
        inherited = [label for place in largest_first for label in place.labels]
        order = [n for n in unique((*inherited, *step.result.labels)) if n in step.result.labels]
        # With one lane, or with lanes along a sum, results are stored one at a time.
        stores_vectors = lanes > 1 and vector[0] in order
        run = vector if stores_vectors else tuple(order[-1:])
        natural = places.in_scratch(dtype, order, run, lanes if stores_vectors else 1)
        self._write(Action(dtype, (natural, *factors), vector, lanes, step, step), stores_vectors)

    def _write(self, action: Action, stores_vectors: bool) -> None:
        """Add an action, with its result sent to where its step's result belongs."""
        step, (natural, *factors) = action.step, action.places
        assert step is not None
        home, total = self._home(step, natural), self._total_type(step)
        aligned = not stores_vectors or home.is_aligned_with(action.vector)
        if aligned and (home.dtype == total or not step.summed or home.view is None):
            self.actions.append(replace(action, places=(home, *factors)))
            return
        staged = places.in_scratch(total, home.labels, natural.run, natural.lanes)
        self.actions.append(replace(action, places=(staged, *factors), finishes=None))
        self.actions.append(Action(total, (home, staged), finishes=step))

    def _home(self, step: Step, natural: Place) -> Place:
        value, group = step.result, self.group
        whole = value.whole
        if value.view is None and whole not in self.made and whole not in group.homes:
            place = natural
            if whole.in_memory:
                place = Place(natural.dtype, whole.labels, whole.labels)
            elif whole.in_pieces:
                fits = natural.lanes > 1 and all(map(value.passes, natural.run))
                run, lanes = (natural.run, natural.lanes) if fits else (whole.labels[-1:], 1)
                place = places.in_scratch(whole.dtype.arithmetic, whole.labels, run, lanes)
            if group.exports(step):
                place = self.exports[whole] = places.shared(
                    place, group.space, apart=self.splits_complex and not whole.in_memory
                )
            self.made[whole] = place
        return self.locate(value)

    def _look_up(self, step: Step, lookup: Lookup, vector: Labels, lanes: int) -> None:
        """A gather or a scatter moves long rows of its table as vectors, whatever the schedule."""
        space, dtype = self.group.space, step.dtype.arithmetic
        source, indices = map(self.locate, step.factors)
        view = (self._home(step, Place(dtype, (), ())) if lookup.scatters else source).view
        assert view is not None
        table = places.in_memory(view, space, lookup.core)
        row = tuple(takewhile(lambda label: label not in indices.labels, table.run[::-1]))[::-1]
        # Only the first label of a run can be blocked, and a variable one has to be.
        row = row[max([n for n, label in enumerate(row) if space.is_variable(label)], default=0) :]
        is_long = space.volume(row) >= LONG_ROW
        along, width = (row, self.group.lanes(step)) if is_long else ((), 1)
        if lookup.scatters:
            if is_long and not source.is_aligned_with(row):
                source = self._pack(step.factors[0], source, step, row, width)
            self.actions.append(Action(dtype, (table, source, indices), along, width, step, step))
            return
        wanted = vector if lanes > 1 else step.result.labels[-1:]
        natural = places.in_scratch(
            dtype, step.result.labels, along or wanted, width if is_long else lanes
        )
        self._write(Action(dtype, (natural, table, indices), along, width, step, step), is_long)

    def _total_type(self, step: Step) -> DType:
        """The type in which the blocks of a sum are added up."""
        dtype = step.dtype.arithmetic
        longest = LONG_SUM_BLOCKS * self.group.target.single_sum_terms
        return dtype.doubled if self.group.space.volume(step.summed) > longest else dtype

    def memory_bytes(self) -> tuple[int, int]:
        """How much it reads from memory, and how much it writes."""
        read, written = self._traffic(self.group.space.volume)
        return expected(read), expected(written)

    def bytes_moved(self) -> Size:
        """Both of those together, in any call."""
        read, written = self._traffic(self.group.space.size)
        return read + written

    def _traffic(self, volume: Callable[[Iterable[Label]], Size]) -> tuple[Size, Size]:
        sides: tuple[dict[object, Size], dict[object, Size]] = {}, {}
        for action in self.actions:
            for position, place in enumerate(action.places):
                if place.view is not None:
                    size = volume(place.view.strides) * place.dtype.size
                    sides[position == 0][place.view.buffer, place.view.offset] = size
        return sum(sides[0].values()), sum(sides[1].values())


def read_as(place: Place, step: Step) -> DType:
    """A product casts all its factors to one type. An expression casts them as it goes."""
    return (
        step.dtype if step.body is None or isinstance(step.body, Sparse) else place.dtype
    ).arithmetic
