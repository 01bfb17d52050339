"""Lanes: many small problems, one in each lane of a vector, each taken through every step."""

from __future__ import annotations

from collections.abc import Iterator

from einfuse.planning.cpu.vectors import suits
from einfuse.planning.stages.draft import Draft, Group
from einfuse.program.graph import Label

BATCH_LABELS = 3
"""How many labels, longest first, are tried as the batch."""


def propose(group: Group) -> Iterator[Draft]:
    lanes = min(map(group.lanes, group.steps))
    for batch in _batches(group, lanes):
        draft = Draft("lanes", group)
        for step in group.steps:
            draft.add(step, (batch,), lanes)
        yield draft


def _batches(group: Group, lanes: int) -> Iterator[Label]:
    sizes = group.space.sizes
    common = [
        label
        for label in group.steps[0].labels
        if all(suits((label,), step) for step in group.steps)
        and (label == group.batch or not any(label in s.summed and s.is_plain for s in group.steps))
    ]
    longest = sorted(common, key=lambda label: -sizes[label])[:BATCH_LABELS]
    return (label for label in longest if label == longest[0] or sizes[label] >= 2 * lanes)
