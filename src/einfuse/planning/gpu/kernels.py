"""Builds the stage of one kernel, with the barriers that its operations need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from einfuse.planning.gpu.drafts import GpuDraft
from einfuse.planning.gpu.grid import Grid
from einfuse.planning.gpu.nests import block_view, make_nest
from einfuse.planning.plan import Barrier, Buffer, Level, Loop, Nest, Operation, Stage, View
from einfuse.planning.sizes import expected
from einfuse.planning.stages.blocking import Blocking
from einfuse.planning.stages.building import Built, build_stage
from einfuse.planning.stages.draft import Action
from einfuse.program.graph import Label


def build_kernel(grid: Blocking, processors: int) -> Built:
    draft = grid.draft
    assert isinstance(grid, Grid)
    assert isinstance(draft, GpuDraft)

    def arrange(
        action: Action, views: Sequence[View], loops: Mapping[Label, Loop], *_: object, adds: bool
    ) -> Nest:
        return make_nest(draft, action, views, loops, adds=adds)[0]

    built = build_stage(grid, processors, block_view, arrange)
    stage = replace(built.stage, threads=grid.threads, blocks_per_task=grid.blocks_per_task)
    return replace(built, stage=_with_barriers(stage))


def _with_barriers(stage: Stage) -> Stage:
    """Wait before each operation that meets the unfinished work of another, in any pass of any loop."""

    def overlap(one: Buffer, other: Buffer) -> bool:
        if one.space != "local" or other.space != "local":
            return one is other and one.space != "private"
        starts = stage.offsets[one], stage.offsets[other]
        return max(starts) < min(starts[0] + expected(one.size), starts[1] + expected(other.size))

    def clash(one: Operation, other: Operation) -> bool:
        # An operation gives each element to the same thread every time.
        return one is not other and any(
            overlap(writer.views[0].buffer, view.buffer)
            for writer, user in ((one, other), (other, one))
            for view in user.views
        )

    waiting: set[int] = set()

    def follow(operations: Sequence[Operation], unfinished: list[Operation]) -> list[Operation]:
        for operation in operations:
            if id(operation) in waiting or any(clash(operation, other) for other in unfinished):
                waiting.add(id(operation))
                unfinished = []
            unfinished = [*unfinished, operation]
        return unfinished

    def walk(depth: int, unfinished: list[Operation]) -> list[Operation]:
        """One pass of a level. A loop within it runs at least once, and may run again."""
        unfinished = follow(stage.levels[depth].before, unfinished)
        if depth < len(stage.loops):
            unfinished = walk(depth + 1, unfinished)
            if any(level.before or level.after for level in stage.levels[depth + 1 : depth + 2]):
                unfinished = list(dict.fromkeys(unfinished + walk(depth + 1, unfinished)))
        return follow(stage.levels[depth].after, unfinished)

    def guarded(operations: Sequence[Operation]) -> tuple[Operation, ...]:
        return tuple(o for op in operations for o in (*[Barrier()] * (id(op) in waiting), op))

    walk(0, [])
    levels = tuple(Level(guarded(level.before), guarded(level.after)) for level in stage.levels)
    return replace(stage, levels=levels)
