"""Tiles: steps like matrix products, each vectorised along the labels that suit it best.

A factor that is read many times is first packed, a block at a time and straight from its strides,
so no transposed copy of it ever exists.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from einfuse.planning.cpu.vectors import endings, runs_of, suits
from einfuse.planning.stages.costs import action_cycles
from einfuse.planning.stages.draft import Draft, Group
from einfuse.planning.steps.step import Step
from einfuse.program.graph import Label, Labels

MOST_STEPS = 40
BEAM = 3
"""Partial drafts that are kept from one step to the next."""


class _Partial(NamedTuple):
    cycles: float
    draft: Draft


def propose(group: Group) -> Iterator[Draft]:
    if len(group.steps) > MOST_STEPS:
        return
    best = _search(group, None)
    yield from best
    # Vectors along the batch make a block several problems long, which may be too much for the cache.
    shared = set.intersection(*(set(step.labels) for step in group.steps))
    batch = (
        group.batch
        if group.batch in shared
        else max(shared, key=group.space.sizes.__getitem__, default=None)
    )
    if len(group.steps) > 1 and any(
        batch in action.vector for draft in best[:1] for action in draft.actions
    ):
        yield from _search(group, batch)[:1]


def _search(group: Group, avoided: Label | None) -> list[Draft]:
    beam = [_Partial(0, Draft("tiles", group))]
    for step in group.steps:
        options = [
            (partial, vector) for partial in beam for vector in _vectors(step, partial.draft)
        ]
        options = [option for option in options if avoided not in option[1]] or options
        beam = sorted(
            (_extend(partial, step, vector) for partial, vector in options), key=lambda p: p.cycles
        )[:BEAM]
    return [draft for cycles, draft in beam if cycles <= 1.5 * beam[0].cycles]


def _vectors(step: Step, draft: Draft) -> list[Labels]:
    """Runs that its values already have, and runs that packing could give them."""
    group, space = draft.group, draft.group.space
    lanes = group.lanes(step)
    places = [draft.locate(factor) for factor in step.factors]
    places += filter(None, map(group.destination, group.steps))
    found = [run for place in places for run in runs_of(place, lanes, space)]
    for place in places:
        kinds: dict[tuple[bool, ...], Labels] = {}
        for label in place.labels:
            if label in step.result.labels and label not in step.core:
                kind = tuple(label in factor.labels for factor in step.factors)
                kinds[kind] = (*kinds.get(kind, ()), label)
        for labels in kinds.values():
            *_, full = endings(labels, lanes, space)
            found += [full, (max(labels, key=space.sizes.__getitem__),)]
    found += [(label,) for label in step.result.labels[-1:]]
    return [vector for vector in dict.fromkeys(found) if suits(vector, step)]


def _extend(partial: _Partial, step: Step, vector: Labels) -> _Partial:
    old = partial.draft
    group = old.group
    draft = old.copy()
    draft.add(step, vector, group.lanes(step))
    added = draft.actions[len(old.actions) :]
    cycles = sum(action_cycles(action, group.space.sizes, group.target) for action in added)
    return _Partial(partial.cycles + cycles, draft)
