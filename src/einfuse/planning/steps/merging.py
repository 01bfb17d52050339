"""Merges labels that always go together, so that the planner has fewer, longer ones to consider."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from einfuse.planning.steps.step import Space, Step, Value
from einfuse.program.graph import Label


def merge_labels(steps: Sequence[Step], space: Space) -> list[Step]:
    """The inner label of each pair takes over the outer. The steps' values are changed in place."""
    used = [value for step in steps for value in (step.result, *step.factors)]
    values = dict.fromkeys([*used, *(value.whole for value in used)])
    holders: dict[Label, list[Value]] = defaultdict(list)
    for value in values:
        for label in value.labels:
            holders[label].append(value)
    rigid = {label for step in steps for label in (*step.core, *step.sequence)}
    for value in values:
        rigid.update(
            n for n in (*value.labels, *value.whole.labels) if value.pattern or not value.passes(n)
        )

    def follows(value: Value, outer: Label, inner: Label) -> bool:
        if value.view is not None:
            return value.view.strides[outer] == value.view.strides[inner] * space.extents[inner]
        # One that is looked into by index keeps the order of its axes.
        return not value.in_memory or value.labels.index(outer) + 1 == value.labels.index(inner)

    pending = [label for label in holders if label not in rigid]
    while pending:
        inner = pending.pop()
        holding = holders.get(inner, [])
        for outer in holding[0].labels if holding else ():
            is_candidate = outer != inner and outer not in rigid and holders[outer] == holding
            if is_candidate and all(follows(value, outer, inner) for value in holding):
                space.names[inner] = space.names[outer] + space.names[inner]
                space.resize(inner, space.extents[outer] * space.extents[inner])
                for value in holders.pop(outer):
                    value.labels = tuple(label for label in value.labels if label != outer)
                    value.index.pop(outer, None)
                    if value.view is not None:
                        strides = {label: value.view.strides[label] for label in value.labels}
                        value.view = replace(value.view, strides=strides)
                pending.append(inner)
                break
    # Steps remember their labels.
    return [replace(step) for step in steps]
