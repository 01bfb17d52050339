"""Divides a tree of steps into groups, and picks the cheapest schedule and blocks for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from einfuse.planning.blocking import Blocking, choose_blocks, refine
from einfuse.planning.costs import multiply_cycles
from einfuse.planning.draft import Draft, Group, Place, place_in_memory
from einfuse.planning.schedules import SCHEDULES
from einfuse.planning.steps import Space, Step, Value
from einfuse.planning.target import Settings
from einfuse.planning.traffic import least_cycles

LARGEST_GROUP = 16
"""Steps in one stage. The number of groups to price grows with its square."""
NEGLIGIBLE_SHARE = 0.002
"""A step with less than this share of the work is not worth a search."""
DRAFTS_TRIED, DRAFTS_REFINED = 4, 2
WORTH_TRYING, WORTH_REFINING = 0.95, 1.1
"""How near the best so far a draft's least cost, and then its first blocking, must come."""
UNWANTED = 1e6
"""How much dearer a schedule seems when the settings ask for another."""


class Choice(NamedTuple):
    """The stages that compute a value."""

    cycles: float
    blockings: tuple[Blocking, ...]


class Fusion:
    """Finds the best stages for a value, given the best for the values that feed it."""

    def __init__(self, steps: Sequence[Step], space: Space, settings: Settings) -> None:
        self.steps, self.space, self.settings = steps, space, settings
        self.makers = {step.result: step for step in steps}
        self.position = {step: n for n, step in enumerate(steps)}
        self.floors: dict[Value, float] = {}
        for step in steps:
            below = sum(self.floors.get(factor, 0) for factor in step.factors)
            self.floors[step.result] = self._floor(step) + below
        self.choices: dict[Value, Choice] = {}
        self.to_beat = inf

    @property
    def floor(self) -> float:
        """Cycles that the arithmetic alone takes."""
        return self.floors[self.steps[-1].result]

    def choose(self, to_beat: float = inf) -> Choice:
        """The best stages, or none if they would take longer than `to_beat`."""
        self.to_beat = to_beat
        if len(self.steps) > LARGEST_GROUP:
            # From the leaves up, so that a deep tree needs no deep recursion.
            for step in self.steps:
                self._best(step)
        return self._best(self.steps[-1])

    def _floor(self, step: Step) -> float:
        dtype, target = step.dtype.arithmetic, self.settings.target
        vectors = self.space.volume(step.labels) / target.lanes(dtype)
        return vectors * multiply_cycles(dtype, len(step.factors)) / self.settings.threads

    def _best(self, root: Step) -> Choice:
        if root.result not in self.choices:
            best = Choice(self.to_beat if root is self.steps[-1] else inf, ())
            for steps in self._groups(root):
                best = self._improve(best, steps)
            self.choices[root.result] = best
        return self.choices[root.result]

    def _groups(self, root: Step) -> Iterator[tuple[Step, ...]]:
        """Groups that end in `root` and share a label to block, largest first."""
        found: dict[tuple[Step, ...], None] = {(root,): None}
        worthwhile = self._floor(root) >= NEGLIGIBLE_SHARE * self.floor or len(self.steps) < 32
        for label in root.labels if worthwhile else ():
            members = [root]
            for member in members:
                for factor in member.factors:
                    maker = self.makers.get(factor)
                    if maker and label in factor.labels and len(members) < LARGEST_GROUP:
                        members.append(maker)
                        found[tuple(sorted(members, key=self.position.__getitem__))] = None
        yield from sorted(found, key=lambda steps: -len(steps))

    def _improve(self, best: Choice, steps: tuple[Step, ...]) -> Choice:
        made = {step.result for step in steps}
        feeds = [factor for step in steps for factor in step.factors if factor not in made]
        if self._bound(steps[-1].result, feeds) >= best.cycles:
            return best
        sources: dict[Value, Place] = {}
        earlier = Choice(0, ())
        for value in feeds:
            if value.view is not None:
                sources[value] = place_in_memory(value.view, self.space)
            else:
                cycles, blockings = self._best(self.makers[value])
                sources[value] = blockings[-1].draft.exports[value]
                earlier = Choice(earlier.cycles + cycles, earlier.blockings + blockings)

        group = Group(steps, {steps[-1].result}, sources, self.space, self.settings.target)
        found: list[Blocking] = []
        limit = best.cycles - earlier.cycles
        for bound, draft in self._drafts(group):
            if bound >= limit * WORTH_TRYING or len(found) >= DRAFTS_TRIED:
                break
            if blocking := choose_blocks(draft, self.settings):
                found.append(blocking)
                limit = min(limit, self._cycles(blocking))
        for blocking in sorted(found, key=self._cycles)[:DRAFTS_REFINED]:
            if self._cycles(blocking) < limit * WORTH_REFINING:
                blocking = refine(blocking, self.settings)
                if earlier.cycles + self._cycles(blocking) < best.cycles:
                    best = Choice(
                        earlier.cycles + self._cycles(blocking), (*earlier.blockings, blocking)
                    )
        return best

    def _cycles(self, blocking: Blocking) -> float:
        return blocking.estimate.cycles * self._handicap(blocking.draft)

    def _bound(self, result: Value, feeds: Sequence[Value]) -> float:
        """The least that a value can cost, if these intermediates go through memory."""
        target = self.settings.target
        sizes = [self.space.volume(v.labels) * v.dtype.size for v in feeds if v.view is None]
        spilled = sum(size for size in sizes if size > target.l2_bytes)
        return self.floors[result] + 2 * spilled * target.l3_cycles_per_byte / self.settings.threads

    def _drafts(self, group: Group) -> list[tuple[float, Draft]]:
        """Every schedule's drafts, each with the least that it can cost, cheapest first."""
        drafts: dict[object, tuple[float, Draft]] = {}
        for propose in SCHEDULES.values():
            for draft in propose(group):
                handicap = self._handicap(draft)
                # Two schedules can arrive at the same draft.
                shape = [(a.vector, a.lanes, a.places[0].labels) for a in draft.actions]
                entry = (least_cycles(draft, self.settings) * handicap, draft)
                drafts.setdefault((handicap, *shape), entry)
        return sorted(drafts.values(), key=lambda entry: entry[0])

    def _handicap(self, draft: Draft) -> float:
        return 1 if self.settings.schedule in (None, draft.schedule) else UNWANTED
