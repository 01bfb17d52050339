"""Divides any graph of steps into stages: whole along a batch label where that pays, or tree by tree."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import inf

from einfuse.planning.fusion.choice import Choice, arithmetic_cycles, choose_stage
from einfuse.planning.fusion.trees import Tree, spill_cycles
from einfuse.planning.stages.draft import Group
from einfuse.planning.stages.places import Place, in_memory
from einfuse.planning.steps.step import Space, Step, Value
from einfuse.planning.target import Gpu, Settings
from einfuse.program.graph import Label

LARGEST_BATCH_GROUP = 400
LONG_RUN = 16
"""Along so many elements side by side, vectors would lie the same way in scratch as in a result."""
MOST_RELUCTANCE = 2
MANY_STEPS = 12
"""Past this, separate stages are priced only if the fused one is far from the arithmetic's cost."""


def choose_stages(
    steps: Sequence[Step], space: Space, settings: Settings, to_beat: float = inf
) -> Choice:
    homes = {} if isinstance(settings.target, Gpu) else _results_as_homes(steps, space)
    kept = [step for step in steps if step not in homes]
    fusion = _Fusion(kept, space, settings)
    fusion.homes |= {copy.factors[0]: place for copy, place in homes.items()}
    return fusion.choose(to_beat)


def _results_as_homes(steps: Sequence[Step], space: Space) -> dict[Step, Place]:
    """Copies to a result that can go, since the value is as well made there and read from there."""
    found: dict[Value, tuple[Step, Place]] = {}
    for step in steps:
        view, (source, *others) = step.result.view, step.factors or (step.result,)
        is_copy = step.body is None and not (others or step.summed or step.adds)
        is_whole = source.view is None and source.base is None and not source.in_memory
        if view and is_copy and is_whole and set(source.labels) == set(view.strides):
            place = in_memory(view, space)
            is_same = source.dtype == step.dtype == view.dtype == view.dtype.arithmetic.real
            if is_same and place.run and space.sizes[place.run[-1]] >= LONG_RUN:
                found.setdefault(source, (step, place))
    return dict(found.values())


