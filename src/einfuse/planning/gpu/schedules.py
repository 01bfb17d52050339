"""Proposes and prices the ways to run a group on a GPU, and builds the one that is chosen."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from einfuse.planning.gpu import cublas, drafts, grid, kernels
from einfuse.planning.stages.blocking import Blocking
from einfuse.planning.stages.building import Built
from einfuse.planning.stages.draft import Group
from einfuse.planning.target import Settings

GPU_SCHEDULES = ("thread", "block", "stream", "cublas")


def gpu_blockings(group: Group, settings: Settings, to_beat: float = inf) -> Iterator[Blocking]:
    """Ways to run a group. Those that are sure to lose, to another or to `to_beat`, are left out."""
    # A schedule that the settings ask for is compared only with itself.
    limits = {True: to_beat, False: to_beat}
    for blocking in cublas.propose(group, settings):
        is_wanted = settings.schedule == blocking.draft.schedule
        limits[is_wanted] = min(limits[is_wanted], blocking.estimate.cycles)
        yield blocking
    for draft in drafts.propose(group):
        is_wanted = settings.schedule == draft.schedule
        if found := grid.choose_blocks(draft, limits[is_wanted]):
            limits[is_wanted] = found.estimate.cycles
            yield found


def build_launch(blocking: Blocking, processors: int) -> Built:
    if isinstance(blocking.draft, cublas.GemmDraft):
        return blocking.draft.built
    return kernels.build_kernel(blocking, processors)
