"""Picks the cheapest schedule and blocks for one group of steps."""

from __future__ import annotations

from typing import NamedTuple

from einfuse.planning.bodies import body_cycles
from einfuse.planning.cpu.schedules import SCHEDULES
from einfuse.planning.gpu.schedules import gpu_blockings
from einfuse.planning.stages.blocking import Blocking, choose_blocks, refine
from einfuse.planning.stages.draft import Draft, Group
from einfuse.planning.stages.traffic import least_cycles
from einfuse.planning.steps.step import Space, Step
from einfuse.planning.target import Gpu, Settings

DRAFTS_TRIED, DRAFTS_REFINED = 4, 2
WORTH_TRYING, WORTH_REFINING = 0.95, 1.1
"""How near the best so far a draft's least cost, and then its first blocking, must come."""
UNWANTED = 1e6
"""How much dearer a schedule seems when the settings ask for another."""


class Choice(NamedTuple):
    """Some stages, in order. If none would do, there are none, at the cost that they failed to beat."""

    cycles: float
    blockings: tuple[Blocking, ...]

    def then(self, later: Choice) -> Choice:
        return Choice(self.cycles + later.cycles, self.blockings + later.blockings)


def arithmetic_cycles(step: Step, space: Space, settings: Settings) -> float:
    """The time that a step's arithmetic alone takes."""
    vectors = space.volume(step.labels) / settings.target.lanes(step.widest)
    return vectors * body_cycles(step.body, step.dtype, len(step.factors)) / settings.threads


def choose_stage(group: Group, settings: Settings, to_beat: float) -> Choice:
    def handicap(draft: Draft) -> float:
        return 1 if settings.schedule in (None, draft.schedule) else UNWANTED

    def cycles(blocking: Blocking) -> float:
        return blocking.estimate.cycles * handicap(blocking.draft)

    if isinstance(settings.target, Gpu):
        options = [
            Choice(cycles(blocking), (blocking,))
            for blocking in gpu_blockings(group, settings, to_beat)
        ]
        return min([Choice(to_beat, ()), *options], key=lambda choice: choice.cycles)

    drafts: dict[object, tuple[float, Draft]] = {}
    for propose in SCHEDULES.values():
        for draft in propose(group):
            # Two schedules can arrive at the same draft.
            shape = (
                handicap(draft),
                *[(a.vector, a.lanes, a.places[0].labels) for a in draft.actions],
            )
            if shape not in drafts:
                drafts[shape] = least_cycles(draft, settings) * handicap(draft), draft

    found: list[Blocking] = []
    limit = to_beat
    for bound, draft in sorted(drafts.values(), key=lambda entry: entry[0]):
        if bound >= limit * WORTH_TRYING or len(found) >= DRAFTS_TRIED:
            break
        if blocking := choose_blocks(draft, settings):
            found.append(blocking)
            limit = min(limit, cycles(blocking))
    best = Choice(to_beat, ())
    for blocking in sorted(found, key=cycles)[:DRAFTS_REFINED]:
        if cycles(blocking) < limit * WORTH_REFINING:
            blocking = refine(blocking, settings)
            best = min(
                best, Choice(cycles(blocking), (blocking,)), key=lambda choice: choice.cycles
            )
    return best
