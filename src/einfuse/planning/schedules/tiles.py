"""Tiles: steps like matrix products, each vectorised along the labels that suit it best.

A factor that is read many times is first packed, a block at a time and straight from its strides,
so no transposed copy of it ever exists.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from einfuse.planning.costs import action_cycles
from einfuse.planning.draft import Draft, Group, Place
from einfuse.planning.schedules.vectors import endings, runs_of, suits
from einfuse.planning.steps import Step, Value
from einfuse.program.graph import Labels

BEAM = 3
"""Partial drafts that are kept from one step to the next."""
PACKING_REUSE = 24
"""A large factor is packed if each of its elements is used this many times."""
SHALLOW_SUM = 16
"""A sum of up to this many terms can read each from another cache line."""


class _Partial(NamedTuple):
    cycles: float
    draft: Draft


def propose(group: Group) -> Iterator[Draft]:
    beam = [_Partial(0, Draft("tiles", group))]
    for step in group.steps:
        grown = [
            _extend(partial, step, vector)
            for partial in beam
            for vector in _vectors(step, partial.draft)
        ]
        beam = sorted(grown, key=lambda partial: partial.cycles)[:BEAM]
    for cycles, draft in beam:
        if cycles <= 1.5 * beam[0].cycles:
            yield draft


def _vectors(step: Step, draft: Draft) -> list[Labels]:
    """Runs that its values already have, and runs that packing could give them."""
    group, space = draft.group, draft.group.space
    lanes = group.lanes(step.dtype)
    places = [draft.places[factor] for factor in step.factors]
    places += filter(None, map(group.destination, group.steps))
    found = [run for place in places for run in runs_of(place, lanes, space)]
    for place in places:
        kinds: dict[tuple[bool, ...], Labels] = {}
        for label in place.labels:
            if label in step.result.labels:
                kind = tuple(label in factor.labels for factor in step.factors)
                kinds[kind] = (*kinds.get(kind, ()), label)
        for labels in kinds.values():
            *_, full = endings(labels, lanes, space)
            found += [full, (max(labels, key=space.sizes.__getitem__),)]
    return [vector for vector in dict.fromkeys(found) if suits(vector, step)]


def _extend(partial: _Partial, step: Step, vector: Labels) -> _Partial:
    old = partial.draft
    group = old.group
    draft = Draft(old.schedule, group, list(old.actions), dict(old.exports), dict(old.places))
    factors = [_operand(draft, step, factor, vector) for factor in step.factors]
    draft.compute(step, factors, vector, group.lanes(step.dtype))
    added = draft.actions[len(old.actions) :]
    cycles = sum(action_cycles(action, group.space.sizes, group.target) for action in added)
    return _Partial(partial.cycles + cycles, draft)


def _operand(draft: Draft, step: Step, factor: Value, vector: Labels) -> Place:
    """Where the step reads a factor from: where it lies, or a packed copy."""
    space, place = draft.group.space, draft.places[factor]
    elements = space.volume(place.labels)
    reuse = space.volume(step.labels) // elements
    distant = place.view is not None and elements * place.dtype.size > draft.group.target.l1_bytes
    converted = place.dtype != step.dtype.arithmetic
    interleaved = place.view is not None and place.view.unit != place.dtype.real.size
    if vector[0] in place.labels:
        if (distant and reuse >= PACKING_REUSE) or ((converted or interleaved) and reuse >= 8):
            return draft.pack(factor, step.dtype, vector)
        return draft.read(factor, step.dtype, vector)

    # This factor is broadcast an element at a time, walking along the sum.
    summed = tuple(label for label in place.labels if label in step.summed)
    along_sum = 1
    for label in reversed(place.run):
        if label not in summed:
            break
        along_sum *= space.sizes[label]
    depth = space.volume(summed)
    scattered = distant and depth > SHALLOW_SUM and along_sum < SHALLOW_SUM
    if summed and reuse >= PACKING_REUSE and (scattered or converted):
        return draft.pack(factor, step.dtype, summed[-1:])
    return place
