"""Stages for a GPU. The steps, their fusion and the Plan are those that a CPU has."""

from __future__ import annotations

from collections.abc import Iterator

from einfuse.planning.blocking import Blocking
from einfuse.planning.draft import Group
from einfuse.planning.gpu import cublas, drafts, grid, kernels
from einfuse.planning.stage import Built
from einfuse.planning.target import Settings

GPU_SCHEDULES = ("thread", "block", "stream", "cublas")


def gpu_blockings(group: Group, settings: Settings) -> Iterator[Blocking]:
    """The best way that each schedule has to run a group."""
    yield from filter(None, map(grid.choose_blocks, drafts.propose(group)))
    yield from cublas.propose(group, settings)


def build_launch(blocking: Blocking, processors: int) -> Built:
    if isinstance(blocking.draft, cublas.GemmDraft):
        return blocking.draft.built
    return kernels.build_kernel(blocking, processors)
