"""Divides a tree of steps into stages. In a tree, each intermediate has one writer and one reader."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import inf

from einfuse.planning.fusion.choice import Choice, arithmetic_cycles, choose_stage
from einfuse.planning.stages.draft import Group
from einfuse.planning.stages.places import Place
from einfuse.planning.steps.step import Space, Step, Value
from einfuse.planning.target import Settings

LARGEST_GROUP = 12
"""Steps in one stage. The number of groups to price grows with its square."""
SMALL_TREE = 24
NEGLIGIBLE_SHARE = 0.01
"""In a larger tree, a step with less than this share of the work is not worth a search."""


class Tree:
    """Finds the best stages for a value, given the best for the values that feed it."""

    def __init__(
        self, steps: Sequence[Step], homes: Mapping[Value, Place], space: Space, settings: Settings
    ) -> None:
        self.steps, self.homes, self.space, self.settings = steps, homes, space, settings
        self.makers = {step.result: step for step in steps[:-1]}
        self.position = {step: n for n, step in enumerate(steps)}
        self.floors: dict[Step, float] = {}
        for step in steps:
            below = sum(self.floors[maker] for maker in self._feeders([step]))
            self.floors[step] = arithmetic_cycles(step, space, settings) + below
        self.choices: dict[Step, Choice] = {}

    def choose(self, to_beat: float = inf) -> Choice:
        if len(self.steps) > LARGEST_GROUP:
            # From the leaves up, so that a deep tree needs no deep recursion.
            for step in self.steps[:-1]:
                self._best(step)
        return self._best(self.steps[-1], to_beat)

    def _feeders(self, steps: Sequence[Step]) -> list[Step]:
        makers = (self.makers.get(factor.whole) for step in steps for factor in step.factors)
        return [maker for maker in makers if maker is not None and maker not in steps]

    def _best(self, root: Step, to_beat: float = inf) -> Choice:
        if root not in self.choices:
            best = Choice(to_beat, ())
            for steps in self._groups(root):
                best = self._improve(best, steps)
            self.choices[root] = best
        return self.choices[root]

    def _groups(self, root: Step) -> Iterator[tuple[Step, ...]]:
        """Groups that end in `root` and share a label to block, largest first."""
        found: dict[tuple[Step, ...], None] = {(root,): None}
        own = arithmetic_cycles(root, self.space, self.settings)
        for label in (
            root.labels
            if len(self.steps) <= SMALL_TREE
            or own >= NEGLIGIBLE_SHARE * self.floors[self.steps[-1]]
            else ()
        ):
            members = [root]
            for member in members:
                for factor in member.factors:
                    maker = self.makers.get(factor.whole)
                    if maker and factor.passes(label) and len(members) < LARGEST_GROUP:
                        members.append(maker)
                        found[tuple(sorted(members, key=self.position.__getitem__))] = None
        yield from sorted(found, key=lambda steps: -len(steps))

    def _improve(self, best: Choice, steps: tuple[Step, ...]) -> Choice:
        feeders = self._feeders(steps)
        spilled = spill_cycles([maker.result for maker in feeders], self.space, self.settings)
        if self.floors[steps[-1]] + spilled >= best.cycles:
            return best
        # Only those that it uses: each group keeps its own, and there may be thousands of both.
        used = (value.whole for step in steps for value in (step.result, *step.factors))
        homes = {whole: self.homes[whole] for whole in used if whole in self.homes}
        earlier = Choice(0, ())
        for maker in feeders:
            earlier = earlier.then(self._best(maker))
            homes |= earlier.blockings[-1].draft.exports
        group = Group(steps, {steps[-1].result.whole}, homes, self.space, self.settings.target)
        stage = choose_stage(group, self.settings, best.cycles - earlier.cycles)
        return earlier.then(stage) if stage.blockings else best


def spill_cycles(values: Sequence[Value], space: Space, settings: Settings) -> float:
    """The least that it costs to send these intermediates through memory."""
    target = settings.target
    sizes = [space.volume(value.labels) * value.dtype.size for value in values]
    spilled = sum(size for size in sizes if size > target.l2_bytes)
    return 2 * spilled * target.l3_cycles_per_byte / settings.threads
