"""Makes a Plan from a Program and a signature."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from einfuse.errors import AllocationError
from einfuse.planning.bodies import Constant, Sparse, applications
from einfuse.planning.fusion.choice import Choice, arithmetic_cycles
from einfuse.planning.fusion.graphs import choose_stages
from einfuse.planning.gpu.lookups import parallel_lookups
from einfuse.planning.gpu.schedules import build_launch
from einfuse.planning.plan import Guard, Item, Plan, Repeat, Requirements, all_stages
from einfuse.planning.signature import Signature
from einfuse.planning.sizes import Size, expected
from einfuse.planning.slicing import choose_slices
from einfuse.planning.stages import places
from einfuse.planning.stages.building import build_stage
from einfuse.planning.stages.scratch import shared_slots
from einfuse.planning.steps.inlining import inline
from einfuse.planning.steps.lowering import lower
from einfuse.planning.steps.merging import merge_labels
from einfuse.planning.steps.products import pairwise_variants
from einfuse.planning.steps.scatters import widen_scatters
from einfuse.planning.steps.step import Space, Step, stored
from einfuse.planning.target import Gpu, Settings
from einfuse.program.graph import Label, Program


def make_plan(program: Program, signature: Signature, settings: Settings) -> Plan:
    space = Space()
    steps = lower(program, signature, space)
    if isinstance(settings.target, Gpu):
        steps = parallel_lookups(steps, space)
    else:
        steps = widen_scatters(steps, space, settings.target)
    steps = merge_labels(steps, space)
    variants = [inline(variant) for variant in pairwise_variants(steps, space)]
    variants.sort(key=lambda steps: sum(arithmetic_cycles(step, space, settings) for step in steps))
    planner = _Planner(space.copy(), settings)
    plan = planner.finish(planner.items(variants), signature)
    limit = settings.memory_limit
    if limit is None or _scratch(plan) <= limit:
        return plan

    least = _scratch(plan)
    # Fusion and padding make the true figure hard to foresee, so aim lower until it fits.
    for share in (0.8, 0.4, 0.1, 0) if _can_slice(steps) else ():
        planner = _Planner(space.copy(), settings if share else _frugal(settings, limit))
        blocks = choose_slices(variants[0], space, int(limit * share))
        plan = planner.finish(planner.sliced(variants[0], blocks), signature)
        if (least := min(least, _scratch(plan))) <= limit:
            return plan
    raise AllocationError(f"the intermediates need {least:,} bytes, and the limit is {limit:,}")


def _frugal(settings: Settings, limit: int) -> Settings:
    """The last resort: no packing, no partial sums for threads, and the smallest blocks."""
    if isinstance(settings.target, Gpu):
        return replace(settings, schedule="stream")
    target = replace(settings.target, l2_bytes=limit // 8 + 1)
    return replace(settings, schedule="stream", threads=1, target=target)


def _scratch(plan: Plan) -> int:
    return plan.requirements.offsets(expected)[-1]


def _can_slice(steps: Sequence[Step]) -> bool:
    """Only a lone contraction, which is a tree from arguments to its result."""
    return (
        len(steps) == 1 and steps[0].body is None and not any(f.pattern for f in steps[0].factors)
    )


class _Planner:
    def __init__(self, space: Space, settings: Settings) -> None:
        self.space, self.settings = space, settings
        self.ranges: list[tuple[Size, int, int]] = []
        self.flops: Size = 0
        self.bytes_moved: Size = 0
        self.repeats = 1
        self.is_gpu = isinstance(settings.target, Gpu)

    def items(self, variants: Sequence[Sequence[Step]]) -> list[Item]:
        """The stages for the cheapest of several equivalent lists of steps."""
        best = Choice(inf, ())
        for steps in variants:
            if (
                steps
                and sum(arithmetic_cycles(s, self.space, self.settings) for s in steps)
                < best.cycles
            ):
                choice = choose_stages(steps, self.space, self.settings, best.cycles)
                best = min(best, choice, key=lambda choice: choice.cycles)
        assert best.blockings or not any(variants)
        items: list[Item] = []
        for blocking in best.blockings:
            draft = blocking.draft
            built = (build_launch if self.is_gpu else build_stage)(blocking, self.settings.threads)
            self.ranges += built.ranges
            self.flops += self.repeats * sum(map(self._flops, draft.group.steps))
            self.bytes_moved += self.repeats * draft.bytes_moved()
            items += [item for step in built.first for item in self.items([[step]])]
            items.append(built.stage)
            items += [item for step in built.merges for item in self.items([[step]])]
            for step in draft.group.steps:
                if step.limit is not None and (view := draft.exports[step.result].view):
                    items.append(Guard(view, step.limit, is_zigzag=step.body is not None))
        return items

    def sliced(self, steps: Sequence[Step], blocks: dict[Label, int]) -> list[Item]:
        """The stages for one slice of a tree, inside loops over all the slices."""
        space, root = self.space, steps[-1]
        extents = {label: space.sizes[label] for label in blocks}
        for label, block in blocks.items():
            self.ranges.append((space.extents[label], extents[label], extents[label]))
            self.repeats *= extents[label] // block
            space.resize(label, block)
        arguments = [
            value.view for step in steps for value in (step.result, *step.factors) if value.view
        ]

        def repeat(items: list[Item], labels: Sequence[Label]) -> list[Item]:
            for label in labels:
                strides = {
                    v.buffer.position: v.strides[label] * blocks[label]
                    for v in arguments
                    if label in v.strides
                }
                items = [
                    Repeat(
                        space.names[label], extents[label] // blocks[label], strides, tuple(items)
                    )
                ]
            return items

        kept = [label for label in blocks if label in root.result.labels]
        summed = [label for label in blocks if label not in kept]
        if not summed:
            return repeat(self.items([steps]), kept)
        total, wide = root.result, root.dtype.doubled
        if total.dtype != wide:
            view = places.shared(
                places.Place(wide, total.labels, total.labels), space, apart=False
            ).view
            total = stored(view) if view else total
        first = self.items([[Step(wide, total, (), Constant(wide, 0))]])
        each = self.items([[*steps[:-1], replace(root, result=total, adds=True)]])
        last = [] if total is root.result else self.items([[Step(wide, root.result, (total,))]])
        return repeat([*first, *repeat(each, summed), *last], kept)

    def _flops(self, step: Step) -> Size:
        multiply, add = (6, 2) if step.dtype.parts == 2 else (1, 1)
        each = multiply * max(len(step.factors) - 1, 0) + add * bool(step.summed)
        if isinstance(step.body, Sparse):
            each = step.body.terms * (multiply * len(step.factors) + add)
        elif step.body is not None:
            each = add * (sum(1 for _ in applications(step.body)) + bool(step.summed))
        return each * self.space.size(step.labels)

    def finish(self, items: Sequence[Item], signature: Signature) -> Plan:
        stages = all_stages(items)
        slot_of, slots = shared_slots(stages)
        local_bytes = max((stage.local_bytes for stage in stages), default=0)
        # A GPU has its blocks' scratch on the chip.
        own = (0, 1) if self.is_gpu else (local_bytes, self.settings.threads)
        buffers = {view.buffer for s in stages for op in s.operations for view in op.views}
        touched = sorted({buffer.position for buffer in buffers if buffer.space == "argument"})
        needs = Requirements(tuple(self.ranges), slots, *own, tuple(touched))
        return Plan(
            self.settings.target,
            tuple(items),
            self.settings.by_value,
            len(signature.dtypes),
            len(signature.planned),
            slot_of,
            needs,
            self.space.names,
            self.flops,
            self.bytes_moved,
        )
