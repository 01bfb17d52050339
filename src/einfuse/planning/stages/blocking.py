"""Chooses the loops of a stage: which labels to walk in blocks, how large, and in what order."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import dropwhile
from math import gcd, inf, lcm, log, prod, sqrt

from einfuse.planning.sizes import ceil_div
from einfuse.planning.stages.costs import volume
from einfuse.planning.stages.draft import Action, Draft
from einfuse.planning.stages.traffic import Estimate, Model
from einfuse.planning.target import Settings
from einfuse.program.graph import Label, Labels

LONGEST_BLOCK = 4096
SLOWEST_BLOCK_CYCLES = 1 << 28
"""Ctrl-C is seen only between blocks."""
TILE_ROWS = 6
UNBLOCKED_SUM_FACTOR = 4
"""A sum inside a fused chain cannot be blocked. It may be this many blocks long."""
GRAPH_SUM_FACTOR = 16
"""The same where a value has several readers, and the other way is to store all of it."""
SHRINK_WORTH = 6
"""Halving the footprint is worth making the work larger by this root of two."""


@dataclass(frozen=True)
class Blocking:
    draft: Draft
    order: Labels
    """The labels that can be blocked, from the outermost loop inwards."""
    blocks: dict[Label, int]
    estimate: Estimate


class _Search:
    """Walks down a ladder of block sizes for each label."""

    def __init__(self, draft: Draft, order: Labels, settings: Settings) -> None:
        self.draft, self.settings = draft, settings
        self.sizes = draft.group.space.sizes
        self.order = order
        self.model = Model(draft, self.order, settings)
        self.ladders = {label: self._ladder(label) for label in self.order}
        places = [
            p for action in draft.actions for place in action.places for p in (place, place.whole)
        ]
        self.whole = {label: self.sizes[label] for place in places for label in place.labels}
        self.single_sums = [
            action
            for action in draft.actions
            if action.summed
            and action.dtype.doubled != action.dtype
            and action.step
            and action.step.is_plain
        ]
        self.best: Blocking | None = None

    def _ladder(self, label: Label) -> tuple[int, ...]:
        target = self.settings.target
        unit = 0
        for action in self.draft.actions:
            if action.lanes > 1 and action.vector[0] == label:
                filled = gcd(action.lanes, volume(action.vector[1:], self.sizes))
                unit = lcm(unit or 1, action.lanes // filled)
        summed = label in self.model.summed
        steps = (unit * target.registers // 8, unit) if unit else (8 if summed else TILE_ROWS, 1)
        return _ladder(self.sizes[label], steps, self.settings.threads)

    def visit(self, blocks: dict[Label, int]) -> Estimate:
        estimate = self.model.estimate(blocks)
        best = self.best
        is_better = best is None or self._rank(blocks, estimate) < self._rank(
            best.blocks, best.estimate
        )
        if is_better and not self._inaccurate(blocks) and self._fits(estimate):
            self.best = Blocking(self.draft, self.order, blocks, estimate)
        return estimate

    def _rank(self, blocks: dict[Label, int], estimate: Estimate) -> tuple[float, bool, float]:
        spills = estimate.scratch > self.settings.target.l2_bytes
        return self._delay(blocks, estimate), spills, estimate.cycles

    def _delay(self, blocks: dict[Label, int], estimate: Estimate) -> float:
        """By how much one block takes too long."""
        if estimate.work <= SLOWEST_BLOCK_CYCLES:
            return 0
        count = prod([ceil_div(self.sizes[label], blocks[label]) for label in self.order])
        return max(estimate.work / count - SLOWEST_BLOCK_CYCLES, 0)

    def _fits(self, estimate: Estimate) -> bool:
        return estimate.scratch <= self.settings.target.l3_bytes

    def _inaccurate(self, blocks: dict[Label, int]) -> list[Action]:
        """The single-precision sums that are too long."""
        found = []
        for action in self.single_sums:
            limit = self.settings.target.single_sum_terms
            if action.vector and action.vector[0] in action.summed:
                limit *= action.lanes
            if not set(action.summed) & set(self.order):
                is_graph = self.draft.group.batch is not None
                limit *= GRAPH_SUM_FACTOR if is_graph else UNBLOCKED_SUM_FACTOR
            if volume(action.summed, blocks) > limit:
                found.append(action)
        return found

    def moved(self, blocks: dict[Label, int], label: Label, rungs: int) -> dict[Label, int] | None:
        ladder = self.ladders[label]
        rung = ladder.index(blocks[label])
        to = min(max(rung + rungs, 0), len(ladder) - 1)
        return None if to == rung else blocks | {label: ladder[to]}

    def descend(self) -> None:
        """From the largest blocks, keep shrinking the one that frees most cache for least work."""
        target = self.settings.target
        blocks = self.whole | {label: ladder[0] for label, ladder in self.ladders.items()}
        here = self.visit(blocks)
        # What shrinking each label gained when it was last tried. Only the best is tried again.
        gains = dict.fromkeys(sorted(self.order, key=lambda label: -blocks[label]), inf)
        tried: dict[Label, tuple[dict[Label, int], Estimate]] = {}
        while gains:
            too_long = self._inaccurate(blocks)
            urgent = [label for label in gains if too_long and label in too_long[0].summed]
            label = max(urgent or gains, key=gains.__getitem__)
            if label in tried:
                (blocks, here), tried = tried[label], {}
                if self.best is not None and self._is_past_best(here, self.best):
                    return
                continue
            rungs = 4 if here.footprint > 16 * target.l2_bytes and blocks[label] > 64 else 2
            if (smaller := self.moved(blocks, label, rungs)) is None:
                del gains[label]
                continue
            there = self.visit(smaller)
            tried[label] = smaller, there
            freed = log((here.footprint + 1) / (there.footprint + 1))
            gain = freed - SHRINK_WORTH * log(there.work / here.work)
            gains[label] = gain / max(log(blocks[label] / smaller[label]), 0.5)

    def _is_past_best(self, here: Estimate, blocking: Blocking) -> bool:
        if self._delay(blocking.blocks, best := blocking.estimate):
            return False
        if best.cycles < self.settings.target.task_cycles or here.work > 1.1 * best.work:
            return here.footprint < self.settings.target.l2_bytes / 2
        return here.footprint < self.settings.target.l1_bytes / 8

    def refine(self) -> None:
        """Move one block at a time, while that helps."""
        previous = None
        while self.best is not previous:
            previous = self.best
            for label in self.order:
                for rungs in (-4, -2, -1, 1, 2, 99):
                    assert self.best is not None
                    if moved := self.moved(self.best.blocks, label, rungs):
                        self.visit(moved)


def choose_blocks(draft: Draft, settings: Settings) -> Blocking | None:
    """A good blocking, or None if there is none that is accurate and fits in cache."""
    search = _Search(draft, loop_order(draft), settings)
    search.descend()
    return search.best


def refine(blocking: Blocking, settings: Settings) -> Blocking:
    """The best blocking near a good one."""
    draft = blocking.draft
    if blocking.estimate.cycles < settings.target.task_cycles:
        return blocking
    search = _Search(draft, blocking.order, settings)
    search.best = blocking
    search.refine()
    # Where both sides of a product are packed, either can be the one that is packed less often.
    if (order := loop_order(draft, hoist_largest=False)) != blocking.order:
        other = _Search(draft, order, settings)
        other.descend()
        if other.best and other.best.estimate.cycles < 1.1 * search.best.estimate.cycles:
            other.refine()
            return min(search.best, other.best, key=lambda best: best.estimate.cycles)
    return search.best


def loop_order(draft: Draft, *, hoist_largest: bool = True) -> Labels:
    """The labels that can be blocked, nested so that the most work is hoisted."""
    group, actions = draft.group, draft.actions
    sizes = group.space.sizes
    made = {step.result.whole for step in group.steps}
    reads = [factor for step in group.steps for factor in step.factors if factor.whole in made]
    read = {factor.whole for factor in reads}
    writes = [step for step in group.steps if step.result.whole in read]
    # Every block must finish a piece of each export, and an intermediate must be whole when read.
    labels = set.intersection(*(set(step.labels) for step in group.steps if group.exports(step)))
    labels -= {label for step in writes for label in step.summed}
    labels -= {label for step in group.steps if step.is_sequential for label in step.summed}
    labels -= {label for step in group.steps for label in step.core}
    for value in (*reads, *(step.result for step in writes)):
        labels -= {
            label for label in (*value.labels, *value.whole.labels) if not value.passes(label)
        }
    labels -= {
        label
        for action in actions
        for place in action.places
        if place.view is None
        for label in place.whole.run[1:]
    }
    labels -= {label for action in actions for label in action.vector[1:]}

    summed = {label for action in actions for label in action.summed}
    sums_in_scratch = any(a.places[0].view is None and labels & set(a.summed) for a in actions)
    memory = [place for action in actions for place in action.places if place.view]
    memory.sort(key=lambda place: -volume(place.labels, sizes))

    def depth(label: Label) -> tuple[int, ...]:
        # Copying a sum out of scratch follows its loops, so nothing is gained by hoisting that.
        hoistable = [a for a in actions if label not in a.labels and a.places[0].view is None]
        saved = sum(volume(action.labels, sizes) for action in hoistable)
        rank = (saved > 0, saved if hoist_largest else -saved)
        positions = [p.labels.index(label) if label in p.labels else 99 for p in memory]
        return (sums_in_scratch and label in summed, *rank, label in summed, *positions)

    order = sorted(labels, key=depth)
    for action in actions:
        if action.places[0].view is None:
            # A sum in scratch holds one block of its result, so no loop over that can be inside it.
            inside = list(dropwhile(lambda label: label not in action.summed, order))
            order = [
                label
                for label in order
                if label not in inside or label not in action.places[0].labels
            ]
    return tuple(order)


@lru_cache(maxsize=1024)
def _ladder(extent: int, steps: tuple[int, int], threads: int) -> tuple[int, ...]:
    """Block sizes that fall by about the root of two, and divide the extent nearly evenly.

    They are multiples of `steps[0]` where that is possible, and always of `steps[1]`.
    """

    def waste(block: int) -> float:
        trips = ceil_div(extent, block)
        spread = ceil_div(trips, threads) * threads / trips
        return trips * block / extent * sqrt(sqrt(spread))

    ladder = [extent] if extent <= LONGEST_BLOCK else []
    top = min(extent, LONGEST_BLOCK * 5 // 4)
    while top > steps[1]:
        low, high = top * 5 // 9, min(top * 5 // 6, top - 1)
        for step in steps:
            window = range(high // step * step, low, -step * (1 + (high - low) // (step * 24)))
            if window:
                ladder.append(min(window, key=waste))
                break
        top = ladder[-1] if window else low
    if steps[1] < extent and steps[1] not in ladder:
        ladder.append(steps[1])
    return tuple(ladder)
