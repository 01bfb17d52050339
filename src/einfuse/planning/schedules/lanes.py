"""Lanes: many small problems, one in each lane of a vector, each taken through every step."""

from __future__ import annotations

from collections.abc import Iterator

from einfuse.planning.draft import Draft, Group
from einfuse.program.graph import Labels

BATCH_LABELS = 3
"""How many labels, longest first, are tried as the batch."""


def propose(group: Group) -> Iterator[Draft]:
    lanes = min(group.lanes(step.dtype) for step in group.steps)
    for batch in _batches(group, lanes):
        draft = Draft("lanes", group)
        for step in group.steps:
            factors = [draft.read(factor, step, batch) for factor in step.factors]
            draft.compute(step, factors, batch, lanes)
        yield draft


def _batches(group: Group, lanes: int) -> Iterator[Labels]:
    sizes = group.space.sizes
    longest = sorted(group.common, key=lambda label: -sizes[label])[:BATCH_LABELS]
    for label in longest:
        if label == longest[0] or sizes[label] >= 2 * lanes:
            yield (label,)
