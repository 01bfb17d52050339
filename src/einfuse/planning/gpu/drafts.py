"""The schedules of our own kernels, which differ in where they keep values.

stream  One step, straight from and to memory. Threads can share a sum.
block   Operands and intermediates pass through shared memory, so every access to memory is in order.
thread  As block, but a thread takes one small problem through every step, in registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from einfuse.planning.bodies import Elimination, Lookup, Tally, body_cycles
from einfuse.planning.stages import places
from einfuse.planning.stages.draft import Action, Draft, Group, read_as
from einfuse.planning.stages.places import Place
from einfuse.planning.steps.step import Step, Value, unique
from einfuse.planning.target import WARP, Gpu
from einfuse.program.graph import Label, Labels

MAX_PARAMETERS = 400
"""A kernel's parameters must fit in 4 KiB."""


class Private(Place):
    """In the registers of the thread that has the problem. Its last label is the batch."""


@dataclass
class GpuDraft(Draft):
    stages_factors: bool = False
    stages_results: bool = False
    batch: Label | None = None
    """In the thread schedule, the label that numbers the problems."""
    whole_steps: list[Step] = field(default_factory=list)
    """Those of which a thread does one problem."""

    splits_complex = False

    @property
    def gpu(self) -> Gpu:
        assert isinstance(self.group.target, Gpu)
        return self.group.target

    def add_step(self, step: Step) -> None:
        body, dtype = step.body, step.dtype.arithmetic
        factors = list(map(self.locate, step.factors))
        if isinstance(body, Tally) and body.phase != "settle":
            table = self._table(step.result, step.core)
            self.actions.append(Action(dtype, (table, *factors), step=step))
            return
        order = self._order(step, factors)
        if isinstance(body, Lookup | Tally):
            factors[0] = self._table(step.factors[0], step.core)
        else:
            factors = [self._staged(value, step, order) for value in step.factors]

        natural = Place(dtype, order, order[-1:])
        home, total = self._home(step, natural), self._total_type(step)
        is_narrow = bool(step.summed) and home.dtype != total
        if home.view is None or not (is_narrow or self._stages_result(step, home)):
            self.actions.append(Action(dtype, (home, *factors), step=step, finishes=step))
            return
        staged = Place(total, home.labels, home.labels[-1:])
        self.actions.append(Action(dtype, (staged, *factors), step=step))
        self.actions.append(Action(total, (home, staged), finishes=step))

    def _table(self, value: Value, core: Labels) -> Place:
        view = self.locate(value).view
        assert view is not None
        return places.in_memory(view, self.group.space, core)

    def _order(self, step: Step, factors: list[Place]) -> Labels:
        """The layout of a result: that of its place in memory, or else of the largest factor."""
        if home := self.group.destination(step):
            return home.labels
        own = step.result.labels
        if isinstance(step.body, Lookup | Elimination):
            return own
        largest_first = sorted(factors, key=lambda place: -self.group.space.volume(place.labels))
        leader = largest_first[0].labels if factors else ()
        # New labels take the place of those that are summed, as in a product along one axis.
        new = [label for label in own if label not in leader]
        merged = (n for label in leader for n in ([label] if label in own else new))
        return unique((*merged, *own))

    def _staged(self, value: Value, step: Step, order: Labels) -> Place:
        place = self.locate(value)
        if place.view is None or not place.labels or not self.stages_factors:
            return place
        key = value, (), read_as(place, step)
        if key not in self.packed:
            is_read_once = step.is_plain and len(place.labels) == len(step.labels)
            fastest = (self.batch,) if step in self.whole_steps else order[-1:]
            if place.labels[-1:] == fastest and (is_read_once or step in self.whole_steps):
                return place
            self.packed[key] = Place(key[2], place.labels, place.labels[-1:])
            self.actions.append(Action(key[2], (self.packed[key], place)))
        return self.packed[key]

    def _stages_result(self, step: Step, home: Place) -> bool:
        if step in self.whole_steps:
            return self.stages_results and home.labels[-1:] != (self.batch,)
        return self.stages_results and bool(step.summed or step.core) and bool(home.labels)

    def _home(self, step: Step, natural: Place) -> Place:
        whole = step.result.whole
        if whole not in self.made and not self.group.exports(step):
            users = [
                other
                for other in self.group.steps
                if any(value.whole is whole for value in (other.result, *other.factors))
            ]
            if all(user in self.whole_steps for user in users):
                assert self.batch is not None
                own = tuple(label for label in whole.labels if label != self.batch)
                self.made[whole] = Private(
                    whole.dtype.arithmetic, (*own, self.batch), (self.batch,)
                )
        return super()._home(step, natural)


def propose(group: Group) -> Iterator[GpuDraft]:
    batch, whole_steps = _problems(group)
    options = [("block" if len(group.steps) > 1 else "stream", False, False)]
    options += [("block", True, False), ("block", True, True)]
    options += [("thread", False, False), ("thread", True, True)] if whole_steps else []

    seen = set()
    for schedule, factors, results in options:
        draft = GpuDraft(schedule, group, stages_factors=factors, stages_results=results)
        if schedule == "thread":
            draft.batch, draft.whole_steps = batch, whole_steps
        for step in group.steps:
            draft.add_step(step)
        shape = draft.schedule, len(draft.actions)
        if shape not in seen and _parameters(draft) <= MAX_PARAMETERS:
            seen.add(shape)
            yield draft


def _problems(group: Group) -> tuple[Label | None, list[Step]]:
    """The longest label that all the steps have, and the steps that are small but for it."""
    space, gpu = group.space, group.target
    assert isinstance(gpu, Gpu)
    common = set.intersection(*(set(step.labels) for step in group.steps))
    batch = max(sorted(common), key=space.sizes.__getitem__, default=None)
    if batch is None or space.sizes[batch] < WARP:
        return None, []

    steps = [step for step in group.steps if batch in step.result.labels]
    work = 0.0
    for step in steps:
        rest = [label for label in step.labels if label != batch]
        if any(map(space.is_variable, rest)):
            return None, []
        work += space.volume(rest) * max(
            2 * body_cycles(step.body, step.dtype, len(step.factors)), 1
        )
    return (batch, steps) if work <= gpu.problem_budget else (None, [])


def _parameters(draft: Draft) -> int:
    views = {place.view for action in draft.actions for place in action.places if place.view}
    sizes = {size for view in views for size in (view.offset, *view.strides.values())}
    symbols = {n for s in sizes if not isinstance(s, int) for term, _ in s.terms for n in term}
    return 2 * len({view.buffer for view in views}) + len(symbols)
