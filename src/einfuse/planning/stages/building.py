"""Builds a stage from a draft and its blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import ceil, prod

from einfuse.planning.bodies import Constant, Lookup
from einfuse.planning.plan import Level, Loop, Operation, Stage, View
from einfuse.planning.sizes import Size, ceil_div, power_of_two
from einfuse.planning.stages.blocking import Blocking
from einfuse.planning.stages.draft import Action
from einfuse.planning.stages.operations import make_operation
from einfuse.planning.stages.places import Place, part_view, shared
from einfuse.planning.stages.prefetch import plan_prefetches
from einfuse.planning.stages.scratch import block_view, local_offsets
from einfuse.planning.stages.traffic import depth_of
from einfuse.planning.steps.step import Space, Step, Value, stored, unique
from einfuse.planning.target import Target
from einfuse.program.graph import Label

UNBOUNDED = 1 << 62
SETUP_SHARE = 1 / 64
"""The most of a task that may go to work which every task repeats, once each thread has one."""


@dataclass
class Built:
    """A stage, and what it leaves for the Plan to see to."""

    stage: Stage
    ranges: list[tuple[Size, int, int]] = field(default_factory=list)
    first: list[Step] = field(default_factory=list)
    """Steps that clear what its scatters add to."""
    merges: list[Step] = field(default_factory=list)
    """Steps that add up its partial sums."""


def build_stage(
    blocking: Blocking,
    threads: int,
    block_view: Callable[[Place, Mapping[Label, int], Target], View] = block_view,
    make_operation: Callable[..., Operation] = make_operation,
) -> Built:
    """The last two arguments lay out scratch and arrange actions. A GPU has its own."""
    draft, estimate = blocking.draft, blocking.estimate
    space, target = draft.group.space, draft.group.target
    blocks, (parts, split) = dict(blocking.blocks), estimate.sharing
    summed = {label for action in draft.actions for label in action.summed}
    # A label that fits one block now may be long in another call, so it still needs a loop. The blocks
    # were priced without that loop, so it goes outermost, where it keeps nothing from being hoisted.
    growing = [n for n in blocking.order if blocks[n] >= space.sizes[n] and n not in summed]
    loops = {}
    for label in unique((*growing, *blocking.order)):
        if blocks[label] < space.sizes[label] or space.is_variable(label):
            most = parts.get(label, None if label in growing else 1)
            loops[label] = Loop(label, space.extents[label], blocks[label], most, label == split)

    ranges: list[tuple[Size, int, int]] = []
    # A sum that must stay whole can have any length, unless it is held in scratch.
    unbounded = {n for step in draft.group.steps if step.is_sequential for n in step.summed}
    unbounded -= {
        n for a in draft.actions for p in a.places if p.view is None for n in p.whole.labels
    }
    for label in blocks:
        if label not in loops and label not in unbounded and space.is_variable(label):
            blocks[label] = power_of_two(blocks[label])
            ranges.append((space.extents[label], 0, blocks[label]))
    wholes = dict.fromkeys(place.whole for action in draft.actions for place in action.places)
    whole_views = {place: place.view or block_view(place, blocks, target) for place in wholes}

    def view_of(place: Place) -> View:
        return (
            part_view(whole_views[place.whole], place.part_of[1])
            if place.part_of
            else whole_views[place]
        )

    if split is not None:
        count = parts[split] or 1
        ranges.append((space.extents[split], (count - 1) * blocks[split] + 1, UNBOUNDED))
        part = space.add("part", count)

    first, merges = [], []
    before: list[list[Operation]] = [[] for _ in range(len(loops) + 1)]
    after: list[list[Operation]] = [[] for _ in range(len(loops) + 1)]
    written_at: dict[Place, int] = {}
    for action in draft.actions:
        views, step, result = list(map(view_of, action.places)), action.finishes, action.places[0]
        adds = step is not None and step.adds
        if step is not None and result.view is not None:
            filled = stored(result.view)
            if split in step.summed:
                views[0], partial = _partial_sums(action, part, space)
                merges.append(Step(action.dtype, filled, (partial,), None, step.reduction, adds))
                filled, adds = partial, False
            if isinstance(step.body, Lookup) and step.body.scatters:
                first.append(Step(action.dtype, filled, (), Constant(action.dtype, 0)))
                adds = True
        depth = written_at[result.whole] = depth_of(action, list(loops))
        waits = any(written_at.get(place.whole, 0) > depth for place in action.places[1:])
        operation = make_operation(action, views, loops, space, target, adds=adds)
        (after if waits else before)[depth].append(operation)
    levels = tuple(Level(tuple(b), tuple(a)) for b, a in zip(before, after, strict=True))

    count = prod([ceil_div(space.sizes[label], loop.block) for label, loop in loops.items()])
    least = max(target.task_cycles, min(estimate.setup / SETUP_SHARE, estimate.work / threads))
    # Powers of two, so that plans for nearby sizes come out the same and share their code.
    per_task, per_check = (
        1 << (ceil(cycles * count / estimate.work).bit_length() - 1)
        for cycles in (least, target.check_cycles)
    )
    steps = tuple(space.spell(step) for step in draft.group.steps)
    offsets, size = local_offsets(levels)
    nested = tuple(loops.values())
    prefetches = plan_prefetches(nested, levels, space, target) if target.prefetch_streams else ()
    stage = Stage(
        draft.schedule, steps, nested, levels, prefetches, offsets, size, per_task, per_check
    )
    return Built(stage, ranges, first, merges)


def _partial_sums(action: Action, part: Label, space: Space) -> tuple[View, Value]:
    """A view that stands in for an action's result in one part, and the value of all the parts."""
    home = action.places[0]
    assert home.view is not None
    # The action was vectorised for the real result, so the same run must be contiguous here.
    run = action.vector if home.run[-len(action.vector) :] == action.vector else home.run
    labels = (
        part,
        *(label for label in home.view.strides if label not in home.labels),
        *home.labels,
    )
    partial = shared(Place(action.dtype, labels, run), space).view
    assert partial is not None
    strides = {label: partial.strides[label] for label in labels[1:]}
    return replace(partial, strides=strides, part_stride=partial.strides[part]), stored(partial)