class _Fusion:
    def __init__(self, steps: Sequence[Step], space: Space, settings: Settings) -> None:
        self.steps, self.space, self.settings = steps, space, settings
        self.readers: dict[object, list[Step]] = defaultdict(list)
        for step in steps:
            for factor in step.factors:
                self.readers[factor.owner].append(step)
        self.homes: dict[Value, Place] = {}

    def choose(self, to_beat: float) -> Choice:
        trees = self._trees(self.steps)
        if len(trees) == 1:
            return Tree(trees[0], self.homes, self.space, self.settings).choose(to_beat)
        batch, total = self._batch(), Choice(0, ())
        for steps, is_batched in self._phases(batch):
            choice = self._whole(steps, batch) if is_batched and len(steps) > 1 else Choice(inf, ())
            if self._may_beat(steps, to_save := choice.cycles / self._reluctance(steps)):
                apart = self._separately(steps, to_save)
                choice = apart if apart.blockings else choice
            for blocking in choice.blockings:
                self.homes |= blocking.draft.exports
            total = total.then(choice)
        return total if total.cycles < to_beat else Choice(to_beat, ())

    def _is_private(self, value: Value) -> bool:
        """Whether a value can be an edge of a tree."""
        return value.is_movable and len(self.readers[value]) == 1

    def _trees(self, steps: Sequence[Step]) -> list[list[Step]]:
        """In an order that they can run in. Each ends in its root."""
        roots: dict[Step, Step] = {}
        for step in reversed(steps):
            reader = self.readers[step.result][0] if self._is_private(step.result) else None
            roots[step] = roots.get(reader, step) if reader else step
        trees: dict[Step, list[Step]] = {step: [] for step in steps if roots[step] is step}
        for step in steps:
            trees[roots[step]].append(step)
        return list(trees.values())

    def _has(self, step: Step, label: Label | None) -> bool:
        return label in step.labels and step.limit is None

    def _batch(self) -> Label | None:
        """The label along which most data could stay in cache between steps."""
        saved: Counter[Label] = Counter()
        for step in self.steps:
            for factor in step.factors:
                if factor.view is None or len(self.readers[factor.owner]) > 1:
                    volume = self.space.volume(n for n in factor.labels if n not in step.core)
                    saved.update({n: volume for n in step.labels if factor.passes(n)})
        return max(saved, key=lambda label: (saved[label], self.space.sizes[label]), default=None)

    def _phases(self, batch: Label | None) -> list[tuple[list[Step], bool]]:
        """Runs of steps that have the batch label and can share its blocks, and the steps between.

        Each step runs as late as it can, which is next to its readers. Phases count back from the
        end, and the odd ones have the label.
        """
        # By owner, the first phase for its earlier writers, and that for one which cannot share blocks.
        earliest: dict[object, tuple[int, int]] = defaultdict(lambda: (0, 0))
        phases: dict[Step, int] = {}
        for step in reversed(self.steps):
            has = self._has(step, batch)
            shared, apart = earliest[step.result.owner]
            first = shared if batch is not None and step.result.passes(batch) else apart
            phase = phases[step] = first + (first % 2 != has)
            for value in (*step.factors, step.result, *([step.after] if step.after else [])):
                shares = batch is not None and value.passes(batch) and not value.whole.in_memory
                shared, apart = earliest[value.owner]
                earliest[value.owner] = (
                    max(shared, phase + (has and not shares)),
                    max(apart, phase + has),
                )
        runs: dict[int, list[Step]] = defaultdict(list)
        for step in self.steps:
            runs[phases[step]].append(step)
        return [
            (steps[start : start + LARGEST_BATCH_GROUP], bool(phase % 2))
            for phase, steps in sorted(runs.items(), reverse=True)
            for start in range(0, len(steps), LARGEST_BATCH_GROUP)
        ]

    def _whole(self, steps: Sequence[Step], batch: Label | None) -> Choice:
        inside = set(steps)
        outside = {step.result.whole for step in self.steps if step not in inside}
        exported = {
            whole
            for whole in (step.result.whole for step in steps)
            if whole.in_memory or whole in outside or not inside.issuperset(self.readers[whole])
        }
        group = Group(
            tuple(steps), exported, dict(self.homes), self.space, self.settings.target, batch
        )
        return choose_stage(group, self.settings, inf)

    def _spilled(self, steps: Sequence[Step]) -> list[Value]:
        """The intermediates that separate stages would have to store whole."""
        inside, roots = set(steps), [tree[-1].result.whole for tree in self._trees(steps)]
        return [
            v for v in dict.fromkeys(roots) if v.view is None and inside.issuperset(self.readers[v])
        ]

    def _reluctance(self, steps: Sequence[Step]) -> float:
        """Each stage is priced as if it had the caches to itself, and its memory were already mapped."""
        size = sum(self.space.volume(v.labels) * v.dtype.size for v in self._spilled(steps))
        return 1 + min(size / self.settings.target.l3_bytes, MOST_RELUCTANCE)

    def _may_beat(self, steps: Sequence[Step], cycles: float) -> bool:
        """Whether separate stages could be faster than this."""
        if cycles < self.settings.target.task_cycles:
            return False
        spilled = self._spilled(steps)
        floor = sum(arithmetic_cycles(step, self.space, self.settings) for step in steps)
        margin = 2.5 if len(steps) > MANY_STEPS else 1.2
        return margin * (floor + spill_cycles(spilled, self.space, self.settings)) < cycles

    def _separately(self, steps: Sequence[Step], to_beat: float) -> Choice:
        homes, total = dict(self.homes), Choice(0, ())
        for tree in self._trees(steps):
            choice = Tree(tree, homes, self.space, self.settings).choose(to_beat - total.cycles)
            if not choice.blockings:
                return Choice(to_beat, ())
            homes |= choice.blockings[-1].draft.exports
            total = total.then(choice)
        return total
