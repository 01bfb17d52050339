"""Makes a Plan from a Program and a signature."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from einfuse.dtypes import UNSIGNED
from einfuse.planning.fusion import Choice, Fusion
from einfuse.planning.order import propose_paths
from einfuse.planning.plan import Buffer, Plan, Requirements, Stage, View
from einfuse.planning.scratch import shared_slots
from einfuse.planning.signature import Signature
from einfuse.planning.sizes import Size
from einfuse.planning.stage import build_stage
from einfuse.planning.steps import Space, Step, follow_path, simplify, stored, sum_lone_labels
from einfuse.planning.target import Settings
from einfuse.program.graph import Contraction, Label, Program


def make_plan(program: Program, signature: Signature, settings: Settings) -> Plan:
    planner = _Planner(settings)
    inputs = len(program.inputs)
    arguments = {node: n for n, node in enumerate((*range(inputs), *program.results))}
    for index, node in enumerate(program.nodes[inputs:], inputs):
        assert isinstance(node, Contraction)
        labels: dict[Label, Label] = {}
        views = []
        for source, term in zip((index, *node.operands), (node.output, *node.terms), strict=True):
            position = arguments[source]
            strides: dict[Label, Size] = {}
            for name, dimension, stride in zip(
                term, signature.axes[source], signature.strides[position], strict=True
            ):
                # An axis of size 1 is broadcast, and a repeated label walks a diagonal.
                if dimension:
                    if name not in labels:
                        extent = signature.extents[dimension]
                        labels[name] = planner.space.add(node.names[name], extent)
                    strides[labels[name]] = strides.get(labels[name], 0) + stride
            views.append(View(Buffer("argument", position), signature.dtypes[position], strides))
        planner.add_contraction(node, views)
    return planner.finish(signature)


class _Planner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.space = Space()
        self.stages: list[Stage] = []
        self.ranges: list[tuple[Size, int, int]] = []
        self.flops = self.bytes_moved = 0

    def add_contraction(self, node: Contraction, views: Sequence[View]) -> None:
        """Add the stages for one node. `views` are its result, then its operands."""
        space, dtype = self.space, node.dtype
        if space.volume(views[0].strides) == 0:
            return
        if any(space.volume(view.strides) == 0 for view in views):
            views = views[:1]
        elif len(views) == 2 and len(node.output) == len(set(node.terms[0])):
            if views[0].dtype == views[1].dtype == dtype and dtype.size in UNSIGNED:
                # A copy moves bits, whatever they mean.
                dtype = UNSIGNED[dtype.size]
                views = [replace(view, dtype=dtype) for view in views]
        result, *operands = map(stored, simplify(views, space))
        sums, operands = sum_lone_labels(dtype, result, operands)
        paths = [node.path] if node.path and operands else propose_paths(result, operands, space)
        trees = [sums + follow_path(dtype, result, operands, path) for path in paths]

        best = Choice(inf, ())
        searches = [Fusion(steps, space, self.settings) for steps in trees]
        for search in sorted(searches, key=lambda search: search.floor):
            if search.floor < best.cycles:
                best = min(best, search.choose(best.cycles), key=lambda choice: choice.cycles)
        self._add_stages(best)

    def _add_stages(self, choice: Choice) -> None:
        for blocking in choice.blockings:
            built = build_stage(blocking, self.settings.threads)
            self.stages.append(built.stage)
            self.ranges += built.ranges
            group = blocking.draft.group
            self.flops += sum(map(self._flops, group.steps))
            for place in (*group.sources.values(), *blocking.draft.exports.values()):
                self.bytes_moved += self.space.volume(place.labels) * place.dtype.size
            for merge in built.merges:
                self._add_stages(Fusion([merge], self.space, self.settings).choose())

    def _flops(self, step: Step) -> int:
        multiply, add = (6, 2) if step.dtype.parts == 2 else (1, 1)
        each = multiply * max(len(step.factors) - 1, 0) + add * bool(step.summed)
        return each * self.space.volume(step.labels)

    def finish(self, signature: Signature) -> Plan:
        slot_of, slots = shared_slots(self.stages)
        local_bytes = max((stage.local_bytes for stage in self.stages), default=0)
        needs = Requirements(tuple(self.ranges), slots, local_bytes, self.settings.threads)
        return Plan(
            self.settings.target,
            tuple(self.stages),
            signature.symbols,
            slot_of,
            needs,
            self.space.names,
            self.flops,
            self.bytes_moved,
        )
